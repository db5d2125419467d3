"""Bad arguments are refused before anything is launched, with the cause, and repeated launches are short."""

from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

from rooflab import RooflabError
from rooflab.kernels import KERNELS, find_workload
from rooflab.kernels.launch import launch


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("name", KERNELS)
def test_cpu_tensors_wrong_dtypes_and_non_tensors(name):
    workload = find_workload(name)
    size = workload.check_sizes[0]
    with pytest.raises(RooflabError, match="move it to a GPU"):
        workload.launcher(**workload.inputs(size, "fp16", "cpu"))
    inputs = workload.inputs(size, "fp16", "meta")
    for key, tensor in inputs.items():
        with pytest.raises(RooflabError, match=name):
            workload.launcher(**inputs | {key: tensor.double()})
        with pytest.raises(RooflabError, match=f"{key} must be a tensor, not list"):
            workload.launcher(**inputs | {key: [1.0]})
    for key in list(inputs)[1:]:
        with pytest.raises(RooflabError, match=f"{key} is on cpu"):
            workload.launcher(**inputs | {key: torch.empty_like(inputs[key], device="cpu")})


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("matmul", {"B": meta(127, 128)}, r"not \(128, 128\) and \(127, 128\)"),
        ("flash_attention", {"K": meta(1, 3, 64, 64)}, "3 KV heads do not divide 4"),
        ("flash_attention", {"Q": meta(1, 4, 64, 512)}, "from 1 to 256, not 512"),
        ("flash_attention", {"Q": meta(1, 4, 65, 64)}, "the first query would see no key"),
        ("flash_attention", {"V": meta(1, 4, 63, 64)}, "V must have shape"),
        ("layernorm", {"bias": meta(127)}, r"bias must have shape \(128,\)"),
        ("cross_entropy", {"targets": meta(31, dtype=torch.int64)}, "targets must have shape"),
        ("rotary_embedding", {"cos": meta(64, 64)}, r"cos must have shape \(64, 32\)"),
        ("fused_mlp", {"activation": "gleu"}, "did you mean gelu"),
        ("fused_mlp", {"w_down": meta(256, 128)}, "w_down must have shape"),
        ("q8_matmul", {"x": meta(16, 96)}, "x must have shape"),
        ("reduce_by_key", {"values": meta(5)}, "values must have shape"),
    ],
)
def test_wrong_shapes_and_options(name, change, cause):
    workload = find_workload(name)
    with pytest.raises(RooflabError, match=cause):
        workload.launcher(**workload.inputs("tiny", "fp16", "meta") | change)


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("lrage", "did you mean large"), ("M=1,N=2", "lacks K"), ("M=1,N=2,Q=3", "unknown matmul axis 'Q'"),
        ("M=1,N=2,K=0", "whole number"), ("M=1,N=2,K=1e3", "whole number"), ("M=1,M=2,N=1,K=1", "twice"),
    ],
)  # fmt: skip
def test_bad_sizes(size, cause):
    with pytest.raises(RooflabError, match=cause):
        find_workload("matmul").shape(size)


def test_axes_as_people_type_them():
    assert find_workload("matmul").shape(" k = 3, m=1,N=2") == {"M": 1, "N": 2, "K": 3}


def test_only_a_launch_that_triton_would_compile_alike_goes_straight_to_the_compiled_kernel(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7, raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    compiled, memory = mock.MagicMock(), torch.empty(64)
    params = [SimpleNamespace(name=name, default=4) for name in ("x_ptr", "N", "BLOCK", "PARTS")]
    kernel = mock.Mock(params=params, run=mock.Mock(return_value=compiled))
    for _ in range(2):
        launch(kernel, (3,), memory, 16, BLOCK=8, num_warps=1)
    kernel.run.assert_called_once_with(memory, 16, grid=(3,), warmup=False, enable_fp_fusion=True, BLOCK=8, num_warps=1)
    compiled.__getitem__.assert_called_once_with((3, 1, 1))
    compiled[3, 1, 1].assert_called_once_with(memory.data_ptr(), 16, 8, 4, stream=7)
    launch(kernel, (3,), memory, numpy.str_("gelu"))  # No plain type, yet no tensor either.
    larger = torch.empty(256)
    same_alignment = larger[(memory.data_ptr() - larger.data_ptr()) % 256 // 4 :]
    for x, N, warps in (
        (memory[1:], 16, 1),
        (memory.view(torch.int32), 16, 1),
        (same_alignment, 16, 1),
        (memory, 17, 1),
        (memory, 16, 2),
    ):
        kernel.run.reset_mock()
        launch(kernel, (3,), x, N, BLOCK=8, num_warps=warps)
        kernel.run.assert_called_once()
