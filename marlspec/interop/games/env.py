"""Several games as one batched `Env`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env import Env
from marlspec.interop.games.batch import Batch
from marlspec.interop.games.game import Game
from marlspec.interop.games.layout import Part, mask_in, read_spaces, role_of
from marlspec.interop.spaces import assembled, spaces
from marlspec.layout.layout import Envs, Layout
from marlspec.problems import Key, bad_argument, refusal


class ImportedEnv(Env):
    """What `from_parallel_env` and `from_gymnasium` return. It steps its `games` in turn."""

    def __init__(
        self,
        make: Callable[[], Any],
        as_game: Callable[[Any], Game],
        envs: Envs = 1,
        state: bool = True,
        *,
        horizon: int | None = None,
        first_seed: int | None = None,
        flags: bool | None = None,
        **options: Any,
    ) -> None:
        empty = Layout(envs, horizon)
        games = _new_games(make, as_game, empty.batch_size.numel())
        first = games[0]
        # Only a running env shows whether it has a state, or masks in its info.
        first.reset(first_seed, None)
        state_space = first.state_space() if state else None
        mapped = read_spaces(
            first.spaces(), empty, state_space, first.last.infos, True, first.turns, bool(flags)
        )
        # The games never see the env axis, so a preflight has nothing to find.
        super().__init__(mapped.layout, **{"preflight": False, **options})
        self.games, self.batch = games, Batch(mapped, flags)
        self.renders = getattr(first.env, "render_mode", None) == "rgb_array"
        self._seeds: dict[int, int] = {}
        self._seats = {a: (g, i) for g in mapped.groups for i, a in enumerate(g.agents)}

    def split_roles(self) -> set[str]:
        """The groups whose agents share a role with others, but not their spaces."""
        roles = {group.name: role_of(group.agents[0]) for group in self.batch.groups}
        return {name for name, role in roles.items() if list(roles.values()).count(role) > 1}

    def look_again(self) -> dict[Key, Tensor]:
        """What the games show by now, after a change to their state."""
        for row, game in enumerate(self.games):
            game.look_again()
            self.batch.write(row, game)
        return self.batch.tensors(self.device, stepped=False)

    def _set_seed(self, seed: int | None) -> None:
        """The first game gets the seed itself, and the others hashes that no other seed gives."""
        first = None if seed is None else int(seed) % 2**32  # NumPy's global generator's limit
        hashed = np.random.SeedSequence(first).generate_state(len(self.games)).tolist()
        self._seeds = dict(enumerate(hashed)) | ({} if first is None else {0: first})

    def set_extra_state(self, saved: dict[str, Any]) -> None:
        super().set_extra_state(saved)
        driver_of(self).lacks = "the imported games"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not driver_of(self).random.is_seeded:  # or each copy of the games would draw alike
            self._set_seed(None)

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> dict[Key, Tensor]:
        for row in _rows(self.reset_mask(tensordict)):
            self.games[row].reset(self._seeds.pop(row, None), options or None)
            self.batch.write(row, self.games[row])
        return self.batch.tensors(self.device, stepped=False)

    def _step(self, tensordict: TensorDictBase) -> dict[Key, Tensor]:
        count, rank = len(self.games), len(self.batch_size)
        actions = {}
        for group in self.batch.groups:
            for part in group.actions:
                values = tensordict.get(part.key).numpy(force=True)
                masked = self.layout.tensors[part.key].mask is not None
                actions[part.key] = _in_space(
                    values.reshape(count, *values.shape[rank:]), part, masked
                )
        chosen = driver_of(self).chosen(tensordict, "_step")
        self.batch.clear_rewards()
        for row in range(count) if chosen is None else _rows(chosen.envs):
            game = self.games[row]
            if game.living:
                game.step({agent: self._action(actions, row, agent) for agent in game.acting})
                self.batch.write(row, game)
        return self.batch.tensors(self.device, stepped=True)

    def _action(self, actions: Mapping[Key, np.ndarray], row: int, agent: Any) -> Any:
        group, seat = self._seats[agent]
        parts = {}
        for key, path, space in group.actions:
            value = actions[key][row, seat]
            parts[path] = int(value) if isinstance(space, spaces.Discrete) else value
        if not group.masks and isinstance(group.action_space, spaces.Discrete):
            self._heed_late_mask(self.games[row], agent, group.actions[0], parts[()])
        return assembled(group.action_space, parts)

    def _heed_late_mask(self, game: Game, agent: Any, part: Part, action: int) -> None:
        mask = mask_in(game.last.infos.get(agent))
        if (
            mask is not None
            and np.shape(mask) == (part.space.n,)
            and np.any(mask)
            and not mask[action - part.space.start]
        ):
            message = f"the info of {agent} forbids {action}, and held no mask at the first reset"
            hint = "give an action_mask in reset() too, so that the layout declares it"
            raise refusal(message, hint, part.key, "illegal_action")

    def render(self, index: int = 0) -> Tensor:
        """One env's picture, as `uint8[height, width, 3]`."""
        if not self.renders:
            message, hint = "the env gives no picture", 'build it with render_mode="rgb_array"'
            raise bad_argument(message, hint)
        if not -(count := len(self.games)) <= index < count:
            message, hint = f"there is no env {index} to draw", f"use an index below {count}"
            raise bad_argument(message, hint)
        return torch.from_numpy(np.array(self.games[index].env.render(), order="C"))

    def close(self, **options: Any) -> None:
        for game in self.games:
            getattr(game.env, "close", lambda: None)()
        super().close(**options)


def _new_games(make: Callable[[], Any], as_game: Callable[[Any], Game], count: int) -> list[Game]:
    hint = "pass a function that builds a new env at each call"
    if not callable(make):
        raise bad_argument(f"cannot call a {type(make).__name__}", hint)
    games = [as_game(make()) for _ in range(count)]
    if len({id(game.unwrapped) for game in games}) < count:
        raise bad_argument("the same env was returned twice", hint)
    return games


def _rows(mask: Tensor) -> list[int]:
    return mask.flatten().nonzero().flatten().tolist()


def _in_space(values: np.ndarray, part: Part, masked: bool) -> np.ndarray:
    """A copy in the space's own dtype and numbering."""
    return (values + part.space.start if masked else values).astype(part.space.dtype)
