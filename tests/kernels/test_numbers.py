"""The kernels' answers: on the GPU if there is one, and from AMD's machine code in the emulator."""

import math

import pytest
import torch

from rooflab import RooflabError, ops
from rooflab.backends import emulated
from rooflab.hardware import AMD_TARGETS
from rooflab.hardware.target import current_target
from rooflab.kernels import KERNELS, find_workload
from rooflab.kernels.tile_choice import tile_config
from rooflab.measure.check import check

ROW_WISE = ["softmax", "layernorm", "rmsnorm", "cross_entropy", "reduce"]
CARDS = [
    pytest.param("present", marks=pytest.mark.gpu),
    *(pytest.param(target, marks=() if target == "gfx942" else pytest.mark.wide) for target in AMD_TARGETS),
]


@pytest.fixture(autouse=True, params=CARDS)
def launches(request):
    """The emulated launches, in none of which the compiler or the sanitizer may find an error."""
    kept = []
    if request.param == "present":
        yield kept
        return
    with emulated(request.param, kept.append):
        yield kept
    assert [finding.message for launch in kept for finding in launch.findings if finding.severity == "error"] == []


def assert_right(name, inputs, **launch):
    workload = find_workload(name)
    given = inputs | ({workload.updates: inputs[workload.updates].clone()} if workload.updates else {})
    dtype = next(iter(inputs.values())).dtype
    found = check(workload, inputs, workload.launcher(**given, **launch), dtype)
    assert found.passed, found.detail


def draw(name, size, dtype="fp16"):
    return find_workload(name).inputs(size, dtype, "cuda")


@pytest.mark.parametrize("name", KERNELS)
def test_awkward_sizes(name):
    for shape in find_workload(name).check_sizes:
        assert_right(name, draw(name, shape, "bf16"))


@pytest.mark.wide
@pytest.mark.parametrize("name", KERNELS)
def test_every_dtype_and_option(name):
    workload = find_workload(name)
    for dtype in workload.dtypes:
        for options in ({}, *workload.options):
            assert_right(name, draw(name, workload.check_sizes[1], dtype) | options)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("layout", ["every other", "transposed", pytest.param("off alignment", marks=pytest.mark.wide)])
def test_strided_inputs(name, layout):
    def laid_out(tensor):
        if layout == "every other":
            return torch.stack([tensor, tensor.flip(-1)], -1)[..., 0]
        if layout == "transposed":
            return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)

    workload = find_workload(name)
    inputs = draw(name, workload.check_sizes[0], "bf16")
    assert_right(name, {key: value if key == workload.updates else laid_out(value) for key, value in inputs.items()})


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "reduce"])
@pytest.mark.parametrize("block", [16, 256])
def test_every_alignment_of_a_peeled_row(name, block):
    rows, width = find_workload(name).sizes["large"]
    for columns in (7, 15, *range(41, 49)):
        config = {"ROWS": 2, "BLOCK": block, "num_warps": 1}
        assert_right(name, draw(name, {rows: 11, width: columns}, "fp32"), config=config)


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm"])
@pytest.mark.parametrize("blocks", [{"BLOCK": 256}, {"BLOCK": 32}, {"BLOCK": 32, "PARTS": 4}])
@pytest.mark.parametrize("widths", [(131,), pytest.param((3, 15, 42, 44, 48), marks=pytest.mark.wide)])
def test_peeled_norms_at_every_alignment(name, blocks, widths):
    """Of rows of an odd width, any eight start at each of the alignments. The weights have another dtype."""
    rows, width = find_workload(name).sizes["large"]
    for columns in widths:
        size = {rows: 11, width: columns}
        inputs = draw(name, size, "fp32") | {"x": draw(name, size)["x"]}
        assert_right(name, inputs, config={"ROWS": 2, "PEEL": True, "num_warps": 1} | blocks)


@pytest.mark.parametrize("name", ROW_WISE)
def test_rows_that_several_programs_share(name):
    rows, width = find_workload(name).sizes["large"]
    for columns in (1021, 300):  # With 300, one program has nothing to do.
        config = {"ROWS": 1, "BLOCK": 128, "PARTS": 4, "num_warps": 1}
        assert_right(name, draw(name, {rows: 9, width: columns}), config=config)


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm"])
def test_norms_take_fp32_weights(name):
    size = find_workload(name).check_sizes[1]
    assert_right(name, draw(name, size, "fp32") | {"x": draw(name, size)["x"]})


def test_matmul_takes_leading_axes():
    A, B = draw("matmul", "M=30,N=40,K=50,NT=1").values()
    assert torch.equal(ops.matmul(A.view(2, 3, 5, 50), B), ops.matmul(A, B).view(2, 3, 5, 40))
    assert ops.matmul(A[0], B).shape == (40,)


@pytest.mark.parametrize(
    ("size", "causal"), [("S=70,D=32", False), ("S=5,SK=200,D=96", True), ("S=1,SK=70,D=256", True)]
)
def test_grouped_heads_as_models_lay_them_out(size, causal):
    inputs = draw("flash_attention", f"B=2,H=6,HKV=2,{size}")
    inputs = {key: each.transpose(1, 2).contiguous().transpose(1, 2) for key, each in inputs.items()}
    assert_right("flash_attention", inputs | {"causal": causal})


def test_split_keys_of_which_a_query_sees_none():
    config = {"BLOCK_M": 64, "BLOCK_N": 16, "SPLIT_KEYS": 7, "num_warps": 4, "num_stages": 1}
    assert_right("flash_attention", draw("flash_attention", "B=1,H=2,S=50,SK=60,D=32"), config=config)


@pytest.mark.parametrize("launches", ["gfx90a"], indirect=True)
def test_many_small_fp16_weights_count_on_cdna2():
    """The first key outweighs each other by e¹⁰, which is past fp16's normal range."""
    Q, K, V = (each.zero_() for each in draw("flash_attention", "B=1,H=1,S=1,SK=1000,D=16").values())
    Q[..., 0], K[:, :, 0, 0], V[:, :, 1:] = 1, 10, 1
    config = {"BLOCK_M": 16, "BLOCK_N": 64, "num_warps": 4, "num_stages": 1}
    assert_right("flash_attention", {"Q": Q, "K": K, "V": V, "sm_scale": 1.0}, config=config)


def test_rotary_pairs_halves_as_llama_does():
    x, cos, sin = draw("rotary_embedding", "B=2,H=3,S=9,D=96", "fp32").values()
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    expected = x * cos.repeat(1, 2) + torch.cat([-x[..., 48:], x[..., :48]], -1) * sin.repeat(1, 2)
    torch.testing.assert_close(ops.rotary_embedding(x, cos, sin, interleaved=False), expected)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_attention_with_a_scale_that_is_not_positive(scale):
    assert_right("flash_attention", draw("flash_attention", "B=1,H=1,S=70,D=64") | {"sm_scale": scale})


def test_softmax_of_masked_rows():
    x = draw("softmax", "R=3,C=20001")["x"]
    x[0, :15000], x[1, 5:], x[2] = -math.inf, -math.inf, -math.inf
    assert_right("softmax", {"x": x})
    assert ops.softmax(x)[2].isnan().all()


@pytest.mark.parametrize("width", [131, 20000])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_rows_masked_with_the_lowest_finite_value(width, dtype):
    x = draw("softmax", f"R=2,C={width}", dtype)["x"].fill_(0)
    x[1] = torch.finfo(x.dtype).min
    loss = ops.cross_entropy(x, torch.tensor([0, width - 1], device="cuda"))
    assert loss.item() == pytest.approx(math.log(width), rel=0.01)
    assert ops.softmax(x).flatten().tolist() == pytest.approx([1 / width] * 2 * width, rel=0.01)


def test_cross_entropy_ignores_padding_and_poisons_a_bad_target(monkeypatch):
    monkeypatch.setattr("rooflab.kernels.cross_entropy._MEAN_BLOCK", 4)  # So that the sum takes two rounds.
    inputs = draw("cross_entropy", "B=70,V=8", "fp32")
    inputs["targets"][::3] = -100
    assert_right("cross_entropy", inputs, config={"ROWS": 8, "BLOCK": 16, "num_warps": 1})
    assert ops.cross_entropy(inputs["logits"][:2], torch.tensor([0, 8], device="cuda")).isnan()


@pytest.mark.wide
def test_cross_entropy_of_more_rows_than_one_program_averages():
    inputs = draw("cross_entropy", "B=9001,V=9")
    inputs["targets"][:3000] = -100
    assert_right("cross_entropy", inputs)


def test_mlp_weights_in_either_order_or_shared():
    inputs = draw("fused_mlp", "B=8,D=64,F=64")
    assert_right("fused_mlp", inputs | {"w_gate": inputs["w_up"], "w_up": inputs["w_gate"]})
    assert_right("fused_mlp", inputs | {"w_up": inputs["w_gate"]})


@pytest.mark.parametrize("skip", [0, 1])
def test_mlp_with_both_weights_in_one_tile(skip):
    """That tile is loaded as if aligned, so a weight that is not must take the other path."""
    inputs = draw("fused_mlp", "B=20,D=48,F=70")
    up = inputs["w_up"].flatten()
    inputs["w_up"] = torch.cat([up[:skip], up])[skip:].view(70, 48)
    assert_right("fused_mlp", inputs, config=tile_config(32, 32, 32, 1, 1, ONE_DOT=True))


def test_mlp_with_other_tiles_for_the_last_round(launches):
    across = current_target().multiprocessors // 2 + 2
    config = tile_config(16, 16, 32, 1, 1, RETILE_LAST_ROUND=True)
    assert_right("fused_mlp", draw("fused_mlp", f"B=20,D=32,F={16 * across - 3}"), config=config)
    assert not launches or [launch.kernel for launch in launches].count("gate_up_kernel") == 2


@pytest.mark.parametrize("size", ["T=20,N=37,K=288", pytest.param("T=1,N=1,K=32", marks=pytest.mark.wide)])
def test_q8_dequantised_first(size):
    assert_right("q8_matmul", draw("q8_matmul", size), config={"DEQUANTIZE_FIRST": True})


@pytest.mark.parametrize(("name", "size"), [("matmul", "M=301,N=290,K=150"), ("q8_matmul", "T=301,N=290,K=160")])
def test_whole_rounds_of_tiles_and_a_last_one_that_is_split(name, size):
    """361 tiles pass any card's CUs, and do not divide among its XCDs."""
    assert_right(name, draw(name, size), config=tile_config(16, 16, 32, 1, 1, SPLIT_K=4))


@pytest.mark.parametrize("size", ["M=5,N=200,K=300,NT=1", "M=70,N=130,K=256"])
@pytest.mark.parametrize("split", [1, 3])
def test_matmul_with_the_tokens_on_the_right(size, split):
    assert_right("matmul", draw("matmul", size), config=tile_config(16, 64, 32, 4, 1, SPLIT_K=split))


def test_a_split_tile_of_fewer_than_16_tokens():
    assert_right("matmul", draw("matmul", "M=20,N=128,K=64"), config=tile_config(8, 64, 32, 1, 1, SPLIT_K=2))


@pytest.mark.parametrize("launches", ["gfx1100"], indirect=True)
def test_narrow_loads_do_not_race_on_rdna3():
    A, B = draw("matmul", "M=3,N=64,K=4096", "bf16").values()
    assert_right("matmul", {"A": A[:, ::2], "B": B[:2048, ::2]})
    assert_right("matmul", draw("matmul", "M=3,N=17,K=2049", "bf16"), config=tile_config(16, 32, 128, 2, 2))


@pytest.mark.parametrize("split", [1, 3])
def test_q8_with_the_weights_on_the_left(split):
    config = tile_config(32, 64, 64, 4, 1, SPLIT_K=split, WEIGHTS_LEFT=True)
    assert_right("q8_matmul", draw("q8_matmul", "T=70,N=130,K=416"), config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("launches", ["present"], indirect=True)
@pytest.mark.parametrize("name", KERNELS)
def test_a_repeated_launch_follows_new_values_and_a_new_alignment(name):
    workload = find_workload(name)
    for seed, skip in (0, 0), (1, 0), (2, 1), (3, 1):
        inputs = workload.inputs(workload.check_sizes[0], "bf16", "cuda", seed)
        key, first = next(iter(inputs.items()))
        moved = torch.cat([first.flatten()[:skip], first.flatten()])[skip:].view(first.shape)
        assert_right(name, inputs | {key: moved})


@pytest.mark.parametrize("boundary", [32, 64, 1024])
def test_runs_that_cross_a_lane_wave_or_block_boundary(boundary):
    lengths = torch.tensor([boundary - 3, 7, 1, boundary + 5, 2], device="cuda")
    keys = torch.tensor([0, 2, 3, 6, 7], device="cuda").repeat_interleave(lengths)
    target = ops.reduce_by_key(torch.ones(8, device="cuda"), keys, torch.ones(len(keys), device="cuda"))
    assert target.tolist() == [boundary - 2, 1, 8, 2, 1, 1, boundary + 6, 3]


def test_keys_outside_the_target_are_skipped_or_refused():
    keys = torch.tensor([-(2**32), -1, 0, 1, 1, 2, 2**32 + 1], device="cuda")
    target, values = torch.zeros(2, device="cuda"), torch.ones(7, device="cuda")
    assert ops.reduce_by_key(target, keys, values).tolist() == [1, 2]
    with pytest.raises(RooflabError, match=r"must lie in 0\.\.1"):
        ops.reduce_by_key(target, keys, values, validate=True)
    with pytest.raises(RooflabError, match="not sorted"):
        ops.reduce_by_key(target, keys.flip(0), values, validate=True)


SMALL_BLOCKS = {"BLOCK": 16, "num_warps": 1}  # 600 keys then take three rounds, of 38 blocks, 5 and 1.


def assert_sums(keys, slots, dtype=torch.float32, config=SMALL_BLOCKS):
    """Small integers add exactly, in any order."""
    generator = torch.Generator().manual_seed(0)
    target, values = (torch.randint(1, 4, (length,), generator=generator).to(dtype) for length in (slots, len(keys)))
    inside = (keys >= 0) & (keys < slots)
    exact = target.double().index_add(0, keys[inside], values[inside].double())
    found = ops.reduce_by_key(target.to("cuda"), keys.to("cuda"), values.to("cuda"), config=config)
    assert found.tolist() == exact.to(dtype).tolist()


@pytest.mark.parametrize("at", [0, 15, 100, 127, 598])
def test_one_pair_of_keys_out_of_order(at):
    keys = torch.arange(600)
    keys[at], keys[at + 1] = at + 1, at
    assert_sums(keys, 600)


@pytest.mark.parametrize("period", [16, 48, 128, 304])
def test_keys_that_are_sorted_within_each_block_but_start_again(period):
    assert_sums(torch.arange(600) % period // 3, 110, torch.bfloat16)


@pytest.mark.parametrize("count", [2, 16, 17, 600])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_shuffled_keys_some_of_them_outside_the_target(count, dtype):
    keys = torch.randint(-3, 43, (count,), generator=torch.Generator().manual_seed(count), dtype=dtype)
    keys[:2] = torch.tensor([2, 0])
    keys[5::50] += torch.iinfo(dtype).max // 2 + 1  # As an int32, an int64 with this added is the same key.
    assert_sums(keys, 40, torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_slot_that_a_sorted_block_wrote_is_still_rounded_once(dtype):
    keys, values = torch.arange(40), torch.zeros(40, dtype=dtype)
    keys[37], values[5], values[37] = 5, 4096, -4096
    target = torch.ones(40, dtype=dtype, device="cuda")
    assert (ops.reduce_by_key(target, keys.to("cuda"), values.to("cuda"), config=SMALL_BLOCKS) == 1).all()


def test_unsorted_keys_keep_each_slots_own_scale_and_what_is_not_finite():
    inf, nan = math.inf, math.nan
    terms = [
        (2.0**120, 2.0**121),
        (2.0**-120, -(2.0**-122)),
        (1, 2.0**-23),
        (inf, 1),
        (-inf, -inf),
        (inf, -inf),
        (1, nan),
    ]
    values, keys = torch.tensor(terms).T.flatten(), torch.arange(len(terms)).repeat(2)
    found = ops.reduce_by_key(torch.zeros(len(terms), device="cuda"), keys.to("cuda"), values.to("cuda"))
    torch.testing.assert_close(found.cpu(), torch.tensor(terms).sum(1), rtol=0, atol=0, equal_nan=True)


def test_unsorted_keys_give_the_same_bits_in_whatever_order_they_are_added():
    inputs, sums = draw("reduce_by_key", "N=5000,R=300", "fp32"), []
    for seed in range(2):
        order = torch.randperm(5000, generator=torch.Generator().manual_seed(seed)).to("cuda")
        shuffled = {"keys": inputs["keys"][order], "values": inputs["values"][order]}
        sums.append(ops.reduce_by_key(inputs["target"].clone(), **shuffled))
    assert torch.equal(*sums)
    assert check(find_workload("reduce_by_key"), inputs, sums[0], torch.float32).passed


@pytest.mark.gpu
@pytest.mark.parametrize("launches", ["present"], indirect=True)
def test_one_captured_graph_sums_sorted_and_unsorted_keys():
    inputs = draw("reduce_by_key", "N=3000000,R=32", "bf16")
    target, keys, graph = inputs["target"].clone(), inputs["keys"].clone(), torch.cuda.CUDAGraph()
    ops.reduce_by_key(target, keys, inputs["values"])
    with torch.cuda.graph(graph):
        ops.reduce_by_key(target, keys, inputs["values"])
    for order in (inputs["keys"].flip(0), inputs["keys"], inputs["keys"].roll(2**20), inputs["keys"].roll(1)):
        target.copy_(inputs["target"])
        keys.copy_(order)
        graph.replay()
        found = check(find_workload("reduce_by_key"), inputs | {"keys": order}, target, torch.bfloat16)
        assert found.passed, found.detail


def test_empty_inputs():
    empty = torch.empty(0, 16, device="cuda")
    assert ops.softmax(empty).shape == (0, 16)
    assert ops.matmul(empty.T, empty).tolist() == torch.zeros(16, 16).tolist()
    assert ops.reduce(empty, dim=0).tolist() == [0] * 16
