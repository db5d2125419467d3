import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.wide


@pytest.fixture(scope="module")
def tables(executed):
    return executed("compiled_model", gpu="mi300x", mode="compile")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_the_authors_kernel_is_the_costliest_and_inductors_are_near_their_floors(tables, arch):
    kernels = [row for row in tables["steps"] if row["arch"] == arch and row["by"] != "a library"]
    worst, *others = sorted(kernels, key=lambda row: -row["us"])
    assert worst["variant"] == "head_norm_kernel" and worst["us"] > 2.5 * worst["floor_us"]
    assert len(others) == 2 and all(row["us"] < 2.5 * row["floor_us"] for row in others)


def test_a_perfect_silu_would_save_a_twentieth(tables):
    [silu] = (row for row in tables["steps"] if row["arch"] == "gfx942" and "silu" in row["variant"])
    assert 3 < silu["share"] * (1 - silu["floor_us"] / silu["us"]) < 7


def test_more_rows_are_kept_and_the_lost_remainder_is_reverted(tables):
    first, more, short = tables["trials"]
    assert [row["verdict"] for row in (first, more, short)] == ["keep", "keep", "revert"]
    assert first["us"] > 2 * more["us"] and "uninitialized at head_norm.py" in short["reason"]
