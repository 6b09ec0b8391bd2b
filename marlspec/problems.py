"""What marlspec reports: a `Problem`, and the one exception that carries them."""

from __future__ import annotations

import difflib
import linecache
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from marlspec._frames import user_frames
from marlspec._html import problem_html

Key = tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    """One cause of trouble. `code` is stable; docs/codes.md lists them all.

    Attributes:
        code: The kind of fault, such as "missing_env_axis".
        message: What is wrong.
        key: The entry at fault, as a tuple of names.
        hint: How to fix it.
        severity: "error" or "warning".
        location: The file and line at fault, where they are known.
        context: Who produced the value, and when.
        expected: The declared dtype and axes.
        got: The dtype and shape that were found.
        reproduce: The sizes and steps that show the fault.
        traceback: The user's frames, if an exception was raised.
        check: The check that found it, as in `Report.ran`.
        example: For `differs` and `broken_rule`, one env's `(state, action)`, as `replay` takes
            them. At a start, the action is None.

    Examples:
        >>> print(Problem("missing_key", "it was not returned", ("agents", "reward"), "return it"))
        agents.reward: it was not returned
          hint      return it
    """

    code: str
    message: str
    key: Key | None = None
    hint: str = ""
    severity: Literal["error", "warning"] = "error"
    location: tuple[str, int] | None = None
    context: str = ""
    expected: str = ""
    got: str = ""
    reproduce: str = ""
    traceback: str = ""
    check: str = ""
    example: tuple[Any, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def headline(self) -> str:
        """The first line: key, message and context."""
        key = f"{dotted(self.key)}: " if self.key else ""
        return key + self.message + (f" ({self.context})" if self.context else "")

    @property
    def details(self) -> list[tuple[str, str]]:
        """The labelled lines under the headline."""
        rows = {
            "expected": self.expected,
            "got": self.got,
            "hint": self.hint,
            "at": _show_line(*self.location) if self.location else "",
            "reproduce": self.reproduce,
            "traceback": self.traceback.strip(),
        }
        return [(label, text) for label, text in rows.items() if text]

    def __str__(self) -> str:
        indent = "\n" + " " * 12
        rows = [f"  {label:<10}" + text.replace("\n", indent) for label, text in self.details]
        return "\n".join([self.headline, *rows])

    def _repr_html_(self) -> str:
        return problem_html(self.severity, self.code, self.headline, self.details)


def place_of(file: str, line: int) -> str:
    in_notebook = Path(file).parent.name.startswith("ipykernel_")  # a name that leads nowhere
    return f"line {line} of its cell" if in_notebook else f"{file}:{line}"


def _show_line(file: str, line: int) -> str:
    linecache.checkcache(file)  # the file may have been fixed since it was last shown
    return f"{place_of(file, line)}\n{linecache.getline(file, line).strip()}".strip()


class SpecError(ValueError):
    """A description, a tensor or an env is wrong; `problems` lists every cause found.

    Attributes:
        problems: A `Problem` for each cause.
    """

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        self.values: Mapping[Key, Any] = {}  # what an env refused, for the checker to trace back
        super().__init__("\n".join(map(str, self.problems)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,), vars(self) | {"values": {}}

    def _repr_html_(self) -> str:
        return "".join(problem._repr_html_() for problem in self.problems)

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows when this is raised: the user's frames, then the problems."""
        lines = []
        for frame in user_frames(self):
            place = _show_line(frame.filename, frame.lineno or 0).replace("\n", "\n    ")
            lines.append(_coloured(f"in {frame.name}, ", "32") + _coloured(place, "0"))
        for problem in self.problems:
            headline, _, details = str(problem).partition("\n")
            title = _coloured(f"SpecError {problem.code} ", "1;31") + _coloured(headline, "1")
            lines += [title, _coloured(details, "36")]
        return lines


def _coloured(text: str, style: str) -> str:
    shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    return f"\x1b[{style}m{shown}\x1b[0m"


def refusal(
    message: str, hint: str, key: Key | None = None, code: str = "bad_layout", **details: Any
) -> SpecError:
    """The error for a single problem, ready to raise. `details` are other fields of `Problem`."""
    return SpecError([Problem(code, message, key, hint, **details)])


def bad_argument(message: str, hint: str, key: Key | None = None) -> SpecError:
    """The error for a call that marlspec cannot carry out."""
    return refusal(message, hint, key, code="bad_argument")


@contextmanager
def about(key: Key) -> Iterator[None]:
    """Give this key to whatever the block refuses without naming one."""
    try:
        yield
    except SpecError as error:
        raise SpecError(replace(x, key=x.key or key) for x in error.problems) from None


def describe(error: BaseException) -> str:
    """An exception in one short line."""
    text = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {text[:300]}".removesuffix(": ")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A hint naming the closest known word, or else the first few of them."""
    words = list(known)
    if close := difflib.get_close_matches(str(word), words, 1):
        return f"did you mean {close[0]!r}?"
    return f"use one of: {', '.join(words[:12])}" if words else "remove it"
