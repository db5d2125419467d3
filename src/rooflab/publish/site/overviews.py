"""The parts of the book's own pages that are computed. A page asks for one with `<!-- generated: NAME -->`."""

from collections.abc import Mapping, Sequence

from rooflab.hardware import AMD_TARGETS, Gpu, all_gpus, find_gpu
from rooflab.models.roofline import roofs
from rooflab.publish.site.gpu_page import PREDICTIONS, gpu_page, matrix_dtype, unlisted_page
from rooflab.publish.site.markup import Markdown, escape, joined, link, page, table
from rooflab.report.plots import Plot, bars
from rooflab.report.roofline_plot import plot_roofline
from rooflab.report.table import Table
from rooflab.store import Result

Measured = Mapping[str, Sequence[Result]]

_CHECKED: dict[str | None, str] = {**dict.fromkeys(AMD_TARGETS, "emulated only"), "sm_90": "compiled only"}
_COMPARED = {
    "gpu": "GPU", "arch": "Target", "compute_units": "CUs", "memory_gib": "GiB", "bandwidth_gb_s": "GB/s",
    "fp16": "fp16", "fp8": "fp8", "fp32": "fp32", "fp64": "fp64", "ridge": "Ridge",
}  # fmt: skip


def _product(label: str, gpus: Sequence[Gpu]) -> str:
    """The id of the product that a label such as mi300x-cpx belongs to; else the label."""
    return max((gpu.id for gpu in gpus if f"{label}-".startswith(f"{gpu.id}-")), key=len, default=label)


def _short(gpu: Gpu) -> str:
    return gpu.name.removeprefix("AMD ").removeprefix("NVIDIA ").removeprefix("Instinct ").removeprefix("GeForce ")


def _by_maker(gpus: Sequence[Gpu]) -> dict[str, list[Gpu]]:
    groups: dict[str, list[Gpu]] = {}
    for gpu in gpus:
        name = "NVIDIA" if gpu.vendor == "nvidia" else "AMD Radeon" if "Radeon" in gpu.name else "AMD Instinct"
        groups.setdefault(name, []).append(gpu)
    return groups


def _image(plot: Plot, path: str, files: dict[str, bytes]) -> str:
    files[path] = plot.render()
    return f"![{escape(plot.alt)}](/book/{path})"


def _comparison(gpus: Sequence[Gpu]) -> str:
    blocks = []
    for maker, members in _by_maker(gpus).items():
        rows = []
        for gpu in members:
            row = {**vars(gpu), **gpu.peak_tflops, "gpu": link(_short(gpu), f"{gpu.id}.md")}
            ridge = roofs(gpu, "fp16").peak.ridge if gpu.peak_tflops.get("fp16") else None
            row |= {"ridge": ridge and round(ridge)} | {key: "none" for key in ("fp8",) if key not in gpu.peak_tflops}
            rows.append(row | {key: f"{escape(row[key])}?" for key in gpu.unconfirmed if row.get(key)})
        blocks += [f"### {maker}", table(Table(rows, _COMPARED))]
    return page(*blocks)


def _against_peak(gpus: Sequence[Gpu], bandwidth: bool) -> Plot | Table:
    """Peak beside achievable, for the GPUs where both are known."""
    rows = []
    for gpu in gpus:
        key = "bandwidth" if bandwidth else matrix_dtype(gpu)
        if key and (peak := gpu.peaks[key]) and (ceiling := gpu.achievable.get(key)):
            name = _short(gpu) + ("" if key in ("bandwidth", "bf16") else f" ({key})")
            rows.append({"gpu": name, "roof": "peak", "rate": peak, "evidence": "published"})
            rows.append({"gpu": name, "roof": "achievable", "rate": ceiling.value, "evidence": ceiling.evidence})
    title, unit = ("Memory bandwidth", "GB/s") if bandwidth else ("Dense bf16 matrix multiplication", "TFLOP/s")
    note = "Each GPU's page gives the method and the source."
    return bars(rows, label="gpu", value="rate", series="roof", title=title, x_label=unit, note=note)


def _support(gpus: Sequence[Gpu], measured: Measured) -> str:
    def status(name: str, arch: str | None, system: str) -> str:
        runs = [run for run in measured.get(name, ()) if run.environment.get("os") == system]
        if runs:
            chapters = joined(f"{run.notebook} ({run.gpu})" if run.gpu != name else run.notebook for run in runs)
            return Markdown(f"**measured**: {chapters}")
        return _CHECKED.get(arch, "untested") if system == "Linux" else "untested"

    listed: dict[str, tuple[str, str | None]] = {gpu.id: (_short(gpu), gpu.arch) for gpu in gpus}
    listed |= {label: (label, None) for label in measured if label not in listed}
    rows = [
        {"GPU": link(name, f"/book/gpus/{label}.md"), "Target": arch}
        | {system: status(label, arch, system) for system in ("Linux", "Windows")}
        for label, (name, arch) in listed.items()
    ]
    return table(Table(rows))


def _measured_on(gpus: Sequence[Gpu], measured: Measured) -> str:
    known = {gpu.id: gpu for gpu in gpus}
    if not measured:
        return "This build holds no timings: nothing has been measured on any GPU."
    names = joined(link(known[label].name if label in known else label, f"/book/gpus/{label}.md") for label in measured)
    amd = any(str(run.environment.get("arch")).startswith("gfx") for runs in measured.values() for run in runs)
    absent = " **No AMD card has been timed**: what the book says of them is compiled, emulated, modelled or published."
    return f"The timings in this build are from: {names}.{'' if amd else absent}"


def _front_plot() -> Plot:
    """Multiplying `tokens` rows by an 8192 x 8192 matrix, at two bytes an element."""
    side = 8192
    points = [
        {
            "label": f"matmul {tokens} × {side} × {side}",
            "flops": 2 * tokens * side**2,
            "bytes": 2 * side * (side + 2 * tokens),
        }
        for tokens in (2, 32, 2048)
    ]
    return plot_roofline(find_gpu("mi300x"), "bf16", points)


def generate(results: Sequence[Result], titles: Mapping[str, str]) -> dict[str, bytes]:
    """Everything that comes from specs and results: files under gpus/, and the pages' parts under generated/."""
    gpus = all_gpus()
    measured: dict[str, list[Result]] = {}
    for result in results:
        if result.measured:
            measured.setdefault(_product(result.gpu, gpus), []).append(result)
    predictions = max((run for run in results if run.notebook == PREDICTIONS), key=lambda run: run.rank, default=None)
    pages = [gpu_page(gpu, measured.get(gpu.id, ()), titles, predictions) for gpu in gpus]
    labels = [gpu.id for gpu in gpus]
    pages += [unlisted_page(label, runs, titles) for label, runs in measured.items() if label not in labels]
    files = {f"gpus/{name}": content for made in pages for name, content in made.items()}
    parts = {
        "comparison": _comparison(gpus),
        "support": _support(gpus, measured),
        "measured-on": _measured_on(gpus, measured),
        "front-plot": _image(_front_plot(), "front-plot.png", files),
    }
    for name in ("bandwidth", "matmul"):
        shown = _against_peak(gpus, name == "bandwidth")
        parts[name] = _image(shown, f"gpus/_{name}.png", files) if isinstance(shown, Plot) else table(shown)
    return files | {f"generated/{name}": text.encode() for name, text in parts.items()}
