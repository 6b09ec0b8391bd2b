import json
import subprocess
import sys

import pytest

from marlspec.cli import main
from marlspec.examples import Swarm
from marlspec.testing import EnvTests

SWARM = "marlspec.examples:Swarm"
SOURCE = """
import torch
from tensordict.nn import TensorDictModule
from marlspec.examples import Swarm
print("noise")

class Flat(Swarm):
    def observe(self, state):
        return state["pos"][0]

class Loud(Swarm):
    def observe(self, state):
        raise RuntimeError("[bold]x[/bold] \\x1b[2J")

class Deaf(Swarm):
    def transition(self, state, action):
        return super().transition(state, {"agents": 0})

def policy():
    keys = Swarm.layout.keys("agents")
    return TensorDictModule(torch.nn.Linear(4, 3), [keys.observation], [keys.action])
"""


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "my envs.py").write_text(SOURCE)
    return path


@pytest.mark.slow
def test_the_command_prints_the_layout_and_passes():
    command = [sys.executable, "-m", "marlspec", "check", "marlspec.examples:FuelMarket"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "float32[env=2, agent=5, asset=13]" in done.stdout and "0 errors" in done.stdout


def test_json_holds_a_report_for_each_target_and_nothing_else(mine, capsys):
    assert (
        main(
            [
                "check",
                f"{mine}:Flat",
                SWARM,
                "--json",
                "--steps=2",
                "--arg",
                "horizon=2",
                "--size",
                "agents=3",
            ]
        )
        == 1
    )
    flat, swarm = json.loads(capsys.readouterr().out)
    assert flat["problems"][0]["key"] == ["agents", "observation"] and swarm["problems"] == []


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 0), (["--strict"], 1), (["--strict", "--ignore", "action_ignored,crash"], 0)],
)
def test_warnings_fail_only_when_strict(mine, flags, status):
    assert main(["check", f"{mine}:Deaf", "--steps=2", *flags]) == status


def test_a_policy_is_checked(mine, capsys):
    assert main(["check", SWARM, "--steps=2", "--policy", f"{mine}:policy"]) == 1
    assert "agents.action" in capsys.readouterr().out


def test_markup_and_escape_codes_stay_text(mine, capsys):
    assert main(["check", f"{mine}:Loud"]) == 1
    out = capsys.readouterr().out
    assert "[bold]x[/bold]" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "Swarm"], "MODULE:NAME"),
        (["check", "marlspec.examples:Swam"], "did you mean 'Swarm'"),
        (["check", "absent.py:Env"], "cannot import"),
        (["check", "math:pi"], "expected an env"),
        (["check", SWARM, "--ignore", "nope"], "no code 'nope'"),
        (["check", SWARM, "--arg", "agent=3"], "did you mean 'agents'"),
        (["prove", "marlspec.examples:TicTacToe"], "not a FunctionalEnv"),
        (["show", "absent.yaml"], "absent.yaml"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_prove_show_and_diff(mine, tmp_path, capsys):
    assert (main(["prove", SWARM]), main(["prove", f"{mine}:Flat"])) == (0, 1)
    assert main(["show", SWARM, "--save", saved := str(tmp_path / "swarm.yaml")]) == 0
    assert main(["show", "torchrl.envs:TicTacToeEnv"]) == main(["diff", saved, SWARM]) == 0
    assert main(["diff", saved, SWARM, "--arg", "envs=3"]) == 0
    assert main(["diff", saved, SWARM, "--arg", "agents=3"]) == 1
    assert "from 5 to 3" in capsys.readouterr().out


class TestSwarm(EnvTests):
    env = Swarm
    kwargs = {"horizon": 5}
    strict = True


@pytest.mark.slow
def test_env_tests_fail_and_skip_check_by_check(mine, tmp_path):
    Swarm.layout.resize(agents=2).save(tmp_path / "old.yaml")
    suite = "from marlspec.testing import EnvTests\n"
    suite += "class TestFlat(EnvTests):\n env = Flat\n snapshot = 'old.yaml'"
    (tmp_path / "test_it.py").write_text(SOURCE + suite)
    command = [sys.executable, "-m", "pytest", "-q", "-rsf", "test_it.py"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed" in out and "must be fixed first" in out
    assert "TestFlat::test_outputs" in out and "from 2 to 5" in out


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_torch(flag):
    command = [sys.executable, "-X", "importtime", "-m", "marlspec", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "marlspec" in done.stdout and "torch" not in done.stderr


def test_a_promise_and_a_budget_reach_the_checker(capsys):
    assert main(["check", SWARM, "--seconds=1e-9", "--promise", "alike,zero_sum"]) == 1
    assert capsys.readouterr().out.count("[broken_promise]") == 2
