"""Memory: bounds against the env count, the peak against a hand-written env, and growth.

Usage: python benchmarks/memory.py
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tasks
import torch

from marlspec.envs.plan import StepPlan


def high_water():
    """MiB, on Linux. Unlike ru_maxrss, this is not inherited from the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _measure(make, sizes, options, rounds, steps):
    torch.set_num_threads(1)
    tasks.run(make(2, *sizes[1:], **options), tasks.thrusts(2, sizes[1]), 200)  # load all the code
    actions = tasks.thrusts(*sizes[:2], count=2)
    before, peaks = high_water(), []
    env = make(*sizes, **options)
    for _ in range(rounds):
        start = time.process_time()
        tasks.run(env, actions, steps)
        seconds = time.process_time() - start
        peaks.append(high_water() - before)
    return peaks, seconds / steps


def _collect(envs, rounds, batches):
    """As `_measure`, for batches of 100 steps from a compiled `collect`."""
    torch.set_num_threads(1)
    policy, env = tasks.policy(hidden=0), tasks.Functional(envs, 5)
    next(env.compile(policy=policy).collect(policy, 100))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the compiler's peak
    before, peaks, stream = high_water(), [], env.collect(policy, 100)
    for _ in range(rounds):
        for _ in range(batches):
            next(stream)
        peaks.append(high_water() - before)
    return peaks


def measure(make, sizes, rounds=1, steps=40, **options):
    """MiB that building and running the env add to a new process's peak, and seconds a step."""
    return in_new_process(_measure, make, sizes, options, rounds, steps)


def in_new_process(function, *arguments):
    # A fixed threshold makes glibc return freed tensors, so that the peak repeats.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def tensor_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


def main():
    for envs in (1, 1024, 1_048_576):
        before = tensor_bytes()
        layout = tasks.layout(envs, 8, groups=3, features=4)
        plan = StepPlan(layout, torch.device("cpu"), "full", ())
        validators = (plan.actions, plan.step, plan.reset)
        del plan
        print(f"layout and validators, {envs:,} envs: {tensor_bytes() - before} bytes of tensors")
        del layout, validators

    (hand,), _ = measure(tasks.HandWritten, (65_536, 8))
    (ours,), _ = measure(tasks.Functional, (65_536, 8))
    print(f"peak at 65,536 x 8: {ours:.0f} MiB, {ours / hand:.2f}x the hand-written {hand:.0f} MiB")

    (base,), base_time = measure(tasks.Functional, (4096, 8, 1, 3))
    for label, sizes in (("envs", (40_960, 8, 1, 3)), ("features", (4096, 8, 1, 30))):
        (peak,), seconds = measure(tasks.Functional, sizes)
        print(
            f"10x the {label}: {seconds / base_time:.1f}x the time, {peak / base:.1f}x the memory"
        )

    peaks, _ = measure(tasks.Functional, (32, 5), rounds=10, steps=10_000, track=True)
    print(f"growth from step 10,000 to step 100,000: {peaks[-1] - peaks[0]:.2f} MiB")

    peaks = in_new_process(_collect, 32, 10, 100)
    print(f"compiled collect, from step 10,000 to 100,000: {peaks[-1] - peaks[0]:.2f} MiB")
    (few,), (many,) = (in_new_process(_collect, envs, 1, 3) for envs in (1024, 10_240))
    print(f"compiled collect, 10x the envs: {many / few:.1f}x the memory ({few:.0f} MiB before)")


if __name__ == "__main__":
    main()
