"""The runs of a file that a trial without the card is made of: emulated and dry, at a small size and at full size."""

import contextlib
import functools
import shlex
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rooflab.api.subject import examine
from rooflab.backends.base import Settings
from rooflab.explain.questions import Questions
from rooflab.files import decode
from rooflab.hardware import Gpu
from rooflab.kernels.workload import Shape, Workload
from rooflab.measure.amounts import code_run
from rooflab.measure.candidate import Subject
from rooflab.measure.cases import Case
from rooflab.measure.full_size import takes_too_long
from rooflab.measure.own_operation import against_first
from rooflab.measure.runner import running_on
from rooflab.measure.stages import Stage, check_once, gather, results_of
from rooflab.measure.trials import load_kept, settings_of
from rooflab.measure.verification import stages_of
from rooflab.process import Died, Job
from rooflab.progress import progress
from rooflab.report.inspection import Inspection
from rooflab.report.totals import made_by
from rooflab.store.row import Row
from rooflab.store.trials import Entry, TrialLog

VALUES = "values at full size"
_TIMED_OUT = "(see --timeout)"


class Asked(NamedTuple):
    """The options of one trial. For a script or a program, `size` is its arguments at full size."""

    path: Path
    gpu: Gpu
    size: str | Shape | None
    dtype: str | None
    arguments: Sequence[str]
    cflags: str | None
    timeout_s: float


class Checked(NamedTuple):
    """What the emulation has covered: names for the `code` that ran, at the size `small`.

    A candidate has its `full` shape, and may say what it needs there. A script's FLOPs are counted at `small`.
    """

    code: Collection[str] = ()
    small: str | Shape = ""
    full: Shape | None = None
    needed_flops: float = 0
    needed_bytes: float = 0
    emulated_flops: float = 0


def stage_of(name: str, report: Inspection) -> Stage:
    status = {"passed": "passed", "failed": "failed"}.get(str(report.outcome), "not run")
    wanted = "failed" if status == "failed" else "unchecked"
    causes = sorted(
        (each for each in report.account if each["status"] == wanted), key=lambda each: each["kind"] != "finding"
    )
    return Stage(name, status, next((each["text"] for each in causes), f"{len(report.launches)} launches"))


def examined(
    asked: Asked, settings: Settings, arguments: Sequence[str], size: Any = None, dtype: Any = None
) -> Inspection:
    return examine(
        settings, asked.path, tuple(arguments), {}, asked.gpu, None, size, dtype, (), False, (), None, asked.timeout_s,
        asked.cflags,
    )  # fmt: skip


@contextlib.contextmanager
def copy_beside(path: Path, content: bytes) -> Iterator[Path]:
    """An earlier version of the file, where it finds the modules and headers that lie beside it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".trial-", suffix=path.suffix) as copy:
        Path(copy.name).write_bytes(content)
        yield Path(copy.name)


def inspected(asked: Asked, size: Any, dtype: str | None, content: bytes | None = None) -> Inspection:
    """A dry run of the file, or of an earlier version's `content`. A script has no `dtype`."""
    if content is not None:
        with copy_beside(asked.path, content) as copy:
            return inspected(asked._replace(path=copy), size, dtype)
    settings = Settings(takes_census=True)
    return examined(asked, settings, (), size, dtype) if dtype else examined(asked, settings, shlex.split(size))


def _notices_wrong_results(asked: Asked) -> bool:
    progress("running it again with wrong results from its kernels, which its check must notice")
    spoiling = Settings(emulate=True, all_configs=False, questions=Questions(spoils=True))
    return not examined(asked, spoiling, asked.arguments).passed


def check_script(asked: Asked) -> tuple[list[Stage], Inspection]:
    """Its own check decides, so that must notice when the kernels' results are made wrong."""
    report = examined(asked, Settings(emulate=True), asked.arguments)
    stages = [stage_of("emulation", report)]
    if report.passed and not _notices_wrong_results(asked):
        what = "it passes even with wrong results from its kernels; make it fail when they differ from a reference"
        stages.append(Stage("its own check", "not run", what))
    return stages, report


def _original(subject: Subject, log: TrialLog) -> Subject | None:
    if not (kept := log.kept()):
        return None
    return Subject(subject.name, decode(log.read_copy(kept[0].trial)), str(log.copy_of(kept[0].trial)))


def _with_reference(workload: Workload, original: Subject | None) -> Workload:
    return against_first(workload, lambda: load_kept(original) if original else workload)


def _candidates_stages(asked: Asked, subject: Subject, first: Entry | None, original: Subject | None) -> Iterator[Any]:
    """The five stages, and then what the trial is timed at, and what they covered."""
    settings, code, checked = Row(), set[str](), [Checked()]

    def adapt(loaded: Workload) -> Workload:
        found, shape = settings_of(loaded, first, asked.size, asked.dtype, asked.gpu.id)
        settings.update(found)
        workload = _with_reference(loaded, original)
        needed = workload.flops(shape), workload.bytes(shape, workload.dtype(found["dtype"]).itemsize)
        checked.append(Checked(code, workload.check_sizes[0], shape, *needed))
        return workload

    def full(loaded: Workload) -> Shape:
        return settings_of(loaded, first, asked.size, asked.dtype, asked.gpu.id)[1]

    yield from stages_of(subject, asked.dtype or (first and first.dtype) or "bf16", asked.gpu, adapt, code, full)
    yield settings, checked[-1]


def check_candidate(asked: Asked, subject: Subject, log: TrialLog) -> tuple[list[Stage], Row, Checked]:
    job = functools.partial(_candidates_stages, asked, subject, next(iter(log.kept()), None), _original(subject, log))
    stages, rest = gather(job, subject, asked.gpu, asked.timeout_s)
    deaths = [Stage("full size", "not run", str(each)) for each in rest if isinstance(each, Exception)]
    settings, checked = next((each for each in rest if isinstance(each, tuple)), ({}, Checked()))
    return stages + deaths, settings, checked


def _candidates_values(subject: Subject, original: Subject | None, case: Case, gpu: Gpu) -> Iterator[Stage]:
    with running_on(gpu, any_size=True) as runner:
        yield check_once(VALUES, _with_reference(subject.load(), original), case, runner)


def _stage_from(job: Job, subject: Subject, asked: Asked) -> Stage:
    try:
        [stage] = results_of(job, subject, asked.gpu, asked.timeout_s)
    except Died as death:
        return Stage(
            VALUES,
            "not run",
            f"it was still running after {asked.timeout_s:g} s {_TIMED_OUT}" if death.hung else str(death),
        )
    return stage


def values_at_full_size(
    asked: Asked, subject: Subject | None, log: TrialLog, settings: Row, checked: Checked, dry: Inspection,
    does_less: bool,
) -> list[Stage]:  # fmt: skip
    """Emulates the timed size too, if its `dry` run shows that to be quick. `subject` is None for a script.

    If it is not, any code that runs only at that size has to be emulated at another. `does_less` says
    that it does less work than the first version.
    """
    unseen = [each for each in code_run(launch for launch, _ in made_by(dry)) if each not in checked.code]
    tensors = {each.number: each.nbytes for census in dry.censuses for each in census.touched}
    if takes_too_long(made_by(dry), sum(tensors.values())):
        stage = Stage(VALUES, "not run", "it would take too long to emulate")
    elif subject is None:
        progress("emulating it at full size")
        full = asked._replace(arguments=shlex.split(settings["size"]))
        stage = stage_of(VALUES, examined(full, Settings(emulate=True, all_configs=False), full.arguments))
        if unseen and stage.status == "passed" and not _notices_wrong_results(full):
            stage = Stage(VALUES, "not run", "at that size it passes even with wrong results")
    else:
        progress("emulating it at full size")
        case, original = Case(checked.full or {}, settings["dtype"]), _original(subject, log)
        stage = _stage_from(functools.partial(_candidates_values, subject, original, case, asked.gpu), subject, asked)
    # A saving is accepted on trust only where the size rules out a check, and not because this machine was busy.
    if stage.status in ("passed", "failed") or (does_less and _TIMED_OUT in stage.detail):
        return [stage]
    skipped = Stage(VALUES, "skipped", stage.detail)
    if not unseen:
        return [skipped]
    remedy = "repeat this trial with larger arguments after `--`, large enough to run it"
    if subject:  # Its stages have already looked for a smaller size that runs it.
        remedy = "try a smaller --size with another --log, or run the trial on the card"
    what = f"{unseen[0]} runs only at full size, where values were not checked ({stage.detail})"
    return [skipped, Stage("emulation", "not run", f"{what}; {remedy}")]
