"""verify and tune for a card that is not here. Each runs in this process unless it is about the child."""

from pathlib import Path

import pytest

import rooflab
from rooflab.hardware import AMD_TARGETS
from rooflab.kernels import KERNELS
from rooflab.measure.runner import Launching, choose_card
from rooflab.process import Died

EXAMPLES = Path(__file__).parents[2] / "examples"
DOUBLE = """
import torch, triton, triton.language as tl
N = {count}
@triton.jit
def double(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    {body}
def make_inputs():
    return torch.randn(N, dtype=torch.bfloat16, device="cuda")
def reference(x):
    return 2 * x
def kernel_fn(x):
    assert x.is_cuda
    {before}
    x, out = x.contiguous(), torch.empty(len(x), dtype=x.dtype, device=x.device)
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), BLOCK=256)
    return out
"""
RIGHT = "tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < count), at < count)"
PRODUCT = """
import torch, triton, triton.language as tl
@triton.jit
def product(a, b, c):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at).to({0}), tl.load(b + at).to({0})))
def make_inputs():
    return torch.randn(2, 32, 32, device="cuda").unbind()
def reference(a, b):
    return a @ b
def kernel_fn(a, b):
    product[(1,)](a.contiguous(), b.contiguous(), c := a.new_empty(32, 32))
    return c
"""


def double(count="1000", body=RIGHT, before=""):
    return DOUBLE.format(count=count, body=body, before=before)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr("rooflab.measure.runner.usable_device", lambda _: None)


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr("rooflab.measure.stages.in_child", lambda job, *_: job())


def test_a_card_that_is_here_is_used_and_any_other_is_emulated(scripted_gpu):
    cards = [choose_card(name, None) for name in (None, "mi300x", "gfx942", "mi325x")]
    assert cards == [scripted_gpu.device] * 3 + [rooflab.find_gpu("mi325x")]
    with pytest.raises(rooflab.RooflabError, match="sm_90 is not emulated"):
        choose_card("h100-sxm", None)


def test_with_no_gpu_bf16_runs_on_an_emulated_mi300x(here, cli):
    result = cli("verify", "rotary_embedding", "--dtype", "bf16", "--json")
    assert (result.status, result.data["gpu"], result.data["evidence"]) == (0, "mi300x", "emulated")
    assert [stage["passed"] for stage in result.data["stages"]] == [True] * 5


def test_a_sanitizer_error_fails_a_right_answer(here, candidate):
    report = rooflab.verify(candidate(double(body=RIGHT.replace("at, at < count)", "at)"))), gpu="rx9070xt")
    assert report.passed is False and "out-of-bounds at " in report.stages[0]["detail"]


def test_an_instruction_that_is_not_emulated_is_incomplete(here, candidate):
    asm = "tl.inline_asm_elementwise('v_lerp_u8 $0, $1, $1, $1', '=v,v', [at], tl.int32, False, 1)"
    report = rooflab.verify(candidate(double(body=f"{asm}; {RIGHT}")))
    assert (report.outcome, report.stages[0]["status"]) == ("incomplete", "not run"), report.stages[0]


def test_tf32_passes_only_where_the_machine_code_has_it(here, candidate):
    report = rooflab.verify(candidate(PRODUCT.format("tl.float32")))
    assert report.passed and "TF32" in report.stages[0]["detail"]
    assert "ten bits only" in rooflab.verify(candidate(PRODUCT.format("tl.float16"))).stages[0]["detail"]


def test_a_size_that_is_too_large_is_never_allocated(here, candidate, cli):
    refused = cli("verify", candidate(double("2**40")))
    assert refused.status == 2 and "SIZES with a small one first" in refused.err
    report = rooflab.verify(candidate(double("2**29 if torch.cuda.is_available() else 1000")))
    assert report.passed and "Also left out" in report.notes[0]


def test_a_crash_is_a_failed_stage(candidate):
    report = rooflab.verify(candidate(double(before="if not x.any(): import ctypes; ctypes.string_at(0)")))
    assert [stage["status"] for stage in report.stages] == ["passed", "skipped", "failed", "not run", "not run"]
    assert "with zeros: the process crashed (Segmentation fault)" in report.stages[2]["detail"]


@pytest.mark.parametrize(("launching", "outcome"), [(False, "failed"), (True, "incomplete")])
def test_a_hang_fails_but_a_slow_emulation_is_incomplete(monkeypatch, launching, outcome):
    def child(*_):
        yield Launching(launching)
        raise Died("hung, and was stopped after 120 s", "smoke", hung=True)

    monkeypatch.setattr("rooflab.measure.stages.in_child", child)
    assert rooflab.verify("softmax").outcome == outcome


def test_tune_without_the_card_ranks_by_prediction_and_verifies(here, candidate, monkeypatch):
    offered = [{"BLOCK": block, "num_warps": 4} for block in (128, 2048, 4096)]
    monkeypatch.setattr("rooflab.measure.overrides.search_space", lambda *_: offered)
    monkeypatch.setattr("rooflab.measure.search.in_children", lambda jobs, *_: [list(job()) for job in jobs])
    skips_work = f"if BLOCK != 4096: {RIGHT}"
    text = double("2**26 if torch.cuda.is_available() else 1000", skips_work)
    report = rooflab.tune(candidate(text), gpu="mi300x")
    [row] = report.rows
    assert (report.ok, row["evidence"], row["time_us"], row["saved"]) == (True, "modelled", None, None)
    assert row["predicted_us"] < row["default_predicted_us"] and "verified by emulation" in row["reason"]
    assert (row["winner"]["BLOCK"], row["configs"][2]["dropped"][:10]) == (2048, "skips work")
    assert row["triton_config"] in repr(report) and "4096}" not in repr(report)


def test_a_configuration_that_drops_a_remainder_at_the_tuned_size_is_not_offered(here, candidate, monkeypatch):
    """A part in a thousand is too little for the dry run's counts, and the size too large to emulate whole."""
    offered = [{"BLOCK": block, "num_warps": 4} for block in (256, 4096)]
    monkeypatch.setattr("rooflab.measure.overrides.search_space", lambda *_: offered)
    monkeypatch.setattr("rooflab.measure.search.in_children", lambda jobs, *_: [list(job()) for job in jobs])
    monkeypatch.setattr("rooflab.measure.runner.MOST_EMULATED_ELEMENTS", 2**17)
    text = sized(small=4096, large=2**20 + 256).replace("triton.cdiv(len(x), ", "operator.floordiv(len(x), ")
    [row] = rooflab.tune(candidate(text), gpu="mi300x").rows
    assert [each["dropped"] for each in row["configs"]] == [None, "failed verification"]


def sized(before="", **sizes):
    named = {name: {"n": n} for name, n in sizes.items()}
    return f"import operator\nSIZES = {named}\n" + double("0", before=before).replace(
        "inputs():", "inputs(n):"
    ).replace("(N,", "(n,")


def test_a_fault_of_a_size_that_is_too_large_to_emulate_is_found_by_its_dry_run(here, candidate):
    overrun = "if len(x) > 2**25: double[(len(x) // 256 + 1,)](x, x.new_empty(len(x)), len(x) + 1, BLOCK=256)"
    report = rooflab.verify(candidate(sized(overrun, small=1000, large=2**26)))
    assert report.outcome == "failed" and "N=67108864, in a dry run: out-of-bounds" in report.stages[1]["detail"]


@pytest.mark.parametrize("by_torch", [False, True])
def test_an_output_that_is_left_unwritten_only_at_full_size_fails(here, candidate, monkeypatch, by_torch):
    monkeypatch.setattr("rooflab.measure.runner.MOST_EMULATED_ELEMENTS", 2**14)
    text = sized(small=1000, large=2**16).replace('triton.cdiv(len(x), meta["BLOCK"])', "min(-(-len(x) // 256), 128)")
    rest = "out[2**15 :] = 2 * x[2**15 :]\n    " * by_torch
    report = rooflab.verify(candidate(text.replace("return out", f"{rest}return out")))
    assert report.passed if by_torch else "write only 50% of the output" in report.stages[1]["detail"], report


@pytest.mark.parametrize("factor", [2, 3])
def test_a_variant_that_only_the_full_size_launches_is_emulated_there(here, candidate, monkeypatch, factor):
    monkeypatch.setattr("rooflab.measure.runner.MOST_EMULATED_ELEMENTS", 2**14)
    text = sized(small=1000, large=2**16).replace("BLOCK=256", "BLOCK=512 if len(x) > 2**15 else 256")
    report = rooflab.verify(candidate(text.replace("2 * tl.load", f"({factor} if BLOCK == 512 else 2) * tl.load")))
    if factor == 2:
        assert report.passed and "no smaller case launches double with BLOCK=512" in repr(report)
    else:
        assert report.outcome == "failed" and report.stages[1]["detail"].startswith("N=65536 in"), report


def test_a_kernel_that_only_too_large_a_size_launches_is_incomplete(here, candidate, monkeypatch):
    monkeypatch.setattr("rooflab.measure.runner.MOST_EMULATED_ELEMENTS", 2**14)
    monkeypatch.setattr("rooflab.measure.full_size._MOST_BYTES", 2**16)
    text = sized("if len(x) > 2**15: other[(1,)](x.clone())", small=1000, large=2**16)
    report = rooflab.verify(candidate(text + "@triton.jit\ndef other(x):\n    tl.store(x, 0.0)\n"))
    assert report.outcome == "incomplete" and "launches other, which no emulated case" in report.stages[1]["detail"]


def test_a_launcher_that_refuses_the_full_size_is_incomplete(here, candidate, monkeypatch):
    monkeypatch.setattr("rooflab.measure.runner.MOST_EMULATED_ELEMENTS", 2**14)
    report = rooflab.verify(candidate(sized("if len(x) > 2**15: raise RuntimeError", small=1000, large=2**16)))
    assert report.outcome == "incomplete" and "the launcher raises at this size" in report.stages[1]["detail"], report


def test_a_loop_that_is_endless_only_at_full_size_is_incomplete(here, candidate, monkeypatch):
    monkeypatch.setattr("rooflab.measure.runner.MOST_EMULATED_ELEMENTS", 2**14)
    text = sized(small=1000, large=2**16).replace(
        RIGHT, f"{RIGHT}\n    while count > 2**15: {RIGHT}; tl.debug_barrier()"
    )
    report = rooflab.verify(candidate(text))
    assert report.outcome == "incomplete" and "double was stopped" in report.stages[1]["detail"], report


def test_a_fallback_and_a_kernel_that_is_never_launched_are_incomplete(here, candidate):
    fallback = "try: double[(1,)](x, x, 1, BLOCK=3)\n    except Exception: return 2 * x"
    for before in (fallback, "if torch.version.hip: return 2 * x"):
        report = rooflab.verify(candidate(double(before=before)))
        assert (report.outcome, report.stages[0]["status"]) == ("incomplete", "not run")
        assert "machine code for the card ran" not in repr(report)


def test_every_configuration_of_an_autotuner_is_verified(here, candidate):
    tuner = "@triton.autotune([triton.Config({'BLOCK': b}) for b in (256, 128)], ['count'])\n@triton.jit"
    right = double().replace("@triton.jit", tuner).replace(", BLOCK=256", "")
    assert rooflab.verify(candidate(right)).passed
    report = rooflab.verify(candidate(right.replace('meta["BLOCK"]', "256")))
    assert report.passed is False and "configs-disagree" in report.stages[0]["detail"]


def test_many_short_rows_are_tried(here, candidate):
    capped = "y = right(x)\ny[65535:] = 0\nreturn y"
    assert "R=66001,C=16" in rooflab.verify(candidate(softmax=capped), "fp16").stages[4]["detail"]


@pytest.mark.parametrize("least", [0, 1e-6, 1e-12])
def test_tiny_outputs_are_held_to_a_relative_error(here, candidate, least):
    text = f"""
        import torch
        SIZES = {{"only": {{"n": 4096}}}}
        make_inputs = lambda n: torch.randn(n, device="cuda") * 4
        reference = lambda x: (-x * x).exp()
        kernel_fn = lambda x: torch.where((y := (-1.4426950408889634 * x * x).exp2()) < {least}, 0, y)
    """
    report = rooflab.verify(candidate(text))
    assert report.passed is (not least), report
    assert least or [stage["status"] for stage in report.stages] == ["passed", "skipped"] * 2 + ["passed"]


def test_determinism_is_skipped_where_atomics_could_run_in_another_order(here, candidate):
    adding = RIGHT.replace("tl.store", "tl.atomic_add")
    report = rooflab.verify(
        candidate(double(body=adding).replace("torch.empty", "torch.zeros").replace("bfloat16", "float"))
    )
    assert report.passed and report.stages[3]["status"] == "skipped"


def test_bench_on_amd_has_the_prediction_beside_the_measurement(candidate, scripted_gpu, monkeypatch):
    from rooflab.measure.runner import _emulating

    monkeypatch.setattr("rooflab.measure.runner._real", lambda device: _emulating(device.gpu))
    scripted_gpu.time_us = lambda *_: 10.0
    report = rooflab.bench(candidate(double()))
    [row] = report.rows
    assert row["time_us"] == 10 and 0 < row["predicted_low_us"] < row["predicted_us"] < row["predicted_high_us"]
    assert "predicted µs" in repr(report)


@pytest.mark.wide
@pytest.mark.parametrize("example", ["own_operation.py", "softmax/1_starter.py", "softmax/2_several_rows.py"])
def test_the_examples_pass(here, example):
    assert rooflab.verify(EXAMPLES / example, "bf16").passed


@pytest.mark.wide
@pytest.mark.parametrize("target", AMD_TARGETS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_pass_in_bf16_on_every_target(here, kernel, target):
    report = rooflab.verify(kernel, "bf16", gpu=target)
    assert report.passed, report
