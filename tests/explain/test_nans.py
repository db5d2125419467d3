"""The line that made a NaN or an infinity."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

GPUS = ["mi300x", "rx9070xt"]


@triton.jit
def softmax(x_ptr, lengths_ptr, y_ptr, SHIFT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 512)
    x = tl.load(x_ptr + row * 512 + columns, columns < tl.load(lengths_ptr + row), -float("inf")).to(tl.float32)
    shifted = x - tl.max(x) if SHIFT else x
    weights = tl.exp(shifted)
    tl.store(y_ptr + row * 512 + columns, weights / tl.sum(weights))


@triton.jit
def product(a_ptr, b_ptr, out_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    total = tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at))
    tl.store(out_ptr + at, total.to(tl.float16))


def softmax_of(x, lengths, shift=True):
    softmax[(len(x),)](x, torch.tensor(lengths, device="cuda"), y := torch.empty_like(x), shift)
    return y


def is_finite(y):
    assert y.isfinite().all()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_that_is_all_masked(emulate, found, gpu, dtype):
    report = emulate(lambda x: is_finite(softmax_of(x, [9, 512, 0, 3])), torch.ones(4, 512, dtype=dtype), gpu=gpu)
    [finding] = found(report, "nan-source")
    assert finding["source"].startswith("shifted =") and "`y_ptr[2, 0]`" in finding["cost"]
    operations = ("`v_sub_f32` of -inf and -inf", "`v_pk_add_f32` of -inf and inf")
    assert finding["message"] in [f"in program 2, {each} gives NaN" for each in operations]


@pytest.mark.parametrize("gpu", GPUS)
def test_an_overflow_comes_before_the_nan_that_it_makes(emulate, found, gpu):
    x = torch.ones(2, 512)
    x[1, 300] = 100
    [finding] = found(emulate(lambda x: is_finite(softmax_of(x, [9, 400], False)), x, gpu=gpu), "nan-source")
    assert finding["source"].startswith("weights =")
    assert "gives inf, and from that `v_div_f32` of inf and inf gives NaN at" in finding["message"]


def test_a_masked_infinity_that_ends_well_is_not_named(emulate, found):
    def script(x):
        assert softmax_of(x, [9, 100]).sum() == 0

    report = emulate(script, torch.ones(2, 512))
    assert report.outcome == "failed" and not found(report, "nan-source")


def test_nor_is_a_nan_in_rows_that_the_script_drops(emulate, found):
    def script(x):
        y = softmax_of(x, [9, 0])
        assert y[0].sum() + y.nan_to_num().sum() == 0

    assert not found(emulate(script, torch.ones(2, 512)), "nan-source")


@pytest.mark.parametrize("gpu", GPUS)
def test_it_is_followed_back_through_torch_and_an_earlier_launch(emulate, found, gpu):
    def script(a, b):
        product[(1,)](a, a, large := torch.empty_like(a))
        product[(1,)](-large, b, out := torch.empty_like(a))
        torch.testing.assert_close(out, torch.zeros_like(out))

    a = torch.ones(32, 32).half()
    a[5] = a[:, 7] = 100
    [finding] = found(emulate(script, a, torch.zeros(32, 32).half(), gpu=gpu), "nan-source")
    assert finding["source"].startswith("tl.store") and "f16_f32` of 320000" in finding["message"]


def test_a_nan_that_the_script_gave_is_blamed_on_no_line(emulate, found):
    x = torch.ones(1, 512)
    x[0, 3] = torch.nan
    report = emulate(lambda x: is_finite(softmax_of(x, [9])), x)
    assert not found(report, "nan-source") and "already in an input of launch 1" in report.explanations[0]


@triton.jit
def powers(x_ptr, y_ptr):
    raised = libdevice.pow(tl.load(x_ptr + tl.arange(0, 64)), 1.5)
    tl.atomic_add(y_ptr + tl.arange(0, 64), (raised + 1).to(tl.float16), sem="relaxed")


@pytest.mark.parametrize(("x", "line"), [(-1.0, "libdevice.pow"), (1000.0, "tl.atomic_add")])
def test_a_librarys_nan_and_an_atomics_overflow(emulate, found, x, line):
    def script(x, y):
        powers[(4,)](x, y, num_warps=1)
        is_finite(y)

    [source] = found(emulate(script, torch.full((64,), x), torch.zeros(64).half()), "nan-source")
    assert line in source["source"]


def test_what_an_earlier_assertion_accepted_explains_no_later_one(emulate, found):
    def script(x):
        y = softmax_of(x, [0, 5])
        torch.testing.assert_close(y, y.clone(), equal_nan=True)
        assert not torch.equal(y, x)
        assert y.shape == (3,)

    report = emulate(script, torch.ones(2, 512))
    assert not found(report, "nan-source") and not any("last stored" in each for each in report.explanations)
