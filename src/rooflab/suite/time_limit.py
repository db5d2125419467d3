"""Ends a test that takes too long, by raising an exception in it."""

import _thread
import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

# pytest-timeout has the alarm signal. Windows has no spare one.
_SIGNAL = getattr(signal, "SIGUSR2", signal.SIGTERM)
_RETRY_S, _GRACE_S = 0.05, 10.0
# An exception in the middle of these would lose an event, or leave a patch or one of torch's modes half applied.
_FRAGILE = ("contextlib", "unittest.mock", "torch.utils._python_dispatch", "torch.overrides", __name__)
_SENDING = ("rooflab.backends.events", "rooflab.backends.children")
_FRAGILE_DEPTH = 3


class OutOfTime(BaseException):
    """Not an Exception, so that no fallback takes it for a fault of the kernel's."""


def _is_safe(frame: FrameType | None) -> bool:
    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    is_sending = any(name in _SENDING for name in modules)
    return not is_sending and not any(name in _FRAGILE for name in modules[:_FRAGILE_DEPTH])


def _interrupt(thread: int) -> None:
    if hasattr(signal, "pthread_kill"):  # A real signal also ends a sleep, or a wait for a child.
        signal.pthread_kill(thread, _SIGNAL)
    else:
        _thread.interrupt_main(_SIGNAL)


class TimeLimit:
    """`was_reached` stays set even if the test catches the exception, until the next `applied` block."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.was_reached = seconds, False
        self._lifted, self._lock = threading.Event(), threading.Lock()

    def lift(self) -> None:
        """For the rest of the block, as when a debugger starts."""
        with self._lock:
            self._lifted.set()

    def _watch(self, lifted: threading.Event, thread: int) -> None:
        wait_s = self.seconds
        while not lifted.wait(wait_s):
            with self._lock:
                if not lifted.is_set():
                    _interrupt(thread)
            lifted.wait(_RETRY_S)
            wait_s = _GRACE_S if self.was_reached else 0

    def _expire(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if not self._lifted.is_set() and _is_safe(frame):
            self.was_reached = True
            raise OutOfTime(f"the test was still running after {self.seconds:g} s")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Python gives signals only to the main thread, so a test in another has no limit."""
        self.was_reached, self._lifted = False, threading.Event()
        if not self.seconds or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(_SIGNAL, self._expire)
        # Not a `threading.Thread`, which would get the GPU and count as one of the test's own.
        _thread.start_new_thread(self._watch, (self._lifted, threading.get_ident()))
        try:
            yield
        finally:
            self.lift()
            signal.signal(_SIGNAL, before)
