"""Reading trials for outputs that answer the wrong agent. Each rule allows for chance.

The *actor* is the agent whose action a trial changed. A *receiver* is an agent whose output then
differs, which is a *hit*. docs/architecture.md has a table of the rules.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from marlspec.checks.agents.sample import Sample, is_per_agent
from marlspec.checks.agents.trials import Study, Trials
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, dotted

PEAK_HITS, PEAK_SHARE = 6, 0.85  # a peak: so many hits at one receiver, and this share of all
STANDS_OUT = 1.5  # times the median change; through a mean, every receiver changes a little
CLEAR_LEAD = 2  # one rate leads another if it is so many times as high
ENOUGH_HITS = 8  # where so many are expected, chance gives none once in 3,000 times
_ORDER = "keep the agents in the order of the specs; look for a sort, a flip or an index off by one"


@dataclass
class Route:
    """How one output of a group answers one of its actions, first at the lag `delay`."""

    trials: Trials
    output: Leaf
    delay: int

    @property
    def hits(self) -> Tensor:
        """`[trial, lag, receiver, value]`"""
        return self.trials.hits[self.output.key]

    @cached_property
    def reached(self) -> Tensor:
        """`[trial, receiver]`: whether any value answers at the delay."""
        return self.hits[:, self.delay].any(-1)

    @cached_property
    def standouts(self) -> Tensor:
        """Those of `hits` that are much larger than the median receiver's change."""
        changes = self.trials.changes[self.output.key]
        return changes > STANDS_OUT * changes.median(2, keepdim=True).values

    @cached_property
    def counts(self) -> Tensor:
        """`[actor, receiver, sign]`. A *sign* is one way to tell that a receiver answered."""
        any_value = self.hits.any(-1, keepdim=True)
        signs = torch.cat([self.standouts, self.hits, any_value], -1)  # [trial, lag, receiver, _]
        at_each_lag, at_any_lag = signs.unbind(1), signs.any(1)
        return self.trials.tally(torch.cat([*at_each_lag, at_any_lag], -1))

    @cached_property
    def peaks(self) -> Tensor:
        """`[actor, receiver]`: how many signs point at this receiver, and hardly at any other."""
        is_most = self.counts >= PEAK_SHARE * self.counts.sum(1, keepdim=True)
        return (is_most & (self.counts >= PEAK_HITS)).sum(-1)

    @cached_property
    def at_home(self) -> list[int]:
        """The actors that have a peak at themselves."""
        return self.peaks.diagonal().nonzero().flatten().tolist()

    @cached_property
    def moved(self) -> dict[int, int]:
        """For each actor whose only peaks are at other agents, the likeliest of them."""
        # An order may reach the neighbour at once, and come back to the actor a step later.
        ever = self.trials.tally(self.standouts.any(1)).sum(-1)  # [actor, receiver]
        return {
            actor: receiver
            for actor, receiver in enumerate(self.peaks.argmax(1).tolist())
            if self.peaks[actor].any() and actor not in self.at_home
            if CLEAR_LEAD * ever[actor, actor] <= ever[actor, receiver]
        }

    @property
    def is_moved(self) -> bool:
        return len(self.moved) >= 2  # the least that a swap moves

    @property
    def peaks_at_actor(self) -> bool:
        return len(self.at_home) > len(self.moved) and not self.is_moved

    @property
    def favours_actor(self) -> bool:
        """Whether the peaks are at the actors, or else actors answer well ahead of anyone else."""
        hits = self.trials.tally(self.reached)  # [actor, receiver]
        home, away = hits.diagonal().sum(), hits.clone().fill_diagonal_(0).amax(1).sum()
        # With no peak, it takes the evidence of several.
        return self.peaks_at_actor or bool(home >= 4 * PEAK_HITS and home >= CLEAR_LEAD * away)

    @property
    def pairs(self) -> str:
        shown = [f"{actor} to {receiver}" for actor, receiver in list(self.moved.items())[:4]]
        return ", ".join([*shown, "..."] if len(self.moved) > len(shown) else shown)


def routing_problems(study: Study, group: str) -> Iterator[Problem]:
    """The likeliest cause first; what follows may be its echo."""
    sample = study.sample
    kinds = ("observation", "reward", "action_mask")
    outputs = [
        x for x in sample.outputs if x.group == group and is_per_agent(x) and x.kind in kinds
    ]
    acting = [t for t in study.trials if t.action.group == group and is_per_agent(t.action)]
    routes = [
        Route(trials, leaf, delay)
        for trials in acting
        for leaf in outputs
        if (delay := trials.delay(leaf.key)) is not None
    ]
    alive_key = sample.alive_flags.get(group, (None,))[0]
    for trials in acting:
        of_action = [r for r in routes if r.trials is trials]
        yield from _misrouted_action(of_action, [r for r in routes if r.trials is not trials])
    for leaf in outputs:
        if (of_output := [r for r in routes if r.output is leaf]) and leaf.key != alive_key:
            others = [r for r in routes if r.output is not leaf]
            yield from _misrouted_output(sample, of_output, others)
            yield from _one_for_all(sample, of_output, others)
            yield from _output_left_out(of_output)
    for trials in acting:
        yield from _action_left_out(trials)


def _warning(code: str, message: str, key: Key, hint: str) -> Problem:
    return Problem(code, message, key, hint, "warning")


def _misrouted_action(routes: list[Route], others: list[Route]) -> Iterator[Problem]:
    """Of one action's routes, some are moved and none favours the actor."""
    moved = [
        r for r in routes if r.is_moved and r.output.kind != "action_mask" and not _is_message(r)
    ]
    if not moved or any(r.favours_actor for r in routes):
        return
    if len(moved) == 1 and any(r.is_moved and r.output is moved[0].output for r in others):
        return  # that output answers every action so, and is the one at fault
    message = f"it acts on another agent than the one who chose it: agent {moved[0].pairs}"
    message += f", as seen in {', '.join(dotted(r.output.key) for r in moved)}"
    yield _warning("agents_misrouted", message, moved[0].trials.action.key, _ORDER)


def _is_message(route: Route) -> bool:
    """Whether the receiver nearly always sees the action for one step only."""
    trials = route.trials
    receiver = torch.tensor([route.moved.get(i, i) for i in range(trials.count)])[trials.actor]
    lags = route.hits.any(-1)[torch.arange(len(receiver)), :, receiver].sum(1)  # [trial]
    is_brief = (lags == 1).sum() >= 0.8 * (lags > 0).sum()
    return route.output.kind == "observation" and bool(is_brief)


def _misrouted_output(
    sample: Sample, routes: list[Route], others: list[Route]
) -> Iterator[Problem]:
    """None of one output's routes peaks at the actor: it is moved, or shuffled at each step."""
    leaf = routes[0].output
    if any(r.peaks_at_actor for r in routes):
        return
    if leaf.kind == "action_mask" and _takes_turns(sample, leaf):
        return
    # Beside a fuller view of itself, an agent may well observe a neighbour.
    views = (r.output for r in others if r.favours_actor and r.output.kind == "observation")
    is_side_view = leaf.kind == "observation" and any(
        view.shape.numel() >= leaf.shape.numel() for view in views
    )
    for route in routes:
        shifts = {(j - i) % route.trials.count for i, j in route.moved.items()}
        is_uneven = bool(route.at_home) and len(shifts) > 1  # as no ring of neighbours is
        if route.is_moved and not _is_message(route) and (is_uneven or not is_side_view):
            message = f"an agent's actions show in another agent's row: agent {route.pairs}"
            yield _warning("agents_misrouted", message, leaf.key, _ORDER)
            return
    shuffled = [verdict for route in routes if (verdict := _is_shuffled(route)) is not None]
    if shuffled and all(shuffled) and not is_side_view and any(r.favours_actor for r in others):
        message = "an agent's action changes a few rows, and its own no more often than any other"
        hint = "after sorting the agents, scatter the results back to their own order"
        yield _warning("agents_misrouted", message, leaf.key, hint)


def _takes_turns(sample: Sample, mask: Leaf) -> bool:
    """Whether, on average, at most one agent has a choice."""
    legal = sample.by_agent(mask, sample.after[mask.key]) != 0  # [step, row, agent, option]
    return bool((legal.sum(-1) > 1).sum(-1).float().mean() <= 1)


def _is_shuffled(route: Route) -> bool | None:
    """Whether the receivers have nothing to do with who acted; None on scant evidence."""
    trials = route.trials
    answered = route.reached.any(1) & trials.living  # [trial]
    if answered.sum() < 30:  # which gives each rate to about a tenth
        return None
    reached = route.reached[answered].float()  # [trial, receiver]
    actor_rate = reached.gather(1, trials.actor[answered].unsqueeze(1)).mean()
    other_rate = (reached.sum(1).mean() - actor_rate) / (trials.count - 1)
    are_about_equal = 0.5 * other_rate <= actor_rate <= 1.7 * other_rate
    # A shared output reaches everyone, and a leader's reaches the leader, nearly every time.
    is_shared, has_leader = actor_rate >= 0.6, reached.mean(0).max() >= 0.8
    return bool(are_about_equal and not is_shared and not has_leader)


def _one_for_all(sample: Sample, routes: list[Route], others: list[Route]) -> Iterator[Problem]:
    """One actor, the *hub*, reaches nearly every receiver, and leads all other actors in that."""
    leaf = routes[0].output
    if leaf.kind != "reward" and not _is_same_for_all(sample, leaf):
        return
    for route in routes:
        # Where all get the same output, anyone may change a value of it; the hub changes the most.
        hits = route.reached if leaf.kind == "reward" else route.hits[:, route.delay].sum(-1)
        tried = route.trials.tried  # [actor]
        rates = route.trials.tally(hits) / tried.clamp(min=1).unsqueeze(1)  # [actor, receiver]
        reach = (rates.sum(1) - rates.diagonal()) / (route.trials.count - 1)  # [actor]
        (best, runner_up), hub = reach.topk(2).values, int(reach.argmax())
        is_sure = min(best * tried[hub], tried.min()) >= ENOUGH_HITS
        unreached = (CLEAR_LEAD * rates[hub] < best).sum()
        if not is_sure or best < CLEAR_LEAD * runner_up or unreached > 1:
            continue
        leads = [_signs_led(r) for r in others if r.output.kind == "observation"]
        if not any(led[hub] > led.median() for led in leads):  # else it leads in the game itself
            message = (
                f"for every agent it follows agent {hub}, who has no such part in other outputs"
            )
            hint = "look for a fixed index, or a closure that binds a loop's variable late"
            yield _warning("agents_collapsed", message, leaf.key, hint)
            return


def _is_same_for_all(sample: Sample, leaf: Leaf) -> bool:
    all_live = sample.living(leaf, sample.after).all(-1)  # [step, row]
    values = sample.by_agent(leaf, sample.after[leaf.key])[all_live]  # [moment, agent, value]
    return bool(len(values) and (values == values[:, :1]).all())


def _signs_led(route: Route) -> Tensor:
    """`[actor]`: in how many signs it reaches all the others, well ahead of any other actor."""
    count, tried = route.trials.count, route.trials.tried.clamp(min=1)
    away = route.counts[~torch.eye(count, dtype=torch.bool)].reshape(count, count - 1, -1)
    reach = away.mean(1) / tried.unsqueeze(1)  # [actor, sign], of [actor, other agent, sign]
    best, runner_up = reach.topk(2, 0).values
    reaches_all = away.amin(1) >= PEAK_HITS / 2
    return ((reach == best) & (best > CLEAR_LEAD * runner_up) & reaches_all).sum(1)


def _output_left_out(routes: list[Route]) -> Iterator[Problem]:
    """One agent's output never answers its own actions, though every other agent's does."""
    leaf = routes[0].output
    hits, chances = torch.zeros(2, routes[0].trials.count)  # each [actor]
    for route in routes:
        ever_reached = route.hits.any(-1).any(1)  # [trial, receiver]
        hits += route.trials.tally(ever_reached).diagonal()
        chances += route.trials.tally(route.trials.answered)
    silent = (hits == 0).nonzero().flatten().tolist()
    if len(silent) == 1 and leaf.kind != "action_mask":
        lowest_rate = (hits / chances.clamp(min=1))[hits > 0].min()
        if lowest_rate * chances[silent[0]] >= ENOUGH_HITS:
            message = f"it answers each agent's own actions, except for agent {silent[0]}"
            hint = "look for a loop or a slice that stops one short"
            yield _warning("agent_left_out", message, leaf.key, hint)


def _action_left_out(trials: Trials) -> Iterator[Problem]:
    """One agent's action changes nothing in a fifth of its trials, five times any other's rate."""
    whole = trials.watched.all(1)  # [trial]
    silent, tried = trials.tally(whole & ~trials.answered), trials.tally(whole)  # [actor]
    rates = silent / tried.clamp(min=1)
    (worst, runner_up), agent = rates.topk(2).values, int(rates.argmax())
    is_sure = silent[agent] >= ENOUGH_HITS and tried.min() >= PEAK_HITS
    if is_sure and worst >= 0.2 and worst >= 5 * runner_up:
        message = f"the action of agent {agent} changed nothing on {silent[agent]:.0f} of "
        message += f"{tried[agent]:.0f} steps, though the others' nearly always counted"
        hint = "see that _step reads this key, for every agent, on every path"
        yield _warning("agent_left_out", message, trials.action.key, hint)
