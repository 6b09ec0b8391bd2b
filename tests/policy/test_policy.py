import copy
import linecache

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    MaskedCategorical,
    MultiAgentMLP,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
)

import marlspec as ms
from marlspec.examples import FuelMarket, Swarm
from marlspec.sequences import Memory

SEEN, ACTION, MASK, Q = (
    ("agents", k) for k in ("observation", "action", "action_mask", "action_value")
)
SWARM = Swarm.layout
GRID = ms.Layout(2).group("agents", 6, observe=ms.Real(4), act=ms.Choice(3, masked=True))


def problems(policy, layout=SWARM, **options):
    try:
        return ms.check_policy(policy, layout, **options).problems
    except ms.SpecError as error:
        return error.problems


def module(function, out=ACTION, reads=(SEEN,)):
    return TensorDictModule(function, list(reads), [out])


def gaussian(net):
    keys = [("agents", "loc"), ("agents", "scale")]
    return ProbabilisticActor(
        TensorDictModule(nn.Sequential(net, NormalParamExtractor()), [SEEN], keys),
        in_keys=dict(zip(("loc", "scale"), keys)),
        out_keys=[ACTION],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def greedy(mask=None):
    keys = [ACTION, Q, ("agents", "chosen_action_value")]
    return QValueModule("categorical", action_value_key=Q, out_keys=keys, action_mask_key=mask)


class Normed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4, **options), nn.Dropout(), nn.Linear(4, 4))

    def forward(self, x):
        return self.layers(x.reshape(-1, 4)).reshape(x.shape)


def remembering(cell="lstm"):
    head = module(nn.Sequential(nn.Linear(8, 2), nn.Tanh()), reads=[("agents", "memory")])
    return TensorDictSequential(Memory(SWARM, "agents", 8, cell=cell), head)


def masked_actor():
    logits = module(nn.Linear(4, 3), ("agents", "logits"))
    keys = {"logits": ("agents", "logits"), "mask": MASK}
    return ProbabilisticActor(
        logits, keys, [ACTION], distribution_class=MaskedCategorical, return_log_prob=True
    )


def single_agent_lstm():
    lstm = LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="hidden")
    return TensorDictSequential(lstm, module(nn.Linear(8, 1), "action", ["hidden"]))


CORRECT = {
    "mlp": lambda: (gaussian(MultiAgentMLP(4, 4, 5, centralized=False, share_params=True)), SWARM),
    "own weights": lambda: (
        gaussian(MultiAgentMLP(4, 4, 5, centralized=True, share_params=False)),
        Swarm(),
    ),
    "batch norm": lambda: (gaussian(Normed()), SWARM),
    "batch statistics": lambda: (gaussian(Normed(track_running_stats=False)), SWARM),
    "lazy": lambda: (gaussian(nn.LazyLinear(4)), SWARM),
    "masked": lambda: (masked_actor(), GRID),
    "q": lambda: (TensorDictSequential(module(nn.Linear(4, 3), Q), greedy(MASK)), GRID),
    "critic": lambda: (
        module(
            lambda x, a: (x[..., :2] * a).sum(-1, True),
            ("agents", "state_action_value"),
            [SEEN, ACTION],
        ),
        SWARM,
    ),
    "lstm": lambda: (remembering(), SWARM),
    "gru": lambda: (policy := remembering("gru"), policy[0].attach(Swarm())),
    "stock lstm": lambda: (single_agent_lstm(), ms.Layout(None).shared(ms.Real(4), act=ms.Real(1))),
    "random": lambda: (ms.RandomPolicy(FuelMarket()), FuelMarket()),
    "random masked": lambda: (ms.RandomPolicy(GRID), GRID),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_policies_pass(name):
    report = ms.check_policy(*CORRECT[name]())
    assert (report.problems, report.skipped) == ([], {})


class Cell(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.cell, self.fault, self.kept = nn.GRUCell(4, 2), fault, None

    def forward(self, x, h, starts):
        h = torch.zeros_like(x[..., :2]) if h is None or self.fault == "forgets" else h
        h = h if self.fault == "never clears" else h * ~starts.unsqueeze(-1)
        h = self.cell(x.reshape(-1, 4), h.reshape(-1, 2)).view_as(h)
        return h.tanh(), h


def cell(fault):
    state = ("agents", "h")
    return TensorDictModule(Cell(fault), [SEEN, state, "is_init"], [ACTION, ("next", *state)])


class OnTheModule(nn.Module):
    total = 0.0

    def forward(self, x):
        self.total = self.total + 0.1
        return (x[..., :2] + self.total).tanh()


class AlongAgents(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 2, batch_first=True)

    def forward(self, x):
        return self.gru(x.reshape(-1, *x.shape[-2:]))[0].reshape(*x.shape[:-1], 2)


def stock_gru_on_the_group():
    gru = GRUModule(
        input_size=4,
        hidden_size=2,
        in_keys=["observation", "h"],
        out_keys=["action", ("next", "h")],
    )

    def policy(data):
        group = data["agents"].copy()
        group["is_init"] = data["is_init"].unsqueeze(-2).expand(*group.shape, 1)
        gru(group)
        data["agents", "action"] = group["action"]
        data["next", "agents"] = group["next"]
        return data

    return policy


LOG_PROB, VALUE = ("agents", "action_log_prob"), ("agents", "state_value")
FAULTY = {
    "baked in": (lambda: module(lambda x: x.reshape(32, 5, 4)[..., :2]), SWARM, "crash"),
    "squeezed": (lambda: module(lambda x: x[..., :2].squeeze()), SWARM, "batch_collapsed"),
    "centred": (lambda: module(lambda x: (x - x.mean(0))[..., :2].tanh()), SWARM, "samples_mixed"),
    "no agents": (lambda: module(lambda x: x.mean(-2)[..., :2]), SWARM, "missing_agent_axis"),
    "one-hot": (lambda: module(lambda m: m.long(), reads=[MASK]), GRID, "wrong_encoding"),
    "unsquashed": (lambda: module(nn.Linear(4, 2)), SWARM, "out_of_range"),
    "no mask": (
        lambda: TensorDictSequential(module(nn.Linear(4, 3), Q), greedy()),
        GRID,
        "mask_ignored",
    ),
    "explores past": (
        lambda: TensorDictSequential(
            masked_actor(), lambda d: d.set(ACTION, torch.randint_like(d[ACTION], 3))
        ),
        GRID,
        "mask_ignored",
    ),
    "log-prob": (
        lambda: TensorDictModule(lambda x: (x[..., :2], x[..., :2]), [SEEN], [ACTION, LOG_PROB]),
        SWARM,
        "extra_axis",
    ),
    "flat value": (lambda: module(lambda x: x.sum(-1), VALUE), SWARM, "missing_trailing_one"),
    "root action": (lambda: module(lambda x: x[..., :2], "action"), SWARM, "missing_key"),
    "misspelt input": (
        lambda: module(nn.Linear(4, 2), reads=[("agents", "obs")]),
        SWARM,
        "missing_key",
    ),
    "nan": (lambda: module(lambda x: x[..., :1].log(), VALUE), SWARM, "non_finite"),
    "in place": (lambda: module(lambda x: x.mul_(0.5)[..., :2]), SWARM, "input_mutated"),
    "forgets": (lambda: cell("forgets"), SWARM, "memory_not_carried"),
    "never clears": (lambda: cell("never clears"), SWARM, "memory_not_cleared"),
    "on the module": (lambda: module(OnTheModule()), SWARM, "memory_not_cleared"),
    "along agents": (lambda: module(AlongAgents()), SWARM, "agents_as_time"),
    "stock gru": (stock_gru_on_the_group, SWARM, "agents_as_time"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_each_fault_gives_one_problem(name):
    make, layout, code = FAULTY[name]
    torch.manual_seed(0)
    found = problems(make(), layout)
    assert [problem.code for problem in found] == [code], found


def test_a_sound_cell_of_ones_own_passes():
    assert not problems(cell(None))


def test_the_line_that_mixes_samples_is_given():
    def centred(x):
        mean = x.mean(0, keepdim=True)
        return (x - mean)[..., :2].tanh()

    (problem,) = problems(centred, in_keys=[SEEN], out_keys=[ACTION])
    assert "x.mean(0" in linecache.getline(*problem.location)


@pytest.mark.parametrize("wrap", [lambda policy: policy, lambda policy: lambda data: policy(data)])
def test_the_policy_and_the_random_state_are_left_as_they_were(wrap):
    policy = gaussian(Normed())
    policy[0].module[1].eval()
    weights, state = copy.deepcopy(policy.state_dict()), torch.get_rng_state()
    modes = [part.training for part in policy.modules()]
    ms.check_policy(wrap(policy), SWARM)
    torch.testing.assert_close(policy.state_dict(), weights, rtol=0, atol=0)
    assert [part.training for part in policy.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


def test_check_takes_a_policy():
    report = ms.diagnose(
        lambda: TransformedEnv(Swarm(), InitTracker()), policy=cell("forgets"), steps=3
    )
    assert [(p.code, p.check) for p in report.problems] == [("memory_not_carried", "policy")]


@pytest.mark.slow
def test_a_graph_network_that_pools_over_the_batch():
    GATConv = pytest.importorskip("torch_geometric.nn").GATConv

    class Attention(nn.Module):
        def __init__(self, per_sample):
            super().__init__()
            self.gat, self.head, self.per_sample = GATConv(4, 8), nn.Linear(8, 3), per_sample

        def forward(self, nodes):
            flat = nodes.reshape(-1, 4)
            index = torch.arange(len(flat)).view(-1, 6)
            hidden = self.gat(flat, torch.stack([index.flatten(), index.roll(1, 1).flatten()]))
            if self.per_sample:
                return self.head(hidden.view(*nodes.shape[:-1], 8).mean(-2))
            return self.head(hidden.mean(0, keepdim=True))

    layout = ms.Layout(1).shared(ms.Real("node=6 4"), act=ms.Choice(3))
    keys = {"in_keys": ["observation"], "out_keys": ["action_value"]}
    (problem,) = problems(Attention(False), layout, **keys)
    assert (problem.code, problem.got) == ("batch_collapsed", "float32[1, 3]")
    assert "32 samples" in problem.message and "mean(0" in linecache.getline(*problem.location)
    assert not problems(Attention(True), layout, **keys)


def test_a_window_axis_on_top_of_a_growing_observation():
    class Reader(nn.Module):
        def __init__(self, flattens):
            super().__init__()
            self.lstm, self.flattens = nn.LSTM(10, 1, batch_first=True), flattens

        def forward(self, x, mask):
            out = self.lstm(x.flatten(0, -3) if self.flattens else x)[0].reshape(mask.shape)
            return (out * mask).sum(-1, keepdim=True)

    layout = ms.Layout(1).group("agents", 1, observe=ms.Real("length=? 10"), act=ms.Real(1))
    keys = {"in_keys": [SEEN, ("agents", "observation_mask")], "out_keys": [ACTION]}
    (problem,) = problems(Reader(False), layout, **keys)
    assert "lstm (LSTM) raised" in problem.message
    assert problem.got == "float32[env=1, agent=1, length=3, 10]"
    assert not problems(Reader(True), layout, **keys)


@pytest.mark.parametrize("name", ["advantage", "value_target", "state_value"])
def test_a_training_key_that_would_broadcast_is_refused(name):
    (problem,) = problems(module(lambda seen: seen.sum(-1), ("agents", name)))
    assert problem.code == "missing_trailing_one" and "unsqueeze(-1)" in problem.hint


def test_memory_that_the_env_does_not_carry_is_refused():
    memory = Memory(SWARM, "agents", 3, in_key=SEEN, input_size=4)
    policy = TensorDictSequential(
        memory, module(lambda x: x[..., :2].tanh(), reads=[memory.out_keys[0]])
    )
    assert problems(policy, memory.attach(Swarm())) == []
    (problem,) = problems(policy, TransformedEnv(Swarm(), InitTracker()))
    assert problem.code == "memory_not_carried" and "attach" in problem.hint
