"""MFMA and WMMA. Which lane holds which element comes from the lane models, which are tested against AMD's tables."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rooflab.emulator.instructions import numbers, sums
from rooflab.emulator.instructions.operands import HIGH, LOW, Decoder, Field, Reader, registers
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import uniform
from rooflab.emulator.stops import Unsupported
from rooflab.models import fragments

_NAME = re.compile(
    r"v_(?P<unit>mfma|wmma)(?P<scaled>_scale)?_(?P<result>f32|f64|i32|f16|bf16)_(?P<m>\d+)x(?P<n>\d+)x(?P<k>\d+)"
    r"(_\d+b)?_?(?P<a>f8f6f4|xf32|b?f16|f32|f64|iu?8|iu4|fp8|bf8)(_(?P<b>fp8|bf8))?(_1k)?"
)
_F8F6F4 = ("fp8", "bf8", "fp6", "bf6", "fp4")
_PRODUCTS_IN_CACHE = 2**16


class _Layout(NamedTuple):
    """Indices that gather A [row, k] and B [k, column] from a wave's [lane, slot]s, flattened.

    A's rows come in the order in which D's lie in its registers, so that the product needs no rearranging.
    """

    a: np.ndarray
    b: np.ndarray


def shape_of(name: str, lanes: int, generation: int, element_bits: int) -> fragments.Instruction:
    match = _NAME.fullmatch(name)
    assert match
    side, depth = int(match["m"]), int(match["k"])
    if match["unit"] == "mfma":
        # The fp8 operands of the deepest shapes are two of the next shallower shape, one after the other.
        k_run = depth * side // lanes // (2 if match["a"] == "f8f6f4" and element_bits == 8 else 1)
        return fragments.Instruction(
            name, name, lanes, side, depth, element_bits, k_run, 1 if element_bits == 64 else 4
        )
    if generation == 11:
        return fragments.Instruction(name, name, lanes, side, depth, element_bits, depth, row_run=1, copies=lanes // 16)
    return fragments.Instruction(name, name, lanes, side, depth, element_bits, min(depth // 2, 64 // element_bits), 8)


@functools.cache
def layout_of(shape: fragments.Instruction) -> _Layout:
    flat = np.arange(shape.wave_size * shape.operand_slots).reshape(shape.wave_size, -1)
    # Where lanes repeat each other, the first of them is read.
    first = flat % (flat.size // shape.copies)
    a, b = (fragments.store(shape, operand, first) for operand in "AB")
    return _Layout(a[fragments.layout(shape, "D")[0][:: shape.side].T.ravel()], b)


def _layout(d: Decoder, element_bits: int) -> _Layout:
    """On RDNA4 a wave of 64 has the layout of a wave of 32, with the second half of each lane's share 32 lanes up."""
    if d.generation != 12 or d.lanes == 32:
        return layout_of(shape_of(d.name, d.lanes, d.generation, element_bits))
    shape = shape_of(d.name, 32, d.generation, element_bits)
    if shape.operand_bits < 64:
        raise Unsupported("it is not emulated for waves of 64 lanes")
    narrow, half = layout_of(shape), shape.operand_slots // 2
    a, b = ((at // (2 * half) + 32 * (at // half % 2)) * half + at % half for at in narrow)
    return _Layout(a.reshape(2, 4, 2, -1).swapaxes(0, 1).reshape(a.shape), b)


def _elements(d: Decoder, kind: str, signed: bool) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
    """An element's bits, and how to get a lane's elements from its dwords."""
    if kind in ("f32", "xf32"):
        kept = np.uint32(0xFFFFE000 if kind == "xf32" else 0xFFFFFFFF)
        return 32, lambda dwords: (dwords & kept).view(np.float32)
    if kind == "f64":
        return 64, lambda dwords: dwords.view(np.float64)
    if kind in ("f16", "bf16"):
        widen = numbers.from_half if kind == "f16" else numbers.from_bfloat
        if d.architecture.family == "CDNA2" or (d.generation == 11 and kind == "bf16"):  # These flush denormals.
            least = np.float32(2.0 ** (-14 if kind == "f16" else -126))
            return 16, lambda dwords: (x := widen(dwords.view(np.uint16))) * (np.abs(x) >= least)
        return 16, lambda dwords: widen(dwords.view(np.uint16))
    if kind in ("i8", "iu8"):
        return 8, lambda dwords: dwords.view(np.int8 if signed else np.uint8).astype(np.float32)
    if kind == "iu4":
        return 4, lambda dwords: ((x := _fields(dwords, 4)) - signed * 2.0 * (x & 8)).astype(np.float32)
    if (form := numbers.NARROW.get(d.architecture.fp8 or "", {}).get(kind)) is None:
        raise Unsupported(f"{d.architecture} has no {kind}")
    return form.bits, lambda dwords: form.decode(_fields(dwords, form.bits))


def _fields(dwords: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return dwords.view(np.uint8)
    each = np.unpackbits(dwords.view(np.uint8), -1, bitorder="little").reshape(*dwords.shape[:3], -1, bits)
    return np.packbits(each, -1, "little")[..., 0]


def _operand(d: Decoder, text: str, kind: str, signed: bool, order: Callable[[int], np.ndarray]) -> Reader:
    bits, convert = _elements(d, kind, signed)
    indices, keys = order(bits), d.reading(text)
    count = -(-(int(indices.max()) + 1) // d.lanes * bits // 32) if d.generation != 11 else len(keys)

    def build(dwords: np.ndarray) -> np.ndarray:
        lanes = np.ascontiguousarray(np.broadcast_to(dwords[..., :count], (*dwords.shape[:2], d.lanes, count)))
        return convert(lanes).reshape(*lanes.shape[:2], -1).take(indices, 2, mode="wrap")

    form = (kind, signed, indices.tobytes())
    return lambda waves: waves.pack(keys, form, lambda parts: build(waves.dwords(keys)))


def _block_order(side: int, depth: int, operand: str) -> np.ndarray:
    """The 4x4 shapes: sixteen independent products, one for every four lanes."""
    rows = np.arange(64 * depth).reshape(-1, side, depth)
    return rows if operand == "a" else rows.swapaxes(1, 2)


def decode(d: Decoder) -> None:
    match = _NAME.fullmatch(d.name)
    if not match or match["m"] != match["n"]:
        raise Unsupported("it is not among the instructions that rooflab knows")
    side, depth, result = int(match["m"]), int(match["k"]), match["result"]
    blocks = 16 if side == 4 else 1
    # CDNA2's names leave out the number of blocks, but the size of D gives it.
    if match["unit"] == "mfma" and len(registers(d.operands[0])) * 32 * d.lanes != blocks * side**2 * int(result[1:]):
        raise Unsupported("its number of blocks is not emulated")
    if not all(map(registers, d.operands[1:3])) or ("16" in result and not re.fullmatch(r"0|v.*", d.operands[3])):
        raise Unsupported("a constant is not emulated in that place")
    kinds = [match["a"], match["b"] or match["a"]]
    if match["a"] == "f8f6f4":
        kinds = [_F8F6F4[d.number("cbsz")], _F8F6F4[d.number("blgp")]]
    signs = d.numbers("neg_lo") if match["a"].startswith("iu") else [1, 1]
    d.step.flops, d.step.crosses_lanes = 2 * blocks * side * side * depth, True

    def order(operand: str, bits: int) -> np.ndarray:
        if side == 4:
            return _block_order(side, depth, operand)
        return getattr(_layout(d, bits), operand)

    a, b = (
        _operand(d, text, kind, bool(signed), functools.partial(order, operand))
        for text, kind, signed, operand in zip(d.operands[1:3], kinds, signs, "ab", strict=False)
    )
    if match["scaled"]:
        a, b = _scaled(d, a, b, _layout(d, 4))
    if side == 4:
        # Every block may take its A from one block of each 2^cbsz.
        size, chosen, own = 1 << d.number("cbsz"), d.number("abid"), a
        a = lambda waves: own(waves)[:, :, np.arange(16) // size * size + chosen]  # noqa: E731
    read, write = _accumulator(d, result)
    clamp = result == "i32" and d.flag("clamp")

    is_old_bf16 = kinds[0] == "bf16" and not d.name.endswith("_1k")
    exact = sums.sum_for(d.architecture, kinds[0], kinds[1], result, tree=2 if is_old_bf16 else 4)

    def run(waves: Waves) -> None:
        if exact and waves.machine.exact_sums:
            write(waves, _exactly(exact, a(waves), b(waves), read(waves), d.lanes))
            return
        product = a(waves) @ b(waves)
        if side == 4:
            product = product.swapaxes(2, 3)
        product, c = product.reshape(*product.shape[:2], -1, d.lanes), read(waves)
        if result == "i32":  # an instruction's sum of int8 products is exact in fp32
            product = product.astype(np.int64 if clamp else np.int32)
        if len(product) >= len(c) and product.shape[1] >= c.shape[1]:
            product += c
        else:
            product = product + c
        write(waves, numbers.saturate(product, np.int32) if clamp else product)

    d.step.run = run


def _exactly(add: sums.Sum, a: np.ndarray, b: np.ndarray, c: np.ndarray, lanes: int) -> np.ndarray:
    """A·B + C. Each factor is repeated for every result that it is part of, as [k, workgroup, wave, element, lane]."""
    side, groups = a.shape[-2], max(len(a), len(b), len(c))
    each = a[0, 0].size * side * max(x.shape[1] for x in (a, b, c))
    if groups > (most := max(1, _PRODUCTS_IN_CACHE // each)):
        parts = ([x if len(x) == 1 else x[n : n + most] for x in (a, b, c)] for n in range(0, groups, most))
        return np.concatenate([_exactly(add, left, right, old, lanes) for left, right, old in parts])
    left, right = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    if side == 4:
        left, right = left.swapaxes(3, 4), right.swapaxes(3, 4)
    shape = np.broadcast_shapes(left.shape, right.shape)[3:]
    left, right = (np.broadcast_to(x, x.shape[:3] + shape).reshape(*x.shape[:3], -1, lanes) for x in (left, right))
    return add(left, right, c)


def _scaled(d: Decoder, a: Reader, b: Reader, layout: _Layout) -> Sequence[Reader]:
    """A lane gives the scale of its row or column, for one run of 32 along K."""
    low, high = d.numbers("op_sel"), d.numbers("op_sel_hi")

    def scaled(n: int, read: Reader, lanes: np.ndarray) -> Reader:
        scale = d.source(d.operands[4 + n], "u32", Field(8 * (low[n] + 2 * high[n]), 8))
        return lambda waves: read(waves) * numbers.power_of_two(waves.by_lane(scale(waves))).take(lanes, 2)

    return scaled(0, a, layout.a // 32), scaled(1, b, layout.b // 32)


def _accumulator(d: Decoder, result: str) -> tuple[Reader, Callable[[Waves, np.ndarray], None]]:
    """Reads C and writes D, as [workgroup, wave, element, lane]. These instructions ignore EXEC."""
    sources, targets = d.reading(d.operands[3]), d.writing(d.operands[0])
    constant = [] if sources else [d.constant(d.operands[3], "f64" if result == "f64" else "f32")]
    half = (HIGH if d.numbers("op_sel")[2] else LOW) if result in ("f16", "bf16") and d.generation == 11 else None

    def stack(parts: Sequence[np.ndarray]) -> np.ndarray:
        dwords = np.stack(np.broadcast_arrays(*parts), 2)
        if result == "f64":
            return (dwords[:, :, 1::2].astype(np.uint64) << 32 | dwords[:, :, ::2]).view(np.float64)
        if result in ("f32", "i32"):
            return dwords.view(result[0] + "4")
        halves = dwords >> half.shift if half else np.stack([dwords, dwords >> 16], 3)
        widen = numbers.from_half if result == "f16" else numbers.from_bfloat
        return widen(halves & 0xFFFF).reshape(*dwords.shape[:2], -1, dwords.shape[3])

    def read(waves: Waves) -> np.ndarray:
        if sources:
            return waves.pack(sources, result, stack)
        words = [constant[0] & 0xFFFFFFFF, constant[0] >> 32] if result == "f64" else constant
        return stack([uniform(word) for word in words])[:, :, :1]

    def write(waves: Waves, values: np.ndarray) -> None:
        if result in ("f32", "i32"):
            values = values.astype(result[0] + "4", copy=False)
            waves.unpack(targets, result, list(values.view(np.uint32).transpose(2, 0, 1, 3)), values)
            return
        if result == "f64":
            parts = [word for x in np.moveaxis(values.view(np.uint64), 2, 0) for word in (x, x >> 32)]
        else:
            bits = values.astype(np.float16).view(np.uint16) if result == "f16" else numbers.to_bfloat(values)
            parts = list(np.moveaxis(bits.astype(np.uint32), 2, 0))
            if half:
                kept = [waves.registers[key] & (0xFFFFFFFF ^ half.mask) for key in targets]
                parts = [old | new << half.shift for old, new in zip(kept, parts, strict=True)]
            else:
                parts = [low | high << 16 for low, high in zip(parts[::2], parts[1::2], strict=True)]
        waves.registers.update(zip(targets, (part.astype(np.uint32) for part in parts), strict=True))

    return read, write
