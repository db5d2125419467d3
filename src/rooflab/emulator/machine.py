"""The state that instructions act on, and the events by which observers follow it.

A Machine runs one launch, a Batch of workgroups at a time. Waves are the waves of a batch that execute together.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rooflab.emulator.accesses import Access, Clipped, Stray
from rooflab.emulator.code import Action, Block, Code, Step
from rooflab.emulator.dispatch import Dispatch, Pointer
from rooflab.emulator.hostcall import Hostcall
from rooflab.emulator.lds import Lds
from rooflab.emulator.memory import ARGUMENTS, HOSTCALL, IMAGE, SLOT_BITS, Allocation, Memory
from rooflab.emulator.order import StartOrder
from rooflab.emulator.registers import WaveRegisters
from rooflab.emulator.start import argument_bytes, loaded_image
from rooflab.emulator.stops import Stopped

Hooks = dict[int, Callable[["Waves"], None]]
"""Functions to call, by the index of an instruction."""


class Setup(NamedTuple):
    """A launch that is ready to run. `resident` workgroups fit on the card at once.

    Each workgroup runs its first `waves` waves, and has `lds_bytes` of LDS. A dry run lowers both where it needs less.
    """

    code: Code
    memory: Memory
    dispatch: Dispatch
    waves: int
    lds_bytes: int
    resident: int

    @classmethod
    def of(cls, code: Code, memory: Memory, dispatch: Dispatch, resident: int = 2**31) -> "Setup":
        lds_bytes = code.kernel.static_lds_bytes + dispatch.lds_bytes
        return cls(code, memory, dispatch, dispatch.waves(code.architecture.wave_size), lds_bytes, resident)


class Observer:
    """Sees a launch run. It may stop the launch, but changes none of its values."""

    def start(self) -> None:
        """The launch is about to begin."""

    def block(self, waves: "Waves", block: Block) -> None:
        """These waves are about to execute a block."""

    def access(self, waves: "Waves", access: Access) -> None:
        """They are about to access global memory."""

    def partly_known(self, waves: "Waves", access: Access) -> None:
        """A dry run knows the addresses of only these lanes. `access` then gets the whole, without addresses."""

    def stray(self, waves: "Waves", stray: Stray) -> None:
        """Some lanes address no allocation."""

    def clipped(self, waves: "Waves", clipped: Clipped) -> None:
        """A buffer instruction leaves out some lanes."""

    def lds(self, waves: "Waves", access: Access) -> None:
        """They are about to access LDS. The lanes that are out of range have been turned off."""

    def stray_in_lds(self, waves: "Waves", stray: Stray) -> None:
        """Some lanes address LDS that their workgroup does not have."""

    def stray_in_scratch(self, waves: "Waves", stray: Stray) -> None:
        """Some lanes address scratch memory beyond their stacks."""

    def arrive(self, waves: "Waves", instruction: int) -> None:
        """These waves have reached a barrier."""

    def release(self, batch: "Batch", groups: np.ndarray) -> None:
        """All the waves of these workgroups have reached a barrier, and now go on."""

    def finish(self, stop: Stopped | None) -> None:
        """The launch has ended, or has been stopped."""


class Steering(Protocol):
    """Decides what the values cannot, in a dry run."""

    def prepare(self, waves: "Waves") -> None:
        """These waves are about to start."""

    def branch(self, waves: "Waves", step: Step) -> Any:
        """The index that each wave goes to next."""

    def unknown_address(self, index: int) -> None:
        """This instruction makes an access whose addresses are unknown."""

    def unknown_load(self, index: int) -> None:
        """This instruction loads another unknown value in each lane."""


class Machine:
    """Runs every workgroup with its values. Given the linear ids of some `workgroups`, it makes a dry run of those.

    `actions` gives what to execute for a block, and `before` and `after` are called around single instructions.
    `version` grows when global memory changes. `polled` is a checksum of the last coherent read's addresses, or -1.
    From those two, the scheduler tells when a loop is waiting for another workgroup.
    The `seed` chooses the order in which workgroups start, and the `lane_order` in which an atomic's lanes take effect.
    With `exact_sums`, matrix instructions add as the card does, which is slower.
    """

    def __init__(self, setup: Setup, workgroups: np.ndarray | None = None, seed: int = 0) -> None:
        self.setup, self.code, self.dispatch, self.workgroups = setup, setup.code, setup.dispatch, workgroups
        self.lanes, self.dry = self.code.architecture.wave_size, workgroups is not None
        self.count = self.dispatch.workgroups if workgroups is None else len(workgroups)
        random = np.random.default_rng(seed) if self.code.atomics and not self.dry else None
        self._start_order = StartOrder(self.count, setup.resident, random) if random else None
        self.lane_order = random.permutation(self.lanes) if random else np.arange(self.lanes)
        self.arguments = argument_bytes(self.code.kernel, self.dispatch)
        self.hostcall = Hostcall() if self.code.calls_host else None
        given, self.image = {ARGUMENTS: self.arguments}, self.dispatch.image or IMAGE
        if not self.dispatch.image:
            given[IMAGE] = loaded_image(self.code.kernel.image, self.code.kernel.relocations, IMAGE)
        if self.hostcall:
            given[HOSTCALL] = self.hostcall.data
        # These are not added to the shared Memory, since a dry run may count a launch while it is being emulated.
        own = {address >> SLOT_BITS: Allocation(address, len(data), data) for address, data in given.items()}
        self.slots = setup.memory.slots | own
        self.pointers = [(each, setup.memory.slots.get(each.address >> SLOT_BITS)) for each in self.dispatch.pointers]
        self.observers: Sequence[Observer] = ()
        self.steering: Steering | None = None
        self.actions: Callable[[Block], Sequence[tuple[int, Action]]] = lambda block: block.runs
        self.before: Hooks = {}
        self.after: Hooks = {}
        self.version, self.polled = 0, -1
        self.written: set[Allocation] = set()
        self.exact_sums = False

    def ids(self, ordinals: Any) -> list[np.ndarray]:
        """The position along each axis of the grid, for workgroups that are numbered in the order of their start."""
        linear = ordinals if self.workgroups is None else self.workgroups[ordinals]
        linear = self._start_order.linear_ids(linear) if self._start_order else linear
        x, y, _ = self.dispatch.grid
        return [linear % x, linear // x % y, linear // (x * y)]

    def pointer_to(self, allocation: Allocation | None, offset: int) -> Pointer | None:
        """The pointer that starts nearest before this byte."""
        mine = [pointer for pointer, each in self.pointers if allocation and each is allocation]
        address = allocation.address + offset if allocation else 0
        return min(mine, key=lambda each: (each.address > address, abs(address - each.address)), default=None)

    def contents(self, allocation: Allocation | None) -> np.ndarray | None:
        """The allocation's bytes, or None if unknown. A dry run drops stores, so it forgets one that is stored to."""
        return None if allocation is None or (self.dry and allocation in self.written) else allocation.data

    def runs_of(self, block: Block) -> Sequence[tuple[int, Action]]:
        runs = self.actions(block)
        if self.before or self.after:
            before, after = (
                [(index, hooks[index]) for index in block.indices if index in hooks]
                for hooks in (self.before, self.after)
            )
            return sorted([*before, *runs, *after], key=lambda each: each[0])
        return runs


class Batch:
    """Workgroups that run side by side. `ordinals` numbers them within the launch, and `whole` is all their waves."""

    def __init__(self, machine: Machine, ordinals: np.ndarray) -> None:
        self.machine, self.ordinals = machine, ordinals
        self.shape = (len(ordinals), machine.setup.waves)
        self.lds = Lds(len(ordinals), machine.setup.lds_bytes, machine.dry)
        self.whole = Waves(self, np.arange(self.shape[0]), np.arange(self.shape[1]))
        self.notes: dict[Observer, Any] = {}


class Waves(WaveRegisters):
    """Waves that execute together: the same wave numbers in each of some workgroups of a batch."""

    def __init__(self, batch: Batch, groups: np.ndarray, waves: np.ndarray, parent: "Waves | None" = None) -> None:
        super().__init__(batch.shape, batch.machine.lanes, groups, waves, parent)
        self.batch, self.machine = batch, batch.machine

    @property
    def ordinal(self) -> int:
        """The number of their first workgroup, in the order in which the launch's workgroups start."""
        return int(self.batch.ordinals[self.groups[0]])
