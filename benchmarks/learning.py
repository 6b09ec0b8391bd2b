"""The training scripts on five tasks, each between a random policy and a scripted one.

Usage: python benchmarks/learning.py [mappo] [qmix] [team] [pixels] [births]
"""

import sys
import time
from functools import partial

import torch
from learning_tasks import Couriers, Gather, Seek, cnns, to_the_centre, to_the_goal

import marlspec as ms
from marlspec.examples import PredatorPrey, Swarm, mappo, qmix
from marlspec.examples.predator_prey import MOVES, SIDE
from marlspec.training import evaluate

TARGET, LIMIT = 0.8, 180


def steer(tensordict):
    """Full thrust at the origin, braking in time."""
    pos, vel = tensordict["agents", "observation"].chunk(2, -1)
    return tensordict.set(("agents", "action"), (-40 * pos - 8 * vel).clamp(-1, 1))


def chase(tensordict):
    """Each predator takes the legal step that brings it nearest to a living prey."""
    ms.RandomPolicy(PredatorPrey.layout)(tensordict)
    seen = tensordict["predators", "observation"]
    offsets = seen[..., None, :2] * (SIDE - 1) - torch.tensor(MOVES)  # [..., prey, move, 2]
    distance = (offsets.abs().sum(-1) + 99 * (1 - seen[..., 2:3])).amin(-2)
    legal = tensordict["predators", "action_mask"]
    return tensordict.set(("predators", "action"), distance.masked_fill(~legal, 999).argmin(-1))


TASKS = {
    "mappo": (mappo.train, Swarm, "agents", steer),
    "qmix": (qmix.train, PredatorPrey, "predators", chase),
    "team": (partial(mappo.train, Gather(), 15), Gather, "team", to_the_centre),
    "pixels": (partial(mappo.train, Seek(), 25, networks=cnns), Seek, "team", to_the_goal),
    "births": (partial(mappo.train, Couriers(), 20), Couriers, "team", to_the_centre),
}


def episode_return(env, policy, group):
    return evaluate(env, policy, env.batch_size.numel(), seed=12345).returns[group].mean().item()


def main():
    met = True
    for name in sys.argv[1:] or TASKS:
        train, task, group, scripted = TASKS[name]
        env = task(envs=1024)
        torch.manual_seed(0)
        low, high = (episode_return(env, p, group) for p in (ms.RandomPolicy(env), scripted))
        print(f"{name} on {task.__name__}: random {low:.2f}, scripted {high:.2f}")
        for seed in range(3):
            start = time.process_time()
            policy, _ = train(seed=seed)
            seconds, score = time.process_time() - start, episode_return(env, policy, group)
            closed = (score - low) / (high - low)
            print(
                f"  seed {seed}: {score:.2f}, {closed:.0%} of the gap, {seconds:.0f} CPU s",
                flush=True,
            )
            met &= closed >= TARGET and seconds < LIMIT
    return not met


if __name__ == "__main__":
    sys.exit(main())
