"""Per-agent recurrent memory on TorchRL's LSTM and GRU modules."""

from __future__ import annotations

from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, TensorDictPrimer, TransformedEnv
from torchrl.modules import GRUModule, LSTMModule

from marlspec.layout.axes import signature
from marlspec.layout.habits import refuse_habits
from marlspec.layout.layout import Layout
from marlspec.layout.validation.rules import align
from marlspec.problems import Key, bad_argument, did_you_mean, refusal
from marlspec.sequences.attached import EnvInitTracker, MemoryPrimer, transformable

_CELLS = {"lstm": (LSTMModule, ("hidden", "cell")), "gru": (GRUModule, ("hidden",))}


class Memory(TensorDictModuleBase):
    """One recurrent network shared by a group, with a state for each agent.

    It reads `[..., agent, input_size]` from `in_key`, by default the group's observation, and
    writes `[..., agent, hidden_size]` to `(group, name)`. Under `set_recurrent_mode(True)`,
    which TorchRL's losses set, the last batch axis is time. A dead agent's output and state are
    zero, so an agent that is born starts with an empty memory.

    Args:
        layout: The env's layout.
        group: The group's name.
        hidden_size: The length of the state and of the output.
        cell: "lstm" or "gru".
        in_key: The key of the input.
        input_size: The input's length, if the layout does not declare `in_key`.
        num_layers: The number of stacked cells.
        name: The output's key in the group, which also starts the keys of the state.

    Raises:
        SpecError: If the cell is unknown, or the input is not one vector per agent.

    Examples:
        >>> from marlspec.examples import Swarm
        >>> env = Swarm(envs=2)
        >>> memory = Memory(env.layout, "agents", 8)
        >>> memory(memory.attach(env).reset())["agents", "memory"].shape
        torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        layout: Layout,
        group: str,
        hidden_size: int,
        *,
        cell: Literal["lstm", "gru"] = "lstm",
        in_key: Key | None = None,
        input_size: int | None = None,
        num_layers: int = 1,
        name: str = "memory",
    ) -> None:
        super().__init__()
        if cell not in _CELLS:
            raise bad_argument(f"there is no cell {cell!r}", did_you_mean(cell, _CELLS))
        keys = layout.keys(group)
        refuse_habits(layout, "one memory for all agents", "unlike", under=keys.prefix)
        in_key = keys.observation if in_key is None else unravel_key(in_key)
        if input_size is None:
            leaf = layout.tensors.get(in_key)
            if leaf is None or len(leaf.axes) != leaf.lead + 1 or leaf.variable:
                hint = "encode it as one vector per agent, and pass in_key= and input_size="
                raise bad_argument("the input's width is not known", hint, in_key)
            input_size = leaf.shape[-1]
        module, self.parts = _CELLS[cell]
        self.layout, self.group, self.input_size = layout, group, input_size
        self.state_shape = (num_layers, hidden_size)
        self.state_keys = [keys.under(f"{name}_{part}") for part in self.parts]
        self.alive = keys.alive
        self.in_keys: list[Any] = [in_key, *self.state_keys, "is_init"]
        self.in_keys += [unravel_key(level.done.key) for level in layout.endings.outermost]
        self.in_keys += [keys.alive] if keys.alive else []
        self.out_keys = [keys.under(name), *(("next", *key) for key in self.state_keys)]
        self.core = module(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            in_keys=["x", *self.parts],
            out_keys=["y", *(("next", part) for part in self.parts)],
        )
        # TorchRL asks every submodule for a primer, and the core's own lacks the agent axis.
        self.core.make_tensordict_primer = self.make_tensordict_primer

    def make_tensordict_primer(self, layout: Layout | None = None) -> TensorDictPrimer:
        """Declare the state to an env.

        Args:
            layout: The env's layout. Without it the specs are unbatched, and expand to fit any env.

        Returns:
            A transform that adds the state's specs, and zeroes the state at each reset.
        """
        sized = layout or self.layout.resize(envs=None)
        shape, prefix = sized.shape_of(self.group), sized.key_of(self.group)
        specs = {key[-1]: Unbounded((*shape, *self.state_shape)) for key in self.state_keys}
        for depth in range(len(prefix), 0, -1):
            specs = {prefix[depth - 1]: Composite(specs, shape=sized.nesting.shape(prefix[:depth]))}
        specs = Composite(specs, shape=sized.batch_size)
        return MemoryPrimer(specs, expand_specs=layout is None)

    def attach(self, env: EnvBase) -> TransformedEnv:
        """Give an env what this memory reads.

        Args:
            env: A TorchRL env that has the group.

        Returns:
            The env with `is_init`, and with this memory declared and cleared at each reset.
        """
        wrapped = transformable(env, self.layout)
        if "is_init" not in env.observation_spec.keys():
            is_usual = self.layout.endings.is_usual
            wrapped.append_transform(InitTracker() if is_usual else EnvInitTracker())
        agents = Layout.from_env(env).groups.get(self.group, self.layout.groups[self.group])
        sized = self.layout.resize(envs=tuple(env.batch_size), **{self.group: agents})
        return wrapped.append_transform(self.make_tensordict_primer(sized))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Run one step or, in recurrent mode, a sequence.

        Args:
            tensordict: The root tensordict, with the input and `is_init`.

        Returns:
            The same tensordict, with the output, and the new state under "next".

        Raises:
            SpecError: If the input has the wrong shape, or `is_init` or the state is missing.
        """
        x, rank = tensordict.get(self.in_keys[0]), tensordict.ndim
        if x is None or x.ndim != rank + 2 or x.shape[-1] != self.input_size:
            got = "nothing" if x is None else signature(x.dtype, x.shape)
            message = f"expected [{'batch, ' * rank}agent, {self.input_size}], got {got}"
            hint = "pass the root tensordict, with one vector per agent under this key"
            raise refusal(message, hint, self.in_keys[0], "wrong_shape")
        if (starts := tensordict.get("is_init", None)) is None:
            hint = "play memory.attach(env), which also carries the memory from step to step"
            raise refusal("episode starts are not marked", hint, ("is_init",), "missing_key")
        is_stored = tensordict.get(self.state_keys[0], None) is not None
        if not (is_stored or self.core.recurrent_mode or starts.all()):
            message = "the memory of the last step is missing in the middle of an episode"
            hint = "play memory.attach(env), which carries it from step to step"
            raise refusal(message, hint, self.state_keys[0], "memory_not_carried")
        alive = tensordict.get(self.alive, None) if self.alive else None
        starts = starts.unsqueeze(-2).expand(*x.shape[:-1], 1)
        if self.core.recurrent_mode and rank:
            endings = self.layout.endings
            done = endings.ended(tensordict) if endings.are_in(tensordict) else None
            starts = _with_breaks(starts, done, alive)
        rows = TensorDict({"x": x, "is_init": starts}, x.shape[:-1])
        for part, key in zip(self.parts, self.state_keys):
            state = tensordict.get(key, None)
            # On a sequence, "is_init" means "go on from the stored state", which a reset zeroed.
            # GAE and slice samplers rely on that, so the state must not be cleared here.
            rows[part] = x.new_zeros(*rows.shape, *self.state_shape) if state is None else state
        if self.core.recurrent_mode:
            steps = rows.transpose(-1, -2) if rank else rows.unsqueeze(-1)  # [..., agent, time]
            out = self.core(steps.reshape(-1, steps.shape[-1])).reshape(steps.shape)
            out = out.transpose(-1, -2) if rank else out.squeeze(-1)
        else:
            out = self._step(rows)
        tensordict.set(self.out_keys[0], _living(out["y"], alive))
        prefix = self.state_keys[0][:-1]
        if tensordict.get(("next", *prefix), None) is None:
            tensordict.set(("next", *prefix), tensordict.get(prefix).empty())
        for part, key in zip(self.parts, self.state_keys):
            # On a sequence TorchRL gives zeros for most steps; keep the states that were stored.
            if not self.core.recurrent_mode or ("next", *key) not in tensordict.keys(True):
                tensordict.set(("next", *key), _living(out["next", part], alive))
        return tensordict

    def _step(self, rows: TensorDictBase) -> dict[Any, Tensor]:
        """Past TorchRL's module, which before 0.15 branches on `is_init` and cannot be traced."""
        cleared = (rows[x].masked_fill(rows["is_init"].unsqueeze(-1), 0) for x in self.parts)
        # [layer, row, hidden]
        states = [x.reshape(-1, *self.state_shape).transpose(0, 1).contiguous() for x in cleared]
        is_lstm = isinstance(self.core, LSTMModule)
        x = rows["x"].reshape(-1, 1, self.input_size)
        y, new = self.core.lstm(x, tuple(states)) if is_lstm else self.core.gru(x, states[0])
        new = [x.transpose(0, 1).reshape(rows["hidden"].shape) for x in (new if is_lstm else [new])]
        return {"y": y.reshape(*rows.shape, -1)} | {("next", k): x for k, x in zip(self.parts, new)}


def memories(network: Any) -> list[Memory]:
    """Every `Memory` inside a module."""
    modules = network.modules() if isinstance(network, nn.Module) else ()
    return [module for module in modules if isinstance(module, Memory)]


def with_memory(env: EnvBase, policy: Any) -> EnvBase:
    """The env, carrying the state of each `Memory` in a policy that it does not carry yet."""
    for memory in memories(policy):
        if (spec := env.full_observation_spec.get(key := memory.state_keys[0], None)) is None:
            env = memory.attach(env)
        elif spec.shape[-2:] != memory.state_shape:
            sizes = f"{list(spec.shape[-2:])} and {list(memory.state_shape)}"
            message = f"two memories keep their state here, as [layer, hidden] of {sizes}"
            raise bad_argument(message, "give one of them another name=", key)
    return env


def _with_breaks(starts: Tensor, done: Tensor | None, alive: Tensor | None) -> Tensor:
    """`starts`, `[..., time, agent, 1]`, with births and each frame that follows an end.

    Losses work out targets from the frames under "next". Those mark no start, only the ends.
    """
    later = starts[..., 1:, :, :]
    if done is not None:
        later = later | done[..., :-1, None, :]
    if alive is not None:
        later = later | (alive[..., 1:, :, :] & ~alive[..., :-1, :, :])
    return torch.cat([starts[..., :1, :, :], later], -3)


def _living(value: Tensor, alive: Tensor | None) -> Tensor:
    return value if alive is None else value.masked_fill(~align(alive, value), 0)
