"""Triton makes both assembly and a code object. Each must give the same Kernel, findings and prediction."""

import dataclasses
import re

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from rooflab.backends import compile_launches, emulated
from rooflab.frontends.triton.compiled import Compiled
from rooflab.frontends.triton.sources import Sources
from rooflab.hardware import AMD_TARGETS
from rooflab.isa.code_object import CodeObject
from rooflab.kernels import KERNELS, find_workload

pytestmark = pytest.mark.usefixtures("llvm")
USUAL = ("matmul", "cross_entropy")


@pytest.fixture
def from_code_objects(monkeypatch):
    """Call it, and from then on Triton's front end reads code objects."""
    from_assembly = Compiled.of

    def read(call, binary, arch):
        sources = Sources.of(call.place.file, binary.asm["ttir"])
        [kernel] = CodeObject(binary.asm["hsaco"], arch, sources.innermost, call.place).values()
        return dataclasses.replace(from_assembly(call, binary, arch), kernel=kernel)

    return lambda: monkeypatch.setattr(Compiled, "of", read)


def registers_of(instruction):
    return re.findall(r"\b[sva](?:\d+|\[\d+:\d+\])", instruction.text)


def assert_same(ours, theirs):
    """Text may differ in how it spells labels, constants and the halves of registers."""
    first, second = ours.machine_code, theirs.machine_code
    for kernel in (first, second):
        assert kernel.instructions[kernel.entry].place.line
    described = [
        [
            (each.name, registers_of(each), each.decoded, each.place, each.loop_depth, kernel.successors(index))
            for index, each in enumerate(kernel.instructions)
        ]
        for kernel in (first, second)
    ]
    assert described[0] == described[1]
    for name in ("name", "arch", "entry", "parameters", "metadata", "architecture"):
        assert getattr(first, name) == getattr(second, name)
    rounded = {"next_free_vgpr": -(-max(1, first.descriptor["next_free_vgpr"]) // 8) * 8}
    assert {name: (first.descriptor | rounded).get(name, 0) for name in second.descriptor} == second.descriptor
    assert ours.entry() | {"code_hash": None} == theirs.entry() | {"code_hash": None}


@pytest.mark.parametrize("arch", AMD_TARGETS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.wide] * (name not in USUAL)) for name in KERNELS]
)
def test_the_kernels(name, arch, from_code_objects):
    workload = find_workload(name)
    inputs = workload.inputs("medium", "bf16", "meta")
    assembled = compile_launches(workload.launcher, gpu=arch, **inputs)
    from_code_objects()
    for ours, theirs in zip(assembled, compile_launches(workload.launcher, gpu=arch, **inputs), strict=True):
        assert ours.machine_code is not theirs.machine_code
        assert_same(ours, theirs)


@triton.jit(noinline=True)
def store_bessel(x_ptr, y_ptr):
    tl.store(y_ptr, libdevice.j0(tl.load(x_ptr)))


@triton.jit
def faulty(x_ptr, y_ptr, halves_ptr):
    """It has a call, a table of constants, 16-bit arithmetic, and a store past its tensor's end."""
    offsets = tl.arange(0, 256)
    store_bessel(x_ptr + 3, y_ptr)
    tl.store(halves_ptr + offsets, libdevice.j1(tl.load(x_ptr + offsets)).to(tl.bfloat16))


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_values_and_faults(arch, from_code_objects):
    x, launches, outputs = torch.linspace(0.1, 9, 256), [], []
    for _ in range(2):
        outputs.append((torch.zeros(1), torch.zeros(248, dtype=torch.bfloat16)))
        with emulated(arch, launches.append):
            faulty[(1,)](x, *outputs[-1])
        from_code_objects()
    assert_same(*launches)
    assert [each.rule for each in launches[1].errors] == ["out-of-bounds"]
    assert all(torch.equal(*pair) for pair in zip(*outputs, strict=True))
    torch.testing.assert_close(outputs[1][0], torch.special.bessel_j0(x[3:4]))
    torch.testing.assert_close(outputs[1][1], torch.special.bessel_j1(x[:248]).bfloat16(), atol=1e-3, rtol=0.01)
