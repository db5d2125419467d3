"""Running a HIP program, from its sources or as it was built, and reading a code object with no launch."""

import functools
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rooflab.backends.advice import advised
from rooflab.backends.base import Settings
from rooflab.backends.events import Receiver, Run, Sender, launches_to, telling
from rooflab.emulator.dispatch import Dispatch
from rooflab.errors import RooflabError
from rooflab.explain.inquiry import Inquiry
from rooflab.explain.programs import ProgramHistories
from rooflab.frontends.hip.host_flow import after_results, saving_ir
from rooflab.frontends.hip.launching import most_threads, read_only, record_of
from rooflab.frontends.hip.runtime import Session, Witness
from rooflab.frontends.hip.server import Ending, run_program
from rooflab.frontends.hip.sources import CompileError, SourceFiles, compile_program, not_compiled, shared_variables_of
from rooflab.frontends.hip.toolchain import Toolchain, find_toolchain
from rooflab.frontends.stand_in import Event, Progress
from rooflab.hardware import Gpu
from rooflab.isa.code_object import CodeObject
from rooflab.process import Child, Died, send, step
from rooflab.profiles.labels import short_name
from rooflab.progress import status_line
from rooflab.verdict import Entry

# The exit status of Linux's loader.
_NOT_LOADED = 127
_LISTED = 5
_UNKNOWN_COMPILER = "the file's own compiler"


def run_hip(
    program: SourceFiles | Path,
    arguments: Sequence[str],
    gpus: Sequence[Gpu],
    settings: Settings,
    timeout_s: float | None,
) -> list[Run]:
    """What the program prints goes to standard error. The launches from before a crash or a hang are kept."""
    tools, runs = find_toolchain(), [Run(gpu) for gpu in gpus]
    with status_line() as show:
        for run in runs:
            receive = Receiver(telling(run, show))
            with (
                tempfile.TemporaryDirectory(prefix="rooflab-") as scratch,
                Child(timeout_s, scratch=[scratch]) as child,
            ):
                job = functools.partial(_in_child, program, arguments, run.gpu, settings, tools, Path(scratch))
                try:
                    for event in child.run(job):
                        receive(event)
                except Died as error:
                    hung = f"it was still {error.during} after {timeout_s or 0:g} s (see --timeout)"
                    run.add(Entry("script", "unchecked", hung if error.hung else str(error)))
    return runs


def _in_child(
    program: SourceFiles | Path, arguments: Sequence[str], gpu: Gpu, settings: Settings, tools: Toolchain, scratch: Path
) -> Iterator[Event]:
    sender = Sender(send)
    tell = launches_to(lambda launch: sender(advised(launch)), sender) if settings.advises else sender
    compiler = tools.name if isinstance(program, SourceFiles) else _UNKNOWN_COMPILER
    shared_variables, host_ir = shared_variables_of(program, gpu.arch, tools, scratch), scratch / "host-ir"
    if isinstance(program, SourceFiles):
        step("compiling")
        tell(Progress(f"{gpu.id}: compiling"))
        try:
            options = [] if settings.emulate else saving_ir(host_ir, tools.name)
            program = compile_program(program, gpu.arch, tools, scratch, options)
        except CompileError as error:
            print(error.output, end="")
            tell(not_compiled(error, gpu, compiler))
            return
    step("running")
    histories = ProgramHistories(Inquiry(settings.questions, gpu.id))
    session = Session(
        gpu, tell, compiler, settings.mode, histories if settings.emulate else Witness(), shared_variables
    )
    ending = run_program([str(program), *arguments], tools.root / "lib", scratch, session)
    entries = [*_entries_for(ending), *_left_out(ending, host_ir)]
    yield from entries
    for event in histories.settle(has_failed=any(each.status == "failed" for each in entries)):
        tell(event)


def _entries_for(ending: Ending) -> Iterator[Entry]:
    """The exit status decides, unless the program was given less than a card would give it."""
    status, runtimes = ending
    has_guessed = any(each.has_guessed for each in runtimes)
    if has_guessed and not status:
        yield Entry("result", "named", "the program's own check had no values, so it proves nothing")
    if not status:
        return
    if status == _NOT_LOADED:
        remedy = "its message is above; if it names a function of HIP's, set HIP_PATH to headers that declare it"
        yield Entry("script", "unchecked", "the program lacks a library or a function", remedy)
        return
    what = (
        f"the program exited with status {status}"
        if status > 0
        else f"the program crashed ({signal.strsignal(-status)})"
    )
    if not has_guessed:
        is_fair = all(each.has_served_all for each in runtimes)
        yield Entry("script", "failed" if is_fair and runtimes else "unchecked", what)
        return
    yield Entry("result", "named", f"{what}, but its own check had no values, so that proves nothing")


def _left_out(ending: Ending, host_ir: Path) -> Iterator[Entry]:
    """The launches that a program may have left out, once a dry run gave it memory with no values.

    A kernel that it has launched since then shows that it goes on, whatever its check finds.
    """
    runtimes = [each for each in ending.runtimes if each.has_guessed]
    kernels = {name for each in runtimes for name in each.kernels()}
    ever = {symbol.name for each in runtimes for symbol in each.launched}
    since = {symbol.name for each in runtimes for symbol in each.launched_after_a_guess}
    reached = ever if since and not ending.status else since
    if not kernels - reached:
        return
    if later := after_results(host_ir, any(each.shares_results for each in runtimes)):
        missing, is_cut_short = (kernels & later.names) - reached, later.launches and not since
        missing |= kernels - later.all_names - ever if ending.status else set()
    else:
        missing, is_cut_short = kernels - ever, bool(ending.status and not since)
    if missing or is_cut_short:
        names = sorted({short_name(name) for name in missing})
        listed = ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
        what = "the program read results that had no values, and may have left out launches"
        what += f" of {listed}" * bool(names)
        remedy = f"let it go on after a failed check, {'give its sources, ' * (not later)}or use `rooflab emulate`"
        yield Entry("result", "unchecked", what, remedy)


def read_code_object(data: bytes, gpus: Sequence[Gpu], settings: Settings) -> list[Run]:
    """Each kernel is read for its largest block."""
    runs = [Run(gpu, is_only_code=True) for gpu in gpus]
    for run in runs:
        if not (code := CodeObject(data, run.gpu.arch)):
            raise RooflabError("the code object has no kernels")
        for name in code:
            if settings.kernels and short_name(name) not in settings.kernels:
                run.add(Entry("kernel left out", "named", short_name(name)))
                continue
            dispatch = Dispatch((0, 0, 0), (most_threads(kernel := code[name]), 1, 1))
            launch = record_of(read_only(kernel, dispatch, run.gpu), _UNKNOWN_COMPILER, dispatch, {})
            run.add(replace(launch, request=replace(launch.request, grid=None)))
        run.add(Entry("option", "named", "a code object has no launch, so there is no sanitizer and no prediction"))
    return runs
