"""Which registers depend on a guess once its paths have rejoined."""

import functools
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np

from rooflab.emulator.code import Code, Step
from rooflab.emulator.dataflow import Dataflow, restores_exec, writes_exec
from rooflab.emulator.instructions.operands import registers
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import (
    ALL_BITS,
    EXEC,
    KNOWN,
    SCRATCH,
    UNKNOWN,
    VGPR,
    ZERO,
    Subset,
    is_kernel_state,
    marks_of,
    narrowed,
)

# The registers in which a function returns its results.
_RETURNED = range(VGPR, VGPR + 32)
_OPERAND = re.compile(r"\b(?:[sva]\d+|[sva]\[\d+:\d+\]|vcc(?:_lo|_hi)?)(?!\w)")


def same_on_every_path(code: Code, instructions: Collection[int], branch: int, end: int | None) -> frozenset[int]:
    """The registers that all the paths from a branch to `end` compute in the same way, or restore.

    The compiler often copies a computation that follows a branch into both its sides. This finds those by value
    numbering: equal instructions with equally numbered inputs give equal numbers.
    """
    flow, steps, first = code.flow, Dataflow.of(code).steps, code.flow.block_at(branch).start
    if end is None or branch in instructions:
        return frozenset()
    numbers: dict[Hashable, int] = {}
    # A register that no path has written has its key as its number, and computed values have negative ones.
    fresh, at_end = itertools.count(-1, -1), {first: dict[int, int]()}

    def arriving(start: int) -> list[dict[int, int]]:
        return [at_end[each] for each in flow.before[start] if each in at_end and _may_go(code, each, start)]

    def joined(start: int) -> dict[int, int]:
        states = arriving(start)
        values = {key: {state.get(key, key) for state in states} for key in set().union(*states)}
        return {key: found.pop() if len(found) == 1 else next(fresh) for key, found in values.items()}

    def execute(step: Step, state: dict[int, int]) -> None:
        inputs, written = tuple(state.get(key, key) for key, _ in step.reads), [key for key, _ in step.writes]
        is_partial = state.get(EXEC, EXEC) != EXEC or any(bits != ALL_BITS for _, bits in step.writes)
        if writes_exec(step):
            state.update((key, key if restores_exec(step) else next(fresh)) for key in written)
        elif re.fullmatch(r"[sv]_mov_b\d+", step.name) and len(inputs) == len(written) and not is_partial:
            state.update(zip(written, inputs, strict=True))
        else:
            is_pure = step.unit != "lds" and not step.crosses_lanes and not step.name.startswith("scratch")
            text = _OPERAND.sub("", code.instructions[step.index].text)
            for position, key in enumerate(written):
                is_new = not is_pure or (is_partial and key >= VGPR)
                state[key] = next(fresh) if is_new else numbers.setdefault((text, inputs, position), next(fresh))

    starts = [start for start in flow.blocks if start in instructions]
    # A header's rank is that of its first instruction, which comes last in its loop.
    for start in sorted(starts, key=lambda start: min(code.flow_ranks[each] for each in _extent(code, start))):
        state = joined(start)
        if loop := flow.loops.get(start):
            state.update((key, next(fresh)) for index in flow.instructions_of(loop) for key, _ in steps[index].writes)
        for index in flow.blocks[start]:
            execute(steps[index], state)
        at_end[start] = state
    states = arriving(end)
    return frozenset(key for key in set().union(*states) if len({state.get(key, key) for state in states}) == 1)


def _may_go(code: Code, start: int, target: int) -> bool:
    """The compiler tests EXEC for a branch that it knows the way of, in a block that does not change EXEC."""
    block = code.flow.blocks[start]
    name = code.steps[block[-1]].name
    if not name.startswith("s_cbranch_exec") or any(writes_exec(code.steps[index]) for index in block):
        return True
    return target == code.flow.after[start][0 if name.endswith("nz") else -1]


def _extent(code: Code, start: int) -> Iterable[int]:
    loop = code.flow.loops.get(start)
    return code.flow.instructions_of(loop) if loop else [start]


@functools.lru_cache(maxsize=256)
def _written(code: Code, instructions: frozenset[int]) -> dict[int, list[int] | None]:
    """The registers that these instructions write. For one that holds spilled SGPRs, the lanes that they write."""
    written: dict[int, list[int] | None] = {}
    for index in instructions:
        step, instruction = code.steps[index], code.instructions[index]
        if step.name == "s_swappc_b64":
            written.update(dict.fromkeys(_RETURNED))
        elif step.name.startswith("scratch_store"):
            first = SCRATCH + int(instruction.modifiers.get("offset", "0"), 0) // 4
            written.update(dict.fromkeys(range(first, first + len(registers(instruction.operands[1])))))
        elif step.name == "v_writelane_b32" and instruction.operands[2].isdigit():
            if (lanes := written.setdefault(step.writes[0][0], [])) is not None:
                lanes.append(int(instruction.operands[2]))
        else:
            written.update(dict.fromkeys(key for key, _ in step.writes))
    return written


def forget_results(
    waves: Waves, before: tuple[Subset, Mapping[int, np.ndarray]] | None, not_run: frozenset[int], same: Collection[int]
) -> None:
    """Marks registers as unknown once a guess has rejoined.

    They are those that changed since `before` the guess, and those that the instructions in `not_run` would have
    written. The registers in `same` have one value on both sides, and stay known.
    """
    file, kept = waves.registers, {*same, EXEC, EXEC + 1}
    marks = {
        key: UNKNOWN if lanes is None else marks_of(np.isin(np.arange(waves.lanes), lanes)[None, None])
        for key, lanes in _written(waves.machine.code, not_run).items()
    }
    if before:
        who, old = before
        for key, value in waves.snapshot().items():
            if not is_kernel_state(key) or file[~key] is UNKNOWN or key in kept or marks.get(key) is UNKNOWN:
                continue
            if value is not old.get(key) or old.get(~key, KNOWN) is not file[~key]:
                old_value, old_marks = (narrowed(old.get(each, ZERO), who, waves.subset) for each in (key, ~key))
                marks[key] = marks_of((value != old_value) | (old_marks | marks.get(key, KNOWN) != 0))
    for key, unknown in marks.items():
        if key not in kept and unknown is not KNOWN:
            file[~key] = unknown if file[~key] is KNOWN or unknown is UNKNOWN else marks_of(file[~key] | unknown != 0)
