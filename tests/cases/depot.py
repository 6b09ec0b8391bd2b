"""Couriers and a dispatcher on a ring road: a second family of correct and faulty envs.

Unlike the plane family it has two groups, discrete and nested actions, masks under other names,
flags at the root only, NumPy randomness, and state that is replaced rather than written to.
"""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    Unbounded,
)
from torchrl.envs import EnvBase

from cases.plane import Case

STOPS = 8


class Depot(EnvBase):
    shift = 18

    def __init__(self, num_envs, n_agents):
        super().__init__(batch_size=[num_envs])
        self.B, self.N = B, N = num_envs, n_agents
        self.group_map = {"couriers": [f"c{i}" for i in range(N)], "desk": ["dispatcher"]}
        self.random = np.random.default_rng()
        self.stop = torch.zeros(B, N, dtype=torch.int64)
        self.parcels = torch.zeros(B, STOPS)
        self.fatigue, self.tick = torch.zeros(B, N), torch.zeros(B, dtype=torch.int64)
        self.observation_spec = Composite(
            couriers=Composite(
                view=Bounded(0, 1, (B, N, STOPS + 2)),
                legal_moves=Binary(3, (B, N, 3), dtype=torch.bool),
                shape=(B, N),
            ),
            desk=Composite(board=Unbounded((B, 1, STOPS)), shape=(B, 1)),
            shape=(B,),
        )
        self.action_spec = Composite(
            couriers=Composite(move=self.move_spec(), shape=(B, N)),
            desk=Composite(
                order=Composite(
                    place=MultiCategorical([STOPS, 2], shape=(B, 1, 2)),
                    tip=Bounded(0, 1, (B, 1, 1)),
                    shape=(B, 1),
                ),
                shape=(B, 1),
            ),
            shape=(B,),
        )
        self.reward_spec = Composite(
            couriers=Composite(pay=Unbounded((B, N, 1)), shape=(B, N)),
            desk=Composite(reward=Unbounded((B, 1, 1)), shape=(B, 1)),
            shape=(B,),
        )
        flag = Categorical(2, (B, 1), dtype=torch.bool)
        self.done_spec = Composite(done=flag, terminated=flag, truncated=flag, shape=(B,))

    def move_spec(self):
        return Categorical(3, (self.B, self.N))

    def _set_seed(self, seed):
        self.random = np.random.default_rng(seed)

    def draw(self, high, *shape):
        return torch.from_numpy(self.random.integers(high, size=shape))

    def chosen(self, tensordict):
        if tensordict is None or "_reset" not in tensordict:
            return torch.ones(self.B, dtype=torch.bool)
        return tensordict["_reset"][:, 0]

    def _reset(self, tensordict, **kwargs):
        rows = self.chosen(tensordict)
        self.stop = torch.where(rows[:, None], self.starts(), self.stop)
        self.stock(rows)
        self.rest(rows)
        self.open_shift(rows)
        return self.observe()

    def starts(self):
        return self.draw(STOPS, self.B, self.N)

    def stock(self, rows):
        self.parcels = torch.where(rows[:, None], 1.0 + self.draw(3, self.B, STOPS), self.parcels)

    def rest(self, rows):
        self.fatigue = self.fatigue * ~rows[:, None]

    def open_shift(self, rows):
        self.tick = self.tick * ~rows

    def moves(self, tensordict):
        return tensordict["couriers", "move"]

    def _step(self, tensordict):
        move, order = self.moves(tensordict), tensordict["desk", "order"]
        self.stop = (self.stop + (move == 1).long() - (move == 2).long()) % STOPS
        self.fatigue = (self.fatigue + torch.where(move > 0, 0.125, -0.25)).clamp(0, 1)
        place, extra = order["place"][:, 0].unbind(-1)
        self.parcels = self.parcels.scatter_add(1, place[:, None], extra[:, None].float())
        served = (self.parcels.gather(1, self.stop) > 0).float()
        self.parcels = self.parcels.scatter_add(1, self.stop, -served).clamp(min=0)
        self.tick = self.tick + 1
        out = self.observe()
        out["couriers", "pay"] = self.pay(served, self.tip(order))
        out["desk", "reward"] = self.margin(served)
        return out.update(self.flags())

    def tip(self, order):
        return order["tip"]

    def pay(self, served, tip):
        return served.unsqueeze(-1) * (1 + tip)

    def margin(self, served):
        return (served.sum(1) - 0.1 * self.parcels.sum(1)).view(-1, 1, 1)

    def flags(self):
        cleared, late = self.cleared(), (self.tick >= self.shift)[:, None]
        return {"terminated": cleared, "truncated": late, "done": cleared | late}

    def cleared(self):
        return (self.parcels == 0).all(1, keepdim=True)

    def crowding(self):
        return (self.stop[:, :, None] == self.stop[:, None, :]).float().mean(-1)

    def view(self):
        here = torch.nn.functional.one_hot(self.stop, STOPS).float()
        return torch.cat([here, torch.stack([self.fatigue, self.crowding()], -1)], -1)

    def legal(self):
        fit = self.fatigue < 1
        return torch.stack([torch.ones_like(fit), fit, fit], -1)

    def board(self):
        return self.parcels[:, None].clone()

    def observe(self):
        couriers = TensorDict(
            view=self.view(), legal_moves=self.legal(), batch_size=self.stop.shape
        )
        desk = TensorDict(board=self.board(), batch_size=[self.B, 1])
        return TensorDict(couriers=couriers, desk=desk, batch_size=[self.B])


# Correct variants


class OneHotMoves(Depot):
    def move_spec(self):
        return OneHot(3, (self.B, self.N, 3))

    def moves(self, tensordict):
        return tensordict["couriers", "move"].long().argmax(-1)


class StrictAboutMasks(Depot):
    def moves(self, tensordict):
        move = super().moves(tensordict)
        assert self.legal().gather(-1, move.unsqueeze(-1)).all()
        return move


class BonusPerDelivery(Depot):
    """The count of numbers drawn depends on the play of every env."""

    def pay(self, served, tip):
        pay = super().pay(served, tip)
        pay[served > 0] += torch.from_numpy(self.random.random((int(served.sum()), 1))).float()
        return pay


class TorchBonusPerDelivery(Depot):
    def _set_seed(self, seed):
        super()._set_seed(seed)
        torch.manual_seed(seed)

    def pay(self, served, tip):
        return super().pay(served, tip) + torch.poisson(30 * served + 1).unsqueeze(-1)


class FixedStart(Depot):
    def draw(self, high, *shape):
        return torch.ones(shape, dtype=torch.int64)


class NeedsTwo(Depot):
    def __init__(self, num_envs, n_agents):
        if n_agents < 2:
            raise ValueError("a depot needs two couriers")
        super().__init__(num_envs, n_agents)


class Announced(Depot):
    def __init__(self, num_envs, n_agents):
        super().__init__(num_envs, n_agents)
        spec = self.observation_spec.clone()
        spec["notice"] = NonTensor(shape=(num_envs,), example_data="open")
        self.observation_spec = spec

    def observe(self):
        return super().observe().set_non_tensor("notice", "open")


class LeavesDoneToTorchRL(Depot):
    def flags(self):
        return {name: flag for name, flag in super().flags().items() if name != "done"}


class LoopsOverEnvs(Depot):
    def cleared(self):
        return torch.tensor([[not row.any()] for row in self.parcels])


class Curriculum(Depot):
    """Each env's stock grows with the number of its own episodes."""

    level = 0

    def stock(self, rows):
        super().stock(rows)
        self.level = self.level + rows.long()
        self.parcels = self.parcels + (rows * (self.level > 5))[:, None]


class OneStepEpisodes(Depot):
    shift = 1


# Faulty variants


class NormalisedOverBatch(Depot):
    def board(self):
        return (self.parcels / self.parcels.max().clamp(min=1))[:, None]


class SoftmaxOverEnvs(Depot):
    def pay(self, served, tip):
        return super().pay(served, tip) * served.softmax(0).unsqueeze(-1)


class RolledFlat(Depot):
    def crowding(self):
        return (self.stop == self.stop.roll(1)).float()


class TipOfFirstEnv(Depot):
    def tip(self, order):
        return order["tip"][:1]


class RepeatedNotInterleaved(Depot):
    def pay(self, served, tip):
        each = tip.flatten().repeat(self.N)
        return (served.flatten() * (1 + each)).view(self.B, self.N, 1)


class TransposedThenReshaped(Depot):
    def crowding(self):
        return super().crowding().T.reshape(self.B, self.N)


class BranchOnAnyEnv(Depot):
    def margin(self, served):
        margin = super().margin(served)
        if (self.fatigue >= 1).any():
            margin = margin - 1
        return margin


class CourierMajorMask(Depot):
    def legal(self):
        return super().legal().transpose(0, 1)


class TipAlongCouriers(Depot):
    def pay(self, served, tip):
        return (served * (1 + tip.flatten())).unsqueeze(-1)


class SqueezedPlace(Depot):
    def margin(self, served):
        return super().margin(served).squeeze()[:, None, None]


class ThreeCouriers(Depot):
    def starts(self):
        return torch.arange(3).expand(self.B, 3) + self.draw(4, self.B, 1)


class PayPerParcelLeft(Depot):
    def pay(self, served, tip):
        waiting = self.parcels.gather(1, self.stop)
        return super().pay(served / waiting, tip)


class UncappedCrowding(Depot):
    def crowding(self):
        return super().crowding() * self.N / 3


class TiredCannotRest(Depot):
    def legal(self):
        return (self.fatigue < 1)[..., None].repeat(1, 1, 3)


class NeverRests(Depot):
    def rest(self, rows):
        pass


class ShiftNeverRestarts(Depot):
    def open_shift(self, rows):
        self.tick = self.tick * ~(rows & (self.tick >= self.shift))


class StocksOnlyTogether(Depot):
    def stock(self, rows):
        if rows.all():
            super().stock(rows)


class RestsEveryone(Depot):
    def rest(self, rows):
        self.fatigue = torch.zeros_like(self.fatigue)


class OneShiftClock(Depot):
    def open_shift(self, rows):
        self.tick = torch.zeros_like(self.tick)


class ReusedBoard(Depot):
    buffer = None

    def board(self):
        self.buffer = torch.empty(self.B, 1, STOPS) if self.buffer is None else self.buffer
        return self.buffer.copy_(self.parcels[:, None])


class CappedTip(Depot):
    def tip(self, order):
        return order["tip"].clamp_(max=0.5)


class ReseedsAtReset(Depot):
    def _set_seed(self, seed):
        self.given = seed

    def _reset(self, tensordict, **kwargs):
        self.random = np.random.default_rng(self.given)
        return super()._reset(tensordict)


class FixedSeed(Depot):
    def _set_seed(self, seed):
        self.random = np.random.default_rng(42)


class DropsSeed(Depot):
    def _set_seed(self, seed):
        pass


class SharedLedger(Depot):
    ledger = {}

    @property
    def fatigue(self):
        return self.ledger[self.B, self.N]

    @fatigue.setter
    def fatigue(self, value):
        self.ledger[self.B, self.N] = value


class IgnoresTip(Depot):
    def tip(self, order):
        return 0


class LastCourierStands(Depot):
    def moves(self, tensordict):
        return super().moves(tensordict) * (torch.arange(self.N) < self.N - 1)


class LearnedPay(Depot):
    def pay(self, served, tip):
        return super().pay(served, tip) * torch.ones(1, requires_grad=True)


class BornCleared(Depot):
    def _reset(self, tensordict, **kwargs):
        return super()._reset(tensordict).set("done", self.stop[:, :1] == 0)


class DoneNeedsBoth(Depot):
    def flags(self):
        flags = super().flags()
        return flags | {"done": flags["terminated"] & flags["truncated"]}


class IntegerMask(Depot):
    def legal(self):
        return super().legal().long()


class CrashesLate(Depot):
    def margin(self, served):
        return super().margin(served) * torch.ones(12)[self.tick].view(-1, 1, 1)


class CrossedTip(Depot):
    def __init__(self, num_envs, n_agents):
        super().__init__(num_envs, n_agents)
        spec = self.full_action_spec.clone()
        spec["desk", "order", "tip"] = Bounded(1, 0, (num_envs, 1, 1))
        self.full_action_spec = spec


class OneStartForAll(Depot):
    def draw(self, high, *shape):
        return super().draw(high, 1, *shape[1:]).expand(shape)


VIEW, MASK, PAY = (("couriers", name) for name in ("view", "legal_moves", "pay"))
BOARD, MARGIN, TIP = ("desk", "board"), ("desk", "reward"), ("desk", "order", "tip")
CORRECT = [
    *(OneHotMoves, StrictAboutMasks, BonusPerDelivery, TorchBonusPerDelivery, FixedStart),
    *(NeedsTwo, Announced, LeavesDoneToTorchRL, LoopsOverEnvs, Curriculum, OneStepEpisodes),
]
FAULTY = [
    (NormalisedOverBatch, "env_axis_reduction", BOARD),
    (SoftmaxOverEnvs, "env_axis_reduction", PAY),
    (RolledFlat, "env_axis_reduction", VIEW),
    (TipOfFirstEnv, "env_axis_reduction", PAY),
    (BranchOnAnyEnv, "env_axis_reduction", MARGIN),
    (RepeatedNotInterleaved, "scrambled_reshape", PAY),
    (TransposedThenReshaped, "scrambled_reshape", VIEW),
    (CourierMajorMask, "swapped_axes", MASK),
    (TipAlongCouriers, "hidden_broadcast", PAY),
    (SqueezedPlace, "squeeze", MARGIN),
    (ThreeCouriers, "hard_coded_size", None),
    (PayPerParcelLeft, "non_finite", PAY),
    (UncappedCrowding, "out_of_bounds", VIEW),
    (TiredCannotRest, "empty_mask", MASK),
    (NeverRests, "episode_leak", VIEW),
    (ShiftNeverRestarts, "episode_leak", ("truncated",)),
    (StocksOnlyTogether, "reset_misses_chosen", BOARD),
    (RestsEveryone, "reset_disturbs_others", VIEW),
    (OneShiftClock, "reset_disturbs_others", ("truncated",)),
    (ReusedBoard, "aliasing", BOARD),
    (CappedTip, "input_mutation", TIP),
    (ReseedsAtReset, "episodes_repeat", None),
    (FixedSeed, "seed_ignored", None),
    (DropsSeed, "seed_ignored", None),
    (SharedLedger, "shared_state", VIEW),
    (IgnoresTip, "action_ignored", TIP),
    (LastCourierStands, "action_ignored", ("couriers", "move")),
    (LearnedPay, "gradient", PAY),
    (BornCleared, "done_after_reset", ("done",)),
    (DoneNeedsBoth, "done_mismatch", ("done",)),
    (IntegerMask, "dtype", MASK),
    (CrashesLate, "crash", None),
    (CrossedTip, "bounds", TIP),
    (OneStartForAll, "identical_envs", None),
]
CASES = [
    Case("base", Depot, (3, 3), "ok", None, ""),
    *(Case(cls.__name__, cls, (3, 3), "ok", None, "") for cls in CORRECT),
    *(Case(cls.__name__, cls, (3, 3), kind, key, "") for cls, kind, key in FAULTY),
]
