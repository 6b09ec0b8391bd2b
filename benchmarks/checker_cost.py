"""What the checker costs with no budget, in CPU seconds and in the process's peak memory.

Usage: python benchmarks/checker_cost.py example|pixels|groups|vmas
"""

import resource
import sys
import time
import warnings
from functools import partial

import torch
from torchrl.envs import VmasEnv

import marlspec as ms
from marlspec.examples import PredatorPrey, Swarm


class Pixels(Swarm):
    layout = ms.Layout(envs=4, horizon=20).group(
        "agents", 20, observe=ms.Integer("84 84 3", 0, 255, torch.uint8), act=ms.Real(2, -1, 1)
    )

    def observe(self, state):
        shade = (state["pos"].sum(-1).sin() * 127 + 128).to(torch.uint8)
        return {"agents": shade[..., None, None, None].expand(*shade.shape, 84, 84, 3).clone()}


def league(groups):
    names, layout = [f"team{i}" for i in range(groups)], ms.Layout(envs=4, horizon=10)
    for name in names:
        layout = layout.group(name, 3, observe=ms.Real(2), act=ms.Real(2, -1, 1))

    class League(ms.FunctionalEnv):
        def initial(self):
            return {name: torch.rand(*self.shape_of(name), 2) for name in names}

        def transition(self, state, action):
            state = {name: x + 0.1 * action[name] for name, x in state.items()}
            return ms.Step(
                state, {name: -x.norm(dim=-1, keepdim=True) for name, x in state.items()}
            )

        def observe(self, state):
            return state

    League.layout = layout
    return League


def scenarios():
    import vmas

    for name in dict.fromkeys([*vmas.scenarios, *vmas.mpe_scenarios]):
        if name not in ("football", "road_traffic"):
            yield name, partial(vmas_env, name), {"num_envs": 4}


def vmas_env(scenario, num_envs):
    return VmasEnv(scenario, num_envs=num_envs, max_steps=12, seed=0)


TARGETS = {
    "example": lambda: [("PredatorPrey", PredatorPrey, None)],
    "pixels": lambda: [("20 agents with 84 x 84 x 3 pictures", Pixels, None)],
    "groups": lambda: [(f"{n} groups", league(n), None) for n in (2, 2, 20)],  # the first warms up
    "vmas": scenarios,
}


def main(which):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    begun = time.process_time()
    for name, make, sizes in TARGETS[which]():
        start = time.process_time()
        report = ms.diagnose(make, sizes=sizes)
        errors = sorted({problem.code for problem in report.errors})
        seconds = time.process_time() - start
        print(
            f"{name}: {seconds:.1f} s; errors {errors}; not run {list(report.skipped)}", flush=True
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    print(f"in all: {time.process_time() - begun:.1f} s; peak memory: {peak:.2f} GiB")


if __name__ == "__main__":
    main(sys.argv[1])
