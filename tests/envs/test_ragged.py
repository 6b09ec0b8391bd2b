"""Features of variable length, as an env returns them."""

import pytest
import torch
from torchrl.envs import TransformedEnv, check_env_specs

import marlspec as ms

KEY, MASK = ("team", "observation"), ("team", "observation_mask")


class Growing(ms.FunctionalEnv):
    """Agent `a` of env `e` sees `age + a` rows, and env 0 ends at age 3."""

    def __init__(self, shape="time<=6 2", history=None, **options):
        observe = ms.Real(shape, low=1, history=history)
        super().__init__(ms.Layout(3).group("team", 2, observe=observe, act=ms.Real(1)), **options)

    def initial(self):
        return {"age": torch.ones(self.batch_size, dtype=torch.int64)}

    def transition(self, state, action):
        age = state["age"] + 1
        ends = (age == 3) & (torch.arange(len(age)) == 0)
        return ms.Step({"age": age}, action["team"], ends[:, None])

    def observe(self, state):
        return [[torch.ones(age + a, 2) for a in range(2)] for age in state["age"]]


def test_ragged_lists_are_padded_and_masked():
    env = Growing()
    check_env_specs(env)
    data = env.rollout(4, break_when_any_done=False)
    env.layout.validate(data)
    assert data[MASK].sum(-1)[..., 0].tolist() == [[1, 2, 1, 2], [1, 2, 3, 4], [1, 2, 3, 4]]
    assert torch.equal(data[KEY], data[MASK][..., None].expand(3, 4, 2, 6, 2).float())


def test_overflow_is_refused():
    with pytest.raises(ms.SpecError, match="length 7 at env 1, agent 1, past its limit of 6") as e:
        Growing().rollout(9, break_when_any_done=False)
    assert [problem.code for problem in e.value.problems] == ["too_long"]


def test_history_stacks_the_mask_too():
    data = Growing(history=2).rollout(4, break_when_any_done=False)
    assert data[MASK][0, :, 0].sum(-1).tolist() == [[1, 0], [2, 1], [1, 0], [2, 1]]


@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv])
def test_an_unbounded_axis_grows_through_partial_resets(wrap):
    env = Growing("time=? 2")
    assert env.observation_spec[KEY].shape == (3, 2, -1, 2)
    data = wrap(env).rollout(9, break_when_any_done=False)
    env.layout.validate(data)
    assert data[:, -1][KEY].shape == (3, 2, 10, 2)
    assert data[:, -1][MASK].sum(-1).tolist() == [[1, 2], [9, 10], [9, 10]]


@pytest.mark.parametrize(
    ("seen", "lengths"),
    [
        (torch.ones(3, 2, 4, 2), [4, 4, 4]),
        ([torch.ones(2, n, 2) for n in (0, 1, 6)], [0, 1, 6]),
        ({KEY: torch.ones(3, 2, 2, 2), MASK: torch.tensor([True, False]).expand(3, 2, 2)}, [1] * 3),
    ],
)
def test_other_forms_of_short_data(seen, lengths):
    env = Growing()
    env.observe = lambda state: seen
    data = env.reset()
    assert data[MASK][:, 0].sum(-1).tolist() == lengths
    assert data[KEY][:, 0, :, 0].sum(-1).tolist() == lengths


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        (torch.zeros(3, 2, 4, 2), "outside"),
        ([torch.ones(2, 1, 2)] * 2, "2 entries, not one for each of env=3"),
        ([torch.ones(2, 1, 3)] * 3, "size 3, not 2 at env 0"),
    ],
)
def test_bad_ragged_data_is_named(seen, message):
    env = Growing()
    env.observe = lambda state: seen
    with pytest.raises(ms.SpecError, match=message) as error:
        env.reset()
    assert len(error.value.problems) == 1
