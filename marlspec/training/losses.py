"""Fitting TorchRL's losses and value estimators to one group's keys."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import (
    A2CLoss,
    DDPGLoss,
    DiscreteSACLoss,
    DQNLoss,
    KLPENPPOLoss,
    LossModule,
    PPOLoss,
    QMixerLoss,
    ReinforceLoss,
    SACLoss,
    TD3Loss,
)
from torchrl.objectives.value import ValueEstimatorBase

from marlspec.layout.layout import Layout
from marlspec.problems import Key, bad_argument, dotted, refusal
from marlspec.sequences.memory import Memory, memories
from marlspec.training.averaging import changed, leave_out_absent, wrapped_methods
from marlspec.training.credit import DISCOUNT, STEP_REWARD, STEPS_TO_MOVE, credit_of
from marlspec.training.presence import LEFT_OUT

TEAM_REWARD = ("team_reward",)
TEAM_DONE, TEAM_TERMINATED = ("team_done",), ("team_terminated",)  # where the root has no flags
_ON_POLICY = (PPOLoss, A2CLoss, ReinforceLoss)
PER_TEAM = "per_team"  # marks the output of a loss that has one term for the whole team


def configure(module: Any, layout: Layout, group: str, action: Key, reward: Key) -> None:
    """Set the keys of a loss or a value estimator, and refuse one that would learn wrongly."""
    if not hasattr(module, "set_keys"):
        message = f"expected a TorchRL loss or value estimator, got {type(module).__name__}"
        raise bad_argument(message, "pass one of those")
    _refuse_misfits(module, layout, group)
    keys = layout.keys(group)
    for name in wrapped_methods(module):  # from an earlier call
        vars(module).pop(name, None)
    names = {"action": action, "action_value": keys.action_value}
    if isinstance(module, QMixerLoss):
        names |= {"local_value": keys.chosen_action_value, "reward": TEAM_REWARD}
        names |= (
            {} if layout.endings.is_usual else {"done": TEAM_DONE, "terminated": TEAM_TERMINATED}
        )
        module.register_forward_hook(_mark_per_team)
    else:
        is_q = hasattr(module.tensor_keys, "action_value")
        names |= {
            "reward": reward,
            "done": keys.done,
            "terminated": keys.terminated,
            "value": keys.chosen_action_value if is_q else keys.value,
            "state_action_value": keys.state_action_value,
            "advantage": keys.advantage,
            "value_target": keys.value_target,
            "sample_log_prob": keys.log_prob,
            "log_prob": keys.log_prob,
        }
    module.set_keys(**{name: k for name, k in names.items() if hasattr(module.tensor_keys, name)})
    if isinstance(module, ValueEstimatorBase) and module.value_network is not None:
        module.register_forward_pre_hook(_before_estimating)
        if memories(module.value_network):
            # In step mode it would clear the memory at each episode's second step too.
            module.forward, module.deactivate_vmap = set_recurrent_mode(True)(module.forward), True
    if isinstance(module, LossModule) and _memories_of(module):
        module.register_forward_pre_hook(_mark_jumps)
    if isinstance(module, LossModule) and not isinstance(module, QMixerLoss):
        read: list[Any] = [keys.alive, keys.turn, keys.turn and keys.under(LEFT_OUT)]
        read += [STEPS_TO_MOVE] * bool(keys.turn and is_off_policy(module))
        _also_reading(lambda: None, module, read)
        remake = partial(type(module).make_value_estimator, module)  # which lists them anew
        module.make_value_estimator = partial(_also_reading, remake, module, read)
    if isinstance(module, ValueEstimatorBase):
        module.forward = partial(_estimated, module.forward, module, layout, group)
    elif not isinstance(module, QMixerLoss):
        module.forward = partial(_on_prepared, module.forward, module, layout, group)
    if not isinstance(module, QMixerLoss):
        leave_out_absent(module, layout, group)


def _also_reading(call: Any, loss: Any, read: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call, and then add keys to those that a script selects for this loss."""
    result = call(*args, **kwargs)
    keys = getattr(loss, "in_keys", [])
    keys += [key for key in read if key and key not in keys]
    return result


def gamma_of(module: Any) -> float | None:
    """The discount of a value estimator, or of a loss that needs no advantage from one."""
    if isinstance(module, ValueEstimatorBase):
        return float(module.gamma)
    return float(module.value_estimator.gamma) if is_off_policy(module) else None


def is_off_policy(module: Any) -> bool:
    """Whether it is a loss that works out its own targets, one frame at a time."""
    is_loss = isinstance(module, LossModule) and not isinstance(module, _ON_POLICY)
    return is_loss and hasattr(module.tensor_keys, "reward")


def _estimated(
    forward: Any, estimator: Any, layout: Layout, group: str, /, *args: Any, **kwargs: Any
) -> Any:
    """An estimator's `forward`, with later rewards at its own discount, and over the waits."""
    batch, keys = args[0] if args else kwargs.pop("tensordict", None), layout.keys(group)
    if not isinstance(batch, TensorDictBase):
        return forward(*args, **kwargs)
    reward, gamma = estimator.tensor_keys.reward, float(estimator.gamma)
    _use_discount(batch, layout, group, reward, gamma)
    result = forward(batch, *args[1:], **kwargs)
    if keys.turn and (credit := credit_of(layout, group, result)):
        with changed(estimator, {"value_network": None}):
            skipping = type(estimator).forward(
                estimator, credit.skipping_waits(result, reward, gamma)
            )
        result.update(skipping.select(keys.advantage, keys.value_target))
    return result


def _use_discount(
    batch: TensorDictBase, layout: Layout, group: str, reward: Key, gamma: float
) -> None:
    """Correct the rewards, if `prepare` has summed the later ones with another gamma."""
    keys, after = layout.keys(group), batch.get("next", {})
    discount = after.get(keys.under(DISCOUNT), None)
    used = 0 if discount is None or not discount.numel() else float(discount.max())
    if used and abs(used - gamma) > 1e-6 and (credit := credit_of(layout, group, batch)):
        if not credit.is_ordered:
            message = f"these frames were prepared with gamma={used:g}, and this one is {gamma:g}"
            raise bad_argument(message, "configure the loss and set its gamma before prepare")
        paid = after[keys.under(STEP_REWARD)]
        (new, is_late), (old, _) = (credit.rewards(paid, x) for x in (gamma, used))
        after.update({reward: after[reward] + new - old, keys.under(DISCOUNT): gamma * is_late})


def _on_prepared(
    forward: Any, loss: Any, layout: Layout, group: str, /, *args: Any, **kwargs: Any
) -> Any:
    """A loss's `forward`, with later rewards at its own discount."""
    batch, keys = args[0] if args else kwargs.get("tensordict"), layout.keys(group)
    if not isinstance(batch, TensorDictBase):
        return forward(*args, **kwargs)
    gamma, message = gamma_of(loss), f"{type(loss).__name__} would take each wait for a move"
    if keys.turn and gamma is None and keys.advantage not in batch.keys(True):
        raise bad_argument(message, "run a configured value estimator on the batch first")
    if keys.turn and gamma is not None and STEPS_TO_MOVE not in batch.keys():
        raise bad_argument(message, "configure the loss before prepare, and keep its in_keys")
    if gamma is not None:
        _use_discount(batch, layout, group, loss.tensor_keys.reward, gamma)
    return forward(*args, **kwargs)


def _refuse_misfits(loss: Any, layout: Layout, group: str) -> None:
    name, actions = type(loss).__name__, [layout.tensors[k] for k in layout.keys(group).actions]
    for leaf in actions:
        is_discrete = leaf.n or not leaf.dtype.is_floating_point
        if is_discrete and isinstance(loss, SACLoss | DDPGLoss | TD3Loss):
            hint = "use DiscreteSACLoss, DQNLoss or a PPO loss"
            raise bad_argument(f"{name} needs continuous actions", hint, leaf.key)
        if not isinstance(loss, DQNLoss | QMixerLoss | DiscreteSACLoss):
            continue
        if not leaf.one_hot and leaf.dtype not in (torch.int64, torch.int32):
            hint = "drop dtype= from the choice, or make it one-hot"
            raise bad_argument(f"{name} cannot index by {leaf.dtype}", hint, leaf.key)
        space = "one_hot" if leaf.one_hot else "categorical"
        if loss.action_space != space:
            message = f"{name} would read this action as {loss.action_space}"
            raise bad_argument(message, f'build it with action_space="{space}"', leaf.key)
    keys = layout.keys(group)
    if isinstance(loss, KLPENPPOLoss) and (keys.alive or keys.turn):
        message = f"{name} would adapt its beta to the steps of dead or waiting agents too"
        raise bad_argument(message, "use ClipPPOLoss", keys.prefix)
    if keys.turn and is_off_policy(loss):
        networks = (x for x in vars(loss).values() if isinstance(x, TensorDictModuleBase))
        read = (key for x in networks for key in x.in_keys)
        is_own = all(key[: len(keys.prefix)] == keys.prefix for key in read)
        if _memories_of(loss) or not (is_own and isinstance(loss, DQNLoss | DiscreteSACLoss)):
            message = f"in a game of turns, {name} needs each agent's own view at its next move"
            hint = "use mappo, a PPO loss, or DQNLoss or DiscreteSACLoss with no memory or state"
            raise bad_argument(message, hint, keys.prefix)
    critic = getattr(loss, "qvalue_network", None)
    if memories(critic) and not getattr(loss, "deactivate_vmap", True):
        message = f"{name} runs its critics under vmap, where a Memory cannot run"
        raise bad_argument(message, "build it with deactivate_vmap=True")
    if isinstance(loss, TD3Loss):
        given = {*loss.actor_network.in_keys, *loss.actor_network.out_keys}
        for key in loss.qvalue_network.in_keys:
            if key not in given:
                message = f"{name} gives its critic only the actor's keys, which lack {key!r}"
                hint = "add that key to actor.in_keys before building the loss, or use SACLoss"
                raise bad_argument(message, hint)


def _memories_of(loss: LossModule) -> list[Memory]:
    """A loss keeps its networks as plain attributes, where `modules()` does not look."""
    return [memory for part in (loss, *vars(loss).values()) for memory in memories(part)]


def _mark_jumps(loss: LossModule, arguments: tuple[Any, ...]) -> None:
    """Make each frame that does not follow the one before it go on from its stored memory.

    A loss takes the last batch axis for time, even if its frames were shuffled or flattened.
    """
    batch = arguments[0] if arguments else None
    if not isinstance(batch, TensorDictBase) or not batch.ndim or "is_init" not in batch.keys():
        return
    jumps, later, earlier = torch.zeros_like(batch["is_init"]), batch[..., 1:], batch[..., :-1]
    for memory in _memories_of(loss):
        key = memory.state_keys[0]
        given, left = later.get(key, None), earlier.get(("next", *key), None)
        if given is not None and left is not None:
            jumps[..., 1:, 0] |= (given != left).flatten(batch.ndim).any(-1)
    if (real := batch.get("mask", None)) is not None and real.shape == batch.shape:
        jumps &= real.unsqueeze(-1)
    endings, after = _memories_of(loss)[0].layout.endings, earlier.get("next", {})
    follows_an_end = (endings.are_in(after) and endings.ended(after)) & later["is_init"]
    jumps[..., 1:, :] &= ~follows_an_end
    if jumps.any():
        batch["is_init"] = batch["is_init"] | jumps
        batch["next", "is_init"] = batch.get(("next", "is_init"), False) | jumps


def _mark_per_team(loss: Any, arguments: Any, losses: Any) -> None:
    if isinstance(losses, TensorDictBase):
        losses[PER_TEAM] = torch.tensor(True)


def _before_estimating(estimator: Any, arguments: tuple[Any, ...]) -> None:
    if not arguments:
        return
    batch, value = arguments[0], estimator.tensor_keys.value
    if batch["next"].get(value, None) is None:
        # A critic that ran during collection left values at the root only, and the estimator,
        # which is about to write them anew, cannot stack the two levels unless they match.
        batch.exclude(value, inplace=True)
    for memory in memories(estimator.value_network):
        state = batch["next"].get(memory.state_keys[0], None)
        someone_acted = memory.alive is None or batch[memory.alive].any()
        if someone_acted and (state is None or not state.any()):
            message = f"the critic's memory, {dotted(memory.out_keys[0])}, was not collected"
            hint = "collect from memory.attach(env), and run the critic beside the actor"
            raise refusal(message, hint, memory.state_keys[0], "memory_not_carried")
