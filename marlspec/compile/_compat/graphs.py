"""Tracing a function into a graph that has no guards, and saying what it depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from marlspec._compat.tracing import storage_id, tensors_in
from marlspec._compat.versions import needs_torch_internals
from marlspec._frames import Location, users_line
from marlspec.compile._compat.operands import SafeOperands
from marlspec.envs.untraceable import Untraceable

aten = torch.ops.aten


@dataclass
class Found:
    """A tensor that the function met outside its arguments, such as a weight."""

    real: Tensor
    fake: Tensor
    is_written: bool = False
    is_frozen: bool = False  # read as a Python number, which the graph holds
    location: Location | None = None  # of the write, or else of that reading


@dataclass
class Trace:
    """A graph of the inputs in `used`, and then of the `constants`.

    It returns the function's results, and then the number of the first of the `checks` to fail,
    counted from 1, or else 0. A check has a message and a line if eager torch would have raised.
    """

    graph: GraphModule
    used: list[int]
    constants: list[Tensor]
    found: list[Found]
    checks: list[tuple[str, Location | None] | None] = field(default_factory=list)

    @property
    def written(self) -> list[Tensor]:
        return [x.real for x in self.found if x.is_written]


class Tracer(TorchDispatchMode):
    """Stands a fake in for each tensor from outside, and notes what is done to it."""

    def __init__(self, mode: Any, is_checked: bool) -> None:
        super().__init__()
        self.mode, self.operands = mode, SafeOperands(self.check) if is_checked else None
        self.found: dict[int, Found] = {}
        self.by_memory: dict[int, Found] = {}  # that of the fake, which its views share
        self.met: set[int] = set()  # the ids of the real tensors in the latest calls
        self.marks: list[Tensor] = []
        self.checks: list[tuple[str, Location | None] | None] = []
        self._why_pure = ""
        self._counts: Tensor | None = None

    def check(self, faults: Tensor, message: str | None = None) -> None:
        """Make the graph report whether any of `faults` is True."""
        self.marks.append(faults.any() if self._counts is None else faults.any() & self._counts)
        self.checks.append(None if message is None else (message, users_line()))

    @contextmanager
    def changing_nothing(self, why: str, counts: Tensor | None = None) -> Iterator[None]:
        """For code that eager torch would run only if `counts`, so that only then it can fail."""
        self._why_pure, self._counts = why, counts
        try:
            yield
        finally:
            self._why_pure, self._counts = "", None

    def find(self, real: Tensor) -> Found:
        if id(real) not in self.found:
            with _disable_current_modes():
                empty = torch.empty_strided(
                    real.shape, real.stride(), dtype=real.dtype, device="meta"
                )
                fake = FakeTensor(self.mode, empty, real.device)
            self.found[id(real)] = self.by_memory[storage_id(fake)] = Found(real, fake)
        return self.found[id(real)]

    def freeze(self, found: Found) -> None:
        found.is_frozen, found.location = True, users_line()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:  # a literal, which nothing else holds
            return func(*args)
        if func is aten._local_scalar_dense.default and _is_real(args[0]):
            self.freeze(self.find(args[0]))
            with _disable_current_modes():
                return args[0].item()
        given = args
        args = tuple(map(self._stand_in, args))
        kwargs = {name: self._stand_in(value) for name, value in (kwargs or {}).items()}
        for tensor in _written(func, args, kwargs):
            self._note_write(func, tensor)
        result = self.operands.call(func, args, kwargs) if self.operands else func(*args, **kwargs)
        return given[0] if args and result is args[0] else result

    def _stand_in(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._stand_in, value))
        if not _is_real(value):
            return value
        self.met.add(id(value))
        return self.find(value).fake

    def _note_write(self, func: Any, tensor: Tensor) -> None:
        if (found := self.by_memory.get(storage_id(tensor))) is None:
            return
        if torch.Tag.inplace_view in func.tags:
            if tensor is found.fake and func is not aten.detach_.default:
                hint = "write into it with copy_, and keep its shape"
                raise Untraceable("this line reshapes or replaces a lasting tensor", hint)
            return
        if self._why_pure:
            hint = "keep the value in the state, or change it in transition"
            raise Untraceable(f"this line changes a lasting tensor, and {self._why_pure}", hint)
        found.is_written, found.location = True, users_line()


class _Calls(TorchFunctionMode):
    """Sees what happens above the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self.tracer, kwargs or {}
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Untraceable("a graph cannot assign to a tensor's data", "use tensor.copy_(value)")
        if getattr(func, "__name__", "") == "_is_all_true":  # how a distribution validates
            tracer.check(~args[0], "a distribution's parameter or value is outside its range")
            return True
        if func is torch.nn.functional.one_hot:  # on fakes it checks nothing
            given = dict(zip(("input", "num_classes"), args)) | kwargs
            index, classes = given["input"], max(given.get("num_classes", 1), 1)
            torch.empty(classes, device=index.device).index_select(0, index.flatten())
        tracer.met.clear()
        result = func(*args, **kwargs)
        # `torch.tensor([x])` reads the numbers in a list without dispatching.
        listed = (x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple))
        for leaf in tensors_in(list(listed)):
            if _is_real(leaf) and id(leaf) not in tracer.met:
                tracer.freeze(tracer.find(leaf))
        return result


def trace(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], is_checked: bool
) -> Trace:
    """Trace `function(tracer, *inputs)`. A graph that eager kernels will run needs no checks."""
    with needs_torch_internals():
        from torch.fx.experimental.proxy_tensor import make_fx

        # With no ShapeEnv, an operation whose shape depends on values raises, at the user's line.
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        tracer = Tracer(mode, is_checked)
        # As under `torch.compile`, libraries then leave out checks that read a tensor's values.
        session = torch.compiler._compile_session_context()

    def watched(*tensors: Tensor) -> list[Tensor]:
        with tracer, _Calls(tracer):
            results = function(tracer, *tensors)
        failed = torch.zeros((), dtype=torch.int64, device=inputs[0].device)
        for number, mark in reversed(list(enumerate(tracer.marks, 1))):
            failed = failed.masked_fill(mark, number)
        return [*results, failed]

    with mode, session:
        module = make_fx(watched)(*(mode.from_tensor(x).clone() for x in inputs))
    _refuse_hidden_changes(found := list(tracer.found.values()))
    graph = module.graph
    graph.eliminate_dead_code()
    given = graph.find_nodes(op="placeholder")
    constants = _lift_constants(module, mode, {id(x.fake): x.real for x in found})
    used = [i for i, node in enumerate(given) if node.users]
    for node in given:
        if not node.users:
            graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    return Trace(GraphModule(module, graph), used, constants, found, tracer.checks)


def _lift_constants(module: GraphModule, mode: Any, reals: dict[int, Tensor]) -> list[Tensor]:
    """Make the tensors that the graph holds its last inputs, and return them."""
    graph, lifted = module.graph, dict[int, tuple[Tensor, Node]]()
    last = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(held := attrgetter(node.target)(module), Tensor):
            if id(held) not in lifted:
                with graph.inserting_after(last):
                    last = graph.placeholder(f"constant{len(lifted)}")
                last.meta["val"] = held if id(held) in reals else mode.from_tensor(held)
                lifted[id(held)] = reals.get(id(held), held), last
            node.replace_all_uses_with(lifted[id(held)][1])
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    return [tensor for tensor, _ in lifted.values()]


def _refuse_hidden_changes(found: list[Found]) -> None:
    """The graph takes each tensor for one of its own, and each frozen number for a constant."""
    for written in (x for x in found if x.is_written):
        for other in (x for x in found if storage_id(x.real) == storage_id(written.real)):
            if other.is_frozen:
                message = "a tensor that a step changes is read as a Python number"
                hint = "to look up a table, use table.index_select(0, index.view(1))[0]"
                raise Untraceable(message, hint, other.location)
            if other is not written:
                message = "this line changes a tensor, and a stored view of it is read too"
                raise Untraceable(message, "take the view anew in each step", written.location)


def shares_memory(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return not set(map(storage_id, first)).isdisjoint(map(storage_id, second))


def _is_real(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter)
    is_bare = is_plain and torch.func.debug_unwrap(tensor, recurse=False) is tensor  # not of vmap
    return is_bare and tensor.layout is torch.strided


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The operands that an operator changes. Batch norm's schema does not say so itself."""
    schema = func._schema
    values = dict(zip((x.name for x in schema.arguments), args)) | kwargs
    if not (schema.is_mutable or "running_mean" in values):
        return
    info = torch._C._SchemaInfo(schema)
    info.add_argument_values({name: x for name, x in values.items() if isinstance(x, bool)})
    for name, value in values.items():
        if info.is_mutable(name):
            yield from tensors_in(value)
