"""Finds accesses to global memory that nothing orders, whichever of them happened to run first.

A barrier orders the waves of a workgroup, and atomics order workgroups. Accesses are logged, and replayed against a
record of each address's last writer and readers only for the allocations that are written.
"""

import functools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rooflab.checks.findings import Doubt
from rooflab.checks.ordering import WAVE_BITS, WHO, Ordering, workgroup_of
from rooflab.checks.reporter import Reporter
from rooflab.checks.uses import writes_reached
from rooflab.emulator.accesses import VERBS, Access
from rooflab.emulator.machine import Batch, Observer, Waves
from rooflab.emulator.memory import ARGUMENTS, HOSTCALL, Allocation, as_elements, picked
from rooflab.emulator.registers import FALSE, STALE, TRUE, ZERO
from rooflab.emulator.stops import Stopped

_MOST_LOGGED_BYTES = 2**28


class _Logged(NamedTuple):
    access: Access
    offsets: np.ndarray
    tags: np.ndarray
    barriers: np.ndarray  # when each of its workgroups last passed one


class _Moment(NamedTuple):
    instruction: int
    kind: str
    doubt: Doubt
    coherent: bool = False
    follows_poll: bool = False  # whether a dry run has guessed at a lock, a flag or a ticket before it


class _Shadow:
    """For each `granule` bytes: the last write and its value, the last read, and a read by another wave before that."""

    def __init__(self, cells: int, granule: int) -> None:
        self.granule, self.is_read = granule, False
        self.writer, self.reader, self.other_reader = (np.zeros(cells, np.int64) for _ in range(3))
        self.content = np.zeros(cells * granule, np.uint8)

    def refine(self, granule: int) -> None:
        if (times := self.granule // granule) > 1:
            tags = self.writer, self.reader, self.other_reader
            self.writer, self.reader, self.other_reader = (each.repeat(times) for each in tags)
            self.granule = granule


class Races(Observer):
    def __init__(self, reporter: Reporter) -> None:
        machine = reporter.machine
        self.machine, self.reporter, self.ordering = machine, reporter, Ordering()
        self._events = [_Moment(0, "read", Doubt.NONE)]
        self._is_atomic = bytearray(1)  # by time; a coherent read counts
        self._logs: dict[Allocation, list[_Logged]] = defaultdict(list)
        self._kinds: dict[Allocation, set[str]] = defaultdict(set)
        self._shadows: dict[Allocation, _Shadow] = {}
        self._logged_bytes = 0
        self._reached: dict[int, set[int] | None] = {}
        self._writing: dict[int, int] = defaultdict(int)  # by instruction: the waves, as bits, that write with it
        self._all_waves = (1 << machine.setup.waves) - 1
        self._found: set[tuple[int, int]] = set()
        self._has_fences = any(each.decoded.effect == "fence" for each in machine.code.instructions)

    def _barriers(self, batch: Batch) -> np.ndarray:
        if self not in batch.notes:
            batch.notes[self] = np.zeros(batch.shape[0], np.int64)
        return batch.notes[self]

    def release(self, batch: Batch, groups: np.ndarray) -> None:
        self._barriers(batch)[groups] = len(self._events)

    def lds(self, waves: Waves, access: Access) -> None:
        if access.kind != "read" and self._writing[access.instruction] != self._all_waves:
            taking_part = True if access.active is None else access.active.any((0, 2))
            self._writing[access.instruction] |= int(((1 << waves.waves) * taking_part).sum())

    def access(self, waves: Waves, access: Access) -> None:
        allocation = access.allocation
        self.lds(waves, access)
        if allocation is None or access.offsets is None or waves.registers[STALE] is not ZERO:
            return
        if allocation.address in (ARGUMENTS, HOSTCALL):
            return
        who = waves.batch.ordinals[waves.groups, None, None] << WAVE_BITS | waves.waves[:, None]
        tags, kinds = who | len(self._events) << 32, self._kinds[allocation]
        # A store by one lane that bypasses the caches counts as an atomic: that is how kernels raise a flag.
        is_flag = access.kind == "write" and access.coherent and _is_one_lane(access)
        is_coherent = access.kind == "atomic" or access.coherent
        doubt, follows_poll = self.reporter.doubt, self.reporter.has_polled
        self._events.append(_Moment(access.instruction, access.kind, doubt, is_coherent, follows_poll))
        self._is_atomic.append(is_flag or (is_coherent and access.kind != "write"))
        kinds.add("flag" if is_flag else access.kind)
        barriers, releases = self._barriers(waves.batch)[waves.groups], access.releases
        if is_flag:
            releases = TRUE
        if releases is not None or (access.coherent and access.kind == "read" and kinds & {"atomic", "flag"}):
            lanes = access.offsets + allocation.address, tags, FALSE if releases is None else releases
            acquires = access.coherent and not is_flag
            self.ordering.log.append((picked(access.active, *lanes, barriers[:, None, None]), acquires))
        self._logs[allocation].append(_Logged(access, access.offsets, tags, barriers))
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
        alignments = (int(np.bitwise_or.reduce(entry.offsets, None)) | entry.access.size for entry in log)
        granule = math.gcd(16, shadow.granule if shadow else 16, *(bits & -bits for bits in alignments))
        touched = None
        if self.machine.dry:  # the allocation may be far larger than this machine's memory
            touched = np.unique(np.concatenate([np.unique(_cells(entry, granule)) for entry in log]))
        if shadow is None:
            count = (allocation.nbytes // 16 + 2) * 16 // granule if touched is None else len(touched)
            shadow = self._shadows[allocation] = _Shadow(count, granule)
        shadow.refine(granule)
        for entry in log:
            access, where = entry.access, _cells(entry, granule)
            arrays = [where if touched is None else np.searchsorted(touched, where), entry.tags[..., None]]
            if access.kind == "write" and access.data is not None:
                arrays.append(
                    np.ascontiguousarray(as_elements(access.data, access.size))[..., None].view(f"V{granule}")
                )
            cells, tags, *values = picked(None if access.active is None else access.active[..., None], *arrays)
            if access.kind == "read":
                self._read(entry, shadow, cells, tags, touched)
            else:
                self._write(entry, shadow, cells, tags, values[0] if values else None, touched)

    def _read(
        self, entry: _Logged, shadow: _Shadow, cells: np.ndarray, tags: np.ndarray, touched: np.ndarray | None
    ) -> None:
        if self._kinds[entry.access.allocation] != {"read"}:  # type: ignore[index]
            self._compare(entry, shadow, cells, tags, shadow.writer[cells], touched)
        old, shadow.is_read = shadow.reader[cells], True
        shadow.reader[cells[::-1]] = tags[::-1]
        kept = shadow.reader[cells]
        displaced = ((old ^ kept) & WHO != 0) & (old != 0)
        shadow.other_reader[cells[displaced]] = old[displaced]
        for others in (tags != kept, workgroup_of(tags ^ kept) != 0):  # another workgroup's read is the better witness
            shadow.other_reader[cells[others]] = tags[others]

    def _write(
        self, entry: _Logged, shadow: _Shadow, cells: np.ndarray, tags: np.ndarray, values: np.ndarray | None,
        touched: np.ndarray | None,
    ) -> None:  # fmt: skip
        content = shadow.content.view(f"V{shadow.granule}")
        if shadow.is_read:
            for readers in (shadow.reader, shadow.other_reader):
                self._compare(entry, shadow, cells, tags, readers[cells], touched)
        self._compare(entry, shadow, cells, tags, shadow.writer[cells], touched, values)
        shadow.writer[cells] = tags
        if values is not None:
            content.put(cells, values)
        if entry.access.kind == "write" and not np.array_equal(winners := shadow.writer[cells], tags):
            self._compare(entry, shadow, cells, tags, winners, touched, values)

    def _compare(
        self, entry: _Logged, shadow: _Shadow, cells: np.ndarray, tags: np.ndarray, earlier: np.ndarray,
        touched: np.ndarray | None, values: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        """Reports accesses that are not ordered after `earlier`. Writing the same value again is no race."""
        if not earlier.any() or not len(at := np.flatnonzero(((earlier ^ tags) & WHO != 0) & (earlier != 0))):
            return
        now, times = int(tags[0]) >> 32, earlier[at] >> 32
        barriers = entry.barriers[np.searchsorted(workgroup_of(entry.tags[:, 0, 0]), workgroup_of(tags[at]))]
        suspect = (workgroup_of(earlier[at] ^ tags[at]) != 0) | (times >= barriers)
        atomic = np.frombuffer(self._is_atomic, bool)[times]
        if self._is_atomic[now]:
            suspect &= ~atomic
        if values is not None:
            suspect &= atomic | (shadow.content.view(values.dtype)[cells[at]] != values[at])
        at = at[suspect]
        reads = tags[at] if entry.access.kind == "read" else earlier[at]
        used = np.zeros(len(at), np.int64)
        for time in np.unique(reads >> 32).tolist():
            used[reads >> 32 == time] = self._users(self._events[time])
        at = at[used >> (reads & 31) & 1 != 0]
        # Check one access for each pair of workgroups. The last wave's is the least likely to have been released.
        at = at[np.argsort(-(earlier[at] & 31), kind="stable")]
        at = at[np.unique(earlier[at] >> WAVE_BITS ^ workgroup_of(tags[at]) * 0x9E3779B97F4A7C1, return_index=True)[1]]
        for cell, tag, other in zip(cells[at].tolist(), tags[at].tolist(), earlier[at].tolist(), strict=True):
            first, second = self._events[other >> 32], self._events[tag >> 32]
            if (pair := (second.instruction, first.instruction)) in self._found:
                continue
            is_ordered = workgroup_of(tag ^ other) != 0 and self.ordering.holds(other, tag)
            is_stale = first.kind == "write" and not (self._has_fences or first.coherent or second.coherent)
            if is_stale or not is_ordered:
                self._found.add(pair)
                offset = int(cell if touched is None else touched[cell]) * shadow.granule
                self._report(entry.access, offset, tag, other, is_ordered)

    def _users(self, event: _Moment) -> int:
        """The waves, as bits, that use what this instruction reads."""
        if event.kind != "read" or not self.reporter.front_end.repeats_loads:
            return -1
        if event.instruction not in self._reached:
            self._reached[event.instruction] = writes_reached(
                self.machine.code.kernel, self.machine.code.steps, event.instruction
            )
        if (writes := self._reached[event.instruction]) is None:
            return -1
        return functools.reduce(operator.or_, (self._writing[index] for index in writes), 0)

    def _report(self, access: Access, offset: int, tag: int, other: int, is_relaxed: bool) -> None:
        machine, event, earlier = self.machine, self._events[tag >> 32], self._events[other >> 32]
        assert access.allocation
        reporter, what = self.reporter, "an address"
        if pointer := machine.pointer_to(access.allocation, offset):
            element = (access.allocation.address + offset - pointer.address) // pointer.itemsize
            what = f"element {element:,} of `{pointer.name}`"
        who, whom = (reporter.workgroup(workgroup_of(each)) for each in (tag, other))
        if who == whom:
            who, whom = f"wave {tag & 31} of {who}", f"wave {other & 31}"
            missing, cause = "barrier", "race between waves"
        elif is_relaxed:
            missing, cause = "fence", "race without a fence"
        else:
            missing, cause = "atomic or lock", "race between workgroups"
        message = (
            f"{who} {VERBS[event.kind]} {what}, which {whom} {VERBS[earlier.kind]} "
            f"at line {reporter.place(earlier.instruction).line}, with no {missing} between them"
        )
        doubt = max(event.doubt, earlier.doubt)
        if machine.dry and event.kind == earlier.kind == "write" and access.data is None:
            doubt = max(doubt, Doubt.POSSIBLE)  # Two writes are harmless if they store the same value.
        if workgroup_of(tag ^ other) and (event.follows_poll or earlier.follows_poll):
            doubt = Doubt.UNKNOWN  # The workgroups did not wait for each other as they would with real values.
        reporter.fault("race", access.instruction, message, doubt, cause=cause)


def _is_one_lane(access: Access) -> bool:
    return access.active is not None and bool((np.count_nonzero(access.active, axis=(1, 2)) <= 1).all())


def _cells(entry: _Logged, granule: int) -> np.ndarray:
    first = (entry.offsets >> granule.bit_length() - 1)[..., None]
    return first if entry.access.size == granule else first + np.arange(entry.access.size // granule)
