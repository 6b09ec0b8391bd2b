import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from strategies import layouts

import marlspec as ms
from marlspec.compare.layouts import compare

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1.yaml"
TEXT = FIXTURE.read_text(encoding="utf-8")
STORED = (
    ms.Layout(2, horizon=200)
    .group(
        "traders",
        5,
        observe={
            "prices": ms.Real("asset=3", 1e-3, [2.5, 4, math.inf], history=2),
            "date": ms.Integer(1, low=0, dtype=torch.int32),
        },
        act=ms.Choice(3, "asset"),
    )
    .group(
        "no",
        ["north", "süd"],
        observe=ms.Real("traders time<=4"),
        act=ms.Choice([4, 2], masked=True, one_hot=True),
        reward=None,
        mortal=True,
    )
    .shared({"state": ms.Real(65)}, {"open": ms.Flag(1)}, ms.Real(1))
)


def load(folder, content, suffix=".yaml"):
    path = folder / f"layout{suffix}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ms.Layout.load(path)


def test_format_1_opens():
    assert ms.Layout.load(FIXTURE) == STORED


@pytest.mark.parametrize("suffix", [".yaml", ".json"])
@given(layout=layouts())
def test_generated_layouts_survive_a_round_trip(tmp_path, suffix, layout):
    layout.save(path := tmp_path / f"layout{suffix}")
    assert ms.Layout.load(path) == layout


@pytest.mark.parametrize("suffix", [".yml", ".json"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_awkward_names_and_bounds_survive(tmp_path, suffix, dtype):
    low = torch.randn(50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    low[:2] = torch.tensor([-math.inf, 7.038531e-26], dtype=torch.float64)
    seen = {"type": ms.Real(50, low, dtype=dtype), "1": {"null": ms.Integer((), 0, 2**63 - 2)}}
    layout = ms.Layout((2, 3)).group("true", ["a: b", "#"], observe=seen, act=None, info=ms.Flag(1))
    layout.save(path := tmp_path / f"layout{suffix}")
    assert ms.Layout.load(path) == layout


@pytest.mark.parametrize(
    ("suffix", "text"), [(".yaml", TEXT), (".json", json.dumps(STORED.to_dict(), indent="\t"))]
)
def test_a_bom_and_crlf_read_as_meant(tmp_path, suffix, text):
    assert load(tmp_path, "\ufeff" + text.replace("\n", "\r\n"), suffix) == STORED


@pytest.mark.parametrize(
    ("old", "new", "message", "line"),
    [
        ("mortal:", "mortl:", "did you mean 'mortal'", 17),
        ("horizon: 200", "envs: 3", "duplicate key", 4),
        ("type: integer", "type: int", "there is no type 'int'", 10),
        ("low: 0,", "low: 5, high: 1,", "crossed", 10),
        ("int32", "int31", "did you mean 'int32'", 10),
        ("agents: 5", "agents: 0", "at least 1", 6),
        ("format: 1", "format: 2", "upgrade marlspec", 2),
        ("  no:", "  7:", "put it in quotes", 12),
        ("    agents: 5", "\tagents: 5", "indent with spaces", 7),
        ("envs: 2", "envs: !!python/object/apply:os.getpid []", "constructor", 3),
    ],
)
def test_an_error_gives_its_place(tmp_path, old, new, message, line):
    with pytest.raises(ms.SpecError, match=message) as caught:
        load(tmp_path, TEXT.replace(old, new))
    assert caught.value.problems[0].location == (str(tmp_path / "layout.yaml"), line)


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        ("", ".yaml", "is empty"),
        (TEXT.encode("utf-16"), ".yaml", "not UTF-8"),
        (BOMB, ".yaml", "more than 500,000 values"),
        ("a: &a [*a]", ".yaml", "nests deeper"),
        ("[" * 5000, ".yaml", "nests deeper"),
        ("[" * 5000 + "]" * 5000, ".json", "nests deeper"),
        (" " * 3_000_000, ".yaml", "past the limit"),
        ('{"envs": 1, "envs": 2}', ".json", "duplicate key 'envs'"),
        ('{"envs": 1,}', ".json", "cannot read"),
        (TEXT, ".txt", "name it .yaml"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, suffix, message):
    with pytest.raises(ms.SpecError, match=message):
        load(tmp_path, content, suffix)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path):
    STORED.save(path := tmp_path / "layout.json")
    bounds = torch.arange(10**17, 10**17 + 80_000)
    with pytest.raises(ms.SpecError, match="past the limit"):
        ms.Layout(1).shared(ms.Integer(80_000, bounds)).save(path)
    assert ms.Layout.load(path) == STORED and list(tmp_path.iterdir()) == [path]


def test_a_hydra_config_works():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create(
        {"count": 2, "env": STORED.to_dict() | {"envs": "${count}"}}
    )
    assert ms.Layout.from_dict(config.env) == STORED


def team(agents=2, **features):
    usual = {"observe": {"x": ms.Real(3, 0, 1)}, "act": ms.Real(2, -1, 1)}
    return ms.Layout(4).group("team", agents, **(usual | features))


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        (team(), []),
        (team().resize(envs=9), [False]),
        (team(3), [True]),
        (team(["a", "b"]), [False]),
        (team(observe={"x": ms.Real(4, 0, 1)}), [True]),
        (team(observe={"x": ms.Real(3, 0, 2)}), [False]),
        (team(observe={"y": ms.Real(3, 0, 1)}), [True, False]),
        (team(act=ms.Real(2, 0, 1)), [True]),
        (team(act=ms.Real(2, -2, 2)), [False]),
        (team(act=ms.Choice(2)), [True]),
        (team(info=ms.Real(1)), [False]),
    ],
)
def test_a_diff_says_what_breaks_a_policy(new, breaks):
    assert [p.code == "breaking_change" for p in compare(team(), new, "").problems] == breaks
