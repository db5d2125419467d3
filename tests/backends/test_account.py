"""Work that was not checked never passes, and what the code expects or retries is only named."""

import os
import unittest

import pytest
import torch
import triton
import triton.language as tl

from rooflab.verdict import Entry, decide


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr = 256, PTX: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    if PTX:
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [value], tl.float32, True, 1)
    tl.store(y + at, 2 * value, at < n)


def doubled(x, grid=None, device="cuda", **options):
    y = torch.empty(len(x), device=device)
    double[grid or (triton.cdiv(len(x), 256),)](x, y, len(x), **options)
    return y


def ones(n=512):
    return torch.ones(n, device="cuda")


def said(report, status):
    return " ".join(each["text"] for each in report.account if each["status"] == status)


@pytest.mark.parametrize(
    ("statuses", "outcome"),
    [
        ([], "incomplete"),
        (["named"], "incomplete"),
        (["checked", "named"], "passed"),
        (["checked", "unchecked"], "incomplete"),
        (["checked", "unchecked", "failed"], "failed"),
    ],
)
def test_a_pass_needs_something_checked_and_nothing_unchecked(statuses, outcome):
    assert decide(Entry("launch", status) for status in statuses) == outcome


FAILING = {"compile-error": {"PTX": True}, "too-many-threads": {"num_warps": 32}, "launch-refused": {"device": "cpu"}}


@pytest.mark.parametrize("rule", FAILING)
def test_a_fallback_is_incomplete_although_the_kernel_runs_for_other_calls(emulate, rule):
    def operator(x, **options):
        try:
            return doubled(x, **options)
        except Exception:
            return 2 * x

    def both():
        operator(x := ones(), **FAILING[rule])
        operator(x if rule != "too-many-threads" else ones(300))

    report = emulate(both)
    assert report.outcome == "incomplete" and f"double did not run ({rule}" in said(report, "unchecked")
    assert emulate(both, ignore=rule).passed


@pytest.mark.parametrize("rule", FAILING)
def test_a_retry_is_only_named(command, rules, rule):
    def retries():
        x = ones()
        try:
            doubled(x, **FAILING[rule])
        except Exception:
            doubled(x)

    report = command(retries)
    assert report.passed and rule in said(report, "named") and rule in rules(report, "warning"), report


def test_a_search_of_ones_own_may_end_with_tiles_that_are_too_large(command):
    def search():
        x = ones()
        for warps in (4, 32):
            try:
                doubled(x, num_warps=warps).sum()
            except triton.OutOfResources:
                continue

    assert command(search).passed


def with_raises():
    with pytest.raises(Exception, match="PTX"):
        doubled(ones(), PTX=True)


def with_unittest():
    unittest.TestCase().assertRaises(ValueError, doubled, ones(), device="cpu")


def with_else():
    try:
        doubled(ones(), num_warps=32)
    except triton.OutOfResources:
        pass
    else:
        raise AssertionError


@pytest.mark.parametrize("expecting", [with_raises, with_unittest, with_else])
def test_a_failure_that_the_code_expects_is_only_named(command, expecting):
    report = command(lambda: (doubled(ones(300)), expecting()))
    assert report.passed and "as the code expects" in said(report, "named"), report
    assert command(expecting).outcome == "incomplete"  # No machine code ran.


def test_what_the_caller_of_rooflab_expects_excuses_nothing(emulate):
    with pytest.raises(AssertionError):
        assert emulate(lambda: (doubled(ones()), doubled(ones(), PTX=True))).outcome != "failed"


@pytest.mark.parametrize("grid", [(2.0,), (-1,), (2, -1), (1, 2**31), (torch.tensor(2.0),)])
def test_a_grid_that_tritons_launcher_refuses_fails(command, rules, grid):
    report = command(lambda: doubled(ones(), grid))
    assert report.outcome == "failed" and "launch-refused" in rules(report)


def test_a_host_tensor_is_refused_but_the_callers_count_as_on_the_gpu(command, rules):
    assert rules(command(lambda: doubled(ones(), device="cpu"))) == {"launch-refused"}
    assert rules(command(lambda: doubled(torch.FloatTensor([1.0, 2.0])))) == {"launch-refused"}
    earlier = torch.ones(512)
    assert command(lambda x: (doubled(x), doubled(earlier + ones())), torch.ones(512)).passed


def test_a_kernel_of_which_no_wave_executes_is_incomplete_unless_its_input_is_empty(command):
    @triton.jit
    def other(x):
        tl.store(x, 1.0)

    report = command(lambda: (other[(1,)](ones()), doubled(ones(100), (100 // 256,))))
    assert report.outcome == "incomplete" and "no wave executed" in said(report, "unchecked")
    assert command(lambda: (other[(1,)](ones()), doubled(ones(0)))).passed
    assert command(lambda: doubled(ones(0))).outcome == command(ones).outcome == "incomplete"


def test_kernel_hides_no_other_kernels_error_from_emulate(emulate, rules):
    @triton.jit
    def overrun(x):
        tl.store(x + tl.arange(0, 256), 1.0)

    report = emulate(lambda: (doubled(ones()), overrun[(1,)](ones(100))), kernel="double")
    assert report.outcome == "failed" and rules(report) == {"out-of-bounds"}
    assert len(emulate(lambda: (doubled(ones()), overrun[(1,)](ones())), kernel="double").launches) == 1


def test_the_interpreter_is_incomplete(emulate, monkeypatch):
    def interpreted():
        doubled(x := ones())
        monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")
        triton.jit(double.fn)[(2,)](x, x, 512)

    assert "interpreter" in said(emulate(interpreted), "unchecked")


def helper_and_kernel(folder, factor, helper_only=False, names=None):
    """As two cells of a notebook."""
    cells = [
        f"@triton.jit\ndef scaled(value):\n    return value * {factor}\n",
        "@triton.jit\ndef kernel(x):\n    tl.store(x, scaled(tl.load(x)))\n",
    ]
    names = names or {"triton": triton, "tl": tl, "__name__": "cells"}
    folder.mkdir(exist_ok=True)
    for text in cells[: 1 if helper_only else 2]:
        (path := folder / f"{abs(hash(text))}.py").write_text(text, encoding="utf-8")
        exec(compile(text, str(path), "exec"), names)
    return names


def test_an_edited_helper_is_judged_and_leaves_no_wrong_binary_in_the_cache(emulate, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))

    def result(names, **options):
        x = torch.ones(1)
        report = emulate(lambda: names["kernel"][(1,)](x, **options))
        return x.item(), {place.file for place in report.compiled[0].source_lines}

    names = helper_and_kernel(tmp_path / "ipykernel_1", 2)
    assert result(names)[0] == 2
    helper_and_kernel(tmp_path / "ipykernel_1", 5, helper_only=True, names=names)
    assert result(names)[0] == result(names, num_warps=1)[0] == 5
    value, files = result(helper_and_kernel(tmp_path / "ipykernel_2", 2), num_warps=1)
    assert value == 2 and len(files) == 2 and all("ipykernel_2" in file for file in files)
