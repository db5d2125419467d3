"""`verify` finds what a loop carries wrongly between the blocks of a row, and keeps matrix references affordable."""

import pytest
import torch

import rooflab
from rooflab.measure.reference_cost import ProductsInFp32, matrix_flops_of

LOGSUMEXP = """
import torch, triton, triton.language as tl

@triton.jit
def logsumexp(x_ptr, y_ptr, C):
    top, total = -1e30, 0.0
    for start in range(0, C, 256):
        cols = start + tl.arange(0, 256)
        x = tl.load(x_ptr + tl.program_id(0) * C + cols, cols < C, -1e30)
        new = {new}
        top, total = new, total * tl.exp(top - new) + tl.sum(tl.exp(x - new))
    tl.store(y_ptr + tl.program_id(0), top + tl.log(total))

SIZES = {{"small": {{"R": 2, "C": 100}}, "large": {{"R": 4, "C": 1000}}}}

def make_inputs(R, C):
    return [torch.randn(R, C, device="cuda")]

def reference(x):
    return x.logsumexp(1)

def kernel_fn(x):
    y = x.new_empty(len(x))
    logsumexp[(len(x),)](x.contiguous(), y, x.shape[1])
    return y
"""

MATMUL = """
import torch

SIZES = {"small": {"M": 8, "N": 8, "K": 8}, "large": {"M": 4096, "N": 4096, "K": 2048}}

def make_inputs(M, N, K):
    return torch.randn(M, K, device="cuda"), torch.randn(K, N, device="cuda")

reference = kernel_fn = lambda a, b: a @ b
"""


@pytest.mark.wide
@pytest.mark.parametrize(("new", "is_right"), [("tl.maximum(top, tl.max(x))", True), ("tl.max(x)", False)])
def test_a_maximum_must_be_carried_to_the_next_block(tmp_path, new, is_right):
    (path := tmp_path / "logsumexp.py").write_text(LOGSUMEXP.format(new=new), "utf-8")
    stability = rooflab.verify(path, gpu="mi300x").stages[2]
    assert stability["passed"] == is_right and ("with falling rows" in stability["detail"]) != is_right


@pytest.mark.wide
def test_a_loop_that_the_stability_inputs_cannot_reach_is_incomplete(tmp_path, monkeypatch):
    monkeypatch.setattr("rooflab.measure.stages.in_child", lambda job, *_: job())
    monkeypatch.setattr("rooflab.measure.verification.smallest_that_runs", lambda *_: None)
    (path := tmp_path / "logsumexp.py").write_text(LOGSUMEXP.format(new="tl.max(x)"), "utf-8")
    report = rooflab.verify(path, gpu="mi300x")
    assert report.outcome == "incomplete" and "did not reach a second iteration" in report.stages[2]["detail"]


@pytest.mark.wide
def test_a_size_with_too_many_products_is_cut_down(tmp_path):
    (path := tmp_path / "product.py").write_text(MATMUL, "utf-8")
    report = rooflab.verify(path, gpu="mi300x")
    assert report.passed and "too large to emulate: M=4096,N=4096,K=2048" in report.stages[1]["detail"]


def test_a_references_products_are_counted_until_it_needs_values():
    inputs = {"a": torch.ones(3, 5), "b": torch.ones(5, 7)}
    assert matrix_flops_of(lambda a, b: (a @ b).sum().item() * a @ b, inputs) == 2 * 3 * 5 * 7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_products_are_rounded_once_and_mixed_ones_are_still_refused(dtype):
    a, b = torch.randn(2, 33, 33, generator=torch.Generator().manual_seed(0)).to(dtype)
    with ProductsInFp32():
        product = a @ b
        with pytest.raises(RuntimeError):
            a @ b.float()
    assert torch.equal(product, (a.float() @ b.float()).to(dtype))
