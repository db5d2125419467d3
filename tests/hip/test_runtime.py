"""Built programs on the stand-in for the HIP runtime."""

import re

import psutil
import pytest

import rooflab

SET = 'extern "C" __global__ void set(int* out, int value) { out[threadIdx.x] = value; }'


def errors(report):
    return {
        each["rule"]: each for launch in report.launches for each in launch["findings"] if each["severity"] == "error"
    }


@pytest.mark.parametrize("gpu", ["mi300x", pytest.param("rx9070xt", marks=pytest.mark.wide)])
@pytest.mark.parametrize(
    ("scenario", "rule", "said"),
    [
        ("overrun", "out-of-bounds", "block 1 writes element 256 of `out`, which has 256"),
        ("unwritten", "uninitialized", "reaches the host"),
        ("past_a_variable", "out-of-bounds", "writes byte 79 of `table`, which has 64"),
        ("printed", "uninitialized", "is printed"),
        ("freed", "out-of-bounds", "has been freed"),
        ("null_stream", "race", "`in`, which a fill writes on another stream"),
        ("capture", "race", "on another stream"),
        ("nodes", "race", "on another stream"),
        ("cooperative", "launch-refused", "hipErrorCooperativeLaunchTooLarge"),
        ("assertion", "device-assert", "`threadIdx.x < limit`"),
        ("heap", "out-of-bounds", "reads byte 16 of 16 bytes from `malloc`"),
        ("never_waits", "out-of-bounds", "`out`"),
    ],
)
def test_a_fault_is_found_and_its_twin_passes(scenarios, gpu, scenario, rule, said):
    right, wrong = (rooflab.emulate(scenarios, scenario, *more, gpu=gpu) for more in ([], ["wrong"]))
    assert right.passed, right
    assert wrong.outcome == "failed" and said in errors(wrong)[rule]["message"], wrong


@pytest.mark.parametrize(
    "scenario", ["errors", "variables", "host_memory", "threads", "wrong_wait", "padding", "cooperative", "gate"]
)
def test_the_runtime_does_what_the_program_expects(scenarios, scenario):
    report = rooflab.emulate(scenarios, scenario, gpu="rx9070xt")
    assert report.passed, report


def test_the_device_is_the_one_that_was_named(scenarios, capfd):
    assert rooflab.emulate(scenarios, "properties", gpu=["mi300x", "rx9070xt"]).passed
    assert {"gfx942:sramecc+:xnack- 64 304 65536 2", "gfx1201 32 32 65536 4"} <= set(
        capfd.readouterr().err.splitlines()
    )


def test_source_that_the_program_compiles_is_checked_by_its_line(scenarios):
    finding = errors(rooflab.emulate(scenarios, "compiled_late", "wrong", gpu="mi300x"))["out-of-bounds"]
    assert (finding["file"], finding["line"]) == ("text", 2) and "threadIdx.x + SHIFT" in finding["source"]


def test_a_kernel_prints(scenarios, capfd):
    assert rooflab.emulate(scenarios, "assertion", gpu="rx9070xt").passed
    assert "thread 3 says 2.5" in capfd.readouterr().err


@pytest.mark.parametrize("scenario", ["host_memory", "wrong_wait"])
def test_pinned_memory_is_stale_until_the_host_waits(scenarios, scenario):
    report = rooflab.emulate(scenarios, scenario, "wrong", gpu="mi300x")
    assert (report.outcome, report.stopped) == ("failed", "the program exited with status 1")


@pytest.mark.parametrize(("more", "said"), [([], "hipErrorInvalidConfiguration"), (["wrong"], "at most 64")])
def test_a_refused_launch_fails_though_the_program_does_not_look(scenarios, more, said):
    report = rooflab.emulate(scenarios, "refused", *more, gpu="mi300x")
    assert report.outcome == "failed" and said in errors(report)["launch-refused"]["message"]


@pytest.mark.parametrize(
    ("scenario", "gpu", "outcome", "said"),
    [
        ("lacking", "mi300x", "incomplete", "hipMallocArray is not emulated"),
        ("nothing", "mi300x", "incomplete", "launched no kernel"),
        ("overrun", "mi355x", "incomplete", "none for gfx950; build it with --offload-arch=gfx950"),
        ("crash", "mi300x", "failed", "the program crashed (Segmentation fault)"),
    ],
)
def test_what_does_not_pass(scenarios, scenario, gpu, outcome, said):
    report = rooflab.emulate(scenarios, scenario, gpu=gpu)
    assert report.outcome == outcome and said in repr(report), report


def test_a_hang_leaves_a_report_and_no_process(scenarios, capfd):
    report = rooflab.emulate(scenarios, "hang", gpu="mi300x", timeout_s=4)
    assert report.outcome == "incomplete" and "still running after 4 s" in report.stopped and len(report.launches) == 1
    child = int(re.search(r"child (\d+)", capfd.readouterr().err)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_inspect_predicts_and_says_what_the_programs_check_is_worth(scenarios):
    report = rooflab.inspect(scenarios, "stops_early", gpu="mi300x")
    assert report.launches[0]["predicted_us"] > 0 and "its own check had no values" in repr(report)
    assert report.outcome == "incomplete" and "may have left out launches of" in repr(report)
    assert "out-of-bounds" in errors(rooflab.inspect(scenarios, "overrun", "wrong", gpu="mi300x"))


def test_a_code_object_is_loaded_by_a_program_and_read_alone(scenarios, hipcc, tmp_path, monkeypatch):
    (source := tmp_path / "set.hip").write_text(f"#include <hip/hip_runtime.h>\n{SET}", encoding="utf-8")
    hipcc(
        "--offload-arch=gfx942",
        "--offload-arch=gfx1100",
        "--genco",
        source,
        "-o",
        code := tmp_path / "set.co",
    )
    monkeypatch.setenv("CODE_OBJECT", str(code))
    assert (report := rooflab.emulate(scenarios, "module", gpu="mi300x")).passed, report
    read = rooflab.inspect(code)
    assert read.passed and "has no launch" in repr(read) and "global_store" in repr(read.assembly(0))
    assert {(each["kernel"], each["arch"], each["vgprs"]) for each in read.launches} == {
        ("set", "gfx942", 2),
        ("set", "gfx1100", 2),
    }
    with pytest.raises(rooflab.RooflabError, match="has no launch"):
        rooflab.emulate(code)
    with pytest.raises(rooflab.RooflabError, match="none for gfx950"):
        rooflab.inspect(code, gpu="mi355x")
