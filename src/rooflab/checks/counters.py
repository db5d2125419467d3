"""Counts what a launch executes, by instruction and by source line."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from rooflab.checks.trace import Counters, Trace
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block
from rooflab.emulator.machine import Machine, Observer, Waves
from rooflab.emulator.memory import picked
from rooflab.emulator.registers import Subset
from rooflab.isa.places import Place


class _Count(NamedTuple):
    """`what` is a block, an instruction's counter or a repeat. `amount` is for each workgroup, or one for all."""

    who: Subset
    what: Any
    amount: float | np.ndarray


class _Repeat(NamedTuple):
    entries: list[_Count]
    times: np.ndarray  # for each workgroup of the batch


class Tally(Observer):
    """Emulation adds up as it goes. A dry run keeps a `log`, so that skipped iterations can repeat parts of it.

    `weights` says how many workgroups each of a dry run's stands for. `samples` has each instruction's first access,
    with the offsets that one workgroup touched.
    """

    def __init__(self, machine: Machine, weights: np.ndarray | None = None) -> None:
        self.machine, self.weights, self.trace = machine, weights, Trace()
        self.log: list[_Count] = []
        self._totals: dict[Any, float] = defaultdict(float)
        self.samples: dict[int, tuple[Access, np.ndarray]] = {}

    def add(self, waves: Waves, what: Any, amount: float | np.ndarray) -> None:
        if self.machine.dry:
            self.log.append(_Count(waves.subset, what, amount))
        else:
            self._totals[what] += amount.sum() if isinstance(amount, np.ndarray) else amount * len(waves.groups)

    def repeat(self, waves: Waves, since: int, times: np.ndarray) -> None:
        """Counts again, `times` times for each workgroup, what these waves have done since entry `since` of the log."""
        entries = [entry for entry in self.log[since:] if entry.who.members & waves.members]
        self.log.append(_Count(waves.subset, _Repeat(entries, times), 0))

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
        is_summed_up = not self.machine.dry or self.weights is not None
        if is_summed_up and access.instruction not in self.samples and access.offsets is not None and access.allocation:
            group = 0 if access.active is None else int(access.active.any((1, 2)).argmax())
            offsets, active = (
                None if x is None else x[min(group, len(x) - 1)] for x in (access.offsets, access.active)
            )
            touched, wave = picked(active, offsets, waves.waves[:, None])  # type: ignore[arg-type]
            self.samples[access.instruction] = access, touched
            usage = self.trace.usage[access.instruction]
            usage.allocation, first = access.allocation, touched[wave == wave[0]]
            usage.lines = {size: len(np.unique(first // size)) for size in (64, 128)}

    def _entries(self) -> Iterator[tuple[_Count, np.ndarray]]:
        """Each entry of the log, and how often it counts for each of its workgroups."""
        return _flatten(self.log, np.ones(self.machine.count))

    def by_workgroup(self, without: Collection[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Each workgroup's instructions and bytes in a dry run. It leaves out blocks that start in `without`."""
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
        """Adds everything up, once the launch has ended."""
        machine, usage = self.machine, self.trace.usage
        if self.weights is not None:
            self._weigh_log(self.weights)
        lines: dict[Place, Counter[str]] = defaultdict(Counter)
        blocks = {what: amount for what, amount in self._totals.items() if isinstance(what, Block)}
        for block, amount in blocks.items():
            for place, counts in block.by_line.items():
                lines[place].update({name: round(count * amount) for name, count in counts.items()})
        for what, amount in self._totals.items():
            if what not in blocks:
                setattr(usage[what[0]], what[1], amount)
                lines[machine.code.instructions[what[0]].place][what[1]] += round(amount)
        waves = round(sum(amount for block, amount in blocks.items() if block.start == machine.code.entry))
        counters = Counters.of(waves, sum(lines.values(), Counter()))
        counters.by_line = {place: Counters.of(waves, counts) for place, counts in lines.items()}
        self.trace.blocks = blocks
        return counters, self.trace

    def _weigh_log(self, weights: np.ndarray) -> None:
        machine = self.machine
        assert machine.workgroups is not None
        lengths = np.zeros((machine.count, machine.setup.waves))
        for (who, what, amount), times in self._entries():
            self._totals[what] += float((amount * times) @ weights[who.groups])
            if isinstance(what, Block):
                lengths[who.groups[:, None], who.waves] += len(what.steps) * times[:, None]
        totals, longest = lengths.sum(1).astype(int).tolist(), int(lengths.argmax())
        self.trace.workgroups = list(zip(machine.workgroups.tolist(), weights.tolist(), totals, strict=True))
        self.trace.path = list(_path(self.log, 1 << longest, longest // machine.setup.waves, 1))


def _flatten(log: list[_Count], times: np.ndarray) -> Iterator[tuple[_Count, np.ndarray]]:
    for entry in log:
        if isinstance(entry.what, _Repeat):
            yield from _flatten(entry.what.entries, times * entry.what.times)
        else:
            yield entry, times if len(entry.who.groups) == len(times) else times[entry.who.groups]


def _path(log: list[_Count], wave: int, group: int, times: int) -> Iterator[tuple[tuple[int, ...], int]]:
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
