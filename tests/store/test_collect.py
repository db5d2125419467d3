import errno
import json
import os
from pathlib import Path

import pytest

from rooflab.store import load_results
from rooflab.store.runs import MIME_TYPE

FULL = [{"size": 1, "time_us": 10.0}, {"size": 2, "time_us": 20.0}]
COMPILED = [{"size": 1, "vgprs": 64}]
STORED = Path("data/results/mi300x/demo.json")


def stored_names():
    return sorted(file.relative_to("data/results").as_posix() for file in Path("data/results").glob("*/*"))


def test_measured_compiled_and_partition_runs_are_filed_apart(cli, save):
    runs = [
        save("a.ipynb", FULL),
        save("b.ipynb", COMPILED),
        save("c.ipynb", COMPILED, triton="3.6.0+git1234"),
        save("d.ipynb", FULL, gpu="mi300x-cpx"),
    ]
    assert cli("collect", *runs).status == 0
    assert stored_names() == [
        "mi300x-cpx/demo.json",
        "mi300x/demo.json",
        "mi300x/demo.triton-3.6.0.json",
        "mi300x/demo.triton-3.9.0.json",
    ]
    assert json.loads(STORED.read_bytes()).keys() >= {"format", "notebook", "gpu", "parameters", "environment", "rows"}
    assert cli("collect", runs[0], "--json").data["runs"][0]["status"] == "unchanged"


@pytest.mark.parametrize("where", ["user", "package"])
def test_a_quick_run_never_replaces_a_full_one(cli, save, packaged, where):
    save(STORED if where == "user" else packaged / "mi300x" / "demo.json", FULL)
    done = cli("collect", save("quick.ipynb", FULL[:1], quick=True, date="2027"), "--replace")
    assert (done.status, "a quick run never replaces" in done.out) == (1, True)
    assert [len(run.rows) for run in load_results()] == [2]


def test_a_full_run_replaces_a_quick_one(cli, save):
    save(STORED, FULL[:1], quick=True, date="2027")
    assert cli("collect", save("full.ipynb", FULL)).status == 0
    assert [run.quick for run in load_results()] == [False]


@pytest.mark.parametrize("lesser", [{"sizes": [1]}, {"sizes": [1, 2]}, {"sizes": [1, 2], "date": "2020"}])
def test_a_narrower_or_older_run_needs_replace(cli, save, lesser):
    save(STORED, FULL, sizes=[1, 2])
    run = save("run.ipynb", FULL[:1], **lesser)
    assert (cli("collect", run).status, len(load_results()[0].rows)) == (1, 2)
    assert (cli("collect", run, "--replace").status, len(load_results()[0].rows)) == (0, 1)


def test_a_failed_run_is_refused_and_does_not_stop_the_others(cli, save):
    failed = save("runs/mi355x/demo.ipynb", FULL, gpu="mi355x", failed=True)
    save("runs/mi300x/demo.ipynb", FULL)
    save("runs/mi210/demo.partial.ipynb", FULL, gpu="mi210")
    alone = cli("collect", failed)
    assert (alone.status, "ZeroDivisionError in code cell 1" in alone.err) == (2, True)
    assert cli("collect", "runs").status == 1
    assert stored_names() == ["mi300x/demo.json"]


def test_a_contributed_name_cannot_steer_the_write(cli, save, tmp_path):
    runs = save("a.ipynb", FULL, gpu="../../escaped"), save("b.ipynb", COMPILED, triton="/../../../escaped")
    assert [row["status"] for row in cli("collect", *runs, "--json").data["runs"]] == ["refused", "stored"]
    assert [file.parent for file in tmp_path.rglob("*escaped*")] == [tmp_path / "data" / "results" / "mi300x"]


def test_a_full_disk_leaves_the_stored_result_whole(cli, save, monkeypatch):
    before = save(STORED, FULL).read_bytes()
    run = save("run.ipynb", [row | {"time_us": 5.0} for row in FULL])

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    done = cli("collect", run)
    assert (done.status, "No space left" in done.err) == (2, True)
    assert (STORED.read_bytes(), stored_names()) == (before, ["mi300x/demo.json"])


def test_a_busy_run_needs_replace_and_a_machines_fault_is_never_stored(cli, save):
    busy = save("busy.ipynb", [FULL[0] | {"busy": True}])
    assert (cli("collect", busy).status, cli("collect", busy, "--replace").status) == (1, 0)
    faulty = save("faulty.ipynb", [{"size": 1, "error": "OSError: [Errno 28] No space left on device"}])
    assert (cli("collect", faulty, "--replace").status, stored_names()) == (1, ["mi300x/demo.json"])


def test_replace_mends_a_truncated_result_and_another_projects_file_is_passed_over(cli, save):
    save(STORED, FULL).write_bytes(STORED.read_bytes()[:60])
    save("data/results/exp1/metrics.json", []).write_bytes(b'{"loss": 0.1}')
    assert "--replace" in cli("results").err
    assert cli("collect", save("run.ipynb", FULL), "--replace").status == 0
    done = cli("results")
    assert (done.status, "passed over" in done.err) == (0, True)


@pytest.mark.parametrize("release", [".", "883323c"])
def test_what_a_release_wrote_opens_whole(cli, release):
    released = Path(__file__).parents[1] / "released" / release
    assert cli("collect", released / "result.json", released / "executed.ipynb").status == 0
    stored = {run.notebook: run.as_dict() for run in load_results()}
    result = json.loads((released / "result.json").read_bytes())
    assert stored.pop(result["notebook"]) == result
    cells = json.loads((released / "executed.ipynb").read_bytes())["cells"]
    carried = [output["data"][MIME_TYPE] for cell in cells for output in cell["outputs"]]
    assert [run["rows"] for run in stored.values()] == [[row for part in carried for row in part["rows"]]]
