"""Each thing that a chapter says the H100 showed, in the chapter's words, and its check against the stored results."""

import json

import pytest

from rooflab.files import bundled
from rooflab.hardware import find_gpu
from rooflab.store.stored import read_result

QUOTES = []
NO_CLAIM = ("A kernel has passed on an H100, or in Triton's interpreter", "Here are six short kernels")


def paragraphs(notebook):
    cells = json.loads((bundled("notebooks") / f"{notebook}.ipynb").read_text(encoding="utf-8"))["cells"]
    texts = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return [" ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n")]


def claim(notebook, *quotes):
    """The test gets the chapter's stored rows, and fails unless the chapter still has these words."""
    QUOTES.extend((notebook, quote) for quote in quotes)
    return pytest.mark.parametrize("stored", [(notebook, quotes)], indirect=True, ids=[notebook])


class Stored:
    def __init__(self, notebook):
        self._rows = read_result(bundled("data") / "results" / "h100-sxm" / f"{notebook}.json").rows

    def rows(self, table, evidence="measured"):
        return [row for row in self._rows if (row["table"], row["evidence"]) == (table, evidence)]

    def times(self, table, size=""):
        return {row["variant"]: row["time_us"] for row in self.rows(table) if row["size"].endswith(size)}


@pytest.fixture
def stored(request):
    notebook, quotes = request.param
    prose = " ".join(paragraphs(notebook))
    assert [quote for quote in quotes if quote not in prose] == [], "the chapter's claim changed: check the new one"
    return Stored(notebook)


@pytest.mark.parametrize("notebook", sorted(path.stem for path in bundled("notebooks").glob("*.ipynb")))
def test_every_paragraph_about_the_h100_has_a_test(notebook):
    known = [*NO_CLAIM, *(quote for chapter, quote in QUOTES if chapter == notebook)]
    about = [paragraph for paragraph in paragraphs(notebook) if "H100" in paragraph]
    assert [paragraph for paragraph in about if not any(quote in paragraph for quote in known)] == []


@claim(
    "ceilings",
    "On the H100 the plateaus turn out to be slopes",
    "the repeats of one launch go on finding some of their bytes in L2 well past its size",
    "The copy, which is what a benchmark does, is at the speed of main memory much sooner.",
)
def test_caches_fade_gradually(stored):
    reads, copies = (
        {row["mib"]: row["gb_s"] for row in stored.rows("working_sets") if row["method"] == method}
        for method in ("re-read", "copy")
    )
    assert reads[1] > 1.2 * reads[4] > 1.2**2 * reads[16] and 1.5 * find_gpu("h100-sxm").l2_mib < 96
    assert reads[96] > 1.2 * reads[2048] and copies[48] < 1.1 * copies[2048]


@claim(
    "ceilings",
    "The largest product is not always the fastest",
    "torch's int8 product reaches far less of the H100's peak than its fp8 product does",
    "though the two peaks are equal",
)
def test_the_librarys_int8_product_is_slow(stored):
    int8, fp8 = (
        {row["shape"]: row["tflops"] for row in stored.rows("attempts") if row.get("dtype") == dtype}
        for dtype in ("int8", "fp8")
    )
    assert fp8["8192x8192x8192"] < max(fp8.values()) and max(int8.values()) < 0.8 * max(fp8.values())
    assert find_gpu("h100-sxm").peak("int8") == find_gpu("h100-sxm").peak("fp8")


@claim(
    "dtype_casts",
    "A measured slowdown *above* it means that the cast cost more than the slower instruction",
    "That is what the H100 shows. One *below* it",
)
def test_a_cast_costs_more_than_its_instruction(stored):
    [predicted] = (row["as_tf32"] for row in stored.rows("predicted", "modelled") if row["gpu"] == "h100-sxm")
    matmul, attention = stored.times("matmul_times"), stored.times("attention_times")
    assert matmul["with the cast"] > predicted * matmul["as written"]
    assert attention["cast in Q·Kᵀ"] > (1 + predicted) / 2 * attention["as written"], "one product of two"
    assert attention["cast in both"] > predicted * attention["as written"]


@claim("wave_sizing", "The time is flat over most of the range", "On the H100 it rises only at 32 waves.")
def test_num_warps_matters_only_at_32(stored):
    *flat, widest = (stored.times("num_warps_times")[f"num_warps={n}"] for n in (1, 2, 4, 8, 16, 32))
    assert max(flat) < 1.1 * min(flat) and widest > 1.3 * max(flat)


@claim(
    "wave_sizing",
    "On the H100 every forced step up in occupancy made the kernel slower, and the last one several times slower.",
)
def test_forced_occupancy_loses(stored):
    asked = stored.times("waves_per_eu_times")
    assert asked["default"] < asked["ask for 4"] < asked["ask for 6"] < asked["ask for 8"] > 3 * asked["default"]


@claim(
    "wave_sizing",
    "On the H100, going from one narrow row to two halves the time",
    "the same number of programs a microsecond. So does [a rotary kernel]",
    "At 1024 columns, more rows gain nothing.",
)
def test_tiny_programs_are_bound_by_the_rate_at_which_they_start(stored):
    narrow, wide = (stored.times("rows_times", f"C={width}") for width in (128, 1024))
    assert narrow["rows=2"] == pytest.approx(narrow["rows=1"] / 2, rel=0.05)
    assert min(wide.values()) > 0.97 * wide["rows=1"]


@claim(
    "tuning_steps", "On the H100 their number alone accounts for the time", "so `torch.compile` is far ahead of both"
)
def test_the_rotary_starter_is_bound_by_the_same_rate(stored):
    rotary, narrow = stored.times("rotary_embedding_times"), Stored("wave_sizing").times("rows_times", "C=128")
    assert 2 * 32 * 1024 / rotary["starter"] == pytest.approx(262144 / narrow["rows=1"], rel=0.05)
    assert 2 * rotary["torch.compile"] < min(rotary["starter"], rotary["native dtype"])


@claim("tuning_steps", "Nothing in the code promises a gain here, and the H100 shows none.")
def test_four_rows_do_not_help_a_wide_softmax(stored):
    us = stored.times("softmax_times")
    assert us["four rows"] > 0.98 * us["starter"]


@claim("tuning_steps", "the H100's L2, and yet grouping gains a little there", "The larger tile gains more.")
def test_grouping_gains_less_than_a_larger_tile(stored):
    us = stored.times("fused_mlp_times")
    assert 1.02 < us["starter"] / us["grouped"] < min(1.2, us["grouped"] / us["and autotuned"])


@claim(
    "tuning_steps",
    "On the H100, three of the five changes helped, and two did nothing.",
    "Attention is many times as fast as the naive one, and rotary about twice, and both still lose to something that "
    "PyTorch offers. Only softmax beats the strongest baseline, and its starter already did.",
)
def test_three_of_five_changes_help_and_only_softmax_beats_pytorch(stored):
    last = {
        "flash_attention": "no cast", "softmax": "four rows", "matmul": "and autotuned",
        "rotary_embedding": "native dtype", "fused_mlp": "and autotuned",
    }  # fmt: skip
    times = {kernel: stored.times(f"{kernel}_times") for kernel in last}
    gains = sorted(us["starter"] / us[last[kernel]] for kernel, us in times.items())
    assert gains[:2] == pytest.approx([1, 1], rel=0.05) and gains[2] > 1.05
    over_naive = {kernel: us["naive PyTorch"] / us[last[kernel]] for kernel, us in times.items()}
    assert over_naive["flash_attention"] > 5 and round(over_naive["rotary_embedding"]) == 2
    for kernel, us in times.items():
        strongest = min(us[name] for name in us if name.startswith(("naive", "SDPA", "torch")))
        assert (us[last[kernel]] < strongest) == (us["starter"] < strongest) == (kernel == "softmax")


@claim(
    "lane_masks",
    "On the H100 it is: both kernels that sum first are several times as fast, and near the speed of memory. "
    "The short scan is even ahead of rooflab's kernel",
)
def test_summing_first_beats_atomics(stored):
    us = stored.times("times")
    assert us["the scan above"] < us["rooflab"] < us["index_add_"] / 2.5
    assert all(row["pct_roof"] > 75 for row in stored.rows("times") if row["variant"] != "index_add_")


@claim(
    "wmma_v2",
    "The H100 agrees with the emulator about the bits. In q8_0 few outputs differ",
    "the reordering is pure cost there, and a large one",
)
def test_double_k_changes_the_same_bits_and_only_costs(stored):
    def shares(rows, key):
        return {row[key]: row["differ"] / row["outputs"] for row in rows}

    measured, emulated = shares(stored.rows("measured_bits"), "operands"), stored.rows("bits", "emulated")
    for operands in ("int8", "fp16"):
        assert measured[operands] == pytest.approx(shares(emulated, "variant")[operands], rel=0.1)
    assert 0 < measured["q8_0, bf16 output"] < 0.01
    assert stored.times("times")["double-K"] > 1.2 * stored.times("times")["single-K"]


@claim(
    "wrong_on_amd",
    "On the H100 three are as accurate as their formats allow",
    "The race is another matter: there the waves do not run in step, and the values are wrong.",
)
def test_of_the_kernels_that_are_wrong_on_amd_only_the_race_shows_on_nvidia(stored):
    fp8, sine, race, overrun = (row["worst"] for row in stored.rows("elsewhere"))
    assert fp8 < 1 / 16 and sine < 1e-15 and overrun < 1e-6 and race > 0.1
