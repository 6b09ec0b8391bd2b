"""Faults that wait for a rare event, what was never seen, and the significance test."""

import linecache
import math

import pytest
import torch
from cases.plane import Unbatched

import marlspec as ms
from marlspec.api.arguments import CHECKS
from marlspec.harness.chance import FALSE_ALARMS, TEST_KINDS, is_beyond_chance
from marlspec.harness.plays.factory import EnvFactory
from marlspec.harness.renumbering.alike import alike_in_rounds
from marlspec.harness.scheduler import run_checks
from marlspec.harness.tester import EnvTester, Options


class Walkers(ms.FunctionalEnv):
    layout = ms.Layout(envs=4, horizon=6).group(
        "team", 3, observe=ms.Real(2), act=ms.Real(2, -1, 1)
    )

    def initial(self):
        return {"x": torch.randn(*self.shape_of("team"), 2)}

    def pay(self, far):
        return -far

    def transition(self, state, action):
        x = state["x"] + 0.1 * action["team"]
        return ms.Step({"x": x}, reward={"team": self.pay(x.norm(dim=-1, keepdim=True))})

    def observe(self, state):
        return {"team": state["x"]}


def paying(pay):
    return type("Paying", (Walkers,), {"pay": lambda self, far: pay(far)})


def by_branch(far):
    if (far < 1e-6).any():
        return 1 - far
    return -far


def skips_work(far):
    if (home := far < 1e-6).any():
        return home.float() - far
    return -far


LEAKS = [
    (lambda far: (far < 1e-6).any().float() - far, ".any()"),
    (lambda far: (far < 1e-6).float().sum(0) - far, ".sum(0)"),
    (lambda far: (far.min() < 1e-6).float() - far, "far.min()"),
    (lambda far: (far > 1e6).float()[0] - far, "[0]"),
    (lambda far: (far > 1e6).float().roll(1, 0) - far, ".roll("),
    (by_branch, "if (far < 1e-6).any()"),
]


@pytest.mark.parametrize(("pay", "source"), LEAKS)
def test_a_leak_between_envs_is_found_before_its_event(pay, source):
    (problem,) = ms.diagnose(paying(pay), only="reductions").problems
    assert (problem.code, problem.key) == ("envs_mixed", ("team", "reward"))
    assert source in linecache.getline(*problem.location)


@pytest.mark.parametrize(
    "pay",
    [
        skips_work,
        lambda far: (far - far.max()).softmax(-2),
        lambda far: far * torch.ones_like(far).mean(),
        lambda far: torch.stack([-far[i] for i in range(len(far))]),
    ],
)
def test_an_operation_across_envs_that_no_env_notices_is_no_leak(pay):
    report = ms.diagnose(paying(pay), only="reductions")
    assert report.problems == [] and report.ran == ["reductions"]


def giving(deliver):
    class Gifts(Walkers):
        layout = ms.Layout(envs=4, horizon=4).group(
            "team", 4, observe=ms.Real(2), act={"to": ms.Choice("team"), "gift": ms.Real(1, 0, 1)}
        )

        def transition(self, state, action):
            got = deliver(action["team"]["to"], action["team"]["gift"][..., 0]).unsqueeze(-1)
            return ms.Step({"x": state["x"] + got}, reward={"team": got})

    return Gifts


def counted(to, gift):
    got = torch.zeros_like(gift)
    got[torch.arange(len(to)).unsqueeze(-1), to] += 1
    return got


def marked(to, gift):
    got = torch.zeros_like(gift)
    got[torch.arange(len(to)).unsqueeze(-1), to] = 1
    return got


def emptied(to, gift):
    rows, food = torch.arange(len(to)).unsqueeze(-1), gift.clone()
    food[rows, to] -= food[rows, to]
    return food


def to_a_spare_slot(to, gift):
    count = to.shape[-1]
    own = torch.arange(count).where(to == 0, count)
    return torch.zeros(len(to), count + 1).scatter(-1, own, gift)[:, :count]


@pytest.mark.parametrize(
    ("deliver", "source"),
    [
        (lambda to, gift: torch.zeros_like(gift).scatter(-1, to, gift), ".scatter("),
        (counted, "+= 1"),
        (lambda to, gift: torch.zeros_like(gift).scatter_add(-1, to, gift), None),
        (marked, None),
        (emptied, None),
        (to_a_spare_slot, None),
    ],
)
def test_an_update_that_is_lost_and_would_have_shown(deliver, source):
    problems = ms.diagnose(giving(deliver), only="updates").problems
    assert [problem.code for problem in problems] == ["lost_update"] * bool(source)
    assert all(source in linecache.getline(*problem.location) for problem in problems)


class Lottery(ms.Env):
    """An agent that plays a high number wins, about once in 700 steps of one env."""

    layout = ms.Layout(envs=4, horizon=4).group("team", 3, observe=ms.Real(1), act=ms.Real(1, 0, 1))

    def _reset(self, tensordict, **kwargs):
        rows, shape = self.reset_mask(tensordict)[:, None, None], (*self.shape_of("team"), 1)
        self.x = torch.rand(shape).where(rows, getattr(self, "x", 0.0))
        self.prize = self.restocked(getattr(self, "prize", torch.ones(shape)), rows)
        return self.pack({"team": self.x})

    def restocked(self, prize, rows):
        return prize.masked_fill(rows, 1.0)

    def paid(self, wins):
        return wins * self.prize

    def _step(self, tensordict):
        action = tensordict["team", "action"]
        self.x, wins = self.x + action, action > 0.9995
        reward = self.paid(wins)
        self.prize = self.prize * ~wins
        return self.pack({"team": self.x}, reward={"team": reward})


class NeverRestocked(Lottery):
    def restocked(self, prize, rows):
        return prize


class PrizesByIndex(Lottery):
    def paid(self, wins):
        return super().paid(wins) * (1 + torch.arange(wins.shape[-2])).unsqueeze(-1)


class SharedThroughNumpy(Lottery):
    def paid(self, wins):
        return super().paid(wins) + float(wins.numpy().any())


@pytest.mark.parametrize(
    ("target", "codes"),
    [(Lottery, []), (NeverRestocked, ["episode_leak"]), (SharedThroughNumpy, ["envs_mixed"])],
)
def test_the_experiments_are_repeated_around_a_rare_event(target, codes):
    report = ms.diagnose(target, only="long_play")
    assert [problem.code for problem in report.problems] == codes


def test_long_play_keeps_to_the_batch_sizes_that_the_constructor_takes():
    def make(envs):
        if envs > 16:
            raise ValueError("too many envs")
        return Walkers(envs=envs)

    report = ms.diagnose(make, sizes={"envs": 4}, steps=6, only="long_play")
    assert report.problems == [] and report.ran == ["long_play"]


def test_a_rare_event_takes_back_a_fact():
    report = ms.diagnose(PrizesByIndex, only=["facts", "alike", "long_play"])
    assert report.facts["alike"].holds is report.facts["cooperative"].holds is False


def test_the_report_says_what_was_never_seen():
    class Barren(Walkers):
        layout = ms.Layout(envs=4, horizon=3).group(
            "team", 3, observe=ms.Real(2), act=ms.Choice(4, masked=True)
        )

        def transition(self, state, action):
            x = state["x"] + action["team"].unsqueeze(-1)
            return ms.Step({"x": x}, reward={"team": torch.zeros_like(x[..., :1])})

        def observe(self, state):
            legal = (torch.arange(4) != 2).expand(*self.shape_of("team"), 4)
            return {"team": {"observation": state["x"], "action_mask": legal}}

    report = ms.diagnose(Barren, only="outputs")
    assert report.unseen == [
        "team.reward never varied: it was always 0",
        "no episode terminated",
        "team.action_mask never allowed option 2",
    ]
    assert "never seen: no episode terminated" in str(report)
    assert ms.diagnose(Walkers, only="outputs").unseen == ["no episode terminated"]


class Shaky(ms.Env):
    layout = ms.Layout(envs=4, horizon=4).group("team", 3, observe=ms.Real(1), act=ms.Real(1, 0, 1))

    def _reset(self, tensordict, **kwargs):
        rows = self.reset_mask(tensordict)
        if not hasattr(self, "x"):
            self.x, self.load = torch.zeros(2, *self.shape_of("team"), 1).clone().unbind()
        self.x[rows] = 0
        self.empty(rows)
        return self.pack({"team": self.x + self.load})

    def empty(self, rows):
        self.load[:] = 0

    def _step(self, tensordict):
        self.x, self.load = self.x + tensordict["team", "action"], self.load + 1
        return self.pack({"team": self.x + self.load}, reward={"team": self.x})


class Lazy(Shaky):
    total = None

    def empty(self, rows):
        if self.total is None:
            self.total = 0
        self.load[rows] = self.total

    def _step(self, tensordict):
        self.total += 1
        return super()._step(tensordict)


@pytest.mark.parametrize(
    ("target", "check", "source"),
    [(Shaky, "independence", "self.load[:] = 0"), (Lazy, "resets", "self.total = 0")],
)
def test_a_reset_that_does_too_much_or_too_little_has_its_line(target, check, source):
    (problem,) = ms.diagnose(target, only=check).problems
    assert source in linecache.getline(*problem.location)


@pytest.mark.parametrize(
    ("tries", "chance", "n_tests"), [(30, 0.5, 1), (200, 0.01, 7), (9, 0.1, 3)]
)
def test_the_significance_test_is_the_binomial_tail(tries, chance, n_tests):
    terms = [
        math.comb(tries, k) * chance**k * (1 - chance) ** (tries - k) for k in range(tries + 1)
    ]
    for hits in range(tries + 1):
        is_rare = sum(terms[hits:]) * n_tests * TEST_KINDS <= FALSE_ALARMS
        assert bool(is_beyond_chance(hits, tries, chance, n_tests)) is is_rare


def test_an_event_at_the_first_step_of_one_env_leaves_a_flattened_state_alike():
    factory = EnvFactory(Unbatched, {"n_agents": 3}, {"num_envs": 1})
    run_checks(tester := EnvTester(factory, Options()), CHECKS, only=["sizes"])
    facts = alike_in_rounds(tester, factory.sizes, lambda specs: {9: 1}, ends_in_event=True)
    assert facts["agents"].holds
