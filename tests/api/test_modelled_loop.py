"""The loop without the card: `trial`, `tune` for a script, advice, and the gate on predicted times."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import rooflab
from rooflab.api import trial_runs
from rooflab.api.modelled_trial import _unknown_queues
from rooflab.api.trial import _append
from rooflab.errors import RooflabError
from rooflab.measure.amounts import code_run
from rooflab.measure.stages import Stage
from rooflab.predict.constants import MODEL_VERSION
from rooflab.store.trials import TrialLog

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = """
import sys
import torch, triton, triton.language as tl

@triton.jit
def double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, {factor} * tl.load(x_ptr + at, at < n), at < n)

x = torch.randn(int(sys.argv[1]), device="cuda", dtype=torch.float16)
y = torch.empty_like(x)
double[lambda meta: ({grid},)](x, y, len(x), BLOCK={block}, num_warps={warps})
{check}
"""
FULL = str(2**24)


def write(
    path,
    block=64,
    warps=4,
    factor=2,
    grid='triton.cdiv(len(x), meta["BLOCK"])',
    check="torch.testing.assert_close(y, 2 * x)",
):
    path.write_text(SCRIPT.format(block=block, warps=warps, factor=factor, grid=grid, check=check), "utf-8")
    return path


def test_a_scripts_trials(tmp_path):
    path = tmp_path / "double.py"

    def trial(**edit):
        return rooflab.trial(write(path, **edit))

    first = rooflab.trial(write(path), FULL, gpu="mi300x", arguments=[1000])
    assert (first.verdict, first.evidence, first.arguments) == ("keep", "modelled", ["1000"])
    assert "skips work" in trial(block=2048, grid='min(triton.cdiv(len(x), meta["BLOCK"]), 4096)').reason
    assert trial(block=2048).speedup > 2 and first.kernels == {"double": 1}
    with pytest.raises(RooflabError, match="have the gpu mi300x, not rx9070xt"):
        rooflab.trial(path, gpu="rx9070xt")


@pytest.mark.wide
def test_a_scripts_check_must_be_real_and_an_older_models_time_is_not_trusted(tmp_path):
    path = tmp_path / "double.py"

    def trial(**edit):
        return rooflab.trial(write(path, **edit))

    assert rooflab.trial(write(path, block=2048), FULL, gpu="mi300x", arguments=[1000]).verdict == "keep"
    unchecked = trial(block=4096, factor=3, check="")
    assert (unchecked.verdict, unchecked.outcome) == ("revert", "incomplete") and "wrong results" in unchecked.reason
    assert "AssertionError" in trial(block=4096, factor=3).reason

    log = tmp_path / "double.trials" / "log.jsonl"
    old = [json.loads(line) | {"model": "1"} for line in log.read_text("utf-8").splitlines()]
    log.write_text("\n".join(json.dumps(each | {"time_us": each["time_us"] and 1e6}) for each in old), "utf-8")
    same = trial(block=2048)
    assert same.reason.startswith("too close to call") and (same.verdict, same.speedup) == ("revert", 1)


@pytest.mark.wide
def test_arithmetic_that_is_wrong_only_at_full_size(tmp_path):
    path = tmp_path / "double.py"
    assert rooflab.trial(write(path), FULL, gpu="mi300x", arguments=[1000]).verdict == "keep"
    wrong = rooflab.trial(write(path, block=2048, factor="tl.where(n > 10**6, 3, 2)"))
    assert (wrong.verdict, wrong.outcome) == ("revert", "failed") and "values at full size failed" in wrong.reason


@pytest.mark.wide
def test_a_size_that_is_too_large_to_emulate_is_counted_to_the_byte(tmp_path):
    path = tmp_path / "double.py"
    first = rooflab.trial(write(path, block=256), str(2**28 + 1), gpu="mi300x", arguments=[1000])
    assert first.verdict == "keep" and "values at full size were not checked" in first.reason
    short = rooflab.trial(write(path, block=2048, grid="max(1, len(x) // 2048)"))
    assert short.verdict == "revert" and "do not read 2 bytes of their tensors" in short.reason


@triton.jit
def negate(x_ptr, y_ptr, BLOCK: tl.constexpr, SCALE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, -SCALE * tl.load(x_ptr + at))


MATMUL = """
import sys
import torch, triton, triton.language as tl

@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, n, parts, IS_LARGE: tl.constexpr):
    at, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    rows, cols = tl.program_id(0) * 64 + at[:, None], tl.program_id(1) * 64 + at[None, :]
    start = (tl.program_id(0) + tl.program_id(1)) % parts * (n // parts)
    for k in range(start, start + n // parts, 64):
        a, b = tl.load(a_ptr + rows * n + k + at[None, :]), tl.load(b_ptr + (k + at[:, None]) * n + cols)
        if IS_LARGE:
            {narrowing}
        total = tl.dot(a, b, total)
    tl.store(c_ptr + rows * n + cols, total)

n = int(sys.argv[1])
a, b = (torch.randn(n, n, device="cuda", dtype=torch.float16) for _ in "ab")
c = torch.empty(n, n, device="cuda")
matmul[(n // 64, n // 64)](a, b, c, n, {parts} if n > 1000 else 1, n > 1000)
torch.testing.assert_close(c, a.float() @ b.float(), atol=1e-2, rtol=1e-2)
"""


@pytest.mark.wide
def test_products_that_are_left_out_or_narrowed_only_at_full_size(tmp_path):
    def trial(parts=1, narrowing="pass"):
        (path := tmp_path / "mm.py").write_text(MATMUL.format(parts=parts, narrowing=narrowing), "utf-8")
        return rooflab.trial(path, "2048", gpu="mi300x", arguments=[128])

    assert trial().verdict == "keep"
    assert "it multiplies 50% of what trial 1 does" in trial(parts=2).reason
    narrowed = trial(narrowing="a, b = a.to(tl.float8e4b8), b.to(tl.float8e4b8)")
    assert narrowed.verdict == "revert" and "fp8" in " ".join(
        code_run(rooflab.inspect(tmp_path / "mm.py", 2048, gpu="mi300x").compiled)
    )


PERSISTENT = """
import sys
import torch, triton, triton.language as tl

@triton.jit
def sums(x_ptr, y_ptr, R, C, BLOCK: tl.constexpr):
    cols, total = tl.arange(0, BLOCK), 0.0
    for row in range(tl.program_id(0), R, tl.num_programs(0)):
        total {assign} tl.sum(tl.load(x_ptr + row * C + cols, cols < C, 0))
        tl.store(y_ptr + row, total)

SIZES = {{"small": {{"R": 5, "C": 16}}, "large": {{"R": 2**16, "C": 2**12 + 16}}}}

def make_inputs(R, C):
    return [torch.rand(R, C, device="cuda")]

def reference(x):
    return x.sum(1)

def {name}(x):
    x, y = x.contiguous(), x.new_empty(len(x))
    sums[(min(len(x), {programs}),)](x, y, *x.shape, triton.next_power_of_2(x.shape[1]))
    return y

if __name__ == "__main__":
    [x] = make_inputs(*map(int, sys.argv[1:]))
    torch.testing.assert_close({name}(x), reference(x))
"""


@pytest.mark.wide
def test_a_loop_that_repeats_only_at_full_size_needs_a_script_to_be_emulated_at_a_larger_size(tmp_path):
    def trial(*arguments, assign="=", programs=2048):
        (path := tmp_path / "sums.py").write_text(
            PERSISTENT.format(assign=assign, programs=programs, name="f"), "utf-8"
        )
        return rooflab.trial(path, "65536 4112", gpu="mi300x", arguments=arguments)

    assert trial(100, 16, programs=64).verdict == "keep"
    unchecked = trial(assign="+=")
    assert unchecked.outcome == "incomplete" and "a second iteration of the loop at sums.py:8" in unchecked.reason
    assert "emulation with `2100 16` failed" in trial(2100, 16, assign="+=").reason
    assert trial(2100, 16).verdict == "keep"


@pytest.mark.wide
def test_a_candidate_is_emulated_at_a_size_where_its_loops_repeat(tmp_path):
    def trial(assign):
        source = PERSISTENT.format(assign=assign, programs=2**15, name="kernel_fn")
        (path := tmp_path / "sums.py").write_text(source.replace('"R": 2**16', '"R": 64'), "utf-8")
        return rooflab.trial(path, "R=65536,C=4112", "fp32", gpu="mi300x")

    assert "shape sweep failed: R=65536,C=16 in fp32:" in trial("+=").reason
    assert trial("=").verdict == "keep"


@pytest.mark.wide
def test_a_candidates_line_that_runs_only_at_full_size_is_emulated_at_a_smaller_one(tmp_path):
    def trial(factor):
        source = PERSISTENT.format(assign="=", programs=2**16, name="kernel_fn").replace('"R": 2**16', '"R": 64')
        late = f"total)\n        if row > 2**15:\n            tl.atomic_add(y_ptr + row, total * {factor})\n"
        (path := tmp_path / "sums.py").write_text(source.replace("total)\n", late), "utf-8")
        return rooflab.trial(path, "R=65536,C=4112", "fp32", gpu="mi300x")

    assert "shape sweep failed: R=65536,C=16 in fp32:" in trial(1).reason
    assert trial(1e-30).verdict == "keep"


@pytest.mark.wide
@pytest.mark.parametrize(("factor", "outcome"), [(1e-30, "passed"), (1, "failed")])
def test_verify_emulates_a_branch_that_needs_two_long_axes(tmp_path, factor, outcome):
    source = PERSISTENT.format(assign="=", programs=2**16, name="kernel_fn")
    late = f"total)\n        if (row > 100) & (C > 100):\n            tl.atomic_add(y_ptr + row, total * {factor})\n"
    (path := tmp_path / "sums.py").write_text(source.replace("total)\n", late), "utf-8")
    assert rooflab.verify(path, dtype="fp32", gpu="mi300x").outcome == outcome


@pytest.mark.wide
def test_a_saving_that_a_loose_check_allows_is_named_and_needs_its_emulation_to_end(tmp_path, monkeypatch):
    path, check = tmp_path / "double.py", "torch.testing.assert_close(y[:2048], 2 * x[:2048])"
    assert rooflab.trial(write(path, check=check), str(2**23 + 1), gpu="mi300x", arguments=[4097]).verdict == "keep"
    write(path, block=2048, grid="len(x) // 2100", check=check)
    stage_of, timed_out = trial_runs.stage_of, Stage(trial_runs.VALUES, "not run", "still running (see --timeout)")
    with monkeypatch.context() as patch:
        patch.setattr(
            trial_runs, "stage_of", lambda name, run: timed_out if name == timed_out.name else stage_of(name, run)
        )
        assert rooflab.trial(path).outcome == "incomplete"
    short = rooflab.trial(path)
    assert short.verdict == "keep" and "do not write 417,794 bytes of their tensors: make sure" in short.reason


@pytest.mark.wide
def test_a_check_notices_wrong_results_that_a_second_launch_copies(tmp_path):
    check = "z = torch.empty_like(x)\ndouble[(1,)](y, z, len(x), BLOCK=64)\ntorch.testing.assert_close(z, x)"
    path = write(tmp_path / "double.py", factor=1, check=check)
    assert rooflab.trial(path, gpu="mi300x", arguments=[64]).verdict == "keep"


LONG_ROWS = """
import sys
import torch, triton, triton.language as tl

@triton.jit
def sums(x_ptr, y_ptr, C):
    total = tl.zeros((64,), tl.{dtype})
    for start in range(0, C, 64):
        total += tl.load(x_ptr + tl.program_id(0).to(tl.int64) * C + start + tl.arange(0, 64))
    tl.store(y_ptr + tl.program_id(0), tl.sum(total.to(tl.float32)))

x = torch.rand(*map(int, sys.argv[1:]), device="cuda", dtype=torch.float16)
y = torch.empty(len(x), device="cuda")
sums[(len(x),)](x, y, x.shape[1], num_warps=1)
torch.testing.assert_close(y, x.float().sum(1), atol=0, rtol=1e-2)
"""


@pytest.mark.wide
def test_a_narrow_sum_must_be_emulated_at_its_full_length(tmp_path):
    def trial(dtype, *arguments):
        (path := tmp_path / "sums.py").write_text(LONG_ROWS.format(dtype=dtype), "utf-8")
        return rooflab.trial(path, f"1024 {2**20}", gpu="mi300x", arguments=arguments)

    short = trial("float16", 2, 1024)
    assert short.outcome == "incomplete" and "step 16,384 of a sum in 16 bits or fewer at sums.py:9" in short.reason
    assert "AssertionError" in trial("float16", 2, 2**20).reason
    assert trial("float32", 2, 1024).verdict == "keep"


ARGMAX = """
import torch, triton, triton.language as tl

@triton.jit
def argmax(x_ptr, y_ptr, C, BLOCK: tl.constexpr):
    best, where = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, C, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * C + cols, cols < C, -float("inf"))
        where, best = tl.where(x {beats} best, cols, where), tl.maximum(x, best)
    tl.store(y_ptr + tl.program_id(0), tl.min(tl.where(best == tl.max(best), where, C)))

SIZES = {{"small": {{"R": 2, "C": 100}}, "large": {{"R": 4, "C": 1000}}}}

def make_inputs(R, C):
    return [torch.randn(R, C, device="cuda")]

def reference(x):
    return x.argmax(1)

def kernel_fn(x):
    y = x.new_empty(len(x), dtype=torch.int64)
    argmax[(len(x),)](x.contiguous(), y, x.shape[1], 256)
    return y
"""


@pytest.mark.wide
def test_a_candidates_loops_repeat_on_the_inputs_of_the_stability_stage(tmp_path):
    def trial(beats):
        (path := tmp_path / "argmax.py").write_text(ARGMAX.format(beats=beats), "utf-8")
        return rooflab.trial(path, dtype="fp32", gpu="mi300x")

    assert "numerical stability failed" in trial(">=").reason
    assert not rooflab.verify(tmp_path / "argmax.py", dtype="fp32", gpu="mi300x").passed
    assert trial(">").verdict == "keep"


HISTOGRAM = """
import sys
import torch, triton, triton.language as tl

@triton.jit
def count(x_ptr, bins_ptr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int32)
    tl.atomic_add({update}, sem="relaxed")

x = (16 * torch.rand(int(sys.argv[1]), device="cuda")).floor()
bins = x.new_zeros(16, dtype=torch.int32)
count[(len(x) // 1024,)](x, bins, 1024)
assert torch.equal(bins, (x[:, None] == torch.arange(16, device="cuda")).sum(0).int())
"""
EACH, TOGETHER = "bins_ptr + x, 1", "bins_ptr + tl.arange(0, 16), tl.histogram(x, 16)"


@pytest.mark.wide
@pytest.mark.parametrize(("first", "edit", "verdict"), [(EACH, TOGETHER, "keep"), (TOGETHER, EACH, "revert")])
def test_atomics_at_unknown_addresses_queue_at_their_bins(tmp_path, first, edit, verdict):
    def trial(update):
        (path := tmp_path / "count.py").write_text(HISTOGRAM.format(update=update), "utf-8")
        return rooflab.trial(path, str(2**20), gpu="mi300x", arguments=[2048])

    assert trial(first).verdict == "keep"
    edited = trial(edit)
    assert edited.verdict == verdict and edited.outcome != "incomplete"


@pytest.mark.parametrize(
    ("new", "old", "wins", "decided"),
    [
        (900, 10, True, False),
        (10, 900, False, False),
        (900, 10, False, True),
        (10, 900, True, True),
        (9, 9, True, True),
    ],
)
def test_the_version_with_more_atomics_at_unknown_addresses_cannot_win(new, old, wins, decided):
    best = SimpleNamespace(work={"unknown_atomics": old}, trial=1)
    assert (_unknown_queues({"unknown_atomics": new}, best, wins) is None) == decided


def test_an_axis_of_the_grid_is_covered_only_where_it_has_two_programs():
    def launch(splits):
        x = torch.empty(64, device="cuda")
        negate[1, splits](x, torch.empty_like(x), 64, 1)

    one, two = (code_run(rooflab.inspect(launch, splits, gpu="mi300x").compiled) for splits in (1, 2))
    assert two.keys() - one.keys() == {"a second workgroup on axis 1 of negate's grid"}


def test_a_shuffle_and_one_atomic_a_wave_has_a_predicted_time(tmp_path, hip_compiler):
    tree = (EXAMPLES / "reduce" / "1_tree.hip").read_text("utf-8")
    shuffles = """float mine = i < count ? x[i] : 0;
  for (int half = 32; half; half /= 2) mine += __shfl_down(mine, half);
  if (threadIdx.x % 64 == 0) atomicAdd(total, mine);
"""
    start, end = tree.index("parts[threadIdx.x] = "), tree.index("}\n\nvoid sum")
    (tmp_path / "sum.hip").write_text(tree[:start] + shuffles + tree[end:], "utf-8")
    shutil.copy(EXAMPLES / "reduce" / "check.h", tmp_path)
    [launch] = rooflab.inspect(tmp_path / "sum.hip", 2**19, gpu="mi300x").launches
    assert launch["predicted_us"] and not launch["unchecked"]


def test_measured_and_modelled_trials_never_share_a_log(tmp_path):
    (tmp_path / "double.trials").mkdir()
    line = {"trial": 1, "verdict": "keep", "reason": "", "gpu": "mi300x", "time_us": 5.0}
    (tmp_path / "double.trials" / "log.jsonl").write_text(json.dumps(line), "utf-8")
    with pytest.raises(RooflabError, match="has measured trials, and this one is modelled"):
        rooflab.trial(write(tmp_path / "double.py"), gpu="mi300x")


@pytest.mark.wide
def test_a_candidates_trials(tmp_path):
    verdicts = []
    for name in ("1_starter", "2_several_rows", "3_no_op", "4_wrong"):
        shutil.copy(EXAMPLES / "softmax" / f"{name}.py", tmp_path / "kernel.py")
        verdicts.append(rooflab.trial(tmp_path / "kernel.py", "narrow", gpu="gfx90a").verdict)
    assert verdicts == ["keep", "keep", "revert", "revert"]


@pytest.mark.gpu
@pytest.mark.wide
def test_a_modelled_log_is_replayed_on_a_card(tmp_path):
    for name in ("1_starter", "2_several_rows"):
        shutil.copy(EXAMPLES / "softmax" / f"{name}.py", tmp_path / "kernel.py")
        rooflab.trial(tmp_path / "kernel.py", "narrow", gpu="gfx1200")
    before = (tmp_path / "kernel.trials" / "log.jsonl").read_bytes()
    report = rooflab.trial(tmp_path / "kernel.py", replay=True)
    assert report.ok and [row["trial"] for row in report.rows if row["time_us"]] == [1, 2]
    assert (tmp_path / "kernel.trials" / "log.jsonl").read_bytes() == before


@pytest.mark.gpu
def test_a_scripts_log_is_replayed_on_a_card(tmp_path, monkeypatch):
    monkeypatch.setattr("rooflab.measure.whole_programs._RUNS", 1)  # Each run starts a process and imports torch.
    log, path = TrialLog(tmp_path / "double.trials"), tmp_path / "double.py"
    row = {"gpu": "mi300x", "evidence": "modelled", "size": FULL, "kernels": {"double": 1}, "time_us": 1.0}
    with log.locked():
        for edit in ({"block": 64}, {"block": 2048}, {"factor": 3}):
            _append(log, write(path, **edit).read_bytes(), "", row | {"verdict": "keep", "reason": ""})
    slow, fast, wrong = rooflab.trial(path, replay=True).rows
    assert (slow["measured"], fast["measured"]) == ("keep", "keep") and fast["time_us"] < slow["time_us"]
    assert "double.py:" in wrong["reason"] and "AssertionError" in wrong["reason"]


@pytest.mark.wide
def test_tune_takes_a_script_and_names_what_it_drops(tmp_path):
    path = write(tmp_path / "double.py", block=256, grid="triton.cdiv(len(x), 256)")
    path.write_text('TILES = {"BLOCK": [128, 256]}' + path.read_text("utf-8"), "utf-8")
    report = rooflab.tune(path, FULL, gpu="mi300x", arguments=[1000])
    [row] = report.rows
    assert (row["winner"]["BLOCK"], row["winner"]["num_warps"]) == (256, 1)
    assert "Dropped 10 of 20: skips work.\n    waves_per_eu=0 BLOCK=128 num_warps=1" in repr(report)


def test_a_slow_launch_gets_an_option_with_its_real_gain(tmp_path):
    starter = EXAMPLES / "softmax" / "1_starter.py"
    [slow] = rooflab.inspect(starter, size="narrow", gpu="mi300x").launches
    [advice] = [each for each in slow["findings"] if each["rule"] == "slow-launch"]
    assert "num_warps=1" in advice["fix"]
    (tmp_path / "fixed.py").write_text(starter.read_text("utf-8").replace("num_warps=4", "num_warps=1"), "utf-8")
    [fixed] = rooflab.inspect(tmp_path / "fixed.py", size="narrow", gpu="mi300x").launches
    assert advice["cost_us"] == pytest.approx(slow["predicted_us"] - fixed["predicted_us"])


def test_a_larger_tile_is_tried_where_the_grid_follows_it():
    def launch(block):
        x = torch.empty(2**26, device="cuda")
        negate[lambda meta: (len(x) // meta["BLOCK"],)](x, torch.empty_like(x), block, 1024, num_warps=1)

    [slow], [fixed] = (rooflab.inspect(launch, block, gpu="mi300x").launches for block in (16, 256))
    [advice] = [each for each in slow["findings"] if each["rule"] == "slow-launch"]
    assert advice["fix"].startswith("launch it with BLOCK=256,")
    assert advice["cost_us"] == pytest.approx(slow["predicted_us"] - fixed["predicted_us"])


def test_compare_and_the_gate_fail_a_slowdown_within_one_version_of_the_model(tmp_path):
    slow, fast = (rooflab.inspect(write(tmp_path / "double.py", block), FULL, gpu="mi300x") for block in (64, 2048))
    files = {"slow": slow.data, "fast": fast.data, "older": fast.data | {"time_model": MODEL_VERSION - 1}}
    for name, data in files.items():
        (tmp_path / name).write_text(json.dumps(data), "utf-8")
    worse = rooflab.compare(tmp_path / "fast", tmp_path / "slow")
    assert worse.predicted[0]["verdict"] == "slower" and repr(worse).startswith("One call, best configuration")
    assert rooflab.compare(tmp_path / "older", tmp_path / "slow").predicted is None
    gates = [
        rooflab.inspect(write(tmp_path / "double.py"), FULL, gpu="mi300x", baseline=tmp_path / name)
        for name in ("fast", "older")
    ]
    assert [each.outcome for each in gates] == ["failed", "passed"]
