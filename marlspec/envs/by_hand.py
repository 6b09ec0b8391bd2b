"""Telling a subclass what to declare, where it sets a spec or overrides its keys by hand."""

from __future__ import annotations

from typing import Any

from tensordict import unravel_key
from torchrl.data import Composite, StackedComposite, TensorSpec
from torchrl.envs import EnvBase

from marlspec.layout.leaves import SPECS, member, public
from marlspec.problems import Key, refusal

Specs = dict[tuple[str, Key], Any]

_KEYWORDS = {
    "observation": "observe= or info=",
    "action": "act=",
    "reward": "reward=",
    "done": "flags=, on the Layout for the root's and on a group for each agent's own",
    "state": "inputs=",
}
_FROM_ENV = "Layout.from_env reads all of it from the env as it was"


def specs_of(env: EnvBase) -> Specs:
    """Each leaf spec, and each Composite's shape, by the spec that holds it and its key."""
    found: Specs = {}

    def walk(name: str, key: Key, spec: TensorSpec) -> None:
        found[name, key] = spec.shape if isinstance(spec, Composite) else spec
        if isinstance(spec, StackedComposite):
            for i, part in enumerate(spec.unbind(spec.stack_dim)):
                walk(name, (*key, member(i)), part)
        elif isinstance(spec, Composite):
            for part, child in spec.items():
                walk(name, (*key, part), child)

    for name in SPECS:
        walk(name, (), getattr(env, f"full_{name}_spec"))
    return found


def refuse_specs_set_by_hand(env: EnvBase, built: Specs) -> None:
    """Validation follows the layout, and would not know of these. Those that agree may stay."""
    now, cls = specs_of(env), type(env)
    for name, key in sorted(built.keys() | now.keys(), key=lambda place: (-len(place[1]), place)):
        old, new = built.get((name, key)), now.get((name, key))
        if old is not new and not (type(old) is type(new) and old == new):
            message = f"{cls.__name__} sets its {name} spec by hand, and the layout differs here"
            hint = f"declare it in the layout with {_KEYWORDS[name]}; {_FROM_ENV}"
            raise refusal(message, hint, public(key) or None)
    for name in SPECS:
        specs = (
            key for (spec, key), x in built.items() if spec == name and isinstance(x, TensorSpec)
        )
        declared = set(map(public, specs))
        for attribute in (f"{name}_keys", f"{name}_key"):
            inherited = getattr(EnvBase, attribute, None)
            if inherited is None or getattr(cls, attribute) is inherited:
                continue
            value = getattr(env, attribute)
            is_list = attribute.endswith("s")
            keys = {_as_tuple(key) for key in (value if is_list else [value])}
            for key in sorted(keys ^ declared if is_list else keys - declared):
                told = "does not declare" if key in keys else "also declares"
                message = f"{cls.__name__} overrides {attribute}, and the layout {told} this key"
                hint = f"delete the override, and declare those keys with {_KEYWORDS[name]}"
                if key in declared:
                    hint = "delete the override; to keep a key out of the spec's list, declare it "
                    hint += "with Layout.leaf as an observation"
                raise refusal(message, hint, key)


def _as_tuple(key: Any) -> Key:
    key = unravel_key(key)
    return (key,) if isinstance(key, str) else key
