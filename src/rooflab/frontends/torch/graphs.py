"""The stand-in for torch's CUDA graphs: the state of a capture, and the graph that replays what it recorded.

An emulated run hands each piece of work to `capturing()` in place of doing it. A dry run does not: it examines the
work as it is captured, and its graphs stay empty.
"""

import contextlib
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from unittest import mock

import torch

from rooflab.frontends.streams import Clock, Streams, StreamState
from rooflab.frontends.torch.graph_memory import GraphMemory
from rooflab.frontends.torch.overwritten import Overwritten

_MAKE_GRAPHED: Any = torch.cuda.make_graphed_callables
_pools = itertools.count(1)


class _Recorded(NamedTuple):
    """`clock` is that of its stream once it was queued, so it tells which other steps come first."""

    work: Callable[[], object]
    stream: int
    clock: Clock


class Capture:
    """The work that is queued on one stream, and on those that have waited for it, between two calls."""

    def __init__(self, streams: Streams, memory: GraphMemory, overwritten: Overwritten) -> None:
        streams.run([])
        self.memory, self._overwritten = memory, overwritten
        self._streams, self._origin, self._steps = streams, streams.current, list[_Recorded]()
        self._start = self._origin.clock[self._origin.number]

    def takes_current_stream(self) -> bool:
        return self._streams.current.clock.get(self._origin.number, 0) >= self._start

    def add(self, work: Callable[[], object]) -> None:
        self._streams.run([])
        self._steps.append(_Recorded(work, self._streams.current.number, dict(self._streams.current.clock)))

    def end(self) -> None:
        self._streams.run([])  # It also waits for all that the host has, as a backward pass does for its streams.
        is_joined = all(step.clock[step.stream] <= self._origin.clock.get(step.stream, 0) for step in self._steps)
        self._streams.wait_on_host(self._origin.clock)  # What was captured has not run, so nothing can race with it.
        if not is_joined:
            raise RuntimeError("capturing stream has unjoined work: it must wait for each stream that it forked")

    def replay(self) -> None:
        with self.memory.replaying(self._streams, self._overwritten):
            self._run_steps()

    def _run_steps(self) -> None:
        """The current stream stands for the capturing one. Each other gets a new stream, so that branches can race."""
        streams, outer = self._streams, self._streams.current
        start, branches = dict(outer.clock), {self._origin.number: outer}
        done: dict[int, list[tuple[int, Clock]]] = {}  # By captured stream: each step's tick, and the clock after it.
        try:
            for step in self._steps:
                branch = streams.current = branches.setdefault(step.stream, StreamState())
                branch.wait_for(start)
                for stream, ends in done.items():
                    awaited = (clock for tick, clock in reversed(ends) if tick <= step.clock.get(stream, 0))
                    branch.wait_for(next(awaited, {}))
                step.work()
                done.setdefault(step.stream, []).append((step.clock[step.stream], dict(branch.clock)))
        finally:
            streams.current = outer
            for branch in branches.values():
                outer.wait_for(branch.clock)


class _Capturing(threading.local):
    capture: Capture | None = None
    refuses_waits = False


_thread = _Capturing()


def capturing() -> Capture | None:
    """The capture that takes the work which this thread queues now."""
    return _thread.capture if _thread.capture and _thread.capture.takes_current_stream() else None


def refuse_in_capture(what: str) -> None:
    """For a call that waits for the GPU. While a graph is captured, its work has not run."""
    if _thread.capture or _thread.refuses_waits:
        raise RuntimeError(f"operation not permitted when stream is capturing: {what} waits for the GPU")


def refusing_waits() -> contextlib.AbstractContextManager[object]:
    """For work that runs at once here, and that a card would capture."""
    return mock.patch.object(_thread, "refuses_waits", True)


def abandon_capture() -> None:
    _thread.capture = None


def _new_pool() -> tuple[int, int]:
    return 0, next(_pools)


def _make_graphed(*args: Any, pool: Any = None, **options: Any) -> Any:
    """torch's own function, which would ask the runtime for a pool."""
    return _MAKE_GRAPHED(*args, **options, **({} if len(args) > 4 else {"pool": pool or _new_pool()}))


def graph_api(streams: Streams, overwritten: Overwritten) -> dict[str, Any]:
    """The names in `torch.cuda` that deal with graphs."""
    pools: dict[Hashable, weakref.WeakSet[GraphMemory]] = defaultdict(weakref.WeakSet)

    class CUDAGraph:
        def __init__(self, keep_graph: bool = False) -> None:
            self._capture: Capture | None = None
            self._pool = _new_pool()

        def capture_begin(self, pool: Any = None, *args: object, **kwargs: object) -> None:
            if self._capture:
                raise RuntimeError("This CUDAGraph instance already owns a captured graph")
            if _thread.capture:
                raise RuntimeError("operation not permitted when stream is capturing: another capture is under way")
            if streams.current is streams.default:
                raise RuntimeError("CUDA graphs must be captured on a non-default stream")
            self._pool = pool or self._pool
            pools[self._pool].add(memory := GraphMemory(pools[self._pool]))
            _thread.capture = Capture(streams, memory, overwritten)

        def capture_end(self) -> None:
            capture, _thread.capture = _thread.capture, None
            if capture is None:
                raise RuntimeError("capture_end() was called without capture_begin()")
            capture.end()
            self._capture = capture

        def replay(self) -> None:
            if self._capture is None:
                raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
            if outer := capturing():
                outer.add(self._capture.replay)
            else:
                self._capture.replay()

        def reset(self) -> None:
            self._capture = None

        def pool(self) -> tuple[int, int]:
            return self._pool

        def instantiate(self, *args: object) -> None:
            """A graph is always ready to be replayed."""

        register_generator_state = enable_debug_mode = instantiate

    class graph:
        def __init__(self, cuda_graph: CUDAGraph, pool: object = None, stream: Any = None, *_: object, **__: object):
            self.cuda_graph, self._stream = cuda_graph, stream.queue if stream else streams.create()
            self._pool = pool

        def __enter__(self) -> None:
            streams.wait_on_host()
            self._outer, streams.current = streams.current, self._stream
            try:
                self.cuda_graph.capture_begin(self._pool)
            except RuntimeError:
                streams.current = self._outer
                raise

        def __exit__(self, *error: object) -> None:
            try:
                self.cuda_graph.capture_end()
            finally:
                streams.current = self._outer

    return {
        "graph": graph,
        "CUDAGraph": CUDAGraph,
        "graph_pool_handle": _new_pool,
        "make_graphed_callables": _make_graphed,
        "is_current_stream_capturing": lambda: capturing() is not None,
    }
