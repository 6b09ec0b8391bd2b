"""The policy that was given with the env."""

from dataclasses import replace

from marlspec.checks.policy.check import policy_report
from marlspec.checks.replay.factory import close
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Check


def check_given_policy(tester: EnvTester) -> None:
    env = tester.factory.build(tester.factory.sizes)
    try:
        inner = policy_report(tester.policy, env, seed=tester.seed)
    finally:
        close(env)
    tester.found += [replace(problem, check="policy") for problem in inner.problems]
    tester.report.skipped.update({f"policy: {name}": why for name, why in inner.skipped.items()})


CHECK = Check("policy", check_given_policy, ("proof",), lambda tester: tester.policy is not None)
