"""Each fact that was promised must have been tried, and must hold."""

from __future__ import annotations

from marlspec.checks.facts import MEANINGS
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Check
from marlspec.problems import Problem


def check_promises(tester: EnvTester) -> None:
    for promise in tester.promises:
        fact, name = tester.fact(promise), promise.partition(":")[0]
        if fact.holds is None:
            message = f"the promise {promise!r} could not be tried: {fact.message}"
            hint = "remove the cause, or the promise"
        else:
            message = f"the promise {promise!r} is broken: {fact.message}"
            hint = f"it means that {MEANINGS[name]}; mend the env, or remove the promise"
        if not fact.holds:
            problem = Problem("broken_promise", message, fact.key, hint, location=fact.location)
            tester.found.append(problem)


CHECK = Check(
    "promises", check_promises, ("alike",), lambda tester: bool(tester.promises), always=True
)
