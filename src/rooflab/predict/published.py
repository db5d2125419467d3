"""The published times that the model is scored on, with its stored predictions of them, and the scores."""

import csv
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from rooflab.files import bundled
from rooflab.hardware import find_gpu
from rooflab.predict.constants import SPREAD, TIMER_US

PublishedRow = dict[str, str]

TIMINGS, EDITS = bundled("data") / "timings.csv", bundled("data") / "edits.csv"
# The columns that the model fills: the roofline, then its time without and with the row's family in the fit.
MODELLED = ("floor_us", "left_out_us", "fitted_us")
# An edit that changes the published time by less than this factor has no clear direction.
CLEAR_CHANGE = 1.15
_GAINS = (1, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, math.inf)


class Gain(NamedTuple):
    """How many times as fast the second of two versions is: as published, and as predicted with its family left out."""

    published: float
    predicted: float

    @classmethod
    def of(cls, before: PublishedRow, after: PublishedRow) -> "Gain":
        return cls(*(float(before[column]) / float(after[column]) for column in ("time_us", "left_out_us")))

    @property
    def is_right(self) -> bool:
        """Whether both have the same direction."""
        return (self.published - 1) * (self.predicted - 1) > 0

    @property
    def is_clear(self) -> bool:
        return max(self.published, 1 / self.published) > CLEAR_CHANGE


def timings() -> list[PublishedRow]:
    with open(TIMINGS, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def edits(rows: Sequence[PublishedRow]) -> list[tuple[PublishedRow, Gain]]:
    """Each edit's `before` and `after` are the `name` of one of the rows."""
    named = {row["name"]: row for row in rows}
    with open(EDITS, encoding="utf-8", newline="") as file:
        return [(edit, Gain.of(named[edit["before"]], named[edit["after"]])) for edit in csv.DictReader(file)]


def architecture_of(row: PublishedRow) -> str:
    return find_gpu(row["gpu"]).architecture.family


def ratio(row: PublishedRow, column: str = "left_out_us") -> float:
    """A modelled time, with what the row's timer adds, over the published one."""
    return (float(row[column]) + TIMER_US[row["timer"]]) / float(row["time_us"])


def mean_error(rows: Sequence[PublishedRow], column: str = "left_out_us") -> float:
    return fmean(abs(ratio(row, column) - 1) for row in rows)


def is_in_range(row: PublishedRow) -> bool:
    """Whether the usual range holds the published time, less the timer's own."""
    return 1 / SPREAD <= (float(row["time_us"]) - TIMER_US[row["timer"]]) / float(row["left_out_us"]) <= SPREAD


def grouped(
    rows: Sequence[PublishedRow], key: Callable[[PublishedRow], Hashable]
) -> dict[Hashable, list[PublishedRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def rivals(rows: Sequence[PublishedRow]) -> list[list[PublishedRow]]:
    """The rows that time one problem in several ways."""
    groups = grouped(rows, lambda row: tuple(row[each] for each in ("set", "gpu", "kernel", "shape", "dtype", "timer")))
    # rocBLAS's rows of one shape differ in which matrices are transposed, so they are different problems.
    return [
        each for each in groups.values() if len({row["config"] for row in each}) > 1 and each[0]["set"] != "rocblas"
    ]


def gains(rows: Sequence[PublishedRow]) -> list[Gain]:
    """For every pair of rivals, in the order that is predicted to gain."""
    pairs = itertools.chain.from_iterable(itertools.permutations(group, 2) for group in rivals(rows))
    return [gain for before, after in pairs if (gain := Gain.of(before, after)).predicted > 1]


def _scores(label: object, rows: Sequence[PublishedRow]) -> str:
    shares = [*(mean_error(rows, column) for column in MODELLED), fmean(map(is_in_range, rows))]
    return f"| {label} | {len(rows):,} | {' | '.join(f'{share:.0%}' for share in shares)} |"


def tables(rows: Sequence[PublishedRow]) -> Iterator[list[str]]:
    """The lines of the manual's tables: the errors by architecture and by set, then how often a gain was real."""
    by_architecture, by_set = grouped(rows, architecture_of), grouped(rows, lambda row: row["set"])
    yield [*(_scores(name, by_architecture[name]) for name in sorted(by_architecture, key=str)), _scores("All", rows)]
    yield [_scores(name, members) for name, members in by_set.items()]
    found, lines = gains(rows), []
    for low, high in itertools.pairwise(_GAINS):
        band = [gain.is_right for gain in found if low <= gain.predicted < high]
        above = [gain.is_right for gain in found if low <= gain.predicted]
        label = f"{low:.2f} to {high:.2f}" if high < math.inf else f"{low:.2f} or more"
        lines.append(f"| {label} | {len(band):,} | {fmean(band):.0%} | {fmean(above):.0%} |")
    yield lines
