"""Branches, calls and the program counter, and the instructions that set the MODE register."""

import re
from collections.abc import Callable

import numpy as np

from rooflab.emulator.instructions.operands import Decoder
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import KNOWN, MODE, uniform
from rooflab.emulator.stops import Unsupported

CONTROL = re.compile(r"s_(c?branch\w*|endpgm|barrier(_wait)?|setpc_b64|swappc_b64|trap|sethalt)")


def _target(d: Decoder) -> int:
    if d.instruction.target not in d.code.kernel.index_at:
        raise Unsupported("it branches to an address that has no instruction")
    return d.code.kernel.index_at[d.instruction.target]


def _next_address(d: Decoder) -> Callable[[Waves], np.ndarray]:
    """The instructions that read the program counter are four bytes long."""
    offset = d.instruction.address + 4
    return lambda waves: uniform(waves.machine.image + offset, np.int64)


def get_pc(d: Decoder) -> None:
    write, address = d.target(d.operands[0], "i64"), _next_address(d)
    d.step.run = lambda waves: write(waves, address(waves), None)


def decode(d: Decoder) -> None:
    """A branch's `run` gives the index that each wave goes to next. The scheduler handles barriers, ends and traps."""
    step, following = d.step, d.step.index + 1
    step.is_control = True
    if condition := re.fullmatch(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)", d.name):
        wide = condition[1] != "scc" and d.lanes == 64
        value = d.bits(condition[1] + "_lo" * (condition[1] != "scc" and not wide), "u64" if wide else "u32")
        target = _target(d)
        on_zero, otherwise = (target, following) if condition[2] in ("0", "z") else (following, target)

        def branch(waves: Waves) -> int | np.ndarray:
            found = value(waves)
            if found.size == 1:
                return otherwise if found.item() else on_zero
            return np.where(found[..., 0], otherwise, on_zero)

        step.run = branch
    elif d.name == "s_branch":
        target = _target(d)
        step.run = lambda waves: target
    elif d.name in ("s_setpc_b64", "s_swappc_b64"):
        address = d.source(d.operands[-1], "i64")
        link = d.target(d.operands[0], "i64") if "swap" in d.name else None
        indices, back = d.code.kernel.index_at, _next_address(d)

        def jump(waves: Waves) -> np.ndarray:
            addresses = address(waves)[..., 0] - waves.machine.image
            targets = np.reshape([indices.get(each, -1) for each in addresses.ravel().tolist()], addresses.shape)
            if targets.min() < 0:
                raise Unsupported("it jumps to an address that has no instruction")
            if link:
                link(waves, back(waves), None)
                waves.registers.update((~key, KNOWN) for key, _ in step.writes)
            return targets

        step.run = jump
    elif "branch" in d.name:
        raise Unsupported("it is not among the instructions that rooflab knows")


def skip_vectors(d: Decoder) -> None:
    """While the chosen bit is set, vector instructions are not issued. So it is a branch to the next `s_setvskip`."""
    if d.operands[0] == "0":
        return
    if d.instruction.target is None:
        raise Unsupported("it is emulated only if nothing but vector instructions lead to the next one")
    value, bit = (d.source(text, "u32") for text in d.operands)
    target, following = _target(d), d.step.index + 1
    d.step.name, d.step.is_control = "s_cbranch_vskip", True
    d.step.run = lambda waves: np.where((value(waves) >> (bit(waves) & 31) & 1)[..., 0], target, following)


def set_mode(d: Decoder) -> None:
    """Of MODE, fp32 denormals (bits 4 and 5) and FP16_OVFL (23) may change."""
    if d.name in ("s_denorm_mode", "s_round_mode"):
        shift, width = 4 * (d.name == "s_denorm_mode"), 4
    elif field := re.fullmatch(r"hwreg\(HW_REG_(?:WAVE_)?MODE, (\d+), (\d+)\)", d.operands[0]):
        shift, width = int(field[1]), int(field[2])
    else:
        raise Unsupported(f"the register {d.operands[0]} is not emulated")
    value, mask = d.source(d.operands[-1], "u32"), ((1 << width) - 1) << shift

    def run(waves: Waves) -> None:
        old = waves.registers[MODE]
        waves.registers[MODE] = new = old ^ (old ^ value(waves) << shift) & mask
        if ((new ^ old) & (0xFFFFFFFF ^ 0x800030)).any():
            raise Unsupported("only rounding to nearest is emulated, with 16-bit and 64-bit denormals kept")

    d.step.run = run
