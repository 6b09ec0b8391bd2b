"""A policy's memory: carried between steps, cleared at a start, and replayed along time."""

from __future__ import annotations

import torch
from torch import nn

from marlspec.layout.validation.tolerance import REORDERING, same, unequal
from marlspec.policy.inputs import Batch, Values
from marlspec.policy.tester import PolicyTester
from marlspec.problems import Key, Problem


def changed(a: Values, b: Values) -> list[Key]:
    return [k for k, v in a.items() if k in b and not same(v, b[k])]


def learn_memory(tester: PolicyTester, written: Values, batch: Batch) -> None:
    """Note each key that the policy writes under "next" as memory, an input of the next step."""
    for key, value in written.items():
        if key[0] == "next":
            tester.memory[key[1:]] = (value.shape[len(batch) :], value.dtype)


def check_memory(tester: PolicyTester, batch: Batch) -> None:
    values = tester.draw(batch)
    usual = tester.call(values, batch)
    if repeats := changed(usual, tester.call(values, batch)):
        message = "the same input gives another output, so the policy keeps state of its own"
        hint = 'pass memory through the tensordict, as key and ("next", key), where resets reach it'
        tester.add(Problem("memory_not_cleared", message, repeats[0], hint), batch)
        return
    if not tester.memory:
        _check_stateless(tester, values, batch)
        return
    carried = tester.inputs.carried
    for key in [key for key in tester.memory if carried is not None and key not in carried][:1]:
        message = "the policy writes this memory, but the env has no spec to carry or reset it by"
        hint = "append the module's make_tensordict_primer() to the env, or use Memory.attach(env)"
        tester.add(Problem("memory_not_carried", message, key, hint), batch)
        return
    other = tester.draw(batch, 1)
    recalled = {key: other[key] for key in tester.memory}
    for key in tester.memory:
        if tester.memory[key][1].is_floating_point and not changed(
            usual, tester.call(values | {key: other[key]}, batch)
        ):
            message = "the policy writes this memory, but nothing depends on it at the next step"
            tester.add(
                Problem("memory_not_carried", message, key, "feed it back into the network"), batch
            )
            return
    starts = {key: ~value for key, value in values.items() if key[-1] == "is_init"}
    if changed(tester.call(values | starts, batch), tester.call(values | starts | recalled, batch)):
        message = "at an episode's start the outputs still depend on the memory given"
        hint = 'zero it where "is_init" is set, or use marlspec.sequences.Memory'
        tester.add(Problem("memory_not_cleared", message, next(iter(tester.memory)), hint), batch)


def _check_stateless(tester: PolicyTester, values: Values, batch: Batch) -> None:
    """With no memory, a recurrent layer is right only if it runs along an observation's axis."""
    lengths: dict[nn.Module, int] = {}

    def note(module: nn.Module, args: tuple[object, ...]) -> None:
        if args and isinstance(x := args[0], torch.Tensor):
            is_cell = isinstance(module, nn.RNNCellBase)
            steps = 1 if is_cell else x.shape[int(bool(module.batch_first) and x.ndim == 3)]
            lengths[module] = lengths.get(module, 0) + steps

    layers = [m for m in tester.modules if isinstance(m, nn.RNNBase | nn.RNNCellBase)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    try:
        tester.call(values, batch)
    finally:
        for hook in hooks:
            hook.remove()
    features = {a.size for x in tester.inputs.observed.values() for a in x.axes[x.lead : -1]}
    for layer, steps in lengths.items():
        who = f"{tester.modules[layer]} ({type(layer).__name__})".strip()
        if steps == 1 and 1 not in features:
            message = f"{who} runs one step at a time, and its state is never passed on"
            hint = 'write the state under ("next", key), or use marlspec.sequences.Memory'
            tester.add(Problem("memory_not_carried", message, None, hint), batch)
        elif steps in set(tester.inputs.groups.values()) - features:
            message = f"{who} runs along an axis of {steps}, the number of agents"
            hint = "fold the agents into the batch, unless they are meant to be read in order"
            severity = "warning" if getattr(layer, "bidirectional", False) else "error"
            tester.add(Problem("agents_as_time", message, None, hint, severity), batch)  # type: ignore[arg-type]


def check_replay(tester: PolicyTester, batch: Batch) -> None:
    """Act step by step with staggered starts. Replaying the sequence must give the same."""
    env, time = batch
    steps, acted = list[Values](), list[Values]()
    for t in range(time.size):
        values = tester.draw((env,), t)
        for key in [key for key in values if key[-1] == "is_init"]:
            values[key][t % env.size] = True
            values[key] |= t == 0
        for key in tester.memory:
            past = acted[-1][("next", *key)] if acted else values[key]
            starts = values["is_init",].reshape(-1, *[1] * (past.ndim - 1))
            values[key] = past.masked_fill(starts, 0)
        steps.append(values)
        acted.append(tester.call(values, (env,)))
    chancy = changed(acted[-1], tester.call(steps[-1], (env,), subseed=1))
    stored, expected = (
        {k: torch.stack([x[k] for x in xs], 1) for k in xs[0]} for xs in (steps, acted)
    )
    replayed = tester.attempt(stored, batch, sequence=True)
    smooth = {k: v for k, v in expected.items() if k[0] != "next" and k not in chancy}
    wrong = [
        k for k in changed(smooth, replayed or {}) if not _near(smooth[k], (replayed or {})[k])
    ]
    if not wrong:
        return
    if _agents_touch(tester, stored, batch, True) and not _agents_touch(
        tester, steps[0], (env,), False
    ):
        message = "in a sequence, one agent's input reaches the next: agents are taken for time"
        hint = "recurrent modules need [env, agent, time]; marlspec.sequences.Memory arranges that"
        tester.add(Problem("agents_as_time", message, wrong[0], hint), batch)
    else:
        message = "replaying a sequence does not give what acting step by step gave"
        hint = 'start from the stored memory, run along time, and clear it at each "is_init"'
        tester.add(Problem("memory_not_carried", message, wrong[0], hint), batch)


def _near(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two outputs nearly agree. Fused kernels round differently, and may flip an argmax."""
    if a.is_floating_point():
        return same(a, b, REORDERING)
    return bool((a != b).float().mean() < 0.05)


def _agents_touch(tester: PolicyTester, values: Values, batch: Batch, sequence: bool) -> bool:
    """Whether the first agent's observations change what the others get."""
    other, first = tester.draw(batch, 99), (slice(None),) * len(batch) + (0,)
    varied = {key: value.clone() for key, value in values.items()}
    for key, leaf in tester.inputs.observed.items():
        if (
            leaf.group
            and leaf.kind == "observation"
            and key not in tester.memory
            and key[-1] != "is_init"
        ):
            varied[key][first] = other[key][first]
    a, b = (tester.call(given, batch, sequence=sequence) for given in (values, varied))
    rest = (*first[:-1], slice(1, None))
    return any(
        unequal(a[k][rest], b[k][rest]).any() for k in changed(a, b) if k[0] in tester.inputs.groups
    )
