"""What a checkpoint holds of an env, in types that load without running code."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from marlspec._compat.env_base import own_attributes, replaces_seeding
from marlspec.envs.env import Env
from marlspec.envs.functional import FunctionalEnv
from marlspec.layout.wrappers import base_envs, transforms_of, whole_state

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
        self._attributes, self._said = dict(self._plain_attributes()), set[str]()

    def save(self, last: TensorDictBase | None) -> dict[str, Any]:
        """With the `last` step only if the running episodes can go on from it."""
        state = stored(whole_state(self.env))
        lost = [key for key, value in state.items() if not _loads(value)]
        saved = {"env": {k: v for k, v in state.items() if k not in lost}, "is_whole": not lost}
        # An env that seeds a generator of its own may not save it.
        saved["holds_draws"] = not any(replaces_seeding(x, Env) for x in self.bases)
        for name, value in self._plain_attributes():
            if value != self._attributes.get(name):
                self._say(f"{name}, which has changed; make it a buffer or a part of the state")
        # Only a FunctionalEnv's state_dict is sure to hold all of its state.
        lost += [type(x).__name__ for x in self.bases if not isinstance(x, FunctionalEnv)][:1]
        if not lost and last is not None and not _loads(to_plain(last)):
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

    def _plain_attributes(self) -> Iterator[tuple[str, Any]]:
        """What users' classes keep outside their `state_dict`, in a form that can be compared."""
        pure = [x for x in self.bases if isinstance(x, FunctionalEnv)]
        for owner in (*pure[:1], *transforms_of(self.env)):
            cls = type(owner)
            saves_more = cls.get_extra_state not in (nn.Module.get_extra_state, Env.get_extra_state)
            if saves_more or cls.__module__.partition(".")[0] in ("torchrl", "marlspec"):
                continue
            for name, value in own_attributes(owner).items():
                if name in vars(nn.Module()):
                    continue
                if isinstance(value, Tensor):
                    value = value.detach().cpu().double().numpy()
                if isinstance(value, np.ndarray):
                    yield f"{cls.__name__}.{name}", value.tobytes()
                elif isinstance(value, int | float | str | list | tuple | dict | set):
                    yield f"{cls.__name__}.{name}", repr(value)


def _loads(value: Any) -> bool:
    if type(value) is Tensor:
        return True
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError):
        return False
    return True
