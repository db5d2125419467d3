"""`rooflab.verify`."""

import functools
from collections.abc import Sequence

from rooflab.files import PathLike
from rooflab.hardware import Device
from rooflab.hardware.target import require_triton
from rooflab.measure.candidate import Subject
from rooflab.measure.runner import choose_card
from rooflab.measure.stages import Stage, gather
from rooflab.measure.verification import stages_of
from rooflab.process import TIMEOUT_S
from rooflab.progress import progress
from rooflab.report.table import Report, Table
from rooflab.verdict import Entry, decide


def stage_table(title: str, stages: Sequence[Stage], notes: Sequence[str] = ()) -> Table:
    columns = {"name": "stage", "status": "result", "detail": "detail"}
    return Table([stage.row() for stage in stages], columns, title, notes)


def verify(
    kernel: PathLike, dtype: str | None = None, device: int | None = None, timeout_s: float = TIMEOUT_S, *,
    gpu: str | None = None,
) -> Report:  # fmt: skip
    """Check a built-in kernel or a candidate file against float64, in five stages.

    `gpu` is emulated unless it is here. By default it is the GPU that is here, or else an MI300X.
    `passed`, of the whole and of a stage, is None where something could not be checked.
    """
    subject = Subject.of(kernel)
    require_triton()
    card = choose_card(gpu, device)
    if isinstance(card, Device):
        label, evidence, place = card.label, "measured", card.name
    else:
        label, evidence, place = card.id, "emulated", f"{card.name} ({card.arch}, emulated)"
    progress(f"verifying {subject.name} on {place}")
    stages, said = gather(functools.partial(stages_of, subject, dtype, card), subject, card, timeout_s)
    notes = list(map(str, said))
    died = any(isinstance(each, Exception) for each in said)
    outcome = decide([*(stage.entry() for stage in stages), Entry.of("process", unchecked=died)])
    data = {
        "kernel": subject.name, "gpu": label, "evidence": evidence,
        "passed": {"passed": True, "failed": False}.get(outcome), "stages": [stage.row() for stage in stages],
        "notes": notes,
    }  # fmt: skip
    return Report(data, [stage_table(f"{subject.name} on {place}: {outcome}", stages, notes)], outcome)
