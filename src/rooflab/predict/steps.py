"""A wave's path as steps: which unit each instruction needs, for how long, and what each wait waits for."""

import functools
import re
from collections import Counter
from typing import NamedTuple

from rooflab.hardware.architectures import Architecture
from rooflab.isa.instructions import Decoded, Instruction, is_transcendental, matrix_cycles, simds_of_a_cu
from rooflab.isa.places import Place
from rooflab.predict.work import MeanAccess, WavePath, Work

_WIDE_INTEGER = re.compile(r"v_(mul_(lo|hi)_[ui]32|mad_(co_)?[ui]64)")


class TimedStep(NamedTuple):
    """Instructions of one source line. `amount` is cycles of a SIMD for alu and matrix, and else a wave's bytes.

    `kind` is alu, matrix, lds, load, store, argument, fence, barrier or wait. `queue` is the
    counter that it raises, and `waits` how many may stay in each queue. `blocks` is how long it keeps the vector ALU,
    and `peak` how long its FLOPs would take at the peak rate.
    """

    kind: str
    place: Place
    issues: float = 1
    amount: float = 0
    blocks: float = 0
    access: MeanAccess = MeanAccess()
    queue: str = ""
    waits: tuple[tuple[str, int], ...] = ()
    dtype: str = ""
    peak: float = 0


class Schedule(NamedTuple):
    """The distinct steps, how often a wave takes each, and their order, as runs of their indices with repeats."""

    steps: tuple[TimedStep, ...]
    counts: tuple[int, ...]
    runs: WavePath


def _vector_cycles(name: str, arch: Architecture) -> float:
    plain = arch.wave_size // 32 if arch.is_rdna else 4
    if is_transcendental(name) or (arch.is_rdna and _WIDE_INTEGER.match(name)):
        return 4 * plain
    if "f64" in name:
        return 2 * arch.wave_size * simds_of_a_cu(arch) / arch.rates["fp64_vector"]
    return plain


def _lds_bytes(decoded: Decoded, arch: Architecture) -> float:
    """A narrow access takes as long as one of a dword. A store also sends its address, which takes one dword more."""
    dwords = max(1, decoded.bits // 32) * decoded.addresses
    return 4 * arch.wave_size * (dwords + (decoded.effect == "store"))


def _step(instruction: Instruction, access: MeanAccess, arch: Architecture) -> TimedStep:
    name, place, decoded = instruction.name, instruction.place, instruction.decoded
    if decoded.unit == "matrix":
        cycles, dtype = matrix_cycles(instruction, arch)
        is_exclusive = arch.is_rdna or dtype in ("fp32", "fp64")
        return TimedStep("matrix", place, amount=cycles, blocks=cycles if is_exclusive else 4, dtype=dtype, peak=cycles)
    if name.startswith("v_"):
        cycles, at_peak = _vector_cycles(name, arch), access.flops * simds_of_a_cu(arch) / arch.rates["fp32_vector"]
        return TimedStep("alu", place, amount=cycles, peak=min(cycles, at_peak))
    if decoded.unit == "lds":
        return TimedStep("lds", place, amount=_lds_bytes(decoded, arch), access=access, queue="lds")
    if decoded.effect == "fence":
        return TimedStep("fence", place, queue="load")
    if decoded.is_vector_access:
        kind, width = "load" if decoded.returns else "store", decoded.bits // 8 * arch.wave_size
        return TimedStep(kind, place, 1, width, 0, access, decoded.queue(arch.generation) or "")
    if decoded.effect == "load":  # Before gfx12, scalar loads share the counter of LDS.
        return TimedStep("argument", place, access=access, queue="scalar" if arch.generation == 12 else "lds")
    if decoded.waits:
        return TimedStep("wait", place, waits=decoded.waits)
    if decoded.effect == "barrier":
        return TimedStep("barrier", place)
    # Hints to the scheduler take no slot of their own.
    count = 0 if name in ("s_delay_alu", "s_wait_alu", "s_clause") else 1
    return TimedStep("alu", place, count + int(instruction.operands[0], 0) if name == "s_nop" else count)


@functools.lru_cache(maxsize=8)
def schedule_of(work: Work) -> Schedule:
    """Neighbours that use the scalar or vector ALU for one line are joined."""
    decoded = {
        index: _step(instruction, work.accesses.get(index, MeanAccess()), work.architecture)
        for index, instruction in work.instructions.items()
    }
    numbers: dict[TimedStep, int] = {}
    counts: Counter[int] = Counter()
    runs = []
    for indices, repeats in work.path:
        steps: list[TimedStep] = []
        for step in map(decoded.__getitem__, indices):
            if steps and (last := steps[-1]).kind == step.kind == "alu" and last.place == step.place:
                steps[-1] = last._replace(
                    issues=last.issues + step.issues, amount=last.amount + step.amount, peak=last.peak + step.peak
                )
            elif step.issues:
                steps.append(step)
        runs.append((tuple(numbers.setdefault(step, len(numbers)) for step in steps), repeats))
        for number in runs[-1][0]:
            counts[number] += repeats
    return Schedule(tuple(numbers), tuple(counts[number] for number in range(len(numbers))), tuple(runs))
