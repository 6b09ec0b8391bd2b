import inspect
import json
import linecache
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from cases import depot, plane
from cases.expected import checks_for, expected
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import (
    EnvBase,
    ParallelEnv,
    PendulumEnv,
    PettingZooWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    TicTacToeEnv,
    TransformedEnv,
    VecNormV2,
    VmasEnv,
)

import marlspec as ms
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe
from marlspec.report.causes import by_cause

LOCATED = {"env_axis_reduction", "hard_coded_size", "hidden_broadcast", "input_mutation"}
LOCATED |= {"non_finite", "scrambled_reshape", "squeeze", "swapped_axes"}
SIZES = {"num_envs": 4, "n_agents": 3}


QUICK = {"windy", "agent_major_reward", "centroid_over_envs", "log_energy_bonus", "state_is_a_view"}
QUICK |= {"never_recharges", "rewinds_every_clock", "unseeded_goals", "flat_done_spec"}
CASES = [
    pytest.param(case, id=case.name, marks=[pytest.mark.slow] * (case.name not in QUICK))
    for case in (*plane.CASES, *depot.CASES)
]


def codes(report):
    return [problem.code for problem in report.errors]


@pytest.mark.parametrize("case", CASES)
def test_each_case_is_caught_named_and_located_or_else_quiet(case):
    only = None if case.kind == "ok" or case.name in QUICK else checks_for(case)
    report = ms.diagnose(case.make, sizes=dict(zip(SIZES, case.sizes)), only=only)
    found = [cause for cause, *_ in by_cause(report.problems) if cause.code != "nested_flags"]
    if case.kind == "ok":
        assert not found
        return
    assert len(found) == 1, report
    assert (found[0].code, found[0].severity) == expected(case)
    assert case.key in (None, found[0].key)
    if case.kind in LOCATED:
        lines, first = inspect.getsourcelines(case.make)
        assert first <= found[0].location[1] < first + len(lines)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Swarm, FuelMarket, PredatorPrey, TicTacToe])
def test_the_examples_pass_every_check(env):
    report = ms.check(env, strict=True, steps=20 if env is Swarm else 200)
    unrun = {"outputs at an episode's end", "endings", "sizes with asset=17"}
    assert report.skipped.keys() <= unrun or env is TicTacToe
    assert report.proved == (env is not TicTacToe)


def test_torchrls_own_envs_draw_no_false_alarm():
    assert codes(ms.diagnose(TicTacToeEnv)) == []
    wraps = "angle_normalize(th + " in inspect.getsource(PendulumEnv._step)  # not so in 0.11
    assert codes(ms.diagnose(PendulumEnv, steps=20)) == ([] if wraps else ["out_of_range"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "errors"), [("simple_spread", []), ("simple_reference", ["reset_incomplete"])]
)
def test_vmas(scenario, errors):
    pytest.importorskip("vmas")
    make = partial(VmasEnv, scenario, max_steps=8)
    assert codes(ms.diagnose(make, sizes={"num_envs": 4})) == errors


@pytest.mark.slow
def test_a_pettingzoo_task_draws_no_false_alarm():
    task = pytest.importorskip("mpe2.simple_speaker_listener_v4")
    assert codes(ms.diagnose(lambda: PettingZooWrapper(task.parallel_env(max_cycles=8)))) == []


def test_an_instance_and_the_global_generators_are_left_as_they_were():
    env = plane.GloballySeeded(4, 3)
    env.set_seed(3)
    env.reset()

    def snapshot():
        states = (torch.get_rng_state(), np.random.get_state()[1], env.pos, env.clock)
        return [state.tolist() for state in states], random.getstate(), list(vars(env))

    before = snapshot()
    report = ms.diagnose(env, steps=10)
    assert snapshot() == before
    assert "factory" in report.skipped["sizes"] and "sizes" not in report.ran


def test_an_instance_that_cannot_be_copied_is_not_run():
    env = plane.PlaneEnv(4, 3)
    env.lock = threading.Lock()
    for target in (env, lambda: env):
        report = ms.diagnose(target)
        assert report.ran == ["specs"] and "cannot be copied" in report.skipped["outputs"]


def test_a_report_repeats_and_says_how_to_reproduce():
    first, second = (ms.diagnose(plane.LogEnergyBonus, sizes=SIZES, seed=7) for _ in range(2))
    assert first == second and json.dumps(first.to_dict())
    assert first.errors[0].reproduce == "num_envs=4, n_agents=3, seed=7"
    assert "step" in first.errors[0].context


def test_an_endless_env_is_bounded_and_says_so():
    assert "no episode ended" in str(ms.diagnose(plane.Endless, sizes=SIZES, steps=5).skipped)


def test_codes_can_be_ignored_and_warnings_made_fatal():
    assert (
        ms.check(plane.PlaneEnv(2, 3), strict=True, steps=2, ignore="nested_flags").problems == []
    )
    flat = ms.diagnose(plane.AgentMajorObservation, sizes=SIZES, ignore="swapped_axes")
    assert codes(flat) == ["incomplete"]  # no play gets past it
    with pytest.raises(ms.SpecError, match="flags below the root"):
        ms.check(plane.PlaneEnv(2, 3), strict=True, steps=2)


def test_a_crash_in_the_constructor_is_a_problem():
    def broken():
        return 1 / 0

    (problem,) = ms.diagnose(broken).problems
    assert problem.code == "crash" and "1 / 0" in problem.traceback


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (3, {}, "expected an env"),
        (lambda: 3, {}, "returned int"),
        (plane.PlaneEnv, {}, "num_envs"),
        (plane.PlaneEnv, {"sizes": {**SIZES, "n_agent": 2}}, "did you mean 'n_agents'"),
        (Swarm, {"sizes": {"envs": 0}}, "not a count"),
        (Swarm, {"ignore": ["env_mixed"]}, "did you mean 'envs_mixed'"),
        (Swarm(), {"sizes": {"envs": 3}}, "instance"),
    ],
)
def test_a_wrong_call_raises(target, options, message):
    with pytest.raises(ms.SpecError, match=message):
        ms.diagnose(target, **options)


def transformed(cls, *more):
    env = TransformedEnv(cls(4, 3), StepCounter())
    return env.append_transform(more[0]) if more else env.append_transform(RewardSum())


def test_raw_outputs_are_seen_beneath_transforms():
    assert codes(ms.diagnose(transformed(plane.RootFlagsOnly), steps=10)) == []
    assert codes(ms.diagnose(TransformedEnv(plane.FlatReward(4, 3)))) == ["missing_trailing_one"]


def test_a_running_normaliser_is_no_fault_and_hides_none():
    def normalised(cls):
        return TransformedEnv(cls(4, 3), VecNormV2(["state"], reduce_batch_dims=True))

    assert codes(ms.diagnose(partial(normalised, plane.RootFlagsOnly), steps=6)) == []
    assert codes(ms.diagnose(partial(normalised, plane.TeamBonusOverEnvs), steps=6)) == [
        "envs_mixed"
    ]


@pytest.mark.parametrize("batched", [SerialEnv, ParallelEnv])
def test_workers_are_seen_inside_a_batched_env(batched):
    assert codes(ms.diagnose(batched(2, partial(Swarm, envs=None)), steps=4)) == []
    faulty = batched(2, partial(plane.FlatReward, 4, 3))
    assert codes(ms.diagnose(faulty, steps=4)) == ["missing_trailing_one"]


class Unequal(EnvBase):
    """Two agents whose observations and actions differ in width."""

    def __init__(self, limit=9):
        super().__init__(batch_size=[3])

        def stacked(name, spec):
            members = [Composite({name: spec(width)}, shape=[3]) for width in (2, 4)]
            return Composite(pair=torch.stack(members, 1), shape=[3])

        self.observation_spec = stacked("seen", lambda n: Bounded(-limit, limit, (3, n)))
        self.action_spec = stacked("push", lambda n: Bounded(-1, 1, (3, n)))
        self.reward_spec = Unbounded((3, 1))

    def _set_seed(self, seed):
        pass

    def _pack(self, values):
        pair = TensorDict.lazy_stack([TensorDict(seen=2 * v, batch_size=[3]) for v in values], 1)
        return TensorDict(pair=pair, done=torch.zeros(3, 1, dtype=torch.bool), batch_size=[3])

    def _reset(self, tensordict, **kwargs):
        return self._pack([torch.zeros(3, 2), torch.zeros(3, 4)])

    def _step(self, tensordict):
        pushes = [member["push"] for member in tensordict["pair"].unbind(1)]
        return self._pack(pushes).set("reward", torch.zeros(3, 1))


def test_stacked_specs_are_checked_member_by_member():
    assert ms.diagnose(Unequal, steps=4).problems == []
    (problem,) = ms.diagnose(Unequal, kwargs={"limit": 1}, steps=4).problems
    assert (problem.code, problem.key) == ("out_of_range", ("pair", "seen"))


class MeanOverEnvs(Swarm):
    def observe(self, state):
        centre = state["pos"].mean(0)
        return torch.cat([state["pos"], centre.expand_as(state["pos"])], -1)


class Roots(Swarm):
    def observe(self, state):
        root = (state["vel"] + 0.05).sqrt()
        return torch.cat([state["pos"], root.clamp(max=1)], -1)


@pytest.mark.parametrize(
    ("env", "code", "line"),
    [(MeanOverEnvs, "envs_mixed", "mean(0)"), (Roots, "non_finite", "sqrt")],
)
def test_faults_in_a_marlspec_env_get_their_line(env, code, line):
    (problem,) = ms.diagnose(env, steps=10).problems
    assert problem.code == code and line in linecache.getline(*problem.location)
    assert line in str(problem)


def test_unbounded_and_tracked_features_draw_no_false_alarm():
    from envs.test_ragged import Growing

    class Shaped(Growing):
        def transition(self, state, action):
            return super().transition(state, action)._replace(terminated=state["age"][:, None] > 2)

    assert codes(ms.diagnose(Shaped, kwargs={"shape": "time=? 2"}, steps=8)) == []
    assert codes(ms.diagnose(Shaped, kwargs={"history": 2, "track": True}, steps=8)) == []


class RootNeverEnds(plane.PlaneEnv):
    def _root_flags(self):
        return dict.fromkeys(plane.FLAGS, torch.zeros_like(self.clock, dtype=torch.bool))


class AgentsMissTheCut(plane.PlaneEnv):
    def _agent_flags(self):
        crashed = self._crashed()
        return {"done": crashed, "terminated": crashed, "truncated": torch.zeros_like(crashed)}


@pytest.mark.parametrize(
    ("env", "key"), [(RootNeverEnds, ("done",)), (AgentsMissTheCut, ("agents", "done"))]
)
def test_flags_of_the_env_and_its_agents_must_agree(env, key):
    (problem,) = ms.diagnose(env(2, 3), steps=35, ignore="nested_flags").problems
    assert (problem.code, problem.key) == ("done_mismatch", key)


class Scored(plane.RootFlagsOnly):
    """Logs a batch-wide mean under info, which nothing trains on."""

    def _make_observation_spec(self):
        spec = super()._make_observation_spec()
        return spec.set("info", Composite(mean=Unbounded((4, 1)), shape=[4]))

    def _observe(self):
        return super()._observe().set(("info", "mean"), self.pos.mean().repeat(4, 1))


def test_mixing_in_info_is_only_a_warning():
    (problem,) = ms.diagnose(Scored(4, 3), steps=5).problems
    assert (problem.code, problem.severity) == ("envs_mixed", "warning")


class Respawning(plane.RootFlagsOnly):
    """How many numbers it draws depends on every env's play."""

    def _move(self, thrust):
        super()._move(thrust)
        reached = self._distance()[..., 0] < 0.5
        self.goal[reached] = torch.rand(int(reached.sum()), 2, generator=self.rng) - 0.5


def test_a_shifting_random_stream_is_no_fault_and_hides_none():
    class Mixed(Respawning, plane.TeamBonusOverEnvs):
        pass

    assert codes(ms.diagnose(Respawning(4, 3), steps=8)) == []
    assert codes(ms.diagnose(Mixed(4, 3), steps=8)) == ["envs_mixed"]
