"""Whose fault a wrong value is. A compiler's fault is made by changing the assembly that rooflab reads."""

import re
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import rooflab
from rooflab.frontends.triton import compiled
from rooflab.kernels import KERNELS, find_workload

AGREES = "computes what its source says"
STEP = tl.constexpr(3)


@triton.jit
def plus_step(x):
    return x + STEP


@triton.jit
def affine(x_ptr, y_ptr, n, DTYPE: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + at, at < n).to(DTYPE)
    tl.store(y_ptr + at, plus_step(x), at < n)


def checked_affine(x):
    affine[(2,)](x, y := torch.zeros_like(x), 100, tl.float32, num_warps=1)
    torch.testing.assert_close(y, x + 3)


def fails_after(launch):
    def script(*args):
        launch(*args)
        raise AssertionError

    return script


@pytest.fixture
def miscompile(monkeypatch):
    def replace(old, new):
        read = compiled._read.__wrapped__
        monkeypatch.setattr(compiled, "_read", lambda assembly, *rest: read(re.sub(old, new, assembly), *rest))
        monkeypatch.setattr("rooflab.explain.blame.workarounds", lambda expectation: [])

    return replace


def test_machine_code_that_differs_from_its_source_and_its_reproducer(emulate, found, miscompile, tmp_path):
    miscompile("v_add_f32", "v_mul_f32")
    [finding] = found(emulate(checked_affine, torch.arange(100.0)), "miscompile")
    assert finding["message"] == "in launch 1, program 0 stores 0 to `y_ptr[0]`, where the source gives 3"
    assert finding["source"].startswith("tl.store") and triton.__version__ in finding["cost"]
    [script] = tmp_path.glob("reproducers/affine_*.py")
    assert str(script) in finding["fix"] and "rooflab" not in script.read_text("utf-8").partition("import")[2]
    # Another process has the real compiler, which passes it.
    done = subprocess.run([sys.executable, "-m", "rooflab", "emulate", script, "--gpu", "mi300x"], capture_output=True)
    assert done.returncode == 0, done.stdout


def test_a_store_that_the_source_does_not_make(emulate, found, miscompile):
    miscompile("v_cmp_gt_i32", "v_cmp_ge_i32")
    x = torch.ones(128)
    [finding] = found(
        emulate(fails_after(lambda x, y: affine[(2,)](x, y, 100, tl.float32, num_warps=1)), x, 0 * x), "miscompile"
    )
    assert finding["message"].endswith("stores 4 to `y_ptr[100]`, where the source leaves it alone")


def test_a_real_miscompilation_and_its_pass(samples, found):
    script, rule = {
        "3.8": ("verdicts/histogram_compare.py", "`fold_true_cmpi`"),
        "3.9": ("verdicts/histogram_mask.py", "`coalesce`"),
    }.get(triton.__version__[:3], ("faults/packed_rows.py", "send"))
    [finding] = found(
        rooflab.emulate(samples / script, gpu="gfx1100" if "compare" in script else "mi300x"), "miscompile"
    )
    assert rule in finding["fix"]


@triton.jit
def shifted_copy(x_ptr, y_ptr, start, HINT: tl.constexpr):
    at = tl.arange(0, 1024)
    if HINT == "tl.max_contiguous":
        source = tl.max_contiguous(tl.multiple_of(at ^ start, 16), 16)
    else:
        tl.assume(start < 0)
        source = tl.where(start < 0, at, 1023 - at)
    tl.store(y_ptr + at, tl.load(x_ptr + source))


@pytest.mark.parametrize("hint", ["tl.max_contiguous", "tl.assume"])
def test_a_false_promise_is_the_sources_fault(emulate, found, hint):
    x = torch.arange(2048.0)
    report = emulate(fails_after(lambda x, y: shifted_copy[(1,)](x, y, 3, hint)), x, 0 * x)
    assert not found(report, "miscompile") and f"the promise that `{hint}` at" in report.explanations[0]


@triton.jit
def unsettled(x_ptr, y_ptr, HOW: tl.constexpr):
    at = tl.arange(0, 64)
    if HOW == "undefined":
        tl.store(y_ptr + at, tl.load(x_ptr + at, at < 4))
    elif HOW == "atomics":
        tl.store(y_ptr + tl.atomic_add(x_ptr, 1), tl.program_id(0))
    elif HOW == "assembly":
        ones = tl.inline_asm_elementwise("v_mov_b32 $0, 1", "=v,v", [at], tl.int32, is_pure=True, pack=1)
        tl.store(y_ptr + at, ones)
    else:
        tl.store(y_ptr + at, tl.load(x_ptr + at) + tl.program_id(0))


@pytest.mark.parametrize("how", ["undefined", "atomics", "assembly", "race"])
def test_no_one_is_blamed_where_the_source_does_not_settle_it(emulate, found, how):
    x, grid = torch.zeros(64, dtype=torch.int32), (1 if how in ("undefined", "assembly") else 4,)
    report = emulate(fails_after(lambda x, y: unsettled[grid](x, y, how, num_warps=1)), x, x + 1)
    assert not found(report, "miscompile") and len(report.explanations) == 1
    assert "nothing is blamed" in report.explanations[0]


@triton.jit
def assorted(x_ptr, ids_ptr, out_ptr, sums_ptr, steps):
    at = tl.arange(0, 64)
    x, ids = tl.load(x_ptr + at), tl.load(ids_ptr + at)
    wide, count = x.to(tl.float32), 0
    while count < steps:
        wide = libdevice.tanh(wide) + tl.sin(wide) * tl.rsqrt(1 + wide * wide)
        count += 1
    if tl.program_id(0) == 1:
        tl.atomic_add(sums_ptr + ids % 4, wide)
        return
    tl.store(out_ptr + at, tl.cumsum(wide, 0, reverse=True) + tl.gather(x * x, ids, 0))
    tl.store(out_ptr + 64 + at, tl.sort(x) + tl.argmax(x, 0) + tl.histogram(ids, 64) + tl.rand(7, at))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_code_agrees_with_its_source(emulate, dtype):
    torch.manual_seed(0)
    given = torch.randn(64).to(dtype), torch.randint(0, 64, (64,)).int(), torch.zeros(128).to(dtype), torch.zeros(4)
    report = emulate(fails_after(lambda *given: assorted[(2,)](*given, 2)), *given)
    assert report.explanations == [f"Launch 1 (assorted) {AGREES}."]


def test_a_compiled_reduction_agrees_with_its_source_and_names_the_models_line(emulate):
    """Inductor's functions for `max` make a tensor of each scalar, to ask for its type."""

    def script():
        x = torch.arange(64.0, device="cuda").sin()
        torch.testing.assert_close(torch.compile(lambda x: x.argmax())(x), x.argmin())

    _, made, blame = emulate(script).explanations
    assert "test_blame.py:" in made and blame.endswith(f"{AGREES}.")


@pytest.mark.wide
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("gpu", ["mi300x", "gfx1100"])
def test_no_built_in_kernel_is_called_miscompiled(emulate, found, name, gpu):
    workload = find_workload(name)
    inputs = workload.inputs(workload.check_sizes[0], workload.dtypes[0], "cpu")
    report = emulate(fails_after(lambda inputs: workload.launcher(**inputs)), inputs, gpu=gpu)
    assert not found(report, "miscompile") and "failed to explain" not in str(report.explanations)
    assert report.explanations


def test_a_matmul_that_loses_a_little_is_caught_and_a_right_one_is_not(emulate, found, miscompile):
    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64).half()
    multiply = fails_after(rooflab.ops.matmul)
    assert AGREES in emulate(multiply, a, b).explanations[0]
    miscompile(r"v_cvt_f16_f32_e32 (v\d+), (v\d+)", r"v_cvt_pkrtz_f16_f32 \1, \2, 0")
    assert found(emulate(multiply, a, b), "miscompile")


@triton.jit
def decayed(earlier, later):
    return 0.9 * earlier + later


@triton.jit
def open_to_the_compiler(x_ptr, y_ptr, HOW: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 256))
    if HOW == "scan":
        y = tl.associative_scan(x, 0, decayed)
    elif HOW == "reduction":
        y = tl.reduce(x, 0, decayed) + 0 * x
    elif HOW == "fma":  # The square overflows fp16, unless it is fused with the subtraction.
        near = (x + 270).to(tl.float16)
        y = near * near - (x + 250).to(tl.float16) * 250
    else:
        y = tl.maximum(x * 0.0, -x * 0.0).to(tl.int32, bitcast=True)
    tl.store(y_ptr + tl.arange(0, 256), y)


@pytest.mark.parametrize("how", ["scan", "reduction", "fma", "zeros"])
def test_what_the_source_leaves_to_the_compiler_is_no_miscompile(emulate, found, how):
    x = torch.randn(256, generator=torch.Generator().manual_seed(0))
    report = emulate(fails_after(lambda x, y: open_to_the_compiler[(1,)](x, y, how)), x, x + 1)
    assert not found(report, "miscompile")
    assert (f"the function of the {how} at" in report.explanations[0]) == (how in ("scan", "reduction"))
