"""Other devices, damaged caches and changed libraries, with stand-ins."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from games import Counter, Drift
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import marlspec as ms
from marlspec.examples import Swarm
from marlspec.training import Wiring, evaluate

SMALL = {"envs": 3, "horizon": 3}


def actor_of(env):
    wiring = Wiring(env.layout, "agents")
    return wiring.actor(torch.nn.Linear(wiring.input_width, wiring.output_width))


def python(*arguments, cwd=None, path=None):
    variables = os.environ | ({"PYTHONPATH": path} if path else {})
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)


class Float64OnMps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype is torch.float64:
            assert result.device.type != "mps", f"{func} makes a float64 tensor on MPS"
        return result


def test_the_entropy_of_a_bounded_action_needs_no_float64_on_mps():
    from marlspec.training.bounded import BetweenBounds

    with FakeTensorMode(allow_non_fake_inputs=True), Float64OnMps():
        one = torch.ones(2, device="mps")
        assert BetweenBounds(one, one, torch.float32, -one, one).entropy().device.type == "mps"


def test_the_checker_sums_a_wide_observation_with_no_float64_on_mps():
    from marlspec.harness.plays import result as record

    try:
        with FakeTensorMode(allow_non_fake_inputs=True), Float64OnMps():
            assert record.condensed(torch.ones(2, record.WIDE + 1, device="mps"), 1).is_cpu
    finally:
        record._weights.cache_clear()


def test_a_trial_step_leaves_the_mps_generator_as_it_was(monkeypatch):
    """`compile(policy=)` plays one step twice in this way, and refuses if they differ."""
    from marlspec.envs.preflight import keeping_random_state

    mps = random.Random(0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda *_: mps.getstate())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, *_: mps.setstate(state))
    for keeping in (torch.random.fork_rng, keeping_random_state):
        with keeping():
            first = mps.random()
        assert mps.random() == first, keeping.__name__


def test_returns_are_summed_under_another_default_device():
    from marlspec.training.evaluation import Tally

    env = Swarm(**SMALL)
    batch, tally = env.rollout(3), Tally({"agents": Wiring(env.layout, "agents").rewards})
    with torch.device("meta"):  # as after torch.set_default_device("cuda")
        assert tally.add(batch)[1].lengths.tolist() == [3, 3, 3]


class Stop(BaseException):
    pass


def test_the_cpp_loop_gets_only_cpu_tensors_under_another_default_device(monkeypatch):
    """The real loop reads the others' pointers, and the process dies of a segmentation fault."""
    from marlspec.compile.rollouts import loop

    def kernel(*tensors):
        assert {x.device.type for x in tensors} == {"cpu"}
        raise Stop

    monkeypatch.setattr(loop, "compile_loop", lambda *_: kernel)
    env = Swarm(**SMALL, device="cpu")
    env.compile(policy=(actor := actor_of(env)))
    for default in ("cpu", "meta"):
        with pytest.raises(Stop), torch.device(default):
            env.rollout(2, actor, break_when_any_done=False)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_cache_file_counts_as_a_miss(tmp_path, monkeypatch):
    from marlspec.compile._compat import loops
    from marlspec.compile.rollouts import loop

    def compiling(*_):
        raise Stop

    (tmp_path / "key").write_bytes(b"")
    monkeypatch.setattr(loops, "_folder", lambda: tmp_path)
    monkeypatch.setattr(loops, "_key", lambda *_: "key")
    monkeypatch.setattr(loops, "_compile", compiling)
    monkeypatch.setattr(loop, "compile_step", lambda step, *_: step)
    env = Swarm(**SMALL)
    env.compile(policy=(actor := actor_of(env)))
    with pytest.raises(Stop):
        env.rollout(2, actor, break_when_any_done=False)


def test_a_folder_named_after_a_missing_library_does_not_hide_the_users_code(tmp_path):
    (tmp_path / "gymnasium").mkdir()
    script = "from marlspec._frames import owner; print(owner('my_env.py'))"
    root = str(Path(ms.__file__).parent.parent)
    assert python("-S", "-c", script, cwd=tmp_path, path=root).stdout.strip() == "user"


@pytest.fixture
def one_gpu(monkeypatch):
    """A started accelerator with one device, whose generator is this one."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda i: [generator][i].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda x, i: [generator][i].set_state(x))
    return generator


def test_generators_from_two_gpus_resume_on_one(one_gpu):
    from marlspec.envs.drivers.random_state import set_accelerator_states

    set_accelerator_states([torch.Generator().manual_seed(n).get_state() for n in (5, 6)])
    assert one_gpu.initial_seed() == 5


def test_a_seeded_run_on_the_cpu_leaves_cuda_unstarted(one_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: pytest.fail("CUDA was started"))
    assert len(evaluate(Swarm(**SMALL), episodes=3, seed=0).lengths) == 3


def test_a_hook_makes_its_tensors_on_the_envs_device():
    class Bare(Counter):
        def _reset(self, tensordict, **options):
            return self.pack(torch.zeros(*self.shape_of("team"), 2))

        def _step(self, tensordict):
            return self.pack(torch.zeros(4, 3, 2), reward=torch.zeros(4, 3, 1))

    layout = ms.Layout(4).group("team", 3, observe=ms.Real(2), act=ms.Real(2))
    for cls in (Drift, Bare):
        env = cls(layout=layout, device="meta", validate="shapes")
        assert env._reset(None)["team", "observation"].is_meta
    assert torch.empty(0).is_cpu


def test_an_env_on_the_cpu_plays_and_is_scored_under_another_default_device():
    with torch.device("meta"):
        assert evaluate(Drift(device="cpu"), episodes=4, seed=0).lengths.tolist() == [6] * 4


@pytest.mark.parametrize(
    ("holder", "name"), [(torch._C, "_SchemaInfo"), (torch.compiler, "_compile_session_context")]
)
def test_a_private_name_that_torch_drops_is_blamed_on_its_version(monkeypatch, holder, name):
    class Counting(Swarm):
        def observe(self, state):
            return {"agents": super().observe(state)["agents"].clone().add_(0)}

    env = Counting(**SMALL)
    env.compile(policy=(actor := actor_of(env)), backend="eager")
    monkeypatch.delattr(holder, name)
    with pytest.raises(RuntimeError, match=re.escape(torch.__version__)):
        env.rollout(2, actor, break_when_any_done=False)
    assert env.eager().rollout(2, actor).shape == (3, 2)
