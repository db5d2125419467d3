"""Finds a ballot or a mask of 64 lanes of which the code uses only the lower 32, while an upper lane is set."""

import functools
import re
from collections.abc import Callable

from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.emulator.code import Block, Code, Step
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.registers import ALL_BITS, EXEC, SCC

# These treat each half of a mask by itself.
_BY_HALVES = re.compile(r"s_(mov|not|and|or|xor|andn2|orn2|and_not1|or_not1|cselect)_b64")


class LaneMasks(Observer):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._machine = reporter, reporter.machine
        self._halved: dict[Block, list[Step]] = self._machine.code.memo.setdefault("halved masks", {})
        self._watched: set[Block] = set()

    def block(self, waves: Waves, block: Block) -> None:
        if block in self._watched:
            return
        self._watched.add(block)
        if block not in self._halved:
            self._halved[block] = [step for step in block.steps if _is_halved(self._machine.code, step)]
        for step in self._halved[block]:
            self._machine.after[step.index] = functools.partial(self._check, step, self._machine.after.get(step.index))

    def _check(self, step: Step, other_hook: Callable[[Waves], None] | None, waves: Waves) -> None:
        if other_hook:
            other_hook(waves)
        upper = step.writes[1][0]
        if waves.registers[upper].any():
            doubt = max(self._reporter.doubt, Doubt.POSSIBLE) if waves.unknown([upper]) else None
            message = "lanes above 31 are set in this mask, but only its lower 32 bits are used"
            self._reporter.fault("lane-mask", step.index, message, doubt)


def _is_halved(code: Code, step: Step) -> bool:
    """Whether it makes a mask, by comparing or from EXEC, of which all the lower half is used and none of the upper."""
    keys = [key for key, _ in step.writes]
    copies_exec = step.name == "s_mov_b64" and [key for key, _ in step.reads] == [EXEC, EXEC + 1]
    if len(keys) != 2 or not (step.name.startswith("v_cmp_") or copies_exec):
        return False
    return not _used_bits(code, step.index, keys[1]) and _used_bits(code, step.index, keys[0]) == ALL_BITS


def _used_bits(code: Code, writer: int, key: int) -> int:
    """The bits of this register that any later instruction may use. It stops at the first that uses them all."""
    work = [(index, key) for index in code.kernel.successors(writer)]
    seen, used = set(work), 0
    for index, held in work:
        step, following = code.step(index), {held}
        reads, written = [each for each, _ in step.reads], [each for each, _ in step.writes if each != SCC]
        if step.name in ("s_swappc_b64", "s_setpc_b64", "unsupported") or held in (EXEC, EXEC + 1):
            return ALL_BITS
        following.difference_update(written)
        if held in reads and _BY_HALVES.fullmatch(step.name):
            following |= {written[held % 2]} if written else set()
            following |= {SCC} if len(written) < len(step.writes) else set()
        else:
            following -= {each for each, _ in step.writes}
            used = functools.reduce(int.__or__, (bits for each, bits in step.reads if each == held), used)
        if used == ALL_BITS:
            break
        work += (
            fresh := [
                (at, each) for at in code.kernel.successors(index) for each in following if (at, each) not in seen
            ]
        )
        seen.update(fresh)
    return used
