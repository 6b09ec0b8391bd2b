"""An env's checks as pytest tests."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from marlspec._extras import require
from marlspec.api.arguments import CHECKS
from marlspec.api.compare import compare
from marlspec.api.diagnose import diagnose
from marlspec.api.targets import layout_of, policy_of
from marlspec.compare.layouts import compare as compare_layouts
from marlspec.compare.recording import read
from marlspec.compare.with_recording import lost_facts
from marlspec.harness.findings import enter
from marlspec.layout.layout import Layout
from marlspec.report.report import Report

__all__ = ["EnvTests"]
pytest: Any = require("pytest", "test")


class EnvTests:
    """An env's checks as tests. Subclass it under a name that starts with `Test`, and set `env`.

    There is one test for each check. The first test runs all checks, and each test then reports
    its own check. The attributes not listed here are the arguments of `marlspec.diagnose`.

    Attributes:
        env: A TorchRL, PettingZoo or Gymnasium env, as an instance, a class or a factory.
        policy: A policy, or a class or function that builds one from no arguments.
        snapshot: A layout file, relative to the test file, that the env must still match.
        original: An env that `env` must play the same game as. `state_of`, `outputs_of`,
            `actions_of`, `rtol` and `atol` are passed with it to `marlspec.compare`.
        recording: A file from `marlspec.record`, relative to the test file, that the env must
            still match. The facts that held when it was recorded must still hold.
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
    rules: Collection[Callable[..., Any]] = ()
    original: Any = None
    state_of: Callable[..., Any] | None = None
    outputs_of: Callable[..., Any] | None = None
    actions_of: Callable[..., Any] | None = None
    recording: str | Path | None = None
    rtol: float | None = None
    atol: float | None = None

    @classmethod
    @functools.cache
    def _report(cls) -> Report:
        names = (
            "sizes",
            "kwargs",
            "ignore",
            "seed",
            "steps",
            "promises",
            "seconds",
            "only",
            "rules",
        )
        return diagnose(cls._env(), policy=policy_of(cls.policy), **cls._given(*names))

    @classmethod
    def _env(cls) -> Any:
        if cls.env is None:
            pytest.fail(f"set {cls.__name__}.env to an env, a class or a factory", pytrace=False)
        return cls.env

    @classmethod
    def _given(cls, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(cls, name)) is not None}

    @classmethod
    def _arguments(cls) -> dict[str, Any]:
        return {**(cls.kwargs or {}), **(cls.sizes or {})}

    @classmethod
    def _beside(cls, file: str | Path | None) -> Path:
        return Path(inspect.getfile(cls)).parent / str(file)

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
            is_left_out = self.only is not None and check not in self.only
            unrun = "only= leaves it out" if is_left_out else "it does not apply to what is set"
            pytest.skip(report.skipped.get(check, unrun))
        for name, reason in report.skipped.items():
            if own or name.startswith(f"{check} "):
                warnings.warn(f"not run: {name}: {reason}", stacklevel=2)

    def test_snapshot(self) -> None:
        cls = type(self)
        if cls.snapshot is None:
            pytest.skip("no snapshot is set")
        path = cls._beside(cls.snapshot)
        if not path.exists():
            pytest.fail(
                f"there is no {path}; write it with: marlspec show TARGET --save {path}",
                pytrace=False,
            )
        report = compare_layouts(Layout.load(path), layout_of(cls.env, cls._arguments()), str(path))
        report.problems = [problem for problem in report.problems if problem.code not in cls.ignore]
        self._assert_passes("snapshot", report=report)

    def test_original(self) -> None:
        cls = type(self)
        functions = cls._given("state_of", "outputs_of", "actions_of")
        if cls.original is None and functions:
            pytest.fail(f"{next(iter(functions))} is set, and original is not", pytrace=False)
        if cls.original is None:
            pytest.skip("no original is set")
        options = functions | cls._given("seconds") | {"policy": policy_of(cls.policy)}
        self._assert_passes("steps", self._compared(cls.original, **options))

    def test_recording(self) -> None:
        if self.recording is None:
            pytest.skip("no recording is set")
        report = self._compared(path := self._beside(self.recording))
        # If an env's starts differ from its own recording's, the game has changed.
        report.problems = [
            replace(x, severity="error") if x.code == "starts_differ" else x
            for x in report.problems
        ]
        if (
            "facts" in report.skipped
            and self.only is not None
            and not {"facts", "alike"} <= {*self.only}
        ):
            report.skipped["facts"] = "only= leaves out the checks facts and alike"
        elif not report.errors and report.skipped.pop("facts", ""):
            for finding in lost_facts(self._report().facts, read(path).facts, path):
                if getattr(finding, "code", None) not in self.ignore:
                    enter(report, "facts", finding)
        self._assert_passes("steps", report)

    def _compared(self, other: Any, **options: Any) -> Report:
        options |= self._given("seed", "ignore", "rtol", "atol")
        return compare(self._env(), other, kwargs=self._arguments(), **options)


def _test_of(check: str) -> Callable[[EnvTests], None]:
    def test(self: EnvTests) -> None:
        self._assert_passes(check)

    return test


for _check in CHECKS:
    setattr(EnvTests, f"test_{_check.name}", _test_of(_check.name))
