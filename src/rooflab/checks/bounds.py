"""Finds accesses outside every allocation, a workgroup's LDS or a lane's stack."""

import numpy as np

from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.emulator.accesses import VERBS, Clipped, Stray
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import SLOT_BITS, Allocation

# An instruction may add this much to the offset that masks a lane.
_MASK_SLACK = 2**13
# rocBLAS clears registers by reading LDS at a constant address beyond this.
_FAR_BEYOND_LDS = 2**20
_SWALLOWED = "the buffer instruction hides the fault: a load gives 0 and a store is dropped, until the {} passes 2 GiB"


class Bounds(Observer):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._machine = reporter, reporter.machine

    def stray(self, waves: Waves, stray: Stray) -> None:
        self._report(waves, stray)

    def clipped(self, waves: Waves, clipped: Clipped) -> None:
        if (masked := self._reporter.front_end.masked_offset) is None:
            return
        index, kind, base, offsets, limit, lanes, size = clipped
        # A descriptor that has its allocation's real size is meant to clip.
        if (wrong := lanes & (offsets - masked >= _MASK_SLACK) & (limit >= masked - 16)).any():
            cost = _SWALLOWED.format(self._reporter.front_end.buffer)
            self._report(waves, Stray(index, kind, base + offsets.view(np.int32), wrong, size), cost)

    def stray_in_lds(self, waves: Waves, stray: Stray) -> None:
        if stray.kind == "read" and stray.addresses.min() >= _FAR_BEYOND_LDS and self._is_constant(stray.instruction):
            return
        lanes, parked = stray.lanes, self._reporter.front_end.parking_address
        if parked is not None:
            lanes = lanes & ((stray.addresses < parked) | (stray.addresses >= parked + _MASK_SLACK))
        if first := self._reporter.first_lane(waves, stray.addresses, lanes):
            where = "before" if first[0] % 2**32 >= 2**31 else "past"
            message = (
                f"a wave {VERBS[stray.kind]} {where} the {waves.batch.lds.nbytes:,} bytes of LDS that its workgroup has"
            )
            cost = "the card reads zeros there, and drops a write"
            self._reporter.fault("out-of-bounds", stray.instruction, message, cost=cost)

    def _is_constant(self, index: int) -> bool:
        """Whether the address of this LDS instruction is a number in the code."""
        dataflow = Dataflow.of(self._machine.code)
        writers = [dataflow.steps[each] for each in dataflow.definitions(dataflow.uses(index)[0])]
        return bool(writers) and all(each.name == "v_mov_b32" and not each.reads for each in writers)

    def stray_in_scratch(self, waves: Waves, stray: Stray) -> None:
        if first := self._reporter.first_lane(waves, stray.addresses, stray.lanes):
            offset = (first[0] + 2**31) % 2**32 - 2**31
            message = f"a lane of {first[1]} {VERBS[stray.kind]} outside its stack, at byte {offset:,}"
            self._reporter.fault("out-of-bounds", stray.instruction, message)

    def _report(self, waves: Waves, stray: Stray, cost: str = "") -> None:
        if not (first := self._reporter.first_lane(waves, stray.addresses, stray.lanes)):
            return
        reporter, index, (address, who) = self._reporter, stray.instruction, first
        does = f"{who} {VERBS[stray.kind]}"
        if self._machine.setup.memory.was_freed(address):
            message = f"{does} address {address:#x}, in a {reporter.front_end.buffer} that has been freed"
            reporter.fault("out-of-bounds", index, message, cause="freed memory")
            return
        if (
            block := self._machine.slots.get(address >> SLOT_BITS)
        ) and block.address in self._machine.setup.memory.heap:
            where = f"byte {address - block.address:,} of {block.nbytes:,} bytes from `malloc` or `new`"
            reporter.fault("out-of-bounds", index, f"{does} {where}")
            return
        pointers = [(pointer, allocation) for pointer, allocation in self._machine.pointers if allocation]
        for pointer, allocation in pointers:
            # Would the offset have led into the allocation, had it been computed in 64 bits?
            wrapped, period = (address - pointer.address) // pointer.itemsize, 2**32 * pointer.itemsize
            if -(2**31) <= wrapped < 0 and address + period < allocation.address + allocation.nbytes:
                where = f"`{pointer.name}` at element {wrapped:,}, which is {wrapped + 2**32:,} wrapped to 32 bits"
                # A dry run's guess may lead a little before the start, but only a wrap leads this far.
                reporter.fault("offset-overflow", index, f"{does} {where}", Doubt.NONE if wrapped < -(2**24) else None)
                return
        nearest = min(pointers, key=lambda each: _distance(address, *each), default=None)
        if nearest is None or _distance(address, *nearest)[0] > 2**35:
            where = f"address {address % 2**64:#x}, which is in no {reporter.front_end.buffer}"
            reporter.fault("out-of-bounds", index, f"{does} {where}")
            return
        pointer, allocation = nearest
        end = allocation.address + allocation.nbytes
        # A wide access may start inside the allocation.
        element = ((end if address < end < address + stray.size else address) - pointer.address) // pointer.itemsize
        extent = f"which has {(end - pointer.address) // pointer.itemsize:,}" if element >= 0 else "before its start"
        reporter.fault("out-of-bounds", index, f"{does} element {element:,} of `{pointer.name}`, {extent}", cost=cost)


def _distance(address: int, pointer: Pointer, allocation: Allocation) -> tuple[int, int]:
    outside = max(allocation.address - address, address - allocation.address - allocation.nbytes, 0)
    return outside, abs(address - pointer.address)
