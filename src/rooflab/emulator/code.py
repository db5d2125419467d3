"""A Kernel as steps that can be executed. It is decoded a block at a time, as waves reach it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rooflab.isa.instructions import Decoded
from rooflab.isa.kernel import Kernel, has_address_of
from rooflab.isa.places import Place

Bits = tuple[int, int]  # a register, and which of its bits
Action = Callable[[Any], Any]
"""Does something to a set of Waves."""

_BLOCK_COST, _COSTS = 2, {"memory": 20, "lds": 10, "matrix": 4}


class Choice(NamedTuple):
    """A result that a lane mask picks from two inputs, the one for a false lane first. A constant has no key."""

    mask: int
    keys: Sequence[int | None]
    readers: Sequence[Action]


@dataclass(eq=False)
class Step:
    """One instruction, ready to `run`. `is_control` says that it branches, waits at a barrier or ends the wave.

    `flows` pairs inputs with the outputs that depend on them. `choices` has the flows that only select one of their
    inputs, by position in `flows`. `compared` has readers of a comparison's two sides. `queue` is the wait counter that
    the instruction raises.

    An access to global memory computes its addresses from the registers in `address`, and `check` shows the access to
    the observers without moving any data. It is `coherent` if it reads what other workgroups write. In a dry run, a
    step that `tracks_unknowns` marks its own unknown results.

    Of the registers that are `indexed`, it uses only those that M0 chooses. For a permute through LDS, `from_inactive`
    gives the lanes that read from one which is turned off.
    """

    index: int
    name: str
    decoded: Decoded
    run: Action | None = None
    is_control: bool = False
    flops: int = 0
    flows: list[tuple[list[Bits], list[Bits]]] = field(default_factory=lambda: [([], [])])
    crosses_lanes: bool = False
    tracks_unknowns: bool = False
    queue: str | None = None
    writes_lds: bool = False
    compared: Sequence[Action] = ()
    choices: dict[int, Choice] = field(default_factory=dict)
    address: Sequence[int] = ()
    check: Action | None = None
    coherent: bool = False
    indexed: frozenset[int] = frozenset()
    from_inactive: Action | None = None

    @functools.cached_property
    def unit(self) -> str:
        """A scalar access counts as a memory instruction."""
        return "memory" if self.decoded.unit == "scalar" and self.decoded.bits else self.decoded.unit

    @functools.cached_property
    def reads(self) -> list[Bits]:
        found = [bits for reads, _ in self.flows for bits in reads]
        return list(dict.fromkeys(found)) if self.indexed else found

    @functools.cached_property
    def writes(self) -> list[Bits]:
        return [bits for _, writes in self.flows for bits in writes]

    def certain(self, used: Sequence[Bits]) -> Sequence[Bits]:
        """Those of its `reads` or `writes` that it uses whatever M0 holds."""
        return [each for each in used if each[0] not in self.indexed] if self.indexed else used


@dataclass(eq=False)
class Block:
    """Instructions that run one after another. Only the last may branch, wait at a barrier or end the wave."""

    start: int
    steps: list[Step]
    control: Step | None
    places: list[Place]

    @property
    def indices(self) -> range:
        return range(self.start, self.start + len(self.steps))

    @functools.cached_property
    def by_line(self) -> dict[Place, Counter[str]]:
        """Each line's instructions by unit, and its FLOPs."""
        counts: dict[Place, Counter[str]] = defaultdict(Counter)
        for step, place in zip(self.steps, self.places, strict=True):
            counts[place][step.unit] += 1
            counts[place]["flops"] += step.flops
        return counts

    @functools.cached_property
    def cost(self) -> int:
        """About how long it takes to emulate for a few waves, in simple instructions."""
        return _BLOCK_COST + sum(
            _COSTS.get(step.unit, 1) * (1 + (step.decoded.effect == "atomic")) for step in self.steps
        )

    @functools.cached_property
    def runs(self) -> list[tuple[int, Action]]:
        """The index and the action of each instruction that does something, but for the last one's branch."""
        return [(step.index, step.run) for step in self.steps if step.run and step is not self.control]


class Code:
    """`decode` builds the Step of an index. `memo` keeps what observers work out about the code, between launches."""

    def __init__(self, kernel: Kernel, decode: Callable[["Code", int], Step]) -> None:
        self.kernel, self.instructions, self.flow = kernel, kernel.instructions, kernel.flow
        self.architecture, self.entry, self._decode = kernel.architecture, kernel.entry, decode
        sets_mode = any(each.name.startswith(("s_setreg", "s_denorm_mode")) for each in self.instructions)
        # Whether the MODE register may ever ask for anything but IEEE arithmetic.
        self.follows_mode = sets_mode or kernel.descriptor["float_denorm_mode_32"] != 3
        self.word_atomics = _word_atomics(kernel)
        self.copies_to_lds = any(each.decoded.is_global_load and "lds" in each.text for each in self.instructions)
        self.atomics = [each.name for each in self.instructions if each.decoded.effect == "atomic"]
        self.has_generic_pointers = any(
            each.text.endswith(("src_shared_base", "src_private_base")) for each in self.instructions
        )
        self.swaps = any("atomic_cmpswap" in each.name for each in self.instructions)
        self.calls_host = any(each.kind == "hidden_hostcall_buffer" for each in kernel.parameters)
        self._blocks: dict[int, Block] = {}
        self.steps: dict[int, Step] = {}
        self.memo: dict[Any, Any] = {}

    @functools.cached_property
    def flow_ranks(self) -> np.ndarray:
        """Each instruction's position in the order of the control flow."""
        return np.argsort([*self.flow.order, len(self.instructions)])

    def block(self, start: int) -> Block:
        if (block := self._blocks.get(start)) is None:
            steps, control = list[Step](), None
            for index in range(start, len(self.instructions)):
                if control or (steps and index in self.flow.blocks):
                    break
                steps.append(step := self.step(index))
                control = step if step.is_control else None
            places = [self.instructions[step.index].place for step in steps]
            block = self._blocks[start] = Block(start, steps, control, places)
        return block

    def step(self, index: int) -> Step:
        """It is decoded if no wave has reached it yet."""
        if index not in self.steps:
            self.steps[index] = self._decode(self, index)
        return self.steps[index]

    def all_steps(self) -> list[Step]:
        steps: list[Step] = []
        while len(steps) < len(self.instructions):
            steps += self.block(len(steps)).steps
        return steps


def _word_atomics(kernel: Kernel) -> set[int]:
    """The atomics that may update a narrow element through its whole dword, and the loads that start their loops.

    Such a load is recognised by having the atomic's source line, and either its column or its address registers.
    """
    instructions = kernel.instructions
    atomics = {
        at for at, each in enumerate(instructions) if "_atomic_cmpswap" in each.name or "_atomic_pk" in each.name
    }
    if not kernel.has_lines:
        return atomics | {load for load in kernel.retry_loops.values() if load is not None}
    by_line: Mapping[Place, list[int]] = defaultdict(list)
    for index in atomics:
        by_line[instructions[index].place].append(index)
    return {
        index
        for index, each in enumerate(instructions)
        for atomic in by_line.get(each.place, ())
        if each.column == instructions[atomic].column or has_address_of(each, instructions[atomic])
    }
