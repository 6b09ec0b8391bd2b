"""The nested keys that TorchRL's losses, value estimators and transforms ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, dotted, refusal


@dataclass(frozen=True)
class Keys:
    """One group's keys, without "next". The singular forms need exactly one such feature.

    `rewards` holds the team reward when the group has none of its own. The flags are the
    per-agent ones, derived after collection; an env writes only those at the root.
    """

    group: str
    observations: tuple[Key, ...]
    actions: tuple[Key, ...]
    rewards: tuple[Key, ...]
    action_masks: tuple[Key, ...]
    shared: tuple[Key, ...]
    alive: Key | None
    done: Key
    terminated: Key
    truncated: Key
    value: Key
    advantage: Key
    value_target: Key

    @classmethod
    def of(cls, group: str, leaves: Sequence[Leaf]) -> Keys:
        def find(kind: str, owner: str | None = group) -> tuple[Key, ...]:
            return tuple(leaf.key for leaf in leaves if (leaf.kind, leaf.group) == (kind, owner))

        derived = ("done", "terminated", "truncated", "state_value", "advantage", "value_target")
        return cls(
            group,
            find("observation"),
            find("action"),
            find("reward") or find("reward", None),
            find("action_mask"),
            find("observation", None),
            next(iter(find("alive")), None),
            *((group, name) for name in derived),
        )

    @property
    def observation(self) -> Key:
        return self._only("observations")

    @property
    def action(self) -> Key:
        return self._only("actions")

    @property
    def reward(self) -> Key:
        return self._only("rewards")

    @property
    def action_mask(self) -> Key | None:
        return self._only("action_masks") if self.action_masks else None

    @property
    def log_prob(self) -> Key:
        """One joint log-probability for all of the group's actions."""
        return (self.group, "action_log_prob")

    @property
    def action_value(self) -> Key:
        """A Q-network's value for each option."""
        return (self.group, "action_value")

    @property
    def chosen_action_value(self) -> Key:
        """A Q-network's value for the option that it chose."""
        return (self.group, "chosen_action_value")

    @property
    def state_action_value(self) -> Key:
        """A critic's value for a continuous action."""
        return (self.group, "state_action_value")

    @property
    def per_agent(self) -> tuple[Key, ...]:
        """The keys that training adds and that losses need as `[..., agent, 1]`."""
        values = (self.value, self.chosen_action_value, self.state_action_value)
        flags = (self.done, self.terminated, self.truncated)
        return (self.advantage, self.value_target, *values, *flags)

    @property
    def episode_reward(self) -> Key:
        return episode_key(self.reward)

    def _only(self, field: str) -> Key:
        keys: tuple[Key, ...] = getattr(self, field)
        if len(keys) != 1:
            message = f"it has {len(keys)} {field}, not one: {', '.join(map(dotted, keys))}"
            raise refusal(message, f"choose from .{field}", (self.group,), "bad_argument")
        return keys[0]


def episode_key(reward: Key) -> Key:
    """Where TorchRL's `RewardSum` keeps the running total of a reward."""
    return (*reward[:-1], f"episode_{reward[-1]}")
