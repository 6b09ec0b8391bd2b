"""Completing a step's flags from those that its hook wrote, the horizon and the deaths."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from marlspec.layout.endings import DONE, TERMINATED, TRUNCATED, Level, one_flag, per_env
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import FLAGS
from marlspec.layout.validation.flag_rules import AgentsEndTogether, flag_rules
from marlspec.layout.validation.rules import Rule, align
from marlspec.problems import Key, refusal

Values = dict[Key, Tensor]


class Flags:
    """A hook writes the env's flags, in the root's form or else as `[env, 1]`, or any declared.

    Attributes:
        leaves: The declared flags, and `written` those with any others that a hook may write.
        lasting: The keys of those that can be set while an episode goes on.
        checked: The keys that, once written, must be held to the other flags.
        restarts_whole_envs: Whether a reset of only some of an env's agents must be refused.
    """

    def __init__(self, layout: Layout, device: torch.device, keeps_episodes: bool) -> None:
        self.endings = endings = layout.endings
        if not endings.levels:
            hint = "leave out flags=False, or give a group flags=True"
            raise refusal("the layout has no flags, so no episode could end", hint)
        self.leaves = [leaf for level in endings.levels for leaf in level.flags.values()]
        for leaf in (x for x in self.leaves if x.agent is not None):
            raise refusal("agents' flags must have one form", "declare one for all", leaf.key)
        for leaf in (x for x in self.leaves if not x.axes):
            message = "TorchRL takes no flag with an empty shape"
            raise refusal(message, "give it a trailing axis, with ms.Flag(1)", leaf.key)
        self.root = endings.levels[0]
        if self.root.done.key != DONE:  # the env's flags are then passed on, and not handed out
            can_cut = all("truncated" in level.flags for level in endings.outermost)
            names = FLAGS[: 2 + can_cut]
            for key in ((x,) for x in names if (x,) in layout.leaves):
                raise refusal("the env's own flag goes by this name", "rename the entry", key)
            self.root = Level((), {x: one_flag((x,), layout.batch_size) for x in names})
        self.below = [level for level in endings.levels if level is not self.root]
        self.written = list({x.key: x for x in (*self.root.flags.values(), *self.leaves)}.values())
        self.false = {
            leaf.key: torch.zeros(leaf.shape, dtype=leaf.dtype, device=device)
            for leaf in self.written
        }
        self.keys = [leaf.key for leaf in self.leaves]
        self.undeclared = [key for key in self.false if key not in self.keys]
        usual_form = (self.root.done.shape, torch.bool)
        self.is_default = (
            set(self.keys) == {DONE, TERMINATED, TRUNCATED}
            and all((leaf.shape, leaf.dtype) == usual_form for leaf in self.leaves)
            and endings.is_usual
        )
        self.lasting = [x for x in self.keys if not (endings.is_usual and x[0] in FLAGS)]
        self.checked = [key for key in self.false if key not in (TERMINATED, TRUNCATED)]
        is_split = not endings.is_usual and (endings.needs_all or bool(endings.levels[0].prefix))
        self.restarts_whole_envs = is_split and (endings.needs_all or keeps_episodes)

    def rules(self, layout: Layout) -> Iterator[Rule]:
        """What completed flags must satisfy."""
        yield from flag_rules(layout.all_leaves)
        if self.restarts_whole_envs and not self.endings.needs_all:
            yield AgentsEndTogether(self.endings)

    def filled(self, value: bool) -> Tensor:
        """One of the env's flags, with this value in every env."""
        return torch.full_like(self.false[self.root.done.key], value)

    def clear(self, out: Values) -> None:
        """Set every flag to False, as at the start of an episode."""
        for key in self.undeclared:
            out.pop(key, None)
        for key in self.keys:
            out[key] = self.false[key].clone()

    def follow_alive(self, flags: Values, before: Values, after: Values) -> None:
        """Update the `flags` of agents that have died or been born with no step between."""
        for level in (x for x in self.endings.levels if x.alive):
            alive, was_alive = after[level.alive or ()], before[level.alive or ()]
            for name, leaf in level.flags.items():
                old = flags[leaf.key]
                new = align(~alive.squeeze(-1), old) & (name in ("done", "terminated"))
                is_same = align((alive == was_alive).squeeze(-1), old)
                flags[leaf.key] = old.where(is_same, new.to(old.dtype))

    def complete(self, out: Values, late: Tensor | None) -> None:
        """Add every declared flag to `out`. `late` is `[env, 1]`, True at the horizon."""
        if self.is_default and DONE not in out:
            terminated, truncated = out.get(TERMINATED), out.get(TRUNCATED)
            if late is not None:
                truncated = late if truncated is None else truncated | late
            elif truncated is None:
                truncated = self.false[DONE].clone()
            if terminated is None:
                out[TERMINATED] = self.false[DONE].clone()
            out[TRUNCATED] = truncated
            out[DONE] = truncated.clone() if terminated is None else terminated | truncated
            return
        root = self.root.done
        ended, cut = self._complete(self.root, out, late, None, None)
        ended, cut = (per_env(root, flag).all(-1, keepdim=True) for flag in (ended, cut))
        for level in self.below:
            self._complete(level, out, late, ended, cut)
        for key in self.undeclared:
            del out[key]

    def _complete(
        self, level: Level, out: Values, late: Any, ended: Any, cut: Any
    ) -> tuple[Tensor, Tensor]:
        """`ended` and `cut` say whether each env has terminated, and whether it is truncated."""
        false = self.false[level.done.key].bool()

        def spread(flag: Tensor | None) -> Tensor:
            return false if flag is None else align(flag.squeeze(-1), false) | false

        keys = (level.done.key, (*level.prefix, "terminated"), (*level.prefix, "truncated"))
        done, terminated, truncated = (out[x].bool() if x in out else None for x in keys)
        dead = spread(~out[level.alive]) if level.alive else false
        is_derived = done is None and terminated is None
        if terminated is None and truncated is None and done is not None and level.done.group:
            truncated = done & spread(cut) & ~dead  # a bare `done` does not say why
        if terminated is None:
            stopped = false if truncated is None else truncated
            terminated = spread(ended) | dead if done is None else done & ~stopped
        gone = dead if is_derived or level.alive or not level.done.group else terminated
        follows_env = cut is not None and done is None and truncated is None
        cut_off = spread(cut if follows_env else late) & ~gone
        truncated = cut_off if truncated is None else truncated | cut_off
        done = terminated | truncated if done is None else done | cut_off
        found = dict(zip(keys, (done, terminated, truncated)))
        for leaf in level.flags.values():
            if leaf.key in found:
                out[leaf.key] = found[leaf.key].to(leaf.dtype, copy=True)
            elif leaf.key not in out:
                out[leaf.key] = self.false[leaf.key].clone()
        if "truncated" not in level.flags:  # TorchRL then reads done alone as a truncation
            truncated = truncated | (done & ~terminated)
        return terminated, truncated
