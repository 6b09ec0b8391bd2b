"""All that follows from `assign_state`."""

import copy
import io

import pytest
import torch
from games import SEEN, Drift
from torchrl.envs import ObservationNorm, StepCounter, TransformedEnv

import marlspec as ms

ACTION = ("team", "action")


class Door(ms.VmapEnv):
    """Option 1 is legal while the door is open, and the agent lives only then."""

    layout = ms.Layout(envs=2, horizon=9).group(
        "team", 1, observe=ms.Real(1, history=3), act=ms.Choice(2, masked=True), mortal=True
    )

    def initial(self):
        return {"open": torch.tensor(True), "t": torch.tensor(1.0)}

    def transition(self, state, action):
        return ms.Step(state | {"t": state["t"] + 1}, reward=torch.ones(1, 1))

    def observe(self, state):
        mask = torch.stack([~state["open"], state["open"]])[None]
        seen = {"observation": state["t"].view(1, 1), "alive": state["open"].view(1, 1)}
        return {"team": seen | {"action_mask": mask}}


def both(value):
    return torch.tensor([value, value])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_masks_follow(compiled):
    env = Door().compile(backend="eager") if compiled else Door()
    data = env.reset()
    env.assign_state({"open": both(False)})
    with pytest.raises(ms.SpecError, match="mask forbids"):
        env.step(data.set(ACTION, torch.ones(2, 1, dtype=torch.int64)))
    assert not env.rand_step(data)[ACTION].any()


def test_the_history_the_totals_and_a_waiting_env_follow():
    env = Door(track=["episode_reward", "game_state"])
    data = env.step_mdp(env.rand_step(env.reset()))
    env.assign_state({"t": both(10.0)})
    after = env.rand_step(data.set("_step", torch.tensor([True, False])))["next"]
    assert after[SEEN].flatten(1).tolist() == [[11, 10, 1], [10, 1, 0]]
    assert after["game_state", "t"].tolist() == [11, 10]
    env.assign_state({"open": both(False)})
    env.assign_state({"open": both(True)})  # a birth
    after = env.rand_step(env.step_mdp(data).exclude("_step"))["next"]
    assert after[SEEN].flatten(1).tolist() == [[12, 11, 0], [11, 10, 0]]
    assert (after["team", "episode_reward"] == 1).all()


def test_the_random_stream_is_left_as_it_is():
    class Noisy(Drift):
        def observe(self, state):
            return state["x"] + torch.rand(())

    def played(assigns):
        (env := Noisy()).set_seed(0)
        data = env.reset()
        if assigns:
            env.assign_state(env.state)
        return env.step(data.update(env.full_action_spec.zero()))["next"][SEEN]

    assert played(True).equal(played(False))


def test_collect_plays_from_it_or_says_why_not():
    far = {"x": torch.full((4, 3, 2), 50.0)}
    for transform, goes_on in ((StepCounter(), True), (ObservationNorm(0.0, 2.0, [SEEN]), False)):
        env = Drift()
        next(batches := TransformedEnv(env, transform).collect(steps=2))
        env.assign_state(far)
        if goes_on:
            first = next(batches)[:, 0]
            assert (first[SEEN] == 50).all() and (first["step_count"] == 2).all()
        else:
            with pytest.warns(UserWarning, match="new episodes start"):
                assert (next(batches)[SEEN][:, 0] == 100).all()
    next(batches := env.collect(steps=6))
    env.assign_state(far)
    with pytest.warns(UserWarning, match="initial\\(\\) replaces it"):
        next(batches)
    env.assign_state(far)
    with pytest.warns(UserWarning, match="rollout replaces the state"):
        env.rollout(1)


def test_a_wrapper_passes_it_on():
    far = {"x": torch.full((4, 3, 2), 50.0)}
    passing = ms.validated(TransformedEnv(env := Drift(), StepCounter()))
    passing.reset()
    passing.assign_state(far)
    assert (env.state["x"] == 50).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda env: setattr(env, "state", {"x": torch.zeros(4, 3, 2)}),
        lambda env: env.state.update(x=1),
        lambda env: env.state.__setitem__("x", 1),
        lambda env: env.state["x"].add_(1),
        lambda env: env.state["x"][0].__setitem__(1, 1),
        lambda env: torch.add(env.state["x"], 1, out=env.state["x"]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv, ms.validated])
def test_a_write_to_the_state_is_refused(write, wrap):
    start = (env := wrap(Drift())).reset()
    with pytest.raises(ms.SpecError, match="assign_state"):
        write(env)
        env.rand_step(start)  # a TransformedEnv shows an assignment only here
    assert env.state["x"].equal(start["team", "observation"])


def test_what_is_made_of_the_state_is_plain():
    (env := Drift()).reset()
    torch.save(env.state, file := io.BytesIO())
    for state in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(env.state)):
        assert type(state.pop("x")) is torch.Tensor
    assert type(env.state["x"] + 1) is type(env.state["x"].clone()) is torch.Tensor
    assert repr(env.state["x"]).startswith("tensor(")


def test_a_waiting_env_is_safe_from_a_transform_that_works_in_place():
    env = TransformedEnv(Drift(), lambda data: (data[SEEN].mul_(2), data)[1])
    data = env.rand_step(env.reset())["next"]
    waited = env.rand_step(data.clone().set("_step", torch.arange(4) > 0))["next"]
    assert waited[SEEN][0].equal(data[SEEN][0])
