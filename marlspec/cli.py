"""The `marlspec` command. It exits with 0, with 1 for faults, or with 2 for a wrong call."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from marlspec.checks.blame.frames import describe
from marlspec.checks.codes import known_codes
from marlspec.checks.diagnose import CHECKS, diagnose
from marlspec.checks.proof.prove import prove
from marlspec.checks.report import Report
from marlspec.checks.snapshot import compare
from marlspec.checks.targets import layout_of, policy_of
from marlspec.layout.layout import Layout
from marlspec.problems import SpecError, did_you_mean, refusal

_TARGET = "MODULE:NAME or path/to/file.py:NAME"
_STYLES = {
    r"\b(env\d?|batch)=\d+": "blue",
    r"\bagent=\d+": "yellow",
    r"(?m)^error \S+": "bold red",
    r"(?m)^warning \S+": "bold yellow",
    r"(?m)^(not run:|  (expected|got|hint|at|reproduce|traceback) )": "dim",
}


def _assignment(text: str) -> tuple[str, Any]:
    name, sign, value = text.partition("=")
    if not (name and sign):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    with contextlib.suppress(ValueError, SyntaxError):
        return name, {"true": True, "false": False}[value] if value in (
            "true",
            "false",
        ) else ast.literal_eval(value)
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="marlspec", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="find faults in any TorchRL env")
    proof = commands.add_parser("prove", help="prove a FunctionalEnv's shapes for every size")
    show = commands.add_parser("show", help="print the layout of an env or a layout file")
    diff = commands.add_parser("diff", help="say which changes of layout break a trained policy")
    pair: dict[str, Any] = {
        "type": _assignment,
        "action": "append",
        "default": [],
        "metavar": "NAME=VALUE",
    }
    for command in (check, proof):
        command.add_argument("targets", nargs="+", metavar="TARGET", help=_TARGET)
    show.add_argument("target", help=f"a layout file, {_TARGET}")
    show.add_argument("--save", metavar="FILE", help="also write it as .yaml or .json")
    diff.add_argument("old", help=f"a layout file, {_TARGET}")
    diff.add_argument("new", help="the same, to compare with it")
    check.add_argument("--size", **pair, help="a constructor argument that the checker may vary")
    check.add_argument("--policy", metavar="TARGET", help="a policy, or a function that builds one")
    check.add_argument("--seed", type=int, default=0)
    check.add_argument("--steps", type=int, default=200, help="the most steps of one episode")
    for command in (check, diff):
        command.add_argument("--ignore", action="append", default=[], metavar="CODE[,CODE]")
        command.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")
    for command in (check, proof, show, diff):
        command.add_argument("--arg", **pair, help="an argument of the constructor")
        command.add_argument("--json", action="store_true", help="print JSON alone")
    return parser


def _load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise refusal(f"cannot read the target {target!r}", f"write {_TARGET}", code="bad_argument")
    try:
        module = (
            _import_file(Path(source))
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, SpecError) else describe(error)
        raise refusal(
            f"cannot import {source}: {cause}", "mend that first", code="bad_argument"
        ) from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = did_you_mean(name, (n for n in vars(module) if not n.startswith("_")))
        raise refusal(f"{source} has no {name!r}", hint, code="bad_argument") from None


@functools.cache
def _import_file(path: Path) -> Any:
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` would
    name = path.stem if path.stem not in sys.modules else f"marlspec_target_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path.resolve())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _layout(source: str, kwargs: dict[str, Any]) -> Layout:
    if Path(source).suffix.lower() in (".yaml", ".yml", ".json") and ".py:" not in source:
        return Layout.load(source)
    target = _load(source)
    try:
        return layout_of(target, kwargs)
    except SpecError:
        raise
    except Exception as error:
        message = f"cannot build {source}: {describe(error)}"
        raise refusal(message, "marlspec check gives the traceback", code="bad_argument") from None


def _print(console: Console, shown: object) -> None:
    """As plain text, so that brackets and escape codes in a user's names do nothing."""
    text = Text("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(shown)))
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    console.print(text, soft_wrap=True)


def _check(target: Any, options: argparse.Namespace, ignore: set[str]) -> Report:
    policy = policy_of(_load(options.policy)) if options.policy else None
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=len(CHECKS))
        return diagnose(
            target,
            sizes=dict(options.size),
            kwargs=dict(options.arg),
            policy=policy,
            seed=options.seed,
            steps=options.steps,
            ignore=ignore,
            progress=lambda name: bar.update(task, description=name, advance=1),
        )


def _results(options: argparse.Namespace) -> Iterator[Layout | Report]:
    kwargs = dict(options.arg)
    ignore = known_codes(
        [code for codes in getattr(options, "ignore", ()) for code in codes.split(",")]
    )
    if options.command == "show":
        layout = _layout(options.target, kwargs)
        if options.save:
            layout.save(options.save)
        yield layout
    elif options.command == "diff":
        report = compare(_layout(options.old, kwargs), _layout(options.new, kwargs), options.new)
        report.problems = [problem for problem in report.problems if problem.code not in ignore]
        yield report
    for name, target in [(name, _load(name)) for name in getattr(options, "targets", ())]:
        if options.command == "prove":
            try:
                yield prove(target, kwargs=kwargs)
            except SpecError as error:
                if error.problems[0].code == "bad_argument":
                    raise
                yield Report(name, error.problems, ["proof"])
            continue
        with contextlib.suppress(Exception):  # the report says why there is no layout
            yield from () if options.json else [layout_of(target, kwargs | dict(options.size))]
        yield _check(target, options, ignore)


def main(arguments: Sequence[str] | None = None) -> int:
    options, console, results = _parser().parse_args(arguments), Console(file=sys.stdout), []
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` would
    try:
        with contextlib.redirect_stdout(sys.stderr):  # an env's own prints would spoil the JSON
            for result in _results(options):
                results.append(result)
                if not options.json:
                    _print(console, result)
    except (SpecError, OSError) as error:
        _print(Console(stderr=True), f"marlspec: {error}")
        return 2
    if options.json:
        data = [result.to_dict() for result in results]
        print(json.dumps(data if hasattr(options, "targets") else data[0], indent=2))
    reports = [result for result in results if isinstance(result, Report)]
    strict, must_prove = getattr(options, "strict", False), options.command == "prove"
    return int(
        any(r.errors or (strict and r.problems) or (must_prove and not r.proved) for r in reports)
    )
