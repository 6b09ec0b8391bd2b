"""The swarm task under `jit` and `scan`, as JaxMARL runs an env. It validates nothing."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from tasks import HORIZON


def rollout(envs, agents, policy, steps):
    def fresh(key):
        return 1.8 * jax.random.uniform(key, (envs, agents, 2)) - 0.9

    def step(weights, carry, key):
        pos, vel, clock = carry
        action = seen = jnp.concatenate([pos, vel], -1)
        for weight, bias in weights:
            action = jnp.tanh(action @ weight + bias)
        vel = 0.75 * vel + 0.1 * action
        pos, clock = jnp.clip(pos + 0.1 * vel, -1, 1), clock + 1
        crashed, late = jnp.abs(pos).max((1, 2), keepdims=True) >= 1, clock >= HORIZON
        done, reward = crashed | late, -jnp.square(pos).sum(-1, keepdims=True)
        frame = seen, action, jnp.concatenate([pos, vel], -1), reward, done, crashed, late
        pos, vel = jnp.where(done, fresh(key), pos), jnp.where(done, 0, vel)
        return (pos, vel, jnp.where(done, 0, clock)), frame

    @jax.jit
    def run(weights, key):
        start = fresh(key), jnp.zeros((envs, agents, 2)), jnp.zeros((envs, 1, 1), jnp.int32)
        return jax.lax.scan(partial(step, weights), start, jax.random.split(key, steps))[1]

    layers = [(x.weight.detach().cpu(), x.bias.detach().cpu()) for x in policy.module[::2]]
    weights = jax.device_put([(weight.numpy().T, bias.numpy()) for weight, bias in layers])
    return lambda: jax.block_until_ready(run(weights, jax.random.key(0)))
