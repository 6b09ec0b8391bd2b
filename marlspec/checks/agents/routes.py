"""Reading trials for outputs that answer the wrong agent. Each rule allows for chance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from marlspec.checks.agents.sample import Sample, is_per_agent
from marlspec.checks.agents.trials import Study, Trials
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, Problem, dotted

# A value answers in one row alone if it has so many hits there, which are this share of all.
PEAK_HITS, PEAK_SHARE = 6, 0.85
_ORDER = "keep the agents in the order of the specs; look for a sort, a flip or an index off by one"


@dataclass
class Route:
    """How one output of a group answers one of its actions.

    `counts` is `[actor, receiver, value]`, over the values at each lag, and `reached` is
    `[trial, receiver]`, at the output's own delay.
    """

    trials: Trials
    output: Leaf
    counts: Tensor
    reached: Tensor
    own: list[int]  # actors for whom some value answers in their own row alone
    moved: dict[int, int]  # the other actors for whom some value answers in one row alone

    @property
    def is_own(self) -> bool:
        return len(self.own) > len(self.moved) and len(self.moved) < 2

    @property
    def leans_own(self) -> bool:
        """Whether each actor's row answers well before any other's, if not alone."""
        hits = self.trials.tally(self.reached)  # [actor, receiver]
        own, other = hits.diagonal(), hits.clone().fill_diagonal_(0).amax(1)
        return bool(own.sum() >= 4 * PEAK_HITS and own.sum() >= 2 * other.sum())

    @property
    def is_moved(self) -> bool:
        return len(self.moved) >= 2

    @property
    def rates(self) -> Tensor:
        """`[actor, receiver]`"""
        return self.trials.tally(self.reached) / self.trials.tried.clamp(min=1).unsqueeze(1)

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
    routes = [r for trials in acting for leaf in outputs if (r := _route(trials, leaf))]
    flag = sample.alive_flags.get(group, (None,))[0]
    for trials in acting:
        yield from _misrouted_action([r for r in routes if r.trials is trials], routes)
    for leaf in outputs:
        if (own := [r for r in routes if r.output is leaf]) and leaf.key != flag:
            others = [r for r in routes if r.output is not leaf]
            yield from _misrouted_output(sample, own, others)
            yield from _one_for_all(sample, own, others)
            yield from _left_out(own)


def _route(trials: Trials, output: Leaf) -> Route | None:
    if (delay := trials.delay(output.key)) is None:
        return None
    hits = trials.hits[output.key]  # [trial, lag, receiver, value], as are the next two
    # Through a mean over the agents every row changes a little, and one stands out.
    changes = trials.changes[output.key]
    stands_out = changes > 1.5 * changes.median(2, keepdim=True).values
    hits = torch.cat([stands_out, hits, hits.any(-1, keepdim=True)], -1)
    counts = trials.tally(torch.cat([*hits.unbind(1), hits.any(1)], -1))  # [actor, receiver, value]
    is_peak = (counts >= PEAK_HITS) & (counts >= PEAK_SHARE * counts.sum(1, keepdim=True))
    peaks = is_peak.sum(-1)  # [actor, receiver]
    own = peaks.diagonal().nonzero().flatten().tolist()
    moved = {i: int(row.argmax()) for i, row in enumerate(peaks) if row.any() and i not in own}
    # An order may reach the neighbour at once, and come back to the actor a step later.
    ever = trials.tally(stands_out.any(1)).sum(-1)  # [actor, receiver]
    moved = {i: j for i, j in moved.items() if ever[i, i] <= 0.5 * ever[i, j]}
    return Route(trials, output, counts, hits[:, delay, :, -1], own, moved)


def _warning(code: str, message: str, key: Key, hint: str) -> Problem:
    return Problem(code, message, key, hint, "warning")


def _is_message(route: Route) -> bool:
    """Whether the receiver only sees the action for one step, as it would a message."""
    trials = route.trials
    receiver = torch.tensor([route.moved.get(i, i) for i in range(trials.count)])[trials.actor]
    hits = trials.hits[route.output.key].any(-1)  # [trial, lag, agent]
    lags = hits[torch.arange(len(receiver)), :, receiver].sum(1)  # [trial]
    is_brief = (lags == 1).sum() >= 0.8 * (lags > 0).sum()
    return route.output.kind == "observation" and bool(is_brief)


def _takes_turns(sample: Sample, mask: Leaf) -> bool:
    has_choice = (sample.by_agent(mask, sample.after[mask.key]) != 0).sum(
        -1
    ) > 1  # [step, row, agent]
    return bool(has_choice.sum(-1).float().mean() <= 1)


def _misrouted_action(own: list[Route], routes: list[Route]) -> Iterator[Problem]:
    moved = [r for r in own if r.is_moved and r.output.kind != "action_mask" and not _is_message(r)]
    if not moved or any(r.is_own or r.leans_own for r in own):
        return
    elsewhere = [r for r in routes if r.is_moved and r.trials is not moved[0].trials]
    if len(moved) == 1 and any(r.output is moved[0].output for r in elsewhere):
        return  # that output answers every action so
    message = f"it acts on another agent than the one who chose it: agent {moved[0].pairs}"
    message += f", as seen in {', '.join(dotted(r.output.key) for r in moved)}"
    yield _warning("agents_misrouted", message, moved[0].trials.action.key, _ORDER)


def _misrouted_output(sample: Sample, own: list[Route], others: list[Route]) -> Iterator[Problem]:
    leaf = own[0].output
    if any(r.is_own for r in own) or (leaf.kind == "action_mask" and _takes_turns(sample, leaf)):
        return
    # Beside a fuller view of itself, an agent may well observe a neighbour.
    views = (
        r.output for r in others if (r.is_own or r.leans_own) and r.output.kind == "observation"
    )
    is_side_view = leaf.kind == "observation" and any(
        view.shape.numel() >= leaf.shape.numel() for view in views
    )
    for route in own:
        count = route.trials.count
        is_uneven = bool(route.own) and len({(j - i) % count for i, j in route.moved.items()}) > 1
        if route.is_moved and not _is_message(route) and (is_uneven or not is_side_view):
            message = f"an agent's actions show in another agent's row: agent {route.pairs}"
            yield _warning("agents_misrouted", message, leaf.key, _ORDER)
            return
    blind = [verdict for route in own if (verdict := _is_blind(route)) is not None]
    if blind and all(blind) and not is_side_view and any(r.is_own or r.leans_own for r in others):
        message = "an agent's action changes a few rows, and its own no more often than any other"
        hint = "after sorting the agents, scatter the results back to their own order"
        yield _warning("agents_misrouted", message, leaf.key, hint)


def _is_blind(route: Route) -> bool | None:
    """Whether the rows that answer have nothing to do with who acted; None on scant evidence."""
    trials = route.trials
    answered = route.reached.any(1) & trials.living  # [trial]
    if answered.sum() < 30:
        return None
    reached = route.reached[answered].float()  # [trial, receiver]
    own = reached.gather(1, trials.actor[answered].unsqueeze(1)).mean()
    other = (reached.sum(1).mean() - own) / (trials.count - 1)
    return bool(own < 0.6 and 0.5 * other <= own <= 1.7 * other and reached.mean(0).max() < 0.8)


def _hubs(route: Route) -> Tensor:
    """For each actor, how many values it changes in all the others far more often than they do."""
    count, tried = route.trials.count, route.trials.tried.clamp(min=1)
    others = route.counts[~torch.eye(count, dtype=torch.bool)].reshape(count, count - 1, -1)
    reach = others.mean(1) / tried.unsqueeze(1)  # [actor, value], of [actor, other, value]
    best, runner_up = reach.topk(2, 0).values
    return ((reach == best) & (best > 2 * runner_up) & (others.amin(1) >= 3)).sum(1)


def _one_for_all(sample: Sample, own: list[Route], others: list[Route]) -> Iterator[Problem]:
    leaf = own[0].output
    if leaf.kind != "reward":
        value = sample.by_agent(leaf, sample.after[leaf.key])
        rows = value[sample.living(leaf, sample.after).all(-1)]
        if not len(rows) or (rows != rows[:, :1]).any():
            return
    for route in own:
        count, rates = route.trials.count, route.rates
        if leaf.kind != "reward":  # all rows are one agent's, whose own action changes most of it
            hits = route.trials.hits[leaf.key][:, route.trials.delay(leaf.key) or 0]
            rates = route.trials.tally(hits.sum(-1)) / route.trials.tried.clamp(min=1).unsqueeze(1)
        reach = (rates.sum(1) - rates.diagonal()) / (count - 1)  # [actor]
        (best, runner_up), hub = reach.topk(2).values, int(reach.argmax())
        if (
            best < 2 * runner_up
            or best * route.trials.tried[hub] < 8
            or route.trials.tried.min() < 8
        ):
            continue
        if (rates[hub] < 0.5 * best).sum() > 1:
            continue
        seen = [_hubs(r) for r in others if r.output.kind == "observation"]
        if not any(hubs[hub] > hubs.median() for hubs in seen):  # else it leads in the game itself
            message = (
                f"for every agent it follows agent {hub}, who has no such part in other outputs"
            )
            hint = "look for a fixed index, or a closure that binds a loop's variable late"
            yield _warning("agents_collapsed", message, leaf.key, hint)
            return


def _left_out(own: list[Route]) -> Iterator[Problem]:
    leaf = own[0].output
    hits, chances = torch.zeros(2, own[0].trials.count)  # each [actor]
    for trials in (route.trials for route in own):
        reached = trials.hits[leaf.key].any(-1).any(1)  # [trial, receiver], by any value and lag
        hits += trials.tally(reached).diagonal()
        chances += trials.tally(trials.answered)
    silent = (hits == 0).nonzero().flatten().tolist()
    if len(silent) == 1 and leaf.kind != "action_mask":
        rate = (hits / chances.clamp(min=1))[hits > 0].min()
        if rate * chances[silent[0]] >= 8:
            message = f"it answers each agent's own actions, except for agent {silent[0]}"
            hint = "look for a loop or a slice that stops one short"
            yield _warning("agent_left_out", message, leaf.key, hint)
