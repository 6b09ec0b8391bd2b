"""Two mistakes at an episode's end that corrupt value targets, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from marlspec.harness.agents.sizing import with_envs
from marlspec.harness.experiments import Check, one_experiment
from marlspec.harness.findings import Finding, Skip
from marlspec.harness.pairs import require_repeats
from marlspec.harness.plays.actions import RANDOM, Actions, Style
from marlspec.harness.plays.play import Reset, Seed, Steps, episode
from marlspec.harness.plays.result import Capture, Frame, is_wide
from marlspec.harness.tester import EnvTester, Episode, episodes_in
from marlspec.layout.validation.foreign import public
from marlspec.layout.validation.tolerance import unequal
from marlspec.problems import Key, Problem

ENVS = 251  # that show how long episodes can be, where their lengths vary
CLOCK_STEPS = 12  # in which an observed clock must be seen to change
TICKS = 0.7  # the least share of steps that change it; a clock in a short float misses a few


def check_endings(tester: EnvTester) -> Iterator[Finding]:
    if not tester.episodes:
        raise Skip("no episode ended; if they do end, raise steps=")
    require_repeats(tester)
    flags = {leaf.key for leaf in tester.specs.of("flag")}
    if not any(known.key in flags for known in tester.report.errors):
        yield from _time_limit(tester)  # with wrong flags it would only repeat that error
    if tester.env.steers and not tester.env.resets_itself:
        yield from _last_observation(tester)


def _limit_of(episodes: list[Episode], least: int = 3) -> int | None:
    """A length at which episodes are terminated as by a time limit.

    At a limit, many episodes in several styles have the greatest length, and few are one step
    shorter.
    """
    limit = max(episode.length for episode in episodes)
    longest = [episode for episode in episodes if episode.length == limit]
    nearly = sum(episode.length == limit - 1 for episode in episodes)
    styles = {episode.style for episode in longest}
    is_limit = limit > 2 and len(longest) >= max(least, 2 * nearly + 1) and len(styles) > 1
    is_random = not styles.isdisjoint(("random", "zigzag", "held"))
    return limit if is_limit and is_random and all(x.terminated for x in longest) else None


def _time_limit(tester: EnvTester) -> Iterator[Problem]:
    """Find a time limit that is reported as a termination, with no clock to observe."""
    limit = _limit_of(tester.episodes, least=2)  # an env with no batch has played few episodes
    is_short = len(tester.episodes) < 3
    if limit and (is_short or any(episode.length < limit for episode in tester.episodes)):
        # A few episodes may not include the longest that the game has.
        moves = Seed(3), Reset(), Steps(2 * limit, RANDOM, "reset")
        wide = tester.run(tester.play(*moves, sizes=with_envs(tester, tester.sizes, ENVS)))
        limit = _limit_of([*tester.episodes, *episodes_in(wide.frames)])
    if limit and not _shows_clock(tester):
        message = f"every episode that lasts {limit} steps is terminated then, and no observation "
        message += "tells the time, so the value of what would follow is lost"
        hint = "report a time limit as truncated, or let the agents observe the clock"
        yield Problem("time_limit_terminates", message, ("terminated",), hint, "warning")


def _observed(tester: EnvTester, frame: Frame) -> dict[Key, Tensor]:
    """The frame's observations, each as `[row, value]`."""
    keys, batch = {public(leaf.key) for leaf in tester.specs.of("observation")}, frame.ended.shape
    return {
        key: value.reshape(batch.numel(), -1)
        for key, value in frame.tensors.items()
        if public(key) in keys and value.numel() and value.shape[: len(batch)] == batch
    }


def _shows_clock(tester: EnvTester) -> bool:
    """Whether an observed value or a count, such as of a board's marks, depends on time alone."""
    last: dict[Key, Tensor] = {}
    is_shared: dict[Key, Tensor] = {}  # [value]: whether all envs and plays always agree on it
    ticks: dict[Key, Tensor] = {}  # [value], the steps that changed it
    steps = 0
    for steps, frames in enumerate(zip(*_unlike_runs(tester))):  # noqa: B007
        views = [_observed(tester, frame) for frame in frames]
        for key in views[0]:
            if views[0][key].shape != views[1][key].shape:
                return True  # its length depends on the play, and so may tell the time
            value = torch.cat([view[key] for view in views]).float()  # [row, value]
            counts = [x.sum(-1, keepdim=True) for x in (value, value.abs(), (value != 0).float())]
            value = torch.cat([value, *counts], -1)
            if last.setdefault(key, value[0]).shape != value[0].shape:
                return True  # it grows with the episode
            is_shared[key] = ~unequal(value, value[:1]).any(0) & is_shared.get(key, True)
            ticks[key] = unequal(value[0], last[key]).int() + ticks.get(key, 0)
            last[key] = value[0]
    return steps < 1 or any((is_shared[key] & (ticks[key] > TICKS * steps)).any() for key in ticks)


def _unlike_runs(tester: EnvTester) -> list[list[Frame]]:
    """The first frames of two episodes that have little in common but the time."""
    steps = tester.at_most(CLOCK_STEPS)
    whole_episode = tester.frames(tester.whole_episode())
    leaves = tester.specs.leaves
    if any(is_wide(leaves[key]) for key in _observed(tester, whole_episode[0]) if key in leaves):
        plays = (episode(steps), episode(steps, Actions("held"), 1))
        return [list(tester.stream(tester.play(*x), Capture(keep="raw"))) for x in plays]
    return [
        whole_episode,
        tester.frames(tester.play(*episode(steps, Actions("held"), 1)), fresh=False),
    ]


def _last_observation(tester: EnvTester) -> Iterator[Problem]:
    """Find a last observation that already belongs to the next episode.

    Such an observation ignores the last action, though the one before it depends on its action.
    """
    frames = tester.frames(tester.whole_episode())
    last, ended = len(frames) - 1, frames[-1].ended.flatten()
    if last < 2 or not ended.any():
        return

    def with_other_action(step: int, style: Style) -> tuple[list[Key], int]:
        play = tester.play(*episode(step - 1), Steps(1, Actions(style, subseed=1)))
        with closing(tester.stream(play, fresh=False)) as stream:
            *_, frame = stream
        rows = ended & frame.ended.flatten() if step == last else ended
        return _differences(tester, frames[step], frame, rows)

    compared = 0
    for style in ("random", "highest", "held", "idle"):
        changed, rows = with_other_action(last, style)
        if changed:
            return
        compared += rows
    if compared < 2:
        return
    final, first = _observed(tester, frames[-1]), _observed(tester, frames[0])
    usual = (key for style in ("highest", "idle") for key in with_other_action(last - 1, style)[0])
    if (key := next(usual, None)) is None:
        return
    seen = final[key][ended]
    is_blank = (seen == seen[:, :1]).all() and not torch.equal(seen, first[key][ended])
    if not is_blank and _goes_on(tester, last, ended):
        message = "at an episode's end it is already the first observation of the next episode"
        hint = "return the last observation, and leave the reset to TorchRL; or set auto_reset"
        yield Problem("resets_in_step", message, key, hint, "warning")


def _differences(tester: EnvTester, a: Frame, b: Frame, rows: Tensor) -> tuple[list[Key], int]:
    """The observations that differ in these rows, and the number of rows whose actions differ."""
    old, new = _observed(tester, a), _observed(tester, b)
    changed = [
        k for k in old if old[k].shape != new[k].shape or unequal(old[k], new[k])[rows].any()
    ]
    has_choice = torch.zeros_like(rows)  # a forced move stays the same in every style
    for key, action in a.acted.items():
        if action.shape[: a.ended.ndim] == a.ended.shape:
            has_choice |= (action != b.acted[key]).reshape(len(rows), -1).any(-1)
    return changed, int((rows & has_choice).sum())


def _goes_on(tester: EnvTester, last: int, ended: Tensor) -> bool:
    """Whether the envs that ended are running again at the next step, with no reset."""
    result = tester.run(tester.play(Seed(), Reset(), Steps(last + 1, RANDOM, "ignore")))
    return not result.faults and not result.frames[-1].ended.flatten()[ended].all()


CHECK = Check(
    "endings", one_experiment(check_endings, 100), codes=("time_limit_terminates", "resets_in_step")
)
