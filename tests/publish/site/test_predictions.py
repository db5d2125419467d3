"""The stored predictions that the GPUs' pages show. If one of these fails, run scripts/predict_kernels.py."""

import runpy

import pytest

from rooflab.files import bundled
from rooflab.hardware import find_gpu, software_versions
from rooflab.kernels import KERNELS
from rooflab.publish.site.gpu_page import PREDICTIONS, gpu_page
from rooflab.report.table import format_value
from rooflab.store import load_results

SCRIPT = runpy.run_path(str(bundled("book").parent / "scripts" / "predict_kernels.py"))


@pytest.fixture(scope="module")
def stored():
    return max(load_results(PREDICTIONS), key=lambda run: run.rank)


def test_every_gpu_that_the_model_covers_has_every_kernel(stored):
    wanted = {(gpu.id, kernel) for gpu in SCRIPT["covered_gpus"]() for kernel in KERNELS}
    assert {(row["gpu"], row["kernel"]) for row in stored.rows} == wanted
    text = gpu_page(find_gpu("rx9070xt"), [], {}, stored)["rx9070xt.md"].decode()
    for row in (row for row in stored.rows if row["gpu"] == "rx9070xt"):
        time = row.get("predicted_us")
        assert (f"| {row['kernel']} | {format_value(time)} |" if time else f"no time for {row['kernel']}") in text


@pytest.mark.parametrize(
    ("kernel", "gpu"), [("matmul", "mi300x"), ("flash_attention", "rx9070xt"), ("softmax", "mi355x")]
)
def test_they_are_what_todays_code_predicts(stored, kernel, gpu):
    [row] = [row for row in stored.rows if (row["kernel"], row["gpu"]) == (kernel, gpu)]
    tolerance = 0.05 if software_versions()["triton"] == stored.triton else 0.5
    assert SCRIPT["predict"](kernel, find_gpu(gpu))["predicted_us"] == pytest.approx(row["predicted_us"], rel=tolerance)
