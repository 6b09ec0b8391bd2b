"""Copying flat `{key: tensor}` dicts."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from marlspec.problems import Key


def own(values: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Copies that nobody else holds, without gradients."""
    return {k: (v.detach() if v.requires_grad else v).clone() for k, v in values.items()}
