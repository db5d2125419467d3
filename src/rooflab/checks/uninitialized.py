"""Finds global memory, LDS, scratch or a register that nothing wrote, once it decides an address or a branch.

Until then it is only followed, bit by bit. What a launch stores from it stays marked in its allocation, for later
launches, and for the front end to report with `fault_of` if the host uses it.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rooflab.checks.findings import Doubt
from rooflab.checks.memory_marks import LdsMarks, MarkedBytes, global_bytes
from rooflab.checks.register_marks import CLEAN, FROM_MEMORY, Marked, RegisterMarks, keys_of, set_before_use
from rooflab.checks.reporter import Reporter
from rooflab.checks.rules import Fault
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Action, Bits, Block, Code, Step
from rooflab.emulator.dataflow import Dataflow, restores_exec, writes_exec
from rooflab.emulator.instructions.lds import transposed
from rooflab.emulator.instructions.operands import APERTURES
from rooflab.emulator.machine import Batch, Observer, Waves
from rooflab.emulator.marks import COMPUTED, Origin
from rooflab.emulator.memory import HOSTCALL
from rooflab.emulator.registers import ALL_BITS, EXEC, VGPR
from rooflab.emulator.start import SCRATCH_DESCRIPTOR
from rooflab.emulator.stops import Stopped
from rooflab.isa.places import display_path
from rooflab.profiles.labels import short_name

_COST = "on a card it holds whatever was there before, so the result can change from run to run"
# The key of a batch's notes. Actions are shared between launches, so they find their launch's check there.
_NOTES = Observer()
# This plus the index of the instruction that ends a masked region is a register, marked in the lanes that marked bits
# have turned on or off for that region.
_UNDECIDED = 2**22
_INACTIVE_LANE = "an inactive lane"
_SIGNED = re.compile(r"_(sbyte|sshort|i8|i16)")


def fault_of(origin: Origin, use: str, fixes: Mapping[str, str]) -> Fault:
    """`use` says what became of the value, as in `decides a branch`. `fixes` are the front end's."""
    if origin.what == _INACTIVE_LANE:
        message = f"this shuffle reads from a lane that has exited or does not take part, and the value {use}"
        cost = "the value is undefined: AMD's cards give 0, whatever the lane held"
        return Fault("uninitialized", origin.place, message, cost, fixes["inactive lane"])
    within = None if origin.kernel else "the script"
    message = f"this reads {origin.what} that nothing wrote, and the value {use}"
    return Fault("uninitialized", origin.place, message, _COST, fixes["uninitialized"], within)


class _Notes(NamedTuple):
    check: "Uninitialized"
    registers: RegisterMarks
    lds: LdsMarks
    blocks: set[int]  # those that some wave has reached


class _Plan(NamedTuple):
    """A block's actions, the registers that it uses, and those of them that it replaces first."""

    actions: list[tuple[int, Action]]
    keys: frozenset[int]
    replaced: frozenset[int]


def _action(code: Code, step: Step) -> Action:
    """Executes the step, and follows any marks. For the last of a block it only checks the branch that comes next."""
    keys, run = keys_of(step) | ({_UNDECIDED + step.index} if restores_exec(step) else set()), step.run
    assert run
    is_access = step.decoded.effect in ("load", "store", "atomic")
    follow = Uninitialized.branch if step.is_control else Uninitialized.move if is_access else Uninitialized.compute
    is_shuffle = step.from_inactive and any(
        name.startswith("__shfl") for name in code.instructions[step.index].builtins
    )

    def action(waves: Waves) -> None:
        notes = waves.batch.notes[_NOTES]
        if is_shuffle and waves.active is not None:
            notes.check.shuffle(waves, step, notes)
        elif is_access or not notes.registers.marked.isdisjoint(keys):
            follow(notes.check, waves, step, notes)
        elif not step.is_control:
            run(waves)

    return action


def _plan(code: Code, block: Block) -> _Plan:
    if (key := ("uninitialized", block.start)) not in code.memo:
        actions = [(step.index, _action(code, step)) for step in block.steps if step.run]
        code.memo[key] = _Plan(actions, frozenset().union(*map(keys_of, block.steps)), set_before_use(block))
    return code.memo[key]


def _computing_region(code: Code, index: int) -> tuple[int, set[Bits]] | None:
    """Where the masked region that starts here ends, and what it writes under its mask. None if it does more."""
    if (end := Dataflow.of(code).end_of_mask(index)) is None:
        return None
    results, is_between_sides = set[Bits](), False
    for step in (code.steps[each] for each in sorted(code.flow.reachable([index], end))):
        is_access = step.decoded.unit in ("memory", "lds") and not step.name.startswith("scratch")
        if (is_access and not is_between_sides) or (step.is_control and "branch" not in step.name):
            return None
        if writes_exec(step):  # Between `then` and `else` the lanes of both are on, and other work may be done.
            is_between_sides = step.name.startswith("s_or_saveexec")
        elif not is_between_sides and step.name != "v_writelane_b32":
            results.update(each for each in step.writes if each[0] >= VGPR)
    return end, results


class Uninitialized(Observer):
    """It wraps each instruction, as it must see registers before and after. It needs values, so no dry run has it.

    Unless it `marks_unwritten` registers and LDS, it only follows the marks that its caller sets.
    """

    def __init__(self, reporter: Reporter, marks_unwritten: bool = True) -> None:
        self._marks_unwritten = marks_unwritten
        self._reporter, self._machine, self._code = reporter, reporter.machine, reporter.machine.code
        self._origins = self._machine.setup.memory.origins
        self._global: list[Access] = []
        self._lds: list[Access] = []
        # By the instruction that ends a masked region: the registers that it may have written.
        self._chosen: dict[int, set[Bits]] = {}

    def start(self) -> None:
        self._machine.actions = self._actions

    def _actions(self, block: Block) -> Sequence[tuple[int, Action]]:
        return _plan(self._code, block).actions

    def block(self, waves: Waves, block: Block) -> None:
        notes = waves.batch.notes.get(_NOTES) or self._begin(waves.batch)
        if block.start not in notes.blocks:
            notes.blocks.add(block.start)
            plan, is_every_lane = _plan(self._code, block), waves is waves.batch.whole and waves.active is None
            notes.registers.declare(plan.keys, plan.replaced if is_every_lane else ())

    def _begin(self, batch: Batch) -> _Notes:
        registers = RegisterMarks(batch, self._origin, self._marks_unwritten)
        notes = batch.notes[_NOTES] = _Notes(self, registers, LdsMarks(batch, self._marks_unwritten), set())
        return notes

    def register_marks(self, waves: Waves) -> RegisterMarks:
        return waves.batch.notes[_NOTES].registers

    def access(self, waves: Waves, access: Access) -> None:
        self._global.append(access)

    def lds(self, waves: Waves, access: Access) -> None:
        self._lds.append(access)

    def finish(self, stop: Stopped | None) -> None:
        """A launch that was stopped has its own finding, which explains what it left unwritten."""
        for allocation in self._machine.written:
            allocation.marks.drop_if_written()
        for _, each in self._machine.pointers if stop else ():
            if each:
                each.marks.clear()

    def _origin(self, index: int, what: str, is_global: bool = False) -> int:
        return self._origins.number(Origin(self._code.kernel, self._reporter.place(index), what, is_global))

    def _report(self, step: Step, marks: Marked, use: str) -> None:
        if not self._marks_unwritten:
            return
        origin = self._origins[int((marks.origins * (marks.bits != 0)).max()) & 0xFFFF]
        place = self._reporter.place(step.index)
        where = "" if place == origin.place else f" at {display_path(place.file)}:{place.line}"
        fault = fault_of(origin, f"{use}{where}", self._reporter.front_end.fixes)
        if origin.kernel and origin.kernel.name != (own := self._code.kernel.name):
            message = f"{fault.message}, in {short_name(own)}"
            fault = fault._replace(message=message, within=short_name(origin.kernel.name))
        self._reporter.findings.add(fault, Doubt.NONE)

    def branch(self, waves: Waves, step: Step, notes: _Notes) -> None:
        if marks := notes.registers.deciding(waves, step):
            self._report(step, marks, "decides a branch")
        for each in step.writes:
            notes.registers.write(waves, each, CLEAN, None)

    def compute(self, waves: Waves, step: Step, notes: _Notes) -> None:
        registers = notes.registers
        active = None if step.unit == "matrix" or step.name == "v_writelane_b32" else waves.active
        results = registers.execute(waves, step)
        if step.compared and step.index in self._retrying:
            results = [(target, CLEAN) for target, _ in results]
        masks = {key - EXEC: marks for (key, _), marks in results if key in (EXEC, EXEC + 1) and marks is not CLEAN}
        for target, marks in results:
            registers.write(waves, target, CLEAN if masks else marks, active)
        if masks:
            self._enter_region(waves, step, registers, masks)
        if undecided := registers.read(waves, step.index, (_UNDECIDED + step.index, ALL_BITS), None):
            for each in self._chosen[step.index]:
                registers.write(waves, each, undecided, undecided.bits != 0)
            registers.write(waves, (_UNDECIDED + step.index, ALL_BITS), CLEAN, None)

    def shuffle(self, waves: Waves, step: Step, notes: _Notes) -> None:
        """What HIP's `__shfl` takes from a lane that is turned off counts as unwritten."""
        assert step.from_inactive
        lanes = step.from_inactive(waves)
        self.compute(waves, step, notes)
        if lanes.any():
            origin = np.uint32(self._origin(step.index, _INACTIVE_LANE) | FROM_MEMORY)
            notes.registers.write(waves, step.writes[0], Marked(lanes * np.uint32(ALL_BITS), lanes * origin), lanes)

    @functools.cached_property
    def _retrying(self) -> set[int]:
        """The tests of whether the compare-and-swap that stands for an atomic has succeeded. They decide no result."""
        kernel, steps = self._code.kernel, Dataflow.of(self._code).steps
        loops = (
            (atomic, kernel.flow.loop_at(atomic)) for atomic, load in kernel.retry_loops.items() if load is not None
        )
        return {
            index
            for atomic, loop in loops
            if loop
            for index in kernel.flow.instructions_of(loop)
            if index > atomic and steps[index].name.startswith(("v_cmp_eq", "v_cmp_ne"))
        }

    def _enter_region(self, waves: Waves, step: Step, registers: RegisterMarks, masks: dict[int, Marked]) -> None:
        """Marked bits have turned lanes on or off. `masks` has the marks of each word of EXEC that they reach.

        A region that only computes, as in a library's `erf`, is a select: its results are marked where it ends.
        """
        if (key := ("computing region", step.index)) not in self._code.memo:
            self._code.memo[key] = _computing_region(self._code, step.index)
        if self._code.memo[key] is None:
            self._report(step, next(iter(masks.values())), "decides a branch or a mask")
            return
        end, results = self._code.memo[key]
        self._chosen.setdefault(end, set()).update(results)
        lane = np.arange(waves.lanes, dtype=np.uint32)
        for word, marks in masks.items():
            lanes = (marks.bits >> (lane & 31) & 1 != 0) & (lane // 32 == word)
            undecided = Marked(lanes * np.uint32(ALL_BITS), marks.origins | COMPUTED)
            registers.write(waves, (_UNDECIDED + end, ALL_BITS), undecided, lanes)

    def move(self, waves: Waves, step: Step, notes: _Notes) -> None:
        """Executes a load, a store or an atomic."""
        assert step.run
        registers, active = notes.registers, None if step.unit != step.decoded.unit else waves.active
        count = 1 if step.unit == "lds" else len(step.address) + step.writes_lds
        addresses, operands = step.reads[:count], step.reads[count:]
        if step.unit != "lds" and step.decoded.effect != "atomic":  # CDNA2 lists a buffer's address again, for scratch.
            operands = operands[: -(-step.decoded.bits // 32) * (step.decoded.effect == "store")]
        if registers.marked:
            for marks in filter(None, (registers.read(waves, step.index, each, active) for each in addresses)):
                self._report(step, marks, "decides an address" + " or a mask" * step.name.startswith("buffer"))
        if self._is_scratch(waves, step):
            registers.access_scratch(waves, step, operands)
            return
        self._global.clear()
        self._lds.clear()
        if (private := self._private_lanes(waves, step)) is None:
            step.run(waves)
        else:
            registers.access_any_scratch(waves, step, operands, private)
            active = ~private if active is None else active & ~private
        if step.unit == "lds":
            parts = [
                self._in_lds(waves, step, notes, access, _stored(registers, waves, step, sources))
                for access, sources in zip(self._lds, _split(operands, len(self._lds)), strict=True)
            ]
        else:
            stored = _stored(registers, waves, step, operands)
            parts = [self._in_global_memory(step, stored)]
            if registers.marked and any(
                each.allocation and each.allocation.address == HOSTCALL for each in self._global
            ):
                self._check_printed(waves, step, registers, operands)
            for access in self._lds:  # A load into LDS, or the lanes of a flat instruction that point there.
                found = self._in_lds(waves, step, notes, access, parts[0] if step.writes_lds else stored)
                parts = [_joined(parts[0], found)]
        if any(parts) or not registers.marked.isdisjoint(key for key, _ in step.writes):
            for loaded, targets in zip(parts, _split(step.writes, len(parts)), strict=True):
                for target, marks in zip(targets, _in_registers(step, loaded, targets), strict=False):
                    registers.write(waves, target, marks, active)

    def _check_printed(self, waves: Waves, step: Step, registers: RegisterMarks, operands: list[Bits]) -> None:
        """A packet's unused words are copied from registers that nothing wrote."""
        for marks in filter(None, (registers.read(waves, step.index, each, waves.active) for each in operands)):
            if (bits := marks.bits * (marks.origins & COMPUTED)).any():
                self._report(step, Marked(bits, marks.origins), "is printed")

    def _is_scratch(self, waves: Waves, step: Step) -> bool:
        """On CDNA2 only its descriptor tells."""
        if self._code.architecture.family == "CDNA2" and step.name.startswith("buffer"):
            return bool(waves.registers[step.address[3]].flat[0] == SCRATCH_DESCRIPTOR)
        return step.name.startswith("scratch")

    def _private_lanes(self, waves: Waves, step: Step) -> np.ndarray | None:
        """The lanes of a flat instruction that point to scratch, if any do."""
        if not (self._code.has_generic_pointers and step.name.startswith("flat")):
            return None
        lanes = waves.by_lane(waves.registers[step.address[1]] == APERTURES["src_private_base"] >> 32)
        lanes = lanes if waves.active is None else lanes & waves.active
        return lanes if lanes.any() else None

    def _in_global_memory(self, step: Step, stored: Marked | None) -> Marked | None:
        loaded = None
        for access in self._global:
            if (stored or (access.allocation and access.allocation.marks.bits is not None)) and (
                reached := global_bytes(access)
            ):
                found = self._transfer(step, access, reached, stored, functools.partial(self._first_read, access))
                if found and (cut := step.decoded.bits // 32 - found.bits.shape[3]) > 0:  # A buffer ends within it.
                    found = Marked(*(np.pad(each, [(0, 0)] * 3 + [(0, cut)]) for each in found))
                loaded = _joined(loaded, found)
        return loaded

    def _first_read(self, access: Access) -> int:
        assert access.offsets is not None
        pointer = self._machine.pointer_to(access.allocation, int(access.offsets.flat[0]))
        return self._origin(access.instruction, f"elements of `{pointer.name}`" if pointer else "global memory", True)

    def _in_lds(self, waves: Waves, step: Step, notes: _Notes, access: Access, stored: Marked | None) -> Marked | None:
        identity = notes.lds.identity(waves, access)
        if not stored and notes.lds.is_settled(identity):
            return None
        reached = notes.lds.bytes_of(waves, access, stored)
        found = self._transfer(step, access, reached, stored, functools.partial(self._origin, step.index, "LDS"))
        if not (found or stored or access.kind == "atomic" or step.index in self._code.word_atomics):
            notes.lds.settle(identity)
        return found

    def _transfer(
        self, step: Step, access: Access, reached: MarkedBytes, stored: Marked | None, first_read: Callable[[], int]
    ) -> Marked | None:
        """Changes the marks as the access does, and gives those that it reads."""
        if access.kind == "write":
            reached.store(stored)
            return None
        found = reached.load(first_read)
        if found and step.index in self._code.word_atomics and "_pk_" not in step.name:
            # A narrow element is swapped together with its neighbours, which may be padding.
            whole = found.bits == ALL_BITS
            found = Marked(found.bits * whole, found.origins * whole) if whole.any() else None
        if access.kind == "atomic":
            reached.update(step.name, found, stored)
        return found


def _joined(first: Marked | None, second: Marked | None) -> Marked | None:
    """What different lanes have loaded."""
    return Marked(*map(np.maximum, first, second)) if first and second else first or second


def _split(registers: list[Bits], count: int) -> list[list[Bits]]:
    """Among the addresses of an LDS instruction, which may have two."""
    size = len(registers) // max(count, 1)
    return [registers[n * size : (n + 1) * size] for n in range(count)]


def _stored(registers: RegisterMarks, waves: Waves, step: Step, sources: list[Bits]) -> Marked | None:
    """The marks of the dwords that a store or an atomic is given."""
    if registers.marked.isdisjoint(key for key, _ in sources):
        return None
    found = [registers.read(waves, step.index, each, waves.active) for each in sources]
    if not any(found):
        return None
    count = -(-step.decoded.bits // 32)
    bits, origins = (
        np.stack(np.broadcast_arrays(*each), -1) for each in zip(*(x or CLEAN for x in found), strict=True)
    )
    if len(sources) > count:  # A compare-and-swap has two operands.
        bits, origins = (each.reshape(*each.shape[:3], -1, count).max(3) for each in (bits, origins))
    return Marked(bits >> 16 if sources[0][1] & 0xFFFF == 0 else bits, origins)


def _in_registers(step: Step, loaded: Marked | None, targets: list[Bits]) -> Iterable[Marked]:
    """The marks that a load gives to each of its registers."""
    if loaded is None or not targets:
        return [CLEAN] * len(targets)
    bits, origins = loaded
    if transposes := re.search(r"_tr_b(\d+)", step.name):
        bits, origins = transposed(bits, int(transposes[1])), origins.max((2, 3), keepdims=True)
    if _SIGNED.search(step.name):
        unused = 32 - step.decoded.bits
        bits = ((bits << unused).view(np.int32) >> unused).view(np.uint32)
    if "_d16" in step.name:
        bits = bits << 16 if "_d16_hi" in step.name else bits & 0xFFFF
    origins = np.broadcast_to(origins, bits.shape)
    return [Marked(bits[..., n], origins[..., n]) for n in range(len(targets))]
