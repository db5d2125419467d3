"""Follows what nothing wrote through a program's copies, and reports `uninitialized` when it reaches the host."""

from dataclasses import replace

import numpy as np

from rooflab.checks.uninitialized import fault_of
from rooflab.emulator.marks import COMPUTED, Origins
from rooflab.frontends.hip.buffers import Buffer, Span
from rooflab.frontends.hip.front_end import HipFrontEnd
from rooflab.frontends.stand_in import Tell
from rooflab.isa.kernel import Kernel
from rooflab.launch import Launch


class MarksInCopies:
    """Only the device's own memory keeps marks, since the host reads and writes the rest unseen."""

    def __init__(self, origins: Origins, tell: Tell) -> None:
        self._origins, self._tell, self._launches = origins, tell, dict[Kernel | None, Launch]()

    def launched(self, launch: Launch, host_buffers: list[Buffer]) -> None:
        self._launches[launch.machine_code] = launch
        for each in host_buffers:
            self._reach_host(Span(each, 0, each.allocation.nbytes))
            each.allocation.marks.clear()

    def copied(self, target: Span, source: Span | None) -> None:
        """With no `source`, the target was filled."""
        if target.buffer is None or not target.buffer.is_on_device:
            self._reach_host(source)
            return
        marks, given = target.buffer.allocation.marks, _marks_of(source)
        if given:
            for ours, theirs in zip(marks.arrays(target.buffer.allocation.nbytes), given, strict=True):
                ours[target.within] = theirs
        elif target.size == target.buffer.allocation.nbytes:
            marks.clear()
        elif marks.bits is not None:
            marks.bits[target.within] = 0

    def _reach_host(self, span: Span | None) -> None:
        """What was at most copied may be padding. Its bits are set, so that the program sees it if it is not."""
        if not span or not span.buffer or span.buffer.allocation.data is None or not (marks := _marks_of(span)):
            return
        bits, numbers = marks
        span.buffer.allocation.data[span.within] |= bits * (numbers & COMPUTED == 0)
        for number in np.unique(numbers[bits != 0]).tolist():
            if number > COMPUTED and number & COMPUTED:
                origin = self._origins[number]
                fault = fault_of(origin, "reaches the host", HipFrontEnd.fixes)
                self._tell(replace(self._launches[origin.kernel], calls=0).with_fault(fault))


def _marks_of(span: Span | None) -> tuple[np.ndarray, np.ndarray] | None:
    if span is None or span.buffer is None or (marks := span.buffer.allocation.marks).bits is None:
        return None
    bits, numbers = marks.arrays(span.buffer.allocation.nbytes)
    return (bits[span.within], numbers[span.within]) if bits[span.within].any() else None
