"""`check_policy`: check an actor, a critic or a Q-network against a layout, before training."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tensordict.nn import TensorDictModule
from torchrl.envs import EnvBase

from marlspec.api.arguments import known_codes
from marlspec.harness.plays.factory import name_of
from marlspec.harness.scheduler import Budget
from marlspec.layout.layout import Layout
from marlspec.policy.checks import policy_report
from marlspec.problems import bad_argument
from marlspec.report.report import Report


def check_policy(
    policy: Any,
    layout: Layout | EnvBase,
    *,
    in_keys: Sequence[Any] | None = None,
    out_keys: Sequence[Any] | None = None,
    seed: int = 0,
    ignore: Collection[str] | str = (),
    strict: bool = False,
) -> Report:
    """Try a policy on acting batches, replay minibatches and `[env, time]` batches.

    Args:
        policy: A TensorDict module, a function of a tensordict, or a plain `nn.Module`. The check
            leaves it unchanged.
        layout: A layout, or an env if transforms or primers add inputs.
        in_keys: The keys that a plain module reads.
        out_keys: The keys that a plain module writes.
        seed: The same seed gives the same report.
        ignore: Codes of problems to leave out.
        strict: Whether warnings fail too.

    Returns:
        The report, if the policy passes.

    Raises:
        SpecError: With every error found, or for a wrong call.

    Examples:
        >>> from torch import nn
        >>> from marlspec.examples import Swarm
        >>> critic, keys = nn.Linear(4, 1), Swarm.layout.keys("agents")
        >>> reads, writes = [keys.observation], [keys.value]
        >>> check_policy(critic, Swarm.layout, in_keys=reads, out_keys=writes).errors
        []
    """
    ignored, name = known_codes(ignore), name_of(policy)
    if (in_keys is None) != (out_keys is None):
        raise bad_argument("only one set of keys is given", "give in_keys and out_keys")
    if in_keys is not None and callable(policy):
        policy = TensorDictModule(policy, in_keys, out_keys)
    report = policy_report(policy, layout, seed, ignored, Budget())
    return replace(report, target=name).raise_errors(strict)
