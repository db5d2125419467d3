"""`who_wrote`: the store that gave an element of a tensor its value."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rooflab.api.registers import lanes_shown, probe_report
from rooflab.backends.probe import Probe
from rooflab.errors import RooflabError
from rooflab.explain.failures import authorship
from rooflab.explain.history import (
    KEPT_BYTES,
    KEPT_LAUNCHES,
    Forgotten,
    LaunchChange,
    OperatorChange,
    Store,
    StoreFinder,
    writer_of,
)
from rooflab.explain.recording import replay
from rooflab.isa.places import display_path
from rooflab.report.registers import Registers
from rooflab.report.table import Report, Table


@dataclass(frozen=True, repr=False)
class Writer(Report):
    store: Store | None = None

    def registers(
        self, at: int | str | None = None, only: str = "", lanes: int | Iterable[int] | None = None,
        dtype: str | None = None,
    ) -> Registers:  # fmt: skip
        """As `rooflab.registers` shows them, for the wave and the lane of that store.

        `at` is the store's line by default. Each of its instructions is shown as it was last executed, up to the store.
        """
        if (store := self.store) is None:
            raise RooflabError("no kernel stored this element, so there are no registers to show")
        recording, machine = store.recording, store.recording.machine()
        probe, counts = Probe(store.place.line if at is None else at, only, None, store.program, store.wave), [0]
        machine.before, machine.after = probe.hooks(recording.launch)
        change = LaunchChange(recording, store.allocation)
        is_probed = store.instruction in machine.before
        replay(machine, [StoreFinder(change, store.offset, lambda: counts.append(len(probe.executions) + is_probed))])
        latest = {each.index: each for each in probe.executions[: counts[-1]]}
        shown = lanes_shown(store.lane if lanes is None else lanes, machine.lanes)
        return probe_report(
            probe, [recording.launch], [latest[index] for index in sorted(latest)], None, dtype, shown, []
        )


def _index(shape: Sequence[int], index: Any) -> tuple[int, ...]:
    try:
        given = tuple(map(operator.index, index if isinstance(index, tuple | list) else [index]))
    except TypeError:
        raise RooflabError(f"the index is a whole number or a tuple of them, not {index!r}") from None
    if len(given) != len(shape) or any(not -size <= at < size for at, size in zip(given, shape, strict=True)):
        raise RooflabError(f"a tensor of the shape {tuple(shape)} has no element {given}")
    return tuple(at % size for at, size in zip(given, shape, strict=True))


def who_wrote(tensor: Any, index: int | Sequence[int] = ()) -> Writer:
    """The launch, program, wave, lane and line that last stored `tensor[index]` under emulation, or that none did.

    Call it in an emulated script, or on a tensor that `rooflab.emulate` has returned. It sees through views, copies and
    conversions such as `.cpu()` and `.float()` that were made during the run.
    """
    import torch

    from rooflab.explain.comparisons import element_at
    from rooflab.frontends.torch.sides import unseen

    if not isinstance(tensor, torch.Tensor):
        raise RooflabError(f"who_wrote takes a tensor, not {type(tensor).__name__}; for HIP, use `emulate --who-wrote`")
    with unseen():
        at = _index(tensor.shape, index)
        try:
            writer = writer_of(element_at(tensor, at))
        except Forgotten:
            kept = f"the last {KEPT_LAUNCHES:,} launches, or {KEPT_BYTES >> 20} MiB of their inputs"
            raise RooflabError(f"the launch that wrote this element is no longer kept; a run keeps {kept}") from None
    data: dict[str, Any] = dict.fromkeys(("launch", "kernel", "program", "wave", "lane", "file", "line", "operator"))
    notes = []
    if isinstance(writer, Store):
        data |= {"launch": writer.recording.number, "kernel": writer.recording.launch.kernel}
        data |= {"program": list(writer.program), "wave": writer.wave, "lane": writer.lane}
        notes = [
            f"| {writer.recording.code.kernel.source(writer.place)}",
            "`.registers()` shows that lane's registers.",
        ]
    elif isinstance(writer, OperatorChange):
        data["operator"] = writer.name
    if writer and writer.place:
        data |= {"file": display_path(writer.place.file), "line": writer.place.line}
    table = Table([], title=f"Element {list(at)} {authorship(writer)}.", notes=notes)
    data["evidence"] = "emulated"
    return Writer(data, [table], store=writer if isinstance(writer, Store) else None, records=[data])
