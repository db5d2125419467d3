"""Progress of long work, on standard error so that `--json` output stays clean."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

_QUIET_S = 3.0
_LONGEST_SILENCE_S = 30.0


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def progress(message: str) -> None:
    """Say what is under way. Silent in a notebook, where the line would stay in the published page."""
    if not _in_notebook():
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """A function that says what is under way. The latest is shown every few seconds, so short work shows nothing."""
    latest, finished, start = [""], threading.Event(), time.monotonic()

    def show(terminal: int) -> None:
        while not finished.wait(min(_LONGEST_SILENCE_S, max(_QUIET_S, (time.monotonic() - start) / 4))):
            if latest[0] and not _in_notebook():
                os.write(terminal, f"[{time.monotonic() - start:.0f} s] {latest[0]}\n".encode())

    # Its own descriptor, because standard error is diverted while the compiler runs.
    thread = threading.Thread(target=show, args=(terminal := os.dup(2),), daemon=True)
    thread.start()
    try:
        yield lambda text: latest.__setitem__(0, text)
    finally:
        finished.set()
        thread.join()
        os.close(terminal)
