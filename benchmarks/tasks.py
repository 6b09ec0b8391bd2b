"""One swarm task written four ways, and a wide one, for the speed and memory benchmarks."""

from __future__ import annotations

from itertools import pairwise

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import marlspec as ms

HORIZON = 100
FLAGS = ("done", "terminated", "truncated")


def spawn(*shape, device):
    return 1.8 * torch.rand(*shape, 2, device=device) - 0.9


def move(pos, vel, thrust):
    """The new position and velocity, the reward, and which envs hit a wall."""
    vel = 0.75 * vel + 0.1 * thrust
    pos = (pos + 0.1 * vel).clamp(-1, 1)
    crashed = pos.abs().flatten(1).amax(1, keepdim=True) >= 1
    return pos, vel, -pos.square().sum(-1, keepdim=True), crashed


def sense(pos, vel, features):
    return {f"seen{i}": torch.cat([pos, vel], -1) for i in range(features)}


def names(groups):
    return [f"team{i}" for i in range(groups)]


def layout(envs, agents, groups=1, features=1):
    described = ms.Layout(envs, HORIZON)
    observe = {f"seen{i}": ms.Real(4, low=-1, high=1) for i in range(features)}
    for name in names(groups):
        described = described.group(name, agents, observe=observe, act=ms.Real(2, low=-1, high=1))
    return described


def policy(hidden, seen=("team0", "seen0"), action=("team0", "action")):
    """A linear policy, or an MLP with `hidden` layers of 64."""
    widths = [4, *[64] * hidden, 2]
    layers = [layer for i, o in pairwise(widths) for layer in (nn.Linear(i, o), nn.Tanh())]
    return TensorDictModule(nn.Sequential(*layers), [seen], [action])


class HandWritten(EnvBase):
    """The task as a careful TorchRL user writes it, validating nothing."""

    def __init__(self, envs, agents, groups=1, features=1, device="cpu"):
        super().__init__(batch_size=(envs,), device=device)
        self.group, self.teams, self.features = (envs, agents), names(groups), features
        seen = {f"seen{i}": Bounded(-1, 1, (*self.group, 4)) for i in range(features)}
        self.full_observation_spec = self._nest(seen)
        self.full_action_spec = self._nest({"action": Bounded(-1, 1, (*self.group, 2))})
        self.full_reward_spec = self._nest({"reward": Unbounded((*self.group, 1))})
        flags = {name: Categorical(2, (envs, 1), dtype=torch.bool) for name in FLAGS}
        self.full_done_spec = Composite(flags, shape=(envs,), device=device)
        self.pos = {team: torch.zeros(*self.group, 2, device=device) for team in self.teams}
        self.vel = {team: torch.zeros(*self.group, 2, device=device) for team in self.teams}
        self.clock = torch.zeros(envs, 1, dtype=torch.int64, device=device)

    def _nest(self, specs):
        teams = {team: Composite(specs, shape=self.group) for team in self.teams}
        return Composite(teams, shape=self.batch_size, device=self.device)

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _pack(self, out, rewards):
        for team in self.teams:
            seen = sense(self.pos[team], self.vel[team], self.features) | rewards.get(team, {})
            out[team] = TensorDict(seen, self.group, device=self.device)
        return TensorDict(out, self.batch_size, device=self.device)

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            mask = torch.ones_like(self.clock, dtype=torch.bool)
        for team in self.teams:
            fresh = spawn(*self.group, device=self.device)
            self.pos[team] = torch.where(mask[..., None], fresh, self.pos[team])
            self.vel[team] = torch.where(mask[..., None], 0.0, self.vel[team])
        self.clock = torch.where(mask, 0, self.clock)
        return self._pack({}, {})

    def _step(self, tensordict):
        rewards, crashed = {}, None
        for team in self.teams:
            moved = move(self.pos[team], self.vel[team], tensordict[team, "action"])
            self.pos[team], self.vel[team], reward, hit = moved
            rewards[team], crashed = {"reward": reward}, hit if crashed is None else crashed | hit
        self.clock = self.clock + 1
        late = self.clock >= HORIZON
        return self._pack(dict(zip(FLAGS, (crashed | late, crashed, late))), rewards)


class Maths:
    """The task's own tensor operations, as three functions of a state."""

    def __init__(self, envs, agents, groups=1, features=1, device="cpu"):
        self.group, self.teams, self.features = (envs, agents), names(groups), features
        self.place = device

    def initial(self):
        state = {}
        for team in self.teams:
            pos = spawn(*self.group, device=self.place)
            state[f"{team}_pos"], state[f"{team}_vel"] = pos, torch.zeros_like(pos)
        return state

    def transition(self, state, action):
        new, rewards, crashed = {}, {}, None
        for team in self.teams:
            pos, vel = f"{team}_pos", f"{team}_vel"
            new[pos], new[vel], rewards[team], hit = move(state[pos], state[vel], action[team])
            crashed = hit if crashed is None else crashed | hit
        return ms.Step(new, rewards, crashed)

    def observe(self, state):
        return {t: sense(state[f"{t}_pos"], state[f"{t}_vel"], self.features) for t in self.teams}

    def restarted(self, state, mask):
        return {k: torch.where(mask[..., None], v, state[k]) for k, v in self.initial().items()}


class Functional(Maths, ms.FunctionalEnv):
    def __init__(self, envs, agents, groups=1, features=1, device="cpu", **options):
        described = layout(envs, agents, groups, features)
        ms.FunctionalEnv.__init__(self, described, device=device, **options)
        Maths.__init__(self, envs, agents, groups, features, device)


class Stateful(ms.Env):
    def __init__(self, envs, agents, groups=1, features=1, device="cpu"):
        super().__init__(layout(envs, agents, groups, features), device=device)
        self.maths = Maths(envs, agents, groups, features, device)
        self.now = self.maths.initial()

    def _reset(self, tensordict, **kwargs):
        self.now.update(self.maths.restarted(self.now, self.reset_mask(tensordict)[:, None]))
        return self.pack(self.maths.observe(self.now))

    def _step(self, tensordict):
        action = {team: tensordict[team, "action"] for team in self.maths.teams}
        step = self.maths.transition(self.now, action)
        self.now.update(step.state)
        return self.pack(self.maths.observe(self.now), step.reward, step.terminated)


def thrusts(envs, agents, device="cpu", count=16):
    """Actions drawn in advance, so that the policy costs almost nothing."""
    return (2 * torch.rand(count, envs, agents, 2, device=device) - 1).unbind()


def run(env, actions, steps):
    """Step with resets, as a collector does."""
    if isinstance(env, EnvBase):
        data, keys = env.reset(), env.action_keys
        for t in range(steps):
            for key in keys:
                data.set(key, actions[t % len(actions)])
            _, data = env.step_and_maybe_reset(data)
        return
    state, clock = env.initial(), torch.zeros(env.group[0], 1, device=env.place)
    for t in range(steps):
        step = env.transition(state, dict.fromkeys(env.teams, actions[t % len(actions)]))
        state, clock = step.state, clock + 1
        env.observe(state)
        if (done := step.terminated | (clock >= HORIZON)).any():
            state, clock = env.restarted(state, done), clock.masked_fill(done, 0)
            env.observe(state)
