"""A GPU's page: its specs with their sources, its roofline, and what has been measured on it."""

from collections.abc import Mapping, Sequence
from typing import Any

from rooflab.hardware import AMD_TARGETS, Gpu, Source
from rooflab.predict.constants import SPREAD
from rooflab.publish.site.markup import Markdown, escape, joined, link, page, table, web_link
from rooflab.report.roofline_plot import plot_roofline
from rooflab.report.table import Table, format_value
from rooflab.store import Result

PREDICTIONS = "predictions"  # The stored result that scripts/predict_kernels.py makes.

_SPECS = {
    "arch": "Compiler target", "compute_units": "Compute units", "wave_size": "Wave size (lanes)",
    "boost_mhz": "Boost clock (MHz)", "memory_gib": "Memory (GiB)", "l2_mib": "L2 cache (MiB)",
    "l3_mib": "Infinity Cache (MiB)",
}  # fmt: skip
_FIGURES = {
    "dtype": "dtype", "time_us": "time (µs)", "low_us": "low (µs)", "high_us": "high (µs)", "tflops": "TFLOP/s",
    "gb_s": "GB/s", "pct_roof": "% of roof", "baseline": "baseline", "speedup": "speedup", "verdict": "verdict",
    "cache": "cache", "busy": "GPU busy",
}  # fmt: skip
# A column that has this value in every row becomes a note.
_USUAL = {"cache": ("cold", "The inputs were not in the cache."), "busy": (False, "The GPU had no other work.")}
_PREDICTED = {
    "kernel": "Kernel", "predicted_us": "Predicted (µs)", "range": "Likely range", "floor_us": "Roofline floor (µs)",
    "predicted_bound": "Bound by", "size": "Size",
}  # fmt: skip
_BASES = {
    "vendor": "in the vendor's documentation",
    "secondary": "in someone else's table or quotation",
    "derived": "computed from published figures",
    "unconfirmed": "a projection, or not checked against a source",
    "user": "from your own GPU file",
}
_STAMP = {
    "device": "Device", "os": "on", "driver": "driver", "rocm": "ROCm", "cuda": "CUDA", "torch": "torch",
    "triton": "Triton", "commit": "commit",
}  # fmt: skip


def matrix_dtype(gpu: Gpu) -> str | None:
    """The 16-bit type that pages lead with; None if no peak of one is known."""
    return next((dtype for dtype in ("bf16", "fp16") if gpu.peak_tflops.get(dtype)), None)


def _cited(source: Source | None, references: list[str]) -> Markdown | None:
    """The source's kind, and its numbers in `references`, which grows."""
    if source is None:
        return None
    references += [address for address in source.references if address not in references]
    numbers = [web_link(f"[{references.index(address) + 1}]", address) for address in source.references]
    return joined([Markdown("**unconfirmed**") if source.basis == "unconfirmed" else source.basis, *numbers], " ")


def _specs(gpu: Gpu, references: list[str]) -> str:
    rows = [
        {"Figure": name, "Value": getattr(gpu, field), "Source": _cited(gpu.sources.get(field), references)}
        for field, name in _SPECS.items()
        if field != "l3_mib" or gpu.vendor == "amd"
    ]
    used = {source.basis for source in gpu.sources.values()}
    words = "; ".join(f"*{basis}* is {meaning}" for basis, meaning in _BASES.items() if basis in used)
    legend = Markdown(f"As a [source](../manual/specs.md), {words}. A dash is a figure that is not known.")
    return table(Table(rows, notes=[legend, *gpu.notes]))


def _arithmetic(gpu: Gpu) -> list[str]:
    """How the derived peaks come about, for the one that the page leads with."""
    derived = [key for key in gpu.peak_tflops if key in gpu.sources and gpu.sources[key].basis == "derived"]
    dtype = next((key for key in (matrix_dtype(gpu), *derived) if key in derived), None)
    if not (dtype and gpu.vendor == "amd" and gpu.boost_mhz and (rate := gpu.architecture.rates.get(dtype))):
        return []
    return [
        f"A derived peak is CUs × operations per clock × boost clock. For {dtype}: {gpu.compute_units} × {rate} × "
        f"{gpu.boost_mhz:g} MHz = {format_value(gpu.peak_tflops[dtype])} × 10¹² a second."
    ]


def _ceilings(gpu: Gpu, references: list[str]) -> str:
    rows, achievable = [], gpu.achievable
    methods: dict[str, list[str]] = {}
    for key, peak in gpu.peaks.items():
        unit = {"bandwidth": "GB/s", "int8": "TOP/s"}.get(key, "TFLOP/s")
        source = _cited(gpu.sources.get("bandwidth_gb_s" if key == "bandwidth" else key), references)
        row = {"rate": f"{key} ({unit})", "peak": peak, "source": source}
        if ceiling := achievable.get(key):
            evidence = Source(ceiling.evidence, (ceiling.source,) if ceiling.source.startswith("http") else ())
            share = round(100 * ceiling.value / peak) if peak else None
            row |= {"achievable": ceiling.value, "share": share, "evidence": _cited(evidence, references)}
            methods.setdefault(f"{ceiling.method} ({ceiling.kind}). {ceiling.note}", []).append(key)
        rows.append(row)
    columns = {"rate": "Rate", "peak": "Peak", "source": "Source"}
    notes = ["Peaks are dense: none counts sparsity.", *_arithmetic(gpu)]
    if not methods:
        return table(Table(rows, columns, notes=[*notes, "No achievable rate is known."]))
    columns |= {"achievable": "Achievable", "share": "% of peak", "evidence": "Evidence"}
    lead = "An achievable rate is one that someone has reached, in this way:"
    listed = (f"- {joined(keys)}: {escape(method)}" for method, keys in methods.items())
    return page(table(Table(rows, columns, notes=notes)), lead, "\n".join(listed))


def _measurements(result: Result, titles: Mapping[str, str]) -> str:
    """One stored run, folded away: its stamp, and the measured rows of each table."""
    tables: dict[str, list[dict[str, Any]]] = {}
    for row in result.rows:
        if row["evidence"] == "measured":
            tables.setdefault(row["table"], []).append(row)
    facts = [f"{name} {value}" for key, name in _STAMP.items() if (value := result.environment.get(key))]
    blocks = [escape(f"Evidence: measured{', in a quick run' * result.quick}. {', '.join(facts)}.")]
    if result.notebook in titles:
        blocks[0] += f" The chapter: {link(titles[result.notebook], f'../notebooks/{result.notebook}.ipynb')}"
    for name, rows in tables.items():
        present = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
        figures = {key: heading for key, heading in _FIGURES.items() if key in present}
        if "time_us" not in figures:  # Errors and counts have names of their own.
            figures = {key: key.replace("_", " ") for key in present if key not in ("table", "gpu", "evidence")}
        usual = [key for key, (value, _) in _USUAL.items() if all(row.get(key) == value for row in rows)]
        figures = {key: heading for key, heading in figures.items() if key not in usual}
        columns = {**{key: key for key in result.keys.get(name, ()) if key != "gpu"}, **figures}
        blocks.append(table(Table(rows, columns, title=name, notes=[_USUAL[key][1] for key in usual])))
    heading = escape(f"{result.notebook} on {result.gpu}, {result.date[:10] or 'undated'}")
    return page(f":::{{dropdown}} {heading}", *blocks, ":::")


def _predictions(gpu: Gpu, run: Result | None) -> str:
    if not run or not (rows := [row for row in run.rows if row["gpu"] == gpu.id and row.get("predicted_us")]):
        cause = "does not cover its target" if gpu.arch not in AMD_TARGETS else "has no stored prediction for it"
        return f"[The time model](../manual/predict.md) {cause}."
    ends = ("predicted_low_us", "predicted_high_us")
    rows = [row | {"range": " to ".join(format_value(row.get(end)) for end in ends)} for row in rows]
    lead = (
        f"[rooflab's kernels](../notebooks/kernels.ipynb) in {escape(rows[0].get('dtype'))}, with inputs in memory"
        f"{', on one die' * (gpu.dies > 1)}. Evidence: **modelled**, from the code of Triton "
        f"{escape(run.triton)} on {escape(run.date[:10])}. See [how far to trust a prediction](../manual/predict.md)."
    )
    wider = [row["kernel"] for row in rows if (row.get("predicted_high_us") or 0) > 1.1 * SPREAD * row["predicted_us"]]
    doubt = f"The range is wider for {', '.join(wider)}: too few published times check such code on this GPU."
    untimed = [row["kernel"] for row in run.rows if row["gpu"] == gpu.id and not row.get("predicted_us")]
    absence = f"There is no time for {', '.join(untimed)}, whose work depends on the values of its inputs."
    return page(
        lead,
        table(Table(rows, _PREDICTED, notes=[doubt] * bool(wider) + [absence] * bool(untimed))),
        f"For another size: `rooflab inspect matmul --gpu {gpu.id} --size M=512,N=4096,K=4096`.",
    )


def _kernel_points(gpu: Gpu, dtype: str, results: Sequence[Result]) -> list[dict[str, Any]]:
    """The kernels at their large size, as measured on the whole card."""
    points: dict[str, dict[str, Any]] = {}
    for row in (
        row for result in results if (result.notebook, result.gpu) == ("kernels", gpu.id) for row in result.rows
    ):
        rates = [row.get(key, 0) for key in ("time_us", "tflops", "gb_s")]
        wanted = (row["evidence"], row.get("size"), row.get("dtype")) == ("measured", "large", dtype)
        if wanted and all(type(rate) in (int, float) and 0 < rate < 1e18 for rate in rates):
            work = {"flops": row["tflops"] * row["time_us"] * 1e6, "bytes": row["gb_s"] * row["time_us"] * 1e3}
            points.setdefault(str(row.get("kernel")), {**row, **work})
    return list(points.values())


def gpu_page(
    gpu: Gpu, results: Sequence[Result], titles: Mapping[str, str], predictions: Result | None
) -> dict[str, bytes]:
    """The page and its plot, by file name. `results` were measured on this product, and `titles` name the chapters."""
    references: list[str] = []
    files = {}
    blocks = [f"# {escape(gpu.name)}", f"Name it as `--gpu {gpu.id}`. [Compare it with the others](index.md)."]
    if (dtype := matrix_dtype(gpu)) and gpu.bandwidth_gb_s:
        points = _kernel_points(gpu, dtype, results)
        plot = plot_roofline(gpu, dtype, points)
        files[f"{gpu.id}.png"] = plot.render()
        blocks += ["## Roofline", f"![{escape(plot.alt)}]({gpu.id}.png)"]
        blocks += ["The points are [rooflab's kernels](../notebooks/kernels.ipynb) at `large`."] if points else []
    else:
        blocks += ["## Roofline", "None can be drawn: its bandwidth or its 16-bit peak is not known."]
    blocks += ["## Specs", _specs(gpu, references), "## Peak and achievable rates", _ceilings(gpu, references)]
    blocks += ["## Predicted times", _predictions(gpu, predictions)] if gpu.vendor == "amd" else []
    nothing = "rooflab has timed nothing on this GPU. You can [send its results](../manual/results.md#a-gpus-results)."
    blocks += ["## Measurements", *([_measurements(result, titles) for result in results] or [nothing])]
    listed = (f"1. {web_link(address.partition('//')[2] or address, address)}" for address in references)
    blocks += ["## Sources", "\n".join(listed) or "The figures are from your own GPU file."]
    return {**files, f"{gpu.id}.md": page(*blocks).encode()}


def unlisted_page(label: str, results: Sequence[Result], titles: Mapping[str, str]) -> dict[str, bytes]:
    """The page of a GPU that has results and no specs."""
    lead = "This GPU is not in the spec table, so it has no roofline here."
    measurements = (_measurements(result, titles) for result in results)
    return {f"{label}.md": page(f"# {escape(label)}", lead, "## Measurements", *measurements).encode()}
