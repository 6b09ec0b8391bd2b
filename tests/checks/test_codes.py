"""Every code is provoked. Those that no env in tests/cases gives are provoked here."""

from pathlib import Path

import pytest
import torch
from cases.small import Plain
from games import Drift
from torchrl.data import Binary, Composite, Unbounded

import marlspec as ms
from marlspec.api.arguments import CODES
from marlspec.compare.layouts import compare

TESTS = Path(__file__).parents[1]


def test_every_code_is_named_by_a_test():
    sources = "".join(path.read_text() for path in TESTS.rglob("*.py"))
    assert [code for code in CODES if f'"{code}"' not in sources] == []


class NoStep(Drift):
    def transition(self, state, action):
        return state


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("bad_layout", lambda: ms.Layout(envs=0)),
        ("bad_argument", lambda: ms.diagnose(Drift, steps=0)),
        ("bad_state", lambda: NoStep().rollout(1)),
        ("bad_file", lambda: ms.Layout.load(__file__)),
    ],
)
def test_a_refusal_has_its_code(code, call):
    with pytest.raises(ms.SpecError) as caught:
        call()
    assert [(p.code, p.severity) for p in caught.value.problems] == [(code, "error")]


def test_a_harmless_change_of_layout_is_a_warning():
    (problem,) = compare(Drift.layout, Drift.layout.resize(envs=9), "").problems
    assert (problem.code, problem.severity) == ("layout_changed", "warning")


class ObservesDone(Plain):
    def view_specs(self):
        return super().view_specs() | {"done": Binary(1, (*self.agents, 1), dtype=torch.bool)}


class StateAsInput(Plain):
    def __init__(self):
        super().__init__()
        self.full_state_spec = Composite(state=Unbounded((4, 6)), shape=[4])


@pytest.mark.parametrize(
    ("env", "code"), [(ObservesDone, "misplaced_flag"), (StateAsInput, "state_as_input")]
)
def test_a_questionable_spec_is_a_warning(env, code):
    (problem,) = (p for p in ms.diagnose(env, steps=1).problems if p.check == "specs")
    assert (problem.code, problem.severity) == (code, "warning")
