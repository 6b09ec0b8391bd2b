"""One small game, declared in each of the habits that hand-written envs have."""

import torch
from torchrl.data import Binary

import marlspec as ms
from marlspec.layout.flat import nest


def layout_of(root=True, own=True, key="a", envs=2, mortal=True):
    return ms.Layout(envs=envs, flags=root).group(
        "a", 3, observe=ms.Real(1), act=ms.Choice(2), mortal=mortal, flags=own, key=key
    )


PAIR = {"done": Binary(1, dtype=torch.bool), "terminated": Binary(1, dtype=torch.bool)}
HABITS = {
    "both": layout_of(),
    "agents alone": layout_of(root=False),
    "agents alone, with a state": layout_of(root=False).shared(observe={"state": ms.Real(1)}),
    "no trailing one": layout_of(root=ms.Flag(()), own=ms.Flag(())),
    "integers": layout_of(own=ms.Integer(1, 0, 1, torch.uint8)),
    "a pair of Binary": layout_of(root=PAIR, own=PAIR),
    "nested": layout_of(key=("teams", "red")),
    "nested, agents alone": layout_of(root=False, key=("teams", "red")),
    "no agent axis": layout_of().composite("a", ()),
    "per-env entry in the group": layout_of().shared(observe={"a": {"state": ms.Real(1)}}),
}


class Candles(ms.FunctionalEnv):
    """Agent i starts with i + 2 of wax, or one more in the odd envs, and is paid what it has left.

    The game ends when the last has burnt out.
    """

    layout = layout_of()

    def initial(self):
        *envs, agents = self.shape_of("a")
        odd = (torch.arange(self.batch_size.numel()) % 2).view(*envs, 1, 1)
        return {"wax": 2.0 + torch.arange(agents).view(-1, 1) + odd}

    def transition(self, state, action):
        wax = (state["wax"] - 1).clamp(min=0)
        over = (wax == 0).all(-2)
        root = self.layout.leaves.get(("done",))
        return ms.Step({"wax": wax}, wax, over if root is None else over.view(root.shape))

    def observe(self, state):
        wax, keys = state["wax"], self.layout.keys("a")
        seen = {keys.observation: wax} | {key: wax.sum(-2) for key in keys.shared}
        return nest(seen | ({keys.alive: wax > 0} if keys.alive else {}))
