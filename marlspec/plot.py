"""A rollout drawn per agent and feature, against its bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from marlspec._extras import require
from marlspec.layout.habits import refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, bad_argument, did_you_mean, dotted
from marlspec.sequences.padding import pad_rollout

__all__ = ["plot_rollout"]
MAX_AGENTS = 10


def plot_rollout(
    data: TensorDictBase,
    layout: Layout,
    env: int = 0,
    keys: Sequence[Key | str] | None = None,
    elements: int = 4,
) -> Any:
    """A Matplotlib figure of one env: a row for each key, and a line for each agent.

    It shows each key's first `elements` and first ten agents. Dashes are bounds, and dotted
    upright lines are the ends of episodes.

    Args:
        data: What `env.rollout` returned.
        layout: The env's layout.
        env: The index of the env to draw.
        keys: The keys to draw; by default, all observations, actions and rewards.
        elements: The most elements of each key to draw.

    Returns:
        The figure.

    Raises:
        SpecError: If a key is not in the layout, or the env is not in the rollout.
    """
    refuse_habits(layout, "plot_rollout", "unlike")
    shown = ("observation", "action", "reward")
    leaves = [leaf for leaf in layout.tensors.values() if leaf.kind in shown]
    if keys is not None:
        known = {dotted(key): leaf for key, leaf in layout.tensors.items()}
        names = [key if isinstance(key, str) else dotted(key) for key in keys]
        for name in set(names) - known.keys():
            raise bad_argument(f"there is no key {name!r}", did_you_mean(name, known))
        leaves = [known[name] for name in names]
    count = data.shape[:-1].numel()
    if not (data.ndim and -count <= env < count and "next" in data.keys()):
        message = f"there is no env {env} in a rollout of shape {list(data.shape)}"
        raise bad_argument(message, "pass what env.rollout() returned")
    steps = pad_rollout(data).reshape(-1, data.shape[-1])[env].detach().cpu()
    ends = layout.endings.ended(steps["next"]).flatten().nonzero().flatten().tolist()
    figure = require("matplotlib.pyplot", "plot").figure(
        figsize=(3 * elements, 2 * len(leaves)), layout="constrained"
    )
    grid = figure.subplots(len(leaves), elements, sharex=True, squeeze=False)
    for row, leaf in zip(grid, leaves):
        _draw(row, leaf, steps, layout.group_map.get(leaf.group or "", [""]), ends)
    return figure


def _draw(
    row: Sequence[Any], leaf: Leaf, steps: TensorDictBase, agents: Sequence[str], ends: list[int]
) -> None:
    value = (steps["next"] if leaf.kind == "reward" else steps)[leaf.key]
    low, high = (
        None
        if b is None
        else b.expand(value.shape).reshape(len(steps), len(agents), -1)[0].double()
        for b in (leaf.low, leaf.high)
    )
    series = value.reshape(len(steps), len(agents), -1).double()[:, :MAX_AGENTS]
    for i, axes in enumerate(row):
        if i >= series.shape[-1]:
            axes.set_visible(False)
            continue
        lines = axes.plot(
            series[..., i], linewidth=1, drawstyle="steps-mid" if leaf.n else "default"
        )
        for bound in (b[:MAX_AGENTS, i].unique() for b in (low, high) if b is not None):
            for level in bound[torch.isfinite(bound)].tolist():
                axes.axhline(level, color="grey", linestyle="--", linewidth=1)
        for end in ends:
            axes.axvline(end + 0.5, color="grey", linestyle=":", linewidth=1)
        index = f"[{i}] of {series.shape[-1]}" if series.shape[-1] > 1 else ""
        axes.set_title(f"{dotted(leaf.key)}{index}", fontsize=9, parse_math=False)
        axes.tick_params(labelbottom=True, labelsize=8)
        if leaf.group and not i:
            for text in axes.legend(lines, agents[:MAX_AGENTS], fontsize=6).get_texts():
                text.set_parse_math(False)
