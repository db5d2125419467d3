"""Spreading calls over the cores, in forked copies of this process."""

import contextlib
import gc
import multiprocessing.connection
import os
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from rooflab.process.child import Died, usable_cores
from rooflab.process.guard import kill_tree
from rooflab.process.serving import leave_parent

_MOST_WAITING = 256  # Results that queue behind a slow one may each hold a file open.


class Copies:
    """Calls functions in copies of this process, one on each core, so that they need not pickle and may crash.

    The end of its `with` block waits for them. Where the system cannot fork, each is simply called.
    """

    def __init__(self) -> None:
        self._cores = usable_cores()
        self._running: dict[Any, tuple[int, list[Any]]] = {}
        self._waiting: deque[tuple[list[Any], Callable[[Any], None]]] = deque()

    def submit(self, work: Callable[[], Any] | None, then: Callable[[Any], None]) -> None:
        """`then` is called here, in the order of submission, with what `work` returned or raised, or with `Died`."""
        result: list[Any] = []
        if work is None or not hasattr(os, "fork"):
            result.append(work and work())
        else:
            while len(self._running) >= self._cores or len(self._waiting) >= _MOST_WAITING:
                self.collect(None)
            reads, writes = multiprocessing.Pipe(duplex=False)
            sys.stdout.flush()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Of other threads, whose locks a copy never takes.
                pid = os.fork()
            if pid == 0:
                _work_and_exit(work, writes)
            writes.close()
            self._running[reads] = pid, result
        self._waiting.append((result, then))
        self.collect()

    def collect(self, timeout_s: float | None = 0) -> None:
        """Hand on the results that are ready, after waiting that long for one."""
        ready: Any = multiprocessing.connection.wait(list(self._running), timeout_s) if self._running else ()
        for pipe in ready:
            pid, result = self._running.pop(pipe)
            with pipe, contextlib.suppress(EOFError, OSError):
                result.append(pipe.recv())
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            result.append(Died(str(signal.strsignal(-status)) if status < 0 else f"status {status}"))
        while self._waiting and self._waiting[0][0]:
            result, then = self._waiting.popleft()
            then(result[0])

    def __enter__(self) -> "Copies":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            while self._waiting and kind is None:
                self.collect(None)
        finally:
            for pipe, (pid, _result) in self._running.items():
                kill_tree(pid)
                os.waitpid(pid, 0)
                pipe.close()


def _work_and_exit(work: Callable[[], Any], pipe: Any) -> None:
    try:
        gc.freeze()  # A collection would write to every object of the parent's, and so copy all its pages.
        leave_parent()
        try:
            result = work()
        except Exception as error:
            result = error
        sys.stdout.flush()
        pipe.send(result)
    finally:
        os._exit(1)
