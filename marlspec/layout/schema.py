"""The layout file's format: between a layout's description and plain data."""

from __future__ import annotations

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from marlspec.layout.features import FLOATS, INTEGERS, Choice, Feature, Flag, Integer, Real
from marlspec.layout.files import Place, bad_file, check_extent
from marlspec.layout.groups import KEYWORDS, Entry, Group
from marlspec.problems import Key, Problem, SpecError, did_you_mean

FORMAT = 1
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, *INTEGERS, torch.bool)}

L = TypeVar("L")
M = TypeVar("M", bound=BaseModel)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class _Shared(_Strict):
    observe: Any = None
    act: Any = None
    reward: Any = None
    info: Any = None


class _Group(_Shared):
    agents: Any
    reward: Any = {"type": "real", "shape": 1}
    mortal: bool = False


class _Layout(_Strict):
    format: int
    envs: Any
    horizon: int | None = None
    groups: dict[str, Any] = {}
    shared: Any = None


class _Flag(_Strict):
    type: Literal["real", "integer", "flag", "choice"]
    shape: Any
    history: int | None = None


class _Number(_Flag):
    low: Any = None
    high: Any = None
    dtype: str | None = None


class _Choice(_Flag):
    n: Any
    shape: Any = ""
    one_hot: bool = False
    masked: bool = False
    dtype: str | None = None


_TYPES: dict[str, tuple[Callable[..., Feature], type[_Flag]]] = {
    "real": (Real, _Number),
    "integer": (Integer, _Number),
    "flag": (Flag, _Flag),
    "choice": (Choice, _Choice),
}
_ARGUMENTS = {name for _, model in _TYPES.values() for name in model.model_fields}
# What Python, NumPy, Gymnasium and TorchRL call each type.
_OTHER_NAMES = {
    "real": ("float", "double", "number", "continuous", "box", "bounded", "unbounded"),
    "integer": ("int", "uint", "long"),
    "flag": ("bool", "boolean", "binary", "multibinary"),
    "choice": ("discrete", "categorical", "enum", "multidiscrete", "onehot"),
}


def _type_meant(word: Any) -> str | None:
    stem = str(word).lower().rstrip("0123456789")
    return next((name for name, others in _OTHER_NAMES.items() if stem in (name, *others)), None)


def _is_feature(node: dict[Any, Any]) -> bool:
    """Whether a mapping describes one feature, rather than names several, perhaps wrongly."""
    if any(isinstance(child, dict) for child in node.values()):
        return isinstance(node.get("type"), str) and _ARGUMENTS.issuperset(node)
    return not _ARGUMENTS.isdisjoint(node)


def build_layout(make: Callable[..., L], data: Any, place: Place = lambda keys: None) -> L:
    reader = _Reader(place)
    check_extent(data, _children)
    data = _plain(data)
    version = data.get("format", FORMAT) if isinstance(data, dict) else FORMAT
    if type(version) is not int:
        message = f"the format must be a whole number, got {reprlib.repr(version)}"
        raise bad_file(message, f"write format: {FORMAT}, without quotes", place(["format"]))
    if version != FORMAT:
        hint = f"this release reads format {FORMAT}; for a later one, upgrade marlspec"
        raise bad_file(f"the format is {version}", hint, place(["format"]))
    top = reader.parse(_Layout, data, ())
    with reader.at(()):
        layout: Any = make(top.envs, top.horizon)
    for name, entry in top.groups.items():
        group = reader.parse(_Group, entry, path := ("groups", name))
        features = reader.features_of(group, path)
        with reader.at(path):
            layout = layout.group(name, group.agents, mortal=group.mortal, **features)
    features = reader.features_of(reader.parse(_Shared, top.shared or {}, ("shared",)), ("shared",))
    with reader.at(("shared",) if top.shared else ()):
        layout = layout.shared(**features)
    with reader.at(()):
        layout.leaves  # noqa: B018 - it refuses an axis that never got a size
    return layout  # type: ignore[no-any-return]


def _children(node: Any) -> Sequence[Any]:
    if isinstance(node, Mapping):
        return list(node.values())
    return node if isinstance(node, Sequence) and not isinstance(node, str | bytes) else ()


def _plain(node: Any) -> Any:
    """Dicts and lists in place of a config library's containers."""
    if isinstance(node, Mapping):
        return {key: _plain(value) for key, value in node.items()}
    is_list = isinstance(node, Sequence) and not isinstance(node, str | bytes)
    return list(map(_plain, node)) if is_list else node


def _owner(problem: Problem) -> Key:
    """Where in the file the group of a problem's key is described."""
    return ("groups", problem.key[0]) if problem.key and len(problem.key) > 1 else ()


class _Reader:
    def __init__(self, place: Place) -> None:
        self.place = place

    def problem(self, path: Sequence[Any], message: str, hint: str) -> Problem:
        key = tuple(map(str, path)) or None
        return Problem("bad_file", message, key, hint, location=self.place(path))

    @contextmanager
    def at(self, path: Key) -> Iterator[None]:
        """Give the layout's own refusals their place in the file."""
        try:
            yield
        except SpecError as error:
            placed = (
                replace(p, key=p.key or path or None, location=self.place(path or _owner(p)))
                for p in error.problems
            )
            raise SpecError(placed) from None

    def parse(self, model: type[M], data: Any, path: Key) -> M:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            problems, errors = [], error.errors()[:10]
        for found in errors:
            where, kind = [*path, *(p for p in found["loc"] if p != "[key]")], found["type"]
            message, hint = found["msg"].lower(), "see docs/files.md"
            if kind == "extra_forbidden":
                message, hint = "this key is unknown", did_you_mean(where[-1], model.model_fields)
            elif kind == "missing":
                message, hint = "this key is missing", "add it"
            elif kind == "model_type":
                message, hint = (
                    "expected keys and values here",
                    f"use {', '.join(model.model_fields)}",
                )
            elif "[key]" in found["loc"] or kind == "invalid_key":
                message, hint = "a name must be text", "put it in quotes"
            problems.append(self.problem(where, message, hint))
        raise SpecError(problems)

    def features_of(self, owner: _Shared, path: Key) -> dict[str, Any]:
        given = {word: getattr(owner, word) for word in KEYWORDS.values()}
        return {
            word: None if node is None else self.features(node, (*path, word))
            for word, node in given.items()
        }

    def refusal(self, path: Key, message: str, hint: str) -> SpecError:
        return SpecError([self.problem(path, message, hint)])

    def features(self, node: Any, path: Key) -> Any:
        """A feature, or a dict of them. A dict's values are dicts, so one may be named "type"."""
        if not isinstance(node, dict):
            kind, got = (
                _type_meant(node) or "real",
                "nothing" if node is None else reprlib.repr(node),
            )
            example = f"{{type: {kind}, {'n: 3' if kind == 'choice' else 'shape: 1'}}}"
            raise self.refusal(path, f"expected a feature, got {got}", f"write it as {example}")
        if not _is_feature(node):
            return {name: self.features(child, (*path, name)) for name, child in node.items()}
        kind = self.parse(_Typed, node, path).type
        if kind not in _TYPES:
            hint = did_you_mean(_type_meant(kind) or kind, _TYPES)
            raise self.refusal((*path, "type"), f"there is no type {reprlib.repr(kind)}", hint)
        make, model = _TYPES[kind]
        given = dict(self.parse(model, node, path))
        arguments = {
            k: _numbers(v) if k in ("low", "high") else v for k, v in given.items() if k != "type"
        }
        if (dtype := arguments.pop("dtype", None)) is not None:
            if dtype not in _DTYPES:
                message = f"there is no dtype {reprlib.repr(dtype)}"
                raise self.refusal((*path, "dtype"), message, did_you_mean(dtype, _DTYPES))
            arguments["dtype"] = _DTYPES[dtype]
        with self.at(path):
            return make(**arguments)


class _Typed(_Strict):
    model_config = ConfigDict(extra="ignore")
    type: str


def _numbers(bound: Any) -> Any:
    if isinstance(bound, list):
        return list(map(_numbers, bound))
    return float(bound) if bound in ("inf", "-inf") else bound


def describe_layout(
    envs: Any, horizon: int | None, groups: Sequence[Group], shared: Sequence[Entry]
) -> dict[str, Any]:
    described: dict[str, Any] = {}
    for group in groups:
        own = {"agents": list(group.names or ()) or group.size, **_describe_entries(group.entries)}
        if own.setdefault("reward", None) == _Group.model_fields["reward"].default:
            del own["reward"]
        described[group.name] = own | ({"mortal": True} if group.mortal else {})
    sizes = {"envs": list(envs) if isinstance(envs, tuple) else envs, "horizon": horizon}
    rest = {"shared": _describe_entries(shared)} if shared else {}
    return {"format": FORMAT, **sizes, "groups": described, **rest}


def _describe_entries(entries: Sequence[Entry]) -> dict[str, Any]:
    described: dict[str, Any] = {}
    counts = Counter(entry.kind for entry in entries)
    for entry in entries:
        alone = counts[entry.kind] == 1
        bare = entry.kind == "info" or (alone and entry.path == (entry.kind,))
        *parents, last = (KEYWORDS[entry.kind], *entry.path[bare:])
        node = described
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = _describe_feature(entry.feature)
    return described


def _describe_feature(feature: Feature) -> dict[str, Any]:
    kind = next(name for name, (cls, _) in _TYPES.items() if isinstance(feature, cls))  # type: ignore[arg-type]
    shape = " ".join(map(str, feature.axes))
    usual = {"real": torch.float32, "flag": torch.bool}.get(kind, torch.int64)
    optional = {
        "n": list(feature.n) if isinstance(feature.n, tuple) else feature.n,
        "shape": int(shape) if shape.isdigit() else shape if shape or not feature.n else None,
        "low": _describe_bound(feature.low),
        "high": _describe_bound(feature.high),
        "dtype": None if feature.dtype is usual else str(feature.dtype).removeprefix("torch."),
        "one_hot": feature.one_hot or None,
        "masked": feature.masked or None,
        "history": feature.history,
    }
    return {"type": kind, **{name: value for name, value in optional.items() if value is not None}}


def _describe_bound(bound: Tensor | None) -> Any:
    if bound is None or bound.ndim:
        return bound if bound is None else list(map(_describe_bound, bound))
    number = bound.item()
    if math.isinf(number):
        return str(number)  # JSON has no infinity
    if bound.dtype is torch.float32:  # 0.1, not 0.10000000149011612, if that reads back the same
        short = float(str(bound.numpy()))
        return short if torch.tensor(short, dtype=torch.float32) == bound else number
    return number
