"""Why Triton gave a `tl.dot` no matrix instruction, and the smallest change that gets one.

The limits are those of Triton's AccelerateMatmul passes. Their tests compile on both sides of each.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rooflab.hardware import Architecture

KEEP_FP32 = 'if the values need fp32, pass `input_precision="bf16x3"`, which keeps 16 bits of each in three products'

# M x K of the shallowest square MFMA. One of 16x16 is twice as deep as one of 32x32.
_CDNA2_MK = {"fp16": 256, "bf16": 128, "int8": 256, "fp32": 64, "fp64": 64}
_CDNA3_MK = _CDNA2_MK | {"bf16": 256, "int8": 512, "fp8": 512, "tf32": 128}
_NAMES = {"f16": "fp16", "i8": "int8", "f32": "fp32", "f64": "fp64"}


class Tile(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def holding(self, other: "Tile") -> "Tile":
        """This tile, with each side raised to the other's if it is shorter."""
        return Tile(*map(max, self, other))


def operand_type(arch: Architecture, kinds: Sequence[str], precision: str) -> str:
    """The type in which Triton would multiply operands of these IR types."""
    if kinds[0] == "f32" and precision != "ieee":
        return "tf32" if precision.startswith("tf32") else "bf16"
    if flavours := {"fnuz" if "FNUZ" in kind else "ocp" for kind in kinds if kind.startswith("f8")}:
        if flavours == {arch.fp8}:
            return "fp8"
        # It widens the other kinds to fp16, but not FNUZ before CDNA3.
        return "FNUZ fp8" if "fnuz" in flavours and arch.matrix == "mfma" and not arch.fp8 else "fp16"
    return _NAMES.get(kinds[0], kinds[0])


def _mfma(arch: Architecture, operand: str, side: int) -> Tile | None:
    size = (_CDNA3_MK if arch.fp8 else _CDNA2_MK).get(operand)
    sides = (16,) if operand == "fp64" else (16, 32)
    return Tile(side, side, size // side) if size and side in sides else None


def _instruction(arch: Architecture, operand: str, tile: Tile, nonkdim: int) -> Tile | None:
    """The shape of the instruction that Triton tries for this tile, if it has one for the type."""
    if arch.matrix == "mfma":
        by_tile = 32 if min(tile.m, tile.n) >= 32 and operand != "fp64" else 16
        return _mfma(arch, operand, nonkdim or by_tile)
    return None if operand in ("fp32", "fp64") else Tile(16, 16, 16)


def _least_depth(instruction: Tile, operand: str, triton: str) -> int:
    """The compiler fails on a tile that is one instruction deep in tf32 before 3.9, and on CDNA2's 32x32x4 in bf16."""
    if operand == "tf32" and triton.startswith(("3.6", "3.7", "3.8")):
        return 2 * instruction.k
    return max(instruction.k, 8) if operand == "bf16" else instruction.k


def cause_and_fix(arch: Architecture, operand: str, tile: Tile, nonkdim: int, triton: str) -> tuple[str, str]:
    """For a dot that became vector FMAs. `nonkdim` is the launch's `matrix_instr_nonkdim`, or 0."""
    causes, fixes = [], []
    nonkdim = nonkdim if arch.matrix == "mfma" else 0  # The others have instructions of one size.
    if not _instruction(arch, operand, tile, 0):
        causes.append(f"Triton has no matrix instruction for {operand} there")
        fixes.append("use fp16 or bf16 operands" + f"; or, {KEEP_FP32}" * (operand == "fp32"))
        operand = "fp16"
    if not (instruction := _instruction(arch, operand, tile, nonkdim)):
        causes.append(f"matrix_instr_nonkdim={nonkdim} asks for a size that no {operand} instruction has")
        fixes.append("leave matrix_instr_nonkdim out")
        nonkdim, instruction = 0, _instruction(arch, operand, tile, 0)
    assert instruction
    # M and N are padded on NVIDIA, and to an MFMA that the option chose. K never is.
    least_side = 1 if nonkdim or not arch.is_amd else instruction.m
    needed = tile.holding(Tile(least_side, least_side, _least_depth(instruction, operand, triton)))
    if needed != tile:
        chosen = f" with matrix_instr_nonkdim={nonkdim}" if nonkdim else ""
        causes.append(f"its tile is {tile} (MxNxK), and the {operand} instruction{chosen} is {instruction}")
        fixes.append(f"make the tile at least {needed}")
        wide = _mfma(arch, operand, 32) if nonkdim and len(fixes) == 1 else None
        if wide and min(tile.m, tile.n) >= 32 and _least_depth(wide, operand, triton) <= tile.k:
            fixes[0] += f"; or pass matrix_instr_nonkdim=32, whose instruction is {wide}"
    if not causes:
        return "neither its types nor its tile explain that", "try larger tiles, or another Triton version"
    return ", and ".join(causes), "; also ".join(fixes)
