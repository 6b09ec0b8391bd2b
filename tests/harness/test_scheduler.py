"""The order of the experiments, the time budget, and what a report says of itself."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from cases.small import Plain
from games import Drift
from torchrl.envs import SerialEnv, StepCounter, TransformedEnv

import marlspec as ms
from marlspec.checks.batch import starts
from marlspec.cli import main
from marlspec.harness import scheduler
from marlspec.harness.experiments import Check, Experiment, Priority
from marlspec.harness.findings import Blocks, Skip
from marlspec.harness.scheduler import Budget, run_checks
from marlspec.layout.validation.foreign import EnvSpecs
from marlspec.testing import EnvTests


class Watch:
    """A clock that only the env under test moves, so that no test waits or depends on speed."""

    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr("time.perf_counter", clock := Watch())
    return clock


def test_a_problem_stays_with_its_check_and_a_skip_with_its_reason():
    def skips(tester):
        raise Skip("no reason to")

    def finds(tester):
        return [ms.Problem("crash", "it broke"), Blocks("fix it")]

    checks = [Check("skips", skips), Check("finds", finds), Check("last", print)]
    checks += [Check("unfit", print, applies=lambda tester: False)]
    report = run_checks(scheduler.Tester("", 0), checks)
    assert (report.ran, report.skipped) == (["finds"], {"skips": "no reason to", "last": "fix it"})
    assert [problem.check for problem in report.problems] == ["finds"]


@pytest.mark.parametrize("finding", [ms.Problem("crash", "it broke", severity="warn"), "it broke"])
def test_a_finding_that_no_report_could_show_is_the_checks_own_failure(finding):
    with pytest.raises((ValueError, TypeError), match=r"severity|Finding"):
        run_checks(scheduler.Tester("", 0), [Check("careless", lambda tester: [finding])])


def test_a_misspelt_kind_of_leaf_is_refused():
    with pytest.raises(ValueError, match="did you mean 'observation'"):
        EnvSpecs(Drift()).of("observations")


def costing(watch, played, name, *sizes, priority=Priority.NEEDED, **options):
    """A check with experiments of these sizes, on an env whose step takes a second."""

    def run(tester, steps):
        for _ in range(steps):
            tester.budget.spend()
            watch.now += 1
        played.append((name, steps))
        return ()

    def plan(tester):
        return [Experiment(f"of {n}", n, partial(run, tester, n), priority) for n in sizes]

    return Check(name, plan, needs=(), **options)


def scheduled(checks, seconds=None):
    return run_checks(scheduler.Tester("", 0, budget=Budget(seconds)), checks)


def test_needed_checks_go_first_and_a_large_experiment_waits_for_the_small_ones(watch):
    made = partial(costing, watch, played := [])
    checks = [made("other", 2, 30), made("a", 1, 40, is_needed=True), made("b", 3, is_needed=True)]
    assert scheduled(checks, 100).skipped == {}
    assert played == [("a", 1), ("b", 3), ("other", 2), ("a", 40), ("other", 30)]


@pytest.mark.parametrize("seconds", [25, 75, 85, 200])
def test_each_needed_check_has_its_first_experiment_before_any_has_a_long_one(watch, seconds):
    made = partial(costing, watch, played := [], is_needed=True)
    scheduled([made("a", 1, 70), made("b", 20)], seconds)
    assert played[:2] == [("a", 1), ("b", 20)]


@pytest.mark.parametrize(("is_needed", "codes"), [(False, []), (True, ["incomplete"])])
def test_an_experiment_that_does_not_fit_is_listed_and_starves_no_other(watch, is_needed, codes):
    made = partial(costing, watch, [])
    checks = [made("greedy", 1, 500, 600, is_needed=is_needed), made("modest", 2), made("big", 900)]
    report = scheduled(checks, 100)
    assert report.ran == ["greedy", "modest"] and watch.now == 100
    assert list(report.skipped) == ["greedy of 500", "greedy of 600", "big"]
    assert [problem.code for problem in report.problems] == codes


@pytest.mark.parametrize(("seconds", "count"), [(None, 0), (5, 1), (50, 2)])
def test_a_spare_experiment_runs_only_in_time_that_is_left_over(watch, seconds, count):
    report = scheduled([costing(watch, played := [], "a", 1, 9, priority=Priority.SPARE)], seconds)
    assert len(played) == count and report.skipped == {}


def test_a_check_sees_only_the_findings_that_it_declares():
    seen = {}

    def finding(name, **options):
        def plan(tester):
            seen[name] = [problem.check for problem in tester.report.problems]
            return [ms.Problem("crash", "it broke", (name,))]

        return Check(name, plan, **{"needs": ()} | options)

    scheduled([finding("a"), finding("b"), finding("c", needs=("b",)), finding("d", reads=("a",))])
    assert seen == {"a": [], "b": [], "c": ["b"], "d": ["a"]}


def test_only_the_scheduler_reads_a_clock():
    package = Path(ms.__file__).parent
    folders = ("api", "checks", "compare", "harness", "policy", "proof", "report")
    files = [file for folder in folders for file in (package / folder).rglob("*.py")]
    timed = [x.name for x in files if re.search(r"^(import|from) (date)?time", x.read_text(), re.M)]
    assert timed == ["scheduler.py"]


@pytest.mark.parametrize("seconds", [3, 40, 900])
def test_a_budget_is_kept_to_within_one_call_of_the_env(watch, seconds):
    class Slow(Plain):
        def _step(self, tensordict):
            watch.now += 1
            return super()._step(tensordict)

    report = ms.diagnose(Slow, sizes={"num_envs": 4, "n_agents": 3}, seconds=seconds)
    assert watch.now <= seconds + 1
    assert {problem.code for problem in report.problems} == (
        {"incomplete"} if seconds < 900 else set()
    )
    assert seconds < 900 or {"independence", "resets", "seeding", "facts"} <= set(report.ran)


def test_a_check_that_crashes_says_so_and_fails_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(starts, "_starts", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ms.diagnose(Drift, only="starts")
    monkeypatch.setattr(scheduler, "RAISES_OWN_FAILURES", False)
    report = ms.diagnose(Drift, only="starts")
    assert [problem.code for problem in report.warnings] == ["checker_failed"]
    assert report.ran == [] and "ZeroDivisionError" in report.skipped["starts"]
    with pytest.raises(ms.SpecError, match="ZeroDivisionError"):
        report.raise_errors()


@pytest.mark.parametrize("hook", ["__init__", "initial", "transition", "observe", "close"])
def test_an_env_that_exits_fails(hook):
    quits = type("Quits", (Drift,), {hook: lambda *arguments, **options: sys.exit()})
    assert [problem.code for problem in ms.diagnose(quits).errors] == ["crash"]


def test_an_env_that_cannot_be_closed_has_one_crash():
    stuck = type("Stuck", (Drift,), {"close": lambda self: self.viewer.close()})
    (problem,) = ms.diagnose(stuck, only="starts").problems
    assert (problem.code, problem.context) == ("crash", "close")


def test_a_constructor_may_refuse_a_size_by_exiting():
    def three_only(n_agents):
        return Plain(4, n_agents) if n_agents == 3 else sys.exit("three, please")

    report = ms.diagnose(three_only, sizes={"n_agents": 3}, only=["outputs", "sizes"])
    assert report.problems == [] and "no other size" in report.skipped["sizes"]


def test_an_ignored_crash_is_named_by_the_checks_that_it_stops():
    broken = type("Broken", (Drift,), {"move": lambda *arguments: 1 / 0})
    report = ms.diagnose(broken, ignore="crash")
    assert [problem.code for problem in report.problems] == ["incomplete"]
    assert "past crash, though that is ignored" in report.skipped["resets"]


class Centred(Drift):
    def move(self, x, push):
        return x + push - push.mean(0)


def test_only_runs_the_named_checks():
    assert ms.diagnose(Centred, only="starts").problems == []
    report = ms.diagnose(Centred, only=["independence", "pettingzoo"])
    assert report.ran == ["independence"] and list(report.skipped) == ["pettingzoo"]
    assert [problem.code for problem in report.errors] == ["envs_mixed"]


def test_a_check_that_stops_at_an_ignored_problem_says_so():
    report = ms.diagnose(Centred, only="independence", ignore="envs_mixed")
    assert list(report.skipped) == ["independence past envs_mixed"]


def test_only_shows_an_error_of_a_check_that_the_named_one_needs():
    class Fixed(Drift):
        def move(self, x, push):
            return x + push * torch.ones(4, 1, 1)

    assert [problem.check for problem in ms.diagnose(Fixed, only="starts").errors] == ["sizes"]


class Promising(Drift):
    promises = ("zero_sum",)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SerialEnv(2, Promising),
        lambda: ms.validated(TransformedEnv(Promising(), StepCounter())),
    ],
)
def test_an_envs_promises_are_tried_under_any_wrapper(make):
    (problem,) = ms.diagnose(make, only="promises").problems
    assert "'zero_sum' is broken" in problem.message


def test_only_says_that_it_left_out_the_envs_own_promises():
    assert list(ms.diagnose(Promising, only="specs").skipped) == ["promises"]


def test_only_drops_no_promise():
    report = ms.diagnose(Drift, only="specs", promises="zero_sum")
    assert [problem.code for problem in report.errors] == ["broken_promise"]


@pytest.mark.parametrize("only", [[], "reset", ["resets", 3]])
def test_only_refuses_what_would_check_nothing(only):
    with pytest.raises(ms.SpecError) as caught:
        ms.diagnose(Drift, only=only)
    assert caught.value.problems[0].code == "bad_argument"


def test_github_gets_each_problem_at_its_line(capsys, request, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(request.path.parents[2]))
    assert main(["check", "test_scheduler:Centred", "--only=independence", "--format=github"]) == 1
    error, summary = capsys.readouterr().out.splitlines()
    line = Centred.move.__code__.co_firstlineno + 1
    assert error.startswith(
        f"::error file=tests/harness/test_scheduler.py,line={line},title=Centred%3A envs"
    )
    assert summary.startswith("::notice ")


def test_env_tests_fail_in_the_check_that_found_the_problem():
    class Suite(EnvTests):
        env, only = Centred, ["starts", "independence"]

    Suite().test_starts()
    with pytest.raises(pytest.fail.Exception, match="envs_mixed"):
        Suite().test_independence()


@pytest.mark.parametrize("asked", [{"promises": "alike"}, {"rules": lambda data: True}])
def test_a_pass_under_any_budget_ran_all_that_was_asked_for(watch, asked):
    class Slow(Drift):
        def move(self, x, push):
            watch.now += 1
            return super().move(x, push)

    def report(seconds):
        return ms.diagnose(Slow, steps=4, only="specs", seconds=seconds, **asked)

    assert not report(None).problems
    assert report(watch.now - 3).errors


def test_a_comparison_that_is_cut_off_in_its_first_episode_is_incomplete(watch):
    class Slow(Plain):
        def _step(self, tensordict):
            watch.now += 1
            return super()._step(tensordict)

    assert [x.code for x in ms.compare(Slow, Slow, seconds=50).errors] == ["incomplete"]
