"""`check` and `diagnose`: every check of an env."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from typing import Any

from marlspec.api.arguments import CHECKS, known_codes, known_limits
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.plays.factory import EnvFactory, Target
from marlspec.harness.scheduler import Budget, run_checks
from marlspec.harness.tester import EnvTester, Options, has_groups
from marlspec.problems import bad_argument, did_you_mean
from marlspec.report.facts import MEANINGS, Fact, fact_in, known_promises
from marlspec.report.report import Report


def check(target: Target, *, strict: bool = False, **options: Any) -> Report:
    """Run `diagnose`, and raise if it finds an error.

    Args:
        target: A TorchRL, PettingZoo or Gymnasium env, as an instance, a class or a factory.
        strict: Whether warnings fail too.
        **options: The keyword arguments of `diagnose`.

    Returns:
        The report, if the env passes.

    Raises:
        SpecError: With every error found, or for a wrong call.

    Examples:
        >>> from marlspec.examples import Swarm
        >>> check(Swarm, kwargs={"horizon": 4}).problems
        []
    """
    return diagnose(target, **options).raise_errors(strict)


def diagnose(
    target: Target,
    *,
    sizes: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    policy: Any = None,
    seed: int = 0,
    steps: int | None = None,
    ignore: Collection[str] | str = (),
    progress: Callable[[str], object] = lambda name: None,
    promises: Collection[str] | str = (),
    seconds: float | None = None,
    only: Collection[str] | str | None = None,
    rules: Collection[Callable[..., Any]] | Callable[..., Any] = (),
) -> Report:
    """Look for faults in an env, and find out the facts of its game.

    Args:
        target: A TorchRL, PettingZoo or Gymnasium env, as an instance, a class or a factory.
        sizes: The constructor's keywords that may be varied, at your own values.
        kwargs: The constructor's other keywords.
        policy: A policy to check against the env.
        seed: The same seed gives the same report, unless `seconds` cuts it short.
        steps: The most steps of one episode. By default that is 200, and more in `long_play`.
        ignore: Codes of problems to leave out.
        progress: A function that is called with each check's name as it starts.
        promises: Facts that must hold, such as `"alike"` or `"alike:prey"`. They add to the
            `promises` of an `ms.Env`.
        seconds: A time budget. The needed checks go first, and `long_play` gets what is left.
            An experiment that does not fit is listed as skipped, or as `incomplete` if needed.
        only: The checks to run, by name. Giving `policy`, `promises` or `rules` adds its check.
        rules: Functions of a step's tensordict that must return only True. They add to the env's
            own methods that are marked with `rule`.

    Returns:
        The report. A fault in the env never raises.

    Raises:
        SpecError: For a wrong call.
    """
    seconds = known_limits(seed, steps, seconds)
    options = Options(seed, steps, policy, known_promises(promises), _known_rules(rules))
    chosen = None if only is None else _known_checks(only, options)
    factory = EnvFactory(target, sizes, kwargs)
    tester = EnvTester(factory, options, known_codes(ignore), Budget(seconds))
    with keeping_random_state(), closing(tester):
        report = run_checks(tester, CHECKS, chosen, progress)
    if tester.promises and "promises" not in (*report.ran, *report.skipped):
        report.skipped["promises"] = "only= leaves out those that the env declares"
    if tester.traits and tester.traits.has_rules and "rules" not in (*report.ran, *report.skipped):
        report.skipped["rules"] = "only= leaves out those that the env declares"
    report.unseen = list(tester.unseen.lines(tester.specs)) if tester.traits else []
    report.facts = {
        x: fact_in(report.facts, report.skipped, x, has_groups(tester)) for x in MEANINGS
    } | report.facts
    return report


def facts_of(
    target: Target, kwargs: Mapping[str, Any], seed: int, seconds: float | None
) -> dict[str, Fact]:
    only = ("facts", "alike")
    return diagnose(target, kwargs=kwargs, seed=seed, only=only, seconds=seconds).facts


def _known_rules(rules: Any) -> list[Callable[..., Any]]:
    chosen = list(rules) if isinstance(rules, list | tuple | set | frozenset) else [rules]
    for rule in (rule for rule in chosen if not callable(rule)):
        message = f"a {type(rule).__name__} cannot be a rule"
        raise bad_argument(message, "pass a list of functions of a step's tensordict")
    return chosen


def _known_checks(only: Collection[str] | str, options: Options) -> list[str]:
    """The check names as a list. Raises for a misspelt name or none, which would check nothing."""
    chosen = list(only) if isinstance(only, Collection) and not isinstance(only, str) else [only]
    names = [check.name for check in CHECKS]
    if not chosen:
        raise bad_argument("only= names no check", "pass None to run them all")
    for name in chosen:
        if name not in names:
            hint = did_you_mean(name, names)
            raise bad_argument(f"there is no check {name!r}", hint)
    given = {
        "policy": options.policy is not None,
        "promises": options.promises,
        "rules": options.rules,
    }
    return [*chosen, *(name for name, is_given in given.items() if is_given)]
