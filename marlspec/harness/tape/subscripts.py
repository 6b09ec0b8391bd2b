"""Finds a line that takes one fixed entry of a list of agents, as `world.agents[0]` does."""

from __future__ import annotations

import dis
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, reduce
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from marlspec._frames import Location
from marlspec.harness.snapshot import is_instance
from marlspec.harness.tape.following import on_lines

_CALLING = ("CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD", "LOAD_METHOD")


class _Subscript(NamedTuple):
    """A constant index into the value of a variable's attributes, or into a call of that value."""

    names: tuple[str, ...]  # the variable, and then the attributes
    tests_identity: bool  # as `agent == agents[0]` does, to do something once for all agents
    line_names: frozenset[str]


class FixedEntries:
    """Notes the lines that index a list of objects or names, of one of these `lengths`."""

    def __init__(self, lengths: Collection[int]) -> None:
        self._lengths, self._runs = lengths, Counter[tuple[Location, _Subscript]]()

    @contextmanager
    def noting(self) -> Iterator[None]:
        with on_lines(self._note):
            yield

    def line(self, attribute: str | None = None) -> Location | None:
        """The only such line, or the only one that uses this attribute."""
        lines = {
            line
            for (line, x), runs in self._runs.items()
            # A test in a loop over pairs of agents runs more often than one for each agent.
            if not x.tests_identity or runs > 2 * max(self._lengths)
            if attribute is None or attribute in x.line_names
        }
        return lines.pop() if len(lines) == 1 else None

    def _note(self, frame: FrameType, event: str, result: Any) -> None:
        for found in _subscripts(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ():
            with suppress(Exception):  # a variable that is not set yet, or a property that raises
                entries = reduce(getattr, found.names[1:], frame.f_locals[found.names[0]])
                if isinstance(entries, list | tuple) and len(entries) in self._lengths:
                    first = entries[0]
                    if is_instance(first) or isinstance(first, str) or hasattr(first, "_fields"):
                        self._runs[(frame.f_code.co_filename, frame.f_lineno), found] += 1


@lru_cache(maxsize=1024)
def _subscripts(code: CodeType) -> dict[int, list[_Subscript]]:
    lines = {at: line or 0 for start, stop, line in code.co_lines() for at in range(start, stop)}
    steps = [x for x in dis.get_instructions(code) if x.opname not in _CALLING]
    found = defaultdict(list)
    for i, (index, step) in enumerate(pairwise(steps)):
        is_constant = index.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(index.argval) is int
        if not (is_constant and (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]")):
            continue
        start = next((j for j in reversed(range(i)) if steps[j].opname != "LOAD_ATTR"), 0)
        own = [x for x in steps if lines[x.offset] == lines[step.offset]]
        tests = any(x.argval == "==" or (x.opname, x.arg) == ("IS_OP", 0) for x in own)
        variable = steps[start].argval  # two variables may be loaded by one instruction
        names = (variable[-1] if isinstance(variable, tuple) and variable else variable,)
        names += tuple(x.argval for x in steps[start + 1 : i])
        used = frozenset(x.argval for x in own if x.opcode in dis.hasname)
        found[lines[step.offset]].append(_Subscript(names, tests, used))
    return dict(found)
