"""Gives the GPU to the threads that the user's code starts. torch keeps its modes for each thread apart."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import thread as pools
from typing import Any
from unittest import mock

from rooflab.frontends.stand_in import StandIn, ending
from rooflab.frontends.unraised import noticing_unread_tasks
from rooflab.verdict import Entry

_GRACE_S = 1.0  # A thread that has handed its result over needs a moment to end.


def _is_at_work(thread: threading.Thread) -> bool:
    """Python abandons a daemon at its exit, on a card too. A pool's idle worker waits in its outermost function."""
    frame = sys._current_frames().get(thread.ident or 0)
    return thread.is_alive() and not thread.daemon and bool(frame and frame.f_code is not pools._worker.__code__)


@contextlib.contextmanager
def in_every_thread(stand_in: StandIn, modes: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Within, each new thread runs under `modes()`, and one that raises or outlives the block gets an entry."""
    start, started = threading.Thread.start, list[threading.Thread]()

    def start_with_gpu(thread: threading.Thread) -> None:
        run = thread.run

        def run_with_gpu() -> None:
            try:
                with modes():
                    run()
            except Exception as error:
                stand_in.tell(ending("thread", error, "in a thread"))
                raise

        thread.run = run_with_gpu  # type: ignore[method-assign]
        started.append(thread)
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_with_gpu), noticing_unread_tasks(stand_in):
        yield
        deadline = time.monotonic() + _GRACE_S
        while any(map(_is_at_work, started)) and time.monotonic() < deadline:
            time.sleep(0.01)
    for thread in filter(_is_at_work, started):
        stand_in.tell(Entry("thread", "unchecked", f"{thread.name} was still running at the end", "join it"))
