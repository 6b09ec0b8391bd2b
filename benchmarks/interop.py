"""What the adapters cost: an imported PettingZoo env, and `ms.validated` on a VMAS task.

    python benchmarks/interop.py

It needs mpe2 and vmas. Times are CPU time, the best of several rounds that alternate the two envs.
"""

from __future__ import annotations

import argparse
import time

import torch
from mpe2.simple_spread.simple_spread import parallel_env as simple_spread
from torchrl.envs import EnvBase, PettingZooWrapper, SerialEnv, VmasEnv

import marlspec as ms
from marlspec.interop.pettingzoo import from_parallel_env


def milliseconds_per_step(envs: list[EnvBase], steps: int, rounds: int) -> list[float]:
    best = [float("inf")] * len(envs)
    for _ in range(rounds):
        for i, env in enumerate(envs):
            env.set_seed(0)
            start = time.process_time()
            env.rollout(steps, break_when_any_done=False)
            best[i] = min(best[i], time.process_time() - start)
    return [1000 * seconds / steps for seconds in best]


def wrapped_spread() -> EnvBase:
    return PettingZooWrapper(simple_spread(), return_state=True, categorical_actions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    contests = {
        "simple_spread, 8 envs: from_parallel_env against SerialEnv": (
            [from_parallel_env(simple_spread, envs=8), SerialEnv(8, wrapped_spread)],
            1.0,
        ),
        "balance, 32 envs: validated against bare": (
            [ms.validated(VmasEnv("balance", num_envs=32)), VmasEnv("balance", num_envs=32)],
            1.1,
        ),
    }
    for name, (envs, target) in contests.items():
        ours, theirs = milliseconds_per_step(envs, options.steps, options.rounds)
        verdict = "met" if ours <= target * theirs else "missed"
        print(f"{name}: {ours:.2f} and {theirs:.2f} ms a step")
        print(f"  {ours / theirs:.3f} times the time; the target of {target} is {verdict}")


if __name__ == "__main__":
    main()
