"""What TorchRL's networks, losses and value estimators need, derived from a layout."""

from marlspec.training.wiring import Wiring

__all__ = ["Wiring"]
