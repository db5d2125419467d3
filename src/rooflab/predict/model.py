"""From a launch's work to its time on a card. book/manual/predict.md explains each term."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rooflab.errors import RooflabError, unknown
from rooflab.hardware.gpu import Gpu
from rooflab.isa.places import Place
from rooflab.predict import caches, steps, timeline
from rooflab.predict.caches import Traffic
from rooflab.predict.card import Card
from rooflab.predict.constants import CONSTANTS, Constants
from rooflab.predict.steps import Schedule, TimedStep
from rooflab.predict.timeline import Cost, Cycles
from rooflab.predict.work import Work

# What the model adds to the roofline, in the order in which they build on one another.
TERMS = ("launch", "issue", "rounds", "caches", "waits", "clock")
_SIMDS = 4
# A wait ends with its slowest access, so a few misses among its accesses make it as long as if all had missed.
_ACCESSES_A_WAIT = 4
_NOWHERE = Place("", 0)


class Estimate(NamedTuple):
    """`shares` divides the time by cause and source line; the launch itself has no line."""

    us: float
    shares: dict[tuple[str, Place], float]

    @property
    def causes(self) -> dict[str, float]:
        """Microseconds for launch, latency, matrix, vector, lds, cache, memory and spills, the largest first."""
        causes: dict[str, float] = defaultdict(float)
        for (cause, _), us in self.shares.items():
            causes[cause] += us
        return dict(sorted(causes.items(), key=lambda item: -item[1]))

    @property
    def bound(self) -> str:
        return next(iter(self.causes))


def _latency(flow: Traffic, card: Card, c: Constants) -> float:
    def waited(past: float) -> float:
        return 1 - (1 - min(1, past / max(flow.past_l1, 1))) ** _ACCESSES_A_WAIT

    l3 = c.l3_latency if card.l3_bytes else c.l2_latency
    return c.l2_latency + waited(flow.past_l2) * (l3 - c.l2_latency) + waited(flow.past_l3) * (c.memory_latency - l3)


def _cost(step: TimedStep, work: Work, latencies: Sequence[float], c: Constants) -> Cost:
    kind, access, waves = step.kind, step.access, work.waves
    on_simd = math.ceil(waves / _SIMDS)
    if kind == "alu":
        return Cost("vector", "vector", max(step.issues * c.issue, step.amount * on_simd), step.amount * waves / _SIMDS)
    if kind == "matrix":
        unit = "vector" if step.blocks == step.amount else "matrix"
        return Cost("matrix", unit, max(c.issue, step.blocks * on_simd), step.amount * waves / _SIMDS)
    if kind == "lds":
        busy = (step.amount / c.lds_bytes + access.conflict_cycles) * waves
        return Cost("lds", "lds", c.issue, busy, c.lds_latency)
    if kind in ("load", "store"):
        busy = max(step.amount / c.l1_bytes, access.lines * (c.l1_line if kind == "load" else c.store_line))
        if access.stream is None:
            return Cost("cache", "l1", c.issue, busy * waves, c.l1_latency)
        stream = work.streams[access.stream]
        latency = latencies[access.stream] if kind == "load" else c.l2_latency
        held = access.bytes * stream.fetched * latency / c.in_flight_bytes if kind == "load" else 0
        return Cost(
            "spills" if stream.allocation is None else "cache",
            "l1",
            c.issue * step.issues,
            busy * waves,
            latency,
            held * waves,
        )
    if kind == "argument":
        return Cost("latency", "", c.issue, 0, c.l1_latency if access.stream is None else latencies[access.stream])
    if kind == "fence":
        return Cost("latency", "", c.issue, 0, c.memory_latency)
    return Cost("latency", "", c.barrier if kind == "barrier" else c.issue)


def _demands(work: Work, schedule: Schedule, costs: Sequence[Cost], terms: Collection[str]) -> list[Cycles]:
    """How long one workgroup keeps each unit of a CU busy. The roofline counts only FLOPs."""
    demands: dict[str, Cycles] = defaultdict(lambda: defaultdict(float))
    for step, count, cost in zip(schedule.steps, schedule.counts, costs, strict=True):
        if busy := max(cost.busy, cost.held) if "issue" in terms else step.peak * work.waves / _SIMDS:
            demands[cost.unit][cost.cause, step.place] += busy * count
    return list(demands.values())


def _transfers(
    work: Work, flows: Sequence[Traffic], card: Card, c: Constants, terms: Collection[str]
) -> Iterator[Cycles]:
    """How long the bytes of the mean workgroup keep L2, the Infinity Cache and memory busy, each with its own hits."""
    peak = card.bytes_per_us / card.mhz
    levels = [("memory", [flow.least for flow in flows], peak)]
    if "caches" in terms:
        levels = [
            ("cache", [flow.past_l1 - flow.past_l2 for flow in flows], c.l2_bytes * card.multiprocessors),
            ("cache", [flow.past_l2 - flow.past_l3 for flow in flows], c.l3_speedup * peak),
            ("memory", [flow.past_l3 for flow in flows], c.memory_share * peak),
        ]
    for cause, amounts, rate in levels:
        cycles: Cycles = defaultdict(float)
        for stream, amount in zip(work.streams, amounts, strict=True):
            cycles["spills" if stream.allocation is None else cause, stream.place] += (
                max(0, amount) / rate / work.workgroups
            )
        yield cycles


def _join(times: Sequence[float], p: float) -> list[float]:
    """The p-norm of `times`, split into each time's share of it."""
    longest = max(times) or 1
    powers = [(time / longest) ** p for time in times]
    total = sum(powers) or 1
    return [longest * total ** (1 / p) * power / total for power in powers]


@functools.lru_cache(maxsize=8)
def _traffic(work: Work, card: Card, warm: bool) -> list[Traffic]:
    return caches.traffic(work, card, warm)


def _round(
    workgroups: int, lone: float, units: Sequence[float], moved: Sequence[float], matrix: float, card: Card,
    c: Constants, terms: Collection[str],
) -> list[float]:  # fmt: skip
    """The cycles of one round of workgroups that run together, split by cause: `lone`, then `units`, then `moved`.

    Those three are one workgroup's cycles: when it runs alone, on each unit of its CU, and at each level of memory.
    """
    per_cu = workgroups / card.multiprocessors
    crowd, p = math.ceil(per_cu) if "rounds" in terms else per_cu, math.inf
    if "waits" in terms:
        # A lone workgroup's time already holds its own use of each unit.
        crowd, p = (crowd**c.overlap - 1) ** (1 / c.overlap), c.overlap
    clock, core = 1.0, [lone, *(crowd * unit for unit in units)]
    for _ in range(4):
        cycles = _join([*(time / clock for time in core), *(time * workgroups for time in moved)], p)
        if "clock" in terms and matrix:
            clock = 1 - c.droop * min(1, matrix * per_cu / clock / sum(cycles))
    return cycles


def time_schedule(
    work: Work, schedule: Schedule, flows: Sequence[Traffic], card: Card, c: Constants, terms: Collection[str] = TERMS
) -> Estimate:
    latencies = [_latency(flow, card, c) if "caches" in terms else c.l2_latency for flow in flows]
    costs = [_cost(step, work, latencies, c) for step in schedule.steps]
    parts: list[Cycles] = [
        timeline.alone(schedule, costs) if "waits" in terms else {},
        *_demands(work, schedule, costs, terms),
        {("launch", _NOWHERE): c.dispatch * work.waves * ("launch" in terms)},
    ]
    in_cu = len(parts)
    parts += _transfers(work, flows, card, c, terms)
    totals = [sum(part.values()) for part in parts]
    lone, *units = (total * work.mean for total in totals[:in_cu])
    matrix = work.mean * sum(
        cost.busy * n for cost, n in zip(costs, schedule.counts, strict=True) if cost.cause == "matrix"
    )
    slots = card.multiprocessors * work.resident if "rounds" in terms else work.workgroups
    # The longest workgroup ends after the mean one.
    given = [totals[0] - lone] + [0.0] * (len(parts) - 1)
    for repeats, workgroups in ((work.workgroups // slots, slots), (1, work.workgroups % slots)):
        if repeats and workgroups:
            cycles = _round(workgroups, lone, units, totals[in_cu:], matrix, card, c, terms)
            given = [before + repeats * now for before, now in zip(given, cycles, strict=True)]
    shares: dict[tuple[str, Place], float] = defaultdict(float)
    if "launch" in terms:
        shares["launch", _NOWHERE] = c.launch_us + c.fetch * len(work.instructions) / card.mhz
    for part, total, cycles_given in zip(parts, totals, given, strict=True):
        for key, amount in part.items():
            shares[key] += amount / (total or 1) * cycles_given / card.mhz
    return Estimate(sum(shares.values()), {key: us for key, us in shares.items() if us})


def estimate(work: Work, gpu: Gpu, *, terms: Collection[str] = TERMS, warm: bool = False) -> Estimate:
    """The time of `work` on `gpu`, which may be any card of its target. With no `terms` it is the roofline's floor."""
    for term in terms:
        if term not in TERMS:
            raise unknown("term", term, TERMS)
    if gpu.arch != work.architecture.name:
        raise RooflabError(f"this launch was compiled for {work.architecture}, and the {gpu.name} is {gpu.arch}")
    card, constants = Card.of(gpu), CONSTANTS.get(work.architecture.family)
    if not card or not constants:
        raise RooflabError(f"the time model has no figures for the {gpu.name}")
    return time_schedule(work, steps.schedule_of(work), _traffic(work, card, warm), card, constants, terms)
