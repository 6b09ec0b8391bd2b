"""Mistakes on the agent axis, facts and promises, the influence picture and the time budget."""

import json
import linecache

import pytest
import torch
from cases import arena, forage
from cases.expected import expected
from games import Drift

import marlspec as ms
from marlspec.api.arguments import CHECKS
from marlspec.examples import PredatorPrey

OF_THE_ENV_AXIS = ("independence", "resets", "seeding", "starts", "endings", "proof")
OF_THE_ENV_AXIS += ("long_play",)


def agent_report(target, sizes=None, promises=(), steps=12):
    """The checks of the agent axis alone, which is quicker. Not all of them can run on each env."""
    only = [check.name for check in CHECKS if check.name not in OF_THE_ENV_AXIS]
    return ms.diagnose(
        target, sizes=sizes, steps=steps, promises=promises, only=only, ignore="incomplete"
    )


def forage_report(name, **options):
    case = next(case for case in forage.CASES if case.name == name)
    return case, agent_report(case.make, dict(zip(("num_envs", "n_agents"), case.sizes)), **options)


# One for each code; the whole family takes minutes.
FAULTS = ["tiled_pace", "reward_left_sorted", "last_agent_unpaid"]
FAULTS += ["pairwise_by_column", "dead_still_move", "dead_still_earn", "dead_still_seen"]
FAULTS += ["scores_before_update", "mask_or_alive"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_draws_one_problem_under_its_key(name):
    case, report = forage_report(name)
    assert [(p.code, p.severity, p.key) for p in report.problems] == [(*expected(case), case.key)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["leader", "ring_messages", "delayed_move", "respawning"])
def test_a_lawful_game_draws_facts_and_no_problem(name):
    _, report = forage_report(name)
    assert report.problems == []
    assert report.facts["alike"].holds is (name in forage.ALIKE)
    for fact in ("deterministic", "dead_stay_dead"):
        assert report.facts[fact].holds is (name != "respawning")


TANKS = ["Captain", "FollowsTheCaptain", "InTurns", "SeesTheNext", "TwoTeams", "ViewsByName"]
TANKS += ["MiddleTankIdle", "LastTankSkipsOddSteps", "FirstTanksDistance", "StaleMask", "OpenMask"]


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in arena.CASES if c.name in TANKS], ids=lambda c: c.name)
def test_a_game_in_another_style(case):
    report = agent_report(case.make, {"num_envs": 4, "n_agents": 4})
    wanted = [] if case.kind == "ok" else [(*expected(case), case.key)]
    assert [(p.code, p.severity, p.key) for p in report.problems] == wanted


def test_an_action_that_kills_another_agent_is_not_misrouted_to_it():
    """With this seed, one tank's changed action has no effect except to kill another."""
    sizes = {"num_envs": 4, "n_agents": 4}
    assert not ms.diagnose(arena.Slippery, sizes=sizes, only="routing", seed=3).problems


def with_an_unused_action(shift):
    class Waves(ms.FunctionalEnv):
        layout = ms.Layout(envs=4, horizon=5).group(
            "agents", 4, observe=ms.Real(2), act={"push": ms.Real(2, -1, 1), "wave": ms.Choice(3)}
        )

        def initial(self):
            return {"x": torch.rand(*self.shape_of("agents"), 2)}

        def transition(self, state, action):
            x = state["x"] + action["agents"]["push"].roll(shift, -2)
            return ms.Step({"x": x}, {"agents": x.sum(-1, keepdim=True)})

        def observe(self, state):
            return {"agents": state["x"]}

    return Waves


@pytest.mark.parametrize(("shift", "codes"), [(0, []), (1, ["agents_misrouted"])])
def test_an_unused_action_is_listed_and_the_others_are_still_judged(shift, codes):
    report = ms.diagnose(with_an_unused_action(shift), only="routing")
    assert [problem.code for problem in report.problems] == codes
    assert report.ran == ["routing"] and list(report.skipped) == ["routing of agents.wave"]


def test_routing_is_skipped_where_the_only_action_is_one_agents():
    class Obedient(Drift):
        def move(self, x, push):
            return x + push[..., :1, :]

    report = ms.diagnose(Obedient, only="routing", ignore="action_ignored")
    assert report.ran == [] and "is ignored" in report.skipped["routing"]


@pytest.mark.parametrize("seed", [0, 15])
def test_an_agent_that_seldom_has_a_turn_is_not_called_ignored(seed):
    sizes = {"num_envs": 4, "n_agents": 5}
    report = ms.diagnose(forage.TurnTaking, sizes=sizes, seed=seed, only="actions")
    assert "actions" in report.ran and not report.problems


class Shifted(Drift):
    promises = ("deterministic",)

    def move(self, x, push):
        pushed = push.roll(1, -2)
        return x + 0.1 * pushed


@pytest.fixture(scope="module")
def shifted():
    return agent_report(Shifted, promises=["alike:team", "dead_stay_dead"], steps=4)


def test_a_misrouted_action_is_plain_in_the_picture(shifted):
    problem = shifted.warnings[0]
    assert (problem.code, problem.key) == ("agents_misrouted", ("team", "action"))
    reach = shifted.influence["team.action", ("team", "reward")]
    assert reach.delay == 0 and reach.shares == torch.eye(3).roll(1, 1).tolist()
    assert "0 · ██·" in repr(shifted.influence) and "0 acts on 1" in shifted._repr_html_()
    assert json.loads(json.dumps(shifted.to_dict()))["facts"]["zero_sum"]["holds"] is False


def test_a_promise_that_fails_or_cannot_be_tried_is_an_error(shifted):
    broken, untried = shifted.errors
    assert broken.code == untried.code == "broken_promise" and "not be tried" in untried.message
    assert "push.roll" in linecache.getline(*broken.location)
    assert shifted.facts["deterministic"].holds


def test_a_misrouted_action_shows_though_every_row_changes():
    class Centred(Shifted):
        def move(self, x, push):
            x = super().move(x, push)
            return x - x.mean(-2, keepdim=True)

    (problem,) = agent_report(Centred, steps=3).problems
    assert (problem.code, problem.key) == ("agents_misrouted", ("team", "action"))


@pytest.mark.parametrize(("follows", "codes"), [(False, ["agents_collapsed"]), (True, [])])
def test_one_agents_values_in_every_observation_need_a_reason(follows, codes):
    class Borrowed(Drift):
        def observe(self, state):
            own, first = state["x"][..., :1], state["x"][..., :1, 1:]
            return {"team": torch.cat([own, first.expand_as(own)], -1)}

        def transition(self, state, action):
            x = self.move(state["x"], action["team"])
            gaps = x - x[..., :1, :] * follows / 2
            return ms.Step({"x": x}, reward={"team": -gaps.norm(dim=-1, keepdim=True)})

    assert [problem.code for problem in agent_report(Borrowed, steps=4).problems] == codes


def test_a_fixed_divisor_is_found_though_no_bound_shows_it():
    class Thirds(Drift):
        def move(self, x, push):
            return x + push.sum(-2, keepdim=True) / 3

    (problem,) = agent_report(Thirds, steps=3).problems
    assert problem.code == "size_dependent" and "/ 3" in linecache.getline(*problem.location)


@pytest.mark.slow
def test_each_group_has_facts_of_its_own():
    report = agent_report(PredatorPrey, promises=["alike", "cooperative:predators"])
    assert report.problems == [] and report.facts["cooperative"].holds is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"promises": ["alik"]}, "did you mean 'alike'"),
        ({"promises": "alike:tean"}, "did you mean 'team'"),
        ({"promises": ["deterministic:team"]}, "whole env"),
        ({"seconds": 0}, "positive"),
        ({"seconds": "30"}, "positive"),
    ],
)
def test_a_wrong_promise_or_budget_is_refused(options, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.diagnose(Drift, **options)


def test_what_does_not_fit_the_budget_is_skipped_and_breaks_a_promise():
    report = ms.diagnose(Drift, seconds=1e-9, promises="alike")
    assert report.ran == ["specs", "promises"] and "seconds=" in report.skipped["outputs"]
    assert [problem.code for problem in report.errors] == ["broken_promise"]
