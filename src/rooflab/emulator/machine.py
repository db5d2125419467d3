"""One launch: its workgroups in batches, and what was found."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooflab.emulator import start
from rooflab.emulator.code import Block, Code
from rooflab.emulator.counters import Counters, Tally, Trace
from rooflab.emulator.dry import DryRun, sample
from rooflab.emulator.events import ADVICE, Dispatch, Fault, Observer, Pointer, Stopped, Unchecked, UncheckedKind
from rooflab.emulator.host import Host
from rooflab.emulator.lds_checks import LdsChecks
from rooflab.emulator.memory import ARGUMENTS, CONSTANTS, HOSTCALL, SLOT_BITS, Allocation, Memory
from rooflab.emulator.races import Races
from rooflab.emulator.scheduler import Batch
from rooflab.emulator.waits import Waits
from rooflab.emulator.waves import Waves
from rooflab.isa.launch import RULES
from rooflab.isa.places import Place
from rooflab.isa.program import Program

# Enough lanes that numpy's cost for a call is small beside its work, and few enough that registers stay in cache.
_BATCH_DWORDS, _FEWEST_LANES, _MOST_LANES = 2**21, 2**14, 2**16
# Under a lock one workgroup goes on at a time, and all the others' registers are copied each time.
_CONTENDING_LANES = 2**12


@dataclass(frozen=True)
class Outcome:
    """`unchecked` is what a dry run could not check, or assumed. If it `stopped`, its counters are partial."""

    faults: list[Fault]
    unchecked: list[Unchecked]
    counters: Counters
    trace: Trace
    stopped: bool
    programs_checked: int


class Machine:
    """`version` grows when global memory changes. `polled` identifies the last coherent read, until a loop yields."""

    def __init__(self, program: Program, memory: Memory, dispatch: Dispatch, workgroups: Any, weights: Any) -> None:
        self.program, self.memory, self.dispatch, self.dry = program, memory, dispatch, dispatch.dry
        self.code = Code.of(program)
        self.lanes = self.code.architecture.wave_size
        self.arguments = start.argument_bytes(program, dispatch, self.lanes)
        self.host = Host() if self.code.calls_host else None
        given = {ARGUMENTS: self.arguments, CONSTANTS: self.code.constants} | (
            {HOSTCALL: self.host.data} if self.host else {}
        )
        for address, data in given.items():
            memory.slots[address >> SLOT_BITS] = Allocation(address, len(data), data)
        pointers = [each for each in dispatch.arguments if isinstance(each, Pointer)]
        self.pointers = [(each, memory.slots.get(each.address >> SLOT_BITS)) for each in pointers]
        self.views: dict[Allocation, tuple[int, int]] = {}  # the addresses that its arguments span
        for pointer, allocation in self.pointers:
            if allocation:
                low, high = self.views.get(allocation, (pointer.address, 0))
                self.views[allocation] = min(low, pointer.address), max(high, pointer.address + pointer.span)
        self.workgroups, self.weights = workgroups, weights
        self.observers: Sequence[Observer] = ()
        self.dry_run = DryRun(self) if dispatch.dry else None
        self.version, self.polled = 0, -1
        self.faults: dict[tuple[str, Place], Fault] = {}
        self.unchecked: dict[tuple[Place, str], Unchecked] = {}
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

    def fault(
        self, rule: str, index: int, message: str, certain: bool | None = None, cost: str = "", fix: str = ""
    ) -> None:
        """Keeps the first of a rule on each line. What follows a dry run's guess may never happen."""
        if certain or (certain is None and not self.assumed):
            place, advice = self.place(index), ADVICE[rule]
            self.faults.setdefault((rule, place), Fault(rule, place, message, cost or advice[0], fix or advice[1]))
        elif RULES[rule][0] == "error":
            message = f"{rule} is possible, depending on loaded values: {message}"
            self.unchecked.setdefault(
                (self.place(index), rule), Unchecked(self.place(index), "possible", message, rule)
            )

    @property
    def assumed(self) -> bool:
        return bool(self.dry_run and self.dry_run.assumed)

    def leave_unchecked(self, index: int, kind: UncheckedKind, reason: str) -> None:
        self.unchecked[self.place(index), reason] = Unchecked(self.place(index), kind, reason)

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
            everything = [*self.watched_before.items(), *runs, *self.watched.items()]
            return sorted((each for each in everything if each[0] in block.indices), key=lambda each: each[0])
        return runs

    def run(self, progress: Callable[[int, int], None] | None) -> None:
        """More workgroups start when those running have ended or can only wait, if the card has room for them."""
        count, weights = (
            math.prod(self.dispatch.grid) if self.workgroups is None else len(self.workgroups),
            self.weights,
        )
        lanes = min(max(_BATCH_DWORDS // (self.program.metadata.get("vgpr_count") or 1), _FEWEST_LANES), _MOST_LANES)
        if self.code.swaps:
            lanes = _CONTENDING_LANES
        size = max(1, lanes // (self.lanes * self.dispatch.warps)) if weights is None else count
        started, stuck = 0, list[Batch]()
        while started < count or stuck:
            version, waiting = self.version, sum(batch.unfinished for batch in stuck)
            room = min(size, count - started, count if self.dry else max(1, self.dispatch.resident) - waiting)
            if room > 0:
                ordinals, started = np.arange(started, started + room), started + room
                stuck.insert(0, batch := Batch(self, ordinals, np.ones(room) if weights is None else weights))
                start.set_registers(batch.whole, self.program.descriptor, self.arguments, self.ids(ordinals))
            for batch in stuck:
                while batch.take_turn() and batch.unfinished:
                    if progress:
                        progress(started - batch.unfinished, count)
            stuck = [batch for batch in stuck if batch.unfinished]
            if room <= 0 and version == self.version and waiting == sum(batch.unfinished for batch in stuck):
                self._deadlock(stuck[-1], count - started)
            if progress:
                progress(started, count)

    def _deadlock(self, batch: Batch, not_started: int) -> None:
        ordinal, index = batch.waiting_at()
        polls = (n for n in range(index, len(self.code.instructions)) if n in self.code.steps)
        index = next((n for n in polls if self.code.steps[n].unit == "memory" and self.code.steps[n].writes), index)
        message = f"program {self.program_id(ordinal)} loops for ever: nothing that runs changes what it waits for"
        if not_started:
            message += f"; the card holds {self.dispatch.resident:,} programs at once, so {not_started:,} never start"
        self.fault("deadlock", index, message)
        raise Stopped


def run(
    program: Program,
    memory: Memory,
    dispatch: Dispatch,
    *,
    workgroups: Sequence[int] | np.ndarray | None = None,
    observers: Sequence[Observer] | None = None,
    watch: dict[int, Callable[[Waves], None]] | None = None,
    before: dict[int, Callable[[Waves], None]] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Outcome:
    """Executes a launch, or in a dry run a sample of its workgroups.

    `workgroups` chooses them instead, by x + X·(y + Y·z). `observers` replace the sanitizer and the counters, and see
    every trip of every loop. `watch` calls a function after the instruction of each index, and `before` before it.
    """
    chosen, weights = None, None
    if workgroups is not None:
        chosen = np.asarray(workgroups, np.int64)
        weights = np.ones(len(chosen)) if dispatch.dry else None
    elif dispatch.dry:
        chosen, weights = sample(dispatch.grid)
    machine = Machine(program, memory, dispatch, chosen, weights)
    tally, waits = Tally(machine), Waits(machine)
    machine.watched, machine.watched_before = watch or {}, before or {}
    machine.observers = observers or [tally, waits, Races(machine), LdsChecks(machine, waits, tally)]
    if machine.dry_run and not observers:
        machine.observers = [*machine.observers, machine.dry_run.skip_loops(tally)]
    stopped = True
    with np.errstate(all="ignore"):
        with contextlib.suppress(Stopped):
            machine.run(progress)
            stopped = False
        for observer in machine.observers:
            observer.finish()
    faults, unchecked = list(machine.faults.values()), list(machine.unchecked.values())
    checked = 0 if stopped else math.prod(dispatch.grid) if chosen is None else len(chosen)
    return Outcome(faults, unchecked, tally.counters, tally.trace, stopped, checked)
