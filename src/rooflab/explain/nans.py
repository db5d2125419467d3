"""Finds the instruction that made the NaN or the infinity in an element.

A launch is run again with the marks of `checks/uninitialized.py`, which follow bits through any instruction. Here a
mark is set where arithmetic first gives such a value, and is removed wherever it gives a finite one again.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rooflab.checks.findings import Findings
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.register_marks import CLEAN, FROM_MEMORY, Marked, RegisterMarks
from rooflab.checks.reporter import Reporter
from rooflab.checks.rules import Fault
from rooflab.checks.uninitialized import Uninitialized
from rooflab.emulator.code import Bits, Step
from rooflab.emulator.machine import Machine, Waves
from rooflab.emulator.memory import SLOT_BITS
from rooflab.emulator.registers import ALL_BITS, VGPR
from rooflab.explain.float_operands import FloatOperand, float_operands, flow_texts, result_kind, values_in
from rooflab.explain.formats import FLOATS, elements_of, in_words, size_in_bytes
from rooflab.explain.history import Element, Forgotten, OperatorChange, Store, writer_of
from rooflab.explain.recording import PAGE_BITS, Recording, program_of, replay
from rooflab.isa.places import Place, display_path

# Where two marks meet the greater number wins. So each class counts down, and NaNs are above infinities.
_NUMBERS_IN_A_CLASS = 2**14 - 1
_MOST_LOADED = 2**12
_MOST_LAUNCHES = 16
_OVERFLOW = "subtract the maximum before `exp`, keep a divisor or a logarithm's argument from 0, or use a wider type"
# The fix for a NaN, by the operation that made it.
_INVALID = {
    "negative|domain": "clamp the operand to the function's domain, or correct what takes it outside",
    "div|mul": "add a small number to a divisor or a norm that may be 0, or select another value there with a mask",
    "": "keep infinities from this line, as by replacing the maximum of a row that is all -inf with 0",
}
# What a math library selects for an argument outside its domain: fp32's quiet NaN, or the high half of fp64's.
_CONSTANT_NANS = (0x7FC00000, 0xFFC00000, 0x7FF80000, 0xFFF80000)


class Birth(NamedTuple):
    """An instruction that gave a NaN from no NaN, or an infinity from finite numbers.

    `cause` is the number of the mark on an infinite operand, or 0.
    """

    recording: Recording
    instruction: int
    program: tuple[int, ...]
    operation: str
    value: float
    cause: int

    @property
    def place(self) -> Place:
        return self.recording.code.instructions[self.instruction].place


class _Follower(Uninitialized):
    """Follows marks, but sets none for what nothing wrote, and reports nothing."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(Reporter(machine, FrontEnd(), Findings()), marks_unwritten=False)


class _NanTracer:
    """`sources` has what each mark's number stands for: a birth, or an element that the launch was given."""

    def __init__(self, recording: Recording, machine: Machine) -> None:
        self._recording, self._machine, self._follower = recording, machine, _Follower(machine)
        self.sources: dict[int, Birth | Element] = {}
        self._counts, self._operands = {False: 0, True: 0}, list[list[FloatOperand]]()
        for index, each in enumerate(machine.code.instructions):
            if "cndmask" in each.text or any(result_kind(text, machine.code) for text in flow_texts(each.text)):
                machine.before[index] = functools.partial(self._before, index)
                machine.after[index] = functools.partial(self._after, index)

    def run(self) -> None:
        self._mark_inputs()
        replay(self._machine, [self._follower])

    def _number(self, source: Birth | Element, is_nan: bool) -> int:
        """Once a class has none left, its last number stands for all the others."""
        self._counts[is_nan] = count = min(self._counts[is_nan] + 1, _NUMBERS_IN_A_CLASS)
        number = 2 * ((1 + is_nan) * (_NUMBERS_IN_A_CLASS + 1) - count)
        self.sources.setdefault(number, source)
        return number

    def _mark_inputs(self) -> None:
        for address, saved in self._recording.saved.items():
            kinds = [self._recording.kinds.get(each.name, "") for each in self._recording.pointers_into(address)]
            if not kinds or kinds[0] not in FLOATS:
                continue
            allocation, size = self._machine.slots[address >> SLOT_BITS], size_in_bytes(kinds[0])
            history, share = self._recording.inputs.get(address, ()), _MOST_LOADED // len(self._recording.saved)
            for is_nan in (False, True):
                found = [
                    (number << PAGE_BITS) + size * np.flatnonzero((np.isnan if is_nan else np.isinf)(values))
                    for number, page in saved.pages.items()
                    for values in [elements_of(page, kinds[0])]
                ]
                if len(offsets := np.concatenate([np.zeros(0, int), *found])):
                    step = -(-len(offsets) // max(share, 1))  # Where there are too many, neighbours share a number.
                    numbers = [self._number(Element(history, at), is_nan) for at in offsets[::step].tolist()]
                    bits, origins = allocation.marks.arrays(allocation.nbytes)
                    for byte in range(size):
                        bits[offsets + byte], origins[offsets + byte] = 255, np.repeat(numbers, step)[: len(offsets)]

    def _before(self, index: int, waves: Waves) -> None:
        code, marks = self._machine.code, self._follower.register_marks(waves)
        step, text = code.step(index), code.instructions[index].text
        if step.name.startswith("v_div_fixup"):  # The steps before it make NaNs that stand for no quotient.
            for each in float_operands(text, code, waves, marks)[:1]:
                for key in each.keys:
                    marks.write(waves, (key, ALL_BITS), CLEAN, waves.active)
        self._operands = [float_operands(each, code, waves, marks) for each in flow_texts(text)]

    def _after(self, index: int, waves: Waves) -> None:
        code, marks = self._machine.code, self._follower.register_marks(waves)
        step, texts = code.step(index), flow_texts(code.instructions[index].text)
        written = [writes for _, writes in step.flows] if len(texts) > 1 else [step.writes]
        for text, targets, operands in zip(texts, written, self._operands, strict=False):
            targets = [each for each in targets if each[0] >= VGPR] or (targets if "cndmask" not in text else [])
            if "cndmask" in text:
                self._select(waves, index, marks, targets, operands)
            elif kind := result_kind(text, code):
                shown = operands[step.name.startswith("v_div_fixup") :]
                shown = shown[::-1] if re.search("div_fixup|subrev", text) else shown
                for position, (parts, values) in enumerate(values_in(waves, targets, kind)):
                    self._judge(waves, step, marks, text, parts, values, position, shown)

    def _select(
        self, waves: Waves, index: int, marks: RegisterMarks, targets: list[Bits], operands: list[FloatOperand]
    ) -> None:
        """A library's `exp` replaces a result that has overflowed with a constant infinity, which keeps its mark."""
        for target in targets[:1]:
            for each in operands[:2]:
                is_same = (waves.registers[target[0]] == each.dwords[0]) & ~np.isfinite(each.values[0])
                if (lanes := is_same & (each.number != 0) & (True if waves.active is None else waves.active)).any():
                    marks.write(waves, target, Marked(lanes * np.uint32(ALL_BITS), each.number), lanes)
            had = marks.read(waves, index, target, None)
            is_new = np.isin(waves.registers[target[0]], _CONSTANT_NANS) & (had is None or had.bits == 0)
            if (lanes := np.broadcast_to(is_new & (True if waves.active is None else waves.active), waves.shape)).any():
                program = program_of(waves, int(np.argwhere(lanes)[0, 0]))
                birth = Birth(self._recording, index, program, "a test of an operand's domain", np.nan, 0)
                number = np.uint32(self._number(birth, True) | FROM_MEMORY)
                marks.write(waves, target, Marked(lanes * np.uint32(ALL_BITS), lanes * number), lanes)

    def _judge(
        self, waves: Waves, step: Step, marks: RegisterMarks, text: str, parts: list[Bits], values: np.ndarray,
        position: int, operands: list[FloatOperand],
    ) -> None:  # fmt: skip
        """Sets the marks of one result in each lane, which lies in these `parts` of registers."""
        active = waves.active if step.unit == "vector" else None
        had = marks.read(waves, step.index, parts[-1], None)
        if had is None and np.isfinite(values).all():
            return
        numbers = np.broadcast_to(np.uint32(0) if had is None else had.origins & 0xFFFE, waves.shape)
        is_infinite_operand = np.zeros(waves.shape, bool)
        for each in operands:
            is_infinite_operand |= each.is_infinite(step.crosses_lanes)
        fresh = {
            True: np.isnan(values) & (numbers <= 2 * _NUMBERS_IN_A_CLASS),
            False: np.isinf(values) & (numbers == 0) & ~is_infinite_operand,
        }
        for is_nan, lanes in fresh.items():
            if (lanes := np.broadcast_to(lanes if active is None else lanes & active, waves.shape)).any():
                at = tuple(np.argwhere(lanes)[0].tolist())
                given = [] if step.crosses_lanes else [in_words(each.at(position, at, waves)) for each in operands]
                if is_nan and re.search("log|sqrt|rsq", text):  # The compiler has scaled the operand.
                    given = ["a negative number"]
                operation = f"`{_mnemonic(text)}`" + f" of {' and '.join(given)}" * bool(given)
                value = float(np.broadcast_to(values, waves.shape)[at])
                birth = Birth(self._recording, step.index, program_of(waves, at[0]), operation, value, int(numbers[at]))
                numbers = np.where(lanes, np.uint32(self._number(birth, is_nan)), numbers)
        kept = ~np.isfinite(values) & (numbers != 0)
        new = Marked(kept * np.uint32(ALL_BITS), (numbers | np.uint32(FROM_MEMORY)) * kept)
        if parts[0][0] < VGPR:
            new = Marked(*(each[..., :1] for each in new))
        for part in parts:
            marks.write(waves, part, new if kept.any() else CLEAN, active)


def _mnemonic(text: str) -> str:
    """`v_subrev` and a division's last step are named as the plain operations, and shown with operands to match."""
    return re.sub(r"_e(32|64)$|dual_|(?<=sub)rev|_fixup", "", text.split()[0])


def _sources(store: Store) -> Iterator[Birth | Element]:
    """What made the stored value, and then what made the infinity that it was made from."""
    machine = store.recording.machine()
    if not machine.code.atomics:  # No other workgroup can have had a part in it.
        x, y, _ = machine.dispatch.grid
        machine.workgroups, machine.count = np.array([np.dot(store.program, [1, x, x * y])]), 1
    (tracer := _NanTracer(store.recording, machine)).run()
    marks = machine.slots[store.allocation >> SLOT_BITS].marks
    size = store.pointer[0].itemsize if store.pointer else 1
    if marks.bits is None or marks.origins is None:
        return
    within = slice(store.offset, store.offset + size)
    number = int((marks.origins[within] * (marks.bits[within] != 0)).max()) & 0xFFFE
    while source := tracer.sources.get(number):
        yield source
        number = source.cause if isinstance(source, Birth) else 0


def _overflowing_atomic(store: Store) -> Iterator[Birth]:
    """Where no register held an infinity, an atomic's own sum has made it."""
    kind = store.recording.kinds.get(store.pointer[0].name) if store.pointer else None
    value = elements_of(np.frombuffer(store.final, np.uint8), kind)[0] if kind in FLOATS else 0
    if store.is_atomic and np.isinf(value):
        yield Birth(store.recording, store.instruction, store.program, "the atomic's sum", float(value), 0)


class NanTrail(NamedTuple):
    """`births` has the latest first. `before` says where the value was found, if the trail leads out of the kernels."""

    births: list[Birth]
    before: str | None


def trail_of(writer: Store | OperatorChange | None) -> NanTrail:
    """For the writer of an element that is a NaN or an infinity."""
    births, before = list[Birth](), None
    try:
        for _ in range(_MOST_LAUNCHES):
            if isinstance(writer, OperatorChange) and writer.non_finite:
                writer = writer_of(writer.non_finite)
            elif isinstance(writer, Store):
                sources = list(_sources(writer)) or list(_overflowing_atomic(writer))
                births += [each for each in sources if isinstance(each, Birth)]
                if not sources or isinstance(sources[-1], Birth):
                    return NanTrail(births, None)
                before, writer = f"an input of {writer.recording.title}", writer_of(sources[-1])
            elif isinstance(writer, OperatorChange):
                return NanTrail(births, f"the result of {writer}")
            else:
                break
    except Forgotten:
        pass
    return NanTrail(births, before)


def nan_source(births: list[Birth], result: str) -> Fault:
    """At the first of these. `result` names the element that it reached."""
    *later, first = births
    message = f"in {first.recording.program_name(first.program)}, {first.operation} gives {in_words(first.value)}"
    for each in later[:1]:
        where = "" if each.place == first.place else f" at {display_path(each.place.file)}:{each.place.line}"
        message += f", and from that {each.operation} gives NaN{where}"
    fixes = (fix for words, fix in _INVALID.items() if re.search(words, first.operation))
    fix = next(fixes) if np.isnan(first.value) else _OVERFLOW
    return Fault("nan-source", first.place, message, f"it reaches {result}", fix)
