"""Real kernels, run as a user runs them."""

import errno
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import rooflab
from rooflab.errors import RooflabError
from rooflab.publish.runner.job import Job, execute, is_current
from rooflab.publish.runner.kernel import kernel_variables
from rooflab.publish.runner.local import run_local
from rooflab.store.runs import read_executed

CHAPTER = (
    'import rooflab\nchapter = rooflab.Chapter("mine", gpu, mode, quick, parameters={"sizes": sizes}, any_gpu=True)'
)
RECORD = 'chapter.record("t", [{"size": s, "quick": quick, "evidence": "compiled"} for s in sizes], key=["size"])'


def text_of(path):
    return Path(path).read_text(encoding="utf-8")


def statuses(report):
    return {job["notebook"]: job["status"] for job in report["jobs"]}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_failures_keep_their_output_and_do_not_stop_the_rest(cli, notebook, tmp_path):
    names = [
        notebook("raises", "print('so', 'far')", "import json; json.loads('{')"),
        notebook("dies", "print('so', 'far')", "import os; os._exit(9)"),
        notebook("mine", f"import sys; assert sys.executable == {sys.executable!r}", CHAPTER, RECORD),
    ]
    done = cli("run", *names, "--gpu", "9070", "-p", "quick", "false", "-p", "sizes", "4,8", "--json")
    assert (done.status, statuses(done.data)) == (1, {"raises": "failed", "dies": "failed", "mine": "ok"})
    raises, dies, _ = done.data["jobs"]
    assert "JSONDecodeError" in raises["reason"] and "the kernel died" in dies["reason"]
    for job in (raises, dies):
        assert "so far" in text_of(job["output"])
        assert str(tmp_path) not in text_of(job["output"]) and os.path.dirname(json.__file__) not in text_of(
            job["output"]
        )
    assert [run["status"] for run in cli("collect", "runs", "--json").data["runs"]] == ["refused", "stored", "refused"]
    assert rooflab.results(notebook="mine")[["gpu", "size", "quick"]].values.tolist() == [
        ["rx9070", 4, False],
        ["rx9070", 8, False],
    ]


def test_a_hung_rerun_is_stopped_and_no_measurement_is_lost(notebook):
    released = Path(__file__).parents[1] / "released" / "executed.ipynb"
    job = Job(Path(notebook("hangs", "import time; time.sleep(600)")).resolve(), "x", Path("a.ipynb").resolve(), {})
    for name in ("a.ipynb", "a.kept.ipynb"):
        Path(name).write_bytes(released.read_bytes().replace(b'"evidence": "compiled"', b'"evidence": "measured"'))
    assert execute(replace(job, timeout_s=2), force=True).reason.startswith("timed out after 2 s")
    assert [read_executed(path).measured for path in Path().glob("a*.kept.ipynb")] == [True, True]


@pytest.mark.parametrize(("number", "machine"), [(28, True), (2, False)])
def test_a_full_disk_in_a_cell_is_the_machines_fault(notebook, number, machine):
    source = Path(notebook("fails", f"raise OSError({number}, 'from the disk')")).resolve()
    ending = execute(Job(source, "x", Path("a.ipynb").resolve(), {}), force=True)
    assert (ending.status, ending.machine) == ("failed", machine)


def test_a_full_disk_is_exit_2_and_leaves_the_last_output_whole(cli, notebook, monkeypatch):
    output = Path("runs/cpu/mine.ipynb")
    output.parent.mkdir(parents=True)
    output.write_text("the last run", encoding="utf-8")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    done = cli("run", notebook("mine", parameters=""))
    assert (done.status, "No space left" in done.err, text_of(output)) == (2, True, "the last run")


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGKILL"])
def test_nothing_outlives_the_command(name, hanging, start, wait_for, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tmp")
    process = start(
        "run", hanging, "--gpu", "mi300x", "-p", "mode", "compile", env=os.environ | {"TMPDIR": str(scratch)}
    )
    wait_for(Path("pid").exists)
    family = [int(text_of("pid")), *(each.pid for each in psutil.Process(int(text_of("pid"))).children())]
    os.killpg(process.pid, getattr(signal, name))
    said = process.communicate()[1]
    assert name != "SIGINT" or (said.splitlines()[-1], process.returncode) == ("rooflab: interrupted", 130)
    wait_for(lambda: all(map(is_gone, family)) and not list(scratch.glob("rooflab-*")))
    with pytest.raises(RooflabError, match="unfinished"):
        read_executed("runs/mi300x/hangs.partial.ipynb")
    assert (len(family), Path("runs/mi300x/hangs.ipynb").exists()) == (2, False)


def test_two_commands_at_once_run_a_chapter_once_and_a_users_notebook_every_time(notebook):
    name = notebook("mine", "print('ran', file=open('count', 'a'), flush=True)")
    job = Job(Path(name).resolve(), "x", Path("out.ipynb").resolve(), {}, "first", reusable=True)
    assert sorted(ending.status for _, ending in run_local([job, job], slots=2)) == ["cached", "ok"]
    assert (text_of("count"), is_current(job)) == ("ran\n", True)
    assert not is_current(replace(job, fingerprint="second")) and not is_current(replace(job, reusable=False))


def test_a_device_has_one_job_at_a_time_while_the_others_work(notebook):
    # mkdir fails if another job holds the device, and nobody ends before all three places are taken.
    name = notebook(
        "holds",
        "import os, time\nplace = os.environ.get('ROOFLAB_DEVICE', 'cpu')\nos.mkdir(f'held-{place}')",
        "os.makedirs(f'seen/{place}', exist_ok=True)\nwhile len(os.listdir('seen')) < 3: time.sleep(0.1)",
        "os.rmdir(f'held-{place}')",
    )
    places = [(0,), (0,), (0, 1), ()]
    jobs = [Job(Path(name).resolve(), "x", Path(f"{n}.ipynb").resolve(), {}, devices=d) for n, d in enumerate(places)]
    assert [outcome.reason for _, outcome in run_local(jobs, slots=1)] == [""] * 4
    assert sorted(os.listdir("seen")) == ["0", "1", "cpu"]


def test_bare_papermill_means_what_the_user_meant(notebook, tmp_path):
    command = [sys.executable, "-m", "papermill", notebook("mine", CHAPTER, RECORD), "out.ipynb", "-k", "python3"]
    variables = os.environ | kernel_variables(tmp_path)
    given = ["-p", "gpu", "9070", "-p", "quick", "false", "-p", "sizes", "[4, 8]", "-p", "mode", "compile"]
    subprocess.run([*command, *given], env=variables, check=True, capture_output=True)
    result = read_executed("out.ipynb")
    assert result.parameters == {"gpu": "rx9070", "mode": "compile", "quick": False, "sizes": [4, 8]}
    assert [(row["size"], row["quick"]) for row in result.rows] == [(4, False), (8, False)]


@pytest.mark.gpu
def test_a_run_on_the_gpu_present_is_measured_and_stamped(notebook):
    timed = 'chapter.record("t", [{"time_us": 1.0, "evidence": "measured"}], key=[])'
    [job] = rooflab.run(notebook("mine", CHAPTER.replace(", any_gpu=True", ""), timed)).jobs
    assert (job["reason"], job["mode"]) == (None, "measure")
    result = read_executed(job["output"])
    assert result.measured and result.gpu == job["gpu"] and result.environment["device"]


def test_a_users_file_does_not_replace_a_standard_module(notebook):
    Path("queue.py").write_text("raise SystemExit('the wrong queue')", encoding="utf-8")
    assert statuses(rooflab.run([notebook("mine", "1 + 1")])) == {"mine": "ok"}
