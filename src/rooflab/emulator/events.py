"""What a launch is given, and what it tells its observers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from rooflab.emulator.memory import Allocation
from rooflab.emulator.waves import Waves
from rooflab.isa.places import Place

if TYPE_CHECKING:
    from rooflab.emulator.code import Block
    from rooflab.emulator.scheduler import Batch


class Pointer(NamedTuple):
    """`span` is the bytes from its first element to the end of its last, which in a view are not its storage's."""

    name: str
    address: int
    itemsize: int
    span: int = 2**62


@dataclass(frozen=True)
class Dispatch:
    """`arguments` has an entry for each parameter that is not hidden. `resident` workgroups fit the card at once."""

    grid: tuple[int, int, int]
    warps: int
    lds_bytes: int
    arguments: Sequence[Pointer | bytes]
    dry: bool = False
    resident: int = 2**31


class Fault(NamedTuple):
    rule: str
    place: Place
    message: str
    cost: str
    fix: str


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


class Stopped(Exception):
    """The launch cannot go on. The reason has been recorded."""


VERBS = {"read": "reads", "write": "writes", "atomic": "updates"}


class Access(NamedTuple):
    """One execution of a memory instruction, within one allocation or in LDS.

    `kind` is read, write or atomic. `offsets` are in bytes; it and `active` broadcast to [workgroup, wave, lane], and a
    scalar load has one lane. Where a dry run does not know the addresses, `offsets` and `allocation` are None.
    `data` is what a write stores, if that is known. A `coherent` read sees other workgroups' writes, as a returning
    atomic does, and a coherent write goes past the caches. `releases` has the lanes of an atomic that may signal to
    others: not a float's, nor a failed swap's.
    """

    instruction: int
    kind: str
    allocation: Allocation | None
    offsets: np.ndarray | None
    active: np.ndarray | None
    size: int
    data: np.ndarray | None = None
    coherent: bool = False
    scalar: bool = False
    releases: np.ndarray | None = None


class Observer:
    """Sees a launch run, and changes nothing in it."""

    def block(self, waves: Waves, block: "Block") -> None:
        """These waves are about to execute it."""

    def access(self, waves: Waves, access: Access) -> None:
        """Of global memory."""

    def lds(self, waves: Waves, access: Access) -> None:
        """Of LDS."""

    def arrive(self, waves: Waves, instruction: int) -> None:
        """These waves have reached a barrier."""

    def release(self, batch: "Batch", groups: np.ndarray) -> None:
        """All the waves of these workgroups have."""

    def finish(self) -> None:
        """The launch has ended, or has been stopped."""
