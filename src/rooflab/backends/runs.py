"""Running a user's code on a backend, here or in a child process, and gathering what it did."""

import atexit
import functools
import gc
import os
import random
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rooflab.backends.base import Settings
from rooflab.backends.children import with_children
from rooflab.backends.dry_run import DryRun, dry
from rooflab.backends.emulation import Emulation
from rooflab.backends.events import Receiver, Run, Sender, telling
from rooflab.backends.terminal import lent_terminal, take_terminal
from rooflab.errors import MachineError, RooflabError, is_out_of_host_memory, machine_error
from rooflab.frontends.rocm.home import with_rocm
from rooflab.frontends.stand_in import ACTIVE, Event, JUnitFile, Progress, Tell, ending
from rooflab.hardware import Gpu
from rooflab.hardware.target import require_triton
from rooflab.hardware.versions import torch_runtime
from rooflab.process import NO_GPU, Child, Copies, Died, send, step
from rooflab.progress import status_line
from rooflab.user_code import execute, read_source
from rooflab.verdict import Entry


class Job(NamedTuple):
    """The user's code. The tensors among its arguments are on the GPU."""

    function: Callable[..., object]
    args: tuple = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012  (never changed)


class BadInput(RooflabError):
    """Raised by a job for a fault in what it was asked to run. It ends the command, with no verdict."""


def _run(job: Job, gpu: Gpu, settings: Settings, tell: Tell, copies: Copies) -> object:
    backend = Emulation(gpu, tell, settings) if settings.emulate else DryRun(gpu, tell, settings, copies)
    result, error, process = None, None, os.getpid()
    with with_children(backend):
        args, kwargs = backend.tensors.adopt((job.args, job.kwargs))
        backend.tensors.sides.mark((args, kwargs), "gpu", [])
        try:
            result = job.function(*args, **kwargs)
        except (KeyboardInterrupt, MachineError, BadInput):
            raise
        except BaseException as raised:
            if is_out_of_host_memory(raised):
                raise machine_error(raised) or raised from None
            error = None if isinstance(raised, SystemExit) and not raised.code else raised
        backend.settle(error, result, (args, kwargs))
        if os.getpid() != process:  # The user's code has forked, and this is the end of its child.
            os._exit(int(error is not None))
        if error:
            backend.tell(ending("script", error))
    return result


def _with_the_same_random_numbers(runs: Sequence[Run]) -> Iterator[Run]:
    """So that the GPUs' results can be compared, also where the job draws its own inputs."""
    import numpy as np
    import torch

    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    for run in runs:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        yield run


def run_here(job_for: Callable[[], Job], gpus: Sequence[Gpu], settings: Settings) -> list[Run]:
    """Call a new job for each GPU in this process."""
    runs = [Run(gpu) for gpu in gpus]
    with status_line() as show, Copies() as copies:
        for run in _with_the_same_random_numbers(runs):
            run.result = _run(job_for(), run.gpu, settings, telling(run, show), copies)
    return runs


def run_in_child(job: Job, gpus: Sequence[Gpu], settings: Settings, timeout_s: float | None) -> list[Run]:
    """Run `job`, which must pickle, in a new process for each GPU: libraries look at the GPU once, as they load.

    What it prints goes to standard error. The launches that were reported before a crash or a hang are kept.
    """
    runs = {gpu.id: Run(gpu) for gpu in gpus}
    with status_line() as show, lent_terminal() as terminal:
        work = functools.partial(_for_each_gpu, job, gpus, settings, timeout_s, terminal)
        receivers = {name: Receiver(telling(run, show)) for name, run in runs.items()}
        try:
            with Child(None, {**hiding_real_gpus(), "MPLBACKEND": "Agg"}, descriptors=terminal) as child:
                for gpu, event in child.run(work):
                    receivers[gpu](event)
        except Died as error:
            raise MachineError(f"the process that loads torch and Triton failed: {error}") from None
    return list(runs.values())


def _for_each_gpu(
    job: Job, gpus: Sequence[Gpu], settings: Settings, timeout_s: float | None, terminal: tuple[int, ...]
) -> Iterator[Any]:
    """torch and Triton load once, and each GPU gets a copy of this process."""
    gc.disable()  # The collector would take a third of the time of these imports.
    require_triton()
    with dry(gpus[0], lambda launch: None):
        import rooflab.backends.configurations  # noqa: F401
    gc.freeze()
    gc.enable()
    for gpu in gpus:
        with Child(timeout_s, copy=True) as child:
            work = functools.partial(_in_copy, job, gpu, settings, terminal)
            try:
                yield from ((gpu.id, event) for event in child.run(work))
            except Died as error:
                hung = f"it was still running after {timeout_s or 0:g} s (see --timeout)"
                died = error.reason if error.during == "running" else str(error)
                yield gpu.id, Entry("script", "unchecked", hung if error.hung else died, is_exit_status=not error.hung)


def hiding_real_gpus() -> dict[str, str]:
    """The variables for that. They are set only where torch could use one, since libraries read them too."""
    return NO_GPU if torch_runtime() else {}


def seed_generators() -> None:
    """So that runs repeat."""
    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


def _in_copy(job: Job, gpu: Gpu, settings: Settings, terminal: tuple[int, ...]) -> Iterator[Event]:
    step("running")
    seed_generators()
    take_terminal(terminal, on_prompt=lambda: send(Progress("")))
    with Copies() as copies:
        _run(job._replace(function=with_rocm(gpu)(job.function)), gpu, settings, Sender(send), copies)
    yield from ()


def _as_a_program(main: Callable[[], object]) -> None:
    """Python ends a program by waiting for its threads and child processes, and calling its exit handlers."""
    handlers: list[Callable[[], object]] = []

    def register(function: Callable[..., object], *args: Any, **kwargs: Any) -> Callable[..., object]:
        if getattr(function, "__module__", None) == "__main__":
            handlers.append(functools.partial(function, *args, **kwargs))
        return function

    atexit.register = register  # type: ignore[assignment]
    try:
        main()
    except SystemExit as exit_:
        if exit_.code:
            raise
    for stop_pools in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_pools()
    while threads := [
        each for each in threading.enumerate() if not each.daemon and each.ident != threading.get_ident()
    ]:
        threads[0].join()
    for handler in reversed(handlers):
        handler()
    for process in sys.modules["multiprocessing"].active_children():
        if not process.daemon:
            process.join()


def run_script(path: Path, arguments: Sequence[str]) -> None:
    """As `python PATH ARGUMENTS` does."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    _as_a_program(lambda: execute(read_source(path), path, "__main__"))


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -m NAME ARGUMENTS` does."""
    sys.argv = [name, *arguments]
    sys.path.insert(0, os.getcwd())
    if find_spec(name.partition(".")[0]) is None:
        raise BadInput(f"there is no module named {name}")
    if name == "pytest":
        _as_a_program(lambda: _run_tests(arguments))
    else:
        _as_a_program(lambda: runpy.run_module(name, run_name="__main__", alter_sys=True))


def _run_tests(arguments: Sequence[str]) -> None:
    """Each failing test has an entry of its own, so the exit status matters only if it has another cause."""
    import pytest
    from _pytest.junitxml import xml_key

    class Failures:
        count = 0

        def pytest_runtest_logreport(self, report: Any) -> None:
            self.count += report.failed

        pytest_collectreport = pytest_runtest_logreport

        def pytest_sessionstart(self, session: Any) -> None:
            if junit := session.config.stash.get(xml_key, None):
                ACTIVE[-1].tell(JUnitFile(junit.logfile))

    status = pytest.main(list(arguments), plugins=[failures := Failures()])
    if status == pytest.ExitCode.USAGE_ERROR:
        raise BadInput("pytest refused its arguments; its message is above")
    if not failures.count:
        sys.exit(int(status))
