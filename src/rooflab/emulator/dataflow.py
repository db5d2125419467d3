"""What the code alone shows: which instructions a value comes from, and which run under a narrowed EXEC mask."""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from rooflab.emulator.code import Code
from rooflab.emulator.operands import Step
from rooflab.emulator.waves import ALL_BITS, EXEC, MODE, VGPR
from rooflab.isa.control_flow import Loop
from rooflab.isa.machine_code import is_scratch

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
        self.flow, self.steps = code.flow, code.all_steps()
        self._scratch = {step.index for step in self.steps if is_scratch(code.instructions[step.index])}
        self.accesses = frozenset(step.index for step in self.steps if step.check and step.index not in self._scratch)
        self._writers: dict[int, list[int]] = defaultdict(list)
        for step in self.steps:
            for key in dict(step.writes):
                self._writers[key].append(step.index)

    @classmethod
    def of(cls, code: Code) -> "Dataflow":
        if "dataflow" not in code.memo:
            code.memo["dataflow"] = cls(code)
        return code.memo["dataflow"]

    def uses(self, index: int) -> list[Use]:
        return [(index, key) for key, _ in self.steps[index].reads]

    def address_uses(self, index: int) -> list[Use]:
        return [(index, key) for key in self.steps[index].address]

    def sources(self, uses: Iterable[Use], past_loads: bool = True) -> set[int]:
        """The instructions whose results can reach these uses. `past_loads` includes the addresses of their loads."""
        found, searched, work = set[int](), set[Use](), list(uses)
        unread = {
            "lds": [step.index for step in self.steps if step.writes_lds],
            "scratch": [index for index in self._scratch if not self.steps[index].writes],
        }
        while work:
            index, key = work.pop()
            writers = [] if key in (EXEC, EXEC + 1) else self._reaching(index, key, searched)
            for writer in writers:
                if writer in found:
                    continue
                found.add(writer)
                step = self.steps[writer]
                if past_loads or writer not in self.accesses:
                    work += self.uses(writer)
                if writer in self._scratch:
                    writers += unread.pop("scratch", ())
                elif step.unit == "lds" and not step.crosses_lanes:
                    writers += unread.pop("lds", ())
        return found

    def definitions(self, use: Use) -> list[int]:
        """The instructions that may have written the register last."""
        return self._reaching(*use, set())

    @functools.cached_property
    def addressing(self) -> frozenset[int]:
        """The instructions that the addresses, masks and branches depend on. The others only compute data."""
        if any(step.name == "s_swappc_b64" for step in self.steps):
            return frozenset(range(len(self.steps)))
        steering = {
            step.index
            for step in self.steps
            if writes_exec(step) or re.match("s_(cbranch|set|denorm_mode)|unsupported", step.name)
        }
        uses = [use for index in steering for use in self.uses(index) if use[1] != MODE]
        uses += [use for index in self.accesses for use in self.address_uses(index)]
        return frozenset(steering | self.sources(uses))

    def waits_for_memory(self, loop: Loop) -> bool:
        """Whether a value that the loop loads may decide when it ends."""
        inside = set(self.flow.instructions_of(loop))
        steps = [self.steps[index] for index in inside]
        deciding = [step for step in steps if is_conditional(step) or writes_exec(step)]
        sources = self.sources(use for step in deciding for use in self.uses(step.index))
        return any(self.steps[index].unit in ("memory", "lds") for index in sources & inside)

    def end_of_mask(self, index: int) -> int | None:
        """The instruction that turns the lanes back on which this one turns off. Inner regions are stepped over."""
        return next((each for each in self.exec_writes_after(index) if restores_exec(self.steps[each])), None)

    def exec_writes_after(self, index: int) -> Iterable[int]:
        """Those that every path from this instruction passes, in order."""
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

    def _reaching(self, index: int, key: int, searched: set[Use]) -> list[int]:
        """The writes that can reach this use, but for those that reach the ends of blocks already `searched`."""
        writers, found = self._writers.get(key, []), []
        work = [(self.flow.block_at(index).start, index)]
        while work:
            start, stop = work.pop()
            for position in reversed(range(bisect.bisect_left(writers, start), bisect.bisect_left(writers, stop))):
                found.append(writers[position])
                if self._replaces(writers[position], key, index):
                    break
            else:
                earlier = [each for each in self.flow.before[start] if (each, key) not in searched]
                searched.update((each, key) for each in earlier)
                work += [(each, self.flow.blocks[each].stop) for each in earlier]
        return found

    def _replaces(self, writer: int, key: int, user: int) -> bool:
        """Whether the user can see nothing of what the register held before this write."""
        step = self.steps[writer]
        if step.name == "v_writelane_b32" or sum(bits for each, bits in step.writes if each == key) < ALL_BITS:
            return False
        if key < VGPR or writer not in self._masked:
            return True
        masks = self._writers[EXEC]
        is_same_mask = bisect.bisect(masks, writer) == bisect.bisect(masks, user)
        return is_same_mask and writer < user < self.flow.block_at(writer).stop
