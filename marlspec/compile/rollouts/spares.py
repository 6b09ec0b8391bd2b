"""A start for each env, made ahead of time, so that a step need not call `initial` for all.

An env that finishes takes its spare. When one finishes whose spare is used, all are made anew.
Which are used does not depend on what they hold, so the starts keep their distribution.
"""

from __future__ import annotations

from torch import Tensor

from marlspec.compile._compat.graphs import Trace
from marlspec.compile.rollouts.values import Named, joined, part
from marlspec.envs.episodes import Values
from marlspec.envs.gate import Gate, Raw
from marlspec.envs.hooks import HookDynamics
from marlspec.envs.packing.dicts import own

USED = ("used",)  # [env, 1]
CHEAP = 2**14  # elements worked out; so few cost a step less than leaving the loop now and then


def make_spares(dynamics: HookDynamics, gate: Gate) -> Named:
    """With their observations, if one env's cannot depend on the others."""
    state = dynamics.initial(gate)
    is_apart = dynamics.keeps_envs_apart and not dynamics.plan.ragged
    seen = dynamics.observe(gate, own(state)) if is_apart else {}
    return {("spare", *key): x.contiguous() for key, x in joined(state=state, seen=seen).items()}


def is_costly(making: Trace) -> bool:
    results = (node.meta.get("val") for node in making.graph.graph.nodes)
    return sum(x.numel() for x in results if isinstance(x, Tensor)) > CHEAP


class FromSpares(HookDynamics):
    """Resets as another dynamics does, with the spares in place of its hooks' results."""

    def __init__(self, usual: HookDynamics, values: Named) -> None:
        super().__init__(usual.env, usual.plan)
        self.usual = usual
        self.state, self.seen = part(values, "spare", "state"), part(values, "spare", "seen")

    def initial(self, gate: Gate) -> Raw:
        return dict(self.state)

    def observe(self, gate: Gate, state: Values) -> Raw:
        return dict(self.seen) or self.usual.observe(gate, state)
