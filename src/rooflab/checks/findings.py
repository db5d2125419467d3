"""What a launch is found to do wrong, and what could not be checked in it."""

from collections.abc import Hashable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from rooflab.checks.rules import RULES, Fault
from rooflab.isa.places import Place

UncheckedKind = Literal["unknown", "sampled", "possible", "limit"]


class Unchecked(NamedTuple):
    """A line that a run could not check, and why. The kinds are:

    - `unknown`: it depends on values that a dry run lacks.
    - `sampled`: only some iterations of its loop ran.
    - `possible`: it breaks `rule`, unless values that a dry run lacks prevent that.
    - `limit`: the launch was stopped there, or refused, for its length.
    """

    place: Place
    kind: UncheckedKind
    message: str
    rule: str | None = None

    def as_dict(self) -> dict[str, Any]:
        entry = self.place._asdict() | {"kind": self.kind, "message": self.message}
        return entry | {"rule": self.rule} if self.rule else entry


class Doubt(IntEnum):
    """How far a fault rests on a dry run's guesses."""

    NONE = 0
    # It happens whenever a guessed branch goes that way.
    POSSIBLE = 1
    # The guess enabled lanes, workgroups or iterations that the real values may exist to exclude.
    UNKNOWN = 2


class Findings:
    """Keeps the first fault of each rule on each line. The passes of a dry run share one."""

    def __init__(self) -> None:
        self._faults: dict[tuple[Place, Hashable], Fault] = {}
        self._unchecked: dict[tuple[Place, Hashable], Unchecked] = {}

    def add(self, fault: Fault, doubt: Doubt) -> None:
        rule, place, message, *_ = fault
        assert place
        if doubt == Doubt.NONE:
            self._faults.setdefault((place, rule), fault)
        elif doubt == Doubt.POSSIBLE and RULES[rule][0] == "error":
            message = f"{rule} is possible, depending on loaded values: {message}"
            self._unchecked.setdefault((place, rule), Unchecked(place, "possible", message, rule))
        else:
            self.leave_unchecked(place, "unknown", f"only loaded values can rule out {rule} here")

    def leave_unchecked(self, place: Place, kind: UncheckedKind, message: str) -> None:
        self._unchecked[place, message] = Unchecked(place, kind, message)

    def forget(self, kind: UncheckedKind) -> None:
        self._unchecked = {key: each for key, each in self._unchecked.items() if each.kind != kind}

    def include(self, other: "Findings") -> None:
        """Adds what another pass found, unless this one has the same rule or reason on the same line."""
        self._faults |= {key: each for key, each in other._faults.items() if key not in self._faults}
        self._unchecked |= {key: each for key, each in other._unchecked.items() if key not in self._unchecked}

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults.values())

    @property
    def unchecked(self) -> list[Unchecked]:
        return [each for key, each in self._unchecked.items() if key not in self._faults]
