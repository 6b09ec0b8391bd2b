"""TorchRL's transforms and recorders on a marlspec env, and the `render` hook."""

import pytest
import torch
from games import ACTION, SEEN, Drift
from torchrl import envs
from torchrl.record import PixelRenderTransform, VideoRecorder
from torchrl.record.loggers import CSVLogger

import marlspec as ms
from marlspec.examples import PredatorPrey


def played(env, *transforms, steps=14):
    env = envs.TransformedEnv(env, envs.Compose(*transforms))
    envs.check_env_specs(env)
    return env.rollout(steps, break_when_any_done=False)


class Pixels(Drift):
    layout = ms.Layout(envs=4, horizon=6).group(
        "team", 3, observe=ms.Integer("8 8 3", 0, 255, torch.uint8), act=ms.Real(2, -1, 1)
    )

    def observe(self, state):
        return torch.randint(256, (*self.shape_of("team"), 8, 8, 3), dtype=torch.uint8)


class Far(Drift):
    def observe(self, state):
        return 100 + state["x"]


def test_vec_norm_centres_observations():
    data = played(Far(envs=64), envs.VecNormV2([SEEN], reduce_batch_dims=True))
    assert data[SEEN][:, -1].mean().abs() < 0.5


def test_observation_norm_on_pixels():
    image = envs.ToTensorImage(in_keys=[SEEN])
    data = played(Pixels(), image, envs.ObservationNorm(0.5, 0.25, [SEEN], standard_normal=True))
    assert data[SEEN].shape[-3:] == (3, 8, 8)
    assert (data[SEEN].min(), data[SEEN].max()) == (-2, 2)


def test_reward_sum_agrees_with_track():
    total = envs.RewardSum([("team", "reward")], [("team", "total")], reset_keys=["_reset"])
    after = played(Drift(track="episode_reward"), total)["next", "team"]
    torch.testing.assert_close(after["total"], after["episode_reward"])


def test_cat_frames_starts_anew_with_each_episode():
    frames = envs.CatFrames(2, dim=-1, in_keys=[SEEN], padding="constant")
    seen = played(Drift(), frames)[SEEN]
    assert torch.equal(seen[:, 1:6, :, :2], seen[:, :5, :, 2:])
    assert not seen[:, 6, :, :2].any()


def test_action_discretizer_plays_its_bins():
    data = played(Drift(), envs.ActionDiscretizer(2, ACTION))
    moved = data["next"][SEEN] - data[SEEN]
    torch.testing.assert_close(moved, 0.1 * (data[ACTION] - 0.5))


def test_action_mask_makes_the_spec_sample_legal_actions():
    masks = [envs.ActionMask((g, "action"), (g, "action_mask")) for g in ("predators", "prey")]
    env = envs.TransformedEnv(PredatorPrey(envs=8), envs.Compose(*masks))
    data = env.rollout(40, lambda td: td.update(env.full_action_spec.rand()))["predators"]
    assert data["action_mask"].gather(-1, data["action"].unsqueeze(-1)).all()
    assert env.rollout(5, ms.RandomPolicy(env), break_when_any_done=False).shape == (8, 5)


def test_render_draws_the_chosen_env():
    env = PredatorPrey(envs=2)
    with pytest.raises(ms.SpecError, match="reset"):
        env.render()
    env.reset(state={"predators": torch.tensor([0, 8]).view(2, 1, 1).expand(2, 3, 2)})
    first, second = env.render(), env.render(index=1)
    assert first[0, 0].tolist() == second[-1, -1].tolist() == [213, 94, 0]
    assert torch.equal(env.render(1), second) and env.renders and not Drift.renders
    with pytest.raises(ms.SpecError, match="no env 2"):
        env.render(2)


def test_a_render_hook_may_build_on_its_parents_and_must_return_an_image():
    class Grey(PredatorPrey):
        def render(self, state):
            return super().render(state).float().mean(-1)

    env = Grey()
    env.reset()
    with pytest.raises(ms.SpecError, match=r"Grey\.render returned float32\[144, 144\]"):
        env.render()


def test_a_render_method_that_is_no_hook_is_left_alone():
    class Text(Drift):
        def render(self, i, mode="ansi"):
            return f"env {i}"

    assert Text().render(3) == "env 3" and not Text.renders


def test_render_feeds_the_video_recorder(tmp_path):
    logger = CSVLogger("run", str(tmp_path), video_format="pt")
    recorder = VideoRecorder(logger, "game", in_keys=["pixels"], skip=1, make_grid=False)
    env = envs.TransformedEnv(PredatorPrey(envs=None))
    env.append_transform(PixelRenderTransform(as_non_tensor=False)).append_transform(recorder)
    envs.check_env_specs(env)  # the transform resets the env when the specs are first read
    env.rollout(4, break_when_any_done=False)
    recorder.dump()
    (file,) = tmp_path.rglob("*.pt")
    video = torch.load(file)
    assert video.shape[-3:] == (3, 144, 144) and video.shape[-4] >= 4
