"""Finds instructions that are too close together for hardware that does not check their dependency.

The distances are the wait states of AMD's ISA guides: "Manually Inserted Wait States" and "Dependency Resolution" for
CDNA, and the rule for WMMA on RDNA. Where the guides' cases differ by little, the smallest distance is asked for.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.emulator.code import Block, Code, Step
from rooflab.emulator.instructions.operands import registers
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.registers import EXEC, M0, NULL, VCC, VGPR
from rooflab.isa.instructions import is_transcendental, matrix_cycles

_COST = "the second may use the register's old value"


class _Hazard(NamedTuple):
    """A later instruction is `hit` by it if fewer than this many wait states lie between."""

    states: int
    is_hit: Callable[[Step], bool]


class Hazards(Observer):
    """They depend only on the code, so each block is analysed when a wave first reaches it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._code = reporter, reporter.machine.code
        self._found: dict[Block, list[tuple[int, str]]] = self._code.memo.setdefault("hazards", {})

    def block(self, waves: Waves, block: Block) -> None:
        if (found := self._found.get(block)) is None:
            found = self._found[block] = [each for step in block.steps for each in _too_close(self._code, step)]
        for index, message in found:
            self._reporter.fault("missing-wait", index, message, Doubt.NONE, _COST, "hazard")


def _too_close(code: Code, first: Step) -> Iterator[tuple[int, str]]:
    if not (hazards := list((_on_cdna if code.architecture.generation == 9 else _on_rdna)(code, first))):
        return
    reach, work = max(each.states for each in hazards), [(each, 0) for each in code.kernel.successors(first.index)]
    for index, between in work:
        second = code.step(index)
        for states, is_hit in hazards:
            if between < states and is_hit(second):
                texts = [code.instructions[each].text for each in (index, first.index)]
                yield index, f"`{texts[0]}` needs {states} wait states after `{texts[1]}`, and has {between}"
                return
        for each in code.kernel.successors(index):
            if (passed := between + _wait_states(code, second, each != index + 1)) < reach:
                work.append((each, passed))


def _wait_states(code: Code, step: Step, jumps: bool) -> int:
    """A matrix instruction cannot start until the one before it has made its passes.

    The guides give no time for a barrier, a jump or a swap of rows. These are the least that AMD's own assembly needs.
    """
    instruction = code.instructions[step.index]
    if code.architecture.generation != 9:
        return int(step.name.startswith("v_"))  # Only those of the vector ALU count there.
    if step.name == "s_nop":
        return 1 + int(instruction.operands[0], 0)
    if jumps or step.decoded.effect == "barrier":
        return 8
    if step.name.startswith("v_permlane") and "swap" in step.name:
        return 2
    return _passes(code, step) if step.unit == "matrix" else 1


def _passes(code: Code, step: Step) -> int:
    return max(1, int(matrix_cycles(code.instructions[step.index], code.architecture)[0]) // 4)


def _reads(step: Step, keys: set[int]) -> bool:
    return any(key in keys for key, _ in step.certain(step.reads))


def _writes(step: Step, keys: set[int]) -> bool:
    return any(key in keys for key, _ in step.certain(step.writes))


def _names(code: Code, step: Step, operands: slice, keys: set[int]) -> bool:
    return any(not keys.isdisjoint(registers(text)) for text in code.instructions[step.index].operands[operands])


def _multiplies(code: Code, step: Step, keys: set[int]) -> bool:
    """Whether it is a matrix instruction that takes A or B from these registers."""
    return step.unit == "matrix" and _names(code, step, slice(1, 3), keys)


def _on_rdna(code: Code, first: Step) -> Iterator[_Hazard]:
    if first.unit == "matrix":
        result = {key for key, _ in first.writes}
        yield _Hazard(1, lambda second: _multiplies(code, second, result))


def _on_cdna(code: Code, first: Step) -> Iterator[_Hazard]:
    is_cdna2, written = code.architecture.family == "CDNA2", {key for key, _ in first.certain(first.writes)}
    if first.unit == "matrix":
        dtype = matrix_cycles(code.instructions[first.index], code.architecture)[1]
        states = (
            6 if dtype == "fp64" else _passes(code, first) + (2 if dtype in ("fp32", "tf32") and not is_cdna2 else 3)
        )
        yield _Hazard(states, lambda second: _multiplies(code, second, written) or _uses_result(second, written))
    elif first.unit == "vector":
        if vectors := {key for key in written if key >= VGPR}:
            yield from _after_a_vgpr(code, first, vectors)
        if scalars := written - vectors - {NULL}:
            yield from _after_an_sgpr(code, first, scalars)
    elif first.unit == "scalar" and M0 in written:
        yield _Hazard(1, lambda second: second.name.startswith(("global", "scratch")) and second.writes_lds)
    elif first.decoded.is_vector_access and first.decoded.effect == "store" and first.decoded.bits > 64:
        operands, is_buffer = code.instructions[first.index].operands, first.name.startswith("buffer")
        if not (is_buffer and registers(operands[3])):  # A buffer store with a scalar offset takes its data in time.
            data = set(registers(operands[0 if is_buffer else 1]))
            yield _Hazard(1 if is_cdna2 else 2, lambda second: second.unit == "vector" and _writes(second, data))


def _uses_result(second: Step, result: set[int]) -> bool:
    return second.unit != "matrix" and (_reads(second, result) or (second.unit == "vector" and _writes(second, result)))


def _is_dpp(code: Code, step: Step) -> bool:
    return step.unit == "vector" and bool(
        re.search(r"_dpp| row_| quad_perm| wave_", code.instructions[step.index].text)
    )


def _after_a_vgpr(code: Code, first: Step, keys: set[int]) -> Iterator[_Hazard]:
    def needs_two(second: Step) -> bool:
        is_sensitive = second.unit == "matrix" or second.name.startswith("v_permlane")
        return _reads(second, keys) and (
            is_sensitive or (_is_dpp(code, second) and _names(code, second, slice(1, 2), keys))
        )

    yield _Hazard(2, needs_two)
    if code.architecture.family != "CDNA2":
        is_slow = is_transcendental(first.name)

        def needs_one(second: Step) -> bool:
            is_early = is_slow and second.unit == "vector" and not is_transcendental(second.name)
            return (is_early or second.name == "v_readlane_b32") and _reads(second, keys)

        yield _Hazard(1, needs_one)


def _after_an_sgpr(code: Code, first: Step, keys: set[int]) -> Iterator[_Hazard]:
    """For the scalar registers that a vector instruction has written."""

    def needs_four(second: Step) -> bool:
        if second.name in ("v_readlane_b32", "v_writelane_b32"):
            return _names(code, second, slice(2, 3), keys)
        return VCC in keys and second.name.startswith("v_div_fmas")

    yield _Hazard(5, lambda second: second.decoded.is_vector_access and _reads(second, keys))
    yield _Hazard(4, needs_four)
    if EXEC in keys:
        yield _Hazard(5, lambda second: _is_dpp(code, second))
    # The guide asks for this after a `v_readlane` too, but AMD's own kernels in AITER leave it out.
    if code.architecture.family != "CDNA2" and not first.name.startswith("v_read"):
        # A carry or a mask is forwarded in time, and a constant is not.
        takes_mask = re.compile(r"v_(cndmask|addc|subb|div_fmas)")
        yield _Hazard(
            2,
            lambda second: (
                second.unit == "vector"
                and not takes_mask.match(second.name)
                and _reads(second, keys - {EXEC, EXEC + 1})
            ),
        )
