"""Code in a hint, applied to the wrong tensor, gives the declared one."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import marlspec as ms
from marlspec.layout.validation.forms import form_problem

CALL = r"(?:\.(?:transpose|movedim|unsqueeze|squeeze|expand)\([-\d, ]+\))+"


def observed(envs, agents, feature):
    layout = ms.Layout(envs).group("team", agents, observe=feature, act=ms.Choice(2))
    return layout.leaves["team", "observation"]


def mistakes(meant):
    """Each wrong tensor, with the tensor that its author had in mind."""
    for i, j in itertools.permutations(range(meant.ndim), 2):
        yield meant.movedim(i, j), meant
        yield meant.transpose(i, j), meant
    for i in range(meant.ndim + 1):
        yield meant.unsqueeze(i), meant
    yield meant[0], meant[:1].expand_as(meant)
    yield meant[:, 0], meant[:, :1].expand_as(meant)
    yield meant[0, 0], meant[:1, :1].expand_as(meant)


def fixes(leaf, wrong):
    problem = form_problem(leaf, wrong)
    calls = re.findall(CALL, problem.hint) if problem else []
    return [eval(f"wrong{call}", {"wrong": wrong}) for call in calls]


@given(st.lists(st.integers(2, 7), min_size=3, max_size=5, unique=True), st.booleans())
def test_at_distinct_sizes_the_one_fix_is_right(sizes, trailing_one):
    sizes = sizes + [1] * trailing_one
    leaf = observed(*sizes[:2], ms.Real(sizes[2:]))
    numbered = torch.arange(float(leaf.shape.numel())).view(sizes)
    for wrong, meant in mistakes(numbered):
        first, *_ = fixes(leaf, wrong)
        assert torch.equal(first, meant)


@given(st.lists(st.integers(2, 4), min_size=3, max_size=5))
def test_at_equal_sizes_a_reordering_is_among_the_fixes(sizes):
    leaf = observed(*sizes[:2], ms.Real(sizes[2:]))
    meant = torch.arange(float(leaf.shape.numel())).view(sizes)
    for i, j in itertools.permutations(range(meant.ndim), 2):
        for wrong in (meant.movedim(i, j), meant.transpose(i, j)):
            assert wrong.shape == meant.shape or any(map(meant.equal, fixes(leaf, wrong)))


def test_a_channels_last_image_keeps_its_height_and_width():
    leaf = observed(2, 4, ms.Real("3 8 8"))
    meant = torch.arange(float(leaf.shape.numel())).view(leaf.shape)
    assert torch.equal(fixes(leaf, meant.movedim(2, -1))[0], meant)


@pytest.mark.parametrize("n", [5, [2, 5]])
@pytest.mark.parametrize("one_hot", [False, True])
def test_a_change_of_encoding_keeps_the_choices(n, one_hot):
    leaf, other = (observed(3, 4, ms.Choice(n, one_hot=flag)) for flag in (one_hot, not one_hot))
    index = torch.randint(2, (other if one_hot else leaf).shape)  # the last options never occur
    wrong = other.encode(index)
    code = form_problem(leaf, wrong).hint.removeprefix("use ").split(";")[0]
    fixed = eval("x" * code.startswith(".") + code, {"x": wrong, "torch": torch})
    assert torch.equal(fixed.to(leaf.dtype), leaf.encode(index))


def test_common_slips_are_told_their_fix():
    from marlspec.examples import PredatorPrey

    with pytest.raises(ms.SpecError, match="set_seed"):
        PredatorPrey(envs=2).reset(seed=0)
    with pytest.raises(ms.SpecError, match="predators=5"):
        PredatorPrey.layout.resize(agents=5)
    with pytest.raises(ms.SpecError, match=r"one tuple: \(84, 84, 3\)"):
        ms.Integer(84, 84, 3)
