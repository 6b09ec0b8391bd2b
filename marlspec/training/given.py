"""The policies that a training script is given: one to start from, and fixed ones."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn

from marlspec.envs.preflight import keeping_torch_state
from marlspec.layout.bounds import moved
from marlspec.layout.layout import Layout
from marlspec.layout.validation.rules import align
from marlspec.problems import bad_argument, did_you_mean, refusal
from marlspec.sequences.memory import memories
from marlspec.training.frozen import in_eval_mode
from marlspec.training.policies import Actor, Greedy
from marlspec.training.presence import LEFT_OUT

Network = Callable[[str], nn.Module]


class Fixed(TensorDictModuleBase):
    """Plays one group by a policy, or only its agents in `seats`, and drops its other outputs.

    `left_out` are all of the group's agents that are fixed, by this policy or by another.
    """

    def __init__(
        self,
        layout: Layout,
        group: str,
        policy: Any,
        seats: Collection[int] | None = None,
        left_out: Collection[int] = (),
    ) -> None:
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
        self.played = [*self.actions, *(("next", *key) for key in states if key[:-1] == prefix)]
        self.mark, self.is_whole = (*prefix, LEFT_OUT), seats is None
        self.out_keys = self.played + [self.mark] * (not self.is_whole)
        agents = range(layout.groups[group])
        # [agent], and not buffers, since a policy is not moved with the env.
        self.seats, self.left_out = (
            torch.tensor([i in x for i in agents], device="cpu") for x in (seats or (), left_out)
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        with in_eval_mode(self.policy):
            out = self.policy(tensordict.exclude(*self.actions).copy())
        for key in self.actions:
            if not isinstance(out, TensorDictBase) or key not in out.keys(True):
                hint = "pass a policy that returns its tensordict, with the group's actions"
                raise refusal("the fixed policy did not write it", hint, key, "missing_key")
        out = out.select(*self.played)
        if self.is_whole:
            return tensordict.update(out)
        device, lead = out[self.actions[0]].device, (*tensordict.shape, len(self.seats))
        for key in self.played:
            if (others := tensordict.get(key, None)) is not None:
                if out[key].shape != others.shape:
                    message = f"the fixed policy wrote it as {list(out[key].shape)}"
                    hint = f"write the whole group's, as {list(others.shape)}"
                    raise refusal(message, hint, key, "wrong_shape")
                seats = align(moved(self.seats, device).expand(lead), others)
                out[key] = out[key].where(seats, others)
        out[self.mark] = moved(self.left_out, device).expand(lead).unsqueeze(-1).clone()
        return tensordict.update(out)


class Overruled(nn.Module):
    """A policy, and then the fixed ones."""

    def __init__(self, policy: Any, fixed: list[Fixed]) -> None:
        super().__init__()
        self.policy, self.fixed = policy, nn.ModuleList(fixed)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for policy in (self.policy, *self.fixed):
            tensordict = policy(tensordict)
        return tensordict


def fixed_policies(
    layout: Layout, fixed: Mapping[Any, Any] | None, network_of: Network | None = None
) -> list[Fixed]:
    """From policies by group, by an agent's name, or by a group and an index.

    A path stands for the group's network in that checkpoint, which `network_of` builds.
    """
    hint = 'pass a dict from groups or agents to policies, such as {"prey": policy}'
    given = fixed.values() if isinstance(fixed, Mapping) else [fixed] * (fixed is not None)
    if not isinstance(fixed, Mapping | None) or not all(callable(x) or is_path(x) for x in given):
        raise bad_argument("fixed= is not a dict of policies", hint)
    places = {name: _place_of(layout, name) for name in fixed or ()}
    found = []
    for name, (group, seat) in places.items():
        seats = [x for other, x in places.values() if other == group]
        if len(set(seats)) < len(seats) or (None in seats and len(seats) > 1):
            raise bad_argument(f"fixed= names an agent of {group!r} twice", "keep one of the two")
        policy = (fixed or {})[name]
        if network_of is None:
            refuse_path(policy)
        elif is_path(policy):
            with keeping_torch_state():
                policy = loaded(policy, group, network_of(group))
        found.append(Fixed(layout, group, policy, None if seat is None else [seat], seats))  # type: ignore[arg-type]
    return found


def learning_groups(layout: Layout, fixed: Collection[Fixed]) -> list[str]:
    """Those that act, and have an agent that is not fixed."""
    taken = {x.group for x in fixed if x.is_whole or x.left_out.all()}
    groups = [x for x in layout.groups if layout.keys(x).actions and x not in taken]
    if fixed and not groups:
        hint = "leave the agents that learn out of fixed="
        raise bad_argument("every group is fixed, so nothing learns", hint)
    return groups


def _place_of(layout: Layout, name: Any) -> tuple[str, int | None]:
    """The group that a key of `fixed=` names, and the agent's index if it names only one."""
    acting = {x: agents for x, agents in layout.group_map.items() if layout.keys(x).actions}
    if name in acting:
        return name, None
    for group, agents in acting.items():
        for seat, agent in enumerate(agents):
            if name in (agent, (group, seat)):
                return group, seat
    known = [*acting, *(agent for agents in acting.values() for agent in agents)]
    message = f"fixed= names {name!r}, which is no group that acts, and no agent of one"
    raise bad_argument(message, did_you_mean(str(name), known))


def is_path(policy: Any) -> bool:
    return isinstance(policy, str | os.PathLike)


def refuse_path(policy: Any) -> None:
    if is_path(policy):
        hint = f"train(env, ..., checkpoint={os.fspath(policy)!r}) returns a finished run's policy"
        raise bad_argument(f"{policy} holds weights, and no networks to put them in", hint)


def loaded(path: Any, group: str, network: nn.Module) -> nn.Module:
    """The network, with the weights that play the group in a checkpoint."""
    if (weights := _actors_in(path).get(group)) is None:
        message = f"{path} holds no policy for {group!r}"
        raise bad_argument(message, "name the checkpoint of a run that trained that group")
    if {name: getattr(x, "shape", None) for name, x in weights.items()} != _shapes(network):
        message = f"the weights in {path} do not fit the network of {group!r}"
        raise bad_argument(message, "use the script, the sizes and the networks= that wrote it")
    network.load_state_dict(weights)
    return network


def _actors_in(path: Any) -> dict[str, dict[str, Any]]:
    """Each trained group's weights, by the names under which the scripts save their parts."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        parts = saved["parts"]
    except Exception as error:
        message = f"{path} is not a training checkpoint: {error!r:.200}"
        raise refusal(message, "name a file that checkpoint= wrote", code="bad_file") from error

    def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
        return {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}

    if "loss" in parts:  # QMIX's, which has the Q-network's weights and two notes on them
        weights = under("local_value_network_params.", parts["loss"])
        group = saved.get("settled", {}).get("group")
        return {group: {k: x for k, x in weights.items() if "__" not in k}}
    networks = ((name.rpartition("."), state) for name, state in parts.items())
    return {name[0]: under("0.", state) for name, state in networks if name[2] == "networks"}


def start_from(policy: Any, networks: Mapping[str, nn.Module], layout: Layout) -> None:
    """Copy into each group's network the weights with which `policy` plays it, if it does."""
    if is_path(policy):
        known = networks.keys() & _actors_in(policy).keys()
        for group in known or networks:
            loaded(policy, group, networks[group])
        return
    if not isinstance(policy, nn.Module):
        message = f"policy= is a {type(policy).__name__}, which has no weights to start from"
        raise bad_argument(message, "pass what train() returned, or a checkpoint's path")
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
    """Of a joint policy, the group's actor and its fixed agents."""
    action = layout.keys(group).actions[0]
    parts = [x for x in policy if action in x.out_keys] if _is_joint(policy) else []
    return TensorDictSequential(*parts) if len(parts) > 1 else parts[0] if parts else policy


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
