"""What ordinary GPU code does, with no GPU."""

import contextlib
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import dry, record_launches
from rooflab.frontends.stand_in import Placeholder

CUDA = torch.device("cuda", 0)


@contextlib.contextmanager
def on(gpu="mi300x"):
    seen = SimpleNamespace(launches=[], reads=[])
    with dry(
        gpu, seen.launches.append, lambda event: isinstance(event, Placeholder) and seen.reads.append(event.place)
    ):
        yield seen


@triton.jit
def twice(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, 2 * tl.load(at))


def doubled(x):
    assert x.is_cuda and x.device == triton.runtime.driver.active.get_active_torch_device()
    y = x.clone()
    twice[(torch.cuda.get_device_properties(x.device).multi_processor_count,)](y, 1024)
    return y


def test_every_way_to_the_gpu():
    with on() as seen:
        x = torch.ones(8, device="cuda")
        with torch.device("cuda"):
            layer = torch.nn.Linear(4, 4)
        torch.set_default_device("cuda")
        by_default = torch.tensor([1])
        torch.set_default_device(None)
        tensors = [
            x, by_default, layer.weight, x.new_zeros(2), x[:2] * torch.tensor(2.0),
            torch.ones(2, device=0), torch.ones(2).cuda(), torch.ones(2).to("cuda:0", torch.half), torch.ones(2).to(x),
            torch.ones(2).pin_memory().to(device=0, non_blocking=True), torch.from_numpy(np.ones(2)).cuda(),
            torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0)),
            torch.nn.Linear(4, 4).to("cuda").weight, torch.nn.Embedding(50_000, 4096).cuda().half().weight,
        ]  # fmt: skip
        assert [(each.is_cuda, each.device) for each in tensors] == [(True, CUDA)] * len(tensors)
    assert all(each.is_meta for each in tensors) and not seen.reads


def test_cpu_tensors_stay_on_the_cpu_and_small_ones_keep_their_values():
    with on() as seen:
        x = torch.ones(8, device="cuda")
        tensors = [torch.ones(2), torch.ones(2**20), x.cpu(), x.cpu() * 2, torch.zeros_like(x, device="cpu")]
        assert {(each.is_cuda, each.device.type) for each in tensors} == {(False, "cpu")} and x.is_cuda
        assert torch.arange(4).cumsum(0).tolist() == [0, 1, 3, 6]
        assert torch.arange(torch.tensor(3)).tolist() == [0, 1, 2]
    assert not seen.reads


def test_no_tensor_memory_is_taken():
    with on():
        before = psutil.Process().memory_info().rss
        kept = [torch.ones(2**27, device="cuda"), torch.ones(2**27).cuda(), torch.ones(64).repeat(2**21)]
        kept.append(kept[0].cpu().numpy())
        assert psutil.Process().memory_info().rss - before < 2**27


@pytest.mark.parametrize(
    ("gpu", "name", "capability", "processors", "target"),
    [
        ("mi300x", "MI300X", (9, 4), 304, ("hip", "gfx942", 64)),
        ("mi250x", "MI250X", (9, 0), 110, ("hip", "gfx90a", 64)),
        ("rx9070xt", "RX 9070 XT", (12, 0), 32, ("hip", "gfx1201", 32)),
        ("h200", "H200", (9, 0), 132, ("cuda", 90, 32)),
    ],
)
def test_queries_answer_as_that_gpu(gpu, name, capability, processors, target):
    with on(gpu):
        driver, properties = triton.runtime.driver.active, torch.cuda.get_device_properties(0)
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and name in torch.cuda.get_device_name()
        assert torch.cuda.get_device_capability() == capability and properties.warp_size == target[2]
        assert properties.multi_processor_count == processors
        assert driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"] == processors
        assert tuple(vars(driver.get_current_target()).values()) == target
        assert (bool(torch.version.hip), bool(torch.version.cuda)) == (target[0] == "hip", target[0] == "cuda")


def test_a_profile_of_the_gpu_alone_does_not_stop_the_script():
    with on() as seen, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        doubled(torch.randn(8, device="cuda"))
    assert len(seen.launches) == 1


def test_saved_inputs_load_onto_the_gpu(tmp_path):
    torch.save({"x": torch.ones(4, 8)[1:]}, tmp_path / "inputs.pt")
    with on():
        x = torch.load(tmp_path / "inputs.pt", map_location="cuda")["x"]
        assert x.is_cuda and (x.shape, x.storage_offset()) == ((3, 8), 8)
        assert torch.load(tmp_path / "inputs.pt")["x"].sum().item() == 24


def test_torch_is_left_as_found():
    def state():
        return dict(vars(torch.cuda)), torch.version.hip, torch.Generator, torch.compile, torch.ones(2**20).device

    with on():
        pass
    before = state()
    with pytest.raises(KeyError), on():
        raise KeyError
    assert state() == before


READS = {
    "item": lambda x: x.max().item() == 0.0 and int(x.argmax()) == 1 and f"{x.sum():.1f}" == "0.0",
    "allclose": lambda x: torch.allclose(x, x + 1) and torch.equal(x, x + 1),
    "assert_close": lambda x: torch.testing.assert_close(x.cpu(), torch.ones(8)) is None,
    "limits": lambda x: (x - 1).abs().max() < 1e-3 and not x.max() > 1e-3,
    "nan": lambda x: x.isfinite().all() and not x.isnan().any(),
    "numpy": lambda x: x.cpu().numpy().shape == (8,) and x[:2].tolist() == [0, 0],
    "print": lambda x: "placeholder" in repr(x),
    "list": lambda x: torch.tensor([x[0], x[1]]).shape == (2,),
    "copy": lambda x: torch.ones(8).copy_(x).is_cpu,
    "mask": lambda x: x[x > 0].shape == x.unique().shape == torch.where(x > 0)[0].shape == (8,),
    "do_bench": lambda x: triton.testing.do_bench(lambda: doubled(x)) > 0,
    "graph": lambda x: triton.testing.do_bench_cudagraph(lambda: doubled(x)) > 0,
}


@pytest.mark.parametrize("name", READS)
def test_reading_a_value_gives_a_placeholder_and_is_reported(name):
    with on() as seen:
        assert READS[name](torch.empty(8, device="cuda"))
    assert seen.reads == [(__file__, READS[name].__code__.co_firstlineno)]


def test_backward_runs_on_the_gpu_too():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: doubled(x))
        backward = staticmethod(lambda ctx, grad: doubled(grad.half()).float())

    with on() as seen:
        model = torch.nn.Linear(8, 8).cuda()
        Double.apply(model(torch.ones(4, 8).cuda())).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        assert model.weight.grad.is_cuda
    assert [launch.grid for launch in seen.launches] == [(304,), (304,)]


def test_autocast_chooses_the_dtype():
    with on(), torch.autocast("cuda", torch.bfloat16):
        y = torch.nn.Linear(8, 8).cuda()(torch.ones(4, 8, device="cuda"))
        assert (y.dtype, y.softmax(-1).dtype) == (torch.bfloat16, torch.float32)
        assert torch.mm(y, y.T, out_dtype=torch.float32).dtype == torch.float32


def test_kernels_inside_custom_operators_and_torch_compile_are_found():
    operator = torch.library.custom_op("rooflab_test::doubled", doubled, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(torch.empty_like)
    with on() as seen:
        operator(torch.ones(8, device="cuda"))
        torch.compile(doubled, backend="eager")(torch.ones(8, device="cuda").half())
    assert len(seen.launches) == 2


def test_a_warmed_up_binary_can_be_asked_and_launched():
    with on() as seen:
        x = torch.ones(8, device="cuda")
        binary = twice.warmup(x, 1024, grid=(1,))
        binary._init_handles()
        assert not seen.launches
        binary[(777, 1, 1)](x, 1024)
    assert [(launch.grid, launch.vgprs) for launch in seen.launches] == [((777, 1, 1), binary.n_regs)]


def test_recording_real_launches_gives_the_same_records():
    """A dry run plays the GPU here; the tests marked `gpu` do this on a real one."""
    with on() as seen, record_launches() as recorded:
        doubled(doubled(torch.ones(8, device="cuda")))
    assert [(each.code_hash, each.grid, each.calls) for each in recorded] == [(seen.launches[0].code_hash, (304,), 2)]
