"""Foragers on a plane: one correct environment and its variants.

Each faulty variant makes one mistake on the agent axis. Shapes, dtypes and bounds stay
right at every size, and no env reads another's data. The correct variants treat agents
unequally, or otherwise depart from the reference, on purpose.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from cases.plane import Case

GROUP = "foragers"
FLAGS = ("done", "terminated", "truncated")
REST, EAT, SPRINT, STEAL = range(4)


class ForageEnv(EnvBase):
    """Agents eat at food patches, rob their nearest neighbour and die at zero energy.

    Each step an agent gives a continuous `move` and a discrete `action`; a choice that
    the mask forbids counts as resting. A dead agent stays put, may only rest, earns 0
    from the step on which it dies, and neither sees nor is seen by the others. An episode
    terminates when all are dead and is cut after 15 steps.
    """

    horizon = 15
    patches = 3
    speed = 0.12
    reach = 0.5
    bite = 0.12
    loot = 0.08
    recovery = 0.02
    upkeep = 0.04
    effort = 0.08

    def __init__(self, num_envs: int, n_agents: int) -> None:
        super().__init__(batch_size=(num_envs,))
        self.n_agents = n_agents
        self.agent_shape = (num_envs, n_agents)
        self.group_map = {GROUP: [f"forager_{i}" for i in range(n_agents)]}
        self.rng = torch.Generator()
        self.pos = torch.zeros(*self.agent_shape, 2)
        self.energy = torch.ones(*self.agent_shape, 1)
        self.meal = torch.zeros(*self.agent_shape, 1)
        self.alive = torch.ones(*self.agent_shape, 1, dtype=torch.bool)
        self.food = torch.zeros(num_envs, self.patches, 2)
        self.clock = torch.zeros(num_envs, 1, dtype=torch.int64)
        self.full_observation_spec = self._nest(self._view_specs())
        self.full_action_spec = self._nest(self._order_specs())
        self.full_reward_spec = self._nest({"reward": Unbounded(shape=(*self.agent_shape, 1))})
        self.full_done_spec = Composite(
            {name: Categorical(2, shape=(num_envs, 1), dtype=torch.bool) for name in FLAGS},
            shape=self.batch_size,
        )

    def _nest(self, specs: dict[str, TensorSpec]) -> Composite:
        return Composite({GROUP: Composite(specs, shape=self.agent_shape)}, shape=self.batch_size)

    def _box(self, limit: float, *shape: int) -> Bounded:
        return Bounded(-limit, limit, shape=(*self.agent_shape, *shape))

    def _bits(self, count: int) -> Binary:
        return Binary(count, (*self.agent_shape, count), dtype=torch.bool)

    def _view_specs(self) -> dict[str, TensorSpec]:
        return {
            "observation": self._box(2.0, 6),
            "pairwise": self._box(2.0, self.n_agents, 3),
            "nearest": self._box(2.0, 3),
            "alive": self._bits(1),
            "action_mask": self._bits(4),
        }

    def _order_specs(self) -> dict[str, TensorSpec]:
        return {"action": Categorical(4, shape=self.agent_shape), "move": self._box(1.0, 2)}

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.rng.manual_seed(seed)

    def _uniform(self, low: float, high: float, like: Tensor) -> Tensor:
        return low + (high - low) * torch.rand(like.shape, generator=self.rng)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        if tensordict is None or "_reset" not in tensordict.keys():
            self._restart(torch.ones(self.batch_size, dtype=torch.bool))
        else:
            self._restart(tensordict["_reset"].reshape(self.batch_size))
        return self._pack(self._views()).update(self.full_done_spec.zero())

    def _restart(self, chosen: Tensor) -> None:
        self.pos[chosen] = self._uniform(-0.6, 0.6, self.pos)[chosen]
        self.food[chosen] = self._uniform(-0.8, 0.8, self.food)[chosen]
        self.energy[chosen] = self._uniform(0.2, 0.9, self.energy)[chosen]
        self.meal[chosen] = 0.0
        self.alive[chosen] = True
        self.clock[chosen] = 0

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._advance(tensordict[GROUP])
        return self._outcome(self._views(), self._reward())

    def _advance(self, orders: TensorDictBase) -> None:
        choice, thrust = self._choice(orders), self._thrust(orders)
        self.meal = (self._grazing(choice) + self._plunder(choice)).clamp(-1, 1)
        self._move(self._stride(choice, thrust))
        self._spend(choice, thrust)
        self.alive = self.energy > 0
        self.clock += 1

    def _vet(self, action: Tensor) -> Tensor:
        choice = action.unsqueeze(-1)
        return torch.where(self._legal().gather(-1, choice), choice, REST)

    def _choice(self, orders: TensorDictBase) -> Tensor:
        return self._vet(orders["action"])

    def _thrust(self, orders: TensorDictBase) -> Tensor:
        return orders["move"] * self.alive

    def _grazing(self, choice: Tensor) -> Tensor:
        return self.bite * (choice == EAT)

    def _thefts(self, choice: Tensor) -> Tensor:
        """Energy taken, as [env, thief, victim]."""
        victim = self._gaps().argmin(2, keepdim=True) == torch.arange(self.n_agents)
        return self.loot * (victim & (choice == STEAL))

    def _plunder(self, choice: Tensor) -> Tensor:
        thefts = self._thefts(choice)
        return (thefts.sum(2) - thefts.sum(1)).unsqueeze(-1)

    def _pace(self, choice: Tensor) -> Tensor:
        return torch.where(choice == SPRINT, 2 * self.speed, self.speed)

    def _stride(self, choice: Tensor, thrust: Tensor) -> Tensor:
        return self._pace(choice) * thrust

    def _move(self, stride: Tensor) -> None:
        self.pos = (self.pos + stride).clamp(-1, 1)

    def _balance(self, choice: Tensor, thrust: Tensor) -> Tensor:
        passive = torch.where(choice == REST, self.recovery, -self.upkeep)
        return self.meal + passive - self.effort * thrust.norm(dim=-1, keepdim=True)

    def _spend(self, choice: Tensor, thrust: Tensor) -> None:
        self.energy = (self.energy + self._balance(choice, thrust) * self.alive).clamp(0, 1)

    def _nearest_patch(self) -> Tensor:
        return (self.food.unsqueeze(1) - self.pos.unsqueeze(2)).norm(dim=-1).argmin(-1, True)

    def _to_food(self) -> Tensor:
        return self.food.take_along_dim(self._nearest_patch(), 1) - self.pos

    def _food_distance(self) -> Tensor:
        return self._to_food().norm(dim=-1, keepdim=True)

    def _visible(self) -> Tensor:
        """Whether one agent sees another, as [env, own, other]."""
        return self.alive & self.alive.mT & ~torch.eye(self.n_agents, dtype=torch.bool)

    def _relations(self) -> Tensor:
        """The offset to the other agent and its energy, as [env, own, other, 3]."""
        offset = self.pos.unsqueeze(1) - self.pos.unsqueeze(2)
        energy = self.energy.unsqueeze(1).expand(-1, self.n_agents, -1, -1)
        return torch.cat([offset, energy], -1) * self._visible().unsqueeze(-1)

    def _gaps(self) -> Tensor:
        return self._relations()[..., :2].norm(dim=-1).masked_fill(~self._visible(), torch.inf)

    def _legal(self) -> Tensor:
        eat = self._food_distance() < self.reach
        sprint = self.energy > 0.4
        steal = self._gaps().amin(2, keepdim=True) < self.reach
        active = torch.cat([eat, sprint, steal], -1) & self.alive
        return torch.cat([torch.ones_like(eat), active], -1)

    def _own(self) -> Tensor:
        return torch.cat([self.pos, self._to_food(), self.energy, self.meal], -1)

    def _pairwise(self) -> Tensor:
        return self._relations()

    def _nearest(self) -> Tensor:
        index = self._gaps().argmin(2)
        return self._relations().take_along_dim(index[:, :, None, None], 2).squeeze(2)

    def _mask(self) -> Tensor:
        return self._legal()

    def _views(self) -> dict[str, Tensor]:
        return {
            "observation": self._own(),
            "pairwise": self._pairwise(),
            "nearest": self._nearest(),
            "alive": self.alive.clone(),
            "action_mask": self._mask(),
        }

    def _score(self) -> Tensor:
        return self.meal - 0.1 * self._food_distance()

    def _reward(self) -> Tensor:
        return self._score() * self.alive

    def _pack(self, entries: dict[str, Tensor]) -> TensorDictBase:
        return TensorDict({GROUP: TensorDict(entries, self.agent_shape)}, self.batch_size)

    def _outcome(self, views: dict[str, Tensor], reward: Tensor) -> TensorDictBase:
        terminated, truncated = ~self.alive.any(1), self.clock >= self.horizon
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        return self._pack(views | {"reward": reward}).update(flags)


# Correct variants


class AgentIds(ForageEnv):
    def _view_specs(self) -> dict[str, TensorSpec]:
        return super()._view_specs() | {"observation": self._box(2.0, 6 + self.n_agents)}

    def _own(self) -> Tensor:
        ids = torch.eye(self.n_agents).expand(*self.agent_shape, -1)
        return torch.cat([super()._own(), ids], -1)


class SpeedsByIndex(ForageEnv):
    def _pace(self, choice: Tensor) -> Tensor:
        return super()._pace(choice) * torch.linspace(0.5, 1.5, self.n_agents).unsqueeze(-1)


class RolesByIndex(ForageEnv):
    def _legal(self) -> Tensor:
        legal = super()._legal()
        legal[:, 0::2, STEAL] = False
        legal[:, 1::2, EAT] = False
        return legal


class Leader(ForageEnv):
    def _stride(self, choice: Tensor, thrust: Tensor) -> Tensor:
        stride = super()._stride(choice, thrust)
        stride[:, 1:] += 0.5 * stride[:, :1] * self.alive[:, 1:]
        return stride


class LowestIndexEats(ForageEnv):
    def _grazing(self, choice: Tensor) -> Tensor:
        claims = (self._nearest_patch() == torch.arange(self.patches)) & (choice == EAT)
        return self.bite * (claims & (claims.cumsum(1) == 1)).any(-1, keepdim=True)


class SequentialMoves(ForageEnv):
    """Agents move in index order, and stay put rather than land next to a living one."""

    def _move(self, stride: Tensor) -> None:
        pos, visible = self.pos.clone(), self._visible()
        for i in range(self.n_agents):
            target = (pos[:, i] + stride[:, i]).clamp(-1, 1)
            close = (pos - target.unsqueeze(1)).norm(dim=-1) < 0.2
            blocked = (close & visible[:, i]).any(-1, keepdim=True)
            pos[:, i] = torch.where(blocked, pos[:, i], target)
        self.pos = pos


class TurnTaking(ForageEnv):
    """Only the agent whose turn it is acts; waiting costs energy."""

    recovery = -0.05

    def _turn(self) -> Tensor:
        return (self.clock % self.n_agents == torch.arange(self.n_agents)).unsqueeze(-1)

    def _view_specs(self) -> dict[str, TensorSpec]:
        return super()._view_specs() | {"turn": self._bits(1)}

    def _views(self) -> dict[str, Tensor]:
        return super()._views() | {"turn": self._turn()}

    def _legal(self) -> Tensor:
        return super()._legal() & (self._turn() | (torch.arange(4) == REST))

    def _thrust(self, orders: TensorDictBase) -> Tensor:
        return super()._thrust(orders) * self._turn()


class TeamReward(ForageEnv):
    """Every member, dead or alive, is credited with what the living earn together."""

    def _reward(self) -> Tensor:
        return super()._reward().sum(1, keepdim=True).repeat(1, self.n_agents, 1)


class RingSight(ForageEnv):
    def _visible(self) -> Tensor:
        return super()._visible() & torch.eye(self.n_agents, dtype=torch.bool).roll(1, 1)


class RingMessages(ForageEnv):
    """What living agent i says reaches the inbox of living agent i + 1."""

    def __init__(self, num_envs: int, n_agents: int) -> None:
        super().__init__(num_envs, n_agents)
        self.inbox = torch.zeros(*self.agent_shape, 2)

    def _order_specs(self) -> dict[str, TensorSpec]:
        return super()._order_specs() | {"message": self._box(1.0, 2)}

    def _view_specs(self) -> dict[str, TensorSpec]:
        return super()._view_specs() | {"inbox": self._box(1.0, 2)}

    def _restart(self, chosen: Tensor) -> None:
        super()._restart(chosen)
        self.inbox[chosen] = 0.0

    def _advance(self, orders: TensorDictBase) -> None:
        self.inbox = (orders["message"] * self.alive).roll(1, 1)
        super()._advance(orders)

    def _views(self) -> dict[str, Tensor]:
        return super()._views() | {"inbox": self.inbox * self.alive}


class OthersOnly(ForageEnv):
    def _view_specs(self) -> dict[str, TensorSpec]:
        return super()._view_specs() | {"pairwise": self._box(2.0, self.n_agents - 1, 3)}

    def _pairwise(self) -> Tensor:
        others = ~torch.eye(self.n_agents, dtype=torch.bool)
        return self._relations()[:, others].reshape(*self.agent_shape, self.n_agents - 1, 3)


class GiftsByIndex(ForageEnv):
    """Each living agent passes a tenth of its energy to the living agent it points at."""

    def _order_specs(self) -> dict[str, TensorSpec]:
        target = Categorical(self.n_agents, shape=self.agent_shape)
        return super()._order_specs() | {"target": target}

    def _advance(self, orders: TensorDictBase) -> None:
        pointed = orders["target"].unsqueeze(-1) == torch.arange(self.n_agents)
        super()._advance(orders)
        gifts = 0.1 * self.energy * (pointed & self._visible())
        self.energy = (self.energy + (gifts.sum(1) - gifts.sum(2)).unsqueeze(-1)).clamp(0, 1)


class Gusty(ForageEnv):
    def _move(self, stride: Tensor) -> None:
        super()._move(stride + self._uniform(-0.05, 0.05, stride) * self.alive)


class DelayedMove(ForageEnv):
    """A move takes effect one step after it is given; nobody moves on the first step."""

    def __init__(self, num_envs: int, n_agents: int) -> None:
        super().__init__(num_envs, n_agents)
        self.pending = torch.zeros(*self.agent_shape, 2)

    def _restart(self, chosen: Tensor) -> None:
        super()._restart(chosen)
        self.pending[chosen] = 0.0

    def _thrust(self, orders: TensorDictBase) -> Tensor:
        due, self.pending = self.pending, super()._thrust(orders)
        return due * self.alive


class Respawning(ForageEnv):
    """Every fourth step, those who were already dead return somewhere new."""

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        dead = ~self.alive
        self._advance(tensordict[GROUP])
        reward = self._reward()
        back = dead & (self.clock % 4 == 0).unsqueeze(1)
        self.pos = torch.where(back, self._uniform(-0.6, 0.6, self.pos), self.pos)
        self.energy = self.energy.masked_fill(back, 0.5)
        self.alive = self.alive | back
        return self._outcome(self._views(), reward)


class DeathPenalty(ForageEnv):
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        was_alive = self.alive.clone()
        self._advance(tensordict[GROUP])
        reward = self._reward().masked_fill(was_alive & ~self.alive, -1.0)
        return self._outcome(self._views(), reward)


class SortedNeighbours(ForageEnv):
    def _pairwise(self) -> Tensor:
        order = self._gaps().argsort(dim=2, stable=True)
        return self._relations().take_along_dim(order.unsqueeze(-1), 2)


# Faulty variants


class FeatureMajorObservation(ForageEnv):
    def _own(self) -> Tensor:
        features = torch.cat([self.pos.mT, self._to_food().mT, self.energy.mT, self.meal.mT], 1)
        return features.reshape(*self.agent_shape, 6)


class ConcatenatedMove(ForageEnv):
    def _thrust(self, orders: TensorDictBase) -> Tensor:
        dx, dy = orders["move"].unbind(-1)
        return torch.cat([dx, dy], -1).view(*self.agent_shape, 2) * self.alive


class TiledPace(ForageEnv):
    def _stride(self, choice: Tensor, thrust: Tensor) -> Tensor:
        pace = self._pace(choice).flatten(1).repeat(1, 2)
        return (pace * thrust.flatten(1)).view_as(thrust)


class ViewedNearest(ForageEnv):
    def _nearest(self) -> Tensor:
        index = self._gaps().argmin(2, keepdim=True)
        columns = [feature.gather(2, index) for feature in self._relations().unbind(-1)]
        return torch.cat(columns, 1).view(*self.agent_shape, 3)


class MoveOffByOne(ForageEnv):
    def _thrust(self, orders: TensorDictBase) -> Tensor:
        return orders["move"][:, torch.arange(self.n_agents) - 1] * self.alive


class RewardLeftSorted(ForageEnv):
    def _reward(self) -> Tensor:
        distance, order = self._food_distance().sort(1)
        return (self.meal.gather(1, order) - 0.1 * distance) * self.alive


class MaskReversed(ForageEnv):
    def _mask(self) -> Tensor:
        rows = list(self._legal().unbind(1))
        return torch.stack([rows.pop() for _ in range(self.n_agents)], 1)


class NamesSortedAsText(ForageEnv):
    def _own(self) -> Tensor:
        by_name = dict(zip(self.group_map[GROUP], super()._own().unbind(1), strict=True))
        return torch.stack([by_name[name] for name in sorted(by_name)], 1)


class FirstAgentChooses(ForageEnv):
    def _choice(self, orders: TensorDictBase) -> Tensor:
        return self._vet(orders["action"][:, :1].expand(self.agent_shape))


class LastAgentsNearest(ForageEnv):
    def _nearest(self) -> Tensor:
        relations, gaps = self._relations(), self._gaps()
        envs = torch.arange(self.batch_size[0])
        sensors: list[Callable[[], Tensor]] = []
        for i in range(self.n_agents):
            sensors.append(lambda: relations[envs, i, gaps[:, i].argmin(-1)])
        return torch.stack([sense() for sense in sensors], 1) * self.alive


class LastAgentUnpaid(ForageEnv):
    def _reward(self) -> Tensor:
        score = self._score()
        reward = torch.zeros_like(score)
        for i in range(self.n_agents - 1):
            reward[:, i] = score[:, i] * self.alive[:, i]
        return reward


class PairwiseByColumn(ForageEnv):
    def _pairwise(self) -> Tensor:
        return torch.stack([self._relations()[:, i] for i in range(self.n_agents)], 2)


class ThievesPay(ForageEnv):
    def _plunder(self, choice: Tensor) -> Tensor:
        thefts = self._thefts(choice)
        taken, lost = thefts.sum(1), thefts.sum(2)
        return (taken - lost).unsqueeze(-1)


class NearestFromColumn(ForageEnv):
    def _nearest(self) -> Tensor:
        envs, own = torch.arange(self.batch_size[0]).unsqueeze(1), torch.arange(self.n_agents)
        return self._relations()[envs, self._gaps().argmin(2), own]


class DeadStillMove(ForageEnv):
    def _thrust(self, orders: TensorDictBase) -> Tensor:
        return orders["move"]


class DeadStillEarn(ForageEnv):
    def _reward(self) -> Tensor:
        return self.meal * self.alive - 0.1 * self._food_distance()


class DeadRecover(ForageEnv):
    def _spend(self, choice: Tensor, thrust: Tensor) -> None:
        self.energy = (self.energy + self._balance(choice, thrust)).clamp(0, 1)


class DeadStillSeen(ForageEnv):
    def _visible(self) -> Tensor:
        return self.alive & ~torch.eye(self.n_agents, dtype=torch.bool)


class ObservesBeforeUpdate(ForageEnv):
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        own = self._own()
        self._advance(tensordict[GROUP])
        return self._outcome(self._views() | {"observation": own}, self._reward())


class PairwiseBeforeUpdate(ForageEnv):
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        pairwise = self._pairwise()
        self._advance(tensordict[GROUP])
        return self._outcome(self._views() | {"pairwise": pairwise}, self._reward())


class ScoresBeforeUpdate(ForageEnv):
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        score = self._score()
        self._advance(tensordict[GROUP])
        return self._outcome(self._views(), score * self.alive)


class MaskBeforeUpdate(ForageEnv):
    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        mask = self._mask()
        self._advance(tensordict[GROUP])
        return self._outcome(self._views() | {"action_mask": mask}, self._reward())


class MaskWrittenToCopy(ForageEnv):
    def _mask(self) -> Tensor:
        mask = torch.ones(*self.agent_shape, 4, dtype=torch.bool)
        mask[~self._legal()].fill_(False)
        return mask


class MaskOrAlive(ForageEnv):
    def _mask(self) -> Tensor:
        return self._legal() | self.alive


USUAL = (4, 5)
ACTION = (GROUP, "action")
MOVE = (GROUP, "move")
OBSERVATION = (GROUP, "observation")
PAIRWISE = (GROUP, "pairwise")
NEAREST = (GROUP, "nearest")
ALIVE = (GROUP, "alive")
MASK = (GROUP, "action_mask")
REWARD = (GROUP, "reward")

# fmt: off
CASES: list[Case] = [
    Case("base", ForageEnv, USUAL, "ok", None, "The reference environment."),
    Case("agent_ids", AgentIds, USUAL, "ok", None, "Observations end in a one-hot agent id."),
    Case("speeds_by_index", SpeedsByIndex, USUAL, "ok", None, "Later agents are faster."),
    Case("roles_by_index", RolesByIndex, USUAL, "ok", None, "Even agents eat; odd ones steal."),
    Case("leader", Leader, USUAL, "ok", None, "Agent 0 drags the living along with it."),
    Case("lowest_index_eats", LowestIndexEats, USUAL, "ok", None, "A patch feeds its first eater."),
    Case("sequential_moves", SequentialMoves, USUAL, "ok", None, "Agents move in index order."),
    Case("turn_taking", TurnTaking, USUAL, "ok", None, "One agent acts per step."),
    Case("team_reward", TeamReward, USUAL, "ok", None, "All share one reward, even the dead."),
    Case("ring_sight", RingSight, USUAL, "ok", None, "Agent i sees and robs only agent i + 1."),
    Case("ring_messages", RingMessages, USUAL, "ok", None, "Agent i talks to agent i + 1."),
    Case("others_only", OthersOnly, USUAL, "ok", None, "Pairwise rows leave out the observer."),
    Case("gifts_by_index", GiftsByIndex, USUAL, "ok", None, "An action names an agent by index."),
    Case("gusty", Gusty, USUAL, "ok", None, "Seeded noise pushes the living at every step."),
    Case("delayed_move", DelayedMove, USUAL, "ok", None, "Moves act one step late by design."),
    Case("respawning", Respawning, USUAL, "ok", None, "The dead return every fourth step."),
    Case("death_penalty", DeathPenalty, USUAL, "ok", None, "The dying step pays -1."),
    Case("sorted_neighbours", SortedNeighbours, USUAL, "ok", None, "Rows run from near to far."),

    Case("feature_major_observation", FeatureMajorObservation, USUAL, "agent_scramble", OBSERVATION,
         "An [env, feature, agent] tensor is reshaped rather than transposed."),
    Case("concatenated_move", ConcatenatedMove, USUAL, "agent_scramble", MOVE,
         "The x and y components are joined with cat and view rather than stack."),
    Case("tiled_pace", TiledPace, USUAL, "agent_scramble", ACTION,
         "repeat stands in for repeat_interleave, so sprints land on other agents' coordinates."),
    Case("viewed_nearest", ViewedNearest, USUAL, "agent_scramble", NEAREST,
         "Feature columns are joined along the agent axis and viewed back."),
    Case("move_off_by_one", MoveOffByOne, USUAL, "agent_misrouted", MOVE,
         "Agents are counted from 1, so each follows the previous agent's move."),
    Case("reward_left_sorted", RewardLeftSorted, USUAL, "agent_misrouted", REWARD,
         "Rewards are computed in order of distance to food and never unsorted."),
    Case("mask_reversed", MaskReversed, USUAL, "agent_misrouted", MASK,
         "pop() takes from the end, so the masks come out in reverse agent order."),
    Case("names_sorted_as_text", NamesSortedAsText, (2, 12), "agent_misrouted", OBSERVATION,
         "forager_10 sorts before forager_2, which shows only with more than 10 agents."),
    Case("first_agent_chooses", FirstAgentChooses, USUAL, "agent_collapsed", ACTION,
         "Everyone carries out agent 0's discrete choice."),
    Case("last_agents_nearest", LastAgentsNearest, USUAL, "agent_collapsed", NEAREST,
         "Closures bind the loop variable late, so all get the last agent's neighbour."),
    Case("last_agent_unpaid", LastAgentUnpaid, USUAL, "agent_collapsed", REWARD,
         "The reward loop stops one agent short."),
    Case("pairwise_by_column", PairwiseByColumn, USUAL, "pair_transposed", PAIRWISE,
         "Observers' rows are stacked on the axis of the observed."),
    Case("thieves_pay", ThievesPay, USUAL, "pair_transposed", REWARD,
         "The [thief, victim] matrix is summed on the wrong axes, so victims profit."),
    Case("nearest_from_column", NearestFromColumn, USUAL, "pair_transposed", NEAREST,
         "The lookup is [other, own], so an agent gets its neighbour's view of it."),
    Case("dead_still_move", DeadStillMove, USUAL, "dead_agent", MOVE,
         "Moves are not gated by alive."),
    Case("dead_still_earn", DeadStillEarn, USUAL, "dead_agent", REWARD,
         "alive gates the meal but not the distance term."),
    Case("dead_recover", DeadRecover, USUAL, "dead_agent", ALIVE,
         "The dead regain energy by resting, which brings them back."),
    Case("dead_still_seen", DeadStillSeen, USUAL, "dead_agent", PAIRWISE,
         "Only the observer has to be alive, so the living see and rob the dead."),
    Case("observes_before_update", ObservesBeforeUpdate, USUAL, "stale", OBSERVATION,
         "The own-state observation is read before the update and lags one step."),
    Case("pairwise_before_update", PairwiseBeforeUpdate, USUAL, "stale", PAIRWISE,
         "The pairwise observation is read before the update and lags one step."),
    Case("scores_before_update", ScoresBeforeUpdate, USUAL, "stale", REWARD,
         "The reward is the previous step's score."),
    Case("mask_before_update", MaskBeforeUpdate, USUAL, "mask_lies", MASK,
         "The mask belongs to the previous step."),
    Case("mask_written_to_copy", MaskWrittenToCopy, USUAL, "mask_lies", MASK,
         "fill_() writes to a temporary, so the mask forbids nothing."),
    Case("mask_or_alive", MaskOrAlive, USUAL, "mask_lies", MASK,
         "The legal choices are or-ed with alive, so the living are forbidden nothing."),
]
# fmt: on

# The correct envs in which no agent's index matters. Gusty and Respawning draw noise as they step.
ALIKE = {"base", "team_reward", "gusty", "delayed_move", "respawning", "death_penalty"}
ALIKE |= {"others_only", "gifts_by_index", "sorted_neighbours"}
