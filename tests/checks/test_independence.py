"""Proofs that envs keep apart, and leaks that no play would show."""

import linecache

import pytest
import torch
from cases import lines
from torchrl.envs import PendulumEnv, TrajCounter

import marlspec as ms
from marlspec import examples
from marlspec.checks.batch import independence
from marlspec.examples import Swarm
from marlspec.harness.findings import OutOfTime


def report_of(env, **options):
    return ms.diagnose(env, **{"only": "independence", "steps": 8} | options)


def source_of(problem):
    return linecache.getline(*problem.location)


@pytest.mark.parametrize("env", [*(getattr(examples, x) for x in examples.__all__), PendulumEnv])
def test_an_env_of_tensors_is_proved_independent(env):
    report = report_of(env)
    assert report.independent and not report.problems
    assert "proved independent" in str(report)


def paying(extra, base=Swarm):
    class Paid(base):
        def transition(self, state, action):
            step = super().transition(state, action)
            return step._replace(reward={"agents": step.reward["agents"] + extra(step.state)})

    return Paid


def never(state):
    return state["pos"].std(-2, keepdim=True).sum(-1, keepdim=True) < 1e-4


def test_a_leak_is_found_though_its_event_never_happens():
    report = report_of(paying(lambda state: never(state) * state["vel"].mean()))
    (problem,) = report.problems
    assert (problem.code, problem.key) == ("envs_mixed", ("agents", "reward"))
    assert '["vel"].mean()' in source_of(problem) and not report.independent


def test_a_leak_on_a_path_that_only_the_last_step_takes_is_found():
    class Late(Swarm):
        calls = 0

        def initial(self):
            self.calls = 0
            return super().initial()

        def observe(self, state):
            self.calls += 1
            if self.calls > 7:
                state = state | {"pos": state["pos"] + never(state) * state["pos"].mean(0)}
            return super().observe(state)

    (problem,) = report_of(Late, kwargs={"horizon": 7}).problems
    assert problem.code == "envs_mixed" and ".mean(0)" in source_of(problem)


def test_a_start_that_is_scaled_by_all_envs_is_a_leak():
    class Scaled(Swarm):
        def initial(self):
            state = super().initial()
            return state | {"pos": state["pos"] / state["pos"].abs().max()}

    (problem,) = report_of(Scaled).problems
    assert problem.code == "envs_mixed" and ".max()" in source_of(problem)


def test_a_value_that_python_reads_leaves_the_proof_open_and_says_where():
    report = report_of(paying(lambda state: 1.0 if never(state).any() else 0.0))
    assert not report.independent and not report.problems
    assert f"leaves the tensors, at {__file__}" in report.skipped["independence as a proof"]


def test_a_leak_through_python_is_found_by_play_at_its_line():
    (problem,) = report_of(paying(lambda state: state["vel"].mean().item())).problems
    assert problem.code == "envs_mixed" and ".item()" in source_of(problem)


def test_values_that_may_cancel_are_judged_by_play():
    def standard(state):
        return ((state["vel"] - state["vel"].mean()) / (1 + state["vel"].std()))[..., :1]

    def shifted(state):
        return (state["vel"] - state["vel"].max()).softmax(-1)[..., :1]

    rare = paying(lambda state: never(state) * standard(state))
    assert [x.code for x in report_of(rare).problems] == ["envs_mixed"]
    report = report_of(paying(shifted))
    assert not report.problems and not report.independent


def with_normalised(x):
    return torch.cat([x / x.max(), x], -1)


def filled_distances(state):
    """[env, agent, agent]. An agent is farther from itself than any two agents of the batch are."""
    distance = torch.cdist(state["pos"], state["pos"])
    return distance + torch.eye(distance.shape[-1]) * (distance.max() + 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.amin(-1, keepdim=True),
        lambda x: x.gather(-1, x.topk(1, largest=False).indices),
        lambda x: x.clamp(max=0.5).sum(-1, keepdim=True),
        lambda x: ((x - 0.5) / 2).clamp(max=0).sum(-1, keepdim=True),
        lambda x: x.flatten(0, -2).amin(-1).view(*x.shape[:-1], 1),
        lambda x: (x < 0.5).float().sum(-1, keepdim=True),
    ],
)
def test_a_batchs_maximum_that_loses_every_comparison_is_no_leak(use):
    report = report_of(paying(lambda state: use(filled_distances(state))))
    assert not report.problems and not report.independent


@pytest.mark.parametrize(
    "extra",
    [
        lambda state: filled_distances(state).amax(-1, keepdim=True),
        lambda state: never(state) * filled_distances(state).sum(-1, keepdim=True),
        lambda state: never(state) * filled_distances(state)[..., :1],
        lambda state: never(state) * (state["pos"] / state["pos"].max()).clamp(0, 1)[..., :1],
        lambda state: never(state) * with_normalised(state["pos"]).clamp(0, 1)[..., :1],
        lambda state: (state["pos"].max() > 100) * state["pos"][..., :1],
        lambda state: (state["pos"][..., :1] + state["pos"].mean() - 100).relu(),
    ],
)
def test_a_batchs_statistic_that_can_reach_an_output_is_a_leak(extra):
    assert [x.code for x in report_of(paying(extra)).problems] == ["envs_mixed"]


def starting(draw):
    class Drawn(Swarm):
        def initial(self):
            state = super().initial()
            return state | {"pos": draw(*state["pos"].shape[:2])}

    return Drawn


def by_rejection(envs, agents):
    drawn = torch.rand(4 * envs, agents, 2)
    return drawn[drawn[:, 0, 0] > 0.1][:envs]


@pytest.mark.parametrize(
    "draw",
    [
        by_rejection,
        lambda envs, agents: torch.rand(envs, agents, 2)[torch.randperm(envs)],
        lambda envs, agents: torch.rand(17, envs, agents, 2).mean(0),  # as long as one batch
    ],
)
def test_envs_may_share_out_random_draws_in_any_way(draw):
    assert report_of(starting(draw)).problems == []


def test_a_draw_that_is_pooled_over_the_envs_is_found_on_any_axis():
    def centred(envs, agents):
        drawn = torch.rand(agents, envs, 2)
        return (drawn - drawn.mean(1, keepdim=True)).transpose(0, 1)

    (problem,) = report_of(starting(centred)).problems
    assert problem.code == "envs_mixed" and "drawn.mean(1" in source_of(problem)


def by_block_attention(state):
    envs, agents, _ = state["pos"].shape
    flat, owner = state["pos"].flatten(0, 1), torch.arange(envs).repeat_interleave(agents)
    weights = (flat @ flat.T).masked_fill(owner[:, None] != owner, -torch.inf).softmax(-1)
    return (weights @ flat).view(envs, agents, 2)[..., :1]


def by_packing(state):
    env, agent = (state["pos"][..., 0] > 0).nonzero().T
    sums = torch.nn.functional.one_hot(env, len(state["pos"])).float().T @ state["vel"][env, agent]
    return sums[:, None, :1]


def by_guard(state):
    return torch.where(never(state).any(), never(state).float(), 0)


@pytest.mark.parametrize("extra", [by_block_attention, by_packing, by_guard])
def test_envs_that_meet_and_come_apart_by_their_values_raise_no_alarm(extra):
    report = report_of(paying(extra))
    assert not report.problems and not report.independent


def test_labels_that_are_cut_off_prove_nothing(monkeypatch):
    def out_of_time(*arguments):
        raise OutOfTime

    monkeypatch.setattr(independence, "labelled", out_of_time)
    report = report_of(Swarm)
    assert not report.independent and [x.code for x in report.problems] == ["incomplete"]


def test_a_transform_that_pools_the_envs_leaves_no_proof():
    assert not report_of(lambda: Swarm().append_transform(TrajCounter())).independent


def test_an_instance_whose_env_axis_is_in_doubt_is_not_proved():
    report = report_of(lines.Line(4, 4))
    assert not report.problems and "cannot be varied" in report.skipped["independence as a proof"]


@pytest.mark.parametrize("faulty", [False, True])
def test_an_env_that_takes_any_batch_is_given_one(faulty):
    report = report_of(lines.Race, kwargs={"faulty": faulty})
    assert [x.code for x in report.problems] == ["envs_mixed"] * faulty
    assert report.independent is not faulty


def test_an_envs_own_sampler_raises_no_alarm_and_hides_no_fault():
    class Refilled(lines.Pile):
        def _reset(self, td, **_):
            return super()._reset(None)

    options = {"sizes": {"envs": 4}, "only": ["independence", "resets"]}
    assert report_of(lines.Pile, **options).problems == []
    assert [x.code for x in report_of(Refilled, **options).problems] == ["reset_disturbs_others"]


def test_compiled_functions_and_cond_work_as_before_after_a_check():
    runs = []

    @torch.compile(backend=lambda graph, _: lambda *x: runs.append(True) or graph(*x))
    def joined(pos, vel):
        return torch.cat([pos, vel], -1)

    class Quick(Swarm):
        def observe(self, state):
            seen = joined(state["pos"], state["vel"])
            return {"agents": torch.cond(torch.tensor(True), torch.sin, torch.cos, (seen,))}

    assert report_of(Quick, kwargs={"envs": 3, "horizon": 2}).independent
    runs.clear()
    Quick(envs=3).rollout(2)
    torch.compiler.reset()
    assert runs
