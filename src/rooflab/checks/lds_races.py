"""Finds accesses to LDS that no barrier or wait orders, and counts their bank conflicts."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rooflab.checks.counters import Tally
from rooflab.checks.findings import Doubt
from rooflab.checks.handoffs import Handoffs
from rooflab.checks.lds_patterns import Pattern, Patterns, as_bits, patterns_of
from rooflab.checks.reporter import Reporter
from rooflab.checks.updates import is_scatter, updated_loads
from rooflab.checks.waits import Waits
from rooflab.emulator.accesses import Access
from rooflab.emulator.machine import Batch, Observer, Waves
from rooflab.emulator.memory import picked

# By an access's kind: those that it can race with.
_CONFLICTING: dict[str, tuple[str, ...]] = {
    "read": ("write", "atomic"),
    "write": ("write", "atomic", "read"),
    "atomic": ("write", "read"),
}


@dataclass
class _History:
    """A batch's `accesses` since each workgroup's last barrier, by kind.

    Those in `landing` were still in flight at that barrier, and those in `arriving` are at the next one. `recent` has
    the last executions of each instruction, for each set of waves. In a kernel with handoffs, `times` says when each
    workgroup last had a pattern.
    """

    accesses: dict[str, Patterns] = field(default_factory=lambda: {kind: Patterns() for kind in _CONFLICTING})
    landing: Patterns = field(default_factory=Patterns)
    arriving: Patterns = field(default_factory=Patterns)
    recent: dict[tuple[int, bytes], deque[list[tuple[Pattern, int]]]] = field(default_factory=dict)
    times: dict[Pattern, np.ndarray] = field(default_factory=dict)


class LdsRaces(Observer):
    def __init__(self, reporter: Reporter, waits: Waits, tally: Tally, handoffs: Handoffs | None) -> None:
        self._handoffs = handoffs
        self.machine, self.reporter, self.waits, self.tally = reporter.machine, reporter, waits, tally
        # A dry run does not know what an atomic finds, so its waves do not wait for each other as they would.
        self._doubt = Doubt.UNKNOWN if handoffs and self.machine.dry else None
        self._compares_stores = not reporter.front_end.repeats_lds_stores

    def _history(self, batch: Batch) -> _History:
        return batch.notes.get(self) or batch.notes.setdefault(self, _History())

    def lds(self, waves: Waves, access: Access) -> None:
        index, history = access.instruction, self._history(waves.batch)
        if access.offsets is None:
            self.reporter.leave_unchecked(index, "unknown", "its LDS addresses depend on loaded values")
            return
        found = list(patterns_of(waves, access, self._compares_stores))
        for pattern, groups, having in found:
            self.tally.add(waves, (index, "lds_cycles"), pattern.cycles[0] * having)
            if pattern.cycles[1]:
                self.tally.add(waves, (index, "lds_conflict_cycles"), pattern.cycles[1] * having)
            self._check_landed(waves, pattern, groups, history)
            conflicting = _CONFLICTING[pattern.kind]
            if access.kind == "write" and self._compares_stores:
                self._compare_stores(waves, access, pattern, groups, history)
                conflicting = ("atomic", "read")
            for kind in conflicting:
                for other, theirs in history.accesses[kind].near(pattern):
                    if (
                        theirs & groups
                        and pattern.clashes_with(other)
                        and self._unordered(waves, pattern, other, theirs & groups)
                    ):
                        self._race(pattern, other)
            history.accesses[pattern.kind].add(pattern, groups)
            if self._handoffs:
                count = waves.batch.shape[0]
                history.times.setdefault(pattern, np.zeros(count, int))[_as_mask(groups, count)] = self._handoffs.time
        if (recent := history.recent.get(key := (index, waves.waves.tobytes()))) is None:
            recent = history.recent[key] = deque(maxlen=128)
        recent.appendleft([(pattern, groups) for pattern, groups, _ in found])

    def _unordered(self, waves: Waves, pattern: Pattern, earlier: Pattern, groups: int) -> int:
        """Those of the workgroups in which no lock or flag orders the two. Using the lock itself is no race."""
        if not (handoffs := self._handoffs):
            return groups
        if handoffs.is_signal(pattern.instruction, earlier.instruction):
            return 0
        pairs = itertools.product(earlier.by_wave.items(), pattern.by_wave.items())
        meeting = [(first, second) for (first, its), (second, mine) in pairs if first != second and its & mine]
        times, ordinals = self._history(waves.batch).times[earlier].tolist(), waves.batch.ordinals.tolist()
        before = handoffs.time - 1  # An acquire does not order itself.
        return sum(
            1 << group
            for group in np.flatnonzero(_as_mask(groups, len(times))).tolist()
            if None in (handoffs.release_between(ordinals[group], (n, times[group]), (m, before)) for n, m in meeting)
        )

    def _compare_stores(self, waves: Waves, access: Access, pattern: Pattern, groups: int, history: _History) -> None:
        """Lanes and waves may store to the same bytes only if they store the same values."""
        if pattern.shares_addresses:
            self._expect_equal(waves, access, groups, pattern.everyone, access.instruction, None)
            self._check_update(access, pattern, groups, history)
        for other, theirs in history.accesses["write"].near(pattern):
            if theirs & groups and other.everyone & pattern.everyone:
                shared = 0
                for (n, mine), (m, its) in itertools.product(pattern.by_wave.items(), other.by_wave.items()):
                    shared |= mine & its if n != m else 0
                if shared and (racing := self._unordered(waves, pattern, other, theirs & groups)):
                    self._expect_equal(waves, access, racing, shared, other.instruction, waves.batch.lds.data)

    def _check_update(self, access: Access, store: Pattern, groups: int, history: _History) -> None:
        """A wave may mean to update one variable once with all its lanes, so that counts only for a scatter."""
        code, index = self.machine.code, access.instruction
        if not (loads := updated_loads(code, index)):
            return
        reads = (read for read, theirs in history.accesses["read"].items() if theirs & groups)
        is_update = any(read.instruction in loads and read.everyone == store.everyone for read in reads)
        if is_update and (store.everyone.bit_count() > access.size or is_scatter(code, index)):
            message = "several lanes add to one LDS address at once, and all but one of their updates are lost"
            self.reporter.fault("race", index, message, cause="lost update")

    def _expect_equal(
        self, waves: Waves, access: Access, groups: int, shared: int, other: int, before: np.ndarray | None
    ) -> None:
        """Compares the `shared` bytes that the lanes store with what LDS held `before`, or else with each other."""
        assert access.offsets is not None
        lds, line = waves.batch.lds, self.reporter.place(other).line
        message = f"lanes store different values to one LDS address, here and at line {line}, with no barrier between"
        if access.data is None or (before is not None and lds.dry):
            self.reporter.fault("race", access.instruction, message, self._doubt or Doubt.POSSIBLE, cause="race in LDS")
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
            self.reporter.fault("race", access.instruction, message, self._doubt, cause="race in LDS")

    def _race(self, pattern: Pattern, other: Pattern) -> None:
        verbs = ["reads" if each.kind == "read" else "writes" for each in (pattern, other)]
        message = (
            f"one wave {verbs[0]} LDS that another {verbs[1]} at line {self.reporter.place(other.instruction).line}, "
            "with no barrier between them"
        )
        self.reporter.fault("race", pattern.instruction, message, self._doubt, cause="race in LDS")

    def _in_flight(self, waves: Waves, index: int, queues: tuple[str, ...]) -> Iterator[tuple[Pattern, int]]:
        recent, key = self._history(waves.batch).recent, waves.waves.tobytes()
        for earlier, count in self.waits.in_flight.get(index, {}).items():
            if (step := self.machine.code.steps[earlier]).queue in queues:
                executions = (each for each in recent.get((earlier, key), ()) if each[0][1] & waves.group_members)
                for execution in itertools.islice(executions, count * step.decoded.addresses):
                    yield from execution

    def _check_landed(self, waves: Waves, pattern: Pattern, groups: int, history: _History) -> None:
        """A wave's own LDS instructions finish in order. A load from global memory into LDS may finish later."""
        code, is_read = self.machine.code, pattern.kind == "read"
        copies = self._in_flight(waves, pattern.instruction, ("load",)) if is_read and code.copies_to_lds else ()
        for other, theirs in itertools.chain(copies, history.landing.items()):
            if (other.kind == "read") == is_read or not theirs & groups:
                continue
            is_copy = code.steps[other.instruction].queue == "load"
            if pattern.everyone & other.everyone if is_copy else pattern.clashes_with(other):
                earlier = code.instructions[other.instruction]
                what = f"`{earlier.text}` (line {earlier.place.line})"
                message = (
                    f"LDS is read while {what} may still be writing it: no wait covers that write"
                    if is_read
                    else f"LDS is written while another wave's {what} may still be reading it: "
                    "no wait before the barrier covers that read"
                )
                self.reporter.fault("missing-wait", pattern.instruction, message)

    def arrive(self, waves: Waves, instruction: int) -> None:
        arriving = self._history(waves.batch).arriving
        for pattern, groups in self._in_flight(waves, instruction, ("load", "lds")):
            arriving.add(pattern, groups & waves.group_members)

    def release(self, batch: Batch, groups: np.ndarray) -> None:
        history, released = self._history(batch), as_bits(batch, groups)
        history.accesses = {kind: each and each.without(released) for kind, each in history.accesses.items()}
        if history.times:
            history.times = {
                each: times for each, times in history.times.items() if each in history.accesses[each.kind]
            }
        if history.landing or history.arriving:
            history.landing = history.landing.without(released)
            for pattern, theirs in history.arriving.items():
                if theirs & released:
                    history.landing.add(pattern, theirs & released)
            history.arriving = history.arriving.without(released)


def _as_mask(bits: int, count: int) -> np.ndarray:
    packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(bool)
