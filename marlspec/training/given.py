"""The policies that a training script is given: one to start from, and fixed ones."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn

from marlspec.layout.layout import Layout
from marlspec.problems import bad_argument, did_you_mean, refusal
from marlspec.sequences.memory import memories
from marlspec.training.policies import Actor, Greedy


class Fixed(TensorDictModuleBase):
    """Plays one group by a policy, and drops whatever else that policy writes."""

    def __init__(self, layout: Layout, group: str, policy: Any) -> None:
        super().__init__()
        self.group, self.policy = group, _part_for(policy, layout, group)
        self.actions = list(layout.keys(group).actions)
        modules = self.policy.modules() if isinstance(self.policy, nn.Module) else ()
        trained: list[Any] = [x for x in modules if isinstance(x, Actor | Greedy | Fixed)]
        if trained and not any(self.actions[0] in x.out_keys for x in trained):
            warnings.warn(
                f"no network in the fixed policy of {group!r} plays that group", stacklevel=4
            )
        prefix = layout.key_of(group)
        states = [key for memory in memories(self.policy) for key in memory.state_keys]
        self.in_keys = list(getattr(self.policy, "in_keys", ()))
        self.out_keys = [*self.actions, *(("next", *key) for key in states if key[:-1] == prefix)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self.policy(tensordict.exclude(*self.actions).copy())
        for key in self.actions:
            if not isinstance(out, TensorDictBase) or key not in out.keys(True):
                hint = "pass a policy that returns its tensordict, with the group's actions"
                raise refusal("the fixed policy did not write it", hint, key, "missing_key")
        return tensordict.update(out.select(*self.out_keys))


def fixed_policies(
    layout: Layout, fixed: Mapping[str, Any] | None, learner: str | None = None
) -> dict[str, Fixed]:
    """By group. At least one group that acts is left to learn, and `learner` is among those."""
    if not isinstance(fixed, Mapping | None) or not all(map(callable, (fixed or {}).values())):
        hint = 'pass a dict from groups to policies, such as {"prey": policy}'
        raise bad_argument("fixed= is not a dict of policies", hint)
    acting = [group for group in layout.groups if layout.keys(group).actions]
    for group in fixed or ():
        if group not in acting:
            message = f"fixed= names {group!r}, which is no group that acts"
            raise bad_argument(message, did_you_mean(group, acting))
    if fixed and (learner in fixed or len(fixed) == len(acting)):
        hint = "leave the group that learns out of fixed="
        raise bad_argument(f"{learner or 'every group'} is fixed, so nothing learns", hint)
    return {group: Fixed(layout, group, policy) for group, policy in (fixed or {}).items()}


def start_from(policy: Any, networks: Mapping[str, nn.Module], layout: Layout) -> None:
    """Copy into each group's network the weights with which `policy` plays it, if it does."""
    if not isinstance(policy, nn.Module):
        message = f"policy= is a {type(policy).__name__}, which has no weights to start from"
        raise bad_argument(message, "pass what train() returned")
    players = {g: _players(policy, layout.keys(g).actions) for g in networks}
    if not any(players.values()):
        message = f"policy= plays none of the groups that learn: {', '.join(networks)}"
        raise bad_argument(message, "for a group that does not learn, use fixed=")
    for group, network in networks.items():
        fitting = [x for x in players[group] if _shapes(x) == _shapes(network)]
        if fitting:
            network.load_state_dict(fitting[0].state_dict())
        elif any(_shapes(x) for x in players[group]):
            message = f"the weights of policy= do not fit the network of {group!r}"
            raise bad_argument(message, "pass the networks= that made it")


def _players(policy: nn.Module, actions: Collection[Any]) -> list[nn.Module]:
    """The modules that write these actions, less those that play other groups too."""
    writers = [x for x in policy.modules() if set(actions) <= set(getattr(x, "out_keys", ()))]
    return [x for x in writers if not _is_joint(x)]


def _is_joint(policy: Any) -> bool:
    """Whether it is the groups' own policies in a row, as MAPPO returns them."""
    is_row = type(policy) is TensorDictSequential
    return is_row and all(isinstance(part, Actor | Fixed) for part in policy)


def _part_for(policy: Any, layout: Layout, group: str) -> Any:
    parts = _players(policy, layout.keys(group).actions) if _is_joint(policy) else []
    return parts[0] if parts else policy


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
