from functools import partial

import pytest
import torch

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
    task = to_task(make, max_steps=10, horizon=10)
    from benchmarl import algorithms, experiment, models

    config = experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(
        max_n_iters=2, max_n_frames=None, loggers=[], render=False, save_folder=tmp_path
    )
    vars(config).update(evaluation_episodes=2, evaluation_interval=40, create_json=False)
    vars(config).update(on_policy_n_minibatch_iters=1, on_policy_minibatch_size=20)
    vars(config).update(off_policy_n_optimizer_steps=2, off_policy_memory_size=100)
    for kind in ("on", "off"):
        vars(config).update(
            {f"{kind}_policy_collected_frames_per_batch": 40, f"{kind}_policy_n_envs_per_worker": 2}
        )
    run = experiment.Experiment(
        task,
        getattr(algorithms, f"{algorithm}Config").get_from_yaml(),
        getattr(models, f"{model}Config").get_from_yaml(),
        seed=0,
        config=config,
    )
    before = [weight.clone() for weight in run.policy.parameters()]
    run.run()
    assert run.total_frames == 80 and not all(map(torch.equal, before, run.policy.parameters()))


def test_what_benchmarl_cannot_take_is_refused():
    for make, reason in (
        (FuelMarket, "single index"),
        (TicTacToe, "max_steps"),
        (Swarm(), "instance"),
    ):
        with pytest.raises(ms.SpecError, match=reason):
            to_task(make)
