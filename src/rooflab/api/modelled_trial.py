"""A trial without the card: right by emulation, all the work done at full size, and faster by prediction."""

import contextlib
import functools
import modulefinder
import shlex
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rooflab.api import programs
from rooflab.api.subject import examine
from rooflab.backends.base import Settings
from rooflab.errors import RooflabError
from rooflab.explain.questions import Questions
from rooflab.files import decode
from rooflab.frontends.hip.sources import with_headers
from rooflab.hardware import Gpu
from rooflab.hardware.target import require_triton
from rooflab.kernels.workload import Shape, Workload
from rooflab.measure.amounts import ALL_THE_WORK, amounts_of, code_run, matrix_flops, skipped_data
from rooflab.measure.candidate import Subject
from rooflab.measure.own_operation import against_first
from rooflab.measure.stages import Stage, first_fault, gather, stages_of
from rooflab.measure.trials import check_same, load_kept, settings_of
from rooflab.predict.constants import MODEL_VERSION, SMALLEST_GAIN
from rooflab.progress import progress
from rooflab.report.inspection import Inspection
from rooflab.report.totals import Totals, made_by, totals_of
from rooflab.store.row import Row
from rooflab.store.trials import Entry, TrialLog, file_hash


class Asked(NamedTuple):
    """The options of one trial. For a script or a program, `size` is its arguments at full size."""

    path: Path
    gpu: Gpu
    size: str | Shape | None
    dtype: str | None
    arguments: Sequence[str]
    cflags: str | None
    timeout_s: float


class _Checked(NamedTuple):
    """What the emulation has covered. A candidate may say how many FLOPs it needs at full size; a script's are counted
    at the size that was emulated.
    """

    code: Collection[str] = ()
    needed_flops: float = 0
    emulated_flops: float = 0


def _own_files(path: Path, cflags: str | None) -> dict[str, str | None]:
    """The hash of each module or header that the file takes from its own folder."""
    if path.suffix == ".py":
        finder = modulefinder.ModuleFinder([str(path.parent)])
        with contextlib.suppress(SyntaxError):
            finder.run_script(str(path))
        files = [Path(file) for each in finder.modules.values() if (file := vars(each)["__file__"])]
    else:
        files = list(with_headers([path], shlex.split(cflags or "")))
    home, others = path.resolve().parent, {each.resolve() for each in files} - {path.resolve()}
    return {str(each.relative_to(home) if each.is_relative_to(home) else each): file_hash(each) for each in others}


def _candidates_stages(asked: Asked, subject: Subject, first: Entry | None, original: Subject | None) -> Iterator[Any]:
    """The five stages, and then what the trial is timed at, and what they covered."""
    settings, code, flops = Row(), set[str](), list[float]()

    def adapt(workload: Workload) -> Workload:
        found, shape = settings_of(workload, first, asked.size, asked.dtype, asked.gpu.id)
        settings.update(found)
        checked = against_first(workload, lambda: load_kept(original) if original else workload)
        flops.append(checked.flops(shape))
        return checked

    yield from stages_of(subject, asked.dtype or (first and first.dtype) or "bf16", asked.gpu, adapt, code)
    yield settings, _Checked(code, sum(flops))


def _check_candidate(asked: Asked, source: str, log: TrialLog) -> tuple[list[Stage], Row, _Checked]:
    if asked.arguments or asked.cflags:
        raise RooflabError(f"{asked.path} is a candidate, which takes --size and --dtype, and nothing after `--`")
    subject, first = Subject(str(asked.path), source), next(iter(log.kept()), None)
    original = (
        Subject(subject.name, decode(log.read_copy(first.trial)), str(log.copy_of(first.trial))) if first else None
    )
    job = functools.partial(_candidates_stages, asked, subject, first, original)
    stages, rest = gather(job, subject, asked.gpu, asked.timeout_s)
    deaths = [Stage("full size", "not run", str(each)) for each in rest if isinstance(each, Exception)]
    settings, checked = next((each for each in rest if isinstance(each, tuple)), ({}, _Checked()))
    return stages + deaths, settings, checked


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


def check_script(asked: Asked) -> tuple[list[Stage], Inspection]:
    """Its own check decides, so that must notice when the kernels' results are spoilt."""
    report = examined(asked, Settings(emulate=True), asked.arguments)
    stages = [stage_of("emulation", report)]
    spoiling = Settings(emulate=True, all_configs=False, questions=Questions(spoils=True))
    if not report.passed:
        return stages, report
    progress("running it again with its kernels' results spoilt, which its check must notice")
    if examined(asked, spoiling, asked.arguments).passed:
        what = "it also passes when its kernels' results are spoilt; make it compare them with a reference, and fail"
        stages.append(Stage("its own check", "not run", what))
    return stages, report


def _inspected(asked: Asked, path: Path, settings: Row) -> Inspection:
    if settings["dtype"]:
        return examined(asked._replace(path=path), Settings(), (), settings["size"], settings["dtype"])
    return examined(asked._replace(path=path), Settings(), shlex.split(settings["size"]))


def _model(report: Inspection) -> str:
    return f"{MODEL_VERSION}, {report.compiled[0].request.made_by}"


def _torch_us(report: Inspection) -> float:
    return sum(each["floor_us"] for each in report.data.get("operators", ()))


def _best_us(asked: Asked, log: TrialLog, settings: Row, model: str) -> float:
    """A time from another model or compiler is predicted again, from a copy beside the file."""
    best = log.kept()[-1]
    if best.model == model:
        return best.time_us or 0
    with tempfile.NamedTemporaryFile(dir=asked.path.parent, prefix=".trial-", suffix=asked.path.suffix) as copy:
        Path(copy.name).write_bytes(log.read_copy(best.trial))
        report = _inspected(asked, Path(copy.name), settings)
    if not report.passed or isinstance(totals := totals_of(report, asked.gpu), str):
        raise RooflabError("the best version no longer has a predicted time; start anew with --log DIR")
    return totals.time_us + max(0, _torch_us(report) - (log.kept()[0].torch_us or 0))


def _work(report: Inspection, gpu: Gpu, checked: _Checked) -> dict[str, float]:
    launches = made_by(report)
    return amounts_of(launches, gpu) | {
        "torch_bytes": sum(each["bytes"] for each in report.data.get("operators", ())),
        "flops": sum(launch.counters["flops"] * calls for launch, calls in launches if launch.counters),
        "matrix_flops": matrix_flops(launches),
        "needed_flops": checked.needed_flops,
        "emulated_flops": checked.emulated_flops,
    }


def _skipped(work: dict[str, float], kept: Sequence[Entry]) -> Stage | None:
    """Why a version cannot be taken to do all that the kept ones do."""
    if not kept or not kept[0].work:
        return None
    first, best, name = kept[0].work, kept[-1].work, "all the work"
    if what := skipped_data(work, first, max(0, first["torch_bytes"] - work["torch_bytes"])):
        return Stage(name, "failed", f"it skips work: at full size, beside trial {kept[0].trial}, its kernels {what}")
    done = work["matrix_flops"] or work["flops"]
    wanted = min(best["matrix_flops"], first["needed_flops"] or best["matrix_flops"])
    # Fewer products are a real saving if the run whose values were checked has it too.
    if done >= ALL_THE_WORK * wanted or work["emulated_flops"] < ALL_THE_WORK * best["emulated_flops"]:
        return None
    what = f"at full size it multiplies {done / wanted:.0%} of what"
    if first["needed_flops"]:
        return Stage(name, "failed", f"it skips work: {what} the operation needs")
    remedy = "if that is meant, start anew with --log DIR"
    return Stage(name, "not run", f"{what} trial {kept[-1].trial} does, which no check of values supports; {remedy}")


def _decide(asked: Asked, log: TrialLog, settings: Row, report: Inspection, totals: Totals) -> Row:
    first = next(iter(log.kept()), None)
    # Work that an edit has moved to torch's operators is not free.
    moved_us = max(0, _torch_us(report) - (first.torch_us or 0)) if first else 0
    time_us = totals.time_us + moved_us
    figures = {
        "time_us": time_us, "low_us": totals.low_us + moved_us, "high_us": totals.high_us + moved_us,
        "pct_roof": 100 * totals.floor_us / time_us, "model": _model(report), "torch_us": _torch_us(report),
    }  # fmt: skip
    if first is None:
        return figures | {"verdict": "keep", "reason": f"the first version that passes: {time_us:.3g} µs predicted"}
    best_us = _best_us(asked, log, settings, _model(report))
    speedup, times = best_us / time_us, f"{time_us:.3g} µs against {best_us:.3g}"
    if 1 / SMALLEST_GAIN < speedup < SMALLEST_GAIN:
        reason = f"too close to call: {times} predicted, and a win needs {SMALLEST_GAIN:g}x"
    else:
        change = f"{max(speedup, 1 / speedup):.2f}x {'faster' if speedup > 1 else 'slower'}"
        reason = f"predicted to be {change} than the best: {times}"
    verdict = "keep" if speedup >= SMALLEST_GAIN else "revert"
    return figures | {"best_us": best_us, "speedup": speedup, "verdict": verdict, "reason": reason}


def modelled_trial(asked: Asked, content: bytes, log: TrialLog) -> tuple[list[Stage], Row]:
    """Its stages, and the fields of its Entry."""
    first = next(iter(log.kept()), None)
    is_program = programs.kind_of(asked.path) == "sources"
    if not is_program:
        require_triton()
    if not is_program and (first.dtype if first else b"kernel_fn" in content):
        stages, settings, checked = _check_candidate(asked, decode(content), log)
    else:
        if asked.dtype or not isinstance(asked.size, str | None):
            raise RooflabError(
                f"{asked.path} is no candidate: --size takes its arguments at full size, and --dtype nothing"
            )
        asked = asked._replace(arguments=list(asked.arguments or (first.arguments if first else ())))
        size = asked.size if asked.size is not None else first.size if first else shlex.join(asked.arguments)
        settings = {
            "kernel": asked.path.name,
            "size": size,
            "dtype": None,
            "gpu": asked.gpu.id,
            "arguments": asked.arguments,
        }
        check_same(settings, first)
        stages, small = check_script(asked)
        checked = _Checked(code_run(small.compiled), emulated_flops=matrix_flops(made_by(small)))
    row = {"gpu": asked.gpu.id, "evidence": "modelled", "verdict": "revert"} | settings
    if not first_fault(stages):
        progress("a dry run at full size, which computes no values")
        report = _inspected(asked, asked.path, settings)
        totals = totals_of(report, asked.gpu)
        stages.append(stage_of("dry run at full size", report))
        for unseen in [each for each in code_run(each for each, _ in made_by(report)) if each not in checked.code][:1]:
            what = f"{unseen} runs only at full size, so its values were not checked; emulate a size that reaches it"
            stages.append(Stage("emulation", "not run", what))
        if isinstance(totals, str):
            stages.append(Stage("prediction", "not run", totals))
        elif skipped := _skipped(work := _work(report, asked.gpu, checked), log.kept()):
            stages.append(skipped)
        elif not first_fault(stages):
            imports = _own_files(asked.path, asked.cflags)
            return stages, row | _decide(asked, log, settings, report, totals) | {"imports": imports, "work": work}
    return stages, row | {"reason": first_fault(stages)}
