"""From a run's trace to `Work`. Two more short dry runs show which data waves share, and which workgroups do."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rooflab.checks.front_end import FrontEnd
from rooflab.checks.trace import Trace, Usage
from rooflab.dry.dry_pass import DryPass
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Observer, Setup, Waves
from rooflab.emulator.memory import SLOT_BITS
from rooflab.emulator.stops import Stopped
from rooflab.isa.control_flow import ControlFlow
from rooflab.predict.addresses import SECTOR, Touch, with_addresses
from rooflab.predict.work import ANY_ALLOCATION, LINE, MeanAccess, Stream, WavePath, Work

# More than a round of workgroups on one XCD, so that the second round shows what the first left in L2.
_NEIGHBOURS = 512
_LONGEST_PERIOD = 16


class _FirstAccesses(Observer):
    """Keeps the first `times` executions of each stream's instructions, within a `budget` of instructions."""

    def __init__(self, streams: Mapping[int, int], times: int, budget: int) -> None:
        self.streams, self.times, self.budget = streams, times, budget
        self.seen: list[tuple[Waves, Access, int]] = []  # In order, each with how often its waves ran it before.
        self._counts: Counter[tuple[int, int]] = Counter()

    def block(self, waves: Waves, block: Block) -> None:
        self.budget -= len(block.steps)
        if self.budget < -len(block.steps):
            raise Stopped

    def access(self, waves: Waves, access: Access) -> None:
        if access.instruction in self.streams and access.offsets is not None:
            if (repeat := self._counts[access.instruction, waves.members]) < self.times:
                self.seen.append((waves, access, repeat))
            self._counts[access.instruction, waves.members] += 1

    def run(self, setup: Setup, front_end: FrontEnd, workgroups: Sequence[int]) -> "_FirstAccesses":
        DryPass(setup, front_end, np.asarray(workgroups, np.int64), "addresses", allowed=math.inf).show(self)
        return self


def _touches(seen: Sequence[tuple[Waves, Access, int]], distances: Sequence[int], flow: ControlFlow) -> Iterator[Touch]:
    """Of the other workgroups than that at distance 0, only accesses outside loops are kept."""
    made = set[tuple[int, int]]()
    for waves, access, repeat in seen:
        assert access.offsets is not None and access.allocation
        shape, loop = (*waves.shape[:2], 1 if access.scalar else waves.lanes), flow.loop_at(access.instruction)
        masks = np.broadcast_to(True if access.active is None else access.active, shape)
        for group, offsets, active in zip(waves.groups, np.broadcast_to(access.offsets, shape), masks, strict=True):
            if not (loop and distances[group]) and active.any():
                addresses, wave = offsets.astype(np.int64) + access.allocation.address, active.any(1).argmax()
                yield Touch(
                    access.instruction,
                    min(loop.blocks) if loop else None,
                    repeat if (access.instruction, group) in made else 0,  # The first may have been another's.
                    int(active.sum()) * access.size,
                    np.unique(addresses[active] // SECTOR),
                    np.where(active[wave], addresses[wave], -1),
                    distances[group],
                )
                made.add((access.instruction, group))


def _first_addresses(
    seen: Sequence[tuple[Waves, Access, int]], streams: Mapping[int, int], count: int
) -> dict[int, np.ndarray]:
    """By stream: each workgroup's first address, or -1 if it made no access."""
    firsts: dict[int, np.ndarray] = defaultdict(lambda: np.full(count, -1))
    for waves, access, _ in seen:
        assert access.offsets is not None and access.allocation
        known = firsts[streams[access.instruction]]
        if (is_new := known[waves.groups] < 0).any():
            offsets = np.where(True if access.active is None else access.active, access.offsets, 2**62).min(axis=(1, 2))
            first = offsets + access.allocation.address
            known[waves.groups] = np.where(is_new & (offsets < 2**62), first, known[waves.groups])
    return dict(firsts)


def _told_apart_by_tables(
    starts: Mapping[int, tuple[Hashable, ...]], streams: Mapping[int, int], trace: Trace, dataflow: Dataflow
) -> dict[int, tuple[Hashable, ...]]:
    """Separates workgroups that walk different rows of a table: they may share their first block, but not the rest."""
    walks = {index for index in trace.known_loads if dataflow.flow.depth(index) and index in streams}
    found = dict(starts)
    for stream in {streams[index] for index in streams if walks}:
        uses = [use for index in streams if streams[index] == stream for use in dataflow.address_uses(index)]
        tables = [starts[streams[index]] for index in sorted(walks & dataflow.sources(uses))]
        if tables and starts[stream] and all(tables):
            found[stream] = tuple(zip(starts[stream], *tables, strict=True))
    return found


def _periods(run: Sequence[int]) -> Iterator[tuple[tuple[int, ...], int]]:
    """`run` with the iterations of its loops rolled up again."""
    jumps = {(before, after) for before, after in itertools.pairwise(run) if after <= before}
    tails, heads = {before for before, _ in jumps}, {after for _, after in jumps}
    cuts = [0, *(at for at in range(1, len(run)) if run[at] in heads or run[at - 1] in tails), len(run)]
    pieces, at = [tuple(run[start:end]) for start, end in itertools.pairwise(cuts)], 0
    while at < len(pieces):
        periods = range(1, _LONGEST_PERIOD + 1)
        period = next((n for n in periods if pieces[at : at + n] == pieces[at + n : at + 2 * n]), 1)
        body, repeats = pieces[at : at + period], 0
        while pieces[at : at + period] == body:
            at, repeats = at + period, repeats + 1
        yield tuple(itertools.chain(*body)), repeats


def rolled_up(path: Sequence[tuple[tuple[int, ...], int]]) -> WavePath:
    runs = []
    for run, times in path:
        found = list(_periods(run))
        runs += (
            [(body, repeats * times) for body, repeats in found] if times == 1 or len(found) == 1 else [(run, times)]
        )
    return tuple((run, sum(times for _, times in same)) for run, same in itertools.groupby(runs, lambda each: each[0]))


def totals_as_work(setup: Setup, trace: Trace) -> Work:
    """The mean wave's work, as if no data were shared and the order of instructions did not matter."""
    kernel, count, lanes = setup.code.kernel, setup.dispatch.workgroups, setup.code.architecture.wave_size
    executions: dict[int, float] = defaultdict(float)
    for block, times in trace.blocks.items():
        for index in block.indices:
            executions[index] += times
    given = {setup.memory.slots.get(each.address >> SLOT_BITS) for each in setup.dispatch.pointers}
    scratch_bytes = (
        kernel.metadata.get("private_segment_fixed_size", 0) * min(count, setup.resident) * setup.waves * lanes
    )
    numbers: dict[Hashable, int] = {}
    streams: list[Stream] = []

    def stream_of(index: int, address: int | None, nbytes: float, writes: bool) -> int:
        if (key := (kernel.statement(index), address, writes)) not in numbers:
            numbers[key] = len(streams)
            streams.append(Stream(kernel.instructions[index].place, address, nbytes, writes, 1, ()))
        return numbers[key]

    accesses, asked = {}, {}
    for index in dict.fromkeys([*trace.usage, *executions]):
        usage, times, decoded = (
            trace.usage.get(index, Usage()),
            executions[index] or 1,
            kernel.instructions[index].decoded,
        )
        moved, allocation = max(usage.read_bytes, usage.write_bytes) / times, usage.allocation
        if decoded.is_scratch:
            moved = decoded.bits // 8 * lanes
            stream = stream_of(index, None, scratch_bytes, decoded.effect == "store")
            accesses[index] = MeanAccess(moved, moved / LINE, stream=stream)
        elif moved:
            address = allocation.address if allocation else ANY_ALLOCATION
            nbytes = allocation.nbytes if allocation else sum(each.nbytes for each in given if each)
            if not allocation and decoded.effect == "atomic":
                nbytes = trace.unreached_bytes(setup)
            stream = stream_of(index, address, nbytes, usage.write_bytes > 0)
            accesses[index] = MeanAccess(moved, min(usage.lines.get(LINE, moved / LINE), moved), stream=stream)
        else:
            flops = setup.code.steps[index].flops
            accesses[index] = MeanAccess(conflict_cycles=usage.lds_conflict_cycles / times, flops=flops)
        if moved:
            asked[index] = moved * executions[index] / count
    path: Any = tuple((tuple(block.indices), times / (count * setup.waves)) for block, times in trace.blocks.items())
    instructions = {index: kernel.instructions[index] for index in executions}
    return Work(kernel.architecture, instructions, path, accesses, asked, tuple(streams), count, setup.waves, 1)


def _off_centre(workgroup: int, grid: tuple[int, int, int]) -> float:
    place = np.unravel_index(workgroup, grid, order="F")
    return sum(abs((at + 0.5) / size - 0.5) for at, size in zip(place, grid, strict=True))


def work_of(setup: Setup, front_end: FrontEnd, trace: Trace, resident: int, xcds: int) -> Work:
    """From a dry run's trace. `resident` workgroups fit on one CU."""
    work, path, kernel = totals_as_work(setup, trace), rolled_up(trace.path), setup.code.kernel
    streams = {
        index: each.stream
        for index, each in work.accesses.items()
        if each.stream is not None and work.streams[each.stream].allocation is not None
    }
    budget, dataflow = sum(len(run) for run, _ in path), Dataflow.of(setup.code)
    # The edges of a grid may do less than the rest, so both samples come from its middle.
    grid, sampled = setup.dispatch.grid, _NEIGHBOURS * xcds
    neighbours = range(work.workgroups // 2 // sampled * sampled, work.workgroups, xcds)[:_NEIGHBOURS]
    busiest = max(trace.workgroups, key=lambda each: (each[2], -_off_centre(each[0], grid)))[0]
    # It is run with the workgroup before it on each axis.
    distances = sorted((each for each in {0, 1, grid[0], grid[0] * grid[1]} if each <= busiest), reverse=True)
    within = _FirstAccesses(streams, 2, 2 * budget).run(setup, front_end, [busiest - each for each in distances]).seen
    # One wave shows where a workgroup starts, unless its addresses come from other waves.
    is_shared = trace.known_loads and any(dataflow.steps[index].writes_lds for index in dataflow.addressing)
    first_waves = setup if is_shared else setup._replace(waves=1)
    across = _FirstAccesses(streams, 1, budget).run(first_waves, front_end, neighbours).seen
    longest = sum(len(run) * repeats for run, repeats in path) * setup.waves
    total = sum(weight * length for _, weight, length in trace.workgroups)
    decoded = [each.decoded for each in kernel.instructions]
    work = replace(
        work,
        instructions={index: kernel.instructions[index] for run, _ in path for index in run},
        path=path,
        resident=resident,
        mean=min(1, total / (work.workgroups * longest)),
        guesses=tuple(trace.guesses),
        how_to_give_values=front_end.how_to_give_values,
        has_matrix=any(each.unit == "matrix" for each in decoded),
        has_atomics=any(each.unit == "memory" and each.effect == "atomic" for each in decoded),
        source_lines={place: kernel.source(place) for place in {each.place for each in kernel.instructions}},
    )
    firsts = _first_addresses(across, streams, len(neighbours))
    work = with_addresses(work, list(_touches(within, distances, kernel.flow)), firsts)
    starts = _told_apart_by_tables({n: each.starts for n, each in enumerate(work.streams)}, streams, trace, dataflow)
    return replace(work, streams=tuple(each._replace(starts=starts[n]) for n, each in enumerate(work.streams)))
