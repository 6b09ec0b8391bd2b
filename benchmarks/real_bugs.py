"""Bugs that multi-agent libraries really had and fixed, checked in the libraries' own code.

Usage: python benchmarks/real_bugs.py [-v] [--cpu] [--caught=N] [--located=N] [--cases=FILE] [NAME
    ...]

A case takes about a minute, and -v prints both reports. Exits 1 under a count that is given, or at
a false alarm.

The checker's budget is wall time, so a busy machine cuts checks short. --cpu makes it count CPU
time instead.

Each case is checked twice, with a budget of 30 seconds and no promises: with the bug, and without
it. The two sides are neighbouring releases, or else a recent release with and without the fix
undone by a text replacement. Releases are installed by pip, without their dependencies, under
~/.cache/marlspec-real-bugs. The Python that runs this needs marlspec, vmas's and pettingzoo's
dependencies, pygame, scipy and matplotlib.

A bug is caught if the buggy side has an error or a warning that the fixed side lacks, with a code
in `about`, or if `alike` holds only on the fixed side and the bug is one of the wrong agent. A
false alarm is an error or a warning on the fixed side, unless TRUE lists it as another real fault.
Add a new code to `about` where it names the bug.
"""

import hashlib
import importlib
import json
import linecache
import os
import runpy
import shutil
import subprocess
import sys
import time
import warnings
from collections import namedtuple
from pathlib import Path

CACHE = Path.home() / ".cache" / "marlspec-real-bugs"
VMAS, ZOO = "vmas==1.5.2", "pettingzoo==1.28.0"

# `buggy` is an older release, or a list of (file, text, replacement) to apply to `fixed`.
# `line` is text that stands on a line at fault; None where the fault is a line that is missing.
Case = namedtuple(
    "Case", "name source fixed buggy make sizes about line needs", defaults=[None, ()]
)


def scenario(name, **options):
    def make(**sizes):
        from torchrl.envs import VmasEnv

        return VmasEnv(name, seed=0, **options, **sizes)

    return make


def zoo(module, factory="env", **options):
    return lambda **sizes: getattr(importlib.import_module(module), factory)(**options, **sizes)


def warehouse(n_agents):
    import gymnasium

    return gymnasium.make("rware:rware-tiny-4ag-v2", n_agents=n_agents).unwrapped


def intersection(vehicles):
    from highway_env.envs.common.abstract import MultiAgentWrapper
    from highway_env.envs.intersection_env import MultiAgentIntersectionEnv

    return MultiAgentWrapper(MultiAgentIntersectionEnv({"controlled_vehicles": vehicles}))


ENVS, BOTH = {"num_envs": 4}, {"num_envs": 4, "n_agents": 3}
STEPPER = "vmas/simulator/environment/environment.py"
WRONG_AGENT = "agents_misrouted agents_collapsed agent_left_out"
LEAK = "episode_leak reset_incomplete seed_ignored"
EACH = "for agent in self.agents:"

CASES = [
    Case(
        "same_starts",
        "VMAS pull/63",
        "vmas==1.2.13",
        "vmas==1.2.12",
        scenario("simple_spread"),
        BOTH,
        "envs_identical",
        "torch.rand(",
    ),
    Case(
        "int_observation",
        "VMAS 884e75b",
        "vmas==1.3.4",
        "vmas==1.3.3",
        scenario("simple_crypto"),
        ENVS,
        "wrong_dtype",
        "torch.cat(",
    ),
    Case(
        "observed_early",
        "VMAS fb29f90",
        VMAS,
        [
            (
                STEPPER,
                f"if get_rewards:\n            {EACH}",
                f"{EACH}\n            if get_rewards:",
            ),
            (STEPPER, f"if get_observations:\n            {EACH}", "    if get_observations:"),
        ],
        scenario("discovery"),
        BOTH,
        f"stale_output {WRONG_AGENT}",
        "scenario.observation(",
    ),
    Case(
        "done_aliased",
        "VMAS b728f72",
        VMAS,
        [
            (STEPPER, "scenario.done().clone()", "scenario.done()"),
            (STEPPER, "reward(agent).clone()", "reward(agent)"),
        ],
        scenario("dropout"),
        BOTH,
        "output_overwritten input_mutated",
        "_done",
    ),
    Case(
        "speed_survives",
        "VMAS 207af67",
        VMAS,
        [("vmas/simulator/scenario.py", "self.world.reset(env_index)", "pass")],
        scenario("transport"),
        BOTH,
        LEAK,
    ),
    Case(
        "keys_redrawn",
        "VMAS ffe7789",
        VMAS,
        [("vmas/scenarios/mpe/simple_crypto.py", "if env_index is None:", "if True:")],
        scenario("simple_crypto"),
        ENVS,
        "reset_disturbs_others",
        "agent.key =|agent.secret =",
    ),
    Case(
        "mover_view",
        "PettingZoo 45ece20",
        ZOO,
        [
            (
                "pettingzoo/classic/tictactoe/tictactoe.py",
                "index(agent)",
                "index(self.agent_selection)",
            )
        ],
        zoo("pettingzoo.classic.tictactoe.tictactoe"),
        {},
        WRONG_AGENT,
        "cur_player =",
    ),
    Case(
        "go_history",
        "PettingZoo 1fb11e1",
        ZOO,
        [
            (
                "pettingzoo/classic/go/go.py",
                "[0])\n        self.board_history =",
                "[0])\n        _ =",
            )
        ],
        zoo("pettingzoo.classic.go.go", board_size=9),
        {},
        LEAK,
    ),
    Case(
        "shelf_paid",
        "rware dad9afb",
        "rware==2.0.0",
        [
            (
                "rware/warehouse.py",
                "INDIVIDUAL:\n                agent_id = self.grid[_LAYER_AGENTS",
                "INDIVIDUAL:\n                agent_id = self.grid[_LAYER_SHELFS",
            )
        ],
        warehouse,
        {"n_agents": 4},
        f"crash {WRONG_AGENT}",
        "agent_id",
    ),
    Case(
        "first_crash",
        "HighwayEnv 2b25d04",
        "highway-env==1.10.1",
        [
            (
                "highway_env/envs/intersection_env.py",
                "return vehicle.crashed",
                "return self.vehicle.crashed",
            )
        ],
        intersection,
        {"vehicles": 3},
        WRONG_AGENT,
        "self.vehicle.crashed",
        ["pandas==2.3.3", "pytz==2025.2"],
    ),
]

# Real faults of a fixed side, confirmed without marlspec: these scenarios return the last
# episode's info at a reset.
TRUE = {(name, "episode_leak") for name in ("observed_early", "done_aliased")}


def installed(release, edits=()):
    """A folder that holds this release, with these replacements made."""
    mark = "-" + hashlib.sha1(repr(edits).encode()).hexdigest()[:8] if edits else ""
    folder = CACHE / (release.replace("==", "-") + mark)
    if folder.exists():
        return folder
    draft = CACHE / f"draft-{os.getpid()}-{folder.name}"
    if edits:
        shutil.copytree(installed(release), draft, ignore=shutil.ignore_patterns("__pycache__"))
        for file, old, new in edits:
            text = (draft / file).read_text()
            assert text.count(old) == 1, f"{file} has {old!r} {text.count(old)} times"
            (draft / file).write_text(text.replace(old, new))
    else:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run(
            [*pip, "--disable-pip-version-check", "--target", draft, release], check=True
        )
    return draft.rename(folder)


def environment(case, side):
    if side == "fixed":
        first = installed(case.fixed)
    else:
        first = (
            installed(case.buggy)
            if isinstance(case.buggy, str)
            else installed(case.fixed, case.buggy)
        )
    path = [first, *map(installed, case.needs), *filter(None, [os.environ.get("PYTHONPATH")])]
    quiet = {
        "OMP_NUM_THREADS": "1",
        "SDL_VIDEODRIVER": "dummy",
        "SDL_AUDIODRIVER": "dummy",
        "MPLBACKEND": "agg",
    }
    return {**os.environ, **quiet, "PYTHONPATH": os.pathsep.join(map(str, path))}


def diagnose_here(case, options):
    import marlspec as ms

    if "--cpu" in options:
        time.perf_counter = time.process_time
    warnings.simplefilter("ignore")
    case.make(
        **case.sizes
    )  # A library that cannot be imported is no finding, and imports are not in the budget.
    start = time.perf_counter()
    report = ms.diagnose(case.make, sizes=case.sizes, seconds=30)
    found = [
        {
            "code": p.code,
            "key": str(p.key),
            "line": linecache.getline(*p.location).strip() if p.location else "",
        }
        for p in (*report.errors, *report.warnings)
        if p.code != "incomplete"  # Neither a catch nor a false alarm: `late` lists those checks.
    ]
    late = [check for check, why in report.skipped.items() if "time budget" in why]
    facts = {name: fact.holds for name, fact in report.facts.items()}
    if facts.get("alike") is False:
        place = report.facts["alike"].location
        facts["alike_line"] = linecache.getline(*place).strip() if place else ""
    seconds = round(time.perf_counter() - start)
    print(
        "\n"
        + json.dumps(
            {"found": found, "late": late, "facts": facts, "seconds": seconds, "text": str(report)}
        )
    )


def diagnose_apart(case, side, options):
    command = [sys.executable, __file__, "--here", case.name, *options]
    try:
        done = subprocess.run(
            command, env=environment(case, side), capture_output=True, text=True, timeout=300
        )
        if done.returncode == 0:
            return json.loads(done.stdout.splitlines()[-1])
        failure = done.stderr
    except subprocess.TimeoutExpired:
        failure = "no report in 300 seconds"
    return {"found": [], "late": [], "facts": {}, "seconds": "?", "text": failure, "failed": True}


def score(case, buggy, fixed):
    """Whether the bug is caught and located, the number of false alarms, and a line on it."""
    old = {(p["code"], p["key"]) for p in fixed["found"]}
    new = [p for p in buggy["found"] if (p["code"], p["key"]) not in old]
    hits = [] if "failed" in fixed else [p for p in new if p["code"] in case.about.split()]
    if WRONG_AGENT in case.about and fixed["facts"].get("alike") and "alike_line" in buggy["facts"]:
        hits.append({"code": "not alike", "line": buggy["facts"]["alike_line"]})
    alarms = {code for code, _ in old if (case.name, code) not in TRUE}
    lines = [p["line"] for p in hits if p["line"]]
    right = any(
        text in line for line in lines for text in (case.line.split("|") if case.line else ())
    )
    parts = {
        "caught": {p["code"] for p in hits},
        "line": ["right" if right else "other" if lines else "none"] if hits else [],
        "other new codes": {p["code"] for p in new if p not in hits},
        "false alarms": alarms,
        "true of the fixed side": {code for code, _ in old} - alarms,
        "facts lost": [
            name
            for name, holds in fixed["facts"].items()
            if holds is True and buggy["facts"].get(name) is False
        ],
        "cut short": buggy["late"],
        "cut short when fixed": fixed["late"],
        "NO REPORT": [
            side["text"].strip().splitlines()[-1] for side in (buggy, fixed) if "failed" in side
        ],
    }
    said = [f"{title}: {', '.join(sorted(words))}" for title, words in parts.items() if words]
    said = [*([] if hits else ["missed"]), *said, f"{buggy['seconds']} s and {fixed['seconds']} s"]
    return bool(hits), right, len(alarms), f"{case.name} ({case.source}): {'; '.join(said)}"


def main(words):
    given = dict(word[2:].split("=", 1) for word in words if word.startswith("--") and "=" in word)
    listed = (
        runpy.run_path(given["cases"], globals().copy())["CASES"] if "cases" in given else CASES
    )
    cases = {case.name: case for case in listed}
    names = [word for word in words if not word.startswith("-")]
    options = [word for word in words if word not in names]
    if set(names) - set(cases):
        sys.exit(f"the cases are: {' '.join(cases)}")
    if "--here" in words:
        return diagnose_here(cases[names[0]], options)
    CACHE.mkdir(parents=True, exist_ok=True)
    caught = located = alarms = 0
    for name in names or cases:
        sides = {side: diagnose_apart(cases[name], side, options) for side in ("buggy", "fixed")}
        hit, right, false, line = score(cases[name], **sides)
        caught, located, alarms = caught + hit, located + right, alarms + false
        print(line, flush=True)
        if "-v" in words:
            for side, result in sides.items():
                print(f"--- {side}\n{result['text']}", flush=True)
    print(
        f"caught {caught} of {len(names or cases)}, {located} at their line; false alarms {alarms}"
    )
    return (
        caught < int(given.get("caught", 0)) or located < int(given.get("located", 0)) or alarms > 0
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
