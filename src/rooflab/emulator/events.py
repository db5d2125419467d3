"""What a launch is given, and what it tells its observers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rooflab.emulator.memory import Allocation
from rooflab.emulator.waves import Waves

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

    def start(self) -> None:
        """The launch is about to begin."""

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
