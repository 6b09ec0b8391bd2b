"""Tanks on a grid: discrete state, ties, targets by index, and flags under names of their own.

Unlike the foragers, observations are one flat vector, the step gates each option by itself, and
state is written in place.
"""

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from cases.plane import FLAGS, Case

SIDE, FIRE = 7, 5
MOVES = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1], [0, 0]])


class Arena(EnvBase):
    def __init__(self, num_envs, n_agents):
        super().__init__(batch_size=[num_envs])
        self.B, self.N = B, N = num_envs, n_agents
        self.rng = torch.Generator()
        self.cell = torch.zeros(B, N, 2, dtype=torch.int64)
        self.armour, self.shells = torch.ones(B, N), torch.ones(B, N)
        self.hill, self.tick = torch.zeros(B, 1, 2), torch.zeros(B, 1, dtype=torch.int64)

        def nest(**specs):
            return Composite(tanks=Composite(specs, shape=(B, N)), shape=[B])

        self.observation_spec = nest(
            view=Unbounded(self.view().shape),
            in_play=Binary(1, (B, N, 1), dtype=torch.bool),
            avail_actions=Binary(6, (B, N, 6), dtype=torch.bool),
        )
        self.action_spec = nest(order=Categorical(6, (B, N)))
        self.reward_spec = nest(reward=Unbounded((B, N, 1)))
        flag = Categorical(2, (B, 1), dtype=torch.bool)
        self.done_spec = Composite(dict.fromkeys(FLAGS, flag), shape=[B])

    def _set_seed(self, seed):
        self.rng.manual_seed(seed)

    def _reset(self, tensordict=None, **options):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        rows = torch.ones(self.B, dtype=torch.bool) if mask is None else mask[:, 0]
        self.cell[rows] = torch.randint(SIDE, self.cell.shape, generator=self.rng)[rows]
        self.hill[rows] = (SIDE * torch.rand(self.hill.shape, generator=self.rng))[rows]
        self.armour[rows], self.shells[rows], self.tick[rows] = 3.0, 2.0, 0
        return self.pack(self.view(), self.mask())

    def up(self):
        return self.armour > 0

    def mask(self):
        goal = self.cell.unsqueeze(2) + MOVES
        allowed = ((goal >= 0) & (goal < SIDE)).all(-1)
        allowed[..., FIRE] = self.shells > 0
        allowed[..., 1:] &= self.up().unsqueeze(-1)
        return allowed

    def shown(self):
        return self.up().unsqueeze(1) & self.up().unsqueeze(2)

    def own(self):
        gauges = torch.stack([self.armour, self.shells], -1)
        return torch.cat([self.cell, self.hill - self.cell, gauges], -1)

    def view(self):
        others = (self.cell.unsqueeze(1) - self.cell.unsqueeze(2)) * self.shown().unsqueeze(-1)
        return torch.cat([self.own(), others.flatten(2)], -1) * self.up().unsqueeze(-1)

    def orders(self, tensordict):
        return tensordict["tanks", "order"]

    def drive(self, order):
        self.cell += MOVES[order] * self.up().unsqueeze(-1)
        self.cell.clamp_(0, SIDE - 1)

    def advance(self, order):
        fires = (order == FIRE) & (self.shells > 0) & self.up()
        self.drive(order)
        near = (self.cell.unsqueeze(1) - self.cell.unsqueeze(2)).abs().sum(-1) <= 4
        hits = (near & self.shown() & fires.unsqueeze(2) & ~torch.eye(self.N).bool()).float()
        self.shells -= fires.float()
        self.armour -= hits.sum(1)
        self.armour.clamp_(min=0)
        self.tick += 1
        return hits.sum(2)

    def distance(self):
        return (self.hill - self.cell).norm(dim=-1)

    def reward(self, dealt):
        return (dealt - 0.1 * self.distance()) * self.up()

    def _step(self, tensordict):
        reward = self.reward(self.advance(self.orders(tensordict)))
        return self.pack(self.view(), self.mask(), reward=reward.unsqueeze(-1))

    def pack(self, view, mask, **more):
        tanks = {"view": view, "avail_actions": mask, "in_play": self.up().unsqueeze(-1), **more}
        over, late = ~self.up().any(1, True), self.tick >= 12
        flags = dict(zip(FLAGS, (over | late, over, late)))
        return TensorDict({"tanks": TensorDict(tanks, [self.B, self.N]), **flags}, [self.B])


# Correct variants


class TwoTeams(Arena):
    def reward(self, dealt):
        side = torch.arange(self.N) % 2
        return super().reward(dealt) @ (side[:, None] == side).float()


class PartlyShared(Arena):
    def reward(self, dealt):
        own = super().reward(dealt)
        return own + 0.5 * own.mean(1, keepdim=True)


class Shaped(Arena):
    def advance(self, order):
        self.before = self.distance()
        return super().advance(order)

    def reward(self, dealt):
        return (dealt + self.before - self.distance()) * self.up()


class Captain(Arena):
    def drive(self, order):
        super().drive(order)
        super().drive(order[:, :1].expand_as(order))


class FollowsTheCaptain(Arena):
    def own(self):
        return torch.cat([super().own(), (self.cell[:, :1] - self.cell).float()], -1)


class InTurns(Arena):
    def mask(self):
        waits = (self.tick % self.N != torch.arange(self.N)).unsqueeze(-1)
        return super().mask() & ~(waits & (torch.arange(6) > 0))


class SeesTheNext(Arena):
    def view(self):
        ahead = (self.own() * self.up().unsqueeze(-1)).roll(-1, 1)
        return torch.cat([self.own(), ahead], -1) * self.up().unsqueeze(-1)


class Slippery(Arena):
    def drive(self, order):
        super().drive(order * (torch.rand(order.shape, generator=self.rng) > 0.2))


class SlowTracks(Arena):
    def _reset(self, tensordict=None, **options):
        out = super()._reset(tensordict)
        self.queued = getattr(self, "queued", 0) * (self.tick > 0).long().expand(self.B, self.N)
        return out

    def drive(self, order):
        due, self.queued = self.queued, order.clone()
        super().drive(due)


# Faulty variants


class GaugesViewed(Arena):
    def own(self):
        gauges = torch.stack([self.armour, self.shells], 1).reshape(self.B, self.N, 2)
        return torch.cat([super().own()[..., :4], gauges], -1)


class OrdersRolled(Arena):
    def orders(self, tensordict):
        return super().orders(tensordict).roll(1, 1)


class ViewsRolled(Arena):
    def view(self):
        return super().view().roll(1, 1)


class ViewsByName(Arena):
    def view(self):
        return super().view()[:, sorted(range(self.N), key=str)]


class RewardsFlipped(Arena):
    def reward(self, dealt):
        return super().reward(dealt).flip(1)


class RewardsRanked(Arena):
    def reward(self, dealt):
        return super().reward(dealt).sort(1).values


class MasksRolled(Arena):
    def mask(self):
        return super().mask().roll(1, 1)


class FirstTanksDistance(Arena):
    def distance(self):
        return super().distance()[:, :1]


class FirstTanksView(Arena):
    def view(self):
        return super().view()[:, :1].repeat(1, self.N, 1)


class MiddleTankIdle(Arena):
    def orders(self, tensordict):
        return super().orders(tensordict) * (torch.arange(self.N) != 2)


class LastTankSkipsOddSteps(Arena):
    def orders(self, tensordict):
        return super().orders(tensordict) * (torch.arange(self.N) < self.N - self.tick % 2)


class LastTankBlind(Arena):
    def view(self):
        return super().view() * (torch.arange(self.N) < self.N - 1).unsqueeze(-1)


class WrecksPay(Arena):
    def reward(self, dealt):
        return dealt - 0.1 * self.distance()


class WrecksShown(Arena):
    def shown(self):
        return self.up().unsqueeze(2).expand(-1, -1, self.N)


class StaleView(Arena):
    def _step(self, tensordict):
        view = self.view()
        return super()._step(tensordict).set(("tanks", "view"), view)


class StaleMask(Arena):
    def _step(self, tensordict):
        mask = self.mask()
        return super()._step(tensordict).set(("tanks", "avail_actions"), mask)


class OpenMask(Arena):
    def mask(self):
        return torch.ones(self.B, self.N, 6, dtype=torch.bool)


class MaskForgetsShells(Arena):
    def mask(self):
        allowed = super().mask()
        allowed[..., FIRE] = self.up()
        return allowed


VIEW, MASK, ORDER, REWARD = (("tanks", x) for x in ("view", "avail_actions", "order", "reward"))
CORRECT = [TwoTeams, PartlyShared, Shaped, Captain, FollowsTheCaptain, InTurns, SeesTheNext]
CORRECT += [Slippery, SlowTracks]
FAULTY = [
    (GaugesViewed, "agent_scramble", VIEW),
    (OrdersRolled, "agent_misrouted", ORDER),
    (ViewsRolled, "agent_misrouted", VIEW),
    (ViewsByName, "agent_misrouted", VIEW),
    (RewardsFlipped, "agent_misrouted", REWARD),
    (RewardsRanked, "agent_misrouted", REWARD),
    (MasksRolled, "agent_misrouted", MASK),
    (FirstTanksDistance, "agent_collapsed", REWARD),
    (FirstTanksView, "agent_collapsed", VIEW),
    (MiddleTankIdle, "action_ignored", ORDER),
    (LastTankSkipsOddSteps, "left_out", ORDER),
    (LastTankBlind, "left_out", VIEW),
    (WrecksPay, "dead_still_earn", REWARD),
    (WrecksShown, "dead_still_seen", VIEW),
    (StaleView, "stale", VIEW),
    (StaleMask, "stale", MASK),
    (OpenMask, "mask_lies", MASK),
    (MaskForgetsShells, "mask_lies", MASK),
]
CASES = [
    Case("base", Arena, (4, 4), "ok", None, ""),
    *(Case(cls.__name__, cls, (4, 4), "ok", None, "") for cls in CORRECT),
    *(Case(cls.__name__, cls, (4, 4), kind, key, "") for cls, kind, key in FAULTY),
]
ALIKE = {"base", "PartlyShared", "Shaped", "Slippery", "SlowTracks"}
