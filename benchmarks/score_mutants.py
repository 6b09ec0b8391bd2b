"""Score marlspec on axis mistakes that a program, not an author, put into correct environments.

Usage: PYTHONPATH=tests python benchmarks/score_mutants.py tests/cases/FAMILY.py...
           [--sample 30] [--caught 0] [--located 0] [--list]

Each mutant changes one expression in a module's "base" env: another dim, a lost keepdim or clone,
a reshape for a transpose, a None index moved. It is kept only if it is silent and harmful: with as
many envs as agents it passes TorchRL's check_env_specs, and yet it plays differently from the
original. A few mutants are merely another valid game, so expect less than all.
"""

from __future__ import annotations

import argparse
import ast
import copy
import logging
import random
import runpy
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase, check_env_specs

SIZE, STEPS = 3, 30
# The position of the dim argument in a method call; one later in a torch function.
DIM_AT = dict.fromkeys(
    [
        "sum",
        "mean",
        "amin",
        "amax",
        "argmin",
        "argmax",
        "any",
        "all",
        "cumsum",
        "softmax",
        "argsort",
        "sort",
        "unsqueeze",
        "squeeze",
        "unbind",
        "gather",
        "scatter",
        "scatter_add",
        "cat",
        "stack",
    ],
    0,
) | {"take_along_dim": 1, "roll": 1, "topk": 1}


def dim_of(call: ast.Call) -> ast.expr | None:
    assert isinstance(call.func, ast.Attribute)
    named = [keyword.value for keyword in call.keywords if keyword.arg == "dim"]
    if named or call.func.attr not in DIM_AT:
        return named[0] if named else None
    at = DIM_AT[call.func.attr] + (ast.unparse(call.func.value) == "torch")
    return call.args[at] if at < len(call.args) else None


def rewrites(node: ast.AST) -> Iterator[str]:
    """Source texts that may stand for the node."""
    text = ast.unparse(node)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        parts = [ast.unparse(part) for part in node.slice.elts]
        for i in range(len(parts) - 1):
            if {parts[i], parts[i + 1]} == {"None", ":"}:
                moved = [*parts[:i], parts[i + 1], parts[i], *parts[i + 2 :]]
                yield f"({ast.unparse(node.value)})[{', '.join(moved)}]"
    if isinstance(node, ast.Attribute) and node.attr == "mT":
        yield ast.unparse(node.value)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return
    name, subject = node.func.attr, f"({ast.unparse(node.func.value)})"
    if name == "clone":
        yield subject
    if name in ("transpose", "permute", "movedim"):
        yield f"{subject}.reshape({text}.shape)"
    if any(keyword.arg == "keepdim" for keyword in node.keywords):
        bare = copy.deepcopy(node)
        bare.keywords = [keyword for keyword in bare.keywords if keyword.arg != "keepdim"]
        yield ast.unparse(bare)
    dim = dim_of(node)
    if dim is not None and ast.unparse(dim).lstrip("-").isdigit():
        for shift in (-1, 1):
            other = copy.deepcopy(node)
            changed = dim_of(other)
            changed.__class__, changed.value = ast.Constant, ast.literal_eval(dim) + shift
            changed.kind = None
            yield ast.unparse(other)


def mutants(source: str, base: type) -> Iterator[tuple[int, str, str]]:
    """Each mutant's line, new expression and whole source. Line numbers stay as they were."""
    lines = source.splitlines(keepends=True)
    classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    for node in ast.walk(next(c for c in classes if c.name == base.__name__)):
        if isinstance(node, ast.expr) and node.lineno == node.end_lineno:
            at, line = node.lineno - 1, lines[node.lineno - 1]
            for text in rewrites(node):
                new = line[: node.col_offset] + text + line[node.end_col_offset :]
                yield node.lineno, text, "".join([*lines[:at], new, *lines[at + 1 :]])


def base_of(path: Path) -> Any:
    return next(case.make for case in runpy.run_path(str(path))["CASES"] if case.name == "base")


def play(env: EnvBase) -> Any:
    torch.manual_seed(0)
    env.set_seed(0)
    return env.rollout(STEPS, break_when_any_done=False)


def is_silent_and_harmful(make: Any, original: Any) -> bool:
    try:
        check_env_specs(make(SIZE, SIZE), break_when_any_done="both")
        return not (play(make(SIZE, SIZE)) == original).all()
    except Exception:
        return False


def problems(make: Any) -> list[Any]:
    import marlspec

    def factory(num_envs: int, n_agents: int) -> EnvBase:
        return make(num_envs, n_agents)

    report = marlspec.diagnose(factory, sizes={"num_envs": SIZE, "n_agents": SIZE})
    return [p for p in report.problems if p.code != "incomplete"]  # It names no fault.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--sample", type=int, default=30, help="most mutants of one module")
    parser.add_argument("--caught", type=float, default=0.0, help="least share")
    parser.add_argument("--located", type=float, default=0.0, help="least share")
    parser.add_argument("--list", action="store_true", help="only print the mutants")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    total = caught = located = 0
    for path in args.cases:
        base = base_of(path)
        original, kept = play(base(SIZE, SIZE)), 0
        usual = set() if args.list else {(p.code, p.key) for p in problems(base)}
        candidates = list(mutants(path.read_text(), base))
        random.Random(0).shuffle(candidates)
        with tempfile.TemporaryDirectory() as folder:
            for i, (line, text, source) in enumerate(candidates):
                (file := Path(folder, f"mutant_{i}.py")).write_text(source)
                if kept == args.sample or not is_silent_and_harmful(
                    make := base_of(file), original
                ):
                    continue
                kept += 1
                new = (
                    [] if args.list else [p for p in problems(make) if (p.code, p.key) not in usual]
                )
                at_line = any(p.location == (str(file), line) for p in new)
                caught, located = caught + bool(new), located + at_line
                if not at_line:
                    verdict = "not located" if new else "mutant" if args.list else "not caught"
                    print(f"{verdict}: {path.name}:{line}  {text}", flush=True)
        total += kept
    print(f"silent mutants {total}, caught {caught}, at their exact line {located}")
    return caught < args.caught * total or located < args.located * total


if __name__ == "__main__":
    sys.exit(main())
