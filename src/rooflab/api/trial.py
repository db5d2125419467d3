"""`rooflab.trial`."""

import functools
import shlex
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from msgspec.structs import asdict

from rooflab import verdict
from rooflab.api.bench import Size
from rooflab.api.modelled_trial import modelled_trial
from rooflab.api.programs import kind_of
from rooflab.api.trial_runs import Asked, copy_beside
from rooflab.errors import RooflabError
from rooflab.files import PathLike, decode, write_atomic
from rooflab.hardware import Device, example_gpu
from rooflab.hardware.target import require_triton
from rooflab.measure.candidate import Subject
from rooflab.measure.runner import Card, choose_card, require_device
from rooflab.measure.stages import Stage, first_fault, gather
from rooflab.measure.trials import reason_to_stop, run_trial
from rooflab.measure.whole_programs import NotTimed, against_best, profiled_program, profiled_script, time_kernels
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
    names = ", ".join(changed)
    return f"{names} changed since trial {entry.trial}, and the log has copies only of {path}" if changed else None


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


def _check_log(path: Path, log: TrialLog, evidence: str) -> None:
    if other := {each.evidence for each in log.entries()} - {evidence}:
        raise RooflabError(
            f"{log.folder} has {other.pop()} trials, and this one is {evidence}; give it its own --log DIR"
        )
    if (kept := log.kept()) and (changed := _changed_imports(path, kept[-1])):
        raise RooflabError(f"{changed}; undo that and make the edit in the file, or start anew with --log DIR")


def _append(log: TrialLog, content: bytes, note: str, outcome: Row) -> Entry:
    entry = Entry(log.next_number(), date=f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}", note=note, **outcome)
    log.append(entry, content)
    return entry


def _measure_whole(
    path: Path, content: bytes, version: Entry, gpu: Device, best: Entry | None, cflags: str | None, timeout_s: float
) -> Row:
    """A script's or a HIP program's version. Its own check has passed in every run that is timed."""
    arguments, row = shlex.split(version.size or ""), {"gpu": gpu.label, "kernel": version.kernel, "size": version.size}
    with copy_beside(path, content) as copy:
        if kind_of(copy):
            profiled = profiled_program(copy, shlex.split(cflags or ""), arguments, gpu, timeout_s)
        else:
            profiled = profiled_script(copy, arguments, gpu, timeout_s)
        try:
            timing = time_kernels(profiled, version.kernels)
        except NotTimed as why:
            return row | {"verdict": "revert", "reason": str(why).replace(copy.name, path.name)}
    return row | against_best(timing, best)


def _replay(path: Path, log: TrialLog, device: int | None, cflags: str | None, timeout_s: float) -> Report:
    """Each version that has a predicted time gets a measured trial, in a log of its own."""
    versions = [each for each in log.entries() if each.evidence == "modelled" and each.time_us]
    if not versions:
        raise RooflabError(f"--replay takes modelled trials with a predicted time, and {log.folder} has none")
    require_triton()
    gpu = require_device("trial --replay", device)
    measured, rows = TrialLog(log.folder / f"measured-{gpu.label}", log.suffix), []
    with measured.locked():
        _check_log(path, log, "modelled")
        done = {each.note: each for each in measured.entries()}
        for version in versions:
            note, content = f"trial {version.trial}", log.read_copy(version.trial)
            if note not in done:
                progress(f"{note} of {path}: verifying, then timing")
                if version.dtype:
                    subject = Subject(str(path), decode(content), str(log.copy_of(version.trial)))
                    _, outcome = _decide(subject, measured, version.size, version.dtype, gpu, timeout_s)
                else:
                    best_so_far = next(reversed(measured.kept()), None)
                    outcome = _measure_whole(path, content, version, gpu, best_so_far, cflags, timeout_s)
                done[note] = _append(measured, content, note, outcome)
            rows.append({
                "trial": version.trial, "predicted_us": version.time_us, "modelled": version.verdict,
                "time_us": done[note].time_us, "measured": done[note].verdict, "reason": done[note].reason,
            })  # fmt: skip
    best = measured.kept()[-1].note if measured.kept() else None
    columns = {"trial": "trial", "predicted_us": f"predicted µs, {versions[0].gpu}", "modelled": "modelled"}
    columns |= {"time_us": f"µs, {gpu.label}", "measured": "measured", "reason": "why"}
    notes = [
        f"The fastest on the card is {best}." if best else "No version passed on the card.",
        f"The log is in {measured.folder}.",
    ]
    data = {"gpu": gpu.label, "rows": rows, "log": str(measured.path)}
    is_wrong = not all(row["time_us"] for row in rows)
    table = Table(rows, columns, f"The modelled trials of {path}, replayed on {gpu.name}", notes)
    return Report(data, [table], verdict.decide([verdict.Entry.of("timing", failed=is_wrong)]))


def trial(
    file: PathLike, size: Size | None = None, dtype: str | None = None, device: int | None = None, *,
    gpu: str | None = None, arguments: Sequence[object] = (), cflags: str | None = None, note: str = "",
    log: PathLike | None = None, restore: bool = False, replay: bool = False, timeout_s: float = TIMEOUT_S,
) -> Report:  # fmt: skip
    """Check a file, time it against its best version so far, and answer `keep` or `revert`.

    With a `gpu` that is not here, it is emulated and its time is predicted. It may then be a script or a HIP program
    too, which is checked with its `arguments`, and timed with those in the text `size`. `replay` times such a log's
    versions on the GPU that is here.

    The log, a copy of every version and a plot are in the folder `log`: for kernel.py, kernel.trials by default. The
    first version that is kept fixes `size` and `dtype`. Only `restore` changes the file: it puts the best back.
    """
    path = Path(file)
    history = TrialLog(Path(log) if log else path.parent / f"{path.stem}.trials", path.suffix or ".py")
    if restore:
        return _restore(path, history)
    if replay:
        return _replay(path, history, device, cflags, timeout_s)
    if Subject.of(file).source is None or not path.is_file():
        raise RooflabError(f"trial takes a file that you edit, not {file}; `rooflab tune` is for built-in kernels")
    content, note = path.read_bytes(), note.encode(errors="replace").decode()  # A shell may pass any bytes.
    modelled_for = next((each.gpu for each in history.entries() if each.evidence == "modelled"), None)
    if modelled_for or (gpu and (kind_of(path) or "kernel_fn" not in decode(content))):
        card: Card = example_gpu(gpu or modelled_for or "")
    else:
        require_triton()
        card = choose_card(gpu, device) if gpu else require_device("trial", device)
    if isinstance(card, Device) and (arguments or cflags):
        raise RooflabError("only a candidate file is timed on the card; for a script or a program, add --gpu ID")
    with history.locked():
        _check_log(path, history, evidence := "measured" if isinstance(card, Device) else "modelled")
        progress(f"trial {history.next_number()} of {path}: checking, then timing ({evidence})")
        if isinstance(card, Device):
            stages, outcome = _decide(Subject(str(path), decode(content)), history, size, dtype, card, timeout_s)
        else:
            asked = Asked(path, card, size, dtype, [str(each) for each in arguments], cflags, timeout_s)
            stages, outcome = modelled_trial(asked, content, history)
            if path.read_bytes() != content:
                raise RooflabError(f"{path} changed during its trial, so nothing was logged; run the trial again")
        entry = _append(history, content, note, outcome)
        entries, kept, plot = history.entries(), history.kept(), history.folder / "progress.png"
        if kept:
            plot_trials(path.name, entries).save(plot)
    stop, notes = reason_to_stop(entries), []
    if entry.verdict == "revert" and kept:
        notes.append(f"The best is trial {kept[-1].trial}; the same command with --restore puts it back.")
    notes += [f"Time to stop: {stop}."] if stop else []
    notes.append(f"The log{', a plot' * bool(kept)} and every version are in {history.folder}.")
    data = {
        **asdict(entry), "stop": stop, "best": kept[-1].trial if kept else None, "log": str(history.path),
        "plot": str(plot) if kept else None, "stages": [stage.row() for stage in stages],
    }  # fmt: skip
    title = f"Trials at {kept[0].problem} on {card.name}, {evidence}" if kept else "Trials"
    recent = Table([asdict(each) for each in entries[-_SHOWN:]], _COLUMNS, title, notes)
    account = [stage.entry() for stage in stages]
    if verdict.decide(account) != "incomplete":
        account.append(verdict.Entry.of("timing", failed=entry.verdict != "keep"))
    tables = [Table([], title=f"{entry.verdict}: {entry.reason}"), recent]
    return Report(data, tables, verdict.decide(account))
