"""One instruction: its text, and its decoded form. The emulator, the checks and the time model all read that form."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from rooflab.hardware import Architecture
from rooflab.isa.places import Place

Unit = Literal["matrix", "vector", "scalar", "memory", "lds"]
Effect = Literal["compute", "load", "store", "atomic", "wait", "cache", "fence", "barrier"]
"""A `fence` writes back or invalidates caches for the whole device. Any other instruction for a cache is `cache`."""
Queue = Literal["load", "store", "lds", "scalar"]
"""The operations in flight that a wait can count."""

_WORD = re.compile(r",|(?:[^\s,(\[]|\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\])+")
_MODIFIER = re.compile(r"(\w+):(.*)")
_MATRIX = re.compile(r"v_(mfma|smfmac|wmma|swmmac)_|wgmma\.mma_async|mma\.s|tcgen05\.mma")
_MATRIX_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)_?(?:(\d+)b_)?(\w+)")
_TRANSCENDENTAL = re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_")
_ACCESS = re.compile(r"(s|s_buffer|global|buffer|flat|scratch)_(load|store|atomic)_")
_WIDTH = re.compile(r"_(?:(?:dword)?x(\d+)|[us]?(byte|short)|[biuf](\d+))(?:_|$)")
_CACHE = re.compile(r"buffer_(wbl2|inv|invl2|wbinvl1(_vol)?|gl[01]_inv)|global_(inv|wb|wbinv)")
_FENCE = re.compile(r"buffer_(wb|invl2|gl1_inv|inv.* sc1)|global_(wb|inv).*SCOPE_(DEV|SYS)")
_COUNTERS: dict[str, tuple[Queue, ...]] = {
    "vm": ("load",), "load": ("load",), "vs": ("store",), "store": ("store",), "lgkm": ("lds", "scalar"),
    "ds": ("lds",), "km": ("scalar",), "exp": (), "sample": (), "bvh": (),
}  # fmt: skip
_PTX_LOAD = re.compile(r"ld\.(?:\S+\.)?global\.(?:\S+?\.)??(?:v(\d)\.)?[bfsu](\d+)$")
_PTX_COPY = re.compile(r"cp\.async\.c[ag]\.shared\S*\.global.*\],\s*(0x[0-9a-f]+|\d+)")
_PTX_TMA_LOAD = re.compile(r"cp\.async\.bulk\.\S*shared\S*\.global")


class Decoded(NamedTuple):
    """What an instruction does, apart from the values that it computes.

    An access moves `bits` for each lane at each of its `addresses`, of which some LDS instructions have two. It
    `returns` data if it is a load, or an atomic that gives the old value. `waits` says how many operations of each
    queue may still be in flight after a wait. An instruction for the caches
    `writes_back` L2 or `invalidates` those in front of it. Of PTX, only matrix instructions and global loads are
    recognised.
    """

    unit: Unit
    effect: Effect = "compute"
    bits: int = 0
    addresses: int = 1
    returns: bool = False
    is_scratch: bool = False
    waits: tuple[tuple[Queue, int], ...] = ()
    writes_back: bool = False
    invalidates: bool = False

    @property
    def is_vector_access(self) -> bool:
        """Whether each lane reaches global memory or scratch."""
        return self.unit == "memory" and self.effect in ("load", "store", "atomic")

    @property
    def is_global_load(self) -> bool:
        return self.unit == "memory" and self.effect == "load" and not self.is_scratch

    def queue(self, generation: int | None) -> Queue | None:
        """The queue that it joins. On gfx9, stores share the queue of loads."""
        if self.unit == "lds":
            return "lds"
        if self.unit == "scalar":
            return "scalar" if self.returns else None
        if self.is_vector_access:
            return "load" if self.returns or generation == 9 else "store"
        return None


class Instruction(NamedTuple):
    """`text` is as the compiler or the disassembler printed it. `address` counts bytes from the start of the image.

    `target` is the address that a branch goes to. `literal` is the value of an operand that the text gives as a symbol.
    `column` tells the calls on one source line apart. A buffer instruction `is_spill` if it reaches scratch.

    A code object's lines also tell which of HIP's `builtins`, such as `__syncthreads`, it is part of, and whether the
    compiler has `merged` it from several statements.
    """

    name: str
    text: str
    place: Place
    loop_depth: int = 0
    column: int = 0
    address: int = 0
    target: int | None = None
    literal: int | None = None
    is_spill: bool = False
    builtins: tuple[str, ...] = ()
    merged: bool = False

    @property
    def operands(self) -> tuple[str, ...]:
        return split_operands(self.text)[0]

    @property
    def modifiers(self) -> Mapping[str, str]:
        return split_operands(self.text)[1]

    @property
    def decoded(self) -> Decoded:
        decoded = _decode(self.name, self.text)
        return decoded._replace(is_scratch=True) if self.is_spill else decoded


@functools.lru_cache(maxsize=2**16)
def split_operands(text: str) -> tuple[tuple[str, ...], Mapping[str, str]]:
    """The operands and modifiers of one AMD instruction. A modifier that is only a flag has the value ""."""
    operands, modifiers = [], {}
    words = _WORD.findall(text)[1:]
    for before, word in itertools.pairwise([",", *words]):
        if named := _MODIFIER.fullmatch(word):
            modifiers[named[1]] = named[2]
        elif before == ",":
            operands.append(word)
        elif word != ",":
            modifiers[word] = ""
    return tuple(operands), modifiers


@functools.lru_cache(maxsize=2**16)
def _decode(name: str, text: str) -> Decoded:
    if _MATRIX.match(name):
        return Decoded("matrix")
    if name.startswith("v_"):
        return Decoded("vector")
    if name.startswith("ds_"):
        return _lds_access(name)
    if access := _ACCESS.match(name):
        effect: Effect = "load" if access[2] == "load" else "store" if access[2] == "store" else "atomic"
        returns = effect == "load" or (effect == "atomic" and bool(re.search(r" glc| sc0|_RETURN|_RT", text)))
        unit: Unit = "scalar" if name.startswith("s_") else "memory"
        return Decoded(unit, effect, _bits(name), returns=returns, is_scratch=access[1] == "scratch")
    if _CACHE.fullmatch(name):
        writes_back, invalidates = "_wb" in name and "invl1" not in name, "inv" in name and name != "buffer_invl2"
        return Decoded(
            "memory", "fence" if _FENCE.match(text) else "cache", writes_back=writes_back, invalidates=invalidates
        )
    if name.startswith("s_wait") and (waits := _waits(name, text)) is not None:
        return Decoded("scalar", "wait", waits=waits)
    if name.startswith("s_"):
        return Decoded("scalar", "barrier" if name in ("s_barrier", "s_barrier_wait") else "compute")
    bits = _ptx_load_bits(name, text)
    return Decoded("memory", "load", bits, returns=True) if bits else Decoded("vector")


def _bits(name: str) -> int:
    """From the end of a name, such as `dwordx4`, `ushort` or `b128`. A packed pair of 16-bit floats has 32."""
    if "_pk_" in name or not (width := _WIDTH.search(name)):
        return 32
    return int(width[3]) if width[3] else {"byte": 8, "short": 16}.get(width[2]) or 32 * int(width[1])


def _lds_access(name: str) -> Decoded:
    """A swizzle or a permute uses the LDS unit, but not its memory."""
    addresses = 2 if re.search(r"(read|write)2|_2addr", name) else 1
    if name.startswith(("ds_read", "ds_load")):
        return Decoded("lds", "load", _bits(name), addresses, returns=True)
    if name.startswith(("ds_write", "ds_store")) and "xchg" not in name:
        return Decoded("lds", "store", _bits(name), addresses)
    if re.match(r"ds_(swizzle|b?permute)", name):
        return Decoded("lds", "compute", 32, returns=True)
    return Decoded("lds", "atomic", _bits(name), addresses, returns="_rtn" in name)


def _waits(name: str, text: str) -> tuple[tuple[Queue, int], ...] | None:
    """The counts are named, as in `s_waitcnt vmcnt(0)`, or packed, as in `s_wait_loadcnt_dscnt 0x100`."""
    counts = [(counter, int(count)) for counter, count in re.findall(r"(\w+)cnt\((\d+)\)", text)]
    last = text.split()[-1]
    if text == "s_waitcnt 0":
        counts = [("vm", 0), ("lgkm", 0)]
    elif name == "s_wait_idle":
        counts = [("vm", 0), ("vs", 0), ("lgkm", 0)]
    elif re.fullmatch(r"0x[0-9a-fA-F]+|0|[1-9]\d*", last):
        counters, number = re.findall(r"_([a-z]+)cnt", name.replace("s_waitcnt", "s_wait")), int(last, 0)
        counts = list(zip(counters, [number >> 8 & 63, number & 63] if len(counters) == 2 else [number], strict=False))
    if not counts or any(counter not in _COUNTERS for counter, _ in counts):
        return None
    return tuple((queue, count) for counter, count in counts for queue in _COUNTERS[counter])


def _ptx_load_bits(name: str, text: str) -> int:
    """What a lane reads from global memory, or 0. A TMA copy counts as 128 bits."""
    if load := _PTX_LOAD.match(name):
        return int(load[1] or 1) * int(load[2])
    if copy := _PTX_COPY.search(text):
        return 8 * int(copy[1], 0)
    return 128 if _PTX_TMA_LOAD.match(name) else 0


def is_full_rate(name: str, arch: Architecture) -> bool:
    """Whether a matrix instruction takes operands of 16 bits or fewer, at the best rate `arch` has for them."""
    if re.search(r"[\d_]x?f32$|f64|tf32", name):
        return False
    if shape := re.match(r"v_mfma_\w*?(\d+)x\d+x(\d+)(.*)", name):
        operand = "16" if "f16" in shape[3] else "i8" if "i8" in shape[3] else "f8"
        return int(shape[1]) * int(shape[2]) >= arch.full_rate_mk.get(operand, 0)
    return not (name.startswith("mma.") and arch.matrix != "mma")


def is_transcendental(name: str) -> bool:
    return bool(_TRANSCENDENTAL.match(name))


def simds_of_a_cu(arch: Architecture) -> int:
    """An architecture's rates are given for one CU."""
    return 4 // arch.cus_per_multiprocessor


def matrix_cycles(instruction: Instruction, arch: Architecture) -> tuple[float, str]:
    """How long it keeps a SIMD's matrix core, from the target's rate for its dtype; and that dtype."""
    shape = _MATRIX_SHAPE.search(instruction.name)
    if not shape:
        return 0, ""
    m, n, k, kind = int(shape[1]), int(shape[2]), int(shape[3]), shape[5]
    operations = 2 * m * n * k * int(shape[4] or (16 if m == 4 else 1))
    kinds = {"xf32": "tf32", "f32": "fp32", "f64": "fp64", "f16": "fp16", "bf16": "bf16", "i": "int8"}
    dtype = next((name for start, name in kinds.items() if kind.startswith(start)), "fp8")
    if kind == "f8f6f4" and min(int(instruction.modifiers.get(side, 0)) for side in ("cbsz", "blgp")) > 1:
        dtype = "fp4"
    is_halved = dtype in ("fp16", "bf16", "fp8", "int8") and m > 4 and not is_full_rate(instruction.name, arch)
    return operations * (1 + is_halved) * simds_of_a_cu(arch) / arch.rates[dtype], dtype
