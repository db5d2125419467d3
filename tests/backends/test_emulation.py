"""What ordinary GPU code does on the emulated backend."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from rooflab.backends import NotEmulated, emulated


@contextlib.contextmanager
def on(gpu="mi300x", **options):
    launches = []
    with emulated(gpu, launches.append, **options):
        yield launches


@triton.jit
def scale(x, y, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, factor * tl.load(x + at, at < n), at < n)


def doubled(x):
    assert x.is_cuda and x.device.type == "cuda"
    x = x.contiguous()
    y = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 2.0, 256)
    return y


@pytest.mark.parametrize("gpu", ["mi300x", "rx9070xt"])
def test_a_launch_writes_the_callers_tensors(gpu):
    with on(gpu) as launches:
        x = torch.randn(1000, device="cuda")
        assert torch.equal(doubled(x), 2 * x) and torch.equal(doubled(x[3:]), 2 * x[3:])
    assert [launch.counters["write_bytes"] for launch in launches] == [4000, 3988]


def test_the_host_and_the_gpu_hold_separate_copies():
    with on():
        host = torch.arange(4.0)
        gpu = host.cuda()
        back = gpu.add_(1).cpu()
        gpu.add_(1)
        assert [each.tolist()[0] for each in (host, back, gpu)] == [0, 1, 2]
        on_host = [host[1:], back * 2, torch.from_numpy(np.ones(2)), torch.tensor([gpu[0]]), copy.deepcopy(host)]
        on_gpu = [gpu[1:], gpu * host[0], torch.as_tensor(host, device="cuda"), torch.nn.Linear(2, 2).cuda().weight]
        assert not any(each.is_cuda for each in on_host) and all(each.is_cuda for each in on_gpu)
        with pytest.raises(ValueError, match="cpu tensor"):
            scale[(1,)](host, gpu, 4, 2.0, 256)
        scale[(1,)](host.pin_memory(), gpu, 4, 2.0, 256)
        assert gpu.tolist() == [0, 2, 4, 6]


def test_assert_close_takes_a_tensor_from_before_the_run_on_either_side():
    earlier = torch.arange(4.0)
    with on():
        result = doubled(earlier.cuda())
        for found in (result, result.cpu()):
            torch.testing.assert_close(found, 2 * earlier)
            with pytest.raises(AssertionError, match="not close"):
                torch.testing.assert_close(earlier, found)
        with pytest.raises(AssertionError, match="device"):
            torch.testing.assert_close(torch.ones(4, device="cuda"), torch.ones(4))


def test_ordinary_training_code_runs(tmp_path):
    with on():
        model, count = torch.nn.Linear(8, 8).cuda(), torch.tensor([2, 2], device="cuda").sum()
        x = torch.ones(count, 8, device="cuda") * torch.arange(2 * count, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
        y.sum().backward()
        for options in ({}, {"fused": True}):
            torch.optim.AdamW(model.parameters(), **options).step()
        torch.save([x, x.cpu()], tmp_path / "saved.pt")
        gpu, host = torch.load(tmp_path / "saved.pt")
        assert y.dtype == torch.bfloat16 and not host.is_cuda and torch.equal(doubled(gpu).cpu(), 2 * host)


def test_a_product_takes_an_out_dtype():
    with on():
        x, out = torch.full((2, 257), 1.0, device="cuda", dtype=torch.bfloat16), torch.ones(2, 2, device="cuda")
        assert torch.mm(x, x.T, out_dtype=torch.float32)[0, 0] == torch.mm(x, x.T, torch.float32)[0, 0] == 257
        assert torch.addmm(out, x, x.T, out_dtype=torch.float32, beta=2, out=out) is out and out[0, 0] == 259


def test_what_nothing_wrote_is_poisoned():
    with on():
        x = torch.ones(4, device="cuda")
        floats = [torch.empty(4, device="cuda"), torch.empty_like(x.bfloat16()), x.new_empty_strided((2, 2), (1, 2))]
        floats += [torch.empty(4).cuda(), x.new(2, 2), x.new(x.shape), x.new_empty(0).resize_(4)]
        assert all(each.isnan().all() for each in floats)
        assert x.new([3]).tolist() == [3] and x.resize_(6).isnan().tolist() == [False] * 4 + [True] * 2
        assert x.new_empty(2, dtype=torch.int32).tolist() == [2**31 - 1] * 2


def test_gradients_flow_through_launches_and_stay_on_their_side():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: doubled(x))
        backward = staticmethod(lambda ctx, grad: doubled(grad))

    with on():
        host = torch.randn(300, requires_grad=True)
        gpu = host.detach().cuda().requires_grad_()
        (2 * host).square().sum().backward()
        Double.apply(gpu).square().sum().backward()
        assert gpu.grad.is_cuda
        torch.testing.assert_close(gpu.grad.cpu(), host.grad)


def test_a_custom_operator_runs_its_body_for_the_gpu():
    operator = torch.library.custom_op(
        "rooflab_test::emulated", doubled, mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    operator.register_autograd(lambda ctx, grad: operator(grad))
    with on() as launches:
        x = torch.ones(300, device="cuda", requires_grad=True)
        torch.compile(operator)(x).sum().backward()
        assert x.grad.tolist() == [2] * 300 and len(launches) == 2


@triton.jit
def gather(table, pair, described, out, wide, flag, half: tl.float16):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))
    tl.store(out + 1, tl.load(pair[0] + pair[1]))
    tl.store(out + 2, tl.sum(described.load([16])))
    tl.store(out + 3, tl.where(flag, wide >> 32, 0) + half.to(tl.float32))


def test_every_kind_of_argument_arrives():
    with on():
        x, out = torch.arange(32.0, device="cuda"), torch.empty(4, device="cuda")
        table = torch.tensor([x[5:].data_ptr()], device="cuda")
        gather[(1,)](table, (x, 7), TensorDescriptor.from_tensor(x, [16]), out, -(3 << 32), True, 0.5)
        assert out.tolist() == [5, 7, sum(range(16, 32)), -2.5]


def test_a_warmed_up_binary_is_launched():
    with on():
        x = torch.ones(512, device="cuda")
        scale.warmup(x, x, 512, 2.0, 256, grid=(1,))[(2, 1, 1)](x, x, 512, 3.0, 256)
        assert x.tolist() == [3] * 512
        with pytest.raises(TypeError, match="takes 5 arguments"):
            scale.warmup(x, x, 512, 2.0, 256, grid=(1,))[(2, 1, 1)](x, x, 512)


def test_a_launch_raises_what_the_card_would_and_is_kept():
    with on() as launches:
        x = torch.ones(4, device="cuda")
        with pytest.raises(OutOfResources):
            scale[(1,)](x, x, 4, 2.0, 256, num_warps=32)
        with pytest.raises(triton.CompilationError):
            scale[(1,)](x, x, 4, 2.0, 100)
        assert x.tolist() == [1] * 4
    assert [launch.findings[0].rule for launch in launches] == ["too-many-threads", "compile-error"]


def test_what_cannot_be_emulated_is_refused():
    with on():
        with pytest.raises(NotEmulated, match="rooflab inspect"):
            torch.empty(2**40, device="cuda")
        with pytest.raises(NotEmulated, match="no CPU version of 'aten::cudnn_grid_sampler'"):
            torch.cudnn_grid_sampler(*[torch.ones(1, 1, 1, 2, device="cuda")] * 2)
    with pytest.raises(NotEmulated, match="sm_90 is not emulated"), on("h200"):
        pass


def test_a_norm_sums_its_weights_gradients_in_fp32_as_on_a_gpu():
    with on():
        x = torch.randn(4096, 8, device="cuda", dtype=torch.float16)
        weight, bias = (torch.ones(8, device="cuda", dtype=torch.float16, requires_grad=True) for _ in range(2))
        torch.nn.functional.layer_norm(x, (8,), weight, bias).sum().backward()
        assert bias.grad.is_cuda
        assert bias.grad.tolist() == [4096] * 8


def test_an_embedding_and_a_batch_norm_sum_in_fp32_too():
    with on():
        table = torch.nn.Embedding(2, 4, device="cuda", dtype=torch.bfloat16)
        table(torch.zeros(1024, device="cuda", dtype=torch.long)).sum().backward()
        assert table.weight.grad[:, 0].tolist() == [1024, 0]
        norm = torch.nn.BatchNorm1d(4, momentum=0.5, device="cuda", dtype=torch.bfloat16)
        norm(torch.ones(1024, 4, device="cuda", dtype=torch.bfloat16)).sum().backward()
        assert norm.bias.grad.tolist() == [1024] * 4 and norm.running_mean.tolist() == [0.5] * 4


def test_references_may_use_what_torch_has_only_on_a_gpu():
    with on():
        counts = torch.histc(torch.tensor([0, 2, 2], device="cuda"), bins=3, min=0, max=2)
        assert counts.is_cuda and counts.dtype == torch.int64 and counts.tolist() == [1, 0, 2]
        q = torch.ones(1, 1, 2, 8, device="cuda")
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, q, q), q)
        torch.cuda.default_generators[0].manual_seed(5)
        assert torch.cuda.initial_seed() == 5


def test_every_constructor_follows_the_default_device():
    with on():
        torch.set_default_device("cuda")
        try:
            made = [torch.logspace(0, 1, 4), torch.tril_indices(2, 2), torch.fft.fftfreq(4), torch.tensor([1])]
        finally:
            torch.set_default_device(None)
        assert all(each.is_cuda for each in made)


@triton.jit
def reversed_copy(last, out):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(last - i))


@pytest.mark.parametrize("keeps_address", [True, False])
@pytest.mark.parametrize("length", [64, 60])
def test_a_pointer_of_the_users_own_class_is_taken_as_triton_takes_it(emulate, rules, keeps_address, length):
    class LastElement:
        def __init__(self, tensor):
            self._tensor, self.dtype, self.untyped_storage = tensor, tensor.dtype, tensor.untyped_storage
            self._address = tensor.data_ptr()

        def data_ptr(self):
            return (self._address if keeps_address else self._tensor.data_ptr()) + 4 * (length - 1)

    def flipped():
        x, y = torch.rand(length, device="cuda"), torch.empty(64, device="cuda")
        reversed_copy[(1,)](LastElement(x), y)
        assert torch.equal(y[:length], x.flip(0))

    report = emulate(flipped)
    assert (rules(report), report.stopped) == (set() if length == 64 else {"out-of-bounds"}, None)
