"""Checks the addresses of as many programs as a budget allows, by executing only what addresses depend on.

Where that is not all of them, each program's scalar instructions still run, which costs far less. They show how long
each program is, and which programs give the largest and the smallest values to the lanes. Those are then checked too.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rooflab.emulator.code import Code
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.dry import sampling
from rooflab.emulator.dry.execution import DryRun, Scope
from rooflab.emulator.dry.loops import Loops
from rooflab.emulator.dry.sampling import Sizes
from rooflab.emulator.dry.wraps import Wraps
from rooflab.emulator.events import Dispatch
from rooflab.emulator.findings import Findings
from rooflab.emulator.machine import Machine
from rooflab.emulator.memory import Memory
from rooflab.emulator.waves import KNOWN, Waves
from rooflab.isa.program import Program

# In operations on one lane, of which a core does about a billion a second.
BUDGET = 1_200_000_000
# For the scalar instructions, and for the programs that they single out.
_SCALAR_BUDGET = BUDGET // 2
# The first batch shows what the rest would cost. Later ones are larger, since each has the cost of starting.
_FIRST_LANES, _LATER_BATCHES, _SCALAR_BATCH = 2**16, 4, 2**14


class Survey(NamedTuple):
    """`checked` has the programs whose addresses were. `sizes` is None if too few programs ran to tell."""

    findings: Findings
    checked: np.ndarray
    sizes: Sizes | None


def address_pass(machine: Machine, scope: Scope, allowed: float, wraps: Wraps | None = None) -> tuple[DryRun, bool]:
    """Runs the machine's programs for their addresses and their lengths alone, and says whether they all ended."""
    dry = DryRun(machine, scope, allowed, wraps=wraps)
    return dry, machine.run([dry, machine.tally, Loops(dry), *([wraps] if wraps else [])])


def scalar_machine(program: Program, memory: Memory, dispatch: Dispatch, ids: np.ndarray) -> Machine:
    """For the scope `scalars`, in which all the waves of a program are alike. What it finds rests on guesses."""
    return Machine(program, memory, replace(dispatch, dry=True, warps=1, lds_bytes=0), Findings(), ids)


class _Extremes:
    """The programs that give each instruction the largest and the smallest of each known input, or just reach it."""

    def __init__(self) -> None:
        self._best: dict[tuple[int, int, int], tuple[int, int]] = {}

    def hooks(self, dry_steps: Sequence[int]) -> dict:
        return {index: functools.partial(self._look, index) for index in dry_steps}

    def _look(self, index: int, waves: Waves) -> None:
        machine, file = waves.machine, waves.registers
        step = machine.code.steps[index]
        assert machine.workgroups is not None
        self._best.setdefault((index, -1, 0), (0, int(machine.workgroups[waves.groups[0]])))
        keys = step.address or [key for key, _ in step.reads]
        if not step.address and not waves.unknown(keys):
            return  # Its result is the same in every lane, and is looked at where it is used.
        for key in keys:
            if file[~key] is KNOWN and len(file[key]) > 1:
                value = file[key].view(np.int32)
                if key + 1 in keys and file[~(key + 1)] is KNOWN:
                    value = file[key + 1].view(np.int32).astype(np.int64) << 32 | file[key]
                for sign, at in ((1, value.argmax()), (-1, value.argmin())):
                    found = sign * int(value.flat[at]), int(machine.workgroups[waves.groups[at // value[0].size]])
                    self._best[index, key, sign] = max(found, self._best.get((index, key, sign), found))

    @property
    def ids(self) -> list[int]:
        return list(dict.fromkeys(program for _, program in self._best.values()))


def _batches(count: int, size: int, first: np.ndarray) -> Iterator[np.ndarray]:
    for number, ids in enumerate(sampling.spread(count, size)):
        yield ids if number else np.union1d(ids, first)


def _screen(program: Program, memory: Memory, dispatch: Dispatch, first: np.ndarray) -> tuple[list[Sizes], list[int]]:
    """The lengths of as many programs as the scalar budget allows, and the extreme ones among them."""
    sizes, extremes, left = [], _Extremes(), _SCALAR_BUDGET
    for ids in _batches(math.prod(dispatch.grid), _SCALAR_BATCH, first):
        machine = scalar_machine(program, memory, dispatch, ids)
        dataflow = Dataflow.of(machine.code)
        vector = [index for index in dataflow.addressing if dataflow.steps[index].unit == "vector"]
        machine.watched_before = extremes.hooks([*vector, *dataflow.accesses])
        dry, has_ended = address_pass(machine, "scalars", left)
        if not has_ended:
            break
        sizes.append(Sizes(ids, *machine.tally.by_workgroup()))
        if (left := left - dry.spent) < dry.spent:
            break
    return sizes, extremes.ids


def survey(program: Program, memory: Memory, dispatch: Dispatch, first: np.ndarray, wraps: Wraps | None) -> Survey:
    """The programs `first` are always among those that it runs."""
    count, findings, sizes = math.prod(dispatch.grid), Findings(), list[Sizes]()
    size = max(1, _FIRST_LANES // (dispatch.warps * Code.of(program).architecture.wave_size))
    reads_values, on_lanes = False, 0

    def check(ids: np.ndarray, allowed: float) -> float:
        """The work that it took, or infinity if that was more than is allowed."""
        nonlocal reads_values, on_lanes
        machine = Machine(program, memory, dispatch, Findings(), ids)
        dry, has_ended = address_pass(machine, "addresses", allowed, wraps)
        if not has_ended and dry.endless is None:
            machine.findings.forget("limit")
        findings.include(machine.findings)
        if has_ended:
            sizes.append(Sizes(ids, *machine.tally.by_workgroup()))
        reads_values |= bool(machine.tally.trace.known_loads)
        on_lanes = dry.on_lanes
        return dry.spent if has_ended else math.inf

    batches = _batches(count, size, first)
    spent = check(next(batches), BUDGET)
    # Only the work on lanes grows with the batch.
    later = (spent - on_lanes) / _LATER_BATCHES + on_lanes
    if spent + later * (count - size) / size <= BUDGET:
        while spent < math.inf and (several := list(itertools.islice(batches, _LATER_BATCHES))):
            spent += check(np.sort(np.concatenate(several)), 2 * BUDGET - spent)
    spread = Sizes.joined(sizes) if sizes else None
    if spread and len(spread.ids) == count:
        return Survey(findings, spread.ids, spread)

    screened, extreme = _screen(program, memory, dispatch, first)
    if spread:
        if len(ids := np.setdiff1d(extreme[:size], spread.ids)):
            check(ids, max(_SCALAR_BUDGET, spent))
    elif on_lanes > BUDGET / 2:  # With fewer lanes it may fit.
        check(np.union1d(extreme[: size // 8], next(sampling.spread(count, size // 8 or 1))).astype(np.int64), BUDGET)
    checked = Sizes.joined(sizes).ids if sizes else np.zeros(0, np.int64)
    # The scalar instructions show the loops of every program, and the lanes show the masks of a few.
    lengths = Sizes.joined(screened) if screened else None
    if lengths and lengths.instructions.min() < lengths.instructions.max():
        return Survey(findings, checked, lengths)
    return Survey(findings, checked, spread if reads_values else None)
