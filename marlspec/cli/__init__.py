"""The `marlspec` command. It exits with 0, with 1 for faults, or with 2 for a wrong call."""

from __future__ import annotations

import argparse
import ast
import contextlib
import gc
from collections.abc import Sequence
from typing import Any

from marlspec import __version__
from marlspec.cli.loading import TARGET


def _assignment(text: str) -> tuple[str, Any]:
    name, sign, value = text.partition("=")
    if not (name and sign):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value.title() if value in ("true", "false") else value)
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="marlspec", description=__doc__)
    parser.add_argument("--version", action="version", version=f"marlspec {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check", help="find faults in a TorchRL, PettingZoo or Gymnasium env"
    )
    proof = commands.add_parser("prove", help="prove a FunctionalEnv's shapes for every size")
    compare = commands.add_parser("compare", help="hold a port to its original, or to a recording")
    record = commands.add_parser("record", help="save how an env plays today")
    show = commands.add_parser("show", help="print the layout of an env or a layout file")
    diff = commands.add_parser("diff", help="say which changes of layout break a trained policy")
    pair: dict[str, Any] = {
        "type": _assignment,
        "action": "append",
        "default": [],
        "metavar": "NAME=VALUE",
    }
    for command in (check, proof):
        command.add_argument("targets", nargs="+", metavar="TARGET", help=TARGET)
    compare.add_argument("target", metavar="PORT", help=TARGET)
    compare.add_argument("original", metavar="ORIGINAL", help=f"a recording, {TARGET}")
    for name in ("state", "outputs", "actions"):
        compare.add_argument(f"--{name}-of", metavar="TARGET", help=f"the function {name}_of")
    for name in ("rtol", "atol"):
        compare.add_argument(f"--{name}", type=float, help="a tolerance for floating-point outputs")
    record.add_argument("target", help=TARGET)
    record.add_argument("file", help="the .npz file to write")
    show.add_argument("target", help=f"a layout file, {TARGET}")
    show.add_argument("--save", metavar="FILE", help="also write it as .yaml or .json")
    diff.add_argument("old", help=f"a layout file, {TARGET}")
    diff.add_argument("new", help="the same, to compare with it")
    check.add_argument("--size", **pair, help="a constructor argument that the checker may vary")
    for command in (check, compare, record):
        policy = "a policy, or a function that builds one"
        command.add_argument("--policy", metavar="TARGET", help=policy)
        command.add_argument("--seed", type=int, default=0)
        command.add_argument("--seconds", type=float, help="a time budget for each target")
    rule = "a function of a step's tensordict that must return only True"
    check.add_argument("--rule", action="append", default=[], metavar="TARGET", help=rule)
    picture = "draw whose action reaches whose output, even if there is no problem"
    check.add_argument("--influence", action="store_true", help=picture)
    check.add_argument("--steps", type=int, help="the most steps of one episode")
    check.add_argument("--only", action="append", metavar="CHECK[,CHECK]", help="run these alone")
    promise = "a fact that must hold, such as alike, alike:GROUP or zero_sum"
    check.add_argument(
        "--promise", action="append", default=[], metavar="FACT[,FACT]", help=promise
    )
    for command in (check, compare, diff):
        command.add_argument("--ignore", action="append", default=[], metavar="CODE[,CODE]")
        command.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")
    for command in (check, proof, compare, record, show, diff):
        command.add_argument("--arg", **pair, help="an argument of the constructor")
        formats = ("text", "json") if command is show else ("text", "json", "github")
        choice = command.add_mutually_exclusive_group()
        choice.add_argument("--format", choices=formats, help="how to print it; by default as text")
        short = "short for --format json"
        choice.add_argument("--json", dest="format", action="store_const", const="json", help=short)
        if command is show:
            source = "print it as Python, to start a port from"
            choice.add_argument(
                "--python", dest="format", action="store_const", const="python", help=source
            )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with the process's own, and return its status."""
    options = _parser().parse_args(arguments)
    # Imported only now, since torch takes seconds and --help needs none of it.
    from marlspec.cli.terminal import waiting

    with waiting("importing TorchRL"):
        gc.disable()  # importing makes a million lasting objects, which it would scan over and over
        try:
            from marlspec.cli.commands import run
        finally:
            gc.freeze()
            gc.enable()
    return run(options)
