"""Instructions that add M0 to the number of a register. Compilers keep an array with a variable index in registers so.

RDNA has moves for it. On CDNA it is a mode, which applies to the vector instructions up to `s_set_gpr_idx_off`.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rooflab.emulator.code import Bits, Code
from rooflab.emulator.instructions.operands import Decoder, registers
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import AGPR, ALL_BITS, M0, VCC, VGPR, select
from rooflab.emulator.stops import Unsupported

# The compiler's longest array of registers.
_REACH = 32
# The operands in their order, as the mode names them.
_OPERANDS = ("DST", "SRC0", "SRC1", "SRC2")
_MOVE = re.compile(r"([sv])_movrel(s?)(d?)_(b32|b64)")
# No instruction can name a register from this number on, so these hold the operands while the instruction runs.
_SPARE = {"s": 200, "v": 600}


class _Indexed(NamedTuple):
    """`first` is the register at index 0, and `end` the first that the wave does not have."""

    spare: int
    first: int
    end: int

    @property
    def reached(self) -> range:
        return range(self.first, min(self.first + _REACH, self.end))

    def choices(self, index: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return ((self.first + each, index == each) for each in np.unique(index).tolist())

    def gather(self, waves: Waves, index: np.ndarray) -> None:
        """A register that the wave does not have reads as the first one."""
        value = waves.registers[VGPR * (self.first >= VGPR)]
        for key, chosen in self.choices(index):
            value = select(chosen, waves.registers[key], value) if key < self.end else value
        waves.registers[self.spare] = value

    def scatter(self, waves: Waves, index: np.ndarray) -> None:
        for key, chosen in self.choices(index):
            if key in self.reached:
                waves.registers[key] = select(chosen, waves.registers[self.spare], waves.registers[key])
            elif key < self.end:
                raise Unsupported(f"it writes a register at an index of {_REACH} or more")


def _modes(code: Code) -> dict[int, list[str]]:
    """The operands that are indexed, for each instruction from an `s_set_gpr_idx_on` to its end in the same block."""
    if "index modes" not in code.memo:
        modes = code.memo["index modes"] = {}
        for start in (at for at, each in enumerate(code.instructions) if each.name == "s_set_gpr_idx_on"):
            rest = range(start + 1, code.flow.block_at(start).stop)
            ends = (at for at in rest if code.instructions[at].name in ("s_set_gpr_idx_on", "s_set_gpr_idx_off"))
            named = [name for name in _OPERANDS if name in code.instructions[start].text]
            modes.update(dict.fromkeys(range(start, next(ends, start)), named))
    return code.memo["index modes"]


def set_index(d: Decoder) -> None:
    """M0 gets the index in its lowest byte, and the mode in bits 12 to 15."""
    if d.name == "s_set_gpr_idx_off":
        return
    if d.name not in ("s_set_gpr_idx_on", "s_set_gpr_idx_idx") or not (named := _modes(d.code).get(d.step.index)):
        raise Unsupported("only an index mode that ends before the next branch is emulated")
    mode = sum(0x1000 << (_OPERANDS.index(name) - 1) % 4 for name in named)
    index = d.source(d.operands[0], "u32", used=0xFF)
    d.writing("m0", 0xF0FF)

    def run(waves: Waves) -> None:
        waves.registers[M0] = waves.registers[M0] & 0xFFFF0F00 | index(waves) & 0xFF | mode

    d.step.run = run


def decode(d: Decoder, build: Callable[[], None]) -> bool:
    """Builds the step if it has an indexed operand, and says whether it has. `build` does so for plain operands."""
    if move := _MOVE.fullmatch(d.name):
        d.name, positions, used = f"{move[1]}_mov_{move[4]}", [0] * bool(move[3]) + [1] * bool(move[2]), ALL_BITS
    elif d.name.startswith("v_") and (named := _modes(d.code).get(d.step.index)):
        if d.step.unit == "matrix" or re.search(r"_co_|_64_|64$|div_scale|swap", d.name):
            raise Unsupported("it is not emulated with an index mode")
        positions, used = [n for n, text in enumerate(d.operands) if _OPERANDS[n % 4] in named and _is_vgpr(text)], 0xFF
    else:
        return False
    operands = [each for position in positions for each in _replaced(d, position)]
    build()
    run, written = d.step.run, {key for _, writes in d.step.flows for key, _ in writes}
    assert run
    _widen_flows(d, {each.spare: each for each in operands}, (M0, used))

    def indexed(waves: Waves) -> None:
        index = waves.registers[M0] & used
        is_guessed = waves.machine.dry and waves.unknown([M0])
        for each in operands:
            each.gather(waves, index)
        run(waves)
        for each in operands:
            if each.spare in written and not is_guessed:
                each.scatter(waves, index)
            waves.registers.pop(each.spare)

    d.step.run = indexed
    return True


def _is_vgpr(text: str) -> bool:
    return bool(re.search(r"\bv[\d\[]", text))


def _replaced(d: Decoder, position: int) -> list[_Indexed]:
    """Gives the instruction spare registers in place of that operand."""
    if not (keys := registers(text := d.operands[position])):
        raise Unsupported(f"its operand {text} is not emulated with an index")
    file = "v" if keys[0] >= VGPR else "s"
    first = _SPARE[file] + 4 * position
    d.operands[position] = f"{file}[{first}:{first + len(keys) - 1}]"
    end = min(AGPR, VGPR + d.code.kernel.descriptor.get("next_free_vgpr", AGPR)) if file == "v" else VCC
    return [_Indexed(*pair, end) for pair in zip(registers(d.operands[position]), keys, strict=True)]


def _widen_flows(d: Decoder, operands: dict[int, _Indexed], index: Bits) -> None:
    """It may read any register of an indexed input. Any of an indexed output may change, or keep its value."""
    flows = []
    for reads, writes in d.step.flows:
        inputs = [(each, bits) for key, bits in reads for each in (operands[key].reached if key in operands else [key])]
        inputs.append(index)
        flows.append((inputs, [each for each in writes if each[0] not in operands]))
        for key, bits in (each for each in writes if each[0] in operands):
            flows += [([*inputs, (each, bits)], [(each, bits)]) for each in operands[key].reached]
    d.step.flows, d.step.choices, d.step.compared, d.step.tracks_unknowns = flows, {}, (), False
    d.step.indexed = frozenset(key for each in operands.values() for key in each.reached)
