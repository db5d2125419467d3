"""How many instructions a launch would execute, by a dry run of its programs' scalar instructions."""

import math

from rooflab.emulator.dry import sampling
from rooflab.emulator.dry.survey import BUDGET, address_pass, scalar_machine
from rooflab.emulator.limit import Length
from rooflab.emulator.machine import Machine

_PROGRAMS = 4096


def length_of(emulated: Machine, with_values: bool) -> Length | None:
    """With values, it reads the tensors that the launch has not written so far. None if the count takes too long."""
    dispatch, memory, flow = emulated.dispatch, emulated.memory, emulated.code.flow
    ids = next(sampling.spread(math.prod(dispatch.grid), _PROGRAMS))
    machine = scalar_machine(emulated.program, memory, dispatch, ids)
    machine.written = {each for each in (emulated.written if with_values else memory.slots.values()) if each.slots}
    (dry, has_ended), tally = address_pass(machine, "scalars", BUDGET / 2), machine.tally
    if dry.endless is not None:
        return Length(math.inf, math.inf, math.inf, dry.endless, is_endless=True)
    if not has_ended:
        return None
    guessed = frozenset().union(*(each.instructions for each in dry.guesses.made()))
    certain, everything = tally.by_workgroup(without=guessed)[0], tally.by_workgroup()[0]
    starts = tally.executions()

    def iterations(header: int) -> float:
        parent = flow.loops[header].parent
        return starts.get(header, 0) / (starts.get(parent.header if parent else machine.code.entry) or 1)

    header = max(flow.loops, key=iterations, default=None)
    index = machine.code.entry if header is None else flow.last_branch(flow.loops[header])
    return Length(certain.mean() * emulated.count * dispatch.warps, certain.max(), everything.max(), index)
