"""From HIP and CUDA sources to a verdict."""

import json
import shutil
import subprocess

import pytest

import rooflab
from rooflab.frontends.hip.bundler import bundle
from rooflab.isa.bundles import reader_of, unbundled

CUDA = """#include <cuda_runtime.h>
#include "vote.cuh"
int main() {
  int *counts, found;
  cudaMalloc(&counts, 4), cudaMemset(counts, 0, 4);
  vote<<<1, 64>>>(counts);
  cudaMemcpy(&found, counts, 4, cudaMemcpyDeviceToHost);
  return found != 64 || cudaGetLastError() != cudaSuccess;
}
"""
VOTE = """__global__ void vote(int* counts) {
  unsigned votes = __ballot(counts[0] + threadIdx.x < 1000);
  __syncthreads();
  if (threadIdx.x % warpSize == 0) atomicAdd(counts, __popc(votes));
}
cudaError_t unused;
"""
KERNEL = """#include <hip/hip_runtime.h>
__global__ void set(float* out) { out[threadIdx.x] = VALUE; }
float run() {
  float* out;
  hipHostMalloc(&out, 4 * sizeof(float));
  set<<<1, 4>>>(out);
  hipDeviceSynchronize();
  return out[3];
}
"""
MAIN = "float run();\nint main() { return run() != 2.5f; }\n"


def write(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text, encoding="utf-8")


def test_a_cuda_file_shows_what_wave64_does_to_it(tmp_path):
    write(tmp_path, main_cu=CUDA, vote_cuh=VOTE)
    report = rooflab.emulate(tmp_path / "main.cu", gpu=["mi300x", "rx9070xt"])
    found = [
        (each["gpu"], one["rule"], one["file"], one["line"]) for each in report.launches for one in each["findings"]
    ]
    assert found == [("mi300x", "lane-mask", str(tmp_path / "vote.cuh"), 2)], report


SIZES = """#include <hip/hip_runtime.h>
__global__ void set(int* out) { out[threadIdx.x] = 1; }
bool is_right(int n) {
  int *out, first = 0;
  hipMalloc(&out, 4 * n);
  set<<<1, n>>>(out);
  hipMemcpy(&first, out, 4, hipMemcpyDeviceToHost);
  return first == 1;
}
int main() { MAIN }
"""


@pytest.mark.parametrize(
    ("main", "outcome"),
    [
        ("return !is_right(64);", "passed"),
        ("for (int n = 64; n < 66; n++) if (!is_right(n)) return 1;", "incomplete"),
        pytest.param("if (is_right(64)) is_right(65);", "incomplete", marks=pytest.mark.wide),
        pytest.param("return !is_right(64) + !is_right(65);", "passed", marks=pytest.mark.wide),
    ],
)
def test_inspect_notices_a_launch_that_a_check_without_values_left_out(main, outcome):
    assert (report := rooflab.inspect(SIZES.replace("MAIN", main), gpu="mi300x")).outcome == outcome, report


NEIGHBOURS = """#include <hip/hip_runtime.h>
struct Pair { char tag; double value; };
template <int wrong> __global__ void use(double* out, int n) {
  __shared__ int a[64], b[65], bins[16];
  __shared__ Pair pairs[3];
  int t = threadIdx.x;
  a[t] = t, b[t] = b[64] = n, bins[t % 16] = 0, pairs[t % 3].value = n;
  __syncthreads();
  out[t] = a[wrong == 1 ? t + 1 : 63 - t] + b[t] + pairs[n].value;
  if (t == 5) out[64] = b[wrong == 2 ? 60 + t * n : n];
  atomicAdd(&bins[t % (wrong == 3 ? 17 : 16)], 1);
  __syncthreads();
  out[65 + t] = (t % 2 ? a : b)[t] + bins[n];
}
int main() {
  double* out;
  hipMalloc(&out, 4096);
  for (auto kernel : {use<0>, use<1>, use<2>, use<3>}) kernel<<<1, 64>>>(out, 1);
  return hipDeviceSynchronize();
}
"""


@pytest.mark.parametrize("gpu", ["mi300x", pytest.param("rx9070xt", marks=pytest.mark.wide)])
def test_an_overrun_into_the_next_shared_array(gpu):
    said = [
        [(each["line"], each["message"]) for each in launch["findings"] if each["rule"] == "out-of-bounds"]
        for launch in rooflab.emulate(NEIGHBOURS, gpu=gpu).launches
    ]
    assert said == [
        [],
        [(9, "a thread reads byte 259 of a `__shared__` variable that has 256")],
        [(10, "a thread reads byte 263 of a `__shared__` variable that has 260")],
        [(11, "a thread updates byte 67 of a `__shared__` variable that has 64")],
    ]


def test_several_sources_and_flags(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, set_hip=KERNEL, main_cpp=MAIN)
    done = cli("emulate", "set.hip", "main.cpp", "--cflags=-DVALUE=2.5f", "--gpu", "rx7900xtx", "--json")
    assert done.status == 0 and done.data["launches"][0]["arguments"] == {"out": "16 B"}


def test_text_that_does_not_compile_fails_at_its_line():
    report = rooflab.emulate(KERNEL + MAIN, gpu="mi300x")
    [finding] = report.launches[0]["findings"]
    assert (report.outcome, finding["rule"], finding["file"], finding["line"]) == ("failed", "compile-error", "text", 2)
    assert "VALUE" in finding["message"] and finding["source"].startswith("__global__")


@pytest.mark.parametrize(
    ("subject", "options", "said"),
    [
        ("absent.hip", {}, "there is no file absent.hip"),
        (["a.hip", "--size"], {}, "several files must all be C"),
        ("softmax", {"cflags": "-O0"}, "--cflags is for HIP sources"),
        (KERNEL, {"cflags": "-DVALUE=1"}, "has no `main`"),
        (KERNEL, {"size": "large"}, "--size is not for HIP programs"),
        (KERNEL, {"gpu": "h100-sxm"}, "is not emulated"),
        ("#include <rocwmma/absent.hpp>\n", {}, "rocwmma/absent.hpp is not installed"),
    ],
)
def test_bad_input(subject, options, said):
    with pytest.raises(rooflab.RooflabError, match=said):
        rooflab.inspect(subject, **{"gpu": "mi300x"} | options)


def test_the_bundler_of_the_extra_keeps_each_targets_code(hipcc, tmp_path):
    write(tmp_path, set_hip=f"#define VALUE 1\n{KERNEL}")
    hipcc("--offload-arch=gfx942", "--offload-arch=gfx1100", "--genco", tmp_path / "set.hip", "-o", tmp_path / "set.co")
    real = (tmp_path / "set.co").read_bytes()
    parts = {f"hipv4-amdgcn-amd-amdhsa--{arch}": unbundled(reader_of(real), arch) for arch in ("gfx1100", "gfx942")}
    ours = reader_of(bundle({"host-x86_64-unknown-linux-gnu": b"", **parts}))
    assert [unbundled(ours, arch) for arch in ("gfx1100", "gfx942")] == list(parts.values())


def test_no_compiler_names_the_packages(monkeypatch):
    monkeypatch.setenv("HIPCXX", "absent")
    with pytest.raises(rooflab.RooflabError, match="apt-get install clang-22"):
        rooflab.emulate(KERNEL, gpu="mi300x")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_the_manuals_cmake_commands(tmp_path, cli):
    project = "cmake_minimum_required(VERSION 3.21)\nproject(demo HIP CXX)\nfind_package(hip REQUIRED)\n"
    project += "add_executable(demo set.hip main.cpp)\ntarget_link_libraries(demo hip::host)\n"
    write(tmp_path, set_hip=f"#define VALUE 2.5f\n{KERNEL}", main_cpp=MAIN, CMakeLists_txt=project)
    root = cli("toolchain").out.strip()
    settings = [f"--toolchain={root}/toolchain.cmake", "-DCMAKE_HIP_ARCHITECTURES=gfx1201"]
    for arguments in (["-B", "build", *settings], ["--build", "build"]):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    assert (report := rooflab.emulate(tmp_path / "build" / "demo", gpu="rx9070xt")).passed, report


@pytest.mark.wide
def test_the_samples_give_their_answers(samples):
    for case in json.loads((samples / "hip" / "cases.json").read_bytes()):
        path, gpus = samples / "hip" / case["file"], ["mi300x", "rx9070xt"]
        assert (fixed := rooflab.emulate(path, "--fixed", gpu=gpus)).passed, fixed
        for gpu in gpus:
            report = rooflab.emulate(path, gpu=gpu)
            found = [(each["rule"], each["line"]) for launch in report.launches for each in launch["findings"]]
            assert report.outcome == ("failed" if gpu in case["wrong_on"] else "passed"), report
            assert report.passed or not case["rule"] or (case["rule"], case["line"]) in found, report
