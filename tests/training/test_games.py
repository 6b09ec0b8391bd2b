"""Battles and games of turns: what is trained, what is scored, and who plays."""

import warnings
from functools import partial

import pytest
import torch
from games import HalfTeam
from torch import nn
from torchrl.envs import (
    EnvCreator,
    ExplorationType,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.objectives import DQNLoss
from torchrl.objectives.value import GAE

import marlspec as ms
from marlspec.examples import PredatorPrey, TicTacToe, mappo, qmix
from marlspec.sequences import Memory
from marlspec.training import Wiring, evaluate
from marlspec.training.backlog import Backlog


class Siege(ms.FunctionalEnv):
    """Agent 0 falls at step 1. The team wins at step 3, and is paid 1 for it."""

    layout = (
        ms.Layout(envs=2)
        .group("a", 2, observe=ms.Real(1), act=ms.Choice(2), reward=None, mortal=True)
        .shared(reward=ms.Real(1), info={"won": ms.Flag(1)})
    )

    def initial(self):
        return {"t": torch.zeros(*self.batch_size, 1)}

    def transition(self, state, action):
        won = state["t"] + 1 >= 3
        return ms.Step({"t": state["t"] + 1}, reward=won.float(), terminated=won, info={"won": won})

    def observe(self, state):
        t = state["t"].unsqueeze(-2).expand(*self.shape_of("a"), 1)
        return {"a": {"observation": t, "alive": t < torch.tensor([[1], [9]])}}


def value_targets(env, group, steps, gamma=1.0):
    """[time, agent], with a critic that says zero."""
    wiring = Wiring(env.layout, group)
    critic = wiring.critic(net := nn.Linear(wiring.input_width, 1))
    nn.init.zeros_(net.weight), nn.init.zeros_(net.bias)
    gae = wiring.configure(GAE(gamma=gamma, lmbda=1.0, value_network=critic))
    with torch.no_grad():
        batch = gae(wiring.prepare(env.rollout(steps, break_when_any_done=False)))
    return wiring, batch, batch[wiring.keys.value_target][0, ..., 0]


def test_training_aims_at_the_return_that_evaluate_scores():
    scored = evaluate(Siege(), episodes=2).returns["a"][0]
    assert value_targets(Siege(), "a", 3)[2][0].tolist() == scored.tolist() == [1, 1]


def test_evaluate_gives_each_episodes_last_info():
    assert evaluate(Siege(), episodes=4).info["won"].flatten().tolist() == [True] * 4


class Log:
    def __init__(self):
        self.last = {}

    def log_scalar(self, name, value, step=None):
        self.last[name] = float(value)


def test_the_logger_gets_the_win_rate():
    mappo.train(Siege(), 1, frames_per_batch=12, logger=(log := Log()))
    assert [value for name, value in log.last.items() if "won" in name] == [1]


def nim():
    class Nim(ms.VmapEnv):
        """Two players take one counter each in turn from four. Whoever takes the last wins."""

        layout = ms.Layout(envs=2).group(
            "p", 2, observe=ms.Real(1), act=ms.Choice(2, masked=True), turns=True
        )

        def initial(self):
            return {"left": torch.tensor(4)}

        def moving(self, state):
            return (torch.arange(2) == state["left"] % 2)[:, None]

        def transition(self, state, action):
            over = state["left"] == 1
            reward = over * (2.0 * self.moving(state) - 1)
            return ms.Step({"left": state["left"] - 1}, reward=reward, terminated=over)

        def observe(self, state):
            turn, seen = self.moving(state), state["left"].float().expand(2, 1)
            return {"p": {"observation": seen, "turn": turn, "action_mask": turn.expand(2, 2)}}

    return Nim()


def test_a_waiting_player_needs_no_option_that_does_nothing():
    assert (
        nim().rollout(8, break_when_any_done=False)["p", "turn"][0, :, 0, 0].tolist()
        == [True, False] * 4
    )


def test_only_moves_count_in_a_loss_and_the_loser_learns_of_its_loss():
    wiring, batch, targets = value_targets(nim(), "p", 4)
    assert wiring.mean(batch["p", "turn"].float(), batch).item() == pytest.approx(1)
    assert (targets[2, 0].item(), targets[3, 1].item()) == (-1, 1)


def test_logged_return_leaves_out_seats_that_were_never_filled():
    log = Log()
    mappo.train(HalfTeam(), 1, frames_per_batch=40, logger=log)
    assert (log.last["a/reward"], log.last["episode_length"]) == (1, 5)
    assert log.last["a/episode_return"] == 5


class Level(ms.FunctionalEnv):
    layout = ms.Layout(envs=2, horizon=3).group("a", 2, observe=ms.Real(1), act=ms.Choice(2))

    def initial(self):
        return {"x": torch.rand(*self.shape_of("a"), 1), "level": torch.zeros(*self.batch_size, 1)}

    def restart(self, state):
        return self.initial() | {"level": state["level"]}

    def transition(self, state, action):
        return ms.Step(
            state | {"x": state["x"] + action["a"].unsqueeze(-1)}, reward={"a": state["x"]}
        )

    def observe(self, state):
        return {"a": state["x"]}


def test_warning_does_not_ask_for_a_restart_that_is_already_there():
    env = Level()
    env.reset(state={"level": torch.ones(2, 1)})
    env.set_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluate(env, episodes=2)
    said = " ".join(str(warning.message) for warning in caught)
    assert "set_seed" in said


def test_later_rewards_are_discounted_by_the_estimators_gamma_whenever_it_is_configured():
    wiring, batch, targets = value_targets(Siege(), "a", 3, gamma=0.5)
    assert targets[0].tolist() == [0.25, 0.25]
    early = Wiring(Siege.layout, "a").prepare(Siege().rollout(3))
    for key in (("a", "state_value"), ("next", "a", "state_value")):
        early[key] = torch.zeros(2, 3, 2, 1)
    wiring.configure(GAE(gamma=0.5, lmbda=1.0, value_network=None))(early)
    assert early["a", "value_target"][0, 0, :, 0].tolist() == [0.25, 0.25]
    assert wiring.prepare(batch)["next", "a", "reward"].equal(batch["next", "a", "reward"])


def test_a_death_whose_episode_outlasts_the_batch_gets_what_the_other_dead_got():
    assert value_targets(Siege(), "a", 5)[2][3, 0] == 1


def test_flat_frames_keep_their_envs_apart_and_shuffled_ones_are_refused():
    wiring, batch = Wiring(Siege.layout, "a"), Siege().rollout(6, break_when_any_done=False)
    flat = wiring.prepare(batch.reshape(-1))["next", "a", "reward"]
    assert flat.equal(wiring.prepare(batch)["next", "a", "reward"].flatten(0, 1))
    with pytest.raises(ms.SpecError, match="out of order"):
        wiring.prepare(batch.reshape(-1)[torch.arange(12).flip(0)])


def test_an_estimator_goes_from_move_to_move_and_never_reads_a_waits_value():
    class Worth(nn.Module):
        def forward(self, seen):  # the counters left, and the turn
            return seen[..., :1].where(seen[..., 1:] == 1, 1e6)

    wiring = Wiring((env := nim()).layout, "p")
    gae = wiring.configure(GAE(gamma=0.5, lmbda=0.0, value_network=wiring.critic(Worth())))
    batch = gae(wiring.prepare(env.rollout(5, break_when_any_done=False)))
    targets = batch["p", "value_target"][0, ..., 0]
    assert [targets[t, t % 2].item() for t in range(4)] == [2 / 4, 1 / 4, -1 / 2, 1]
    assert batch["p", "advantage"][0, 4, 0] == 0  # its next move is not in the batch


def test_so_does_q_learning():
    wiring = Wiring((env := nim()).layout, "p")
    values = wiring.q_network(net := nn.Linear(2, 2, bias=False))
    net.weight.data = torch.tensor([[1.0, 0], [1, 0]])  # the counters left
    loss = wiring.configure(DQNLoss(values, action_space="categorical", delay_value=False))
    loss.make_value_estimator(gamma=0.5)
    batch = wiring.prepare(env.rollout(5, break_when_any_done=False))
    errors = torch.tensor([4 - 2 / 4, 3 - 1 / 4, 2 + 1 / 2, 1 - 1])
    frames = batch.reshape(-1).select(*loss.in_keys, strict=False)
    torch.testing.assert_close(loss(frames)["loss"], errors.square().mean())
    with pytest.raises(ms.SpecError, match="next move"):
        qmix.train(TicTacToe(), iterations=1)


def test_a_waiting_players_action_never_reaches_the_game():
    start = (env := TicTacToe(envs=None)).reset()
    start["players", "action"] = torch.where(start["players", "turn"][:, 0], 4, 7)
    assert env.step(start)["next", "players", "board"][0].nonzero().tolist() == [[4]]


def test_a_layout_file_keeps_the_turns(tmp_path):
    TicTacToe.layout.save(path := tmp_path / "layout.yaml")
    assert ms.Layout.load(path) == TicTacToe.layout
    assert ms.Layout.from_env(TransformedEnv(TicTacToe())).keys("players").turn


def first_free(td):
    return td.set(("players", "action"), td["players", "action_mask"].int().argmax(-1))


def test_a_fixed_seat_plays_its_own_policy_and_counts_in_no_loss():
    short = {"frames_per_batch": 80, "epochs": 1}
    policy, _ = mappo.train(TicTacToe(), 1, fixed={"nought": first_free}, **short)
    batch = next((env := TicTacToe()).collect(policy, 6))
    players = batch["players"]
    is_first = players["action"] == players["action_mask"].int().argmax(-1)
    assert is_first[..., 1].all() and not is_first[..., 0].all()
    assert Wiring(env.layout, "players").mean(torch.tensor([1.0, 9]).expand(8, 6, 2), batch) == 1
    both = evaluate(env, first_free, 8, fixed={("players", 1): first_free})
    assert both.lengths.tolist() == [7] * 8
    with pytest.raises(ms.SpecError, match="cross"):
        evaluate(env, fixed={"cros": first_free})


def test_self_play_is_scored_against_a_random_player():
    _, curve = mappo.train(TicTacToe(), 1, frames_per_batch=80, epochs=1, logger=(log := Log()))
    assert curve == [log.last["players/return_against_random"]]


@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv, ms.validated])
def test_self_play_in_a_parallel_env_leaves_its_workers_running(wrap):
    game, short = TicTacToe(envs=4), {"frames_per_batch": 96, "epochs": 1}
    parallel = ParallelEnv(2, EnvCreator(lambda: game), mp_start_method="fork")
    try:
        _, curve = mappo.train(wrap(parallel), 2, logger=(log := Log()), **short)
        assert not parallel.is_closed
    finally:
        parallel.close(raise_if_closed=False)
    assert curve[-1] == log.last["players/return_against_random"]
    assert curve == mappo.train(SerialEnv(2, lambda: TicTacToe(envs=4)), 2, **short)[1]


def test_a_batch_of_games_of_turns_passes_validation_and_the_checker():
    parallel = ParallelEnv(2, partial(TicTacToe, envs=2), mp_start_method="fork")
    try:
        env = ms.validated(parallel)
        assert env.rollout(12, ms.RandomPolicy(env), break_when_any_done=False).numel() == 48
        assert "ParallelEnv" in repr(env)
        assert not ms.diagnose(env, only=["outputs"]).errors
        assert not parallel.is_closed
    finally:
        parallel.close(raise_if_closed=False)


@pytest.mark.parametrize("script", [mappo, qmix])
def test_a_checkpoints_path_stands_for_its_policy(script, tmp_path):
    def train(**options):
        few = {"epochs": 1} if script is mappo else {"updates": 1}
        env = PredatorPrey(envs=2, horizon=5)
        return script.train(env, iterations=1, frames_per_batch=8, **few, **options)[0]

    def weights(policy):
        return nn.utils.parameters_to_vector(policy.parameters())

    trained = train(checkpoint=(path := tmp_path / "run.pt"))
    assert weights(train(policy=path, seed=1, lr=0)).equal(weights(trained))
    other = {} if script is mappo else {"group": "prey"}
    from_file, from_policy = (train(fixed={"predators": x}, **other) for x in (str(path), trained))
    seen = PredatorPrey().reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        moves = [x(seen.clone())["predators", "action"] for x in (from_file, from_policy, trained)]
    assert moves[0].equal(moves[2]) and moves[1].equal(moves[2])
    (junk := tmp_path / "junk.pt").write_text("no checkpoint")
    with pytest.raises(ms.SpecError, match="not a training checkpoint"):
        train(policy=junk)


@pytest.mark.parametrize("wrap", [lambda env: env, ms.validated])
def test_a_serial_env_keeps_its_workers_turns_and_seats(wrap):
    layout = ms.Layout.from_env(wrap(SerialEnv(2, lambda: TicTacToe(envs=None))))
    assert layout.keys("players").turn and layout.group_map == TicTacToe.layout.group_map


class Fold(ms.VmapEnv):
    """Player 0 moves and leaves. At step 3 it is paid -8, and player 1, who waits, is paid 2."""

    layout = ms.Layout(envs=1, horizon=3).group(
        "p", 3, observe=ms.Real(1), act=ms.Choice(2), turns=True, mortal=True
    )

    def initial(self):
        return {"t": torch.tensor(0)}

    def transition(self, state, action):
        return ms.Step({"t": state["t"] + 1}, torch.tensor([[-8.0], [2], [6]]) * (state["t"] == 2))

    def observe(self, state):
        seat, t = torch.arange(3)[:, None], state["t"]
        turn, alive = seat == t.clamp(max=2), (seat > 0) | (t == 0)
        return {"p": {"observation": torch.zeros(3, 1), "turn": turn, "alive": alive}}


def test_a_horizon_keeps_the_last_pay_and_a_move_whose_pay_is_unknown_is_left_out():
    wiring, batch, targets = value_targets(Fold(), "p", 5)
    assert targets[:3].diag().tolist() == [-8, 2, 6]
    assert wiring.mean(batch["p", "value_target"] ** 2, batch) == pytest.approx((64 + 4 + 36) / 3)


def test_a_fixed_policy_learns_no_statistics():
    class Normed(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.flatten(0, -2)).view_as(x)

    wiring = Wiring(TicTacToe.layout, "players")
    fixed = wiring.actor(norm := Normed(wiring.input_width), nn.Linear(wiring.input_width, 9))
    mappo.train(TicTacToe(), 1, frames_per_batch=80, epochs=1, fixed={"nought": fixed})
    assert norm.num_batches_tracked == 0 and norm.training


def test_an_env_that_cannot_be_copied_is_still_trained(tmp_path):
    with open(tmp_path / "log", "w") as log, pytest.warns(UserWarning, match="the mean reward"):
        (env := TicTacToe()).log = log
        assert mappo.train(env, 1, frames_per_batch=80, epochs=1)[1] == [0]


def test_evaluate_takes_a_function_that_refers_to_a_loss():
    wiring = Wiring((env := nim()).layout, "p")
    loss = DQNLoss(values := wiring.q_network(nn.Linear(2, 2)), action_space="categorical")
    assert evaluate(env, lambda td: loss and values(td), 2).lengths.tolist() == [4, 4]


def test_evaluate_refuses_a_path_and_two_memories_under_one_key():
    with pytest.raises(ms.SpecError, match="checkpoint='run"):
        evaluate(nim(), "run.pt")
    small, large = (Memory(nim().layout, "p", size) for size in (2, 3))
    with pytest.raises(ms.SpecError, match="another name="):
        evaluate(nim(), small, fixed={("p", 1): large})


def test_the_curve_counts_what_the_dead_are_paid():
    assert mappo.train(Siege(), 2, frames_per_batch=6)[1] == pytest.approx([1 / 3] * 2)


def test_a_fixed_policy_keeps_its_own_fixed_seats():
    short = {"frames_per_batch": 80, "epochs": 1}
    trained, _ = mappo.train(TicTacToe(), 1, fixed={"nought": first_free}, **short)
    both = evaluate(TicTacToe(), first_free, 8, fixed={"nought": trained})
    assert both.lengths.tolist() == [7] * 8


def test_a_fixed_seats_action_of_another_shape_is_refused():
    def column(td):
        return td.set(("players", "action"), first_free(td)["players", "action"].unsqueeze(-1))

    with pytest.raises(ms.SpecError, match=r"whole group's, as \[8, 2\]"):
        evaluate(TicTacToe(), fixed={"nought": column})


class Legacy(ms.VmapEnv):
    """Agent 1 dies after one action, for which it is paid 1 or -1 at the seventh step."""

    layout = ms.Layout(envs=8).group("a", 2, observe=ms.Real(1), act=ms.Choice(2), mortal=True)

    def initial(self):
        return {"t": torch.tensor(0), "choice": torch.tensor(0)}

    def transition(self, state, action):
        t, choice = state["t"] + 1, state["choice"].where(state["t"] > 0, action["a"][1])
        reward = torch.tensor([[0.0], [1]]) * (2 * choice - 1) * (t == 7)
        return ms.Step({"t": t, "choice": choice}, reward, t == 7)

    def observe(self, state):
        seat = torch.arange(2)[:, None]
        return {"a": {"observation": seat.float(), "alive": (seat == 0) | (state["t"] == 0)}}


@pytest.mark.parametrize(("make", "group"), [(Legacy, "a"), (Fold, "p"), (nim, "p")])
def test_with_a_backlog_short_batches_train_on_what_one_long_batch_does(make, group):
    def counted(batch):
        """[env]: how many actions count, and the sum of their rewards."""
        batch = wiring.prepare(batch)
        acts = batch[group].get("turn", None)
        acts = batch[group, "alive"] if acts is None else acts
        counts = acts & ~batch[group].get("left_out", torch.zeros_like(acts))
        return torch.stack([counts, counts * batch["next"][wiring.rewards.key]]).flatten(2).sum(2)

    wiring, backlog = Wiring((env := make()).layout, group), Backlog()
    rollout = env.rollout(168, break_when_any_done=False)  # each game's length divides 84
    backlog.joined(rollout[..., :84], wiring, 1.0)
    short = [backlog.joined(rollout[..., t : t + 2], wiring, 1.0) for t in range(84, 168, 2)]
    assert sum(map(counted, short)).equal(counted(rollout[..., 84:]))


@pytest.mark.parametrize(("gamma", "longest"), [(0.05, 3), (1.0, 5)])
def test_a_backlog_is_bounded(gamma, longest, monkeypatch):
    monkeypatch.setattr("marlspec.training.backlog.LONGEST_WAIT", 5)
    wiring, backlog = Wiring((env := Legacy()).layout, "a"), Backlog()
    batches = env.collect(ms.RandomPolicy(env), 1)
    joined = [backlog.joined(next(batches), wiring, gamma) for _ in range(14)]
    assert max(x.shape[-1] for x in joined) == longest


def test_a_backlog_keeps_actions_after_one_reset_but_not_after_each():
    wiring, backlog = Wiring(Legacy.layout, "a"), Backlog()
    batch = Legacy().rollout(9, break_when_any_done=False)
    for kept in (2, 0):
        backlog.start_batch(is_reset=True)
        backlog.joined(batch, wiring, 1.0)
        assert len(backlog.steps.get("a", ())) == kept


def test_a_backlog_saves_no_step_that_a_checkpoint_could_not_load():
    (backlog := Backlog()).steps["a"] = [Legacy().reset().set_non_tensor("note", range(3))]
    assert backlog.save()["steps"] == backlog.steps == {}


def test_a_reward_that_comes_batches_after_a_death_is_learned_and_a_checkpoint_keeps_it(tmp_path):
    train = partial(mappo.train, frames_per_batch=24, gamma=1.0, epochs=1, minibatches=1, lr=0.01)
    whole, _ = train(Legacy(), 16)
    assert evaluate(Legacy(), whole, 8).returns["a"][:, 1].tolist() == [1] * 8
    train(Legacy(), 6, checkpoint=tmp_path / "run.pt")
    resumed, _ = train(Legacy(), 16, checkpoint=tmp_path / "run.pt")
    assert all(map(torch.equal, resumed.parameters(), whole.parameters()))


def test_a_resumed_run_needs_its_fixed_seats(tmp_path):
    short = {"frames_per_batch": 80, "epochs": 1, "checkpoint": tmp_path / "run.pt"}
    mappo.train(TicTacToe(), 1, fixed={"nought": first_free}, **short)
    assert len(mappo.train(TicTacToe(), 2, fixed={"nought": first_free}, **short)[1]) == 2
    with pytest.raises(ms.SpecError, match=r"fixed=\[\('players', 1\)\]"):
        mappo.train(TicTacToe(), 3, **short)
