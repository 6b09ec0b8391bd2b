"""One marlspec env behind PettingZoo's parallel interface."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marlspec._extras import require
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.ported import written
from marlspec.envs.preflight import keeping_torch_state
from marlspec.envs.random_policy import RandomPolicy
from marlspec.envs.rendering import takes
from marlspec.interop.spaces import by_slot, mask_space, space_of, spaces
from marlspec.layout.flat import nest
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import MASK
from marlspec.layout.validation.forms import form_problem
from marlspec.problems import Problem, SpecError, bad_argument, did_you_mean, refusal

_ParallelEnv: Any = require("pettingzoo", "pettingzoo").ParallelEnv
_SEEN = ("observation", "padding", "action_mask")
_NUMPY_DTYPES = {torch.bool: torch.int8, torch.bfloat16: torch.float32}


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
        for agent, (_, i) in self.seats.items():
            seen, actions = self._of(agent, *_SEEN), self._of(agent, "action")
            own = {x.key: _space(x, i) for x in (*seen, *actions)}
            self.leaf_spaces[agent], pick = own, lambda leaf, own=own: own[leaf.key]
            self.observation_spaces[agent] = _arranged(seen, pick, spaces.Dict)
            self.action_spaces[agent] = _arranged(actions, pick, spaces.Dict)
        if shared := self._of(None, "observation"):
            self.state_space = _arranged(shared, lambda leaf: space_of(leaf, 0), spaces.Dict)

    def _of(self, agent: str | None, *kinds: str) -> list[Leaf]:
        """The leaves of an agent's group, or with None the shared ones."""
        group = None if agent is None else self.seats[agent][0]
        return [x for x in self.layout.tensors.values() if x.group == group and x.kind in kinds]

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.set_seed(seed)
        self.data, self.departed = self.env.reset(**self._known(options or {})), set()
        self.agents = [agent for agent in self.possible_agents if self._is_listed(agent)]
        return self._each(self._observation), self._each(self._info)

    def _own_flag(self, agent: str, name: str) -> bool:
        flags = (x for x in self._of(agent, "flag") if x.key[1:] == (name,))
        return any(self._read(agent, leaf).any() for leaf in flags)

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
        with keeping_torch_state():  # the dead take some legal action, the same on every run
            torch.default_generator.manual_seed(0)
            self.filler(given)
        for agent in filter(actions.__contains__, self.agents):
            self._write(given, agent, actions[agent])
        self.data = self.env.step(given)["next"]
        if not self.data["done"]:
            self._admit_newcomers()
        seen, rewards, infos = map(self._each, (self._observation, self._reward, self._info))
        ended, cut = bool(self.data["terminated"]), bool(self.data["done"])
        terminated = {a: ended or not self._is_listed(a) for a in self.agents}
        terminated = {a: x or self._own_flag(a, "terminated") for a, x in terminated.items()}
        truncated = {
            a: (cut or self._own_flag(a, "done")) and not terminated[a] for a in self.agents
        }
        self.departed.update(a for a in self.agents if terminated[a] or truncated[a])
        self.agents = [agent for agent in self.agents if agent not in self.departed]
        return seen, rewards, terminated, truncated, infos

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
        return _arranged(shared, partial(self._read, None))

    def close(self) -> None:
        self.env.close()

    def _check_agents(self, actions: Mapping[str, Any]) -> None:
        problems = [
            Problem("unknown_key", "there is no such agent", (str(a),), did_you_mean(a, self.seats))
            for a in actions
            if a not in self.seats
        ]
        acting = (a for a in self.agents if self._lives(a) and self._of(a, "action"))
        absent = [agent for agent in acting if agent not in actions]
        problems += [
            Problem("missing_key", "it was given no action", (a,), "add one") for a in absent
        ]
        if problems:
            raise SpecError(problems)

    def _write(self, given: TensorDictBase, agent: str, action: Any) -> None:
        leaves = self._of(agent, "action")
        for leaf in leaves:
            value = action
            for name in leaf.key[1:] if len(leaves) > 1 else ():
                value = value[name]
            value = _in_form(torch.as_tensor(np.array(value)), leaf, agent)
            slot = given[leaf.key].view(-1, *leaf.shape[leaf.lead :])[self.seats[agent][1]]
            own = Leaf(
                (agent, *leaf.key[1:]), "action", leaf.axes[leaf.lead :], leaf.dtype, n=leaf.n
            )
            if problem := form_problem(own, value):
                raise SpecError([problem])
            slot.copy_(value)

    def _read(self, agent: str | None, leaf: Leaf) -> Any:
        """An agent's value of a leaf, or with None the value of a shared one."""
        index = 0 if agent is None else self.seats[agent][1]
        value = self.data[leaf.key].reshape(-1, *leaf.shape[leaf.lead :])[index]
        array = value.to("cpu", _NUMPY_DTYPES.get(value.dtype, value.dtype), copy=True).numpy()
        if _is_pettingzoos_mask(leaf):
            return by_slot(array, leaf.n)
        return array[()] if leaf.n and not array.ndim else array

    def _lives(self, agent: str) -> bool:
        return all(self._read(agent, leaf) for leaf in self._of(agent, "alive"))

    def _is_listed(self, agent: str) -> bool:
        return self.keep_dead or self._lives(agent)

    def _reward(self, agent: str) -> float:
        own = sum(self._read(agent, leaf).sum() for leaf in self._of(agent, "reward"))
        return float(own + sum(self._read(None, leaf).sum() for leaf in self._of(None, "reward")))

    def _observation(self, agent: str) -> Any:
        """It also gives the agent's masks to its action spaces, which sample within them."""
        for leaf in self._of(agent, "action"):
            if leaf.mask:
                legal = self._read(agent, self.layout.tensors[leaf.mask])
                self.leaf_spaces[agent][leaf.key].legal = by_slot(legal, leaf.n)
        return _arranged(self._of(agent, *_SEEN), partial(self._read, agent))

    def _info(self, agent: str) -> dict[str, Any]:
        shared = {x.key[1:] or x.key: self._read(None, x) for x in self._of(None, "info")}
        own = {x.key[2:] or x.key[1:]: self._read(agent, x) for x in self._of(agent, "info")}
        alive = {("alive",): self._lives(agent)} if self.keep_dead else {}
        return nest(alive | shared | own)

    def _each(self, value: Callable[[str], Any]) -> dict[str, Any]:
        return {agent: value(agent) for agent in self.agents}
