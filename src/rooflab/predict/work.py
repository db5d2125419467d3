"""What a launch does, as a dry run saw it. It has no times, and of the card only how workgroups go to its XCDs."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rooflab.checks.trace import Guess
from rooflab.hardware.architectures import Architecture
from rooflab.isa.instructions import Instruction
from rooflab.isa.places import Place

LINE = 128  # bytes of a cache line
# Stands for an allocation's address, where the addresses are unknown.
ANY_ALLOCATION = 0
# Runs of instruction indices, each with its repeats.
WavePath = tuple[tuple[tuple[int, ...], int], ...]


class MeanAccess(NamedTuple):
    """One wave's mean execution of an instruction. `stream` is an index of `Work.streams`, for global memory.

    `skew` is 1 where a load's cache lines are spread evenly over L1's four channels, and 4 where all are in one.
    """

    bytes: float = 0
    lines: float = 0
    conflict_cycles: float = 0
    stream: int | None = None
    flops: float = 0
    skew: float = 1


class Stream(NamedTuple):
    """The reads, or the writes, that one source line makes of one allocation, which is None for scratch.

    `fetched` is the bytes that miss L1 for each byte asked for: less than 1 where waves share data, and more where a
    cache line is used in part. `starts` has the first address of each of some consecutive workgroups of one XCD.
    Workgroups with the same start are taken to share their data. It is empty where the addresses are unknown.
    `overlaps` has the shares of its data that earlier workgroups read too, each with how many workgroups earlier.
    """

    place: Place
    allocation: int | None
    allocation_bytes: float
    writes: bool
    fetched: float
    starts: tuple[Hashable, ...]
    overlaps: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, eq=False)
class Work:
    """`path` is what the longest wave executes, and `mean` is the average wave's length as a fraction of that.

    `instructions` has those on the path. `asked` has the bytes that the average workgroup moves with each access, on
    the path or not. `waves` are those of one workgroup, and `resident` workgroups fit on one CU, or on RDNA one pair of
    CUs. `has_matrix` and `has_atomics` describe the whole kernel.
    """

    architecture: Architecture
    instructions: Mapping[int, Instruction]
    path: WavePath
    accesses: Mapping[int, MeanAccess]
    asked: Mapping[int, float]
    streams: tuple[Stream, ...]
    workgroups: int
    waves: int
    resident: int
    mean: float = 1
    guesses: tuple[Guess, ...] = ()
    how_to_give_values: str = ""  # The front end's advice, for when the guesses leave no time to predict.
    has_matrix: bool = False
    has_atomics: bool = False
    source_lines: Mapping[Place, str] = field(default_factory=dict)

    def without(self, instructions: Collection[int]) -> "Work":
        """As if these instructions never ran."""
        path = tuple((tuple(index for index in run if index not in instructions), times) for run, times in self.path)
        asked = {index: amount for index, amount in self.asked.items() if index not in instructions}
        return replace(self, path=path, asked=asked)
