"""Streams and events, and the races between work on two streams that nothing orders.

Each stream has a vector clock: for every stream, how much of its work is known to come first. An event carries a clock
to another stream, and a wait on the host carries it to all the work that is queued afterwards.
"""

import functools
import itertools
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rooflab.checks.footprint import Footprint
from rooflab.checks.rules import Fault
from rooflab.emulator.accesses import VERBS
from rooflab.emulator.memory import Allocation
from rooflab.isa.places import Place
from rooflab.launch import Launch

Clock = dict[int, int]
# Of each stream's uses of one allocation, this many of the latest are kept as they are. The others are packed.
_UNPACKED_USES = 32


def join(clock: Clock, other: Clock) -> None:
    clock.update({stream: tick for stream, tick in other.items() if tick > clock.get(stream, 0)})


class StreamState:
    """One stream."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number, self.clock = next(self._numbers), Clock()

    def wait_for(self, clock: Clock) -> None:
        join(self.clock, clock)


class KernelUse(NamedTuple):
    """What a launch did to the memory of this `name`."""

    launch: Launch
    name: str
    kind: str
    place: Place


class MemoryUse(NamedTuple):
    """`touched` gives a flag for each byte of the allocation. A `user` that is no kernel is given by its name.

    Two uses with the same `shape`, if they have one, touch the same bytes.
    """

    writes: bool
    touched: Callable[[], np.ndarray]
    user: KernelUse | str
    shape: Hashable = None


def _unpacked(packed: bytes, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(zlib.decompress(packed), np.uint8), count=count).view(bool)


class _Uses:
    """One stream's uses of one allocation, each with its tick. One is dropped only for a later one just like it."""

    def __init__(self) -> None:
        self.latest: deque[tuple[int, MemoryUse]] = deque()
        self._older: dict[Hashable, tuple[int, MemoryUse]] = {}

    def add(self, tick: int, use: MemoryUse) -> None:
        self.latest.append((tick, use))
        if len(self.latest) > _UNPACKED_USES:
            tick, use = self.latest.popleft()
            if use.shape is None:
                packed = zlib.compress(np.packbits(touched := use.touched()).tobytes(), 1)
                use = use._replace(touched=functools.partial(_unpacked, packed, len(touched)), shape=packed)
            key = use.shape, use.writes, use.user.kind if isinstance(use.user, KernelUse) else None
            self._older.pop(key, None)
            self._older[key] = tick, use

    def after(self, tick: int) -> Iterator[MemoryUse]:
        newest_first = itertools.chain(reversed(self.latest), reversed(self._older.values()))
        return (use for _, use in itertools.takewhile(lambda each: each[0] > tick, newest_first))


def uses_of(launch: Launch, footprint: Footprint) -> Iterator[tuple[Allocation, MemoryUse]]:
    """Memory that no argument points to is a variable of the kernel's image."""
    for (allocation, kind), (place, pointer, touched) in footprint.touched.items():
        user = KernelUse(launch, pointer.name if pointer else "a variable", kind, place)
        yield allocation, MemoryUse(kind != "read", touched.view, user)


class Streams:
    """`on_race` gets the later and the earlier of two uses that conflict. Reads matter once there `are_several`.

    From then on, `on_run` gets each use too, with its allocation.
    """

    def __init__(self, on_race: Callable[[MemoryUse, MemoryUse], None] = lambda later, earlier: None) -> None:
        self.default, self.are_several, self._on_race = StreamState(), False, on_race
        self._thread, self._host, self._queued = threading.local(), Clock(), Clock()
        self._uses: weakref.WeakKeyDictionary[Any, dict[int, _Uses]] = weakref.WeakKeyDictionary()
        self.on_run: Callable[[Any, MemoryUse], None] = lambda allocation, use: None

    @property
    def current(self) -> StreamState:
        return getattr(self._thread, "current", self.default)

    @current.setter
    def current(self, stream: StreamState) -> None:
        self._thread.current = stream

    def create(self) -> StreamState:
        self.are_several = True
        return StreamState()

    def wait_on_host(self, clock: Clock | None = None) -> None:
        """For the work of that clock, or else for the whole device."""
        join(self._host, self._queued if clock is None else clock)

    def comes_after(self, stream: StreamState, clock: Clock) -> bool:
        """Whether the stream's next work waits for all the work of that clock."""
        return all(tick <= max(stream.clock.get(each, 0), self._host.get(each, 0)) for each, tick in clock.items())

    def unfinished(self, allocation: Any, use: MemoryUse) -> MemoryUse | None:
        """Work that the host has not waited for, and that conflicts with this use of the host's own."""
        for number, earlier in self._uses.get(allocation, {}).items():
            for other in earlier.after(self._host.get(number, 0)):
                if (use.writes or other.writes) and _overlap(use.touched(), other.touched()):
                    return other
        return None

    def run(self, uses: list[tuple[Any, MemoryUse]]) -> None:
        """Queues one piece of work on the current stream. Each use comes with its allocation."""
        stream = self.current
        stream.wait_for(self._host)
        stream.clock[stream.number] = self._queued[stream.number] = tick = stream.clock.get(stream.number, 0) + 1
        for allocation, use in uses:
            # What the host has waited for comes before everything that follows.
            by_stream = self._uses[allocation] = {
                number: earlier
                for number, earlier in self._uses.get(allocation, {}).items()
                if earlier.latest[-1][0] > self._host.get(number, 0)
            }
            for number, earlier in by_stream.items():
                for other in earlier.after(stream.clock.get(number, 0)):
                    if (use.writes or other.writes) and _overlap(use.touched(), other.touched()):
                        self._on_race(use, other)
            by_stream.setdefault(stream.number, _Uses()).add(tick, use)
            if self.are_several:
                self.on_run(allocation, use)


def reporting_races(keep: Callable[[Launch], None], how_to_wait: str) -> Callable[[MemoryUse, MemoryUse], None]:
    """`keep` gets the record of a launch that is found to race, perhaps long after it ran.

    A race in which no kernel has a part is left alone.
    """

    def report(later: MemoryUse, earlier: MemoryUse) -> None:
        ours, other = (later, earlier) if isinstance(later.user, KernelUse) else (earlier, later)
        if not isinstance(ours.user, KernelUse):
            return
        launch, name, kind, place = ours.user
        if isinstance(other.user, KernelUse):
            if kind == other.user.kind == "atomic":
                return
            who = f"{other.user.launch.kernel} {VERBS[other.user.kind]}"
        else:
            who = f"{other.user} {'writes' if other.writes else 'reads'}"
        message = f"it {VERBS[kind]} `{name}`, which {who} on another stream, with no event or wait between them"
        cost, fix = (
            "the result depends on which stream gets there first",
            f"make the later stream wait, with {how_to_wait}",
        )
        keep(replace(launch, calls=0).with_fault(Fault("race", place, message, cost, fix)))

    return report


def _overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """The allocation may have been resized between the two."""
    return bool((first[: len(second)] & second[: len(first)]).any())
