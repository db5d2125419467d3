import runpy
import statistics
from collections import defaultdict

import pytest

from rooflab.files import bundled
from rooflab.hardware import software_versions
from rooflab.kernels import KERNELS, find_workload
from rooflab.measure import suite
from rooflab.report import scores
from rooflab.store import load_results


@pytest.fixture
def tables(executed):
    return executed("kernels", gpu="mi300x", mode="compile")


def test_allclose_accepts_a_dropped_tail_and_rooflab_does_not(tables):
    assert [(row["allclose"], row["passed"]) for row in tables["judges"]] == [(True, True), (True, False)]


def test_all_eleven_compile_clean_and_nothing_is_timed(tables):
    rows = tables["compiled"]
    assert {row["kernel"] for row in rows} == set(KERNELS)
    assert {(row["arch"], row["spills"], row["warnings"]) for row in rows} == {("gfx942", 0, "none")}
    assert set(tables) == {"judges", "compiled", "emulated", "predicted"}


def test_all_eleven_are_right_by_emulation_and_none_is_predicted_to_beat_its_floor(tables):
    assert [(row["passed"], row["errors"]) for row in tables["emulated"]] == [(True, "none")] * len(KERNELS)
    assert all(0 < row["floor_us"] < row["predicted_us"] for row in tables["predicted"])


def test_seven_are_far_below_the_ridge_and_four_multiply_matrices():
    for work in map(find_workload, KERNELS):
        intensity = work.flops(work.sizes["large"]) / work.bytes(work.sizes["large"], 2)
        assert intensity > 200 if work.uses_matrix_cores else intensity <= 2
    assert sum(find_workload(name).uses_matrix_cores for name in KERNELS) == 4


def test_every_streaming_input_has_256_mib():
    entries = suite.streaming_sizes()
    for kernel, _, shape in entries:
        assert max(x.nbytes for x in find_workload(kernel).inputs(shape, "bf16", "meta").values()) >= 2**28


def test_means_are_geometric_and_leave_out_errors_and_unnamed_sizes():
    def row(kernel, size, speedup, verdict, problem=None):
        return dict(gpu="g", kernel=kernel, size=size, speedup=speedup, verdict=verdict, problem=problem)  # noqa: C408

    rows = [
        row("a", "large", 4.0, "faster"), row("a", "wide", 0.25, "slower"), row("a", "M=1", 9.0, "faster"),
        row("b", "large", 8.0, "faster"), row("b", "wide", 99.0, "faster", "impossible"),
    ]  # fmt: skip
    means = [(mean["geomean"], mean["worst"], mean["slower"]) for mean in scores.means(rows, pooled=("a", "b"))]
    assert means == [(pytest.approx(1), 0.25, 1), (pytest.approx(8), 8, 0), (pytest.approx(2), 0.25, 1)]


def test_the_times_of_a_kernel_that_failed_a_stage_are_errors():
    rows = [{"kernel": name, "size": "large", "time_us": 5.0, "problem": None} for name in "ab"]
    verified = [{"kernel": "a", "problem": "smoke failed"}, {"kernel": "b", "problem": None}]
    assert scores.at_large(suite.marked(rows, verified), "kernel") == [{"kernel": "b"}]


def test_the_table_in_full_is_the_chosen_gpus_or_else_an_amd_ones():
    rows = [{"gpu": "h100-sxm"}, {"gpu": "mi300x-cpx"}]
    assert [scores.nearest(rows, label) for label in ("h100-sxm", "rx9070xt")] == [rows[:1], rows[1:]]


def test_a_backend_that_declines_a_shape_is_not_shown_as_an_error():
    left_out = {"SDPA efficient": "RuntimeError: No available kernel. Aborting execution."}
    row = {"gpu": "mi300x", "kernel": "flash_attention", "size": "gqa", "problem": None, "left_out": left_out}
    assert scores.suite_notes([row]) == ["The baseline SDPA efficient has no kernel for these inputs (gqa)."]
    assert scores.control_notes([{"gpu": "h100-sxm"}]) and not scores.control_notes([{"gpu": "h100-sxm"}, row])


def test_what_the_chapter_says_of_amds_own_kernels():
    [run] = load_results("against_amd")
    speeds = defaultdict(dict)
    for row in run.rows:
        speeds[row["gpu"], row["work"].partition(",")[0]][row["size"]] = row["amd_us"] / row["ours_us"]
    means = {kind: statistics.geometric_mean(each.values()) for kind, each in speeds.items()}
    assert means.pop(("mi355x", "large matmul")) == pytest.approx(1, abs=0.05)
    assert len(means) == 4 and all(0.8 <= each <= 0.9 for each in means.values())
    worst = {kind: min(each, key=each.get) for kind, each in speeds.items()}
    assert worst["rx7900xtx", "matmul"].endswith("K=64") and worst["mi355x", "small matmul"].endswith("K=6144")


def test_the_stored_comparison_is_what_todays_code_predicts():
    script, [run] = runpy.run_path(str(bundled("book").parent / "scripts/against_amd.py")), load_results("against_amd")
    now, stored = script["compare"](script["sample"]()[24]), run.rows[24]
    assert (now["size"], now["amd_us"]) == (stored["size"], stored["amd_us"])
    tolerance = 0.05 if software_versions()["triton"] == run.triton else 1
    assert now["ours_us"] == pytest.approx(stored["ours_us"], rel=tolerance)
