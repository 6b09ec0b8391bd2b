"""A user's modules, chained between a group's inputs and one output key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from marlspec.layout.keys import Keys
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, bad_argument, did_you_mean
from marlspec.sequences.memory import Memory
from marlspec.training.inputs import CriticInputs, Pooled, Structured, Vector

Inputs = Literal["flat", "structured"]


def chain_network(
    layout: Layout,
    keys: Keys,
    parts: Sequence[nn.Module],
    out_key: Key,
    inputs: Inputs,
    central: bool = False,
    action: Key | None = None,
) -> TensorDictSequential:
    """Plain modules are chained; a TensorDict module, such as a `Memory`, keeps its keys."""
    if inputs not in ("flat", "structured"):
        hint = did_you_mean(inputs, ("flat", "structured"))
        raise bad_argument(f"inputs cannot be {inputs!r}", hint)
    if not parts or (inputs == "structured" and hasattr(parts[0], "out_keys")):
        hint = "start the network with an nn.Module that takes the inputs"
        raise bad_argument("nothing reads the inputs", hint)
    chain: list[Any] = []
    if inputs == "structured":
        paths = _structure(layout, keys, central)
        parts = [Structured(parts[0], paths), *parts[1:]]
        reads = [*paths, action] if action else list(paths)
    else:
        reader = flat_inputs(layout, keys)
        if central or action:
            own, state = Vector(observed(layout, keys)), state_of(layout, keys) if central else None
            reader = CriticInputs(own, state, action, keys.under("critic_inputs"))
        chain, reads = [reader], reader.out_keys
    for i, (part, following) in enumerate(zip(parts, [*parts[1:], None])):
        written = out_key if following is None else keys.under(f"{out_key[-1]}_hidden{i}")
        if isinstance(following, Memory):
            known = {*layout.tensors, *(key for done in chain for key in done.out_keys)}
            written = written if following.in_keys[0] in known else following.in_keys[0]
        keyed = part if hasattr(part, "out_keys") else TensorDictModule(part, reads, [written])
        chain.append(keyed)
        reads = chain[-1].out_keys[:1]
    if out_key not in chain[-1].out_keys:
        chain.append(TensorDictModule(nn.Identity(), reads, [out_key]))
    return TensorDictSequential(*chain)


def flat_inputs(layout: Layout, keys: Keys) -> TensorDictModule:
    vector = Vector(observed(layout, keys))
    return TensorDictModule(vector, vector.keys, [keys.under("inputs")])


def state_of(layout: Layout, keys: Keys) -> Vector | Pooled:
    """The shared observations, or else all of the group's."""
    if keys.shared:
        return Vector(with_masks(layout, keys.shared))
    return Pooled(Vector(observed(layout, keys)), keys.alive)


def observed(layout: Layout, keys: Keys) -> list[Leaf]:
    if not keys.observations:
        hint = "give it observe=; shared observations are a critic's state"
        raise bad_argument("the group observes nothing", hint, (keys.group,))
    return with_masks(layout, keys.observations)


def with_masks(layout: Layout, keys: Sequence[Key]) -> list[Leaf]:
    """These leaves, then the padding masks of those that have one."""
    leaves = [layout.tensors[key] for key in keys]
    return [*leaves, *(layout.tensors[leaf.mask] for leaf in leaves if leaf.mask)]


def _structure(layout: Layout, keys: Keys, central: bool) -> dict[Key, Key]:
    """Each key that a structured network reads, and its place in the network's dict."""
    paths = {leaf.key: keys.inner(leaf.key) for leaf in observed(layout, keys)}
    if keys.alive:
        paths[keys.alive] = keys.inner(keys.alive)
    shared = with_masks(layout, keys.shared) if central else []
    if shared and any(path[0] == "shared" for path in paths.values()):
        message = "a central critic gets the shared observations under this name"
        raise bad_argument(message, "rename the feature", keys.under("shared"))
    return paths | {leaf.key: ("shared", *leaf.key) for leaf in shared}
