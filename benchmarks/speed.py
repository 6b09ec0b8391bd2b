"""Time a step with resets against the env count, and draw the comparison.

Usage: python benchmarks/speed.py [--device cuda] [--no-compile] [--plot docs/speed.png]

Contenders alternate in one process and the best round counts, so read ratios, not times.
"""

from __future__ import annotations

import argparse
import time
from functools import partial

import tasks
import torch
from memory import measure
from rich.console import Console
from rich.table import Table

ENVS = (1, 32, 512, 4096, 65_536)
SHAPES = {"1 group, 1 feature": (8, 1, 1), "3 groups, 12 features": (8, 3, 4)}
ROUNDS = 5
BASELINE = "hand-written"
EAGER = {
    BASELINE: (tasks.HandWritten, {}),
    "bare maths": (tasks.Maths, {}),
    "ms.Env": (tasks.Stateful, {}),
    **{level: (tasks.Functional, {"validate": level}) for level in ("full", "shapes", "off")},
}


def contenders(sizes, device, compiled):
    envs = {name: make(*sizes, device=device, **kw) for name, (make, kw) in EAGER.items()}
    if compiled:
        torch.compiler.reset()
        envs["full, compiled"] = tasks.Functional(*sizes, device=device).compile()
        if device == "cuda":
            graphed = tasks.Functional(*sizes, device=device)
            envs["full, CUDA graph"] = graphed.compile(cuda_graph=True)
        hand = tasks.HandWritten(*sizes, device=device)
        if hasattr(hand, "eager"):  # before torchrl 0.12, compile() does nothing for a step
            envs["hand-written, compiled"] = hand.compile()
    return envs


def microseconds(sizes, device, compiled):
    actions = tasks.thrusts(*sizes[:2], device)
    steps, rounds = (200, ROUNDS) if sizes[0] <= 512 else (60, 3 if sizes[0] <= 4096 else 1)
    envs = contenders(sizes, device, compiled)
    best = dict.fromkeys(envs, float("inf"))
    for turn in range(rounds + 1):
        for name, env in envs.items():
            if not turn and rounds == 1 and not name.endswith(("compiled", "graph")):
                continue  # a large batch takes long, and only a compiler needs warming up
            start = time.perf_counter()
            tasks.run(env, actions, steps)
            if device == "cuda":
                torch.cuda.synchronize()
            best[name] = min(best[name], (time.perf_counter() - start) / steps * 1e6)
    return best


def show(title, times, peaks):
    table = Table("", *(f"{envs:,} envs" for envs in times), "peak MiB", title=title)
    for name in times[ENVS[0]]:
        cell = "{0:,.0f} us" if name == BASELINE else "{1:.2f}x"
        cells = [cell.format(row[name], row[BASELINE] / row[name]) for row in times.values()]
        table.add_row(name, *cells, f"{peaks[name]:.0f}" if name in peaks else "")
    Console(width=120).print(table)


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, times) in zip(figure.subplots(1, 2, sharey=True), results.items()):
        for name in times[ENVS[0]]:
            ratios = [row[BASELINE] / row[name] for row in times.values()]
            axes.semilogx(
                list(times), ratios, "o-" if name.startswith("full") else "--", label=name
            )
        axes.set(title=title, xlabel="envs, of 8 agents a group", ylabel="speed / hand-written")
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--plot", default="speed.png")
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = {}
    for title, shape in SHAPES.items():
        time_at = partial(microseconds, device=args.device, compiled=not args.no_compile)
        results[title] = {envs: time_at((envs, *shape)) for envs in ENVS}
        peaks = {
            name: measure(make, (ENVS[-1], *shape), steps=20, **options)[0][0]
            for name, (make, options) in EAGER.items()
            if name not in ("shapes", "off")
        }
        show(f"{title}; peak on the CPU at {ENVS[-1]:,} envs", results[title], peaks)
    draw(results, args.plot)


if __name__ == "__main__":
    main()
