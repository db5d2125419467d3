import contextlib
import json
import os
import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import rooflab
from rooflab.errors import MachineError
from rooflab.hardware import AMD_TARGETS
from rooflab.kernels import KERNELS
from rooflab.report.baseline import Baseline
from rooflab.verdict import Entry

KERNEL = """\
import os, sys, time
import torch, triton, triton.language as tl

@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, mask=at < n), mask=at < n)  # <b>é

def copied(x, warps=4):
    assert x.is_cuda
    y = torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel(), 2048, num_warps=warps)
    return y
"""
EVEN, ODD = (torch.empty(n, dtype=torch.float16, device="meta") for n in (2**22, 2**22 + 1))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def save(text="", name="mine.py", head=KERNEL, encoding="utf-8"):
        (tmp_path / name).write_text(head + text, encoding=encoding)
        return name

    return save


@pytest.fixture
def copied(write, tmp_path):
    return runpy.run_path(str(tmp_path / write()))["copied"]


def rules(report):
    return [finding["rule"] for launch in report["launches"] for finding in launch["findings"]]


def test_a_script_runs_with_its_arguments_for_each_gpu(cli, write):
    write("raise RuntimeError('the working folder must not shadow what rooflab imports')", "tempfile.py", head="")
    script = write(
        "if __name__ == '__main__':\n"
        "    print('said by the script')\n"
        "    x = torch.randn(int(sys.argv[2])).half().cuda()\n"
        "    assert torch.allclose(copied(x), x)\n"
        "    copied(x, 32)\n"
        "    copied(x[1:])\n"
    )
    result = cli("inspect", script, "--gpu", "mi300x", "--gpu", "RX 9070 XT", "--json", "--", "--n", 2**30)
    assert result.status == 1 and result.data["stopped"] is None and result.data["placeholders"] == ["mine.py:17"]
    launches = result.data["launches"]
    assert [launch["gpu"] for launch in launches] == ["mi300x"] * 3 + ["rx9070xt"] * 3
    errors = [[each["rule"] for each in launch["findings"] if each["severity"] == "error"] for launch in launches]
    assert errors == [[], ["too-many-threads"], [], [], [], []]
    assert launches[0]["grid"] == [2**19] and launches[0]["findings"] == []
    [narrow] = launches[2]["findings"]
    assert (narrow["rule"], narrow["file"], narrow["line"]) == ("narrow-loads", "mine.py", 7)
    assert "no values were computed" in result.data["notes"][0] and "placeholders" in result.data["notes"][1]


def test_the_guide_of_a_finding_can_be_opened_from_any_folder(cli, write):
    out = cli("inspect", write("copied(torch.ones(2**22).half().cuda()[1:])"), "--gpu", "mi300x").out
    folder = Path(out.split("The guides are in ")[1].strip())
    page, heading = re.search(r"see: knowledge/(\S+)#(\S+)", out).groups()
    assert f"# {heading.replace('-', ' ')}" in (folder / page).read_text(encoding="utf-8").lower()


def test_a_crash_of_the_compiler_hides_nothing(write):
    script = write(
        "@triton.constexpr_function\ndef crash():\n    os._exit(134)\n"
        "@triton.jit\ndef fatal():\n    crash()\n"
        "fatal[(1,)]()\ncopied(torch.empty(2**22, device='cuda'))\n",
        encoding="utf-16",
    )
    report = rooflab.inspect(script, gpu="mi300x")
    assert [launch["kernel"] for launch in report.launches] == ["fatal", "copy"] and rules(report) == ["compile-error"]
    assert report.stopped is None and "<b>é" in repr(report.assembly(1))


def test_a_crash_of_the_script_is_a_stop(cli, write):
    result = cli("inspect", write("import os; os._exit(3)", head=""), "--gpu", "mi300x")
    assert result.status == 1 and "It stopped early: the process exited with status 3" in result.out


def test_a_script_that_hangs_is_stopped(cli, write):
    result = cli("inspect", write("import time; time.sleep(600)", head=""), "--gpu", "mi300x", "--timeout", 0.5)
    assert result.status == 1 and "still running after 0.5 s" in result.out


def test_a_test_suite_is_inspected_through_its_runner(cli, write):
    write(
        "def test_it():\n    x = torch.ones(2**22).cuda()\n    torch.testing.assert_close(copied(x), x)\n", "test_it.py"
    )
    result = cli("inspect", "--gpu", "gfx1201", "--strict", "--json", "-m", "pytest", "test_it.py", "--", "-q")
    assert result.status == 0 and [launch["kernel"] for launch in result.data["launches"]] == ["copy"]
    assert result.data["stopped"] is None and result.data["placeholders"] == ["test_it.py:16"]


@pytest.mark.wide
@pytest.mark.skipif(find_spec("liger_kernel") is None, reason="needs `pip install --no-deps liger-kernel`")
def test_ligers_ops_compile_forward_and_backward():
    script = os.path.join(os.path.dirname(__file__), os.pardir, "backends", "liger_ops.py")
    report = rooflab.inspect(script, "rms_norm", "swiglu", "cross_entropy", gpu="mi300x")
    kernels = {launch["kernel"] for launch in report.launches}
    # Its backward pass compares the gradient with 1 on the host, and launches a kernel only if they differ.
    [doubt] = [each["text"] for each in report.account if each["status"] in ("failed", "unchecked")]
    assert "cross_entropy.py" in doubt and "decided whether a kernel is launched" in doubt and report.stopped is None
    assert {"_rms_norm_forward_kernel", "_rms_norm_backward_kernel", "liger_cross_entropy_kernel"} <= kernels


def test_a_candidate_is_launched_at_the_size_asked_for(cli, write):
    candidate = write("KERNEL_TYPE = 'softmax'\ndef kernel_fn(x):\n    return copied(x)\n")
    result = cli("inspect", candidate, "--gpu", "mi300x", "--size", "R=1024,C=4096", "--dtype", "fp32", "--json")
    [launch] = result.data["launches"]
    assert result.status == 0 and launch["grid"] == [2048] and launch["load_widths"] == {"128": 2}


def test_a_built_in_kernel_prints_its_code(cli):
    result = cli("inspect", "matmul", "--gpu", "mi300x", "--dtype", "fp16", "--strict", "--assembly")
    assert result.status == 0 and "rooflab/kernels/" in result.out and "Passed: 0 errors, 0 warnings" in result.out
    assert result.out.count("v_mfma_f32") > 8


@pytest.mark.wide
@pytest.mark.parametrize("kernel", KERNELS)
def test_our_kernels_get_no_warning(kernel):
    assert rooflab.inspect(kernel, gpu=["mi300x", "rx9070xt"], strict=True).ok


def test_all_means_the_seven_amd_targets(copied):
    report = rooflab.inspect(copied, EVEN, gpu=["all", "mi300x"], strict=True)
    assert tuple(launch["arch"] for launch in report.launches) == AMD_TARGETS and report.ok


def test_warnings_fail_only_when_strict_and_not_ignored(copied):
    assert rooflab.inspect(copied, ODD, gpu="mi355x").ok
    assert not rooflab.inspect(copied, ODD, gpu="mi355x", strict=True).ok
    ignoring = rooflab.inspect(copied, ODD, gpu="mi355x", strict=True, ignore="narrow-loads,small-grid")
    assert ignoring.ok and not rules(ignoring)


def test_stopping_early_keeps_the_launches_and_is_incomplete(copied):
    def half_done(x):
        copied(x)
        raise ValueError("no\nmore")

    report, line = rooflab.inspect(half_done, EVEN, gpu="mi300x"), half_done.__code__.co_firstlineno + 2
    assert len(report.launches) == 1 and report.stopped == f"{__file__}:{line}: ValueError: no more"
    assert report.stopped in repr(report) and "Incomplete" in repr(report) and not (report.ok or report.passed)


def test_launching_nothing_is_incomplete():
    report = rooflab.inspect(torch.relu, EVEN, gpu="mi300x")
    assert report.outcome == "incomplete" and "relu launched no kernel; only" in repr(report)
    assert "ZeroDivisionError" in rooflab.inspect(lambda: 1 / 0, gpu="mi300x").stopped


def test_a_baseline_fails_only_on_new_findings(copied, write, tmp_path):
    old = json.dumps(rooflab.inspect(copied, ODD, gpu="mi300x").data, indent=2)
    write(old, "old.json", head="PS> rooflab inspect mine.py --json\n", encoding="utf-16")
    moved = runpy.run_path(str(tmp_path / write(name="moved.py", head="\n\n" + KERNEL)))["copied"]
    options = {"strict": True, "baseline": "old.json"}
    same = rooflab.inspect(moved, ODD, gpu="mi300x", **options)
    assert same.ok and rules(same) == ["narrow-loads"] and "narrow-loads" not in repr(same)
    assert not rooflab.inspect(moved, ODD, gpu="mi300x", warps=32, **options).ok
    assert not rooflab.inspect(moved, ODD, gpu="mi355x", **options).ok


def test_a_baseline_knows_a_stop_that_moved(write):
    old = Baseline.read(write('{"launches": [], "stopped": "a.py:3: KeyError: 1"}', "old.json", head=""))
    assert old.has(Entry("script", "unchecked", "a.py:9: KeyError: 1"))
    assert not old.has(Entry("script", "unchecked", "a.py:3: KeyError: 2"))


def test_a_notebook_shows_assembly_beside_source_and_keeps_text_as_text(copied):
    report = rooflab.inspect(copied, torch.ones(4097, dtype=torch.float16), gpu="mi300x")
    [row] = report.assembly(only="buffer_load").rows
    assert row["place"] == "mine.py:7" and row["source"].startswith("tl.store") and len(row["instructions"]) == 8
    for page in (report._repr_html_(), report.assembly()._repr_html_()):
        assert "&lt;b&gt;é" in page and "<b>" not in page
    with pytest.raises(rooflab.RooflabError, match="numbered 0 to 0"):
        report.assembly(1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a built-in kernel"),
        (["matmull"], "did you mean matmul"),
        (["gone.py"], "cannot read gone.py"),
        (["."], "-m pytest ."),
        (["broken.py"], "broken.py:2: this is not valid Python"),
        (["binary.py"], "not valid Python"),
        (["mine.py", "8"], "after `--`"),
        (["mine.py", "--size", "large"], "--size is for built-in kernels"),
        (["mine.py", "--gpu", "mi300z"], "mi300x"),
        (["mine.py", "--ignore", "spill"], "did you mean spills"),
        (["mine.py", "--baseline", "mine.py"], "not a baseline"),
        (["mine.py", "--timeout", "nan"], "timeout"),
        (["matmul", "--size", "M=1"], "lacks N, K"),
        (["matmul", "--dtype", "int4"], "not 'int4'"),
    ],
)
def test_bad_input_gets_one_line(cli, write, arguments, cause):
    write()
    write("\ndef (", "broken.py", head="")
    write("abc\0", "binary.py", head="")
    result = cli("inspect", *arguments)
    assert (result.status, result.out) == (2, "") and cause in result.err and result.err.count("\n") == 1


def test_the_help_says_that_the_script_is_executed(capsys, cli):
    with pytest.raises(SystemExit):
        cli("inspect", "--help")
    assert "is executed" in " ".join(capsys.readouterr().out.lower().split())


def test_a_baseline_knows_its_failing_tests_and_no_others(cli, write, tmp_path, monkeypatch):
    write(
        "def test_needs_values():\n    x = copied(torch.ones(2**22).cuda())\n    assert x.sum() > 1\n"
        "def test_other():\n    assert 'BREAK' not in os.environ\n",
        "test_it.py",
    )
    command = ("inspect", "--gpu", "mi300x", "--json", "-m", "pytest", "test_it.py")
    first = cli(*command)
    assert (first.status, first.data["outcome"]) == (1, "incomplete") and "-packages" not in first.out
    (tmp_path / "old.json").write_text(first.out, encoding="utf-8")
    monkeypatch.setenv("BREAK", "1")
    broken = cli(*command, "--baseline", "old.json")
    [new] = [note for note in broken.data["notes"] if note.startswith("It stopped early")]
    assert broken.status == 1 and "test_other" in new


def test_a_known_stop_passes_and_a_kernel_that_vanished_does_not(copied, write):
    def stops(x, launch=copied):
        launch(x)
        raise KeyError("known")

    old = rooflab.inspect(stops, EVEN, gpu="mi300x").data
    assert rooflab.inspect(stops, EVEN, gpu="mi300x", baseline=write(json.dumps(old), "old.json", head="")).passed
    more = old | {"launches": [*old["launches"], old["launches"][0] | {"kernel": "gone"}]}
    report = rooflab.inspect(stops, EVEN, gpu="mi300x", baseline=write(json.dumps(more), "old.json", head=""))
    assert report.outcome == "incomplete" and "gone on gfx942" in repr(report)


def test_a_cache_that_cannot_be_written_is_the_machines_fault_even_if_the_code_catches_it(copied, write, monkeypatch):
    def careless(x):
        with contextlib.suppress(Exception):
            copied(x)

    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.join(write(name="file"), "cache"))
    for command, x in [(rooflab.inspect, EVEN), (rooflab.emulate, torch.ones(4))]:
        with pytest.raises(MachineError, match="file"):
            command(careless, x, gpu="mi300x")


def test_launches_are_told_apart_by_sizes_and_scalars_and_counted(copied):
    report = rooflab.inspect(lambda x: [copied(x[:n]) for n in (4096, 4000, 4096)], EVEN, gpu="mi300x")
    seen = [(each["arguments"]["n"], each["calls"], each["counters"]["read_bytes"]) for each in report.launches]
    assert seen == [(4096, 2, 8192), (4000, 1, 8000)] and "n=4000" in repr(report)


KERNELS_OF_A_LIBRARY = """
@triton.jit
def pick(x, index, y):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + tl.load(index + at)))

@triton.jit
def either(x, y, out, first):
    if tl.program_id(0) < first:
        source = x + tl.program_id(0) * 256
    else:
        source = y + (tl.program_id(0) - first) * 256
    tl.store(out + tl.arange(0, 256), tl.load(source + tl.arange(0, 256)))

@triton.jit
def uneven(x):
    tl.store(x + tl.arange(0, 3), 0)

def library(x):
    uneven.warmup(x, grid=(1,))
    pick[(4,)](x, x.new_empty(4096, dtype=torch.int32), x.new_empty(4000))
    copied(x)
"""


@pytest.fixture
def library(write, tmp_path):
    return runpy.run_path(str(tmp_path / write(KERNELS_OF_A_LIBRARY)))


def test_a_dry_run_finds_faults_says_what_it_left_and_outlives_a_failing_warm_up(library):
    report = rooflab.inspect(library["library"], EVEN, gpu="mi300x")
    uneven, pick, copy = report.launches
    assert "power of 2" in uneven["error"] and copy["counters"]["write_bytes"] == 2**23 and report.stopped is None
    assert pick["findings"][0]["rule"] == "out-of-bounds" and [each["line"] for each in pick["unchecked"]] == [18]
    assert "left mine.py:18 unchecked" in repr(report) and "8,388,608 bytes read" in repr(report.assembly(2))


def test_the_report_opens_with_the_time_and_ranks_an_autotuners_configurations(library):
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 4096)], key=[])(library["copy"])
    report = rooflab.inspect(kernel[lambda meta: (2**22 // meta["BLOCK"],)], EVEN, EVEN.clone(), 2**22, gpu="mi300x")
    [ranked], (tiny, wide) = report.kernels, report.launches
    assert tiny["predicted_us"] > wide["predicted_us"] == ranked["predicted_us"] > ranked["floor_us"]
    assert ranked["floor_us"] == pytest.approx(2**24 / 5.3e6, rel=0.01)
    assert repr(report).startswith("Time on the mi300x") and 'triton.Config({"BLOCK": 4096}' in repr(report)


def test_kernel_narrows_the_run_and_a_misspelt_name_is_refused(library):
    report = rooflab.inspect(library["library"], EVEN, gpu="mi300x", kernel="copy")
    assert report.passed and len(report.launches) == 1 and "left out pick, uneven" in repr(report)
    with pytest.raises(rooflab.RooflabError, match="did you mean copy"):
        rooflab.inspect(library["library"], EVEN, gpu="mi300x", kernel="coppy")


def test_a_failing_pass_is_reported_in_the_compilers_words_at_its_line(library, capfd):
    huge = torch.empty(2**31, dtype=torch.float16, device="meta")
    [launch] = rooflab.inspect(library["either"][(8,)], huge, EVEN, EVEN, 4, gpu="mi300x").launches
    [finding] = launch["findings"]
    assert "'scf.if' op" in launch["error"] and "CanonicalizePointers" in launch["error"] and finding["line"] == 22
    assert "AMDGCN_USE_BUFFER_OPS=0" in finding["fix"] and "tt.func" not in capfd.readouterr().err


def test_a_target_that_triton_lacks_is_no_finding_and_hides_no_other(copied):
    report = rooflab.inspect(copied, EVEN, gpu=["gfx900", "mi300x"])
    assert report.outcome == "incomplete" and "cannot compile for gfx900" in report.stopped and not rules(report)


@triton.jit
def next_block(x_ptr, y_ptr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y_ptr + at, tl.load(x_ptr + at + 256))


def test_a_call_in_place_is_examined_apart_from_the_same_call_on_two_tensors():
    def calls():
        x, y = torch.empty(1024, device="cuda"), torch.empty(1024, device="cuda")
        next_block[(3,)](x, y)
        next_block[(3,)](x, x)

    assert [each.rule for launch in rooflab.inspect(calls, gpu="mi300x").compiled for each in launch.errors] == ["race"]
