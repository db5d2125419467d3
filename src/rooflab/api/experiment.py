"""What chapters do with the variants of a kernel: compile, emulate and predict them for any GPU, and time them here.

A variant is a callable. Where it is a `functools.partial`, its plain keywords become fields of its row.
"""

import contextlib
import functools
import importlib.util
import io
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import MagicMock

from IPython.display import display

from rooflab.api.chapter import Chapter
from rooflab.api.emulate import emulate
from rooflab.backends import compile_launches, runs
from rooflab.backends.account import idle_kernels
from rooflab.backends.base import Settings, is_emulated
from rooflab.backends.dry_run import compile_only
from rooflab.checks.rules import ABOUT_SPEED, Finding
from rooflab.errors import MachineError, RooflabError
from rooflab.hardware import AMD_TARGETS, Gpu, example_gpu
from rooflab.kernels import find_workload
from rooflab.kernels.workload import Inputs, Workload, size_label
from rooflab.launch import Launch
from rooflab.measure.contest import Contender, Contest, fastest
from rooflab.measure.runner import running_on
from rooflab.report.table import Blocks, Report, Table
from rooflab.report.variants import provenance
from rooflab.store import Row

if importlib.util.find_spec("triton"):
    import triton
    import triton.language as tl
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.language.extra import libdevice
else:
    # A chapter's kernels must still be defined, for its stored and modelled evidence to show. None is ever launched.
    triton, tl, libdevice = MagicMock(jit=lambda function: function), MagicMock(), MagicMock()
    gluon, gl = triton, tl

__all__ = ["EVERY_TARGET", "Experiment", "gl", "gluon", "libdevice", "tl", "triton"]

EVERY_TARGET = (*AMD_TARGETS, "sm_90")
Variants = Mapping[str, Callable[..., Any]]
RowsOf = Callable[[Callable[..., Any], Gpu], list[Row]]

_COMPILED = {
    "gpu": "GPU", "variant": "variant", "matrix_instruction": "matrix instruction", "instructions": "instructions",
    "vgprs": "VGPRs", "spills": "spills", "lds_bytes": "LDS bytes", "waves_per_simd": "waves/SIMD",
    "load_bits": "load bits", "same_code_as": "same code as", "triton": "Triton", "error": "error",
}  # fmt: skip
_PREDICTION = (
    "predicted_us", "predicted_low_us", "predicted_high_us", "predicted_bound", "predicted_notes", "floor_us",
)  # fmt: skip
_PREDICTED = {
    "gpu": "GPU", "variant": "variant", "predicted_us": "predicted µs", "predicted_low_us": "from",
    "predicted_high_us": "to", "predicted_bound": "bound", "floor_us": "floor, µs", "findings": "findings",
    "predicted_notes": "notes", "triton": "Triton", "error": "error",
}  # fmt: skip
_NOT_SHOWN = (
    "gpu", "variant", "arch", "evidence", "table", "stored", "quick", "date", "findings", "image",
    "lds_conflict_cycles",
)  # fmt: skip
_TIMED = {
    "gpu": "GPU", "size": "size", "variant": "variant", "time_us": "µs", "low_us": "from", "high_us": "to",
    "verdict": "against the first", "relative_error": "error", "same_code_as": "same code as", "cache": "cache",
    "config": "configuration", "error": "not timed",
}  # fmt: skip


def _settings(variant: Callable[..., Any]) -> Row:
    keywords = variant.keywords if isinstance(variant, functools.partial) else {}
    return {name: value for name, value in keywords.items() if isinstance(value, int | float | str)}


def _errors(launches: Iterable[Launch]) -> Iterator[Finding]:
    return (finding for launch in launches for finding in launch.findings if finding.severity == "error")


def _findings(launches: Sequence[Launch]) -> Row:
    rules = {finding.rule for launch in launches for finding in launch.findings}
    return {"findings": sorted(rules), "faults": sorted({finding.rule for finding in _errors(launches)})}


def _compiler(launches: Sequence[Launch]) -> Row:
    """Triton's version, or the name of the other compiler that made the code."""
    other = next((each.request.compiler for each in launches if not each.request.triton), None)
    return {"triton": None, "compiler": other} if other else {"triton": triton.__version__}


def _row_of(launch: Launch) -> Row:
    """A kernel that does not compile has the line of the cell in its `error`."""
    lines = (f"line {each.line}: {launch.error}" for each in _errors([launch]) if launch.error)
    return launch.row() | _compiler([launch]) | _findings([launch]) | {"error": next(lines, launch.error)}


def _inspected(variant: Callable[..., Any], gpu: Gpu) -> list[Launch]:
    """The launches of a dry run in which torch has a GPU, as C++ kernels need."""
    [run] = runs.run_here(lambda: runs.Job(variant), [gpu], Settings(advises=False))
    if not run.launches:
        raise RooflabError(next(iter(run.stops), "the variant launched no kernel"))
    return run.launches


def _with_twins(rows: list[Row]) -> list[Row]:
    """Each row names the first earlier variant that has the same machine code."""
    first: dict[str, str] = {}
    for row in rows:
        twin = first.setdefault(row["code_hash"], row["variant"]) if row.get("code_hash") else row["variant"]
        row["same_code_as"] = None if twin == row["variant"] else twin
    return rows


def _once_for_each_error(rows_of: RowsOf) -> RowsOf:
    """clang's output is shown for the first variant that has an error, and not again for the others that share it."""
    seen: set[str] = set()

    def quieter(variant: Callable[..., Any], gpu: Gpu) -> list[Row]:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            rows = rows_of(variant, gpu)
        errors = {row["error"] for row in rows if row.get("error")}
        if not errors or errors - seen:
            print(printed.getvalue(), end="", file=sys.stderr)
        seen.update(errors)
        return rows

    return quieter


def race(contest: Contest, variants: Mapping[str, Any]) -> list[Row]:
    """A row for each variant, with its verdict against the first. Of a list, the fastest that is right counts."""
    lists = {name: each if isinstance(each, list) else [each] for name, each in variants.items()}
    calls = [(name, call) for name, each in lists.items() for call in each]
    timed = contest.time([contest.enter(f"{name} #{at}", call, library=True) for at, (name, call) in enumerate(calls)])
    rows, shown = [], list[Contender]()
    for name in lists:
        own = [each for each, (owner, _) in zip(timed, calls, strict=True) if owner == name]
        best = next(iter(fastest(own)), own[0])
        row = _settings(best.function) | next((launch.row() for launch in best.trace.launches), {}) | best.row()
        row |= {
            "evidence": "measured", "variant": name, "size": size_label(contest.shape), "dtype": contest.dtype,
            "code_hash": best.trace.code_hash, "candidates": len(fastest(own)), "error": row.pop("problem"),
            "verdict": next((best.against(first)["verdict"] for first in shown if first.timing), None),
            "same_code_as": next((each.name for each in shown if each.trace.same_as(best.trace)), None),
        }  # fmt: skip
        rows.append(row | {"time_us": None} if best.problem else row)
        shown.append(replace(best, name=name))
    return rows


class Experiment:
    """Runs variants for a chapter. Each method records its rows, folded away, and returns them for a closer look."""

    def __init__(self, chapter: Chapter, hip: bool = False) -> None:
        """With `hip`, the variants compile HIP kernels. Where that cannot be done, the methods give the stored rows."""
        self.chapter = chapter
        self.live = chapter.compiling
        self._is_hip = hip
        self._compile: Callable[..., list[Launch]] = _inspected if hip else compile_only
        self._dry_run: Callable[..., list[Launch]] = _inspected if hip else compile_launches
        if hip and self.live:
            from rooflab.frontends.torch.extensions import extension_tools

            try:
                extension_tools()
            except MachineError as error:
                self.live = False
                display(Table([], notes=[f"The tables about HIP show stored evidence, and edits do nothing: {error}."]))

    def gpus(self, targets: Sequence[str] | Gpu = EVERY_TARGET) -> list[Gpu]:
        """A product for each target; the chapter's own GPU stands for its target, or else comes last. Or one GPU."""
        if isinstance(targets, Gpu):
            return [targets]
        chosen = self.chapter.gpu
        return list(({target: example_gpu(target) for target in targets} | {chosen.arch: chosen}).values())

    def compile(
        self,
        table: str,
        variants: Variants | Callable[[Gpu], Variants],
        on: Sequence[str] = EVERY_TARGET,
        read: Callable[[Launch], Row] | None = None,
    ) -> list[Row]:
        """A row for each variant's first launch on each GPU of `gpus(on)`; without Triton, the stored rows.

        `variants` take no arguments and may depend on the GPU. `read` adds fields from a launch that compiled.
        """

        def rows_of(variant: Callable[..., Any], gpu: Gpu) -> list[Row]:
            launch = self._compile(variant, gpu=gpu)[0]
            return [_row_of(launch) | (read(launch) if read and not launch.error else {})]

        return self._each(table, variants, self.gpus(on), rows_of, ["variant"], _COMPILED)

    def predict(
        self,
        table: str,
        variants: Variants | Callable[[Gpu], Variants],
        on: Sequence[str] | Gpu = AMD_TARGETS,
        read: Callable[[Launch], Row] | None = None,
    ) -> list[Row]:
        """As `compile`, for AMD's GPUs, with a dry run's findings and predicted time. The rows are modelled."""

        def rows_of(variant: Callable[..., Any], gpu: Gpu) -> list[Row]:
            launch = self._dry_run(variant, gpu=gpu)[0]
            row = _row_of(launch) | {field: getattr(launch, field) for field in _PREDICTION}
            return [row | (read(launch) if read and not launch.error else {}) | {"evidence": "modelled"}]

        return self._each(table, variants, filter(is_emulated, self.gpus(on)), rows_of, ["variant"], _PREDICTED)

    def emulate(
        self,
        table: str,
        variants: Variants | Callable[[Gpu], Variants],
        read: Callable[[Any], Row | list[Row]],
        on: Sequence[str] | Gpu = AMD_TARGETS,
        key: Sequence[str] = (),
    ) -> list[Row]:
        """As `compile`, for AMD's GPUs, with each variant executed on the CPU. `read` makes a row of what it returns.

        Where `read` makes several, `key` names the columns that tell them apart. A variant that stops has an `error`.
        """

        def rows_of(variant: Callable[..., Any], gpu: Gpu) -> list[Row]:
            [run] = runs.run_here(lambda: runs.Job(variant), [gpu], Settings(emulate=True))
            failed = (f"line {each.line}: {each.message}" for each in _errors(run.launches))
            idle = (str(each) for each in idle_kernels(run.launches) if each.status == "unchecked")
            error = next(failed, run.stops[0]) if run.stops else next(idle, None)
            conflicts = sum((launch.counters or {}).get("lds_conflict_cycles", 0) for launch in run.launches)
            row = {"evidence": "emulated", "gpu": gpu.id, "arch": gpu.arch, **_compiler(run.launches), "error": error}
            row |= _findings(run.launches) | {"lds_conflict_cycles": None if error else conflicts}
            found = dict.fromkeys(key) if error else read(run.result)
            return [row | each for each in (found if isinstance(found, list) else [found])]

        return self._each(table, variants, filter(is_emulated, self.gpus(on)), rows_of, ["variant", *key], None)

    def explain(self, table: str, test: Callable[[], object], on: Gpu) -> Report:
        """What `rooflab.emulate` says of `test`: its errors, its explanations and its verdict, but no figures."""

        def rows_of(variant: Callable[..., Any], gpu: Gpu) -> list[Row]:
            report = emulate(variant, gpu=gpu, ignore=ABOUT_SPEED)
            blocks = [row for each in report.tables if isinstance(each, Blocks) for row in each.rows]
            said = {
                "blocks": [[row["heading"], *row["lines"]] for row in blocks],
                "explanations": report.explanations,
                "verdict": report.tables[-1].title,
                "stopped": report.stopped,
            }
            return [{"evidence": "emulated", "gpu": gpu.id, "arch": gpu.arch, **_compiler(report.compiled), **said}]

        rows = self._each(table, {table: test}, [on], rows_of, ["variant"], {"gpu": "GPU", "verdict": "verdict"})
        blocks = [{"heading": first, "lines": rest} for row in rows for first, *rest in row["blocks"]]
        tables: list[Table] = [Blocks(blocks)] if blocks else []
        for row in rows:
            # torch's message ends with the greatest differences, which the explanations give more briefly.
            stop = [f"It stopped: {row['stopped'].partition(' Greatest ')[0]}"] if row.get("stopped") else []
            tables.append(Table([], title=row["verdict"], notes=[*stop, *row["explanations"]]))
        return Report({}, [*tables, Table([], notes=[provenance(rows)])])

    def gather(self, table: str, rows_for: Callable[[Gpu], list[Row]], on: Sequence[str] | Gpu) -> list[Row]:
        """Modelled rows that the chapter makes itself for each AMD GPU. Each names its `variant`."""

        def rows_of(_: object, gpu: Gpu) -> list[Row]:
            made = {"evidence": "modelled", "gpu": gpu.id, "arch": gpu.arch, **_compiler([])}
            return [made | row for row in rows_for(gpu)]

        return self._each(table, {table: rows_for}, filter(is_emulated, self.gpus(on)), rows_of, ["variant"], None)

    def _each(
        self,
        table: str,
        variants: Variants | Callable[[Gpu], Variants],
        gpus: Iterable[Gpu],
        rows_of: RowsOf,
        key: Sequence[str],
        columns: Mapping[str, str] | None,
    ) -> list[Row]:
        rows: list[Row] = []
        rows_of = _once_for_each_error(rows_of) if self._is_hip else rows_of
        for gpu in gpus:
            if not self.live:
                stored = [row for row in self.chapter.stored(table) if row.get("arch") == gpu.arch]
                rows += [row for row in stored if row["gpu"] == stored[0]["gpu"]]
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fp8e4b8")  # The row's findings say the same, without a path.
                named = (variants(gpu) if callable(variants) else variants).items()
                made = [_settings(call) | {"variant": name} | row for name, call in named for row in rows_of(call, gpu)]
            rows += _with_twins(made)
        rest = {name: name.replace("_", " ") for row in rows for name in row if name not in _NOT_SHOWN}
        self.record(table, rows, key, columns or {"gpu": "GPU", "variant": "variant"} | rest)
        return rows

    def show(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`function(...)`, such as `rooflab.registers`; or why it cannot be had, so that the chapter goes on."""
        try:
            return function(*args, **kwargs)
        except RooflabError as error:
            return Table([], notes=[f"There is nothing to show: {error}"])

    def time(
        self,
        table: str,
        kernel: str,
        sizes: str | Sequence[str],
        variants: Mapping[str, Any] | Callable[[Workload], Mapping[str, Any]],
        dtype: str = "fp16",
        arrange: Callable[..., Inputs] = dict,
    ) -> list[Row]:
        """`race` on the inputs of a built-in kernel if this run is timing, and the stored rows of every other GPU.

        `variants` may be a function of the kernel's Workload. `arrange` may lay the inputs out differently.
        """
        rows: list[Row] = []
        if self.chapter.measuring and (device := self.chapter.device):
            workload = find_workload(kernel)
            entrants = variants(workload) if callable(variants) else variants
            for size in [sizes] if isinstance(sizes, str) else sizes:
                with running_on(device) as runner:
                    rows += race(Contest(workload, workload.shape(size), dtype, device, runner, arrange), entrants)
        return self.measured(table, rows, ["size", "variant"], _TIMED)

    def measured(self, table: str, rows: list[Row], key: Sequence[str], columns: Mapping[str, str]) -> list[Row]:
        """Record what was measured on the GPU present, if anything, together with what is stored for the others."""
        label = self.chapter.label
        own = [{**row, "evidence": "measured", "gpu": label, "arch": self.chapter.gpu.arch} for row in rows]
        stored = [row for row in self.chapter.stored(table) if row["evidence"] == "measured"]
        rows = own + [row for row in stored if not (own and row["gpu"] == label)]
        rows.sort(key=lambda row: not row["arch"].startswith("gfx"))
        self.record(table, rows, key, columns)
        return rows

    def record(self, table: str, rows: list[Row], key: Sequence[str], columns: Mapping[str, str]) -> None:
        """`Chapter.record`, with the table folded away and its empty columns left out."""
        if not rows:
            return
        filled = {name: text for name, text in columns.items() if any(row.get(name) is not None for row in rows)}
        count = "the row" if len(rows) == 1 else f"all {len(rows)} rows"
        self.chapter.record(table, rows, key, filled, fold=f"Show {count} ({rows[0]['evidence']})")
