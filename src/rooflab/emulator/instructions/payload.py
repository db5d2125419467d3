"""The registers that a memory instruction fills or stores."""

import re
from typing import NamedTuple

import numpy as np

from rooflab.emulator.instructions.operands import HIGH, LOW, WHOLE, Decoder, Field
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS, KNOWN, UNKNOWN, VGPR, select
from rooflab.emulator.stops import Unsupported


class Payload(NamedTuple):
    """`size` bytes for each lane. Fewer than four are extended, and may take only `part` of their register.

    A load then `keeps` the other part, but not on CDNA: registers with ECC are written whole, so it becomes zero.
    """

    size: int
    keys: range = range(0)
    signed: bool = False
    part: Field = WHOLE
    keeps: bool = True

    @classmethod
    def named(cls, text: str, bits: int) -> "Payload":
        """From the end of a mnemonic, such as `dwordx4`, `b128` or `short_d16_hi`, and the bits that it moves."""
        words = text.split("_")
        part = HIGH if "hi" in words else LOW if "d16" in words else WHOLE
        kind = "_".join(word for word in words if word not in ("d16", "hi"))
        if not re.fullmatch(r"dword(x\d+)?|[us]?(byte|short)|[bui]\d+", kind):
            raise Unsupported("it is not among the instructions that rooflab knows")
        return cls(bits // 8, signed=kind[0] == "i" or kind in ("sbyte", "sshort"), part=part)

    def loaded_to(self, d: Decoder, text: str) -> "Payload":
        loaded = self._replace(keeps=d.generation != 9)
        return loaded._replace(keys=d.writing(text, loaded.written))

    @property
    def written(self) -> int:
        return self.part.mask if self.keeps else ALL_BITS

    def stored_from(self, d: Decoder, text: str) -> "Payload":
        part = Field(self.part.shift, 8 * min(self.size, 4))
        return self._replace(keys=d.reading(text, part.mask), part=part)

    def take(self, waves: Waves) -> np.ndarray:
        dwords = waves.dwords(self.keys)
        return dwords >> self.part.shift if self.part.shift else dwords

    def is_unknown(self, waves: Waves) -> bool:
        if self.part == WHOLE:
            return waves.unknown(self.keys, waves.active)
        return bool((waves.registers[~self.keys[0]] & self.part.mask).any())

    def give(self, waves: Waves, dwords: np.ndarray | None, unknown: np.ndarray = KNOWN) -> None:
        """Writes the active lanes. No `dwords` means that a dry run knows none of them."""
        if waves.machine.dry:
            for key in self.keys:
                waves.mark(key, self.written, UNKNOWN if dwords is None else unknown)
        if dwords is None:
            return
        if self.signed:
            dwords = ((dwords << 32 - 8 * self.size).view(np.int32) >> 32 - 8 * self.size).view(np.uint32)
        key = self.keys[0]
        if self.part == WHOLE:
            waves.set_dwords(self.keys, dwords, waves.active if key >= VGPR else None)
        else:
            old = waves.registers[key]
            new = old & (ALL_BITS ^ self.written) | (dwords[..., 0] << self.part.shift) & self.part.mask
            waves.registers[key] = select(waves.active, new, old)
