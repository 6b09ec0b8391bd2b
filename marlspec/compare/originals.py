"""The game that a port is held to, played in several rows at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec.compare.converting import Converter
from marlspec.compare.pairing import Shown, Side, histories_of
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import Values
from marlspec.harness.plays.factory import EnvFactory, discard
from marlspec.harness.plays.imported import as_torchrl, games_of
from marlspec.harness.plays.monitor import problems_of
from marlspec.harness.scheduler import Skip
from marlspec.harness.states.hooks import Port
from marlspec.harness.states.transitions import by_row, joined, take
from marlspec.layout.endings import DONE, TERMINATED
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs

TURN = "turn"  # the flag that importing adds to a game of turns


class Original:
    """`shown` is what its rows show now. A row whose episode ends starts another."""

    rows: int
    side: Side
    shown: Shown
    layout: Layout | None  # if it is a marlspec env

    def reset(self) -> None:
        raise NotImplementedError

    def state(self) -> Values:
        """Of each row, in the port's terms."""
        raise NotImplementedError

    def step(self, actions: Values, age: Tensor) -> Shown:
        raise NotImplementedError

    def close(self) -> None:
        """Let go of its envs."""


class SelfPlay(Original):
    """A `FunctionalEnv`: the port itself, or an original with the same state."""

    def __init__(self, game: Port, rows: int) -> None:
        self.game, self.rows, self.side = game, rows, Side.of(game)
        self.layout = game.layout
        self._state: Values = {}

    def reset(self) -> None:
        self._state = self.game.sample_of_starts(self.rows)
        self._look()

    def state(self) -> Values:
        return self._state

    def step(self, actions: Values, age: Tensor) -> Shown:
        self._state, out = self.game.step(self._state, actions, age)
        self.shown = Shown(out)
        if out[DONE].any():
            starts = self.game.starts(self.rows, self._state)
            self._state = EnvMask(out[DONE]).merge(starts, self._state)
            self._look()
        return Shown(out)

    def _look(self) -> None:
        self.shown = Shown(
            _at_start(self.side, self.game.observe(self._state, self.rows), self.rows)
        )


class Wants(NamedTuple):
    """Of an original: so many `steps` of each row within the `seconds`, in the `most` rows."""

    steps: int
    seconds: float
    most: int
    shared_state: bool

    @property
    def build_seconds(self) -> float:
        return self.seconds / 4

    def rows(self, pace: float) -> int:
        return max(min(int(self.seconds / (self.steps * pace)), self.most), 1)


def _pace(env: EnvBase) -> float:
    """About the seconds of one row's step. If the env fails, the comparison will say how."""
    seconds = []
    with suppress(Exception):
        data = env.reset()
        for _ in range(3):
            data, start = env.rand_action(data), time.process_time()
            data = env.step_and_maybe_reset(data)[1]
            seconds.append(time.process_time() - start)
    return max(min(seconds, default=0) / env.batch_size.numel(), 1e-6)


def _built(build: Callable[[], Any], count: int, seconds: float) -> list[Any]:
    """So many, or as many as there is time for."""
    built, end = [build()], time.perf_counter() + seconds
    while len(built) < count and time.perf_counter() < end:
        built.append(build())
    return built


class Foreign(Original):
    """TorchRL envs of any batch size, or one batch of PettingZoo's or Gymnasium's."""

    def __init__(self, factory: EnvFactory, reader: Converter, seed: int, wants: Wants) -> None:
        self.state_of, self.envs = reader, list[EnvBase]()
        self._objects: list[Any] = []  # imported games, as the user's factory gave them
        with self._guarded("while it was built"):
            first = factory.build({}, seed)
            rows = wants.rows(_pace(first))
            if games_of(first):
                discard(first)
                self._objects = _built(factory.make, rows, wants.build_seconds)
                options: Any = {"first_seed": seed, "validate": "off", "state": wants.shared_state}
                self.envs = [first := as_torchrl(self._objects, len(self._objects), **options)]
            elif (more := rows // first.batch_size.numel() - 1) > 0:
                build = partial(factory.build, {}, seed)
                self.envs = [first, *_built(build, more, wants.build_seconds)]
            else:
                self.envs = [first]
            for i, env in enumerate(self.envs):
                env.set_seed(seed + 1000 * i)  # apart from the seeds of each one's own rows
        self.specs, self.games = EnvSpecs(first), games_of(first)
        self.layout = None if self.games else self.specs.layout
        self.width = first.batch_size.numel()
        self.rows, self.side = self.width * len(self.envs), self._side(first)
        self._data: list[TensorDictBase] = []

    def _side(self, env: Any) -> Side:
        seats = [(group, i) for group, count in self.specs.groups.items() for i in range(count)]
        if self.games:  # groups gather agents by role, which is not their order
            names = [name for group in self.specs.groups for name in env.group_map[group]]
            seats = [seats[names.index(str(agent))] for agent in self.games[0].possible]
        leaves = [self._as_declared(leaf) for leaf in self.specs.leaves.values()]
        is_of_turns = bool(self.games and self.games[0].turns)
        turns = [leaf for leaf in leaves if is_of_turns and leaf.key[1:] == (TURN,)]
        outputs = [x for x in leaves if x.kind not in ("flag", "info") and x not in turns]
        actions = [leaf.under(()) for leaf in self.specs.actions]
        return Side(outputs, actions, seats, histories_of(self.specs.declared.values()), turns)

    def _as_declared(self, leaf: Leaf) -> Leaf:
        """A layout knows more than specs do, and what it lacks is only tracked."""
        if leaf.key in self.specs.declared:
            return self.specs.declared[leaf.key].frame().under(())
        return replace(leaf, kind="info") if self.specs.declared else leaf.under(())

    def reset(self) -> None:
        with self._guarded("at a reset"):
            self._data = [env.reset() for env in self.envs]
        self._look()

    def state(self) -> Values:
        if self._objects:
            return joined([self.state_of(game) for game in self._objects])
        return joined([self.state_of(env, env.batch_size) for env in self.envs])

    def step(self, actions: Values, age: Tensor) -> Shown:
        with self._guarded("at a step, given actions that the port allows"):
            stepped = [
                env.step(self._acting(env, data, take(actions, slice(start, start + self.width))))
                for env, data, start in zip(self.envs, self._data, range(0, self.rows, self.width))
            ]
            shown = self._read([data["next"] for data in stepped])
            self._data = [env.maybe_reset(env.step_mdp(x)) for env, x in zip(self.envs, stepped)]
        self._look()
        return shown

    def close(self) -> None:
        for env in self.envs:
            discard(env)

    def _acting(self, env: EnvBase, data: TensorDictBase, actions: Values) -> TensorDictBase:
        chosen = env.full_action_spec.zero()
        for key, slot in self.specs.read(chosen).items():
            slot.copy_(actions[key].view(slot.shape))
        return data.update(chosen)

    def _look(self) -> None:
        shown = self._read(self._data)
        self.shown = shown._replace(values=_at_start(self.side, shown.values, self.rows))

    def _read(self, outputs: list[TensorDictBase]) -> Shown:
        rank, known = len(self.specs.batch_size), self.specs.leaves
        values = joined(
            [
                {
                    k: v.detach().cpu().reshape(self.width, *v.shape[rank:])
                    for k, v in x.items()
                    if k in known
                }
                for x in map(self.specs.read, outputs)
            ]
        )
        for key, leaf in self.specs.declared.items():
            if leaf.history and key in values:
                values[key] = values[key].select(1 + leaf.lead - rank, 0)
        for flag in (DONE, TERMINATED):
            # Where only the agents have flags, the env has ended when all of them have.
            own = [v for k, v in values.items() if k == flag]
            own = own or [v for k, v in values.items() if k[-1:] == flag]
            values[flag] = torch.cat([by_row(v) for v in own], 1).all(1, keepdim=True)
        return Shown(values, *(self._presence() if self.games else (None, None)))

    def _presence(self) -> tuple[Tensor, Tensor]:
        """`[row, seat]`: whose views are real, and whose masks."""
        seen, choosing = [], []
        for game in self.games:
            # As a game ends, those who played its last step may have a last view.
            viewers = game.living or [x for x in game.before if x in game.last.observations]
            movers = set(game.living).intersection(game.acting)
            seen.append([agent in viewers for agent in game.possible])
            choosing.append([agent in movers for agent in game.possible])
        return torch.tensor(seen), torch.tensor(choosing)

    @contextmanager
    def _guarded(self, when: str) -> Iterator[None]:
        try:
            yield
        except Skip:
            raise
        except Exception as error:
            problems = problems_of(error, f"in the original, {when}")
            raise Skip("the original failed", problems) from error


def _at_start(side: Side, values: Values, rows: int) -> Values:
    """With the rewards and flags that no step has set."""
    false = torch.zeros(rows, 1, dtype=torch.bool)
    rewards = {x.key: torch.zeros(rows, *x.shape, dtype=x.dtype) for x in side.of_kind("reward")}
    return values | rewards | {DONE: false, TERMINATED: false}
