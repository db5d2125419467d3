"""The card that one process of a HIP program sees. The functions in `calls/` work on it."""

import itertools
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rooflab.emulator.machine import Observer
from rooflab.examine import Mode
from rooflab.frontends.hip.api import Dim3, ErrorCode, require
from rooflab.frontends.hip.buffers import Buffer, Buffers, SharedFile, Span
from rooflab.frontends.hip.host import Host
from rooflab.frontends.hip.modules import Symbol
from rooflab.frontends.hip.properties import memory_bytes
from rooflab.frontends.hip.queues import HipStream, WorkQueues
from rooflab.frontends.hip.shared_variables import SharedVariables
from rooflab.frontends.hip.unwritten import MarksInCopies
from rooflab.frontends.stand_in import Tell
from rooflab.frontends.streams import Streams, reporting_races
from rooflab.hardware import Gpu
from rooflab.launch import Launch
from rooflab.verdict import Entry

_Handled = TypeVar("_Handled")
_LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_STACK_LIMIT, _HEAP_LIMIT = 0, 2
# Handles look like pointers, which nothing has.
_FIRST_HANDLE = 0x7_0000_0000


class Witness:
    """Sees a program's launches and copies, to explain a failure later."""

    def observers(self, number: int) -> list[Observer]:
        """For the emulated launch that is about to start, whose seed is `number`."""
        return []

    def launched(self, launch: Launch, on_host: list[Buffer]) -> None:
        """It has ended. The host can read these buffers with no copy."""

    def copied(self, target: Span, source: Span | None) -> None:
        """With no `source`, the target is filled."""


class Session(NamedTuple):
    """What the processes of one run share. `compiler` is what reports say made the code."""

    gpu: Gpu
    tell: Tell
    compiler: str
    mode: Mode
    witness: Witness = Witness()
    shared_variables: SharedVariables = SharedVariables()


class Ended(Exception):
    """The run cannot go on, as after a failed assertion on a card. The account already says why."""


@dataclass
class HostThread:
    """`configurations` has what `<<<...>>>` has pushed: the grid, the block, the bytes of LDS and the stream."""

    last_error: int = 0
    configurations: list[tuple[Dim3, Dim3, int, int]] = field(default_factory=list)
    stream: HipStream | None = None


class Runtime:
    """`symbols` has the registered kernels and variables, by the address that stands for each on the host.

    It `has_guessed` once a dry run has given the program memory whose values it does not know, and it
    `shares_results` if that took no copy. It `has_served_all` until it meets something that it lacks.
    """

    def __init__(self, session: Session, host: Host, file: SharedFile) -> None:
        self.session, self.gpu, self.tell, self.host = session, session.gpu, session.tell, host
        self.buffers = Buffers(host, file, memory_bytes(self.gpu), session.mode.dry)
        self.streams = Streams(reporting_races(self.tell, "`hipEventRecord` and `hipStreamWaitEvent`"))
        self.marks = MarksInCopies(self.buffers.memory.origins, self.tell)
        self.queues = WorkQueues(self.streams)
        self.symbols: dict[int, Symbol] = {}
        self.threads: dict[int, HostThread] = defaultdict(HostThread)
        self.thread, self.launches, self.launched, self.has_guessed = HostThread(), 0, set[Symbol](), False
        self.has_served_all, self.shares_results, self.launched_after_a_guess = True, False, set[Symbol]()
        self.limits = {_STACK_LIMIT: 2**10, _HEAP_LIMIT: 2**23}
        self._handles: dict[int, Any] = {}
        self._numbers, self._told = itertools.count(_FIRST_HANDLE, 16), set[Entry]()

    def tell_once(self, entry: Entry) -> None:
        self.has_served_all &= entry.status != "unchecked"
        if entry not in self._told:
            self._told.add(entry)
            self.tell(entry)

    def copied(self, target: Span, source: Span | None) -> None:
        """Before a copy, or with no `source` a fill."""
        self.marks.copied(target, source)
        self.session.witness.copied(target, source)

    def kernels(self) -> set[str]:
        """Those of the modules from which some were launched."""
        return {name for module in {each.module for each in self.launched} for name in module.code}

    def give(self, address: int, layout: str, *values: Any) -> None:
        """Writes a call's result, through a pointer that must not be null."""
        require(address)
        self.host.write(address, struct.pack(layout, *values))

    def handle_for(self, thing: object) -> int:
        self._handles[handle := next(self._numbers)] = thing
        return handle

    def find(self, handle: int, kind: type[_Handled], missing: ErrorCode = ErrorCode.InvalidHandle) -> _Handled:
        require(isinstance(self._handles.get(handle), kind), missing)
        return self._handles[handle]

    def destroy(self, handle: int, kind: type[_Handled], missing: ErrorCode = ErrorCode.InvalidHandle) -> _Handled:
        self.find(handle, kind, missing)
        return self._handles.pop(handle)

    def stream(self, handle: int) -> HipStream:
        if handle == PER_THREAD_STREAM:
            self.thread.stream = self.thread.stream or self.queues.create(is_blocking=True)
            return self.thread.stream
        return (
            self.queues.null if handle <= _LEGACY_STREAM else self.find(handle, HipStream, ErrorCode.ContextIsDestroyed)
        )
