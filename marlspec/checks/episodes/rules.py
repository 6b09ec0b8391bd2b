"""The author's own rules, asked all through play that seeks rare events."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase

from marlspec.compare.from_seeds import search
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.rules import rules_of
from marlspec.harness.coverage import Coverage
from marlspec.harness.findings import Finding, NotRun
from marlspec.harness.plays.draws import seed_globals
from marlspec.harness.plays.factory import authored
from marlspec.harness.plays.player import Player
from marlspec.harness.plays.result import Attention, Frame
from marlspec.harness.scheduler import OUT_OF_TIME, Check, Clock, Depth
from marlspec.harness.states.guided_play import Walk
from marlspec.harness.states.hooks import Port
from marlspec.harness.states.rules import BadRule, Rule, Rules
from marlspec.harness.states.transitions import Cases
from marlspec.harness.tester import EnvTester
from marlspec.layout.axes import UNBOUNDED
from marlspec.problems import Problem

STARTS = 4096
MOST_STEPS = 2**17  # summed over the rows, for a game in which new things never stop coming


def check_rules(tester: EnvTester) -> Iterator[Finding]:
    with tester.player(tester.factory.sizes, Attention(keep="flags")) as player:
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
            yield from _of_tensordicts(tester, player, rules)
    if player.monitor.faults:
        yield from tester.problems_in(player.record(tester.opening(), []))
        yield NotRun("past the env's failure", "mend that first", is_needed=True)


def _name(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _of_states(tester: EnvTester, env: FunctionalEnv) -> Iterator[Finding]:
    if any(UNBOUNDED in leaf.shape for leaf in env.layout.tensors.values()):
        reason = (
            "@ms.rule methods cannot run where an axis has no limit; "
            "give diagnose the rules as functions of a tensordict, in rules="
        )
        yield NotRun(f"of {type(env).__name__}", reason, is_needed=True)
        return
    seed_globals(tester.options.seed)
    port = Port(env, tester.factory.call)
    rules, walk = Rules(port), Walk.of_itself(port, tester.options.seed, Clock(tester.allowance))
    coverage = Coverage.of(port.outputs.values())
    count = min(STARTS, 4 * port.width)
    yield from rules.problems(Cases.of_starts(port.sample_of_starts(count), {}, count))
    walk.starts()
    while rules.open:
        cases = walk.round()
        yield from rules.problems(cases)
        coverage.note(cases.theirs, len(cases))
        if tester.is_small or walk.is_done(coverage.is_unpaid) or coverage.steps >= MOST_STEPS:
            break
    if rules.open and walk.clock.left <= 0 and coverage.steps < walk.least:
        yield NotRun(f"past {coverage.steps:,} steps", OUT_OF_TIME)


def _of_tensordicts(
    tester: EnvTester, player: Player, rules: list[tuple[Rule, int | None]]
) -> Iterator[Problem]:
    """Each rule comes with the worker whose row it sees, or None if it sees the whole batch."""
    for _, frame, _ in search(tester, player):
        for rule, worker in () if frame.is_reset else list(rules):
            data = player.stepped if worker is None else player.stepped[worker]
            if problem := _problem(rule, data, frame, player, worker):
                # The workers of a batch each have the same rule.
                rules[:] = [
                    x for x in rules if x[0].code is not rule.code or x[0].name != rule.name
                ]
                yield tester.found_at(player.sizes, problem, tester.options.seed)
        if not rules or (tester.is_small and frame.age.max() > 1):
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


def _has_rules(tester: EnvTester) -> bool:
    return bool(tester.options.rules) or (tester.traits is not None and tester.traits.has_rules)


CHECK = Check(
    "rules",
    check_rules,
    needs=("outputs",),
    applies=_has_rules,
    depths=(Depth.SMALL, Depth.WHOLE),
    is_needed=True,
)
