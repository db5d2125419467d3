"""The bytes that a launch reads and writes. Whether it races with another stream's work follows from those."""

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import Allocation, elements, picked
from rooflab.emulator.sparse import zeros
from rooflab.isa.places import Place


class Footprint(Observer):
    """`touched` is by allocation and kind of access. It has the first one's line and pointer, and a flag by byte."""

    def __init__(self) -> None:
        self.touched: dict[tuple[Allocation, str], tuple[Place, Pointer | None, np.ndarray]] = {}

    def access(self, waves: Waves, access: Access) -> None:
        if (allocation := access.allocation) and allocation.slots and access.offsets is not None:
            if (key := (allocation, access.kind)) not in self.touched:
                place = waves.machine.code.instructions[access.instruction].place
                self.touched[key] = (
                    place,
                    waves.machine.pointer_to(allocation, int(access.offsets.min())),
                    zeros(allocation.nbytes, bool),
                )
            size = access.size - access.slack
            cells = elements(self.touched[key][2].view(np.uint8), size)
            cells[picked(access.active, access.offsets)[0]] = np.ones(size, np.uint8).view(cells.dtype)
