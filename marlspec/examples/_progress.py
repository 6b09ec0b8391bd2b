"""What the training scripts share: a command line that shows the learning curve."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable
from typing import Any

from torchrl.record import CSVLogger

from marlspec._extras import require


def run_script(train: Callable[..., tuple[Any, list[float]]], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0)
    kinds = {"iterations": int, "frames-per-batch": int, "lr": float, "gamma": float, "device": str}
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    if "compile" in inspect.signature(train).parameters:
        parser.add_argument("--compile", action="store_true", help="compile the env and the policy")
    parser.add_argument("--checkpoint", metavar="FILE", help="save to this file, or resume from it")
    parser.add_argument(
        "--log", metavar="FOLDER", help="write rewards, returns and losses as CSV files"
    )
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve as an image")
    options = vars(parser.parse_args())
    path = options.pop("plot")
    figure = path and require("matplotlib.figure", "plot").Figure()  # fail before training
    if folder := options.pop("log"):
        options["logger"] = CSVLogger(f"seed_{options['seed']}", folder)
    _, curve = train(**options)
    low, span = min(curve), max(curve) - min(curve) or 1
    bars = "".join("▁▂▃▄▅▆▇█"[round(7 * (reward - low) / span)] for reward in curve)
    print(f"reward per step: {curve[0]:.3f} {bars[:: len(bars) // 60 + 1]} {curve[-1]:.3f}")
    if figure:
        figure.add_subplot(xlabel="iteration", ylabel="reward per step").plot(curve)
        figure.savefig(path)
