"""Finds accesses to LDS that no barrier or wait orders, and counts their bank conflicts.

Workgroups and iterations mostly repeat the same addresses, so each pattern and each pair of them is examined once.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rooflab.checks import banks
from rooflab.checks.counters import Tally
from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.checks.waits import Waits
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Code
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Batch, Observer, Waves
from rooflab.emulator.memory import picked
from rooflab.emulator.registers import TRUE, bitset

_MOST_PATTERNS = 4096


@dataclass(eq=False)
class _Pattern:
    """The bytes that one execution of an instruction touches in one workgroup, as a bit set for each wave.

    `shared` has those that several waves touch. It is empty if the front end vouches that they store the same values.
    """

    instruction: int
    kind: str
    by_wave: dict[int, int]
    everyone: int
    shared: int
    cycles: tuple[int, int]
    clashes: dict["_Pattern", bool] = field(default_factory=dict)

    def clashes_with(self, earlier: "_Pattern") -> bool:
        """Whether one wave touches bytes that another writes.

        Waves may store to the same bytes and then read them back. Such stores are judged by their values instead.
        """
        if (found := self.clashes.get(earlier)) is None:
            if self.kind == earlier.kind and (self.kind == "atomic" or self.instruction == earlier.instruction):
                found = False
            else:
                user, writer = (earlier, self) if earlier.kind == "read" else (self, earlier)
                shared = 0 if earlier.kind == "write" and self.kind != "atomic" else writer.shared
                found = any(
                    mine & (writer.everyone & ~writer.by_wave.get(n, 0) | shared) for n, mine in user.by_wave.items()
                )
            self.clashes[earlier] = found
        return found


@dataclass
class _History:
    """A batch's accesses since each workgroup's last barrier, each with its workgroups as a bit set.

    `landing` has the writes that were still in flight at that barrier. `arriving` has those of the waves that have
    reached the next barrier. `recent` has the last executions of each instruction that writes, for each set of waves.
    """

    reads: dict[_Pattern, int] = field(default_factory=dict)
    writes: dict[_Pattern, int] = field(default_factory=dict)
    landing: dict[_Pattern, int] = field(default_factory=dict)
    arriving: dict[_Pattern, int] = field(default_factory=dict)
    recent: dict[tuple[int, bytes], deque[list[tuple[_Pattern, int]]]] = field(default_factory=dict)


class LdsRaces(Observer):
    def __init__(self, reporter: Reporter, waits: Waits, tally: Tally) -> None:
        machine = reporter.machine
        self.machine, self.reporter, self.waits, self.tally = machine, reporter, waits, tally
        self._compares_stores = not reporter.front_end.repeats_lds_stores
        self._patterns: dict[tuple, _Pattern] = machine.code.memo.setdefault(
            ("lds patterns", self._compares_stores), {}
        )

    def _history(self, batch: Batch) -> _History:
        return batch.notes.get(self) or batch.notes.setdefault(self, _History())

    def lds(self, waves: Waves, access: Access) -> None:
        index, history = access.instruction, self._history(waves.batch)
        if access.offsets is None:
            self.reporter.leave_unchecked(index, "unknown", "its LDS addresses depend on loaded values")
            return
        found = list(self._split(waves, access))
        for pattern, groups, having in found:
            self.tally.add(waves, (index, "lds_cycles"), pattern.cycles[0] * having)
            if pattern.cycles[1]:
                self.tally.add(waves, (index, "lds_conflict_cycles"), pattern.cycles[1] * having)
            if access.kind == "read":
                self._check_landed(waves, pattern, groups, history)
            if access.kind == "write" and self._compares_stores:
                self._compare_stores(waves, access, pattern, groups, history)
            for earlier in (history.writes,) if access.kind == "read" else (history.writes, history.reads):
                for other, theirs in earlier.items():
                    if theirs & groups and pattern.clashes_with(other):
                        self._race(pattern, other)
            mine = history.reads if access.kind == "read" else history.writes
            mine[pattern] = mine.get(pattern, 0) | groups
        if access.kind != "read":
            recent = history.recent.setdefault((index, waves.waves.tobytes()), deque(maxlen=128))
            recent.appendleft([(pattern, groups) for pattern, groups, _ in found])

    def _compare_stores(self, waves: Waves, access: Access, pattern: _Pattern, groups: int, history: _History) -> None:
        """Waves may store to the same bytes only if they store the same values, now or since the last barrier."""
        if pattern.shared:
            self._expect_equal(waves, access, groups, pattern.shared, access.instruction, None)
        for other, theirs in history.writes.items():
            if theirs & groups and other.kind == "write" and other.everyone & pattern.everyone:
                shared = 0
                for (n, mine), (m, its) in itertools.product(pattern.by_wave.items(), other.by_wave.items()):
                    shared |= mine & its if n != m else 0
                if shared:
                    self._expect_equal(waves, access, theirs & groups, shared, other.instruction, waves.batch.lds.data)

    def _expect_equal(
        self, waves: Waves, access: Access, groups: int, shared: int, other: int, before: np.ndarray | None
    ) -> None:
        """Compares the `shared` bytes that the lanes store with what LDS held `before`, or else with each other."""
        assert access.offsets is not None
        lds, line = waves.batch.lds, self.reporter.place(other).line
        message = f"waves store different values to one LDS address, here and at line {line}, with no barrier between"
        if access.data is None or (before is not None and lds.dry):
            self.reporter.fault("race", access.instruction, message, Doubt.POSSIBLE, cause="race in LDS")
            return
        within = access.offsets[..., None] + np.arange(access.size)
        chosen = (
            _as_mask(shared, lds.zeros + 16)[within]
            & _as_mask(groups, waves.batch.shape[0])[waves.groups, None, None, None]
        )
        chosen = chosen if access.active is None else chosen & access.active[..., None]
        stored = np.ascontiguousarray(access.data).view(np.uint8)[..., : access.size]
        positions = lds.positions(waves.groups, access.offsets)[..., None] + np.arange(access.size)
        positions, stored, _ = picked(chosen, positions, stored, waves.waves[:, None, None])
        if before is None:
            before = np.zeros_like(lds.data)
            before[positions] = stored
        if (before[positions] != stored).any():
            self.reporter.fault("race", access.instruction, message, cause="race in LDS")

    def _race(self, pattern: _Pattern, other: _Pattern) -> None:
        verbs = ["reads" if each.kind == "read" else "writes" for each in (pattern, other)]
        message = (
            f"one wave {verbs[0]} LDS that another {verbs[1]} at line {self.reporter.place(other.instruction).line}, "
            "with no barrier between them"
        )
        self.reporter.fault("race", pattern.instruction, message, cause="race in LDS")

    def _in_flight(self, waves: Waves, index: int, queues: tuple[str, ...]) -> Iterator[tuple[_Pattern, int]]:
        recent, key = self._history(waves.batch).recent, waves.waves.tobytes()
        for write, count in self.waits.in_flight.get(index, {}).items():
            if (step := self.machine.code.steps[write]).queue in queues:
                executions = (each for each in recent.get((write, key), ()) if each[0][1] & waves.group_members)
                accesses = count * step.decoded.addresses
                for _, execution in zip(range(accesses), executions, strict=False):
                    yield from execution

    def _check_landed(self, waves: Waves, read: _Pattern, groups: int, history: _History) -> None:
        """A wave's own LDS instructions finish in order. A load from global memory into LDS may finish later."""
        steps = self.machine.code.steps
        for write, theirs in [*self._in_flight(waves, read.instruction, ("load",)), *history.landing.items()]:
            direct = steps[write.instruction].queue == "load"
            if theirs & groups and (read.everyone & write.everyone if direct else read.clashes_with(write)):
                text, line = (
                    self.machine.code.instructions[write.instruction].text,
                    self.reporter.place(write.instruction).line,
                )
                message = f"LDS is read while `{text}` (line {line}) may still be writing it: no wait covers that write"
                self.reporter.fault("missing-wait", read.instruction, message)

    def arrive(self, waves: Waves, instruction: int) -> None:
        arriving = self._history(waves.batch).arriving
        for pattern, groups in self._in_flight(waves, instruction, ("load", "lds")):
            arriving[pattern] = arriving.get(pattern, 0) | groups & waves.group_members

    def release(self, batch: Batch, groups: np.ndarray) -> None:
        history, released = self._history(batch), _bits(batch, groups)
        landing = {pattern: theirs & released for pattern, theirs in history.arriving.items() if theirs & released}
        for name in ("reads", "writes", "landing", "arriving"):
            kept = {pattern: left for pattern, theirs in getattr(history, name).items() if (left := theirs & ~released)}
            setattr(history, name, kept)
        for pattern, theirs in landing.items():
            history.landing[pattern] = history.landing.get(pattern, 0) | theirs

    def _split(self, waves: Waves, access: Access) -> Iterator[tuple[_Pattern, int, int | np.ndarray]]:
        """Each distinct pattern, with the workgroups that have it: as a bit set, and as a 1 or a 0 for each."""
        assert access.offsets is not None
        active = TRUE if access.active is None else access.active
        addresses = access.offsets if active is TRUE else np.where(active, access.offsets, -1)
        if len(addresses) == 1 or (addresses == addresses[:1]).all():
            yield self._pattern(waves, access, addresses[0]), waves.group_members, 1
            return
        alike: dict[bytes, list[int]] = {}
        for n, each in enumerate(addresses):
            alike.setdefault(each.tobytes(), []).append(n)
        for rows in alike.values():
            pattern = self._pattern(waves, access, addresses[rows[0]])
            yield pattern, _bits(waves.batch, waves.groups[rows]), np.bincount(rows, minlength=len(addresses))

    def _pattern(self, waves: Waves, access: Access, addresses: np.ndarray) -> _Pattern:
        key = (access.instruction, waves.waves.tobytes(), addresses.tobytes())
        if (pattern := self._patterns.get(key)) is None:
            addresses = np.broadcast_to(addresses, waves.shape[1:])
            active = addresses >= 0
            first = int(addresses.min(where=active, initial=addresses.max()))
            touched = np.zeros((len(addresses), int(addresses.max()) - first + access.size), bool)
            touched[np.nonzero(active)[0][:, None], addresses[active][:, None] - first + np.arange(access.size)] = True
            by_wave = {int(wave): bitset(row) << max(first, 0) for wave, row in zip(waves.waves, touched, strict=True)}
            cycles = banks.cycles(self.machine.code.architecture, addresses, active, access.size, access.kind != "read")
            if len(self._patterns) == _MOST_PATTERNS:
                self._patterns.clear()
            everyone, shared = 0, 0
            for mine in by_wave.values():
                everyone, shared = everyone | mine, shared | everyone & mine
            kind = "atomic" if access.instruction in _loads_for_swaps(self.machine.code) else access.kind
            shared *= self._compares_stores
            pattern = self._patterns[key] = _Pattern(access.instruction, kind, by_wave, everyone, shared, cycles)
        return pattern


def _loads_for_swaps(code: Code) -> set[int]:
    """The LDS loads that give a compare-and-swap its expected value. They count as part of that atomic."""
    if "loads for swaps" not in code.memo:
        work = [index for index, each in enumerate(code.instructions) if each.name.startswith("ds_cmpst")]
        found = set[int]()
        while work:
            dataflow, index = Dataflow.of(code), work.pop()
            uses = dataflow.uses(index)[dataflow.steps[index].unit == "lds" :]  # A swap's first input is its address.
            writers = {writer for use in uses for writer in dataflow.definitions(use)} - found
            found |= writers
            work += [writer for writer in writers if "_mov_" in dataflow.steps[writer].name]
        code.memo["loads for swaps"] = {index for index in found if code.steps[index].decoded.effect == "load"}
    return code.memo["loads for swaps"]


def _as_mask(bits: int, count: int) -> np.ndarray:
    packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(bool)


def _bits(batch: Batch, groups: np.ndarray) -> int:
    if len(groups) == batch.shape[0]:
        return batch.whole.group_members
    return sum(1 << group for group in groups.tolist())
