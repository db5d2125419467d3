import pytest
import triton

from rooflab.checks.rules import Fault, Finding
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place
from rooflab.launch import Launch, Request
from rooflab.predict.prediction import Prediction
from rooflab.report.launches import finding_blocks, launch_tables
from rooflab.report.ranking import rank, ranking_tables


def launch(kernel, us, calls=1, call=None, block=64, costs=None):
    config = {"BLOCK": block, "num_warps": 4, "num_ctas": 1}
    times = dict.fromkeys(("predicted_us", "predicted_low_us", "predicted_high_us"), us)
    autotune = None if call is None else {"call": call, "configs": 4, "config": config}
    code, request = (
        Kernel(arch="gfx942", place=Place("k.py", 1)),
        Request(kernel, "k.py", 1, config, (1,), "3.9", {}, autotune),
    )
    made = Launch(code, "mi300x", prediction=Prediction(**times), request=request, calls=calls)
    entry = made.with_findings(Finding.of(Fault(rule, None, "", "", ""), code) for rule in costs or ()).entry()
    for finding in entry["findings"]:
        finding["cost_us"] = costs[finding["rule"]]
    return entry


def test_kernels_are_ranked_over_all_calls_with_each_autotuners_best():
    tuned = [launch("tuned", us, 2, call=0, block=block) for block, us in [(32, 900), (64, 30), (128, 40)]]
    ranking = rank(
        [launch("once", 50), *tuned, launch("often", 10, calls=7), launch("often", 5), launch("broken", None)]
    )
    assert [(each["kernel"], each["predicted_us"]) for each in ranking.kernels] == [
        ("often", 75), ("tuned", 60), ("once", 50),
    ]  # fmt: skip
    assert "broken have no prediction" in repr(next(ranking_tables(ranking)))


def test_the_configurations_to_paste_are_each_sizes_winner_and_never_a_wrong_one():
    small = [launch("k", us, call=0, block=block) for block, us in [(32, 10), (64, 12), (128, 40)]]
    large = [launch("k", us, call=1, block=block) for block, us in [(32, 900), (64, 500), (128, 100)]]
    wrong = launch("k", 1, call=1, block=256, costs={"out-of-bounds": None})
    [kernel] = rank([*small, *large, wrong]).kernels
    pasted = [eval(each["config"], {"triton": triton}) for each in kernel["configs"]]
    assert [config.kwargs for config in pasted] == [{"BLOCK": 128}, {"BLOCK": 32}] and kernel["predicted_us"] == 110


def test_configurations_are_not_ranked_if_the_work_of_one_is_a_guess():
    guessed = launch("k", None, call=0, block=128) | {"predicted_notes": ("k.py:7: a loop's count is unknown",)}
    ranking = rank([launch("k", 10, call=0, block=32), launch("k", 20, call=0), guessed])
    assert ranking.kernels == [] and "k.py:7" in repr(next(ranking_tables(ranking)))


def test_findings_are_ordered_by_what_they_cost_in_the_launches_that_would_run():
    entries = [
        launch("few", 100, costs={"spills": 2}),
        launch("tuned", 50, call=0, block=32),
        launch("tuned", 900, call=0, costs={"spills": 800}),
        launch("many", 10, calls=9, costs={"narrow-loads": 1}),
        launch("wrong", 1, costs={"race": None}),
    ]
    blocks = finding_blocks(entries, rank(entries).calls, every=False)
    assert [row["heading"].split()[-1] for row in blocks.rows] == ["wrong", "many", "few", "tuned"]


@pytest.mark.parametrize(("every", "rows"), [(False, 12), (True, 31)])
def test_a_long_table_keeps_the_errors_and_the_slowest(every, rows):
    entries = [*(launch("k", us) for us in range(2, 32)), launch("k", 1, costs={"race": None})]
    [table] = launch_tables(entries, rank(entries), every)
    assert len(table.rows) == rows and [row["predicted_us"] for row in table.rows[-2:]] == [31, 1]
    assert ("And 19 more launches" in repr(table)) != every
