import pytest
import torch
from envs.test_ragged import KEY, MASK, Growing
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import CatFrames, TransformedEnv, UnsqueezeTransform, check_env_specs
from torchrl.modules import set_recurrent_mode
from training_envs import Shifts

import marlspec as ms
from marlspec.sequences import Memory, pad_rollout, stack_history

SEEN = ("team", "observation")


class Flicker(ms.FunctionalEnv):
    """Random frames, in episodes that end at random."""

    def __init__(self, feature=None, **options):
        observe = feature or ms.Real(3)
        layout = ms.Layout(4).group("team", 4, observe=observe, act=ms.Choice(2))
        super().__init__(layout, **options)

    def initial(self):
        leaf = self.layout.leaves[SEEN].frame()
        return {"frame": torch.randint(9, leaf.shape).to(leaf.dtype)}

    def transition(self, state, action):
        reward = action["team"].unsqueeze(-1).float()
        return ms.Step(self.initial(), reward, torch.rand(*self.batch_size, 1) < 0.3)

    def observe(self, state):
        return state["frame"]


def play(env, steps, policy=None):
    env.set_seed(0)
    with torch.no_grad():
        return env.rollout(steps, policy, break_when_any_done=False)


def stacks(frames, starts, carry=None):
    frames = torch.tensor(frames)
    return stack_history(frames, torch.isin(frames, torch.tensor(starts)), 4, carry, time_dim=0)


def test_stacks_by_hand():
    first, carry = stacks([1], [1])
    assert first.tolist() == [[1, 0, 0, 0]]
    second, plain = stacks([2], [0], carry)
    assert second.tolist() == [[2, 1, 0, 0]]
    second, restarted = stacks([2], [2], carry)
    assert second.tolist() == [[2, 0, 0, 0]]
    rest = [3, 4, 5, 6, 7, 8]
    assert stacks(rest, [7], restarted)[0][[0, -1]].tolist() == [[3, 2, 0, 0], [8, 7, 0, 0]]
    assert stacks(rest, [0], plain)[0][[0, -1]].tolist() == [[3, 2, 1, 0], [8, 7, 6, 5]]


@pytest.mark.parametrize("kind", [ms.Real, ms.Integer, ms.Flag])
def test_rebuilt_stacks_equal_the_envs_across_unrolls(kind):
    data = play(Flicker(kind(2, history=3), track="is_init"), 12)
    carry, parts = None, []
    for part in data.split([5, 1, 6], 1):
        rebuilt, carry = stack_history(
            part[SEEN][:, :, :, 0], part["is_init"], 3, carry, history_dim=3
        )
        parts.append(rebuilt)
    assert torch.equal(torch.cat(parts, 1), data[SEEN])


def test_stacks_equal_cat_frames():
    env = TransformedEnv(Flicker(), UnsqueezeTransform(-2, in_keys=[SEEN]))
    env.append_transform(CatFrames(3, -2, in_keys=[SEEN], padding="constant"))
    assert torch.equal(play(env, 12)[SEEN].flip(-2), play(Flicker(ms.Real(3, history=3)), 12)[SEEN])


def test_starts_that_do_not_fit_are_refused():
    with pytest.raises(ms.SpecError, match="one start flag per frame"):
        stack_history(torch.ones(2, 5, 3), torch.ones(5, 2), 4)


def test_an_unbounded_rollout_becomes_one_padded_batch():
    env = Growing("time=? 2")
    data = pad_rollout(env.rollout(5, break_when_any_done=False))
    env.layout.validate(data)
    assert data[KEY].shape == (3, 5, 2, 6, 2)
    assert data[MASK][1, :, 0].sum(-1).tolist() == [1, 2, 3, 4, 5]


def recurrent(env, cell):
    memory = Memory(env.layout, "team", 4, cell=cell, num_layers=2)

    head = TensorDictModule(
        lambda x: x[..., :2].argmax(-1), [("team", "memory")], [("team", "action")]
    )
    return memory, TensorDictSequential(memory, head)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(("envs", "steps"), [(4, 4), (3, 9), (None, 4)])
def test_replay_reproduces_acting(cell, envs, steps):
    memory, policy = recurrent(Flicker(envs=envs), cell)
    env = memory.attach(Flicker(envs=envs))
    check_env_specs(env)
    collector = Collector(
        env, policy, frames_per_batch=(envs or 1) * steps, total_frames=3 * (envs or 1) * steps
    )
    collector.set_seed(1)
    for batch in collector:
        acted = batch["team", "memory"].clone()
        for key in memory.state_keys:  # only the first stored state may be needed
            batch[key].movedim(batch.ndim - 1, 0)[1:] = 0
        with set_recurrent_mode(True):
            replayed = memory(batch.exclude(("team", "memory")))["team", "memory"]
        torch.testing.assert_close(replayed, acted, atol=1e-5, rtol=0)
    assert envs is None or batch["is_init"].any(0).ne(batch["is_init"].all(0)).any()


def test_memory_is_zero_at_each_start_and_only_there():
    memory, policy = recurrent(Flicker(), "lstm")
    data = play(memory.attach(Flicker()), 10, policy)
    empty = (data["team", "memory_cell"] == 0).flatten(2).all(-1)
    assert torch.equal(empty, data["is_init"].squeeze(-1))


@pytest.mark.parametrize(
    ("sizes", "hint"),
    [
        ((128, 32), "minibatch_frames=128, or length=32"),
        ((10, 95), "minibatch_frames=90 or 100"),
        ((8, 16, 8), "burn_in=7"),
        ((8, 16, 0, 100, 3), "frames_per_batch=99 or 102"),
        ((8, 16, 0, 16, 4), "frames_per_batch=32 or more"),
        ((8, 64, 0, 32, 4), "minibatch_frames=32 or less"),
        ((0, 16), "positive"),
        ((8, 16, -1), "burn_in"),
    ],
)
def test_a_plan_that_does_not_fit_names_the_nearest_that_does(sizes, hint):
    with pytest.raises(ms.SpecError, match=hint) as caught:
        ms.SequencePlan(*sizes)
    assert caught.value.problems[0].code == "bad_plan"


@pytest.mark.parametrize(("steps", "burn_in"), [(16, 0), (13, 0), (13, 3), (2, 3), (20, 7)])
def test_minibatches_count_every_frame_once(steps, burn_in):
    batch = play(Flicker(), steps)
    batch["frame"] = torch.arange(4 * steps).view(4, steps)
    parts = list(ms.SequencePlan(8, 24, burn_in).minibatches(batch))
    assert all(part.shape == (3, 8) for part in parts[:-1])
    cut = torch.cat(parts)
    assert cut["frame"][cut["collector", "mask"]].sort().values.tolist() == list(range(4 * steps))
    follows_an_end = cut["next", "done"][:, :-1, 0] & cut["mask"][:, 1:]
    assert torch.equal(cut["is_init"][:, 1:, 0], follows_an_end)


def test_recurrent_minibatches_replay_what_was_acted():
    memory, policy = recurrent(Flicker(), "lstm")
    batch = play(memory.attach(Flicker()), 21, policy)
    for part in ms.SequencePlan(8, 32, burn_in=2).minibatches(batch):
        acted, real = part["team", "memory"].clone(), part["mask"]
        with set_recurrent_mode(True):
            torch.testing.assert_close(memory(part)["team", "memory"][real], acted[real])


@pytest.mark.parametrize("replacement", [True, False])
def test_the_sampler_gives_whole_sequences(replacement):
    plan = ms.SequencePlan(4, 8)
    frames = torch.arange(60)
    data = TensorDict(frame=frames, next={"done": (frames % 10 == 9)[:, None]}, batch_size=[60])
    buffer = ReplayBuffer(storage=LazyTensorStorage(60), sampler=plan.sampler(replacement))
    buffer.extend(plan.flatten(data))
    sample = buffer.sample(plan.minibatch_frames).reshape(plan.sequences, plan.length)["frame"]
    assert (sample.diff() == 1).all() and (sample[:, 0] // 10 == sample[:, -1] // 10).all()


@pytest.mark.parametrize("source", ["collector", "rollout"])
def test_a_sampled_sequence_stays_in_one_env(source):
    plan, env = ms.SequencePlan(4, 200), Shifts()
    buffer = ReplayBuffer(storage=LazyTensorStorage(20), sampler=plan.sampler(), batch_size=200)
    if source == "collector":
        buffer.extend(next(iter(Collector(env, None, frames_per_batch=10))).reshape(-1))
    for _ in range(2 * (source == "rollout")):
        buffer.extend(plan.flatten(env.rollout(5)))
    clock = buffer.sample().reshape(plan.sequences, plan.length)[SEEN][..., 0, 0]
    assert (clock.diff() == 1).all()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_memory_starts_anew_at_a_birth_in_acting_and_in_replay(cell):
    env = Shifts()
    memory, act = Memory(env.layout, "team", 4, cell=cell), ms.RandomPolicy(env)
    batch = play(memory.attach(env), 9, lambda td: memory(act(td)))
    acted = batch["team", "memory"].clone()
    fresh = memory(batch[:, 4].set("is_init", batch["is_init"][:, 0]))["team", "memory"]
    assert torch.allclose(acted[:, 4, 1], fresh[:, 1], atol=1e-6)
    assert not torch.allclose(acted[:, 4, 0], fresh[:, 0])
    with set_recurrent_mode(True):
        torch.testing.assert_close(memory(batch)["team", "memory"], acted)


def test_stacks_start_anew_for_an_agent_that_is_born():
    frames = torch.tensor([[[1, 1], [2, 2], [3, 3]]])
    starts = torch.tensor([[[1, 1], [0, 0], [0, 1]]]).bool().unsqueeze(-1)
    rebuilt, _ = stack_history(frames, starts, 2, history_dim=3)
    assert rebuilt[0, 2].tolist() == [[3, 2], [3, 0]]
