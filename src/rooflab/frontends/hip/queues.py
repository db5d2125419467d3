"""Streams, events and graphs: when a program's work runs, and what orders it.

Work runs as late as it may: when the host waits for it, or for work that comes after it. So a program that reads or
reuses pinned memory too early goes wrong, as it may on a card. The clocks of `Streams` find the races between kernels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rooflab.frontends.hip.api import ErrorCode, HipError, require
from rooflab.frontends.streams import Clock, Streams, StreamState, join

Task = Callable[[], None]
"""A kernel, a copy or a host function. It reports its uses of memory on the current stream."""


def _nothing() -> None:
    """The task of an event."""


@dataclass(eq=False)
class Node:
    """If it `needs_host`, it reaches pageable memory, which only a waiting program can allow."""

    task: Task
    after: list["Node"]
    needs_host: bool = False


@dataclass(eq=False)
class TaskGraph:
    nodes: list[Node] = field(default_factory=list)
    is_invalidated: bool = False

    def in_order(self) -> "TaskGraph":
        """A copy, in which each node comes after those that it depends on."""
        copies: dict[Node, Node] = {}
        while len(copies) < len(self.nodes):
            ready = [each for each in self.nodes if each not in copies and all(one in copies for one in each.after)]
            require(ready)
            copies |= {each: Node(each.task, [copies[one] for one in each.after], each.needs_host) for each in ready}
        return TaskGraph(list(copies.values()))


@dataclass(eq=False)
class Queued:
    """A task that has not run yet. `waited_for` is what the host had waited for when it was queued."""

    task: Task
    state: StreamState
    after: list["Queued"]
    waited_for: Clock
    clock: Clock = field(default_factory=Clock)  # of its stream, once it has run


@dataclass(eq=False)
class HipStream:
    """One that `is_blocking` takes turns with the null stream. In a capture, its next node follows `last`."""

    state: StreamState
    is_blocking: bool = True
    priority: int = 0
    latest: Queued | None = None
    captured_in: TaskGraph | None = None
    last: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Marker:
    """An event. One that was recorded in a capture stands for the nodes in `last`."""

    is_timed: bool
    is_recorded: bool = False
    latest: Queued | None = None
    captured_in: TaskGraph | None = None
    last: list[Node] = field(default_factory=list)


class WorkQueues:
    def __init__(self, streams: Streams) -> None:
        self._streams, self.null = streams, HipStream(streams.default)
        self.all: list[HipStream] = [self.null]
        self._waiting: dict[Queued, None] = {}  # in the order in which they were queued
        self._waited_for = Clock()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def create(self, is_blocking: bool, priority: int = 0) -> HipStream:
        self.all.append(stream := HipStream(self._streams.create(), is_blocking, priority))
        return stream

    def add(self, stream: HipStream, task: Task, needs_host: bool = False, after: Queued | None = None) -> None:
        if stream.captured_in:
            stream.captured_in.nodes.append(node := Node(task, stream.last, needs_host))
            stream.last = [node]
            return
        earlier = [after, *(each.latest for each in (stream, *self._takes_turns_with(stream)))]
        stream.latest = queued = Queued(task, stream.state, list(filter(None, earlier)), self._waited_for)
        self._waiting[queued] = None
        if needs_host:
            self.run([queued])

    def is_waiting(self, event: Marker) -> bool:
        return event.latest in self._waiting

    def run(self, wanted: Iterable[Queued] | None = None) -> None:
        """That work and all that comes before it, or else everything. That alone orders nothing."""
        work = list(self._waiting if wanted is None else wanted)
        needed = set(work)
        for queued in work:
            work += (earlier := [each for each in dict.fromkeys(queued.after) if each not in needed])
            needed.update(earlier)
        for queued in [each for each in self._waiting if each in needed]:
            del self._waiting[queued]
            for clock in (queued.waited_for, *(each.clock for each in queued.after)):
                queued.state.wait_for(clock)
            self._streams.current, task = queued.state, queued.task
            queued.task, queued.after = _nothing, []
            try:
                task()
            finally:
                queued.clock = dict(queued.state.clock)

    def _takes_turns_with(self, stream: HipStream) -> list[HipStream]:
        return (
            [each for each in self.all if each.is_blocking] if stream is self.null else [self.null] * stream.is_blocking
        )

    def refuse_in_capture(self, streams: Iterable[HipStream]) -> None:
        """A call that waits for these streams cannot be captured, and spoils the capture."""
        graphs = [each.captured_in for each in streams if each.captured_in]
        for graph in graphs:
            graph.is_invalidated = True
        require(not graphs, ErrorCode.StreamCaptureUnsupported)

    def wait_on_host(self, stream: HipStream | None = None) -> None:
        """For one stream, or for the whole device."""
        streams = self.all if stream is None else self._takes_turns_with(stream) if stream is self.null else [stream]
        self.refuse_in_capture(streams)
        self.wait_on_host_for([each.latest for each in streams])

    def wait_on_host_for(self, work: Iterable[Queued | None]) -> None:
        self.run(wanted := list(filter(None, work)))
        self._waited_for = dict(self._waited_for)
        for each in wanted:
            join(self._waited_for, each.clock)
        if not self._waiting:  # Work that was queued before the wait is not ordered by it.
            self._streams.wait_on_host(self._waited_for)

    def record(self, event: Marker, stream: HipStream) -> None:
        if not stream.captured_in:
            self.add(stream, _nothing)
        event.is_recorded, event.captured_in = True, stream.captured_in
        event.latest, event.last = None if stream.captured_in else stream.latest, stream.last

    def wait_for(self, stream: HipStream, event: Marker) -> None:
        if event.captured_in and any(each.captured_in is event.captured_in for each in self.all):
            stream.captured_in, stream.last = event.captured_in, list(dict.fromkeys([*stream.last, *event.last]))
        elif not stream.captured_in:
            self.add(stream, _nothing, after=event.latest)

    def end_capture(self, stream: HipStream) -> TaskGraph:
        if not (graph := stream.captured_in):
            raise HipError(ErrorCode.IllegalState)
        joined = list(stream.last)
        for node in joined:
            joined += [each for each in node.after if each not in joined]
        for each in self.all:
            if each.captured_in is graph:
                each.captured_in, each.last = None, []
        require(not graph.is_invalidated, ErrorCode.StreamCaptureInvalidated)
        require(len(joined) == len(graph.nodes), ErrorCode.StreamCaptureUnjoined)
        return graph

    def launch(self, graph: TaskGraph, stream: HipStream) -> None:
        self.add(stream, lambda: self._run_graph(graph), any(each.needs_host for each in graph.nodes))

    def _run_graph(self, graph: TaskGraph) -> None:
        """Each branch has a stream of its own. A node goes on with that of one before it, if no other node has."""
        outer = self._streams.current
        start, clocks, unused = dict(outer.clock), dict[Node, Clock](), dict[Node | None, StreamState]({None: outer})
        if any(node.after != graph.nodes[number - 1 : number] for number, node in enumerate(graph.nodes)):
            self._streams.are_several = True
        for node in graph.nodes:
            before: list[Node | None] = [*node.after] or [None]
            state = next((unused.pop(each) for each in before if each in unused), None) or StreamState()
            for clock in (start, *(clocks[each] for each in node.after)):
                state.wait_for(clock)
            self._streams.current = unused[node] = state
            node.task()
            clocks[node] = dict(state.clock)
        self._streams.current = outer
        for clock in clocks.values():
            outer.wait_for(clock)
