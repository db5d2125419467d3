"""Reads an instruction's operands and results as the floats that its name says they are."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rooflab.checks.register_marks import RegisterMarks
from rooflab.emulator.code import Bits, Code
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import AGPR, ALL_BITS, VGPR, ZERO, uniform
from rooflab.explain.formats import bits_of, decoded

_TYPE = re.compile(r"(?<=[_\d])(b?f16|x?f32|f64|fp8|bf8|[iub]\d+|iu\d)(?=_|$)")
_FLOAT_TYPES = {"f16": "f16", "bf16": "bf16", "f32": "f32", "xf32": "f32", "f64": "f64"}
_FP8_TYPES = {"fnuz": {"fp8": "f8E4M3FNUZ", "bf8": "f8E5M2FNUZ"}, "ocp": {"fp8": "f8E4M3FN", "bf8": "f8E5M2"}}
_NO_FLOAT_RESULT = re.compile(r"(?![vs]_)|[vs]_cmp|v_frexp_exp|v_cvt_\w*pk_?norm")
_REGISTERS = re.compile(r"([vas])(?:(\d+)|\[(\d+):(\d+)\])(\.h)?")
_FIRST = {"v": VGPR, "a": AGPR, "s": 0}
_ADDS_TO_ITS_RESULT = re.compile(r"fmac|dot2c|dot2acc")


def flow_texts(text: str) -> list[str]:
    """One of RDNA's dual instructions is two."""
    return [each.strip() for each in text.split("::")]


def _kinds(text: str, code: Code) -> list[str | None]:
    """The types in its name, of which the result's is the first and the operands' the last. None is no float."""
    name = text.split()[0]
    if name.startswith("v_fma_mix"):
        return ["f32" if name.endswith("f32") else "f16", "f32"]
    known = _FLOAT_TYPES | _FP8_TYPES.get(code.architecture.fp8 or "", {})
    return [known.get(each) for each in _TYPE.findall(name)] or [None]


def result_kind(text: str, code: Code) -> str | None:
    return None if _NO_FLOAT_RESULT.match(text) else _kinds(text, code)[0]


def values_in(waves: Waves, registers: list[Bits], kind: str) -> Iterator[tuple[list[Bits], np.ndarray]]:
    """Each float that these bits of registers hold: where it lies, and its value in each lane."""
    if kind == "f64":
        for low, high in zip(registers[::2], registers[1::2], strict=False):
            codes = waves.registers[high[0]].astype(np.uint64) << 32 | waves.registers[low[0]]
            yield [low, high], decoded(codes, kind)
        return
    width = bits_of(kind)
    for key, bits in registers:
        for shift in range(0, 32, width):
            if bits & (part := (2**width - 1) << shift):
                yield [(key, part)], decoded(waves.registers[key] >> shift, kind)


class FloatOperand(NamedTuple):
    """`values` has each of its floats, by lane. `number` is that of its mark, or 0. A constant has no `keys`."""

    keys: range
    dwords: list[np.ndarray]
    values: list[np.ndarray]
    number: np.ndarray = ZERO

    def is_infinite(self, in_any_lane: bool) -> np.ndarray:
        """Whether one of its floats is infinite. Where lanes are crossed, any of the wave's counts."""
        found = np.logical_or.reduce(np.broadcast_arrays(*map(np.isinf, self.values)))
        return found.any(2, keepdims=True) if in_any_lane else found

    def at(self, position: int, lane: tuple[int, ...], waves: Waves) -> float:
        """The float that goes with the result at `position`, or another if that one is not finite."""
        values = [float(np.broadcast_to(each, waves.shape)[lane]) for each in self.values]
        own = values[position % len(values)]
        return next((each for each in (own, *values) if not np.isfinite(each)), own)


def _operand(word: str, kind: str, packed: bool, waves: Waves, marks: RegisterMarks) -> FloatOperand | None:
    sign = -1 if word.startswith(("-", "neg(")) else 1
    if register := _REGISTERS.search(word):
        bank, single, low, high, is_high_half = register.groups()
        keys = range(_FIRST[bank] + int(single or low), _FIRST[bank] + int(single or high) + 1)
        bits = ALL_BITS if packed or bits_of(kind) > 16 else 0xFFFF0000 if is_high_half else 0xFFFF
        values = [each for _, each in values_in(waves, [(key, bits) for key in keys], kind)]
        values = [sign * (np.abs(each) if "|" in word else each) for each in values]
        number = (marks.bits(waves, keys[-1]) != 0) * marks.origins(waves, keys[-1])
        return FloatOperand(keys, [waves.registers[key] for key in keys], values, number) if values else None
    if literal := re.search(r"0x[0-9a-f]+", word):
        dword = uniform(int(literal[0], 16) & ALL_BITS)
        value = decoded(dword.astype(np.uint64) << 32 if kind == "f64" else dword, kind)
        return FloatOperand(range(0), [dword], [sign * value])
    if re.fullmatch(r"-?\d+(\.\d+)?", word):
        return FloatOperand(range(0), [ZERO], [uniform(float(word), np.float64)])
    return None


def float_operands(text: str, code: Code, waves: Waves, marks: RegisterMarks) -> list[FloatOperand]:
    """Its sources, in their order. A select's are read as fp32, and an instruction that takes integers has none."""
    name, _, rest = text.partition(" ")
    if not (kind := "f32" if "cndmask" in name else _kinds(text, code)[-1]):
        return []
    result, *words = (each.split()[0] for each in rest.split(", "))
    words = words[name.startswith("v_div_scale") :] + [result] * bool(_ADDS_TO_ITS_RESULT.search(name))
    kinds = [kind] * len(words)
    is_product = bool(re.search(r"mfma|wmma|dot", name))
    if is_product and len(words) > 2:
        kinds[2] = result_kind(text, code) or kind
    if name.startswith("v_fma_mix") and (halves := re.search(r"op_sel_hi:\[([\d,]+)", text)):
        kinds = ["f16" if each == "1" else "f32" for each in halves[1].split(",")]
    packed = is_product or bool(re.search(r"_pk|_mix|sdwa|op_sel|fp8|bf8", text))
    for negated in re.findall(r"neg_lo:\[([\d,]+)", text):
        words = ["-" * (flag == "1") + word for word, flag in zip(words, [*negated.split(","), "0"], strict=False)]
    found = (_operand(word, each, packed, waves, marks) for word, each in zip(words, kinds, strict=False))
    return [each for each in found if each]
