"""Validates raw outputs against the specs, in partial resets and in whole episodes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torchrl import logger
from torchrl.envs import check_env_specs

from marlspec._compat.env_base import tap
from marlspec.harness.experiments import Check, Experiment, Plan
from marlspec.harness.findings import Blocks, Finding, NotRun, Skip
from marlspec.harness.plays.actions import RANDOM
from marlspec.harness.tape.lines import raising_line
from marlspec.harness.tester import EnvTester
from marlspec.problems import Problem, describe
from marlspec.report.codes import OWNERSHIP


def check_outputs(tester: EnvTester) -> Plan:
    first, whole = tester.validated_experiments(partial(_faults, tester))
    yield first
    if not (tester.report.errors or tester.env.library):
        yield Experiment("by TorchRL's own check", 5, partial(_refusals, tester))
    yield whole


def _refusals(tester: EnvTester) -> Iterator[Problem]:
    """What `check_env_specs` finds. If it samples past a mask, it is given legal actions."""
    error = _refusal(tester, heeds_masks=False)
    if error and any(leaf.mask for leaf in tester.specs.actions):
        error = _refusal(tester, heeds_masks=True)
    if error:
        message = f"TorchRL's check_env_specs fails, with {describe(error)}"
        hint, line = "run it, to see its whole message", raising_line(error)
        problem = Problem("torchrl_refuses", message, None, hint, location=line)
        yield tester.found_at(tester.factory.sizes, problem)


def _refusal(tester: EnvTester, heeds_masks: bool) -> Exception | None:
    def legal(sample: Any, *given: Any) -> Any:
        values = player.specs.read(data := sample(*given))
        for leaf in (x for x in player.specs.actions if x.mask):
            values[leaf.key].copy_(RANDOM.choose(leaf, values, tester.seed, 0))
        return data

    with tester.player(tester.factory.sizes) as player:
        player.seed()
        if heeds_masks:
            tap(player.env, "rand_action", legal)
        logger.addFilter(hush := lambda record: False)  # it logs its success
        try:
            check_env_specs(player.env)
        except Exception as error:
            return error
        finally:
            logger.removeFilter(hush)
    return None


def _faults(tester: EnvTester, whole: bool) -> Iterator[Finding]:
    try:
        result = tester.validated(whole)
    except Skip as cause:  # no env to play
        raise Skip(str(cause), [Blocks(str(cause))]) from None
    yield from tester.problems_in(result, lambda code: code not in OWNERSHIP)
    if result.halted:
        yield Blocks("the env's outputs must be fixed first")
    elif whole and not tester.episodes:
        reason = f"no episode ended within {tester.steps} steps; if they do end, raise steps="
        yield NotRun("at an episode's end", reason)


CHECK = Check("outputs", check_outputs, needs=("specs",), is_needed=True)
