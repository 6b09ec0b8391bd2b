"""What `env.state` gives: a copy that refuses writes, since a write to a copy would be lost."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from marlspec.problems import Problem, SpecError

HINT = 'call env.assign_state({"name": value}); to edit a value first, take its clone()'
_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow")
_IN_PLACE_OPERATORS = {f"__{name}__" for name in (*_IN_PLACE, "iand", "ior", "ixor")}


class ReadOnlyError(SpecError, TypeError):
    """It is caught as a write to any read-only mapping is."""


def refuse_write(*args: Any, **kwargs: Any) -> NoReturn:
    raise ReadOnlyError([Problem("bad_state", "env.state is read-only", None, HINT)])


class ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = refuse_write
    update = setdefault = pop = popitem = clear = refuse_write

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` allows


class ReadOnlyTensor(Tensor):
    """Its views are read-only too. Every other result, and a copy of it, is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else None
        # By torch's convention, a method whose name ends in one underscore works in place.
        writes = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if isinstance(first if writes else kwargs.get("out"), cls):
            refuse_write()
        result = Tensor.__torch_function__(func, (), args, kwargs)
        if not (type(result) is Tensor and isinstance(first, cls)):
            return result
        is_view = (
            result.layout is torch.strided and result.untyped_storage() is first.untyped_storage()
        )
        return result.as_subclass(cls) if is_view else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)


def read_only(state: Any) -> Any:
    """Nested dicts of tensors, copied."""
    if isinstance(state, Mapping):
        return ReadOnlyDict({name: read_only(part) for name, part in state.items()})
    return state.clone().as_subclass(ReadOnlyTensor)
