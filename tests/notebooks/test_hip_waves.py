import pytest

pytestmark = pytest.mark.usefixtures("hip_compiler")


@pytest.fixture(scope="module")
def tables(executed):
    return executed("hip_waves", gpu="mi300x", mode="compile")


def wrong(rows):
    return {(row["variant"], row["arch"]) for row in rows if row["wrong"] != 0}


def test_each_fault_hurts_the_cards_that_the_chapter_predicts(tables):
    assert wrong(tables["faults"]) == {
        ("a wave of 32", "gfx942"), ("a wave of 64", "gfx1201"), ("a 32-bit ballot", "gfx942"),
        ("an integer cast", "gfx942"), ("an integer cast", "gfx1201"),
    }  # fmt: skip
    assert {(row["variant"], row["arch"]): row["faults"] for row in tables["faults"] if row["faults"]} == {
        ("a wave of 32", "gfx942"): ["uninitialized"], ("a 32-bit ballot", "gfx942"): ["lane-mask", "uninitialized"],
    }  # fmt: skip


def test_each_is_caught_or_traced(tables):
    assert any("| const LaneMask roots = __ballot(is_root);" in block for block in tables["ballot"][0]["blocks"])
    assert all("not close" in tables[name][0]["stopped"] for name in ("ballot", "width", "cast"))
    assert "wave 1, lane" in tables["width"][0]["explanations"][0]
    counts = [row["wrong"] for row in tables["writers"]]
    assert min(counts[1::2]) > 2 * max(counts[::2])
    assert "`actual[100]`" in tables["cast"][0]["explanations"][0]
    written, read = tables["sent"]
    assert written["instruction"].startswith("v_trunc") and written["value"] == 1 < read["value"]


def test_regular_inputs_hide_them(tables):
    failing = {variant for variant, _ in wrong(tables["tests"])}
    assert failing == {
        "a wave of 64; different keys", "a wave of 64; one key", "a 32-bit ballot; different keys",
        "an integer cast; one key",
    }  # fmt: skip


def test_with_no_compiler_it_shows_the_stored_evidence(executed, monkeypatch):
    monkeypatch.setenv("HIPCXX", "no-such-clang")
    tables = executed("hip_waves", gpu="rx9070xt", mode="compile")
    assert not tables and "show stored evidence" in tables.text and "no rows are stored" not in tables.text
    assert "error: lane-mask" in tables.text and "clang" in tables.text.partition("(stored rows)")[0]
