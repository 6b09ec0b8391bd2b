"""`mappo.train` and BenchMARL's MAPPO on VMAS's navigation, from the same number of frames.

Usage: python benchmarks/navigation.py [marlspec] [benchmarl]

Each keeps its own defaults. Both get 60 envs and batches of 6,000 frames, as BenchMARL's task does.
"""

import sys
import tempfile
import time

import torch
from torchrl.envs import VmasEnv

from marlspec.examples import mappo
from marlspec.training import evaluate

ITERATIONS, FRAMES, ENVS, STEPS = 20, 6000, 60, 100
SCENARIO = {
    "n_agents": 3,
    "collisions": True,
    "agents_with_same_goal": 1,
    "observe_all_goals": False,
    "shared_rew": False,
    "split_goals": False,
    "lidar_range": 0.35,
    "agent_radius": 0.1,
}


def navigation(envs):
    return VmasEnv("navigation", num_envs=envs, max_steps=STEPS, clamp_actions=True, **SCENARIO)


def with_marlspec(seed):
    return mappo.train(navigation(ENVS), ITERATIONS, seed, frames_per_batch=FRAMES)[0]


def with_benchmarl(seed):
    from benchmarl.algorithms import MappoConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig

    task = VmasTask.NAVIGATION.get_task({"max_steps": STEPS, **SCENARIO})
    config = ExperimentConfig.get_from_yaml()
    vars(config).update(max_n_frames=ITERATIONS * FRAMES, on_policy_n_envs_per_worker=ENVS)
    vars(config).update(on_policy_collected_frames_per_batch=FRAMES)
    vars(config).update(loggers=[], create_json=False, evaluation=False)
    with tempfile.TemporaryDirectory() as config.save_folder:
        run = Experiment(task, MappoConfig.get_from_yaml(), MlpConfig.get_from_yaml(), seed, config)
        run.run()
    return run.policy


def score(policy):
    return evaluate(navigation(256), policy, seed=12345).returns["agents"].mean().item()


def main():
    torch.manual_seed(0)
    print(f"random: {score(None):.2f}", flush=True)
    for name in sys.argv[1:] or ["marlspec"]:
        train = {"marlspec": with_marlspec, "benchmarl": with_benchmarl}[name]
        for seed in range(3):
            start = time.process_time()
            policy = train(seed)
            seconds = time.process_time() - start
            print(f"{name}, seed {seed}: {score(policy):.2f} after {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
