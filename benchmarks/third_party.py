"""The checker and TorchRL's check_env_specs on envs from other projects.

Usage: python benchmarks/third_party.py [-v] [NAME ...]

It needs `pip install vmas mpe2 "pettingzoo[classic,butterfly,sisl]"`. A NAME is any part of an
env's name, such as vmas/ or chess. PettingZoo's games are checked with no TorchRL wrapper.
"""

import importlib
import pkgutil
import re
import sys
import time
import warnings
from functools import partial

import vmas
from torchrl.envs import (
    EnvBase,
    PendulumEnv,
    PettingZooWrapper,
    TicTacToeEnv,
    VmasEnv,
    check_env_specs,
)

import marlspec as ms


def vmas_env(scenario, num_envs):
    return VmasEnv(scenario, num_envs=num_envs, max_steps=12, seed=0)


def mpe2_env(task):
    return PettingZooWrapper(importlib.import_module(f"mpe2.{task}").parallel_env())


def pettingzoo_env(family, game):
    module = importlib.import_module(f"pettingzoo.{family}.{game}")
    return module.env() if family == "classic" else module.parallel_env()


def games_in(package):
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return sorted(module.name for module in modules if re.search(r"_v\d+$", module.name))


def targets():
    for name in dict.fromkeys([*vmas.scenarios, *vmas.mpe_scenarios]):
        yield f"vmas/{name}", partial(vmas_env, name), {"num_envs": 4}
    for name in games_in("mpe2"):
        yield f"mpe2/{name}", partial(mpe2_env, name), {}
    yield "torchrl/PendulumEnv", PendulumEnv, {}
    yield "torchrl/TicTacToeEnv", TicTacToeEnv, {}
    for family in ("classic", "butterfly", "sisl"):
        for name in games_in(f"pettingzoo.{family}"):
            yield f"pettingzoo/{name}", partial(pettingzoo_env, family, name), {}


def verdict_of_check_env_specs(env):
    if not isinstance(env, EnvBase):
        return "does not apply"
    try:
        check_env_specs(env, break_when_any_done="both")
    except Exception as error:
        return f"raises {type(error).__name__}"
    return "passes"


def main():
    warnings.simplefilter("ignore")
    names = [word for word in sys.argv[1:] if word != "-v"]
    for name, make, sizes in targets():
        if names and not any(word in name for word in names):
            continue
        start = time.perf_counter()
        report = ms.diagnose(make, sizes=sizes, seconds=30)
        seconds, peer = time.perf_counter() - start, verdict_of_check_env_specs(make(**sizes))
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
