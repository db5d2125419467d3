import json

import pytest

from rooflab import RooflabError, llm
from rooflab.hardware import Ceiling, Device, all_gpus
from rooflab.hardware.detect.identify import identify
from rooflab.hardware.detect.sighting import Sighting
from rooflab.models.llm_examples import EXAMPLES

LLAMA = EXAMPLES["llama-3-8b"]
PARAMETERS, TABLE = 8_030_261_248, 128_256 * 4096  # One table is the embedding, and one the output head.
GIB = 2**30


def operation(answer, phase, op):
    return next(row for row in answer.operations[phase] if row["op"] == op)


def test_one_sequence_decodes_at_bandwidth_over_bytes():
    answer = llm(LLAMA, "mi300x", input_len=1000, output_len=199)
    assert answer.kv_bytes_per_token == 2 * 32 * 8 * 128 * 2
    step_bytes = 2 * (PARAMETERS - TABLE) + 1100 * answer.kv_bytes_per_token
    assert answer.peak["decode_tokens_s"] == pytest.approx(5.3e12 / step_bytes, rel=1e-3)
    assert (answer.peak["decode_bound"], answer.peak["prefill_bound"]) == ("memory", "compute")
    assert answer.achievable["decode_tokens_s"] < answer.peak["decode_tokens_s"]
    assert sum(row["floor_us"] for row in answer.operations["decode"]) == pytest.approx(
        1e3 * answer.peak["decode_step_ms"]
    )


def test_prefill_is_causal_and_runs_the_head_once():
    answer = llm(LLAMA, "mi300x", input_len=8192)
    attention = 4 * 32 * 32 * 128 * 8192 * 8193 / 2
    assert operation(answer, "prefill", "attention")["flops"] == attention
    assert operation(answer, "prefill", "lm_head")["flops"] == 2 * TABLE
    flops = 2 * (PARAMETERS - 2 * TABLE) * 8192 + attention
    assert answer.peak["prefill_tokens_s"] == pytest.approx(8192 * 1307.4e12 / flops, rel=5e-3)


def test_tied_embeddings_are_stored_once_but_still_read():
    apart, tied = llm(LLAMA, "mi300x"), llm({**LLAMA, "tie_word_embeddings": True}, "mi300x")
    assert (apart.weight_bytes, tied.weight_bytes) == (2 * PARAMETERS, 2 * (PARAMETERS - TABLE))
    assert tied.peak == apart.peak


@pytest.mark.parametrize(("batch", "read"), [(1, 2 / 8), (8, 1 - 0.75**8)])
def test_a_batch_reads_the_experts_that_it_chooses(batch, read):
    down = operation(llm("mixtral-8x7b", "mi300x", batch=batch), "decode", "experts_down")
    assert down["flops"] == 2 * batch * 2 * 32 * 14336 * 4096
    assert down["bytes"] == pytest.approx(read * 8 * 32 * 14336 * 4096 * 2, rel=1e-3)


def test_latent_attention_caches_one_vector_and_shared_experts_always_run():
    answer = llm("deepseek-v3", "mi300x", input_len=999, output_len=1)
    assert answer.kv_bytes_per_token == 61 * (512 + 64) * 2
    assert operation(answer, "decode", "attention")["flops"] == 2 * 61 * 128 * 1000 * (576 + 512)
    assert operation(answer, "prefill", "attention")["flops"] == 2 * 61 * 128 * (999 * 1000 / 2) * (192 + 128)
    assert operation(answer, "decode", "shared_down")["flops"] == 2 * 58 * 2048 * 7168


def test_a_sliding_window_caps_the_cache_and_the_work():
    answer = llm("gemma-3-27b", "mi300x", input_len=3000, output_len=100)
    assert answer.kv_bytes == (10 * 3100 + 52 * 1024) * 2 * 16 * 128 * 2
    pairs = sum(min(position, 1024) for position in range(1, 3001))
    assert operation(answer, "prefill", "attention (window 1024)")["flops"] == 4 * 52 * 32 * 128 * pairs
    assert operation(answer, "decode", "attention (window 1024)")["flops"] == 4 * 52 * 32 * 128 * 1024


@pytest.mark.parametrize(("kv", "size"), [("fp8", 65_536), ("int8", 65_536), ("q8_0", 69_632), ("float16", 131_072)])
def test_the_cache_has_a_format_of_its_own(kv, size):
    assert llm(LLAMA, "mi300x", weights="q4_0", kv=kv).kv_bytes_per_token == size


@pytest.mark.parametrize(
    ("weights", "bits", "wide"),
    [("q8_0", 8.5, 0), ("q4_0", 4.5, 0), ("int4", 4.15625, 2), ("mxfp4", 4.25, 2), ("fp8", 8, 2), ("fp32", 32, 0)],
)
def test_weights_carry_their_scales(weights, bits, wide):
    expected = (PARAMETERS - wide * TABLE) * bits / 8 + wide * TABLE * 2
    assert llm(LLAMA, "mi300x", weights=weights).weight_bytes == pytest.approx(expected, rel=3e-4)


@pytest.mark.parametrize(
    ("gpu", "weights", "dtype"),
    [
        ("mi300x", "fp8", "fp8"),
        ("mi210", "fp8", "bf16"),
        ("mi355x", "mxfp4", "fp4"),
        ("mi300x", "q8_0", "bf16"),
        ("t4", "bf16", "fp16"),
    ],
)
def test_weights_are_multiplied_in_what_the_gpu_has(gpu, weights, dtype):
    answer = llm(LLAMA, gpu, weights=weights)
    assert answer.dtype == dtype
    assert any("has no fp8 hardware" in note for note in answer.notes) == (gpu == "mi210")


def test_the_checkpoint_s_own_format_is_the_default():
    awq = {**LLAMA, "torch_dtype": "float16", "quantization_config": {"quant_method": "awq", "bits": 4}}
    assert llm(awq, "mi300x").weight_bytes == llm(LLAMA, "mi300x", weights="int4").weight_bytes
    assert llm({**LLAMA, "torch_dtype": "float32"}, "mi300x").weight_bytes == 4 * PARAMETERS
    experts = 36 * 128 * 3 * 2880**2  # Only these are 4-bit in gpt-oss.
    assert llm("gpt-oss-120b", "mi300x").weight_bytes == experts * 4.25 / 8 + 2 * (116_829_156_672 - experts)
    other = {**LLAMA, "quantization_config": {"quant_method": "aqlm"}}
    with pytest.raises(RooflabError, match=r"'aqlm' .*; give --weights"):
        llm(other, "mi300x")
    assert llm(other, "mi300x", weights="int4").weights == "int4"


def test_fitting_counts_weights_cache_gpus_and_the_device_s_share():
    most = int((0.9 * 192 * GIB - 2 * PARAMETERS) // (1280 * 131_072))
    assert [llm(LLAMA, "mi300x", batch=batch).fits for batch in (most, most + 1)] == [True, False]
    assert llm(LLAMA, "mi300x").max_batch == most
    assert [llm("deepseek-v3", "mi300x", gpus=gpus).fits for gpus in (3, 4)] == [False, True]
    assert (llm("mixtral-8x7b", "mi300x-cpx").fits, llm("mixtral-8x7b", "mi300x-cpx").min_gpus) == (False, 5)
    assert llm(LLAMA, "radeon8060s").fits is None  # Its memory is the host's.
    assert llm(LLAMA, "mi300x", gpus=2).peak["decode_tokens_s"] == 2 * llm(LLAMA, "mi300x").peak["decode_tokens_s"]


def test_the_peak_never_passes_for_an_achievable_figure(monkeypatch):
    monkeypatch.setattr(Device, "achievable", {"bf16": Ceiling(100, "TFLOP/s", "measured", "rooflab", "test", "")})
    achievable = llm(LLAMA, "rx9070xt").achievable
    assert achievable["decode_tokens_s"] is None
    assert achievable["prefill_tokens_s"] == pytest.approx(100e12 / (2 * (PARAMETERS - 2 * TABLE)), rel=0.05)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"[me@box ~]$ cat config.json\n{text}\n$ ".encode(),
        lambda text: f"LlamaConfig {text}".encode(),
    ],
)
def test_a_config_as_people_save_it(cli, tmp_path, saved):
    (tmp_path / "config.json").write_bytes(saved(json.dumps(LLAMA, indent=2)))
    assert cli("llm", tmp_path, "--gpu", "mi300x", "--json").data == llm(LLAMA, "mi300x").data


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, (), "there is no"),
        ("", (), "is empty"),
        (json.dumps(LLAMA)[:-9], (), "is not JSON"),
        ("[1]", (), "JSON object"),
        pytest.param(" " * 2**25 + "{}", (), "limit of 32 MiB", id="large"),
        (json.dumps(LLAMA), ("--batch", 0), "batch must be"),
        (json.dumps(LLAMA), ("--input-len", "32x"), "such as 32768 or 32k"),
        (json.dumps(LLAMA), ("--reserve", -1), "the reserve 0 or more"),
        (json.dumps(LLAMA), ("--weights", "q8"), "did you mean q8_0"),
    ],
)
def test_bad_input_is_one_line(cli, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "c.json").write_text(content, encoding="utf-8")
    result = cli("llm", tmp_path / "c.json", "--gpu", "mi300x", *options)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_the_text_says_when_it_does_not_fit(cli):
    assert (
        "fits: NO: no room for a sequence; this batch needs 10 such GPUs"
        in cli("llm", "llama-3-70b", "--gpu", "9070xt").out
    )


def test_a_model_that_does_not_fit_is_shown_no_speed():
    too_large, fitting = (llm("llama-3-70b", "rx9070xt", gpus=gpus) for gpus in (1, 10))
    for shown in (repr(too_large), too_large._repr_html_()):
        assert "tokens/s" not in shown and "floor" not in shown and "does not fit" in shown
    frame = too_large.to_frame()
    assert frame.fits.tolist() == [False, False] and frame.drop(columns=["roof", "fits"]).isna().all(axis=None)
    assert list(frame) == list(fitting.to_frame()) and fitting.to_frame().fits.all()
    assert fitting.to_frame().decode_tokens_s[0] == fitting.peak["decode_tokens_s"] > 0


def test_a_reserve_is_left_for_the_runtime(cli):
    tight = ("llm", "llama-3-8b", "--gpu", "rx9070xt", "--input-len", 7500)
    assert [cli(*tight, *more).status for more in ((), ("--reserve", 0))] == [1, 0]
    assert "less 1.6 GiB reserved for the runtime\nfits: NO" in cli(*tight).out
    assert "fits: yes: at most 1 sequence of" in cli(*tight, "--reserve", 0).out


def test_a_detected_card_s_own_memory_counts():
    small = identify(Sighting(name="AMD Radeon RX 9060 XT", memory_gib=8))
    assert [llm(LLAMA, gpu, weights="q8_0").fits for gpu in (small, "rx9060xt")] == [False, True]
    assert llm(LLAMA, "radeon8060s", memory_gib=96).fits


@pytest.mark.parametrize(
    ("model", "gpus", "copies"), [("deepseek-v3", 8, 8), ("llama-3-70b", 8, 1), ("qwen3-30b-a3b", 8, 2)]
)
def test_tensor_parallelism_gives_each_gpu_whole_kv_heads(model, gpus, copies):
    assert llm(model, "mi300x", gpus=gpus).kv_bytes == copies * llm(model, "mi300x").kv_bytes


def test_a_repeated_latent_cache_limits_the_batch():
    answer = llm("deepseek-v3", "mi300x", gpus=8, batch=64, input_len=32768)
    free = 0.9 * 192 * GIB - answer.weight_bytes / 8
    assert (answer.fits, answer.max_batch) == (False, free // (33_024 * 61 * 576 * 2))


def test_several_gpus_give_one_ranked_table(cli):
    named = ("--gpu", "rx9070xt", "--gpu", "r9700", "--gpu", "mi300x", "--gpu", "9070 XT")
    ranking = cli("llm", "qwen3-30b-a3b", *named, "--weights", "q4_k", "--input-len", "32k", "--json").data["ranking"]
    assert [(one["gpu"], one["fits"], one["min_gpus"]) for one in ranking] == [
        ("mi300x", True, 1), ("r9700", True, 1), ("rx9070xt", False, 2),
    ]  # fmt: skip
    alone = llm("qwen3-30b-a3b", "rx9070xt", weights="q4_k", input_len=32768, gpus=2)
    assert ranking[-1]["when_fitting"]["peak"] == alone.peak
    every = llm(LLAMA, "All")
    assert len(every.ranking) == len(all_gpus()) - 1 and "rx9060xtlp" in every.notes[-1]
    assert any("MI308X is unknown" in note for note in every.notes)
