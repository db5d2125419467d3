"""A kernel's control-flow graph: its basic blocks, its loops, and where the paths from a branch meet again."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

# Every path that ends is taken to lead to this block, so that the graph has one exit.
_EXIT = -1


@dataclass(frozen=True, eq=False)
class Loop:
    """Blocks that form a cycle, by their first instructions. Each iteration begins at `header`.

    `blocks` includes those of inner loops, and `exits` are the blocks outside that it leads to.
    """

    header: int
    blocks: frozenset[int]
    exits: frozenset[int]
    parent: "Loop | None"

    @property
    def depth(self) -> int:
        return 1 + (self.parent.depth if self.parent else 0)


class ControlFlow:
    """Built from the instructions that may follow each instruction. A block is named by its first instruction."""

    def __init__(self, successors: Sequence[tuple[int, ...]]) -> None:
        starts = {0, len(successors)}
        for index, following in enumerate(successors):
            if following != (index + 1,):
                starts |= {index + 1, *following}
        self.blocks = {start: range(start, end) for start, end in itertools.pairwise(sorted(starts))}
        self.after = {start: successors[block[-1]] for start, block in self.blocks.items()}
        self.before: dict[int, list[int]] = {start: [] for start in self.blocks}
        for start, following in self.after.items():
            for each in following:
                self.before[each].append(start)
        self._starts = list(self.blocks)
        self.loops: dict[int, Loop] = {}  # by header
        self._innermost: dict[int, Loop] = {}
        # Each instruction comes after those that lead to it in one iteration, and a loop before what follows it.
        # A header's first instruction stands for the next iteration, so it comes last in its loop.
        self.order: list[int] = []
        self._find_loops(self.blocks.keys(), None)

    def block_at(self, index: int) -> range:
        return self.blocks[self._starts[bisect.bisect_right(self._starts, index) - 1]]

    def loop_at(self, index: int) -> Loop | None:
        """The innermost loop that holds this instruction."""
        return self._innermost.get(self.block_at(index).start)

    def loops_around(self, index: int) -> list[Loop]:
        """All the loops that hold this instruction, the outermost first."""
        loops, loop = [], self.loop_at(index)
        while loop:
            loops.append(loop)
            loop = loop.parent
        return loops[::-1]

    def depth(self, index: int) -> int:
        loop = self.loop_at(index)
        return loop.depth if loop else 0

    def instructions_of(self, loop: Loop) -> Iterator[int]:
        return itertools.chain.from_iterable(self.blocks[start] for start in sorted(loop.blocks))

    def last_branch(self, loop: Loop) -> int:
        """The branch that ends the loop, or if there is none, one that repeats it. It has the loop's source line."""
        leaving = [start for start in loop.blocks if not loop.exits.isdisjoint(self.after[start])]
        repeating = [start for start in self.before[loop.header] if start in loop.blocks]
        both = [start for start in leaving if start in repeating]
        return self.blocks[max(both or leaving or repeating)][-1]

    def post_dominator(self, index: int) -> int | None:
        """The first block on every path from this instruction's block to the kernel's end, if there is one."""
        found = self._post_dominators.get(self.block_at(index).start, _EXIT)
        return None if found == _EXIT else found

    def reachable(self, starts: Iterable[int], stop: int | None) -> set[int]:
        """The instructions that can run from these, before `stop` does."""
        found, work = set[int](), list(starts)
        while work:
            if (first := work.pop()) in found:
                continue
            block = self.block_at(first)
            if stop is not None and first <= stop < block.stop:
                found.update(range(first, stop))
            else:
                found.update(range(first, block.stop))
                work += self.after[block.start]
        return found

    def _find_loops(self, starts: Collection[int], outer: Loop | None) -> None:
        """A loop is a strongly connected component. Without the edges to its header, its inner loops remain."""
        header = outer.header if outer else None

        def following(start: int) -> list[int]:
            return [each for each in self.after[start] if each in starts and each != header]

        for component in components(sorted(starts), following):
            first = min(component)
            if len(component) == 1 and first not in following(first):
                self.order += self.blocks[first][first == header :]
                continue
            entries = [start for start in component if not component.issuperset(self.before[start])]
            exits = {each for start in component for each in self.after[start]} - component
            loop = Loop(min(entries, default=first), component, frozenset(exits), outer)
            self.loops[loop.header] = loop
            self._innermost.update(dict.fromkeys(component, loop))
            self._find_loops(component, loop)
            self.order.append(loop.header)

    @functools.cached_property
    def _post_dominators(self) -> dict[int, int]:
        """By Cooper, Harvey and Kennedy's algorithm on the reversed graph. A block that cannot end has none."""
        ends = [start for start, following in self.after.items() if not following]
        order = _postorder([_EXIT], lambda start: ends if start == _EXIT else self.before[start], set())
        number, nearest = {start: position for position, start in enumerate(order)}, {_EXIT: _EXIT}

        def common(first: int, second: int) -> int:
            while first != second:
                if number[first] < number[second]:
                    first = nearest[first]
                else:
                    second = nearest[second]
            return first

        changed = True
        while changed:
            changed = False
            for start in reversed(order[:-1]):
                found = functools.reduce(common, [each for each in self.after[start] or [_EXIT] if each in nearest])
                changed |= nearest.get(start) != found
                nearest[start] = found
        return nearest


def _postorder(roots: Iterable[int], following: Callable[[int], Sequence[int]], seen: set[int]) -> list[int]:
    """The nodes that the roots lead to and that are not yet `seen`, each after those that it leads to."""
    order: list[int] = []
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(roots))]
    while stack:
        node, rest = stack[-1]
        unseen = next((each for each in rest if each not in seen), None)
        if unseen is not None:
            seen.add(unseen)
            stack.append((unseen, iter(following(unseen))))
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def components(nodes: Sequence[int], following: Callable[[int], Sequence[int]]) -> Iterator[frozenset[int]]:
    """The strongly connected components, each before those that it leads to, by Kosaraju's algorithm."""
    preceding: dict[int, list[int]] = {node: [] for node in nodes}
    for node in nodes:
        for each in following(node):
            preceding[each].append(node)
    seen: set[int] = set()
    for node in reversed(_postorder(nodes, following, set())):
        if node not in seen:
            yield frozenset(_postorder([node], preceding.__getitem__, seen))
