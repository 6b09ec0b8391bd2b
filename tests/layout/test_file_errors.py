"""Layout files as people type them."""

import json

import pytest

import marlspec as ms
from marlspec.compare.layouts import compare
from marlspec.layout import files, resolve

START = "format: 1\nenvs: 2\ngroups:\n  team:\n    agents: 3\n    observe:\n"
PRICE = "      price: {type: real, shape: 3}\n"


def refusal_of(folder, text, name="layout.yaml"):
    (folder / name).write_text(text, "utf-8")
    with pytest.raises(ms.SpecError) as caught:
        ms.Layout.load(folder / name)
    return caught.value.problems[0]


@pytest.mark.parametrize("before", ["", PRICE])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("date:", "got nothing"),
        ("date: integer", "{type: integer, shape: 1}"),
        ("date: [1, 2]", "expected a feature"),
        ("date: {shape: 1}", "type: this key is missing"),
        ("date: {type: float32, shape: 1}", "did you mean 'real'"),
        ("date: {type: Discrete, n: 3}", "did you mean 'choice'"),
    ],
)
def test_the_mistyped_feature_is_blamed(tmp_path, before, line, words):
    problem = refusal_of(tmp_path, f"{START}{before}      {line}\n")
    assert "date" in problem.key and problem.location[1] == 7 + bool(before)
    assert words in str(problem)


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("# nothing yet\n", "a.yaml", "is empty"),
        ("\n", "a.json", "is empty"),
        ('format: "1"\nenvs: 2', "a.yaml", "without quotes"),
        ("%YAML 1.3\n---\nformat: 1\nenvs: 2", "a.yaml", "YAML version 1.3"),
        ("format:\N{NO-BREAK SPACE}1\nenvs: 2", "a.yaml", "no-break spaces"),
        (START + PRICE.replace("3", "asset"), "a.yaml", "a.yaml:4"),
        ("%YAML 2.0\n---\nformat: 1\nenvs: 2", "a.yaml", "YAML version 2.0"),
    ],
)
def test_the_cause_is_named(tmp_path, text, name, words):
    assert words in str(refusal_of(tmp_path, text, name))


@pytest.mark.parametrize("text", ["a: [" + "1," * 600_000 + "]", "- 1\n" * 510_000], ids=len)
def test_too_many_values_are_refused_unparsed(tmp_path, monkeypatch, text):
    monkeypatch.delattr(files.YAML, "compose")
    assert "500,000 values" in refusal_of(tmp_path, text).message


def test_commas_in_comments_are_no_values(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_VALUES", 50)
    (tmp_path / "a.yaml").write_text(f"# {',' * 99}\n{START}{PRICE}")
    assert ms.Layout.load(tmp_path / "a.yaml").groups == {"team": 3}


def test_reordered_features_break_a_policy():
    seen = {"position": ms.Real(2), "health": ms.Real(1)}
    old = ms.Layout(2).group("team", 3, observe=seen, act=ms.Choice(3), info=seen)
    new = ms.Layout.from_dict(json.loads(json.dumps(old.to_dict(), sort_keys=True)))
    (problem,) = compare(old, new, "").errors
    assert (problem.expected, problem.got) == ("position, health", "health, position")


def test_each_group_is_resolved_once_and_as_if_all_at_once(monkeypatch):
    calls, leaves_of = [], resolve._leaves_of
    monkeypatch.setattr(resolve, "_leaves_of", lambda *a: calls.append(a) or leaves_of(*a))
    layout = ms.Layout(2).shared({"state": ms.Real("k=3")})
    calls.clear()
    for i in range(20):
        layout = layout.group(f"g{i}", 2, observe=ms.Real("k g0"), act=None, mortal=True)
    assert len(calls) == 20 * 3  # an observation, a reward and alive
    assert [(k, str(x)) for k, x in layout.leaves.items()] == [
        (k, str(x)) for k, x in layout.resize().leaves.items()
    ]
