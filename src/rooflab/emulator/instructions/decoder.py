"""Builds the Step of each instruction, by handing it to the module for its kind."""

import functools
import re

from rooflab.emulator.code import Code, Step
from rooflab.emulator.instructions import alu, control, indexing, lanes, lds, matrix, transfers
from rooflab.emulator.instructions.operands import Decoder
from rooflab.emulator.machine import Waves
from rooflab.emulator.stops import Unsupported
from rooflab.isa.instructions import Decoded
from rooflab.isa.kernel import Kernel

# Instructions that only advise the hardware's scheduler, or cover hazards of timing. They change no value.
_HINTS = re.compile(
    r"[sv]_nop|s_(sleep|setprio|clause|delay_alu|waitcnt_depctr|wait_alu)"
    r"|s_(set_inst_prefetch_distance|inst_prefetch|prefetch_\w+|dcache_(inv|wb)|icache_inv|gl1_inv"
    r"|barrier_signal|code_end)"
)


@functools.lru_cache(maxsize=256)
def code_of(kernel: Kernel) -> Code:
    """The same Code for each launch of a kernel, so that it is decoded once."""
    return Code(kernel, _step)


def _step(code: Code, index: int) -> Step:
    """An instruction that is not known is no fault until a wave reaches it."""
    instruction = code.instructions[index]
    decoded = instruction.decoded
    step = Step(index, instruction.name, decoded, queue=decoded.queue(code.architecture.generation))
    try:
        d = Decoder(instruction.text, step, code)
        step.name = d.name
        if not indexing.decode(d, build := functools.partial(_build, d, instruction.text)):
            build()
        if d.modifiers:
            raise Unsupported(f"its modifier {next(iter(d.modifiers))} is not known")
    except (Unsupported, IndexError, KeyError, ValueError) as error:
        reason = str(error) if isinstance(error, Unsupported) else "its operands are not of a known form"
        return Step(index, "unsupported", Decoded("vector"), functools.partial(_refuse, reason), tracks_unknowns=True)
    return step


def _refuse(reason: str, waves: Waves) -> None:
    raise Unsupported(reason)


def _build(d: Decoder, text: str) -> None:
    name, decoded = d.name, d.step.decoded
    if decoded.effect in ("cache", "fence"):
        d.modifiers.clear()
        d.step.queue = "load" if d.generation == 9 or name == "global_inv" else None
    elif decoded.effect == "wait" or _HINTS.fullmatch(name) or text == "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)":
        d.modifiers.clear()
    elif control.CONTROL.fullmatch(name):
        control.decode(d)
    elif name in ("s_getpc_b64", "s_get_pc_i64"):
        control.get_pc(d)
    elif name.startswith(("s_setreg", "s_denorm_mode", "s_round_mode")):
        control.set_mode(d)
    elif name.startswith("s_set_gpr_idx"):
        indexing.set_index(d)
    elif name == "s_setvskip":
        control.skip_vectors(d)
    elif decoded.unit == "matrix":
        matrix.decode(d)
    elif lanes.decode(d):
        return
    elif decoded.unit == "lds":
        lds.decode(d)
    elif decoded.effect in ("load", "store", "atomic"):
        transfers.decode(d)
    else:
        alu.decode(d, text)
