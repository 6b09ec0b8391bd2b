"""Two mistakes at an episode's end that corrupt value targets, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from marlspec.checks.blame.finders import unequal
from marlspec.checks.replay.actions import Actions, Style
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.recorder import Watch
from marlspec.checks.replay.specs import public
from marlspec.checks.replay.tester import EnvTester, until_end
from marlspec.checks.runner import Check, Skip
from marlspec.problems import Key, Problem

_TERMINATED = ("terminated",)
_OTHERS: tuple[Style, ...] = ("highest", "held", "idle")


def check_endings(tester: EnvTester) -> None:
    if not tester.episodes:
        raise Skip(f"no episode ended within {tester.steps} steps")
    tester.every_row()
    flags = {leaf.key for leaf in tester.specs.of("flag")}
    if not any(known.key in flags and known.severity == "error" for known in tester.found):
        _check_time_limit(tester)  # on wrong flags it would only echo that error
    if tester.steers and not tester.resets_itself:
        _check_last_observation(tester)


def _check_time_limit(tester: EnvTester) -> None:
    limit = max(episode.length for episode in tester.episodes)
    longest = [episode for episode in tester.episodes if episode.length == limit]
    nearly = sum(episode.length == limit - 1 for episode in tester.episodes)
    styles = {episode.style for episode in longest}
    is_limit = limit > 2 and len(longest) > max(2, 2 * nearly) and len(styles) > 1
    if not is_limit or styles.isdisjoint(("random", "zigzag", "held")):
        return
    if all(episode.terminated for episode in longest) and not _shows_clock(tester):
        message = f"every episode that lasts {limit} steps is terminated then, and no observation "
        message += "tells the time, so the value of what would follow is lost"
        hint = "report a time limit as truncated, or let the agents observe the clock"
        tester.add(
            Problem("time_limit_terminates", message, _TERMINATED, hint, "warning"), tester.sizes
        )


def _observed(tester: EnvTester, frame: Frame) -> dict[Key, Tensor]:
    """As `[row, value]`."""
    keys = {public(leaf.key) for leaf in tester.specs.of("observation")}
    return {
        key: value.reshape(frame.ended.numel(), -1).double()
        for key, value in frame.tensors.items()
        if public(key) in keys
        and value.numel()
        and value.shape[: frame.ended.ndim] == frame.ended.shape
    }


def _shows_clock(tester: EnvTester) -> bool:
    """Whether some value, or a count of marks as on a board, goes by the step alone."""
    plays = [tester.opening(tester.length), tester.opening(12, 1, Actions("held"))]
    steps = min(map(len, plays))
    for key in _observed(tester, plays[0][0]):
        values = [[_observed(tester, frame)[key] for frame in frames[:steps]] for frames in plays]
        if len({value.shape for frames in values for value in frames}) > 1:
            return True  # it grows with the episode
        value = torch.cat([torch.stack(frames) for frames in values], 1)
        counts = [x.sum(-1, keepdim=True) for x in (value, value.abs(), (value != 0).double())]
        value = torch.cat([value, *counts], -1)
        is_shared = ~unequal(value, value[:, :1]).any(1).any(0)
        ticks = unequal(value[1:, 0], value[:-1, 0]).float().mean(0) > 0.7
        if (is_shared & ticks).any():
            return True
    return steps < 2


def _check_last_observation(tester: EnvTester) -> None:
    """A last observation that ignores the last action, as no other does, is the next episode's."""
    frames = tester.opening(tester.length)
    last, ended = len(frames) - 1, frames[-1].ended.flatten()
    if last < 2 or not ended.any():
        return

    def answers(step: int, style: Style) -> tuple[list[Key], Tensor]:
        """The observations that change in the ending rows when this step's action does."""

        def script(play: Play) -> Iterator[Frame]:
            play.reseed()
            yield play.reset()
            yield from until_end(play, Actions(), step - 1)
            yield play.step(Actions(style, salt=1))

        *_, frame = tester.sound(script, reuse=True)
        rows = ended & frame.ended.flatten() if step == last else ended
        old, new = _observed(tester, frames[step]), _observed(tester, frame)
        changed = [
            k for k in old if old[k].shape != new[k].shape or unequal(old[k], new[k])[rows].any()
        ]
        return changed, rows

    compared = 0
    for style in ("random", *_OTHERS):
        changed, rows = answers(last, style)
        if changed:
            return
        compared += int(rows.sum())
    final, first = _observed(tester, frames[-1]), _observed(tester, frames[0])
    usual = [key for style in _OTHERS[::2] for key in answers(last - 1, style)[0]]
    for key in usual[:1] if compared >= 2 else ():
        is_blank = (final[key][ended] == final[key][ended][:, :1]).all() and not torch.equal(
            final[key][ended], first[key][ended]
        )
        if not is_blank and _goes_on(tester, last, ended):
            message = "at an episode's end it is already the first observation of the next episode"
            hint = "return the last observation, and leave the reset to TorchRL; or set auto_reset"
            tester.add(Problem("resets_in_step", message, key, hint, "warning"), tester.sizes)


def _goes_on(tester: EnvTester, last: int, ended: Tensor) -> bool:
    """Whether the envs that ended are running again at the next step, with no reset."""

    def script(play: Play) -> Iterator[Frame]:
        play.reseed()
        yield play.reset()
        for _ in range(last + 1):
            yield play.step(Actions())

    play = tester.play(script, None, Watch())
    return not play.faults and not play.last.ended.flatten()[ended].all()


CHECK = Check("endings", check_endings, needs=("starts",))
