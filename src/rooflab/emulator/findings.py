"""What a launch is found to do wrong, and what could not be checked in it."""

from collections.abc import Hashable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from rooflab.isa.launch import RULES
from rooflab.isa.places import Place

UncheckedKind = Literal["unknown", "sampled", "possible", "limit"]


class Fault(NamedTuple):
    rule: str
    place: Place
    message: str
    cost: str
    fix: str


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
    # The guess let lanes, programs or iterations through that the real values may be there to keep out.
    UNKNOWN = 2


# What each fault costs and what cures it, unless its finder knows better.
ADVICE = {
    "out-of-bounds": (
        "the card touches whatever lies there, or faults",
        "mask the access, or correct its offsets; a mask must cover every axis that the block can overhang",
    ),
    "offset-overflow": (
        "the access lands before the tensor, where the card faults or touches other memory",
        "cast the index with `.to(tl.int64)` before it is multiplied by a stride or a size",
    ),
    "outside-view": (
        "it touches the rest of the tensor that the view was taken from",
        "mask the access; if it is meant, pass the whole tensor",
    ),
    "race": (
        "the result depends on which runs first",
        "put `tl.debug_barrier()` between the two, or keep the value in a variable",
    ),
    "missing-wait": (
        "the old value is used whenever memory is slow",
        "in inline assembly or Gluon, add the wait; otherwise the compiler is at fault, so try another Triton",
    ),
    "deadlock": (
        "the kernel never ends",
        "release every lock that is taken, and wait only for programs that have started: those with lower ids",
    ),
    "device-assert": ("the card aborts the kernel", "correct the inputs or the assertion"),
    "unsupported-instruction": (
        "the launch was not emulated to its end, which says nothing about the kernel",
        "report the instruction to rooflab's maintainers",
    ),
    "bank-conflicts": ("", "try other block sizes or another `num_warps`; in Gluon, pad or swizzle the shared layout"),
    "uncoalesced": (
        "",
        "let the block's last axis run along the tensor's contiguous one, or lay the tensor out that way",
    ),
}


class Findings:
    """Keeps the first fault of each rule on each line. The passes of a dry run share one."""

    def __init__(self) -> None:
        self._faults: dict[tuple[Place, Hashable], Fault] = {}
        self._unchecked: dict[tuple[Place, Hashable], Unchecked] = {}

    def add(self, rule: str, place: Place, message: str, doubt: Doubt, cost: str = "", fix: str = "") -> None:
        if doubt == Doubt.NONE:
            usual_cost, usual_fix = ADVICE[rule]
            self._faults.setdefault((place, rule), Fault(rule, place, message, cost or usual_cost, fix or usual_fix))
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
        """Adds what another pass found, where this has nothing of the kind."""
        self._faults |= {key: each for key, each in other._faults.items() if key not in self._faults}
        self._unchecked |= {key: each for key, each in other._unchecked.items() if key not in self._unchecked}

    @property
    def faults(self) -> list[Fault]:
        return list(self._faults.values())

    @property
    def unchecked(self) -> list[Unchecked]:
        return [each for key, each in self._unchecked.items() if key not in self._faults]
