"""Whether atomics order an access of one workgroup before an access of another."""

import bisect
import heapq
from collections import defaultdict
from typing import Any

import numpy as np

# A tag names one access: its time << 32 | its workgroup << 5 | its wave. Time 0 is no access.
WHO, WAVE_BITS = 2**32 - 1, 5


class Ordering:
    """An atomic releases its wave's earlier accesses, and those that its workgroup made before its last barrier.

    A later atomic or coherent read of the same address acquires them. Each entry of `log` is one such access, and
    whether it acquires. The access is four arrays by lane: addresses, tags, whether the lane releases, and the time of
    its last barrier.
    """

    def __init__(self) -> None:
        self.log: list[tuple[list[np.ndarray], bool]] = []
        self._barriers: dict[int, int] = {}  # by a release's tag
        self._released: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._acquired: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))

    def holds(self, earlier: int, until: int) -> bool:
        """Whether a chain of releases and acquires leads from one access to another. Tags sort by time."""
        for lanes, acquires in self.log:
            for address, tag, releases, barrier in zip(*(each.tolist() for each in lanes), strict=True):
                if releases:
                    self._released[workgroup_of(tag)][address].append(tag)
                    self._barriers[tag] = barrier
                if acquires:
                    self._acquired[address][workgroup_of(tag)].append(tag)
        self.log.clear()
        queue, reached, followed, second = (
            [(earlier, workgroup_of(earlier))],
            set(),
            dict[int, int](),
            workgroup_of(until),
        )
        while queue:
            time, workgroup = heapq.heappop(queue)
            if workgroup in reached:
                continue
            reached.add(workgroup)
            find = self._covering if time == earlier else _next
            released = {address: find(times, time) for address, times in self._released[workgroup].items()}
            if any(_next(self._acquired[address].get(second, []), at) <= until for address, at in released.items()):
                return True
            for address, at in released.items():
                if at < followed.get(address, until):
                    followed[address] = at
                    for other, times in self._acquired[address].items():
                        if (acquired := _next(times, at)) <= until:
                            heapq.heappush(queue, (acquired, other))
        return False

    def _covering(self, releases: list[int], access: int) -> int:
        later = (releases[n] for n in range(bisect.bisect_left(releases, access), len(releases)))
        return next((tag for tag in later if not (tag ^ access) & WHO or self._barriers[tag] > access >> 32), 2**63)


def _next(times: list[int], since: int) -> int:
    at = bisect.bisect_left(times, since)
    return times[at] if at < len(times) else 2**63


def workgroup_of(tags: Any) -> Any:
    return (tags & WHO) >> WAVE_BITS
