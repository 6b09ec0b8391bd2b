"""A layout as the Python that builds it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from marlspec.layout.entries import KEYWORDS

WIDTH, INDENT = 88, "    "
_NO_DEFAULT = ("observe", "act")  # of `Layout.group`


def as_python(described: Mapping[str, Any]) -> str:
    """From what `Layout.to_dict` gives, a module that defines `layout`."""
    envs = described["envs"]
    sizes = {"envs": tuple(envs) if isinstance(envs, list) else envs}
    if described["horizon"] is not None:
        sizes["horizon"] = described["horizon"]
    if "flags" in described:
        sizes["flags"] = described["flags"]
    source = _call("layout = ms.Layout", [], sizes)
    for name, group in described["groups"].items():
        keywords = dict.fromkeys(_NO_DEFAULT) | {k: v for k, v in group.items() if k != "agents"}
        source += _wrapped(".group(", _arguments([name, group["agents"]], keywords), ")", 0, True)
    if "shared" in described:
        source += _wrapped(".shared(", _arguments([], described["shared"]), ")", 0, True)
    for leaf in described.get("leaves", ()):
        arguments = [_key(leaf["key"]), _literal(leaf["kind"]), _features(leaf["feature"], 1)]
        arguments += [f"group={_literal(leaf['group'])}"] if "group" in leaf else []
        source += _wrapped(".leaf(", arguments, ")", 0, True)
    for composite in described.get("composites", ()):
        arguments = [_key(composite["key"]), _literal(composite["shape"] or ())]
        arguments += [f"spec={_literal(composite['spec'])}"] if "spec" in composite else []
        arguments += ["data_cls=TensorDict"] * ("data_cls" in composite)
        source += _wrapped(".composite(", arguments, ")", 0, True)
    imports = "import torch\n" * ("dtype=torch." in source)
    imports += "from tensordict import TensorDict\n" * ("data_cls=TensorDict" in source)
    imports += "from torchrl.data import NonTensor\n" * ("NonTensor(" in source)
    return f"{imports}\nimport marlspec as ms\n\n{source}".lstrip()


def _call(name: str, positional: list[Any], keywords: Mapping[str, Any], depth: int = 0) -> str:
    return _wrapped(f"{name}(", _arguments(positional, keywords, depth), ")", depth)


def _arguments(positional: list[Any], keywords: Mapping[str, Any], depth: int = 0) -> list[str]:
    written = [_literal(value) for value in positional]
    for name, value in keywords.items():
        if name in KEYWORDS.values():
            written.append(f"{name}={_features(value, depth + 1)}")
        elif name == "key":
            written.append(f"key={_key(value)}")
        elif name == "dtype":
            written.append(f"dtype=torch.{value}")
        else:
            written.append(f"{name}={_literal(value, is_bound=name in ('low', 'high'))}")
    return written


def _key(key: str | list[str]) -> str:
    return _literal(key) if isinstance(key, str) else f"({', '.join(map(_literal, key))})"


def _features(node: Any, depth: int) -> str:
    if isinstance(node, list):
        return _wrapped("[", [_features(child, depth + 1) for child in node], "]", depth)
    if not isinstance(node, Mapping):
        return repr(node)
    if not isinstance(kind := node.get("type"), str):
        items = [f"{_literal(name)}: {_features(child, depth + 1)}" for name, child in node.items()]
        return _wrapped("{", items, "}", depth)
    if kind == "non_tensor":
        arguments = [repr(tuple(map(int, str(node["shape"]).split())))]
        arguments += [f"example_data={node['example']!r}"] if "example" in node else []
        return _wrapped(
            "NonTensor(", arguments + ["batched=True"] * ("batched" in node), ")", depth
        )
    first = "n" if kind == "choice" else "shape"
    rest = {name: value for name, value in node.items() if name not in ("type", first)}
    return _call(f"ms.{kind.title()}", [node[first]], rest, depth)


def _literal(value: Any, is_bound: bool = False) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_literal(item, is_bound) for item in value)}]"
    if isinstance(value, str):  # a bound in words is an infinite one
        text = json.dumps(value, ensure_ascii=False)
        return f"float({text})" if is_bound else text
    return repr(value)


def _wrapped(opening: str, items: list[str], closing: str, depth: int, always: bool = False) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    if not always and "\n" not in line and len(INDENT * (depth + 3) + line) <= WIDTH:
        return line
    rows = "".join(f"{INDENT * (depth + 1)}{item},\n" for item in items)
    return f"{opening}\n{rows}{INDENT * depth}{closing}"
