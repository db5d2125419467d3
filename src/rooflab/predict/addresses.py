"""What a sample of addresses says about each stream: what misses L1, and which workgroups share their data."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rooflab.predict.work import LINE, Stream, Work

SECTOR = 64
_L1_LINES = 256
# Consecutive lines take turns, so rows that are a multiple of 512 bytes apart all queue for one channel.
_L1_CHANNELS = 4


class Touch(NamedTuple):
    """One workgroup's first or second execution of an access: `repeat` is 0 or 1.

    It asks for `asked` bytes, which lie in `sectors`. `lanes` has one wave's addresses, with -1 for a masked lane.
    `loop` is equal for the accesses of one loop, and None outside loops. The workgroup is `distance` before the one
    that stands for the launch.
    """

    instruction: int
    loop: int | None
    repeat: int
    asked: int
    sectors: np.ndarray
    lanes: np.ndarray
    distance: int = 0


def _sectors(touches: Sequence[Touch]) -> np.ndarray:
    return np.unique(np.concatenate([each.sectors for each in touches]))


def _step(touches: Sequence[Touch]) -> int | None:
    """How many bytes a stream moves on from one iteration to the next. None if it ran once."""
    first = touches[0]
    second = next((each for each in touches if each.instruction == first.instruction and each.repeat), None)
    return None if second is None else abs(int(second.lanes.max() - first.lanes.max()))


def _fetched(touches: Sequence[Touch], earlier: Sequence[Touch], resident: int) -> float:
    """The bytes that miss L1 for each byte asked for. What `earlier` accesses have just fetched is there."""
    step, firsts = _step(touches), [each for each in touches if not each.repeat]
    if step is not None and step < SECTOR and len(sectors := _sectors(firsts)) * resident <= _L1_LINES:
        return len(sectors) * max(step, 1) / sum(each.asked for each in firsts)  # Later iterations use the rest.
    sectors = _sectors(touches)
    if earlier and len(held := _sectors(earlier)) * SECTOR <= _L1_LINES * LINE:
        sectors = np.setdiff1d(sectors, held, assume_unique=True)
    return len(sectors) * SECTOR / sum(each.asked for each in touches)


def _starts(firsts: np.ndarray, step: int | None, iterations: float) -> tuple[Hashable, ...]:
    """Each workgroup's first sector. One that made no access is given one of its own.

    Workgroups that start at different iterations of one walk, as those of a staggered loop do, get the same start.
    """
    addresses = firsts.tolist()
    if step:
        heads: dict[int, int] = {}
        joined = {-1: -1}
        for address in sorted({*addresses} - {-1}):
            if address - heads.get(address % step, -math.inf) >= step * iterations:
                heads[address % step] = address
            joined[address] = heads[address % step]
        addresses = [joined[address] for address in addresses]
    return tuple(address // SECTOR if address >= 0 else -1 - at for at, address in enumerate(addresses))


def _overlaps(touches: Sequence[Touch], earlier: Sequence[Touch]) -> Iterator[tuple[int, float]]:
    """Of what `touches` read, the share that each earlier workgroup was the last to read, as in a stencil."""
    rest = own = _sectors(touches)
    for distance in sorted({each.distance for each in earlier}):
        new = np.setdiff1d(rest, _sectors([each for each in earlier if each.distance == distance]), assume_unique=True)
        if len(new) < len(rest):
            yield distance, (len(rest) - len(new)) / len(own)
        rest = new


def _streams(work: Work, touches: Sequence[Touch], firsts: Mapping[int, np.ndarray]) -> Iterator[Stream]:
    executions: Counter[int] = Counter()
    for run, repeats in work.path:
        for index in work.asked.keys() & run:
            executions[index] += repeats * run.count(index)
    own: dict[int | None, list[Touch]] = {}  # by stream, in the order of their first accesses
    reads: dict[int | None, list[Touch]] = defaultdict(list)  # by allocation
    for touch in touches:
        number = work.accesses[touch.instruction].stream
        if not touch.distance:
            own.setdefault(number, []).append(touch)
        if number is not None and not work.streams[number].writes:
            reads[work.streams[number].allocation].append(touch)
    for number, stream in enumerate(work.streams):
        step, iterations = None, 0.0
        if mine := own.get(number):
            others = [] if stream.writes else reads[stream.allocation]
            before = {each.instruction for n in itertools.takewhile(number.__ne__, own) for each in own[n]}
            held = [each for each in others if each.instruction in before and each.loop == mine[0].loop]
            stream = stream._replace(
                fetched=_fetched(mine, [each for each in held if not each.distance], work.resident)
            )
            if all(each.loop is None for each in others):
                stream = stream._replace(overlaps=tuple(_overlaps(mine, [each for each in others if each.distance])))
            step, iterations = _step(mine), executions[mine[0].instruction] * work.mean
        yield stream._replace(starts=_starts(firsts[number], step, iterations) if number in firsts else ())


def with_addresses(work: Work, touches: Sequence[Touch], firsts: Mapping[int, np.ndarray]) -> Work:
    """`touches` are in order. `firsts` has, by stream, the first address of some consecutive workgroups of one XCD."""
    accesses = dict(work.accesses)
    for index, touch in {each.instruction: each for each in reversed(touches) if not each.distance}.items():
        lines = np.unique(touch.lanes[touch.lanes >= 0] // LINE)
        busiest = int(np.bincount(lines % _L1_CHANNELS).max())
        accesses[index] = accesses[index]._replace(skew=_L1_CHANNELS * busiest / max(1, accesses[index].lines))
    return replace(work, accesses=accesses, streams=tuple(_streams(work, touches, firsts)))
