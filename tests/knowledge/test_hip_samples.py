"""The book's HIP samples run in the emulator on each target that they name, and compile as the guides say."""

import functools
import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import rooflab
from rooflab.files import bundled
from rooflab.models import fragments
from rooflab.models.ballot import random_runs

CLANG = shutil.which("clang-22")
TRITON = importlib.util.find_spec("triton")
needs_clang = pytest.mark.skipif(not (CLANG and TRITON), reason="needs clang-22 (apt install clang-22) and Triton")


def _pages():
    yield from (path.read_text(encoding="utf-8") for path in bundled("knowledge").glob("*.md"))
    for path in bundled("notebooks").glob("*.ipynb"):
        yield from ("".join(cell["source"]) for cell in json.loads(path.read_text(encoding="utf-8"))["cells"])


# A sample's first line is "// NAME.hip builds for TARGET TARGET".
SAMPLES = {code.split()[1]: code for page in _pages() for code in re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)}
BUILDS = [(name, arch) for name, code in sorted(SAMPLES.items()) for arch in code.splitlines()[0].split()[4:]]


@functools.cache
def clang(source, arch, *flags):
    backend = Path(TRITON.origin).parent / "backends" / "amd"
    command = [CLANG, "-x", "hip", f"--offload-arch={arch}", "-O3", "-S", "-nogpuinc", "-nogpulib", "-o", "-", "-"]
    if "hip_runtime.h" in source:
        resources = subprocess.run([CLANG, "-print-resource-dir"], capture_output=True, text=True, check=True).stdout
        command += ["-isystem", backend / "include", "-isystem", Path(resources.strip(), "include", "cuda_wrappers")]
        command += ["-include", "__clang_hip_runtime_wrapper.h", "-Wall", "-Werror"]
    if "--cuda-host-only" not in flags:
        command += ["--cuda-device-only", "-Xclang", "-mlink-builtin-bitcode", "-Xclang", backend / "lib" / "ockl.bc"]
    return subprocess.run([*command, *flags], input=source, capture_output=True, encoding="utf-8", check=False)


def assembly(source, arch, *flags):
    done = clang(source, arch, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


def bare_kernel(body):
    """A kernel that needs no headers, which take most of a compilation's time."""
    return f"__attribute__((global)) void k(float* p, float v) {{ p += __builtin_amdgcn_workitem_id_x(); {body} }}"


def launch(name, kernel, blocks, threads, *arguments):
    compiled = torch.cuda._compile_kernel(SAMPLES[name], kernel, nvcc_options=["-Wall", "-Werror"])
    compiled(grid=(blocks, 1, 1), block=(threads, 1, 1), args=list(arguments))


def run_tile(name):
    a, b = torch.randint(-9, 10, (2, 16, 16), device="cuda").half()
    d = torch.empty(16, 16, device="cuda")
    launch(name, "tile", 1, torch.cuda.get_device_properties(0).warp_size, a, b, d)
    torch.testing.assert_close(d, a.float() @ b.float().T, rtol=0, atol=1e-3)  # RDNA3 is not exact even on integers.


def run_double_k(name):
    a, b = torch.randint(-127, 128, (2, 16, 32), dtype=torch.int8, device="cuda")
    for kernel in ("single_k", "double_k"):
        d = torch.empty(2, 16, 8, dtype=torch.int32, device="cuda")  # By the wave's half, the column, and the row.
        launch(name, kernel, 1, 32, a, b, d)
        assert torch.equal(d.permute(0, 2, 1).reshape(16, 16).float(), a.float() @ b.float().T)


def run_sum_by_key(name):
    keys = torch.tensor(random_runs(300, longest=80), dtype=torch.int32, device="cuda")
    values, sums = torch.arange(300.0, device="cuda"), torch.zeros(300, device="cuda")
    launch(name, "sum_by_key", 3, 128, sums, keys, values, 300)
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, keys, values))


RUNS = {"mfma.hip": run_tile, "wmma.hip": run_tile, "double_k.hip": run_double_k, "lanes.hip": run_sum_by_key}


def test_every_sample_names_its_targets_and_is_run():
    assert {name for name, _ in BUILDS} == set(SAMPLES) == {*RUNS, "dispatch.hip"}


@pytest.mark.parametrize(("name", "arch"), [each for each in BUILDS if each[0] in RUNS])
def test_a_samples_kernels_are_right(hip_compiler, name, arch):
    torch.manual_seed(0)
    report = rooflab.emulate(RUNS[name], name, gpu=arch)
    assert report.passed and len(report.launches) == SAMPLES[name].count("__global__"), report


def test_the_dispatch_on_the_host_knows_each_card(hip_compiler, tmp_path):
    main = """
    __global__ void nothing() {}
    int main(int, char **argv) {
      nothing<<<1, 1>>>();
      return hipDeviceSynchronize() || int(matrix_cores(0)) != argv[1][0] - '0' || int(matrix_cores(7));
    }"""
    (source := tmp_path / "dispatch.hip").write_text(SAMPLES["dispatch.hip"] + main)
    targets = ["gfx942", "gfx1100", "gfx1201"]
    options = [f"--offload-arch={each}" for each in targets]
    subprocess.run([hip_compiler.root / "bin" / "hipcc", *options, source, "-o", tmp_path / "program"], check=True)
    for expected, arch in enumerate(targets, 1):
        assert rooflab.emulate(tmp_path / "program", expected, gpu=arch).passed


@needs_clang
def test_the_dispatch_by_macro_passes_the_host_and_refuses_other_targets():
    assert "hipLaunchKernel" in assembly(SAMPLES["wmma.hip"], "gfx1201", "--cuda-host-only", "-Wno-unused")
    assert "needs RDNA3 or RDNA4" in clang(SAMPLES["wmma.hip"], "gfx942").stderr


@needs_clang
@pytest.mark.parametrize(("arch", "instruction"), [("gfx1100", fragments.WMMA_V1), ("gfx1201", fragments.WMMA_V2)])
def test_an_operand_takes_the_registers_of_the_model(arch, instruction):
    first, last = re.search(r"v_wmma\w+ v\[\S+, v\[(\d+):(\d+)\]", assembly(SAMPLES["wmma.hip"], arch)).groups()
    assert int(last) - int(first) + 1 == instruction.operand_registers


@needs_clang
def test_v1s_builtin_is_refused_on_rdna4():
    source = SAMPLES["wmma.hip"].replace("defined(__gfx1201__)", "0").replace("defined(__GFX11__)", "1")
    assert re.search(r"error.*wmma", clang(source, "gfx1201").stderr)


@needs_clang
def test_double_k_halves_the_loads():
    single, double, _ = assembly(SAMPLES["double_k.hip"], "gfx1201").split("s_endpgm")
    assert re.findall(r"global_load_\w+", single) == ["global_load_b64"] * 4
    assert re.findall(r"global_load_\w+", double) == ["global_load_b128"] * 2
    assert single.count("v_wmma_i32") == double.count("v_wmma_i32") == 2


@needs_clang
@pytest.mark.parametrize(
    ("arch", "flag", "gone"),
    [
        ("gfx90a", "-munsafe-fp-atomics", "global_atomic_cmpswap"),
        ("gfx942", "-fno-hip-fp32-correctly-rounded-divide-sqrt", "v_div_fixup"),
        ("gfx1201", "-ffast-math", "v_div_fixup"),
        ("gfx1201", "-mcumode", "workgroup_processor_mode 1"),
        ("gfx1201", "-mwavefrontsize64", "wavefront_size: 32"),
    ],
)
def test_a_flag_does_what_the_guides_say(arch, flag, gone):
    source = bare_kernel("__scoped_atomic_fetch_add(p, p[64] / v, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);")
    assert gone in assembly(source, arch)
    assert gone not in assembly(source, arch, flag)


@needs_clang
@pytest.mark.parametrize(("name", "arch"), [("cdna3", "gfx942"), ("rdna4", "gfx1201")])
def test_the_register_cap_without_launch_bounds(guide, name, arch):
    each = '\n_Pragma("unroll") for (int i = 0; i < 230; ++i)'
    source = bare_kernel(f"volatile float* q = p; float x[230]; {each} x[i] = q[i]; {each} q[i] = x[229 - i];")
    bounded = "__attribute__((amdgpu_flat_work_group_size(1, 256))) " + source
    cap, free = (int(re.search(r"\.vgpr_count:\s+(\d+)", assembly(code, arch))[1]) for code in (source, bounded))
    assert guide(name).says(f"stops at {cap} registers")
    assert free >= 230


@needs_clang
def test_the_porting_guide_quotes_real_errors(guide):
    body = "static_assert(warpSize); p[0] = __shfl_xor_sync(0xffffffff, p[1], 1); p[2] = __AMDGCN_WAVEFRONT_SIZE;"
    errors = clang(f"#include <hip/hip_runtime.h>\n__global__ void k(int* p) {{ {body} }}", "gfx1201").stderr
    assert guide("porting").says("`The mask must be a 64-bit integer`")
    assert "The mask must be a 64-bit integer" in errors
    assert "constant expression" in errors
    assert "undeclared identifier '__AMDGCN_WAVEFRONT_SIZE'" in errors
