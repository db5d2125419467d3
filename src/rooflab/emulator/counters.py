"""Counts what a launch executes, by source line, and warns of the conflicts and scattered accesses that matter."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rooflab.emulator.code import Block
from rooflab.emulator.events import Access, Observer
from rooflab.emulator.findings import Doubt
from rooflab.emulator.memory import picked
from rooflab.emulator.waves import Subset, Waves
from rooflab.isa.places import Place

if TYPE_CHECKING:
    from rooflab.emulator.machine import Machine

UNITS = ("matrix", "vector", "scalar", "memory", "lds")
_TOTALS = ("flops", "read_bytes", "write_bytes", "lds_conflict_cycles")
_SECTOR = 64
# About what a CU's share of L2 and memory delivers in a cycle, for judging whether LDS is the bottleneck.
_MEMORY_BYTES_A_CYCLE = 16


@dataclass
class Counters:
    """Totals over all waves. FLOPs count whole waves, as AMD's profiler does; bytes count the lanes that take part."""

    waves: int = 0
    instructions: dict[str, int] = field(default_factory=lambda: dict.fromkeys(UNITS, 0))
    flops: int = 0
    read_bytes: int = 0
    write_bytes: int = 0
    lds_conflict_cycles: int = 0
    by_line: dict[Place, "Counters"] = field(default_factory=dict)

    @classmethod
    def of(cls, waves: int, counts: Counter[str]) -> "Counters":
        flops, read, written, conflicts = (counts[name] for name in _TOTALS)
        return cls(waves, {unit: counts[unit] for unit in UNITS}, flops, read, written, conflicts)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "by_line"}


@dataclass
class Traffic:
    """One instruction's totals over the launch. `argument` and `lines`, for one wave, are of its first execution."""

    executions: float = 0
    flops: float = 0
    read_bytes: float = 0
    write_bytes: float = 0
    lds_cycles: float = 0
    lds_conflict_cycles: float = 0
    argument: str | None = None
    lines: dict[int, float] = field(default_factory=dict)  # by the line's bytes: 64 and 128


class Guess(NamedTuple):
    """A loop's count, a branch or a mask that a dry run guessed, and the instructions that it decides about."""

    place: Place
    is_count: bool
    instructions: frozenset[int]


@dataclass
class Trace:
    """What a dry run gives the time model. `traffic` is by instruction, and `known_loads` read known tensors.

    `path` is the longest sampled wave's, as runs of indices with their repeats. `workgroups` has each sampled one's
    linear id, its weight and its waves' instructions.
    """

    traffic: dict[int, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    path: list[tuple[tuple[int, ...], int]] = field(default_factory=list)
    workgroups: list[tuple[int, float, int]] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    known_loads: set[int] = field(default_factory=set)


class _Entry(NamedTuple):
    """`what` is a block, an instruction's counter or a repeat. `amount` is that of each workgroup, or of all alike."""

    who: Subset
    what: Any
    amount: float | np.ndarray


class _Repeat(NamedTuple):
    entries: list[_Entry]
    times: np.ndarray  # for each workgroup of the batch


class Tally(Observer):
    """Emulation adds up as it goes. A dry run keeps a `log`, so that it can count parts of it again."""

    def __init__(self, machine: "Machine") -> None:
        self.machine, self.counters, self.trace = machine, Counters(), Trace()
        self.log: list[_Entry] = []
        self._totals: dict[Any, float] = defaultdict(float)
        self._samples: dict[int, tuple[int, Access, np.ndarray]] = {}

    def add(self, waves: Waves, what: Any, amount: float | np.ndarray) -> None:
        if self.machine.dry:
            self.log.append(_Entry(waves.subset, what, amount))
        else:
            self._totals[what] += amount.sum() if isinstance(amount, np.ndarray) else amount * len(waves.groups)

    def repeat(self, waves: Waves, since: int, times: np.ndarray) -> None:
        """Counts again what these waves have done since that entry."""
        entries = [entry for entry in self.log[since:] if entry.who.members & waves.members]
        self.log.append(_Entry(waves.subset, _Repeat(entries, times), 0))

    def block(self, waves: Waves, block: Block) -> None:
        self.add(waves, block, len(waves.waves))

    def access(self, waves: Waves, access: Access) -> None:
        if access.allocation and not access.allocation.slots:
            return
        lanes: Any = len(waves.waves) * (1 if access.scalar else waves.lanes)
        if access.active is not None:
            lanes = np.count_nonzero(access.active, axis=(1, 2)) * (lanes / access.active[0].size)
            lanes = lanes.item() if len(lanes) == 1 else lanes
        for name in {"read": ["read_bytes"], "write": ["write_bytes"]}.get(access.kind, ["read_bytes", "write_bytes"]):
            self.add(waves, (access.instruction, name), lanes * access.size)
        if self.machine.dry and self.machine.contents(access.allocation) is not None:
            self.trace.known_loads.add(access.instruction)
        is_summed_up = not self.machine.dry or self.machine.weights is not None
        if (
            is_summed_up
            and access.instruction not in self._samples
            and access.offsets is not None
            and access.allocation
        ):
            group = 0 if access.active is None else int(access.active.any((1, 2)).argmax())
            offsets, active = (
                None if x is None else x[min(group, len(x) - 1)] for x in (access.offsets, access.active)
            )
            touched, wave = picked(active, offsets, waves.waves[:, None])  # type: ignore[arg-type]
            self._samples[access.instruction] = access.size, access, touched
            traffic, pointer = (
                self.trace.traffic[access.instruction],
                self.machine.pointer_to(access.allocation, int(touched[0])),
            )
            traffic.argument, first = pointer and pointer.name, touched[wave == wave[0]]
            traffic.lines = {size: len(np.unique(first // size)) for size in (64, 128)}

    def _entries(self) -> Iterator[tuple[_Entry, np.ndarray]]:
        """Each entry of the log, and how often it counts for each of its workgroups."""
        return _flatten(self.log, np.ones(self.machine.count))

    def by_workgroup(self, without: Collection[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """The instructions and the bytes of each workgroup of a dry run, without the blocks that start at these."""
        instructions, moved = np.zeros((2, self.machine.count))
        for (who, what, amount), times in self._entries():
            if not isinstance(what, Block):
                moved[who.groups] += amount * times
            elif what.start not in without:
                instructions[who.groups] += amount * len(what.steps) * times
        return instructions, moved

    def executions(self) -> dict[int, float]:
        """How many waves of a dry run executed each block, by its first instruction."""
        counts: dict[int, float] = defaultdict(float)
        for (_, what, amount), times in self._entries():
            if isinstance(what, Block):
                counts[what.start] += (amount * times).sum()
        return counts

    def summary(self) -> tuple[Counters, Trace]:
        """Adds everything up, once the launch has ended, and gives the warnings that follow from it."""
        machine, traffic = self.machine, self.trace.traffic
        if machine.weights is not None:
            self._weigh_log(machine.weights)
        lines: dict[Place, Counter[str]] = defaultdict(Counter)
        blocks = {what: amount for what, amount in self._totals.items() if isinstance(what, Block)}
        for block, amount in blocks.items():
            for place, counts in block.by_line.items():
                lines[place].update({name: round(count * amount) for name, count in counts.items()})
        for what, amount in self._totals.items():
            if what not in blocks:
                setattr(traffic[what[0]], what[1], amount)
                lines[machine.place(what[0])][what[1]] += round(amount)
        waves = round(sum(amount for block, amount in blocks.items() if block.start == machine.code.entry))
        self.counters = Counters.of(waves, sum(lines.values(), Counter()))
        self.counters.by_line = {place: Counters.of(waves, counts) for place, counts in lines.items()}
        for block, amount in blocks.items() if machine.dry else ():
            for step in block.steps:
                traffic[step.index].executions += amount
                traffic[step.index].flops += amount * step.flops
        self._warn_of_conflicts(blocks)
        self._warn_of_scatter()
        return self.counters, self.trace

    def _weigh_log(self, weights: np.ndarray) -> None:
        machine = self.machine
        assert machine.workgroups is not None
        lengths = np.zeros((machine.count, machine.dispatch.warps))
        for (who, what, amount), times in self._entries():
            self._totals[what] += float((amount * times) @ weights[who.groups])
            if isinstance(what, Block):
                lengths[who.groups[:, None], who.waves] += len(what.steps) * times[:, None]
        totals, longest = lengths.sum(1).astype(int).tolist(), int(lengths.argmax())
        self.trace.workgroups = list(zip(machine.workgroups.tolist(), weights.tolist(), totals, strict=True))
        self.trace.path = list(_path(self.log, 1 << longest, longest // machine.dispatch.warps, 1))

    def _warn_of_conflicts(self, blocks: dict[Block, float]) -> None:
        """Only where LDS would be the CU's busiest unit, and be a tenth less so without them."""
        machine, counters, traffic = self.machine, self.counters, self.trace.traffic
        if not counters.lds_conflict_cycles:
            return
        plain = sum(each.lds_cycles for each in traffic.values())
        rate = max(machine.code.architecture.rates.get("fp16", 0), 512)
        matrix = (
            sum(n * step.flops for block, n in blocks.items() for step in block.steps if step.unit == "matrix") / rate
        )
        vector = counters.instructions["vector"] * machine.lanes / 64
        others = max(matrix, vector, (counters.read_bytes + counters.write_bytes) / _MEMORY_BYTES_A_CYCLE, plain)
        if (saving := 1 - others / (plain + counters.lds_conflict_cycles)) < 0.1:
            return
        for place, line in counters.by_line.items():
            if line.lds_conflict_cycles >= counters.lds_conflict_cycles / 4:
                mine = [index for index, each in traffic.items() if each.lds_cycles and machine.place(index) == place]
                ways = 1 + line.lds_conflict_cycles / sum(traffic[index].lds_cycles for index in mine)
                message = f"bank conflicts make this line's LDS accesses take {ways:.1f} times as long"
                cost = f"{line.lds_conflict_cycles:,} cycles; with none, the busiest unit has {saving:.0%} less to do"
                machine.fault("bank-conflicts", mine[0], message, Doubt.NONE, cost=cost)

    def _warn_of_scatter(self) -> None:
        """A line's instructions are taken together, since the cache serves what one fetched to the next."""
        machine, traffic = self.machine, self.trace.traffic
        sites: dict[tuple, list[int]] = defaultdict(list)
        for index, (_, access, _) in self._samples.items():
            if not access.scalar:
                sites[machine.place(index), access.allocation, access.kind].append(index)
        costs = {}
        for indices in sites.values():
            starts = np.concatenate([self._samples[index][2] for index in indices])
            size, sectors = min(self._samples[index][0] for index in indices), len(np.unique(starts // _SECTOR))
            used = min(1.0, len(np.unique(starts)) * size / (sectors * _SECTOR)) if sectors >= 16 else 1.0
            costs[indices[0]] = (
                used,
                sum(traffic[index].read_bytes + traffic[index].write_bytes for index in indices) / used,
            )
        moved = sum(cost for _, cost in costs.values())
        for index, (used, cost) in costs.items():
            if used < 0.25 and cost * (1 - used) >= moved / 4:
                name = f"`{traffic[index].argument}`" if traffic[index].argument else "memory"
                message = f"lanes lie far apart in {name}, and use {used:.0%} of each {_SECTOR}-byte cache line"
                price = f"{1 / used:.0f} times the bytes that it needs, and {cost / moved:.0%} of the kernel's traffic"
                machine.fault("uncoalesced", index, message, Doubt.NONE, cost=price)


def _flatten(log: list[_Entry], times: np.ndarray) -> Iterator[tuple[_Entry, np.ndarray]]:
    for entry in log:
        if isinstance(entry.what, _Repeat):
            yield from _flatten(entry.what.entries, times * entry.what.times)
        else:
            yield entry, times if len(entry.who.groups) == len(times) else times[entry.who.groups]


def _path(log: list[_Entry], wave: int, group: int, times: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """`wave` is one bit of a Subset's members, and `group` its workgroup."""
    run: list[int] = []
    for who, what, _ in log:
        if who.members & wave and isinstance(what, Block):
            run += what.indices
        elif who.members & wave and isinstance(what, _Repeat) and what.times[group]:
            if run:
                yield tuple(run), times
            run = []
            yield from _path(what.entries, wave, group, times * int(what.times[group]))
    if run:
        yield tuple(run), times
