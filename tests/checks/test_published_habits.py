"""Envs as their authors write them: read rightly, not stopped by a harmless fault, never harmed."""

import ctypes
import linecache
from functools import partial

import numpy as np
import pytest
import torch
from cases import lines
from torchrl.data import Unbounded

import marlspec as ms
from marlspec.examples import Swarm

pytest.importorskip("pettingzoo")
import boats
from cases import tracks

SIZES = {"envs": 4, "agents": 3}
both = pytest.mark.parametrize("faulty", [False, True])


def codes(env, only, **options):
    return [problem.code for problem in ms.diagnose(env, only=only, **options).problems]


def test_a_group_whose_composite_lacks_the_agent_axis_is_checked_as_a_group():
    assert "agents_scrambled" in codes(lines.LooseScrambled, "axes", sizes=SIZES)


def test_pettingzoos_interface_is_enough():
    report = ms.diagnose(tracks.Track, only=["pettingzoo", "resets"], steps=25)
    assert report.problems == [] and report.ran == ["resets", "pettingzoo"]


class Shooters(ms.FunctionalEnv):
    """It follows the size `enemy`, but its action has a fixed number of options."""

    layout = ms.Layout(envs=4, horizon=3).group(
        "a", 3, observe=ms.Real("enemy=2"), act=ms.Choice(3, masked=True)
    )

    def enemies(self):
        return self.layout.sizes["enemy"]

    def initial(self):
        return {"gap": torch.rand(*self.shape_of("a"), self.enemies())}

    def transition(self, state, action):
        return ms.Step(state, reward=action["a"].unsqueeze(-1).float())

    def observe(self, state):
        mask = torch.nn.functional.pad(state["gap"] < 0.5, (1, 0), value=True)
        return {"a": {"observation": state["gap"], "action_mask": mask}}


def test_a_named_size_is_varied_and_may_be_a_mere_name():
    (problem,) = ms.diagnose(Shooters, only="sizes").problems
    assert (problem.code, problem.severity) == ("size_dependent", "warning")
    fixed = ms.diagnose(type("Fixed", (Shooters,), {"enemies": lambda self: 2}), only="sizes")
    assert fixed.problems == [] and "enemy" in str(fixed.skipped)


class Strays(lines.Shifted):
    """Its observation leaves its bounds, and its actions go to the wrong agents."""

    def more(self):
        self.observation_spec = self.group(observation=lines.Bounded(-1, 1, (self.e, self.a, 2)))


class BadInfo(lines.Shifted):
    def more(self):
        self.observation_spec = self.observation_spec.clone().set(
            ("info", "t"), Unbounded((self.e, 2))
        )

    def out(self, ended, **rest):
        return super().out(ended, **rest).set(("info", "t"), torch.zeros(self.e, 3))


@pytest.mark.parametrize(
    ("env", "code", "severity"),
    [
        (lines.BareDone, "missing_trailing_one", "warning"),
        (Strays, "out_of_range", "error"),
        (BadInfo, "wrong_shape", "error"),
    ],
)
def test_a_harmless_fault_hides_no_other(env, code, severity):
    found = ms.diagnose(env, sizes=SIZES, only=["outputs", "routing"]).problems
    assert [(x.code, x.severity) for x in found] == [
        (code, severity),
        ("agents_misrouted", "warning"),
    ]


def test_a_state_that_raises_stops_no_other_check():
    report = ms.diagnose(partial(tracks.Census, 3, True), only=["resets", "facts"], steps=25)
    (problem,) = report.problems
    assert (problem.code, problem.key) == ("crash", ("state",))
    assert "max(" in linecache.getline(*problem.location) and {"resets", "facts"} < set(report.ran)


class NeedsInput(lines.Line):
    def more(self):
        self.state_spec = lines.Composite(wind=Unbounded((self.e, 1)), shape=[self.e])


@pytest.mark.parametrize(
    ("env", "code"),
    [
        (lines.PaidAtReset, "unknown_key"),
        (lines.MeterInDoneSpec, "misplaced_flag"),
        (NeedsInput, "torchrl_refuses"),
    ],
)
def test_what_fails_torchrls_own_check_fails_here(env, code):
    assert codes(env, "outputs") == [code]


def line_of(env, only, code):
    problems = ms.diagnose(env, sizes=SIZES, only=only, steps=8).problems
    return next(linecache.getline(*x.location) for x in problems if x.code == code)


def test_integer_state_is_blamed_where_it_becomes_an_output():
    class Keyed(lines.Line):
        def seen(self):
            self.key = torch.randint(2, (self.e, self.a, 1))
            return torch.cat([self.key, self.key], -1)

    assert "torch.cat" in line_of(Keyed, "outputs", "wrong_dtype")


def test_a_start_that_all_envs_share_is_blamed_on_its_draw():
    class Shared(lines.Line):
        def _reset(self, td, **_):
            self.x = torch.rand(self.a, 2) + torch.zeros_like(self.x)
            return self.out(torch.zeros(self.e, 1, dtype=torch.bool))

    assert "torch.rand(" in line_of(Shared, "starts", "envs_identical")


def test_a_time_limit_is_found_without_a_batch():
    short = type("Short", (lines.Drift,), {"limit": 15})
    assert codes(short, "endings", steps=25) == ["time_limit_terminates"]


class ShortRota(tracks.Rota):
    limit = 40

    def begin(self, seed):
        self.energy = dict(zip(self.agents, self.rng.uniform(15, 50, self.n).tolist()))


@both
def test_routing_is_tried_after_a_death(faulty):
    found = codes(ShortRota, "routing", kwargs={"n": 4, "faulty": faulty}, steps=45)
    assert found == ["agents_misrouted"] * faulty


class Lottery(tracks.Ring):
    """The first walker to stand still for 12 steps wins a prize."""

    def begin(self, seed):
        self.still, self.prize = dict.fromkeys(self.agents, 0), 0

    def move(self, actions):
        super().move(actions)
        self.still = {a: (self.still[a] + 1) * (actions[a] == 1) for a in self.agents}
        if 12 in self.still.values():
            self.prize = (np.random.default_rng() if self.faulty else self.rng).random()

    def see(self, agent):
        return np.float32([self.at[agent], self.prize])


@both
def test_seeding_is_tried_after_a_rare_event(faulty):
    found = codes(Lottery, "seeding", kwargs={"faulty": faulty}, steps=60)
    assert found == ["seed_ignored"] * faulty


def restarting(restart):
    def initial(self):
        return Swarm.initial(self) | {"level": torch.zeros(*self.batch_size, 1)}

    def transition(self, state, action):
        step = Swarm.transition(self, state, action)
        return step._replace(state=state | step.state)

    hooks = {"initial": initial, "transition": transition, "restart": restart}
    return partial(type("Restarting", (Swarm,), hooks), horizon=5)


def test_restart_may_keep_what_it_lists_and_what_no_action_changes():
    named = restarting(lambda self, state: self.initial() | {"vel": state["vel"]})
    assert codes(named, "resets") == []
    assert codes(restarting(lambda self, state: state | Swarm.initial(self)), "resets") == []


def test_restart_that_passes_on_an_agents_play_by_oversight_is_a_leak():
    env = restarting(lambda self, state: state | {"pos": self.initial()["pos"]})
    (problem,) = ms.diagnose(env, only="resets").problems
    assert problem.code == "episode_leak" and "passes on vel" in problem.message


def test_an_env_with_restart_is_checked_for_leaks_outside_its_state():
    class Tiring(Swarm):
        steps = 0

        def restart(self, state):
            return self.initial()

        def transition(self, state, action):
            self.steps += 1
            return super().transition(state, {"agents": action["agents"] / self.steps})

    assert codes(partial(Tiring, horizon=5), "resets") == ["episode_leak"]


def alike(env, **options):
    return ms.diagnose(env, only="alike", steps=12, **options).facts["alike"]


class Cart:
    def __init__(self, envs):
        self.x = torch.zeros(envs, 1)

    def read(self):
        return self.x


def carts(sensor):
    class Carts(ms.Env):
        layout = ms.Layout(envs=4, horizon=4).group("a", 3, observe=ms.Real(1), act=ms.Real(1))

        def __init__(self, **options):
            super().__init__(**options)
            self.carts = [Cart(self.batch_size[0]) for _ in range(self.shape_of("a")[1])]
            self.sensors = list(map(sensor, self.carts))

        def seen(self):
            return torch.stack([sensor() for sensor in self.sensors], 1)

        def _reset(self, tensordict, **options):
            for cart in self.carts:
                cart.x = torch.rand_like(cart.x).where(self.reset_mask(tensordict)[:, None], cart.x)
            return self.pack(self.seen())

        def _step(self, tensordict):
            for i, cart in enumerate(self.carts):
                cart.x = cart.x + tensordict["a", "action"][:, i]
            return self.pack(self.seen(), reward=-self.seen().abs())

    return Carts


@pytest.mark.parametrize(
    "sensor",
    [
        lambda cart: lambda: cart.x,
        lambda cart: lambda own=cart: own.x,
        lambda cart: cart.read,
        lambda cart: partial(Cart.read, cart),
    ],
)
def test_functions_that_hold_their_agent_leave_the_agents_alike(sensor):
    assert alike(carts(sensor)).holds


def test_a_fixed_agent_in_a_comparison_is_found_at_its_line():
    class Crowded(boats.Boats):
        def pay(self, boat):
            return -sum(
                abs(boat.place - x.place) + x.place for x in self.boats if x is not self.boats[0]
            )

    fact = alike(Crowded)
    assert fact.holds is False and "self.boats[0]" in linecache.getline(*fact.location)


def test_a_generator_that_a_step_seeds_leaves_alike_untried():
    assert alike(tracks.Rounds).holds is None


def test_buffers_of_unlike_shapes_are_never_exchanged():
    widths = set()

    class Engine(tracks.Ring):
        def begin(self, seed):
            self.buffers = [{0: np.zeros(50)}, {0: np.zeros(3)}]

        def move(self, actions):
            super().move(actions)
            widths.add(len(self.buffers[0][0]))
            for buffer in self.buffers:
                buffer[0][:] = sum(self.at.values())

    alike(partial(Engine, 2))
    assert widths == {50}


def test_the_state_beside_a_handle_of_a_c_library_is_never_changed():
    class Engine(tracks.Ring):
        def begin(self, seed):
            self.game = ctypes.c_void_p()

    fact = alike(Engine)
    assert fact.holds is None and "game belongs to a C library" in fact.message
