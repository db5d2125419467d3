"""Whether atomics order an access of one workgroup before an access of another."""

import bisect
import heapq
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

# A tag names one access: its time << 32 | its workgroup << 5 | its wave. Time 0 is no access.
WHO, WAVE_BITS = 2**32 - 1, 5
_NEVER = 2**63


class Signals(NamedTuple):
    """The lanes of one atomic, flag store or coherent load. Each array has an item for each lane.

    A lane that `releases` covers its own wave's earlier accesses, and those of the other waves before `ordered`. Their
    stores have reached the device only if they were made before `published` and `published_for_others`.
    """

    acquires: bool
    addresses: np.ndarray
    tags: np.ndarray
    releases: np.ndarray
    ordered: np.ndarray
    published: np.ndarray
    published_for_others: np.ndarray


class Ordering:
    """What a release covers comes before whatever follows a later acquire of the same address."""

    def __init__(self) -> None:
        self.log: list[Signals] = []
        self._horizons: dict[int, list[int]] = {}  # by a release's tag
        self._released: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._acquired: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))

    def holds(self, earlier: int, later: int, must_publish: bool = False, acquired_before: int | None = None) -> bool:
        """Whether a chain of releases and acquires leads from one access to another. Tags sort by time.

        If the first `must_publish`, its store must have reached the device by the first release. The last acquire must
        come before the time `acquired_before`, if that is given.
        """
        self._read_log()
        until, second = later if acquired_before is None else acquired_before << 32, workgroup_of(later)
        queue, reached, followed = [(earlier, workgroup_of(earlier))], set(), dict[int, int]()
        while queue:
            time, workgroup = heapq.heappop(queue)
            if workgroup in reached:
                continue
            reached.add(workgroup)
            released = {
                address: self._covering(tags, time, must_publish) if time == earlier else _next(tags, time)
                for address, tags in self._released[workgroup].items()
            }
            if any(_next(self._acquired[address].get(second, []), at) <= until for address, at in released.items()):
                return True
            for address, at in released.items():
                if at < followed.get(address, until):
                    followed[address] = at
                    for other, tags in self._acquired[address].items():
                        if (acquired := _next(tags, at)) <= until:
                            heapq.heappush(queue, (acquired, other))
        return False

    def _read_log(self) -> None:
        for acquires, *lanes in self.log:
            for address, tag, releases, *horizons in zip(*(np.asarray(each).tolist() for each in lanes), strict=True):
                if releases:
                    self._released[workgroup_of(tag)][address].append(tag)
                    self._horizons[tag] = horizons
                if acquires:
                    self._acquired[address][workgroup_of(tag)].append(tag)
        self.log.clear()

    def _covering(self, releases: list[int], access: int, must_publish: bool) -> int:
        """The first of a workgroup's releases that covers this access of its own."""
        for at in range(bisect.bisect_left(releases, access), len(releases)):
            ordered, published, published_for_others = self._horizons[tag := releases[at]]
            is_own = not (tag ^ access) & WHO
            limit = (published if is_own else published_for_others) if must_publish else _NEVER if is_own else ordered
            if access >> 32 < limit:
                return tag
        return _NEVER


def _next(tags: list[int], since: int) -> int:
    at = bisect.bisect_left(tags, since)
    return tags[at] if at < len(tags) else _NEVER


def workgroup_of(tags: Any) -> Any:
    return (tags & WHO) >> WAVE_BITS
