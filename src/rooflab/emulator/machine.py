"""One execution of a launch's workgroups, in batches."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rooflab.emulator import start
from rooflab.emulator.code import Block, Code
from rooflab.emulator.counters import Counters, Tally, Trace
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.events import Dispatch, Observer, Pointer, Stopped
from rooflab.emulator.findings import Doubt, Fault, Findings, Unchecked, UncheckedKind
from rooflab.emulator.host import Host
from rooflab.emulator.lds_checks import LdsChecks
from rooflab.emulator.limit import NEVER_ENDS
from rooflab.emulator.memory import ARGUMENTS, CONSTANTS, HOSTCALL, SLOT_BITS, Allocation, Memory
from rooflab.emulator.races import Races
from rooflab.emulator.scheduler import Batch
from rooflab.emulator.waits import Waits
from rooflab.emulator.waves import Waves
from rooflab.isa.places import Place
from rooflab.isa.program import Program

if TYPE_CHECKING:
    from rooflab.emulator.dry.execution import DryRun

# Enough lanes that numpy's cost for a call is small beside its work, and few enough that registers stay in cache.
_BATCH_DWORDS, _FEWEST_LANES, _MOST_LANES = 2**21, 2**14, 2**16
# Under a lock one workgroup goes on at a time, and all the others' registers are copied each time.
_CONTENDING_LANES = 2**12


@dataclass(frozen=True)
class Outcome:
    """If the launch `stopped`, its counters are partial, and no program counts as checked."""

    faults: list[Fault]
    unchecked: list[Unchecked]
    counters: Counters
    trace: Trace
    stopped: bool
    programs_checked: int


class Machine:
    """Runs every workgroup, or in a dry run those with the linear ids `workgroups`, each standing for its weight.

    `version` grows when global memory changes. `polled` identifies the last coherent read, until a loop yields.
    `doubt` is that of the waves that are running.
    """

    def __init__(
        self,
        program: Program,
        memory: Memory,
        dispatch: Dispatch,
        findings: Findings,
        workgroups: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.program, self.memory, self.dispatch, self.dry = program, memory, dispatch, dispatch.dry
        self.code = Code.of(program)
        self.lanes = self.code.architecture.wave_size
        self.arguments = start.argument_bytes(program, dispatch, self.lanes)
        self.host = Host() if self.code.calls_host else None
        given = {ARGUMENTS: self.arguments, CONSTANTS: self.code.constants} | (
            {HOSTCALL: self.host.data} if self.host else {}
        )
        # These are the launch's own, since a dry run may count it while it is being emulated.
        self.slots = memory.slots | {at >> SLOT_BITS: Allocation(at, len(data), data) for at, data in given.items()}
        pointers = [each for each in dispatch.arguments if isinstance(each, Pointer)]
        self.pointers = [(each, memory.slots.get(each.address >> SLOT_BITS)) for each in pointers]
        self.views: dict[Allocation, tuple[int, int]] = {}  # the addresses that its arguments span
        for pointer, allocation in self.pointers:
            if allocation:
                low, high = self.views.get(allocation, (pointer.address, 0))
                self.views[allocation] = min(low, pointer.address), max(high, pointer.address + pointer.span)
        self.count = math.prod(dispatch.grid) if workgroups is None else len(workgroups)
        self.workgroups, self.weights = workgroups, weights
        self.findings, self.tally = findings, Tally(self)
        self.observers: Sequence[Observer] = ()
        self.dry_run: DryRun | None = None
        self.version, self.polled, self.doubt = 0, -1, Doubt.NONE
        self.written: set[Allocation] = set()
        self.watched: dict[int, Callable[[Waves], None]] = {}
        self.watched_before: dict[int, Callable[[Waves], None]] = {}

    def program_id(self, ordinal: Any) -> str:
        ids = [int(each) for each in self.ids(ordinal)]
        while len(ids) > 1 and self.dispatch.grid[len(ids) - 1] == 1:
            ids.pop()
        return str(ids[0]) if len(ids) == 1 else str(tuple(ids))

    def ids(self, ordinals: Any) -> list[np.ndarray]:
        linear = ordinals if self.workgroups is None else self.workgroups[ordinals]
        x, y, _ = self.dispatch.grid
        return [linear % x, linear // x % y, linear // (x * y)]

    def pointer_to(self, allocation: Allocation | None, offset: int) -> Pointer | None:
        """The argument that starts nearest before this byte."""
        mine = [pointer for pointer, each in self.pointers if allocation and each is allocation]
        address = allocation.address + offset if allocation else 0
        return min(mine, key=lambda each: (each.address > address, abs(address - each.address)), default=None)

    def place(self, index: int) -> Place:
        return self.code.instructions[index].place

    def contents(self, allocation: Allocation | None) -> np.ndarray | None:
        """A dry run writes no tensor, so it does not know one that the kernel has written."""
        return None if allocation is None or (self.dry and allocation in self.written) else allocation.data

    def fault(
        self, rule: str, index: int, message: str, doubt: Doubt | None = None, cost: str = "", fix: str = ""
    ) -> None:
        self.findings.add(rule, self.place(index), message, self.doubt if doubt is None else doubt, cost, fix)

    def leave_unchecked(self, index: int, kind: UncheckedKind, reason: str) -> None:
        self.findings.leave_unchecked(self.place(index), kind, reason)

    def trap(self, waves: Waves, index: int, text: str = "") -> None:
        who = self.program_id(waves.batch.ordinals[waves.groups[0]])
        # The code that reports it may be shared, but its text names the assertion's own line.
        if named := re.search(r"device assertion failed: '(.*)', in .* at .*:(\d+)", text, re.DOTALL):
            lines = (n for n, each in enumerate(self.code.instructions) if each.place.line == int(named[2]))
            index, text = next(lines, index), named[1]
        self.fault("device-assert", index, f"an assertion fails in program {who}: {text.strip()}".rstrip(": "))
        raise Stopped

    def serve_host(self, waves: Waves, index: int) -> None:
        for is_error, text in self.host.serve() if self.host else ():
            if is_error:
                self.trap(waves, index, text)
            if not self.dry:
                print(text, end="")

    def runs_of(self, block: Block) -> Sequence[tuple[int, Callable[[Waves], Any]]]:
        runs = self.dry_run.runs_of(block) if self.dry_run else block.runs
        if self.watched or self.watched_before:
            before, after = (
                [(index, hooks[index]) for index in block.indices if index in hooks]
                for hooks in (self.watched_before, self.watched)
            )
            return sorted([*before, *runs, *after], key=lambda each: each[0])
        return runs

    def checks(self) -> list[Observer]:
        """The counters and the sanitizer."""
        waits = Waits(self)
        return [self.tally, waits, Races(self), LdsChecks(self, waits, self.tally)]

    def run(self, observers: Sequence[Observer], progress: Callable[[int, int], None] | None = None) -> bool:
        """Whether every workgroup ran to its end."""
        self.observers, has_ended = observers, False
        with np.errstate(all="ignore"):
            with contextlib.suppress(Stopped):
                for observer in observers:
                    observer.start()
                self._run_batches(progress)
                has_ended = True
            for observer in observers:
                observer.finish()
        return has_ended

    def outcome(self, has_ended: bool) -> Outcome:
        counters, trace = self.tally.summary()
        checked = self.count if has_ended else 0
        return Outcome(self.findings.faults, self.findings.unchecked, counters, trace, not has_ended, checked)

    def _run_batches(self, progress: Callable[[int, int], None] | None) -> None:
        """More workgroups start when those running have ended or can only wait, if the card has room for them."""
        count = self.count
        lanes = min(max(_BATCH_DWORDS // (self.program.metadata.get("vgpr_count") or 1), _FEWEST_LANES), _MOST_LANES)
        if self.code.swaps:
            lanes = _CONTENDING_LANES
        size = count if self.dry else max(1, lanes // (self.lanes * self.dispatch.warps))
        started, stuck = 0, list[Batch]()
        while started < count or stuck:
            version, waiting = self.version, sum(batch.unfinished for batch in stuck)
            room = min(size, count - started, count if self.dry else max(1, self.dispatch.resident) - waiting)
            if room > 0:
                ordinals, started = np.arange(started, started + room), started + room
                stuck.insert(0, batch := Batch(self, ordinals))
                start.set_registers(batch.whole, self.program.descriptor, self.arguments, self.ids(ordinals))
                if self.dry_run:
                    self.dry_run.prepare(batch.whole)
            for batch in stuck:
                while batch.take_turn() and batch.unfinished:
                    if progress:
                        progress(started - batch.unfinished, count)
            stuck = [batch for batch in stuck if batch.unfinished]
            if room <= 0 and version == self.version and waiting == sum(batch.unfinished for batch in stuck):
                self._deadlock(stuck[-1], count - started)
            if progress:
                progress(started, count)

    def waits_for_memory(self, index: int) -> bool:
        """Whether what other waves write could end the loops around this instruction."""
        loops = self.code.flow.loops_around(index)
        return not loops or Dataflow.of(self.code).waits_for_memory(loops[0])

    def _deadlock(self, batch: Batch, not_started: int) -> None:
        ordinal, index = batch.waiting_at()
        if not self.waits_for_memory(index):
            self.leave_unchecked(
                self.code.flow.last_branch(self.code.flow.loops_around(index)[-1]), "limit", NEVER_ENDS
            )
            raise Stopped
        polls = (n for n in range(index, len(self.code.instructions)) if n in self.code.steps)
        index = next((n for n in polls if self.code.steps[n].unit == "memory" and self.code.steps[n].writes), index)
        message = f"program {self.program_id(ordinal)} loops for ever: nothing that runs changes what it waits for"
        if not_started:
            message += f"; the card holds {self.dispatch.resident:,} programs at once, so {not_started:,} never start"
        self.fault("deadlock", index, message)
        raise Stopped
