"""Hopper's wgmma reads a left operand from registers while later instructions run.

Triton 3.6 lets a loop's next step overwrite them too early (https://github.com/triton-lang/triton/issues/9433), which
gives wrong values now and then. Only the machine code shows it.
"""

import re
import subprocess
from pathlib import Path

import pytest
from triton import knobs

from rooflab.backends import compile_launches, watch_launches
from rooflab.kernels import find_workload


def product_loops(cubin):
    """The instructions of each loop that has a wgmma."""
    tool = Path(knobs.nvidia.cuobjdump.path)
    text = subprocess.check_output([tool, "-sass", cubin], env={"PATH": str(tool.parent)}, encoding="utf-8")
    code = {int(at, 16): line for at, line in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?) ?;", text)}
    end = max(at for at, line in code.items() if line == "EXIT")  # Past it lie retries, which jump back too.
    jumps = [(at, jump) for at, line in code.items() if at < end and (jump := re.fullmatch(r"BRA.* 0x(\w+)", line))]
    loops = [[code[each] for each in range(int(jump[1], 16), at, 16)] for at, jump in jumps]
    return [loop for loop in loops if any(line.startswith("HGMMA") for line in loop)]


def early_writes(loop):
    """The instructions that write a register which a wgmma in flight has yet to read."""
    groups, found = [set()], []
    for line in loop * 2:
        if line.startswith("HGMMA"):
            if left := re.match(r"\S+ R\d+, R(\d+)", line):
                groups[-1] |= set(range(int(left[1]), int(left[1]) + 4))
            groups += [set()] * ("gsb0" in line)
        elif line.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(line.split()[-1], 16) :]
        elif (written := re.match(r"\S+ (?:P\w, )?R(\d+)", line)) and int(written[1]) in set().union(*groups):
            found.append(line)
    return found


@pytest.mark.parametrize(("pending", "early"), [(1, ["F2FP R9, R1, R0"]), (0, [])])
def test_the_reader_tells_a_race_from_a_wait(pending, early):
    wait = f"WARPGROUP.DEPBAR.LE gsb0, 0x{pending}"
    products = [f"HGMMA.64x256x16.F32.BF16 R24, R{left}, gdesc[UR4], R24, gsb0" for left in (4, 8)]
    assert early_writes(["F2FP R5, R1, R0", "F2FP R9, R1, R0", products[0], wait, products[1], wait]) == early


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("q8_matmul", "large"),
        ("q8_matmul", "T=200,N=4099,K=14368"),
        ("q8_matmul", "medium"),
        ("flash_attention", "large"),
        ("flash_attention", "gqa"),
        ("flash_attention", "B=1,H=16,S=2001,D=256"),
    ],
)
def test_no_operand_is_overwritten_early(tmp_path, name, size):
    workload, calls = find_workload(name), []

    def launch(**inputs):
        with watch_launches(calls.append):
            workload.launcher(**inputs)
        (tmp_path / "kernel.cubin").write_bytes(calls[0].compile().asm["cubin"])

    compile_launches(launch, gpu="h100-sxm", **workload.inputs(size, "bf16", "meta"))
    loops = product_loops(tmp_path / "kernel.cubin")
    assert loops and not any(map(early_writes, loops))
