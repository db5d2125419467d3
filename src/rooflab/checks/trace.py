"""What a run counts: totals for the report, and the trace that the time model reads."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rooflab.emulator.code import Block, Code
from rooflab.emulator.machine import Setup
from rooflab.emulator.memory import SLOT_BITS, Allocation
from rooflab.isa.places import Place

UNITS = ("matrix", "vector", "scalar", "memory", "lds")
_TOTALS = ("flops", "read_bytes", "write_bytes", "lds_conflict_cycles")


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
class Usage:
    """One instruction's totals over the launch. `allocation` and one wave's `lines` are of its first execution."""

    read_bytes: float = 0
    write_bytes: float = 0
    lds_cycles: float = 0
    lds_conflict_cycles: float = 0
    allocation: Allocation | None = None
    lines: dict[int, float] = field(default_factory=dict)  # how many cache lines, by their size: 64 and 128


class Guess(NamedTuple):
    """A loop's count, a branch or a mask that a dry run guessed, and the instructions that it decides about."""

    place: Place
    is_count: bool
    instructions: frozenset[int]


@dataclass
class Trace:
    """What a run gives the time model. `usage` is by instruction, and `blocks` has how many waves executed each block.

    Only a dry run fills the rest. `known_loads` are the loads that read known values. `path` is what the longest
    sampled wave executed, as runs of instruction indices with their repeats. `workgroups` has, for each sampled
    workgroup, its linear id, how many workgroups it stands for, and how many instructions its waves executed.
    """

    usage: dict[int, Usage] = field(default_factory=lambda: defaultdict(Usage))
    blocks: dict[Block, float] = field(default_factory=dict)
    path: list[tuple[tuple[int, ...], int]] = field(default_factory=list)
    workgroups: list[tuple[int, float, int]] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    known_loads: set[int] = field(default_factory=set)

    def executions(self, indices: Iterable[int]) -> float:
        return sum(count for index in indices for block, count in self.blocks.items() if index in block.indices)

    def atomics(self, code: Code) -> frozenset[Place]:
        """The lines of the atomics that updated global memory."""
        writers = (code.instructions[index] for index, usage in self.usage.items() if usage.write_bytes)
        return frozenset(each.place for each in writers if "_atomic_" in each.name)

    def unreached_bytes(self, setup: Setup) -> int:
        """The size of the launch's tensors that no access with a known address reaches; of all, if each is reached.

        Atomics at unknown addresses are taken to update those, as a histogram's update its bins.
        """
        given = {setup.memory.slots.get(each.address >> SLOT_BITS) for each in setup.dispatch.pointers} - {None}
        unreached = given - {each.allocation for each in self.usage.values()}
        return sum(each.nbytes for each in unreached or given if each)

    def repeated_loops(self, code: Code) -> frozenset[Place]:
        """The lines of the loops that some wave ran for more than one iteration, other than by a dry run's guess."""
        flow, places, executions = code.flow, set(), self.executions
        for header, loop in flow.loops.items():
            # Both count every entry to the loop, and perhaps waves that go around it.
            before = (flow.blocks[start][-1] for start in flow.before[header] if start not in loop.blocks)
            entries = min(executions(before) or math.inf, executions(loop.exits) or math.inf)
            if executions([header]) > entries + 0.5:
                places.add(code.instructions[flow.last_branch(loop)].place)
        return frozenset(places - {guess.place for guess in self.guesses if guess.is_count})
