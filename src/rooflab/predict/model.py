"""From a launch's work to its time on a card. book/manual/predict.md explains each term."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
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
from rooflab.predict.work import LINE, Stream, Work

# What the model adds to the roofline, in the order in which they build on one another.
TERMS = ("launch", "issue", "rounds", "caches", "waits", "clock")
_SIMDS = 4
# A wait ends with its slowest access, so a few misses among its accesses make it as long as if all had missed.
_ACCESSES_A_WAIT = 4
_MANY_WORKGROUPS = 64
_NOWHERE = Place("", 0)


class Estimate(NamedTuple):
    """`shares` divides the time by cause and source line; the launch itself has no line."""

    us: float
    shares: dict[tuple[str, Place], float]

    @property
    def causes(self) -> dict[str, float]:
        """Microseconds for launch, latency, matrix, vector, lds, cache, memory, atomics and spills, largest first."""
        causes: dict[str, float] = defaultdict(float)
        for (cause, _), us in self.shares.items():
            causes[cause] += us
        return dict(sorted(causes.items(), key=lambda item: -item[1]))

    @property
    def bound(self) -> str:
        return next(iter(self.causes))


def _layers(work: Work) -> int:
    """How many of a workgroup's waves share a SIMD. They fill each other's stalls, as other workgroups do."""
    return math.ceil(work.waves / _SIMDS)


def _latency(stream: Stream, flow: Traffic, card: Card, c: Constants) -> float:
    def waited(share: float) -> float:
        return 1 - (1 - min(1, share)) ** _ACCESSES_A_WAIT

    l3, fetched = c.l3_latency if card.l3_bytes else c.l2_latency, max(flow.past_l1, 1)
    past_l2 = waited(flow.past_l2 / fetched) * (l3 - c.l2_latency)
    past_l3 = waited(flow.past_l3 / fetched) * (c.memory_latency - l3)
    return c.l1_latency + waited(stream.fetched) * (c.l2_latency - c.l1_latency + past_l2 + past_l3)


def _access_cost(step: TimedStep, work: Work, latencies: Sequence[float], c: Constants) -> Cost:
    access, waves, is_load = step.access, work.waves / _layers(work), step.kind == "load"
    lookups = access.lines * (access.skew * c.l1_line if is_load else c.store_line)
    if access.stream is None:
        return Cost("cache", "l1", c.issue, step.amount / c.l1_bytes * waves, c.l1_latency)
    stream, busy = work.streams[access.stream], max(access.bytes / c.l1_bytes, lookups)
    latency = latencies[access.stream] if is_load else c.l2_latency
    held = access.bytes * stream.fetched * latency / c.in_flight_bytes if is_load else 0
    cause = "spills" if stream.allocation is None else "cache"
    return Cost(cause, "l1", c.issue * step.issues, busy * waves, latency, held * waves)


def _cost(step: TimedStep, work: Work, latencies: Sequence[float], c: Constants) -> Cost:
    """For one wave on each SIMD."""
    kind, access = step.kind, step.access
    if kind == "alu":
        cycles = step.amount / c.vector_share
        return Cost("vector", "vector", max(step.issues * c.issue, cycles), cycles)
    if kind == "matrix":
        unit = "vector" if step.blocks == step.amount else "matrix"
        return Cost("matrix", unit, max(c.issue, step.blocks), step.amount)
    if kind == "lds":
        busy = (step.amount / c.lds_bytes + access.conflict_cycles) * work.waves / _layers(work)
        return Cost("lds", "lds", c.issue, busy, c.lds_latency)
    if kind in ("load", "store"):
        return _access_cost(step, work, latencies, c)
    if kind == "argument":
        return Cost("latency", "", c.issue, 0, c.l1_latency if access.stream is None else latencies[access.stream])
    if kind == "fence":
        return Cost("latency", "", c.issue, 0, c.memory_latency)
    return Cost("latency", "", c.barrier if kind == "barrier" else 0)


def _demands(work: Work, schedule: Schedule, costs: Sequence[Cost], terms: Collection[str]) -> dict[str, Cycles]:
    """How long one workgroup keeps each unit of a CU busy. The roofline counts only FLOPs."""
    demands: dict[str, Cycles] = {unit: defaultdict(float) for unit in ("vector", "matrix", "lds", "l1")}
    for step, count, cost in zip(schedule.steps, schedule.counts, costs, strict=True):
        if busy := max(cost.busy, cost.held) if "issue" in terms else step.peak:
            times = work.waves / _SIMDS if cost.unit in ("vector", "matrix") else _layers(work)
            demands[cost.unit][cost.cause, step.place] += busy * times * count
    return demands


def _transfer(work: Work, flows: Sequence[Traffic], card: Card, c: Constants, terms: Collection[str]) -> Cycles:
    """How long the bytes of the mean workgroup keep L2, the Infinity Cache or memory busy, whichever is slowest."""
    peak = card.bytes_per_us / card.mhz
    levels = [("memory", [flow.least for flow in flows], peak)]
    if "caches" in terms:
        levels = [
            ("memory", [flow.past_l3 for flow in flows], c.memory_share * peak),
            ("cache", [flow.past_l2 for flow in flows], c.l3_speedup * peak),
            ("cache", [flow.past_l1 for flow in flows], c.l2_bytes * card.multiprocessors),
        ]
    cause, amounts, rate = max(levels, key=lambda level: sum(level[1]) / level[2])
    cycles: Cycles = defaultdict(float)
    for stream, amount in zip(work.streams, amounts, strict=True):
        cycles["spills" if stream.allocation is None else cause, stream.place] += amount / rate / work.workgroups
    return cycles


def _updated(work: Work, number: int, flows: Sequence[Traffic]) -> float:
    """The distinct bytes of a stream. If many sampled workgroups all start at one address, so do the others."""
    stream = work.streams[number]
    if len(stream.starts) < _MANY_WORKGROUPS or len(set(stream.starts)) > 1:
        return flows[number].least
    return min(flows[number].least, flows[number].past_l1 / work.workgroups / max(1, stream.fetched))


def _contention(work: Work, flows: Sequence[Traffic], c: Constants) -> Cycles:
    """How long the launch's atomics queue for the mean address that they update. It serves one wave at a time."""
    cycles: Cycles = defaultdict(float)
    for index in work.asked.keys() & work.instructions.keys():
        access, instruction = work.accesses[index], work.instructions[index]
        if access.stream is not None and instruction.decoded.effect == "atomic":
            asked, updated = work.workgroups * work.asked[index], _updated(work, access.stream, flows)
            # No more waves meet at an address than update its cache line, and no more than it has updates.
            on_a_line = asked / access.bytes * max(1, access.lines) / max(1, updated / LINE)
            cycles["atomics", instruction.place] += c.atomic * min(on_a_line, asked / max(1, updated))
    return cycles


def _join(times: Mapping[str, float], p: float) -> dict[str, float]:
    """The p-norm of `times`, split into each time's share of it."""
    longest = max(times.values()) or 1
    powers = {name: (time / longest) ** p for name, time in times.items()}
    total = sum(powers.values()) or 1
    return {name: longest * total ** (1 / p) * power / total for name, power in powers.items()}


@functools.lru_cache(maxsize=8)
def _traffic(work: Work, card: Card, warm: bool) -> list[Traffic]:
    return caches.traffic(work, card, warm)


def _round(
    workgroups: int, totals: Mapping[str, float], matrix: float, layers: int, card: Card, c: Constants,
    terms: Collection[str],
) -> dict[str, float]:  # fmt: skip
    """The cycles of one round of workgroups that run together, split among the keys of `totals`.

    That has one workgroup's cycles: when it runs `alone`, in its `transfer`, and on each unit of its CU.
    """
    per_cu = workgroups / card.multiprocessors
    crowd, p = math.ceil(per_cu) if "rounds" in terms else per_cu, math.inf
    if "waits" in terms:
        # The time alone already holds one wave's use of each unit.
        crowd, p = (crowd**c.overlap - layers**-c.overlap) ** (1 / c.overlap), c.overlap
    clock = 1.0
    for _ in range(4):
        times = {part: crowd * total / clock for part, total in totals.items()}
        times |= {"alone": totals["alone"] / clock, "transfer": totals["transfer"] * workgroups}
        # L1 and the levels behind it are stages of one pipeline, so only the slowest counts.
        del times[min("l1", "transfer", key=times.__getitem__)]
        cycles = _join(times, p)
        if "clock" in terms and matrix:
            clock = 1 - c.droop * min(1, matrix * per_cu / clock / sum(cycles.values()))
    return cycles


def time_schedule(
    work: Work, schedule: Schedule, flows: Sequence[Traffic], card: Card, c: Constants, terms: Collection[str] = TERMS
) -> Estimate:
    latencies = [
        _latency(stream, flow, card, c) if "caches" in terms else c.l2_latency
        for stream, flow in zip(work.streams, flows, strict=True)
    ]
    costs = [_cost(step, work, latencies, c) for step in schedule.steps]
    parts = _demands(work, schedule, costs, terms)
    parts["alone"] = timeline.alone(schedule, costs) if "waits" in terms else {}
    parts["dispatch"] = {("launch", _NOWHERE): c.dispatch * work.waves * ("launch" in terms)}
    # Those are the longest workgroup's, which ends after the mean one.
    totals = {name: sum(part.values()) * work.mean for name, part in parts.items()}
    given = dict.fromkeys([*parts, "transfer"], 0.0)
    given["alone"] = sum(parts["alone"].values()) - totals["alone"]
    parts["transfer"] = _transfer(work, flows, card, c, terms)
    totals["transfer"] = sum(parts["transfer"].values())
    matrix = sum(cost.busy * n for cost, n in zip(costs, schedule.counts, strict=True) if cost.cause == "matrix")
    matrix *= work.mean * work.waves / _SIMDS
    slots = card.multiprocessors * work.resident if "rounds" in terms else work.workgroups
    for repeats, workgroups in ((work.workgroups // slots, slots), (1, work.workgroups % slots)):
        if repeats and workgroups:
            cycles = _round(workgroups, totals, matrix, _layers(work), card, c, terms)
            given = {name: before + repeats * cycles.get(name, 0) for name, before in given.items()}
    if "waits" in terms and (contention := _contention(work, flows, c)):
        parts["atomics"], rest = contention, sum(given.values())
        joined = _join({"rest": rest, "atomics": sum(contention.values())}, c.overlap)
        given = {name: each * joined["rest"] / rest for name, each in given.items()}
        given["atomics"] = joined["atomics"]
    shares: dict[tuple[str, Place], float] = defaultdict(float)
    if "launch" in terms:
        shares["launch", _NOWHERE] = c.launch_us + c.fetch * len(work.instructions) / card.mhz
    for name, part in parts.items():
        us_a_cycle = given[name] / (sum(part.values()) or 1) / card.mhz
        for key, amount in part.items():
            shares[key] += amount * us_a_cycle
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
