"""A layout as the Python that builds it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from marlspec.layout.groups import KEYWORDS

WIDTH, INDENT = 88, "    "
_NO_DEFAULT = ("observe", "act")  # of `Layout.group`


def as_python(described: Mapping[str, Any]) -> str:
    """From what `Layout.to_dict` gives, a module that defines `layout`."""
    envs = described["envs"]
    sizes = {"envs": tuple(envs) if isinstance(envs, list) else envs}
    if described["horizon"] is not None:
        sizes["horizon"] = described["horizon"]
    source = _call("layout = ms.Layout", [], sizes)
    for name, group in described["groups"].items():
        keywords = dict.fromkeys(_NO_DEFAULT) | {k: v for k, v in group.items() if k != "agents"}
        source += _wrapped(".group(", _arguments([name, group["agents"]], keywords), ")", 0, True)
    if "shared" in described:
        source += _wrapped(".shared(", _arguments([], described["shared"]), ")", 0, True)
    imports = "import torch\n\n" if any(_dtypes(described)) else ""
    return f"{imports}import marlspec as ms\n\n{source}"


def _dtypes(node: Any) -> Iterator[str]:
    for name, child in node.items() if isinstance(node, Mapping) else ():
        yield from [child] if name == "dtype" and isinstance(child, str) else _dtypes(child)


def _call(name: str, positional: list[Any], keywords: Mapping[str, Any], depth: int = 0) -> str:
    return _wrapped(f"{name}(", _arguments(positional, keywords, depth), ")", depth)


def _arguments(positional: list[Any], keywords: Mapping[str, Any], depth: int = 0) -> list[str]:
    written = [_literal(value) for value in positional]
    for name, value in keywords.items():
        if name in KEYWORDS.values() and value is not None:
            written.append(f"{name}={_features(value, depth + 1)}")
        elif name == "dtype":
            written.append(f"dtype=torch.{value}")
        else:
            written.append(f"{name}={_literal(value, is_bound=name in ('low', 'high'))}")
    return written


def _features(node: Mapping[str, Any], depth: int) -> str:
    if not isinstance(kind := node.get("type"), str):
        items = [f"{_literal(name)}: {_features(child, depth + 1)}" for name, child in node.items()]
        return _wrapped("{", items, "}", depth)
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
