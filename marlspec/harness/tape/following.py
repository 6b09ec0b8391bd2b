"""Traces the user's Python as it runs. A debugger's or coverage tool's tracer is restored."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from marlspec._frames import owner

Handler = Callable[[FrameType, str, Any], object]  # of a frame, an event and any result


def is_users(frame: FrameType) -> bool:
    return owner(frame.f_code.co_filename) == "user"


@contextmanager
def on_calls(handle: Handler) -> Iterator[None]:
    """A context in which `handle` sees the "call" and the "return" of every Python function."""
    with _tracing(handle, lambda frame: True, lines=False):
        yield


@contextmanager
def on_lines(handle: Handler, instructions: bool = False) -> Iterator[None]:
    """Like `on_calls`, for the user's functions only, and with each "line" or "opcode" too."""
    with _tracing(handle, is_users, lines=True, instructions=instructions):
        yield


@contextmanager
def _tracing(
    handle: Handler, is_wanted: Callable[[FrameType], bool], lines: bool, instructions: bool = False
) -> Iterator[None]:
    def trace(frame: FrameType, event: str, result: Any) -> Any:
        if event == "call":
            if not is_wanted(frame):
                return None
            frame.f_trace = trace  # Python 3.12 needs this before it will report instructions
            frame.f_trace_lines, frame.f_trace_opcodes = lines, instructions
        handle(frame, event, result)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)
