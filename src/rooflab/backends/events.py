"""A backend's events on their way to the report: between processes, and into the record of one run."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rooflab.frontends.stand_in import Event, Placeholder, Tell, Withdrawn
from rooflab.hardware import Gpu
from rooflab.isa.launch import Launch
from rooflab.isa.places import Place
from rooflab.verdict import Entry


def launches_to(keep: Callable[[Launch], None], tell: Tell | None = None) -> Tell:
    """Gives `keep` the launches, and `tell` the other events."""
    return lambda event: keep(event) if isinstance(event, Launch) else tell(event) if tell else None


def _identity(launch: Launch) -> Hashable:
    """Launches with the same identity share a row of the report. Known values can change what one does."""
    given = repr((launch.config, launch.arguments, launch.predicted_us, launch.error))
    return launch.kernel, launch.file, launch.code_hash, launch.grid, given, launch.counters is None


class Again(NamedTuple):
    """The launch with this number, counting those that were sent whole, has happened again."""

    number: int


class Sender:
    """Sends each distinct launch whole only once: it holds its machine code, and a test suite makes thousands."""

    def __init__(self, send: Callable[[Event | Again], None]) -> None:
        self._send, self._numbers = send, dict[Hashable, int]()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Launch):
            found = tuple((each.rule, each.severity, each.file, each.line) for each in event.findings)
            key = _identity(event), found, repr(event.unchecked), event.calls
            if key in self._numbers:
                self._send(Again(self._numbers[key]))
                return
            self._numbers[key] = len(self._numbers)
        self._send(event)


class Receiver:
    """The other end of one Sender."""

    def __init__(self, tell: Tell) -> None:
        self._tell, self._launches = tell, list[Launch]()
        self._by_code: dict[Hashable, Launch] = {}

    def __call__(self, event: Event | Again) -> None:
        if isinstance(event, Again):
            event = self._launches[event.number]
        elif isinstance(event, Launch):
            first = self._by_code.setdefault((event.file, event.line, event.assembly), event)
            self._launches.append(event := replace(event, program=first.program, assembly=first.assembly))
        self._tell(event)


@dataclass
class Run:
    """What some code did on one GPU: its distinct launches, and the entries of the account for all else."""

    gpu: Gpu
    placeholders: list[Place] = field(default_factory=list)
    result: object = None
    _launches: dict[Hashable, Launch] = field(default_factory=dict)
    _entries: dict[Hashable, Entry] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return list(self._launches.values())

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def stops(self) -> list[str]:
        """Where and why the script or a test did not reach its end."""
        return [each.text for each in self.entries if is_stop(each)]

    def add(self, event: Event) -> None:
        if isinstance(event, Launch):
            old = self._launches.get(key := _identity(event))
            self._launches[key] = _merged(old, event) if old else event
        elif isinstance(event, Entry):
            self._entries[event.key] = event
        elif isinstance(event, Withdrawn):
            self._entries.pop(event.key, None)
        elif isinstance(event, Placeholder):
            self.placeholders.append(event.place)


def is_stop(entry: Entry) -> bool:
    return entry.kind in ("script", "test") and entry.status in ("failed", "unchecked")


def _merged(old: Launch, new: Launch) -> Launch:
    had = {(each.rule, each.severity, each.file, each.line) for each in old.findings}
    findings = [each for each in new.findings if (each.rule, each.severity, each.file, each.line) not in had]
    unchecked = old.unchecked + tuple(each for each in new.unchecked if each not in old.unchecked)
    merged = replace(old, calls=old.calls + new.calls, unchecked=unchecked)
    return merged.with_findings(findings) if findings else merged
