"""A trial without the card: right by emulation, all the work done at full size, and faster by prediction."""

import contextlib
import math
import modulefinder
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rooflab.api import programs
from rooflab.api.trial_runs import (
    Asked,
    Checked,
    check_candidate,
    check_script,
    inspected,
    stage_of,
    values_at_full_size,
)
from rooflab.backends.advice import three_digits
from rooflab.errors import RooflabError
from rooflab.files import decode
from rooflab.frontends.hip.sources import with_headers
from rooflab.hardware.target import require_triton
from rooflab.measure.amounts import (
    ALL_THE_WORK,
    Amounts,
    amounts_of,
    code_run,
    dropped_remainder,
    matrix_flops,
    savings,
    skipped_data,
    unknown_atomics,
    unproven_products,
    unproven_saving,
)
from rooflab.measure.candidate import Subject
from rooflab.measure.stages import Stage, first_fault
from rooflab.measure.trials import check_same
from rooflab.models.roofline import place
from rooflab.predict.constants import MODEL_VERSION, SMALLEST_GAIN
from rooflab.progress import progress
from rooflab.report.inspection import Inspection
from rooflab.report.totals import Totals, made_by, totals_of
from rooflab.store.row import Row
from rooflab.store.trials import Entry, TrialLog, file_hash

_WORK = "all the work"
_IF_MEANT = "if you meant that, start anew with --log DIR"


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


def _model(report: Inspection) -> str:
    return f"{MODEL_VERSION}, {report.compiled[0].request.made_by}"


def _torch_us(report: Inspection) -> float:
    return sum(each["floor_us"] for each in report.data.get("operators", ()))


def _best_us(asked: Asked, log: TrialLog, settings: Row, model: str) -> float:
    """A time from another model or compiler is predicted again."""
    best = log.kept()[-1]
    if best.model == model:
        return best.time_us or 0
    report = inspected(asked, settings["size"], settings["dtype"], log.read_copy(best.trial))
    if not report.passed or isinstance(totals := totals_of(report, asked.gpu), str):
        raise RooflabError("the best version no longer has a predicted time; start anew with --log DIR")
    return totals.time_us + max(0, _torch_us(report) - (log.kept()[0].torch_us or 0))


def _work(report: Inspection, checked: Checked) -> dict[str, float]:
    launches = made_by(report)
    return amounts_of(report.censuses) | {
        "torch_bytes": sum(each["bytes"] for each in report.data.get("operators", ())),
        "flops": sum(launch.counters["flops"] * calls for launch, calls in launches if launch.counters),
        "matrix_flops": matrix_flops(launches),
        "unknown_atomics": unknown_atomics(launches),
        "needed_flops": checked.needed_flops,
        "emulated_flops": checked.emulated_flops,
    }


def _fewer_products(work: Amounts, kept: Sequence[Entry]) -> Stage | None:
    first, best = kept[0].work, kept[-1].work
    done = work["matrix_flops"] or work["flops"]
    wanted = min(best["matrix_flops"], first["needed_flops"] or best["matrix_flops"])
    # Fewer products are a real saving if the run whose values were checked has it too.
    if done >= ALL_THE_WORK * wanted or work["emulated_flops"] < ALL_THE_WORK * best["emulated_flops"]:
        return None
    what = f"at full size it multiplies {done / wanted:.0%} of what"
    if first["needed_flops"]:
        return Stage(_WORK, "failed", f"it skips work: {what} the operation needs")
    what += f" trial {kept[-1].trial} does, but at the emulated size it multiplies no less"
    return Stage(_WORK, "not run", f"{what}; {_IF_MEANT}")


def _skipped(asked: Asked, log: TrialLog, settings: Row, checked: Checked, work: Amounts) -> Stage | None:
    """Why a version cannot be taken to do all that the kept ones do."""
    if not (kept := log.kept()):
        return None
    if work.keys() - kept[0].work.keys() - {"unused", "unknown_atomics"}:  # Older logs lack those.
        raise RooflabError(f"{log.path} lacks trial {kept[0].trial}'s counts of work; start anew with --log DIR")
    first, compared = kept[0].work, f"at full size, compared with trial {kept[0].trial}, its kernels"

    def when_emulated() -> list[Amounts]:
        progress(f"it does less than trial {kept[0].trial}: comparing the two at the size that was emulated")
        versions = None, log.read_copy(kept[0].trial)
        return [amounts_of(inspected(asked, checked.small, settings["dtype"], each).censuses) for each in versions]

    if what := skipped_data(work, first, max(0, first["torch_bytes"] - work["torch_bytes"])):
        return Stage(_WORK, "failed", f"it skips work: {compared} {what}")
    if stage := _fewer_products(work, kept):
        return stage
    if what := unproven_saving(work, first, when_emulated):
        return Stage(_WORK, "failed", f"it skips work: {compared} {what}; at the emulated size they skip no such work")
    if what := dropped_remainder(work, first):
        return Stage(_WORK, "not run", f"{compared} {what}, which is too little for a check to notice; {_IF_MEANT}")
    return None


def _work_left_out(work: Amounts, first: Amounts) -> list[str]:
    """The savings that were accepted. Only a check of values supports them, and its tolerance may hide a fault."""
    less = [what for kind, what in savings(work, first).items() if kind in ("read", "written")]
    done, wanted = work["matrix_flops"], min(first["matrix_flops"], first["needed_flops"] or math.inf)
    if 0 < done < ALL_THE_WORK * wanted:
        less.append(f"multiply {done / wanted:.0%} as much")
    return less


def _roof_us(asked: Asked, dtype: str | None, checked: Checked, report: Inspection, totals: Totals) -> float:
    """The launches' floor counts all that they do, needed or not. So a candidate's own counts come first."""
    if not dtype or not checked.needed_flops:
        return totals.floor_us
    unit = dtype if matrix_flops(made_by(report)) else "fp32_vector"
    share = place(asked.gpu, unit, checked.needed_flops, checked.needed_bytes, totals.time_us).peak.pct_roof
    return min(totals.floor_us, totals.time_us * share / 100) if share else totals.floor_us


def _decide(asked: Asked, log: TrialLog, settings: Row, checked: Checked, report: Inspection, totals: Totals) -> Row:
    first = next(iter(log.kept()), None)
    # Work that an edit has moved to torch's operators is not free.
    moved_us = max(0, _torch_us(report) - (first.torch_us or 0)) if first else 0
    time_us = totals.time_us + moved_us
    roof_us = _roof_us(asked, settings["dtype"], checked, report, totals)
    figures = {
        "time_us": time_us, "low_us": totals.low_us + moved_us, "high_us": totals.high_us + moved_us,
        "pct_roof": 100 * roof_us / time_us, "model": _model(report), "torch_us": _torch_us(report),
    }  # fmt: skip
    if first is None:
        return figures | {
            "verdict": "keep",
            "reason": f"the first version that passes: {three_digits(time_us)} µs predicted",
        }
    best_us = _best_us(asked, log, settings, _model(report))
    speedup, times = best_us / time_us, f"{three_digits(time_us)} µs against {three_digits(best_us)}"
    if 1 / SMALLEST_GAIN < speedup < SMALLEST_GAIN:
        reason = f"too close to call: {times} predicted, and a win needs {SMALLEST_GAIN:g}x"
    else:
        change = f"{max(speedup, 1 / speedup):.2f}x {'faster' if speedup > 1 else 'slower'}"
        reason = f"predicted to be {change} than the best: {times}"
    verdict = "keep" if speedup >= SMALLEST_GAIN else "revert"
    return figures | {"best_us": best_us, "speedup": speedup, "verdict": verdict, "reason": reason}


def _unknown_queues(work: Amounts, best: Entry, wins: bool) -> Stage | None:
    """Atomics at unknown addresses are timed as evenly spread, which flatters the version with more of them."""
    new = work["unknown_atomics"]
    old = best.work.get("unknown_atomics", new)
    if not (new > SMALLEST_GAIN * old if wins else old > SMALLEST_GAIN * new):
        return None
    what = f"it makes {'more' if wins else 'fewer'} atomics than trial {best.trial} at addresses that depend on data"
    remedy = "measure both on a card with --replay, or go on from this version with a new --log DIR"
    return Stage("prediction", "not run", f"{what}, and the model cannot tell how long those queue; {remedy}")


def _check_script(asked: Asked, kept: Sequence[Entry]) -> tuple[list[Stage], Row, Checked]:
    """It is always emulated with the first version's arguments, so other arguments can only add to the check."""
    if asked.dtype or not isinstance(asked.size, str | None):
        raise RooflabError(
            f"{asked.path} has no kernel_fn, so --dtype does not apply, and --size is its arguments at full size"
        )
    first, latest = next(iter(kept), None), list(asked.arguments or (kept[-1].arguments if kept else ()))
    original = first.arguments if first else latest
    small = shlex.join(original)
    size = asked.size if asked.size is not None else first.size if first else small
    check_same(settings := {"kernel": asked.path.name, "size": size, "dtype": None, "gpu": asked.gpu.id}, first)
    stages, report = check_script(asked._replace(arguments=original))
    code = code_run(report.compiled)
    if latest != original and not first_fault(stages):
        more, other = check_script(asked._replace(arguments=latest))
        stages += [replace(each, name=f"{each.name} with `{shlex.join(latest)}`") for each in more]
        code |= code_run(other.compiled)
    checked = Checked(code, small, emulated_flops=matrix_flops(made_by(report)))
    return stages, settings | {"arguments": latest}, checked


def _at_full_size(
    asked: Asked, candidate: Subject | None, log: TrialLog, settings: Row, checked: Checked
) -> tuple[list[Stage], Row]:
    """The later stages, and the fields of the Entry that they support."""
    progress("a dry run at full size, which computes no values")
    report = inspected(asked, settings["size"], settings["dtype"])
    stages = [stage_of("dry run at full size", report)]
    if isinstance(totals := totals_of(report, asked.gpu), str):
        return [*stages, Stage("prediction", "not run", totals)], {}
    work = _work(report, checked)
    if report.passed and (skipped := _skipped(asked, log, settings, checked, work)):
        stages.append(skipped)
    if first_fault(stages):
        return stages, {}
    row = _decide(asked, log, settings, checked, report, totals)
    kept = log.kept()
    less = _work_left_out(work, kept[0].work) if kept else []
    if kept and (unknown := _unknown_queues(work, kept[-1], row["verdict"] == "keep")):
        return [*stages, unknown], {"time_us": row["time_us"]}  # --replay measures each version that has a time.
    if row["verdict"] == "keep" and checked.small not in (settings["size"], checked.full):
        full, *uncovered = values_at_full_size(asked, candidate, log, settings, checked, report, bool(less))
        stages += [full, *uncovered]
        if full.status == "skipped":
            row["reason"] += f"; its {full.name} were not checked: {full.detail}"
            if kept and (what := unproven_products(work, kept[0].work)):
                what = f"at full size, whose values were not checked, its kernels {what}"
                stages.append(Stage(_WORK, "not run", f"compared with trial {kept[0].trial} {what}; {_IF_MEANT}"))
    if first_fault(stages):
        return stages, {}
    if row["verdict"] == "keep" and less:
        what = f"compared with trial {kept[0].trial}, its kernels {' and '.join(less)}"
        row["reason"] += f"; {what}: make sure that you meant that"
    kernels = Counter[str]()
    for launch, calls in made_by(report):
        kernels[launch.kernel] += calls
    return stages, row | {"imports": _own_files(asked.path, asked.cflags), "work": work, "kernels": dict(kernels)}


def modelled_trial(asked: Asked, content: bytes, log: TrialLog) -> tuple[list[Stage], Row]:
    """Its stages, and the fields of its Entry."""
    first, candidate = next(iter(log.kept()), None), None
    is_program = programs.kind_of(asked.path) == "sources"
    if not is_program:
        require_triton()
    if not is_program and (first.dtype if first else "kernel_fn" in decode(content)):
        if asked.arguments or asked.cflags:
            raise RooflabError(f"{asked.path} is a candidate, which takes --size and --dtype, and nothing after `--`")
        candidate = Subject(str(asked.path), decode(content))
        stages, settings, checked = check_candidate(asked, candidate, log)
    else:
        stages, settings, checked = _check_script(asked, log.kept())
    later, figures = ([], {}) if first_fault(stages) else _at_full_size(asked, candidate, log, settings, checked)
    row = {"gpu": asked.gpu.id, "evidence": "modelled"} | settings
    fault = first_fault(stages + later)
    return stages + later, row | figures | ({"verdict": "revert", "reason": fault} if fault else {})
