"""Store the built-in kernels' predicted times for every AMD GPU: `.venv/bin/python scripts/predict_kernels.py`.

The GPUs' pages show them. They take minutes to make, so the book reads them from data/results/. Run this after a change
to a kernel, the time model or the spec table.
"""

import functools
import os
import tempfile
from collections.abc import Iterator

from rooflab.backends import compile_launches
from rooflab.files import bundled
from rooflab.hardware import AMD_TARGETS, Gpu, all_gpus, software_versions
from rooflab.kernels import KERNELS, find_workload
from rooflab.kernels.workload import size_label
from rooflab.measure.benchmark import prediction
from rooflab.predict.card import Card
from rooflab.process import NO_GPU, in_children, step, usable_cores
from rooflab.progress import progress
from rooflab.publish.site.gpu_page import PREDICTIONS
from rooflab.store import Result, Row
from rooflab.store.stamp import stamp
from rooflab.store.stored import store_result

SIZE, DTYPE = "large", "bf16"


def covered_gpus() -> list[Gpu]:
    return [gpu for gpu in all_gpus() if gpu.arch in AMD_TARGETS and Card.of(gpu)]


def predict(kernel: str, gpu: Gpu) -> Row:
    """The time of one call of the kernel's launcher, in the configuration that it chooses for that GPU."""
    workload = find_workload(kernel)
    launches = workload.working(compile_launches(workload.launcher, gpu=gpu, **workload.inputs(SIZE, DTYPE, "meta")))
    row = {"table": "times", "gpu": gpu.id, "evidence": "modelled", "kernel": kernel, "arch": gpu.arch}
    row |= {"size": size_label(workload.shape(SIZE)), "dtype": DTYPE}
    if not (times := prediction(launches)):
        if all(launch.work for launch in launches):  # It ran, but how much it does depends on its inputs' values.
            return row
        raise RuntimeError(f"{kernel} has no predicted time on {gpu.id}; see 'rooflab inspect {kernel} --gpu {gpu.id}'")
    times["floor_us"] = sum((launch.floor_us or 0) * launch.calls for launch in launches)
    return row | {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in times.items()}


def _for_kernel(kernel: str) -> Iterator[Row]:
    progress(kernel)
    for gpu in covered_gpus():
        step(f"{kernel} on {gpu.id}")
        yield predict(kernel, gpu)


def main() -> None:
    import predict_kernels  # A child cannot find a function of __main__.

    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as empty:  # Neither your own GPUs nor your tunings belong in the book.
        os.environ.update(ROOFLAB_CONFIG=empty, ROOFLAB_CACHE=empty)
        jobs = [functools.partial(predict_kernels._for_kernel, kernel) for kernel in KERNELS]
        for outcome in in_children(jobs, usable_cores(), variables=NO_GPU):
            if isinstance(outcome, Exception):
                raise SystemExit(str(outcome))
            rows += outcome
    result = Result(PREDICTIONS, "mi300x", {"size": SIZE}, stamp(software_versions()), rows, {"times": ["kernel"]})
    print(len(rows), "rows", *filter(None, store_result(result, bundled("data") / "results", replace=True)))


if __name__ == "__main__":
    main()
