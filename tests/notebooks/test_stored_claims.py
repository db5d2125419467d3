"""What the chapters' prose says that the H100 showed is what its stored results hold."""

import pytest

from rooflab.files import bundled
from rooflab.store.stored import read_result


def rows(notebook, table):
    result = read_result(bundled("data") / "results" / "h100-sxm" / f"{notebook}.json")
    return [row for row in result.rows if row["table"] == table and row["evidence"] == "measured"]


def times(notebook, table, size=""):
    return {row["variant"]: row["time_us"] for row in rows(notebook, table) if row["size"].endswith(size)}


def test_a_cast_costs_more_than_its_instruction():
    matmul, attention = times("dtype_casts", "matmul_times"), times("dtype_casts", "attention_times")
    assert matmul["with the cast"] > 2 * matmul["as written"]
    assert attention["cast in Q·Kᵀ"] > 1.5 * attention["as written"]
    assert attention["cast in both"] > 2 * attention["as written"]


def test_num_warps_matters_only_at_the_edge_and_forced_occupancy_loses():
    *flat, widest = (times("wave_sizing", "num_warps_times")[f"num_warps={n}"] for n in (1, 2, 4, 8, 16, 32))
    assert max(flat) < 1.1 * min(flat) and widest > 1.3 * max(flat)
    asked = times("wave_sizing", "waves_per_eu_times")
    assert asked["default"] < asked["ask for 4"] < asked["ask for 6"] < asked["ask for 8"] > 3 * asked["default"]


def test_tiny_programs_are_bound_by_the_rate_at_which_they_start():
    narrow, wide = (times("wave_sizing", "rows_times", f"C={width}") for width in (128, 1024))
    programs_per_us = 262144 / narrow["rows=1"]
    assert 131072 / narrow["rows=2"] == pytest.approx(programs_per_us, rel=0.05)
    rotary = times("tuning_steps", "rotary_embedding_times")
    assert 2 * 32 * 1024 / rotary["starter"] == pytest.approx(programs_per_us, rel=0.05)
    assert min(wide.values()) > 0.97 * wide["rows=1"]


@pytest.mark.parametrize(
    ("kernel", "last", "helped", "beats_pytorch"),
    [
        ("flash_attention", "no cast", True, False),
        ("softmax", "four rows", False, True),
        ("matmul", "and autotuned", True, False),
        ("rotary_embedding", "native dtype", False, False),
        ("fused_mlp", "and autotuned", True, False),
    ],
)
def test_three_of_five_changes_help_and_only_softmax_beats_pytorch(kernel, last, helped, beats_pytorch):
    us = times("tuning_steps", f"{kernel}_times")
    strongest = min(us[name] for name in us if name.startswith(("naive", "SDPA", "torch")))
    assert (us["starter"] > 1.05 * us[last], us[last] < strongest) == (helped, beats_pytorch)


def test_summing_first_beats_atomics_and_double_k_only_costs():
    by_key, q8 = times("lane_masks", "times"), times("wmma_v2", "times")
    assert by_key["the scan above"] < by_key["rooflab"] < by_key["index_add_"] / 2.5
    assert q8["double-K"] > 1.2 * q8["single-K"]


def test_of_the_kernels_that_are_wrong_on_amd_only_the_race_shows_on_nvidia():
    fp8, sine, race, overrun = (row["worst"] for row in rows("wrong_on_amd", "elsewhere"))
    assert fp8 < 1 / 16 and sine < 1e-15 and overrun < 1e-6 and race > 0.1
