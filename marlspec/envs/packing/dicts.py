"""Copying flat `{key: tensor}` dicts."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from marlspec.problems import Key


def own(values: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Copies that nobody else holds, without gradients."""
    copies = {}
    for key, value in values.items():  # a comprehension would cost each step a call
        copies[key] = (value.detach() if value.requires_grad else value).clone()
    return copies
