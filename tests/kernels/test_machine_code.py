"""Every kernel is clean on every AMD target. benchmarks/amd_defaults.py tries real models' shapes."""

import pytest
import torch

from rooflab import ops
from rooflab.backends import compile_launches
from rooflab.backends.dry_run import compile_only
from rooflab.hardware import AMD_TARGETS, example_gpu
from rooflab.hardware.target import Target
from rooflab.kernels import KERNELS, find_workload
from rooflab.kernels.q8_choice import default_config


def targets(*usual):
    return [pytest.param(target, marks=() if target in usual else pytest.mark.wide) for target in AMD_TARGETS]


def compiled(name, gpu, size="large", dtype="bf16", **options):
    workload = find_workload(name)
    return compile_launches(workload.launcher, gpu=gpu, **workload.inputs(size, dtype, "meta"), **options)


def assert_clean(launches):
    assert launches[0].load_bits == 128
    total_us = sum(launch.predicted_us or 0 for launch in launches)
    for launch in launches:
        assert (launch.kernel, launch.error, launch.spills) == (launch.kernel, None, 0)
        assert launch.full_rate is not False
        faults = [finding for finding in launch.findings if finding.severity != "note"]
        # A load of scales or of a few sums may be narrow, if the time model prices that under 1% of the operation.
        assert [each.message for each in faults if each.cost_us is None or each.cost_us > total_us / 100] == []


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp16", marks=pytest.mark.wide)])
@pytest.mark.parametrize("target", targets("gfx942", "gfx1201"))
@pytest.mark.parametrize("name", KERNELS)
def test_clean_on_amd(name, target, dtype):
    launches = compiled(name, target, dtype=dtype)
    assert_clean(launches)
    products = [launch for launch in launches if launch.matrix_instructions]
    assert len(products) == find_workload(name).uses_matrix_cores + (name == "fused_mlp")


@pytest.mark.parametrize("target", targets("gfx942"))
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("matmul", "M=1100,N=4096,K=4096,NT=1"), ("matmul", "M=7,N=6144,K=4096,NT=1"), ("flash_attention", "llm_7b"),
        ("flash_attention", "B=1,H=32,S=1,D=128,HKV=8,SK=3001"), ("q8_matmul", "decode"), ("q8_matmul", "batch"),
        ("q8_matmul", "T=128,N=4096,K=14336"), ("softmax", "vocab"), ("softmax", "R=8,C=128256"),
    ],
)  # fmt: skip
def test_clean_at_the_sizes_that_take_another_path(name, size, target):
    assert_clean(compiled(name, target, size))


@pytest.mark.parametrize(
    ("target", "instruction", "double_k"),
    [("gfx942", "v_mfma", False), ("gfx1100", "v_wmma", False), ("gfx1201", "v_wmma", True)],
)
def test_q8_picks_its_variant_by_architecture(target, instruction, double_k):
    launch = compiled("q8_matmul", target, "T=128,N=4096,K=4096")[0]
    assert launch.count(instruction) and launch.config["DOUBLE_K"] == double_k


@pytest.mark.parametrize(
    ("gpu", "name", "size"),
    [("t4", "flash_attention", "B=1,H=8,S=2500,D=128"), ("b200", "q8_matmul", "T=200,N=4096,K=4096")],
)
def test_defaults_compile_and_fit_on_turing_and_blackwell(gpu, name, size):
    launches = compiled(name, gpu, size, "fp16")
    assert [each.message for launch in launches for each in launch.findings if each.severity == "error"] == []


def test_q8_dequantises_first_only_for_many_tokens_and_within_its_scratch_memory():
    def first(size):
        return "DEQUANTIZE_FIRST" in default_config(Target.of(example_gpu("gfx942")), size, torch.bfloat16)

    assert first({"T": 2048, "N": 4096, "K": 4096})
    assert not first({"T": 64, "N": 4096, "K": 4096}) and not first({"T": 2048, "N": 128256, "K": 4096})


@pytest.mark.parametrize(
    ("name", "size"), [("softmax", "R=65,C=50257"), ("layernorm", "B=64,D=26016"), ("rmsnorm", "M=65,N=50257")]
)
def test_programs_that_share_a_row_send_no_block_through_shared_memory(name, size):
    """With the layout of the partial sums, each thread held the whole block, and an H100 took ten times as long."""
    workload = find_workload(name)
    inputs = workload.inputs(size, "bf16", "meta")
    launches = compile_only(lambda: workload.launcher(**inputs), example_gpu("h100-sxm"))
    assert len(launches) >= 2 and max(launch.lds_bytes for launch in launches) <= 128


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.wide
@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.matmul(meta(4096, 8192).T, meta(4096, 8192)),
        lambda: ops.matmul(meta(8192, 4104)[:, :4096], meta(8192, 4096).T),
        lambda: ops.matmul(meta(8192, 4099), meta(4099, 8191)),
        lambda: ops.matmul(meta(170768, 17025)[:, 1:], meta(17024, 6196)),
        lambda: ops.fused_mlp(meta(8192, 2051), meta(8192, 2051), meta(8192, 2051), meta(2051, 8192)),
        lambda: ops.flash_attention(*[meta(8, 32, 2048, 136)[..., :128]] * 3),
        lambda: ops.flash_attention(*[meta(16, 32, 32768, 128)] * 3, causal=False),
    ],
)
def test_cdna4_does_not_spill_for_awkward_operands(call):
    assert {launch.spills for launch in compile_only(call, example_gpu("gfx950"))} == {0}


def test_hopper_does_not_spill_for_an_unaligned_head():
    assert compiled("flash_attention", "h100-sxm", "B=1,H=8,S=2500,D=40")[0].spills == 0


def test_many_queries_over_few_keys_stay_within_32_bit_program_numbers():
    launch = compiled("flash_attention", "gfx942", "B=1,H=2,S=4194304,SK=1,D=16", causal=False)[0]
    assert [each.message for each in launch.findings if each.severity == "error"] == []
