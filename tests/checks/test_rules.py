"""`ms.rule`, and `rules=`."""

import linecache

import pytest
import torch
from games import Counter, Drift
from torchrl.envs import SerialEnv, StepCounter, TransformedEnv

import marlspec as ms
from marlspec.cli import main
from marlspec.examples import VmapSwarm


def with_rule(base, function):
    return type("Ruled", (base,), {function.__name__: ms.rule(function)})


def errors(env, **options):
    report = ms.diagnose(env, only="rules", steps=8, **options)
    assert report.ran == ["rules"]
    return report.errors


def line(problem):
    return linecache.getline(*problem.location)


def stays_slow(self, state):
    return state["vel"].abs() < 0.15


def stays_slow_in_all(self, state):
    return bool((state["vel"].abs() < 0.15).all())


def stays_slow_by_branching(self, state, action, step):
    if step.state["vel"].abs().max() < 0.15:  # noqa: SIM103 - vmap cannot branch
        return True
    return False


@pytest.mark.parametrize("base", [VmapSwarm, ms.examples.Swarm])
@pytest.mark.parametrize("rule", [stays_slow, stays_slow_in_all, stays_slow_by_branching])
def test_a_broken_rule_has_a_short_example_that_breaks_it_again(base, rule):
    (problem,) = errors(env := with_rule(base, rule))
    assert (problem.code, problem.context) == ("broken_rule", "at step 2")
    assert rule.__name__ in problem.message and "return" in line(problem)
    exec(problem.reproduce, names := {"Ruled": env, "torch": torch})
    assert names["step"].state["vel"].abs().max() >= 0.15
    assert names["state"]["pos"].equal(problem.example[0]["pos"])


def test_a_rule_is_tested_on_starts_and_each_gives_its_own_problem():
    class Ruled(Drift):
        @ms.rule
        def starts_near(self, state):
            return state["x"].abs() < 3

        @ms.rule
        def never_pays(self, state, action, step):
            return step.reward["team"] == 0

        @ms.rule
        def is_finite(self, state):
            return state["x"].isfinite()

    near, pays = errors(Ruled)
    assert near.context == "at a start" and near.example[0]["x"].abs().max() >= 3
    assert "never_pays" in pays.message

    class Mended(Ruled):
        starts_near = None

        def never_pays(self, state, action, step):
            return step.reward["team"] > 0

    assert ["never_pays" in problem.message for problem in errors(Mended)] == [True]


def test_the_code_of_a_step_that_draws_has_a_seed_that_breaks_the_rule():
    class Gusty(Drift):
        def move(self, x, push):
            return x + torch.randn_like(x)

        @ms.rule
        def is_calm(self, state, action, step):
            return (step.state["x"] - state["x"]).abs() < 2.5

    exec(errors(Gusty)[0].reproduce, names := {"Gusty": Gusty, "torch": torch})
    assert (names["step"].state["x"] - names["state"]["x"]).abs().max() >= 2.5


def raises(self, state):
    return state["speed"] > 0


def returns_numbers(self, state):
    return state["pos"].abs()


def returns_nothing(self, state):
    assert state["pos"].shape[-1] == 2


def takes_two(self, state, action):
    return True


@pytest.mark.parametrize(
    ("rule", "text", "source"),
    [
        (raises, "raised KeyError", "speed"),
        (returns_numbers, r"returned float32[5, 2]", "abs()"),
        (returns_nothing, "returned None", "assert"),
        (takes_two, "takes other arguments", "def takes_two"),
    ],
)
def test_a_rule_that_gives_no_verdict_is_an_error_at_its_line(rule, text, source):
    (problem,) = errors(with_rule(VmapSwarm, rule))
    assert text in problem.message and source in line(problem)


def stays_small(data):
    return data["next", "team", "observation"].abs() < 3


def test_functions_of_a_tensordict():
    (problem,) = errors(Counter, rules=[stays_small, lambda data: True])
    assert "stays_small" in problem.message and "< 3" in line(problem)
    step, action = problem.example
    assert step.batch_size == () and not stays_small(step).all()
    assert action["team", "action"].shape == (2, 1)
    with pytest.raises(ms.SpecError, match="cannot be a rule"):
        ms.diagnose(Counter, rules=["stays_small"])


class Bounded(Counter):
    @ms.rule
    def is_small(self, data):
        return stays_small(data)


@pytest.mark.parametrize(
    "make",
    [
        Bounded,
        lambda: TransformedEnv(Bounded(), StepCounter()),
        lambda: SerialEnv(2, lambda: Bounded(envs=None)),
        lambda: TransformedEnv(with_rule(VmapSwarm, stays_slow)(), StepCounter()),
    ],
)
def test_rules_are_found_under_wrappers(make):
    assert [problem.code for problem in errors(make)] == ["broken_rule"]


def test_rules_that_are_left_out_are_listed_and_compare_tries_them():
    assert "rules" in ms.diagnose(Bounded, only="specs").skipped
    ruled = with_rule(VmapSwarm, stays_slow)
    assert [x.check for x in ms.compare(ruled, VmapSwarm).errors] == ["rules"]


def test_compare_tries_the_rules_of_an_env_that_keeps_its_own_state():
    assert [x.code for x in ms.compare(Bounded, Counter).errors] == ["broken_rule"]


def test_the_command_takes_rules(capsys):
    arguments = ["games:Counter", "--only", "rules", "--rule", "test_rules:stays_small"]
    assert main(["check", *arguments]) == 1
    assert "broken_rule" in capsys.readouterr().out
