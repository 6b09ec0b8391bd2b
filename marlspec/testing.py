"""An env's checks as pytest tests."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from marlspec._extras import require
from marlspec.checks.diagnose import CHECKS, diagnose
from marlspec.checks.report import Report
from marlspec.checks.snapshot import compare
from marlspec.checks.targets import layout_of, policy_of
from marlspec.layout.layout import Layout

__all__ = ["EnvTests"]
pytest: Any = require("pytest", "test")


class EnvTests:
    """An env's checks as tests. Subclass it under a name that starts with `Test`, and set `env`.

    There is one test for each check. The first to run plays them all, and each then gives its own
    check's verdict. The attributes not listed here are the arguments of `marlspec.diagnose`.

    Attributes:
        env: A TorchRL, PettingZoo or Gymnasium env, as an instance, a class or a factory.
        policy: A policy, or a class or function that builds one from no arguments.
        snapshot: A layout file, relative to the test's own, that the env must still match.
        strict: Whether warnings fail too.
    """

    env: Any = None
    sizes: Mapping[str, Any] | None = None
    kwargs: Mapping[str, Any] | None = None
    policy: Any = None
    snapshot: str | Path | None = None
    ignore: Collection[str] = ()
    strict = False
    seed = 0
    steps: int | None = None
    promises: Collection[str] = ()
    seconds: float | None = None
    only: Collection[str] | None = None

    @classmethod
    @functools.cache
    def _report(cls) -> Report:
        if cls.env is None:
            pytest.fail(f"set {cls.__name__}.env to an env, a class or a factory", pytrace=False)
        names = ("sizes", "kwargs", "ignore", "seed", "steps", "promises", "seconds", "only")
        options = {name: getattr(cls, name) for name in names}
        return diagnose(cls.env, policy=policy_of(cls.policy), **options)

    def _assert_passes(self, check: str, report: Report | None = None) -> None:
        own = report is not None
        report = report or self._report()
        problems = [p for p in report.problems if own or p.check == check]
        if failures := [p for p in problems if self.strict or p.severity == "error"]:
            pytest.fail("\n".join(f"[{p.code}] {p}" for p in failures), pytrace=False)
        for problem in problems:
            warnings.warn(f"[{problem.code}] {problem}", stacklevel=2)
        if check == "alike" and report.facts["alike"].holds is False:
            warnings.warn(
                f"the agents are not alike: {str(report.facts['alike']).removeprefix('no: ')}",
                stacklevel=2,
            )
        if check not in report.ran:
            pytest.skip(report.skipped.get(check, "it does not apply to what is set"))
        for name, reason in report.skipped.items():
            if name.startswith(f"{check} "):
                warnings.warn(f"not run: {name}: {reason}", stacklevel=2)

    def test_snapshot(self) -> None:
        cls = type(self)
        if cls.snapshot is None:
            pytest.skip("no snapshot is set")
        path = Path(inspect.getfile(cls)).parent / str(cls.snapshot)
        if not path.exists():
            pytest.fail(
                f"there is no {path}; write it with: marlspec show TARGET --save {path}",
                pytrace=False,
            )
        report = compare(
            Layout.load(path),
            layout_of(cls.env, {**(cls.kwargs or {}), **(cls.sizes or {})}),
            str(path),
        )
        report.problems = [problem for problem in report.problems if problem.code not in cls.ignore]
        self._assert_passes("snapshot", report=report)


def _test_of(check: str) -> Callable[[EnvTests], None]:
    def test(self: EnvTests) -> None:
        self._assert_passes(check)

    return test


for _check in CHECKS:
    setattr(EnvTests, f"test_{_check.name}", _test_of(_check.name))
