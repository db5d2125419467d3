"""What a prediction says of real launches: its orderings and bounds."""

import runpy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from rooflab import predict
from rooflab.backends import compile_launches
from rooflab.errors import RooflabError
from rooflab.hardware import find_architecture, find_gpu
from rooflab.isa.instructions import Instruction, matrix_cycles
from rooflab.isa.places import Place
from rooflab.predict import caches
from rooflab.predict.card import Card
from rooflab.predict.constants import CONSTANTS
from rooflab.predict.tracing import rolled_up

TIMED = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "timed_kernels.py"))


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch(kernel, grid, *args, gpu="mi300x", **options):
    [found] = compile_launches(kernel[(grid,)], *args, gpu=gpu, **options)
    return found


def added(n, gpu="mi300x"):
    return launch(TIMED["add"], triton.cdiv(n, 2048), empty(n), empty(n), empty(n), n, 2048, gpu=gpu)


def multiplied(M, N, K, gpu="mi300x", side=128, dtype=torch.float16, **options):
    tensors = empty(M, K, dtype=dtype), empty(N, K, dtype=dtype), empty(M, N)
    grid = M // side * (N // side)
    return launch(TIMED["matmul"], grid, *tensors, M, N, K, 1, K, side, side, 32, "even", gpu=gpu, **options)


def cost(found, rule):
    return next(finding.cost_us for finding in found.findings if finding.rule == rule)


@pytest.mark.parametrize("gpu", ["mi250x", "mi300x", "mi355x", "rx7900xtx", "rx9070xt"])
def test_a_stream_is_bound_by_memory_and_its_floor_is_its_bytes(gpu):
    found, card = added(2**28, gpu), find_gpu(gpu)
    assert found.floor_us == pytest.approx(3 * 2**29 / (card.bandwidth_gb_s / card.dies * 1e3))
    assert found.predicted_bound == "memory" and found.floor_us <= found.predicted_low_us < found.predicted_us
    assert found.predicted_warm_us == found.predicted_us, "1.5 GiB fit no cache"
    assert "tl.load" in found.costliest_lines[0]["source"]


def test_a_small_launch_is_bound_by_launching_and_a_middling_one_gains_from_the_cache():
    assert added(4096).predicted_bound == "launch"
    assert added(2**24).predicted_warm_us < 0.6 * added(2**24).predicted_us


def test_a_large_product_has_the_floor_of_its_flops_and_each_term_adds_to_it():
    found, gpu = multiplied(4864, 4096, 4096), find_gpu("mi300x")
    assert found.floor_us == pytest.approx(2 * 4864 * 4096 * 4096 / gpu.peak("fp16") / 1e6, rel=0.01)
    times = [predict.estimate(found.work, gpu, terms=predict.TERMS[:n]).us for n in range(len(predict.TERMS) + 1)]
    assert times == sorted(times) and (times[0], times[-1]) == (found.floor_us, found.predicted_us)
    with pytest.raises(RooflabError, match="term"):
        predict.estimate(found.work, gpu, terms=["wait"])


def test_vector_flops_have_a_floor_too():
    found = multiplied(1024, 1024, 4096, "rx9070xt", 32, torch.float32)
    assert found.floor_us == pytest.approx(2 * 1024**2 * 4096 / find_gpu("rx9070xt").peak("fp32") / 1e6, rel=0.02)


def test_one_workgroup_past_a_full_card_costs_far_more_than_its_share():
    full, over = (multiplied(256 * tiles, 256, 8192, side=256, num_warps=8).predicted_us for tiles in (304, 305))
    assert over > 1.3 * full


def test_another_card_of_the_target_needs_no_new_dry_run():
    found = added(2**28)
    faster = predict.predicted(found, find_gpu("mi325x"))
    assert faster.gpu == "mi325x" and faster.predicted_us == pytest.approx(found.predicted_us * 5.3 / 6, rel=0.02)
    with pytest.raises(RooflabError, match="gfx950"):
        predict.predicted(found, find_gpu("mi355x"))


def test_a_card_without_figures_gets_no_time_and_says_so():
    for found in (added(4096, "mi308x"), predict.predicted(added(4096), find_gpu("mi308x"))):
        assert found.predicted_us is found.floor_us is None and "no figures" in found.predicted_notes[0]


def test_the_range_is_wider_where_nothing_validates_the_model():
    validated = added(2**28)
    assert not validated.predicted_notes
    for found in (added(2**28, "radeon8060s"), *(multiplied(256, 256, 256, gpu, 64) for gpu in ("mi250x", "rx9070xt"))):
        assert "validate" in found.predicted_notes[0]
        assert found.predicted_high_us / found.predicted_us > 1.2 * validated.predicted_high_us / validated.predicted_us


@triton.jit
def normalise(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(at)
    tl.store(at, row * tl.sum(row))


def test_many_spills_cost_more_than_a_few():
    few, many = (
        launch(normalise, 2**22 // n, empty(2**26, dtype=torch.float32), n, num_warps=1, waves_per_eu=8)
        for n in (4096, 16384)
    )
    assert 0 < 4 * few.spills < many.spills and 4 * cost(few, "spills") < cost(many, "spills")


def test_spills_in_a_loop_bound_the_launch_and_widen_the_range():
    free, capped = (multiplied(4096, 4096, 4096, waves_per_eu=waves) for waves in (0, 8))
    assert capped.predicted_bound == "spills" and "spills" in capped.predicted_notes[0]
    assert capped.predicted_us > 1.5 * free.predicted_us and not free.predicted_notes


@triton.jit
def strided(x, y, STEP: tl.constexpr):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(y + at, tl.load(x + at * STEP))


def test_a_stride_costs_the_lines_that_it_wastes():
    dense, sparse = (launch(strided, 4096, empty(2**23 * step), empty(2**23), step) for step in (1, 32))
    assert sparse.predicted_us > 8 * dense.predicted_us
    assert sparse.findings[0].rule == "uncoalesced" and cost(sparse, "uncoalesced") > 0.6 * sparse.predicted_us


@pytest.mark.parametrize(("xcds", "group", "misses"), [(1, 1, 5_282_502), (8, 4, 4_100_918), (8, 8, 4_362_222)])
def test_l2_misses_are_near_those_counted_on_an_mi355x(xcds, group, misses):
    """ROCm/gfx950-gluon-tutorials counted lines of 128 bytes, for 256x256 tiles of this product."""
    found = multiplied(4096, 4096, 8192, "mi355x", 256, XCDS=xcds, GROUP_M=group, num_warps=8)
    flows = caches.traffic(found.work, Card.of(find_gpu("mi355x")), warm=False)
    assert sum(flow.past_l2 for flow in flows) / 128 == pytest.approx(misses, rel=0.25)


@pytest.mark.parametrize(
    ("arch", "text", "cycles"),
    [
        ("gfx90a", "v_mfma_f32_32x32x8f16", 64),
        ("gfx90a", "v_mfma_i32_16x16x16i8", 32),
        ("gfx942", "v_mfma_f32_16x16x16_bf16", 16),
        ("gfx942", "v_mfma_f32_32x32x16_fp8_fp8", 32),
        ("gfx942", "v_mfma_f32_32x32x2_f32", 64),
        ("gfx942", "v_mfma_f32_16x16x8_xf32", 16),
        ("gfx950", "v_mfma_f32_32x32x8_f16", 32),
        ("gfx950", "v_mfma_f32_32x32x16_f16", 32),
        ("gfx950", "v_mfma_f32_16x16x32_bf8_bf8", 16),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4 v0, v1, v2, v3 cbsz:4", 32),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4 v0, v1, v2, v3 cbsz:4 blgp:4", 16),
        ("gfx1100", "v_wmma_f32_16x16x16_f16", 32),
        ("gfx1201", "v_wmma_i32_16x16x16_iu8", 8),
    ],
)
def test_matrix_cycles_are_those_of_amds_calculator_and_llvm(arch, text, cycles):
    instruction = Instruction(text.split()[0], text, Place("", 0), 0)
    assert matrix_cycles(instruction, find_architecture(arch))[0] == cycles


def test_rolling_a_path_up_keeps_its_order():
    inner = (2, 3) * 5
    path = [((0, *((1, *inner, 4) * 7), 5), 1), ((6, 7, 6, 7), 100), ((6, 7, 8), 1)]

    def flat(runs):
        return [index for run, repeats in runs for index in run * repeats]

    assert flat(rolled_up(path)) == flat(path)
    assert sum(len(run) for run, _ in rolled_up(path)) < 20


@pytest.mark.parametrize("gpu", ["mi250x", "mi300x", "rx7900xtx", "rx9070xt"])
def test_each_load_that_a_loop_waits_for_costs_a_trip_to_memory(gpu):
    short, long = (multiplied(64, 64, 32 * trips, gpu, 64, num_stages=1) for trips in (100, 200))
    latency_us = CONSTANTS[long.architecture.family].memory_latency / find_gpu(gpu).boost_mhz
    assert 1 < (long.predicted_us - short.predicted_us) / (100 * latency_us) < 4
    assert long.predicted_warm_us < long.predicted_us


@triton.jit
def narrow_scales(x_ptr, y_ptr):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y_ptr + offsets, tl.load(x_ptr + offsets))


def test_a_slow_access_is_a_note_where_its_fix_would_save_under_a_hundredth():
    def severity(found):
        return next(each.severity for each in found.findings if each.rule == "narrow-loads")

    assert severity(launch(narrow_scales, 1, empty(256), empty(256))) == "note"
    assert severity(multiplied(1024, 1024, 1001)) == "warning"


def test_rows_that_start_in_one_cache_channel_cost_more_than_longer_rows():
    aligned, padded = (multiplied(4096, 4096, K, side=64).predicted_us for K in (4096, 4160))
    assert aligned > 1.1 * padded


@triton.jit
def count(x, SPACING: tl.constexpr):
    tl.atomic_add(x + tl.program_id(0) * SPACING, 1, sem="relaxed")


@pytest.mark.parametrize(("gpu", "is_timed"), [("mi300x", False), ("rx9070xt", True)])
def test_atomics_on_one_address_take_turns(gpu, is_timed):
    one, apart = (launch(count, 2**14, empty(2**19, dtype=torch.int32), spacing, gpu=gpu) for spacing in (0, 32))
    assert one.predicted_bound == "atomics" and "atomic_add" in one.costliest_lines[0]["source"]
    assert one.predicted_us > 10 * apart.predicted_us and not apart.predicted_notes
    assert bool(one.predicted_notes) != is_timed


@triton.jit
def difference(x, y, plane, BLOCK: tl.constexpr):
    at = (tl.program_id(1) + 1) * plane + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at - plane) + tl.load(x + at) + tl.load(x + at + plane))


@pytest.mark.parametrize(("plane", "reads"), [(2**18, 1), (2**24, 3)])
def test_a_stencil_reads_each_plane_once_only_if_it_stays_in_the_cache(plane, reads):
    size, grid = 2**29, (plane // 256, 2**29 // plane - 2)
    [found] = compile_launches(difference[grid], empty(size), empty(size), plane, 256, gpu="mi250x")
    flows = caches.traffic(found.work, Card.of(find_gpu("mi250x")), warm=False)
    assert sum(flow.past_l2 for flow in flows) / (2 * size) == pytest.approx(reads + 1, rel=0.1)


@triton.jit
def staggered(x, y, STEPS: tl.constexpr, STAGGER: tl.constexpr, APART: tl.constexpr):
    total, program = tl.zeros((1024,), tl.float16), tl.program_id(0)
    for step in tl.range(STEPS, num_stages=1):
        total += tl.load(x + program * APART + (step + program * STAGGER) % STEPS * 1024 + tl.arange(0, 1024))
    tl.store(y + program * 1024 + tl.arange(0, 1024), total)


def test_programs_share_a_walk_that_they_start_at_different_iterations():
    def fetched(stagger, apart):
        found = launch(staggered, 32, empty(2**24), empty(2**16), 256, stagger, apart, gpu="mi250x")
        return sum(flow.past_l2 for flow in caches.traffic(found.work, Card.of(find_gpu("mi250x")), warm=False))

    assert fetched(8, 0) == pytest.approx(fetched(0, 0), rel=0.05) and fetched(0, 256 * 1024) > 20 * fetched(0, 0)


@triton.jit
def masked_tail(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + tl.program_id(0) * BLOCK + at, tl.load(x + at, at < n), at < n)


def test_masked_lanes_take_none_of_l1s_bandwidth():
    def busy(n):
        found = launch(masked_tail, 2**14, empty(4096), empty(2**26), n, 4096)
        return predict.estimate(found.work, find_gpu("mi300x"), terms=["issue"]).us

    assert busy(512) < busy(4096) / 4


@triton.jit
def for_each(a_ptr, b_ptr, c_ptr):
    at = tl.arange(0, 64)
    if tl.program_id(0) == 0:
        tl.store(a_ptr + at, tl.load(a_ptr + at) + 1, mask=at < 1)
    elif tl.program_id(0) == 1:
        tl.store(b_ptr + at, tl.load(b_ptr + at) + 1, mask=at < 1)
    else:
        tl.store(c_ptr + at, tl.load(c_ptr + at) + 1, mask=at < 1)


def test_workgroups_that_reach_one_access_by_different_branches_have_a_time():
    found = launch(for_each, 3, empty(64), empty(64), empty(64), num_warps=1)
    assert found.predicted_us and not found.errors
