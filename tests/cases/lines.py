"""Envs as people write them on TorchRL alone, some with a fault."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, OneHot, Unbounded
from torchrl.envs import EnvBase


def flags(*lead):
    return {
        k: Categorical(2, (*lead, 1), dtype=torch.bool) for k in ("done", "terminated", "truncated")
    }


class Line(EnvBase):
    """Agents slide along a line, each paid for its own distance. Sound, unless a subclass says."""

    boxed = True  # whether the group's Composite has the agent axis

    def __init__(self, envs=4, agents=3):
        super().__init__(batch_size=[envs])
        self.e, self.a, self.x, self.t = (
            envs,
            agents,
            torch.zeros(envs, agents, 2),
            torch.zeros(envs),
        )
        self.lead = (envs, agents) if self.boxed else (envs,)
        self.observation_spec = self.group(observation=Unbounded((envs, agents, 2)))
        self.action_spec = self.group(action=Bounded(-1, 1, (envs, agents, 2)))
        self.reward_spec = self.group(reward=Unbounded((envs, agents, 1)))
        self.done_spec = Composite(flags(envs), shape=[envs])
        self.more()

    def more(self):
        pass

    def group(self, **specs):
        return Composite(team=Composite(specs, shape=self.lead), shape=[self.e])

    def seen(self):
        return self.x.clone()

    def out(self, ended, **rest):
        team = TensorDict({"observation": self.seen(), **rest}, self.lead)
        ends = {"done": ended, "truncated": ended.clone(), "terminated": torch.zeros_like(ended)}
        return TensorDict({"team": team, **ends}, [self.e])

    def chosen(self, td):
        mask = None if td is None else td.get("_reset", None)
        return torch.ones(self.e, dtype=torch.bool) if mask is None else mask.reshape(self.e)

    def _reset(self, td, **_):
        rows = self.chosen(td)
        self.x = torch.where(rows[:, None, None], torch.randn_like(self.x), self.x)
        self.t = self.t * ~rows
        return self.out(torch.zeros(self.e, 1, dtype=torch.bool))

    def _step(self, td):
        self.x, self.t = self.x + 0.1 * td["team", "action"], self.t + 1
        return self.out(self.t[:, None] >= 6, reward=-self.x.norm(dim=-1, keepdim=True))

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Scrambled(Line):
    def seen(self):
        return torch.cat([self.x[..., 0], self.x[..., 1]], 1).reshape(self.e, self.a, 2)


class LooseScrambled(Scrambled):
    boxed = False


class Shifted(Line):
    def _step(self, td):
        return super()._step(td.clone().set(("team", "action"), td["team", "action"].roll(1, 1)))


class BareDone(Shifted):
    def _step(self, td):
        out = super()._step(td)
        return out.set("done", out["done"].squeeze(-1))


class MeterInDoneSpec(Line):
    def more(self):
        self.done_spec = Composite(**flags(self.e), power=Unbounded((self.e, 1)), shape=[self.e])

    def out(self, ended, **rest):
        return super().out(ended, **rest).set("power", self.t[:, None].clone())

    def step(self, td):  # with TorchRL's own, a step would raise
        return td.clone(False).set("next", self._step(td))


class PaidAtReset(Line):
    def _reset(self, td, **_):
        return super()._reset(td).set(("team", "reward"), torch.zeros(self.e, self.a, 1))


class Pile(EnvBase):
    """Take some of the counters that are left in one's own env."""

    def __init__(self, envs=4):
        super().__init__(batch_size=[envs])
        self.e, self.left = envs, torch.full((envs, 1), 40)
        self.observation_spec = Composite(
            left=Unbounded((envs, 1), dtype=torch.int64), shape=[envs]
        )
        self.action_spec = OneHot(9, (envs, 9), dtype=torch.int64)
        self.reward_spec = Unbounded((envs, 1))
        self.done_spec = Composite(flags(envs), shape=[envs])

    def out(self):
        ended = self.left <= 0
        ends = {"done": ended, "terminated": ended.clone(), "truncated": torch.zeros_like(ended)}
        return TensorDict({"left": self.left.clone(), **ends}, [self.e])

    def _reset(self, td, **_):
        self.left = self.left.masked_fill(Line.chosen(self, td)[:, None], 40)
        return self.out()

    def _step(self, td):
        taken = td["action"].argmax(-1, keepdim=True) + 1
        self.left = self.left - taken
        return self.out().set("reward", taken.float())

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def draw(self, options):
        return np.random.randint(options)

    def rand_action(self, td=None):
        picks = [self.draw(int(n) % 9 + 1) for n in td["left"]]
        return td.set("action", torch.nn.functional.one_hot(torch.tensor(picks), 9))


class Drift(EnvBase):
    limit = 100

    def __init__(self, envs=None):
        lead = [] if envs is None else [envs]
        super().__init__(batch_size=lead)
        self.x, self.t = torch.zeros(*lead, 2), torch.zeros(*lead, 1)
        self.observation_spec = Composite(x=Unbounded((*lead, 2)), shape=lead)
        self.action_spec, self.reward_spec = Bounded(-1, 1, (*lead, 2)), Unbounded((*lead, 1))

    def out(self):
        ended = self.t >= self.limit
        return TensorDict(
            x=self.x.clone(), done=ended, terminated=ended.clone(), batch_size=self.batch_size
        )

    def _reset(self, td, **_):
        rows = torch.tensor(True) if td is None else td.get("_reset", torch.tensor(True))
        self.x, self.t = torch.where(rows, torch.randn_like(self.x), self.x), self.t * ~rows
        return self.out()

    def _step(self, td):
        self.x, self.t = self.x + 0.1 * td["action"], self.t + 1
        return self.out().set("reward", -self.x.norm(dim=-1, keepdim=True))

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Race(EnvBase):
    """Takes any batch at its reset. The test for a win sums over that batch."""

    batch_locked = False

    def __init__(self, faulty=False):
        super().__init__()
        self.faulty = faulty
        self.observation_spec = Composite(steps=Unbounded((2,)))
        self.state_spec = self.observation_spec.clone()
        self.action_spec, self.reward_spec = Categorical(2), Unbounded((1,))

    def _set_seed(self, seed):
        pass

    def _reset(self, td):
        shape = () if td is None else td.shape
        return TensorDict(steps=torch.zeros(*shape, 2), batch_size=shape).update(
            self.full_done_spec.zero(shape)
        )

    def _step(self, td):
        steps = td["steps"] + torch.nn.functional.one_hot(td["action"], 2)
        lead = steps[..., :1]
        won = (lead.sum() >= 4).expand_as(lead).clone() if self.faulty else lead >= 4
        return TensorDict(
            steps=steps, reward=won.float(), done=won, terminated=won.clone(), batch_size=td.shape
        )
