"""From an instruction's text to functions that read and write its operands."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.waves import AGPR, ALL_BITS, EXEC, M0, MODE, NULL, SCC, TTMP, VCC, VGPR, Waves, select, uniform
from rooflab.hardware.architectures import Architecture
from rooflab.isa.program import Instruction, split_operands

Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray, np.ndarray | None], None]
Bits = tuple[int, int]  # a register, and which of its bits

# The kinds of operand. Besides these, "m" is a lane mask and "b" is SCC.
DTYPES: dict[str, np.dtype] = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "uif" for size in (2, 4, 8)}
_FILES = {"s": 0, "ttmp": TTMP, "v": VGPR, "a": AGPR}
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1), "scc": (SCC, 1), "src_scc": (SCC, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1), "flat_scratch_lo": (102, 1),
    "flat_scratch_hi": (103, 1), "null": (NULL, 1), "mode": (MODE, 1),
}  # fmt: skip
_REGISTER = re.compile(r"(s|ttmp|v|a)(?:(\d+)(?:\.[lh])?|\[(\d+)(?::(\d+))?\])")
_SYMBOL = re.compile(r"([\w.$]+)@rel32@(lo|hi)\+(\d+)|\((\.LBB\w+)-\.Lpost_getpc\d+\)(&4294967295|>>32)")


class Unsupported(Exception):
    """The emulator does not know what this instruction does."""


class Field(NamedTuple):
    """A run of bits within a register."""

    shift: int
    width: int

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.shift


WHOLE, LOW, HIGH = Field(0, 32), Field(0, 16), Field(16, 16)


@dataclass(frozen=True)
class Context:
    """What decoding needs to know of the whole program. `s_getpc_b64` gives 0 here, so that symbols are absolute."""

    architecture: Architecture
    instructions: Sequence[Instruction]
    symbols: Mapping[str, int]
    word_atomics: Collection[int]  # instructions of atomics that may update an element through the dword that holds it
    follows_mode: bool  # whether MODE may ever differ from IEEE arithmetic


class Choice(NamedTuple):
    """A result that a lane mask picks from two inputs, the one for a false lane first. A constant has no key."""

    mask: int
    keys: Sequence[int | None]
    readers: Sequence[Reader]


@dataclass(eq=False)
class Step:
    """A decoded instruction.

    `flows` pairs inputs with the outputs that depend on them. `queue` names the counter that it is waited for by, and
    `compared` reads a comparison's two sides. `choices` has the flows that only pick an input, by their numbers.

    A memory instruction tracks unknown values itself. One of global memory reads its `address` from those registers,
    and `check` makes its access without moving any data. It is `coherent` if it reads what other workgroups write.
    """

    index: int
    name: str
    run: Callable[[Waves], Any] | None = None
    unit: str = "vector"
    flops: int = 0
    flows: list[tuple[list[Bits], list[Bits]]] = field(default_factory=lambda: [([], [])])
    crosses_lanes: bool = False
    tracks_unknowns: bool = False
    queue: str = ""
    writes_lds: bool = False
    waits: Mapping[str, int] = field(default_factory=dict)
    compared: Sequence[Reader] = ()
    choices: dict[int, Choice] = field(default_factory=dict)
    address: Sequence[int] = ()
    check: Callable[[Waves], None] | None = None
    coherent: bool = False

    @functools.cached_property
    def reads(self) -> list[Bits]:
        return [bits for reads, _ in self.flows for bits in reads]

    @functools.cached_property
    def writes(self) -> list[Bits]:
        return [bits for _, writes in self.flows for bits in writes]


def registers(text: str) -> range:
    """The keys that an operand names: none for a constant."""
    if named := _NAMED.get(text):
        return range(named[0], named[0] + named[1])
    if match := _REGISTER.fullmatch(text):
        first = int(match[2] or match[3])
        return range(_FILES[match[1]] + first, _FILES[match[1]] + int(match[4] or first) + 1)
    return range(0)


class Decoder:
    """Builds one Step. Each modifier must be taken by something that knows its meaning."""

    def __init__(self, text: str, step: Step, context: Context) -> None:
        operands, modifiers = split_operands(text)
        self.name = re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", text.split()[0].lower())
        self.operands, self.modifiers = list(operands), dict(modifiers)
        self.step, self.context, self.architecture = step, context, context.architecture
        self.generation, self.lanes = context.architecture.generation or 0, context.architecture.wave_size

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list such as op_sel:[0,1], padded to four."""
        given = [int(each) for each in re.findall(r"\d+", self.modifiers.pop(name, ""))]
        return given + [default] * (4 - len(given))

    def keys_read(self) -> list[int]:
        """So far. The step's own `reads` and `writes` are for when it is complete."""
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
        if symbol := _SYMBOL.fullmatch(text):
            if (address := self.context.symbols.get(symbol[1] or symbol[4])) is None:
                raise Unsupported(f"{symbol[1]} is not in this program")
            if symbol[2] == "hi" or symbol[5] == ">>32":
                return address >> 32
            if symbol[3]:
                # The addend includes the bytes from the end of `s_getpc_b64` to this constant, four an instruction.
                before = self.context.instructions[max(0, self.step.index - 8) : self.step.index]
                address += int(symbol[3]) - 4 * (1 + [each.name for each in reversed(before)].index("s_getpc_b64"))
            return address & ALL_BITS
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
