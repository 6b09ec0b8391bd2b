"""What TorchRL's networks, losses and value estimators need, and the score of a policy."""

from marlspec.training.evaluation import evaluate
from marlspec.training.wiring import Wiring

__all__ = ["Wiring", "evaluate"]
