"""`Swarm` again, written for one env."""

from __future__ import annotations

from typing import Any

import torch

import marlspec as ms
from marlspec.examples.swarm import Swarm


class VmapSwarm(ms.VmapEnv):
    """Agents with inertia steer to the origin. Every tensor in a hook starts with the agents."""

    layout = Swarm.layout

    def initial(self) -> dict[str, Any]:
        position = torch.rand(*self.shape_of("agents"), 2, device=self.device) - 0.5  # [agent, 2]
        return {"pos": position, "vel": torch.zeros_like(position)}

    def transition(self, state: dict[str, Any], action: dict[str, Any]) -> ms.Step:
        velocity = 0.75 * state["vel"] + 0.1 * action["agents"]
        position = (state["pos"] + 0.1 * velocity).clamp(-1, 1)
        distances = position.square().sum(1, keepdim=True)  # [agent, 1]
        return ms.Step({"pos": position, "vel": velocity}, reward=-distances)

    def observe(self, state: dict[str, Any]) -> torch.Tensor:
        return torch.cat([state["pos"], state["vel"]], 1)
