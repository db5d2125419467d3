"""The marks of registers: the bits that nothing wrote or that come from such bits, and how instructions pass them on.

No instruction needs a rule of its own. One that reads marked bits is also executed on copies of the registers, with
other values in those bits, and the bits of its results that change are marked. So a select, a shift or a row of a
matrix product drops exactly what it drops on a card.
"""

import copy
import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from rooflab.emulator.code import Bits, Block, Step
from rooflab.emulator.dataflow import writes_exec
from rooflab.emulator.machine import Batch, Waves
from rooflab.emulator.marks import COMPUTED, UNREAD
from rooflab.emulator.registers import ALL_BITS, EXEC, KNOWN, NULL, SCRATCH, TTMP, UNKNOWN, VGPR, ZERO, select

# Each wave keeps the marks of register k under these keys plus k, so that they split and rejoin with it.
_BITS, _ORIGINS = 2**25, 2**26
# In any type these are zero, NaN or -1, a large positive number, and a large negative one.
FILLS = (0x00, 0xFF, 0x76, 0xE9)
# Compilers leave parts of registers unwritten all the time. Where origins meet, one in memory has this bit, and wins.
FROM_MEMORY = 1 << 16
_MOST_RIVALS = 4

# A NaN in any input reaches the result, so these need not be executed again.
_FLOAT_ARITHMETIC = re.compile(r"v_(pk_)?(add|sub|subrev|mul|fma|fmac|fmaak|fmamk|exp|log|rcp|rsq|sqrt)_f(16|32|64)")
_EQUALITY = re.compile(r"[sv]_cmp[kx]?_(eq|ne|lg|neq|nlg)_")
_COPYING = re.compile(
    r"(v|s|ds)_(dual_|pk_)?(mov|accvgpr|cndmask|cselect|perm|bperm|swizzle|swap|pack|read|write|align|bfe|bfi"
    r"|(and|or|or3|and_or|lshl_or|lsh[lr](rev)?)_b)"
)


class Marked(NamedTuple):
    """Marked `bits`, and the `origins` of the lanes or dwords that have any."""

    bits: np.ndarray
    origins: np.ndarray


CLEAN = Marked(KNOWN, ZERO)
NameOrigin = Callable[[int, str], int]
"""Gives the number of an origin, from the instruction and what it reads."""


def keys_of(step: Step) -> frozenset[int]:
    return frozenset(key for key, _ in step.reads + step.writes)


def set_before_use(block: Block) -> frozenset[int]:
    """The registers that a block replaces before it reads them, if it starts with every lane on."""
    read, replaced, has_every_lane = set[int](), set[int](), True
    for step in block.steps:
        read.update(key for key, _ in step.reads)
        whole = (key for key, bits in step.writes if bits == ALL_BITS and (has_every_lane or key < VGPR))
        replaced.update(key for key in whole if key not in read)
        has_every_lane &= not writes_exec(step)
    return frozenset(replaced)


class RegisterMarks:
    """Those of a batch. No wave has marks in any register but those in `marked`."""

    def __init__(self, batch: Batch, name_origin: NameOrigin, starts_unwritten: bool = True) -> None:
        self._whole, self._name_origin, self._starts_unwritten = batch.whole, name_origin, starts_unwritten
        self.marked: set[int] = set()
        given = set(batch.whole.registers)
        if batch.machine.code.architecture.family == "CDNA2":  # The next SGPR may have the wave's offset in scratch.
            given.add(1 + max((key for key in given if key < TTMP), default=-1))
        self._declared = given | {NULL, EXEC, EXEC + 1, *range(TTMP, TTMP + 16)}
        self._unobserved = copy.copy(batch.machine)
        self._unobserved.observers = ()

    def declare(self, keys: Iterable[int], written: Iterable[int] = ()) -> None:
        """Marks the registers that no wave has used so far, but for those that all are about to have `written`."""
        self._declared.update(written)
        for key in set(keys) - self._declared if self._starts_unwritten else ():
            self._declared.add(key)
            self.marked.add(key)
            self._whole.registers[_BITS + key] = UNKNOWN

    def bits(self, waves: Waves, key: int) -> np.ndarray:
        return waves.registers[_BITS + key] if key in self.marked else KNOWN

    def origins(self, waves: Waves, key: int) -> np.ndarray:
        return waves.registers[_ORIGINS + key]

    def read(self, waves: Waves, index: int, source: Bits, active: np.ndarray | None) -> Marked | None:
        """What the instruction `index` finds in the `active` lanes of a register, if any of that is marked."""
        key, wanted = source
        if (bits := self.bits(waves, key)) is KNOWN:
            return None
        if not (bits := select(active if key >= VGPR else None, bits & wanted, KNOWN)).any():
            return None
        origins = self.origins(waves, key)
        if ((unread := origins == UNREAD) & (bits != 0)).any():
            first = self._name_origin(index, "scratch memory" if key >= SCRATCH else "a register")
            origins = np.where(unread, np.uint32(first | FROM_MEMORY * (key >= SCRATCH)), origins)
        return Marked(bits, origins * (bits != 0))

    def write(self, waves: Waves, target: Bits, new: Marked, active: np.ndarray | None) -> None:
        key, written = target
        old, file, active = self.bits(waves, key), waves.registers, active if key >= VGPR else None
        bits = new.bits
        if bits is not KNOWN or (old is not KNOWN and (written != ALL_BITS or active is not None)):
            fresh = select(active, bits & written, KNOWN)
            bits = select(active, old & (ALL_BITS ^ written), old) | fresh
            if new.bits is not KNOWN:
                earlier = self.origins(waves, key) if old is not KNOWN else ZERO
                file[_ORIGINS + key] = np.where(fresh != 0, new.origins, earlier)
            bits = bits if bits.any() else KNOWN
        if bits is not KNOWN:
            self.marked.add(key)
        elif waves is self._whole:
            self.marked.discard(key)
        if bits is not old:
            file[_BITS + key] = bits

    def execute(self, waves: Waves, step: Step) -> list[tuple[Bits, Marked]]:
        """Executes an instruction that uses only registers, and gives the marks of each that it writes."""
        assert step.run
        active = None if step.crosses_lanes else waves.active
        found = {each: marks for each in step.reads if (marks := self.read(waves, step.index, each, active))}
        if not (found and step.writes):
            step.run(waves)
            return [(each, CLEAN) for each in step.writes]
        if not step.crosses_lanes and _FLOAT_ARITHMETIC.fullmatch(step.name):
            step.run(waves)
            flows = [([found[each] for each in reads if each in found], writes) for reads, writes in step.flows]
            return [(each, _whole_lanes(inputs)) for inputs, writes in flows for each in writes]

        others = self._filled(waves, found)
        undecided = self._may_be_equal(waves, step, found, others) if _EQUALITY.match(step.name) else None
        rivals = self._by_origin(waves, step, found) if step.crosses_lanes or "cndmask" in step.name else []
        for each in (*others, waves):
            step.run(each)
        if undecided is not None:  # No fill need hit the one value that is equal.
            others[0].registers.update(_opposite(waves, step, undecided))
        origins = functools.reduce(np.maximum, (each.origins for each in found.values()))
        computed, results = np.uint32(0 if _COPYING.match(step.name) else COMPUTED), []
        for key, written in step.writes:
            bits = functools.reduce(np.bitwise_or, (each.registers[key] ^ waves.registers[key] for each in others))
            nearest = origins.max(2, keepdims=True)
            mine = nearest if key < VGPR else np.where(origins != UNREAD, origins, nearest)
            for number, zeros, ones in rivals:
                mine = np.where(zeros.registers[key] != ones.registers[key], number, mine)
            results.append(((key, written), Marked(bits, mine | computed) if (bits & written).any() else CLEAN))
        return results

    def _by_origin(self, waves: Waves, step: Step, found: dict[Bits, Marked]) -> list[tuple[np.uint32, Waves, Waves]]:
        """Where several origins meet, a result may come from only one: it is executed with two fills for each alone."""
        assert step.run
        numbers = np.unique(np.concatenate([each.origins.ravel() for each in found.values()]))
        numbers, rivals = numbers[numbers != UNREAD][-_MOST_RIVALS:], []
        for number in numbers if len(numbers) > 1 else ():
            alone = {key: each._replace(bits=each.bits * (each.origins == number)) for key, each in found.items()}
            zeros, ones = self._filled(waves, alone, 2)
            # The other origins' bits are zero in both, as a NaN there would hide this one's effect.
            for (key, _), each in found.items():
                for other in (zeros, ones):
                    other.registers[key] = other.registers[key] & ~(each.bits * (each.origins != number))
            step.run(zeros)
            step.run(ones)
            rivals.append((number, zeros, ones))
        return rivals

    def deciding(self, waves: Waves, step: Step) -> Marked | None:
        """The marked bits that decide where a branch goes, if any do."""
        assert step.run
        found = {each: marks for each in step.reads if (marks := self.read(waves, step.index, each, None))}
        if found and "cbranch" in step.name:
            zeros, ones = self._filled(waves, found, 2)
            if np.all(step.run(zeros) == step.run(ones)):
                return None
        return next(iter(found.values()), None)

    def access_scratch(self, waves: Waves, step: Step, stored: list[Bits]) -> None:
        """Executes a load or a store of scratch, which the emulator keeps as more registers."""
        assert step.run
        address = [waves.registers[key] for key in step.address]
        if step.decoded.bits < 32 or any(each.size > 1 for each in address):
            self.access_any_scratch(waves, step, stored, waves.active)
            return
        # A spill: every lane moves whole dwords at one address.
        memo, identity = waves.machine.code.memo, ("scratch", step.index, *(each.item() for each in address))
        if identity not in memo:
            step.run(other := self._copy(waves, waves.registers.__getitem__))
            memo[identity] = [(key, ALL_BITS) for key in sorted(other.registers) if key >= SCRATCH]
        if len(memo[identity]) > step.decoded.bits // 32:  # It is not aligned.
            self.access_any_scratch(waves, step, stored, waves.active)
            return
        sources, targets = (memo[identity], step.writes) if step.writes else (stored, memo[identity])
        keys = [key for key, _ in memo[identity]]
        self.declare(keys, keys if stored and waves is self._whole and waves.active is None else ())
        step.run(waves)
        if not self.marked.isdisjoint(key for key, _ in sources + targets):
            for source, target in zip(sources, targets, strict=True):
                self.write(waves, target, self.read(waves, step.index, source, waves.active) or CLEAN, waves.active)

    def access_any_scratch(self, waves: Waves, step: Step, stored: list[Bits], active: np.ndarray | None) -> None:
        """Executes an access whose `active` lanes reach scratch. What it loads in other lanes is left to the caller.

        It only moves bits, so on a copy with the marked ones flipped, those that it moves from them differ.
        """
        assert step.run

        def flipped(key: int) -> np.ndarray:
            self.declare([key] * (key >= SCRATCH))
            bits = KNOWN if key in step.address else self.bits(waves, key)
            return waves.registers[key] if bits is KNOWN else waves.registers[key] ^ bits

        other = self._copy(waves, flipped)
        other.active = active
        step.run(other)
        file = other.registers
        sources = [(key, ALL_BITS) for key in file.inherited if key >= SCRATCH] if step.writes else stored
        found = [marks.origins for each in sources if (marks := self.read(waves, step.index, each, active))]
        step.run(waves)
        for key in [key for key, value in file.items() if value is not file.inherited.get(key)]:
            self.declare([key])
            origins = functools.reduce(np.maximum, found, ZERO)
            origins = np.where(origins != UNREAD, origins, self.origins(waves, key))
            is_same = file[key] is waves.registers[key]
            marks = CLEAN if is_same else Marked(file[key] ^ waves.registers[key], origins)
            self.write(waves, (key, ALL_BITS), marks, None)

    def _copy(self, waves: Waves, value_of: Callable[[int], np.ndarray]) -> Waves:
        other = waves.with_registers(value_of)
        other.machine = self._unobserved
        return other

    def _filled(self, waves: Waves, found: dict[Bits, Marked], count: int = len(FILLS)) -> list[Waves]:
        """Copies with each fill. Two registers get the large numbers in turn, or their difference would be zero."""
        others = []
        for number in range(count):
            values: dict[int, np.ndarray] = {}
            for position, ((key, _), marks) in enumerate(found.items()):
                fill = 0x01010101 * FILLS[number if number < 2 else number ^ position & 1]
                values[key] = values.get(key, waves.registers[key]) & ~marks.bits | marks.bits & fill
            others.append(other := self._copy(waves, waves.registers.__getitem__))
            other.registers.update(values)
        return others

    def _may_be_equal(self, waves: Waves, step: Step, found: dict[Bits, Marked], others: list[Waves]) -> np.ndarray:
        """The lanes in which marked bits decide whether the two sides of a comparison are equal."""
        if not step.compared:
            return functools.reduce(np.bitwise_or, (each.bits for each in found.values())) != 0
        (a, b), (zeros, ones) = step.compared, others[:2]
        marked = (a(zeros) ^ a(ones)) | (b(zeros) ^ b(ones))
        lanes = (marked != 0) & ((a(waves) ^ b(waves)) & ~marked == 0)
        return lanes if waves.active is None or step.unit == "scalar" else lanes & waves.active


def _whole_lanes(inputs: list[Marked]) -> Marked:
    if not inputs:
        return CLEAN
    origins = functools.reduce(np.maximum, (each.origins for each in inputs))
    return Marked((origins != 0) * np.uint32(ALL_BITS), origins | COMPUTED)


def _opposite(waves: Waves, step: Step, lanes: np.ndarray) -> dict[int, np.ndarray]:
    """The registers that a comparison has written, had it gone the other way in these lanes."""
    if step.unit == "scalar":
        return {key: waves.registers[key] ^ lanes for key, _ in step.writes}
    words = np.packbits(waves.by_lane(lanes), -1, "little").view(np.uint32)
    count = words.shape[2]
    return {key: waves.registers[key] ^ words[..., n % count, None] for n, (key, _) in enumerate(step.writes)}
