import functools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rooflab.errors import RooflabError
from rooflab.process import Child, Copies, Died, in_child, in_children


def job(code):
    """A job that a child can unpickle without importing this file."""
    body = "import os, time, ctypes; from rooflab.errors import *; from rooflab.process import *\n" + code
    return functools.partial(map, exec, [body], [{}])


def test_what_a_job_yields_comes_back_and_what_it_prints_does_not(capfd):
    with Child() as child:
        assert list(child.run(functools.partial(iter, [1, {"a": 2}]))) == [1, {"a": 2}]
        list(child.run(job("os.write(1, b'noise\\n'); assert os.read(0, 1) == b''")))
    out, err = capfd.readouterr()
    assert (out, err) == ("", "noise\n")


def test_each_death_names_its_step_and_spares_the_other_jobs():
    jobs = [
        job("step('one'); ctypes.string_at(0)"),
        job("step('two'); os._exit(0)"),
        job("step('three'); {}['key']"),
        job("raise RooflabError('as typed')"),
        functools.partial(iter, ["fine"]),
    ]
    crashed, exited, raised, refused, fine = in_children(jobs, 2)
    assert str(crashed).startswith("one: the process crashed (Segmentation fault)")
    assert str(exited) == "two: the process exited with status 0"
    assert (str(raised), raised.fatal) == ("three: KeyError: 'key'", False)
    assert isinstance(refused, RooflabError) and str(refused) == "as typed"
    assert fine == ["fine"]


def test_a_hang_is_stopped(tmp_path):
    record = tmp_path / "pid"
    hanging = job(f"open({str(record)!r}, 'w').write(str(os.getpid())); step('waiting'); time.sleep(600)")
    with pytest.raises(Died, match=r"waiting: hung, and was stopped after 0\.2 s"):
        list(in_child(hanging, timeout_s=0.2))
    assert not psutil.pid_exists(int(record.read_text(encoding="utf-8")))


def test_a_users_module_in_the_working_folder_hides_nothing(tmp_path, monkeypatch):
    for name in ("queue", "psutil"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(os.getcwd())
    assert list(in_child(functools.partial(iter, [1]))) == [1]


# The grandchild is in a session of its own, as a Jupyter kernel is; the child then blocks without releasing the GIL.
STUCK = """
import subprocess, sys
grandchild = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'], start_new_session=True)
send((os.getpid(), grandchild.pid))
ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.parametrize(("kill", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGHUP)])
def test_nothing_outlives_the_parent(kill, number):
    stuck = f"functools.partial(map, exec, *{job(STUCK).args[1:]})"
    code = f"from rooflab.process import *; import functools\nfor ids in in_child({stuck}): print(*ids)"
    command = [sys.executable, "-u", "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as parent:
        family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        kill(parent.pid, number)
    for _ in range(100):
        _, alive = psutil.wait_procs(family, timeout=0.2)
        if not (alive := [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]):
            break
    assert len(family) == 2 and not alive


@pytest.mark.parametrize(("first", "inherited"), [("pass", True), ("del os.fork", False)])
def test_a_copy_starts_with_what_was_imported_where_the_system_can_fork(first, inherited):
    code = f"""{first}
import colorsys, functools
with Child(copy=True) as one, Child(copy=True) as two:
    send(list(one.run(functools.partial(map, eval, ["'colorsys' in __import__('sys').modules"]))))
    try:
        list(two.run(functools.partial(map, os._exit, [3])))
    except Died as error:
        send(str(error))
"""
    assert list(in_child(job(code))) == [[inherited], "starting: the process exited with status 3", None]


def test_copies_hand_on_results_in_order_and_a_crash_hides_none():
    results = []
    with Copies() as copies:
        for work in (lambda: time.sleep(0.2) or "slow", lambda: os._exit(3), None, lambda: 1 // 0, os.getpid):
            copies.submit(work, results.append)
    assert [type(each) for each in results] == [str, Died, type(None), ZeroDivisionError, int]
    assert str(results[1]) == "status 3" and results[4] != os.getpid()


def test_copies_end_with_an_exception_and_need_no_fork(monkeypatch):
    before, results = psutil.Process().children(), []
    with pytest.raises(KeyError), Copies() as copies:
        copies.submit(lambda: time.sleep(600), results.append)
        raise KeyError
    assert psutil.Process().children() == before
    monkeypatch.delattr(os, "fork")
    with Copies() as copies:
        copies.submit(os.getpid, results.append)
    assert results == [os.getpid()]
