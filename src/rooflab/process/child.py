"""A Python child process that streams its results, and is timed out step by step."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import psutil

from rooflab.errors import RooflabError
from rooflab.process.guard import PACKAGE, guarded, kill_tree, python_command
from rooflab.process.memory import free_memory
from rooflab.process.serving import leave_parent, messages, serve, step
from rooflab.progress import progress

TIMEOUT_S = 120.0
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
Job = Callable[[], Iterator[Any]]
"""A generator function with its arguments bound, as `functools.partial` gives it, so that it pickles."""

_CORES_VARIABLE = "ROOFLAB_CORES"
_START_S = 300.0  # Importing torch from a cold network disk is no hang.
_LIBRARIES = ("-packages", sysconfig.get_path("stdlib"), PACKAGE)


class Died(Exception):
    """The child crashed, hung or raised. `reason` says which, and `during` names the step that it was in."""

    def __init__(self, reason: str, during: str = "", fatal: bool = True, hung: bool = False) -> None:
        super().__init__(f"{during}: {reason}" if during else reason)
        self.reason, self.during = reason, during
        self.fatal = fatal  # False if the job only raised, and the process lives.
        self.hung = hung


@contextlib.contextmanager
def _forked() -> Iterator[SimpleNamespace]:
    """A copy of this process that serves jobs. It stays in our process group, so our own guard covers it."""
    (reads, stdin), (stdout, writes), (stderr, prints) = os.pipe(), os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            leave_parent()
            for number, end in enumerate((reads, writes, prints)):
                os.dup2(end, number)
            serve()
        finally:
            os._exit(1)
    for end in (reads, writes, prints):
        os.close(end)
    wait = psutil.Process(pid).wait
    try:
        pipes = {"stdin": os.fdopen(stdin, "wb"), "stdout": os.fdopen(stdout, "rb"), "stderr": os.fdopen(stderr, "rb")}
        yield SimpleNamespace(pid=pid, wait=wait, **pipes)
    finally:
        kill_tree(pid)
        wait()


def check_timeout(timeout_s: float | None) -> None:
    if timeout_s is not None and not 0 < timeout_s <= 1e6:
        raise RooflabError(f"the timeout must be above 0 and at most a million seconds, not {timeout_s}")


class Child:
    """One child process, as a context manager. `timeout_s` bounds each step of a job, not the whole of it.

    `echo` gets each line that it prints. With `copy` it starts with all that this process has imported, where the
    system can fork: that is for a process that is itself a child, and has no thread and no GPU in use. It inherits the
    `descriptors` under the same numbers.
    """

    def __init__(
        self,
        timeout_s: float | None = TIMEOUT_S,
        variables: Mapping[str, str] | None = None,
        echo: Callable[[str], object] = progress,
        copy: bool = False,
        scratch: Sequence[str] = (),
        descriptors: Sequence[int] = (),
    ) -> None:
        check_timeout(timeout_s)
        self._timeout_s, self._inbox, self._crashed_at = timeout_s, queue.Queue[tuple[str, Any]](), deque[str](maxlen=1)
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command, environment = python_command(serve.__module__, "serve"), {**inherited, **(variables or {})}
        start = guarded(command, scratch, env=environment, pass_fds=descriptors, **pipes)
        self._undo, self._stopping = contextlib.ExitStack(), threading.Lock()
        self._process: Any = self._undo.enter_context(_forked() if copy and hasattr(os, "fork") else start)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._echo = threading.Thread(target=self._echo_output, args=(echo,), daemon=True)

    def _read(self) -> None:
        try:
            for message in messages(self._process.stdout):
                self._inbox.put(message)
        finally:
            self._inbox.put(("ended", None))

    def _echo_output(self, echo: Callable[[str], object]) -> None:
        """Pass on what the child prints. Of a crash's stack, keep the innermost frame that is the user's."""
        crashed = False
        with self._process.stderr as pipe:
            for raw in pipe:
                line = raw.decode("utf-8", errors="replace").rstrip()
                crashed = crashed or line.startswith(("Fatal Python error", "Windows fatal exception"))
                if not crashed:
                    echo(line)
                elif (
                    line.startswith("  File ") and not self._crashed_at and not any(each in line for each in _LIBRARIES)
                ):
                    self._crashed_at.append(line.strip().removeprefix("File "))

    def _ending(self) -> str:
        status = int(self._process.wait())
        self._echo.join(5)
        if status >= 0:
            return f"the process exited with status {status}"
        place = "".join(f" at {line}" for line in self._crashed_at)
        return f"the process crashed ({signal.strsignal(-status)}){place}"

    def run(self, job: Job) -> Iterator[Any]:
        """What `job` yields there. A RooflabError is raised again here; any other end is `Died`."""
        if self._reader.ident is None:  # Not sooner: a process with threads must make no more copies of itself.
            self._reader.start()
            self._echo.start()
        with contextlib.suppress(OSError):  # If it is dead, the inbox says why.
            self._process.stdin.write(pickle.dumps(pickle.dumps(job)))
            self._process.stdin.flush()
        doing, since = "starting", time.monotonic()
        while True:
            limit_s = self._timeout_s and max(self._timeout_s, _START_S if doing == "starting" else 0)
            try:
                kind, value = self._inbox.get(timeout=limit_s and max(0, since + limit_s - time.monotonic()))
            except queue.Empty:
                self.stop()
                reason = f"hung, and was stopped after {limit_s:g} s; --timeout gives it longer"
                raise Died(reason, doing, hung=True) from None
            if kind == "step":
                doing, since = value, time.monotonic()
            elif kind == "item":
                yield value
            elif kind == "done":
                return
            elif kind == "refused":
                raise value
            else:
                raise Died(value or self._ending(), doing, fatal=kind == "ended")

    def stop(self) -> None:
        """End it, and all that it started. Any thread may ask."""
        with self._stopping:
            self._undo.close()
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.close()
        if self._echo.ident is None:
            self._process.stdout.close()
            self._process.stderr.close()
        else:
            self._echo.join(5)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def in_child(
    job: Job, timeout_s: float | None = TIMEOUT_S, variables: Mapping[str, str] | None = None
) -> Iterator[Any]:
    """What `job` yields in a process of its own."""
    with Child(timeout_s, variables) as child:
        yield from child.run(job)


def share_cores(processes: int) -> dict[str, str]:
    """The variables that keep each of so many processes to its share of the cores, unless the user has set them."""
    share = str(max(1, usable_cores() // max(1, processes)))
    return {name: os.environ.get(name, share) for name in (_CORES_VARIABLE, "OMP_NUM_THREADS")}


def usable_cores() -> int:
    """The cores that this process may use, as far as there is memory for a torch on each."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get(_CORES_VARIABLE, "")
    return max(1, min(cores, int(share) if share.isdecimal() else 16, free_memory() // (2 * 2**30)))


def in_children(
    jobs: Sequence[Job],
    processes: int,
    timeout_s: float = TIMEOUT_S,
    variables: Mapping[str, str] | None = None,
    on_done: Callable[[int], None] = lambda count: None,
) -> list[list[Any] | Exception]:
    """For each job, what it yielded or why it did not finish. A process that dies is replaced.

    `on_done` is told how many have ended, after each.
    """
    waiting, children = deque(enumerate(jobs)), list[Child]()
    outcomes: dict[int, list[Any] | Exception] = {}

    def work(_: int) -> None:
        child = None
        while True:
            try:
                number, job = waiting.popleft()
            except IndexError:
                break
            if child is None:
                children.append(child := Child(timeout_s, {"OMP_NUM_THREADS": "1", **(variables or {})}))
            try:
                outcomes[number] = list(child.run(job))
            except RooflabError as error:
                outcomes[number] = error
            except Died as error:
                outcomes[number] = error
                child.stop()  # Even if it only raised: its GPU context may be spoilt.
                child = None
            on_done(len(outcomes))
            step("waiting for child processes")
        if child:
            child.stop()

    with ThreadPoolExecutor(processes) as threads:
        try:
            list(threads.map(work, range(processes)))
        finally:
            waiting.clear()
            for child in children:
                child.stop()
    return [outcomes[number] for number in range(len(jobs))]
