"""Gives the GPU to the Python processes that the user's code starts, and notices any process that did not get it.

A child finds `startup/sitecustomize.py` on its path and the parent's settings in its environment. It writes its events
to a file of its own in a folder, which the parent reads at the end.
"""

import contextlib
import multiprocessing.process
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil

from rooflab.frontends.stand_in import StandIn
from rooflab.isa.places import display_path
from rooflab.process import PARENT_VARIABLE
from rooflab.user_code import calling_line
from rooflab.verdict import Entry

_STARTUP = str(Path(__file__).with_name("startup"))
_PLUGIN = "rooflab.frontends.pytest_plugin"
# Tells which call started a process, even where a shell lies between them. It begins with its parent's own.
_STARTED_BY = "ROOFLAB_STARTED_BY"
_GPU_LIBRARIES = ("libtorch", "libtriton", "libamdhip64")
_LOOK_EVERY_S = 0.2  # Less than any of those takes to load and be used.
_start_thread = threading.Thread.start


class _Started(NamedTuple):
    """`status` gives the exit status, or None while it runs. If `is_judged`, the user's code looks at that itself."""

    tag: str
    pid: int
    line: str
    status: Callable[[], int | None]
    is_judged: bool
    is_daemon: bool = False


def events_file(folder: Path) -> Path:
    """This process's own. That it exists shows that the process has the GPU."""
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder / f"{os.environ.get(_STARTED_BY, '')}-{os.getpid()}"


def _variables(environment: Mapping[Any, Any], settings: str) -> dict[str, str]:
    paths = [each for each in os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep) if each]
    return {PARENT_VARIABLE: settings, "PYTHONPATH": os.pathsep.join(dict.fromkeys([_STARTUP, *paths]))}


class Processes:
    """The processes that are started while it is `installed`. `settings` is the text that each gets."""

    def __init__(self, stand_in: StandIn, folder: Path, settings: str) -> None:
        self._stand_in, self._folder, self._settings = stand_in, folder, settings
        self._started: list[_Started] = []
        self._tag = os.environ.get(_STARTED_BY, "")
        self._loaded: dict[int, str] = {}  # The command of each process that has loaded a library for the GPU.
        self._earlier: list[psutil.Process] = []
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def _watch(self) -> None:
        while not self._ended.wait(_LOOK_EVERY_S):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    if child.pid in self._loaded or child in self._earlier:
                        continue
                    if (parent := child.parent()) and child.cmdline() == parent.cmdline():
                        continue  # A forked copy has the GPU already.
                    mapped = Path(f"/proc/{child.pid}/maps").read_bytes()
                    is_ours = PARENT_VARIABLE in child.environ() and not child.environ()[PARENT_VARIABLE]
                    if any(name.encode() in mapped for name in _GPU_LIBRARIES) and not is_ours:
                        self._loaded[child.pid] = shlex.join(child.cmdline())[:200]

    def _starting(self) -> str:
        """The tag of a process that is about to start."""
        with self._stand_in.lock:
            if self._watcher.ident is None:
                self._earlier = psutil.Process().children(recursive=True)
                _start_thread(self._watcher)
        return self._tag + os.urandom(4).hex()

    def _add(self, tag: str, pid: int, status: Callable[[], int | None], is_daemon: bool = False) -> None:
        file, line = calling_line()
        statements = self._stand_in.statements
        is_judged = (
            statements.mention("returncode", "exitcode", "CalledProcessError") or statements.expect_an_exception()
        )
        is_judged |= self._stand_in.expects_failure
        self._started.append(_Started(tag, pid, f"{display_path(file)}:{line}", status, is_judged, is_daemon))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        popen: Any = subprocess.Popen.__init__
        start = multiprocessing.process.BaseProcess.start

        def popen_with_gpu(process: Any, *args: Any, env: Any = None, **options: Any) -> None:
            environment = dict(os.environ if env is None else env)
            if environment.get(PARENT_VARIABLE) == "":  # One of rooflab's own.
                return popen(process, *args, env=env, **options)
            environment |= _variables(environment, self._settings) | {_STARTED_BY: (tag := self._starting())}
            popen(process, *args, env=environment, **options)
            self._add(tag, process.pid, process.poll)

        def start_with_gpu(process: Any) -> None:
            with with_variables({_STARTED_BY: (tag := self._starting())}):
                start(process)
            # `close()` would take the exit status with it, so this asks the object underneath.
            self._add(tag, process.pid, process._popen.poll, process.daemon)

        def system(command: str) -> int:
            status = subprocess.call(command, shell=True)
            return status if os.name == "nt" else -status if status < 0 else status << 8

        plugins = ",".join(dict.fromkeys(filter(None, [*os.environ.get("PYTEST_PLUGINS", "").split(","), _PLUGIN])))
        try:
            with (
                with_variables(_variables(os.environ, self._settings) | {"PYTEST_PLUGINS": plugins}),
                mock.patch.object(subprocess.Popen, "__init__", popen_with_gpu),
                mock.patch.object(multiprocessing.process.BaseProcess, "start", start_with_gpu),
                mock.patch.object(os, "system", system),
            ):
                yield
        finally:
            self._ended.set()

    def files(self) -> list[Path]:
        """Those of the processes that this one has started, and of their children in turn."""
        return [path for path in self._folder.glob(f"{self._tag}*") if not path.name.endswith(f"-{os.getpid()}")]

    def entries(self, at_the_end: bool = True) -> Iterator[Entry]:
        """What there is to say of the processes themselves. Before the end, only of those that are over, and once."""
        files = [path.name.rpartition("-") for path in self._folder.glob("*")]
        tags, pids = {tag for tag, _, _ in files}, {int(pid) for _, _, pid in files}
        for pid, command in list(self._loaded.items()):
            if command and pid not in pids and (at_the_end or not psutil.pid_exists(pid)):
                self._loaded[pid] = ""
                remedy = "start it with this Python, without -I, -E or -S, and leave its PYTHONPATH in place"
                yield Entry("process", "unchecked", f"the process `{command}` did not get the GPU", remedy)
        for child in list(self._started):
            what, status = f"the process that {child.line} started", child.status()
            if status is None and not at_the_end:
                continue
            self._started.remove(child)
            had_gpu = child.tag in tags or child.pid in pids
            if status is None and not child.is_daemon and (had_gpu or _is_python(child.pid)):
                yield Entry("process", "unchecked", f"{what} was still running at the end", "wait for it")
            elif had_gpu and status not in (None, 0, -signal.SIGTERM):
                verdict: Any = "named" if child.is_judged else "failed"
                yield Entry("process", verdict, f"{what} exited with status {status}", is_exit_status=True)


def _is_python(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).exe() == psutil.Process().exe()
    return False


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Only these are put back afterwards: what the user's code sets meanwhile stays."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
