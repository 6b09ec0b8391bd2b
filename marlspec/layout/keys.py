"""The nested keys that TorchRL's losses, value estimators and transforms ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from marlspec.layout.leaves import FLAGS, Leaf, public
from marlspec.problems import Key, bad_argument, dotted


@dataclass(frozen=True)
class Keys:
    """One group's keys, without "next". The singular forms need exactly one such feature.

    `rewards` holds the team reward when the group has none of its own. The flags are the
    per-agent ones, which `Wiring.prepare` derives if the env has none. `prefix` is the key of the
    group's Composite.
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
    prefix: Key
    turn: Key | None = None

    @classmethod
    def of(cls, group: str, prefix: Key, leaves: Sequence[Leaf]) -> Keys:
        def find(kind: str, owner: str | None = group) -> tuple[Key, ...]:
            found = (public(x.key) for x in leaves if (x.kind, x.group) == (kind, owner))
            return tuple(dict.fromkeys(found))

        derived = {x: x for x in (*FLAGS, "advantage", "value_target")} | {"value": "state_value"}
        return cls(
            group,
            find("observation"),
            find("action"),
            find("reward") or find("reward", None),
            find("action_mask"),
            find("observation", None),
            next(iter(find("alive")), None),
            **{field: (*prefix, name) for field, name in derived.items()},
            prefix=prefix,
            turn=next((x.turn for x in leaves if x.group == group and x.turn), None),
        )

    def under(self, name: str) -> Key:
        """The key of this name in the group's Composite."""
        return (*self.prefix, name)

    def inner(self, key: Key) -> Key:
        """A key, relative to the group's Composite if it lies in there."""
        return key[len(self.prefix) :] if key[: len(self.prefix)] == self.prefix else key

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
        return self.under("action_log_prob")

    @property
    def action_value(self) -> Key:
        """A Q-network's value for each option."""
        return self.under("action_value")

    @property
    def chosen_action_value(self) -> Key:
        """A Q-network's value for the option that it chose."""
        return self.under("chosen_action_value")

    @property
    def state_action_value(self) -> Key:
        """A critic's value for a continuous action."""
        return self.under("state_action_value")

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
        keys = [key for key in getattr(self, field) if key != self.turn]
        if len(keys) != 1:
            message = f"it has {len(keys)} {field}, not one: {', '.join(map(dotted, keys))}"
            raise bad_argument(message, f"choose from .{field}", self.prefix)
        return keys[0]  # type: ignore[no-any-return]


def episode_key(reward: Key) -> Key:
    """Where TorchRL's `RewardSum` keeps the running total of a reward."""
    return (*reward[:-1], f"episode_{reward[-1]}")
