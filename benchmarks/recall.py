"""R2D2 on a task that needs memory, with and without its LSTM."""

import copy
import sys
import time

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import EGreedyModule

import marlspec as ms
from marlspec.examples import r2d2
from marlspec.training import evaluate

CUES, DELAY, ROUNDS = 4, 8, 120


class Recall(ms.FunctionalEnv):
    """A cue shows at the first step, and naming it at the last pays 1.

    Until then only one action is legal, or the agent could carry the cue in its last action.
    """

    layout = ms.Layout(envs=32, horizon=DELAY).group(
        "team", 2, observe=ms.Real(CUES + 1, 0, 1), act=ms.Choice(CUES, masked=True)
    )

    def initial(self):
        cue = torch.randint(CUES, self.shape_of("team"))
        return {"cue": cue, "step": torch.zeros_like(cue)}

    def transition(self, state, action):
        last = state["step"] == DELAY - 1
        reward = (last & (action["team"] == state["cue"])).float().unsqueeze(-1)
        return ms.Step({**state, "step": state["step"] + 1}, reward, terminated=last[..., :1])

    def observe(self, state):
        step, options = state["step"].unsqueeze(-1), torch.arange(CUES)
        shown, asked = (state["cue"].unsqueeze(-1) == options) & (step == 0), step == DELAY - 1
        seen = torch.cat([shown, asked], -1).float()
        return {"team": {"observation": seen, "action_mask": asked | (options == 0)}}


def success(seed, recurrent):
    torch.manual_seed(seed)
    agent = r2d2.Agent(Recall.layout, "team", width=64, recurrent=recurrent)
    target, env = copy.deepcopy(agent), agent.attach(Recall())
    env.set_seed(seed)
    keys, frames = Recall.layout.keys("team"), 32 * (2 + 2 * DELAY)
    plan = ms.SequencePlan(2 + 2 * DELAY, frames, burn_in=2, frames_per_batch=frames, envs=32)
    explore = EGreedyModule(
        env.full_action_spec, 0.5, 0.5, action_key=keys.action, action_mask_key=keys.action_mask
    )
    policy = TensorDictSequential(agent, explore)
    buffer = ReplayBuffer(storage=LazyTensorStorage(1024), batch_size=plan.sequences)
    optimizer = torch.optim.Adam(agent.parameters(), 2e-3)
    for batch in Collector(env, policy, frames_per_batch=frames, total_frames=ROUNDS * frames):
        buffer.extend(plan.split(batch))
        for _ in range(4):
            optimizer.zero_grad()
            r2d2.loss(agent, target, buffer.sample(), plan.burn_in)[0].mean().backward()
            optimizer.step()
        target.load_state_dict(agent.state_dict())
    return (
        evaluate(agent.attach(Recall(envs=1024)), agent, 1024, seed=12345)
        .returns["team"]
        .mean()
        .item()
    )


def main():
    met = True
    for seed in range(3):
        start = time.perf_counter()
        remembers, seconds = success(seed, True), time.perf_counter() - start
        forgets = success(seed, False)
        print(
            f"seed {seed}: {remembers:.1%} in {seconds:.0f} s; without memory {forgets:.1%}",
            flush=True,
        )
        met &= remembers > 0.9 and seconds < 180 and forgets < 1 / CUES + 0.1
    return not met


if __name__ == "__main__":
    sys.exit(main())
