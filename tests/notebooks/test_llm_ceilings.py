import pytest


@pytest.fixture
def tables(executed):
    return executed("llm_ceilings", gpu="mi300x", mode="compile")


def test_decode_is_bandwidth_over_bytes(tables):
    by_hand, by_operation, achievable = (row["tokens_s"] for row in tables["prediction"])
    assert by_hand < by_operation < 1.1 * by_hand
    assert achievable < by_operation


def test_batching_is_nearly_free_at_first_and_context_is_not(tables):
    rate = {(row["batch"], row["context"]): row["tokens_s"] for row in tables["decode"] if row["gpu"] == "mi300x"}
    assert rate[2, 1024] / rate[1, 1024] > 1.95
    assert rate[512, 1024] / rate[256, 1024] < 1.2
    assert 0.5 < rate[8, 131_072] / rate[8, 65_536] < 0.6
    assert len({row["gpu"] for row in tables["decode"]}) == 5


def test_a_visible_table_names_the_model_and_its_dtype(tables):
    assert "Decode ceilings of llama-3-8b in bf16" in tables.text


def test_narrow_weights_help_a_short_context_and_a_narrow_cache_a_long_one(tables):
    rows = {(row["weights"], row["kv"]): row for row in tables["formats"]}
    plain, weights, cache = rows["bf16", "bf16"], rows["q8_0", "bf16"], rows["bf16", "fp8"]
    assert weights["short"] > 1.8 * plain["short"] > 1.7 * cache["short"]
    assert cache["long"] > 1.8 * plain["long"] > 1.7 * weights["long"]


def test_another_model_on_a_card_that_it_does_not_fit(executed):
    tables = executed("llm_ceilings", gpu="rx9070xt", mode="compile", model="deepseek-v3")
    assert {(row["fits"], row["tokens_s"]) for row in tables["decode"]} == {(False, None)}
    assert {(row["short"], row["long"]) for row in tables["formats"]} == {(None, None)}


def test_the_first_table_is_for_as_many_cards_as_the_model_needs(executed):
    tables = executed("llm_ceilings", gpu="rx9070xt", mode="compile")
    assert {row["gpus"] for row in tables["prediction"]} == {2} and "does not fit in one" in tables.text
    assert [row["weights"] for row in tables["formats"] if row["short"]] == ["q8_0", "q4_0"]
