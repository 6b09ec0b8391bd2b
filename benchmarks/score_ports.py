"""Score `compare` and `record` on mistakes that a program puts into the two ports of ports.py.

Usage: python benchmarks/score_ports.py [--seed 0] [--every 1] [--first 0] [--only NAME ...]
       python benchmarks/score_ports.py --faithful 20

It needs `pip install mpe2 lbforaging`. A mutant has one operator, constant or axis changed. It is
left out if validation stops it in a random rollout. It changes the game if, in 100,000 random steps
from the port's own starts, it gives other outputs, or if 50,000 of its starts have other moments.
That verdict uses nothing of `compare`. A mutant is caught if its report has an error, or a warning
that the port's lacks, other than `never_compared`. --faithful compares the ports themselves.
"""

import argparse
import ast
import copy
import itertools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import ports
import torch

import marlspec as ms

GAMES = {
    "Spread": (ports.spread_original, ports.spread_state),
    "Foraging": (ports.foraging_original, ports.foraging_state),
}
TARGETS = {"original": 0.95, "recording": 0.9}
ENVS, START_ROUNDS = 2048, 25
OPERATORS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.BitAnd: ast.BitOr, ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.Pow: ast.Mult},
}
METHODS = {"all": "any", "any": "all", "amin": "amax", "argmax": "argmin", "sum": "amax"}


def changes(node):
    """The other nodes that may stand in this one's place."""
    new = copy.deepcopy(node) if isinstance(node, ast.expr) else None
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        new.op = OPERATORS[type(node.op)]()
        yield new
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in OPERATORS:
        new.ops[0] = OPERATORS[type(node.ops[0])]()
        yield new
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.Invert):
        yield node.operand
    elif isinstance(node, ast.Attribute) and node.attr in METHODS:
        new.attr = METHODS[node.attr]
        yield new
    elif isinstance(node, ast.Constant) and type(node.value) is float:
        yield ast.Constant(1.1 * node.value or 0.1)
    elif isinstance(node, ast.Constant) and type(node.value) is int:  # an axis, among others
        yield from (ast.Constant(node.value + step) for step in (1, -1))


def mutants(name):
    """Each one's description and class."""
    tree = ast.parse(Path(ports.__file__).read_text())
    port = next(node for node in tree.body if getattr(node, "name", "") == name)
    methods = [node for node in port.body if isinstance(node, ast.FunctionDef)]
    for parent in [node for method in methods for node in ast.walk(method)]:
        for field, held in ast.iter_fields(parent):
            for i, node in enumerate(held if isinstance(held, list) else [held]):
                for new in changes(node):
                    changed = [*held[:i], new, *held[i + 1 :]] if isinstance(held, list) else new
                    setattr(parent, field, changed)
                    code = compile(ast.fix_missing_locations(tree), ports.__file__, "exec")
                    setattr(parent, field, held)
                    exec(code, names := {"__name__": "mutant"})
                    place = f"{node.lineno}:{node.col_offset}"
                    yield f"{place} {ast.unparse(node)} -> {ast.unparse(new)}"[:110], names[name]


def moments(port):
    """`[start, measure]`: the state's values, their squares, and the gaps between them."""
    env, rows = port(envs=ENVS), []
    env.set_seed(0)
    for _ in range(START_ROUNDS):
        env.reset()
        rows.append(torch.cat([x.reshape(ENVS, -1).float() for x in env.state.values()], 1))
    values = torch.cat(rows)
    first, second = torch.triu_indices(*[values.shape[1]] * 2, 1)
    gaps = values[:, first] - values[:, second]
    return torch.cat([values, values.square(), gaps.abs(), (gaps == 0).float()], 1)


class Truth:
    """A wide random rollout of the port, and its starts."""

    def __init__(self, port):
        self.port, env = port, port(envs=ENVS, track="game_state")
        env.set_seed(0)
        torch.manual_seed(0)
        self.data = env.rollout(
            port.layout.horizon, break_when_all_done=True, break_when_any_done=False
        )
        self.keys = [k for k, leaf in port.layout.leaves.items() if leaf.kind != "action"]
        self.moments = moments(port)

    def of(self, mutant):
        """One of "stopped", "same", "steps" and "starts"."""
        try:
            mutant(envs=257).rollout(mutant.layout.horizon + 1, break_when_any_done=False)
            if self._steps_differ(mutant(envs=ENVS, validate="shapes")):
                return "steps"
            theirs = moments(mutant)
        except Exception:
            return "stopped"
        error = ((theirs.var(0) + self.moments.var(0)) / len(theirs)).sqrt()
        gaps = (theirs.mean(0) - self.moments.mean(0)).abs()
        return "starts" if (gaps > 6 * error + 1e-6).any() else "same"

    def _steps_differ(self, env):
        env.reset(state=self.data[:, 0]["game_state"])
        running = torch.ones(ENVS, dtype=torch.bool)
        for step in self.data.unbind(1):
            out = env.step(step.select(*env.action_keys))["next"]
            for key in self.keys:
                gaps = (out[key].float() - step["next"][key].float())[running]
                if not (gaps.abs() <= 1e-4).all():
                    return True
            running &= ~step["next", "done"].squeeze(-1)
        return False


def timed(port, other, **options):
    """The codes and keys that count, and the CPU seconds."""
    start = time.process_time()
    problems = ms.compare(port, other, **options).problems
    found = {(x.code, x.key, x.severity) for x in problems if x.code != "never_compared"}
    return found, time.process_time() - start


def ways_of(name, seed, folder):
    original, state_of = GAMES[name]
    start = time.process_time()
    ms.record(getattr(ports, name), path := Path(folder, f"{name}.npz"), seed=seed)
    print(f"{name}: recorded in {time.process_time() - start:.1f} s, {path.stat().st_size:,} bytes")
    return {"original": (original, {"state_of": state_of}), "recording": (path, {})}


def score(name, options, folder):
    port, ways = getattr(ports, name), ways_of(name, options.seed, folder)
    usual = {way: timed(port, x, seed=options.seed, **more)[0] for way, (x, more) in ways.items()}
    truth, counts = Truth(port), dict.fromkeys(("stopped", "same", "changed", *ways), 0)
    for text, mutant in itertools.islice(mutants(name), options.first, None, options.every):
        if (kind := truth.of(mutant)) in counts:
            counts[kind] += 1
            continue
        counts["changed"] += 1
        missed = []
        for way, (other, more) in ways.items():
            is_caught = bool(timed(mutant, other, seed=options.seed, **more)[0] - usual[way])
            counts[way] += is_caught
            missed += [] if is_caught else [way]
        print(f"  {text} ({kind}): {'MISSED by ' + ', '.join(missed) if missed else 'caught'}")
    print(f"{name}: {counts}")
    return counts


def faithful(name, options, folder):
    """Only the way that Foraging ends at its time limit may draw a warning."""
    port, alarms = getattr(ports, name), 0
    for way, (other, more) in ways_of(name, options.seed, folder).items():
        seeds = range(options.seed, options.seed + options.faithful)
        runs = [timed(port, other, seed=seed, **more) for seed in seeds]
        meant = {("differs", ("terminated",), "warning")} if name == "Foraging" else set()
        alarms += len(false := [found - meant for found, _ in runs if found - meant])
        seconds = [seconds for _, seconds in runs]
        times = f"{statistics.median(seconds):.1f} CPU s, at most {max(seconds):.1f}"
        print(
            f"{name} with its {way}: {len(runs) - len(false)} of {len(runs)} pass; {times}", *false
        )
    return alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"seed": 0, "every": 1, "first": 0, "faithful": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--only", nargs="+", choices=GAMES, default=list(GAMES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        if options.faithful:
            return int(sum(faithful(name, options, folder) for name in options.only) > 0)
        scores = [score(name, options, folder) for name in options.only]
    changed = sum(counts["changed"] for counts in scores)
    caught = {way: sum(counts[way] for counts in scores) for way in TARGETS}
    print(f"of {changed} mutants that change the game, caught: {caught}")
    return int(any(caught[way] < share * changed for way, share in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
