"""Hand-overs between programs and between waves, with each part of LLVM's sequences there or missing."""

import re

import pytest
import torch
import triton
import triton.language as tl

from rooflab.frontends.triton import compiled

ARCHS = ["gfx90a", "gfx942", "gfx1100", "gfx1201"]


@pytest.fixture
def take_out(monkeypatch):
    """Removes what matches from the assembly that Triton makes."""
    read = compiled._read
    return lambda pattern: monkeypatch.setattr(
        compiled, "_read", lambda text, *rest: read(re.sub(pattern, "", text), *rest)
    )


@triton.jit
def hand_over(
    data, flag, out, other, STORE: tl.constexpr, SIGNAL: tl.constexpr, WAIT: tl.constexpr, LOAD: tl.constexpr
):
    at = tl.arange(0, 256)
    tl.atomic_add(other + tl.program_id(0), 1)  # Its fences say nothing about what follows.
    if tl.program_id(0) == 0:
        tl.store(data + at, at + 1, cache_modifier=STORE)
        tl.debug_barrier()
        tl.atomic_xchg(flag, 1, sem=SIGNAL)
    else:
        while tl.atomic_add(flag, 0, sem=WAIT) == 0:
            pass
        tl.debug_barrier()
        tl.store(out + at, tl.load(data + at, cache_modifier=LOAD))


def handed_over(emulated_errors, arch, *how):
    tensors = torch.zeros(4, 256, dtype=torch.int32)
    return emulated_errors(hand_over[(2,)], *(each.clone() for each in tensors), *how, arch=arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_release_and_an_acquire_hand_data_over(emulated_errors, arch):
    assert handed_over(emulated_errors, arch, "", "release", "acquire", "") == {}
    assert "the reader does not" in handed_over(emulated_errors, arch, "", "release", "relaxed", "")["race"].message


@pytest.mark.parametrize(
    ("how", "lacking"),
    [
        (("", "relaxed", "acquire", ""), "the writer"),
        (("", "relaxed", "relaxed", ".cv"), "the writer"),
        ((".wt", "relaxed", "relaxed", ""), "the reader"),
        ((".wt", "relaxed", "relaxed", ".cv"), None),
        (("", "release", "relaxed", ".cv"), None),
    ],
)
def test_each_xcd_needs_both_halves(emulated_errors, how, lacking):
    found = handed_over(emulated_errors, "gfx942", *how)
    assert lacking in found["race"].message if lacking else found == {}


@pytest.mark.parametrize(("arch", "pattern"), [("gfx942", r"\tbuffer_wbl2.*"), ("gfx1201", r"\ts_wait_storecnt .*")])
def test_the_instructions_decide_and_not_the_source(emulated_errors, take_out, arch, pattern):
    take_out(pattern)
    assert "the writer" in handed_over(emulated_errors, arch, "", "release", "acquire", "")["race"].message


@triton.jit
def through_memory(x, scratch, out):
    at = tl.arange(0, 256)
    tl.store(scratch + at, tl.load(x + at))
    tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + (at + 128) % 256))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("pattern", "rules"),
    [
        ("nothing", []),
        (r"\t(s_waitcnt_vscnt|s_wait_storecnt) .*", ["race"]),
        (r"\t(buffer_gl0_inv|global_inv).*", ["race"]),
    ],
)
def test_on_rdna_a_barrier_needs_a_wait_and_an_invalidation(findings, take_out, arch, pattern, rules):
    take_out(pattern)
    assert list(findings(through_memory[(1,)], *(torch.zeros(256) for _ in range(3)), arch=arch)) == rules


@triton.jit
def read_then_overwritten(out, WAIT: tl.constexpr):
    """Each of two waves reads its own part of LDS, and after a barrier overwrites the other's."""
    lane = tl.arange(0, 128)
    text: tl.constexpr = (
        "ds_read_b32 $0, $1\n" + WAIT + "s_barrier\nds_write_b32 $2, $1\ns_waitcnt lgkmcnt(0)\ns_barrier"
    )
    total = tl.sum(tl.trans(tl.load(out + lane[:, None] % 16 * 16 + tl.arange(0, 16)[None, :])).to(tl.float16), 1)
    tl.debug_barrier()
    read = tl.inline_asm_elementwise(text, "=&v,v,v", [lane // 64 * 4, 4 - lane // 64 * 4], tl.int32, False, 1)
    tl.store(out + 256 + lane, read * 0 + tl.sum(total).to(tl.int32))


@pytest.mark.parametrize(("wait", "rules"), [("", ["missing-wait"]), ("s_waitcnt lgkmcnt(0)\n", [])])
def test_a_read_of_lds_must_end_before_the_barrier(findings, wait, rules):
    found = findings(
        lambda out: read_then_overwritten[(1,)](out, wait, num_warps=2), torch.zeros(384, dtype=torch.int32)
    )
    assert list(found) == rules and all("may still be reading" in each.message for each in found.values())
