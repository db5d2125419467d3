"""Finds a register that is used before the wait for its load, and knows which accesses to LDS are still in flight."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.emulator.code import Bits, Block
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.registers import AGPR, VGPR, WAITS, collapse, uniform

# No counter holds more than 63.
_QUEUES, _DEPTH = ("load", "lds", "scalar"), 63
_Queues = tuple[tuple[int, ...], ...]


class _Passage(NamedTuple):
    """The effect of a block on waves that enter it with given operations in flight. `state` numbers what is left.

    `in_flight` has, for each LDS access and barrier, how many executions of each access to LDS are unfinished there.
    """

    state: np.ndarray
    early: list[tuple[int, int, int]]  # the user, the load and the register
    in_flight: Mapping[int, Mapping[int, int]]


class Waits(Observer):
    """What is in flight depends only on a wave's path, so each block is analysed once for each state of the queues."""

    def __init__(self, reporter: Reporter) -> None:
        machine = reporter.machine
        self.reporter, self.steps = reporter, machine.code.steps
        self._numbers: dict[_Queues, int] = machine.code.memo.setdefault("wait states", {((), (), ()): 0})
        self._passages: dict[tuple[int, int], _Passage] = machine.code.memo.setdefault("passages", {})
        self.in_flight: Mapping[int, Mapping[int, int]] = {}

    def block(self, waves: Waves, block: Block) -> None:
        states = waves.registers[WAITS]
        if states.size == 1:
            waves.registers[WAITS] = self._pass(states.item(), block)
        else:
            numbers, which = np.unique(states, return_inverse=True)
            following = np.array([self._pass(number, block).item() for number in numbers.tolist()], np.uint32)
            waves.registers[WAITS] = collapse(following[which].reshape(states.shape))

    def _pass(self, number: int, block: Block) -> np.ndarray:
        if (passage := self._passages.get((number, block.start))) is None:
            passage = self._passages[number, block.start] = self._work_out(list(self._numbers)[number], block)
        for user, load, key in passage.early:
            name = f"a{key - AGPR}" if key >= AGPR else f"v{key - VGPR}" if key >= VGPR else f"s{key}"
            texts = [self.reporter.machine.code.instructions[index].text for index in (user, load)]
            message = (
                f"`{texts[0]}` uses {name} before any wait covers `{texts[1]}` (line {self.reporter.place(load).line})"
            )
            self.reporter.fault("missing-wait", user, message, Doubt.NONE)
        self.in_flight = passage.in_flight
        return passage.state

    def _work_out(self, state: _Queues, block: Block) -> _Passage:
        queues: dict[Any, tuple[int, ...]] = dict(zip(_QUEUES, state, strict=True))
        early, in_flight = [], {}
        pending = self._pending(queues)
        for step in block.steps:
            if step.decoded.waits:
                for name, count in step.decoded.waits:
                    if name in queues and (not count or self._is_in_order(name, queues[name])):
                        queues[name] = queues[name][max(0, len(queues[name]) - count) :]
                pending = self._pending(queues)
            # A later load of the same ordered queue may overwrite a register.
            uses: list[tuple[Bits, str | None]] = [(bits, "") for bits in step.certain(step.reads)]
            uses += [(bits, step.queue) for bits in step.certain(step.writes)]
            for (key, bits), queue in uses if pending else ():
                for load, loaded in pending.get(key, ()):
                    if bits & loaded and (queue != self.steps[load].queue or queue == "scalar"):
                        early.append((step.index, load, key))
            if step.unit == "lds" or step.writes_lds or step.decoded.effect == "barrier":
                in_flight[step.index] = Counter(
                    n for name in ("load", "lds") for n in queues[name] if self._touches_lds(n)
                )
            if step.queue in queues:
                queues[step.queue] = (*queues[step.queue], step.index)[-_DEPTH:]
                for key, bits in step.writes:
                    pending.setdefault(key, []).append((step.index, bits))
        # An operation that writes no register or LDS affects a wait only if one that does is ahead of it.
        for name, flying in queues.items():
            matter = (n for n, index in enumerate(flying) if self.steps[index].writes or self.steps[index].writes_lds)
            queues[name] = flying[next(matter, len(flying)) :]
        return _Passage(uniform(self._numbers.setdefault(tuple(queues.values()), len(self._numbers))), early, in_flight)

    def _touches_lds(self, index: int) -> bool:
        step = self.steps[index]
        return step.writes_lds or (step.unit == "lds" and step.decoded.effect == "load")

    def _is_in_order(self, name: str, queue: tuple[int, ...]) -> bool:
        """Scalar loads finish in any order, and on CDNA so do flat instructions. Only a wait for all covers those."""
        is_cdna = self.reporter.machine.code.architecture.generation == 9
        return name != "scalar" and not (is_cdna and any(self.steps[index].name.startswith("flat_") for index in queue))

    def _pending(self, queues: Mapping[str, tuple[int, ...]]) -> dict[int, list[tuple[int, int]]]:
        pending: dict[int, list[tuple[int, int]]] = {}
        for queue in queues.values():
            for index in queue:
                for key, bits in self.steps[index].writes:
                    pending.setdefault(key, []).append((index, bits))
        return pending
