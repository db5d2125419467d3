"""Finds accesses to global memory that nothing orders, whichever of them happened to run first.

Barriers order the waves of a workgroup and atomics order workgroups, each with the waits and cache instructions that
`visibility` describes. Accesses are logged. For each allocation that is written, they are then replayed against a
record of every address's last writer and readers.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rooflab.checks.access_log import Lanes, Logged, without_reads_of_own_stores
from rooflab.checks.findings import Doubt
from rooflab.checks.handoffs import Handoffs
from rooflab.checks.ordering import WAVE_BITS, WHO, Ordering, Signals, workgroup_of
from rooflab.checks.reporter import Reporter
from rooflab.checks.updates import is_scatter, updated_loads
from rooflab.checks.uses import writes_reached
from rooflab.checks.visibility import Visibility, spans_cus
from rooflab.emulator.accesses import VERBS, Access
from rooflab.emulator.code import Block
from rooflab.emulator.dispatch import GRID_SYNC
from rooflab.emulator.machine import Batch, Observer, Waves
from rooflab.emulator.memory import ARGUMENTS, HOSTCALL, Allocation, picked
from rooflab.emulator.registers import FALSE, STALE, TRUE, ZERO
from rooflab.emulator.sparse import zeros
from rooflab.emulator.stops import Stopped

_MOST_LOGGED_BYTES = 2**28
# By cause: what a race between two accesses lacks.
_MISSING = {
    "race between waves": "no barrier between them",
    "race past a barrier": "a barrier between them that does not wait for the store and invalidate the cache",
    "race between workgroups": "no atomic or lock between them",
    "race without a release": "no fence between them: the writer signals before its store has reached memory",
    "race without an acquire": "no fence between them: the reader does not invalidate its cache after the signal",
}


class _Moment(NamedTuple):
    """What happened at one time. `follows_poll` is whether a dry run had guessed at a lock, a flag or a ticket."""

    instruction: int
    kind: str
    doubt: Doubt
    coherent: bool = False
    follows_poll: bool = False
    is_unknown: bool = False  # whether a dry run lacks the values that it stores


class _Race(NamedTuple):
    """Between the accesses with these two tags, which are equal for lanes of one instruction."""

    cell: int
    tag: int
    earlier: int
    cause: str


class _Shadow:
    """For each `granule` bytes: the last write and its value, the last read, and a read by another wave before that."""

    def __init__(self, cells: int, granule: int) -> None:
        self.granule, self.is_read, self.is_written = granule, False, False
        self.writer, self.reader, self.other_reader = (zeros(cells, np.int64) for _ in range(3))
        self.content = zeros(cells * granule, np.uint8)

    def refine(self, granule: int) -> None:
        if (times := self.granule // granule) > 1:
            tags = self.writer, self.reader, self.other_reader
            self.writer, self.reader, self.other_reader = (each.repeat(times) for each in tags)
            self.granule = granule


class Races(Observer):
    def __init__(self, reporter: Reporter, handoffs: Handoffs | None = None) -> None:
        self._handoffs, self._handoff_times = handoffs, [0]  # by time: theirs
        self.machine, self.reporter, self.ordering = reporter.machine, reporter, Ordering()
        self._moments = [_Moment(0, "read", Doubt.NONE)]
        self._is_atomic = bytearray(1)  # by time; a coherent read counts
        self._logs: dict[Allocation, list[Logged]] = defaultdict(list)
        self._kinds: dict[Allocation, set[str]] = defaultdict(set)
        self._shadows: dict[Allocation, _Shadow] = {}
        self._logged_bytes = 0
        self._reached: dict[int, set[int] | None] = {}
        self._writing: dict[int, int] = defaultdict(int)  # by instruction: the waves, as bits, that write with it
        self._all_waves = (1 << self.machine.setup.waves) - 1
        self._races: dict[tuple[int, int], _Race] = {}  # of the allocation being replayed, by their two instructions

    def _visibility(self, batch: Batch) -> Visibility:
        return batch.notes.get(self) or batch.notes.setdefault(self, Visibility(batch))

    def block(self, waves: Waves, block: Block) -> None:
        self._visibility(waves.batch).enter(waves, block, len(self._moments))

    def release(self, batch: Batch, groups: np.ndarray) -> None:
        self._visibility(batch).barrier(groups, len(self._moments))

    def lds(self, waves: Waves, access: Access) -> None:
        if access.kind != "read" and self._writing[access.instruction] != self._all_waves:
            taking_part = True if access.active is None else access.active.any((0, 2))
            self._writing[access.instruction] |= int(((1 << waves.waves) * taking_part).sum())

    def access(self, waves: Waves, access: Access) -> None:
        counters = self.machine.dispatch.hidden.get(GRID_SYNC)
        if access.kind == "atomic" and access.allocation and access.allocation.address == counters:
            self._visibility(waves.batch).meet_the_grid(waves)
        allocation, now, visibility = access.allocation, len(self._moments), self._visibility(waves.batch)
        self.lds(waves, access)
        visibility.reach(access.instruction, now)
        if access.kind != "read" or access.coherent:
            visibility.accessed(waves, access.kind == "write", now)
        if allocation is None or access.offsets is None or waves.registers[STALE] is not ZERO:
            return
        if allocation.address in (ARGUMENTS, HOSTCALL):
            return
        tags = waves.batch.ordinals[waves.groups, None, None] << WAVE_BITS | waves.waves[:, None] | now << 32
        # A store by one lane that bypasses the caches counts as an atomic: that is how kernels raise a flag.
        is_flag = access.kind == "write" and access.coherent and _is_one_lane(access)
        is_coherent, kinds = access.kind == "atomic" or access.coherent, self._kinds[allocation]
        doubt, follows_poll = self.reporter.doubt, self.reporter.has_polled
        self._moments.append(
            _Moment(access.instruction, access.kind, doubt, is_coherent, follows_poll, access.data is None)
        )
        if self._handoffs:
            self._handoff_times.append(self._handoffs.time)
        self._is_atomic.append(is_flag or (is_coherent and access.kind != "write"))
        kinds.add("flag" if is_flag else access.kind)
        releases, horizons = TRUE if is_flag else access.releases, visibility.horizons
        if releases is not None or (access.coherent and access.kind == "read" and kinds & {"atomic", "flag"}):
            times = (horizons.ordered, horizons.published, horizons.published_for_others)
            lanes = access.offsets + allocation.address, tags, FALSE if releases is None else releases
            signals = picked(access.active, *lanes, *(each[waves.where][..., None] for each in times))
            self.ordering.log.append(Signals(access.coherent and not is_flag, *signals))
        self._logs[allocation].append(Logged(access, tags, waves.groups, horizons))
        self._logged_bytes += 1000 + access.offsets.nbytes + (0 if access.data is None else access.data.nbytes)
        if self._logged_bytes > _MOST_LOGGED_BYTES and not self.machine.dry:
            for each in list(self._logs):
                self._replay(each)
            self._logged_bytes = 0

    def finish(self, stop: Stopped | None) -> None:
        for allocation in list(self._logs):
            if self._kinds[allocation] not in ({"read"}, {"atomic"}):
                self._replay(allocation)

    def _replay(self, allocation: Allocation) -> None:
        log, shadow = self._logs.pop(allocation), self._shadows.get(allocation)
        alignments = (
            int(np.bitwise_or.reduce(np.asarray(each.access.offsets), None)) | each.access.size for each in log
        )
        granule = math.gcd(16, shadow.granule if shadow else 16, *(bits & -bits for bits in alignments))
        touched = None
        if self.machine.dry:  # The allocation may be far larger than this machine's memory.
            touched = np.unique(np.concatenate([np.unique(each.cells(granule)) for each in log]))
        count = (allocation.nbytes // 16 + 2) * 16 // granule if touched is None else len(touched)
        is_whole, shadow = shadow is None, self._shadows.setdefault(allocation, shadow or _Shadow(count, granule))
        shadow.refine(granule)
        self._find(shadow, (Lanes.of(each, granule, touched) for each in log))
        if is_whole and self._races and "read" in self._kinds[allocation]:
            accesses = without_reads_of_own_stores([Lanes.of(each, granule, touched) for each in log])
            self._find(_Shadow(count, granule), accesses)
        for race in self._races.values():
            self._report(allocation, int(race.cell if touched is None else touched[race.cell]) * granule, race)

    def _find(self, shadow: _Shadow, accesses: Iterable[Lanes]) -> None:
        self._races = {}
        for lanes in accesses:
            if len(lanes.cells):
                (self._read if lanes.logged.access.kind == "read" else self._write)(lanes, shadow)

    def _read(self, lanes: Lanes, shadow: _Shadow) -> None:
        _, cells, tags, _ = lanes
        if shadow.is_written:
            self._compare(lanes, shadow, shadow.writer[cells])
        old, shadow.is_read = shadow.reader[cells], True
        shadow.reader[cells[::-1]] = tags[::-1]
        kept = shadow.reader[cells]
        displaced = ((old ^ kept) & WHO != 0) & (old != 0)
        shadow.other_reader[cells[displaced]] = old[displaced]
        for others in (tags != kept, workgroup_of(tags ^ kept) != 0):  # another workgroup's read is the better witness
            shadow.other_reader[cells[others]] = tags[others]

    def _write(self, lanes: Lanes, shadow: _Shadow) -> None:
        logged, cells, tags, values = lanes
        if shadow.is_read:
            for readers in (shadow.reader, shadow.other_reader):
                self._compare(lanes._replace(values=None), shadow, readers[cells])
        if shadow.is_written:
            self._compare(lanes, shadow, shadow.writer[cells])
        # Numbering the lanes shows those that share a cell with a later one.
        shadow.writer[cells] = numbers = np.arange(len(cells))
        winners, shadow.is_written = shadow.writer[cells], True
        shadow.writer[cells] = tags
        if values is not None:
            shadow.content.view(values.dtype).put(cells, values)
        if logged.access.kind == "write" and not np.array_equal(winners, numbers):
            self._compare(lanes, shadow, tags[winners])
            self._compare_lanes(lanes, shadow, np.flatnonzero((winners != numbers) & (tags == tags[winners])), winners)

    def _compare_lanes(self, lanes: Lanes, shadow: _Shadow, losers: np.ndarray, winners: np.ndarray) -> None:
        """`losers` store to a cell that a later lane of their wave stores to as well."""
        (access, *_), cells, tags, values = lanes
        code, index, cause = self.machine.code, access.instruction, "race between lanes"
        wrong = losers[:0] if values is None else losers[values[losers] != values[winners[losers]]]
        if len(losers) and not len(wrong) and (loads := updated_loads(code, index)) and shadow.is_read:
            times = shadow.reader[cells[losers]] >> 32
            updating = [time for time in np.unique(times).tolist() if self._moments[time].instruction in loads]
            is_spread = (
                not self.reporter.front_end.repeats_loads and cells.max() - cells.min() >= access.size // shadow.granule
            )
            if updating and (is_spread or is_scatter(code, index)):
                wrong, cause = losers[np.isin(times, updating)], "lost update"
        if len(losers) and not len(wrong) and values is None and is_scatter(code, index):
            wrong = losers
        for at in wrong[:1]:
            self._races.setdefault((index, -1), _Race(int(cells[at]), int(tags[at]), int(tags[at]), cause))

    def _compare(self, lanes: Lanes, shadow: _Shadow, earlier: np.ndarray) -> None:
        """Finds the lanes that are not ordered after `earlier`. Writing the same value again is no race."""
        logged, cells, tags, values = lanes
        if not earlier.any() or not len(at := np.flatnonzero(((earlier ^ tags) & WHO != 0) & (earlier != 0))):
            return
        now, times, kind = int(tags[0]) >> 32, earlier[at] >> 32, logged.access.kind
        # A plain load may hit in a cache. Any other access only needs an earlier store to have been carried out.
        is_cached = kind == "read" and not logged.access.coherent
        horizon = logged.horizon("visible" if is_cached else "complete", tags[at])
        suspect = (workgroup_of(earlier[at] ^ tags[at]) != 0) | (times >= horizon)
        atomic = np.frombuffer(self._is_atomic, bool)[times]
        if self._is_atomic[now]:
            suspect &= ~atomic
        if values is not None:
            suspect &= atomic | (shadow.content.view(values.dtype)[cells[at]] != values[at])
        at = at[suspect]
        reads = tags[at] if kind == "read" else earlier[at]
        used = np.zeros(len(at), np.int64)
        for time in np.unique(reads >> 32).tolist():
            used[reads >> 32 == time] = self._users(self._moments[time])
        at = at[used >> (reads & 31) & 1 != 0]
        # Check one access for each pair of workgroups. The last waves are the least likely to have synchronised.
        at = at[np.lexsort((-(tags[at] & 31), -(earlier[at] & 31)))]
        at = at[np.unique(earlier[at] >> WAVE_BITS ^ workgroup_of(tags[at]) * 0x9E3779B97F4A7C1, return_index=True)[1]]
        ordered, fresh = (logged.horizon(name, tags[at]).tolist() for name in ("ordered", "fresh"))
        for cell, tag, other, *limits in zip(
            cells[at].tolist(), tags[at].tolist(), earlier[at].tolist(), ordered, fresh, strict=True
        ):
            pair = logged.access.instruction, self._moments[other >> 32].instruction
            if pair not in self._races and (cause := self._cause(tag, other, is_cached, *limits)):
                self._races[pair] = _Race(cell, tag, other, cause)

    def _cause(self, tag: int, other: int, is_cached: bool, ordered: int, fresh: int) -> str | None:
        """Why the access `other` may not take effect before `tag`, or None if it does."""
        first, holds = self._moments[other >> 32], functools.partial(self.ordering.holds, other, tag)
        if not workgroup_of(tag ^ other):
            return self._cause_within_workgroup(tag, other, is_cached, ordered)
        must_publish = first.kind == "write" and not first.coherent
        if holds(must_publish, fresh if is_cached else None):
            return None
        if not holds():
            return "race between workgroups"
        return "race without an acquire" if holds(must_publish) else "race without a release"

    def _cause_within_workgroup(self, tag: int, other: int, is_cached: bool, ordered: int) -> str | None:
        """A lock or a flag in LDS may order them in place of a barrier."""
        first, second = self._moments[other >> 32], self._moments[tag >> 32]
        if handoffs := self._handoffs:
            earlier, later = ((each & 31, self._handoff_times[each >> 32]) for each in (other, tag))
            if (release := handoffs.release_between(workgroup_of(tag), earlier, later)) is not None:
                if first.kind != "write" or not spans_cus(self.machine.code):
                    return None
                lacks = handoffs.lacks(first.instruction, release, second.instruction if is_cached else None)
                return lacks and f"race without {lacks}"
        if other >> 32 >= ordered:
            return "race between waves"
        return "race past a barrier" if first.kind == "write" else None

    def _users(self, moment: _Moment) -> int:
        """The waves, as bits, that use what this instruction reads."""
        if moment.kind != "read" or not self.reporter.front_end.repeats_loads:
            return -1
        if moment.instruction not in self._reached:
            self._reached[moment.instruction] = writes_reached(
                self.machine.code.kernel, self.machine.code.steps, moment.instruction
            )
        if (writes := self._reached[moment.instruction]) is None:
            return -1
        return functools.reduce(operator.or_, (self._writing[index] for index in writes), 0)

    def _report(self, allocation: Allocation, offset: int, race: _Race) -> None:
        (_, tag, other, cause), reporter, what = race, self.reporter, "an address"
        moment, earlier = self._moments[tag >> 32], self._moments[other >> 32]
        if pointer := self.machine.pointer_to(allocation, offset):
            element = (allocation.address + offset - pointer.address) // pointer.itemsize
            what = f"element {element:,} of `{pointer.name}`"
        who, whom = (reporter.workgroup(workgroup_of(each)) for each in (tag, other))
        if cause == "lost update":
            message = f"several lanes of {who} add to {what} at once, and all but one of their updates are lost"
        elif cause == "race between lanes":
            message = f"lanes of {who} store different values to {what} with one instruction"
        else:
            who, whom = (f"wave {tag & 31} of {who}", f"wave {other & 31}") if who == whom else (who, whom)
            message = (
                f"{who} {VERBS[moment.kind]} {what}, which {whom} {VERBS[earlier.kind]} "
                f"at line {reporter.place(earlier.instruction).line}, with {_MISSING[cause]}"
            )
        doubt = max(moment.doubt, earlier.doubt)
        if moment.kind == earlier.kind == "write" and moment.is_unknown and cause != "lost update":
            doubt = max(doubt, Doubt.POSSIBLE)  # Two writes are harmless if they store the same value.
        has_guessed = moment.follows_poll or earlier.follows_poll
        if has_guessed if workgroup_of(tag ^ other) else self._handoffs and self.machine.dry and tag != other:
            doubt = Doubt.UNKNOWN  # They did not wait for each other as they would with real values.
        reporter.fault("race", moment.instruction, message, doubt, cause=cause)


def _is_one_lane(access: Access) -> bool:
    return access.scalar or (
        access.active is not None and bool((np.count_nonzero(access.active, axis=(1, 2)) <= 1).all())
    )
