"""Facts are true of some games and not of others. A promise requires one to be true."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from marlspec.problems import Key, bad_argument, did_you_mean, dotted, place_of

MEANINGS = {
    "alike": "renumbering a group's agents renumbers the outputs, and changes nothing else",
    "zero_sum": "each step's rewards sum to zero",
    "cooperative": "all living agents get the same reward",
    "deterministic": "after the reset, the actions alone settle the episode",
    "dead_stay_dead": "no alive flag rises within an episode",
}


@dataclass(frozen=True)
class Fact:
    """What the checker found out about one property of a game.

    Attributes:
        holds: True if it held in every play, False if it failed in one, None if it was not tried.
        message: What the fact means, the counterexample, or why it was not tried.
        key: The output in the counterexample.
        location: The file and line behind the counterexample, where they can be found.
    """

    holds: bool | None
    message: str
    key: Key | None = None
    location: tuple[str, int] | None = None

    def __str__(self) -> str:
        verdict = {True: "yes", False: "no", None: "not tried"}[self.holds]
        key = f"{dotted(self.key)}: " if self.key else ""
        line = f" (at {place_of(*self.location)})" if self.location else ""
        return f"{verdict}: {key}{self.message}{line}"


def known_promises(promises: Collection[str] | str) -> list[str]:
    """The promises as a list. A misspelt one is refused, as it would silently test nothing."""
    chosen = list(promises) if isinstance(promises, list | tuple | set | frozenset) else [promises]
    for promise in chosen:
        name, colon, _ = promise.partition(":") if isinstance(promise, str) else ("", "", "")
        if name not in MEANINGS:
            hint = did_you_mean(name, MEANINGS)
            raise bad_argument(f"there is no fact {promise!r} to promise", hint)
        if colon and name == "deterministic":
            message = f"cannot promise {promise!r}: that fact is about the whole env"
            raise bad_argument(message, "leave out the group")
    return [str(promise) for promise in chosen]


def of_all(facts: Mapping[str, Fact], absent: str) -> Fact:
    """The groups' facts as one: the first that is false, else untried, else true."""
    ranked = sorted(facts.values(), key=lambda fact: (False, None, True).index(fact.holds))
    return ranked[0] if ranked else Fact(None, absent)


def named(name: str, fact: Fact, by_group: Mapping[str, Fact], groups: int) -> dict[str, Fact]:
    """The facts by name: `name` for the env and, with several groups, "name:group" for each."""
    own = {f"{name}:{group}": x for group, x in by_group.items()} if groups > 1 else {}
    return {name: fact} | own


def fact_in(
    facts: Mapping[str, Fact], skipped: Mapping[str, str], wanted: str, has_groups: bool
) -> Fact:
    """The wanted fact from a report, or else an untried fact that says why it is missing."""
    name, _, group = wanted.partition(":")
    if wanted in facts:
        return facts[wanted]
    if name in facts:
        return Fact(None, f"it does not apply to {group}")
    is_moot = name in ("alike", "dead_stay_dead") and not has_groups
    absent = "the env has no group" if is_moot else "it was not tried"
    return Fact(None, skipped.get(name) or skipped.get("facts") or absent)
