"""The kernels inside a model: gradients, `torch.compile`, autocast. On a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
import triton

from rooflab import RooflabError, ops
from rooflab.kernels import KERNELS, find_workload

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
launches = (lambda test: test) if INTERPRETED else pytest.mark.gpu
OPTIONS = {
    "flash_attention": (True, None), "layernorm": (1e-5,), "rmsnorm": (1e-6,), "rotary_embedding": (False,),
    "fused_mlp": ("silu",), "reduce": (-1,), "q8_matmul": ("auto",),
}  # fmt: skip


@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="the interpreter of Triton 3.6 fails with numpy 2.4")
def test_this_file_passes_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m", "not gpu", __file__]
    command += ["-k", "not this_file_passes"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-3000:]


def draw(name, grad=False, dtype="fp16", device=DEVICE):
    workload = find_workload(name)
    inputs = workload.inputs(workload.check_sizes[0], dtype, device)
    return {key: each.requires_grad_(grad and each.is_floating_point()) for key, each in inputs.items()}


def call(name, inputs):
    updated = find_workload(name).updates
    return getattr(ops, name)(**inputs | ({updated: inputs[updated].clone()} if updated else {}))


@launches
@pytest.mark.parametrize("name", KERNELS)
def test_gradients_are_those_of_the_float64_answer(name):
    inputs = draw(name, grad=True)
    leaves = [each for each in inputs.values() if each.requires_grad]
    out = call(name, inputs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    exact = torch.autograd.grad(find_workload(name).reference(**inputs).value, leaves, weights.double())
    for found, expected in zip(torch.autograd.grad(out, leaves, weights), exact, strict=True):
        assert (found - expected).double().norm() < 0.01 * expected.double().norm()


@launches
def test_a_tensor_given_twice_second_derivatives_and_tangents():
    x = draw("matmul", grad=True, dtype="fp32")["A"]

    def second(product):
        (first,) = torch.autograd.grad(product(x, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0], torch.func.jvp(lambda a: product(a, a), (x,), (x,))[1]

    for found, expected in zip(second(ops.matmul), second(torch.matmul), strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


@launches
@pytest.mark.parametrize("name", KERNELS)
def test_opcheck(name):
    inputs = draw(name, grad=name != "reduce_by_key")
    torch.library.opcheck(getattr(torch.ops.rooflab, name), (*inputs.values(), *OPTIONS.get(name, ()), ""))


@launches
@pytest.mark.parametrize("grad", [False, True])
def test_all_compile_into_one_graph(grad):
    inputs = {name: draw(name, grad) for name in KERNELS}
    launchers = {name: getattr(ops, name) for name in KERNELS}

    def model():
        given = inputs | {"reduce_by_key": inputs["reduce_by_key"] | {"target": inputs["reduce_by_key"]["target"] * 1}}
        return [launchers[name](**given[name]) for name in KERNELS]

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor")
    assert all(torch.equal(found, expected) for found, expected in zip(compiled(), model(), strict=True))


@launches
@pytest.mark.parametrize("compiled", [False, True])
def test_unsorted_keys_have_index_adds_sums_and_gradients(compiled):
    keys = torch.tensor([2, 0, 2, 3, 0], device=DEVICE)

    def sums_and_gradients(add):
        target, values = (torch.arange(float(length), device=DEVICE, requires_grad=True) for length in (4, 5))
        sums = add(target, values)
        return [each.tolist() for each in (sums, *torch.autograd.grad(sums.square().sum(), (target, values)))]

    def ours(target, values):
        return ops.reduce_by_key(target * 1, keys, values)

    if compiled:
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor")
    assert sums_and_gradients(ours) == sums_and_gradients(lambda target, values: target.index_add(0, keys, values))


@launches
def test_autograd_notices_that_reduce_by_key_overwrote_a_tensor():
    inputs = draw("reduce_by_key")
    product = inputs["target"] * torch.ones_like(inputs["target"], requires_grad=True)
    ops.reduce_by_key(**inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@launches
def test_autocast_narrows_products_and_norms_take_fp32_weights():
    x, w = draw("matmul", grad=True, dtype="fp32").values()
    torch.set_autocast_enabled("cuda", True)  # torch.autocast turns itself off where there is no GPU.
    try:
        out = ops.rmsnorm(ops.matmul(x, w.T), w[0])
    finally:
        torch.set_autocast_enabled("cuda", False)
    expected = torch.nn.functional.rms_norm(x @ w.T, (64,), w[0], 1e-6)
    assert out.dtype == torch.float16 and (out - expected).norm() < 0.002 * expected.norm()
    found, exact = (torch.autograd.grad(each.float().sum(), w)[0] for each in (out, expected))
    assert (found - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("name", KERNELS)
def test_meta_tensors_give_the_shape(name):
    out = call(name, draw(name, device="meta"))
    assert out.is_meta and out.shape == find_workload(name).reference(**draw(name, device="cpu")).value.shape


if INTERPRETED:

    def test_the_interpreter_is_refused_bfloat16():
        with pytest.raises(RooflabError, match="interpreter gets wrong"):
            ops.softmax(**draw("softmax", dtype="bf16"))
