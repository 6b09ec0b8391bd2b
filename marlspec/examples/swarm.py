"""The shortest example: continuous actions, one group."""

from __future__ import annotations

from typing import Any

import torch

import marlspec as ms


class Swarm(ms.FunctionalEnv):
    """Agents with inertia steer to the origin, and pay for their squared distance from it."""

    layout = ms.Layout(envs=32, horizon=100).group(
        "agents", 5, observe=ms.Real(4, low=-1, high=1), act=ms.Real(2, low=-1, high=1)
    )

    def initial(self) -> dict[str, Any]:
        pos = torch.rand(*self.shape_of("agents"), 2, device=self.device) - 0.5
        return {"pos": pos, "vel": torch.zeros_like(pos)}

    def transition(self, state: dict[str, Any], action: dict[str, Any]) -> ms.Step:
        vel = 0.75 * state["vel"] + 0.1 * action["agents"]
        pos = (state["pos"] + 0.1 * vel).clamp(-1, 1)
        reward = -pos.square().sum(-1, keepdim=True)
        return ms.Step({"pos": pos, "vel": vel}, reward={"agents": reward})

    def observe(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"agents": torch.cat([state["pos"], state["vel"]], -1)}
