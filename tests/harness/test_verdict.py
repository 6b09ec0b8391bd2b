"""A pass means that the needed checks ran, and no finding hides another."""

import io
import json
import sys
import threading
import time

import numpy as np
import pytest
import torch

import marlspec as ms
from marlspec.cli import main
from marlspec.examples import Swarm

SMALL = {"envs": 3, "horizon": 3}


def codes(report):
    return [problem.code for problem in report.errors]


class Crashing(Swarm):
    def transition(self, state, action):
        raise KeyError("gone")


def test_an_ignored_crash_leaves_the_report_incomplete():
    assert codes(ms.diagnose(Crashing)) == ["crash"]
    report = ms.diagnose(Crashing, ignore="crash")
    assert (
        codes(report) == ["incomplete"] and "'independence', 'resets'" in report.errors[0].message
    )
    assert str(report).count("not run:") <= 2  # one line for all of them, and the summary


def test_needed_checks_that_run_out_of_time_or_of_copies():
    assert codes(ms.diagnose(Swarm, seconds=0.001)) == ["incomplete"]
    env = Swarm(**SMALL)
    env.lock = threading.Lock()
    assert "pass a factory" in ms.diagnose(env).errors[0].message


def test_a_check_that_cannot_apply_is_not_needed():
    report = ms.diagnose(Swarm(envs=None, horizon=3), only=["independence", "deaths", "outputs"])
    assert not report.problems and set(report.skipped) == {"independence", "deaths"}


@pytest.mark.parametrize("only", ["rules", "deaths"])
def test_a_report_in_which_no_check_ran_is_incomplete(only):
    assert codes(ms.diagnose(Swarm(**SMALL), only=only)) == ["incomplete"]


def test_a_budget_that_reaches_no_episodes_end_is_incomplete():
    class Slow(Swarm):
        def transition(self, state, action):
            time.sleep(0.02)
            return super().transition(state, action)

    assert set(codes(ms.diagnose(Slow(horizon=150), only="outputs", seconds=2))) == {"incomplete"}


def test_a_changed_pettingzoo_instance_is_not_passed_as_a_fresh_one(tmp_path):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    env = spread.parallel_env(max_cycles=3)
    assert not ms.diagnose(env, only="specs").problems
    env.reset(seed=0)
    env.step(dict.fromkeys(env.agents, 1))
    assert not ms.diagnose(env, only="specs").problems  # play is no change to the game
    env.unwrapped.local_ratio = 0.25
    assert "local_ratio" in ms.diagnose(env, only="specs").errors[0].message
    assert "local_ratio" in ms.compare(Swarm, env, state_of=vars).errors[0].message
    with pytest.raises(ms.SpecError, match="local_ratio"):
        ms.record(env, tmp_path / "spread.npz")


def test_a_warning_does_not_erase_an_error():
    class Mixed(Swarm):
        def transition(self, state, action):
            return super().transition(state, {"agents": action["agents"].roll(1, 0)})

        def observe(self, state):
            near = torch.cdist(state["pos"], state["pos"]).topk(2, largest=False).values[..., 1:]
            return {"agents": super().observe(state)["agents"] * near}  # it needs two agents

    for ignored in ((), "size_dependent"):
        report = ms.diagnose(Mixed, sizes={"agents": 3}, kwargs={"horizon": 3}, ignore=ignored)
        assert "envs_mixed" in codes(report)


def test_the_report_does_not_follow_the_clock(monkeypatch):
    usual = ms.diagnose(Swarm, kwargs={"horizon": 6})
    for name in ("perf_counter", "process_time"):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: 40 * clock())
    assert ms.diagnose(Swarm, kwargs={"horizon": 6}) == usual and "long_play" in usual.ran


def test_an_infinite_example_is_valid_json():
    example = ({"best": torch.tensor([torch.inf])}, None)
    report = ms.Report("env", [ms.Problem("broken_rule", "it fails", example=example)])
    assert '"best": ["inf"]' in json.dumps(report.to_dict(), allow_nan=False)


def test_the_command_prints_to_a_pipe_that_is_not_utf8(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252"))
    assert main(["show", "marlspec.examples:Swarm"]) == 0
    assert b"|-- agents: 5 agents" in pipe.getvalue()


def test_an_env_shows_its_sizes():
    assert repr(Swarm(**SMALL)) == "Swarm(envs=3, agents=5, horizon=3)"


def line(horizon=5, n=5, start=0, seen=lambda x: x, pay=1.0, ending="terminated"):
    class Line(ms.FunctionalEnv):
        layout = ms.Layout(4, horizon).group(
            "a", 2, observe=ms.Integer(1), act=ms.Choice(n), reward=ms.Real(1, dtype=torch.bfloat16)
        )

        def initial(self):
            return {"x": start + torch.randint(3, (*self.shape_of("a"), 1))}

        def transition(self, state, action):
            x = state["x"] + action["a"].unsqueeze(-1) - 2
            return ms.Step({"x": x}, (pay * (x > 0)).bfloat16(), **{ending: (x == 0).any(-2)})

        def observe(self, state):
            return seen(state["x"])

    return Line


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"horizon": 900}, {"horizon": 800}, "the horizon is 900, and 800"),
        ({"n": 3}, {}, "it runs from 0 to 2"),
        ({"start": 100}, {}, "the starts differ"),
        ({"ending": "truncated"}, {}, "it is False, and True"),
        (
            {"seen": lambda x: x + 2**62 + 1},
            {"seen": lambda x: x + 2**62},
            "it is 46116860184273879",
        ),
        ({"pay": 0.01}, {"pay": -0.01}, "it is 0.01"),
    ],
)
def test_compare_holds_limits_endings_and_small_differences(
    ours, theirs, message, is_recorded, tmp_path
):
    original = line(**theirs)
    if is_recorded:
        ms.record(original, original := tmp_path / "line.npz", seconds=0.3)
    report = ms.compare(line(**ours), original)
    assert message in report.errors[0].message


def test_a_recording_of_format_1_holds_large_integers_rounded(tmp_path):
    game, path = line(seen=lambda x: x + 2**62 + 1), tmp_path / "line.npz"
    ms.record(line(seen=lambda x: (x + 2**62 + 1).double().long()), path, seconds=0.3)
    assert codes(ms.compare(game, path)) == ["differs"]
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes()) | {"format": 1}
    del header["limits"]
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    assert not ms.compare(game, path).errors


def race(win, limit):
    """A game that keeps its own clock. `win` and `limit` name the flag that each ending sets."""

    class Race(ms.FunctionalEnv):
        layout = ms.Layout(8).group("a", 2, observe=ms.Integer(1), act=ms.Choice(3))

        def initial(self):
            x = torch.zeros(*self.shape_of("a"), 1, dtype=torch.long)
            return {"x": x, "clock": x[:, 0].clone()}

        def transition(self, state, action):
            x, clock = state["x"] + action["a"].unsqueeze(-1) - 1, state["clock"] + 1
            has_won = (x >= 3).all(-2)
            flags = {limit: (clock >= 5) & ~has_won}
            flags[win] = has_won | flags.get(win, False)
            return ms.Step({"x": x, "clock": clock}, x.float(), **flags)

        def observe(self, state):
            return state["x"]

    return Race


@pytest.mark.parametrize(("win", "severity"), [("terminated", "warning"), ("truncated", "error")])
def test_a_port_may_truncate_only_at_the_originals_time_limit(win, severity):
    original = race("terminated", "terminated")
    report = ms.compare(race(win, "truncated"), original, state_of=lambda env: env.state)
    assert [x.severity for x in report.problems if x.code == "differs"] == [severity]
