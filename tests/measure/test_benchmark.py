import os
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rooflab
from rooflab.kernels import find_workload
from rooflab.measure.benchmark import baselines_of, bench_size
from rooflab.measure.trace import TorchCompiled, trace_of
from rooflab.report.benches import bench_notes

SHAPE = {"R": 256, "C": 512}
FLOOR_US = 2 * 256 * 512 * 2 / 5300e3  # Its bytes at the MI300X's 5,300 GB/s.


def softmax_with(**baselines):
    launcher = lambda x: x.double().softmax(-1).to(x.dtype)  # noqa: E731
    return replace(find_workload("softmax"), launcher=launcher, baselines=baselines, compilable=None)


def test_the_fastest_baseline_is_named_and_each_is_kept(candidate, scripted_gpu, cli):
    scripted_gpu.time_us = lambda name, *_: {"the kernel": 10.0, "eager": 30.0, "torch.compile": 15.0}[name]
    result = cli("bench", candidate(softmax="return right(x)"), "--size", "small", "--size", "r=3,c=5", "--json")
    small, other = result.data["rows"]
    expected = {
        "kernel": "softmax", "gpu": "mi300x", "evidence": "measured", "size": "small", "dtype": "bf16", "time_us": 10,
        "baseline": "torch.compile", "baseline_us": 15, "speedup": 1.5, "verdict": "faster", "bound": "memory",
        "gb_s": pytest.approx(52.4288), "tflops": pytest.approx(0.065536), "pct_roof": pytest.approx(10 * FLOOR_US),
        "baselines_us": {"eager": 30, "torch.compile": 15},
    }  # fmt: skip
    assert (result.status, {key: small[key] for key in expected}, other["size"]) == (0, expected, "R=3,C=5")
    assert [row["speedup"] for row in result.data["baselines"]] == [3, 1.5, 3, 1.5]


def test_baselines_that_fail_or_are_wrong_are_listed_and_never_win(scripted_gpu):
    scripted_gpu.time_us = lambda name, *_: {"the kernel": 10.0, "fine": 9.0}.get(name, 1.0)
    workload = softmax_with(fine=lambda x: x.softmax(-1), wrong=lambda x: x.softmax(0) * 2, broken=lambda x: x.view(7))
    row = bench_size(workload, "small", SHAPE, "bf16", scripted_gpu.device).row
    assert (row["baseline"], row["verdict"], list(row["left_out"])) == ("fine", "slower", ["wrong", "broken"])
    assert "The baseline wrong is left out: wrong: " in bench_notes([row])[0]


@pytest.mark.parametrize(("cache", "status"), [("cold", 1), ("warm", 0)])
def test_a_result_above_the_peak_is_an_error_unless_cache_warm(candidate, scripted_gpu, cli, cache, status):
    scripted_gpu.time_us, scripted_gpu.cache = lambda *_: FLOOR_US / 2, cache
    result = cli("bench", candidate(softmax="return right(x)"), "--size", "small")
    assert result.status == status
    assert ("200% of the memory peak is impossible" if status else "Cache-warm") in result.out


def test_a_kernel_that_fails_a_stage_or_the_size_itself_is_not_timed(candidate, scripted_gpu, cli):
    failed = cli("bench", candidate(softmax="return x * 0"), "--json")
    assert (failed.status, failed.data["rows"]) == (1, []) and failed.data["stopped"].startswith("smoke failed")
    wrong = cli("bench", candidate(softmax="return right(x) * (len(x) != 7)"), "--size", "R=7,C=8", "--json")
    [row] = wrong.data["rows"]
    assert (wrong.status, row["time_us"]) == (1, None) and row["problem"].startswith("wrong: 56 of 56")


def test_a_size_that_does_not_fit_is_not_run(scripted_gpu):
    row = bench_size(softmax_with(), "huge", {"R": 10**12, "C": 10**12}, "bf16", scripted_gpu.device).row
    assert (row["time_us"], row["problem"]) == (None, "not run: out of memory")


def test_the_baselines_own_code_cannot_beat_it(candidate, scripted_gpu):
    scripted_gpu.time_us = lambda name, *_: {"the kernel": 10.0, "eager": 11.0, "torch.compile": 12.0}[name]
    [row] = rooflab.bench(candidate(softmax="return torch.softmax(x, -1)"), "small").rows
    assert (row["baseline"], row["verdict"]) == ("eager", "same")


def test_one_call_on_two_of_torchs_backends_is_not_the_same_code(scripted_gpu):
    def on(backend):
        def attend(x):
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(x, x, x)

        return trace_of(attend, {"x": torch.ones(1, 1, 4, 8)})

    assert on(SDPBackend.MATH).same_as(on(SDPBackend.MATH))
    assert not on(SDPBackend.MATH).same_as(on(SDPBackend.FLASH_ATTENTION))


@pytest.mark.parametrize(("setting", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_tf32_is_seen_whichever_way_it_was_turned_on(scripted_gpu, setting, value):
    inputs = {"x": torch.ones(4, 4)}
    before = trace_of(lambda x: x @ x, inputs)
    assert not before.uses_tf32
    setattr(torch.backends.cuda.matmul, setting, value)
    try:
        after = trace_of(lambda x: x @ x, inputs)
        assert after.uses_tf32 and not after.same_as(before)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_code_is_the_same_whatever_its_views_and_differs_by_a_copy(scripted_gpu):
    inputs = {"x": torch.ones(4, 4)}

    def same_code(left, right, inputs):
        return trace_of(left, inputs).same_as(trace_of(right, inputs))

    assert same_code(lambda x: x.exp(), lambda x: x.contiguous().view(x.shape).exp(), inputs)
    assert not same_code(lambda x: x.exp(), lambda x: x.clone().exp(), inputs)
    assert not same_code(lambda x: x.exp(), lambda x: x.exp().mul_(1), inputs)
    assert not same_code(lambda x: x, lambda x: x, inputs)
    sin, cos = (torch.compile(function, backend="eager", fullgraph=True) for function in (torch.sin, torch.cos))
    assert not any(same_code(lambda x: sin(x.exp()), lambda x: cos(x.exp()), inputs) for _ in range(2))


def test_a_baseline_may_round_more_but_not_be_another_operation(scripted_gpu):
    def coarse(x):
        return x.softmax(-1) * (1.1 if x.dtype == torch.bfloat16 else 1)

    scripted_gpu.time_us = lambda *_: 10.0
    workload = softmax_with(coarse=coarse, scaled=lambda x: x.softmax(-1) * 1.05)
    row = bench_size(workload, "small", SHAPE, "bf16", scripted_gpu.device).row
    assert (list(row["baselines_us"]), list(row["left_out"])) == (["coarse"], ["scaled"])


def test_what_was_not_verified_in_full_or_was_timed_on_a_busy_gpu_is_incomplete(candidate, scripted_gpu):
    scripted_gpu.time_us = lambda *_: 10.0
    path = candidate(softmax="if x.shape[1] == 131:\n    raise torch.OutOfMemoryError()\nreturn right(x)")
    report = rooflab.bench(path, "small")
    assert (report.outcome, report.rows[0]["time_us"]) == ("incomplete", 10)
    scripted_gpu.busy = True
    assert rooflab.bench(candidate(softmax="return right(x)"), "small").outcome == "incomplete"


def test_a_short_time_is_shown_with_the_cost_of_a_graph_node(scripted_gpu):
    def notes(us):
        scripted_gpu.time_us = lambda *_: us
        return bench_notes([bench_size(softmax_with(), "small", SHAPE, "bf16", scripted_gpu.device).row])

    assert "Each kernel in a graph costs 0.5 µs" in notes(2.0)[0] and notes(20.0) == []


def test_an_own_operations_roof_follows_what_it_runs_and_not_its_comments(candidate, scripted_gpu):
    text = "import torch\nFLOPS = 1e8\ndef make_inputs(): return torch.randn(8, 8).half()\ndef reference(x): return "
    scripted_gpu.time_us = lambda *_: 10.0
    shares = [
        rooflab.bench(candidate(f"{text}{body}\nkernel_fn = reference")).rows[0]["pct_roof"]
        for body in ("x.sin()  # feeds a matmul(x, w)", "x @ x")
    ]
    assert shares == [pytest.approx(1000 / 163.4, 1e-3), pytest.approx(1000 / 1307.4, 1e-3)]


def test_torch_compile_gets_a_static_graph_for_more_sizes_than_its_recompile_limit(monkeypatch):
    shapes, real = [], torch.compile

    def backend(graph, inputs, **_):
        shapes.append(inputs[0].shape)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **settings: real(function, backend=backend, **settings))
    for width in range(2, 14):
        TorchCompiled(lambda x: x.exp())(x=torch.ones(width))
    assert shapes == [(width,) for width in range(2, 14)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("command", ["bench", "tune", "trial"])
def test_with_no_gpu_nothing_is_timed(candidate, cli, command):
    path = candidate(softmax="return right(x)")
    result = cli(command, path)
    assert result.status == 2 and f"{command} needs a GPU" in result.err
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.gpu
def test_on_the_gpu_both_baselines_run_and_the_time_is_under_the_roof():
    report = rooflab.bench("rmsnorm")
    [row] = report.rows
    assert report.ok and list(row["baselines_us"]) == ["eager", "torch.compile"]
    assert row["timer"] == "graph" and row["low_us"] <= row["time_us"] <= row["high_us"]


@pytest.mark.parametrize(("given", "used"), [(None, "1"), ("0", "0")])
def test_radeons_get_their_attention_baseline_unless_the_user_says_no(monkeypatch, given, used):
    name = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    monkeypatch.setenv(name, given or "")
    if given is None:
        monkeypatch.delenv(name)
    baselines_of(find_workload("flash_attention"))
    assert os.environ[name] == used
