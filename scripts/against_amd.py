"""Store rooflab's matmul and attention beside AMD's own binaries: `.venv/bin/python scripts/against_amd.py`.

It takes a seeded sample of the problems in data/timings.csv that AMD timed, and predicts rooflab's default kernel for
each. The kernels chapter shows the result. Run this after a change to those kernels or to the time model.
"""

import json
import os
import random
import tempfile

import torch

from rooflab import ops
from rooflab.backends import compile_launches
from rooflab.files import bundled
from rooflab.hardware import find_gpu, software_versions
from rooflab.kernels.workload import DTYPES, size_label
from rooflab.measure.benchmark import prediction
from rooflab.predict.constants import TIMER_US
from rooflab.predict.published import PublishedRow, timings
from rooflab.progress import progress
from rooflab.store import Result, Row
from rooflab.store.stamp import stamp
from rooflab.store.stored import store_result

NAME, PROBLEMS, SEED = "against_amd", 12, 0
HEAD_SIZE = 128


def work_of(row: PublishedRow) -> str | None:
    """None where rooflab has no kernel for the same work."""
    if row["set"] == "rocblas":  # Column-major TN is a linear layer's layout.
        return "matmul, against rocBLAS" if json.loads(row["config"])["layout"] == "TN" else None
    return {
        "AITER attention": "attention, against AITER",
        "AITER bf16 256x256": "large matmul, against AITER",
        "AITER bf16 split": "small matmul, against AITER",
    }.get(row["family"])


def sample() -> list[PublishedRow]:
    groups: dict[tuple[str, str], list[PublishedRow]] = {}
    for row in timings():
        if work := work_of(row):
            groups.setdefault((row["gpu"], work), []).append(row)
    return [row for key in sorted(groups) for row in random.Random(SEED).sample(groups[key], PROBLEMS)]


def compare(row: PublishedRow) -> Row:
    """Ours gets the same state of the caches. The published time is taken less what its timer adds."""
    shape, gpu = json.loads(row["shape"]), find_gpu(row["gpu"])

    def tensor(*sizes: int) -> torch.Tensor:
        return torch.empty(sizes, dtype=DTYPES[row["dtype"]], device="meta")

    if "tokens" in shape:
        heads = shape["heads"], shape["kv_heads"], shape["kv_heads"]
        inputs = (tensor(shape["batch"], shape["tokens"], count, HEAD_SIZE).transpose(1, 2) for count in heads)
        launches = compile_launches(ops.flash_attention, *inputs, shape["causal"], gpu=gpu)
    else:
        x, weight = tensor(shape["M"], shape["K"]), tensor(shape["N"], shape["K"])
        launches = compile_launches(ops.matmul, x, weight.T, gpu=gpu)
    ours_us = prediction(launches)["predicted_warm_us" if row["cache"] == "warm" else "predicted_us"]
    return {
        "table": "times", "evidence": "modelled", "gpu": gpu.id, "arch": gpu.arch, "work": work_of(row),
        "size": size_label(shape), "published_us": round(float(row["time_us"]) - TIMER_US[row["timer"]], 2),
        "amd_us": float(row["fitted_us"]), "ours_us": float(f"{ours_us:.4g}"), "source": row["source"],
    }  # fmt: skip


def main() -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as empty:  # Your own tunings do not belong in the book.
        os.environ.update(ROOFLAB_CONFIG=empty, ROOFLAB_CACHE=empty)
        for row in sample():
            progress(f"{row['gpu']} {row['shape']}")
            rows[row["gpu"], row["shape"]] = compare(row)
    result = Result(NAME, "mi300x", {}, stamp(software_versions()), list(rows.values()), {"times": ["work", "size"]})
    print(len(rows), "rows", *filter(None, store_result(result, bundled("data") / "results", replace=True)))


if __name__ == "__main__":
    main()
