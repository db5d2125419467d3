"""Which bits of a piece of memory nothing has written, or come from bits that nothing had, and what first read those.

The emulator only keeps these records. A front end marks new memory, and `checks/uninitialized.py` does the rest.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rooflab.emulator.sparse import zeros
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place

# An origin's number is even while the value has only been copied. Arithmetic on it sets this bit.
COMPUTED = 1
# The number for bits that nothing has read yet.
UNREAD = 0
_MOST_ORIGINS = 2**15 - 1
_PIECE = 2**22


class Origin(NamedTuple):
    """The line that first read unwritten bits, and `what` it read. It has no `kernel` if it is the host's."""

    kernel: Kernel | None
    place: Place
    what: str
    is_global: bool


class Origins:
    """Numbers them in 16 bits. Once those run out, all further ones share the last number."""

    def __init__(self) -> None:
        self._numbers: dict[Origin, int] = {}
        self._origins: list[Origin] = []

    def number(self, origin: Origin) -> int:
        if origin not in self._numbers and len(self._origins) < _MOST_ORIGINS:
            self._origins.append(origin)
            self._numbers[origin] = 2 * len(self._origins)
        return self._numbers.get(origin, 2 * _MOST_ORIGINS)

    def __getitem__(self, number: int) -> Origin:
        return self._origins[number // 2 - 1]


@dataclass(eq=False)
class Marks:
    """For each byte: its marked `bits`, and the number of their origin. Each is None in place of zeros.

    A byte's origin means nothing unless it has marked bits.
    """

    bits: np.ndarray | None = None
    origins: np.ndarray | None = None

    @classmethod
    def unwritten(cls, nbytes: int) -> "Marks":
        return cls(np.full(nbytes, 255, np.uint8))

    def arrays(self, nbytes: int) -> tuple[np.ndarray, np.ndarray]:
        """Both, ready to be written."""
        self.bits = zeros(nbytes, np.uint8) if self.bits is None else self.bits
        self.origins = zeros(nbytes, np.uint16) if self.origins is None else self.origins
        return self.bits, self.origins

    def assign(self, other: "Marks") -> "Marks":
        self.bits, self.origins = (None if each is None else each.copy() for each in (other.bits, other.origins))
        return self

    def clear(self) -> None:
        self.bits = self.origins = None

    def drop_if_written(self) -> None:
        """It looks piece by piece, since a large pool that is mostly unwritten need not be read to its end."""
        bits = self.bits
        if bits is not None and not any(bits[at : at + _PIECE].max() for at in range(0, len(bits), _PIECE)):
            self.clear()
