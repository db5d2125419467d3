"""Each rule, on a kernel that has the fault and on its repair."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from rooflab.backends import compile_launches
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.narrow_loads import weigh_loads
from rooflab.checks.rules import RULES
from rooflab.files import bundled
from rooflab.frontends.triton.compile_fixes import compile_fix


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch(kernel, gpu, *args, grid=1, **options):
    [found] = compile_launches(kernel[(grid,)], *args, gpu=gpu, **options)
    return found


def found(launch, rule):
    return [finding for finding in launch.findings if finding.rule == rule]


def faults(launch):
    return {finding.rule for finding in launch.findings if finding.severity != "note"}


@triton.jit
def product(
    a, b, c, K, FORM: tl.constexpr = "plain", SIDE: tl.constexpr = 32, DEPTH: tl.constexpr = 32,
    PRECISION: tl.constexpr = None,
):  # fmt: skip
    side, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for k in range(0, K, DEPTH):
        x = tl.load(a + side[:, None] * K + depth[None, :] + k)
        y = tl.load(b + side[None, :] * K + depth[:, None] + k)
        if FORM == "cast":
            x, y = x.to(tl.float32), y.to(tl.float32)
        if FORM == "scaled":
            x = x.to(tl.float32) * 0.125
            y = tl.trans(tl.trans(y).to(tl.float32))
        if FORM == "narrowed":
            x = (x.to(tl.float32) * 0.3).to(y.dtype)
        if FORM == "mixed":
            x, y = tl.exp(x.to(tl.float32)), y.to(tl.float32)
        if FORM == "rows":
            x *= tl.load(c + side).to(tl.float32)[:, None]
        total = tl.dot(x, y, total, input_precision=PRECISION) if PRECISION is not None else tl.dot(x, y, total)
    tl.store(c + side[:, None] * SIDE + side[None, :], total)


def multiply(gpu, dtype=torch.float16, **options):
    operand = empty(256, 1024, dtype=dtype)
    return launch(product, gpu, operand, operand, empty(256, 256), 1024, **{"num_warps": 1, **options})


@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr = 2048, STEP: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at * STEP, mask=at < n), mask=at < n)


def copied(gpu="mi300x", n=2**23, **options):
    return launch(copy, gpu, empty(2**24), empty(2**24), n, **{"grid": 512, **options})


@triton.jit
def old_tanh(x):
    return tl.math.tanh(x)


@triton.jit
def activate_badly(x):
    at = tl.arange(0, 1024)
    tl.store(x + at, old_tanh(tl.load(x + at)))


@triton.jit
def activate(x, HOW: tl.constexpr):
    at = tl.arange(0, 1024)
    value = tl.load(x + at)
    if HOW == "libdevice":
        value = libdevice.tanh(value)
    if HOW == "ptx":
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)
    if HOW == "amd":
        value = tl.inline_asm_elementwise("v_exp_f32 $0, $1", "=v,v", [value], tl.float32, True, 1)
    if HOW == "odd":
        value += tl.arange(0, 3)
    tl.store(x + at, value)


FLOATS = empty(1024, dtype=torch.float32)


@pytest.mark.parametrize("gpu", ["mi300x", "sm_90"])
def test_tanh_is_a_compile_error_that_says_what_to_use(gpu):
    [finding] = launch(activate_badly, gpu, FLOATS).findings
    assert (finding.rule, finding.severity, finding.source) == ("compile-error", "error", "return tl.math.tanh(x)")
    assert "libdevice.tanh" in finding.fix
    assert not faults(launch(activate, gpu, FLOATS, "libdevice"))


@pytest.mark.parametrize(("how", "own", "other"), [("ptx", "sm_90", "mi300x"), ("amd", "mi300x", "sm_90")])
def test_the_other_vendors_inline_assembly_is_a_compile_error(how, own, other):
    [finding] = launch(activate, other, FLOATS, how).findings
    assert finding.rule == "compile-error" and "inline_asm_elementwise" in finding.source
    assert not faults(launch(activate, own, FLOATS, how))


def test_any_other_compile_error_has_its_line_and_cause():
    broken = launch(activate, "mi300x", FLOATS, "odd")
    assert broken.findings[0].source == "value += tl.arange(0, 3)" and "power of 2" in broken.error
    assert broken.vgprs is None and broken.row()["instructions"] is None


@triton.jit
def two_products(a, b, scales, c, steps):
    side = tl.arange(0, 64)
    tile = side[:, None] * 64 + side
    left, total = tl.load(a + tile), tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        scaled = tl.dot(left, tl.load(a + step * 4096 + tile)) * tl.load(scales + step)
        total += tl.dot(scaled.to(tl.float16), tl.load(b + step * 4096 + tile))
    tl.store(c + tile, total)


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="only Triton 3.6's pipeliner fails on this")
def test_a_failure_of_the_pipeliner_is_cured_by_fewer_stages():
    arguments = (two_products, "rx9070xt", empty(2**16), empty(2**16), FLOATS, FLOATS, 8)
    [finding] = launch(*arguments, num_stages=4).findings
    assert "lower num_stages from 4" in finding.fix and "a newer Triton than 3.6" in finding.fix
    assert launch(*arguments, num_stages=1).error is None


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("'tt.load' op operation destroyed but still has uses; in the pass TritonAMDGPUPipeline", "num_stages from 3"),
        ("operand #0 does not dominate this use; in the pass TritonGPUScheduleLoops", "num_stages from 3"),
        ("operand #0 does not dominate this use; in the pass TritonAMDGPUBlockPingpong", "PINGPONG=0"),
        ("failed to legalize operation; in the pass ConvertTritonAMDGPUToLLVM", "other tile sizes"),
        ("RuntimeError: PassManager::run failed", "other tile sizes"),
        ("the compiler crashed (Aborted)", "other tile sizes"),
    ],
)
@pytest.mark.parametrize(("version", "other"), [("3.6.0", "a newer Triton"), ("3.9.0", "another Triton")])
def test_a_failing_pass_is_not_blamed_on_the_line(error, fix, version, other):
    advice = compile_fix(error, 3, version)
    assert fix in advice and other in advice and "this line" not in advice


def test_an_option_of_amds_is_a_compile_error_on_nvidia():
    assert "torch.version.hip" in found(copied("sm_90", waves_per_eu=2), "compile-error")[0].fix


def test_lds_overflow():
    tiles = {"SIDE": 64, "DEPTH": 128, "num_warps": 8}
    [finding] = found(multiply("mi300x", num_stages=4, **tiles), "lds-overflow")
    assert finding.severity == "error" and "65,536" in finding.message and "num_stages" in finding.fix
    assert not faults(multiply("mi300x", num_stages=2, **tiles))
    assert not faults(multiply("mi355x", num_stages=4, **tiles))


def test_too_many_threads():
    [finding] = found(copied(BLOCK=16384, num_warps=32), "too-many-threads")
    assert finding.severity == "error" and "num_warps=16" in finding.fix
    assert not faults(copied(BLOCK=16384, num_warps=16))
    assert not faults(copied("rx9070xt", BLOCK=16384, num_warps=32))


@pytest.mark.parametrize(("gpu", "factor"), [("mi300x", "2x"), ("mi355x", "16x")])
def test_fp32_dot(gpu, factor):
    [finding] = found(multiply(gpu, FORM="cast"), "fp32-dot")
    assert finding.source == "x, y = x.to(tl.float32), y.to(tl.float32)" and f" {factor} " in finding.cost
    assert not faults(multiply(gpu))


def test_fp32_dot_is_traced_through_scaling_and_transposing():
    findings = found(multiply("mi300x", torch.bfloat16, FORM="scaled"), "fp32-dot")
    assert [finding.source[:3] for finding in findings] == ["x =", "y ="]
    assert findings[0].message.startswith("bf16 data")


def test_data_narrowed_again_or_really_fp32_is_no_fp32_dot():
    assert not faults(multiply("mi300x", FORM="narrowed"))
    assert not faults(multiply("mi300x", torch.float32))


def test_a_narrow_scale_of_fp32_data_is_no_fp32_dot():
    assert not faults(multiply("mi300x", torch.float32, FORM="rows"))


@pytest.mark.parametrize("gpu", ["mi300x", "rx9070xt"])
def test_an_operand_that_needs_fp32_is_offered_bf16x3_and_that_ends_the_finding(gpu):
    small = {"FORM": "mixed", "SIDE": 16, "DEPTH": 32}
    [finding] = found(multiply(gpu, **small), "fp32-dot")
    assert "bf16x3" in finding.fix
    split = multiply(gpu, PRECISION="bf16x3", **small)
    assert not faults(split) and all("bf16" in name for name in split.matrix_instructions)


def test_splitting_data_that_was_16_bits_is_said_to_cost_three_products():
    [finding] = found(multiply("rx9070xt", FORM="cast", PRECISION="bf16x3"), "fp32-dot")
    assert "FMA" not in finding.message and finding.cost.startswith("3 16-bit products")


def test_no_matrix_core():
    [finding] = found(multiply("rx9070xt", torch.float32, SIDE=16, DEPTH=16), "no-matrix-core")
    assert finding.source.startswith("total = tl.dot") and finding.guide == "knowledge/rdna4.md#matrix-cores"
    assert "bf16x3" in finding.fix
    assert not faults(multiply("rx9070xt", torch.float32, SIDE=16, DEPTH=16, PRECISION="bf16x3"))
    assert not faults(multiply("rx9070xt"))


OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@pytest.mark.parametrize(("gpu", "wrong", "right"), [("mi300x", OCP, FNUZ), ("rx9070xt", FNUZ, OCP)])
def test_fp8_flavour(gpu, wrong, right):
    [finding] = found(multiply(gpu, wrong), "fp8-flavour")
    assert f"{right} " in finding.fix
    repaired = multiply(gpu, right)
    assert not faults(repaired) and all("fp8" in name for name in repaired.matrix_instructions)


@triton.jit
def normalise(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(at)
    tl.store(at, row * tl.sum(row))


@pytest.mark.parametrize(
    ("gpu", "cap"), [("gfx90a", {"waves_per_eu": 8}), ("rx9070xt", {"waves_per_eu": 16}), ("sm_90", {"maxnreg": 32})]
)
def test_spills(gpu, cap):
    rows = empty(4096, 4096, dtype=torch.float32)
    spilling = launch(normalise, gpu, rows, 4096, num_warps=1, **cap)
    assert faults(spilling) == {"spills"} and spilling.spills > 0
    assert f"drop {next(iter(cap))}" in found(spilling, "spills")[0].fix
    assert set(spilling.load_widths) == {128}, "reloading a spilled register is not a global load"
    repaired = launch(normalise, gpu, rows, 4096, num_warps=8, **cap)
    assert not faults(repaired) and repaired.spills == 0


def test_more_warps_are_advised_only_while_they_bring_registers():
    rows = empty(64, 2**17, dtype=torch.float32)
    assert "num_warps=2" in found(launch(normalise, "gfx90a", rows, 4096, num_warps=1, waves_per_eu=8), "spills")[0].fix
    assert "warps" not in found(launch(normalise, "mi300x", rows, 2**17, num_warps=16), "spills")[0].fix


@pytest.mark.parametrize(
    ("fault", "advice"),
    [({"n": 2**23 - 1}, "n=8388607"), ({"BLOCK": 128}, "tile is too small"), ({"STEP": 2, "BLOCK": 256}, "2 apart")],
)
@pytest.mark.parametrize("gpu", ["mi300x", "rx9070xt", "sm_90"])
def test_narrow_loads(gpu, fault, advice):
    narrow = copied(gpu, **fault)
    [finding] = found(narrow, "narrow-loads")
    assert narrow.load_bits == 16 and advice in finding.fix and "tl.load" in finding.source
    assert copied(gpu).load_bits == 128 and not faults(copied(gpu))


@triton.jit
def tiles(x, y, stride, unused, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATHER: tl.constexpr = False):
    at = tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]
    tl.store(y + at, tl.load(x + (at * at % 1024 if GATHER else at)))


@pytest.mark.parametrize(
    ("shape", "advice"), [((64, 1), "a stride apart"), ((1024, 2), "8 or more"), ((32, 64, True), "cannot prove")]
)
def test_narrow_loads_name_the_cause_and_no_bystander(shape, advice):
    [finding] = found(launch(tiles, "mi300x", empty(2**20), empty(2**20), 64, 7, *shape), "narrow-loads")
    assert advice in finding.fix
    assert not faults(launch(tiles, "mi300x", empty(2**20), empty(2**20), 16, 7, 512, 16))


@triton.jit
def scale_rows(x, scales, out, n, BLOCK: tl.constexpr):
    start = tl.program_id(0) * n
    body = tl.multiple_of((start + 15) // 16 * 16, 16)
    edge, at = start + tl.arange(0, 16), body + tl.arange(0, BLOCK)
    head = tl.load(x + edge, mask=edge < body, other=0)
    scale = 1.0
    for i in range(n % 7):
        scale *= tl.load(scales + i).to(tl.float32)
    tl.store(out + at, (tl.load(x + at) + tl.sum(head)) * scale)


def test_row_edges_and_scalars_are_not_the_bulk():
    peeled = launch(scale_rows, "mi300x", empty(2**24), empty(8), empty(2**24), 2063, 2048)
    assert set(peeled.load_widths) == {16, 128}
    assert peeled.load_bits == 128 and not faults(peeled)


def test_counted_loads_decide_what_the_bulk_is():
    code = launch(scale_rows, "mi300x", empty(2**24), empty(8), empty(2**24), 2063, 2048).machine_code
    loads = [load for load in FrontEnd().loads(code) if not code.instructions[load.instruction].loop_depth]
    bits, [fault] = weigh_loads(code, loads, {load.instruction: 1000 if load.width == 16 else 10 for load in loads})
    assert (bits, fault.place) == (16, next(load.place for load in loads if load.width == 16))
    assert weigh_loads(code, loads, {load.instruction: load.width for load in loads}) == (128, [])


@pytest.mark.parametrize(
    ("gpu", "fits", "too_large"),
    [
        ("mi300x", (2**24 - 1, 2**20), (2**24,)),
        ("rx9070xt", (2**25 - 1, 2**16), (2**25,)),
        ("rx9070xt", (1, 1, 2**16), (1, 1, 2**16 + 1)),
        ("sm_90", (2**31 - 1, 2**16 - 1), (1, 2**16)),
    ],
)
def test_grid_too_large(gpu, fits, too_large):
    [good], [bad] = (
        compile_launches(copy[grid], empty(2**24), empty(2**24), 2**23, gpu=gpu) for grid in (fits, too_large)
    )
    assert (
        not found(good, "grid-too-large") and f"axis {len(too_large) - 1} " in found(bad, "grid-too-large")[0].message
    )


@triton.jit
def atomic(x, y, flags, USE: tl.constexpr, SEM: tl.constexpr = None, STEP: tl.constexpr = 1):
    at = tl.arange(0, 2048)
    value = tl.load(x + at)
    if USE == "sum":
        tl.atomic_add(y + at * STEP, value, sem=SEM)
    if USE == "total":
        tl.atomic_add(y, tl.sum(value), sem=SEM)
    if USE == "maximum":
        tl.atomic_max(y + at, value, sem=SEM)
    if USE == "histogram":
        tl.store(y + at, value)
        tl.atomic_add(flags + value.to(tl.int32), 1, sem=SEM)
    if USE == "slot":
        tl.store(y + tl.atomic_add(flags + value.to(tl.int32), 1, sem=SEM), value)
    if USE == "lock":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        tl.store(y + at, tl.load(y + at) + value)
        tl.atomic_xchg(flags, 0)
    if USE == "signal":
        tl.store(y + at, value)
        tl.atomic_add(flags, 1)
    if USE == "ticket":
        tl.store(y + at, value)
        if tl.atomic_add(flags, tl.sum(value).to(tl.int32)) == 7:
            tl.store(x + at, tl.load(y + at + 2048))
    if USE == "wait":
        while tl.atomic_add(flags, 0) == 0:
            pass
        tl.store(x + at, tl.load(y + at))


def atomically(gpu, use, dtype=torch.float32, **options):
    return launch(
        atomic, gpu, empty(2**16, dtype=dtype), empty(2**16, dtype=dtype), empty(64, dtype=torch.int32), use, **options
    )


@pytest.mark.parametrize(
    ("gpu", "use"),
    [("mi300x", "sum"), ("mi355x", "total"), ("mi300x", "maximum"), ("rx9070xt", "histogram"), ("gfx1100", "slot")],
)
def test_atomic_fences(gpu, use):
    [finding] = found(atomically(gpu, use), "atomic-fences")
    relaxed = atomically(gpu, use, SEM="relaxed")
    assert "tl.atomic_" in finding.source and not faults(relaxed)
    assert not relaxed.count("buffer_wbl2", "buffer_inv", "buffer_gl1_inv", "global_wb")


@pytest.mark.parametrize("use", ["lock", "signal", "ticket", "wait"])
def test_an_atomic_that_synchronises_keeps_its_fences(use):
    ordered = atomically("mi300x", use)
    assert ordered.count("buffer_wbl2") and not faults(ordered)


@pytest.mark.parametrize(
    ("gpu", "dtype", "step", "advice", "cure"),
    [
        ("mi300x", torch.bfloat16, 3, "consecutive", {"dtype": torch.bfloat16}),
        ("rx9070xt", torch.float16, 2, "fp32", {"STEP": 2}),
        ("gfx1100", torch.bfloat16, 1, "fp32", {}),
        ("rx9070xt", torch.float64, 1, "fp32", {}),
    ],
)
def test_atomic_loop(gpu, dtype, step, advice, cure):
    looping = atomically(gpu, "sum", dtype, SEM="relaxed", STEP=step)
    assert faults(looping) == {"atomic-loop"}, "the loop's own loads are no narrow loads"
    cures = not faults(atomically(gpu, "sum", SEM="relaxed", **cure))
    assert (advice in found(looping, "atomic-loop")[0].fix) == cures
    assert cures or gpu == "gfx1100"


@triton.jit
def quantise(x, q, largest, HOW: tl.constexpr, LARGEST: tl.constexpr):
    at = tl.arange(0, 2048)
    value = tl.load(x + at)
    top = tl.maximum(tl.max(tl.abs(value)), 1e-10)
    if HOW == "clamp":
        value = tl.clamp(value, -LARGEST, LARGEST)
    if HOW == "minimum":
        value = tl.maximum(tl.minimum(value, LARGEST), -LARGEST)
    if HOW == "argument":
        value = tl.clamp(value * 3, -largest, largest)
    if HOW == "divide":
        value = tl.clamp(value / (top / LARGEST), -240.0, 240.0)
    if HOW == "multiply":
        value *= 1.0 / (top * (1.0 / LARGEST))
    tl.store(q + at, value.to(q.dtype.element_ty))


@pytest.mark.parametrize("how", ["clamp", "minimum", "divide", "multiply"])
def test_fp8_range(how):
    def quantised(gpu, dtype, largest):
        return launch(quantise, gpu, empty(2048, dtype=torch.float32), empty(2048, dtype=dtype), largest, how, largest)

    [finding] = found(quantised("mi300x", FNUZ, 448.0), "fp8-range")
    assert "448" in finding.message and "ends at 240" in finding.message and finding.source.startswith("tl.store")
    assert not faults(quantised("mi300x", FNUZ, 240.0)) and not faults(quantised("mi355x", OCP, 448.0))


def test_occupancy_names_the_limit_and_the_next_step():
    [finding] = found(multiply("mi300x", SIDE=64, DEPTH=128, num_warps=8, num_stages=2), "occupancy")
    assert finding.message == "4 of 8 waves a SIMD, limited by LDS" and "bytes of LDS (now 32768)" in finding.fix
    assert not found(copied(), "occupancy")


def test_occupancy_that_waves_per_eu_holds_down():
    capped = copied(waves_per_eu=2)
    assert f"; Occupancy: {capped.waves_per_simd}\n" in capped.assembly
    assert "waves_per_eu=2" in found(capped, "occupancy")[0].message


def test_small_grid():
    [finding] = found(copied(grid=76), "small-grid")
    assert finding.severity == "note" and "304 CUs" in finding.message and "75%" in finding.cost
    assert not found(copied(grid=304), "small-grid")


@pytest.mark.parametrize("family", ["cdna3", "rdna4"])
def test_every_rule_links_to_a_heading_of_the_guides(family):
    for _, link in RULES.values():
        page, _, anchor = link.format(family=family).partition("#")
        lines = (bundled("knowledge") / page).read_text(encoding="utf-8").lower().splitlines()
        assert anchor in [line.lstrip("# ").replace(" ", "-") for line in lines if line.startswith("#")]


@triton.jit
def chosen_product(a, c, flag):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    y = tl.load(a + at)
    x = y
    if flag > 1:
        x = tl.dot(tl.load(a + at + 256), y)
    tl.store(c + at, tl.dot(x, y))


def test_a_dot_may_take_what_a_branch_yields():
    square = empty(512, dtype=torch.float32)
    assert found(launch(chosen_product, "rx9070xt", square, square, 2), "no-matrix-core")
