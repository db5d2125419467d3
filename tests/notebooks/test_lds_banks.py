import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def tables(executed):
    return executed("lds_banks", gpu="mi300x", mode="compile")


def test_the_formula_the_emulator_and_the_card_agree(tables):
    assert "All three agree in 21 of 21 cases" in tables.text


def test_padding_and_swizzling_remove_every_conflict(tables):
    assert all(row["right"] and not row["faults"] for row in tables["transposes"])
    left = {(row["arch"], row["variant"]): row["lds_conflict_cycles"] for row in tables["transposes"]}
    assert {key: count for key, count in left.items() if count} == {
        ("gfx942", "row by row"): 64 * 2 * 31, ("gfx950", "row by row"): 64 * 63,
        ("gfx1201", "row by row"): 64 * 2 * 31,
    }  # fmt: skip


def test_each_cure_saves_a_little_time_and_has_its_price(tables):
    plain, padded, swizzled, _ = (row for row in tables["times"] if row["arch"] == "gfx942")
    assert 1 < plain["predicted_us"] / swizzled["predicted_us"] < 2
    assert (plain["waves_per_simd"], padded["waves_per_simd"], swizzled["waves_per_simd"]) == (4, 3, 4)
    assert swizzled["instructions"] > plain["instructions"]


def test_the_good_order_of_an_operand_depends_on_its_type(tables):
    counts = [row["conflicts"] for row in tables["matmuls"]]
    assert counts[1] == counts[2] == 0 and min(counts[0], counts[3]) > 10**6
    assert [bool(row["finding"]) for row in tables["matmuls"]] == [False, False, False, True]
