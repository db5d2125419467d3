"""What has changed each buffer, and from that, who wrote one of its elements."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import Allocation
from rooflab.explain.recording import Recorder, Recording, program_of, replay
from rooflab.isa.places import Place, display_path
from rooflab.launch import Launch

KEPT_BYTES, KEPT_LAUNCHES, KEPT_CHANGES = 2**28, 1024, 64


class ViewLayout(NamedTuple):
    """Where a view's elements lie in their buffer. `start` is in bytes, and `strides` count elements."""

    start: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def offset(self, index: Sequence[int]) -> int:
        return self.start + self.itemsize * sum(at * step for at, step in zip(index, self.strides, strict=True))

    def index(self, offset: int) -> tuple[int, ...] | None:  # type: ignore[override]
        """Of the element that holds this byte, if any does."""
        rest, index = (offset - self.start) // self.itemsize, [0] * len(self.shape)
        for axis in sorted(range(len(self.shape)), key=lambda each: -self.strides[each]):
            if self.strides[axis] and rest > 0:
                index[axis] = min(rest // self.strides[axis], self.shape[axis] - 1)
                rest -= index[axis] * self.strides[axis]
        return None if rest or 0 in self.shape else tuple(index)


class LaunchChange(NamedTuple):
    """A launch stored to some of the allocation at this address."""

    recording: Recording
    allocation: int


class OperatorChange(NamedTuple):
    """One of torch's operators, at a `place` in the script, or one of HIP's calls wrote a view.

    If it only copied or converted another, that is its `source`. `non_finite` is a NaN or an infinity among its inputs
    that it may have passed on.
    """

    name: str
    place: Place | None
    layout: ViewLayout
    source: "tuple[Changes, ViewLayout] | None" = None
    non_finite: "Element | None" = None

    def __str__(self) -> str:
        return (
            f"torch's `{self.name}` at {display_path(self.place.file)}:{self.place.line}" if self.place else self.name
        )


Changes = tuple[LaunchChange | OperatorChange, ...]
"""A buffer's latest changes, the oldest first. It starts with the first that a kernel had a part in."""


class Element(NamedTuple):
    """The byte at which it starts in a buffer, at one moment."""

    history: Changes
    offset: int


class Store(NamedTuple):
    """One lane's store or atomic. `final` has the bytes from the element on, as the launch left them."""

    recording: Recording
    allocation: int
    offset: int
    instruction: int
    program: tuple[int, ...]
    wave: int
    lane: int
    is_atomic: bool
    final: bytes = b""

    @property
    def place(self) -> Place:
        return self.recording.code.instructions[self.instruction].place

    @property
    def pointer(self) -> tuple[Pointer, str] | None:
        """The argument through which the kernel reaches the element, and its name there, such as `out[3, 5]`."""
        return element_name(self.recording, self.allocation, self.offset)

    def __str__(self) -> str:
        where = f"{self.recording.program_name(self.program)}, wave {self.wave}, lane {self.lane}"
        verb = "updated by an atomic" if self.is_atomic else "stored"
        return f"last {verb} at {display_path(self.place.file)}:{self.place.line}, by {where} of {self.recording.title}"


def layout_in(allocation: int, pointer: Pointer, nbytes: int) -> ViewLayout:
    """A pointer with no shape reaches to the end of its allocation, which has `nbytes`."""
    start = pointer.address - allocation
    if pointer.shape is None:
        return ViewLayout(start, pointer.itemsize, ((nbytes - start) // pointer.itemsize,), (1,))
    return ViewLayout(start, pointer.itemsize, pointer.shape, pointer.strides)


def subscripted(name: str, index: Sequence[int]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def element_name(recording: Recording, allocation: int, offset: int) -> tuple[Pointer, str] | None:
    for pointer in sorted(recording.pointers_into(allocation), key=lambda each: -each.address):
        if (index := layout_in(allocation, pointer, recording.saved[allocation].nbytes).index(offset)) is not None:
            return pointer, subscripted(pointer.name, index)
    return None


class StoreFinder(Observer):
    """Keeps the `last` store to one byte, and calls `on_store` at each."""

    def __init__(self, change: LaunchChange, offset: int, on_store: Callable[[], object] = lambda: None) -> None:
        self._change, self._offset, self._on_store = change, offset, on_store
        self.last: Store | None = None

    def access(self, waves: Waves, access: Access) -> None:
        if access.kind == "read" or not access.allocation or access.allocation.address != self._change.allocation:
            return
        assert access.offsets is not None
        lanes = (access.offsets <= self._offset) & (self._offset < access.offsets + access.size)
        lanes = lanes if access.active is None else lanes & access.active
        if len(found := np.argwhere(np.broadcast_to(lanes, waves.shape))):
            group, wave, lane = found[-1].tolist()
            self.last = Store(
                *self._change, self._offset, access.instruction, program_of(waves, group), int(waves.waves[wave]), lane,
                access.kind == "atomic",
            )  # fmt: skip
            self._on_store()


def last_store(change: LaunchChange, offset: int) -> Store | None:
    machine, finder = change.recording.machine(), StoreFinder(change, offset)
    replay(machine, [finder])
    [data] = {each.address: each.data for each in machine.slots.values() if each.address == change.allocation}.values()
    assert data is not None
    return finder.last and finder.last._replace(final=data[offset : offset + 8].tobytes())


class Forgotten(Exception):
    """The answer lies in a launch that is no longer kept."""


def writer_of(element: Element) -> Store | OperatorChange | None:
    """None if it has kept the value that it had before any kernel had a part in its buffer."""
    history, offset = element
    for change in reversed(history):
        if isinstance(change, LaunchChange):
            if not change.recording.saved:
                raise Forgotten
            if store := last_store(change, offset):
                return store
        elif (index := change.layout.index(offset)) is not None:
            if change.source is None:
                return change
            return writer_of(Element(change.source[0], change.source[1].offset(index)))
    if len(history) == KEPT_CHANGES:
        raise Forgotten
    return None


class Journal:
    """The latest `recordings` of a run. `owner` gives the object under which an allocation's history is kept.

    A history lasts as long as that object, so it can still be asked about when the run is over.
    """

    histories: ClassVar[weakref.WeakKeyDictionary[Any, Changes]] = weakref.WeakKeyDictionary()

    def __init__(self, owner: Callable[[Allocation], Any] = lambda allocation: allocation) -> None:
        self._owner, self._nbytes = owner, 0
        self.recordings: deque[Recording] = deque()

    def add(self, recorder: Recorder, launch: Launch, kinds: dict[str, str]) -> Recording | None:
        if (recording := recorder.recording(launch, kinds)) is None:
            return None
        for allocation in recorder.saved:
            recording.inputs[allocation.address] = self.histories.get(owner := self._owner(allocation), ())
            if allocation in recorder.stores:
                self.changed(owner, LaunchChange(recording, allocation.address))
        self.recordings.append(recording)
        self._nbytes += recording.nbytes
        while len(self.recordings) > 1 and (self._nbytes > KEPT_BYTES or len(self.recordings) > KEPT_LAUNCHES):
            oldest = self.recordings.popleft()
            self._nbytes -= oldest.nbytes
            oldest.saved, oldest.inputs = {}, {}
        return recording

    def changed(self, owner: Any, change: LaunchChange | OperatorChange, is_whole: bool = False) -> None:
        earlier = () if is_whole else self.histories.get(owner, ())
        self.histories[owner] = (*earlier, change)[-KEPT_CHANGES:]
