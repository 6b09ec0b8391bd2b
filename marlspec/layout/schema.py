"""The layout file's format, and reading a layout from plain data in it."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from tensordict import TensorDict
from torchrl.data import NonTensor

from marlspec.layout.axes import dtype_name, parse_shape
from marlspec.layout.features import FLOATS, INTEGERS, Choice, Flag, Integer, Real
from marlspec.layout.files import Place, bad_file, check_extent
from marlspec.problems import Key, Problem, SpecError, did_you_mean, refusal

FORMAT = 1
USUAL_REWARD = {"type": "real", "shape": 1}
_DTYPES = {dtype_name(dtype): dtype for dtype in (*FLOATS, *INTEGERS, torch.bool)}

L = TypeVar("L")
M = TypeVar("M", bound=BaseModel)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class _Shared(_Strict):
    observe: Any = None
    act: Any = None
    reward: Any = None
    info: Any = None
    inputs: Any = None


class _Group(_Shared):
    agents: Any
    reward: Any = USUAL_REWARD
    mortal: bool = False
    turns: bool = False
    flags: Any = False
    key: Any = None


class _Leaf(_Strict):
    key: Any
    kind: str
    feature: Any
    group: str | None = None


class _Composite(_Strict):
    key: Any
    shape: Any
    spec: str | None = None
    data_cls: Literal["TensorDict"] | None = None


class _Layout(_Strict):
    format: int
    envs: Any
    horizon: int | None = None
    groups: dict[str, Any] = {}
    shared: Any = None
    flags: Any = True
    leaves: list[Any] = []
    composites: list[Any] = []


class _Feature(_Strict):
    type: str
    shape: Any


class _NonTensor(_Feature):
    example: Any = None
    batched: bool = False


class _Flag(_Feature):
    history: int | None = None
    spec: str | None = None


class _Number(_Flag):
    low: Any = None
    high: Any = None
    dtype: str | None = None


class _Choice(_Flag):
    n: Any
    shape: Any = ""
    one_hot: bool = False
    masked: Any = False
    dtype: str | None = None


def _non_tensor(shape: Any, example: Any, batched: bool) -> NonTensor:
    axes = parse_shape(shape)
    if any(axis.name for axis in axes):
        raise refusal("the axes of a non_tensor have no names", "write their sizes")
    return NonTensor([axis.size for axis in axes], example_data=example, batched=batched)


_TYPES: dict[str, tuple[Callable[..., Any], type[_Feature]]] = {
    "real": (Real, _Number),
    "integer": (Integer, _Number),
    "flag": (Flag, _Flag),
    "choice": (Choice, _Choice),
    "non_tensor": (_non_tensor, _NonTensor),
}
_ARGUMENTS = {name for _, model in _TYPES.values() for name in model.model_fields}
# What Python, NumPy, Gymnasium and TorchRL call each type.
_OTHER_NAMES = {
    "real": ("float", "double", "number", "continuous", "box", "bounded", "unbounded"),
    "integer": ("int", "uint", "long"),
    "flag": ("bool", "boolean", "binary", "multibinary"),
    "choice": ("discrete", "categorical", "enum", "multidiscrete", "onehot"),
    "non_tensor": ("nontensor", "str", "string", "text", "object"),
}


def _type_meant(word: Any) -> str | None:
    stem = str(word).lower().rstrip("0123456789")
    return next((name for name, others in _OTHER_NAMES.items() if stem in (name, *others)), None)


def _is_feature(node: dict[Any, Any]) -> bool:
    """Whether a mapping describes one feature, rather than names several, perhaps wrongly."""
    lists = (child for child in node.values() if isinstance(child, list))
    if any(isinstance(x, dict) for part in (node.values(), *lists) for x in part):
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
    flags = reader.flags(top.flags, ("flags",))
    with reader.at(()):
        layout: Any = make(top.envs, top.horizon, flags=flags)
    for name, entry in top.groups.items():
        group = reader.parse(_Group, entry, path := ("groups", name))
        features = reader.features_of(group, path)
        features["flags"] = reader.flags(group.flags, (*path, "flags"))
        with reader.at(path):
            layout = layout.group(
                name,
                group.agents,
                mortal=group.mortal,
                turns=group.turns,
                key=group.key,
                **features,
            )
    features = reader.features_of(reader.parse(_Shared, top.shared or {}, ("shared",)), ("shared",))
    with reader.at(("shared",) if top.shared else ()):
        layout = layout.shared(**features)
    entries, branches = [], []
    for i, node in enumerate(top.leaves):
        leaf = reader.parse(_Leaf, node, path := ("leaves", str(i)))
        feature = reader.features(leaf.feature, (*path, "feature"))
        with reader.at(path):
            entries.append(layout._entry(leaf.key, leaf.kind, feature, leaf.group))
    for i, node in enumerate(top.composites):
        composite = reader.parse(_Composite, node, path := ("composites", str(i)))
        data_cls = composite.data_cls and TensorDict
        with reader.at(path):
            branches.append(layout._branch(**dict(composite, data_cls=data_cls)))
    with reader.at(("leaves",)):
        layout = layout._with(entries) if entries else layout
    with reader.at(()):
        layout.leaves  # noqa: B018 - it refuses an axis that never got a size
    with reader.at(("composites",)):
        if len({(branch.key, branch.spec) for branch in branches}) < len(branches):
            raise refusal("a Composite is listed twice", "give each one shape")
        layout = layout._with(branches=branches) if branches else layout
        layout.leaves  # noqa: B018 - and a shape that its leaves do not start with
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
            message, hint = found["msg"][:1].lower() + found["msg"][1:], "see docs/files.md"
            if kind == "extra_forbidden":
                message, hint = "this key is unknown", did_you_mean(where[-1], model.model_fields)
            elif kind == "missing":
                message, hint = "this key is missing", "add it"
            elif kind == "model_type":
                message = "expected keys and values here"
                hint = f"use {', '.join(model.model_fields)}"
            elif "[key]" in found["loc"] or kind == "invalid_key":
                message, hint = "a name must be text", "put it in quotes"
            problems.append(self.problem(where, message, hint))
        raise SpecError(problems)

    def features_of(self, owner: _Shared, path: Key) -> dict[str, Any]:
        given = ((word, getattr(owner, word)) for word in _Shared.model_fields)
        return {word: x if x is None else self.features(x, (*path, word)) for word, x in given}

    def flags(self, node: Any, path: Key) -> Any:
        if isinstance(node, dict):
            return self.features(node, path)
        if not isinstance(node, bool):
            message = f"expected true, false or features, got {reprlib.repr(node)}"
            raise self.refusal(path, message, "write flags: true or flags: false, without quotes")
        return node

    def refusal(self, path: Key, message: str, hint: str) -> SpecError:
        return SpecError([self.problem(path, message, hint)])

    def features(self, node: Any, path: Key) -> Any:
        """A feature, or a dict of them. A dict's values are dicts, so one may be named "type"."""
        if isinstance(node, list) and any(isinstance(x, dict) for x in node):  # one for each agent
            return [
                x if x is None else self.features(x, (*path, str(i))) for i, x in enumerate(node)
            ]
        if not isinstance(node, dict):
            kind = _type_meant(node) or ("flag" if "flags" in path else "real")
            got = "nothing" if node is None else reprlib.repr(node)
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
