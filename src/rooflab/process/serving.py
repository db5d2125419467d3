"""The child's side: it runs the jobs that arrive, and sends back what they yield."""

import contextlib
import faulthandler
import os
import pickle
import signal
from collections.abc import Iterator
from typing import IO, Any

from rooflab.errors import RooflabError
from rooflab.process.guard import kill_tree

_to_parent: list[IO[bytes]] = []


def step(doing: str) -> None:
    """Say what is about to run. In a child this restarts the clock, and is what a crash is blamed on."""
    _send("step", doing)


def send(item: object) -> None:
    """In a child, do as if the job had yielded `item`: for a callback, which cannot yield."""
    _send("item", item)


def _send(kind: str, value: object = None) -> None:
    for pipe in _to_parent:
        pipe.write(pickle.dumps((kind, value)))  # One write, which threads cannot interleave.
        pipe.flush()


def leave_parent() -> None:
    """In a copy of a child: what it says is not the original's to its parent."""
    while _to_parent:
        _to_parent.pop().close()


def messages(pipe: IO[bytes]) -> Iterator[Any]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError), pipe:
        while True:
            yield pickle.load(pipe)


def serve() -> None:
    """The child's life: run each job that arrives."""
    from_parent = os.fdopen(os.dup(0), "rb")
    _to_parent.append(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What users' code prints must stay out of the messages.
    faulthandler.enable(all_threads=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(BrokenPipeError):
        _run_jobs(from_parent)
    kill_tree(os.getpid())  # The parent has gone. Ending first would hide our children from the guard.


def _run_jobs(from_parent: IO[bytes]) -> None:
    for message in messages(from_parent):
        job = pickle.loads(message)
        step("starting")
        try:
            for item in job():
                send(item)
        except RooflabError as error:
            _send("refused", error)
        except (Exception, SystemExit) as error:
            _send("raised", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
        else:
            _send("done")
