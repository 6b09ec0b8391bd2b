"""What each command does."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from marlspec.checks.codes import known_codes
from marlspec.checks.diagnose import CHECKS, diagnose
from marlspec.checks.proof.prove import prove
from marlspec.checks.report import Report
from marlspec.checks.snapshot import compare
from marlspec.checks.targets import layout_of, policy_of
from marlspec.cli.github import workflow_commands
from marlspec.cli.loading import load
from marlspec.cli.terminal import show, waiting
from marlspec.layout.layout import Layout
from marlspec.problems import SpecError, describe, refusal


def _layout(source: str, kwargs: dict[str, Any]) -> Layout:
    if Path(source).suffix.lower() in (".yaml", ".yml", ".json") and ".py:" not in source:
        return Layout.load(source)
    target = load(source)
    try:
        return layout_of(target, kwargs)
    except SpecError:
        raise
    except (Exception, SystemExit) as error:
        message = f"cannot build {source}: {describe(error)}"
        raise refusal(message, "marlspec check gives the traceback", code="bad_argument") from None


def _listed(flags: Sequence[str]) -> list[str]:
    return [word.strip() for flag in flags for word in flag.split(",")]


def _check(target: Any, options: argparse.Namespace, ignore: set[str]) -> Report:
    policy = policy_of(load(options.policy)) if options.policy else None
    with waiting("checking", len(CHECKS) + 1) as progress:
        return diagnose(
            target,
            sizes=dict(options.size),
            kwargs=dict(options.arg),
            policy=policy,
            seed=options.seed,
            steps=options.steps,
            ignore=ignore,
            progress=progress,
            promises=_listed(options.promise),
            seconds=options.seconds,
            only=options.only and _listed(options.only),
        )


def _results(options: argparse.Namespace) -> Iterator[Layout | Report]:
    kwargs = dict(options.arg)
    ignore = known_codes(_listed(getattr(options, "ignore", ())))
    if options.command == "show":
        layout = _layout(options.target, kwargs)
        if options.save:
            layout.save(options.save)
        yield layout
    elif options.command == "diff":
        report = compare(_layout(options.old, kwargs), _layout(options.new, kwargs), options.new)
        report.problems = [problem for problem in report.problems if problem.code not in ignore]
        yield report
    for name, target in [(name, load(name)) for name in getattr(options, "targets", ())]:
        if options.command == "prove":
            try:
                with waiting("proving"):
                    report = prove(target, kwargs=kwargs)
                yield report
            except SpecError as error:
                if error.problems[0].code == "bad_argument":
                    raise
                yield Report(name, error.problems, ["proof"])
            continue
        with contextlib.suppress(Exception, SystemExit):  # the report says why there is no layout
            yield from (
                ()
                if options.format not in (None, "text")
                else [layout_of(target, kwargs | dict(options.size))]
            )
        yield _check(target, options, ignore)


def run(options: argparse.Namespace) -> int:
    """Carry out a parsed command, and return its exit status."""
    console, results = Console(file=sys.stdout), []
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` would
    try:
        with contextlib.redirect_stdout(sys.stderr):  # an env's own prints would spoil the JSON
            for result in _results(options):
                results.append(result)
                if options.format in (None, "text"):
                    if isinstance(result, Report) and result.influence:
                        show(console, result.influence)
                    show(console, result)
                elif options.format == "github" and isinstance(result, Report):
                    console.file.writelines(f"{line}\n" for line in workflow_commands(result))
    except (SpecError, OSError) as error:
        show(Console(stderr=True), f"marlspec: {error}")
        return 2
    if options.format == "json":
        data = [result.to_dict() for result in results]
        print(json.dumps(data if hasattr(options, "targets") else data[0], indent=2))
    reports = [result for result in results if isinstance(result, Report)]
    strict, must_prove = getattr(options, "strict", False), options.command == "prove"
    return int(
        any(r.errors or (strict and r.problems) or (must_prove and not r.proved) for r in reports)
    )
