"""One marlspec env behind PettingZoo's parallel interface."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marlspec._extras import require
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.ported import written
from marlspec.envs.random_policy import RandomPolicy
from marlspec.envs.rendering import takes
from marlspec.interop.spaces import by_slot, mask_space, space_of, spaces
from marlspec.layout.flat import nest
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import MASK
from marlspec.layout.validation.forms import form_problem
from marlspec.problems import Problem, SpecError, bad_argument, did_you_mean, refusal

_ParallelEnv: Any = require("pettingzoo", "pettingzoo").ParallelEnv


def _arranged(leaves: Sequence[Leaf], value: Callable[[Leaf], Any], wrap: Any = dict) -> Any:
    """One leaf's value bare, or several in nested dicts."""

    def wrapped(node: Any) -> Any:
        return wrap({k: wrapped(v) for k, v in node.items()}) if type(node) is dict else node

    if len(leaves) == 1:
        return value(leaves[0])
    return wrapped(nest({leaf.key[bool(leaf.group) :]: value(leaf) for leaf in leaves}))


def _is_pettingzoos_mask(leaf: Leaf) -> bool:
    """Whether it is the entry that PettingZoo's tools hand to the action space's `sample`."""
    return leaf.kind == "action_mask" and leaf.key[1:] == (MASK,)


def _space(leaf: Leaf, agent: int) -> Any:
    return mask_space(leaf) if _is_pettingzoos_mask(leaf) else space_of(leaf, agent)


def _in_form(given: torch.Tensor, leaf: Leaf, agent: str) -> torch.Tensor:
    """An action in its leaf's dtype and encoding. One that would change its value is refused."""
    is_index = bool(leaf.n and leaf.one_hot)
    if given.is_floating_point() and not (leaf.dtype.is_floating_point or is_index):
        return given  # to be refused for its dtype
    value = given.to(torch.int64 if is_index else leaf.dtype)
    is_lost = value.double() != given.double()
    if is_index and (not isinstance(leaf.n, tuple) or value.shape[-1:] == (len(leaf.n),)):
        is_lost |= (value < 0) | (value >= torch.tensor(leaf.n))
    if not value.is_floating_point() and is_lost.any():
        message = f"{agent} was given {given[is_lost][0].item()}, which its action space lacks"
        raise refusal(message, "keep to the action space", leaf.key, "out_of_range")
    return leaf.encode(value) if is_index else value


class ExportedEnv(_ParallelEnv):
    """What `to_parallel_env` returns."""

    def __init__(self, env: Env, keep_dead: bool) -> None:
        self.keep_dead, self.departed = keep_dead, set[str]()
        self.env, self.layout, self.filler = env, env.layout, RandomPolicy(env)
        self.render_mode = "rgb_array" if env.renders else None
        modes = ["rgb_array"] if env.renders else []
        self.metadata = {"name": type(env).__name__, "render_modes": modes}
        self.seats = {a: (g, i) for g, names in env.group_map.items() for i, a in enumerate(names)}
        self.possible_agents, self.agents = list(self.seats), list[str]()
        self.observation_spaces, self.action_spaces, self.leaf_spaces = {}, {}, {}
        for agent, (group, i) in self.seats.items():
            own = {x.key: _space(x, i) for x in (*self._seen(group), *self._of(group, "action"))}
            self.leaf_spaces[agent], pick = own, lambda leaf, own=own: own[leaf.key]
            self.observation_spaces[agent] = _arranged(self._seen(group), pick, spaces.Dict)
            self.action_spaces[agent] = _arranged(self._of(group, "action"), pick, spaces.Dict)
        if shared := self._of(None, "observation"):
            self.state_space = _arranged(shared, lambda leaf: space_of(leaf, 0), spaces.Dict)

    def _of(self, group: str | None, *kinds: str) -> list[Leaf]:
        return [x for x in self.layout.tensors.values() if x.group == group and x.kind in kinds]

    def _seen(self, group: str) -> list[Leaf]:
        return self._of(group, "observation", "padding", "action_mask")

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.set_seed(seed)
        self.data, self.departed = self.env.reset(**self._known(options or {})), set()
        self.agents = [agent for agent in self.possible_agents if self._is_listed(agent)]
        return self._observations(), self._infos()

    def _own_flag(self, agent: str, name: str) -> bool:
        group, i = self.seats[agent]
        leaf = self.layout.tensors.get((group, name))
        return bool(leaf and leaf.kind == "flag" and leaf.group and self._read(leaf, i).any())

    def _known(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """PettingZoo's own test passes a made-up option, so an unknown one cannot be an error."""
        if isinstance(self.env, FunctionalEnv):
            known = [name for name in options if name == "state"]
        else:
            reset = written(type(self.env)._reset)
            known = [name for name in options if takes(reset, None, **{name: None})]
        if unknown := [name for name in options if name not in known]:
            message = f"{type(self.env).__name__} has no reset options {unknown}; they are ignored"
            warnings.warn(message, stacklevel=3)
        return {name: options[name] for name in known}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self.agents:
            raise bad_argument("no episode is running", "call reset() first")
        self._check_agents(actions)
        given = self.data.copy()
        with torch.random.fork_rng([]):  # the dead take some legal action, the same on every run
            torch.default_generator.manual_seed(0)
            self.filler(given)
        for agent in filter(actions.__contains__, self.agents):
            self._write(given, agent, actions[agent])
        self.data = self.env.step(given)["next"]
        if not self.data["done"]:
            self._admit_newcomers()
        rewards = {agent: self._reward(agent) for agent in self.agents}
        ended, cut = bool(self.data["terminated"]), bool(self.data["done"])
        terminated = {a: ended or not self._is_listed(a) for a in self.agents}
        terminated = {a: x or self._own_flag(a, "terminated") for a, x in terminated.items()}
        truncated = {
            a: (cut or self._own_flag(a, "done")) and not terminated[a] for a in self.agents
        }
        result = self._observations(), rewards, terminated, truncated, self._infos()
        self.departed.update(a for a in self.agents if terminated[a] or truncated[a])
        self.agents = [agent for agent in self.agents if agent not in self.departed]
        return result

    def _admit_newcomers(self) -> None:
        for agent in filter(self._lives, self.departed):
            message = "it came back to life, which PettingZoo forbids once it has terminated"
            hint = "pass keep_dead=True to to_parallel_env, which keeps it listed while it is away"
            raise bad_argument(message, hint, (agent,))
        present = set(self.agents)
        self.agents = [a for a in self.possible_agents if a in present or self._lives(a)]

    def render(self) -> Any:
        if not self.env.renders:
            raise NotImplementedError(f"{type(self.env).__name__} has no render hook")
        image = self.env.render(index=0)
        return image.numpy(force=True) if isinstance(image, torch.Tensor) else image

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
        acting = (a for a in self.agents if self._lives(a) and self._of(self.seats[a][0], "action"))
        absent = [agent for agent in acting if agent not in actions]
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
            value = _in_form(torch.as_tensor(np.array(value)), leaf, agent)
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
        if _is_pettingzoos_mask(leaf):
            return by_slot(array, leaf.n)
        return array[()] if leaf.n and not array.ndim else array

    def _lives(self, agent: str) -> bool:
        group, i = self.seats[agent]
        return all(self._read(leaf, i) for leaf in self._of(group, "alive"))

    def _is_listed(self, agent: str) -> bool:
        return self.keep_dead or self._lives(agent)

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
                    legal = self._read(self.layout.tensors[leaf.mask], i)
                    self.leaf_spaces[agent][leaf.key].legal = by_slot(legal, leaf.n)
        return seen

    def _infos(self) -> dict[str, Any]:
        infos = {}
        for agent in self.agents:
            group, i = self.seats[agent]
            shared = {x.key[1:] or x.key: self._read(x, 0) for x in self._of(None, "info")}
            own = {x.key[2:] or x.key[1:]: self._read(x, i) for x in self._of(group, "info")}
            alive = {("alive",): self._lives(agent)} if self.keep_dead else {}
            infos[agent] = nest(alive | shared | own)
        return infos
