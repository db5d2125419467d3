"""Running a user's code on a backend, here or in a child process, and gathering what it did."""

import functools
import gc
import os
import random
import re
import runpy
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rooflab.backends.driver import Event, Tell
from rooflab.backends.dry_run import dry
from rooflab.backends.emulation import NotEmulated, emulated
from rooflab.backends.probe import Probe
from rooflab.errors import MachineError
from rooflab.hardware import Gpu
from rooflab.hardware.target import require_triton
from rooflab.isa.launch import Launch
from rooflab.isa.places import Place
from rooflab.process import NO_GPU, Child, Copies, Died, in_child, send, step
from rooflab.progress import status_line
from rooflab.user_code import execute, explain, read_source

Job = Callable[[], object]


@dataclass(frozen=True)
class Settings:
    """Which backend runs the code. If there are `kernels`, only their launches are reported."""

    emulate: bool = False
    all_configs: bool = False
    kernels: Collection[str] = ()
    probe: Probe | None = None


@dataclass
class Run:
    """What some code did on one GPU. `stops` says where and why, if it did not reach its end.

    `failed` is whether a check of its own failed. `refusals` has what could not be emulated, even if the code went on.
    """

    gpu: Gpu
    launches: list[Launch] = field(default_factory=list)
    placeholders: list[Place] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)
    failed: bool = False
    refusals: list[str] = field(default_factory=list)
    passed_over: set[str] = field(default_factory=set)
    result: object = None
    _by_code: dict[Hashable, Launch] = field(default_factory=dict)

    def add(self, event: Event, show: Callable[[str], None]) -> None:
        match event:
            case "launch", launch:
                # Each launch from a child brings its own copy of the code, and a test suite makes thousands.
                first = self._by_code.setdefault((launch.file, launch.line, launch.assembly), launch)
                self.launches.append(replace(launch, program=first.program, assembly=first.assembly))
            case "again", number:
                self.launches[number] = replace(self.launches[number], calls=self.launches[number].calls + 1)
            case "placeholder", place:
                self.placeholders.append(place)
            case ("stopped" | "failed") as kind, cause:
                self.stops.append(cause)
                self.failed |= kind == "failed"
            case "not emulated", cause:
                self.refusals.append(cause)
            case "passed over", kernel:
                self.passed_over.add(kernel)
            case "progress", text:
                show(text)


class _TestsFailed(Exception):
    """Its arguments are the events that say which, and why."""


def _run(job: Job, gpu: Gpu, settings: Settings, tell: Tell, copies: Copies) -> object:
    numbers: dict[Hashable, int] = {}

    def keep(launch: Launch) -> None:
        found = tuple((each.rule, each.file, each.line) for each in launch.findings)
        key = launch.kernel, launch.file, launch.code_hash, launch.grid, repr((launch.config, launch.arguments)), found
        if settings.kernels and launch.kernel not in settings.kernels:
            tell(("passed over", launch.kernel))
        elif key in numbers:
            tell(("again", numbers[key]))
        else:
            numbers[key] = len(numbers)
            tell(("launch", launch))

    if settings.emulate:
        backend = emulated(gpu, keep, settings.all_configs, tell, settings.probe)
    else:
        backend = dry(gpu, keep, tell, copies, settings.kernels)
    with backend:
        try:
            return job()
        except (KeyboardInterrupt, MachineError):
            raise
        except _TestsFailed as failures:
            for event in failures.args:
                tell(event)
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                tell(_ending(error))
    return None


def _ending(error: BaseException, test: str = "") -> Event:
    is_own_check = not isinstance(error, NotEmulated) if test else isinstance(error, AssertionError | SystemExit)
    # A baseline compares causes, so they hold none of the addresses and values that pytest adds to an assertion.
    cause = re.sub(r" \+ where .*| at 0x[0-9a-f]+", "", explain(error)).replace("; ", ", ")
    return "failed" if is_own_check else "stopped", f"{test}: {cause}" if test else cause


def run_here(job_for: Callable[[], Job], gpus: Sequence[Gpu], settings: Settings) -> list[Run]:
    """Call a new job for each GPU in this process."""
    runs = [Run(gpu) for gpu in gpus]
    with status_line() as show, Copies() as copies:
        for run in runs:
            run.result = _run(job_for(), run.gpu, settings, functools.partial(run.add, show=show), copies)
    return runs


def run_in_child(job: Job, gpus: Sequence[Gpu], settings: Settings, timeout_s: float | None) -> list[Run]:
    """Run `job`, which must pickle, in a new process for each GPU: libraries look at the GPU once, as they load.

    What it prints goes to standard error. The launches that were reported before a crash or a hang are kept.
    """
    runs = {gpu.id: Run(gpu) for gpu in gpus}
    work = functools.partial(_for_each_gpu, job, gpus, settings, timeout_s)
    with status_line() as show:
        try:
            for gpu, event in in_child(work, None, {**NO_GPU, "MPLBACKEND": "Agg"}):
                runs[gpu].add(event, show)
        except Died as error:
            raise MachineError(f"the process that loads torch and Triton failed: {error}") from None
    return list(runs.values())


def _for_each_gpu(job: Job, gpus: Sequence[Gpu], settings: Settings, timeout_s: float | None) -> Iterator[Any]:
    """torch and Triton load once, and each GPU gets a copy of this process."""
    gc.disable()  # The collector would take a third of the time of these imports.
    require_triton()
    with dry(gpus[0], lambda launch: None):
        import rooflab.frontends.torch.values  # noqa: F401
    gc.freeze()
    gc.enable()
    for gpu in gpus:
        with Child(timeout_s, copy=True) as child:
            try:
                yield from ((gpu.id, event) for event in child.run(functools.partial(_in_copy, job, gpu, settings)))
            except Died as error:
                hung = f"it was still running after {timeout_s or 0:g} s (see --timeout)"
                yield gpu.id, ("stopped", hung if error.hung else str(error).removeprefix("running: "))


def _in_copy(job: Job, gpu: Gpu, settings: Settings) -> Iterator[Event]:
    import numpy as np
    import torch

    step("running")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with Copies() as copies:
        _run(job, gpu, settings, send, copies)
    yield from ()


def run_script(path: Path, arguments: Sequence[str]) -> None:
    """As `python PATH ARGUMENTS` does."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    execute(read_source(path), path, "__main__")


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -m NAME ARGUMENTS` does."""
    sys.argv = [name, *arguments]
    sys.path.insert(0, os.getcwd())
    if name == "pytest":
        _run_tests(arguments)
    else:
        runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_tests(arguments: Sequence[str]) -> None:
    """pytest's exit status would not tell one failing test from another, so each is a cause of its own."""
    import pytest

    failures: list[Event] = []

    class Plugin:
        def pytest_exception_interact(self, node: Any, call: Any) -> None:
            failures.append(_ending(call.excinfo.value, node.nodeid))

    status = pytest.main(list(arguments), plugins=[Plugin()])
    if failures:
        raise _TestsFailed(*failures)
    sys.exit(int(status))
