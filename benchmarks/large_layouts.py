"""CPU time to build large layouts, and to refuse files that are past a limit.

Usage: python benchmarks/large_layouts.py
"""

import tempfile
import time
from pathlib import Path

import marlspec as ms


def time_building(groups):
    features = {f"feature{i}": ms.Real(2) for i in range(10)}
    layout, start = ms.Layout(envs=4), time.process_time()
    for i in range(groups):
        layout = layout.group(f"team{i}", 3, observe=features, act=ms.Real(2, -1, 1))
    print(f"{groups} groups of 11 features: {time.process_time() - start:.3f} s")


def time_refusing(label, text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layout.yaml")
        path.write_text(text)
        start = time.process_time()
        try:
            ms.Layout.load(path)
        except ms.SpecError as error:
            print(f"{label}: refused in {time.process_time() - start:.2f} s; {error}")
        else:
            raise SystemExit(f"{label}: not refused")


if __name__ == "__main__":
    time_building(25)
    time_building(250)
    time_refusing("600,000 values", "format: 1\nenvs: [" + "1, " * 600_000 + "]\n")
    group = "{agents: 1, observe: {type: real, shape: 2}, act: {type: choice, n: 2}}"
    groups = "".join(f"  team{i}: {group}\n" for i in range(5000))
    time_refusing("5,000 groups", f"format: 1\nenvs: 4\ngroups:\n{groups}")
