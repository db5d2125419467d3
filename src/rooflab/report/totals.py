"""What all the launches of an inspection add up to, with each autotuner's best configuration."""

from typing import NamedTuple

from rooflab.hardware import Gpu
from rooflab.launch import Launch
from rooflab.report.inspection import Inspection
from rooflab.report.ranking import rank


class Totals(NamedTuple):
    time_us: float
    low_us: float
    high_us: float
    floor_us: float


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
    return Totals(time_us, low_us, high_us, floor_us)
