"""Count the reports with a problem, over many seeds of the examples and the correct cases.

Usage: PYTHONPATH=tests python benchmarks/false_alarms.py [--seeds 20] [--first 0] [NAME ...]

A warning is new unless the family's base env draws it too. Exits 1 at any error, or if over 1% of
the reports have a new warning. A NAME is that of an example or of a family.
"""

import argparse
import importlib
import sys
from collections import Counter

import torch

import marlspec as ms
from marlspec import examples

FAMILIES = ("plane", "depot", "forage", "arena", "auction")
ALLOWED = 0.01


def targets(names):
    """Each env's family, name, class and sizes. A family's base env comes first."""
    for name in examples.__all__:
        if not names or name in names:
            yield None, name, getattr(examples, name), None
    for family in FAMILIES:
        if not names or family in names:
            cases = importlib.import_module(f"cases.{family}").CASES
            for case in sorted(cases, key=lambda case: case.name != "base"):
                if case.kind == "ok":
                    yield family, case.name, case.make, case.sizes


def report_of(make, sizes, seed):
    if sizes is None:
        return ms.diagnose(make, seed=seed)
    counts = dict(zip(("num_envs", "n_agents"), sizes))
    return ms.diagnose(lambda num_envs, n_agents: make(num_envs, n_agents), sizes=counts, seed=seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    count, usual, verdicts = Counter(), {}, {}
    for seed in range(args.first, args.first + args.seeds):
        for family, name, make, sizes in targets(args.names):
            report = report_of(make, sizes, seed)
            if name == "base" and family not in usual:
                usual[family] = {(p.code, p.key) for p in report.warnings}
                print(f"{family}: the base env draws {usual[family] or 'no warning'}", flush=True)
            new = [p for p in report.warnings if (p.code, p.key) not in usual.get(family, ())]
            for problem in (*report.errors, *new):
                print(f"seed {seed}, {name}: [{problem.code}] {problem}", flush=True)
            count.update(reports=1, errors=bool(report.errors), warnings=bool(new))
            verdicts.setdefault((family, name), Counter())[report.facts["alike"].holds] += 1
        print(f"seed {seed} done", flush=True)
    for (family, name), seen in verdicts.items():
        if len(seen) > 1:
            print(f"alike goes by the seed in {family or 'the example'} {name}: {dict(seen)}")
    print(
        f"reports {count['reports']}, with an error {int(count['errors'])}, "
        f"with a new warning {int(count['warnings'])}"
    )
    return bool(count["errors"]) or count["warnings"] > ALLOWED * count["reports"]


if __name__ == "__main__":
    sys.exit(main())
