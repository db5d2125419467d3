"""`pytest --rooflab-gpu`, and `rooflab emulate -m pytest`, on a suite with one test of each kind."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import rooflab
from rooflab.suite.summary import annotation
from rooflab.suite.time_limit import OutOfTime, TimeLimit

pytest.importorskip("triton")

KERNELS = """
import torch, triton, triton.language as tl

assert torch.cuda.get_device_name() == "AMD Instinct MI300X"

@triton.jit
def copy(x, y, n):
    i = tl.arange(0, 128)
    tl.store(y + i, tl.load(x + i), mask=i < n)

@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def fill(y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), 1.0)

def copied(length, n=None):
    x = torch.ones(length, device="cuda", dtype=torch.float16)
    copy[(1,)](x, y := torch.empty_like(x), n or length)
    return y
"""
SUITE = """
import contextlib, multiprocessing, time, unittest, pytest, torch
from kernels import copied, fill

def test_right(): assert copied(128).sum() == 128
def test_overrun(): assert copied(100).sum() == 100
def test_same_overrun(): copied(100)
def test_right_again(): copied(128)
def test_wrong_too(): assert copied(100).sum() == 0
def test_no_launch(): pass
def test_unwritten(): copied(128, 100).sum().item()
def test_same_unwritten(): test_unwritten()
@pytest.mark.skip
def test_skipped(): copied(100)
@pytest.mark.xfail(strict=True)
def test_known(): copied(100)
def test_skips_late():
    copied(100)
    pytest.skip()
def test_falls_back():
    with contextlib.suppress(Exception):
        torch.empty(2**40, device="cuda").random_()
def test_needs_the_runtime(): torch.cuda.current_blas_handle()
def test_rooflab_trips(monkeypatch):
    monkeypatch.setattr("rooflab.examine.static_faults", lambda *_: ()[0])
    copied(4096)
@pytest.fixture
def overrun(): copied(100)
def test_fixture(overrun): pass
@pytest.fixture(scope="module")
def shared(): copied(100)
def test_shared(shared): pass
def test_shared_again(shared): pass
@pytest.mark.xfail
def test_known_tuner(): fill[(1,)](torch.zeros(128, device="cuda"))
def test_same_tuner(): test_known_tuner()
def test_child():
    (child := multiprocessing.get_context("fork").Process(target=copied, args=(100,))).start()
    child.join()
class TestOld(unittest.TestCase):
    def test_case(self): copied(100)
"""
VERDICTS = {
    **dict.fromkeys(["right", "right_again"], "passed"),
    **dict.fromkeys(["overrun", "same_overrun", "wrong_too", "skips_late", "fixture", "child", "case"], "failed"),
    **dict.fromkeys(["unwritten", "same_unwritten", "shared", "shared_again", "same_tuner"], "failed"),
    "no_launch": "passed without a launch",
    "skipped": "skipped",
    **dict.fromkeys(["known", "known_tuner"], "expected failure"),
    **dict.fromkeys(["falls_back", "needs_the_runtime", "rooflab_trips"], "incomplete"),
}
PYTEST = ["-m", "pytest", "-p", "rooflab.frontends.pytest_plugin"]
PLUGIN = [*PYTEST, "--rooflab-gpu", "mi300x"]
EMULATE = ["-m", "rooflab", "emulate", "--gpu", "mi300x"]


@pytest.fixture
def run(tmp_path):
    """Runs Python in a folder that has this text as test_it.py. `cases` has the JUnit elements, by short name."""

    def run(text, *arguments, typed="", **variables):
        files = {"kernels.py": KERNELS, "test_it.py": text, "pytest.ini": "[pytest]\naddopts = --junitxml=junit.xml\n"}
        for name, content in files.items():
            (tmp_path / name).write_text(content, encoding="utf-8")
        path = [str(Path(rooflab.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "GITHUB_ACTIONS": ""} | variables
        options = {"cwd": tmp_path, "env": environment, "input": typed, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *arguments], **options)
        found = ElementTree.parse(junit).iter("testcase") if (junit := tmp_path / "junit.xml").exists() else ()
        cases = {case.get("name").removeprefix("test_"): case for case in found}
        return SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr, cases=cases)

    return run


def verdicts(cases):
    """Also checks that JUnit shows a failure for just those that did not pass."""
    found = {name: case.find("properties/property[@name='rooflab']").get("value") for name, case in cases.items()}
    red = {name for name, case in cases.items() if case.find("failure") is not None}
    assert red == {name for name, verdict in found.items() if verdict in ("failed", "incomplete")}
    return found


@pytest.mark.parametrize("workers", ["0", pytest.param("2", marks=pytest.mark.wide)])
def test_each_test_has_its_own_verdict(run, tmp_path, workers):
    (tmp_path / "conftest.py").write_text("import kernels", encoding="utf-8")
    done = run(SUITE, *PLUGIN, "-n", workers, GITHUB_ACTIONS="true", GITHUB_WORKSPACE=str(tmp_path.parent))
    assert done.status == 1 and verdicts(done.cases) == VERDICTS, done.out
    overrun, both = (done.cases[name].find("failure") for name in ("overrun", "wrong_too"))
    assert overrun.get("message") == "Failed on the mi300x: out-of-bounds at kernels.py:9"
    assert "reads element 100 of `x`" in overrun.text and "reads element 100" in both.text and "== 0" in both.text
    assert f"\n::error file={tmp_path.name}/kernels.py,line=9,title=out-of-bounds in copy::" in done.out
    assert "of 21 tests, 12 failed, 3 incomplete, 2 passed, 1 passed without a launch, 1 skipped" in done.out
    assert "--json" not in done.out and "narrow-loads" not in done.out and "Not checked: the process" not in done.out


def test_emulate_uses_the_plugin_and_names_each_findings_tests(run):
    done = run(SUITE, *EMULATE, "--json", "--ignore", "uninitialized", "-m", "pytest", "test_it.py")
    assert verdicts(done.cases) == VERDICTS | dict.fromkeys(["unwritten", "same_unwritten"], "passed"), done.err
    findings = [each for launch in json.loads(done.out)["launches"] for each in launch["findings"]]
    named = {
        test.rpartition("::test_")[2] for each in findings if each["severity"] == "error" for test in each["tests"]
    }
    assert named == {name for name, verdict in verdicts(done.cases).items() if verdict == "failed"}


def test_a_fault_outside_the_tests_is_red_in_junit_too(run):
    done = run("from kernels import *\ncopied(100)\ndef test_right(): copied(128)\n", *PLUGIN)
    assert done.status == 1 and "1 failed, 1 passed" in done.out
    assert "out-of-bounds" in done.cases["rooflab"].find("failure").text


def test_emulate_leaves_no_green_junit_file_for_a_run_that_fails(run):
    text = "from kernels import *\ncopied(100)\ndef test_right(): copied(128)\n"
    done = run(text, *EMULATE, "-m", "pytest", "test_it.py")
    assert done.status == 1 and done.cases["rooflab"].find("failure").get("message").startswith("Failed: 1 error")


COMPILED = """
import pytest, torch
from kernels import copied

def broken(graph, inputs): raise ValueError
add = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
fails = torch.compile(lambda x: x + 2, backend=broken)
lookup = torch.compile(lambda table, rows: table[rows], options={"triton.autotune_pointwise": False})

@pytest.mark.parametrize("size", [1, 2, 3])
def test_limit(size):
    with torch._dynamo.config.patch(recompile_limit=1):
        add(copied(128)[:size])
@pytest.mark.parametrize("_", [1, 2])
def test_hidden(_):
    with torch._dynamo.config.patch(suppress_errors=True):
        fails(copied(128))
def test_index(): lookup(copied(128), torch.tensor([1, 128], device="cuda"))
"""


def test_each_test_that_falls_back_to_eager_is_incomplete_and_a_finding_is_on_the_models_line(run, tmp_path):
    done = run(COMPILED, *PLUGIN, GITHUB_ACTIONS="true", GITHUB_WORKSPACE=str(tmp_path))
    eager = dict.fromkeys(["limit[2]", "limit[3]", "hidden[1]", "hidden[2]"], "incomplete")
    assert verdicts(done.cases) == {"limit[1]": "passed", "index": "failed"} | eager, done.out
    assert "\n::error file=test_it.py,line=8,title=out-of-bounds in triton_" in done.out


def test_the_time_limit_ends_a_test_but_not_a_debugger(run):
    text = "import time\ndef test_slow(): time.sleep(600)\ndef test_stops():\n    breakpoint()\n    time.sleep(0.5)\n"
    arguments = ["-m", "pytest", "test_it.py", "--", "--rooflab-timeout=0.25", "--pdb"]
    done = run(text, *EMULATE, *arguments, typed="p 6 * 7\nc\np 7 * 8\nc\n")
    assert verdicts(done.cases) == {"slow": "incomplete", "stops": "passed without a launch"}, done.err
    assert "(Pdb) 42" in done.err and "(Pdb) 56" in done.err and "still running after 0.25 s" in done.out


@pytest.mark.wide
def test_a_script_stops_at_a_breakpoint(run):
    text = "from kernels import *\ny = copied(128)\nbreakpoint()\nprint('went on')\n"
    done = run(text, *EMULATE, "test_it.py", typed="p y.sum().item(), y.is_cuda\nc\n")
    assert done.status == 0 and "(128.0, True)" in done.err and "went on" in done.err


def test_it_loads_nothing_unless_it_is_asked(run):
    text = "import sys\ndef test_it(): assert not {'torch', 'rooflab.frontends.stand_in'} & set(sys.modules)\n"
    done = run(text, *PYTEST)
    assert done.status == 0 and done.cases["it"].find("properties") is None


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--rooflab-gpu=h100-sxm", "not emulated"),
        ("--rooflab-ignore=rase", "race"),
        ("--rooflab-timeout=-1", "timeout"),
    ],
)
def test_a_bad_option_is_a_usage_error(run, option, message):
    done = run("", *PLUGIN, option)
    assert done.status == 4 and message in done.err and "Traceback" not in done.err


def test_the_limit_is_remembered_if_the_test_catches_it():
    limit = TimeLimit(0.01)
    with limit.applied(), pytest.raises(OutOfTime):
        time.sleep(600)
    assert limit.was_reached


def test_users_text_stays_text_in_an_annotation(monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    line = annotation("error", "t[a,b::c]", "a,b.py", 3, "100%\n::warning::x")
    assert line == "::error file=a%2Cb.py,line=3,title=t[a%2Cb%3A%3Ac]::100%25%0A::warning::x"
