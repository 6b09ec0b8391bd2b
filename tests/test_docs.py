"""The manual's examples run, and its list of codes is the source's.

A page's blocks run in order, in an empty folder. A `python` block runs, or is saved if its first
line names a file. A `diff` block edits the last file saved. A `console` block is a `marlspec`
command and its output, in which `...` stands for anything.
"""

import doctest
import linecache
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

from marlspec.cli import loading, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|diff|console)\n(.*?)^```", re.M | re.S)
SLOW = {"README.md", "architecture.md", "checking.md", "proofs.md", "reports.md"}
SLOW |= {"cards.md", "porting.md", "speed.md", "training.md"}
BY_SECTION = {"interop.md"}  # no one install has all the libraries that its sections need
OPTIONAL = re.compile(
    r"(?:^from|^import|# pip install) (benchmarl|gymnasium|lbforaging|mpe2|pettingzoo|vmas)\b", re.M
)


def examples():
    for page in PAGES:
        text = page.read_text("utf-8")
        parts = re.split(r"^##+ ", text, flags=re.M) if page.name in BY_SECTION else [text]
        for part in filter(BLOCK.search, parts):
            name = page.name if part is text else f"{page.name}: {part.splitlines()[0]}"
            yield pytest.param(part, id=name, marks=[pytest.mark.slow] * (page.name in SLOW))


def edit(file, diff):
    old, new = ("".join(re.findall(rf"^[ {mark}](.*\n)", diff, re.M)) for mark in "-+")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def run_command(block, capsys):
    command, shown = block.split("\n", 1)
    capsys.readouterr()
    main(shlex.split(command.removeprefix("$ marlspec ")))
    printed = capsys.readouterr().out
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), printed


def forget(file):
    """As a new process would, so that the file is read again."""
    sys.modules.pop(file.stem, None)
    loading._import_file.cache_clear()
    linecache.checkcache()


@pytest.mark.parametrize("text", list(examples()))
def test_examples_run(text, tmp_path, monkeypatch, capsys):
    for library in OPTIONAL.findall(text) + re.findall(r"from marlspec\.interop\.(\w+)", text):
        pytest.importorskip(library, exc_type=ImportError)
    module, file = ModuleType("page"), None
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "page", module)
    for kind, block in BLOCK.findall(text):
        if kind == "console":
            run_command(block, capsys)
        elif kind == "diff":
            edit(file, block)
            forget(file)
        elif named := re.match(r"# (\w+\.py)\n", block):
            file = tmp_path / named[1]
            file.write_text(block)
            forget(file)
        else:
            exec(compile(block, "<page>", "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_check_and_code_is_documented_and_used():
    from marlspec.api.arguments import CHECKS, CODES

    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/codes.md").read_text("utf-8"), re.M)
    source = "".join(path.read_text("utf-8") for path in (ROOT / "marlspec").rglob("*.py"))
    made = re.findall(r'(?:Problem\(\s*|code\s*=\s*|code, message = |lab,\s*)"([a-z_]+)"', source)
    assert sorted(documented) == sorted([*CODES, *(check.name for check in CHECKS)])
    assert set(made) <= set(CODES)
    assert [code for code in CODES if f'"{code}"' not in source] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_stored_with_outputs_and_run(path, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(path, 4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path)
