"""The experiments that try to break the author's own rules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase

from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.rules import rules_of
from marlspec.harness.draws import seed_globals
from marlspec.harness.experiments import Experiment, Plan
from marlspec.harness.findings import NotRun
from marlspec.harness.plays.actions import STYLES
from marlspec.harness.plays.factory import authored
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Capture, Frame
from marlspec.harness.search import Search
from marlspec.harness.states.guided_play import GuidedPlay, SelfPlay
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.rules import BadRule, Rule, Rules
from marlspec.harness.states.transitions import Transitions
from marlspec.harness.tester import EnvTester
from marlspec.layout.axes import UNBOUNDED
from marlspec.problems import Problem

STARTS = 4096
EPISODES = 20  # at most, each of `steps`, for an env that keeps its own state


def rule_experiments(tester: EnvTester) -> Plan:
    with tester.player(tester.factory.sizes, Capture(keep="flags")) as player:
        owners = authored(player.env)
        first = owners[0]
        is_functional = isinstance(first, FunctionalEnv)
        if is_functional and rules_of(first):
            yield from _of_states(tester, first)
        rules: list[tuple[Rule, int | None]]
        rules = [(Rule(_name(x), x), None) for x in tester.options.rules]
        for row, owner in enumerate(() if is_functional else owners):
            worker = row if len(owners) > 1 else None
            rules += [(Rule(name, x), worker) for name, x in rules_of(owner).items()]
        if rules:
            search = Search(tester, player, tester.steps, STYLES[1:])
            test = partial(_of_tensordicts, search, rules)
            yield Experiment("in a first episode", tester.steps, partial(test, tester.steps))
            steps = EPISODES * tester.steps
            yield Experiment("in long play", steps, partial(test, steps))
    if player.monitor.faults:
        yield from tester.problems_in(player.result(tester.beginning(), []))
        yield NotRun("past the env's failure", "fix that first", is_needed=True)


def _name(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _of_states(tester: EnvTester, env: FunctionalEnv) -> Plan:
    if any(UNBOUNDED in leaf.shape for leaf in env.layout.tensors.values()):
        reason = (
            "@ms.rule methods cannot run where an axis has no limit; "
            "give diagnose the rules as functions of a tensordict, in rules="
        )
        yield NotRun(f"of {type(env).__name__}", reason, is_needed=True)
        return
    seed_globals(tester.seed)
    sim = Simulator(env, tester.factory.call)
    rules, count = Rules(sim), min(STARTS, 4 * sim.width)
    yield from rules.problems(Transitions.of_starts(sim.sample_of_starts(count), {}, count))
    guided = GuidedPlay(sim, SelfPlay(sim), tester.seed, tester.budget)
    guided.starts()

    def test() -> Iterator[Problem]:
        while rules.open and not guided.is_done:
            yield from rules.problems(guided.round())

    yield Experiment("of states", guided.most_steps, test)


def _of_tensordicts(
    search: Search, rules: list[tuple[Rule, int | None]], until: int
) -> Iterator[Problem]:
    """Test the rules at each step. Each comes with its worker's row, or None for the batch."""
    player = search.player
    for frame in search.frames(until):
        for rule, worker in () if frame.is_reset else list(rules):
            data = player.stepped if worker is None else player.stepped[worker]
            if problem := _problem(rule, data, frame, player, worker):
                # The workers of a batch each have the same rule.
                rules[:] = [x for x in rules if (x[0].code, x[0].name) != (rule.code, rule.name)]
                yield search.tester.found_at(player.sizes, problem)
        if not rules:
            return


def _problem(
    rule: Rule, data: TensorDictBase, frame: Frame, player: Player, worker: int | None
) -> Problem | None:
    if not rule.takes(1):
        return rule.problem("takes other arguments", "take one, a step's tensordict")
    with suppress(BadRule):
        if rule.verdict(data.clone()).all():
            return None
    try:
        holds = rule.verdict(data.clone(), follow=True)
    except BadRule as error:
        return replace(error.problem, location=rule.line)
    batch, age = data.batch_size, frame.age if worker is None else frame.age[worker]
    row: tuple[int, ...] = ()
    if batch and holds.shape[: len(batch)] == batch:
        is_broken = ~holds.cpu().unsqueeze(-1).flatten(len(batch)).all(-1)
        youngest = age.where(is_broken, age.max() + 1).argmin()
        row = tuple(map(int, torch.unravel_index(youngest, batch)))
    step = data[row].clone() if row else data.clone()
    action = step.select(*player.env.action_keys)
    when = f"at step {int(age[row].max())}" + (
        f", in env {', '.join(map(str, row))}" if row else ""
    )
    return replace(rule.broken(holds[row]), context=when, example=(step, action))
