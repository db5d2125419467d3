"""How the threads of a block work together: barriers, shuffles, and locks in LDS."""

from pathlib import Path

import pytest

import rooflab


@pytest.fixture(scope="module")
def waves(hipcc, tmp_path_factory):
    program = tmp_path_factory.mktemp("hip") / "waves"
    hipcc("--offload-arch=gfx942", "--offload-arch=gfx1201", Path(__file__).with_name("waves.hip"), "-o", program)
    return program


@pytest.mark.parametrize("gpu", ["mi300x", pytest.param("rx9070xt", marks=pytest.mark.wide)])
@pytest.mark.parametrize(
    ("kernel", "rule", "source"),
    [
        ("barrier_in_some_waves", "divergent-barrier", "__syncthreads"),
        ("barrier_in_some_lanes", "divergent-barrier", "__syncthreads"),
        ("barrier_in_a_loop", "divergent-barrier", "__syncthreads"),
        ("barrier_on_each_side", "divergent-barrier", "__syncthreads"),
        ("shuffle", "uninitialized", "__shfl_down"),
        ("lock", "race", "total++"),
        ("flag", "race", "value"),
        ("ticket", "race", "parts[wave]"),
        ("first_ticket", "race", "arrived"),
        ("clamped_rows", "race", "rows[row]"),
    ],
)
def test_a_fault_is_found_and_its_twin_passes(waves, gpu, kernel, rule, source):
    right, wrong = (rooflab.emulate(waves, kernel, *more, gpu=gpu) for more in ([], ["wrong"]))
    assert right.passed, right
    findings = [each for launch in wrong.launches for each in launch["findings"]]
    assert any(each["rule"] == rule and source in each["source"] for each in findings), wrong


def test_on_rdna_a_flag_in_lds_needs_fences_for_global_memory(waves):
    right, wrong = (rooflab.emulate(waves, "flag_for_global_memory", *more, gpu="rx9070xt") for more in ([], ["wrong"]))
    assert right.passed, right
    assert any("the writer signals before" in each["message"] for each in wrong.launches[0]["findings"]), wrong


def test_one_thread_may_signal_what_each_wave_has_written_back(waves):
    right, wrong = (rooflab.emulate(waves, "last_block", *more, gpu="mi300x") for more in ([], ["wrong"]))
    assert right.passed, right
    assert any("the writer signals before" in each["message"] for each in wrong.launches[0]["findings"]), wrong


@pytest.mark.parametrize(("gpu", "instruction"), [("mi300x", "s_set_gpr_idx_on"), ("rx9070xt", "v_movreld")])
def test_an_array_in_registers(waves, gpu, instruction):
    report = rooflab.emulate(waves, "register_array", gpu=gpu)
    assert report.passed and instruction in repr(report.assembly(0)), report


@pytest.mark.parametrize("kernel", ["lock", "flag", "register_array"])
def test_a_dry_run_raises_no_false_alarm(waves, kernel):
    report = rooflab.inspect(waves, kernel, gpu="mi300x")
    assert report.launches and report.outcome != "failed", report
