from functools import partial

import pytest
import torch
from torchrl.envs import Compose, TransformedEnv, check_env_specs
from training_envs import ONE, PUSH, Ones, team

import marlspec as ms
from marlspec.examples import FuelMarket, PredatorPrey, Swarm, TicTacToe

pytest.importorskip("benchmarl", exc_type=ImportError)
to_task = pytest.importorskip("marlspec.interop.benchmarl").to_task


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "algorithm", "model"),
    [
        (Swarm, "Mappo", "Mlp"),
        (partial(FuelMarket, continuous=True), "Mappo", "Mlp"),
        (TicTacToe, "Mappo", "Mlp"),
        (PredatorPrey, "Mappo", "Mlp"),
        (PredatorPrey, "Qmix", "Mlp"),
        (Swarm, "Mappo", "Gru"),
    ],
)
def test_benchmarl_trains_the_examples(make, algorithm, model, tmp_path):
    run = experiment_on(
        to_task(make, max_steps=10, horizon=10, train_on_absent=True), algorithm, model, tmp_path
    )
    before = [weight.clone() for weight in run.policy.parameters()]
    run.run()
    assert run.total_frames == 80 and not all(map(torch.equal, before, run.policy.parameters()))


def experiment_on(task, algorithm, model, tmp_path):
    from benchmarl import algorithms, experiment, models

    config = experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(
        max_n_iters=2, max_n_frames=None, loggers=["csv"], render=False, save_folder=tmp_path
    )
    vars(config).update(evaluation_episodes=2, evaluation_interval=40, create_json=False)
    vars(config).update(on_policy_n_minibatch_iters=1, on_policy_minibatch_size=20)
    vars(config).update(off_policy_n_optimizer_steps=2, off_policy_memory_size=100)
    for kind in ("on", "off"):
        vars(config).update(
            {f"{kind}_policy_collected_frames_per_batch": 40, f"{kind}_policy_n_envs_per_worker": 2}
        )
    return experiment.Experiment(
        task,
        getattr(algorithms, f"{algorithm}Config").get_from_yaml(),
        getattr(models, f"{model}Config").get_from_yaml(),
        seed=0,
        config=config,
    )


def rivals(layout, act=PUSH, **features):
    return layout.group("rivals", 2, observe=ms.Real(2), act=act, **features)


CHOICE, NESTED = ms.Choice(3), {"a": {"b": ONE, "c": ms.Choice(3)}, "near": ms.Real("other<=2 2")}
LAYOUTS = {
    "one reward for two groups": (
        rivals(team(reward=None), reward=None).shared(reward=ONE),
        "Iddpg",
    ),
    "own and shared rewards": (team(CHOICE).shared(reward=ONE), "Qmix"),
    "nested components": (team(reward={"costs": {"fuel": ONE}, "task": ms.Real(2)}), "Mappo"),
    "one mask": (rivals(team(ms.Choice(3, masked=True)), CHOICE), "Iql"),
    "bare info": (team(info=ONE).shared(info=ONE), "Ippo"),
    "nested info": (team(info={"a": {"b": ONE}, "c": ONE}).shared(info={"d": ONE}), "Ippo"),
    "nested observations": (team(observe=NESTED).shared(observe={"a": {"b": ONE}}), "Masac"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_benchmarl_runs_and_logs_what_is_not_refused(name, tmp_path):
    layout, algorithm = LAYOUTS[name]
    experiment_on(to_task(Ones, layout=layout), algorithm, "Mlp", tmp_path).run()
    logged = " ".join(path.name for path in tmp_path.rglob("*.csv"))
    for key, leaf in layout.leaves.items():
        assert leaf.kind != "reward" or f"rewards_{'.'.join(key)}" in logged
        assert leaf.kind != "info" or "_".join(key) in logged.replace(".", "_")


@pytest.mark.slow
def test_an_env_that_renders_gets_an_evaluation_video(tmp_path):
    class Drawn(Ones):
        def render(self, state):
            return torch.full((4, 6, 3), 7, dtype=torch.uint8)

    run = experiment_on(to_task(Drawn, layout=team()), "Ippo", "Mlp", tmp_path)
    run.config.render, videos = True, []
    run.logger.loggers[0].log_video = lambda name, video, **options: videos.append(video)
    run.run()
    assert videos[0].shape == (1, 3, 3, 4, 6) and (videos[0] == 7).all()


def test_each_group_gets_the_weighted_sum_of_its_rewards():
    layout = rivals(team(reward={"task": ONE, "fuel": ms.Real(2)}), reward=None).shared(reward=ONE)
    task = to_task(Ones, layout=layout, reward_weights={"fuel": -0.25, "reward": 3})
    env = task.get_env_fun(2, True, 0, "cpu")()
    env = TransformedEnv(env, Compose(*task.get_env_transforms(env)))
    check_env_specs(env)
    after = env.rollout(2)["next"]
    assert (after["team", "reward"] == 3.5).all() and (after["rivals", "reward"] == 3).all()
    assert "reward" not in after.keys()


def test_what_benchmarl_cannot_take_is_refused():
    for make, reason in (
        (FuelMarket, "single index"),
        (TicTacToe, "max_steps"),
        (Swarm(), "instance"),
        (partial(Ones, team(ms.Choice(3, dtype=torch.int32))), "int64"),
        (partial(Ones, team(ms.Real(2, low=0, high=[1, torch.inf]))), "bounded"),
        (partial(Ones, team(reward=None)), "a reward"),
        (partial(Ones, team().shared(observe=ms.Real("item<=3"))), "one tensor"),
    ):
        with pytest.raises(ms.SpecError, match=reason):
            to_task(make)
