"""Faults that show in the specs alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import replace

import torch
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase

from marlspec.checks.facts import known_promises
from marlspec.checks.replay.draws import seed_globals
from marlspec.checks.replay.factory import NotAnEnv, close, core
from marlspec.checks.replay.recorder import own_work
from marlspec.checks.replay.specs import EnvSpecs
from marlspec.checks.replay.tester import EnvTester
from marlspec.checks.runner import Check, Skip
from marlspec.envs.env import Env
from marlspec.layout.groups import POSES_AS_FLAG
from marlspec.layout.leaves import FLAGS
from marlspec.layout.reading import group_map_of
from marlspec.problems import Problem, SpecError, did_you_mean, refusal


def check_specs(tester: EnvTester) -> None:
    factory = tester.factory
    seed_globals(tester.seed)
    try:
        env = factory.first()
    except NotAnEnv as error:
        raise refusal(str(error), "return an EnvBase", code="bad_argument") from None
    except Exception as error:
        is_refusal = isinstance(error, SpecError) and error.problems[0].code == "bad_argument"
        if is_refusal and (factory.sizes or factory.kwargs):
            raise
        play = tester.run(factory.sizes)
        play.crashed(error)
        for fault in play.faults:
            tester.add(replace(fault.problem, location=factory.user.raised(error)), factory.sizes)
        tester.blocker = "the env could not be built"
        raise Skip(tester.blocker) from None
    tester.blocker = "the env's specs could not be read"
    with own_work():
        tester.learn(env, EnvSpecs(env))
        found = list(spec_problems(env, tester.specs))
    _take_promises(tester, env)
    if factory.instance is None:
        close(env)
    for problem in found:
        tester.add(problem)
    fatal = any(p.severity == "error" and p.code not in ("group_map", "group_shape") for p in found)
    tester.blocker = "the env's specs must be mended first" if fatal else ""


def _take_promises(tester: EnvTester, env: EnvBase) -> None:
    own = getattr(core(env), "promises", ()) if isinstance(core(env), Env) else ()
    tester.promises = list(dict.fromkeys([*known_promises(own), *tester.promises]))
    for promise in tester.promises:
        _, colon, group = promise.partition(":")
        if colon and group not in tester.specs.groups:
            message = f"cannot promise {promise!r}: the env has no group {group!r}"
            raise refusal(message, did_you_mean(group, tester.specs.groups), code="bad_argument")


def spec_problems(env: EnvBase, specs: EnvSpecs) -> Iterator[Problem]:
    roots = {
        "observation": env.full_observation_spec,
        "action": env.full_action_spec,
        "reward": env.full_reward_spec,
        "done": env.full_done_spec,
    }
    yield from _groups(env, roots, specs)
    yield from _roots(roots, specs)
    yield from _unused_masks(specs)
    yield from _trailing_ones(specs)
    yield from _flags(specs)
    yield from _bounds(roots, specs)
    if ("state",) in specs.inputs and ("state",) not in specs.leaves:
        message = "it is declared in state_spec alone, which describes inputs, not outputs"
        hint = "declare a critic's state in the observation spec"
        yield Problem("state_as_input", message, ("state",), hint, "warning")


def _roots(roots: dict[str, Composite], specs: EnvSpecs) -> Iterator[Problem]:
    for kind, root in roots.items():
        if root.shape != specs.batch_size:
            message = f"the {kind} spec has the shape {list(root.shape)} at its root, "
            message += f"which TorchRL takes for a batch, but the env's is {list(specs.batch_size)}"
            hint = "give the root Composite shape=env.batch_size; other axes belong to its entries"
            yield Problem("wrong_shape", message, None, hint, "warning")


def _unused_masks(specs: EnvSpecs) -> Iterator[Problem]:
    """TorchRL's own name for a mask, on an entry whose shape suits no action."""
    fitting = {leaf.shape.numel() for leaf in specs.actions if not leaf.n}
    for leaf in specs.actions:
        options = sum(leaf.n) if isinstance(leaf.n, tuple) else leaf.n or 0
        fitting.add(leaf.slot_shape.numel() * options)
    for leaf in specs.of("observation"):
        is_mask = leaf.key[-1] == "action_mask" and leaf.key not in specs.declared
        if is_mask and leaf.shape.numel() not in fitting:
            message = "its shape fits no action, so nothing can sample under it"
            hint = "give it one flag for each option, with a multiple choice's slots end to end"
            yield Problem("mask_mismatch", message, leaf.key, hint, "warning", got=str(leaf))


def _groups(env: EnvBase, roots: dict[str, Composite], specs: EnvSpecs) -> Iterator[Problem]:
    batch, group_map = tuple(env.batch_size), group_map_of(env)
    rank = len(batch)
    for name in dict.fromkeys([*group_map, *specs.groups, *roots["action"].keys()]):
        path = name if isinstance(name, tuple) else (name,)
        parts = {kind: root.get(name, None) for kind, root in roots.items()}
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
            levels.update([leaf.key[:-1]] * bare)
        if bare and leaf.kind in ("reward", "flag"):
            message = "the spec has no trailing axis of size 1, so losses will broadcast it"
            hint = f"declare shape={[*leaf.shape, 1]}"
            yield Problem("missing_trailing_one", message, leaf.key, hint, got=str(leaf))


def _flags(specs: EnvSpecs) -> Iterator[Problem]:
    flags = specs.of("flag")
    for leaf in flags:
        if leaf.dtype is not torch.bool and leaf.key[-1] in FLAGS:
            message = f"the flag is declared as {leaf.dtype}"
            yield Problem("wrong_dtype", message, leaf.key, "declare it with dtype=torch.bool")
        if leaf.key == ("done",) and leaf.shape[leaf.lead : -1].numel() > 1:
            message = "the root flag has more than one value for each env"
            hint = "declare it as [*env.batch_size, 1], and keep per-agent values in the group"
            yield Problem("misplaced_flag", message, leaf.key, hint, got=str(leaf))
    for leaf in [leaf for leaf in flags if len(leaf.key) > 1 and leaf.key[-1] == "done"][:1]:
        hint = "keep the flags at the root, observe `alive`, and derive the rest after collection"
        if ("done",) in specs.leaves:
            message = "flags below the root split traj_ids, and break CatFrames and primers"
            yield Problem("nested_flags", message, leaf.key, hint, "warning")
        else:
            message = "there is no done flag at the root, so agents are reset one by one"
            yield Problem("misplaced_flag", message, leaf.key, hint, "warning")
    for leaf in specs.of("observation"):
        if POSES_AS_FLAG.fullmatch(leaf.key[-1]):
            message = "it is named like a flag, but TorchRL ends no episode on an observation"
            hint = "declare done, terminated and truncated in the done spec"
            yield Problem("misplaced_flag", message, leaf.key, hint, "warning")


def _bounds(roots: dict[str, Composite], specs: EnvSpecs) -> Iterator[Problem]:
    for kind, root in roots.items():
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


CHECK = Check("specs", check_specs, always=True)
