"""What NVIDIA's Hopper needs and `tl` cannot say, in PTX. Each has a plain `tl` twin, or can be left out."""

from __future__ import annotations

import triton
import triton.language as tl

from rooflab.files import MIB

_AHEAD_BYTES = tl.constexpr(5 * MIB)  # A few microseconds of memory traffic, and a small part of L2.
_PREFETCH = tl.constexpr(
    "{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;}"
)
_PLANT_BYTES = tl.constexpr(
    "{.reg .b32 t; cvt.u32.u16 t, $2; xor.b32 t, t, 0x8080;"
    "prmt.b32 $0, t, 0x47000000, 0x7404; prmt.b32 $1, t, 0x47000000, 0x7414;}"
)
_PLANTED_ZERO = tl.constexpr(2.0**15 + 128)
# pmevent does nothing outside a profiler, but ptxas moves no arithmetic across it: that stays ahead of the wait.
_WAIT_AND_ROUND = "pmevent 0; wgmma.wait_group.sync.aligned 0;" + "".join(
    f"cvt.rn.TYPEx2.f32 ${pair}, ${17 + 2 * pair}, ${16 + 2 * pair};" for pair in range(16)
)
_WAIT_FP16, _WAIT_BF16 = (tl.constexpr(_WAIT_AND_ROUND.replace("TYPE", name)) for name in ("f16", "bf16"))
_WAIT_REGISTERS = tl.constexpr(",".join(["=r"] * 16 + ["r"] * 32))


@triton.jit
def prefetch(x_ptr: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr) -> None:
    """Have the copy engine bring into L2 as much as this program reads, from further on in the input."""
    share = tl.cast(width, tl.int64) * ROWS
    first = tl.program_id(0) * share + _AHEAD_BYTES * 8 // x_ptr.dtype.element_ty.primitive_bitwidth
    # The branch also holds the request back until this program's own loads are in, so that it cannot delay them.
    if first + share <= tl.cast(width, tl.int64) * rows:
        start, end = (x_ptr + first).to(tl.int64) & -16, (x_ptr + first + share).to(tl.int64) & -16
        tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [start, (end - start).to(tl.int32)], tl.int32, False, 1)


@triton.jit
def scale_bytes(quants: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """`quants.to(tl.float32) * scales`, exactly, for int8 quants and fp32 scales that came from fp16.

    Hopper converts integers at an eighth of its FMA rate. A byte planted in the mantissa of 2¹⁵ reads as the quant
    plus a constant, and one FMA scales it and takes the constant off.
    """
    planted = tl.inline_asm_elementwise(_PLANT_BYTES, "=r,=r,h", [quants], tl.float32, True, 2)
    return tl.fma(planted, scales, scales * -_PLANTED_ZERO)


@triton.jit
def left_operand(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`tile.to(dtype)`, written only once the products in flight have finished.

    A product reads its left operand from registers while later instructions run. Triton 3.6 lets a loop's next step
    overwrite them too early (https://github.com/triton-lang/triton/issues/9433).
    """
    if dtype == tl.bfloat16:
        rounded = tl.inline_asm_elementwise(_WAIT_BF16, _WAIT_REGISTERS, [tile], tl.bfloat16, True, 32)
    else:
        rounded = tl.inline_asm_elementwise(_WAIT_FP16, _WAIT_REGISTERS, [tile], tl.float16, True, 32)
    return rounded


@triton.jit
def start_next_launch() -> None:
    """Let the next kernel start before this one ends, if it was launched with `launch_pdl`."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def await_last_launch() -> None:
    """Such a kernel must wait here before it touches memory."""
    tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
