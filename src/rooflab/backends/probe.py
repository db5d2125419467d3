"""Reads one wave's registers around the instructions of a source line, while a launch is emulated."""

import functools
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rooflab.emulator.machine import Hooks, Waves
from rooflab.emulator.registers import AGPR, EXEC, M0, VCC, VGPR
from rooflab.explain.expectation import executions_of
from rooflab.explain.recording import Recording
from rooflab.isa.places import Place
from rooflab.launch import Launch

_REGISTER = re.compile(r"(?<![\w.])(?:([vas])(?:(\d+)|\[(\d+):(\d+)\])|(vcc|exec|m0)(_lo|_hi)?)(?!\w)")
_FIRST = {"v": VGPR, "a": AGPR, "s": 0, "vcc": VCC, "exec": EXEC, "m0": M0}


class Operand(NamedTuple):
    """`dwords` is [lane, register], with one lane for scalar registers."""

    name: str
    written: bool
    dwords: np.ndarray


class Snapshot(NamedTuple):
    """What an instruction read, and what it left. `active` has the lanes that were on."""

    index: int  # type: ignore[assignment]
    text: str
    place: Place
    source: str
    active: np.ndarray
    operands: list[Operand]


def _named(text: str) -> Iterator[tuple[str, range]]:
    for match in _REGISTER.finditer(text):
        kind, single, low, high, special, half = match.groups()
        if special:
            first = _FIRST[special] + (half == "_hi")
            yield match[0], range(first, first + (1 if half or special == "m0" else 2))
        else:
            yield match[0], range(_FIRST[kind] + int(single or low), _FIRST[kind] + int(single or high) + 1)


def source_of(launch: Launch, place: Place) -> str:
    return launch.source_lines.get(place) or linecache.getline(*place).strip()


@dataclass
class Probe:
    """Keeps each execution of the chosen instructions by one wave, in the first launch that has any on the line.

    `trips` is how often the source executes that line in the wave's program, where that is known.
    """

    at: int | str
    only: str
    kernel: str | None
    program: tuple[int, ...]
    wave: int
    launch: Launch | None = None
    trips: int | None = None
    executions: list[Snapshot] = field(default_factory=list)
    _is_counted: bool = False

    def count_trips(self, recording: Recording) -> None:
        """It is given each launch once that has ended."""
        if self.executions and not self._is_counted:
            self._is_counted, places = True, {each.place for each in self.executions}
            self.trips = executions_of(recording, (*self.program, 0, 0)[:3], places)

    @property
    def is_restructured(self) -> bool:
        """Whether some instruction ran more or less often than the source's line, as in an unrolled loop."""
        return any(count != self.trips for count in Counter(each.index for each in self.executions).values())

    def in_trip(self, trip: int) -> list[Snapshot]:
        """The compiler unrolls and pipelines loops, so one instruction may serve some iterations and a copy the rest.

        So the executions of each kind of instruction are dealt out in order, in equal shares. Where the number of
        iterations is unknown, it takes each instruction's execution with this number.
        """
        groups = defaultdict(list)
        for number, each in enumerate(self.executions):
            groups[each.text.split()[0] if self.trips else each.index].append(number)
        chosen: list[int] = []
        for numbers in groups.values():
            trips = self.trips or len(numbers)
            chosen += numbers[trip * len(numbers) // trips : -(-(trip + 1) * len(numbers) // trips)]
        return [self.executions[number] for number in sorted(chosen)]

    def on_the_line(self, launch: Launch) -> list[int]:
        places = {each.place for each in launch.instructions} if self.kernel in (None, launch.kernel) else set()
        if isinstance(self.at, str):
            places = {place for place in places if self.at in source_of(launch, place)}
        else:
            places = {place for place in places if place.line == self.at}
        return [index for index, each in enumerate(launch.instructions) if each.place in places]

    def hooks(self, launch: Launch) -> tuple[Hooks, Hooks]:
        """What the emulator is to call before each instruction, and after it."""
        chosen = [index for index in self.on_the_line(launch) if self.only in launch.instructions[index].name]
        chosen = [index for index in chosen if any(_named(launch.instructions[index].text))]
        if self.launch or not chosen:
            return {}, {}
        self.launch, started = launch, dict[int, Snapshot]()

        def before(index: int, waves: Waves) -> None:
            if (where := self._find(waves)) is not None:
                _, text, place, *_ = launch.instructions[index]
                active = np.broadcast_to(True if waves.active is None else waves.active, waves.shape)[where]
                operands = [Operand(name, False, _read(waves, keys, where)) for name, keys in _named(text)]
                started[index] = Snapshot(index, text, place, source_of(launch, place), active, operands)

        def after(index: int, waves: Waves) -> None:
            if (execution := started.pop(index, None)) and (where := self._find(waves)):
                written = {key for key, _ in waves.machine.code.steps[index].writes}
                for number, (name, keys) in enumerate(_named(execution.text)):
                    if keys[0] in written:  # A destination is named before the sources that it overwrites.
                        execution.operands[number] = Operand(name, True, _read(waves, keys, where))
                        written -= set(keys)
                self.executions.append(execution)

        return {n: functools.partial(before, n) for n in chosen}, {n: functools.partial(after, n) for n in chosen}

    def _find(self, waves: Waves) -> tuple[int, int] | None:
        ids = np.transpose(waves.machine.ids(waves.batch.ordinals[waves.groups]))
        groups = np.flatnonzero((ids == (*self.program, 0, 0)[:3]).all(1))
        members = np.flatnonzero(waves.waves == self.wave)
        return (int(groups[0]), int(members[0])) if len(groups) and len(members) else None


def _read(waves: Waves, keys: range, where: tuple[int, int]) -> np.ndarray:
    dwords = np.stack([np.broadcast_to(waves.registers[key], waves.shape)[where] for key in keys], -1)
    return dwords if keys[0] >= VGPR else dwords[:1]
