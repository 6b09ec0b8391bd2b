"""A report as GitHub Actions' workflow commands, which show each problem at its line."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from marlspec.report.report import Report


def workflow_commands(report: Report) -> Iterator[str]:
    """One line each. All text is escaped, so that none of a user's can start a command."""
    for problem in report.problems:
        properties = {"title": f"{report.target}: {problem.code}"}
        if problem.location and (file := _in_repository(problem.location[0])):
            properties = {"file": file, "line": str(problem.location[1])} | properties
        listed = ",".join(f"{name}={_property(text)}" for name, text in properties.items())
        yield f"::{problem.severity} {listed}::{_data(str(problem))}"
    unrun = [f"not run: {name}: {reason}" for name, reason in report.skipped.items()]
    summary = "\n".join([report.summary, *(f"compared: {x}" for x in report.compared), *unrun])
    yield f"::notice title={_property(report.target)}::{_data(summary)}"


def _in_repository(file: str) -> str | None:
    """GitHub matches a path from the repository's root, whatever the working directory."""
    root, path = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve(), Path(file).resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else None


def _data(text: str) -> str:
    escaped = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in escaped)


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
