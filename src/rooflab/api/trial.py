"""`rooflab.trial`."""

import functools
from datetime import datetime, timezone
from pathlib import Path

from msgspec.structs import asdict

from rooflab import verdict
from rooflab.api.bench import Size
from rooflab.errors import RooflabError
from rooflab.files import PathLike, decode, write_atomic
from rooflab.hardware import Device
from rooflab.hardware.target import require_triton
from rooflab.measure.candidate import Subject
from rooflab.measure.runner import require_device
from rooflab.measure.stages import Stage, first_fault, gather
from rooflab.measure.trials import reason_to_stop, run_trial
from rooflab.process import TIMEOUT_S
from rooflab.progress import progress
from rooflab.report.table import Report, Table
from rooflab.report.trial_plot import plot_trials
from rooflab.store.row import Row
from rooflab.store.trials import Entry, TrialLog

_SHOWN = 10
_COLUMNS = {
    "trial": "trial", "verdict": "verdict", "time_us": "µs", "speedup": "over the best", "pct_roof": "% of roof",
    "note": "note",
}  # fmt: skip


def _changed_imports(path: Path, entry: Entry) -> str | None:
    changed = entry.changed_imports(path)
    return f"{', '.join(changed)} changed since trial {entry.trial}, and only {path} has copies" if changed else None


def _restore(path: Path, log: TrialLog) -> Report:
    if not log.kept():
        raise RooflabError(f"no version of {path} has been kept in {log.folder}; run `rooflab trial` on it first")
    with log.locked():
        best = log.kept()[-1]
        content, reason = log.read_copy(best.trial), f"{path} is the version of trial {best.trial} again"
        if path.is_file() and (replaced := path.read_bytes()) != content:
            reason += f"; what it held is in {log.keep_safe(replaced)}"
        write_atomic(path.resolve(), content)
    if changed := _changed_imports(path, best):
        reason += f"; but {changed}, so put that back yourself"
    data = {"verdict": "restored", "reason": reason, "best": best.trial}
    return Report(
        data, [Table([], title=f"restored: {reason}")], verdict.decide([verdict.Entry.of("result", unchecked=changed)])
    )


def _decide(
    subject: Subject, log: TrialLog, size: Size | None, dtype: str | None, gpu: Device, timeout_s: float
) -> tuple[list[Stage], Row]:
    kept = log.kept()
    if kept and (changed := _changed_imports(Path(subject.name), kept[-1])):
        raise RooflabError(f"{changed}; undo that and make the edit in the file, or start anew with --log DIR")
    # Earlier versions load under the file's own name, so that what lies beside it is still found.
    versions = [
        Subject(subject.name, decode(log.read_copy(entry.trial)), str(log.copy_of(entry.trial)))
        for entry in kept[:1] + kept[-1:]
    ]
    job = functools.partial(run_trial, subject, versions, kept[0] if kept else None, size, dtype, gpu)
    stages, rest = gather(job, subject, gpu, timeout_s)
    if rest and isinstance(rest[0], dict):
        return stages, rest[0]
    return stages, {"verdict": "revert", "reason": first_fault(stages) or str(rest[0]), "gpu": gpu.label}


def trial(
    file: PathLike, size: Size | None = None, dtype: str | None = None, device: int | None = None, *,
    note: str = "", log: PathLike | None = None, restore: bool = False, timeout_s: float = TIMEOUT_S,
) -> Report:  # fmt: skip
    """Verify a candidate file, time it beside its best version so far, and answer `keep` or `revert`.

    The log, a copy of every version and a plot are in the folder `log`: for kernel.py, kernel.trials by default. The
    first version that is kept fixes `size` and `dtype`. Only `restore` changes the file: it puts the best back.
    """
    path = Path(file)
    history = TrialLog(Path(log) if log else path.parent / f"{path.stem}.trials")
    if restore:
        return _restore(path, history)
    if Subject.of(file).source is None or not path.is_file():
        raise RooflabError(f"trial takes a file that you edit, not {file}; `rooflab tune` is for built-in kernels")
    content, note = path.read_bytes(), note.encode(errors="replace").decode()  # A shell may pass any bytes.
    require_triton()
    gpu = require_device("trial", device)
    with history.locked():
        number = history.next_number()
        progress(f"trial {number} of {path}: verifying, then timing")
        stages, outcome = _decide(Subject(str(path), decode(content)), history, size, dtype, gpu, timeout_s)
        entry = Entry(number, date=f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}", note=note, **outcome)
        history.append(entry, content)
        entries, kept, plot = history.entries(), history.kept(), history.folder / "progress.png"
        if kept:
            plot_trials(path.name, entries).save(plot)
    stop, notes = reason_to_stop(entries), []
    if entry.verdict == "revert" and kept:
        notes.append(f"The best is trial {kept[-1].trial}; the same command with --restore puts it back.")
    notes += [f"Time to stop: {stop}."] if stop else []
    notes.append(f"The log, every version{' and a plot' * bool(kept)} are in {history.folder}.")
    data = {
        **asdict(entry), "stop": stop, "best": kept[-1].trial if kept else None, "log": str(history.path),
        "plot": str(plot) if kept else None, "stages": [stage.row() for stage in stages],
    }  # fmt: skip
    title = f"Trials at {kept[0].size} in {kept[0].dtype} on {gpu.name}, measured" if kept else "Trials"
    recent = Table([asdict(each) for each in entries[-_SHOWN:]], _COLUMNS, title, notes)
    account = [stage.entry() for stage in stages]
    if verdict.decide(account) != "incomplete":
        account.append(verdict.Entry.of("timing", failed=entry.verdict != "keep"))
    tables = [Table([], title=f"{entry.verdict}: {entry.reason}"), recent]
    return Report(data, tables, verdict.decide(account))
