"""Whether the env can be built, and the faults that show in its specs alone."""

from __future__ import annotations

from collections.abc import Iterator

from marlspec.harness.findings import Blocks, Finding, NotRun
from marlspec.harness.plays.draws import seed_globals
from marlspec.harness.plays.factory import NotAnEnv, declarations, discard
from marlspec.harness.plays.monitor import problems_of
from marlspec.harness.scheduler import Check, Skip
from marlspec.harness.tester import EnvTester, Traits
from marlspec.layout.validation.spec_problems import spec_problems
from marlspec.problems import SpecError, did_you_mean, refusal

_UNBUILT = "the env could not be built"


def check_specs(tester: EnvTester) -> Iterator[Finding]:
    if tester.traits is None:
        tester.traits = _traits(tester)
    for promise in tester.promises:
        _, colon, group = promise.partition(":")
        if colon and group not in tester.specs.groups:
            message = f"cannot promise {promise!r}: the env has no group {group!r}"
            raise refusal(message, did_you_mean(group, tester.specs.groups), code="bad_argument")
    if reason := tester.factory.why_copies_differ:
        yield NotRun("of the instance that was given", reason, is_needed=True)
    for problem in spec_problems(tester.specs):
        yield tester.found_at(tester.factory.sizes, problem)
        if problem.severity == "error" and problem.code not in ("group_map", "group_shape"):
            yield Blocks("the env's specs must be mended first")


def _traits(tester: EnvTester) -> Traits:
    factory, env = tester.factory, None
    seed_globals(tester.options.seed)
    try:
        env = factory.first()
        declared = declarations(env)
    except NotAnEnv as error:
        raise SpecError(error.problems) from None
    except (Exception, SystemExit) as error:
        is_refusal = isinstance(error, SpecError) and error.problems[0].code == "bad_argument"
        # The caller's mistake: a promise that is no fact, or arguments that the env refuses.
        if is_refusal and (env is not None or factory.sizes or factory.kwargs):
            raise
        raise Skip(_UNBUILT, [*problems_of(error), Blocks(_UNBUILT)]) from None
    try:
        return Traits.of(env, *declared)
    finally:
        if factory.instance is None:
            discard(env)


CHECK = Check("specs", check_specs, needs=(), always=True, is_needed=True)
