"""The package's front door: its names, its version and its error in a notebook."""

import subprocess
import sys

import pytest
from games import Drift

import marlspec as ms


def test_importing_marlspec_imports_no_torch():
    code = "import sys, marlspec; print(marlspec.__version__, 'torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert shown.stdout.split() == [ms.__version__, "False"]


def test_every_export_resolves_and_is_documented():
    assert all(getattr(ms, name).__doc__ for name in ms.__all__)
    with pytest.raises(AttributeError, match="Enf"):
        _ = ms.Enf


def test_the_folder_compare_does_not_hide_the_function():
    code = "import marlspec.testing, marlspec as ms; print(type(ms.compare).__name__)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert shown.stdout.split() == ["function"]


def test_a_notebook_shows_the_users_frames_and_keeps_their_text_as_text():
    class Wrong(Drift):
        def observe(self, state):
            return {"\x1b[2Jteam": state["x"]}

    with pytest.raises(ms.SpecError) as caught:
        Wrong().reset()
    shown = "\n".join(caught.value._render_traceback_())
    assert "Wrong().reset()" in shown and "\x1b[1;31mSpecError unknown_key" in shown
    assert "gate.py" not in shown and "\x1b[2J" not in shown
