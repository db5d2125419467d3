"""One kernel beside its baselines at one size, and beside its predicted time."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rooflab.backends import dry
from rooflab.errors import RooflabError, machine_error
from rooflab.hardware import Device
from rooflab.hardware.target import Target
from rooflab.kernels.workload import Shape, Workload, size_label
from rooflab.launch import Launch
from rooflab.measure.candidate import Subject
from rooflab.measure.cases import dtype_name
from rooflab.measure.contest import OUT_OF_MEMORY, Contender, Contest, fastest
from rooflab.measure.own_operation import OwnOperation
from rooflab.measure.runner import is_out_of_memory, running_on
from rooflab.measure.stages import Stage, failure, run_stages
from rooflab.measure.trace import TorchCompiled
from rooflab.progress import progress
from rooflab.store.row import Row
from rooflab.user_code import explain

_PREDICTED = ("predicted_us", "predicted_warm_us", "predicted_low_us", "predicted_high_us")
_FIGURES = ("time_us", "baseline", "baseline_us", "speedup", "verdict", "tflops", "gb_s", "pct_roof")


@dataclass(frozen=True)
class Bench:
    """`row` is the kernel's, and has no time if `problem` says why; `baselines` has a row for each baseline."""

    row: Row
    baselines: list[Row] = field(default_factory=list)


def resolve_sizes(workload: Workload, sizes: Sequence[str | Shape]) -> dict[str, Shape]:
    """Shapes by their label: a size's name, or its axes. `all` is every named size."""
    each = [name for size in sizes for name in (workload.sizes if size == "all" else [size])]
    shapes = [workload.shape(size) for size in each]
    names = (size if isinstance(size, str) and "=" not in size else None for size in each)
    return {name or size_label(shape): shape for name, shape in zip(names, shapes, strict=True)}


def baselines_of(workload: Workload) -> dict[str, Callable[..., Any]]:
    # Without it, torch has no fast attention on several Radeons. Each baseline's answer is checked.
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
    compiled = {"torch.compile": TorchCompiled(workload.compilable)} if workload.compilable else {}
    return {**workload.baselines, **compiled}


def prediction(launches: Sequence[Launch]) -> Row:
    """The time model's figures for a call that makes these dry launches; empty unless it has them for each."""
    if not launches or any(launch.predicted_us is None for launch in launches):
        return {}
    times = {
        name: sum((getattr(launch, name) or launch.predicted_us or 0) * launch.calls for launch in launches)
        for name in _PREDICTED
    }
    costliest = max(launches, key=lambda launch: (launch.predicted_us or 0) * launch.calls)
    return times | {"predicted_bound": costliest.predicted_bound}


def _predicted(contest: Contest, ours: Contender) -> Row:
    """The prediction for the very code that was timed, on a whole AMD card."""
    workload, gpu = contest.workload, contest.device.gpu
    if not (gpu and gpu.architecture.is_amd and ours.timing and ours.trace.launches):
        return {}
    if Target.of(gpu).compute_units != contest.device.compute_units:
        return {}
    from rooflab.kernels.launch import tunings_of  # The chapters import this module where there is no Triton.

    tunings = tunings_of(workload.name, contest.device.label) if not isinstance(workload, OwnOperation) else None
    saved = tunings and tunings.find(contest.dtype, contest.shape)
    timed = {launch.code_hash for launch in ours.trace.launches}
    for config in [None, saved] if saved else [None]:
        launches: list[Launch] = []
        try:
            with dry(gpu, launches.append):
                workload.launcher(**workload.inputs(contest.shape, contest.dtype, "meta"), config=config)
        except Exception as error:  # A launcher may need real values. The measurement stands without a prediction.
            progress(f"no prediction: {explain(error)}")
            break
        # Of an autotuner's configurations, the one that it chose.
        same = [launch for launch in launches if launch.code_hash in timed]
        if {launch.code_hash for launch in same} == timed:
            return prediction(workload.working(same))
    return {}


def _beside_baselines(contest: Contest, **timer: Any) -> Bench:
    if (ours := contest.enter("the kernel", contest.workload.launcher)).problem:
        return Bench(ours.row())
    baselines = [contest.enter(name, each, library=True) for name, each in baselines_of(contest.workload).items()]
    ours, *baselines = contest.time([ours, *baselines], **timer)
    row = ours.row() | {
        "code_hash": ours.trace.code_hash,
        "baselines_us": {each.name: each.row()["time_us"] for each in baselines if not each.problem},
        "left_out": {each.name: each.problem for each in baselines if each.problem},
    }
    for best in fastest(baselines)[:1]:
        row |= {"baseline": best.name, "baseline_us": best.row()["time_us"], "baseline_timer": best.row()["timer"]}
        row |= ours.against(best)
    others = [{"baseline": each.name, **each.row(), **ours.against(each)} for each in baselines]
    return Bench(row | _predicted(contest, ours), others)


def bench_size(workload: Workload, label: str, shape: Shape, dtype: str, device: Device, **timer: Any) -> Bench:
    """Check the kernel and its baselines at this size, then time them together. `timer` goes to `time_contenders`."""
    names = {"kernel": workload.name, "gpu": device.label, "evidence": "measured", "size": label, "dtype": dtype}
    with running_on(device) as runner:
        try:
            result = _beside_baselines(Contest(workload, shape, dtype, device, runner), **timer)
        except RooflabError:
            raise
        except Exception as error:
            if not is_out_of_memory(error) and (fault := machine_error(error)):
                raise fault from None
            result = Bench({"problem": OUT_OF_MEMORY if is_out_of_memory(error) else explain(error)})
    row = {**names, "shape": size_label(shape), **dict.fromkeys(_FIGURES), **result.row}
    return Bench(row, [names | each for each in result.baselines])


def verify_and_bench(
    subject: Subject, sizes: Sequence[str | Shape], dtype: str | None, device: Device
) -> Iterator[Stage | Bench]:
    """The five stages in `dtype`, and then, unless one failed, a Bench for each size."""
    with running_on(device) as runner:
        workload = subject.load()
        dtype, shapes, stages = dtype_name(workload, dtype), resolve_sizes(workload, sizes), []
        progress(f"verifying {subject.name} in {dtype}")
        for stage in run_stages(workload, dtype, runner):
            stages.append(stage)
            yield stage
    for label, shape in () if failure(stages) else shapes.items():
        progress(f"timing {subject.name} at {label}")
        subject.forget_shapes()
        yield bench_size(workload, label, shape, dtype, device)
