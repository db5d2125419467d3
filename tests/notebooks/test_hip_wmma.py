import pytest

from rooflab.predict.constants import SMALLEST_GAIN

pytestmark = pytest.mark.usefixtures("hip_compiler")


@pytest.fixture(scope="module")
def tables(executed):
    return executed("hip_wmma", gpu="rx9070xt", mode="compile")


def test_each_target_takes_its_own_branch_and_is_right(tables):
    v1, single, double, plain = tables["dispatch"]
    assert v1["matrix_instruction"] == double["matrix_instruction"] == "v_wmma_i32_16x16x16_iu8"
    assert plain["matrix_instruction"] is None and v1["vgprs"] > single["vgprs"]
    assert "b64" in single["loads"] and "b64" not in double["loads"]
    assert [(row["wrong"], row["faults"]) for row in tables["checks"]] == [(0, [])] * 4


def test_mixed_layouts_are_wrong_only_on_random_data(tables):
    assert [(row["wrong"], row["faults"]) for row in tables["mixed"]] == [(0, []), (1344, []), (0, []), (1536, [])]


def test_double_k_relieves_the_cache_and_triton_leads_only_on_rdna3(tables):
    (v1, single, double), (triton_v1, triton_v2) = tables["times"], tables["triton_times"]
    assert (single["predicted_bound"], double["predicted_bound"]) == ("cache", "latency")
    assert single["predicted_us"] > SMALLEST_GAIN * double["predicted_us"] > 1.5 * double["floor_us"]
    assert v1["predicted_us"] > 1.5 * triton_v1["predicted_us"]
    assert 1 / SMALLEST_GAIN < triton_v2["predicted_us"] / double["predicted_us"] < SMALLEST_GAIN
    assert triton_v2["predicted_bound"] == "vector"


@pytest.mark.wide
def test_with_no_compiler_it_shows_the_stored_evidence(executed, monkeypatch):
    monkeypatch.setenv("HIPCXX", "no-such-clang")
    text = executed("hip_wmma", gpu="rx7900xtx", mode="compile").text
    assert "show stored evidence" in text and "no rows are stored" not in text
    assert "1344 of 1536" in text and "(stored rows)" in text
