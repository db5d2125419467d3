"""Finds the tensor that each lane addresses, and reports the lanes that address none."""

from collections.abc import Iterator

import numpy as np

from rooflab.emulator.events import Pointer
from rooflab.emulator.findings import Doubt
from rooflab.emulator.memory import SLOT_BITS, Allocation
from rooflab.emulator.waves import STALE, Waves

Found = tuple[Allocation, np.ndarray, np.ndarray | None]


def locate(
    waves: Waves, index: int, verb: str, addresses: np.ndarray, active: np.ndarray | None, size: int
) -> list[Found]:
    """Each allocation that holds `size` bytes at lanes' addresses, with their offsets and their mask.

    Every offset is valid, even if it is masked.
    """
    slots = waves.machine.slots
    if active is not None:
        spread, mask = np.broadcast_arrays(addresses, active)
        if not mask.flat[first := mask.argmax()]:
            return []
        addresses = np.where(active, addresses, spread.flat[first])
    low, high = int(addresses.min()), int(addresses.max())
    allocation = slots.get(low >> SLOT_BITS)
    if allocation and allocation.address <= low and high + size <= allocation.address + allocation.nbytes:
        start, end = waves.machine.views.get(allocation, (low, high + size))
        if low < start or high + size > end:
            _report_view(waves, index, verb, allocation, addresses, active, size)
        return [(allocation, addresses - allocation.address, active)]
    return list(_sort_out(waves, index, verb, addresses, active, size))


def _report_view(
    waves: Waves,
    index: int,
    verb: str,
    allocation: Allocation,
    addresses: np.ndarray,
    active: np.ndarray | None,
    size: int,
) -> None:
    machine, (start, end) = waves.machine, waves.machine.views[allocation]
    wrong = ((addresses < start) | (addresses + size > end)) & (True if active is None else active)
    if not (first := _first(waves, addresses, wrong)):
        return
    address, who = first
    address = max(address, end) if address >= start else address
    pointer = machine.pointer_to(allocation, address - allocation.address)
    assert pointer
    element, count = (address - pointer.address) // pointer.itemsize, pointer.span // pointer.itemsize
    where = f"element {element:,} of `{pointer.name}`, a view that spans {count:,}"
    machine.fault("outside-view", index, f"{who} {verb} {where}")


def _first(waves: Waves, addresses: np.ndarray, wrong: np.ndarray) -> tuple[int, str] | None:
    """The first wrong lane's address and program, but not where a dry run's jump has left a stale index."""
    spread, wrong = np.broadcast_arrays(addresses, wrong & (waves.registers[STALE] == 0))
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return int(spread[at]), f"program {waves.machine.program_id(waves.batch.ordinals[waves.groups[at[0]]])}"


def _sort_out(
    waves: Waves, index: int, verb: str, addresses: np.ndarray, active: np.ndarray | None, size: int
) -> Iterator[Found]:
    left = np.ones(addresses.shape, bool) if active is None else np.broadcast_to(active, addresses.shape)
    slots = waves.machine.slots
    for allocation in dict.fromkeys(slots[n] for n in np.unique(addresses >> SLOT_BITS).tolist() if n in slots):
        offsets = addresses - allocation.address
        inside = left & (offsets >= 0) & (offsets <= allocation.nbytes - size)
        if inside.any():
            left = left & ~inside
            yield allocation, offsets * inside, inside
    if left.any():
        report(waves, index, verb, addresses, left, size)


def report(
    waves: Waves, index: int, verb: str, addresses: np.ndarray, wrong: np.ndarray, size: int, swallowed: bool = False
) -> None:
    """Names the first of the `wrong` lanes. A buffer instruction has `swallowed` an offset that is out of its range."""
    if not (first := _first(waves, addresses, wrong)):
        return
    machine, (address, who) = waves.machine, first
    tensors = [(pointer, allocation) for pointer, allocation in machine.pointers if allocation]
    for pointer, allocation in tensors:
        # Where the offset would have led, had it been computed in 64 bits.
        wrapped, span = (address - pointer.address) // pointer.itemsize, 2**32 * pointer.itemsize
        if (
            abs(wrapped) <= 2**31
            and address < pointer.address
            and address + span < allocation.address + allocation.nbytes
        ):
            where = f"`{pointer.name}` at element {wrapped:,}, which is {wrapped + 2**32:,} wrapped to 32 bits"
            # A dry run's guess may lead a little before a tensor's start, but only a wrap leads this far.
            machine.fault("offset-overflow", index, f"{who} {verb} {where}", Doubt.NONE if wrapped < -(2**24) else None)
            return
    nearest = min(tensors, key=lambda each: _distance(address, *each), default=None)
    if nearest is None or _distance(address, *nearest)[0] > 2**35:
        machine.fault("out-of-bounds", index, f"{who} {verb} address {address % 2**64:#x}, which is in no tensor")
        return
    pointer, allocation = nearest
    end = allocation.address + allocation.nbytes
    count = (end - pointer.address) // pointer.itemsize
    # A wide access may start inside the tensor.
    element = ((end if address < end < address + size else address) - pointer.address) // pointer.itemsize
    where = f"element {element:,} of `{pointer.name}`, " + (
        f"which has {count:,}" if element >= 0 else "before its start"
    )
    cost = "the buffer instruction swallows it: a load gives 0 and a store is dropped, until the tensor passes 2 GiB"
    machine.fault("out-of-bounds", index, f"{who} {verb} {where}", cost=cost if swallowed else "")


def _distance(address: int, pointer: Pointer, allocation: Allocation) -> tuple[int, int]:
    outside = max(allocation.address - address, address - allocation.address - allocation.nbytes, 0)
    return outside, abs(address - pointer.address)
