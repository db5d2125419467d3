"""The code that a branch or a mask controls, from that instruction to where its paths rejoin."""

import functools
from collections.abc import Iterable, Sequence

from rooflab.dry.rejoining import same_on_every_path
from rooflab.emulator.code import Code
from rooflab.emulator.dataflow import Dataflow, is_conditional, restores_exec

# To estimate which side of a branch does more work: the instructions that one access counts as, and the iterations
# that a loop is assumed to make.
_ACCESS_INSTRUCTIONS, _REPEATS = 16, 8
# A kernel may have thousands of masks, so each is traced back through at most this many instructions.
_MOST_SOURCES = 200


class Region:
    """The `instructions` that the branch or the write of EXEC at `index` controls.

    `end` is the instruction at which the paths have rejoined, or None if they never do. If the region includes its own
    branch or mask, that decides whether a loop repeats, and `loop` is that loop.
    """

    def __init__(self, code: Code, index: int) -> None:
        self._code, self._dataflow, self.index = code, Dataflow.of(code), index
        flow, step = code.flow, self._dataflow.steps[index]
        self.is_branch = is_conditional(step)
        self._starts = flow.after[flow.block_at(index).start] if self.is_branch else (index + 1,)
        self.end = self._end_of_branch() if self.is_branch else self._dataflow.end_of_mask(index)
        self.instructions = frozenset(flow.reachable(self._starts, self.end))
        self.loop = flow.loop_at(index) if index in self.instructions else None

    @classmethod
    def of(cls, code: Code, index: int) -> "Region":
        regions = code.memo.setdefault("regions", {})
        if index not in regions:
            regions[index] = cls(code, index)
        return regions[index]

    @functools.cached_property
    def sources(self) -> set[int]:
        """The instructions that the condition comes from."""
        return self._sources_of(self.index) | {self.index}

    def _sources_of(self, index: int) -> set[int]:
        return self._dataflow.sources(self._dataflow.uses(index), past_loads=False, most=_MOST_SOURCES)

    def _end_of_branch(self) -> int | None:
        """The branch's post-dominator, or a later one.

        The compiler often joins both sides, and at once branches again on a flag that they set. The region includes
        that second branch.
        """
        flow, steps = self._code.flow, self._dataflow.steps
        end = flow.post_dominator(self.index)
        while end is not None:
            block = flow.blocks[end]
            if not is_conditional(steps[block[-1]]) or any(steps[each].unit in ("memory", "lds") for each in block):
                break
            if self._sources_of(block[-1]).isdisjoint(flow.reachable(self._starts, end)):
                break
            end = flow.post_dominator(end)
        return end

    def sides_of_branch(self, destinations: Sequence[int]) -> tuple[frozenset[int], frozenset[int]]:
        """The instructions that run from each of the two destinations.

        In the graph, one side may lead into the other through a test of a flag that never lets it. The second side's
        instructions are then removed from the first.
        """
        first, second = (frozenset(self._code.flow.reachable([each], self.end)) for each in destinations)
        if self.loop:
            return first, second
        if destinations[1] in first:
            return first - second, second
        return first, second - first if destinations[0] in second else second

    def sides_of_mask(self) -> tuple[frozenset[int], frozenset[int]]:
        """The instructions of the `if` side, which the mask's lanes run, and those of the `else` side."""
        switch = next(iter(self._dataflow.exec_writes_after(self.index)), None)
        if switch is None or restores_exec(self._dataflow.steps[switch]):
            return self.instructions, frozenset()
        first = frozenset(self._code.flow.reachable(self._starts, switch))
        return first, self.instructions - first

    def weight(self, side: Iterable[int]) -> int:
        """About how much work these instructions do."""
        instructions, accesses = self._code.instructions, self._dataflow.accesses_and_calls
        return sum(
            (_ACCESS_INSTRUCTIONS if index in accesses else 1) * _REPEATS ** instructions[index].loop_depth
            for index in side
        )

    @functools.cached_property
    def polls(self) -> bool:
        """Whether the condition is read from other workgroups: a lock, a flag or a ticket."""
        return any(self._dataflow.steps[index].coherent for index in self.loads)

    @functools.cached_property
    def retries(self) -> bool:
        """Whether this is a compare-and-swap loop that the compiler wrote in place of an atomic that the card lacks."""
        loads = self.loads.intersection(self._code.word_atomics)
        return any("_load_" in self._dataflow.steps[index].name for index in loads)

    @functools.cached_property
    def only_waits(self) -> bool:
        """Whether all its accesses poll, as a spin lock's do. Its iterations then do not count as work."""
        accesses = self.instructions & self._dataflow.accesses
        return self.polls and bool(accesses) and all(self._dataflow.steps[index].coherent for index in accesses)

    @functools.cached_property
    def steers(self) -> bool:
        """Whether it has a branch or a mask of its own, or computes a value that one depends on."""
        return not self.instructions.isdisjoint(self._dataflow.steering)

    @functools.cached_property
    def is_arithmetic(self) -> bool:
        """Whether it has no access, matrix instruction or loop, like a rescaling or the cases of a math function."""
        has_matrix = any(self._dataflow.steps[index].unit == "matrix" for index in self.instructions)
        has_loop = not self.instructions.isdisjoint(self._code.flow.loops)
        return not has_matrix and not has_loop and self.instructions.isdisjoint(self._dataflow.accesses_and_calls)

    @functools.cached_property
    def writes_lds(self) -> bool:
        return any(self._dataflow.steps[index].writes_lds for index in self.instructions)

    @functools.cached_property
    def same_either_way(self) -> frozenset[int]:
        """The registers that it writes, but that end with the same value whichever side runs."""
        return same_on_every_path(self._code, self.instructions, self.index, self.end if self.is_branch else None)

    @functools.cached_property
    def loads(self) -> set[int]:
        """The loads and atomics that the condition comes from."""
        return self.sources & self._dataflow.accesses

    @functools.cached_property
    def comparisons(self) -> set[int]:
        return {index for index in self.sources if "_cmp" in self._dataflow.steps[index].name}
