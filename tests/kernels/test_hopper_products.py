"""Hopper's products run while later instructions do. Its machine code shows whether that is safe, and not undone."""

import re
import subprocess
from pathlib import Path

import pytest


def product_loops(tmp_path, launches):
    """The instructions of each innermost loop with products in it, over all of a launcher's kernels."""
    from triton import knobs

    loops = []
    tool, cubin = Path(knobs.nvidia.cuobjdump.path), tmp_path / "kernel.cubin"
    for stages in launches:
        cubin.write_bytes(stages["cubin"])
        text = subprocess.check_output([tool, "-sass", cubin], env={"PATH": str(tool.parent)}, encoding="utf-8")
        code = {int(at, 16): line for at, line in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?) ?;", text)}
        end = max(at for at, line in code.items() if line == "EXIT")  # Past it lie retries, which jump back too.
        for at, line in code.items():
            if at < end and (jump := re.fullmatch(r"BRA.* 0x(\w+)", line)):
                loop = [code[each] for each in range(int(jump[1], 16), at, 16)]
                loops += [loop] * any(each.startswith("HGMMA") for each in loop)
    assert loops
    return loops


def early_writes(loop):
    """The instructions that write a register which a product in flight has yet to read."""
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


def full_waits_between_products(loop):
    products = [at for at, line in enumerate(loop) if line.startswith("HGMMA")]
    return loop[products[0] : products[-1]].count("WARPGROUP.DEPBAR.LE gsb0, 0x0")


@pytest.mark.parametrize(("pending", "early", "waits"), [(1, ["F2FP R9, R1, R0"], 0), (0, [], 1)])
def test_the_readers_tell_a_race_from_a_wait(pending, early, waits):
    wait = f"WARPGROUP.DEPBAR.LE gsb0, 0x{pending}"
    products = [f"HGMMA.64x256x16.F32.BF16 R24, R{left}, gdesc[UR4], R24, gsb0" for left in (4, 8)]
    loop = ["F2FP R5, R1, R0", "F2FP R9, R1, R0", products[0], wait, products[1], wait]
    assert (early_writes(loop), full_waits_between_products(loop)) == (early, waits)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ("large", "bf16"), ("large", "fp16"), ("batch", "bf16"), ("T=128,N=4096,K=4096", "bf16"),
        ("T=2048,N=4096,K=4096", "bf16"), ("T=257,N=1025,K=2080", "bf16"),
    ],
)  # fmt: skip
def test_q8_overlaps_its_products_and_leaves_their_operands_alone(tmp_path, hopper_stages, size, dtype):
    (loop,) = product_loops(tmp_path, hopper_stages("q8_matmul", size, dtype))
    assert (early_writes(loop), full_waits_between_products(loop)) == ([], 0)
    assert not any(line.startswith(("LDL", "STL")) for line in loop)


@pytest.mark.parametrize("size", ["large", "llm_7b"])
def test_attention_leaves_its_operands_alone(tmp_path, hopper_stages, size):
    assert not any(map(early_writes, product_loops(tmp_path, hopper_stages("flash_attention", size))))


@pytest.mark.parametrize(
    ("name", "size"), [("fused_mlp", "large"), ("fused_mlp", "xlarge"), ("matmul", "M=2048,N=2048,K=8192")]
)
def test_products_are_issued_without_waits_between(tmp_path, hopper_stages, name, size):
    assert not any(map(full_waits_between_products, product_loops(tmp_path, hopper_stages(name, size))))
