"""The address of each lane of a global, flat or buffer instruction, and the allocation that it falls in."""

from collections.abc import Callable, Iterator

import numpy as np

from rooflab.emulator.accesses import Clipped, Stray
from rooflab.emulator.instructions.operands import Decoder, registers
from rooflab.emulator.machine import Waves
from rooflab.emulator.memory import SLOT_BITS, Allocation
from rooflab.emulator.registers import VGPR
from rooflab.emulator.stops import Unsupported

Addresses = Callable[[Waves], tuple[np.ndarray, np.ndarray | None]]
"""Gives each lane's address, and the lanes that take part: as a mask, or as each one's bytes if some move only part."""
Located = tuple[Allocation, np.ndarray, np.ndarray | None, int]


def flat_addresses(d: Decoder, vector: str, scalar: str) -> Addresses:
    offset = d.number("offset")
    if scalar == "off":
        pointer = d.source(vector, "i64")
        return lambda waves: (pointer(waves) + offset if offset else pointer(waves), waves.active)
    base, lane = d.source(scalar, "i64"), d.source(vector, "u32")
    return lambda waves: ((base(waves) + offset) + lane(waves), waves.active)


def buffer_addresses(d: Decoder, vector: str, descriptor: str, scalar: str, kind: str, size: int) -> Addresses:
    """A load or a store of several dwords moves those that are in range. The scalar offset counts against the range.

    On CDNA a stride matters only with `idxen`. Each lane then names a record, and the range counts records.
    """
    keys, offset, index = d.reading(descriptor), d.number("offset"), d.step.index
    given = [f"v{key - VGPR}" for key in registers(vector)]
    record = d.source(given.pop(0), "u32") if d.generation == 9 and d.flag("idxen") else None
    lane, common = d.source(given.pop(0) if d.flag("offen") else "0", "u32"), d.source(scalar, "u32")
    is_divisible, is_cdna = size > 4 and kind != "atomic", d.generation == 9

    def addresses(waves: Waves) -> tuple[np.ndarray, np.ndarray | None]:
        low, high, records = (waves.registers[key] for key in keys[:3])
        stride = high >> 16 & 0x3FFF
        has_stride = stride.any()
        if has_stride and not (
            is_cdna and stride.all() and not (high >> 31 | waves.registers[keys[3]] >> 23 & 1).any()
        ):
            raise Unsupported("its buffer has a stride, and is swizzled, adds the lane's number or is not on CDNA")
        shift = common(waves).astype(np.int64)
        base, room = ((high & 0xFFFF).astype(np.int64) << 32 | low) + shift, records - shift
        offsets, active = lane(waves) + offset if offset else lane(waves), waves.active
        if record and has_stride:
            inside = record(waves) < records
            active = active if inside.all() else waves.by_lane(inside if active is None else active & inside)
            return base + (record(waves) * stride + offsets), active
        if int(offsets.max()) + size > int(room.min()):
            outside, some = offsets > room - size, offsets <= room - 4 if is_divisible else None
            clipped = Clipped(
                index, kind, base, offsets, records, outside if active is None else outside & active, size
            )
            for observer in waves.machine.observers:
                observer.clipped(waves, clipped)
            if some is not None and (some & clipped.lanes).any():
                return base + offsets, np.clip(room - offsets & -4, 0, size) * (True if active is None else active)
            active = ~outside if active is None else active & ~outside
        return base + offsets, active

    return addresses


def locate(
    waves: Waves, index: int, kind: str, addresses: np.ndarray, active: np.ndarray | None, size: int
) -> list[Located]:
    """Each allocation that holds `size` bytes at some lanes' addresses, with their offsets in it and their mask.

    Last come the bytes that those lanes leave out. Every offset is valid, even that of a lane which is masked. The
    observers are told of lanes that reach no allocation.
    """
    if active is not None and active.dtype != bool:
        return [
            (*each[:3], size - moved)
            for moved in range(size, 0, -4)
            for each in locate(waves, index, kind, addresses, active == moved, moved)
        ]
    if active is not None:
        spread, mask = np.broadcast_arrays(addresses, active)
        if not mask.flat[first := mask.argmax()]:
            return []
        addresses = np.where(active, addresses, spread.flat[first])
    low, high = int(addresses.min()), int(addresses.max())
    allocation = waves.machine.slots.get(low >> SLOT_BITS)
    if allocation and allocation.address <= low and high + size <= allocation.address + allocation.nbytes:
        return [(allocation, addresses - allocation.address, active, 0)]
    return list(_by_allocation(waves, index, kind, addresses, active, size))


def _by_allocation(
    waves: Waves, index: int, kind: str, addresses: np.ndarray, active: np.ndarray | None, size: int
) -> Iterator[Located]:
    left = np.ones(addresses.shape, bool) if active is None else np.broadcast_to(active, addresses.shape)
    slots = waves.machine.slots
    for allocation in dict.fromkeys(slots[n] for n in np.unique(addresses >> SLOT_BITS).tolist() if n in slots):
        offsets = addresses - allocation.address
        inside = left & (offsets >= 0) & (offsets <= allocation.nbytes - size)
        if inside.any():
            left = left & ~inside
            yield allocation, offsets * inside, inside, 0
    if left.any():
        for observer in waves.machine.observers:
            observer.stray(waves, Stray(index, kind, addresses, left, size))
