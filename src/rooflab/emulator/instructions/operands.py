"""From an instruction's text to functions that read and write its operands."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rooflab.emulator.code import Code, Step
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import AGPR, ALL_BITS, EXEC, M0, MODE, NULL, SCC, TTMP, VCC, VGPR, select, uniform
from rooflab.emulator.stops import Unsupported
from rooflab.isa.instructions import split_operands

Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray, np.ndarray | None], None]

# The kinds of operand. Besides these, "m" is a lane mask and "b" is SCC.
DTYPES: dict[str, np.dtype] = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "uif" for size in (2, 4, 8)}
_FILES = {"s": 0, "ttmp": TTMP, "v": VGPR, "a": AGPR}
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1), "scc": (SCC, 1), "src_scc": (SCC, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1), "flat_scratch_lo": (102, 1),
    "flat_scratch_hi": (103, 1), "null": (NULL, 1), "mode": (MODE, 1),
}  # fmt: skip
# Where flat addresses reach LDS and scratch. No allocation lies that high.
APERTURES = {"src_shared_base": 1 << 48, "src_private_base": 2 << 48}
_REGISTER = re.compile(r"(s|ttmp|v|a)(?:(\d+)(?:\.[lh])?|\[(\d+)(?::(\d+))?\])")


class Field(NamedTuple):
    """A run of bits within a register."""

    shift: int
    width: int

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.shift


WHOLE, LOW, HIGH = Field(0, 32), Field(0, 16), Field(16, 16)


def registers(text: str) -> range:
    """The keys that an operand names: none for a constant."""
    if named := _NAMED.get(text):
        return range(named[0], named[0] + named[1])
    if match := _REGISTER.fullmatch(text):
        first = int(match[2] or match[3])
        return range(_FILES[match[1]] + first, _FILES[match[1]] + int(match[4] or first) + 1)
    return range(0)


class Decoder:
    """Builds one Step. Whatever implements a modifier removes it, and one that is left over is an error."""

    def __init__(self, text: str, step: Step, code: Code) -> None:
        operands, modifiers = split_operands(text)
        self.name = re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", text.split()[0].lower())
        self.operands, self.modifiers = list(operands), dict(modifiers)
        self.step, self.code, self.architecture = step, code, code.architecture
        self.instruction = code.instructions[step.index]
        self.generation, self.lanes = code.architecture.generation or 0, code.architecture.wave_size

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list such as op_sel:[0,1], padded to four."""
        given = [int(each) for each in re.findall(r"\d+", self.modifiers.pop(name, ""))]
        return given + [default] * (4 - len(given))

    def keys_read(self) -> list[int]:
        """Those read so far. The step's own `reads` is cached, so it may be used only once the step is complete."""
        return [key for reads, _ in self.step.flows for key, _ in reads]

    def new_flow(self) -> None:
        self.step.flows.append(([], []))

    def reading(self, text: str, bits: int = ALL_BITS) -> range:
        keys = registers(text)
        self.step.flows[-1][0].extend((key, bits) for key in keys)
        return keys

    def writing(self, text: str, bits: int = ALL_BITS) -> range:
        if not (keys := registers(text)):
            raise Unsupported(f"its destination {text} is no register")
        self.step.flows[-1][1].extend((key, bits) for key in keys if key != NULL)
        return keys

    def constant(self, text: str, kind: str) -> int:
        """A constant's bits: 64 of them for a 64-bit operand, else 32."""
        size = DTYPES[kind].itemsize
        if text in APERTURES and size == 8:
            return APERTURES[text]
        if self.instruction.literal is not None and text == self.instruction.operands[-1]:
            return self.instruction.literal
        if literal := re.fullmatch(r"lit\((0x[0-9a-fA-F]+|\d+)\)?", text):  # It could have been an inline constant.
            return int(literal[1], 0) << 32 * (kind == "f64")
        if re.fullmatch(r"-?\d+\.\d+", text):
            value = 1 / (2 * np.pi) if text.startswith("0.159") else float(text)
            if size == 2 and "bf16" in self.name:
                return int(np.float32(value).view("u4")) >> 16
            if size == 4 and self.name in ("v_dot2_bf16_bf16", "v_dot2_f16_f16"):  # It fills both halves.
                return 0x10001 * self.constant(text, "f16")
            if self.name.startswith("v_dot") and kind[0] != "f":
                raise Unsupported(f"the operand {text} is not known")
            # An integer instruction of 16 bits sees the fp32 constant's.
            size = 4 if size == 2 and kind != "f16" and "f16" not in self.name else size
            return int(np.array(value, f"f{size}").view(f"u{size}"))
        if not re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)|null", text):
            raise Unsupported(f"the operand {text} is not known")
        number = 0 if text == "null" else int(text, 0)
        if kind == "f64" and 64 < number <= ALL_BITS:
            return number << 32
        return number % (1 << max(32, 8 * size))

    def bits(self, text: str, kind: str, used: int = ALL_BITS) -> Reader:
        """An operand's whole register or pair, unsigned."""
        wide = DTYPES[kind].itemsize == 8
        keys = self.reading(text, used) if text != "null" else range(0)
        if not keys:
            value = uniform(self.constant(text, kind), np.uint64 if wide else np.uint32)
            return lambda waves: value
        if len(keys) != 1 + wide:
            raise Unsupported(f"the operand {text} is not of {kind}'s size")
        if wide:
            return lambda waves: np.ascontiguousarray(waves.dwords(keys)).view(np.uint64)[..., 0]
        key = keys[0]
        return lambda waves: waves.registers[key]

    def source(
        self,
        text: str,
        kind: str,
        part: Field = WHOLE,
        negate: bool = False,
        used: int = ALL_BITS,
        move: Callable[[Waves, np.ndarray], np.ndarray] | None = None,
    ) -> Reader:
        """Reads an operand as `kind`: `move` across lanes, then `part`, then its absolute value and sign."""
        if kind == "b":
            self.reading(text)
            return lambda waves: waves.registers[SCC] != 0
        if kind == "m":
            if not (keys := self.reading(text + "_lo" if text in ("vcc", "exec") and self.lanes == 32 else text)):
                value = np.array([[[self.constant(text, "u64") >> lane & 1 for lane in range(self.lanes)]]], bool)
                return lambda waves: value
            return lambda waves: waves.mask(keys[0])
        match = re.fullmatch(r"(-(?![\d.])|neg\()?(\||abs\(|sext\()?(.*?)", text)
        assert match
        text = match[3].rstrip("|)") if match[1] or match[2] else text
        negate, absolute, extend = negate ^ bool(match[1]), match[2] in ("|", "abs("), match[2] == "sext("
        dtype = DTYPES[kind]
        if dtype.itemsize == 2 and part == WHOLE:
            part = LOW
        part = HIGH if text.endswith(".h") else part
        read = self.bits(text, kind, part.mask & used)
        if part == WHOLE and not (move or negate or absolute):
            return read if dtype.kind == "u" else lambda waves: read(waves).view(dtype)
        unsigned, sign = np.dtype(f"u{dtype.itemsize}"), 1 << (8 * dtype.itemsize - 1)

        def modified(waves: Waves) -> np.ndarray:
            value = move(waves, read(waves)) if move else read(waves)
            if extend:
                value = (value << (32 - part.shift - part.width)).view(np.int32) >> (32 - part.width)
            elif part != WHOLE:
                value = value >> part.shift if part.shift else value
                value = value & ((1 << part.width) - 1) if part.width < 8 * dtype.itemsize else value
            value = value.astype(unsigned, copy=False)
            value = value & (sign - 1) if absolute else value
            return (value ^ sign if negate else value).view(dtype)

        return modified

    def target(self, text: str, kind: str, part: Field = WHOLE, keeps_rest: bool = False) -> Writer:
        """Writes the active lanes of an operand. Bits outside `part` are kept or zeroed."""
        keys = self.writing(text, part.mask if keeps_rest else ALL_BITS)
        key, vector = keys[0], keys[0] >= VGPR
        if key == NULL:
            return lambda waves, value, active: None
        dtype = DTYPES.get(kind, DTYPES["u32"])
        if len(keys) != (self.lanes // 32 if kind == "m" else 1 + (dtype.itemsize == 8)):
            raise Unsupported(f"the operand {text} is not of {kind}'s size")
        unsigned, sets_exec = np.dtype(f"u{dtype.itemsize}"), key in (EXEC, EXEC + 1)

        def write(waves: Waves, value: np.ndarray, active: np.ndarray | None) -> None:
            if kind == "m":
                waves.set_mask(key, value if active is None else value & active)
            elif dtype.itemsize == 8:
                pair = np.ascontiguousarray(value, dtype)[..., None].view(np.uint32)
                waves.set_dwords(keys, pair, active if vector else None)
            else:
                value = value.astype(dtype, copy=False).view(unsigned).astype(np.uint32, copy=False)
                if part != WHOLE:
                    value = (value << part.shift) & part.mask
                    value = value | waves.registers[key] & (ALL_BITS ^ part.mask) if keeps_rest else value
                if active is not None and vector:
                    value = select(active, value, waves.registers[key])
                waves.registers[key] = value
            if sets_exec:
                waves.read_exec()

        return write
