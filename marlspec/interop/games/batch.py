"""The arrays that gather several games' values, one for each leaf."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marlspec.interop.games.game import Game
from marlspec.interop.games.layout import TURN, GroupSpaces, MappedLayout, Part
from marlspec.layout.endings import TERMINATED, TRUNCATED
from marlspec.layout.leaves import Leaf
from marlspec.layout.specs import closed_bounds
from marlspec.problems import Key, SpecError, bad_argument, refusal

_SHAPE_HINTS = {
    "reward": "return one number, or declare a reward_space for a vector",
    "action_mask": "give each agent its own mask, with a flag for each option",
}


class Batch:
    """Each array has one env axis, whatever the layout's batch size.

    Attributes:
        on_state_error: If set, it is given any error from `state()`, and the last state stays.
    """

    on_state_error: Callable[[Exception], object] | None = None

    def __init__(self, mapped: MappedLayout, flags: bool | None) -> None:
        self.groups, self.state, self.flags = mapped.groups, mapped.state, flags
        layout = mapped.layout
        self.leaves = {k: x for k, x in layout.tensors.items() if x.kind != "action"}
        for level in layout.endings.levels:  # `done` follows from the other two
            del self.leaves[level.done.key]
        self.blanks = {key: _blank(leaf) for key, leaf in self.leaves.items()}
        rank, count = len(layout.batch_size), layout.batch_size.numel()
        self.arrays = {
            key: np.broadcast_to(self.blanks[key], (count, *leaf.shape[rank:])).copy()
            for key, leaf in self.leaves.items()
        }

    def tensors(self, device: torch.device, stepped: bool) -> dict[Key, Tensor]:
        return {
            key: torch.from_numpy(self.arrays[key]).view(leaf.shape).to(device)
            for key, leaf in self.leaves.items()
            if stepped or leaf.kind not in ("reward", "flag")
        }

    def clear_rewards(self) -> None:
        for group in self.groups:
            self.arrays[group.name, "reward"].fill(0)

    def write(self, row: int, game: Game) -> None:
        """Copy in a game's latest outcome."""
        is_over = not game.living
        cut_short = set(filter(game.last.cuts_short, game.before))
        if cut_short and not (is_over or self.flags):
            self._refuse_truncation(min(map(str, cut_short)))
            cut_short = set()
        self.arrays[TRUNCATED][row] = is_over and bool(cut_short)
        self.arrays[TERMINATED][row] = is_over and not cut_short
        alive, acting = {*game.living, *cut_short}, set() if is_over else set(game.acting)
        present = {*game.before, *game.living}
        for group in self.groups:
            for seat, agent in enumerate(group.agents):
                place = (row, seat)
                self.arrays[group.name, "alive"][place] = agent in alive
                if self.flags:
                    self.arrays[group.name, "truncated"][place] = agent in cut_short
                    self.arrays[group.name, "terminated"][place] = agent not in alive
                if game.turns:
                    self.arrays[group.name, TURN][place] = agent in acting
                plays_on = agent in game.living or (is_over and agent in alive)
                may_choose = plays_on and (agent in acting or not game.turns)
                self._write_agent(group, place, agent, game, agent in present, may_choose)
        try:
            state = game.env.state() if self.state else None
            for part in self.state:
                self._put(part.key, (row,), part_of(state, part, "state()"), "state()")
        except Exception as error:
            if self.on_state_error is None:
                raise
            self.on_state_error(error)

    def _refuse_truncation(self, agent: str) -> None:
        if self.flags is None:
            message = f"{agent} is truncated while others play on, and without flags of its own "
            message += "it would be trained as if it had died"
            hint = "import the env with flags=True; flags=False counts such an agent as dead"
            raise bad_argument(message, hint)

    def _write_agent(
        self,
        group: GroupSpaces,
        place: tuple[int, int],
        agent: Any,
        game: Game,
        is_present: bool,
        may_choose: bool,
    ) -> None:
        outcome = game.last
        is_seen = is_present and agent in outcome.observations
        seen = outcome.observations[agent] if is_seen else None
        if seen is None and game.turns and not may_choose:  # a waiting agent may see None
            is_seen = False
        for part in group.observations:
            if is_seen:
                self._put(part.key, place, part_of(seen, part, agent), agent)
            else:
                self.arrays[part.key][place] = self.blanks[part.key]
        if is_present and agent in outcome.rewards:
            reward = np.ravel(outcome.rewards[agent])
            self._put((group.name, "reward"), place, reward, agent)
        for part in group.masks:
            holder = outcome.infos.get(agent) if group.masks_in_info else seen
            if may_choose and group.masks_are_presumed and not _holds(holder, part):
                self.arrays[part.key][place] = True
            elif may_choose and (game.living or not group.masks_in_info):
                self._put_mask(part.key, place, part_of(holder, part, agent), agent)
            else:
                self.arrays[part.key][place] = self.blanks[part.key]

    def _put_mask(self, key: Key, place: tuple[int, int], mask: Any, agent: Any) -> None:
        target, leaf = self.arrays[key][place], self.leaves[key]
        flat = flat_mask(mask)
        self._put(
            key, place, flat.reshape(target.shape) if flat.size == target.size else flat, agent
        )
        # Gymnasium reads a slot with no legal option as its first, and waiting agents rely on it.
        ends: Any = np.cumsum(leaf.n)[:-1] if isinstance(leaf.n, tuple) else []
        for slot in np.split(target, ends, axis=-1):
            slot[..., 0] |= ~slot.any(-1)

    def _put(self, key: Key, place: tuple[int, ...], value: Any, owner: Any) -> None:
        """NumPy would broadcast a wrong shape, and round or wrap a wrong number, in silence."""
        array = self.arrays[key]
        shape = array.shape[len(place) :]
        try:
            given = np.asarray(value)
        except ValueError:  # a ragged list
            given = np.asarray(None)
        if given.dtype.kind not in "biuf":
            message = f"{owner} gave {value!r:.60}, which is not a number or an array of them"
            raise refusal(message, "return a value of its space", key, "not_a_tensor")
        if given.shape != shape:
            hint = _SHAPE_HINTS.get(self.leaves[key].kind, "return the shape that its space has")
            message, got = f"the value of {owner} has the wrong shape", str(given.shape)
            raise refusal(message, hint, key, "wrong_shape", expected=str(shape), got=got)
        array[place] = given
        may_change = given.dtype != array.dtype and array.dtype.kind != "f"
        if may_change and (array[place] != given).any():
            lost = given[array[place] != given].flat[0]
            message = f"{owner} gave {lost}, which the space's dtype, {array.dtype}, cannot hold"
            raise refusal(message, "keep to the space, or declare a wider one", key, "out_of_range")


def part_of(value: Any, part: Part, owner: Any) -> Any:
    """The piece of a nested value that a leaf holds."""
    try:
        for name in part.path:
            value = value[name]
    except (KeyError, IndexError, TypeError):
        message = f"the value of {owner} has no entry {''.join(f'[{n!r}]' for n in part.path)}"
        raise refusal(message, "return every entry each time", part.key, "missing_key") from None
    return value


def _holds(value: Any, part: Part) -> bool:
    try:
        return part_of(value, part, None) is not None
    except SpecError:
        return False


def flat_mask(mask: Any) -> np.ndarray:
    """The options of every slot end to end, from an array or from Gymnasium's nested tuples."""
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([flat_mask(slot) for slot in mask])
    return np.ravel(mask)


def _blank(leaf: Leaf) -> np.ndarray:
    """What an absent agent has: the allowed value nearest zero, and only the first option legal."""
    blank = torch.zeros(leaf.shape[leaf.lead :], dtype=leaf.dtype, device="cpu")
    if leaf.kind == "action_mask":
        firsts = np.cumsum((0, *leaf.n[:-1])).tolist() if isinstance(leaf.n, tuple) else [0]
        blank[..., firsts] = True
    elif leaf.dtype is not torch.bool:
        blank = blank.clamp(*closed_bounds(leaf))
    return blank.numpy()
