"""How many instructions a launch would execute, by a dry run of its workgroups' scalar instructions."""

import math

from rooflab.checks.front_end import FrontEnd
from rooflab.dry import sampling
from rooflab.dry.dry_pass import DryPass
from rooflab.dry.limit import Length
from rooflab.dry.survey import BUDGET
from rooflab.emulator.machine import Machine

_WORKGROUPS = 4096


def length_of(emulated: Machine, front_end: FrontEnd, with_values: bool) -> Length | None:
    """Counts a launch that is being emulated. None if the count takes too long.

    If `with_values`, memory that the launch has not written so far is known to the count. Otherwise all is unknown.
    """
    setup, flow = emulated.setup, emulated.code.flow
    dry = DryPass(setup, front_end, next(sampling.spread(emulated.count, _WORKGROUPS)), "scalars", allowed=BUDGET / 2)
    machine, tally, unknown = dry.machine, dry.tally, emulated.written if with_values else setup.memory.slots.values()
    machine.written = {each for each in unknown if each.slots}
    has_ended = dry.run()
    if dry.loops.endless is not None:
        return Length(math.inf, math.inf, math.inf, dry.loops.endless, is_endless=True)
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
    steps = ((step, count) for start, count in starts.items() for step in machine.code.block(start).steps)
    flops = sum(step.flops * count for step, count in steps if step.unit == "matrix") / machine.count
    waves = emulated.count * setup.waves
    return Length(certain.mean() * waves, certain.max(), everything.max(), index, matrix_flops=flops * waves)
