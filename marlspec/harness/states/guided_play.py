"""Plays a game, looking ahead with the hooks for the actions that lead to rare events."""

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
from marlspec.harness.states.hooks import Simulator
from marlspec.harness.states.traits import state_traits
from marlspec.harness.states.transitions import NONE, Transitions, joined, take, widened
from marlspec.harness.tape.lines import users_code
from marlspec.harness.tester import STEPS
from marlspec.layout.axes import env_axes
from marlspec.layout.endings import DONE
from marlspec.layout.leaves import Leaf
from marlspec.layout.validation.rules import align
from marlspec.problems import SpecError

CANDIDATES = 16  # joint actions that are tried on the hooks, for each step of the game
INERTIA_STEPS = 3  # steps of lookahead with the same action, since its effect on floats may be late
STYLE_STEPS = 12  # in one style of play, before the next
FIRST_STEPS, ROUND_STEPS = 8, 64  # steps in the first round, and the most in a later round
ROUND_ELEMENTS = 2**21
LEAST_STEPS = 6000  # summed over the rows
MOST_STEPS = 400  # of each row, if new kinds of step never stop coming
OWN_ROWS = 128  # for an env that is played with no original
Override = Callable[[Values, Values], Values]  # from the actions and the masks, to other actions


class SelfPlay:
    """Plays a `FunctionalEnv` in several rows. A row whose episode ends starts another.

    Attributes:
        choices: The actions, each with the key of any mask that limits it.
        shown: `[row, ...]`: the rows' current observations and masks.
    """

    def __init__(self, sim: Simulator, rows: int = OWN_ROWS) -> None:
        self.sim, self.rows, self.choices = sim, min(rows, sim.width), sim.actions
        self.shown: Values = {}
        self._state: Values = {}

    def reset(self) -> None:
        self._state = self.sim.sample_of_starts(self.rows)
        self.shown = self.sim.observe(self._state, self.rows)

    def state(self) -> Values:
        return self._state

    def step(self, actions: Values, age: Tensor) -> Values:
        self._state, self.shown = _, out = self.sim.step(self._state, actions, age)
        if out[DONE].any():
            starts = self.sim.starts(self.rows, self._state)
            self._state = EnvMask(out[DONE]).merge(starts, self._state)
            self.shown = self.sim.observe(self._state, self.rows)
        return out


class Game(Protocol):
    """What `GuidedPlay` plays: a `SelfPlay`, or an original that uses the port's keys."""

    rows: int
    choices: list[Leaf]

    @property
    def shown(self) -> Values: ...
    def reset(self) -> None: ...
    def state(self) -> Values: ...
    def step(self, actions: Values, age: Tensor) -> Values: ...


class GuidedPlay:
    """Of every eight rows, four seek rare events, one keeps to a style, and three act at random.

    A policy takes over two of the four that seek, and two of the three random ones.

    Attributes:
        most_steps: The steps of each row after which the search is done.
    """

    def __init__(
        self, sim: Simulator, game: Game, seed: int, budget: Budget, policy: Any = None
    ) -> None:
        self.sim, self.game, self.seed, self.budget = sim, game, seed, budget
        self.rarity, self.rows, self._has_ended = Rarity(sim.outputs.values()), game.rows, False
        self.age = torch.zeros(self.rows, dtype=torch.long)
        self._policy = None if policy is None else _Policy(self, policy)
        self._least = max(LEAST_STEPS // self.rows, min(sim.layout.horizon or 0, OLDEST))
        self._since_reset, self.most_steps = 0, max(MOST_STEPS, self._least)
        self.episode_steps = min(sim.layout.horizon or STEPS, STEPS)
        self._steps = itertools.count()
        self._candidates = max(min(self.sim.width // self.rows, CANDIDATES), 1)
        has_inertia = any(leaf.dtype.is_floating_point for leaf in self.sim.state.values())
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
        """The most steps, summed over the rows, that fit in memory together."""
        return max(ROUND_ELEMENTS // self.sim.size, 2 * self.rows)

    @property
    def has_played_an_episode(self) -> bool:
        return self._has_ended or self._since_reset >= self.episode_steps

    @property
    def is_done(self) -> bool:
        """Whether episodes had time to end, and no new kind of step has come for long."""
        enough = self._least if self.rarity.is_exhausted else self.most_steps
        return self._since_reset >= enough

    def starts(self) -> Transitions:
        """Reset every row, and return the starts."""
        self.budget.spend()
        self.game.reset()
        self.age, self._since_reset = torch.zeros_like(self.age), 0
        return Transitions.of_starts(self.game.state(), _widened(self.game.shown), self.rows)

    def round(self, override: Override | None = None) -> Transitions:
        """Play every row on, for as many steps as it has played so far, within the limits."""
        so_far = self.rarity.steps // self.rows
        most = min(max(so_far, FIRST_STEPS), ROUND_STEPS, self.most // self.rows)
        steps = [self._step(override) for _ in range(most)]
        self._since_reset += most
        state, actions, theirs = (joined(parts) for parts in list(zip(*steps))[:3])
        age = torch.cat([step[3] for step in steps])
        successor = self.rows + torch.arange(len(age))
        has_none = (successor >= len(age)) | (theirs[DONE].flatten() != 0)
        return Transitions(state, actions, age, theirs, successor.masked_fill(has_none, NONE))

    def _step(self, override: Override | None) -> tuple[Values, Values, Values, Tensor]:
        self.budget.spend()
        state, age = self.game.state(), self.age
        masks = self._masks(state)
        actions = self._choose(state, masks)
        if override is not None:
            actions = override(actions, masks)
        outputs = _widened(self.game.step(actions, age))
        ended = outputs[DONE].flatten() != 0
        self.age = (age + 1).masked_fill(ended, 0)
        self._has_ended |= bool(ended.any())
        return state, actions, outputs, age

    def _masks(self, state: Values) -> Values:
        """The options that the hooks and the game both allow. If none, those of the hooks."""
        keys = [leaf.mask for leaf in self.game.choices if leaf.mask]
        ours = self.sim.observe(state, self.rows) if self.sim.outputs.keys() & keys else {}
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
        period = step // STYLE_STEPS
        style = Actions(STYLES[1 + period % (len(STYLES) - 1)], period)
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
        """Each candidate's traits, and a score for how rare its steps are if it is repeated."""
        sim, scores = self.sim, torch.zeros(len(age))
        traits: list[Tensor] = []
        for ahead in range(self._depth):
            following, out = sim.step(state, actions, age + ahead)
            more = state_traits(sim, state, following, out)
            traits.append(self.rarity.traits(out, len(age), more))
            scores += (1 + self.rarity.counts(traits[-1])).rsqrt().sum(0)
            if ahead + 1 < self._depth:
                kept = self._drawn(Given(values=actions), self._leaves[1], out, step)
                # An env that has ended is never stepped further: it takes its last step again.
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
        env, self.rows, self.sim = guided.sim.env, guided.rows, guided.sim
        track = {name for name in driver_of(env).plan.track if name in TRACKED}
        track |= set() if IS_INIT in env.layout.tensors else {*IS_INIT}  # a memory asks for it
        self.plan = StepPlan(env.layout.resize(envs=self.rows), env.device, "full", track)
        self.policy = rollout_policy(env, policy, False)

    def __call__(self, state: Values) -> Values:
        plan = self.plan
        seen = {k: v.to(plan.device) for k, v in self.sim.observe(state, self.rows).items()}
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
