"""Bidders in a repeated auction: one correct env and its variants.

Each faulty variant makes one mistake on the agent axis, and keeps every shape, dtype and bound.
The correct variants are unusual on purpose. The cases are model-written and model-labelled, and
were written without sight of the checks.
"""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

GROUP = "bidders"
FLAGS = ("done", "terminated", "truncated")
PASS, BID, SELL = range(3)


@dataclass(frozen=True)
class Case:
    """An env factory and what, if anything, is wrong with it."""

    name: str
    make: type
    sizes: tuple[int, int]
    kind: str
    key: tuple[str, ...] | None  # the mishandled action, or else the wrong output
    why: str


class Auction(EnvBase):
    """Each step one lot goes to the highest bid, at the second price, and all pay rent.

    A bidder passes, bids a share of its cash, or sells a lot that it holds; a choice that the
    mask forbids counts as passing. Tied winners split the lot. A bidder with no cash is
    bankrupt: it may only pass, earns nothing, and neither sees nor is seen.
    """

    horizon = 12
    rent = 0.07
    fee = 0.02

    def __init__(self, num_envs, n_agents):
        super().__init__(batch_size=(num_envs,))
        self.n_agents = n_agents
        self.agent_shape = shape = (num_envs, n_agents)
        self.group_map = {GROUP: [f"bidder_{i}" for i in range(n_agents)]}
        self.rng = torch.Generator()
        self.cash, self.value = torch.ones(shape), torch.ones(shape)
        self.stock, self.bid = torch.zeros(shape), torch.zeros(shape)
        self.solvent = torch.ones(shape, dtype=torch.bool)
        self.clock = torch.zeros(num_envs, 1, dtype=torch.int64)
        self.full_observation_spec = self._nest(
            observation=Unbounded((*shape, 4)),
            rivals=Unbounded((*shape, n_agents)),
            alive=Binary(1, (*shape, 1), dtype=torch.bool),
            action_mask=Binary(3, (*shape, 3), dtype=torch.bool),
        )
        self.full_action_spec = self._nest(
            action=Categorical(3, shape=shape), share=Bounded(0.0, 1.0, (*shape, 1))
        )
        self.full_reward_spec = self._nest(reward=Unbounded((*shape, 1)))
        self.full_done_spec = Composite(
            {name: Categorical(2, shape=(num_envs, 1), dtype=torch.bool) for name in FLAGS},
            shape=self.batch_size,
        )

    def _nest(self, **specs):
        return Composite({GROUP: Composite(specs, shape=self.agent_shape)}, shape=self.batch_size)

    def _set_seed(self, seed):
        if seed is not None:
            self.rng.manual_seed(seed)

    def _draw(self, low, high):
        return low + (high - low) * torch.rand(self.agent_shape, generator=self.rng)

    def _reset(self, tensordict, **kwargs):
        chosen = torch.ones_like(self.clock, dtype=torch.bool)
        if tensordict is not None:
            chosen = tensordict.get("_reset", chosen).reshape(-1, 1)
        self.cash = torch.where(chosen, self._draw(0.2, 1.2), self.cash)
        self.value = torch.where(chosen, self._draw(0.1, 0.5), self.value)
        self.stock = self.stock.masked_fill(chosen, 0.0)
        self.bid = self.bid.masked_fill(chosen, 0.0)
        self.clock = self.clock.masked_fill(chosen, 0)
        self.solvent = self.solvent | chosen
        return self._pack(self._views()).update(self.full_done_spec.zero())

    def _step(self, tensordict):
        reward = self._trade(tensordict[GROUP])
        out = self._pack({**self._views(), "reward": reward.unsqueeze(-1)})
        terminated, truncated = ~self.solvent.any(1, keepdim=True), self.clock >= self.horizon
        return out.update(dict(zip(FLAGS, (terminated | truncated, terminated, truncated))))

    def _pack(self, entries):
        return TensorDict({GROUP: TensorDict(entries, self.agent_shape)}, self.batch_size)

    def _trade(self, orders):
        choice = self._choice(orders["action"])
        self.bid = self._bids(orders["share"].squeeze(-1)) * (choice == BID)
        won = self._winners()
        paid = self._payments(won) + self._fees(choice)
        sold = self.stock * (choice == SELL)
        self.stock = self.stock + won - sold
        self.cash = self.cash + sold * self.value - paid - self.rent * self.solvent
        self.solvent = self._solvent()
        self.clock = self.clock + 1
        return self._reward(won, paid)

    def _choice(self, action):
        allowed = self._legal().gather(-1, action.unsqueeze(-1)).squeeze(-1)
        return torch.where(allowed, action, PASS)

    def _legal(self):
        can_bid = self.solvent & (self.cash > 0.15)
        can_sell = self.solvent & (self.stock > 0)
        return torch.stack([torch.ones_like(can_bid), can_bid, can_sell], -1)

    def _bids(self, share):
        return share * self.cash.clamp(min=0)

    def _winners(self):
        best = (self.bid == self.bid.amax(1, keepdim=True)) & (self.bid > 0)
        return best / best.sum(1, keepdim=True).clamp(min=1)

    def _payments(self, won):
        with_reserve = torch.cat([self.bid, torch.zeros_like(self.bid[:, :1])], 1)
        return won * with_reserve.topk(2, dim=1).values[:, 1:]

    def _fees(self, choice):
        return self.fee * (choice == BID)

    def _solvent(self):
        return self.solvent & (self.cash > 0)

    def _reward(self, won, paid):
        return (won * self.value - paid + 0.05 * self.stock) * self.solvent

    def _columns(self):
        return [self.cash, self.value, self.stock, self.bid]

    def _own(self):
        return torch.stack(self._columns(), -1)

    def _rivals(self):
        """How much more cash each rival has, as [env, observer, rival]."""
        both = self.solvent.unsqueeze(1) & self.solvent.unsqueeze(2)
        return (self.cash.unsqueeze(1) - self.cash.unsqueeze(2)) * both

    def _views(self):
        alive = self.solvent.unsqueeze(-1).clone()
        return {
            "observation": self._own() * alive,
            "rivals": self._rivals(),
            "alive": alive,
            "action_mask": self._legal(),
        }


class AllPay(Auction):
    def _payments(self, won):
        return self.bid


class Seniority(Auction):
    def _winners(self):
        ticks = (self.bid * 5).ceil()
        first = ticks.argmax(1, keepdim=True) == torch.arange(self.n_agents)
        return (first & (ticks > 0)).float()

    def _payments(self, won):
        return won * self.bid


class RotatingSeller(Auction):
    def _seller(self):
        return self.clock % self.n_agents == torch.arange(self.n_agents)

    def _legal(self):
        legal = super()._legal()
        legal[..., BID] &= ~self._seller()
        return legal

    def _payments(self, won):
        paid = super()._payments(won)
        return paid - paid.sum(1, keepdim=True) * (self._seller() & self.solvent)


class Bailouts(Auction):
    def _solvent(self):
        rescued = ~self.solvent & (self.clock % 4 == 3)
        self.cash = self.cash.masked_fill(rescued, 0.4)
        return super()._solvent() | rescued


class Cartels(Auction):
    def _reward(self, won, paid):
        cartel = torch.arange(self.n_agents) // 2
        partners = cartel.unsqueeze(0) == cartel.unsqueeze(1)
        return (super()._reward(won, paid).unsqueeze(1) * partners).sum(-1) * self.solvent


class RankedRewards(Auction):
    def _reward(self, won, paid):
        order = self.bid.argsort(dim=1, descending=True, stable=True)
        return super()._reward(won, paid).gather(1, order)


class JoinedColumns(Auction):
    def _own(self):
        return torch.cat(self._columns(), 1).view(*self.agent_shape, 4)


class SharesShifted(Auction):
    def _bids(self, share):
        seats = torch.arange(self.n_agents)
        return super()._bids(share[:, seats - 1])


class FirstBiddersValue(Auction):
    def _reward(self, won, paid):
        return (won * self.value[:, :1] - paid + 0.05 * self.stock) * self.solvent


class LastBidIgnored(Auction):
    def _bids(self, share):
        bids = torch.zeros_like(share)
        for seat in range(self.n_agents - 1):
            bids[:, seat] = share[:, seat] * self.cash[:, seat].clamp(min=0)
        return bids


class RivalsTransposed(Auction):
    def _rivals(self):
        rows = [self.cash - self.cash[:, seat, None] for seat in range(self.n_agents)]
        return torch.stack(rows, -1) * (self.solvent.unsqueeze(1) & self.solvent.unsqueeze(2))


class BankruptsEarn(Auction):
    def _reward(self, won, paid):
        return (won * self.value - paid) * self.solvent + 0.05 * self.stock


class BankruptsSeen(Auction):
    def _rivals(self):
        return (self.cash.unsqueeze(1) - self.cash.unsqueeze(2)) * self.solvent.unsqueeze(2)


class StaleAccounts(Auction):
    def _step(self, tensordict):
        own = self._own()
        out = super()._step(tensordict)
        return out.set((GROUP, "observation"), own * self.solvent.unsqueeze(-1))


class SharedMask(Auction):
    def _views(self):
        mask = self._legal()[:, :1].repeat(1, self.n_agents, 1)
        return {**super()._views(), "action_mask": mask}


SIZES = (3, 4)
SHARE, REWARD, MASK = (GROUP, "share"), (GROUP, "reward"), (GROUP, "action_mask")
OWN, RIVALS = (GROUP, "observation"), (GROUP, "rivals")

# fmt: off
CASES = [
    Case("base", Auction, SIZES, "ok", None, "The reference env."),
    Case("all_pay", AllPay, SIZES, "ok", None, "Losers pay their bids too."),
    Case("seniority", Seniority, SIZES, "ok", None, "The lowest seat wins among close bids."),
    Case("rotating_seller", RotatingSeller, SIZES, "ok", None, "Each in turn takes the price."),
    Case("bailouts", Bailouts, SIZES, "ok", None, "Bankrupts return every fourth step."),
    Case("cartels", Cartels, SIZES, "ok", None, "Pairs of seats pool their rewards."),

    Case("ranked_rewards", RankedRewards, SIZES, "agent_misrouted", REWARD,
         "Rewards are left in the order of the bids."),
    Case("joined_columns", JoinedColumns, SIZES, "agent_scramble", OWN,
         "Columns are joined along the agent axis and viewed back."),
    Case("shares_shifted", SharesShifted, SIZES, "agent_misrouted", SHARE,
         "Seats are taken to count from 1, so each bids its neighbour's share."),
    Case("first_bidders_value", FirstBiddersValue, SIZES, "agent_collapsed", REWARD,
         "One term of the reward uses bidder 0's value for all."),
    Case("last_bid_ignored", LastBidIgnored, SIZES, "agent_collapsed", SHARE,
         "The loop over bids stops one seat short."),
    Case("rivals_transposed", RivalsTransposed, SIZES, "pair_transposed", RIVALS,
         "Observers' rows are stacked on the axis of the observed."),
    Case("bankrupts_earn", BankruptsEarn, SIZES, "dead_agent", REWARD,
         "Bankrupts still draw dividends on their stock."),
    Case("bankrupts_seen", BankruptsSeen, SIZES, "dead_agent", RIVALS,
         "Only the observer has to be solvent."),
    Case("stale_accounts", StaleAccounts, SIZES, "stale", OWN,
         "The accounts are read before the trade."),
    Case("shared_mask", SharedMask, SIZES, "mask_lies", MASK,
         "Everyone is shown bidder 0's mask."),
]
# fmt: on

ALIKE = {"base", "all_pay", "bailouts"}
