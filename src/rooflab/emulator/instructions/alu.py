"""Binds a row of the table to an instruction's operands, in any encoding: VOP3, SDWA, DPP, packed, mixed or dual."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.code import Choice
from rooflab.emulator.instructions import dots, lanes, media, numbers, scalar, vector  # noqa: F401  (they fill ROWS)
from rooflab.emulator.instructions.operands import DTYPES, HIGH, LOW, WHOLE, Decoder, Field, Reader, Writer, registers
from rooflab.emulator.instructions.table import ROWS, Row
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS, MODE, VGPR
from rooflab.emulator.stops import Unsupported

_SDWA = {"DWORD": WHOLE, "WORD_0": LOW, "WORD_1": HIGH, **{f"BYTE_{n}": Field(8 * n, 8) for n in range(4)}}


class _Computation(NamedTuple):
    readers: Sequence[Reader]
    function: Callable[..., Any]
    writers: Sequence[Writer]


def decode(d: Decoder, text: str) -> None:
    enabled = None
    if d.name.startswith("v_dual_"):
        operations = _dual(d, text)
    elif d.name.startswith("v_pk_"):
        operations = _packed(d)
    elif d.name.startswith("v_fma_mix"):
        operations = [_mixed(d)]
    else:
        move, enabled = lanes.dpp(d)
        operations = [_plain(d, move)]
    if d.code.follows_mode and re.search(r"_f(16|32)", d.name) and "_class_" not in d.name:
        operations = [
            _in_mode(operation, bool(re.fullmatch(r"v_cvt_f16_\w+|(?!v_cvt|v_dot|v_cmp)\w+_f16", d.name)))
            for operation in operations
        ]
    d.step.run = _runner(operations, enabled)


def _in_mode(operation: _Computation, half: bool) -> _Computation:
    """MODE's bits 4 and 5 keep fp32 denormals in inputs and results. Its bit 23 clamps fp16 that overflows."""

    def flushed(x: Any, mode: np.ndarray, bit: int) -> Any:
        return np.where(mode >> bit & 1, x, numbers.flush(x)) if getattr(x, "dtype", None) == np.float32 else x

    def compute(mode: np.ndarray, *inputs: np.ndarray) -> Any:
        result = operation.function(*(flushed(x, mode, 4) for x in inputs))
        if half and (mode >> 23 & 1).any() and getattr(result, "dtype", DTYPES["u32"]).kind == "f":
            finite = functools.reduce(np.logical_and, map(np.isfinite, inputs), mode >> 23 & 1)
            result = np.where(finite, np.clip(result, -65504, 65504), result)
        return flushed(result, mode, 5)

    return _Computation([lambda waves: waves.registers[MODE], *operation.readers], compute, operation.writers)


def _runner(operations: list[_Computation], enabled: Reader | None) -> Callable[[Waves], None]:
    def run(waves: Waves) -> None:
        """Every operand is read before any is written."""
        results = [function(*[read(waves) for read in readers]) for readers, function, _ in operations]
        active = enabled(waves) if enabled else waves.active
        for (_, _, writers), result in zip(operations, results, strict=True):
            for write, value in zip(writers, result if type(result) is tuple else (result,), strict=True):
                write(waves, value, active)

    readers, function, (write, *others) = operations[0]
    if others or enabled or len(operations) > 1 or len(readers) not in (1, 2):
        return run
    first, second = readers[0], readers[-1]
    if len(readers) == 1:
        return lambda waves: write(waves, function(first(waves)), waves.active)
    return lambda waves: write(waves, function(first(waves), second(waves)), waves.active)


def _row(d: Decoder, name: str) -> Row:
    with_fp8 = f"{name}.{d.architecture.fp8}"
    found = ROWS.get(f"{name}.{d.generation}") or ROWS.get(name)
    found = found or ROWS.get(f"{with_fp8}.{d.generation}") or ROWS.get(with_fp8)
    if not found and re.fullmatch(r"s_\w+_f(16|32)(_[iu]32)?", name):
        found = ROWS.get("v" + name[1:])
    if name.startswith("v_cmpx_") and (compare := ROWS.get(name.replace("cmpx", "cmp"))):
        outputs = ("m", "m@exec") if d.generation == 9 else ("m@exec" + "_lo" * (d.lanes == 32),)
        both = _then(compare.function, lambda mask: (mask, mask))
        return compare._replace(outputs=outputs, function=both if d.generation == 9 else compare.function)
    if name.startswith("v_bitop3_"):
        t = "u" + name[-2:]
        found = Row((t,), (t, t, t), _truth_table(d.number("bitop3")), 0, frozenset(["keeps"]))
    if not found:
        raise Unsupported("it is not among the instructions that rooflab knows")
    if name in ("v_dot4_i32_iu8", "v_dot8_i32_iu4"):
        return found._replace(inputs=(*("i32" if signed else "u32" for signed in d.numbers("neg_lo")[:2]), "i32"))
    return found


def _truth_table(table: int) -> Callable[..., np.ndarray]:
    """The function of three inputs that has this truth table, as an XOR of ANDs. Compilers' tables need few terms."""
    terms = [t for t in range(8) if sum(table >> n & 1 for n in range(8) if n & t == n) % 2]

    def compute(*inputs: np.ndarray) -> np.ndarray:
        zero = np.zeros((1, 1, 1), inputs[0].dtype)
        products = ([x for bit, x in zip((4, 2, 1), inputs, strict=True) if term & bit] or [~zero] for term in terms)
        return functools.reduce(np.bitwise_xor, [functools.reduce(np.bitwise_and, each) for each in products] or [zero])

    return compute


def _bind(row: Row, operands: list[str]) -> list[tuple[str, str]]:
    """The text and the kind of each output, then of each input."""
    bound, position = [], 0
    for token in row.outputs + row.inputs:
        kind, _, where = token.partition("@")
        if not where:
            where, position = str(position), position + 1
        if where.isdigit() and int(where) >= len(operands):
            raise Unsupported("it has too few operands")
        bound.append((operands[int(where)] if where.isdigit() else where, kind))
    if position != len(operands):
        raise Unsupported("it has too many operands")
    return bound


def _used_bits(d: Decoder, name: str) -> dict[int, int]:
    """By input: the bits that matter, where a constant discards the rest. The others often hold leftovers."""
    constants = [int(text, 0) if re.fullmatch(r"0x\w+|\d+", text) else None for text in d.operands[1:]] + [None] * 3
    first, second, third = constants[:3]
    if name in ("v_and_b32", "v_and_or_b32", "s_and_b32"):
        return {1: first} if first is not None else {0: second} if second is not None else {}
    if name in ("v_lshlrev_b32", "v_lshrrev_b32") and first is not None:
        return {1: ALL_BITS >> first if "shl" in name else ALL_BITS << first & ALL_BITS}
    if name in ("v_lshl_or_b32", "v_lshl_add_u32") and second is not None:
        return {0: ALL_BITS >> second}
    if name.startswith("v_bfe_") and second is not None and third is not None:
        return {0: Field(second, third).mask & ALL_BITS}
    return {}


def _plain(d: Decoder, move: Callable[[Waves, np.ndarray], np.ndarray] | None = None) -> _Computation:
    row = _row(d, d.name)
    bound = _bind(row, d.operands)
    outputs, inputs = bound[: len(row.outputs)], bound[len(row.outputs) :]
    kinds = [kind for _, kind in bound]
    has_parts = {"u16", "i16", "f16"} & set(kinds) or ("u8" in kinds and "scalef32" in d.name)
    selects = d.numbers("op_sel") if has_parts else [0] * 4
    used, readers, flow = _used_bits(d, d.name), [], len(d.step.flows) - 1
    for n, (text, kind) in enumerate(inputs):
        part = HIGH if kind[1:] == "16" and selects[n] else WHOLE
        if kind == "u8":
            byte = selects[0] + 2 * selects[1] if "scalef32" in d.name else d.number("byte_sel")
            kind, part = "u32", Field(8 * byte, 8)
        part = _SDWA.get(d.modifiers.pop(f"src{n}_sel", ""), part)
        readers.append(d.source(text, kind, part, used=used.get(n, ALL_BITS), move=None if n else move))
    writers = []
    for n, (text, kind) in enumerate(outputs):
        part, keeps = WHOLE, False
        if kind == "u8":
            kind, part, keeps = "u32", Field(8 * (selects[2] + 2 * selects[3]), 8), True
        elif kind[1:] == "16" and registers(text)[0] >= VGPR:
            upper = text.endswith(".h") or selects[sum("@" not in token for token in row.inputs)]
            part, keeps = HIGH if upper else LOW, d.generation > 9 or "keeps" in row.traits
        if not n and "dst_sel" in d.modifiers:
            part, unused = _SDWA[d.modifiers.pop("dst_sel")], d.modifiers.pop("dst_unused", "UNUSED_PAD")
            if unused == "UNUSED_SEXT" and part != WHOLE:
                raise Unsupported(f"its modifier dst_unused:{unused} is not known")
            keeps = unused == "UNUSED_PRESERVE"
        writers.append(d.target(text, kind, part, keeps))
    reads, writes = d.step.flows[flow]
    if "upward" in row.traits and outputs[0][1][1:] == "64":
        upper_words = {registers(text)[-1] for text, kind in inputs if kind[1:] == "64" and registers(text)}
        upper_words -= {registers(text)[0] for text, _ in inputs if registers(text)}
        d.step.flows.append(([bits for bits in reads if bits[0] not in upper_words], [writes.pop(0)]))
    if "saveexec" in d.name:
        d.step.flows.append(([], [writes.pop(0) for _ in registers(outputs[0][0])]))
    if d.name == "v_cndmask_b32" and not move and not any(bits != ALL_BITS for _, bits in reads + writes):
        keys = [next(iter(registers(text)), None) for text, _ in inputs]
        if keys[2] is not None and len(reads) == d.lanes // 32 + sum(key is not None for key in keys[:2]):
            d.step.choices[flow] = Choice(keys[2], keys[:2], readers[:2])
    if "compares" in row.traits:
        d.step.compared = readers[:2]
    return _Computation(readers, _finished(d, row, d.flag("clamp")), writers)


def _finished(d: Decoder, row: Row, clamp: bool) -> Callable[..., Any]:
    """The row's function, with `clamp` applied.

    A card in IEEE mode ignores output modifiers such as `mul:2`. In any other mode they are left unsupported.
    """
    if d.generation < 12 and d.code.kernel.descriptor.get("ieee_mode"):
        d.modifiers.pop("mul", d.modifiers.pop("div", None))
    function, dtype = row.function, DTYPES.get(row.outputs[0], DTYPES["u32"])
    d.step.flops += row.flops * (d.lanes if d.step.unit == "vector" else 1)
    if clamp and dtype.kind == "f":
        function = _then(function, lambda x: np.fmin(np.fmax(x, 0), 1))
    elif clamp and "saturates" in row.traits:
        return lambda *inputs: numbers.saturate(row.function(*(x.astype(np.int64) for x in inputs)), dtype)
    elif clamp and "sums" in row.traits:
        return lambda a, b, c: numbers.saturate(row.function(a, b, c.astype(np.int64)), dtype)
    elif clamp and "carries" in row.traits:
        limit = ALL_BITS * (row.function is vector.add_carry)
        return _then(function, lambda result: (np.where(result[1], limit, result[0]), result[1]))
    elif clamp:
        raise Unsupported("its modifier clamp is not known")
    return function


def _then(first: Callable[..., Any], second: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *inputs: second(first(*inputs))


def _dual(d: Decoder, text: str) -> list[_Computation]:
    operations = []
    d.modifiers.clear()
    for half in text.split(" :: "):
        each = Decoder(half.replace("v_dual_", "v_"), d.step, d.code)
        each.operands += ["vcc_lo"] * ("cndmask" in each.name)
        d.new_flow()
        operations.append(_plain(each))
        d.modifiers.update(each.modifiers)
    return operations


def _packed(d: Decoder) -> list[_Computation]:
    """Two of an instruction at once, on the halves of a register or the registers of a pair."""
    row = _row(d, d.name.replace("v_pk_", "v_"))
    selects, negated = [d.numbers("op_sel"), d.numbers("op_sel_hi", 1)], [d.numbers("neg_lo"), d.numbers("neg_hi")]
    clamp, operations = d.flag("clamp"), []
    for half in (0, 1):
        d.new_flow()
        if d.name == "v_pk_mov_b32":
            (target, kind), inputs = (d.operands[0], "u32"), [(d.operands[1 + half], "u32", selects[0][half])]
        else:
            (target, kind), *bound = _bind(row, d.operands)
            inputs = [(text, kind, upper) for (text, kind), upper in zip(bound, selects[half], strict=False)]
        readers = [
            d.source(text, kind, HIGH if upper else LOW, bool(negate)) if kind[1:] == "16"
            else d.source(_word(text, upper), kind, negate=bool(negate))
            for (text, kind, upper), negate in zip(inputs, negated[half], strict=False)
        ]  # fmt: skip
        sixteen = kind[1:] == "16"
        writer = d.target(target, kind, (LOW, HIGH)[half], True) if sixteen else d.target(_word(target, half), kind)
        operations.append(_Computation(readers, _finished(d, row, clamp), [writer]))
    return operations


def _word(text: str, upper: int) -> str:
    """One register of a pair. A constant fills the lower, and an integer's sign the upper."""
    if pair := re.fullmatch(r"([a-z]+)\[(\d+):\d+\]", text):
        return f"{pair[1]}{int(pair[2]) + upper}"
    if text in ("vcc", "exec"):
        return text + ("_lo", "_hi")[upper]
    return text if not upper else "-1" if re.fullmatch(r"-\d+", text) else "0"


def _mixed(d: Decoder) -> _Computation:
    """An fp32 FMA, any of whose operands may be fp16."""
    readers = [
        _then(d.source(text, "f16", HIGH if upper else LOW), lambda x: numbers.from_half(x.view(np.uint16)))
        if half
        else d.source(text, "f32")
        for text, half, upper in zip(d.operands[1:], d.numbers("op_sel_hi"), d.numbers("op_sel"), strict=False)
    ]
    part = {"v_fma_mix_f32": WHOLE, "v_fma_mixlo_f16": LOW, "v_fma_mixhi_f16": HIGH}.get(d.name)
    if part is None:
        raise Unsupported("it is not among the instructions that rooflab knows")
    writer = d.target(d.operands[0], d.name[-3:], part, part != WHOLE)
    return _Computation(readers, _finished(d, ROWS["v_fma_f32"], d.flag("clamp")), [writer])
