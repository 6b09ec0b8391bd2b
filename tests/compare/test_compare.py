"""`compare` with an original."""

import json
import linecache
from functools import partial

import pytest
import torch
from games import Counter, Drift
from tensordict.nn import TensorDictModule
from torchrl.envs import PendulumEnv

import marlspec as ms
from marlspec.compare import with_original
from marlspec.examples import PredatorPrey, foraging
from marlspec.harness.states import guided_play

pytest.importorskip("pettingzoo")
from miners import DIG, LENGTH, Original, Port, state_of, varied


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """Less play than usual, for speed."""
    monkeypatch.setattr(with_original, "STARTS", 256)
    monkeypatch.setattr(
        guided_play.GuidedPlay, "is_done", property(lambda self: self.rarity.steps >= 1000)
    )


def against(port, original=Original, **options):
    return ms.compare(port, original, **{"state_of": state_of} | options)


def found(report):
    return [(x.code, x.key, x.severity) for x in report.problems]


def times_paid(report):
    return next(int(x.split()[-1]) for x in report.compared if x.startswith("miners.reward"))


def line(problem):
    return linecache.getline(*problem.location)


def test_a_faithful_port_agrees_and_the_report_counts_its_events():
    report = against(Port)
    assert (report.problems, report.skipped, report.ran) == ([], {}, ["steps", "starts"])
    assert times_paid(report) > 20 and "1,024 steps and 256 starts" in str(report)


def test_a_difference_has_both_values_its_line_and_code_that_repeats_it():
    port = varied(pay=2.0)
    (problem,) = (report := against(port)).problems
    assert found(report) == [("differs", ("miners", "reward"), "error")]
    assert "it is 2, and 1 in the original" in problem.message and problem.context == "at step 1"
    assert "self.pay * digs" in line(problem)
    exec(problem.reproduce, names := {"Port": port, "torch": torch})
    assert names["step"].reward["miners"].max() == 2
    assert port().replay(*problem.example).reward["miners"].max() == 2
    assert json.loads(json.dumps(report.to_dict()))["problems"][0]["example"][0]["tired"] == [0, 0]


@pytest.mark.parametrize("slip", [0, 0.2])
def test_a_wrong_state_that_nobody_sees_is_followed_until_it_shows(slip):
    (problem,) = against(varied(rest=2, slip=slip), partial(Original, slip=slip)).errors
    assert "the state's tired" in problem.message and "self.rest" in line(problem)
    assert problem.reproduce.count("replay") == 4


def test_a_wrong_view_of_a_start_needs_no_step():
    def observe(self, state):
        return Port.observe(self, state | {"x": state["x"].flip(0)})

    (problem,) = against(port := varied(observe=observe)).problems
    assert (problem.key, problem.context, problem.example[1]) == (
        ("miners", "x"),
        "at a start",
        None,
    )
    exec(problem.reproduce, names := {"Port": port, "torch": torch})
    assert names["data"]["miners", "x"][0].flatten().tolist() == names["state"]["x"].tolist()[::-1]


def test_another_time_limit_differs():
    assert found(against(Port, kwargs={"horizon": 11})) == [("differs", ("done",), "error")]


@pytest.mark.parametrize("chance", [{"slip": 0.3}, {"slip": 0.01}, {"noise": 0.1}])
def test_the_same_chance_agrees(chance):
    assert against(varied(**chance), partial(Original, **chance)).problems == []


def one_draw_for_both(self):
    return (torch.rand(()) < self.slip).expand(2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"slip": 0.5}, {"slip": 0.25}),
        ({"slip": 0}, {"slip": 0.05}),
        ({"slip": 0.3}, {"slip": 0}),
        ({"noise": 0.15}, {"noise": 0.1}),
        ({"noise": 0.01, "pay": 2.0}, {"noise": 0.01}),
        ({"slip": 0.5, "slips": one_draw_for_both, "noise": 0}, {"slip": 0.5}),
    ],
)
def test_another_chance_differs(ours, theirs, monkeypatch):
    monkeypatch.setattr(
        guided_play.GuidedPlay, "is_done", property(lambda self: self.rarity.steps >= 6000)
    )
    assert [x.code for x in against(varied(**ours), partial(Original, **theirs)).errors] == [
        "differs"
    ]


def test_starts_that_differ_only_jointly_are_told_so():
    def initial(self):
        return Port.initial(self) | {"x": torch.randint(LENGTH, (2,))}  # two may share a cell

    (problem,) = against(varied(initial=initial)).problems
    assert problem.code == "starts_differ" and "least distance within state x" in problem.message


def masked(allows):
    def observe(self, state):
        seen = Port.observe(self, state)["miners"]
        return {"miners": seen | {"action_mask": allows(state["x"][:, None], torch.arange(4))}}

    features = {"x": ms.Real(1), "ore": ms.Real(1)}
    layout = ms.Layout(4, 12).group("miners", 2, observe=features, act=ms.Choice(4, masked=True))
    return varied(layout=layout, observe=observe)


def test_a_mask_may_forbid_what_the_original_ignores_but_no_real_move():
    assert against(masked(lambda x, option: (option != 1) | (x > 0))).problems == []
    (problem,) = against(masked(lambda x, option: (option != 1) | (x > 1))).problems
    assert problem.key == ("miners", "action_mask") and problem.example[0]["x"].eq(1).any()


class Recoded(Port):
    """It sees only the gap to the ore, and numbers its actions backwards."""

    layout = ms.Layout(4, 12).group("miners", 2, observe=ms.Real(1), act=ms.Choice(4, one_hot=True))

    def transition(self, state, action):
        return super().transition(state, {"miners": 3 - action["miners"].argmax(-1)})

    def observe(self, state):
        return (state["ore"] - state["x"])[:, None].float()


def test_functions_convert_another_encoding():
    with pytest.raises(ms.SpecError, match=r"observation \[1\] in the port.*\[2\] in the orig"):
        against(Recoded)
    functions = {
        "outputs_of": lambda out: {"miners": out["miner"]["observation"].diff()},
        "actions_of": lambda action: {"miner": 3 - action["miners"].argmax(-1)},
    }
    assert against(Recoded, **functions).problems == []
    assert against(Recoded, outputs_of=functions["outputs_of"]).errors[0].code == "differs"


def test_a_policy_reaches_what_it_plays_for():
    def dig(x, ore):
        return torch.where(x == ore, DIG, torch.where(x < ore, 2, 1)).squeeze(-1)

    keys = [("miners", "x"), ("miners", "ore")]
    reports = (
        against(Port),
        against(Port, policy=TensorDictModule(dig, keys, [("miners", "action")])),
    )
    without, led = (times_paid(report) for report in reports)
    assert led > 1.3 * without


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"state_of": None}, "pass state_of="),
        ({"state_of": lambda game: {"x": game.x}}, "ore: this key is missing"),
        ({"state_of": lambda game: state_of(game) | {"x": game.x[:1]}}, r"int64\[2\]"),
        ({"state_of": lambda game: state_of(game) | {"ore": 0.5}}, "cannot hold 0.5"),
        ({"state_of": lambda game: game.gold}, "state_of raised AttributeError"),
        ({"rtol": -1}, "rtol=-1"),
        ({"ignore": "differ"}, "did you mean 'differs'"),
    ],
)
def test_a_wrong_call_is_refused(options, text):
    with pytest.raises(ms.SpecError, match=text):
        against(Port, **options)


def test_a_port_that_crashes_or_lacks_an_action_gets_a_report():
    crashing = against(varied(slips=lambda self: 1 / 0))
    assert crashing.errors[0].code == "crash" and "steps" in crashing.skipped
    layout = ms.Layout(4).group("miners", 2, observe=ms.Real(2), act=ms.Choice(3))
    assert found(against(varied(layout=layout))) == [("differs", ("miners", "action"), "error")]


def test_an_output_that_never_varied_is_no_pass():
    unpaid = varied(pay=0.0, layout=Port.layout.resize(horizon=3))
    assert found(ms.compare(unpaid, unpaid)) == [
        ("never_compared", ("miners", "reward"), "warning")
    ]


def test_an_instance_keeps_what_was_set_after_it_was_built():
    (port := Port()).pay = 3.0
    assert "it is 3, and 1" in ms.compare(port, Port).errors[0].message


def test_groups_masks_and_deaths_agree_with_themselves():
    assert ms.compare(PredatorPrey, PredatorPrey, kwargs={"envs": 5}).errors == []


class Pendulum(ms.FunctionalEnv):
    layout = ms.Layout(envs=4).group(
        "arm", 1, observe={"th": ms.Real(1), "thdot": ms.Real(1)}, act=ms.Real(1, -2, 2)
    )
    gravity = 15

    def initial(self):
        shape = (*self.shape_of("arm"), 1)
        return {"th": torch.pi * (2 * torch.rand(shape) - 1), "thdot": 2 * torch.rand(shape) - 1}

    def transition(self, state, action):
        th, torque = state["th"], action["arm"]
        cost = ((th + torch.pi) % (2 * torch.pi) - torch.pi) ** 2 + 0.1 * state["thdot"] ** 2
        thdot = (state["thdot"] + 0.05 * (self.gravity * th.sin() + 3 * torque)).clamp(-8, 8)
        th = (th + 0.05 * thdot + torch.pi) % (2 * torch.pi) - torch.pi
        return ms.Step({"th": th, "thdot": thdot}, -(cost + 0.001 * torque**2))

    def observe(self, state):
        return {"arm": state}


class Swinging(PendulumEnv):
    """It keeps its latest output, since TorchRL's pendulum holds no state."""

    def step_mdp(self, data):
        self.latest = super().step_mdp(data)
        return self.latest

    def reset(self, *args, **kwargs):
        self.latest = super().reset(*args, **kwargs)
        return self.latest


def test_a_torchrl_original_with_no_agent_axis(monkeypatch):
    monkeypatch.setattr(guided_play.GuidedPlay, "is_done", property(lambda self: True))
    monkeypatch.setattr(guided_play, "STEPS", 8)
    monkeypatch.setattr(with_original, "ROWS", 4)

    def outputs_of(out):  # TorchRL 0.11 does not wrap the angle
        th = (out["th"] + torch.pi) % (2 * torch.pi) - torch.pi
        return {"arm": {"th": th.view(1, 1), "thdot": out["thdot"].view(1, 1)}}

    options = {
        "state_of": lambda env: {k: env.latest[k].view(1, 1) for k in ("th", "thdot")},
        "outputs_of": outputs_of,
    }
    report = ms.compare(varied(Pendulum, gravity=14), Swinging, **options)
    assert [x.key for x in report.errors] == [("arm", "th")]
    assert found(ms.compare(Pendulum, Swinging, **options)) == [
        ("never_compared", ("done",), "warning")
    ]


def test_rounding_at_a_threshold_is_no_error():
    class Edge(Drift):
        step_size = 0.1

        def initial(self):
            return {"x": 0.1 * torch.randint(1, 5, (*self.shape_of("team"), 2))}

        def transition(self, state, action):
            x = state["x"] + self.step_size
            return ms.Step({"x": x}, {"team": (x[..., :1] > 0.7).float()})

    class Wide(Edge):
        def transition(self, state, action):
            is_past = state["x"][..., :1].double() + 0.1 > 0.7 + 1e-7
            return super().transition(state, action)._replace(reward={"team": is_past.float()})

    report = ms.compare(Edge, Wide, state_of=lambda env: env.state)
    assert found(report) == [("differs", ("team", "reward"), "warning")]
    assert "rounding" in report.problems[0].hint


def test_a_port_that_keeps_its_own_state_is_led_by_the_seed():
    class Doubled(Counter):
        def _step(self, tensordict):
            return super()._step(
                tensordict.clone().set(("team", "action"), 2 * tensordict["team", "action"])
            )

    assert ms.compare(Counter, Counter).errors == []
    assert found(ms.compare(Doubled, Counter)) == [("differs", ("team", "observation"), "error")]
    with pytest.raises(ms.SpecError, match="keeps its own"):
        ms.compare(Counter, Counter, state_of=dict)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"size": 5, "sight": 1, "penalty": 0.1, "coop": True}])
def test_foraging_is_the_published_game_but_for_its_time_limit(options, monkeypatch):
    pytest.importorskip("lbforaging")
    monkeypatch.setattr(
        guided_play.GuidedPlay, "is_done", property(lambda self: self.rarity.steps >= 3000)
    )
    original = partial(foraging.original, **options)
    report = ms.compare(foraging.Foraging, original, state_of=foraging.state_of, kwargs=options)
    assert found(report) == [("differs", ("terminated",), "warning")]
    assert sorted(report.ran) == ["masks", "rules", "starts", "steps"]


class Noisy(Drift):
    layout = ms.Layout(4, 6).group(
        "team", 3, observe={"x": ms.Real(2, history=2), "east": ms.Flag(1)}, act=ms.Real(2, -1, 1)
    )
    pay = 1

    def transition(self, state, action):
        x = state["x"] + torch.randn_like(state["x"])
        return ms.Step({"x": x}, {"team": self.pay * action["team"][..., :1]})

    def observe(self, state):
        return {"team": {"x": state["x"], "east": state["x"][..., :1] > 0}}

    def restart(self, state):
        return {"x": state["x"] + 1}


def test_flags_that_depend_on_a_draw_and_a_restart_agree_with_themselves():
    assert ms.compare(Noisy, Noisy).problems == []
    other = varied(Noisy, restart=lambda self, state: {"x": state["x"] - 1})
    assert [problem.code for problem in ms.compare(other, Noisy).problems] == ["starts_differ"]


def test_another_history_differs():
    seen = {"x": ms.Real(2, history=3), "east": ms.Flag(1)}
    layout = ms.Layout(4, 6).group("team", 3, observe=seen, act=ms.Real(2, -1, 1))
    assert "history" in ms.compare(varied(Noisy, layout=layout), Noisy).errors[0].message
