"""Which bytes come from L2, from the Infinity Cache and from memory.

Workgroups go to the XCDs in turn, and each XCD has its own L2. Those that run on one XCD at the same time fetch what
they share once. What an earlier round fetched is still there if not much more than the cache has passed through since.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rooflab.predict.card import Card
from rooflab.predict.work import Stream, Work


class Traffic(NamedTuple):
    """A stream's bytes in the whole launch that miss L1, L2 and the last cache. `least` would miss an endless cache."""

    past_l1: float
    past_l2: float
    past_l3: float
    least: float


def still_held(passed_bytes: float, capacity: float) -> float:
    """The chance that a line is in a cache after that many bytes. Replacement is no true LRU, so it falls smoothly."""
    return min(1, capacity / max(passed_bytes, 1)) ** 2


def _missed(streams: Sequence[Stream], sizes: Sequence[float], at_once: int, capacity: float) -> list[float]:
    """The share of each stream that misses a cache. `sizes` is what one workgroup fetches of each."""
    misses, passed = [0.0] * len(streams), 0.0
    last_use: dict[tuple[Hashable, bool], float] = {}
    for first in range(0, max((len(stream.starts) for stream in streams), default=0), at_once):
        for index, (stream, size) in enumerate(zip(streams, sizes, strict=True)):
            starts = {(start, stream.writes) for start in stream.starts[first : first + at_once]}
            volume = size * (len(starts) if stream.starts else at_once)
            for start in starts:
                held = still_held(passed + volume - last_use[start], capacity) if start in last_use else 0
                misses[index] += (1 - held) / len(stream.starts)
                last_use[start] = passed
            passed += volume
    return [share if stream.starts else 1 for share, stream in zip(misses, streams, strict=True)]


def _capped(streams: Sequence[Stream], amounts: Sequence[float], capacity: float, copies: int = 1) -> list[float]:
    """An allocation that fits in a cache is fetched into each copy of that cache once at most."""
    totals: dict[tuple[int | None, bool], float] = defaultdict(float)
    for stream, amount in zip(streams, amounts, strict=True):
        totals[stream.allocation, stream.writes] += amount
    capped = []
    for stream, amount in zip(streams, amounts, strict=True):
        once = min(1, stream.allocation_bytes * copies / max(totals[stream.allocation, stream.writes], 1))
        capped.append(amount * (1 - (1 - once) * still_held(2 * stream.allocation_bytes, capacity)))
    return capped


def traffic(work: Work, card: Card, warm: bool) -> list[Traffic]:
    """For each of `work.streams`. If `warm`, the data starts in whichever cache holds it all."""
    streams, sizes = work.streams, [0.0] * len(work.streams)
    for index, amount in work.asked.items():
        if (number := work.accesses[index].stream) is not None:
            sizes[number] += amount * streams[number].fetched
    at_once = max(1, card.multiprocessors * work.resident // card.xcds)

    def past(capacity: float, copies: int, is_shared: bool = False) -> list[float]:
        """`capacity` is what one XCD has of the cache. Unless it `is_shared`, an XCD finds only its own data there."""
        shares = _missed(streams, sizes, at_once, capacity)
        amounts = []
        for stream, share, size in zip(streams, shares, sizes, strict=True):
            if stream.allocation is None:
                share = 1 - still_held(stream.allocation_bytes / card.xcds, capacity)
            found = (
                part * still_held(distance * sum(sizes) / card.xcds, capacity)
                for distance, part in stream.overlaps
                if is_shared or distance % card.xcds == 0
            )
            share = min(share, 1 - sum(found))
            # The rest of a line that is used in part is still in L2 when a later iteration or a neighbour wants it.
            amount = share * size * work.workgroups
            amounts.append(min(amount, max(amount / max(stream.fetched, 1), stream.allocation_bytes)))
        return _capped(streams, amounts, capacity, copies)

    least = past(math.inf, 1)
    past_l2 = past(card.l2_bytes / card.xcds, card.xcds)
    # The Infinity Cache serves every XCD, so of an allocation that they all stream through, one fetches for the others.
    past_l3 = _capped(streams, past(max(card.l3_bytes, card.l2_bytes) / card.xcds, card.xcds, True), card.l3_bytes)
    if warm:
        # Where there are several L2s, they are invalidated between launches.
        in_l2 = still_held(sum(least), card.l2_bytes) == 1 and card.xcds == 1
        past_l2 = [0 if in_l2 else amount for amount in past_l2]
        # Data of up to twice the Infinity Cache's size is partly still there.
        missing = min(1, max(0, sum(least) / card.l3_bytes - 1)) if card.l3_bytes else 1
        past_l3 = [0 if in_l2 else amount * missing for amount in past_l3]
    return [
        Traffic(size * work.workgroups, l2, min(l2, l3), fewest)
        for size, l2, l3, fewest in zip(sizes, past_l2, past_l3, least, strict=True)
    ]
