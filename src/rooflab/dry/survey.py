"""Checks the addresses of as many workgroups as a budget allows, by executing only what addresses depend on.

If the budget does not cover the whole grid, a far cheaper pass runs only the scalar instructions. It shows how much
work each workgroup does, and which workgroups pass the largest and the smallest values to vector instructions. Those
are the likeliest to go out of bounds, so their addresses are then checked too.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rooflab.checks.findings import Findings
from rooflab.checks.front_end import FrontEnd
from rooflab.dry import sampling
from rooflab.dry.collisions import Collisions
from rooflab.dry.dry_pass import DryPass
from rooflab.dry.sampling import Sizes
from rooflab.dry.wraps import WrapEvidence
from rooflab.emulator.machine import Hooks, Setup, Waves
from rooflab.emulator.registers import KNOWN

# In operations on one lane, of which a core does about a billion a second.
BUDGET = 1_200_000_000
# The budget of the scalar pass, and again of checking the workgroups that it picks.
_SCALAR_BUDGET = BUDGET // 2
# The first batch shows what the rest would cost. Later passes join several batches, since each pass has a fixed cost.
_FIRST_LANES, _LATER_BATCHES, _SCALAR_BATCH = 2**16, 4, 2**14


class Survey(NamedTuple):
    """`checked` has the workgroups whose addresses were checked, and `colliding` pairs that store to one address.

    `sizes` has the work of each workgroup that ran, for choosing a sample. It is None if it would not help with that.
    """

    findings: Findings
    checked: np.ndarray
    sizes: Sizes | None
    colliding: np.ndarray


class _Extremes:
    """Picks workgroups for each instruction: the first to reach it, and those with the extremes of each known input."""

    def __init__(self) -> None:
        self._best: dict[tuple[int, int, int], tuple[int, int]] = {}

    def hooks(self, dry_steps: Sequence[int]) -> Hooks:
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
        return list(dict.fromkeys(workgroup for _, workgroup in self._best.values()))


def _batches(count: int, size: int, first: np.ndarray) -> Iterator[np.ndarray]:
    for number, ids in enumerate(sampling.spread(count, size)):
        yield ids if number else np.union1d(ids, first)


def _screen(setup: Setup, front_end: FrontEnd, first: np.ndarray) -> tuple[list[Sizes], list[int]]:
    """Runs only scalar instructions, within their budget. Gives the workgroups' sizes, and the extreme workgroups."""
    sizes, extremes, left = [], _Extremes(), _SCALAR_BUDGET
    for ids in _batches(setup.dispatch.workgroups, _SCALAR_BATCH, first):
        dry = DryPass(setup, front_end, ids, "scalars", allowed=left)
        dataflow = dry.budget.dataflow
        vector = [index for index in dataflow.addressing if dataflow.steps[index].unit == "vector"]
        dry.machine.before = extremes.hooks([*vector, *dataflow.accesses])
        if not dry.run():
            break
        sizes.append(Sizes(ids, *dry.tally.by_workgroup()))
        if (left := left - dry.budget.spent) < dry.budget.spent:
            break
    return sizes, extremes.ids


def survey(setup: Setup, front_end: FrontEnd, first: np.ndarray, wraps: WrapEvidence | None) -> Survey:
    """The workgroups in `first` are in its first batch, so they run whatever the budget."""
    count, findings, sizes = setup.dispatch.workgroups, Findings(), list[Sizes]()
    size = max(1, _FIRST_LANES // (setup.waves * setup.code.architecture.wave_size))
    reads_values, on_lanes, collisions = False, 0, Collisions()

    def check(ids: np.ndarray, allowed: float) -> float:
        """Checks these workgroups, and returns the work that it took, or infinity if it could not finish."""
        nonlocal reads_values, on_lanes
        dry = DryPass(setup, front_end, ids, "addresses", allowed=allowed, wraps=wraps)
        has_ended = dry.run(collisions)
        if not has_ended and dry.loops.endless is None:
            dry.findings.forget("limit")
        findings.include(dry.findings)
        if has_ended:
            sizes.append(Sizes(ids, *dry.tally.by_workgroup()))
        reads_values |= bool(dry.tally.trace.known_loads)
        on_lanes = dry.budget.on_lanes
        return dry.budget.spent if has_ended else math.inf

    batches = _batches(count, size, first)
    spent = check(next(batches), BUDGET)
    # Only the work on lanes grows with the batch.
    later = (spent - on_lanes) / _LATER_BATCHES + on_lanes
    if spent + later * (count - size) / size <= BUDGET:
        while spent < math.inf and (several := list(itertools.islice(batches, _LATER_BATCHES))):
            spent += check(np.sort(np.concatenate(several)), 2 * BUDGET - spent)
    spread = Sizes.joined(sizes) if sizes else None
    if spread and len(spread.ids) == count:
        return Survey(findings, spread.ids, spread, collisions.workgroups())

    screened, extreme = _screen(setup, front_end, first)
    if spread:
        if len(ids := np.setdiff1d(extreme[:size], spread.ids)):
            check(ids, max(_SCALAR_BUDGET, spent))
    elif on_lanes > BUDGET / 2:  # The first batch ran out of budget, but a smaller one may fit.
        check(np.union1d(extreme[: size // 8], next(sampling.spread(count, size // 8 or 1))).astype(np.int64), BUDGET)
    checked = Sizes.joined(sizes).ids if sizes else np.zeros(0, np.int64)
    # The scalar pass shows how loop counts differ, for many workgroups. The address pass also shows how masks differ,
    # but for few. So the former is used if it found any difference.
    lengths = Sizes.joined(screened) if screened else None
    if lengths and lengths.instructions.min() < lengths.instructions.max():
        return Survey(findings, checked, lengths, collisions.workgroups())
    return Survey(findings, checked, spread if reads_values else None, collisions.workgroups())
