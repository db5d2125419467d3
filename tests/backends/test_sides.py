"""The stand-in refuses the mixes of host and GPU tensors that a card does, and no others."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton

from rooflab.backends import dry, emulated


def gradient_crosses(gpu, host):
    leaf, other = host.clone().requires_grad_(), gpu.clone().requires_grad_()
    (leaf.cuda() * gpu).sum().backward()
    (other.cpu().double() * host).sum().backward()
    return leaf.grad + host, other.grad + gpu


def trains_on_the_host(gpu, host):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    model(host)[1:].sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    return model[0].weight.grad.numpy()


REFUSED = {
    "host's generator": lambda gpu, host: torch.randn(4, device="cuda", generator=torch.Generator()),
    "host's generator in place": lambda gpu, host: gpu.normal_(generator=torch.Generator("cpu")),
    "gpu's generator": lambda gpu, host: torch.randperm(4, generator=torch.Generator("cuda")),
    "add": lambda gpu, host: gpu + host,
    "add_": lambda gpu, host: host.add_(gpu[0]),
    "cat": lambda gpu, host: torch.cat([gpu, host]),
    "where": lambda gpu, host: torch.where(host > 0, gpu, gpu),
    "linear": lambda gpu, host: F.linear(gpu[None], host[None]),
    "embedding": lambda gpu, host: F.embedding(host.long(), gpu[:, None]),
    "index": lambda gpu, host: host[gpu.long()],
    "equal": lambda gpu, host: torch.equal(gpu, host),
    "allclose": lambda gpu, host: torch.allclose(gpu, host),
    "numpy": lambda gpu, host: (gpu * 2).numpy(),
    "asarray": lambda gpu, host: np.asarray(gpu),
    "arange": lambda gpu, host: gpu * torch.arange(4),
    "from_numpy": lambda gpu, host: gpu * torch.from_numpy(np.ones(4)),
    "gradient": lambda gpu, host: torch.autograd.grad((x := gpu.requires_grad_()).sum(), x)[0] + host,
}
ACCEPTED = {
    "generators": lambda gpu, host: (
        torch.rand(4, generator=(own := torch.Generator("cuda").manual_seed(0)), device=own.device) + gpu,
        gpu.normal_(generator=copy.deepcopy(own)),
        host.normal_(generator=copy.deepcopy(torch.Generator())),
        list(torch.utils.data.DataLoader(host, shuffle=True, generator=torch.Generator())),
    ),
    "scalar": lambda gpu, host: (
        host[0] * gpu,
        gpu.add_(host[0]),
        gpu.masked_fill(gpu > 0, host[0]),
        gpu.fill_(host[0]),
    ),
    "copy": lambda gpu, host: (gpu.copy_(host), host.copy_(gpu), gpu.__setitem__(slice(2), host[:2])),
    "item of the gpu": lambda gpu, host: host.__setitem__(0, gpu[0]),
    "index": lambda gpu, host: (gpu[host.long()] + gpu, gpu[host > 0] + gpu, gpu[[0, 1, 2, 3]] + gpu),
    "index_put": lambda gpu, host: (gpu.__setitem__(host.long(), 1.0), gpu.__setitem__(gpu > 0, 1.0)),
    "shapes": lambda gpu, host: (gpu.view_as(host) + gpu, host.expand_as(gpu) + host, gpu.type_as(host) + host),
    "like": lambda gpu, host: (torch.ones_like(gpu, device="cpu") + host, host.new_ones(4, device="cuda") + gpu),
    "new": lambda gpu, host: (gpu.new_tensor([1.0] * 4) + gpu, gpu.new([1.0] * 4) + gpu, torch.Tensor([1] * 4) + host),
    "numpy": lambda gpu, host: (gpu.cpu().numpy(), gpu.numpy(force=True), gpu.tolist(), repr(gpu), f"{gpu[0]}"),
    "list": lambda gpu, host: torch.tensor([gpu[0]] * 4) + host,
    "inner tensors": lambda gpu, host: (F.normalize(gpu, dim=0) + gpu, F.one_hot(gpu.long(), 4) + gpu, gpu**2 + gpu),
    "split": lambda gpu, host: gpu.tensor_split(host[:1].long())[0] + gpu,
    "assert_close": lambda gpu, host: torch.testing.assert_close(gpu, host, check_device=False),
    "gradient crosses": gradient_crosses,
    "trains on the host": trains_on_the_host,
}


@pytest.fixture(params=["emulated", "dry", pytest.param("real", marks=pytest.mark.gpu)])
def tensors(request):
    backend = {"emulated": emulated, "dry": dry}.get(request.param)
    with backend("mi300x", print) if backend else contextlib.nullcontext():
        yield torch.ones(4, device="cuda"), torch.ones(4)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(tensors, name):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        REFUSED[name](*tensors)


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(tensors, name):
    gpu, host = tensors
    ACCEPTED[name](gpu, host)
    assert gpu.is_cuda and not host.is_cuda


WAITING = {
    "item": lambda gpu: gpu[0].item(),
    "branch": lambda gpu: bool(gpu.any()),
    "to": lambda gpu: gpu.to("cpu"),
    "nonzero": torch.nonzero,
    "print": repr,
    "synchronize": lambda gpu: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("backend", [emulated, dry])
@pytest.mark.parametrize("name", WAITING)
def test_nothing_may_wait_for_the_gpu_while_a_graph_is_captured(backend, name):
    with backend("mi300x", print):
        gpu, host = torch.ones(4, device="cuda"), torch.ones(4)
        with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            WAITING[name](gpu)
        with pytest.raises(RuntimeError, match="capturing"):
            triton.testing.do_bench_cudagraph(lambda: WAITING[name](gpu))
        triton.testing.do_bench_cudagraph(lambda: gpu * host[0].item())
        triton.testing.do_bench_cudagraph(lambda: torch.cuda.is_current_stream_capturing() or WAITING[name](gpu))
