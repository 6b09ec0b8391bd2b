"""What a checkpoint holds of an env, in types that load without running code."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from marlspec._compat.env_base import replaces_seeding
from marlspec.envs.attributes import Changes, is_of_a_library
from marlspec.envs.attributes.trees import is_readable
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.layout.wrappers import all_transforms, base_envs, whole_state
from marlspec.problems import refusal

Plain = tuple[torch.Size, dict[str, Any]]
TENSORDICT, ARRAY = "marlspec.tensordict", "marlspec.array"


def to_plain(data: TensorDictBase) -> Plain:
    """Each level keeps its batch size."""
    entries = {k: to_plain(v) if isinstance(v, TensorDictBase) else v for k, v in data.items()}
    return data.batch_size, entries


def from_plain(plain: Plain, device: Any = None) -> TensorDictBase:
    """The inverse of `to_plain`."""
    batch_size, entries = plain
    entries = {k: from_plain(v, device) if isinstance(v, tuple) else v for k, v in entries.items()}
    return TensorDict(entries, batch_size, device=device)


def stored(value: Any) -> Any:
    """A `state_dict`, with its tensordicts and NumPy arrays in plain types."""
    if isinstance(value, TensorDictBase):
        return {TENSORDICT: to_plain(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {ARRAY: torch.from_numpy(np.array(value))}
    if isinstance(value, Mapping):
        return {key: stored(entry) for key, entry in value.items()}
    return type(value)(map(stored, value)) if type(value) in (list, tuple) else value


def restored(value: Any) -> Any:
    """The inverse of `stored`."""
    if isinstance(value, Mapping):
        if TENSORDICT in value:
            return from_plain(value[TENSORDICT])
        if ARRAY in value:
            return value[ARRAY].numpy()[()]
        return {key: restored(entry) for key, entry in value.items()}
    return type(value)(map(restored, value)) if type(value) in (list, tuple) else value


class EnvSaver:
    """Takes all that it can of an env and its wrappers, and warns once of the rest."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self.bases = env, base_envs(env)
        # A marlspec env saves its own attributes, and TorchRL's classes what they need.
        owners = (x for x in (*self.bases, *all_transforms(env)) if not isinstance(x, Env))
        self._changes = [(x, Changes(x)) for x in owners if _is_the_users(x)]
        self._said = set[str]()

    def save(self, last: TensorDictBase | None) -> dict[str, Any]:
        """With the `last` step only if the running episodes can go on from it."""
        state = stored(whole_state(self.env))
        lost = [key for key, value in state.items() if not is_loadable(value)]
        saved = {"env": {k: v for k, v in state.items() if k not in lost}, "is_whole": not lost}
        # An env that seeds a generator of its own may not save it.
        saved["holds_draws"] = not any(replaces_seeding(x, Env) for x in self.bases)
        saved["attributes"] = [changes.save(owner) for owner, changes in self._changes]
        # Only a FunctionalEnv's state_dict is sure to hold all of its state.
        lost += [type(x).__name__ for x in self.bases if not isinstance(x, FunctionalEnv)][:1]
        if not lost and last is not None and not is_loadable(to_plain(last)):
            lost = ["a step that holds more than tensors"]
        if lost:
            self._say(f"all of {', '.join(lost)}, so new episodes start at each checkpoint")
        return saved | {
            "goes_on": not lost,
            "last": None if lost or last is None else to_plain(last),
        }

    def _say(self, what: str) -> None:
        if what not in self._said:
            self._said.add(what)
            warnings.warn(f"the checkpoint cannot hold {what}", stacklevel=2)

    def load(self, attributes: list[dict[str, Any]]) -> None:
        """Put back the plain attributes that had changed, less those that hold a simulator."""
        for (owner, changes), saved in zip(self._changes, attributes):
            is_transform = not isinstance(owner, EnvBase)
            trees = saved["trees"].items()
            readable = {k: x for k, x in trees if is_transform or is_readable(x)}
            restorer, lost = changes.read(owner, saved | {"trees": readable})
            if lost and is_transform:
                message = f"{type(owner).__name__}.{lost[0]} had changed to an object that it lacks"
                raise refusal(message, "assign that object before resuming", code="bad_state")
            restorer.apply()


def _is_the_users(owner: nn.Module) -> bool:
    """Whether its class is a user's, and leaves its saving to torch."""
    return not is_of_a_library(owner) and type(owner).get_extra_state is nn.Module.get_extra_state


def is_loadable(value: Any) -> bool:
    if type(value) is Tensor:
        return True
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError):
        return False
    return True
