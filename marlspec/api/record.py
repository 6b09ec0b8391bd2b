"""`record`: save how an env plays today in a small file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from marlspec.api.arguments import known_limits
from marlspec.api.diagnose import facts_of
from marlspec.compare.comparison import start, tester_of
from marlspec.compare.coverage import Coverage
from marlspec.compare.recorded_plays import MOST_STEPS, recorded_plays, require_steps
from marlspec.compare.recorded_steps import with_steps
from marlspec.compare.recording import Recording, read, write
from marlspec.envs.preflight import keeping_random_state
from marlspec.harness.findings import Skip
from marlspec.harness.plays.factory import EnvFactory, Target
from marlspec.harness.scheduler import OUT_OF_TIME
from marlspec.harness.states.hooks import simulator_of
from marlspec.harness.tester import STEPS, EnvTester
from marlspec.layout.files import require_own_kind
from marlspec.problems import Problem, SpecError, bad_argument
from marlspec.report.report import Report


def record(
    target: Target,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    policy: Any = None,
    seed: int = 0,
    seconds: float | None = None,
) -> Report:
    """Save how an env plays today, so that `compare` can tell when its game changes.

    The file holds the steps that cover the most kinds of event, and the facts that hold. It has
    no pickle, and is under 500 kB unless single steps are very large.

    Args:
        target: A TorchRL, PettingZoo or Gymnasium env, as an instance, a class or a factory.
        path: The file to write, usually with the suffix .npz. If writing fails, an old file stays.
        kwargs: The constructor's keywords. Give `compare` the same.
        policy: For a `FunctionalEnv`, a policy that plays some envs, to reach events needing skill.
        seed: The same seed gives the same file, unless `seconds` cuts the search short.
        seconds: How long to search for rare events, and then for facts. By default each
            search is sized in steps.

    Returns:
        A report of what the file covers, with a warning for each output that never varied.

    Raises:
        SpecError: If the env fails, if it does not repeat under one seed, if the file exists
            and is no recording, or for a wrong call.
        OSError: If the file cannot be written.

    Examples:
        >>> import marlspec as ms, tempfile
        >>> from marlspec.examples import Swarm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = ms.record(Swarm, f"{folder}/swarm.npz", seconds=1)
        ...     ms.compare(Swarm, f"{folder}/swarm.npz").errors
        []
    """
    seconds = known_limits(seed, None, seconds)
    file = Path(path) if isinstance(path, str | os.PathLike) else None
    if file is None or file.is_dir() or not file.parent.is_dir():
        hint = "name a file in a folder that exists"
        raise bad_argument(f"cannot write to {path!r}", hint)
    require_own_kind(file, "recording", read)
    factory = EnvFactory(target, None, kwargs)
    try:
        with keeping_random_state(), closing(tester_of(factory, seed)) as tester:
            start(tester)
            recording = _recorded(tester, seconds, policy)
    except Skip as reason:
        problems = [x for x in reason.findings if isinstance(x, Problem)]
        raise SpecError(problems or [Problem("bad_argument", str(reason))]) from None
    found = facts_of(target, factory.kwargs, seed, seconds)
    facts = {name: fact for name, fact in found.items() if fact.holds}
    write(replace(recording, facts=list(facts)), file)
    coverage = _coverage(tester, recording)
    report = Report(factory.name, list(coverage.problems()), ["recording"], facts=facts)
    untried = (name for name, fact in found.items() if fact.message == OUT_OF_TIME)
    report.skipped = {f"fact {name}": OUT_OF_TIME for name in untried}
    report.compared = list(coverage.lines())
    return report


def _recorded(tester: EnvTester, seconds: float | None, policy: Any) -> Recording:
    if (sim := simulator_of(tester.factory)) is not None:
        spare = recorded_plays(tester, STEPS, is_spare=True)
        if (recording := with_steps(spare, sim, policy, seconds)) is not None:
            return recording
    if policy is not None:
        message = "a policy can be recorded only where an env's hooks depend on its state alone"
        raise bad_argument(message, "leave out policy=")
    recording = recorded_plays(tester, MOST_STEPS, seconds)
    require_steps(recording)
    return recording


def _coverage(tester: EnvTester, recording: Recording) -> Coverage:
    coverage = Coverage.of(tester.specs.leaves.values())
    if recording.steps is not None and recording.starts is not None:
        coverage.note(recording.steps.theirs, len(recording.steps))
        coverage.starts = len(recording.starts)
    for stored in () if recording.state else recording.frames:
        if stored.actions is not None:
            coverage.note_batch(stored.outputs, torch.Size(recording.batch))
    return coverage
