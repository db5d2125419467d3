"""Carries a backend into the processes that the user's code starts, and their events back."""

import atexit
import base64
import contextlib
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rooflab.backends.base import Backend
from rooflab.backends.events import Receiver, Sender
from rooflab.frontends.processes import Processes, events_file
from rooflab.frontends.rocm.home import with_rocm
from rooflab.frontends.stand_in import Event, Progress, Tell
from rooflab.process import PARENT_VARIABLE
from rooflab.process.serving import messages
from rooflab.verdict import Entry

_UNTIL_EXIT = contextlib.ExitStack()


class _Outbox:
    """In the process `owner` events go to `tell`. In any other, such as a forked one, they go to its file."""

    def __init__(self, folder: Path, owner: int | None, tell: Tell) -> None:
        self._folder, self._process, self._tell = folder, owner, tell

    def __call__(self, event: Event) -> None:
        if self._process != os.getpid():
            self._process, self._tell = os.getpid(), self._to_file(events_file(self._folder))
        self._tell(event)

    @staticmethod
    def _to_file(path: Path) -> Tell:
        def write(event: object) -> None:
            if not isinstance(event, Progress):
                with path.open("ab") as file:
                    file.write(pickle.dumps(event))

        path.touch()
        return Sender(write)


class _News:
    """Follows the files of this process's descendants as they grow, to tell a test what its children did."""

    def __init__(self, backend: Backend, processes: Processes) -> None:
        self._backend, self._processes, self._events = backend, processes, list[Event]()
        self._read: dict[Path, tuple[int, Receiver]] = {}

    def __call__(self) -> list[Event]:
        for entry in self._processes.entries(at_the_end=False):
            self._backend.tell(entry)
        for path in self._processes.files():
            offset, receive = self._read.get(path) or (0, Receiver(self._events.append))
            with path.open("rb") as file:
                file.seek(offset)
                for event in messages(file):
                    receive(event)
                    offset = file.tell()
            self._read[path] = offset, receive
        news, self._events[:] = list(self._events), []
        return news


@contextlib.contextmanager
def with_children(backend: Backend) -> Iterator[None]:
    """Within, `backend` is installed, here and in every Python process that is started."""
    folder, tell = Path(tempfile.gettempdir(), f"rooflab-{os.urandom(12).hex()}"), backend.tell
    recipe = folder, type(backend), backend.gpu, replace(backend.settings, probe=None)
    settings = base64.b64encode(pickle.dumps(recipe)).decode()
    backend.tell, owner = _Outbox(folder, os.getpid(), tell), os.getpid()
    processes = Processes(backend, folder, settings)
    backend.news_of_children = _News(backend, processes)
    try:
        with backend.installed(), processes.installed():
            yield
        for entry in processes.entries():
            backend.tell(entry)
    finally:
        if os.getpid() == owner:
            for path in sorted(folder.glob("*"), key=lambda path: path.stat().st_mtime):
                receive = Receiver(tell)
                for event in messages(path.open("rb")):
                    receive(event)
            shutil.rmtree(folder, ignore_errors=True)


def join_parent() -> None:
    """In a child process that has just imported torch or Triton: install the parent's GPU until the process ends."""
    text = os.environ[PARENT_VARIABLE]
    folder, kind, gpu, settings = pickle.loads(base64.b64decode(text))
    backend = kind(gpu, _Outbox(folder, None, print), settings)
    processes = Processes(backend, folder, text)
    backend.news_of_children = _News(backend, processes)
    # They are never taken down: the child's own exit handlers may still launch.
    _UNTIL_EXIT.enter_context(backend.installed())
    _UNTIL_EXIT.enter_context(processes.installed())
    _UNTIL_EXIT.enter_context(with_rocm(gpu))
    backend.tell(Progress("started"))  # This makes its file, by which the parent knows that it has the GPU.

    def leave() -> None:
        backend.settle(getattr(sys, "last_value", None))
        faults = [Entry("process", "unchecked", str(backend.fault))] if backend.fault else []
        for entry in [*faults, *processes.entries()]:
            backend.tell(entry)

    atexit.register(leave)
