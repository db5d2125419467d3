"""The registers of waves that execute together.

A register is a uint32 array that broadcasts to [workgroup, wave, lane], so a value that is the same in every
workgroup, wave or lane is computed once. Arrays are never changed in place: they can be shared, and cached by identity.
"""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

# Keys of the register file. SGPRs start at 0. A lane's scratch memory is a register for each dword.
VCC, TTMP, M0, NULL, EXEC, SCC, MODE, WAITS = 106, 108, 124, 125, 126, 128, 129, 130
VGPR, AGPR, SCRATCH = 256, 512, 1024
# A dry run keeps two things of its own in registers, so that each wave has its copy. STALE counts the iterations until
# values that were loaded ahead are right again after a skip. LOST + k has the bits by which register k has overflowed.
STALE, LOST = 131, 2**24
ALL_BITS = 0xFFFFFFFF
AnyWaves = TypeVar("AnyWaves", bound="WaveRegisters")


def uniform(value: Any, dtype: Any = np.uint32) -> np.ndarray:
    return np.full((1, 1, 1), value, dtype)


# In a dry run, the key ~k holds the bits of register k that are unknown. They are called its marks.
KNOWN = ZERO = uniform(0)
UNKNOWN = uniform(ALL_BITS)
TRUE, FALSE = uniform(True, bool), uniform(False, bool)


def is_kernel_state(key: int) -> bool:
    """Whether this register holds the kernel's own values, and not the emulator's bookkeeping."""
    return 0 <= key < LOST and not MODE <= key < VGPR


def marks_of(lanes: np.ndarray) -> np.ndarray:
    """The marks of a register that is unknown in these lanes."""
    return KNOWN if not lanes.any() else UNKNOWN if lanes.all() else lanes * np.uint32(ALL_BITS)


def collapse(array: np.ndarray) -> np.ndarray:
    """The array with its workgroup and wave axes cut to length 1, wherever it does not vary along them."""
    if len(array) > 1 and (array == array[:1]).all():
        array = array[:1]
    if array.shape[1] > 1 and (array == array[:, :1]).all():
        array = array[:, :1]
    return array


def select(mask: np.ndarray | None, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    """np.where for integers, without its branches. No mask means every lane."""
    if mask is None or mask.size == 1:
        return yes if mask is None or mask.item() else no
    return no ^ ((yes ^ no) * mask)


def bitset(mask: Any) -> int:
    return int.from_bytes(np.packbits(mask, axis=None, bitorder="little").tobytes(), "little")


class Subset(NamedTuple):
    """Some waves of a batch: those numbered `waves`, in each of the workgroups `groups`. `members` has a bit each."""

    members: int
    groups: np.ndarray
    waves: np.ndarray


def narrowed(value: np.ndarray, whole: Subset, part: Subset) -> np.ndarray:
    """The rows of `value` for the waves in `part`. It was computed for the waves in `whole`."""
    if whole.members != part.members:
        for axis, (everyone, chosen) in enumerate([(whole.groups, part.groups), (whole.waves, part.waves)]):
            if value.shape[axis] > len(chosen):
                value = value.take(np.searchsorted(everyone, chosen), axis)
    return value


class RegisterFile(dict[int, np.ndarray]):
    """Registers by key. One that is missing is 0, unless the waves split from a larger set that has it."""

    def __init__(self, inherit: Callable[[int], np.ndarray] | None = None) -> None:
        self.inherit = inherit
        self.inherited: dict[int, np.ndarray] = {}

    def __missing__(self, key: int) -> np.ndarray:
        if self.inherit is None:
            return ZERO
        self[key] = self.inherited[key] = value = self.inherit(key)
        return value


class WaveRegisters:
    """The registers of some waves of a batch: the waves numbered `waves`, in each of the workgroups `groups`.

    `active` is EXEC as a boolean for each lane, or None if all are on. Waves that take another path than the rest split
    from their `parent` set, and `rejoin` it later.
    """

    def __init__(
        self, batch: tuple[int, int], lanes: int, groups: np.ndarray, waves: np.ndarray, parent: "WaveRegisters | None"
    ) -> None:
        self.lanes, self.groups, self.waves, self.parent = lanes, groups, waves, parent
        self.shape = (len(groups), len(waves), self.lanes)
        self.where = np.ix_(groups, waves)
        members = np.zeros(batch, bool)
        members[self.where] = True
        self.members, self.group_members = bitset(members), bitset(members.any(1))
        self.subset, self.size = Subset(self.members, groups, waves), len(groups) * len(waves) * self.lanes
        self.registers = RegisterFile(self._inherit if parent else None)
        self.active: np.ndarray | None = None
        self._packs: dict[Hashable, tuple[Sequence[np.ndarray], Any]] = {}
        if parent:
            self._within = np.searchsorted(parent.groups, groups), np.searchsorted(parent.waves, waves)

    def _inherit(self, key: int) -> np.ndarray:
        assert self.parent
        value = self.parent.registers[key]
        for axis, chosen in enumerate(self._within):
            if value.shape[axis] > len(chosen):
                value = value.take(chosen, axis)
        return value

    def rejoin(self) -> None:
        """Hand what these waves have written to the set that they split from."""
        assert self.parent
        whole, inherited = self.parent.registers, self.registers.inherited
        split = [len(chosen) < size for chosen, size in zip(self._within, self.parent.shape, strict=False)]
        rows, columns = self._within
        where: Any = np.ix_(rows, columns) if all(split) else rows if split[0] else (slice(None), columns)
        least = (self.parent.shape[0] if split[0] else 1, self.parent.shape[1] if split[1] else 1, 1)
        for key, value in self.registers.items():
            if value is not inherited.get(key) and value is not (old := whole[key]):
                merged = np.empty(tuple(map(max, least, old.shape, value.shape)), np.uint32)
                merged[:] = old
                merged[where] = value
                whole[key] = collapse(merged) if key < VGPR else merged

    def snapshot(self) -> dict[int, np.ndarray]:
        """Every register, also those that are still to be taken from the set that these waves split from."""
        ancestor = self.parent
        while ancestor:
            for key in ancestor.registers.keys() - self.registers.keys():
                self.registers[key] = self.registers.inherited[key] = self._inherit(key)
            ancestor = ancestor.parent
        return dict(self.registers)

    def with_registers(self: AnyWaves, value_of: Callable[[int], np.ndarray]) -> AnyWaves:
        """A copy on which an instruction can be tried. Its registers start with these values."""
        other = copy.copy(self)
        other.registers, other._packs = RegisterFile(value_of), {}
        return other

    def forget(self) -> None:
        """Frees the registers of waves that have ended."""
        self.registers.clear()
        self.registers.inherited.clear()
        self._packs.clear()

    def pack(self, keys: range, form: Hashable, build: Callable[[Sequence[np.ndarray]], Any]) -> Any:
        """The result of `build` for these registers. It is cached until one of them is written."""
        parts = list(map(self.registers.__getitem__, keys))
        cached = self._packs.get((keys, form))
        if cached is None or not all(map(operator.is_, parts, cached[0])):
            cached = self._packs[keys, form] = parts, build(parts)
        return cached[1]

    def unpack(self, keys: range, form: Hashable, parts: Sequence[np.ndarray], whole: Any) -> None:
        """Writes every lane of these registers, and fills the cache of `pack` for them."""
        self.registers.update(zip(keys, parts, strict=True))
        self._packs[keys, form] = parts, whole

    def dwords(self, keys: range) -> np.ndarray:
        """Consecutive registers, along a last axis."""
        if len(keys) == 1:
            return self.registers[keys[0]][..., None]
        return self.pack(keys, "dwords", lambda parts: np.stack(np.broadcast_arrays(*parts), -1))

    def set_dwords(self, keys: range, dwords: np.ndarray, active: np.ndarray | None) -> None:
        if active is None:
            self.unpack(keys, "dwords", [dwords[..., each] for each in range(len(keys))], dwords)
        else:
            for each, key in enumerate(keys):
                self.registers[key] = select(active, dwords[..., each], self.registers[key])

    def mask(self, key: int) -> np.ndarray:
        """The lane mask that starts at this SGPR, as booleans."""
        return self.pack(range(key, key + self.lanes // 32), "mask", _unpack_mask)

    def _mask_words(self, mask: np.ndarray) -> np.ndarray:
        return collapse(np.packbits(self.by_lane(mask), -1, "little").view(np.uint32))

    def set_mask(self, key: int, mask: np.ndarray) -> None:
        words = self._mask_words(mask)
        self.registers[key] = words[..., :1]
        if self.lanes == 64:
            self.registers[key + 1] = words[..., 1:]

    def by_lane(self, value: np.ndarray) -> np.ndarray:
        return value if value.shape[2] > 1 else value.repeat(self.lanes, 2)

    def read_exec(self) -> None:
        mask = self.mask(EXEC)
        self.active = None if mask is TRUE else mask

    def unknown(self, keys: Sequence[int], active: np.ndarray | None = None) -> bool:
        """Whether, in a dry run, any of these registers depends on loaded data in an active lane."""
        for key in keys:
            bits = self.registers[~key]
            if bits is not KNOWN and (bits is UNKNOWN or select(active, bits, KNOWN).any()):
                return True
        return False

    def unknown_lanes(self, key: int) -> np.ndarray:
        """The unknown lanes of the mask that starts at this SGPR."""
        marks = [self.registers[~each] for each in range(key, key + self.lanes // 32)]
        return FALSE if all(each is KNOWN for each in marks) else _unpack_mask(marks)

    def set_unknown_lanes(self, key: int, lanes: np.ndarray) -> None:
        words = None if lanes.all() else self._mask_words(lanes)
        for word in range(self.lanes // 32):
            self.mark(key + word, ALL_BITS, UNKNOWN if words is None else words[..., word : word + 1])

    def mark(self, key: int, bits: int, unknown: np.ndarray) -> None:
        """Record which of the bits just written to a register are unknown."""
        old, active = self.registers[~key], self.active if key >= VGPR else None
        if unknown is old:
            return
        if bits != ALL_BITS:
            unknown = old & (ALL_BITS ^ bits) | unknown & bits
        if unknown is not UNKNOWN:
            unknown = select(active, unknown, old)
        if unknown is not KNOWN and unknown is not UNKNOWN:
            unknown = KNOWN if not unknown.any() else UNKNOWN if unknown.min() == ALL_BITS else unknown
        self.registers[~key] = unknown


def _unpack_mask(parts: Sequence[np.ndarray]) -> np.ndarray:
    words = collapse(np.concatenate(np.broadcast_arrays(*parts), -1))
    if words.size == len(parts) and (raw := words.tobytes()) in (b"\xff" * len(raw), bytes(len(raw))):
        return TRUE if raw[0] else FALSE
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little").view(bool)
