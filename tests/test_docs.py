"""The manual's examples run, and its list of codes is the source's."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    module = ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, f"<{page.name}>", "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_code_is_documented_and_used():
    from marlspec.checks.codes import CODES

    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/codes.md").read_text("utf-8"), re.M)
    source = "".join(path.read_text("utf-8") for path in (ROOT / "marlspec").rglob("*.py"))
    made = re.findall(r'(?:Problem\(\s*|code\s*=\s*|code, message = |lab,\s*)"([a-z_]+)"', source)
    assert sorted(documented) == sorted(CODES) and set(made) <= set(CODES)
    assert [code for code in CODES if f'"{code}"' not in source] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_with_outputs_and_run(path, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(path, 4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path)
