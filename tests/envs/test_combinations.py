"""Any layout, kind of env, stack of wrappers and script, beside a plain `EnvBase`.

`MARLSPEC_EXAMPLES=2000 python -m pytest tests/envs/test_combinations.py` runs more than CI does.
"""

import copy
import io
import os
import warnings

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import assert_same, draw_values, layouts, of_kind
from tensordict import TensorDict
from torch.utils._pytree import tree_leaves
from torchrl import envs as T

import marlspec as ms
from marlspec.layout.flat import nest
from marlspec.layout.leaves import OBSERVED
from marlspec.layout.wrappers import load_whole_state, whole_state
from marlspec.sequences import Memory
from marlspec.training.checkpoints import restored, stored

PLAIN, PAID = ("green", "plain"), ("green", "reward")  # in every layout, for the transforms
FRAMES = 5


class Game:
    """Shows fixed frames in an order that the actions steer. It takes any batch shape, or none."""

    def __init__(self, layout):
        self.layout = layout
        one = layout.resize(envs=None)
        frames = [draw_values(of_kind(one, *OBSERVED, "reward")) for _ in range(FRAMES)]
        self.tables = {key: torch.stack([x[key] for x in frames]) for key in frames[0]}
        self.kinds = {key: one.leaves[key].kind for key in self.tables}
        self.actions = [leaf.key for leaf in of_kind(layout, "action")]

    def shown(self, at, *kinds):
        return {
            key: table.index_select(0, at.reshape(-1) % FRAMES).reshape(
                (*at.shape, *table.shape[1:])
            )
            for key, table in self.tables.items()
            if self.kinds[key] in kinds
        }

    def moved(self, at, actions):
        """The next place, and whether the episode ends there."""
        for value in actions:
            at = at + (value.reshape((*at.shape, -1)) > 0).sum(-1)
        return at + 1, (at + 1) % 4 == 0


class Reference(T.EnvBase):
    """TorchRL alone, with the horizon, the histories, partial steps and resets written out."""

    def __init__(self, game):
        layout = game.layout
        super().__init__(batch_size=layout.batch_size, device="cpu")
        specs, self.game = layout.build(), game
        self.full_observation_spec, self.full_action_spec = specs.observation, specs.action
        self.full_reward_spec, self.full_done_spec = specs.reward, specs.done
        self.at = self.clock = torch.zeros(layout.batch_size, dtype=torch.int64)
        self.last, self.generator = None, torch.Generator()

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _rows(self, data, name):
        mask = None if data is None else data.get(name, None)
        return (
            torch.ones(self.batch_size, dtype=torch.bool)
            if mask is None
            else mask.view(self.batch_size)
        )

    def _reset(self, tensordict, **options):
        rows = self._rows(tensordict, "_reset")
        self.at = start(self.generator, self.batch_size).where(rows, self.at)
        self.clock = self.clock * ~rows
        false = torch.zeros(*self.batch_size, 1, dtype=torch.bool)
        out = self._with_history(None) | {
            (name,): false for name in ("done", "terminated", "truncated")
        }
        self._keep(out, rows)
        return self._packed(self.last | {k: v for k, v in out.items() if v is false})

    def _step(self, tensordict):
        rows = self._rows(tensordict, "_step")
        at, ends = self.game.moved(self.at, [tensordict[key] for key in self.game.actions])
        self.at, self.clock = at.where(rows, self.at), self.clock + rows
        late = self.clock >= (self.game.layout.horizon or torch.inf)
        flags = {("terminated",): ends, ("truncated",): late, ("done",): ends | late}
        self._keep(
            self._with_history(self.last) | {k: v[..., None] for k, v in flags.items()}, rows
        )
        paid = self.game.shown(self.at, "reward")
        return self._packed(self.last | {k: pick(rows, v, 0 * v) for k, v in paid.items()})

    def _with_history(self, last):
        out, layout = self.game.shown(self.at, *OBSERVED), self.game.layout
        for key, leaf in layout.leaves.items():
            if leaf.history:
                frame = out[key].unsqueeze(leaf.lead)
                older = frame.new_zeros(leaf.shape) if last is None else last[key]
                if last and (alive := leaf.group and layout.keys(leaf.group).alive):
                    older = pick(
                        (out[alive] & ~last[alive])[..., 0], torch.zeros_like(older), older
                    )
                out[key] = torch.cat([frame, older], leaf.lead).narrow(leaf.lead, 0, leaf.history)
        return out

    def _keep(self, out, rows):
        self.last = {key: pick(rows, value, (self.last or out)[key]) for key, value in out.items()}

    def _packed(self, values):
        data = self.full_observation_spec.zero()
        return data.update(
            TensorDict(nest({k: v.clone() for k, v in values.items()}), self.batch_size)
        )


def pick(rows, new, old):
    return torch.where(rows.view((*rows.shape, *[1] * (new.ndim - rows.ndim))), new, old)


def start(generator, batch):
    return torch.randint(100, batch, generator=generator)


class Seeded:
    """Draws its starts as the reference does, and saves the generator."""

    def __init__(self, game):
        super().__init__(game.layout, preflight=False)
        self.game, self.generator = game, torch.Generator()
        self.register_buffer("at", torch.zeros(self.batch_size, dtype=torch.int64))

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def get_extra_state(self):
        return super().get_extra_state() | {"generator": self.generator.get_state()}

    def set_extra_state(self, saved):
        super().set_extra_state(saved)
        self.generator.set_state(saved["generator"])


class Functional(Seeded, ms.FunctionalEnv):
    def initial(self):
        return {"at": start(self.generator, self.batch_size)}

    def transition(self, state, action):
        at, ends = self.game.moved(state["at"], tree_leaves(action))
        return ms.Step({"at": at}, nest(self.game.shown(at, "reward")), ends[..., None])

    def observe(self, state):
        return nest(self.game.shown(state["at"], *OBSERVED))


class Vmapped(Functional, ms.VmapEnv):
    def initial(self):
        return {"at": start(self.generator, ())}


class Ported(Seeded, ms.Env):
    def _reset(self, tensordict, **options):
        rows = self.reset_mask(tensordict)
        self.at = start(self.generator, self.batch_size).where(rows, self.at)
        return self.pack(nest(self.game.shown(self.at * rows, *OBSERVED)))  # other rows are wrong

    def _step(self, tensordict):
        at, ends = self.game.moved(self.at, [tensordict[key] for key in self.game.actions])
        rows = tensordict.get("_step", torch.ones_like(ends)).view(self.batch_size)
        self.at = at.where(rows, self.at)
        return self.pack(nest(self.game.shown(at, *OBSERVED, "reward")), terminated=ends[..., None])


TRANSFORMS = {
    "frames": lambda: T.CatFrames(2, dim=-1, in_keys=[PLAIN]),
    "norm": lambda: T.ObservationNorm(3.0, 2.0, in_keys=[PLAIN]),
    "running norm": lambda: T.VecNormV2([PLAIN], decay=0.9),
    "axis": lambda: T.UnsqueezeTransform(-1, in_keys=[PLAIN]),
    "copy": lambda: T.RenameTransform([PLAIN], [("green", "copy")], create_copy=True),
    "count": lambda: T.StepCounter(4),
    "init": T.InitTracker,
    "scale": lambda: T.RewardScaling(1.0, 2.0, in_keys=[PAID]),
    "sum": lambda: T.RewardSum([PAID], [("green", "total")], reset_keys=["_reset"]),
}
LAYERS = st.lists(st.sampled_from([*TRANSFORMS, "validated", "memory"]), max_size=4, unique=True)
MOVES = ["step", "step", "auto", "auto", "partial step", "partial reset", "reset", "seed", "save"]
MOVES += ["copy", "rollout", "until done"]


def wrapped(env, layers, layout, is_reference):
    for name in layers:
        if name == "memory":
            if "init" not in layers:
                env = Memory(layout, "green", hidden_size=2, in_key=PLAIN).attach(env)
        elif name == "validated":
            env = env if is_reference else ms.validated(env)
        else:
            env = T.TransformedEnv(env, TRANSFORMS[name](), auto_unwrap=False)
    return env


def reloaded(env, fresh):
    torch.save(stored(whole_state(env)), file := io.BytesIO())
    fresh.reset()
    load_whole_state(fresh, restored(torch.load(io.BytesIO(file.getvalue()), weights_only=True)))
    return fresh


def until_done(env, policy, is_reference):
    """TorchRL pays the last reward again, so the reference's repeats are cleared here."""
    env = env if is_reference or isinstance(env, ms.Env) else ms.validated(env)
    data = env.rollout(4, policy, break_when_all_done=True, break_when_any_done=False)
    if is_reference:
        done = data["next", "done"].squeeze(-1)
        data["collector", "mask"] = real = done.cumsum(-1) <= done.long()
        for key in env.reward_keys:
            data["next", key] = pick(real, data["next", key], 0 * data["next", key])
    return data


def play(make, layout, script, is_reference):
    """Everything that the env hands out."""
    env, random, generator = make(), ms.RandomPolicy(layout), torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    env.set_seed(0)
    data = env.reset()
    for number, move in enumerate(script):
        yield data.clone()
        torch.manual_seed(number)
        rows = torch.rand(*layout.batch_size, 1, generator=generator) < 0.5
        if move == "auto":
            stepped, data = env.step_and_maybe_reset(random(data))
            yield stepped
        elif move in ("step", "partial step"):
            if move == "partial step" and rows.any():  # torchrl 0.11 crashes if none is to step
                data["_step"] = rows
            yield (stepped := env.step(random(data)).exclude("_step"))
            data = env.maybe_reset(env.step_mdp(stepped))
        elif move == "partial reset" and rows.any():
            data = env.reset(data.set("_reset", rows))
        elif move == "reset":
            data = env.reset()
        elif move == "seed":
            env.set_seed(number)
        elif move == "rollout":
            yield env.rollout(4, random, break_when_any_done=False)
            data = env.reset()
        elif move == "until done":
            yield until_done(env, random, is_reference)
            data = env.reset()
        elif move == "save" and not is_reference:
            env = reloaded(env, make())
        elif move == "copy" and not is_reference and isinstance(env, ms.Env):
            env = copy.deepcopy(env)
    yield data


@settings(max_examples=int(os.environ.get("MARLSPEC_EXAMPLES", 30)))
@given(
    layouts(variable=False),
    st.sampled_from([Functional, Vmapped, Ported]),
    LAYERS,
    st.lists(st.sampled_from(MOVES), min_size=4, max_size=12),
)
def test_every_combination_plays_as_a_plain_env_does(layout, kind, layers, script):
    if len(layout.batch_size) > 1:  # TorchRL's CatFrames cannot reset a part of such a batch
        layers = [name for name in layers if name != "frames"]
    torch.manual_seed(0)
    game = Game(layout.group("green", 2, observe={"plain": ms.Real(2)}, act=ms.Choice(2)))

    def played(cls):
        def make():
            return wrapped(cls(game), layers, game.layout, cls is Reference)

        return list(play(make, game.layout, script, cls is Reference))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for expected, got in zip(played(Reference), played(kind), strict=True):
            assert_same(got, expected)
