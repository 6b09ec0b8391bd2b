"""Playing a game, with the port looking ahead for the actions that lead to rare events."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from marlspec._compat.env_base import rollout_policy
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.episodes import IS_INIT, TRACKED, Values
from marlspec.envs.plan import StepPlan
from marlspec.harness.plays.actions import STYLES, Actions, Given
from marlspec.harness.scheduler import Budget
from marlspec.harness.search import OLDEST, Rarity
from marlspec.harness.states.hooks import Port
from marlspec.harness.states.traits import state_traits
from marlspec.harness.states.transitions import NONE, Transitions, joined, take, widened
from marlspec.harness.tape.lines import users_code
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
MOST_STEPS = 400  # of each row, if new things never stop coming
OWN_ROWS = 128  # of an env that plays against no original
Meddle = Callable[[Values, Values], Values]  # from the actions and the masks, to other actions


class SelfPlay:
    """A `FunctionalEnv` in several rows. A row whose episode ends starts another.

    Attributes:
        choices: The actions, each with the key of any mask that limits it.
        shown: `[row, ...]`, what the rows show now.
    """

    def __init__(self, port: Port, rows: int = OWN_ROWS) -> None:
        self.port, self.rows, self.choices = port, min(rows, port.width), port.actions
        self.shown: Values = {}
        self._state: Values = {}

    def reset(self) -> None:
        self._state = self.port.sample_of_starts(self.rows)
        self.shown = self.port.observe(self._state, self.rows)

    def state(self) -> Values:
        return self._state

    def step(self, actions: Values, age: Tensor) -> Values:
        self._state, self.shown = _, out = self.port.step(self._state, actions, age)
        if out[DONE].any():
            starts = self.port.starts(self.rows, self._state)
            self._state = EnvMask(out[DONE]).merge(starts, self._state)
            self.shown = self.port.observe(self._state, self.rows)
        return out


class Game(Protocol):
    """What is played: a `SelfPlay`, or an original that takes and gives the port's keys alike."""

    rows: int
    choices: list[Leaf]

    @property
    def shown(self) -> Values: ...
    def reset(self) -> None: ...
    def state(self) -> Values: ...
    def step(self, actions: Values, age: Tensor) -> Values: ...


class GuidedPlay:
    """Of every eight rows, four seek rare events, one keeps to a style, and three act at random.

    A policy takes over two of the four, and two of the three.

    Attributes:
        most_steps: Of each row, after which the search is done.
    """

    def __init__(
        self, port: Port, game: Game, seed: int, budget: Budget, policy: Any = None
    ) -> None:
        self.port, self.game, self.seed, self.budget = port, game, seed, budget
        self.rarity, self.rows, self.has_ended = Rarity(port.outputs.values()), game.rows, False
        self.age = torch.zeros(self.rows, dtype=torch.long)
        self._policy = None if policy is None else _Policy(self, policy)
        self._least = max(LEAST_STEPS // self.rows, min(port.layout.horizon or 0, OLDEST))
        self._since_reset, self.most_steps = 0, max(MOST_STEPS, self._least)
        self._steps = itertools.count()
        self._candidates = max(min(self.port.width // self.rows, CANDIDATES), 1)
        has_inertia = any(leaf.dtype.is_floating_point for leaf in self.port.state.values())
        self._depth = INERTIA_STEPS if has_inertia and self._candidates > 1 else 1
        self._leaves = [
            [leaf.under(env_axes([self.rows * count])) for leaf in game.choices]
            for count in (1, self._candidates)
        ]
        role = torch.arange(self.rows) % 8
        self._seeks, self._is_styled = role % 2 == 0, role == 7
        self._is_led = (role >= 2) & (role < 6)

    @property
    def most(self) -> int:
        """The steps that fit in memory together."""
        return max(ROUND_ELEMENTS // self.port.size, 2 * self.rows)

    @property
    def has_begun(self) -> bool:
        """Whether an episode has ended, or there has been play enough to tell something anyway."""
        return self.has_ended or self.rarity.steps >= LEAST_STEPS // 8

    @property
    def is_done(self) -> bool:
        """Whether episodes could have ended, and nothing new has come for long."""
        enough = self._least if self.rarity.is_exhausted else self.most_steps
        return self._since_reset >= enough

    def starts(self) -> Transitions:
        """Reset every row."""
        self.budget.spend()
        self.game.reset()
        self.age, self._since_reset = torch.zeros_like(self.age), 0
        return Transitions.of_starts(self.game.state(), _widened(self.game.shown), self.rows)

    def round(self, meddle: Meddle | None = None) -> Transitions:
        """The next steps of every row: as many as there were so far, if memory allows."""
        so_far = self.rarity.steps // self.rows
        most = min(max(so_far, FIRST_STEPS), ROUND_STEPS, self.most // self.rows)
        steps = [self._step(meddle) for _ in range(most)]
        self._since_reset += most
        state, actions, theirs = (joined(parts) for parts in list(zip(*steps))[:3])
        age = torch.cat([step[3] for step in steps])
        successor = self.rows + torch.arange(len(age))
        has_none = (successor >= len(age)) | (theirs[DONE].flatten() != 0)
        return Transitions(state, actions, age, theirs, successor.masked_fill(has_none, NONE))

    def _step(self, meddle: Meddle | None) -> tuple[Values, Values, Values, Tensor]:
        self.budget.spend()
        state, age = self.game.state(), self.age
        masks = self._masks(state)
        actions = self._choose(state, masks)
        if meddle is not None:
            actions = meddle(actions, masks)
        outputs = _widened(self.game.step(actions, age))
        ended = outputs[DONE].flatten() != 0
        self.age, self.has_ended = (
            (age + 1).masked_fill(ended, 0),
            self.has_ended or bool(ended.any()),
        )
        return state, actions, outputs, age

    def _masks(self, state: Values) -> Values:
        """The options that both sides allow; the port's own, where they have none in common."""
        keys = [leaf.mask for leaf in self.game.choices if leaf.mask]
        ours = self.port.observe(state, self.rows) if self.port.outputs.keys() & keys else {}
        masks = {key: ours[key] for key in keys if key in ours}
        theirs = self.game.shown if keys else {}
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
            more = state_traits(port, state, following, out)
            traits.append(self.rarity.traits(out, len(age), more))
            scores += (1 + self.rarity.counts(traits[-1])).rsqrt().sum(0)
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


def _widened(outputs: Values) -> Values:
    return {key: widened(value) for key, value in outputs.items()}


class _Policy:
    """The user's policy, shown each state as if it began an episode."""

    def __init__(self, guided: GuidedPlay, policy: Any) -> None:
        env, self.rows, self.port = guided.port.env, guided.rows, guided.port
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
