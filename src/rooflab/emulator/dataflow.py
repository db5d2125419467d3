"""Static analysis: which instructions a value comes from, and which run under a narrowed EXEC mask."""

import bisect
import functools
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable

from rooflab.emulator.code import Code, Step
from rooflab.emulator.registers import ALL_BITS, EXEC, VGPR

# An instruction, and a register that it reads.
Use = tuple[int, int]


def writes_exec(step: Step) -> bool:
    return any(key in (EXEC, EXEC + 1) for key, _ in step.writes)


def restores_exec(step: Step) -> bool:
    """Whether this ends a masked region, by turning the lanes that were left out back on."""
    return step.name.startswith("s_or_b") and writes_exec(step)


def is_conditional(step: Step) -> bool:
    return step.name.startswith("s_cbranch")


class Dataflow:
    """LDS and scratch memory each count as one place: a read of either may come from any write to it."""

    def __init__(self, code: Code) -> None:
        self.flow, self.steps, self._entry = code.flow, code.all_steps(), code.entry
        self._scratch = {step.index for step in self.steps if step.decoded.is_scratch}
        self.accesses = frozenset(step.index for step in self.steps if step.check and step.index not in self._scratch)
        self._has_generic_pointers = code.has_generic_pointers
        self._lds_writes = [step.index for step in self.steps if step.writes_lds]
        self._scratch_writes = [index for index in sorted(self._scratch) if not self.steps[index].writes]
        self._reached: dict[tuple[int, int], frozenset[int]] = {}
        self._writers: dict[int, list[int]] = defaultdict(list)
        for step in self.steps:
            for key in dict(step.writes):
                self._writers[key].append(step.index)

    @classmethod
    def of(cls, code: Code) -> "Dataflow":
        if "dataflow" not in code.memo:
            code.memo["dataflow"] = cls(code)
        return code.memo["dataflow"]

    @functools.cached_property
    def accesses_and_calls(self) -> frozenset[int]:
        """The instructions that may lead to an access. Calls count if any called function makes one."""
        if self.accesses <= self.flow.reachable([self._entry], None):
            return self.accesses
        return self.accesses.union(step.index for step in self.steps if step.name == "s_swappc_b64")

    def uses(self, index: int) -> list[Use]:
        return [(index, key) for key, _ in self.steps[index].reads]

    def address_uses(self, index: int) -> list[Use]:
        return [(index, key) for key in self.steps[index].address]

    def sources(self, uses: Iterable[Use], past_loads: bool = True, most: float = math.inf) -> set[int]:
        """The instructions whose results can reach these uses, or about the `most` nearest of them.

        `past_loads` includes those that the addresses of their loads come from.
        """
        found, work = set[int](), deque(uses)
        unread = {"lds": self._lds_writes, "scratch": self._scratch_writes}
        while work and len(found) < most:
            writers = list(self.definitions(work.popleft()) - found)
            for writer in writers:
                found.add(writer)
                if past_loads or writer not in self.accesses:
                    work += self.uses(writer)
                if writer in self._scratch:
                    writers += unread.pop("scratch", ())
                elif self.steps[writer].unit == "lds" and not self.steps[writer].crosses_lanes:
                    writers += unread.pop("lds", ())
        return found

    def definitions(self, use: Use) -> frozenset[int]:
        """The instructions that may have written the register last. EXEC is taken as given."""
        index, key = use
        if key in (EXEC, EXEC + 1):
            return frozenset()
        start = self.flow.block_at(index).start
        inside, is_replaced = self._last_writes(key, start, index, index)
        return frozenset(inside) if is_replaced else self._reaching(start, key).union(inside)

    def may_be_initial(self, use: Use) -> bool:
        """Whether a register may still hold the value that the wave started with."""
        index, key = use
        work = [(self.flow.block_at(index).start, index)]
        seen = set(work)
        for start, stop in work:
            if not self._last_writes(key, start, stop, None)[1]:
                if not self.flow.before[start]:
                    return True
                work += (fresh := {(each, self.flow.blocks[each].stop) for each in self.flow.before[start]} - seen)
                seen |= fresh
        return False

    @functools.cached_property
    def steering(self) -> frozenset[int]:
        """The branches and the writes of EXEC, with the instructions that they depend on."""
        if self._has_generic_pointers or any(step.name == "s_swappc_b64" for step in self.steps):
            return frozenset(range(len(self.steps)))
        pattern = re.compile("s_(cbranch_(scc|vcc|vskip)|set|denorm_mode)|unsupported")
        wanted = [step.index for step in self.steps if writes_exec(step) or pattern.match(step.name)]
        return frozenset(self.sources(use for index in wanted for use in self.uses(index)).union(wanted))

    @functools.cached_property
    def addressing(self) -> frozenset[int]:
        """The instructions that the addresses, masks and branches depend on. The others only compute data."""
        return self.steering | self.sources(use for index in sorted(self.accesses) for use in self.address_uses(index))

    def polls(self, index: int) -> bool:
        """Whether a value that is loaded in the loops around this instruction may end them. True if it is in none."""
        if not (loops := self.flow.loops_around(index)):
            return True
        inside = set(self.flow.instructions_of(loops[0]))
        steps = [self.steps[each] for each in inside]
        deciding = [step for step in steps if is_conditional(step) or writes_exec(step)]
        sources = self.sources(use for step in deciding for use in self.uses(step.index))
        return any(self.steps[each].unit in ("memory", "lds") for each in sources & inside)

    def end_of_mask(self, index: int) -> int | None:
        """The instruction that turns the lanes back on which this one turns off. Inner regions are stepped over."""
        return next((each for each in self.exec_writes_after(index) if restores_exec(self.steps[each])), None)

    def exec_writes_after(self, index: int) -> Iterable[int]:
        """The writes of EXEC that every path from this instruction passes, in order."""
        writers, first = self._writers[EXEC], index + 1
        block = self.flow.block_at(index)
        while True:
            yield from writers[bisect.bisect_left(writers, first) : bisect.bisect_left(writers, block.stop)]
            if (following := self.flow.post_dominator(block.start)) is None:
                return
            first, block = following, self.flow.blocks[following]

    @functools.cached_property
    def _masked(self) -> set[int]:
        """The instructions that may run with some lanes off."""
        masked: set[int] = set()
        for index in self._writers[EXEC]:
            if index not in masked and not restores_exec(self.steps[index]):
                masked |= self.flow.reachable([index], self.end_of_mask(index))
        return masked

    def _last_writes(self, key: int, start: int, stop: int, user: int | None) -> tuple[list[int], bool]:
        """The writes of a register from `start` to `stop` that stay visible, and whether they hide earlier ones."""
        writers, found = self._writers.get(key, []), []
        for position in reversed(range(bisect.bisect_left(writers, start), bisect.bisect_left(writers, stop))):
            found.append(writers[position])
            if self._replaces(writers[position], key, user):
                return found, True
        return found, False

    def _reaching(self, start: int, key: int) -> frozenset[int]:
        """The writes of a register that can reach the start of this block. Earlier results shorten the search."""
        if len(self._writers.get(key, ())) < 2:
            return frozenset(self._writers.get(key, ()))
        found, searched, work = set[int](), set[int](), [start]
        while work:
            if (known := self._reached.get((block := work.pop(), key))) is not None:
                found |= known
                continue
            for earlier in self.flow.before[block]:
                if earlier not in searched:
                    searched.add(earlier)
                    writes, is_replaced = self._last_writes(key, earlier, self.flow.blocks[earlier].stop, None)
                    found.update(writes)
                    work += [] if is_replaced else [earlier]
        return self._reached.setdefault((start, key), frozenset(found))

    def _replaces(self, writer: int, key: int, user: int | None) -> bool:
        """Whether this write hides what the register held before, from a `user` in its block or from other blocks."""
        step = self.steps[writer]
        if step.name == "v_writelane_b32" or sum(bits for each, bits in step.writes if each == key) < ALL_BITS:
            return False
        if key < VGPR or writer not in self._masked:
            return True
        masks = self._writers[EXEC]
        return user is not None and bisect.bisect(masks, writer) == bisect.bisect(masks, user)
