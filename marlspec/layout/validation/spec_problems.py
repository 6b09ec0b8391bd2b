"""Faults that show in an env's specs alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sized

import torch
from torchrl.data import Bounded, Composite

from marlspec.layout.entries import POSES_AS_FLAG
from marlspec.layout.leaves import FLAGS
from marlspec.layout.validation.foreign import MASK, EnvSpecs
from marlspec.problems import Problem

_ROOT_NAMES = {"observation": "observation", "action": "action", "reward": "reward", "flag": "done"}


def spec_problems(specs: EnvSpecs) -> Iterator[Problem]:
    if specs.layout is None:  # a layout has said where its groups and its flags are
        yield from _groups(specs)
    yield from _roots(specs)
    yield from _unused_masks(specs)
    yield from _trailing_ones(specs)
    yield from _flags(specs)
    yield from _bounds(specs)
    if ("state",) in specs.inputs and ("state",) not in specs.leaves:
        message = "it is declared in state_spec alone, which describes inputs, not outputs"
        hint = "declare a critic's state in the observation spec"
        yield Problem("state_as_input", message, ("state",), hint, "warning")


def _roots(specs: EnvSpecs) -> Iterator[Problem]:
    for kind, root in specs.roots.items():
        if root.shape != specs.batch_size:
            message = f"the {_ROOT_NAMES[kind]} spec has the shape {list(root.shape)} at its root, "
            message += f"which TorchRL takes for a batch, but the env's is {list(specs.batch_size)}"
            hint = "give the root Composite shape=env.batch_size; other axes belong to its entries"
            yield Problem("wrong_shape", message, None, hint, "warning")


def _unused_masks(specs: EnvSpecs) -> Iterator[Problem]:
    """TorchRL's own name for a mask, on an entry whose shape suits no action."""
    fitting = {leaf.mask_shape.numel() for leaf in specs.actions}
    fitting |= {leaf.shape.numel() for leaf in specs.actions if not leaf.n}
    for leaf in specs.of("observation"):
        is_mask = leaf.key[-1] == MASK and leaf.key not in specs.declared
        if is_mask and leaf.shape.numel() not in fitting:
            message = "its shape fits no action, so nothing can sample under it"
            hint = "give it one flag for each option, with a multiple choice's slots end to end"
            yield Problem("mask_mismatch", message, leaf.key, hint, "warning", got=str(leaf))


def _groups(specs: EnvSpecs) -> Iterator[Problem]:
    rank, group_map = len(specs.batch_size), specs.group_map
    for name in dict.fromkeys([*group_map, *specs.groups, *specs.roots["action"].keys()]):
        path = name if isinstance(name, tuple) else (name,)
        parts = {_ROOT_NAMES[kind]: root.get(name, None) for kind, root in specs.roots.items()}
        shapes = {k: tuple(p.shape) for k, p in parts.items() if isinstance(p, Composite)}
        counts = {shape[rank] for shape in shapes.values() if len(shape) > rank}
        flat = [kind for kind, shape in shapes.items() if len(shape) == rank]
        names = group_map.get(name)
        listed = len(names) if isinstance(names, Sized) else None
        hint = "give it Composite(..., shape=[*env.batch_size, n_agents]) in every spec"
        if not shapes:
            if name in group_map and all(part is None for part in parts.values()):
                message = "group_map names a group that no spec holds"
                yield Problem("group_map", message, path, "use the same name in the specs")
            elif name in group_map:
                message = "group_map names it as a group, but in the specs it is a single tensor"
                yield Problem("group_map", message, path, hint, "warning")
        elif flat and (counts or (listed or 0) > 1 or _hides_agents(name, specs)):
            message = f"the group has no agent axis in these specs: {', '.join(flat)}"
            sure = bool(counts) or listed is not None
            yield Problem("group_shape", message, path, hint, "error" if sure else "warning")
        elif len(counts) > 1:
            told = ", ".join(f"{shape[rank]} in the {kind} spec" for kind, shape in shapes.items())
            yield Problem("group_shape", f"the number of agents is {told}", path, hint)
        elif listed is not None and counts and counts != {listed}:
            message = f"group_map lists {listed} agents, and the specs hold {counts.pop()}"
            yield Problem("group_map", message, path, "list one name for each row of the group")
    members = [(g, a) for g, names in group_map.items() if isinstance(names, list) for a in names]
    times = Counter(agent for _, agent in members)
    for group, agent in members:
        if times[agent] > 1:
            message = f"group_map lists the agent {agent!r} {times[agent]} times"
            yield Problem("group_map", message, (group,), "give each agent its own name")


def _hides_agents(name: str, specs: EnvSpecs) -> bool:
    """Whether rewards are `[env, n, 1]` here, with everything else `[env, n, ...]` too."""
    rank = len(specs.batch_size)
    held = [x for x in (*specs.leaves.values(), *specs.actions) if x.key[0] == name]
    rewarded = any(x.kind == "reward" and len(x.shape) == rank + 2 for x in held)
    return rewarded and len({x.shape[rank : rank + 1] for x in held}) == 1


def _trailing_ones(specs: EnvSpecs) -> Iterator[Problem]:
    levels = set()
    for leaf in sorted(specs.leaves.values(), key=lambda leaf: leaf.key[-1] != "done"):
        bare = len(leaf.axes) == leaf.lead
        if leaf.kind == "flag":
            bare = (bare or leaf.shape[-1] != 1) and leaf.key[:-1] not in levels
            if bare:
                levels.add(leaf.key[:-1])
        if bare and leaf.kind in ("reward", "flag"):
            message = "the spec has no trailing axis of size 1, so losses will broadcast it"
            hint = f"declare shape={[*leaf.shape, 1]}"
            yield Problem("missing_trailing_one", message, leaf.key, hint, got=str(leaf))


def _flags(specs: EnvSpecs) -> Iterator[Problem]:
    flags = specs.of("flag")
    for leaf in flags:
        if leaf.dtype.is_floating_point and leaf.key[-1] not in FLAGS:
            message = f"it is {leaf.dtype}, but TorchRL reads each entry of the done spec as a flag"
            yield Problem("misplaced_flag", message, leaf.key, "declare it as an observation")
        if leaf.dtype is not torch.bool and leaf.key[-1] in FLAGS:
            message = f"the flag is declared as {leaf.dtype}"
            yield Problem("wrong_dtype", message, leaf.key, "declare it with dtype=torch.bool")
        if leaf.key == ("done",) and leaf.shape[leaf.lead : -1].numel() > 1:
            message = "the root flag has more than one value for each env"
            hint = "declare it as [*env.batch_size, 1], and keep per-agent values in the group"
            yield Problem("misplaced_flag", message, leaf.key, hint, got=str(leaf))
    flags = flags if specs.layout is None else []  # a marlspec env handles those that it declares
    for leaf in [leaf for leaf in flags if len(leaf.key) > 1 and leaf.key[-1] == "done"][:1]:
        hint = "keep the flags at the root, observe `alive`, and derive the rest after collection"
        if ("done",) in specs.leaves:
            message = "flags below the root split traj_ids, and break CatFrames and primers"
            yield Problem("nested_flags", message, leaf.key, hint, "warning")
        else:
            message = "there is no done flag at the root, so agents are reset one by one"
            yield Problem("misplaced_flag", message, leaf.key, hint, "warning")
    for leaf in specs.of("observation"):
        is_statistic = leaf.dtype.is_floating_point and len(leaf.key) > 1 and leaf.group is None
        if POSES_AS_FLAG.fullmatch(leaf.key[-1]) and not (
            is_statistic or leaf.key in specs.declared
        ):
            message = "it is named like a flag, but TorchRL ends no episode on an observation"
            hint = "declare done, terminated and truncated in the done spec"
            yield Problem("misplaced_flag", message, leaf.key, hint, "warning")


def _bounds(specs: EnvSpecs) -> Iterator[Problem]:
    for kind, root in specs.roots.items():
        for key, spec in specs.read(root).items():
            if not isinstance(spec, Bounded):
                continue
            low, high = spec.space.low, spec.space.high
            if not (low <= high).all():
                message = "the bounds are crossed or NaN, so no value fits"
                yield Problem("bad_bounds", message, key, "make low <= high everywhere")
            elif kind == "action" and not (high - low).isfinite().all():
                message = "the bounds are infinite, so the spec samples NaN or infinity"
                hint = "use finite bounds, or Unbounded"
                yield Problem("bad_bounds", message, key, hint, "warning")
