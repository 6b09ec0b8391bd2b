"""Returns and lengths of whole episodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.envs import EnvBase, ExplorationType, exploration_type, set_exploration_type

from marlspec._compat.env_base import HookedEnv
from marlspec.envs.drivers.collecting import batches, carry_of, reseed, warn_of_lost_state
from marlspec.envs.drivers.eager import driver_of
from marlspec.envs.drivers.random_state import seed_torch
from marlspec.envs.env_mask import grow
from marlspec.envs.preflight import keeping_torch_state
from marlspec.envs.random_policy import RandomPolicy
from marlspec.layout.axes import whole
from marlspec.layout.layout import Layout
from marlspec.layout.leaves import Leaf
from marlspec.layout.reading import require_env
from marlspec.layout.rewards import Rewards, RewardWeights
from marlspec.layout.wrappers import innermost
from marlspec.problems import bad_argument, dotted
from marlspec.sequences.memory import with_memory
from marlspec.sequences.padding import pad_rollout
from marlspec.training.frozen import not_learning
from marlspec.training.given import Overruled, fixed_policies, refuse_path
from marlspec.training.presence import living
from marlspec.training.reading import marking_absent

MOST_STEPS = 32  # of one batch, so that pictures fit in memory and few steps are played in vain
MAX_LENGTH = 10_000


@dataclass(frozen=True)
class Evaluation:
    """Whole episodes.

    Attributes:
        returns: For each group, each agent's sum of rewards, as `[episode, agent]`.
        lengths: The steps of each, as `[episode]`.
        info: Each declared info at the episode's last step, as `[episode, ...]`. A shared one
            goes by its name, and a group's by a name such as "allies.kills".
        played: For each group, whether each agent was ever alive, as `[episode, agent]`.
    """

    returns: dict[str, Tensor]
    lengths: Tensor
    info: dict[str, Tensor] = field(default_factory=dict)
    played: dict[str, Tensor] = field(default_factory=dict)


def infos_of(layout: Layout) -> dict[str, Leaf]:
    """By the names that `Evaluation.info` has, which leave out the usual key "info"."""
    leaves = [x for x in layout.tensors.values() if x.kind == "info" and x.agent is None]
    names = [dotted(tuple(n for n in x.key[:-1] if n != "info") + x.key[-1:]) for x in leaves]
    return {
        name if names.count(name) == 1 else dotted(leaf.key): leaf
        for name, leaf in zip(names, leaves)
    }


class Tally:
    """Sums the rewards of each env's running episode, from one batch to the next."""

    def __init__(self, rewards: Mapping[str, Rewards]) -> None:
        self.rewards = rewards
        self.layout = next(iter(rewards.values())).layout
        self.infos = infos_of(self.layout)
        # [env, column]: the steps, then each agent's return, then the steps that each was alive
        self.totals: Tensor | None = None
        # [env, time, agent] of the last batch: who has been alive in the episode so far
        self.has_played: dict[str, Tensor] = {}

    def add(self, batch: TensorDictBase) -> tuple[Tensor, Evaluation]:
        """The episodes that end in an `[env, time]` batch, by time, and the env of each."""
        after, steps = pad_rollout(batch["next"]), batch.shape[-1]
        done = _ended(after, self.layout).view(-1, steps).cpu()
        paid = [x.per_agent(after).reshape(*done.shape, -1).cpu() for x in self.rewards.values()]
        alive = [
            torch.ones_like(x) if flag is None else flag.reshape(x.shape).to(x)
            for x, flag in zip(paid, (living(batch, self.layout, g) for g in self.rewards))
        ]
        gains = torch.cat([torch.ones(*done.shape, 1, device="cpu"), *paid, *alive], -1).double()
        totals: Any = 0 if self.totals is None else self.totals
        if self.totals is not None and totals.ndim:  # a checkpoint of format 2 lacks the last part
            totals = pad(totals, (0, gains.shape[-1] - totals.shape[-1]), value=1)
        ended, were_alive, agents = [], [], [x.shape[-1] for x in paid]
        for t in range(steps):
            totals = totals + gains[:, t]
            ended.append(totals[done[:, t]])
            were_alive.append(totals[:, -sum(agents) :] != 0)
            totals = totals.masked_fill(done[:, t, None], 0)
        self.totals = totals
        self.has_played = dict(zip(self.rewards, torch.stack(were_alive, 1).split(agents, -1)))
        is_whole = ~torch.cat(ended)[:, 0].isnan()  # NaN stands for a start that is not known
        lengths, *sums = torch.cat(ended)[is_whole].split([1, *agents, *agents], -1)
        returns = {group: x.to(y.dtype) for group, x, y in zip(self.rewards, sums, paid)}
        played = {group: x > 0 for group, x in zip(self.rewards, sums[len(paid) :])}
        times, envs = done.T.nonzero()[is_whole].unbind(-1)
        last = ((name, after.get(leaf.key, None)) for name, leaf in self.infos.items())
        info = {
            name: x.reshape(*done.shape, *x.shape[batch.ndim :]).cpu()[envs, times]
            for name, x in last
            if isinstance(x, Tensor)
        }
        return envs, Evaluation(returns, lengths.squeeze(-1).long(), info, played)


def _ended(after: TensorDictBase, layout: Layout) -> Tensor:
    endings = layout.endings
    ended = endings.ended(after).contiguous()
    if endings.levels[0].prefix and (ended & ~endings.side_by_side(after)).any():
        message = "with no flags at the root, TorchRL restarts the agents one by one, so the env "
        message += "has no episodes of its own to sum"
        raise bad_argument(message, "give it flags at the root", endings.levels[0].done.key)
    return ended


def evaluate(
    env: EnvBase,
    policy: Any = None,
    episodes: int = 256,
    *,
    seed: int | None = None,
    reward_weights: RewardWeights | None = None,
    max_length: int | None = None,
    fixed: Mapping[Any, Any] | None = None,
) -> Evaluation:
    """Play whole episodes from a reset, the same number in each env.

    So short episodes count no more than long ones. The policy runs without gradients, and does
    not explore unless an exploration type is set. Each `Memory` in it is carried. Its modules and
    the env's transforms are in eval mode, and a normaliser such as `VecNormV2` is frozen.

    Args:
        env: Any multi-agent TorchRL env.
        policy: A TorchRL policy; by default, random legal actions.
        episodes: How many to play. It is rounded up to a multiple of the number of envs.
        seed: Seeds the env and the policy for this call. Afterwards the env gets a new seed
            from torch's generator, so that training does not go on from the same one each time.
        reward_weights: As for `Wiring`. A return sums an agent's own rewards and the shared ones.
        max_length: The most steps that an episode may take: the horizon, or else 10,000.
        fixed: Other policies for some groups or single agents, as the training scripts take them.

    Returns:
        Each episode's returns, length and last info, on the CPU.
        Every env's first episode comes first, then every env's second, and so on.

    Raises:
        SpecError: If no group has a reward, or an episode does not end within `max_length`.

    Examples:
        >>> from marlspec.examples import Swarm
        >>> result = evaluate(Swarm(envs=4, horizon=10), episodes=8)
        >>> result.returns["agents"].shape, result.lengths.unique()
        (torch.Size([8, 5]), tensor([10]))
    """
    require_env(env)
    refuse_path(policy)
    envs, base = env.batch_size.numel(), innermost(env)
    share = -(-whole(episodes, "episodes") // envs)
    horizon = base.layout.horizon if isinstance(base, HookedEnv) else None
    limit = (horizon or MAX_LENGTH) if max_length is None else whole(max_length, "max_length")
    tally = Tally(_rewards_of(marked := marking_absent(env), reward_weights))
    if policy is None and not isinstance(base, HookedEnv):
        policy = RandomPolicy(env)  # TorchRL's own samples past masks
    if fixed is not None:
        acting = RandomPolicy(env) if policy is None else policy
        policy = Overruled(acting, fixed_policies(Layout.from_env(env), fixed))
    warn_of_lost_state(env, "evaluate", "keep it in restart(self, state)")
    if (carry := carry_of(env)) is not None:
        driver_of(base).carry = carry._replace(assigned=())
    stream = collect(with_memory(marked, policy), policy, min(limit, MOST_STEPS))
    with nullcontext() if seed is None else _seeded(env, seed), not_learning(env, policy):
        return _first_episodes(stream, tally, envs, share, limit)


@contextmanager
def _seeded(env: EnvBase, seed: int) -> Iterator[None]:
    later = int(torch.randint(2**31, (), device="cpu"))
    with keeping_torch_state():
        try:
            reseed(env, seed, keep=True)
            seed_torch(seed)
            yield
        finally:
            reseed(env, later, keep=True)


def _first_episodes(
    stream: Iterator[TensorDictBase], tally: Tally, envs: int, share: int, limit: int
) -> Evaluation:
    counts, played = torch.zeros(envs, dtype=torch.int64, device="cpu"), []
    while (counts < share).any():
        with set_exploration_type(exploration_type() or ExplorationType.DETERMINISTIC):
            played.append(tally.add(next(stream)))
        counts += played[-1][0].bincount(minlength=envs)
        assert tally.totals is not None
        is_late = (tally.totals[counts < share, 0] >= limit).any()
        if is_late or (played[-1][1].lengths > limit).any():
            hint = "give the env a horizon or a StepCounter(max_steps), or raise max_length"
            raise bad_argument(f"an episode has not ended after {limit} steps", hint)
    # Sorted by env, each env's episodes lie together and in their order.
    by_env = torch.cat([rows for rows, _ in played]).argsort(stable=True)
    chosen = by_env[
        (counts.cumsum(0) - counts + torch.arange(share, device="cpu")[:, None]).flatten()
    ]

    def joined(parts: list[Tensor]) -> Tensor:
        longest = [0, *map(max, zip(*(x.shape[1:] for x in parts)))]  # an info's axis may grow
        return torch.cat([grow(x, longest) for x in parts])[chosen]

    def each(name: str) -> dict[str, Tensor]:
        tables = [getattr(x, name) for _, x in played]
        return {key: joined([table[key] for table in tables]) for key in tables[0]}

    lengths = joined([x.lengths for _, x in played])
    return Evaluation(each("returns"), lengths, each("info"), each("played"))


def collect(
    env: EnvBase, policy: Any, steps: int, after: TensorDictBase | None = None
) -> Iterator[TensorDictBase]:
    """The env's own `collect`, which may be compiled, or else the same for any TorchRL env."""
    if isinstance(innermost(env), HookedEnv):
        return env.collect(policy, steps, after)  # type: ignore[no-any-return]
    return batches(env, policy, steps, after)


def _rewards_of(env: EnvBase, weights: RewardWeights | None) -> dict[str, Rewards]:
    layout = Layout.from_env(env)
    rewards = {group: x for group in layout.groups if (x := Rewards(layout, group, weights)).leaves}
    if not rewards:
        hint = "give it a group of agents with a reward"
        raise bad_argument("the env has no episodes of agents to evaluate", hint)
    return rewards
