"""How one output responds to one action, as far as the trials show it significantly.

The actor is the agent whose action a trial changed, and a receiver is one whose output then
differs. A measure is the change in one value of the output at one lag, or in all its values. If
the agents are alike, every agent but the actor is equally likely to be a receiver.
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
        delay: The first lag at which the output changes.
        n_tests: How many such effects the report tests, for Bonferroni's correction.
    """

    trials: Trials
    output: Leaf
    delay: int
    n_tests: int

    @property
    def count(self) -> int:
        return self.trials.count

    def part(self, values: Tensor) -> Effect:
        """The effect on only those values of the output that this mask marks."""
        key = self.output.key
        changes = {key: self.trials.changes[key][..., values]}
        return replace(self, trials=replace(self.trials, changes=changes))

    @property
    def hits(self) -> Tensor:
        """`[trial, lag, receiver, value]`: whether the value changed."""
        return self.trials.hits[self.output.key]

    @cached_property
    def reached(self) -> Tensor:
        """`[trial, receiver]`: whether any value changed at the delay."""
        return self.hits[:, self.delay].any(-1)

    @cached_property
    def is_actor(self) -> Tensor:
        """`[trial, receiver]`: whether the receiver is the actor."""
        return self.trials.actor.unsqueeze(1) == torch.arange(self.count)

    @cached_property
    def measures(self) -> Tensor:
        """`[trial, receiver, measure]`: the size of each change."""
        shares = self.trials.shares[self.output.key]  # [trial, lag, receiver, value]
        if shares.shape[-1] > 1:
            shares = torch.cat([shares, shares.sum(-1, keepdim=True)], -1)
        return shares.transpose(1, 2).flatten(2)

    @cached_property
    def responses(self) -> Tensor:
        """`[actor, measure]`: in how many trials it changed for any receiver."""
        return self.trials.tally(self.measures.any(1))

    @cached_property
    def is_own(self) -> bool:
        """Whether the actor's output changes the most, or second to that of a possible target."""
        is_actor = self.is_actor.unsqueeze(-1)
        own = self.measures.where(is_actor, 0).amax(1, keepdim=True)  # [trial, 1, measure]
        others = self.measures.masked_fill(is_actor, 0).topk(2, 1).values  # [trial, 2, measure]
        leads, tries = self.trials.tally(own > _MORE * others).sum(0), self.responses.sum(0)
        chances = torch.tensor([[1], [2]]) / self.count
        is_always = (leads[1] == tries)[self._moved_measures]  # however few the trials
        return bool(is_beyond_chance(leads, tries, chances, self.n_tests).any() or is_always.any())

    @cached_property
    def _targets(self) -> tuple[Tensor, Tensor]:
        """Each `[actor, measure]`: the actor's target, and in how many trials it was that.

        The target is the receiver that changed the most in over half of the trials, or else -1.
        """
        first, second = self.measures.topk(2, 1).values.split(1, 1)
        wins, targets = self.trials.tally((self.measures == first) & (first > _MORE * second)).max(
            1
        )
        return targets.where(2 * wins > self.responses, -1), wins

    def _is_steady(self, actors: Tensor, chance: float, ways: int) -> Tensor:
        """`[measure]`: whether the marked `actors` keep their targets more than by chance.

        `actors` is `[actor, measure]`, and each target could have been chosen in so many `ways`.
        """
        wins, tries = ((x * actors).sum(0) for x in (self._targets[1], self.responses))
        return is_beyond_chance(wins, tries, chance, self.n_tests * ways**self.count)

    @cached_property
    def _moved_measures(self) -> list[int]:
        """The measures in which two or more actors each affect a different other agent."""
        targets = self._targets[0]
        is_away = (targets >= 0) & (targets != torch.arange(self.count).unsqueeze(1))
        steady = (
            self._is_steady(is_away, 1 / (self.count - 1), self.count).nonzero().flatten().tolist()
        )
        away = {measure: targets[is_away[:, measure], measure] for measure in steady}
        measures = [measure for measure, x in away.items() if len(x.unique()) == len(x) >= 2]
        return sorted(measures, key=lambda measure: -len(away[measure]))

    @cached_property
    def moved(self) -> dict[int, int]:
        """Each actor's target, if that is another agent, in the measure with most such actors."""
        targets = [
            x for measure in self._moved_measures[:1] for x in self._targets[0][:, measure].tolist()
        ]
        return {actor: x for actor, x in enumerate(targets) if x not in (-1, actor)}

    @property
    def is_uneven(self) -> bool:
        """Whether some agents' actions affect their own output, and the rest another agent's.

        A ring of neighbours cannot cause that.
        """
        is_self = self._targets[0] == torch.arange(self.count).unsqueeze(1)
        shifts = {(target - actor) % self.count for actor, target in self.moved.items()}
        is_paired = all(self.moved.get(target) == actor for actor, target in self.moved.items())
        if len(shifts) < 2 or (is_paired and not self.moves_state):  # partners, and one left over
            return False
        return bool(self._is_steady(is_self, 1 / self.count, 2)[self._moved_measures].any())

    @cached_property
    def moves_state(self) -> bool:
        """Whether actions reach other agents' rewards or masks, or their observations for good."""
        if not self.moved or self.output.kind != "observation":
            return bool(self.moved)
        trials = self.trials
        targets = torch.tensor([self.moved.get(i, -1) for i in range(self.count)])[trials.actor]
        rows = ((targets >= 0) & trials.watched.all(1) & trials.living).nonzero().flatten()
        changes = trials.changes[self.output.key][rows, :, targets[rows]]  # [trial, lag, value]
        first, last = changes[:, min(self.delay, LAGS - 2)], changes[:, -1]
        lasting = ((first > 0) & (_MORE * last >= first)).sum(0)
        return bool(is_beyond_chance(lasting, (first > 0).sum(0), 0.5, self.n_tests).any())

    @property
    def is_shuffled(self) -> bool | None:
        """Whether actions change a few agents, and the actor no more often than by chance.

        None if there are too few trials to tell.
        """
        is_partial = self.reached.any(1) & ~self.reached.all(1) & self.trials.living
        reached, tries = self.reached[is_partial], int(is_partial.sum())
        chance = float(reached.float().mean())
        own = int((reached & self.is_actor[is_partial]).sum())
        # There must be enough trials to detect an actor that always changes, or never does.
        if not tries or not is_beyond_chance(tries, tries, max(chance, 1 - chance), self.n_tests):
            return None
        is_biased = is_beyond_chance(
            torch.tensor([own, tries - own]), tries, torch.tensor([chance, 1 - chance])
        )
        return not (is_biased.any() or reached.all(0).any())  # as a leader always changes

    @cached_property
    def breadth(self) -> Tensor:
        """`[trial]`: how many values of other agents changed; 0 unless most agents' did."""
        others = self.hits[:, self.delay].sum(-1).masked_fill(self.is_actor, 0)  # [trial, receiver]
        return others.sum(1) * (2 * (others > 0).sum(1) > self.count - 1) * self.trials.living

    @cached_property
    def widest(self) -> Tensor:
        """`[actor]`: how many of the broadest trials are its own. One leader could have all."""
        least = self.breadth.topk(max(int(self.trials.tried.mean()), 1)).values[-1]
        return self.trials.tally(self.breadth >= least.clamp(min=1))

    @property
    def pairs(self) -> str:
        shown = [f"{actor} to {receiver}" for actor, receiver in list(self.moved.items())[:4]]
        return ", ".join([*shown, "..."] if len(self.moved) > len(shown) else shown)
