"""All the built-in kernels at once, for the book: verified, timed, and compiled for AMD's targets."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rooflab.backends import compile_launches
from rooflab.hardware import Device, Gpu
from rooflab.kernels import KERNELS, find_workload
from rooflab.kernels.workload import Shape, size_label
from rooflab.measure.benchmark import baselines_of, bench_size
from rooflab.measure.candidate import Subject
from rooflab.measure.ceilings import copy_bandwidth_gb_s
from rooflab.measure.runner import running_on
from rooflab.measure.stages import STAGES, first_fault
from rooflab.measure.verification import stages_of
from rooflab.process import NO_GPU, in_children, step, usable_cores
from rooflab.progress import progress
from rooflab.store.row import Row

DTYPE = "bf16"
STREAMING = ("softmax", "layernorm", "rmsnorm", "cross_entropy", "rotary_embedding", "reduce")
Entry = tuple[str, str, Shape]
"""A kernel, a size's label and its axes."""

_WIDTHS = (128, 129, 143, 1024, 4096, 4111, 8192, 50257)
_STREAM_ELEMENTS = 2**27  # 256 MiB in bf16.
_PROCESS_BYTES = 5 * 2**30  # A GPU context, the largest inputs and their float64 reference.


def named_sizes(quick: bool = False) -> list[Entry]:
    """Every named size but `tiny` and `small`, where only the launch is timed; if `quick`, `large` alone."""
    return [
        (kernel, label, shape)
        for kernel in KERNELS
        for label, shape in find_workload(kernel).sizes.items()
        if (label == "large" if quick else label not in ("tiny", "small"))
    ]


def long_sizes(quick: bool = False) -> list[Entry]:
    """The sizes at which matmul and causal attention are usually quoted."""
    shapes: list[tuple[str, Shape]] = [("matmul", {"M": 8192, "N": 8192, "K": 8192})]
    shapes += [("flash_attention", {"B": 2, "H": 32, "S": S, "D": D}) for D in (64, 128) for S in (2048, 4096, 8192)]
    return [(kernel, size_label(shape), shape) for kernel, shape in (shapes[5:6] if quick else shapes)]


def streaming_sizes(quick: bool = False) -> list[Entry]:
    """At least 256 MiB of input for each memory-bound kernel, at each row width."""
    entries: list[Entry] = []
    for kernel in STREAMING:
        for width in (4096,) if quick else _WIDTHS:
            rows = 256 * -(-_STREAM_ELEMENTS // (256 * width))
            # Rotary embedding turns pairs, so its rows are even.
            lengths = (8, 32, rows // 256, width + width % 2) if kernel == "rotary_embedding" else (rows, width)
            shape = dict(zip(find_workload(kernel).sizes["large"], lengths, strict=True))
            entries.append((kernel, size_label(shape), shape))
    return entries


def _verify(kernel: str, dtype: str | None, device: Device) -> Iterator[Any]:
    return stages_of(Subject(kernel), dtype, device)


def _warm(entry: Entry, with_baseline: bool, device: Device) -> Iterator[None]:
    """Launch once, which leaves the compiled code in Triton's and inductor's caches on disk."""
    kernel, label, shape = entry
    workload = find_workload(kernel)
    step(f"{kernel} at {label}")
    with running_on(device) as runner:
        inputs = workload.inputs(shape, DTYPE, runner.where)
        workload.launcher(**inputs)
        if with_baseline and workload.compilable:
            baselines_of(workload)["torch.compile"](**inputs)
        del inputs
        torch.cuda.empty_cache()
    yield None


def verify_all(device: Device, quick: bool = False) -> list[Row]:
    """A row for each kernel's five stages. Nothing is timed yet, so spare cores compile what will be."""
    dtype = DTYPE if quick else None
    jobs: list[Any] = [functools.partial(_verify, kernel, dtype, device) for kernel in KERNELS]
    jobs += [functools.partial(_warm, entry, True, device) for entry in named_sizes(quick) + long_sizes(quick)]
    jobs += [functools.partial(_warm, entry, False, device) for entry in streaming_sizes(quick)]
    free_bytes = torch.cuda.mem_get_info(device.index)[0] if torch.cuda.is_available() else 0
    processes = min(usable_cores(), free_bytes // _PROCESS_BYTES)
    progress(f"verifying {len(KERNELS)} kernels")
    outcomes = in_children(jobs, processes) if processes > 1 else [[]] * len(KERNELS)
    rows = []
    for kernel, stages in zip(KERNELS, outcomes, strict=False):
        # Processes that share a GPU can run each other out of memory, so anything but a pass is tried again alone.
        if not isinstance(stages, list) or [stage.status for stage in stages] != ["passed"] * len(STAGES):
            stages = list(_verify(kernel, dtype, device))
        rows.append(
            {
                "kernel": kernel, "gpu": device.label, "evidence": "measured",
                **{stage.name.replace(" ", "_"): stage.status for stage in stages},
                "cases": sum(stage.cases for stage in stages), "worst": max(stage.worst or 0.0 for stage in stages),
                "problem": first_fault(stages),
            }
        )  # fmt: skip
    return rows


def bench_all(entries: Sequence[Entry], device: Device, with_baselines: bool = True) -> list[Row]:
    """A row for each entry, checked at its own size before it is timed."""
    rows, done = [], dict[tuple[str, str], Row]()
    for kernel, label, shape in entries:
        workload = find_workload(kernel)
        if not with_baselines:
            workload = replace(workload, baselines={}, compilable=None)
        if (key := (kernel, size_label(shape))) not in done:  # Some sizes have two names.
            progress(f"timing {kernel} at {label}")
            done[key] = bench_size(workload, label, shape, DTYPE, device).row
        rows.append(done[key] | {"size": label})
    return rows


def share_of_copy(device: Device, quick: bool = False) -> list[Row]:
    """The memory-bound kernels' bandwidth beside that of the faster of two plain copies, measured now."""
    copy_gb_s = copy_bandwidth_gb_s(device)
    entries = streaming_sizes(quick)
    return [
        row | {"width": [*shape.values()][-1], "copy_gb_s": copy_gb_s}
        | {"pct_copy": row["gb_s"] and 100 * row["gb_s"] / copy_gb_s}
        for row, (_, _, shape) in zip(bench_all(entries, device, with_baselines=False), entries, strict=True)
    ]  # fmt: skip


def marked(rows: Sequence[Row], verified: Sequence[Row]) -> list[Row]:
    """`rows`, in which those of a kernel that failed a stage say so. That keeps them out of every mean and plot."""
    faults = {row["kernel"]: row["problem"] for row in verified}
    return [row | {"problem": row["problem"] or faults[row["kernel"]]} for row in rows]


def _compile(kernel: str, gpu: Gpu) -> Iterator[Row]:
    """The first launch of each of its Triton kernels, but for those of one program, which only finish a sum."""
    workload, seen = find_workload(kernel), set()
    for launch in compile_launches(workload.launcher, gpu=gpu, **workload.inputs("large", DTYPE, "meta")):
        if launch.kernel not in seen and launch.grid != (1,):
            seen.add(launch.kernel)
            faults = sorted({finding.rule for finding in launch.findings if finding.severity != "note"})
            yield {**launch.row(), "kernel": kernel, "launch": launch.kernel, "warnings": ", ".join(faults) or "none"}


def compile_all(gpus: Sequence[Gpu]) -> list[Row]:
    """What each kernel compiles to on each of `gpus`, at `large` in bf16."""
    jobs = [functools.partial(_compile, kernel, gpu) for gpu in gpus for kernel in KERNELS]
    outcomes: Sequence[Any] = [None] * len(jobs)
    if (processes := min(usable_cores(), len(jobs) // 2)) > 2:  # With fewer, starting them costs what they save.
        outcomes = in_children(jobs, processes, variables=NO_GPU)
    return [
        row for job, rows in zip(jobs, outcomes, strict=True) for row in (rows if isinstance(rows, list) else job())
    ]
