import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def tables(executed):
    return executed("predicting_time", gpu="mi300x", mode="compile")


def test_the_whole_model_is_far_closer_than_the_roofline(tables):
    roofline, *_, whole = tables["errors"]
    sets = [name for name in whole if ", " in name]
    assert len(sets) == 4 and all(whole[name] < min(25, roofline[name] / 2) for name in sets)


def test_the_large_matmul_loses_its_time_in_waits_and_is_overshot_if_it_spills(tables):
    (row,) = [row for row in tables["set_3"] if row["K"] == 4160]
    roofline, launch, _, rounds, caches, waits, clock = row["unknown"]
    assert rounds == pytest.approx(launch, rel=0.02) and caches < 1.2 * rounds
    assert waits > 1.25 * caches and 2 * roofline < 292
    assert (clock > 292) == (row["spills"] > 0)


def test_the_fair_errors_are_those_that_the_prose_gives(tables):
    *binaries, rewritten, everything = tables["fair"]
    error = sum(row["model"] * row["times"] for row in binaries) / sum(row["times"] for row in binaries)
    assert (round(error), rewritten["model"], everything["model"]) == (8, 18, 12)


def test_it_ranks_the_power_of_two_first_though_the_card_had_it_last(tables):
    assert min(tables["set_3"], key=lambda row: row["predicted_us"])["K"] == 4096


def test_it_picks_a_tile_near_the_best(tables):
    assert tables["picks"] and all(row["of_pick"] < 1.1 * row["best"] < row["worst"] for row in tables["picks"])
