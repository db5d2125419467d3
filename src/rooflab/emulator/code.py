"""A Program, decoded a block at a time as waves reach it."""

import functools
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooflab.emulator import alu, lanes, lds, matrix, transfers
from rooflab.emulator.memory import CONSTANTS
from rooflab.emulator.operands import Context, Decoder, Step, Unsupported
from rooflab.emulator.waves import KNOWN, MODE, Waves
from rooflab.hardware.architectures import architecture_of_target
from rooflab.isa.places import Place
from rooflab.isa.program import Instruction, Program

# Instructions that steer the scheduler, the caches or hazards of timing, and change no value.
_HINTS = re.compile(
    r"[sv]_nop|s_(sleep|setprio|clause|delay_alu|waitcnt_(depctr|vscnt)|wait_(alu|storecnt|samplecnt|bvhcnt|expcnt))"
    r"|s_(set_inst_prefetch_distance|inst_prefetch|prefetch_\w+|dcache_(inv|wb)|icache_inv|barrier_signal|code_end)"
    r"|buffer_(wbl2|inv|invl2|wbinvl1(_vol)?|gl[01]_inv)|global_(inv|wb|wbinv)"
)
_CONTROL = re.compile(r"s_(c?branch\w*|endpgm|barrier(_wait)?|setpc_b64|swappc_b64|trap|sethalt)")
_COUNTERS = {"vm": ("vm",), "load": ("vm",), "lgkm": ("ds", "sm"), "ds": ("ds",), "km": ("sm",), "store": (), "exp": ()}
_BLOCK_COST, _COSTS = 2, {"memory": 20, "lds": 10, "matrix": 4}


@dataclass(eq=False)
class Block:
    """Instructions that run one after another. Only the last may branch, wait at a barrier or end the wave."""

    start: int
    steps: list[Step]
    control: Step | None
    places: list[Place]

    @property
    def indices(self) -> range:
        return range(self.start, self.start + len(self.steps))

    @functools.cached_property
    def by_line(self) -> dict[Place, Counter[str]]:
        """Each line's instructions by unit, and its FLOPs."""
        counts: dict[Place, Counter[str]] = defaultdict(Counter)
        for step, place in zip(self.steps, self.places, strict=True):
            counts[place][step.unit] += 1
            counts[place]["flops"] += step.flops
        return counts

    @functools.cached_property
    def cost(self) -> int:
        """About how long it takes to emulate for a few waves, in simple instructions."""
        return _BLOCK_COST + sum(_COSTS.get(step.unit, 1) * (1 + ("atomic" in step.name)) for step in self.steps)

    @functools.cached_property
    def runs(self) -> list[tuple[int, Callable[[Waves], Any]]]:
        """The index and the action of each instruction that does something, but for the last one's branch."""
        return [(step.index, step.run) for step in self.steps if step.run and step is not self.control]


def _word_atomics(instructions: Sequence[Instruction]) -> set[int]:
    """The compare-and-swaps and packed atomics, with the loads that start their loops.

    Such a load has its atomic's line, and its column too unless it has inherited another's: then it has its address.
    """
    atomics = defaultdict(list)
    for each in instructions:
        if re.search("_atomic_(cmpswap|pk_add)", each.name):
            atomics[each.place].append(each)

    def belongs(each: Instruction, atomic: Instruction) -> bool:
        address = {operand for operand in each.operands[1:] if operand[0] in "sv"}
        return each.column == atomic.column or address <= set(atomic.operands)

    return {at for at, each in enumerate(instructions) if any(belongs(each, one) for one in atomics[each.place])}


class Code:
    """An instruction's address is its index. `memo` keeps what observers work out about the code, between launches."""

    def __init__(self, program: Program) -> None:
        self.instructions = program.instructions
        self.architecture = architecture_of_target(program.arch)
        symbols, constants = dict(program.labels), bytearray()
        for name, data in program.data.items():
            symbols[name] = CONSTANTS + len(constants)
            constants += data + bytes(-len(data) % 64 + 64)
        self.constants = np.frombuffer(constants, np.uint8)
        sets_mode = any(each.name.startswith(("s_setreg", "s_denorm_mode")) for each in program.instructions)
        follows_mode = sets_mode or program.descriptor["float_denorm_mode_32"] != 3
        word_atomics = _word_atomics(self.instructions)
        self.context = Context(self.architecture, self.instructions, symbols, word_atomics, follows_mode)
        self.swaps = any("atomic_cmpswap" in each.name for each in self.instructions)
        self.calls_host = any(each.kind == "hidden_hostcall_buffer" for each in program.parameters)
        self.entry = program.labels[program.name]
        self.flow = program.flow
        self._blocks: dict[int, Block] = {}
        self.steps: dict[int, Step] = {}
        self.memo: dict[str, Any] = {}

    @classmethod
    def of(cls, program: Program) -> "Code":
        if program not in _DECODED:
            _DECODED[program] = cls(program)
        return _DECODED[program]

    @functools.cached_property
    def flow_ranks(self) -> np.ndarray:
        """Each instruction's place in the order of the control flow."""
        return np.argsort([*self.flow.order, len(self.instructions)])

    def block(self, start: int) -> Block:
        if (block := self._blocks.get(start)) is None:
            steps, control = list[Step](), None
            for index in range(start, len(self.instructions)):
                if control or (steps and index in self.flow.blocks):
                    break
                self.steps[index] = step = self._decode(index)
                steps.append(step)
                control = step if _CONTROL.fullmatch(step.name) else None
            block = self._blocks[start] = Block(
                start, steps, control, [self.instructions[step.index].place for step in steps]
            )
        return block

    def all_steps(self) -> list[Step]:
        steps: list[Step] = []
        while len(steps) < len(self.instructions):
            steps += self.block(len(steps)).steps
        return steps

    def _decode(self, index: int) -> Step:
        """An instruction that is not known is no fault until a wave reaches it."""
        name, text, *_ = self.instructions[index]
        step = Step(index, name, unit="scalar" if name.startswith("s_") else "vector")
        try:
            d = Decoder(text, step, self.context)
            step.name = d.name
            _build(d, text)
            if d.modifiers:
                raise Unsupported(f"its modifier {next(iter(d.modifiers))} is not known")
        except (Unsupported, IndexError, KeyError, ValueError) as error:
            reason = str(error) if isinstance(error, Unsupported) else "its operands are not of a known form"
            return Step(index, "unsupported", functools.partial(_refuse, reason), tracks_unknowns=True)
        return step


_DECODED: "weakref.WeakKeyDictionary[Program, Code]" = weakref.WeakKeyDictionary()


def _refuse(reason: str, waves: Waves) -> None:
    raise Unsupported(reason)


def _build(d: Decoder, text: str) -> None:
    name = d.name
    if _HINTS.fullmatch(name) or text == "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)":
        d.modifiers.clear()
        if name.startswith(("buffer", "global")):
            d.step.unit, d.step.queue = "memory", "vm" if d.generation == 9 or name == "global_inv" else ""
    elif name.startswith("s_wait"):
        d.modifiers.clear()
        d.step.waits = _waits(d, text)
    elif _CONTROL.fullmatch(name):
        _control(d)
    elif name.startswith(("s_setreg", "s_denorm_mode", "s_round_mode")):
        _set_mode(d)
    elif name.startswith(("v_mfma", "v_wmma")):
        matrix.decode(d)
    elif lanes.decode(d):
        return
    elif name.startswith("ds_"):
        lds.decode(d)
    elif name.startswith(("s_load", "global_", "flat_", "buffer_", "scratch_")):
        transfers.decode(d)
    else:
        alu.decode(d, text)


def _waits(d: Decoder, text: str) -> dict[str, int]:
    """How many operations of each queue may still be in flight."""
    counts = re.findall(r"(\w+)cnt\((\d+)\)", text)
    if text == "s_waitcnt 0":
        counts = [("vm", 0), ("lgkm", 0)]
    elif names := re.findall(r"_([a-z]+)cnt", d.name.removeprefix("s_waitcnt").removeprefix("s_wait")):
        number = int(d.operands[-1], 0)
        counts = [(names[0], number)] if len(names) == 1 else [(names[0], number >> 8 & 63), (names[1], number & 63)]
    if not counts:
        raise Unsupported("its counters are not known")
    return {queue: int(count) for name, count in counts for queue in _COUNTERS[name]}


def _control(d: Decoder) -> None:
    """`run` gives the index that each wave goes to next. The scheduler acts on those that have none."""
    step, following = d.step, d.step.index + 1
    if condition := re.fullmatch(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)", d.name):
        wide = condition[1] != "scc" and d.lanes == 64
        value = d.bits(condition[1] + "_lo" * (condition[1] != "scc" and not wide), "u64" if wide else "u32")
        target = d.context.symbols[d.operands[0]]
        on_zero, otherwise = (target, following) if condition[2] in ("0", "z") else (following, target)

        def branch(waves: Waves) -> int | np.ndarray:
            found = value(waves)
            if found.size == 1:
                return otherwise if found.item() else on_zero
            return np.where(found[..., 0], otherwise, on_zero)

        step.run = branch
    elif d.name == "s_branch":
        target = d.context.symbols[d.operands[0]]
        step.run = lambda waves: target
    elif d.name in ("s_setpc_b64", "s_swappc_b64"):
        address = d.source(d.operands[-1], "i64")
        link = d.target(d.operands[0], "i64") if "swap" in d.name else None

        def jump(waves: Waves) -> np.ndarray:
            targets = address(waves)[..., 0]
            if link:
                link(waves, np.full((1, 1, 1), following), None)
                waves.registers.update((~key, KNOWN) for key, _ in step.writes)
            return targets

        step.run = jump
    elif "branch" in d.name:
        raise Unsupported("it is not among the instructions that rooflab knows")


def _set_mode(d: Decoder) -> None:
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
