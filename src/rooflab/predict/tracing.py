"""From a dry run to `Work`. Two more, cut short, show which data waves share, and which workgroups do."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rooflab import emulator
from rooflab.emulator import Dispatch, Memory, Observer, Pointer, Trace, Waves
from rooflab.emulator.code import Block, Code
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.dry.passes import observe_addresses
from rooflab.emulator.events import Stopped
from rooflab.emulator.memory import SLOT_BITS, picked
from rooflab.hardware.architectures import Architecture
from rooflab.isa import machine_code
from rooflab.isa.program import Program
from rooflab.predict.work import Access, Path, Stream, Work

_SECTOR, LINE = 64, 128
# More than a round of workgroups on one XCD, so that the second round shows what the first left in L2.
_NEIGHBOURS = 512
_LONGEST_PERIOD = 16
# These stand for a tensor's address: where the addresses are unknown, and where they come from a table of pointers.
_ANY_ARGUMENT, _NO_ARGUMENT = 0, 1


class _Probe(Observer):
    """Keeps the first `times` executions of each stream's instructions, within a `budget` of instructions."""

    def __init__(self, streams: Mapping[int, int], times: int, budget: int) -> None:
        self.streams, self.times, self.budget = streams, times, budget
        self.seen: dict[int, list[tuple[Waves, emulator.Access]]] = defaultdict(list)
        self._counts: Counter[tuple[int, int]] = Counter()

    def block(self, waves: Waves, block: Block) -> None:
        self.budget -= len(block.steps)
        if self.budget < -len(block.steps):
            raise Stopped

    def access(self, waves: Waves, access: emulator.Access) -> None:
        if access.instruction in self.streams and access.offsets is not None:
            self._counts[access.instruction, waves.members] += 1
            if self._counts[access.instruction, waves.members] <= self.times:
                self.seen[self.streams[access.instruction]].append((waves, access))

    def run(self, program: Program, memory: Memory, dispatch: Dispatch, workgroups: Sequence[int]) -> "_Probe":
        observe_addresses(program, memory, dispatch, workgroups, self)
        return self


def _fetched(seen: Sequence[tuple[Waves, emulator.Access]]) -> float:
    """The bytes of the sectors that these accesses touch, over the bytes that they ask for."""
    sectors, asked = [], 0
    for waves, access in seen:
        offsets = np.broadcast_to(access.offsets, (*waves.shape[:2], 1 if access.scalar else waves.lanes))  # type: ignore[arg-type]
        [touched] = picked(access.active, offsets)
        sectors.append(touched // _SECTOR)
        asked += len(touched) * access.size
    return len(np.unique(np.concatenate(sectors))) * _SECTOR / asked if asked else 1


def _starts(seen: Sequence[tuple[Waves, emulator.Access]], count: int) -> tuple[Hashable, ...]:
    """Each workgroup's first sector. One that made no access is given one of its own."""
    starts = -1 - np.arange(count)
    for waves, access in reversed(seen):
        assert access.offsets is not None and access.allocation
        offsets = np.where(True if access.active is None else access.active, access.offsets, 2**62).min(axis=(1, 2))
        first = (offsets + access.allocation.address) // _SECTOR
        starts[waves.groups] = np.where(offsets < 2**62, first, starts[waves.groups])
    return tuple(starts.tolist()) if seen else ()


def _told_apart_by_tables(
    starts: Mapping[int, tuple[Hashable, ...]], streams: Mapping[int, int], trace: Trace, dataflow: Dataflow
) -> dict[int, tuple[Hashable, ...]]:
    """Workgroups that walk through different rows of a table may start with the same block, and then part."""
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


def rolled_up(path: Sequence[tuple[tuple[int, ...], int]]) -> Path:
    runs = []
    for run, times in path:
        found = list(_periods(run))
        runs += (
            [(body, repeats * times) for body, repeats in found] if times == 1 or len(found) == 1 else [(run, times)]
        )
    return tuple((run, sum(times for _, times in same)) for run, same in itertools.groupby(runs, lambda each: each[0]))


def work_of(
    program: Program,
    trace: Trace,
    memory: Memory,
    dispatch: Dispatch,
    architecture: Architecture,
    resident: int,
    xcds: int,
) -> Work:
    """`resident` workgroups fit on one CU, and `dispatch.resident` on the card."""
    instructions, path, count = program.instructions, rolled_up(trace.path), math.prod(dispatch.grid)
    pointers = (each for each in dispatch.arguments if isinstance(each, Pointer))
    tensors = {
        each.name: memory.slots[slot] for each in pointers if (slot := each.address >> SLOT_BITS) in memory.slots
    }
    keys: dict[tuple, int] = {}
    accesses, streams, asked = {}, {}, {}
    for index, each in trace.traffic.items():
        instruction, executions = instructions[index], each.executions or 1
        moved, tensor = max(each.read_bytes, each.write_bytes) / executions, tensors.get(each.argument or "")
        if machine_code.is_scratch(instruction):
            moved = machine_code.access_bits(instruction.name) // 8 * architecture.wave_size
            stream = keys.setdefault((instruction.place, None, "store" in instruction.name), len(keys))
            accesses[index] = Access(moved, moved / LINE, stream=stream)
        elif moved:
            address = tensor.address if tensor else _NO_ARGUMENT if each.lines else _ANY_ARGUMENT
            key = instruction.place, address, each.write_bytes > 0
            streams[index] = keys.setdefault(key, len(keys))
            accesses[index] = Access(moved, min(each.lines.get(LINE, moved / LINE), moved), stream=streams[index])
        else:
            accesses[index] = Access(
                conflict_cycles=each.lds_conflict_cycles / executions, flops=each.flops / executions
            )
        if moved:
            asked[index] = moved * each.executions / count
    sizes: dict[int | None, float] = {each.address: each.nbytes for each in tensors.values()}
    sizes |= {_ANY_ARGUMENT: sum(sizes.values()), _NO_ARGUMENT: math.inf}
    lanes = min(count, dispatch.resident) * dispatch.warps * architecture.wave_size
    sizes[None] = program.metadata.get("private_segment_fixed_size", 0) * lanes
    budget, neighbours = sum(len(run) for run, _ in path), range(0, count, xcds)[:_NEIGHBOURS]
    dataflow = Dataflow.of(Code.of(program))
    busiest = max(trace.workgroups, key=lambda each: each[2])[0] if trace.known_loads else 0
    within = _Probe(streams, 2, 2 * budget).run(program, memory, dispatch, [busiest]).seen
    # One wave shows where a workgroup starts, unless its addresses come from other waves.
    is_shared = trace.known_loads and any(dataflow.steps[index].writes_lds for index in dataflow.addressing)
    first_waves = dispatch if is_shared else replace(dispatch, warps=1)
    across = _Probe(streams, 1, budget).run(program, memory, first_waves, neighbours).seen
    starts = {stream: _starts(across[stream], len(neighbours)) for stream in keys.values()}
    starts = _told_apart_by_tables(starts, streams, trace, dataflow)
    longest = sum(len(run) * repeats for run, repeats in path) * dispatch.warps
    total = sum(weight * length for _, weight, length in trace.workgroups)
    return Work(
        architecture,
        {index: instructions[index] for run, _ in path for index in run},
        path,
        accesses,
        asked,
        tuple(
            Stream(place, tensor, sizes[tensor], writes, _fetched(within[n]), starts[n])
            for (place, tensor, writes), n in keys.items()
        ),
        count,
        dispatch.warps,
        resident,
        min(1, total / (count * longest)),
        tuple(trace.guesses),
    )
