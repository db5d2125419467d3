"""The address of each lane of a global, flat or buffer instruction, and the allocation that it falls in."""

from collections.abc import Callable, Iterator

import numpy as np

from rooflab.emulator.accesses import Clipped, Stray
from rooflab.emulator.instructions.operands import Decoder
from rooflab.emulator.machine import Waves
from rooflab.emulator.memory import SLOT_BITS, Allocation
from rooflab.emulator.stops import Unsupported

Addresses = Callable[[Waves], tuple[np.ndarray, np.ndarray | None]]
"""Gives each lane's address, and the lanes that take part."""
Located = tuple[Allocation, np.ndarray, np.ndarray | None]


def flat_addresses(d: Decoder, vector: str, scalar: str) -> Addresses:
    offset = d.number("offset")
    if scalar == "off":
        pointer = d.source(vector, "i64")
        return lambda waves: (pointer(waves) + offset if offset else pointer(waves), waves.active)
    base, lane = d.source(scalar, "i64"), d.source(vector, "u32")
    return lambda waves: ((base(waves) + offset) + lane(waves), waves.active)


def buffer_addresses(d: Decoder, vector: str, descriptor: str, scalar: str, kind: str, size: int) -> Addresses:
    keys, offset, index = d.reading(descriptor), d.number("offset"), d.step.index
    lane, common = d.source(vector if d.flag("offen") else "0", "u32"), d.source(scalar, "u32")

    def addresses(waves: Waves) -> tuple[np.ndarray, np.ndarray | None]:
        low, high, records = (waves.registers[key] for key in keys[:3])
        if (high >> 16 & 0x3FFF).any():
            raise Unsupported("its buffer has a stride")
        base = ((high & 0xFFFF).astype(np.int64) << 32 | low) + common(waves)
        offsets, active = lane(waves) + offset if offset else lane(waves), waves.active
        if int(offsets.max()) + size > int(records.min()):
            outside = offsets.astype(np.int64) + size > records
            clipped = Clipped(
                index, kind, base, offsets, records, outside if active is None else outside & active, size
            )
            for observer in waves.machine.observers:
                observer.clipped(waves, clipped)
            active = ~outside if active is None else active & ~outside
        return base + offsets, active

    return addresses


def locate(
    waves: Waves, index: int, kind: str, addresses: np.ndarray, active: np.ndarray | None, size: int
) -> list[Located]:
    """Each allocation that holds `size` bytes at some lanes' addresses, with their offsets in it and their mask.

    Every offset is valid, even that of a lane which is masked. The observers are told of lanes that reach none.
    """
    if active is not None:
        spread, mask = np.broadcast_arrays(addresses, active)
        if not mask.flat[first := mask.argmax()]:
            return []
        addresses = np.where(active, addresses, spread.flat[first])
    low, high = int(addresses.min()), int(addresses.max())
    allocation = waves.machine.slots.get(low >> SLOT_BITS)
    if allocation and allocation.address <= low and high + size <= allocation.address + allocation.nbytes:
        return [(allocation, addresses - allocation.address, active)]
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
            yield allocation, offsets * inside, inside
    if left.any():
        for observer in waves.machine.observers:
            observer.stray(waves, Stray(index, kind, addresses, left, size))
