"""One wave on each SIMD of a CU, alone: they issue in order, queue for the units, and stall at each wait."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rooflab.isa.places import Place
from rooflab.predict.steps import Schedule

# A loop settles once its loads are as far ahead as they get, into a pattern that may be two or three iterations long.
_SETTLING, _PATTERN = 2, 6

# Cycles, by what they are spent on and by source line.
Cycles = dict[tuple[str, Place], float]


class Cost(NamedTuple):
    """A step's cycles. A wave takes `issue`, its unit is `busy` for all those waves, and `latency` follows.

    A CU can have only so many bytes in flight. By Little's law, a load takes up that capacity for `held` cycles.
    """

    cause: str
    unit: str
    issue: float
    busy: float = 0
    latency: float = 0
    held: float = 0


def alone(schedule: Schedule, costs: Sequence[Cost]) -> Cycles:
    """Where the time of those waves goes. A stall is put down to the access that it waits for."""
    steps, now, room = schedule.steps, 0.0, 0.0
    queued, idle = [0.0] * len(steps), [0.0] * len(steps)
    free: dict[str, float] = defaultdict(float)
    # The accesses that no wait has covered: when each is done, and its step.
    queues: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def drain(queue: list[tuple[float, int]], left: int, weight: float) -> float:
        done, number = max(queue[: len(queue) - left])
        del queue[: len(queue) - left]
        if done <= now:
            return now
        latency = min(done - now, costs[number].latency)
        idle[number] += latency * weight
        queued[number] += (done - now - latency) * weight
        return done

    priced = [(step.waits, step.queue, *cost[1:]) for step, cost in zip(steps, costs, strict=True)]
    for run, repeats in schedule.runs:
        for iteration in range(min(repeats, _SETTLING + _PATTERN)):
            weight = 1 if iteration < _SETTLING else max(1, (repeats - _SETTLING) / _PATTERN)
            for number in run:
                waits, queue, unit, issue, busy, latency, held = priced[number]
                if queue:
                    free[unit] = max(now, free[unit]) + busy
                    room = max(now, room) + held
                    queues[queue].append((max(free[unit] + latency, room if held else 0), number))
                elif unit == "matrix":
                    start = max(now, free[unit])
                    queued[number] += (start - now) * weight
                    now, free[unit] = start, start + busy
                for name, left in waits:
                    if len(queues[name]) > left:
                        now = drain(queues[name], left, weight)
                now += issue
    for last in filter(None, queues.values()):
        now = drain(last, 0, 1)
    spent: Cycles = defaultdict(float)
    for step, cost, count, in_queue, in_flight in zip(steps, costs, schedule.counts, queued, idle, strict=True):
        spent[cost.cause, step.place] += cost.issue * count + in_queue
        if in_flight:
            spent["latency" if cost.cause == "cache" else cost.cause, step.place] += in_flight
    return spent
