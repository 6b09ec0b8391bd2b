"""Score the checker on mistakes that a program puts into published envs.

Usage: python benchmarks/score_real_mutants.py [GAMES.py] [--each 4] [--seed 0] [--seconds 30]
    [--only NAME...] [--caught 0] [--alone 0] [--located 0] [--list]

It needs `pip install vmas mpe2 pettingzoo pygame lbforaging`, and changes no file. Each mutant has
one of the mistakes that these libraries' histories are full of:

  first_agent   one use of an agent, in a loop over agents or a method about one, takes the first
  not_reset     one assignment of a reset happens only the first time
  every_env     one `[env_index]` of a partial reset becomes `[:]`

A mutant counts if random play with it raises nothing and gives other outputs than the original. It
is caught alone if it draws a problem that the original does not. It is also caught if it loses a
fact that holds of the original, which its author's CI would promise. It is located if either gives
a line of the statement. --list runs no checker. Another --seed draws other mutants: tune on one,
and report one that you have not looked at.
"""

from __future__ import annotations

import argparse
import ast
import copy
import gc
import hashlib
import importlib
import random
import re
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.envs import EnvBase, VmasEnv

AGENTS = re.compile(r"(agents|players|pursuers|walkers)\)?$")
SIMPLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
STEPS = 120


class Game(NamedTuple):
    module: str  # the one that is mutated
    make: Callable[..., Any]
    sizes: dict[str, int]
    first: dict[str, str]  # a parameter that names an agent, and the first agent in its place


def vmas(name: str, **sizes: int) -> Game:
    def make(**sizes: int) -> EnvBase:
        return VmasEnv(name, seed=0, max_steps=25, **sizes)

    first = {"agent": "self.world.policy_agents[0]"}
    return Game(f"vmas.scenarios.{name}", make, {"num_envs": 4, **sizes}, first)


def zoo(module: str, factory: str, first: str, **sizes: int) -> Game:
    def make(**sizes: int) -> Any:
        return getattr(importlib.import_module(module), factory)(**sizes)

    return Game(module, make, sizes, {"agent": first})


def foraging(players: int) -> Any:
    from lbforaging.foraging import ForagingEnv

    return ForagingEnv(players, 1, 2, 1, None, (5, 5), 2, 5, 25, False)


GAMES = {
    "navigation": vmas("navigation", n_agents=3),
    "discovery": vmas("discovery", n_agents=3),
    "flocking": vmas("flocking", n_agents=3),
    "balance": vmas("balance", n_agents=3),
    "spread": zoo("mpe2.simple_spread.simple_spread", "parallel_env", "world.agents[0]", N=3),
    "tag": zoo("mpe2.simple_tag.simple_tag", "parallel_env", "world.agents[0]", num_adversaries=3),
    "tictactoe": zoo("pettingzoo.classic.tictactoe.tictactoe", "env", "self.possible_agents[0]"),
    "foraging": Game(
        "lbforaging.foraging.environment", foraging, {"players": 3}, {"player": "self.players[0]"}
    ),
}


class Mutant(NamedTuple):
    kind: str
    lines: range
    function: str
    tree: ast.Module


def expression(text: str, like: ast.AST) -> ast.expr:
    new = ast.parse(text, mode="eval").body
    for node in ast.walk(new):
        ast.copy_location(node, like)
    return new


def edits(function: ast.FunctionDef, game: Game) -> Iterator[tuple[str, Any, Any]]:
    """Each kind of mistake, the node that is right, and the node that takes its place."""
    firsts = [
        (function, {a.arg: game.first[a.arg] for a in function.args.args if a.arg in game.first})
    ]
    for loop in ast.walk(function):
        if isinstance(loop, ast.For) and AGENTS.search(over := ast.unparse(loop.iter)):
            names = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
            places = [f"[{i}]" for i in range(len(names))] if len(names) > 1 else [""]
            pairs = zip(names, places)
            firsts.append((loop, {ast.unparse(n): f"list({over})[0]{at}" for n, at in pairs}))
    for scope, names in firsts:
        for node in (node for statement in scope.body for node in ast.walk(statement)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
                yield "first_agent", node, expression(names[node.id], node)
    for node in ast.walk(function) if "reset" in function.name else ():
        if isinstance(node, ast.Assign) and isinstance(held := node.targets[0], ast.Attribute):
            test = f"getattr({ast.unparse(held.value)}, {held.attr!r}, None) is None"
            yield (
                "not_reset",
                node,
                ast.copy_location(ast.If(expression(test, node), [node], []), node),
            )
        is_stored = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if is_stored and ast.unparse(node.slice) == "env_index":
            yield "every_env", node.slice, expression("slice(None)", node)


def mutants(game: Game) -> Iterator[Mutant]:
    tree = ast.parse(Path(importlib.import_module(game.module).__file__).read_text())
    owners = (node for node in tree.body if isinstance(node, ast.ClassDef))
    for owner, function in (
        (o, f) for o in owners for f in o.body if isinstance(f, ast.FunctionDef)
    ):
        for kind, old, new in edits(function, game) if function.name != "__init__" else ():
            whole = (x for x in ast.walk(function) if isinstance(x, SIMPLE) and old in ast.walk(x))
            statement = next(whole, old)
            lines = range(statement.lineno, statement.end_lineno + 1)
            changed = copy.deepcopy(tree, {id(old): new})
            yield Mutant(kind, lines, f"{owner.name}.{function.name}", changed)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@contextmanager
def applied(game: Game, mutant: Mutant) -> Iterator[None]:
    """VMAS loads a scenario from its file for each env, so the loader is given the mutant too."""
    path = importlib.import_module(game.module).__file__
    module = compile(ast.fix_missing_locations(mutant.tree), path, "exec")
    new = next(code for code in codes_in(module) if code.co_qualname == mutant.function)
    functions = [x for x in gc.get_objects() if type(x) is FunctionType]
    old = {f: f.__code__ for f in functions if f.__code__.co_filename == path}
    loader = importlib.machinery.SourceFileLoader
    usual = loader.get_code
    loader.get_code = lambda self, name: module if self.path == path else usual(self, name)
    for function, code in old.items():
        if code.co_qualname == mutant.function:
            function.__code__ = new
    try:
        yield
    finally:
        del loader.get_code
        for function, code in old.items():
            function.__code__ = code


def outputs(env: Any) -> Iterator[Any]:
    """Seeded random play through several episodes, in the env's own interface."""
    rng = np.random.default_rng(0)
    if isinstance(env, EnvBase):
        env.set_seed(0)
        data, generator = env.reset(), torch.Generator().manual_seed(0)
        for step in range(STEPS // 2):
            for key in env.action_keys:
                data[key] = 2 * torch.rand(env.full_action_spec[key].shape, generator=generator) - 1
            stepped, data = env.step_and_maybe_reset(data)
            yield [v.tolist() for k, v in stepped["next"].items(True, True) if "info" not in k]
            if step % 20 == 9:
                data = env.reset(data.set("_reset", torch.arange(len(data)).unsqueeze(-1) == 0))
    elif hasattr(env, "agent_iter"):
        env.reset(seed=0)
        for _ in range(STEPS):
            seen, reward, ended, cut, _ = env.last()
            yield [env.observe(agent) for agent in env.agents], reward, ended, cut
            env.step(None if ended or cut else int(rng.choice(seen["action_mask"].nonzero()[0])))
            env.agents or env.reset()
    elif hasattr(env, "possible_agents"):
        yield env.reset(seed=0)[0]
        for _ in range(STEPS):
            yield env.step({a: rng.integers(env.action_space(a).n) for a in env.agents})[:4]
            yield env.agents or env.reset()[0]
    else:
        yield env.reset(seed=0)[0]
        for _ in range(4 * STEPS):
            yield (out := env.step([int(rng.integers(x.n)) for x in env.action_space])[:4])
            yield (out[2] or out[3]) and env.reset()[0]


def digest(game: Game) -> str | None:
    try:
        with np.printoptions(threshold=10**9):
            text = "".join(map(repr, outputs(game.make(**game.sizes))))
    except Exception:
        return None
    return hashlib.sha1(text.encode()).hexdigest()


def silent_mutants(name: str, game: Game, seed: int, count: int) -> Iterator[Mutant]:
    """Up to `count` of them, with the kinds taking turns."""
    original, rng = digest(game), random.Random(f"{name} {seed}")
    assert original and original == digest(game), f"{name} does not repeat"
    pool = list(mutants(game))
    rng.shuffle(pool)
    found: Counter[str] = Counter()
    while pool and found.total() < count:
        weight = {"first_agent": 0.5}  # twice as many of these
        mutant = min(pool, key=lambda m: (found[m.kind] + 0.5) * weight.get(m.kind, 1))
        pool = [other for other in pool if other is not mutant]
        with applied(game, mutant):
            played = digest(game)
        if played not in (None, original):
            found[mutant.kind] += 1
            yield mutant


def diagnosed(game: Game, seconds: float) -> Any:
    import marlspec as ms

    try:
        return ms.diagnose(game.make, sizes=game.sizes, seconds=seconds)
    except ms.SpecError:  # the env was refused
        return None


def findings(base: Any, report: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The new problems and the lost facts, each with its location."""
    if not report:
        return {}, {}
    known = {(p.code, p.key) for p in base.problems}
    known |= {("incomplete", p.key) for p in report.problems}  # It names no fault.
    new = {f"{p.code} {p.key}": p.location for p in report.problems if (p.code, p.key) not in known}
    held = {name for name, fact in base.facts.items() if fact.holds}
    lost = {
        name: fact for name, fact in report.facts.items() if name in held and fact.holds is False
    }
    return new, {f"not {name}": fact.location for name, fact in lost.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("games", nargs="?")
    for flag, default in {"each": 4, "seed": 0, "seconds": 30.0}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    for flag in (SCORES := ("caught", "alone", "located")):
        parser.add_argument(f"--{flag}", type=float, default=0.0)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--list", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    games = runpy.run_path(args.games)["GAMES"] if args.games else GAMES
    count: Counter[str] = Counter()
    for name in args.only or games:
        game, path = games[name], importlib.import_module(games[name].module).__file__
        base = None if args.list else diagnosed(game, args.seconds)
        if base:
            late = [check for check, why in base.skipped.items() if "budget" in why]
            codes = sorted({p.code for p in base.problems})
            holding = [fact for fact, found in base.facts.items() if found.holds]
            seconds = sum(base.seconds.values())
            print(f"{name}: {seconds:.0f} s, {codes}, facts {holding}, cut short {late}")
        else:
            print(name if args.list else f"{name}: refused")
        for mutant in silent_mutants(name, game, args.seed, args.each):
            with applied(game, mutant):
                new, lost = findings(base, base and diagnosed(game, args.seconds))
            here = any((path, line) in (new | lost).values() for line in mutant.lines)
            count.update(all=1, caught=bool(new or lost), alone=bool(new), located=here)
            source = Path(path).read_text().splitlines()[mutant.lines[0] - 1].strip()
            verdict = ", ".join(sorted(new | lost)) + " at its line" * here or "MISSED"
            print(f"  {mutant.kind} {mutant.lines[0]}: {source[:70]}: {verdict}", flush=True)
    print(
        f"mutants {count['all']}, " + ", ".join(f"{score} {int(count[score])}" for score in SCORES)
    )
    return not count["all"] or any(count[x] < getattr(args, x) * count["all"] for x in SCORES)


if __name__ == "__main__":
    sys.exit(main())
