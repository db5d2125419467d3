"""Watches LDS: accesses that no barrier or wait orders, and bank conflicts.

Workgroups and iterations mostly repeat the same addresses, so each pattern and each pair of them is examined once.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rooflab.emulator import banks
from rooflab.emulator.counters import Tally
from rooflab.emulator.events import Access, Observer
from rooflab.emulator.waits import Waits
from rooflab.emulator.waves import TRUE, Waves, bitset

if TYPE_CHECKING:
    from rooflab.emulator.machine import Machine
    from rooflab.emulator.scheduler import Batch

_MOST_PATTERNS = 4096


@dataclass(eq=False)
class _Pattern:
    """The bytes that one execution of an instruction touches in one workgroup, as a bit set for each wave."""

    instruction: int
    kind: str
    by_wave: dict[int, int]
    everyone: int
    cycles: tuple[int, int]
    clashes: dict["_Pattern", bool] = field(default_factory=dict)

    def clashes_with(self, earlier: "_Pattern") -> bool:
        """Triton has several waves write one value, and each may then read its own."""
        if (found := self.clashes.get(earlier)) is None:
            if self.kind == earlier.kind and (self.kind == "atomic" or self.instruction == earlier.instruction):
                found = False
            else:
                user, writer = (earlier, self) if earlier.kind == "read" else (self, earlier)
                found = any(mine & writer.everyone & ~writer.by_wave.get(n, 0) for n, mine in user.by_wave.items())
            self.clashes[earlier] = found
        return found


@dataclass
class _Open:
    """A batch's accesses since each workgroup's last barrier, each with its workgroups as a bit set.

    `landing` were still in flight at that barrier, and `arriving` are at the next. `recent` has each write's last
    executions, for each set of waves.
    """

    reads: dict[_Pattern, int] = field(default_factory=dict)
    writes: dict[_Pattern, int] = field(default_factory=dict)
    landing: dict[_Pattern, int] = field(default_factory=dict)
    arriving: dict[_Pattern, int] = field(default_factory=dict)
    recent: dict[tuple[int, bytes], deque[list[tuple[_Pattern, int]]]] = field(default_factory=dict)


class LdsChecks(Observer):
    def __init__(self, machine: "Machine", waits: Waits, tally: Tally) -> None:
        self.machine, self.waits, self.tally = machine, waits, tally
        self._patterns: dict[tuple, _Pattern] = machine.code.memo.setdefault("lds patterns", {})

    def _open(self, batch: "Batch") -> _Open:
        return batch.notes.get(self) or batch.notes.setdefault(self, _Open())

    def lds(self, waves: Waves, access: Access) -> None:
        index, history = access.instruction, self._open(waves.batch)
        if access.offsets is None:
            self.machine.leave_unchecked(index, "unknown", "its LDS addresses depend on loaded values")
            return
        found = list(self._split(waves, access))
        for pattern, groups, having in found:
            self.tally.add(waves, (index, "lds_cycles"), pattern.cycles[0] * having)
            if pattern.cycles[1]:
                self.tally.add(waves, (index, "lds_conflict_cycles"), pattern.cycles[1] * having)
            if access.kind == "read":
                self._check_landed(waves, pattern, groups, history)
            for earlier in (history.writes,) if access.kind == "read" else (history.writes, history.reads):
                for other, theirs in earlier.items():
                    if theirs & groups and pattern.clashes_with(other):
                        self._race(pattern, other)
            mine = history.reads if access.kind == "read" else history.writes
            mine[pattern] = mine.get(pattern, 0) | groups
        if access.kind != "read":
            recent = history.recent.setdefault((index, waves.waves.tobytes()), deque(maxlen=128))
            recent.appendleft([(pattern, groups) for pattern, groups, _ in found])

    def _race(self, pattern: _Pattern, other: _Pattern) -> None:
        verbs = ["reads" if each.kind == "read" else "writes" for each in (pattern, other)]
        message = (
            f"one wave {verbs[0]} LDS that another {verbs[1]} at line {self.machine.place(other.instruction).line}, "
            "with no barrier between them"
        )
        fix = "in Gluon, add the barrier; otherwise the compiler is at fault, so try another Triton"
        self.machine.fault("race", pattern.instruction, message, fix=fix)

    def _in_flight(self, waves: Waves, index: int, queues: tuple[str, ...]) -> Iterator[tuple[_Pattern, int]]:
        recent, key = self._open(waves.batch).recent, waves.waves.tobytes()
        for write, count in self.waits.in_flight.get(index, {}).items():
            if (step := self.machine.code.steps[write]).queue in queues:
                executions = (each for each in recent.get((write, key), ()) if each[0][1] & waves.group_members)
                accesses = count * (2 if "write2" in step.name or "2addr" in step.name else 1)
                for _, execution in zip(range(accesses), executions, strict=False):
                    yield from execution

    def _check_landed(self, waves: Waves, read: _Pattern, groups: int, history: _Open) -> None:
        """A wave's own LDS instructions stay in order, but a load straight into LDS is not one of them."""
        steps = self.machine.code.steps
        for write, theirs in [*self._in_flight(waves, read.instruction, ("vm",)), *history.landing.items()]:
            direct = steps[write.instruction].queue == "vm"
            if theirs & groups and (read.everyone & write.everyone if direct else read.clashes_with(write)):
                text, line = (
                    self.machine.code.instructions[write.instruction].text,
                    self.machine.place(write.instruction).line,
                )
                message = f"LDS is read while `{text}` (line {line}) may still be writing it: no wait covers that write"
                self.machine.fault("missing-wait", read.instruction, message)

    def arrive(self, waves: Waves, instruction: int) -> None:
        arriving = self._open(waves.batch).arriving
        for pattern, groups in self._in_flight(waves, instruction, ("vm", "ds")):
            arriving[pattern] = arriving.get(pattern, 0) | groups & waves.group_members

    def release(self, batch: "Batch", groups: np.ndarray) -> None:
        history, released = self._open(batch), _bits(batch, groups)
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
            everyone = bitset(touched.any(0)) << max(first, 0)
            pattern = self._patterns[key] = _Pattern(access.instruction, access.kind, by_wave, everyone, cycles)
        return pattern


def _bits(batch: "Batch", groups: np.ndarray) -> int:
    if len(groups) == batch.shape[0]:
        return batch.whole.group_members
    return sum(1 << group for group in groups.tolist())
