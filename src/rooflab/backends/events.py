"""A backend's events on their way to the report: between processes, and into the record of one run."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rooflab.checks.rules import Finding
from rooflab.dry.census import Census
from rooflab.frontends.stand_in import Event, FoundIn, JUnitFile, Placeholder, Progress, Tell, Withdrawn
from rooflab.hardware import Gpu
from rooflab.isa.places import Place
from rooflab.launch import DistinctLaunches, Launch, OperatorCall
from rooflab.verdict import Entry


def launches_to(keep: Callable[[Launch], object], tell: Tell | None = None) -> Tell:
    """Gives `keep` the launches, and `tell` the other events."""

    def route(event: Event) -> None:
        if isinstance(event, Launch):
            keep(event)
        elif tell:
            tell(event)

    return route


class Again(NamedTuple):
    """The distinct launch with this number has had more `calls`, and nothing else is new."""

    number: int
    calls: int


class Sender:
    """Sends a launch whole only if something in it is new, since it holds its machine code."""

    def __init__(self, send: Callable[[Event | Again], None]) -> None:
        self._send, self._sent = send, DistinctLaunches()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Launch) and not self._sent.add(event):
            self._send(Again(self._sent.number_of(event), event.calls))
        else:
            self._send(event)


class Receiver:
    """The other end of one Sender."""

    def __init__(self, tell: Tell) -> None:
        self._tell, self._received = tell, DistinctLaunches()
        self._by_code: dict[Hashable, Launch] = {}

    def __call__(self, event: Event | Again) -> None:
        if isinstance(event, Again):
            event = replace(self._received[event.number], calls=event.calls)
        elif isinstance(event, Launch):
            # Launches of one kernel on many sizes share one copy of its code.
            first = self._by_code.setdefault((event.machine_code.name, event.file, event.line, event.assembly), event)
            self._received.add(event := replace(event, machine_code=first.machine_code, assembly=first.assembly))
        self._tell(event)


@dataclass
class Run:
    """What some code did on one GPU: its distinct launches, and the entries of the account for all else.

    A run that `is_only_code` has read kernels which nothing launches.
    """

    gpu: Gpu
    placeholders: list[Place] = field(default_factory=list)
    result: object = None
    is_only_code: bool = False
    launches: DistinctLaunches = field(default_factory=DistinctLaunches)
    operators: Counter[OperatorCall] = field(default_factory=Counter)
    junit_files: set[str] = field(default_factory=set)
    censuses: list[Census] = field(default_factory=list)
    _entries: dict[Hashable, Entry] = field(default_factory=dict)
    _tests: dict[Hashable, set[str]] = field(default_factory=dict)

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def stops(self) -> list[str]:
        """Where and why the script or a test did not reach its end."""
        return [each.text for each in self.entries if is_stop(each)]

    def tests_with(self, launch: Launch, finding: Finding) -> list[str]:
        """The names of pytest's tests in which that launch had that finding."""
        return sorted(self._tests.get(FoundIn.key_of(launch, finding), ()))

    def add(self, event: Event) -> None:
        if isinstance(event, Launch):
            self.launches.add(event)
        elif isinstance(event, OperatorCall):
            self.operators[event] += 1
        elif isinstance(event, Entry):
            self._entries[event.key] = event
        elif isinstance(event, Withdrawn):
            self._entries.pop(event.key, None)
        elif isinstance(event, Placeholder):
            self.placeholders.append(event.place)
        elif isinstance(event, FoundIn):
            self._tests.setdefault(event.key, set()).add(event.test)
        elif isinstance(event, JUnitFile):
            self.junit_files.add(event.path)
        elif isinstance(event, Census):
            self.censuses.append(event)


def telling(run: Run, show: Callable[[str], None]) -> Tell:
    return lambda event: show(event.text) if isinstance(event, Progress) else run.add(event)


def is_stop(entry: Entry) -> bool:
    return entry.kind in ("script", "test") and entry.status in ("failed", "unchecked")
