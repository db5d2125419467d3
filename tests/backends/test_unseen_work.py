"""Threads, child processes and torch's dispatcher all lead to the same GPU."""

import io
import multiprocessing
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import psutil
import pytest
import torch
import triton
import triton.language as tl

from rooflab.process import memory

SCRIPT = """\
import multiprocessing, os, subprocess, sys, threading, time, torch, triton, triton.language as tl

@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 256), 1.0)

def work(n, holds=True):
    fill[(1,)](torch.empty(n, device="cuda"))
    assert holds

if "child" in sys.argv:
    work(int(sys.argv[-1])) if torch.cuda.is_available() else None
    sys.exit()
"""


@triton.jit
def scale(x, y, factor, N: tl.constexpr = 256):
    tl.store(y + tl.arange(0, N), tl.load(x + tl.arange(0, N)) * factor)


def scaled(x, factor=42.0):
    scale[(1,)](x, y := torch.empty_like(x), factor)
    return y


def work(n, holds=True):
    scaled(torch.ones(n, device="cuda"))
    assert holds


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="mine.py": (tmp_path / name).write_text(SCRIPT + text, encoding="utf-8") and name


def in_thread(*args):
    (thread := threading.Thread(target=work, args=args)).start()
    thread.join()


def test_a_thread_gets_the_gpu(command, rules):
    assert command(in_thread, 256).passed and rules(command(in_thread, 200)) == {"out-of-bounds"}
    assert command(lambda: list(ThreadPoolExecutor(4).map(work, range(256, 264)))).passed


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_threads_own_assertion_decides(emulate):
    assert emulate(in_thread, 256, False).outcome == "failed"


@pytest.mark.parametrize("is_read", [False, True])
def test_a_task_that_raised_fails_unless_the_code_reads_its_end(emulate, is_read):
    def with_executor():
        with ThreadPoolExecutor(2) as pool:
            results = pool.map(work, [256] * 3, [False] * 3)
        if is_read:
            with pytest.raises(AssertionError):
                list(results)

    def with_pool():
        with ThreadPool(1) as pool:
            (task := pool.apply_async(work, (256, False))).wait()
        if is_read:
            with pytest.raises(AssertionError):
                task.get()

    assert {emulate(each).outcome for each in (with_executor, with_pool)} == {"passed" if is_read else "failed"}


@pytest.mark.parametrize(("name", "outcome"), [("right", "passed"), ("wrong", "failed"), ("in_part", "failed")])
def test_a_failure_that_unittest_only_prints_fails(emulate, name, outcome):
    class Tests(unittest.TestCase):
        def right(self):
            with self.subTest():
                work(256)

        def wrong(self):
            work(256, False)

        def in_part(self):
            with self.subTest():
                work(256, False)

    assert emulate(unittest.TextTestRunner(io.StringIO()).run, Tests(name)).outcome == outcome


def test_a_thread_that_is_out_of_reach_is_incomplete(emulate):
    go_on, pool = threading.Event(), ThreadPoolExecutor(1)
    report = emulate(lambda: (work(256), threading.Thread(target=go_on.wait).start()))
    go_on.set()
    assert report.outcome == "incomplete" and "still running" in repr(report)
    pool.submit(print).result()
    report = emulate(lambda: (work(256), pool.submit(work, 200).exception()))
    assert report.outcome == "incomplete" and "started before the call" in repr(report)


def test_children_of_every_kind_get_the_gpu_and_a_script_waits_as_python_does(emulate, script):
    text = """
if __name__ == "__main__":
    subprocess.run([sys.executable, __file__, "child", "201"], env={})
    multiprocessing.get_context("spawn").Process(target=work, args=(202,)).start()
    multiprocessing.get_context("fork").Process(target=work, args=(256, False)).start()
    threading.Timer(0.2, work, (203,)).start()
    os.system(f"PYTHONPATH= {sys.executable} {__file__} child 204")
"""
    report = emulate(script(text))
    lengths = {launch["arguments"]["x"] for launch in report.launches}
    assert lengths == {f"float32[{n}]" for n in (201, 202, 203, 256)}
    account = {(each["status"], each["text"].split()[-1]) for each in report.account if each["kind"] == "process"}
    assert account >= {("failed", "1"), ("unchecked", "GPU")}, report


@pytest.mark.parametrize("is_late", [False, True])
def test_a_fork_cannot_use_the_gpu_after_its_parent(emulate, is_late):
    def script():
        if is_late:
            torch.ones(1, device="cuda")
        (child := multiprocessing.get_context("fork").Process(target=work, args=(256,))).start()
        child.join()

    report = emulate(script)
    assert (report.outcome, "start it with spawn" in repr(report)) == ("failed" if is_late else "passed", is_late)


def test_tests_are_counted_and_xdists_workers_get_the_gpu(emulate, script):
    text = """
import pytest
def test_right(): work(256)
def test_no_launch(): pass
@pytest.mark.skip
@pytest.mark.parametrize("n", range(3))
def test_skipped(n): work(n)
@pytest.mark.xfail
def test_known(): work(200, False)
"""
    report = emulate(script(text, "test_it.py"), "-n1", module="pytest")
    counts = "of 6 tests, 1 passed, 1 passed without a launch, 3 skipped, 1 failed as expected"
    assert report.passed and counts in repr(report), report


def test_a_script_that_drops_pytests_status_still_fails(emulate, script):
    text = (
        "def test_wrong(): work(256, False)\nif __name__ == '__main__':\n    import pytest; pytest.main([__file__])\n"
    )
    assert emulate(script(text)).outcome == "failed"


def test_a_timeout_names_the_kernel_that_was_running(emulate, script):
    text = """
@triton.jit
def spin(x):
    while tl.load(x) >= 0:
        tl.store(x, tl.load(x) % 7 + 1)
spin[(1,)](torch.ones(1, device="cuda", dtype=torch.int32))
"""
    report = emulate(script(text), timeout_s=5, no_limit=True)
    assert report.outcome == "incomplete" and "spin (mine.py:16) was still running" in repr(report), report


@pytest.mark.parametrize(
    ("operator", "key", "call"),
    [
        ("abs", "CUDA", torch.abs),
        ("abs", "CUDA", torch.inference_mode()(lambda x: torch.nn.functional.l1_loss(x, 0 * x, reduction="none"))),
        ("sign", "CUDA", lambda x: torch.autograd.grad(x.requires_grad_().abs(), x, torch.ones_like(x))[0]),
        ("square", "CUDA", torch.square),  # A composite operator.
        ("neg", "AutogradCUDA", lambda x: -x),
    ],
)
def test_a_kernel_registered_for_an_aten_operator_runs_for_the_gpu_alone(emulate, inspect, operator, key, call):
    def overridden():
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("sgn" if operator == "sign" else operator, scaled, key)
            return call(torch.ones(256, device="cuda")), call(torch.ones(256))

    report = emulate(overridden)
    assert report.passed and [abs(each[0].item()) for each in report.result] == [42, 1], report
    assert len(inspect(overridden).launches) == 1
    assert call(torch.ones(256)).abs()[0] == 1


def test_a_registered_kernel_that_only_a_card_would_reach_is_incomplete(emulate):
    def attend():
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_flash_attention_forward", print, "CUDA")
            q = scaled(torch.ones(1, 1, 16, 16, device="cuda"))
            torch.nn.functional.scaled_dot_product_attention(q, q, q)

    assert "aten::_flash_attention_forward did not run" in emulate(attend).account[0]["text"]


def test_free_memory_follows_cgroups_and_ulimit(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    files = {
        "self": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "5000\n",
        "job/memory.current": "3000\n", "job/memory.stat": "anon 2000\ninactive_file 700\n",
    }  # fmt: skip
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    if not hasattr(psutil, "RLIMIT_AS"):
        pytest.skip("needs Linux's limits")
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, _: (self.memory_info().vms + 2**28, -1))
    assert memory.free_memory() == pytest.approx(2**28, rel=0.2)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_memory() == 2700
