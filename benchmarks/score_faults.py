"""Score a checker on a module of faulty and correct environments.

Usage: PYTHONPATH=tests python benchmarks/score_faults.py tests/cases/FAMILY.py...
           [--peer] [--alike]
           [--caught 1.0] [--named 0.9] [--located 0] [--calm 0]

A fault is caught when it draws a problem that the module's base env does not; named when
such a problem carries the faulty key; located when it points into the faulty class. A correct
env is quiet when it draws no error, and calm when it draws no new warning either.
--peer scores TorchRL's check_env_specs instead. --alike promises that agents are alike, and
leaves out the correct envs that are not in the module's ALIKE.
"""

from __future__ import annotations

import argparse
import inspect
import runpy
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torchrl.envs import EnvBase, check_env_specs

LOCATABLE = {
    "agent_scramble",
    "env_axis_reduction",
    "hard_coded_size",
    "hidden_broadcast",
    "input_mutation",
    "non_finite",
    "scrambled_reshape",
    "squeeze",
    "swapped_axes",
}


def marlspec_problems(case: Any, **options: Any) -> list[Any]:
    import marlspec

    def make(num_envs: int, n_agents: int) -> EnvBase:
        return case.make(num_envs, n_agents)

    sizes = dict(zip(("num_envs", "n_agents"), case.sizes))
    return list(marlspec.diagnose(make, sizes=sizes, **options).problems)


def peer_problems(case: Any) -> list[Any]:
    try:
        check_env_specs(case.make(*case.sizes), break_when_any_done="both")
    except Exception as error:
        key = case.key if case.key and case.key[-1] in str(error) else None
        return [SimpleNamespace(code="peer", severity="error", key=key, location=None)]
    return []


def points_into(location: tuple[str, int] | None, cls: type) -> bool:
    """Whether a location lies in one of the methods that the class itself defines."""
    if location is None:
        return False
    codes = [f.__code__ for f in vars(cls).values() if inspect.isfunction(f)]
    for code in codes:
        lines, first = inspect.getsourcelines(code)
        same_file = Path(location[0]).resolve() == Path(code.co_filename).resolve()
        if same_file and first <= location[1] < first + len(lines):
            return True
    return False


def verdicts(case: Any, problems: list[Any], usual: set[Any]) -> dict[str, bool]:
    new = [p for p in problems if (p.code, p.key) not in usual]
    if case.kind == "ok":
        return {"quiet": all(p.severity != "error" for p in problems), "calm": not new}
    new = [p for p in new if p.code != "incomplete"]  # It names no fault, so it is no catch.
    results = {"caught": bool(new)}
    if case.key:
        results["named"] = any(p.key == case.key for p in new)
    if case.kind in LOCATABLE:
        results["located"] = any(points_into(p.location, case.make) for p in new)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--alike", action="store_true")
    for name, share in (("caught", 1.0), ("named", 0.9), ("located", 0.0), ("calm", 0.0)):
        parser.add_argument(f"--{name}", type=float, default=share, help="least share")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    options = {"promises": ["alike"]} if args.alike else {}
    find = peer_problems if args.peer else partial(marlspec_problems, **options)
    marks: dict[str, list[bool]] = {n: [] for n in ("caught", "named", "located", "quiet", "calm")}
    seconds = []
    for module in (runpy.run_path(str(path)) for path in args.cases):
        cases = module["CASES"]
        if args.alike:
            cases = [c for c in cases if c.kind != "ok" or c.name in module["ALIKE"]]
        usual = {(p.code, p.key) for p in find(next(c for c in cases if c.name == "base"))}
        for case in cases:
            start = time.perf_counter()
            problems = find(case)
            seconds.append(time.perf_counter() - start)
            for name, good in verdicts(case, problems, usual).items():
                marks[name].append(good)
                if not good and getattr(args, name, 1.0):
                    print(f"not {name}: {case.name} ({case.why})", flush=True)
    print(
        ", ".join(f"{name} {sum(got)}/{len(got)}" for name, got in marks.items())
        + f", median {statistics.median(seconds):.2f} s"
    )
    return any(sum(got) < getattr(args, name, 1.0) * len(got) for name, got in marks.items())


if __name__ == "__main__":
    sys.exit(main())
