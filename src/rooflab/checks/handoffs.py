"""Whether locks, flags or tickets in LDS order an access of one wave before an access of another.

LDS carries out a wave's instructions in order. So any store or atomic releases the wave's earlier accesses to a wave
that later acquires that address. Each wave has a vector clock: for every wave, the time up to which it has acquired.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Code, Step
from rooflab.emulator.dataflow import Dataflow, is_conditional, writes_exec
from rooflab.emulator.machine import Batch, Machine, Observer, Waves
from rooflab.emulator.memory import picked
from rooflab.isa.instructions import Decoded

_EQUALITY = re.compile(r"[sv]_cmp[kx]?_(eq|ne|lg)_[iu]")
# One lane may make the atomic for its wave. These then give each lane its share of the result.
_PASSING_ON = re.compile(r"[sv]_(dual_)?(mov|readfirstlane|add|mad_u32_u24|cndmask)")


def acquires(code: Code) -> frozenset[int]:
    """The LDS instructions with which a wave waits for its turn.

    They are those that a loop spins on, and the atomics whose result is tested for one value: a lock, or a ticket.
    """
    if "lds acquires" not in code.memo:
        reading = [
            index
            for index, each in enumerate(code.instructions)
            if each.name.startswith("ds_") and ("_rtn" in each.name or _may_spin(code, index))
        ]
        found: list[int] = []
        if reading:
            dataflow = Dataflow.of(code)
            tested = _tested(dataflow) - _retrying(dataflow, reading)
            found = [at for at in reading if (at in tested and "_rtn" in dataflow.steps[at].name) or _spins(code, at)]
        code.memo["lds acquires"] = frozenset(found)
    return code.memo["lds acquires"]


def _may_spin(code: Code, index: int) -> bool:
    """Whether it reads in a loop that has no store, barrier or matrix product."""
    instruction = code.instructions[index]
    if not (instruction.loop_depth and instruction.decoded.returns and instruction.decoded.effect != "compute"):
        return False
    loop = code.flow.loop_at(index)
    assert loop
    for each in (code.instructions[at] for at in code.flow.instructions_of(loop)):
        if each.decoded.effect in ("store", "barrier") or each.decoded.unit == "matrix":
            return False
    return True


def _spins(code: Code, index: int) -> bool:
    """Whether its loop reads the same address again, until the value ends it."""
    if not _may_spin(code, index) or index in _retrying(dataflow := Dataflow.of(code), [index]):
        return False
    loop, address = code.flow.loop_at(index), dataflow.uses(index)[0]
    assert loop
    inside = set(code.flow.instructions_of(loop))
    moving = dataflow.definitions(address) & inside
    if any(dataflow.definitions(use) & inside for each in moving for use in dataflow.uses(each)):
        return False
    deciding = [at for at in inside if is_conditional(dataflow.steps[at]) or writes_exec(dataflow.steps[at])]
    return index in _origins(dataflow, deciding, re.compile(""))


def _origins(dataflow: Dataflow, users: list[int], through: re.Pattern[str]) -> set[int]:
    """The instructions whose results reach these, directly or by way of arithmetic with such names."""
    found = set[int]()
    for user in (work := list(users)):
        writers = {writer for use in dataflow.uses(user) for writer in dataflow.definitions(use)} - found
        found |= writers
        work += [
            each for each in writers if _computes(dataflow.steps[each]) and through.match(dataflow.steps[each].name)
        ]
    return found


def _computes(step: Step) -> bool:
    return step.decoded.effect == "compute"


def _tested(dataflow: Dataflow) -> set[int]:
    return _origins(dataflow, [step.index for step in dataflow.steps if _EQUALITY.match(step.name)], _PASSING_ON)


def _retrying(dataflow: Dataflow, indices: list[int]) -> set[int]:
    """The compare-and-swaps that stand for another atomic. They are given the value that they last found."""
    swaps = (index for index in indices if dataflow.steps[index].name.startswith("ds_cmpst"))
    return {index for index in swaps if index in _origins(dataflow, [index], re.compile(r"v_(dual_)?mov"))}


def _leads_to(code: Code, starts: Iterable[int], goal: int, stops: Callable[[Decoded], bool]) -> bool:
    """Whether some path reaches the goal with no instruction on it that `stops`."""
    seen = set(work := list(starts))
    for index in work:
        if not stops(code.instructions[index].decoded):
            work += (fresh := set(code.kernel.successors(index)) - seen)
            seen |= fresh
    return goal in seen


class Handoffs(Observer):
    """Its `time` counts accesses. It must see each before the checks that ask it about one."""

    def __init__(self, machine: Machine) -> None:
        self._code, self.acquires = machine.code, acquires(machine.code)
        self._after_acquires = self._code.flow.reachable(self.acquires, None)
        self._instructions = [0]  # by time
        # By workgroup and wave: the times at which its clock changed, and the clocks from then on.
        self._times: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._clocks: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)

    @property
    def time(self) -> int:
        return len(self._instructions) - 1

    def release_between(self, ordinal: int, earlier: tuple[int, int], later: tuple[int, int]) -> int | None:
        """The instruction that released the one access to the other, if any did. Each is a wave and a time."""
        (first, first_time), (second, second_time) = earlier, later
        changes = bisect.bisect(self._times[ordinal, second], second_time)
        known = int(self._clocks[ordinal, second][changes - 1][first]) if changes else 0
        return self._instructions[known] if known >= first_time else None

    def is_signal(self, one: int, other: int) -> bool:
        """Whether these two LDS instructions may meet at a flag or a lock. Its first value must still be ordered."""
        steps = self._code.steps
        for acquire, partner in ((one, other), (other, one)):
            is_unlock = steps[partner].decoded.effect == "store" and partner in self._after_acquires
            if acquire in self.acquires and (is_unlock or steps[acquire].decoded.effect == "load"):
                return True
        return False

    def lacks(self, store: int, release: int, load: int | None) -> str | None:
        """What a store to global memory still needs where a workgroup spans two CUs: a release, or an acquire."""
        if (key := ("handoff", store, release, load)) not in self._code.memo:
            is_early = _leads_to(self._code, [store], release, lambda each: ("store", 0) in each.waits)
            is_stale = load is not None and _leads_to(self._code, self.acquires, load, lambda each: each.invalidates)
            self._code.memo[key] = "a release" if is_early else "an acquire" if is_stale else None
        return self._code.memo[key]

    def _state(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The clock of each wave, and the one that has been released to each dword."""
        if self not in batch.notes:
            groups, waves = batch.shape
            batch.notes[self] = tuple(np.zeros((groups, n, waves), np.int32) for n in (waves, batch.lds.zeros // 4 + 4))
        return batch.notes[self]

    def access(self, waves: Waves, access: Access) -> None:
        self._instructions.append(access.instruction)

    def lds(self, waves: Waves, access: Access) -> None:
        self._instructions.append(access.instruction)
        is_acquire = access.instruction in self.acquires
        if access.offsets is None or (access.kind == "read" and not is_acquire):
            return
        clocks, released = self._state(waves.batch)
        lanes = picked(access.active, access.offsets // 4, waves.groups[:, None, None], waves.waves[:, None])
        for wave in reversed(waves.waves.tolist()):  # That is the order in which an atomic's waves take effect.
            dwords, groups = (each[lanes[2] == wave] for each in lanes[:2])
            if is_acquire:
                before = clocks[:, wave].copy()
                np.maximum.at(clocks[:, wave], groups, released[groups, dwords])
                before[:, wave] = clocks[:, wave, wave]
                for group in np.flatnonzero((clocks[:, wave] != before).any(1)).tolist():
                    self._times[key := (int(waves.batch.ordinals[group]), wave)].append(self.time)
                    self._clocks[key].append(clocks[group, wave].copy())
            if access.kind != "read":
                clocks[groups, wave, wave] = self.time
                # A store replaces what was released there, and an atomic adds to it.
                earlier = released[groups, dwords] if access.kind == "atomic" else 0
                released[groups, dwords] = np.maximum(earlier, clocks[groups, wave])
