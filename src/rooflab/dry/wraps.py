"""Finds offsets that wrap at 32 bits and still land inside their allocation, as unsigned ones do.

In a launch with an allocation of over 2³² elements, sums, products and shifts also keep the bits that they lose. An
access has wrapped if those bits would have led further into its allocation. Any other instruction, such as the `and` of
a ring buffer or the `xor` of a hash, drops them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.emulator.accesses import VERBS, Access
from rooflab.emulator.code import Action, Step
from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.instructions.operands import registers
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import Allocation, picked
from rooflab.emulator.registers import LOST, UNKNOWN, VGPR, ZERO, select
from rooflab.isa.instructions import Instruction, split_operands

# By name: how many inputs it has, and its result without overflow. Of a 64-bit operand, the low word is followed.
_ARITHMETIC: dict[str, tuple[int, Callable[..., np.ndarray]]] = {
    r"mov_b\d+|accvgpr_\w+": (1, lambda a: a),
    r"readfirstlane_b32": (1, lambda a: a[..., :1]),
    r"addk?(_co|_nc)?_[iu](32|64)": (2, lambda a, b: a + b),
    r"add3_u32": (3, lambda a, b, c: a + b + c),
    r"or_b(32|64)": (2, lambda a, b: a | b),
    r"or3_b32": (3, lambda a, b, c: a | b | c),
    r"and_or_b32": (3, lambda a, b, c: _signed(a & b) | c),
    r"mulk?(_lo)?_[iu](32|64)(_[iu]24)?": (2, lambda a, b: a * b),
    r"mad(_co)?_[iu](32|64)_[iu](24|32)": (3, lambda a, b, c: a * b + c),
    r"lshl_b(32|64)": (2, lambda a, n: a << (n & 63)),
    r"lshlrev_b(32|64)": (2, lambda n, a: a << (n & 63)),
    r"lshl_add_u(32|64)": (3, lambda a, n, b: (a << (n & 31)) + b),
    r"lshl_or_b32": (3, lambda a, n, b: a << (n & 31) | b),
    r"add_lshl_u32": (3, lambda a, b, n: (a + b) << (n & 31)),
    **{f"lshl{n}_add_u32": (2, lambda a, b, n=n: (a << n) + b) for n in range(1, 5)},
}


def _span(pointer: Pointer, allocation: Allocation) -> int:
    return allocation.address + allocation.nbytes - pointer.address if pointer.span is None else pointer.span


def may_wrap_inside(pointer: Pointer, allocation: Allocation | None) -> bool:
    return allocation is not None and _span(pointer, allocation) // pointer.itemsize > 2**32


def _signed(value: np.ndarray) -> np.ndarray:
    return value.astype(np.int32).astype(np.int64)


def _whole(waves: Waves, key: int) -> np.ndarray:
    """The value that a register would have if nothing had overflowed. One that has lost no bits is taken as signed."""
    return _signed(waves.registers[key]) + (_signed(waves.registers[LOST + key]) << 32)


def _keep(waves: Waves, key: int, whole: np.ndarray | None, active: np.ndarray | None) -> None:
    lost = ZERO if whole is None else ((whole - _signed(whole)) >> 32).astype(np.uint32)
    lost = select(active if key >= VGPR else None, lost, waves.registers[LOST + key])
    waves.registers[LOST + key] = lost if lost.any() else ZERO


def advance_lost_bits(waves: Waves, key: int, step: np.ndarray, times: np.ndarray) -> None:
    """For a jump over iterations that each add `step` to this register."""
    _keep(waves, key, _whole(waves, key) + step.view(f"i{step.itemsize}") * times, None)


def _operation(text: str) -> tuple[int, Callable[[Waves], np.ndarray]] | None:
    """The register that one instruction writes, and how to compute its whole value."""
    name, (operands, modifiers) = re.sub(r"^[sv]_(dual_)?|_e(32|64)$", "", text.split()[0]), split_operands(text)
    found = next((each for pattern, each in _ARITHMETIC.items() if re.fullmatch(pattern, name)), None)
    if not found or modifiers:
        return None
    count, function = found
    readers: list[Callable[[Waves], np.ndarray]] = []
    for operand in operands[-count:]:
        if keys := registers(operand):
            readers.append(lambda waves, key=keys[0]: _whole(waves, key))  # type: ignore[misc]
        elif re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", operand):
            bits = np.full((1, 1, 1), int(operand, 0) % 2**32)
            value = bits.astype(np.int16).astype(np.int64) if re.match("(add|mul)k", name) else _signed(bits)
            readers.append(lambda waves, value=value: value)  # type: ignore[misc]
        else:
            return None
    return registers(operands[0])[0], lambda waves: function(*(read(waves) for read in readers))


def carrying(step: Step, instruction: Instruction, run: Action) -> Action:
    """The step, keeping the bits that its results lose."""
    operations = dict(filter(None, map(_operation, instruction.text.split(" :: "))))
    written = [key for key, _ in step.writes]

    def carried(waves: Waves) -> None:
        results, active = {key: compute(waves) for key, compute in operations.items()}, waves.active
        run(waves)
        for key in written:
            _keep(waves, key, None if waves.registers[~key] is UNKNOWN else results.get(key), active)

    return carried


@dataclass
class WrapEvidence:
    """What all the passes saw of each instruction's wraps. One access that looks wrapped may only be part of a hash."""

    suspects: dict[int, str] = field(default_factory=dict)
    cleared: set[int] = field(default_factory=set)

    def report(self, reporter: Reporter) -> None:
        for index, message in self.suspects.items():
            if index not in self.cleared:
                reporter.fault("offset-overflow", index, message, Doubt.NONE, "the access lands on other elements")


class Wraps(Observer):
    def __init__(self, reporter: Reporter, evidence: WrapEvidence) -> None:
        self._reporter, self._evidence = reporter, evidence

    def access(self, waves: Waves, access: Access) -> None:
        machine, index = waves.machine, access.instruction
        step, allocation = machine.code.steps[index], access.allocation
        if index in self._evidence.cleared or not allocation or access.offsets is None:
            return
        pointer = machine.pointer_to(allocation, int(access.offsets.min()))
        if not pointer or not may_wrap_inside(pointer, allocation):
            return
        # The address is a 64-bit base, or a buffer's descriptor, and any offsets that are added to it.
        terms = [step.address[0], *step.address[4 if step.name.startswith("buffer") else 2 :]]
        whole = sum(_whole(waves, key) for key in terms) - _signed(np.array(pointer.address))
        offsets = access.offsets + (allocation.address - pointer.address)
        offsets, whole, groups = picked(access.active, offsets, whole, waves.groups[:, None, None])
        lost, period = (whole - offsets + 2**31) >> 32 << 32, 2**32 * pointer.itemsize
        meant = offsets + lost
        if offsets.max() >= period or meant.min() < 0 or meant.max() >= _span(pointer, allocation):
            self._evidence.cleared.add(index)
        elif len(wrapped := np.flatnonzero((lost > 0) & (lost % period == 0))):
            lane = wrapped[0]
            who = self._reporter.workgroup(waves.batch.ordinals[groups[lane]])
            element, whole_element = offsets[lane] // pointer.itemsize, meant[lane] // pointer.itemsize
            where = f"`{pointer.name}` at element {element:,}, which is {whole_element:,} wrapped to 32 bits"
            message = f"{who} {VERBS[access.kind]} {where}"
            self._evidence.suspects.setdefault(index, message)
