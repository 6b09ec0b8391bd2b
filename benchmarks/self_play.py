"""Trains TicTacToe by self-play, and counts the games that it loses to a random player.

Usage: python benchmarks/self_play.py [SEED ...]
"""

import sys
import time

import torch

import marlspec as ms
from marlspec.examples import TicTacToe, mappo
from marlspec.training import evaluate

ITERATIONS, GAMES = 40, 4096
OPTIONS = {"frames_per_batch": 256 * 20, "entropy": 0.1, "minibatches": 8}  # tuned on seed 10


def main(seeds):
    torch.set_num_threads(1)
    for seed in seeds:
        begun = time.process_time()
        policy, _ = mappo.train(TicTacToe(envs=256), ITERATIONS, seed, **OPTIONS)
        seconds, env = time.process_time() - begun, TicTacToe(envs=1024)
        # A random player starts, so cross moves first in half of the games.
        result = evaluate(env, policy, GAMES, seed=1000, fixed={"nought": ms.RandomPolicy(env)})
        own = result.returns["players"][:, 0]
        won, lost = (own > 0).float().mean(), (own < 0).float().mean()
        print(f"seed {seed}: won {won:.1%}, lost {lost:.1%}; {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main([int(x) for x in sys.argv[1:]] or [0, 1, 2])
