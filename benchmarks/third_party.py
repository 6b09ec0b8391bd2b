"""The checker and TorchRL's check_env_specs on envs from other projects.

Usage: python benchmarks/third_party.py [-v] [NAME ...]    (needs: pip install vmas mpe2)
"""

import importlib
import pkgutil
import re
import sys
import time
import warnings
from functools import partial

import mpe2
import vmas
from torchrl.envs import PendulumEnv, PettingZooWrapper, TicTacToeEnv, VmasEnv, check_env_specs

import marlspec as ms


def vmas_env(scenario, num_envs):
    return VmasEnv(scenario, num_envs=num_envs, max_steps=12, seed=0)


def mpe2_env(task):
    return PettingZooWrapper(importlib.import_module(f"mpe2.{task}").parallel_env())


def targets():
    for name in dict.fromkeys([*vmas.scenarios, *vmas.mpe_scenarios]):
        yield f"vmas/{name}", partial(vmas_env, name), {"num_envs": 4}
    for name in sorted(
        m.name for m in pkgutil.iter_modules(mpe2.__path__) if re.search(r"_v\d+$", m.name)
    ):
        yield f"mpe2/{name}", partial(mpe2_env, name), {}
    yield "torchrl/PendulumEnv", PendulumEnv, {}
    yield "torchrl/TicTacToeEnv", TicTacToeEnv, {}


def main():
    warnings.simplefilter("ignore")
    names = [word for word in sys.argv[1:] if word != "-v"]
    for name, make, sizes in targets():
        if names and not any(word in name for word in names):
            continue
        start = time.perf_counter()
        report = ms.diagnose(make, sizes=sizes, seconds=30)
        seconds, peer = time.perf_counter() - start, "passes"
        try:
            check_env_specs(make(**sizes), break_when_any_done="both")
        except Exception as error:
            peer = f"raises {type(error).__name__}"
        found = [
            ", ".join(sorted({p.code for p in ps})) or "none"
            for ps in (report.errors, report.warnings)
        ]
        verdicts = f"errors: {found[0]}; warnings: {found[1]}; check_env_specs {peer}"
        facts = ", ".join(
            f"{'' if fact.holds else 'not '}{fact_name}"
            for fact_name, fact in report.facts.items()
            if fact.holds is not None and (":" not in fact_name or fact_name.startswith("alike"))
        )
        late = ", ".join(check for check, why in report.skipped.items() if "time budget" in why)
        print(
            f"{name}: {verdicts}; facts: {facts}; cut short: {late or 'none'}; {seconds:.0f} s",
            flush=True,
        )
        if "-v" in sys.argv:
            print(report, flush=True)


if __name__ == "__main__":
    main()
