"""`record`, and `compare` with what it wrote."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from games import Counter, Drift

import marlspec as ms
from marlspec.cli import main
from marlspec.compare import recording
from marlspec.examples import Foraging
from marlspec.testing import EnvTests

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Gusty(Drift):
    gust = 0.1

    def move(self, x, push):
        return x + 0.1 * push + self.gust * torch.randn_like(x)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    paths = {}

    def path_of(env):
        if env not in paths:
            paths[env] = tmp_path_factory.mktemp("plays") / "my game.npz"
            ms.record(env, paths[env], seconds=0.5)
        return paths[env]

    return path_of


def codes(report):
    return [problem.code for problem in report.problems]


class TestForaging(EnvTests):
    """The file has format 1, and must open in every later release."""

    env, recording, only = Foraging, "../fixtures/foraging.npz", ("rules",)


def test_a_changed_game_differs_and_the_hint_says_how_to_record_again():
    report = ms.compare(Foraging, FIXTURES / "foraging.npz", kwargs={"penalty": 0.01})
    assert codes(report) == ["differs"] and "marlspec record TARGET" in report.errors[0].hint


def test_a_recording_holds_the_game_and_not_the_order_of_its_draws(saved):
    class Redrawn(Gusty):
        def move(self, x, push):
            torch.rand(3)
            return super().move(x, push)

    assert ms.compare(Redrawn, saved(Gusty), kwargs={"envs": 9}).problems == []
    assert codes(ms.compare(type("Wild", (Gusty,), {"gust": 0.2}), saved(Gusty))) == ["differs"]


def test_other_starts_differ(saved):
    class Spread(Gusty):
        def initial(self):
            return {"x": 1.3 * super().initial()["x"]}

    assert codes(ms.compare(Spread, saved(Gusty))) == ["starts_differ"]


def test_a_state_of_another_form_is_compared_by_its_seeded_plays(saved):
    class Counting(Gusty):
        def initial(self):
            return super().initial() | {"n": torch.zeros(self.batch_size)}

        def transition(self, state, action):
            step = super().transition(state, action)
            return step._replace(state=step.state | {"n": state["n"] + 1})

    report = ms.compare(Counting, saved(Gusty))
    assert report.errors == [] and "steps from their states" in report.skipped
    assert codes(ms.compare(type("Wild", (Counting,), {"gust": 0.2}), saved(Gusty))) == ["differs"]


def test_an_env_that_keeps_its_own_state(saved):
    class Forgetful(Counter):
        def _reset(self, tensordict, **options):
            return self.pack({"team": self.total})

    assert ms.compare(Counter, saved(Counter)).problems == []
    (problem,) = ms.compare(Forgetful, saved(Counter)).errors
    assert problem.key == ("team", "observation") and "at a start" in problem.context


def test_a_pettingzoo_env(saved):
    miners = pytest.importorskip("miners")
    assert ms.compare(miners.Original, saved(miners.Original)).errors == []
    report = ms.compare(miners.Original, saved(miners.Original), kwargs={"noise": 0.1})
    assert [problem.key for problem in report.errors] == [("miner", "reward")]


def test_an_env_that_never_repeats_is_refused(tmp_path):
    class Unseeded(Counter):
        def _step(self, tensordict):
            self.total += np.random.default_rng().random()
            return super()._step(tensordict)

    with pytest.raises(ms.SpecError, match="does not repeat"):
        ms.record(Unseeded, tmp_path / "x.npz", seconds=0.2)
    assert list(tmp_path.iterdir()) == []


def test_a_fact_that_held_must_still_hold(saved, tmp_path):
    held = recording.read(saved(Gusty))
    held.facts[:] = ["deterministic"]
    recording.write(held, path := tmp_path / "facts.npz")
    assert "facts" in ms.compare(Gusty, path).skipped
    assert codes(ms.compare(Gusty, path, seconds=60)) == ["broken_promise"]


def test_another_layout_is_refused(saved):
    with pytest.raises(ms.SpecError, match=r"team.observation is float32\[3, 2\].*float32\[4, 2\]"):
        ms.compare(Gusty, saved(Gusty), kwargs={"team": 4})


def with_header(source, path, **changes):
    arrays = dict(np.load(source))
    header = json.loads(arrays["header"].tobytes()) | changes
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 255]) + content[middle + 1 :]


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda old, new: None, "does not exist"),
        (lambda old, new: new.write_bytes(b""), "damaged"),
        (lambda old, new: new.write_bytes(flipped(old.read_bytes())), "damaged"),
        (lambda old, new: new.write_bytes(old.read_bytes().replace(b"\n", b"\r\n")), "binary"),
        (lambda old, new: new.write_text("version https://git-lfs.github.com/spec/v1"), "lfs pull"),
        (lambda old, new: np.savez(new, weights=np.ones(3)), "no recording"),
        (lambda old, new: np.savez(new, header=np.array([{}])), "no recording"),
        (lambda old, new: with_header(old, new, format=3), "upgrade marlspec"),
        (lambda old, new: with_header(old, new, arrays=[]), "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(spoil, text, tmp_path):
    spoil(FIXTURES / "foraging.npz", path := tmp_path / "bad.npz")
    with pytest.raises(ms.SpecError, match=text) as caught:
        ms.compare(Foraging, path)
    assert caught.value.problems[0].code == "bad_file" and "bad.npz" in str(caught.value)


def test_a_file_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 1000)
    with zipfile.ZipFile(path := tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.npy", bytes(2000))
    with pytest.raises(ms.SpecError, match="over 1,000 bytes"):
        ms.compare(Drift, path)


def test_the_commands(tmp_path, capsys):
    path, swarm = str(tmp_path / "swarm.npz"), "marlspec.examples:Swarm"
    assert main(["record", swarm, path, "--seconds", "0.3", "--arg", "horizon=1"]) == 0
    assert main(["compare", swarm, path, "--arg", "horizon=1"]) == 0
    assert "compared: agents.reward" in capsys.readouterr().out
    assert main(["compare", swarm, path, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["problems"][0]["key"] == ["truncated"]
    assert main(["compare", swarm, path + "x"]) == 2
    assert main(["compare", "marlspec.examples:VmapSwarm", swarm]) == 0


def test_hooks_with_a_setting_for_each_env_are_recorded_by_seed(saved):
    class Uneven(Drift):
        def __init__(self):
            super().__init__()
            self.speeds = torch.arange(4.0).view(4, 1, 1)

        def move(self, x, push):
            return x + self.speeds * push

    assert recording.read(saved(Uneven)).steps is None
    assert ms.compare(Uneven, saved(Uneven)).problems == []
