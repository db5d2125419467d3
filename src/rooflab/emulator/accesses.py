"""One execution of a memory instruction, as observers see it."""

from typing import NamedTuple

import numpy as np

from rooflab.emulator.memory import Allocation

VERBS = {"read": "reads", "write": "writes", "atomic": "updates"}


class Access(NamedTuple):
    """The lanes that reach one allocation, or LDS. `kind` is read, write or atomic.

    `offsets` are in bytes. They and `active` broadcast to [workgroup, wave, lane], and a scalar load has one lane.
    Where a dry run does not know the addresses, `offsets` and `allocation` are None. `data` is what a write stores, if
    that is known. The last `slack` of its `size` bytes may be ones that the compiler added by widening it.

    A `coherent` read sees other workgroups' writes, as an atomic that returns does, and a coherent write bypasses the
    caches. `releases` has the lanes of an atomic that may signal to other workgroups: an atomic on floats has none,
    and a compare-and-swap has those that succeeded.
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
    slack: int = 0


class Stray(NamedTuple):
    """The `lanes` of an access whose `addresses` lie in no allocation. They read 0, and write nothing."""

    instruction: int
    kind: str
    addresses: np.ndarray
    lanes: np.ndarray
    size: int


class Clipped(NamedTuple):
    """The `lanes` of a buffer instruction whose `offsets` from `base` are past its descriptor's `limit`.

    The card makes no access for them, or only for the dwords that are in range, and compilers use that to mask
    a lane. `base` includes the instruction's scalar offset, which counts against the limit.
    """

    instruction: int
    kind: str
    base: np.ndarray
    offsets: np.ndarray
    limit: np.ndarray
    lanes: np.ndarray
    size: int
