"""A seed repeats, seeds and episodes differ, and instances keep to themselves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from marlspec.checks.replay import comparing
from marlspec.checks.replay.actions import Actions
from marlspec.checks.replay.comparing import Difference
from marlspec.checks.replay.play import Frame, Play
from marlspec.checks.replay.tester import EnvTester, Script, episode, until_end
from marlspec.checks.runner import Check
from marlspec.envs.preflight import keeping_random_state
from marlspec.problems import Problem

TRIES = 12  # a fair coin gives the same start this often once in 4,096 checks
_SEED_ALL = "in _set_seed, seed every generator that the env draws from"


def check_seeding(tester: EnvTester) -> None:
    steps = min(tester.length, 30)
    usual = episode(Actions(), steps)
    base = tester.opening(steps)
    if _repeats(tester, usual, base, steps) and _varies(tester, steps):
        _keeps_apart(tester, usual, base, steps)


def _add(
    tester: EnvTester,
    code: str,
    message: str,
    hint: str,
    found: Difference | None = None,
    severity: Literal["error", "warning"] = "error",
) -> bool:
    key, when = (found.keys[0], found.when) if found else (None, "")
    tester.add(Problem(code, message, key, hint, severity, None, when), tester.sizes)
    return False


def _repeats(tester: EnvTester, usual: Script, base: list[Frame], steps: int) -> bool:
    def twice(play: Play) -> Iterator[Frame]:
        yield from usual(play)
        yield from episode(Actions(), steps, noise=1)(play)

    def rerun(play: Play) -> Iterator[Frame]:
        for _ in usual(play):
            pass
        yield from episode(Actions(), steps, noise=1)(play)

    frames = list(tester.sound(twice))
    split = next(i for i, frame in enumerate(frames) if i and frame.is_reset)
    pairs = enumerate(zip(frames[:split], frames[split:]))
    again = next(
        filter(None, (comparing.compare(tester, *pair, index=i) for i, pair in pairs)), None
    )
    if again and (found := comparing.differ(tester, base, episode(Actions(), steps, noise=1))):
        return _add(tester, "seed_ignored", "one seed gives two different runs", _SEED_ALL, found)
    if again and comparing.draws(tester, usual, again.index) != comparing.draws(
        tester, rerun, again.index
    ):
        message = "seeding again with the same seed does not repeat the run"
        return _add(tester, "seed_ignored", message, _SEED_ALL, again)
    if found := comparing.differ(tester, base, usual):
        message = "two instances with one seed differ, though each repeats itself"
        hint = "draw the env's constants in _set_seed, or give the constructor a seed"
        return _add(tester, "seed_ignored", message, hint, found, "warning")
    return True


def _varies(tester: EnvTester, steps: int) -> bool:
    short = min(steps, 3)
    opening = episode(Actions(), short)
    base = tester.opening(short)
    others = (episode(Actions(), short, salt) for salt in range(1, TRIES))
    seeds = (comparing.differ(tester, base, other, reuse=True) for other in others)
    if not (by_seed := next(filter(None, seeds), None)):
        drawn = comparing.draws(tester, opening, short)
        if any(drawn) and drawn == comparing.draws(tester, episode(Actions(), short, 1), short):
            message = "every seed gives the same random numbers"
            return _add(tester, "seed_ignored", message, "use the seed that _set_seed is given")
        return True

    def successive(play: Play) -> Iterator[Frame]:
        play.reseed()
        for _ in range(TRIES):
            play.clock = 0  # the same actions in each episode
            yield play.reset()
            yield from until_end(play, Actions(), short)

    starts = []
    for i, frame in enumerate(tester.sound(successive, reuse=True)):
        starts += [frame] * frame.is_reset
        differs = i >= len(base) and comparing.compare(tester, base[i % len(base)], frame)
        if differs and (by_seed.index or _rows_differ(starts)):
            return True
    if not any(comparing.compare(tester, starts[0], frame) for frame in starts):
        message = "seeds differ, but under one seed every episode is the same"
        hint = "seed in _set_seed only, not in _reset"
        drew = any(comparing.draws(tester, opening, short))
        return _add(tester, "episodes_repeat", message, hint, None, "error" if drew else "warning")
    message = "starts are random, but always the same in every env of the batch"
    hint = "draw with the env axis in the shape, rather than draw once and expand"
    _add(tester, "envs_identical", message, hint, None, "warning")
    return True


def _rows_differ(starts: list[Frame]) -> bool:
    batch = starts[0].ended.shape
    tensors = (t for frame in starts for t in frame.tensors.values())
    rows = [
        t.reshape(batch.numel(), -1)
        for t in tensors
        if t.shape[: len(batch)] == batch and t.numel()
    ]
    return batch.numel() < 2 or not rows or any((row != row[:1]).any() for row in rows)


def _keeps_apart(tester: EnvTester, usual: Script, base: list[Frame], steps: int) -> None:
    def in_company(play: Play) -> Iterator[Frame]:
        # Global generators are shared by design, so the other instance's draws are taken back.
        other = tester.frames(tester.run(), episode(Actions("held"), min(steps, 6), salt=3))
        try:
            for _, frame in zip(range(6), usual(play)):
                yield frame
                with keeping_random_state():
                    next(other, None)
        finally:
            other.close()

    if found := comparing.differ(tester, base, in_company):
        hint = "create it in __init__, not as a class attribute, a global or a default argument"
        if comparing.draws(tester, usual, found.index) == comparing.draws(
            tester, in_company, found.index
        ):
            _add(tester, "shared_state", "it changes when another instance runs", hint, found)
        else:
            message = "instances draw from one generator, so each shifts the other's run"
            _add(tester, "shared_state", message, hint, found, "warning")


CHECK = Check("seeding", check_seeding, needs=("resets",))
