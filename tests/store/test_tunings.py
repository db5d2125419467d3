import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rooflab.errors import RooflabError
from rooflab.store.trials import TrialLog
from rooflab.store.tunings import Tunings

RELEASED = Path(__file__).parents[1] / "released"
NARROW = ("bf16", {"R": 32768, "C": 128})


@pytest.fixture
def tunings(monkeypatch, tmp_path):
    monkeypatch.setenv("ROOFLAB_CACHE", str(tmp_path))
    return Tunings("mi300x", "3.9.0", "softmax", source=tmp_path.name)


def test_a_tuning_serves_the_sizes_that_round_up_alike_and_need_the_same_masks(tunings):
    tunings.save("bf16", {"R": 4096, "C": 1000}, {"ROWS": 2})
    served = {(4096, 1000): True, (3072, 777): True, (4000, 1000): False, (4096, 1024): False, (8192, 1000): False}
    assert {size: bool(tunings.find("bf16", dict(zip("RC", size, strict=True)))) for size in served} == served
    assert tunings.find("fp16", {"R": 4096, "C": 1000}) is None


def test_a_tuning_for_other_source_is_kept_and_reported_but_not_applied(tunings):
    path = tunings.save(*NARROW, {"ROWS": 2})
    with pytest.warns(UserWarning, match="out of date"):
        assert replace(tunings, source="edited").find(*NARROW) is None
    assert path.exists() and (tunings.find(*NARROW), tunings.out_of_date()) == ({"ROWS": 2}, [])


def test_a_tuning_of_the_first_release_is_out_of_date(tunings, tmp_path):
    shutil.copytree(RELEASED / "tunings", tmp_path / "tunings")
    before = tunings.path(*NARROW).read_bytes()
    with pytest.warns(UserWarning, match="softmax-bf16-R32768-C128.json is out of date"):
        assert tunings.find(*NARROW) is None
    assert tunings.path(*NARROW).read_bytes() == before


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2, "config": {}}', '{"format": 1, "config": 3}'])
def test_a_damaged_tuning_stops_only_the_launches_that_would_use_it(tunings, text):
    tunings.save(*NARROW, {}).write_text(text, encoding="utf-8")
    assert tunings.find("fp16", NARROW[1]) is None
    with pytest.raises(RooflabError, match="damaged or from a newer rooflab"):
        tunings.find(*NARROW)


def test_a_trial_log_of_the_first_release_opens_whole():
    log = TrialLog(RELEASED / "kernel.trials")
    assert [(entry.verdict, entry.time_us, entry.note) for entry in log.entries()] == [
        ("keep", 10.0, "in float64"), ("revert", None, ""),
    ]  # fmt: skip
    assert b"softmax(-1)" in log.read_copy(1) and log.next_number() == 3


def test_a_tuning_and_a_trial_log_of_883323c_open_whole(tunings, tmp_path):
    shutil.copytree(RELEASED / "883323c" / "tunings", tmp_path / "tunings")
    saved = json.loads(tunings.path(*NARROW).read_bytes())
    assert Tunings("mi300x", "3.9.0", "softmax", saved["source"]).find(*NARROW) == saved["config"]
    [entry] = TrialLog(RELEASED / "883323c" / "kernel.trials").entries()
    assert (entry.time_us, entry.imports) == (10, {"helper.py": "0123456789abcdef"})
