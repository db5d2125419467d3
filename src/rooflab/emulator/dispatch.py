"""What a launch gives a kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# The hidden argument of a cooperative launch that points to the counters of its barrier.
GRID_SYNC = "multigrid_sync_arg"


class Pointer(NamedTuple):
    """A named view of memory that the kernel is given, directly or inside another argument.

    `shape` and `strides` count elements. Without a shape it may reach all of its allocation, as in C.
    `argument_offset` is where the arguments hold it, which tells the accesses through it from those through another.
    """

    name: str
    address: int
    itemsize: int = 1
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] = ()
    argument_offset: int | None = None

    @property
    def span(self) -> int | None:
        """The bytes from its first element to the end of its last."""
        if self.shape is None:
            return None
        return self.itemsize * (
            1 + sum((count - 1) * step for count, step in zip(self.shape, self.strides, strict=True))
        )


@dataclass(frozen=True)
class Dispatch:
    """`grid` counts workgroups along each axis, and `block` the threads of one. `lds_bytes` is the dynamic LDS.

    `arguments` is the buffer that the kernel reads them from; the emulator fills in the hidden ones. `pointers` only
    names memory, for findings and for the time model.

    A runtime that keeps the kernel's variables between launches gives the address of its loaded `image`, and their
    offsets in it. It may also give `hidden` arguments of its own, by their kind without `hidden_`.
    """

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    lds_bytes: int = 0
    arguments: bytes = b""
    pointers: Sequence[Pointer] = ()
    image: int | None = None
    variables: Mapping[str, range] = field(default_factory=dict, hash=False)
    hidden: Mapping[str, int] = field(default_factory=dict, hash=False)

    @property
    def workgroups(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        """Of one workgroup."""
        return math.prod(self.block)

    def waves(self, lanes: int) -> int:
        """Of one workgroup. The last may be partial."""
        return -(-self.threads // lanes)
