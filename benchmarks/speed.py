"""Time stepping and whole rollouts against a hand-written env and JAX; print tables and a plot.

Usage: python benchmarks/speed.py [--device cuda] [--plot docs/speed.png]

It needs jax and matplotlib. Contenders share one core and alternate, and the best round counts,
so read the ratios and not the times. Compiling starts from an empty cache.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from functools import partial

import in_jax
import tasks
import torch
from matplotlib.figure import Figure
from tensordict.nn import TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP

from marlspec.examples import PredatorPrey, Swarm, VmapSwarm
from marlspec.training import Wiring

SIZES = ((32, 5), (4096, 8))
HAND, FUSED = "hand-written", "compile(policy=)"


def race(loops, steps, rounds):
    """Microseconds a step for each loop, and the seconds that its first call took beyond that."""
    times = {name: [] for name in loops}
    for _ in range(rounds + 1):
        for name, loop in loops.items():
            start = time.perf_counter()
            with torch.no_grad():
                loop()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    best = {name: min(taken) / steps * 1e6 for name, taken in times.items()}
    return best, {name: taken[0] - min(taken) for name, taken in times.items()}


def effort(envs):
    return (200, 8) if envs < 1000 else (100, 3)


def rollout(env, policy, steps):
    return partial(env.rollout, steps, policy, break_when_any_done=False)


def fused(env, policy, steps):
    return rollout(env.compile(policy=policy, cuda_graph=env.device.type == "cuda"), policy, steps)


def stepping(sizes, device):
    make = partial(tasks.Functional, *sizes, device=device)
    envs = {
        HAND: tasks.HandWritten(*sizes, device=device),
        "ms.Env": tasks.Stateful(*sizes, device=device),
        "FunctionalEnv": make(),
        'validate="shapes"': make(validate="shapes"),
        'validate="off"': make(validate="off"),
        "compile()": make().compile(cuda_graph=device == "cuda"),
    }
    (steps, rounds), actions = effort(sizes[0]), tasks.thrusts(*sizes, device)
    return race({n: partial(tasks.run, e, actions, steps) for n, e in envs.items()}, steps, rounds)


def rollouts(sizes, hidden, device):
    (steps, rounds), policy = effort(sizes[0]), tasks.policy(hidden).to(device)
    loops = {
        HAND: rollout(tasks.HandWritten(*sizes, device=device), policy, steps),
        "eager": rollout(tasks.Functional(*sizes, device=device), policy, steps),
        FUSED: fused(tasks.Functional(*sizes, device=device), policy, steps),
        "JAX": in_jax.rollout(*sizes, policy, steps),
    }
    return race(loops, steps, rounds)


def example(name, device):
    if name == "PredatorPrey":
        make = partial(PredatorPrey, envs=32, device=device)
        wirings = [Wiring(make().layout, group) for group in PredatorPrey.layout.groups]
        actors = (w.actor(MLP(w.input_width, w.output_width, num_cells=[64, 64])) for w in wirings)
        policy = TensorDictSequential(*actors).to(device)
    else:
        make = partial({"Swarm": Swarm, "VmapSwarm": VmapSwarm}[name], device=device)
        policy = tasks.policy(0, ("agents", "observation"), ("agents", "action")).to(device)
    return {"eager": rollout(make(), policy, 200), FUSED: fused(make(), policy, 200)}


def examples(device):
    """They race together, so that the two swarms can be compared."""
    names = ("PredatorPrey", "Swarm", "VmapSwarm")
    loops = {(name, way): x for name in names for way, x in example(name, device).items()}
    with set_exploration_type(ExplorationType.RANDOM):
        results = race(loops, 200, 8)
    return {
        f"{name}, 32 envs": [{w: x[name, w] for w in ("eager", FUSED)} for x in results]
        for name in names
    }


def show(title, rows, compiled):
    """A Markdown table: the first contender's time, and each other's speed relative to it."""
    first, *others = next(iter(rows.values()))[0]
    print(f"| {title} | {first} | {' | '.join(others)} | Compiling |")
    print("|---" * (len(others) + 3) + "|")
    for label, (best, extra) in rows.items():
        ratios = " | ".join(f"{best[first] / best[name]:.2f}x" for name in others)
        seconds = ", ".join(f"{extra[name]:.0f} s" for name in compiled)
        print(f"| {label} | {best[first]:,.0f} µs | {ratios} | {seconds} |")
    print(flush=True)


def draw(rows, path):
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.add_subplot(ylabel="speed / hand-written env", yscale="log")
    for i, (name, colour) in enumerate({"eager": "C9", FUSED: "C0", "JAX": "C7"}.items()):
        ratios = [best[HAND] / best[name] for best, _ in rows.values()]
        places = [row + 0.27 * (i - 1) for row in range(len(rows))]
        label = name if name == "JAX" else f"marlspec, {name}"
        axes.bar_label(axes.bar(places, ratios, 0.26, label=label, color=colour), fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set_yticks([1, 3, 10, 30], ["1", "3", "10", "30"])
    axes.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--plot", default="speed.png")
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        steps = {"{:,} x {}".format(*sizes): stepping(sizes, args.device) for sizes in SIZES}
        show("Stepping", steps, ["compile()"])
        rows = {
            "{:,} x {}, {}".format(*sizes, name): rollouts(sizes, hidden, args.device)
            for sizes in SIZES
            for name, hidden in (("linear", 0), ("MLP", 2))
        }
        show("Rollout", rows, [FUSED, "JAX"])
        draw(rows, args.plot)
        show("Example", examples(args.device), [FUSED])


if __name__ == "__main__":
    main()
