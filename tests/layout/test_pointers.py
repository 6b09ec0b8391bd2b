import pickle

import pytest
import torch

import marlspec as ms

ACT = {"pick": ms.Choice("order", masked=True), "help": ms.Choice("robots", one_hot=True)}
LAYOUT = ms.Layout(2, 4).group("robots", 3, observe={"orders": ms.Real("order<=6 2")}, act=ACT)


@pytest.mark.parametrize("name", ["layout.yaml", "layout.json"])
def test_a_pointer_follows_its_axis_through_a_file(tmp_path, name):
    LAYOUT.save(tmp_path / name)
    loaded = ms.Layout.load(tmp_path / name)
    assert loaded == LAYOUT == pickle.loads(pickle.dumps(LAYOUT))
    leaves = loaded.resize(order=9, robots=5).leaves
    assert (leaves["robots", "pick"].n, leaves["robots", "help"].n) == (9, 5)
    assert str(leaves["robots", "orders"]) == "float32[env=2, agent=5, order<=9, 2]"
    assert leaves["robots", "pick_mask"].shape == (2, 5, 9)


def test_a_pointer_may_come_before_its_group():
    layout = ms.Layout(2).group("cats", 2, observe=None, act=ms.Choice("mice", masked=True))
    with pytest.raises(ms.SpecError, match="'mice' has no size"):
        layout.build()
    assert layout.group("mice", 7, observe=ms.Real(1), act=None).leaves["cats", "action"].n == 7


def one(observe, act):
    return ms.Layout(2).group("team", 2, observe=observe, act=act)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.Choice("order=6"), "cannot read"),
        (lambda: one(ms.Real("t=?"), ms.Choice("t")), "cannot follow"),
        (lambda: one(ms.Real("t=?"), None).resize(t=3), "has no size"),
        (lambda: one(ms.Real("t=300"), ms.Choice("t", dtype=torch.uint8)), "limit of 256"),
        (lambda: one(None, ms.Choice([2, 3], "t=2")).resize(t=3), "slot sizes"),
        (lambda: one(ms.Real("t=2", low=[0, 1]), None).resize(t=3), "broadcast"),
        (lambda: LAYOUT.resize(orders=3), "did you mean 'order'"),
        (lambda: LAYOUT.resize(order=0), "at least 1"),
    ],
)
def test_what_cannot_follow_is_refused(call, message):
    with pytest.raises(ms.SpecError, match=message):
        call()


class Depot(ms.FunctionalEnv):
    layout = LAYOUT

    def initial(self):
        return {"orders": torch.rand(*self.shape_of("robots"), 2, 2)}

    def transition(self, state, action):
        return ms.Step(state, action["robots"]["pick"].float().unsqueeze(-1))

    def observe(self, state):
        return {"robots": {"orders": state["orders"]}}


class SharedDepot(ms.VmapEnv):
    layout = one(None, ms.Choice("order", 3, masked=True)).shared({"orders": ms.Real("order<=6")})

    def initial(self):
        return {"orders": torch.rand(2)}

    def transition(self, state, action):
        return ms.Step(state, action["team"].float().sum(-1, keepdim=True))

    def observe(self, state):
        return {"orders": state["orders"]}


@pytest.mark.parametrize(
    ("make", "key"), [(Depot, ("robots", "pick")), (SharedDepot, ("team", "action"))]
)
def test_the_padding_masks_a_pointer(make, key):
    env = make(envs=5, order=4)
    data = env.rollout(4)
    assert data[env.layout.leaves[key].mask].flatten(0, -2).eq(torch.arange(4) < 2).all()
    given = env.rand_action(env.reset())
    given[key] = torch.full_like(given[key], 2)
    with pytest.raises(ms.SpecError, match="mask forbids"):
        env.step(given)
