"""What a `state_dict` holds of the attributes that a subclass sets."""

import dataclasses
import enum
import io
import itertools
import random
import re
import threading
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from games import SEEN, Counter, Drift, push
from tensordict import TensorDict

import marlspec as ms


def through_a_file(env):
    torch.save(env.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Stage(enum.Enum):
    EASY, HARD = 1, 2


@dataclasses.dataclass
class Tank:
    level: np.ndarray
    owner: object = None


class Plant(ms.Env):
    """Its game is spread over every kind of attribute, and none is a buffer."""

    layout = Counter.layout

    def __init__(self, gain=1.0, **options):
        super().__init__(**options)
        self.gain, self.stage, self.offset = gain, Stage.EASY, random.random()
        self.tanks = [Tank(np.zeros(3), self), Tank(np.ones(3), self)]
        self.grid = np.zeros((3, 2))
        self.column = self.grid[:, 0]
        self.rng, self.dice = np.random.default_rng(), random.Random()
        self.recent, self.config = deque([0.0], maxlen=2), SimpleNamespace(steps=np.int64(0))

    def seen(self):
        levels = np.stack([tank.level for tank in self.tanks], -1) + self.grid
        extra = sum(self.recent) + self.config.steps + self.stage.value + self.offset
        return torch.tensor(levels + extra, dtype=torch.float32)[..., None] + self.data["x"]

    def _reset(self, tensordict, **options):
        self.data = TensorDict(x=torch.rand(3, 2, 1), batch_size=[3])
        return self.pack(self.seen())

    def _step(self, tensordict):
        self.tanks[0].level = self.tanks[0].level + self.gain * self.rng.random(3)
        self.column += 1
        self.recent.append(self.dice.random())
        self.config.steps += 1
        self.stage = Stage.HARD
        return self.pack(self.seen(), reward=self.seen())


def steps(env, count=3):
    return torch.stack([env.step(push(env))["next"][SEEN] for _ in range(count)])


@pytest.mark.parametrize("is_used", [False, True])
def test_an_env_goes_on_as_the_saved_one(is_used):
    env, resumed = Plant(), Plant()
    env.rollout(1)
    if is_used:
        resumed.rollout(4)
    resumed.load_state_dict(through_a_file(env))
    assert steps(resumed).equal(steps(env))
    assert resumed.tanks[0].owner is resumed


def test_a_new_setting_is_used_unless_play_had_changed_it():
    env, resumed = Plant(gain=1.0), Plant(gain=2.0)
    resumed.load_state_dict(env.state_dict())
    assert resumed.gain == 2
    env.gain = 5.0
    resumed.load_state_dict(env.state_dict())
    assert resumed.gain == 5


def test_loading_goes_back_to_the_classs_value():
    class Scaled(Drift):
        scale = 1

    saved = (env := Scaled()).state_dict()
    env.scale = 10
    env.load_state_dict(saved)
    assert env.scale == 1


class Handled(Counter):
    def __init__(self, **options):
        super().__init__(**options)
        self.simulator = threading.Lock()  # which cannot be read


def test_an_env_whose_simulator_was_not_saved_needs_a_reset():
    (env := Handled()).rollout(2)
    (resumed := Handled()).load_state_dict(through_a_file(env))
    for step in (resumed.step, resumed.step_and_maybe_reset):
        with pytest.raises(ms.SpecError, match=r"does not hold Handled\.simulator"):
            step(push(resumed))
    assert resumed.rollout(2).shape == (3, 2)


def test_one_that_saves_it_itself_does_not():
    class Saving(Handled):
        def set_extra_state(self, saved):
            super().set_extra_state(saved)

    (env := Saving()).rollout(2)
    (resumed := Saving()).load_state_dict(env.state_dict())
    assert steps(resumed).equal(steps(env))


@pytest.mark.parametrize(("cls", "goes_on"), [(Counter, True), (Drift, True), (Plant, False)])
def test_format_2_goes_on_only_if_it_held_the_game(cls, goes_on):
    (env := cls()).rollout(2)
    saved = through_a_file(env)
    extra = saved["_extra_state"]
    del extra["attributes"], extra["lacks"]
    extra["format"] = 2
    (resumed := cls()).load_state_dict(saved)
    if goes_on:
        assert steps(resumed).equal(steps(env))
    else:
        with pytest.raises(ms.SpecError, match="reset"):
            steps(resumed)


def test_a_changed_object_that_cannot_be_built_is_refused_and_changes_nothing():
    env, resumed = Drift(), Drift()
    env.level, env.shaping = 3, torch.tanh
    with pytest.raises(ms.SpecError, match=r"self\.shaping"):
        resumed.load_state_dict(env.state_dict())
    assert not hasattr(resumed, "level")
    resumed.shaping = torch.tanh
    resumed.load_state_dict(env.state_dict())
    assert resumed.level == 3


def test_a_state_dict_with_nothing_of_the_env_is_refused():
    with pytest.raises(RuntimeError, match="Missing key"):
        Drift().load_state_dict({})


@dataclasses.dataclass(slots=True)
class Config:
    level: int = 0
    out: str = "first"


class Opponent(torch.nn.Module):
    noise = 0.0


class Taught(Drift):
    def __init__(self, config, shared, **options):
        super().__init__(**options)
        self.config, self.shared, self.opponent, self.log = config, shared, Opponent(), []


def test_only_what_has_changed_is_restored_and_what_is_shared_stays_so():
    env = Taught(Config(), {"level": 0})
    env.config.level = env.shared["level"] = env.opponent.noise = 2
    env.log.append(Config(7))
    env.rng, env.folder, env.names = np.random.default_rng(0), Path("a"), np.array(["x", "y"])
    resumed = Taught(config := Config(out="second"), shared := {"level": 0})
    resumed.load_state_dict(through_a_file(env))
    assert (config, shared) == (Config(2, "second"), {"level": 2})
    assert resumed.shared is shared and resumed.opponent.noise == 2 and resumed.log == [Config(7)]
    assert (resumed.rng.random(), resumed.folder) == (env.rng.random(), Path("a"))
    assert resumed.names.tolist() == ["x", "y"]


@pytest.mark.parametrize(
    "change", [lambda x: next(x.days), lambda x: setattr(x, "pay", partial(max, 5))]
)
def test_a_change_that_cannot_be_restored_is_refused(change):
    class Counting(Drift):
        def __init__(self, **options):
            super().__init__(**options)
            self.days, self.pay = itertools.count(), partial(max, 1)

    change(env := Counting())
    with pytest.raises(ms.SpecError, match="had changed"):
        Counting().load_state_dict(env.state_dict())


def test_constants_stop_no_env():
    class Labelled(Counter):
        def __init__(self, **options):
            super().__init__(**options)
            self.own, self.pattern = self.layout.keys("team"), re.compile("a+")

    (env := Labelled()).rollout(2)
    (resumed := Labelled()).load_state_dict(env.state_dict())
    assert steps(resumed).equal(steps(env))


@dataclasses.dataclass(frozen=True)
class Card:
    rank: int


@dataclasses.dataclass
class Tile:
    rank: int


CARDS, TILES = [Card(rank) for rank in range(6)], [Tile(rank) for rank in range(6)]


class Table(Counter):
    """Its lists share their items with each other, and with the module's."""

    def __init__(self, **options):
        super().__init__(**options)
        self.cards, self.deck, self.tiles, self.seen = list(CARDS), [], list(TILES), set()
        self.hands = [[], []]
        self.hand = self.hands[0]

    def deal(self, seed):
        self.deck, self.tiles = (random.Random(seed).sample(x, 4) for x in (self.cards, TILES))
        self.hand.append(self.deck[0])
        self.seen.add(self.deck[1])


@pytest.mark.parametrize("deals", [0, 1])
def test_a_shuffled_deck_comes_back_and_the_modules_cards_stay(deals):
    saved, env = Table(), Table()
    saved.deal(0)
    for _ in range(deals):
        env.deal(1)
    env.load_state_dict(through_a_file(saved))
    for name in ("cards", "deck", "tiles", "seen", "hands"):
        assert getattr(env, name) == getattr(saved, name)
    assert env.hand is env.hands[0]
    assert [x.rank for x in CARDS + TILES] == [*range(6)] * 2
