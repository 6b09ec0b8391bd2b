"""Playing an original, with the port looking ahead for the actions that lead to rare events."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from marlspec._compat.env_base import rollout_policy
from marlspec.compare.converting import users_code
from marlspec.compare.originals import Original, SelfPlay
from marlspec.compare.pairing import Pairing
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import IS_INIT, TRACKED, Values
from marlspec.envs.plan import StepPlan
from marlspec.harness.agents.events import OLDEST
from marlspec.harness.plays.actions import STYLES, Actions, Given
from marlspec.harness.scheduler import Clock
from marlspec.harness.states.hooks import Port
from marlspec.harness.states.rarity import Rarity, traits_of
from marlspec.harness.states.transitions import NONE, Cases, joined, take
from marlspec.layout.axes import env_axes
from marlspec.layout.endings import DONE
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.rules import align
from marlspec.problems import SpecError

CANDIDATES = 16  # joint actions that are tried on the port, for one step of the original
INERTIA_STEPS = 3  # that an action is kept up, where its effect on floats may come late
STYLE_STEPS = 12  # in one style of play, before the next
FIRST_STEPS, ROUND_STEPS = 8, 64  # before the first verdict, and between later ones
ROUND_ELEMENTS = 2**21
LEAST_STEPS = 6000  # summed over the rows
OWN_ROWS = 128  # of an env that plays against no original

Meddle = Callable[[Values, Values], Values]  # from the actions and the masks, to other actions


class Walk:
    """Of every eight rows, four seek rare events, one keeps to a style, and three act at random.

    A policy takes over two of the four, and two of the three.
    """

    def __init__(
        self, original: Original, pairing: Pairing, seed: int, clock: Clock, policy: Any = None
    ) -> None:
        self.original, self.pairing, self.port = original, pairing, pairing.port
        self.seed, self.clock, self.rarity, self.rows = seed, clock, Rarity(), original.rows
        self.age = torch.zeros(self.rows, dtype=torch.long)
        self._policy = None if policy is None else _Policy(self, policy)
        self.least = max(LEAST_STEPS, self.rows * min(self.port.layout.horizon or 0, OLDEST))
        self._steps = itertools.count()
        self._candidates = max(min(self.port.width // self.rows, CANDIDATES), 1)
        has_inertia = any(leaf.dtype.is_floating_point for leaf in self.port.state.values())
        self._depth = INERTIA_STEPS if has_inertia and self._candidates > 1 else 1
        self._leaves = [
            [leaf.under(env_axes([self.rows * count])) for leaf in pairing.choices]
            for count in (1, self._candidates)
        ]
        role = torch.arange(self.rows) % 8
        self._seeks, self._is_styled = role % 2 == 0, role == 7
        self._is_led = (role >= 2) & (role < 6)

    @classmethod
    def of_itself(cls, port: Port, seed: int, clock: Clock, policy: Any = None) -> Walk:
        game = SelfPlay(port, min(OWN_ROWS, port.width))
        return cls(game, Pairing(port, game.side), seed, clock, policy)

    @property
    def most(self) -> int:
        """The steps that fit in memory together."""
        return max(ROUND_ELEMENTS // self.port.size, 2 * self.rows)

    def is_done(self, is_unpaid: bool) -> bool:
        """Whether time is up, or episodes could have ended and nothing new has come for long."""
        has_played = self.rarity.steps >= self.least and self.rarity.has_dried_up(is_unpaid)
        return has_played or self.clock.left <= 0

    def starts(self) -> Cases:
        """Reset every row."""
        self.original.reset()
        self.age = torch.zeros_like(self.age)
        theirs = self.pairing.outputs(self.original.shown, self.rows)
        return Cases.of_starts(self.original.state(), theirs, self.rows)

    def round(self, meddle: Meddle | None = None) -> Cases:
        """The next steps of every row: at least one, and more as time and memory allow."""
        so_far = self.rarity.steps // self.rows
        most = min(max(so_far, FIRST_STEPS), ROUND_STEPS, self.most // self.rows)
        steps = [self._step(meddle)]
        while len(steps) < most and self.clock.left > 0:
            steps.append(self._step(meddle))
        state, actions, theirs = (joined(parts) for parts in list(zip(*steps))[:3])
        age = torch.cat([step[3] for step in steps])
        successor = self.rows + torch.arange(len(age))
        has_none = (successor >= len(age)) | (theirs[DONE].flatten() != 0)
        return Cases(state, actions, age, theirs, successor.masked_fill(has_none, NONE))

    def _step(self, meddle: Meddle | None) -> tuple[Values, Values, Values, Tensor]:
        state, age = self.original.state(), self.age
        masks = self._masks(state)
        actions = self._choose(state, masks)
        if meddle is not None:
            actions = meddle(actions, masks)
        shown = self.original.step(self.pairing.actions(actions, self.rows), age)
        self.age = (age + 1).masked_fill(shown.values[DONE].flatten(), 0)
        return state, actions, self.pairing.outputs(shown, self.rows), age

    def _masks(self, state: Values) -> Values:
        """The options that both sides allow; the port's own, where they have none in common."""
        keys = [leaf.mask for leaf in self.pairing.choices if leaf.mask]
        ours = self.port.observe(state, self.rows) if self.port.outputs.keys() & keys else {}
        masks = {key: ours[key] for key in keys if key in ours}
        if self.pairing.has_their_masks:
            theirs = self.pairing.outputs(self.original.shown, self.rows)
            for key in theirs.keys() & keys:
                own = masks.get(key, torch.ones_like(theirs[key], dtype=torch.bool))
                both = own & (theirs[key] != 0)
                masks[key] = both.where(both.any(-1, keepdim=True), own)
        return masks

    def _choose(self, state: Values, masks: Values) -> Values:
        step, count = next(self._steps), self._candidates
        source = torch.arange(self.rows).repeat(count)  # [candidate * row]
        tried = self._drawn(Actions(), self._leaves[1], take(masks, source), step)
        turn = step // STYLE_STEPS
        style = Actions(STYLES[1 + turn % (len(STYLES) - 1)], turn)
        self._put(tried, self._drawn(style, self._leaves[0], masks, step), self._is_styled)
        seeks = self._seeks
        if self._policy is not None:
            self._put(tried, self._policy(state), self._is_led)
            seeks = seeks & ~self._is_led
        traits, scores = self._foreseen(take(state, source), tried, self.age[source], step)
        best = scores.view(count, self.rows).argmax(0)
        chosen = best.where(seeks, 0) * self.rows + torch.arange(self.rows)
        self.rarity.note(traits[chosen])
        return take(tried, chosen)

    def _foreseen(
        self, state: Values, actions: Values, age: Tensor, step: int
    ) -> tuple[Tensor, Tensor]:
        """The traits of each candidate's step, and how rare a future it has if it is kept up."""
        port, scores = self.port, torch.zeros(len(age))
        traits: list[Tensor] = []
        for ahead in range(self._depth):
            following, out = port.step(state, actions, age + ahead)
            traits.append(traits_of(port, state, following, out))
            scores += self.rarity.scores(traits[-1])
            if ahead + 1 < self._depth:
                kept = self._drawn(Given(values=actions), self._leaves[1], out, step)
                # An env that has ended is never stepped on: it takes its last step again.
                running = EnvMask(~out[DONE])
                state, actions = running.merge(following, state), running.merge(kept, actions)
        return traits[0], scores

    def _drawn(self, actions: Actions, leaves: list[Leaf], masks: Values, step: int) -> Values:
        seeds = (hash((self.seed, i)) for i in itertools.count())
        return {x.key: actions.choose(x, masks, seed, step) for x, seed in zip(leaves, seeds)}

    def _put(self, tried: Values, actions: Values, rows: Tensor) -> None:
        """Make these actions the first candidates of some rows."""
        for key, value in actions.items():
            tried[key][: self.rows] = value.where(align(rows, value), tried[key][: self.rows])


class _Policy:
    """The user's policy, shown each state as if it began an episode."""

    def __init__(self, walk: Walk, policy: Any) -> None:
        env, self.rows, self.port = walk.port.env, walk.rows, walk.port
        track = {name for name in driver_of(env).plan.track if name in TRACKED}
        track |= set() if IS_INIT in env.layout.tensors else {*IS_INIT}  # a memory asks for it
        self.plan = StepPlan(env.layout.resize(envs=self.rows), env.device, "full", track)
        self.policy = rollout_policy(env, policy, False)

    def __call__(self, state: Values) -> Values:
        plan = self.plan
        seen = {k: v.to(plan.device) for k, v in self.port.observe(state, self.rows).items()}
        plan.fill_info(seen)
        plan.episodes.record_reset(seen, {}, None)
        data = plan.reset_tree.build(seen, plan.device)
        with (
            users_code("the policy"),
            torch.no_grad(),
            set_exploration_type(ExplorationType.RANDOM),
        ):
            data.update(self.policy(data))
        actions = plan.action_tree.read(data, {})
        masks = {key: seen[key] for key in plan.episodes.masks}
        if problems := plan.actions.problems(actions | masks, "given by the policy"):
            raise SpecError(problems)
        return {key: value.cpu() for key, value in actions.items()}
