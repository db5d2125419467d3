"""What all the launches of an inspection add up to, with each autotuner's best configuration."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rooflab.hardware import Gpu
from rooflab.launch import Launch
from rooflab.predict.caches import traffic
from rooflab.predict.card import Card
from rooflab.report.inspection import Inspection
from rooflab.report.ranking import rank


class Totals(NamedTuple):
    """`data_bytes` is what the kernels read of their inputs and write of their outputs, each byte once."""

    time_us: float
    low_us: float
    high_us: float
    floor_us: float
    data_bytes: float


def data_bytes(launches: Sequence[tuple[Launch, int]], gpu: Gpu) -> float:
    """Of launches with their calls. What one writes and another reads is left out, since fusing them removes it."""
    moved: dict[int, dict[bool, float]] = defaultdict(lambda: defaultdict(float))
    users: dict[int, set[int]] = defaultdict(set)
    card = Card.of(gpu)
    for number, (launch, calls) in enumerate(launches):
        if card and (work := launch.prediction.work):
            for stream, flow in zip(work.streams, traffic(work, card, False), strict=True):
                if stream.allocation is not None:
                    uses = moved[stream.allocation]
                    uses[stream.writes] = min(stream.allocation_bytes, uses[stream.writes] + flow.least * calls)
                    users[stream.allocation].add(number)
    return sum(max(uses.values()) for each, uses in moved.items() if len(uses) == 1 or len(users[each]) == 1)


def made_by(report: Inspection) -> list[tuple[Launch, int]]:
    """The launches that a card would make, with their calls."""
    calls = rank(report.launches).calls
    return [(launch, count) for launch, count in zip(report.compiled, calls, strict=True) if count]


def totals_of(report: Inspection, gpu: Gpu) -> Totals | str:
    """Or why there are none."""
    ranking = rank(report.launches)
    for kernel, reasons in ranking.unpredicted.get(gpu.id, {}).items():
        return f"{kernel} has no predicted time" + "".join(f": {each}" for each in reasons[:1])
    names = ("predicted_us", "predicted_low_us", "predicted_high_us", "floor_us")
    time_us, low_us, high_us, floor_us = (sum(kernel[name] for kernel in ranking.kernels) for name in names)
    if not time_us:
        return "it launches no kernel"
    return Totals(time_us, low_us, high_us, floor_us, data_bytes(made_by(report), gpu))
