"""Keeps what a launch was given, so that it can be run again with the same result."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rooflab.emulator import scheduler
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block, Code
from rooflab.emulator.dispatch import Dispatch, Pointer
from rooflab.emulator.machine import Machine, Observer, Setup, Waves
from rooflab.emulator.memory import SLOT_BITS, Allocation, Memory, picked
from rooflab.launch import Launch

# An allocation of at most this size is copied whole. Of a larger one, only the pages that the launch reaches are.
_WHOLE_BYTES, PAGE_BITS = 2**20, 16


class SavedPages:
    """What an allocation held before a launch."""

    def __init__(self, allocation: Allocation) -> None:
        self.address, self.nbytes, self._slots = allocation.address, allocation.nbytes, allocation.slots
        self.pages: dict[int, np.ndarray] = {}
        self._missing = np.ones(-(-self.nbytes >> PAGE_BITS), bool)
        if self.nbytes <= _WHOLE_BYTES:
            self._copy(allocation, range(len(self._missing)))

    def _copy(self, allocation: Allocation, numbers: Sequence[int]) -> None:
        assert allocation.data is not None
        for number in numbers:
            self.pages[number] = allocation.data[number << PAGE_BITS : (number + 1) << PAGE_BITS].copy()
            self._missing[number] = False

    def before(self, access: Access) -> None:
        if len(self.pages) == len(self._missing):
            return
        assert access.allocation and access.offsets is not None
        first, last = int(access.offsets.min()) >> PAGE_BITS, (int(access.offsets.max()) + access.size - 1) >> PAGE_BITS
        if self._missing[max(first, 0) : last + 1].any():
            [offsets] = picked(access.active, access.offsets)
            reached = np.concatenate([offsets, offsets + (access.size - 1)]) >> PAGE_BITS
            reached = np.minimum(reached, len(self._missing) - 1)
            self._copy(access.allocation, np.unique(reached[self._missing[reached]]).tolist())

    def restored(self) -> Allocation:
        """A new allocation at the same address. The pages that the launch never reached are zero."""
        data = np.zeros(self.nbytes, np.uint8)
        for number, page in self.pages.items():
            data[number << PAGE_BITS :][: len(page)] = page
        return Allocation(self.address, self.nbytes, data, self._slots)


@dataclass(eq=False)
class Recording:
    """Launch `number` of a run. `saved` and `inputs` are by an allocation's address, and are emptied to save memory.

    `stores` has the last instruction that wrote to each allocation, `inputs` its history before the launch, and `kinds`
    the type of each pointer's elements. `blocks` counts what it executed. `source` is set for a Triton kernel.
    """

    number: int
    launch: Launch
    code: Code
    dispatch: Dispatch
    resident: int
    exact_sums: bool
    blocks: int
    saved: dict[int, SavedPages]
    stores: dict[int, int]
    kinds: dict[str, str]
    inputs: dict[int, Any] = field(default_factory=dict)
    source: Any = None

    @property
    def nbytes(self) -> int:
        return sum(len(page) for each in self.saved.values() for page in each.pages.values())

    @property
    def title(self) -> str:
        return f"launch {self.number} ({self.launch.kernel})"

    def memory(self) -> Memory:
        memory = Memory()
        for allocation in (each.restored() for each in self.saved.values()):
            memory.slots.update(dict.fromkeys(allocation.slots, allocation))
        return memory

    def machine(self, code: Code | None = None, dispatch: Dispatch | None = None) -> Machine:
        """Ready to run the launch again, or other code on its inputs."""
        setup = Setup.of(code or self.code, self.memory(), dispatch or self.dispatch, self.resident)
        machine = Machine(setup, seed=self.number)
        machine.exact_sums = self.exact_sums
        return machine

    def pointers_into(self, allocation: int) -> list[Pointer]:
        """The arguments that point into the allocation at this address."""
        end = allocation + self.saved[allocation].nbytes
        return [each for each in self.dispatch.pointers if allocation <= each.address < end]

    def program_name(self, ids: Sequence[int]) -> str:
        """Such as `program 3` or `block (3, 1)`."""
        axes = max([1, *(axis + 1 for axis, size in enumerate(self.dispatch.grid) if size > 1)])
        return f"{'program' if self.launch.triton else 'block'} {ids[0] if axes == 1 else tuple(ids[:axes])}"


def replay(machine: Machine, observers: Sequence[Observer] = ()) -> bool:
    """Whether it ran to its end. What the kernel prints has been printed before."""
    with contextlib.redirect_stdout(io.StringIO()):
        return scheduler.run(machine, observers)


def program_of(waves: Waves, group: int) -> tuple[int, ...]:
    """The ids of one of these waves' workgroups."""
    return tuple(int(each) for each in waves.machine.ids(waves.batch.ordinals[waves.groups[group]]))


class Recorder(Observer):
    """For the launch with this `number`, which is also its seed."""

    def __init__(self, number: int) -> None:
        self._number, self._blocks = number, 0
        self._machine: Machine | None = None
        self.saved: dict[Allocation, SavedPages] = {}
        self.stores: dict[Allocation, int] = {}

    def block(self, waves: Waves, block: Block) -> None:
        self._blocks += 1
        if self._machine is None:
            self._machine = machine = waves.machine
            given = [each for _, each in machine.pointers] + [machine.slots.get(machine.image >> SLOT_BITS)]
            self.saved = {each: SavedPages(each) for each in set(given) if each and each.slots}

    def access(self, waves: Waves, access: Access) -> None:
        if (allocation := access.allocation) and allocation.slots:
            if allocation not in self.saved:
                self.saved[allocation] = SavedPages(allocation)
            self.saved[allocation].before(access)
            if access.kind != "read":
                self.stores[allocation] = access.instruction

    def recording(self, launch: Launch, kinds: dict[str, str]) -> Recording | None:
        """None unless the launch ran to its end."""
        if (machine := self._machine) is None or not launch.observed.counters:
            return None
        return Recording(
            self._number, launch, machine.code, machine.dispatch, machine.setup.resident, machine.exact_sums,
            self._blocks, {each.address: saved for each, saved in self.saved.items()},
            {each.address: index for each, index in self.stores.items()}, kinds,
        )  # fmt: skip
