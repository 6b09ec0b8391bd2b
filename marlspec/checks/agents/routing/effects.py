"""How one output answers one action, as far as the trials tell it beyond chance.

The *actor* is the agent whose action a trial changed, and a *receiver* one whose output then
differs. A *sign* is one value of the output at one lag, or all its values together. In a game
whose agents are alike, every agent but the actor is as likely a receiver as any other.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from marlspec.harness.agents.trials import LAGS, Trials
from marlspec.harness.chance import is_beyond_chance
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.tolerance import REORDERING

_MORE = 1 + REORDERING.rtol  # one change is greater than another if by more than rounding


@dataclass
class Effect:
    """The trials of one action, read for one output.

    Attributes:
        delay: The first lag at which the output answers.
        looks: How many routes the report reads.
    """

    trials: Trials
    output: Leaf
    delay: int
    looks: int

    @property
    def count(self) -> int:
        return self.trials.count

    def part(self, values: Tensor) -> Effect:
        """Of those of the output's values that this mask marks."""
        key = self.output.key
        changes = {key: self.trials.changes[key][..., values]}
        return replace(self, trials=replace(self.trials, changes=changes))

    @property
    def hits(self) -> Tensor:
        """`[trial, lag, receiver, value]`"""
        return self.trials.hits[self.output.key]

    @cached_property
    def reached(self) -> Tensor:
        """`[trial, receiver]`: whether any value answers at the delay."""
        return self.hits[:, self.delay].any(-1)

    @cached_property
    def is_actor(self) -> Tensor:
        """`[trial, receiver]`"""
        return self.trials.actor.unsqueeze(1) == torch.arange(self.count)

    @cached_property
    def signs(self) -> Tensor:
        """`[trial, receiver, sign]`: how much each changed."""
        shares = self.trials.shares[self.output.key]  # [trial, lag, receiver, value]
        if shares.shape[-1] > 1:
            shares = torch.cat([shares, shares.sum(-1, keepdim=True)], -1)
        return shares.transpose(1, 2).flatten(2)

    @cached_property
    def answered(self) -> Tensor:
        """`[actor, sign]`: in how many trials it changed for anyone."""
        return self.trials.tally(self.signs.any(1))

    @cached_property
    def is_own(self) -> bool:
        """Whether the actor changes the most, or next to one other who may be its target."""
        is_actor = self.is_actor.unsqueeze(-1)
        own = self.signs.where(is_actor, 0).amax(1, keepdim=True)  # [trial, 1, sign]
        others = self.signs.masked_fill(is_actor, 0).topk(2, 1).values  # [trial, place, sign]
        leads, tries = self.trials.tally(own > _MORE * others).sum(0), self.answered.sum(0)
        chances = torch.tensor([[1], [2]]) / self.count
        is_always = (leads[1] == tries)[self._moved_signs]  # however few the trials
        return bool(is_beyond_chance(leads, tries, chances, self.looks).any() or is_always.any())

    @cached_property
    def _targets(self) -> tuple[Tensor, Tensor]:
        """Each `[actor, sign]`: who changed the most in over half the trials, or -1; how often."""
        first, second = self.signs.topk(2, 1).values.split(1, 1)
        wins, targets = self.trials.tally((self.signs == first) & (first > _MORE * second)).max(1)
        return targets.where(2 * wins > self.answered, -1), wins

    def _is_steady(self, actors: Tensor, chance: float, ways: int) -> Tensor:
        """`[sign]`: whether these `[actor, sign]` keep to targets, each chosen in so many ways."""
        wins, tries = ((x * actors).sum(0) for x in (self._targets[1], self.answered))
        return is_beyond_chance(wins, tries, chance, self.looks * ways**self.count)

    @cached_property
    def _moved_signs(self) -> list[int]:
        """Those in which two or more actors each reach an agent of their own, not themselves."""
        targets = self._targets[0]
        is_away = (targets >= 0) & (targets != torch.arange(self.count).unsqueeze(1))
        steady = (
            self._is_steady(is_away, 1 / (self.count - 1), self.count).nonzero().flatten().tolist()
        )
        away = {sign: targets[is_away[:, sign], sign] for sign in steady}
        signs = [sign for sign, x in away.items() if len(x.unique()) == len(x) >= 2]
        return sorted(signs, key=lambda sign: -len(away[sign]))

    @cached_property
    def moved(self) -> dict[int, int]:
        """Each actor's target, if that is another agent, in the sign that has most of those."""
        targets = [x for sign in self._moved_signs[:1] for x in self._targets[0][:, sign].tolist()]
        return {actor: x for actor, x in enumerate(targets) if x not in (-1, actor)}

    @property
    def is_uneven(self) -> bool:
        """Whether a sign is at home for some actors and moved for others, as in no ring."""
        is_home = self._targets[0] == torch.arange(self.count).unsqueeze(1)
        shifts = {(target - actor) % self.count for actor, target in self.moved.items()}
        is_paired = all(self.moved.get(target) == actor for actor, target in self.moved.items())
        if len(shifts) < 2 or (is_paired and not self.moves_state):  # partners, and one left over
            return False
        return bool(self._is_steady(is_home, 1 / self.count, 2)[self._moved_signs].any())

    @cached_property
    def moves_state(self) -> bool:
        """Whether it is moved, and changes what its targets get, may do, or are from then on."""
        if not self.moved or self.output.kind != "observation":
            return bool(self.moved)
        trials = self.trials
        targets = torch.tensor([self.moved.get(i, -1) for i in range(self.count)])[trials.actor]
        rows = ((targets >= 0) & trials.watched.all(1) & trials.living).nonzero().flatten()
        changes = trials.changes[self.output.key][rows, :, targets[rows]]  # [trial, lag, value]
        first, last = changes[:, min(self.delay, LAGS - 2)], changes[:, -1]
        lasting = ((first > 0) & (_MORE * last >= first)).sum(0)
        return bool(is_beyond_chance(lasting, (first > 0).sum(0), 0.5, self.looks).any())

    @property
    def is_shuffled(self) -> bool | None:
        """Whether a few agents answer, and the actor as by chance; None on scant evidence."""
        is_partial = self.reached.any(1) & ~self.reached.all(1) & self.trials.living
        reached, tries = self.reached[is_partial], int(is_partial.sum())
        chance, own = (
            float(reached.float().mean()),
            int((reached & self.is_actor[is_partial]).sum()),
        )
        # So many trials must have told an actor that always answers, and one that never does.
        if not tries or not is_beyond_chance(tries, tries, max(chance, 1 - chance), self.looks):
            return None
        is_biased = is_beyond_chance(
            torch.tensor([own, tries - own]), tries, torch.tensor([chance, 1 - chance])
        )
        return not (is_biased.any() or reached.all(0).any())  # the last would be a leader's

    @cached_property
    def breadth(self) -> Tensor:
        """`[trial]`: how many values of other agents changed, or 0 if not those of most agents."""
        others = self.hits[:, self.delay].sum(-1).masked_fill(self.is_actor, 0)  # [trial, receiver]
        return others.sum(1) * (2 * (others > 0).sum(1) > self.count - 1) * self.trials.living

    @cached_property
    def widest(self) -> Tensor:
        """`[actor]`: its part of the broadest trials, of which a hub could have had all."""
        least = self.breadth.topk(max(int(self.trials.tried.mean()), 1)).values[-1]
        return self.trials.tally(self.breadth >= least.clamp(min=1))

    @property
    def pairs(self) -> str:
        shown = [f"{actor} to {receiver}" for actor, receiver in list(self.moved.items())[:4]]
        return ", ".join([*shown, "..."] if len(self.moved) > len(shown) else shown)
