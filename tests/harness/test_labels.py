"""Each rule for labels, on expressions that keep the envs apart and on those that mix them."""

import copy
import linecache

import numpy as np
import pytest
import torch
from torch.nn import functional

from marlspec.harness.labels.tracker import Tracker

ENVS = 7
ROWS = torch.arange(ENVS)


def followed(function):
    """The tracker, and the labels of other envs in `function(x)` for an `[env, 3, 4]` input."""
    x = torch.rand(ENVS, 3, 4, generator=torch.Generator().manual_seed(0))
    tracker = Tracker(torch.Size([ENVS]))
    tracker.store.label_rows(x)
    with tracker.following():
        result = function(x)
    labels = tracker.store.of(result)
    return tracker, labels, labels[tracker.store.foreign(labels) != 0]


def written(target, index, value):
    target = target.clone()
    target[index] = value
    return target


def pick(x):
    return x.argmax(-1, keepdim=True)


APART = [
    lambda x: x.transpose(0, 1).contiguous().sum(0),
    lambda x: torch.stack([x[i] * 2 for i in range(ENVS)]),
    lambda x: torch.cat([x, x.flip(1).roll(1, 2)], -1).sort(-1).values.cumsum(1),
    lambda x: functional.pad(x, (1, 1), value=3).tril().repeat(1, 2, 1),
    lambda x: x.gather(-1, pick(x)) + x.topk(2).values + x.median(-1, keepdim=True).values,
    lambda x: torch.zeros(ENVS, 3, 4).scatter_add(-1, pick(x), x),
    lambda x: x[ROWS, pick(x)[:, 0, 0] % 3],
    lambda x: x[ROWS[:, None], :, pick(x)[..., 0]],
    lambda x: written(x, (ROWS, pick(x)[:, 0, 0] % 3), 0),
    lambda x: written(x, x > 0.5, 0),
    lambda x: torch.zeros(ENVS, 4).index_add(0, ROWS.repeat_interleave(3), x.flatten(0, 1)),
    lambda x: torch.eye(4)[pick(x)] + functional.one_hot(pick(x), 4),
    lambda x: functional.embedding(pick(x), torch.ones(4, 2)),
    lambda x: torch.cdist(x, x) @ x @ torch.ones(4, 2),
    lambda x: torch.einsum("eaf,ebf->eab", x, x).softmax(-1),
    lambda x: functional.layer_norm(x, (4,)) + functional.normalize(x, dim=-1),
    lambda x: functional.max_pool2d(functional.conv2d(x[:, None], torch.ones(2, 1, 2, 2)), 2),
    lambda x: functional.unfold(x[:, None], 2),
    lambda x: torch.linalg.inv(x @ x.mT + torch.eye(3)),
    lambda x: torch.diag_embed(torch.linalg.cross(x[..., :3], x[..., 1:])),
    lambda x: torch.bucketize(x, torch.tensor([0.5])) + torch.searchsorted(x.sort().values, x),
    lambda x: torch.vmap(
        lambda one: one[one[:, 0].argmax()[None]] + torch.rand(4), randomness="different"
    )(x),
    lambda x: torch.distributions.Categorical(x).sample() + torch.normal(x, 1)[..., 0],
    lambda x: torch.add(x, 1, out=x.mean(0).expand_as(x).clone()),
    lambda x: x.mean(0).expand_as(x).clone().copy_(x) + torch.zeros_like(x.mean(0)),
    lambda x: torch.cond(torch.tensor(True), torch.sin, torch.cos, (x,)),
    torch.inference_mode()(lambda x: functional.pad(x.mT.reshape(ENVS, -1), (1, 1)).double()),
    lambda x: (
        copy.deepcopy(x)
        + torch.view_as_real(torch.view_as_complex(x.view(-1, 6, 2)) * 1j).view_as(x)
    ),
    # A constant that keeps only each env's own part of a table of all envs.
    lambda x: ((x[:, None] - x[None]) * torch.eye(ENVS)[..., None, None]).sum(1),
    lambda x: torch.eye(ENVS) @ x.flatten(1),
    lambda x: torch.where((ROWS == 2)[:, None, None], x[2], x),
    lambda x: x + 0 * x.mean(),
]


@pytest.mark.parametrize("function", APART)
def test_envs_that_keep_apart_are_proved_to(function):
    tracker, labels, foreign = followed(function)
    assert not foreign.size and tracker.doubts == {}
    assert (labels & tracker.store.own(labels.ndim)).reshape(ENVS, -1).any(1).all()


MIXING = [
    lambda x: (x > 9) * x.mean(),
    lambda x: torch.where(x > 9, x.amax(0), x),
    lambda x: torch.where(torch.rand(ENVS, 1, 1) > 9, x.amax(0), x),
    lambda x: written(x, x > 9, x.sum()),
    lambda x: x.roll(1, 0),
    lambda x: (x > 9) * copy.deepcopy(x).mean(),
    lambda x: x.transpose(0, 1).reshape(ENVS, 3, 4),
    lambda x: x[0].expand(ENVS, 3, 4),
    lambda x: x.sort(0).values,
    lambda x: x.cumsum(0),
    lambda x: x[..., 0, 0] * x[..., 0, :1],
    lambda x: x.gather(-1, x.sum(0, keepdim=True).argmax(-1, keepdim=True).expand(ENVS, 3, 1)),
    lambda x: x[(ROWS + 1) % ENVS],
    lambda x: written(x, 0, x[1]),
    lambda x: torch.ones(ENVS, ENVS) @ x.flatten(1),
    lambda x: torch.cdist(x[:, 0], x[:, 1]),
    lambda x: functional.batch_norm(x, None, None, training=True),
    lambda x: torch.zeros(ENVS, 3, 9).scatter(-1, pick(x), x.mean(0).expand_as(x))[..., 8],
]


@pytest.mark.parametrize("function", MIXING)
def test_mixing_is_found_at_its_line_whatever_the_values(function):
    tracker, _, foreign = followed(function)
    assert foreign.size
    line = linecache.getline(*tracker.line_in(foreign))
    assert tracker.line_in(foreign)[1] == function.__code__.co_firstlineno or "index" in line


UNPROVED = [
    (lambda x: x * x.max().item(), "leaves the tensors"),
    (lambda x: x * max(x[:, 0, 0].tolist()), "leaves the tensors"),
    (lambda x: torch.from_numpy(np.asarray(x)[::-1].copy()), "leaves the tensors"),
    (lambda x: torch.tensor([x[0, 0, 0]] * ENVS), "leaves the tensors"),
    (lambda x: functional.one_hot(pick(x)), "leaves the tensors"),
    (lambda x: x / len(x[x > 0.5]), "shape depends"),
    (lambda x: written(x, x > 0.5, x[x > 0.5]), "shape depends"),
    (lambda x: torch.isin(ROWS, (x[:, 0, 0] > 0.5).nonzero()), "shape depends"),
    (lambda x: x.flatten()[12 * ROWS + pick(x)[:, 0, 0]], "among several envs"),
    (lambda x: (x + ROWS[:, None, None]).flatten().sort().values.view(ENVS, -1), "sort"),
    (lambda x: torch.linalg.eigvalsh(x @ x.mT), "_linalg_eigh"),
    (
        lambda x: torch.while_loop(lambda n: n < 1, lambda n: (n + 1,), (torch.tensor(0),))[0] + x,
        "while_loop",
    ),
]


@pytest.mark.parametrize(("function", "reason"), UNPROVED)
def test_what_the_labels_cannot_follow_is_named_and_raises_no_alarm(function, reason):
    tracker, _, foreign = followed(function)
    assert not foreign.size
    assert any(reason in doubt for doubt in tracker.doubts), tracker.doubts
