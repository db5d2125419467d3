"""One notebook on one GPU: what to run, where its output goes, and how it ended."""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from rooflab.errors import RooflabError, machine_error
from rooflab.files import write_atomic
from rooflab.hardware import software_versions
from rooflab.process import Child, Died
from rooflab.publish.runner.kernel import RARE_GC, execute_notebook, kernel_variables
from rooflab.publish.runner.machine import absent, serving, this_machine
from rooflab.store.result import read_json
from rooflab.store.runs import KEPT_SUFFIX, PARTIAL_SUFFIX, failure, read_executed

DEFAULT_TIMEOUT_S = 3600
_DISK_FAULTS = ("[Errno 28]", "[Errno 30]", "[Errno 122]")  # A full disk, a read-only one, or a quota.


@dataclass(frozen=True)
class Job:
    """`devices` are the ones that can serve it, by torch's index; a job with none needs only a CPU core.

    `needs` is the GPU that it must find, for a notebook that has no `Chapter` to check that itself.
    Only a chapter's run is `reusable`: nobody can tell what a user's notebook reads.
    """

    notebook: Path
    gpu: str
    output: Path
    parameters: dict[str, Any]
    fingerprint: str = ""
    devices: tuple[int, ...] = ()
    folder: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    needs: str | None = None
    slurm: Mapping[str, Any] | None = None
    timeout_s: float | None = DEFAULT_TIMEOUT_S
    reusable: bool = False

    @property
    def name(self) -> str:
        return f"{self.notebook.stem} on {self.gpu}"

    @property
    def partial(self) -> Path:
        """Where the output grows, so that the last finished run stays whole meanwhile."""
        return self.output.with_suffix(PARTIAL_SUFFIX)

    @property
    def lock(self) -> Path:
        return self.output.with_name(f".{self.output.stem}.lock")


@dataclass(frozen=True)
class Ending:
    """`status` is ok, cached (an earlier run is still current) or failed; with `machine`, by the machine's fault."""

    status: str
    reason: str = ""
    seconds: float | None = None
    machine: bool = False


def digest(*parts: Any) -> str:
    """A hash of plain data, in which a path stands for the contents of its file."""

    def plain(item: object) -> str:
        return f"{item.name} {hashlib.sha256(item.read_bytes()).hexdigest()}" if isinstance(item, Path) else str(item)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()[:32]


def _mark(job: Job) -> str:
    """The versions are those of the machine that asks, so a Slurm node judges by its own driver."""
    return digest(job.fingerprint, software_versions())


def is_current(job: Job) -> bool:
    """Whether the output is a good run of exactly this job."""
    try:
        notebook = read_json(job.output)
        return job.reusable and notebook["metadata"]["rooflab"]["fingerprint"] == _mark(job) and not failure(notebook)
    except (RooflabError, KeyError, TypeError, AttributeError):
        return False


def _set_aside(output: Path) -> None:
    """A good run that is displaced becomes the kept one. A kept measurement is never written over: it gets its date."""
    kept = output.with_suffix(KEPT_SUFFIX)
    try:
        read_executed(output)
    except RooflabError:
        return
    with contextlib.suppress(RooflabError):
        if (earlier := read_executed(kept)) and earlier.measured:
            when = re.sub(r"\W", "", earlier.date)
            os.replace(kept, output.with_suffix(f".{when}-{digest(kept)[:4]}{KEPT_SUFFIX}"))
    os.replace(output, kept)


def _is_machine_fault(notebook: dict[str, Any]) -> bool:
    """Whether its first error is a fault of the machine. Jupyter keeps only an exception's name and text."""
    outputs = (output for cell in notebook["cells"] for output in cell.get("outputs", ()))
    error: dict[str, str] = next((output for output in outputs if output["output_type"] == "error"), {})
    name = error.get("ename")
    return name == "MachineError" or (name == "OSError" and error["evalue"].startswith(_DISK_FAULTS))


def finish(job: Job, reason: str | None) -> None:
    """Make the partial output the output, marked with the reason if the run failed. The caller holds the lock."""
    notebook = read_json(job.partial)
    notebook["metadata"]["rooflab"] = {"fingerprint": _mark(job), "failure": reason}
    write_atomic(job.partial, json.dumps(notebook, indent=1) + "\n")
    _set_aside(job.output)  # Only renames follow, and they need no free space.
    os.replace(job.partial, job.output)


def abandoned(job: Job, reason: str) -> Ending:
    """The ending of a job whose process vanished. What it had written becomes its failed output."""
    with contextlib.suppress(OSError, RooflabError), FileLock(job.lock, timeout=10):
        finish(job, reason)
    return Ending("failed", reason)


def _attempt(job: Job, watch: Callable[[Child], object]) -> Ending:
    if job.needs and not serving(job.needs, machine := this_machine()):
        raise absent(job.needs, machine)
    job.partial.unlink(missing_ok=True)
    start = time.monotonic()
    before = RARE_GC if job.reusable and not job.devices and job.slurm is None else "pass"
    with (
        tempfile.TemporaryDirectory(prefix="rooflab-", ignore_cleanup_errors=True) as scratch,
        Child(
            None, {**job.variables, **kernel_variables(Path(scratch), before)}, echo=lambda _: None, scratch=[scratch]
        ) as child,
    ):
        watch(child)
        arguments = job.notebook, job.partial, job.parameters, job.folder, scratch, job.timeout_s, job.reusable
        try:
            [reason] = child.run(functools.partial(execute_notebook, *arguments))
        except Died as error:
            reason = error.reason
        watch(child)
    by_machine = False
    if job.partial.exists():
        by_machine = bool(reason) and _is_machine_fault(read_json(job.partial))
        finish(job, reason)
    return Ending("failed" if reason else "ok", reason or "", time.monotonic() - start, by_machine)


def execute(job: Job, force: bool, watch: Callable[[Child], object] = lambda _: None) -> Ending:
    """Run the job, unless another command finishes the same one while this waits for its turn.

    `watch` is given the child before and after it runs, and raises to call the job off.
    """
    try:
        job.output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(job.lock):
            return Ending("cached") if not force and is_current(job) else _attempt(job, watch)
    except (RooflabError, OSError) as error:
        fault = machine_error(error)
        return Ending("failed", str(fault or error), machine=fault is not None)
