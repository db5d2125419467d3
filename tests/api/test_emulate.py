import pytest
import torch
import triton
import triton.language as tl

import rooflab

KERNEL = """\
import sys, torch, triton, triton.language as tl

@triton.jit
def bump(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + 1, at < n)

def check(programs, n=1000, **options):
    x = torch.randn(1000, device="cuda")
    y = torch.empty_like(x)
    bump[(programs,)](x, y, n, 256, **options)
    torch.testing.assert_close(y, x + 1)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, text: (tmp_path / name).write_text(KERNEL + text, encoding="utf-8") and name


@triton.jit
def bump(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)


def bumped(x, block=256, **options):
    bump[(1,)](x, block, **options)
    return x


def test_a_scripts_own_assertion_decides_on_each_gpu(cli, write):
    script = write("mine.py", "check(3 if 'Radeon' in torch.cuda.get_device_name() else int(sys.argv[1]))\n")
    result = cli("emulate", script, "--gpu", "mi300x", "--gpu", "rx9070xt", "--json", "--", 4)
    assert (result.status, result.data["outcome"]) == (1, "failed")
    assert (
        result.data["stopped"].startswith("mine.py:12: AssertionError") and "(for rx9070xt)" in result.data["stopped"]
    )
    assert [launch["counters"]["write_bytes"] for launch in result.data["launches"]] == [4000, 3072]


def test_each_failing_test_is_named_and_the_rest_run(cli, write):
    tests = "def test_short(): check(3)\ndef test_right(): check(4)\ndef test_past_the_end(): check(4, 1024)\n"
    result = cli("emulate", "--gpu", "mi300x", "--json", "-m", "pytest", write("test_it.py", tests))
    assert result.status == 1 and result.data["stopped"].startswith("test_it.py::test_short: ")
    assert "test_right" not in result.data["stopped"] and len(result.data["launches"]) == 3
    assert result.data["launches"][2]["findings"][0]["rule"] == "out-of-bounds"


def test_a_function_gives_its_result_and_each_gpu_starts_from_the_same_tensors():
    x = torch.zeros(256)
    report = rooflab.emulate(bumped, x, gpu="mi355x")
    assert report.passed and report.result is x and x.tolist() == [1] * 256
    both = rooflab.emulate(bumped, x, gpu=["mi300x", "rx9070xt"])
    assert {gpu: result[0].item() for gpu, result in both.results.items()} == {"mi300x": 2, "rx9070xt": 2}


def test_a_model_counts_as_on_the_gpu():
    class Model(torch.nn.Linear):
        def forward(self, x):
            assert self.weight.is_cuda
            return bumped(super().forward(x))

    model, x = Model(4, 256), torch.ones(4)
    torch.testing.assert_close(rooflab.emulate(model, x, gpu="mi300x").result, x @ model.weight.T + model.bias + 1)


def test_an_error_that_the_code_catches_is_a_warning():
    def falls_back(x):
        try:
            return bumped(x, num_warps=32)
        except triton.OutOfResources:
            return bumped(x)

    assert rooflab.emulate(falls_back, torch.zeros(256), gpu="mi300x").passed
    assert not rooflab.emulate(falls_back, torch.zeros(256), gpu="mi300x", strict=True).passed
    assert rooflab.emulate(bumped, torch.zeros(256), gpu="mi300x", num_warps=32).outcome == "failed"


@triton.jit
def exotic(x):
    at = x + tl.arange(0, 256)
    tl.store(at, tl.inline_asm_elementwise("v_cubeid_f32 $0, $1, $1, $1", "=v,v", [tl.load(at)], tl.float32, True, 1))


def test_what_was_not_emulated_is_never_passed_even_if_the_code_carries_on():
    def carries_on(x):
        with pytest.raises(rooflab.RooflabError):
            exotic[(1,)](x)

    report = rooflab.emulate(carries_on, torch.zeros(256), gpu="rx9070xt")
    assert report.outcome == "incomplete" and "v_cubeid_f32" in repr(report), repr(report)


def test_a_built_in_kernel_is_checked_against_its_reference(cli):
    result = cli("emulate", "softmax", "--gpu", "rx9070xt", "--size", "R=3,C=100")
    assert result.status == 0 and "Passed" in result.out


def test_a_wrong_candidate_fails(write):
    wrong = (
        "KERNEL_TYPE = 'softmax'\ndef kernel_fn(x):\n    y = x.clone()\n    bump[(1,)](x, y, 1, 256)\n    return y\n"
    )
    assert rooflab.emulate(write("wrong.py", wrong), gpu="mi300x").outcome == "failed"


def test_bad_input_is_refused():
    with pytest.raises(rooflab.RooflabError, match="meta tensors hold none"):
        rooflab.emulate(bumped, torch.empty(256, device="meta"), gpu="mi300x")
    with pytest.raises(rooflab.RooflabError, match="no module named nowhere"):
        rooflab.emulate(module="nowhere", gpu="mi300x")


def test_a_size_that_is_too_large_says_what_can_check_it():
    report = rooflab.emulate("softmax", size="R=1000000,C=1000000", gpu="mi300x")
    assert report.outcome == "incomplete" and "too large to emulate" in report.stopped and "inspect" in repr(report)
