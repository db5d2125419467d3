"""The rules of the edit, benchmark, keep-or-revert loop."""

import sys
import sysconfig
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from rooflab.errors import MachineError, RooflabError
from rooflab.hardware import Device
from rooflab.kernels.workload import Shape, Workload
from rooflab.measure.benchmark import resolve_sizes
from rooflab.measure.candidate import Broken, Subject
from rooflab.measure.cases import dtype_name
from rooflab.measure.contest import Contest
from rooflab.measure.own_operation import against_first, is_unchecked
from rooflab.measure.runner import running_on
from rooflab.measure.stages import Stage, first_fault, run_stages
from rooflab.measure.timing import NOISE
from rooflab.store.row import Row
from rooflab.store.trials import Entry, file_hash

PCT_PEAK, PCT_ACHIEVABLE, REVERTS = 90, 95, 5
_FIGURES = ("time_us", "low_us", "high_us", "pct_roof", "pct_achievable")


def _decide(contest: Contest, best: Workload | None) -> Row:
    """The verdict, its reason and the times, of a version that passed the stages."""
    if (new := contest.enter("this version", contest.workload.launcher)).problem:
        return {"verdict": "revert", "reason": f"failed at its size: {new.problem}"}
    entered = [new, *([contest.enter("the best version", best.launcher)] if best else [])]
    if problem := entered[-1].problem:
        raise RooflabError(f"the best version no longer passes ({problem}); start anew with --log DIR")
    new, *old = contest.time(entered)
    if old and new.against(old[0])["verdict"] == "faster":
        # A long loop tries many edits, and some are lucky once. A win must repeat, on new buffers.
        new, *old = contest.time(entered)
    row = new.row()
    if row["busy"]:
        raise MachineError("the GPU is busy with other work, so the times decide nothing; run the trial again")
    figures, times, said = {name: row[name] for name in _FIGURES}, f"{row['time_us']:.4g} µs", None
    if old:
        speedup, said = new.against(old[0]).values()
        figures |= {"best_us": old[0].row()["time_us"], "speedup": speedup}
        times += f" against {figures['best_us']:.4g}"
    if new.problem:
        reason = new.problem
    elif not old:
        reason = f"the first version that passes: {times}"
    elif new.trace.same_as(old[0].trace):
        reason = f"identical machine code to the best, so any difference is noise: {times}"
    elif said == "same":
        reason = f"within noise of the best: {times}; a win needs {NOISE:.0%} and intervals apart"
    else:
        reason = f"{max(speedup, 1 / speedup):.2f}x {said} than the best: {times}"
    reason += "; cache-warm" * (row["cache"] == "warm") + "; host time included" * (row["timer"] == "events")
    return figures | {"verdict": "keep" if said in (None, "faster") and not new.problem else "revert", "reason": reason}


def load_kept(subject: Subject) -> Workload:
    try:
        return subject.load()
    except Broken as error:
        raise RooflabError(f"a version that was kept no longer loads ({error}); start anew with --log DIR") from None


def _local_imports(file: str, known: Container[str]) -> dict[str, str | None]:
    """The hash of each module's file that is the user's own, but for those that are `known`."""
    home, hashes = Path(file).absolute().parent, {}
    for name, module in [*sys.modules.items()]:
        path = isinstance(module, ModuleType) and vars(module).get("__file__")
        # torch writes modules of its own into temporary folders.
        if not path or name in known or name.startswith(("torch.", "rooflab.", "candidate_", "_remote_module")):
            continue
        if "-packages" not in path and not path.startswith(sysconfig.get_path("stdlib")) and path.endswith(".py"):
            hashes[str(Path(path).relative_to(home) if Path(path).is_relative_to(home) else path)] = file_hash(path)
    return hashes


def check_same(settings: Row, first: Entry | None) -> None:
    for name, value in settings.items():
        if first and (was := getattr(first, name)) != value:
            raise RooflabError(f"this log's trials have the {name} {was}, not {value}; start anew with --log DIR")


def settings_of(
    workload: Workload, first: Entry | None, size: str | Shape | None, dtype: str | None, gpu: str
) -> tuple[Row, Shape]:
    """What a candidate's trial is timed at, which must be what the `first` that was kept was."""
    dtype = dtype_name(workload, dtype or (first.dtype if first and len(workload.dtypes) > 1 else None))
    shapes = resolve_sizes(workload, [size or (first and first.size) or "large"])
    if len(shapes) != 1:
        raise RooflabError("a trial is timed at one size; name it with --size")
    [(label, shape)] = shapes.items()
    check_same(settings := {"kernel": workload.name, "size": label, "dtype": dtype, "gpu": gpu}, first)
    return settings, shape


def run_trial(
    subject: Subject, kept: Sequence[Subject], first: Entry | None, size: str | Shape | None, dtype: str | None,
    device: Device,
) -> Iterator[Stage | Row]:  # fmt: skip
    """The five stages, then the fields of an Entry. `kept` is the first and the best version."""
    with running_on(device) as runner:
        known = set(sys.modules)
        loaded = subject.load()
        workload = against_first(loaded, lambda: load_kept(kept[0]) if kept else loaded)
        settings, shape = settings_of(workload, first, size, dtype, device.label)
        dtype = settings["dtype"]
        stages = []
        for stage in run_stages(workload, dtype, runner):
            stages.append(stage)
            yield stage
        if first_fault(stages):
            return
        imports = _local_imports(subject.name, known)
        subject.forget_shapes()
        outcome = _decide(Contest(workload, shape, dtype, device, runner), load_kept(kept[-1]) if kept else None)
    if is_unchecked(loaded):
        against = "checked against the first version" if kept else "later versions are checked against this one"
        outcome["reason"] += f"; there is no reference, so {against}"
    yield settings | outcome | {"imports": imports}


def reason_to_stop(entries: Sequence[Entry]) -> str | None:
    kept = [at for at, entry in enumerate(entries) if entry.verdict == "keep"]
    if kept and (share := entries[kept[-1]].pct_roof or 0) >= PCT_PEAK:
        return f"the best is at {share:.0f}% of the roof"
    if kept and (share := entries[kept[-1]].pct_achievable or 0) >= PCT_ACHIEVABLE:
        return f"the best is at {share:.0f}% of the roof that this GPU is known to reach"
    if (reverts := len(entries) - 1 - max(kept, default=-1)) >= REVERTS:
        return f"{reverts} reverts in a row"
    return None
