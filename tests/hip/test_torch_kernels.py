"""C++ kernels that a torch script compiles, and launches on its tensors."""

import contextlib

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


def test_a_fallback_after_a_kernel_that_does_not_compile_does_not_pass():
    def script(x):
        scaled(x)
        with contextlib.suppress(RuntimeError):
            scaled(x, source=SCALE.replace("x[0]", "z"))

    assert not rooflab.emulate(script, torch.ones(100), gpu="mi300x").passed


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


def test_assert_needs_no_header():
    source = SCALE.replace("if (i < n)", "assert(i < n);")
    report = rooflab.emulate(scaled, torch.ones(60), source=source, gpu="mi300x")
    assert {rule for rule, _ in errors(report)} == {"device-assert"}


def test_an_unwritten_value_is_reported_in_the_kernel_that_read_it():
    source = """
    __global__ void copy(const int *x, int *y) { y[0] = x[0] & 1; }
    __global__ void gather(const int *x, int *y) { y[0] = x[x[0]]; }
    """

    def script():
        x, y, z = torch.empty(2, dtype=torch.int32, device="cuda"), *torch.zeros(2, 2, dtype=torch.int32).cuda()
        torch.cuda._compile_kernel(source, "copy")(args=[x, y])
        torch.cuda._compile_kernel(source, "gather")(args=[y, z])

    text = repr(rooflab.emulate(script, gpu="mi300x"))
    assert "text:2: error: uninitialized in copy" in text and "at text:3, in gather" in text


def test_a_kernel_must_keep_to_the_view_that_it_is_given():
    def script(part, n):
        whole = torch.ones(4, 32, device="cuda")
        kernel = torch.cuda._compile_kernel(SCALE, "scale<float>")
        kernel(block=(128, 1, 1), args=[torch.ones(128, device="cuda"), whole, 128])
        kernel(block=(128, 1, 1), args=[torch.ones(128, device="cuda"), whole[part], n])

    assert rooflab.emulate(script, 0, 32, gpu="mi300x").passed
    assert "a view that spans 32" in repr(rooflab.emulate(script, 0, 33, gpu="mi300x"))
    assert "in a gap of that view" in repr(rooflab.inspect(script, (slice(None), slice(16)), 64, gpu="mi300x"))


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


SIDES = """
__global__ void add(const float *x, float *y) { y[threadIdx.x] += x[threadIdx.x]; }
__global__ void add_all(const float **x, float *y) { y[threadIdx.x] += x[0][threadIdx.x]; }

float first(at::Tensor x, std::string how) {
  if (how == "read it") return x.data_ptr<float>()[0];
  if (how == "read an accessor") return x.accessor<float, 1>()[0];
  if (how == "write a new one") return torch::zeros({4}, x.options()).data_ptr<float>()[3] = 1;
  if (how == "read a moved one") return torch::ones({4}).to(torch::kCUDA).data_ptr<float>()[0];
  float values[] = {1, 1};
  auto on_host = torch::TensorOptions().device(torch::kCPU);
  float product = x[0].item<float>();
  for (auto each : {x.cpu(), x.to(torch::kCPU) * 1, x.to(on_host), x.to("cpu").contiguous(), torch::ones({2}),
                    torch::ones_like(x, on_host), torch::tensor({1.f, 1.f}), torch::from_blob(values, {2}).clone(),
                    at::tensor({1.f, 1.f}), x.cpu().new_ones({2}), torch::ones({2}, x.cpu().options())}) {
    TORCH_CHECK(each.device().is_cpu() && each.device() != x.device());
    product *= each.data_ptr<float>()[1];
  }
  return product;
}

at::Tensor copied(at::Tensor x, std::string how) {
  if (x.device().type() == torch::kCPU) return x;
  TORCH_CHECK(x.type().is_cuda() && x.device().type() == torch::kCUDA && x.to(x.device()).is_same(x));
  const at::DeviceGuard guard(x.device());
  TORCH_CHECK(first(x, how) == 1);
  auto y = how == "empty" ? torch::empty_like(x) : how == "no device" ? torch::zeros({64}) : torch::zeros_like(x);
  x = how == "cpu" ? x.to(torch::kCPU) : how == "there and back" ? x.cpu().to(x.device()) : x;
  x = how == "blob" ? torch::from_blob(x.data_ptr(), {64}, x.options()) + 0 : x;
  if (how == "table") {
    auto table = torch::tensor({(int64_t)x.data_ptr()}).to(x.device());
    add_all<<<1, 64>>>((const float **)table.data_ptr(), y.data_ptr<float>());
  } else {
    add<<<1, 64>>>(x.data_ptr<float>(), (how == "half" ? y.narrow(0, 0, 32) : y).data_ptr<float>());
  }
  return y;
}

TORCH_LIBRARY(sides, library) {
  library.def("copied(Tensor x, str how) -> Tensor");
  library.def("composite", copied);
}
TORCH_LIBRARY_IMPL(sides, CUDA, library) { library.impl("copied", copied); }
"""


@pytest.fixture
def sides(tmp_path_factory):
    (folder := tmp_path_factory.getbasetemp() / "sides").mkdir(exist_ok=True)
    declared = "at::Tensor copied(at::Tensor x, std::string how);"
    return lambda: load_inline("sides", declared, SIDES, functions="copied", build_directory=folder)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("how", "rules"),
    [
        ("", []), ("there and back", []), ("blob", []), ("table", []), ("empty", ["uninitialized"]),
        ("no device", ["out-of-bounds"]), ("cpu", ["out-of-bounds"]), ("half", ["out-of-bounds"]),
    ],
)  # fmt: skip
def test_an_extension_knows_the_side_of_a_tensor_and_what_is_unwritten(how, rules, sides):
    def script(x):
        return sides().copied(x.cpu(), how).sum().item() + sides().copied(x, how).sum().item()

    report = rooflab.emulate(script, torch.ones(64), gpu="mi300x")
    assert sorted({rule for rule, _ in errors(report)}) == rules and len(report.launches) == 1, report
    assert rules or (report.passed and report.result == 128), report


@pytest.mark.wide
@pytest.mark.parametrize("how", ["", "read it", "read an accessor", "write a new one", "read a moved one"])
@pytest.mark.parametrize("operator", ["copied", "composite"])
def test_an_extensions_host_code_cannot_use_the_gpus_memory(how, operator, sides):
    def script(x):
        sides()
        with torch.inference_mode():
            return getattr(torch.ops.sides, operator)(x, how).sum().item()

    report = rooflab.emulate(script, torch.ones(64), gpu="mi300x")
    assert (report.outcome, report.result) == ("failed" if how else "passed", 64), report
    assert ("crashes on a card" in repr(report)) == bool(how)
