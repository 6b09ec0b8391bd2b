"""One pass through a FunctionalEnv's hooks, on fake tensors of symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from marlspec._compat.env_base import module_tables, stand_in
from marlspec._compat.symbols import symbolic
from marlspec._frames import Location
from marlspec.envs import core
from marlspec.envs.core import Carry
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.env_mask import EnvMask
from marlspec.envs.functional import FunctionalEnv
from marlspec.envs.gate import Gate, Raw
from marlspec.envs.hooks import start_anew
from marlspec.envs.plan import StepPlan
from marlspec.envs.vmap import VmapEnv
from marlspec.harness.draws import other_states
from marlspec.harness.tape.lines import current_line
from marlspec.layout.endings import Endings
from marlspec.layout.formulas import names_in, work_out
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.layout.nesting import Nesting
from marlspec.layout.validation.validator import Validator
from marlspec.problems import Key, dotted

Counts = Mapping[str, Any]
Recipe = Callable[[Counts], Any]


class Untraceable(Exception):
    """The hooks do something that fake tensors cannot follow."""


@dataclass
class Trace:
    """Each guard is a condition on the sizes that this pass assumed, with the line that did."""

    guards: list[tuple[Any, Location | None]] = field(default_factory=list)
    error: Exception | None = None


def counts_of(layout: Layout) -> dict[str, int]:
    """The size of each env axis and each group."""
    batch = layout.batch_size
    names = ["envs"] if len(batch) == 1 else [f"envs[{i}]" for i in range(len(batch))]
    return dict(zip(names, batch)) | layout.groups


def keywords(layout: Layout, counts: Counts) -> dict[str, Any]:
    """Counts as the keywords of `resize`."""
    batch = tuple(n for name, n in counts.items() if name not in layout.groups)
    envs = {"envs": batch[0] if len(batch) == 1 else batch} if batch else {}
    return envs | {name: counts[name] for name in layout.groups}


def attributes(env: Any) -> dict[str, Any]:
    """The attributes that the subclass's constructor set on the env."""
    held = {name: value for table in module_tables(env) for name, value in table.items()}
    return {name: value for name, value in held.items() if name not in _inherited()}


@functools.cache
def _inherited() -> set[str]:
    return {name for table in module_tables(FunctionalEnv(Layout(1))) for name in table}


def outline(value: Any, depth: int = 0) -> Any:
    """What may matter to shapes in an attribute: numbers and lengths, but not a tensor's values."""
    if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
        return tuple(map(outline, value.shape))
    if isinstance(value, torch.SymInt):
        return "a symbol"
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, list | tuple | range) and depth < 3:
        return tuple(outline(item, depth + 1) for item in value)
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return tuple(outline(item, depth + 1) for item in held.values()) if depth < 3 else None


def recipe(values: Sequence[Any], samples: Sequence[Counts]) -> Recipe | None:
    """A function that remakes an attribute at any counts, if it is a count or shaped by them."""
    first = values[0]
    if all(outline(value) == outline(first) for value in values):
        return lambda counts: first
    if isinstance(first, int):
        names = [n for n in samples[0] if all(v == s[n] for v, s in zip(values, samples))]
        return (lambda counts: counts[names[0]]) if names else None
    rows = [value.shape if isinstance(value, Tensor) else value for value in values]
    if not isinstance(rows[0], tuple) or len(set(map(len, rows))) > 1:
        return None
    parts = [recipe(column, samples) for column in zip(*rows)]

    def remake(counts: Counts) -> Any:
        made = [part(counts) for part in parts if part]
        if isinstance(first, Tensor):
            return torch.empty(made, dtype=first.dtype, device=first.device)
        return torch.Size(made) if isinstance(first, torch.Size) else tuple(made)

    return remake if all(parts) else None


def trace(env: FunctionalEnv, hints: Counts, recipes: Mapping[str, Recipe]) -> Trace:
    result = Trace()
    if isinstance(env, VmapEnv):  # its hooks see one env, however many there are
        hints = {name: hints[name] for name in env.layout.groups}
    try:
        with symbolic(hints, lambda guard: result.guards.append((guard, current_line()))) as counts:
            layout = layout_at(env.layout, counts)
            remade = {
                name: remake(counts_of(env.layout) | counts) for name, remake in recipes.items()
            }
            proxy = stand_in(env, layout.batch_size, {"layout": layout, **remade})
            before, states = _plain(proxy), other_states(env)
            _run_hooks(proxy, layout)
            if changed := [k for k, v in _plain(proxy).items() if before.get(k, ()) != v]:
                raise Untraceable(f"a hook changes self.{changed[0]}; keep it in the state")
            if other_states(env) != states:
                raise Untraceable("a hook draws from NumPy's or Python's generator; use torch's")
    except Exception as error:
        result.error = error
    return result


def _plain(env: Any) -> dict[str, Any]:
    return {name: (id(value), outline(value)) for name, value in attributes(env).items()}


def layout_at(layout: Layout, counts: Counts) -> Any:
    """A stand-in layout at these counts, which may be symbols, with what hooks read from it."""
    batch = torch.Size([n for name, n in counts.items() if name not in layout.groups])
    groups = {name: counts[name] for name in layout.groups}
    sizes = layout.sizes | groups

    def resized(leaf: Leaf) -> Iterator[Any]:
        yield from (axis._replace(size=size) for axis, size in zip(leaf.axes, batch))
        for axis in leaf.axes[len(layout.batch_size) :]:
            name = leaf.group if axis.role == "agent" else axis.name
            if name and name in groups:
                axis = axis._replace(size=groups[name])
            elif name and not groups.keys().isdisjoint(names_in(name)):
                axis = axis._replace(size=work_out(name, sizes))
            yield axis

    leaves = [replace(leaf, axes=(*resized(leaf),)) for leaf in layout.all_leaves]
    by_key = {leaf.key: leaf for leaf in leaves}
    return SimpleNamespace(
        batch_size=batch,
        envs=keywords(layout, counts).get("envs"),
        horizon=layout.horizon,
        groups=groups,
        sizes=sizes,
        all_leaves=leaves,
        leaves=by_key,
        tensors=by_key,
        endings=Endings(leaves),
        nesting=Nesting(batch, (), leaves, {}),
        key_of=layout.key_of,
        shape_of=lambda group: torch.Size((*batch, groups[group])),
        keys=layout.keys,
    )


class _SymbolicGate(Gate):
    """Compares sizes one by one, so that each comparison of symbols is noted as a guard."""

    quick = False

    def check_forms(self, validator: Validator, values: Mapping[Key, Any], *_: Any) -> None:
        for key, value in values.items():
            leaf = validator.leaves[key]
            pairs = zip(value.shape, leaf.shape, strict=True)
            if value.dtype != leaf.dtype or not all(a == b for a, b in pairs):
                raise ValueError(f"{dotted(key)} has the wrong form")

    def check_state(self, form: Validator, state: Raw, *_: Any) -> None:
        if state.keys() != form.leaves.keys():
            raise ValueError("the state's keys change")
        self.check_forms(form, state)


def _run_hooks(env: FunctionalEnv, layout: Any) -> None:
    """Run a reset, a step and, if the env defines one, a restart, as the drivers do."""
    plan = StepPlan(layout, env.device, "shapes", ())
    dynamics: Any = driver_of(env).dynamics(env, plan)
    gate = _SymbolicGate(dynamics, 0)
    observe, seen = dynamics.observe, list[Raw]()

    def observe_once(gate: Gate, state: Raw) -> Raw:
        """The gate gives every state the same form, so tracing `observe` once is enough."""
        if not seen:
            seen.append(observe(gate, {key: torch.empty_like(x) for key, x in state.items()}))
        return dict(seen[0])

    vars(dynamics)["observe"] = observe_once
    carry, _ = core.reset(dynamics, gate, Carry({}, {}))
    # Fresh tensors, so that the proof holds for any state of this form.
    carry = carry._replace(state={key: torch.empty_like(v) for key, v in carry.state.items()})
    given = {
        leaf.key: torch.empty(leaf.shape, dtype=leaf.dtype, device=env.device)
        for leaf in plan.leaves
        if leaf.kind == "action"
    }
    carry, out = core.step(dynamics, gate, carry, given)
    if type(env).restart is not start_anew:
        core.auto_reset(dynamics, gate, carry, out, EnvMask(plan.ended(out), eager=False))
