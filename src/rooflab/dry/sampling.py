"""Which workgroups a dry run executes, by their linear ids, and how many workgroups each stands for in the counters."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# How many workgroups are taken from between the ends of an axis, by how many axes have more than one.
_BETWEEN = {1: 9, 2: 2, 3: 1}
# A sample is good enough if its totals and its longest workgroup are this near to those of the launch.
_TOLERANCE = 0.03
_QUANTILES = (0.25, 0.5, 0.75)


class Sample(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray


class Sizes(NamedTuple):
    """What each of some workgroups does: its waves' instructions, and its bytes. `ids` is sorted."""

    ids: np.ndarray
    instructions: np.ndarray
    bytes: np.ndarray

    @classmethod
    def joined(cls, parts: list["Sizes"]) -> "Sizes":
        ids, instructions, moved = (np.concatenate(column) for column in zip(*parts, strict=True))
        ids, first = np.unique(ids, return_index=True)
        return cls(ids, instructions[first], moved[first])


def by_position(grid: tuple[int, int, int]) -> Sample:
    """The ends of each axis, and evenly spread workgroups between them."""
    between = _BETWEEN[max(1, sum(size > 2 for size in grid))]
    axes = []
    for size in grid:
        if size <= between + 3:
            axes.append([(n, 1.0) for n in range(size)])
            continue
        # The second is there for what neighbours do to each other.
        ends = [0, 1, size - 1] if between > 1 or not axes else [0, size - 1]
        # With the same points on two axes, a triangular grid would be sampled along its diagonal.
        first, count, taken = len(ends) - 1, size - len(ends), between + (between == 2 and bool(axes))
        middle = [(first + int((n + 0.5) * count / taken), count / taken) for n in range(taken)]
        axes.append(sorted([(n, 1.0) for n in ends] + middle))
    points = list(itertools.product(*reversed(axes)))
    ids = [x + grid[0] * (y + grid[1] * z) for (z, _), (y, _), (x, _) in points]
    return Sample(np.array(ids, np.int64), np.array([math.prod(weight for _, weight in point) for point in points]))


def spread(count: int, size: int) -> Iterator[np.ndarray]:
    """All the workgroups, `size` at a time. Steps of the golden ratio spread each batch over every axis of the grid."""
    step = min(int(count * (math.sqrt(5) - 1) / 2), 2**38) or 1
    while math.gcd(step, count) > 1:
        step += 1
    for first in range(0, count, size):
        yield np.sort((first * step % count + np.arange(min(size, count - first)) * step) % count)


def is_typical(sample: Sample, sizes: Sizes) -> bool:
    """Whether the sample has about the mean work of `sizes`, and its longest workgroup. `sizes` must cover it."""
    rows = np.searchsorted(sizes.ids, sample.ids)
    pairs = [(np.average(each[rows], weights=sample.weights), each.mean()) for each in sizes[1:]]
    pairs.append((sizes.instructions[rows].max(), sizes.instructions.max()))
    return all(math.isclose(found, real, rel_tol=_TOLERANCE) for found, real in pairs)


def by_work(sizes: Sizes, count: int) -> Sample:
    """Workgroups from the lightest to the heaviest, and the first two and the last of the grid.

    Each workgroup's weight is shared between the two chosen ones nearest to it in work, so that the total is right.
    """
    work = sum(each / (each.sum() or 1) for each in sizes[1:])
    assert isinstance(work, np.ndarray)
    order = np.argsort(work, kind="stable")
    by_count = [0, len(order) // 2, -1]
    by_share = np.searchsorted(np.cumsum(work[order]), np.multiply(_QUANTILES, work.sum())).tolist()
    rows = np.unique([0, 1, len(order) - 1, sizes.instructions.argmax(), *order[by_count + by_share]])
    levels, level_of, alike = np.unique(work[rows], return_inverse=True, return_counts=True)
    shares = np.array([np.interp(work, levels, one_hot).mean() for one_hot in np.eye(len(levels))])
    return Sample(sizes.ids[rows], count * (shares / alike)[level_of])
