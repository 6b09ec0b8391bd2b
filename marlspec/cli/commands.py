"""What each command does."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from marlspec.api.arguments import CHECKS, known_codes
from marlspec.api.compare import compare
from marlspec.api.diagnose import diagnose
from marlspec.api.record import record
from marlspec.api.targets import layout_of, policy_of
from marlspec.cli.github import workflow_commands
from marlspec.cli.loading import load
from marlspec.cli.terminal import show, waiting
from marlspec.compare.layouts import compare as compare_layouts
from marlspec.layout.layout import Layout
from marlspec.layout.source import as_python
from marlspec.problems import SpecError, bad_argument, describe
from marlspec.proof.prove import prove
from marlspec.report.report import Report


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
        raise bad_argument(message, "marlspec check gives the traceback") from None


def _listed(flags: Sequence[str]) -> list[str]:
    return [word.strip() for flag in flags for word in flag.split(",")]


def _check(target: Any, options: argparse.Namespace, ignore: set[str]) -> Report:
    with waiting("checking", len(CHECKS) + 1) as progress:
        return diagnose(
            target,
            sizes=dict(options.size),
            steps=options.steps,
            ignore=ignore,
            progress=progress,
            promises=_listed(options.promise),
            rules=[load(name) for name in options.rule],
            only=options.only and _listed(options.only),
            **_how_to_play(options),
        )


def _how_to_play(options: argparse.Namespace) -> dict[str, Any]:
    policy = policy_of(load(options.policy)) if options.policy else None
    return {
        "kwargs": dict(options.arg),
        "policy": policy,
        "seed": options.seed,
        "seconds": options.seconds,
    }


def _compare(options: argparse.Namespace, ignore: set[str]) -> Report:
    given = {name: value for name, value in vars(options).items() if value is not None}
    functions = {x: load(given[x]) for x in ("state_of", "outputs_of", "actions_of") if x in given}
    tolerances = {name: given[name] for name in ("rtol", "atol") if name in given}
    source = options.original
    is_file = ":" not in Path(source).name or Path(source).is_file()
    port, original = load(options.target), source if is_file else load(source)
    with waiting("comparing"):
        return compare(
            port, original, ignore=ignore, **functions, **tolerances, **_how_to_play(options)
        )


def _results(options: argparse.Namespace) -> Iterator[Layout | Report]:
    kwargs = dict(options.arg)
    ignore = known_codes(_listed(getattr(options, "ignore", ())))
    if options.command == "show":
        layout = _layout(options.target, kwargs)
        if options.save:
            layout.save(options.save)
        yield layout
    elif options.command == "compare":
        yield _compare(options, ignore)
    elif options.command == "record":
        with waiting("recording"):
            report = record(load(options.target), options.file, **_how_to_play(options))
        yield report
    elif options.command == "diff":
        report = compare_layouts(
            _layout(options.old, kwargs), _layout(options.new, kwargs), options.new
        )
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
            if options.format in (None, "text"):
                yield layout_of(target, kwargs | dict(options.size))
        yield _check(target, options, ignore)


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """An env's own prints, and TorchRL's log, would spoil the JSON."""
    handlers = [
        handler
        for handler in logging.getLogger("torchrl").handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout
    ]
    streams = [handler.setStream(sys.stderr) for handler in handlers]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        for handler, stream in zip(handlers, streams):
            handler.setStream(stream)


def run(options: argparse.Namespace) -> int:
    """Carry out a parsed command, and return its exit status."""
    console, results = Console(file=sys.stdout), []
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` would
    try:
        with _printing_to_stderr():
            for result in _results(options):
                results.append(result)
                if options.format in (None, "text"):
                    is_asked = getattr(options, "influence", False)
                    if (
                        isinstance(result, Report)
                        and result.influence
                        and (is_asked or result.problems)
                    ):
                        show(console, result.influence)
                    show(console, result)
                elif options.format == "python":
                    console.file.write(as_python(result.to_dict()))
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
