"""Stored results are of today's kernels. When one is not, rerun its chapter and collect it.

Machine code depends on Triton's version, so each version checks the results that it made, and `make test` runs this
file again under each version that timed a kernel. On NVIDIA the hash also holds the registers that ptxas chose, so a
run must keep to Triton's own ptxas: see contributing.md.
"""

import json
import re
from pathlib import Path

import pytest
import triton

from rooflab.backends import compile_launches
from rooflab.files import bundled
from rooflab.kernels import KERNELS, find_workload
from rooflab.store.stored import read_result

RESULTS = [read_result(path) for path in sorted((bundled("data") / "results").glob("*/*.json"))]
ROOT = Path(__file__).parents[2]
MODEL_SHAPES = json.loads((ROOT / "benchmarks" / "model_shapes.json").read_text(encoding="utf-8"))


def stored(kernel, table):
    return [
        row
        for result in RESULTS
        if result.triton == triton.__version__ and result.notebook == "kernels"
        for row in result.rows
        if row["table"] == table and row["kernel"] == kernel
    ]


def launches_of(kernel, gpu, size, dtype="bf16", **options):
    workload = find_workload(kernel)
    return compile_launches(workload.launcher, gpu=gpu, **workload.inputs(size, dtype, "meta"), **options)


def code_hashes(*case, **options):
    """Of the first launch of each of its Triton kernels."""
    return {launch.kernel: launch.code_hash for launch in reversed(launches_of(*case, **options))}.values()


def test_make_runs_this_file_under_each_triton_that_timed_a_kernel():
    timed = [result.triton for result in RESULTS if any(row.get("time_us") for row in result.rows)]
    [listed] = re.findall(r"^TIMED_TRITONS := (.*)", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    assert {".".join(version.split(".")[:2]) for version in (*timed, MODEL_SHAPES["triton"])} == set(listed.split())


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("usual", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_compiled_rows(kernel, usual):
    rows = [row for row in stored(kernel, "compiled") if (row["arch"] in ("gfx942", "sm_90")) == usual]
    if not rows:
        pytest.skip(f"nothing is stored from Triton {triton.__version__}")
    assert [row["gpu"] for row in rows if row["code_hash"] not in code_hashes(kernel, row["gpu"], "large")] == []


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("usual", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_timed_rows(kernel, usual):
    rows = [row for row in stored(kernel, "bench") if (row["size"] == "large") == usual]
    if not rows:
        pytest.skip(f"nothing was timed with Triton {triton.__version__}")
    for row in rows:
        assert set(row["code_hash"].split("+")) >= set(code_hashes(kernel, row["gpu"], row["shape"])), row["size"]


def timed_in_other_chapters():
    """The rows in which a chapter timed one of the kernels beside its own."""
    known = {"rooflab": ("reduce_by_key", {})} | {f"rooflab.ops.{name}": (name, {}) for name in KERNELS}
    known |= {f"{each}-K": ("q8_matmul", {"variant": f"{each}_k"}) for each in ("single", "double")}
    return [
        pytest.param(result.triton, row, *known[row["variant"]], id=f"{result.gpu}-{result.notebook}-{row['variant']}")
        for result in RESULTS
        for row in result.rows
        if row.get("time_us") and row.get("variant") in known
    ]


@pytest.mark.parametrize(("version", "row", "kernel", "options"), timed_in_other_chapters())
def test_rows_of_the_other_chapters(version, row, kernel, options):
    if version != triton.__version__:
        pytest.skip(f"timed with Triton {version}")
    sizes = [row["size"], *[f"{row['size']},NT=1"] * (kernel == "matmul")]  # A row does not say how B was laid out.
    compiled = (set(code_hashes(kernel, row["gpu"], size, row["dtype"], **options)) for size in sizes)
    assert any(hashes <= set(row["code_hash"].split("+")) for hashes in compiled)


@pytest.mark.parametrize("work", ["few", "many", "decode", "prefill", "rows"])
@pytest.mark.parametrize("count", [3, pytest.param(None, marks=pytest.mark.wide)])
def test_the_readmes_run(work, count):
    if MODEL_SHAPES["triton"] != triton.__version__:
        pytest.skip(f"timed with Triton {MODEL_SHAPES['triton']}")
    for row in [row for row in MODEL_SHAPES["rows"] if row["work"] == work][:count]:
        launches = launches_of(row["kernel"], MODEL_SHAPES["gpu"], row["shape"])
        assert row["code_hash"].split("+") == [launch.code_hash for launch in launches], row["shape"]
