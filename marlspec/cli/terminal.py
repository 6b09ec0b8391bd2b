"""Printing results, and showing progress where there is a terminal to show it on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

_STYLES = {
    r"\b(env\d?|batch)=\d+": "blue",
    r"\bagent=\d+": "yellow",
    r"(?m)^error \S+": "bold red",
    r"(?m)^warning \S+": "bold yellow",
    r"(?m)^(not run:|compared:|fact |  (expected|got|hint|at|and so|reproduce|traceback) )": "dim",
    "[░▒▓█]+": "yellow",
}
_IN_ASCII = str.maketrans("├└│─·░▒▓█", "|`|-.:+*#")


def show(console: Console, shown: object) -> None:
    """As plain text, so that brackets and escape codes in a user's names do nothing."""
    plain = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(shown))
    if not console.encoding.startswith("utf"):
        plain = (
            plain.translate(_IN_ASCII)
            .encode(console.encoding, "backslashreplace")
            .decode(console.encoding)
        )
    text = Text(plain)
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    console.print(text, soft_wrap=True)


@contextmanager
def waiting(task: str, stages: int | None = None) -> Iterator[Callable[[str], None]]:
    """A progress bar on standard error. It gives a function to call as each stage begins."""
    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(), TimeElapsedColumn())
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, label, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        own = bar.add_task(task, total=stages)
        yield lambda stage: bar.update(own, description=f"{task}: {stage}", advance=1)
