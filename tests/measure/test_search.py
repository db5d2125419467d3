import json
from dataclasses import replace

import pytest
import torch

import rooflab
from rooflab.api.tune import as_triton_config
from rooflab.hardware import find_gpu
from rooflab.kernels import find_workload
from rooflab.kernels.launch import tunings_of
from rooflab.kernels.tile_choice import tile_config
from rooflab.measure.candidate import Subject
from rooflab.measure.search import screen
from rooflab.store import tunings
from rooflab.store.tunings import ignoring_tunings

TINY = ("bf16", {"R": 32, "C": 128})


@pytest.fixture
def tune(scripted_gpu, monkeypatch, tmp_path):
    """Tune a softmax whose configurations state their own time and fault; the default takes 10 µs."""
    monkeypatch.setenv("ROOFLAB_CACHE", str(tmp_path))
    saved = tunings_of("softmax", "mi300x")
    path = saved.path(*TINY)

    def launcher(x, config=None):
        config = config or saved.find(*TINY) or {}
        if config.get("fault") == "launch":
            raise RuntimeError("out of resources")
        wide = x.double() + config.get("us", 0)  # So that each is other code.
        wrong = {"always": True, "odd": x.shape[1] % 2, "large": x.max() > 100}.get(config.get("fault"))
        return wide.softmax(-1).to(x.dtype) * (not wrong)

    def screened(subject, shape, dtype, gpu, configs, timeout_s):
        empty = {"time_us": None, "speedup": None, "dropped": None}
        return [empty | {"config": config} | (config or {}).get("screen", {}) for config in configs]

    def run(*configs):
        workload = replace(find_workload("softmax"), launcher=launcher, search_space=lambda *_: list(configs))
        monkeypatch.setattr("rooflab.measure.candidate.find_workload", lambda _: workload)
        return rooflab.tune("softmax", "tiny").rows[0]

    scripted_gpu.time_us = lambda name, function: 10.0 if name == "the default" else function.keywords["config"]["us"]
    monkeypatch.setattr("rooflab.measure.search.screen", screened)
    run.path, run.tunings = path, saved
    return run


def test_the_fastest_that_is_right_is_saved_where_launches_look(tune):
    faulty = [{"us": 1, "screen": {"dropped": "spills"}}, {"us": 2, "fault": "always"}, {"us": 3, "fault": "launch"}]
    result = tune(*faulty, {"us": 4, "fault": "odd"}, {"us": 5, "fault": "large"}, *({"us": us} for us in range(6, 20)))
    assert (result["winner"], result["saved"], tune.tunings.find(*TINY)) == ({"us": 6}, str(tune.path), {"us": 6})
    assert [row["dropped"] and row["dropped"].split(":")[0] for row in result["configs"][:6]] == [
        "spills", "wrong", "tests/measure/test_search.py", "failed verification",
        "failed verification", None,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"us": 9.9}, "more than noise"),
        ({"us": 5, "fault": "odd"}, "failed verification (numerical stability failed: R=31,C=127"),
    ],
)
def test_noise_and_wrong_answers_are_never_saved(tune, config, reason):
    result = tune(config)
    assert (result["winner"], tune.path.exists()) == (None, False) and reason in result["reason"]


def test_nothing_is_saved_from_a_busy_gpu(tune, scripted_gpu):
    scripted_gpu.busy = True
    assert "busy" in tune({"us": 1})["reason"] and not tune.path.exists()


def test_only_what_the_model_ranks_high_is_timed(tune):
    result = tune(*({"us": 50 - at, "screen": {"predicted_us": 99 - at}} for at in range(45)))
    assert result["winner"]["us"] == 6 and sum(bool(row["time_us"]) for row in result["configs"]) == 16


def test_luck_in_a_heat_does_not_win(tune, scripted_gpu):
    times = iter([5.0, 10.0])
    scripted_gpu.time_us = lambda name, *_: 10.0 if name == "the default" else next(times)
    assert tune({"us": 1})["winner"] is None


def test_a_second_search_is_against_the_default_and_mends_a_damaged_tuning(tune):
    tune.tunings.save(*TINY, {"fault": "launch"})
    with ignoring_tunings():
        assert tune.tunings.find(*TINY) is None
    assert tune.tunings.find(*TINY) == {"fault": "launch"}
    tune.path.write_text("{", encoding="utf-8")
    tune({"us": 5})
    assert json.loads(tune.path.read_text(encoding="utf-8"))["config"] == {"us": 5}


def test_the_compiler_drops_what_cannot_launch():
    gpu = find_gpu("mi300x")
    configs = [tile_config(32, 32, 32, 4, 2), tile_config(32, 32, 32, 32, 2), tile_config(32, 32, 33, 4, 2)]
    faults = screen(Subject("matmul"), {"M": 64, "N": 64, "K": 64}, "fp16", gpu, configs)
    assert [row["dropped"] for row in faults] == [None, "too-many-threads", "compile-error"]


def test_a_tile_whose_schedule_overwrites_lds_that_is_being_read_is_dropped():
    import triton

    tile, shape = tile_config(256, 128, 64, 8, 2, matrix_instr_nonkdim=16), {"M": 1024, "N": 1024, "K": 1024}
    [row] = screen(Subject("matmul"), shape, "fp16", find_gpu("mi300x"), [tile])
    assert row["dropped"] == (None if triton.__version__.startswith("3.9") else "missing-wait")


def test_the_printed_config_is_one_that_triton_takes():
    import triton

    config = {"BLOCK": 64, "num_warps": 8, "num_stages": 2, "waves_per_eu": 2}
    assert eval(as_triton_config(config), {"triton": triton}).all_kwargs().items() >= config.items()


@pytest.mark.gpu
def test_on_the_gpu_a_poor_default_is_beaten_and_later_launches_use_the_winner(monkeypatch, tmp_path):
    from rooflab.backends import record_launches
    from rooflab.kernels import launch, softmax

    monkeypatch.setenv("ROOFLAB_CACHE", str(tmp_path))
    good = {"ROWS": 16, "BLOCK": 128, "num_warps": 4}
    monkeypatch.setattr(launch, "_default", lambda *_: good | {"ROWS": 1})
    monkeypatch.setattr(softmax, "WORKLOAD", replace(softmax.WORKLOAD, search_space=lambda *_: [good]))
    try:
        assert rooflab.tune("softmax", "narrow").rows[0]["winner"] == good
        with record_launches() as launches:
            rooflab.ops.softmax(torch.randn(32768, 128, device="cuda", dtype=torch.bfloat16))
        assert launches[0].config["ROWS"] == 16
    finally:
        tunings._saved.cache_clear()
