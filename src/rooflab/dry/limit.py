"""Ends an emulated launch that would take too long, and names the loop that is the cause.

A dry run counts the launch's instructions where it can. Where it cannot, the launch goes on for as long as it makes
progress: a workgroup ends, or an access reaches an address beyond those that it reached before.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from rooflab.checks.reporter import Reporter
from rooflab.checks.stops import NEVER_ENDS
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.stops import Stopped
from rooflab.isa.control_flow import ControlFlow

# The limits on instructions: for a whole launch (tens of minutes to emulate), and for one wave (several minutes).
MOST_INSTRUCTIONS, MOST_IN_A_WAVE = 2e9, 3e7
# The unit of work is a simple instruction on a few waves, which takes about 8 µs. On this many lanes it takes double.
_LANES_A_STEP = 8192
# A launch is counted after the first amount of work, and stopped after the second amount without progress.
COUNT_AFTER, MOST_IDLE_WORK = 200_000, 1_500_000
# A launch is counted before it starts if its waves would execute this many instructions even with no loop.
_COUNT_FIRST_ABOVE = MOST_INSTRUCTIONS / 100


class Length(NamedTuple):
    """A dry run's count of instructions: the `total` of all waves, and those of the `longest` wave.

    Both leave out instructions that run only under a guess; `longest_guessed` includes them. `branch` is the index of a
    branch of the loop that has the most iterations. `matrix_flops` is for all waves, guesses included.
    """

    total: float
    longest: float
    longest_guessed: float
    branch: int
    is_endless: bool = False
    matrix_flops: float = math.inf


class LoopWatch:
    """Tells which of the loops around a block has been running for long."""

    def __init__(self, flow: ControlFlow) -> None:
        self._flow = flow
        self._begun: dict[int, float] = {}  # by header: when its latest iteration began

    def passed(self, block: Block, now: float) -> None:
        if block.start in self._flow.loops:
            self._begun[block.start] = now

    def longest(self, block: Block, since: float) -> int:
        """The last branch of the outermost loop that has repeated after the time `since`, or else the block's start."""
        latest = max(self._begun, key=self._begun.__getitem__, default=block.start)
        loops = self._flow.loops_around(block.start) or self._flow.loops_around(latest)
        repeating = [loop for loop in loops if self._begun.get(loop.header, 0) > since]
        return self._flow.last_branch(repeating[0] if repeating else loops[-1]) if loops else block.start


class Limit(Observer):
    """`count` gives the launch's length, with or without the values in memory, or None if it cannot tell."""

    def __init__(self, reporter: Reporter, count: Callable[[bool], Length | None]) -> None:
        self._reporter, self._machine, self._count = reporter, reporter.machine, count
        self._watch = LoopWatch(self._machine.code.flow)
        self._spent = 0.0
        self._foreseen = 0.0  # the longest wave's instructions, as counted
        # Since the last progress: the instructions, and the work on those beyond what the count foresaw.
        self._instructions, self._unforeseen = 0, 0.0
        self._is_counted = False
        # By instruction and first wave, since waves that took another path may be far behind the rest.
        self._reached: dict[tuple[int, int, int], tuple[int, int]] = {}

    def start(self) -> None:
        machine = self._machine
        if machine.count * machine.setup.waves * len(machine.code.instructions) > _COUNT_FIRST_ABOVE:
            # Memory that the launch has yet to write may hold anything.
            self._judge(self._count(False))

    def block(self, waves: Waves, block: Block) -> None:
        self._spent += (work := block.cost * (1 + waves.size / _LANES_A_STEP))
        self._watch.passed(block, self._spent)
        self._instructions += len(block.steps)
        if self._instructions > 2 * self._foreseen:
            self._unforeseen += work
        if block.control and block.control.name == "s_endpgm":
            self._progress()
        if not self._is_counted and self._spent > COUNT_AFTER:
            self._is_counted = True
            self._judge(self._count(True))
        if self._unforeseen > MOST_IDLE_WORK:
            index = self._watch.longest(block, self._spent - MOST_IDLE_WORK / 2)
            self._stop(index, "this loop was stopped: it ran for a long time without reaching a new address")

    def access(self, waves: Waves, access: Access) -> None:
        assert access.offsets is not None
        first, last = access.offsets.item(0), access.offsets.item(-1)
        key = access.instruction, waves.ordinal, waves.waves.item(0)
        low, high = self._reached.get(key, (first, last - 1))
        if first < low or last > high:
            self._reached[key] = min(low, first), max(high, last)
            self._progress()

    def _progress(self) -> None:
        self._instructions, self._unforeseen = 0, 0.0

    def _judge(self, length: Length | None) -> None:
        if length is None:
            return
        if length.is_endless:
            self._stop(length.branch, NEVER_ENDS)
        for count, most, who in (
            (length.total, MOST_INSTRUCTIONS, "the launch"),
            (length.longest, MOST_IN_A_WAVE, "one wave"),
        ):
            if count > most:
                reason = f"{who} would execute {count:.2g} instructions, too many to emulate (the limit is {most:.0e})"
                self._stop(length.branch, reason)
        self._foreseen = length.longest_guessed if length.longest_guessed <= MOST_IN_A_WAVE else length.longest

    def _stop(self, index: int, reason: str) -> None:
        self._reporter.leave_unchecked(index, "limit", reason)
        raise Stopped
