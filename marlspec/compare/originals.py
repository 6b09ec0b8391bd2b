"""The original that a port is compared with, played in several rows at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from marlspec.compare.converting import Converter
from marlspec.compare.pairing import Pairing, Presence, Side, histories_of
from marlspec.envs.episodes import Values
from marlspec.harness.findings import Skip
from marlspec.harness.plays.factory import EnvFactory, discard
from marlspec.harness.plays.imported import as_torchrl, games_of
from marlspec.harness.plays.monitor import problems_of
from marlspec.harness.states.guided_play import SelfPlay
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.transitions import by_row, joined, take
from marlspec.layout.endings import DONE, TERMINATED
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.foreign import EnvSpecs

TURN = "turn"  # the flag that importing adds to a turn-based game


class Functional(SelfPlay):
    """An original that is a `FunctionalEnv` with the same state as the port."""

    def __init__(self, sim: Simulator, rows: int) -> None:
        super().__init__(sim, rows)
        self.side, self.layout = Side.of(sim), sim.layout

    def presence(self, at_step: bool) -> None:
        """None, since all of its observations and masks are real."""

    def close(self) -> None:
        """Does nothing, since only the env's hooks were called."""


class Foreign:
    """Any other original, in about `rows` envs: TorchRL batches, or imported games.

    It has the methods of a `SelfPlay`. `shared_state` says whether to ask a game for its `state()`.
    """

    def __init__(
        self, factory: EnvFactory, reader: Converter, seed: int, rows: int, shared_state: bool
    ) -> None:
        self.state_of = reader
        self._objects: list[Any] = []  # imported games, as the user's factory gave them
        with self._guarded("while it was built"):
            first = factory.build({}, seed)
            if games_of(first):
                discard(first)
                self._objects = [factory.make() for _ in range(rows)]
                options: Any = {"first_seed": seed, "validate": "off", "state": shared_state}
                self.envs = [first := as_torchrl(self._objects, rows, **options)]
            else:
                more = rows // first.batch_size.numel() - 1
                self.envs = [first, *(factory.build({}, seed) for _ in range(more))]
            for i, env in enumerate(self.envs):
                env.set_seed(seed + 1000 * i)  # apart from the seeds of each one's own rows
        self.specs, self.games = EnvSpecs(first), games_of(first)
        self.layout = None if self.games else self.specs.layout
        self.width = first.batch_size.numel()
        self.rows, self.side = self.width * len(self.envs), self._side(first)
        self._data: list[TensorDictBase] = []

    def _side(self, env: Any) -> Side:
        agents = [(group, i) for group, count in self.specs.groups.items() for i in range(count)]
        if self.games:  # groups gather agents by role, which is not their order
            names = [name for group in self.specs.groups for name in env.group_map[group]]
            agents = [agents[names.index(str(agent))] for agent in self.games[0].possible]
        leaves = [self._as_declared(leaf) for leaf in self.specs.leaves.values()]
        is_of_turns = bool(self.games and self.games[0].turns)
        turns = [leaf for leaf in leaves if is_of_turns and leaf.key[1:] == (TURN,)]
        outputs = [x for x in leaves if x.kind not in ("flag", "info") and x not in turns]
        actions = [leaf.under(()) for leaf in self.specs.actions]
        return Side(outputs, actions, agents, histories_of(self.specs.declared.values()), turns)

    def _as_declared(self, leaf: Leaf) -> Leaf:
        """The leaf as the layout declares it. One that the layout lacks counts as info."""
        if leaf.key in self.specs.declared:
            return self.specs.declared[leaf.key].frame().under(())
        return replace(leaf, kind="info") if self.specs.declared else leaf.under(())

    def reset(self) -> None:
        with self._guarded("at a reset"):
            self._data = [env.reset() for env in self.envs]
        self.shown = self._read(self._data)

    def state(self) -> Values:
        if self._objects:
            return joined([self.state_of(game) for game in self._objects])
        return joined([self.state_of(env, env.batch_size) for env in self.envs])

    def step(self, actions: Values, age: Tensor) -> Values:
        with self._guarded("at a step, given actions that the port allows"):
            stepped = [
                env.step(self._acting(env, data, take(actions, slice(start, start + self.width))))
                for env, data, start in zip(self.envs, self._data, range(0, self.rows, self.width))
            ]
            shown, self._at_step = self._read([x["next"] for x in stepped]), self._presence()
            self._data = [env.maybe_reset(env.step_mdp(x)) for env, x in zip(self.envs, stepped)]
        self.shown = self._read(self._data)
        return shown

    def presence(self, at_step: bool) -> Presence | None:
        """Who was present after the last step or, without `at_step`, now, after any reset."""
        return self._at_step if at_step else self._presence()

    def close(self) -> None:
        for env in self.envs:
            discard(env)

    def _acting(self, env: EnvBase, data: TensorDictBase, actions: Values) -> TensorDictBase:
        chosen = env.full_action_spec.zero()
        for key, slot in self.specs.read(chosen).items():
            slot.copy_(actions[key].view(slot.shape))
        return data.update(chosen)

    def _read(self, outputs: list[TensorDictBase]) -> Values:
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
        return values

    def _presence(self) -> Presence | None:
        seen, choosing, paid = [], [], []
        for game in self.games:
            # As a game ends, the agents that played its last step may get a last observation.
            viewers = game.living or [x for x in game.before if x in game.last.observations]
            movers = set(game.living).intersection(game.acting)
            seen.append([agent in viewers for agent in game.possible])
            choosing.append([agent in movers for agent in game.possible])
            paid.append([agent in game.before for agent in game.possible])
        return Presence(*map(torch.tensor, (seen, choosing, paid))) if self.games else None

    @contextmanager
    def _guarded(self, when: str) -> Iterator[None]:
        try:
            yield
        except Skip:
            raise
        except Exception as error:
            problems = problems_of(error, f"in the original, {when}")
            raise Skip("the original failed", problems) from error


class Paired:
    """An original that takes and gives the port's keys, as a `Game` must."""

    def __init__(self, original: Functional | Foreign, pairing: Pairing) -> None:
        self.original, self.pairing, self.rows = original, pairing, original.rows
        self.choices, self.reset, self.state = pairing.choices, original.reset, original.state

    @property
    def shown(self) -> Values:
        """The current observations and masks, with zero rewards and flags, as at a start."""
        rewards = self.original.side.of_kind("reward")
        blank = {x.key: torch.zeros(self.rows, *x.shape, dtype=x.dtype) for x in rewards}
        blank |= dict.fromkeys((DONE, TERMINATED), torch.zeros(self.rows, 1, dtype=torch.bool))
        return self.pairing.outputs(self.original.shown | blank, self.original.presence(False))

    def step(self, actions: Values, age: Tensor) -> Values:
        outputs = self.original.step(self.pairing.actions(actions, self.rows), age)
        return self.pairing.outputs(outputs, self.original.presence(True))
