"""A marlspec env as a PettingZoo parallel env, and a layout from a PettingZoo env."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marlspec._extras import require
from marlspec.envs.env import Env
from marlspec.envs.packing.dicts import nest
from marlspec.envs.random_policy import RandomPolicy
from marlspec.interop.spaces import features_of, space_of, spaces
from marlspec.layout.layout import Envs, Layout
from marlspec.layout.leaves import Leaf
from marlspec.problems import Problem, SpecError, did_you_mean, refusal
from marlspec.validation.forms import form_problem

_ParallelEnv: Any = require("pettingzoo", "pettingzoo").ParallelEnv

__all__ = ["layout_of", "to_parallel_env"]


def to_parallel_env(env: Env) -> Any:
    """PettingZoo's view of an env built with `envs=1` or `envs=None`.

    An agent that dies leaves `agents`. Its reward is the sum of its own and the shared ones.
    """
    if not isinstance(env, Env) or env.batch_size.numel() != 1:
        message = "PettingZoo runs one marlspec env at a time"
        raise refusal(message, "build it with envs=1 or envs=None", code="bad_argument")
    for leaf in env.layout.leaves.values():
        if leaf.kind == "action" and leaf.group is None:
            hint = "move it to a group of one agent"
            raise refusal("every PettingZoo action is an agent's", hint, leaf.key, "bad_argument")
    return _Parallel(env)


def layout_of(env: Any, envs: Envs = None, horizon: int | None = None) -> Layout:
    """A layout from a PettingZoo env's spaces.

    Agents form a group when their spaces, and their names but for a final number, are the same.
    """
    groups: list[tuple[str, Any, Any, list[str]]] = []
    for agent in env.possible_agents:
        kind = (
            re.sub(r"[_-]?\d+$", "", str(agent)) or "agents",
            env.observation_space(agent),
            env.action_space(agent),
        )
        if not any(group[:3] == kind for group in groups):
            groups.append((*kind, []))
        next(group for group in groups if group[:3] == kind)[3].append(str(agent))
    layout = Layout(envs, horizon)
    for stem, seen, acted, agents in groups:
        name = agents[0] if sum(group[0] == stem for group in groups) > 1 else stem
        masked = isinstance(seen, spaces.Dict) and "action_mask" in seen.spaces
        if masked:
            seen = spaces.Dict([pair for pair in seen.items() if pair[0] != "action_mask"])
        layout = layout.group(
            name,
            agents,
            observe=features_of(seen, (name,)),
            act=features_of(acted, (name,), masked),
        )
    state = getattr(env, "state_space", None)
    return layout if state is None else layout.shared({"state": features_of(state, ("state",))})


def _arranged(leaves: Sequence[Leaf], value: Callable[[Leaf], Any], wrap: Any = dict) -> Any:
    """One leaf's value bare, or several in nested dicts."""

    def wrapped(node: Any) -> Any:
        return wrap({k: wrapped(v) for k, v in node.items()}) if type(node) is dict else node

    if len(leaves) == 1:
        return value(leaves[0])
    return wrapped(nest({leaf.key[bool(leaf.group) :]: value(leaf) for leaf in leaves}))


class _Parallel(_ParallelEnv):
    def __init__(self, env: Env) -> None:
        self.env, self.layout, self.filler = env, env.layout, RandomPolicy(env)
        self.metadata, self.render_mode = {"name": type(env).__name__, "render_modes": []}, None
        self.seats = {a: (g, i) for g, names in env.group_map.items() for i, a in enumerate(names)}
        self.possible_agents, self.agents = list(self.seats), list[str]()
        self.observation_spaces, self.action_spaces, self.leaf_spaces = {}, {}, {}
        for agent, (group, i) in self.seats.items():
            own = {x.key: space_of(x, i) for x in (*self._seen(group), *self._of(group, "action"))}
            self.leaf_spaces[agent], pick = own, lambda leaf, own=own: own[leaf.key]
            self.observation_spaces[agent] = _arranged(self._seen(group), pick, spaces.Dict)
            self.action_spaces[agent] = _arranged(self._of(group, "action"), pick, spaces.Dict)
        if shared := self._of(None, "observation"):
            self.state_space = _arranged(shared, lambda leaf: space_of(leaf, 0), spaces.Dict)

    def _of(self, group: str | None, *kinds: str) -> list[Leaf]:
        return [x for x in self.layout.leaves.values() if x.group == group and x.kind in kinds]

    def _seen(self, group: str) -> list[Leaf]:
        return self._of(group, "observation", "padding", "action_mask")

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.set_seed(seed)
        self.data = self.env.reset()
        self.agents = [agent for agent in self.possible_agents if self._lives(agent)]
        return self._observations(), self._infos()

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self.agents:
            raise refusal("no episode is running", "call reset() first", code="bad_argument")
        self._check_agents(actions)
        given = self.data.copy()
        with torch.random.fork_rng([]):  # the dead take some legal action, the same on every run
            torch.default_generator.manual_seed(0)
            self.filler(given)
        for agent in self.agents:
            self._write(given, agent, actions[agent])
        self.data = self.env.step(given)["next"]
        rewards = {agent: self._reward(agent) for agent in self.agents}
        terminated = {a: bool(self.data["terminated"]) or not self._lives(a) for a in self.agents}
        truncated = {a: bool(self.data["truncated"]) and not terminated[a] for a in self.agents}
        result = self._observations(), rewards, terminated, truncated, self._infos()
        self.agents = [
            agent for agent in self.agents if not (terminated[agent] or truncated[agent])
        ]
        return result

    def state(self) -> Any:
        if not (shared := self._of(None, "observation")):
            raise NotImplementedError("the layout has no shared observation")
        return _arranged(shared, lambda leaf: self._read(leaf, 0))

    def close(self) -> None:
        self.env.close()

    def _check_agents(self, actions: Mapping[str, Any]) -> None:
        problems = [
            Problem("unknown_key", "there is no such agent", (str(a),), did_you_mean(a, self.seats))
            for a in actions
            if a not in self.seats
        ]
        absent = [
            a for a in self.agents if a not in actions and self._of(self.seats[a][0], "action")
        ]
        problems += [
            Problem("missing_key", "it was given no action", (a,), "add one") for a in absent
        ]
        if problems:
            raise SpecError(problems)

    def _write(self, given: TensorDictBase, agent: str, action: Any) -> None:
        group, i = self.seats[agent]
        leaves = self._of(group, "action")
        for leaf in leaves:
            value = action
            for name in leaf.key[1:] if len(leaves) > 1 else ():
                value = value[name]
            value = torch.as_tensor(np.array(value))
            if leaf.n and leaf.one_hot:
                value = leaf.encode(value.long())
            if leaf.dtype.is_floating_point or not value.is_floating_point():
                value = value.to(leaf.dtype)
            slot = given[leaf.key].view(-1, *leaf.shape[leaf.lead :])[i]
            own = Leaf(
                (agent, *leaf.key[1:]), "action", leaf.axes[leaf.lead :], leaf.dtype, n=leaf.n
            )
            if problem := form_problem(own, value):
                raise SpecError([problem])
            slot.copy_(value)

    def _read(self, leaf: Leaf, index: int) -> Any:
        value = self.data[leaf.key].reshape(-1, *leaf.shape[leaf.lead :])[index]
        dtype = {torch.bool: torch.int8, torch.bfloat16: torch.float32}.get(
            value.dtype, value.dtype
        )
        array = value.to("cpu", dtype, copy=True).numpy()
        return array[()] if leaf.n and not array.ndim else array

    def _lives(self, agent: str) -> bool:
        group, i = self.seats[agent]
        return all(self._read(leaf, i) for leaf in self._of(group, "alive"))

    def _reward(self, agent: str) -> float:
        group, i = self.seats[agent]
        own = sum(self._read(leaf, i).sum() for leaf in self._of(group, "reward"))
        return float(own + sum(self._read(leaf, 0).sum() for leaf in self._of(None, "reward")))

    def _observations(self) -> dict[str, Any]:
        seen = {}
        for agent in self.agents:
            group, i = self.seats[agent]
            seen[agent] = _arranged(self._seen(group), lambda leaf, i=i: self._read(leaf, i))  # type: ignore[misc]
            for leaf in self._of(group, "action"):
                if leaf.mask:
                    legal = self._read(self.layout.leaves[leaf.mask], i)
                    self.leaf_spaces[agent][leaf.key].legal = _gymnasium_mask(legal, leaf.n)
        return seen

    def _infos(self) -> dict[str, Any]:
        infos = {}
        for agent in self.agents:
            group, i = self.seats[agent]
            shared = {x.key[1:] or x.key: self._read(x, 0) for x in self._of(None, "info")}
            own = {x.key[2:] or x.key[1:]: self._read(x, i) for x in self._of(group, "info")}
            infos[agent] = nest(shared | own)
        return infos


def _gymnasium_mask(legal: Any, n: Any) -> Any:
    """Nested tuples, with one array for each slot."""
    if legal.ndim > 1:
        return tuple(_gymnasium_mask(row, n) for row in legal)
    return tuple(np.split(legal, np.cumsum(n)[:-1])) if isinstance(n, tuple) else legal
