"""Triton's own autotuner runs, and its configurations are compared as closely as their arithmetic allows."""

import copy
import ctypes
import io
import pickle

import pytest
import torch
import triton
import triton.language as tl


def tuned(kernel, blocks=(256, 128), key=(), **options):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], list(key), **options)(kernel)


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator("cuda").manual_seed(0), device="cuda").to(dtype)


@triton.jit
def scale(x, y, n, BLOCK: tl.constexpr, ERROR: tl.constexpr = 0.0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n).to(tl.float32) * (2 + 2 * ERROR * (BLOCK == 128)), at < n)


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr, WHOLE: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == WHOLE:
        tl.store(out, tl.sum(tl.load(x + at, at < n, 0.0)))
    else:
        tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0.0)), sem="relaxed")


@pytest.mark.parametrize("all_configs", [True, False])
def test_a_missing_restore_value_fails_as_on_a_card(emulate, rules, all_configs):
    def in_place(**options):
        x = torch.ones(512, device="cuda")
        tuned(scale, **options)[over(512)](x, x, 512)
        assert x.tolist() == [2] * 512

    report = emulate(in_place, all_configs=all_configs)
    assert report.outcome == "failed" and "tuning-side-effect" in rules(report, "warning")
    report = emulate(in_place, all_configs=all_configs, restore_value=["x"])
    assert report.passed and len(report.launches) == 1 + all_configs


@pytest.mark.parametrize("whole", [0, 256])
def test_a_missing_reset_to_zero_fails_even_if_only_a_later_configuration_adds(emulate, whole):
    def summed(**options):
        out = torch.zeros(1, device="cuda")
        tuned(total, **options)[over(256)](torch.ones(256, device="cuda"), out, 256, WHOLE=whole)
        assert out.item() == 256

    assert emulate(summed).outcome == "failed" and emulate(summed, reset_to_zero=["out"]).passed


def test_each_key_is_tuned_once_and_a_real_cards_winners_are_left_alone(emulate):
    hooks = []
    kernel = tuned(scale, key=["n"], pre_hook=lambda named, reset_only=False: hooks.append((named["n"], reset_only)))
    kernel.cache[512, "torch.float32", "torch.float32"] = mine = kernel.configs[1]
    report = emulate(lambda x, y: [kernel[over(n)](x, y, n) for n in (512, 512, 256)], *torch.ones(2, 512))
    assert report.passed and hooks == [(n, reset) for n in (512, 256) for reset in (False, False, True)]
    assert [launch["calls"] for launch in report.launches] == [2, 1, 1, 1] and list(kernel.cache.values()) == [mine]


def test_another_size_with_the_same_key_is_compared_too(emulate, rules):
    def sizes(*lengths):
        kernel = tuned(scale, (128, 256))
        for n in lengths:
            kernel[lambda meta, n=n: (n // meta["BLOCK"],)](x := randn(n), y := torch.zeros_like(x), n)
            assert torch.equal(y, 2 * x)

    assert emulate(sizes, 512, 256).passed and rules(emulate(sizes, 512, 384)) == {"configs-disagree"}
    assert rules(emulate(sizes, *range(256, 4096, 256), 384)) == {"configs-disagree"}


@triton.jit
def first_few(x, y, lengths, BLOCK: tl.constexpr, WHOLE_TILES: tl.constexpr):
    n = tl.load(lengths)
    for start in range(0, n // BLOCK * BLOCK if WHOLE_TILES and BLOCK == 256 else n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at, at < n), at < n)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_other_values_in_a_tensor_of_lengths_are_compared_too(emulate, rules, is_wrong):
    def script(in_a_graph):
        kernel, lengths, x = tuned(first_few, (128, 256)), torch.tensor([256], device="cuda"), randn(512)
        y, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
        kernel[(1,)](x, y, lengths, WHOLE_TILES=is_wrong)
        with torch.cuda.graph(graph):
            kernel[(1,)](x, y, lengths, WHOLE_TILES=is_wrong)
        lengths.fill_(384)
        if not in_a_graph:
            kernel[(1,)](x, y, lengths, WHOLE_TILES=is_wrong)
        graph.replay()
        assert torch.equal(y[:384], x[:384])

    report = emulate(script, False)
    assert (rules(report), report.passed) == ({"configs-disagree"} if is_wrong else set(), not is_wrong), report
    assert "only one configuration" in repr(report := emulate(script, True)) and report.outcome == "incomplete"


def test_a_configuration_that_the_tuner_skips_is_only_named(command):
    def launch(*warps):
        kernel = triton.autotune([triton.Config({"BLOCK": 256}, num_warps=each) for each in warps], [])(scale)
        kernel[(2,)](x := randn(512), torch.empty_like(x), 512)

    report = command(launch, 32, 4)
    assert report.passed and "skips BLOCK=256 num_warps=32" in repr(report)
    assert command(launch, 32, 64).outcome == "failed"


@pytest.mark.parametrize(
    ("dtype", "error", "agrees"),
    [
        (torch.float32, 0.005, False), (torch.float32, 0.001, False), (torch.float32, 1e-6, True),
        (torch.float16, 0.005, False), (torch.float16, 0.0005, True), (torch.bfloat16, 0.005, True),
        (torch.bfloat16, 0.03, False),
    ],
)  # fmt: skip
def test_the_tolerance_follows_the_dtype(emulate, dtype, error, agrees):
    def launch():
        tuned(scale)[over(512)](x := randn(512, dtype=dtype), y := torch.empty_like(x), 512, ERROR=error)
        return y

    assert emulate(launch).passed == agrees


@triton.jit
def weighted(x, out, n, BLOCK: tl.constexpr, ROUNDS: tl.constexpr):
    row, sums = tl.program_id(0) * n, tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        sums += tl.load(x + row + start + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(sums.to(tl.bfloat16).to(tl.float32) if ROUNDS else sums))


@pytest.mark.parametrize("rounds", [False, True])
def test_rounding_on_the_way_and_terms_that_cancel_are_no_disagreement(emulate, rounds):
    def launch():
        x, out = randn(16, 1024), torch.empty(16, device="cuda")
        tuned(weighted)[(16,)](x - x.mean(1, keepdim=True), out, 1024, ROUNDS=rounds)
        return out

    assert emulate(launch).passed


@triton.jit
def quantise(x, q, n, BLOCK: tl.constexpr, SHIFT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(q + at, tl.floor(tl.load(x + at) * 30 + SHIFT * (BLOCK == 128)).to(tl.int8))


@pytest.mark.parametrize(("shift", "agrees"), [(3e-4, True), (0.5, False)])
def test_a_quantiser_may_round_a_few_elements_the_other_way(emulate, shift, agrees):
    def launch():
        tuned(quantise)[over(2**15)](randn(2**15), q := torch.empty(2**15, device="cuda").char(), 2**15, SHIFT=shift)
        return q

    assert emulate(launch).passed == agrees


@triton.jit
def compact(x, count, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) + tl.arange(0, BLOCK) * tl.num_programs(0)
    value = tl.load(x + at)
    tl.store(out + tl.atomic_add(count + at * 0, 1, value > 0, sem="relaxed"), value, value > 0)


def test_the_order_of_atomics_is_no_disagreement(emulate):
    def launch():
        count, out = torch.zeros(1, device="cuda", dtype=torch.int32), torch.zeros(512, device="cuda")
        tuned(compact, reset_to_zero=["count"])[over(512)](randn(512), count, out, 512)
        return out

    assert emulate(launch).passed


@triton.jit
def partial_sums(x, parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def join(parts, out):
    tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))


@pytest.mark.parametrize("by_kernel", [False, True])
def test_partial_sums_are_scratch_space_if_they_add_up_alike(emulate, by_kernel):
    def launch(grid):
        kernel, out = tuned(partial_sums, reset_to_zero=["parts"]), torch.empty((), device="cuda")
        for _ in range(2):
            kernel[grid](x := randn(1024).abs(), parts := torch.zeros(8, device="cuda"), 1024)
            join[(1,)](parts, out) if by_kernel else out.copy_(parts.double().sum())
            torch.testing.assert_close(out, x.sum())

    report = emulate(launch, over(1024))
    assert report.passed and "scratch space" in repr(report), report
    assert emulate(launch, (4,)).outcome == "failed"


@triton.jit
def through_scratch(x, scratch, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(scratch + tl.program_id(0), tl.program_id(0))
    tl.store(y + at, tl.load(x + at))


def test_a_second_tensor_is_scratch_space_only_until_the_script_reads_it(emulate):
    def launch(reads):
        scratch, y = torch.empty(8, device="cuda"), torch.empty(1024, device="cuda")
        tuned(through_scratch)[over(1024)](randn(1024), scratch, y)
        return scratch.tolist() if reads else y

    assert emulate(launch, False).passed and emulate(launch, True).outcome == "failed"


@triton.jit
def fill_through(table, BLOCK: tl.constexpr):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK), 1.0)


def test_an_output_behind_a_table_of_pointers_is_compared(emulate, rules):
    def launch():
        y = torch.zeros(256, device="cuda")
        tuned(fill_through)[(1,)](torch.tensor([y.data_ptr()], device="cuda"))

    assert rules(emulate(launch)) == {"configs-disagree"}


@triton.jit
def squares(x, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for step in range(n // BLOCK):
        values = tl.load(x + tl.program_id(0) * n + step * BLOCK + tl.arange(0, BLOCK))
        sums += (values * values).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.sum(sums))


@pytest.mark.parametrize(("n", "agrees"), [(256, True), (4096, True), (4160, False)])
def test_terms_that_are_rounded_alike_do_not_excuse_a_dropped_remainder(emulate, n, agrees):
    def launch():
        tuned(squares, (64, 256))[(4,)](randn(4, n, dtype=torch.bfloat16), out := torch.empty(4, device="cuda"), n)
        return out

    assert emulate(launch).passed == agrees


@triton.jit
def with_statistic(x, y, last, BLOCK: tl.constexpr):
    for start in range(0, 256, BLOCK):
        values = tl.load(x + start + tl.arange(0, BLOCK))
        tl.store(y + start + tl.arange(0, BLOCK), values)
        tl.store(last, tl.sum(values))


EXPORTS = {
    "save": lambda tensor: torch.save({"state": tensor}, io.BytesIO()),
    "pickle": pickle.dumps,
    "address": lambda tensor: ctypes.string_at((host := tensor.cpu()).data_ptr(), host.nbytes),
    "deepcopy": lambda tensor: copy.deepcopy(tensor).tolist(),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_difference_that_is_saved_or_copied_is_no_scratch_space(emulate, rules, export):
    def launch(exports_it):
        y, last = torch.empty(256, device="cuda"), torch.empty(1, device="cuda")
        tuned(with_statistic)[(1,)](randn(256), y, last)
        EXPORTS[export](last if exports_it else y)

    assert emulate(launch, False).passed and rules(emulate(launch, True)) == {"configs-disagree"}
