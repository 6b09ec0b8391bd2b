"""Time: frame stacks, padded rollouts, recurrent memory and minibatches of sequences."""

from marlspec.sequences.history import stack_history
from marlspec.sequences.memory import Memory
from marlspec.sequences.padding import pad_rollout

__all__ = ["Memory", "pad_rollout", "stack_history"]
