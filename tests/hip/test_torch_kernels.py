"""C++ kernels that a torch script compiles, and launches on its tensors."""

import pytest
import torch
from torch.utils.cpp_extension import load_inline

import rooflab

SCALE = """
template <typename T> __global__ void scale(const T *x, T *y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i] / x[0];
}
"""
LAUNCHER = """
at::Tensor doubled(at::Tensor x, int64_t more) {
  TORCH_CHECK(x.is_cuda());
  const at::cuda::OptionalCUDAGuard guard(x.device());
  auto y = at::empty({x.numel()}, at::dtype(x.scalar_type()).device(at::kCUDA));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "doubled", [&] {
    scale<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.const_data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel() + more);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}
"""


def scaled(x, n=None, stream=None, source=SCALE):
    y, n = torch.empty_like(x), len(x) if n is None else n
    kernel = torch.cuda._compile_kernel(source, "scale<float>")
    kernel(grid=(-(-n // 64), 1, 1), block=(64, 1, 1), args=[x, y, n], stream=stream)
    return y


def errors(report):
    return {
        (each["rule"], each["source"])
        for one in report.launches
        for each in one["findings"]
        if each["severity"] == "error"
    }


def test_compile_kernel_on_two_gpus():
    x = torch.arange(1.0, 101)
    report = rooflab.emulate(scaled, x, gpu=["mi300x", "rx9070xt"])
    assert report.passed, report
    assert all(torch.equal(each, 2 * x) for each in report.results.values())
    assert rooflab.who_wrote(report.result, 70).program == [1, 0, 0]


def test_its_faults_have_their_lines():
    line = "if (i < n) y[i] = 2 * x[i] / x[0];"
    assert errors(rooflab.emulate(scaled, torch.ones(100), 101, gpu="mi300x")) == {("out-of-bounds", line)}
    report = rooflab.emulate(scaled, torch.ones(100), source=SCALE.replace("x[0]", "z"), gpu="mi300x")
    assert errors(report) == {("compile-error", line.replace("x[0]", "z"))}


def test_it_races_with_torch_on_another_stream():
    def script(waits):
        x, side = torch.ones(100, device="cuda") + 1, torch.cuda.Stream()
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        scaled(x, stream=side)
        torch.cuda.synchronize()

    assert rooflab.emulate(script, True, gpu="mi300x").passed
    assert {rule for rule, _ in errors(rooflab.emulate(script, False, gpu="mi300x"))} == {"race"}


def test_a_nan_is_traced_to_its_line():
    def script(x):
        assert not scaled(x).isnan().any()

    [finding] = rooflab.emulate(script, torch.zeros(8), gpu="rx9070xt").launches[0]["findings"]
    assert (finding["rule"], finding["line"]) == ("nan-source", 4) and "of 0 and 0 gives NaN" in finding["message"]


def test_a_shuffle_from_a_thread_that_has_left_is_reported_in_hips_words():
    source = SCALE.replace("y[i] = 2 * x[i] / x[0]", "y[i] = __shfl_down(x[i], 8)")
    report = rooflab.emulate(lambda x: scaled(x, source=source).sum().item(), torch.ones(60), gpu="mi300x")
    [finding] = report.launches[0]["findings"]
    assert (finding["rule"], finding["file"]) == ("uninitialized", "text") and "shuffle" in finding["fix"]


def test_inspect_predicts_its_time():
    report = rooflab.inspect(lambda: scaled(torch.empty(2**26, device="cuda")), gpu="mi300x")
    assert report.passed and report.launches[0]["predicted_us"] > 2**29 / 5.3e6


@pytest.mark.wide
@pytest.mark.parametrize("command", [rooflab.emulate, rooflab.inspect])
def test_load_inline(command, tmp_path):
    def script(x, more):
        headers = "#include <ATen/cuda/CUDAContext.h>\n#include <c10/cuda/CUDAGuard.h>\n"
        declared = "at::Tensor doubled(at::Tensor x, int64_t more);"
        module = load_inline(
            "doubling", declared, headers + SCALE + LAUNCHER, functions="doubled", build_directory=tmp_path
        )
        return module.doubled(x, more) + 1

    x = torch.arange(1.0, 301).half()
    report = command(script, x, 0, gpu="mi300x")
    assert report.passed, report
    assert command is rooflab.inspect or torch.equal(report.result, 2 * x + 1)
    assert {rule for rule, _ in errors(command(script, x, 1, gpu="mi300x"))} == {"out-of-bounds"}
