"""Finds lines with bank conflicts or scattered accesses. Whether they matter is for the time model to say."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rooflab.checks.counters import Tally
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.rules import Fault
from rooflab.checks.trace import Counters

_SECTOR = 64


class Suspect(NamedTuple):
    """A fault that is reported only if it is costly. Its `instructions` fetch `overfetch` times the bytes they use."""

    fault: Fault
    instructions: tuple[int, ...] = ()
    overfetch: float = 1


def bank_conflicts(tally: Tally, counters: Counters, front_end: FrontEnd) -> Iterator[Suspect]:
    """The lines that have a quarter of all the conflicts, or more."""
    instructions, usage = tally.machine.code.instructions, tally.trace.usage
    statement, total = tally.machine.code.kernel.statement, counters.lds_conflict_cycles
    statements = defaultdict(list)
    for index, each in usage.items() if total else ():
        if each.lds_cycles:
            statements[statement(index)].append(index)
    for indices in statements.values():
        if (cycles := sum(round(usage[index].lds_conflict_cycles) for index in indices)) >= total / 4:
            ways = 1 + cycles / sum(usage[index].lds_cycles for index in indices)
            place = instructions[max(indices, key=lambda index: usage[index].lds_conflict_cycles)].place
            message = f"bank conflicts make this line's LDS accesses take {ways:.1f} times as long"
            yield Suspect(
                Fault("bank-conflicts", place, message, f"{cycles:,} cycles", front_end.fixes["bank-conflicts"])
            )


def scattered_accesses(tally: Tally, front_end: FrontEnd) -> Iterator[Suspect]:
    """A line's instructions are taken together, since the cache serves what one fetched to the next."""
    machine, statements = tally.machine, defaultdict(list)
    for index, (access, _) in tally.samples.items():
        if not access.scalar:
            statements[machine.code.kernel.statement(index), access.allocation, access.kind].append(index)
    for (_, allocation, _), indices in statements.items():
        starts = np.concatenate([tally.samples[index][1] for index in indices])
        size, sectors = min(tally.samples[index][0].size for index in indices), len(np.unique(starts // _SECTOR))
        if sectors >= 16 and (used := len(np.unique(starts)) * size / (sectors * _SECTOR)) < 0.25:
            pointer = machine.pointer_to(allocation, int(starts[0]))
            name = f"`{pointer.name}`" if pointer else "memory"
            message = f"lanes lie far apart in {name}, and use {used:.0%} of each {_SECTOR}-byte cache line"
            place, cost = machine.code.instructions[indices[0]].place, f"{1 / used:.0f} times the bytes that it needs"
            fault = Fault("uncoalesced", place, message, cost, front_end.fixes["uncoalesced"])
            yield Suspect(fault, tuple(indices), 1 / used)
