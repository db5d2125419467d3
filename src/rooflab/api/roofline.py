"""`rooflab roofline`."""

import math
from typing import Any

from rooflab.errors import RooflabError
from rooflab.files import PathLike
from rooflab.models.amounts import amount
from rooflab.models.roofline import Roofs, answer_each, is_several, place_under, roofs
from rooflab.report.roofline_plot import plot_roofline
from rooflab.report.table import Report, Table, format_value
from rooflab.verdict import Entry, decide

_COLUMNS = {
    "tflops": "TFLOP/s", "gb_s": "GB/s", "ridge": "ridge (FLOP/byte)", "bound": "bound",
    "floor_us": "floor (µs)", "pct_roof": "% of roof",
}  # fmt: skip


def _answer(both: Roofs, flops: float, bytes: float, time_us: float | None) -> dict[str, Any]:
    placed, notes = place_under(both, flops, bytes, time_us), both.notes()
    if (placed.peak.pct_roof or 0) > 100:
        notes.insert(0, "That time beats the peak: the data was in a cache, or a count, the dtype or the time is off.")
    return {
        "gpu": both.device.label, "share": both.device.share, "dtype": both.dtype, "flops": flops, "bytes": bytes,
        "intensity": flops / bytes if bytes else None, "time_us": time_us, "peak": placed.peak.row(),
        "achievable": placed.achievable.row(), "evidence": "modelled", "notes": notes,
    }  # fmt: skip


def _work(data: dict[str, Any]) -> str:
    intensity = f"{format_value(data['intensity'])} FLOP/byte" if data["bytes"] else "no memory traffic"
    return f"{data['dtype']}: {intensity} (modelled)"


def roofline(
    gpu: object,
    dtype: object,
    flops: float | str,
    bytes: float | str,
    time_us: float | None = None,
    plot: PathLike | None = None,
) -> Report:
    """What bounds some work on `gpu` (a name, Gpu or Device), its shortest time, and how near `time_us` comes.

    A list for `gpu`, or "all", gives a `ranking`, the shortest time first.
    """
    flops, bytes = amount("flops", flops), amount("bytes", bytes)
    if isinstance(plot, bool):
        raise RooflabError("plot is the file to draw to, such as 'roofline.png'")
    columns = {key: heading for key, heading in _COLUMNS.items() if time_us or key != "pct_roof"}
    if is_several(gpu):
        if plot is not None:
            raise RooflabError("a plot shows the roofs of one GPU; name one, or leave out --plot")
        answers, notes, missing = answer_each(gpu, lambda one: _answer(roofs(one, dtype), flops, bytes, time_us))
        answers.sort(key=lambda answer: answer["peak"]["floor_us"] or math.inf)
        rows = [{"gpu": one["gpu"], **one["peak"], "achievable_us": one["achievable"]["floor_us"]} for one in answers]
        columns = {"gpu": "GPU", **columns, "achievable_us": "achievable floor (µs)"}
        legend = "A dash is an unknown figure. Name one GPU for its sources."
        table = Table(rows, columns, f"Peak roofs, {_work(answers[0])}", [legend, *notes])
        return Report({"ranking": answers, "notes": notes}, [table], decide([Entry.of("result", unchecked=missing)]))
    both = roofs(gpu, dtype)
    data = _answer(both, flops, bytes, time_us)
    if plot is not None:
        point = {"label": "this work", "flops": flops, "bytes": bytes, "time_us": time_us}
        plot_roofline(both.device, both.dtype, [point]).save(plot)
    rows = [{"roof": name, **data[name]} for name in ("peak", "achievable")]
    return Report(
        data,
        [Table(rows, {"roof": "roof", **columns, "tflops": both.unit}, f"{both.name}, {_work(data)}", data["notes"])],
    )
