"""The time of a script's or a HIP program's own kernels on the card, as a profiler gives it."""

import functools
import os
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from rooflab.backends.runs import run_script
from rooflab.errors import MachineError
from rooflab.hardware import Device
from rooflab.hardware.detect.programs import locate
from rooflab.measure.timing import Timing, median_interval, verdict
from rooflab.process import Died, guarded, in_child
from rooflab.profiles.labels import short_name
from rooflab.profiles.read import files_in, read_profile
from rooflab.profiles.totals import Totals
from rooflab.store.row import Row
from rooflab.store.trials import Entry
from rooflab.user_code import explain

_RUNS = 5

Profiled = Callable[[Path], Path]
"""Runs the program once, and gives its profile, which it has written in this folder."""


class NotTimed(Exception):
    """The program failed on the card, or did other work there than in its trial."""


def _script_under_profiler(path: Path, arguments: Sequence[str], index: int, trace: Path) -> Iterator[str]:
    torch.cuda.set_device(index)
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # At the end of each cycle, and there is only one.
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run_script(path, arguments)
            torch.cuda.synchronize()
    except (Exception, SystemExit) as error:
        yield explain(error)
    else:
        profile.export_chrome_trace(str(trace))


def profiled_script(path: Path, arguments: Sequence[str], device: Device, timeout_s: float) -> Profiled:
    def run(folder: Path) -> Path:
        job = functools.partial(_script_under_profiler, path, arguments, device.index or 0, folder / "trace.json")
        try:
            # After the first run, an autotuner then launches only its winner.
            failures = list(in_child(job, timeout_s, {"TRITON_CACHE_AUTOTUNING": "1"}))
        except Died as death:
            failures = [str(death)]
        if failures:
            raise NotTimed(failures[0])
        return folder / "trace.json"

    return run


def _run_tool(tool: str, arguments: Sequence[str], what: str, timeout_s: float, **variables: str) -> None:
    if (program := locate(tool)) is None:
        raise MachineError(f"a HIP program is timed with ROCm's {tool}, which is not on PATH or in ROCM_PATH")
    command, env = [program, *arguments], os.environ | variables
    with guarded(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env) as process:
        try:
            output = process.communicate(timeout=timeout_s)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise NotTimed(f"{what} had not ended after {timeout_s:g} s") from None
    if process.returncode:
        raise NotTimed(f"{what} exited with status {process.returncode}: {' '.join(output.split())[-300:]}")


def profiled_program(
    source: Path, flags: Sequence[str], arguments: Sequence[str], device: Device, timeout_s: float
) -> Profiled:
    """It is built by ROCm's own compiler, once."""
    index, visible = device.index or 0, os.environ.get("HIP_VISIBLE_DEVICES")
    only = visible.split(",")[index] if visible else str(index)

    def run(folder: Path) -> Path:
        if not (program := folder.parent / "program").exists():
            build = ["-O3", f"--offload-arch={device.arch}", str(source.resolve()), *flags, "-o", str(program)]
            _run_tool("hipcc", build, "hipcc", timeout_s)
        tracing = ["--kernel-trace", "--output-format", "csv", "--output-directory", str(folder), "--", str(program)]
        _run_tool("rocprofv3", [*tracing, *arguments], "the program", timeout_s, HIP_VISIBLE_DEVICES=only)
        return folder

    return run


def _kernels_us(profile: Path, kernels: Mapping[str, int]) -> float:
    found: dict[str, list[Totals]] = defaultdict(list)
    for name, totals in read_profile(files_in(profile)).kernels.items():
        found[short_name(name.removesuffix(".kd"))].append(totals)
    for name, calls in kernels.items():
        if (made := sum(each.calls for each in found[name])) != calls:
            raise NotTimed(f"the card launched {name} {made} times, and the modelled trial {calls}")
    return sum(each.time_ns for name in kernels for each in found[name]) / 1e3


def time_kernels(profiled: Profiled, kernels: Mapping[str, int]) -> Timing:
    """Of these kernels, each with its number of calls, over several runs. One before those compiles and tunes."""
    with tempfile.TemporaryDirectory(prefix="rooflab-") as scratch:
        profiles = []
        for run in range(1 + _RUNS):
            (folder := Path(scratch, str(run))).mkdir()
            profiles.append(profiled(folder))
        return Timing(*median_interval([_kernels_us(each, kernels) for each in profiles[1:]]), 0, "profiler")


def against_best(timing: Timing, best: Entry | None) -> Row:
    """The verdict, its reason and the times. `best` has the times of its own runs, which came earlier."""
    row = {"time_us": timing.time_us, "low_us": timing.low_us, "high_us": timing.high_us}
    times = f"{timing.time_us:.4g} µs"
    if best is None or not best.time_us:
        return row | {"verdict": "keep", "reason": f"the first version that passes: {times}"}
    speedup = best.time_us / timing.time_us
    said = verdict(timing, Timing(best.time_us, best.low_us or best.time_us, best.high_us or best.time_us, 0))
    change = "within noise of" if said == "same" else f"{max(speedup, 1 / speedup):.2f}x {said} than"
    return row | {
        "best_us": best.time_us, "speedup": speedup, "verdict": "keep" if said == "faster" else "revert",
        "reason": f"{change} the best: {times} against {best.time_us:.4g}",
    }  # fmt: skip
