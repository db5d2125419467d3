"""Runs a launch's workgroups. The waves at the lowest address go first, so waves that took different paths meet again.

A dry run goes by the order of the control flow instead, in which all the waves in a loop begin each iteration together.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Batch, Machine, Observer, Waves
from rooflab.emulator.registers import WaveRegisters, bitset
from rooflab.emulator.start import set_registers
from rooflab.emulator.stops import Stopped, Stuck, Trapped, UnknownInstruction, Unsupported

ShowProgress = Callable[[int, int], None]
"""Gets how many workgroups have ended, and how many there are."""

# Enough lanes that numpy's cost for a call is small beside its work, and few enough that registers stay in cache.
_BATCH_DWORDS, _FEWEST_LANES, _MOST_LANES = 2**21, 2**14, 2**16
# Kernels with compare-and-swap get smaller batches. Under a lock one workgroup goes on at a time, and all the others'
# registers are copied each time.
_CONTENDING_LANES = 2**12
_READY, _YIELDED, _AT_BARRIER, _ENDED = range(4)
_NEVER = 2**31
# A loop lets other waves run each time that it polls memory, and after this many iterations in any case.
_ITERATIONS_A_TURN = 256
# A spin loop that counts its tries never repeats a state. It is taken as endless after this many polls in which memory
# did not change.
_MOST_POLLS = 2**14
_DEEPEST_SPLIT = 8


def run(machine: Machine, observers: Sequence[Observer], progress: ShowProgress | None = None) -> bool:
    """Whether every workgroup ran to its end."""
    machine.observers, stop = observers, None
    with np.errstate(all="ignore"):
        try:
            for observer in observers:
                observer.start()
            _run_batches(machine, progress)
        except Stopped as raised:
            stop = raised.with_traceback(None)
        for observer in observers:
            observer.finish(stop)
    return stop is None


def _batch_size(machine: Machine) -> int:
    registers = machine.code.kernel.metadata.get("vgpr_count") or 1
    lanes = (
        _CONTENDING_LANES if machine.code.swaps else min(max(_BATCH_DWORDS // registers, _FEWEST_LANES), _MOST_LANES)
    )
    size = max(1, lanes // (machine.lanes * machine.setup.waves))
    # A batch runs in step. An exchange that is early in the code would then always come before the others' atomics.
    has_exchange = any("_atomic_swap" in name for name in machine.code.atomics)
    return min(size, max(1, machine.count // 2)) if has_exchange else size


def _run_batches(machine: Machine, progress: ShowProgress | None) -> None:
    """More workgroups start when those running have ended or can only wait, if the card has room for them."""
    count, size, resident = machine.count, _batch_size(machine), max(1, machine.setup.resident)
    started, running = 0, list[_Scheduler]()
    while started < count or running:
        version, waiting = machine.version, sum(each.unfinished for each in running)
        room = count - started if machine.dry else min(size, count - started, resident - waiting)
        if room > 0:
            running.insert(0, _Scheduler(machine, np.arange(started, started + room)))
            started += room
        for each in running:
            while each.take_turn() and each.unfinished:
                if progress:
                    progress(started - each.unfinished, count)
        running = [each for each in running if each.unfinished]
        if room <= 0 and version == machine.version and waiting == sum(each.unfinished for each in running):
            ordinal, index = running[-1].waiting_at()
            raise Stuck(index, ordinal, count - started)
        if progress:
            progress(started, count)


class _Scheduler:
    """Starts a batch of workgroups, and keeps where each of its waves is."""

    def __init__(self, machine: Machine, ordinals: np.ndarray) -> None:
        self.machine, self.batch = machine, Batch(machine, ordinals)
        self.shape, self.whole = self.batch.shape, self.batch.whole
        self.pc, self.state = np.full(self.shape, machine.code.entry), np.full(self.shape, _READY)
        set_registers(self.whole, machine.code.kernel, machine.dispatch, machine.arguments, machine.ids(ordinals))
        if machine.steering:
            machine.steering.prepare(self.whole)
        self._watchers = [each.block for each in machine.observers if type(each).block is not Observer.block]
        # Each set comes after the one that it split from.
        self._sets = [self.whole]
        self._ranks = machine.code.flow_ranks if machine.dry else np.arange(len(machine.code.instructions) + 1)
        self._seen: set[bytes] = set()
        self._idle_since, self._idle_turns, self._polls, self._polled = -1, 0, 0, -1

    @property
    def unfinished(self) -> int:
        return int((self.state != _ENDED).any(1).sum())

    def take_turn(self) -> bool:
        """Runs until every wave has ended, has yielded, or waits at a barrier for one that has yielded.

        Returns False if another turn would change nothing.
        """
        self.state[self.state == _YIELDED] = _READY
        while True:
            arrived = self.state == _AT_BARRIER
            if len(groups := np.flatnonzero(arrived.any(1) & (self.state >= _AT_BARRIER).all(1))):
                self.state[groups] = np.where(arrived[groups], _READY, _ENDED)
                for observer in self.machine.observers:
                    observer.release(self.batch, groups)
            ready = np.where(self.state == _READY, self._ranks[self.pc], _NEVER)
            if (first := int(ready.min())) == _NEVER:
                return not self.unfinished or self._may_go_on()
            chosen = ready == first
            pattern = chosen[chosen.any(1).argmax()]
            waves = self._set_of((chosen == pattern).all(1), pattern)
            self._run(waves, int(self.pc.flat[chosen.argmax()]), int(ready[~chosen].min(initial=_NEVER)))

    def waiting_at(self) -> tuple[int, int]:
        """A workgroup that has not ended, and where one of its waves spins."""
        group, wave = np.argwhere(self.state == _YIELDED)[0]
        return int(self.batch.ordinals[group]), int(self.pc[group, wave])

    def _set_of(self, groups: np.ndarray, waves: np.ndarray) -> Waves:
        """The Waves object for exactly these waves. A set that has only some of them first rejoins its parent."""
        members = bitset(groups[:, None] & waves)
        closing: set[WaveRegisters] = set()
        depths: dict[WaveRegisters, int] = {self.whole: 0}
        for each in self._sets[1:]:
            assert each.parent
            depths[each] = depths[each.parent] + 1
            holds_all = each.members & members == members and (each.members == members or depths[each] < _DEEPEST_SPLIT)
            if each.parent in closing or (each.members & members and not holds_all):
                closing.add(each)
        for each in reversed(self._sets):
            if each in closing:
                each.rejoin()
        self._sets = [each for each in self._sets if each not in closing]
        found = next(each for each in reversed(self._sets) if each.members & members == members)
        if found.members != members:
            self._sets.append(found := Waves(self.batch, np.flatnonzero(groups), np.flatnonzero(waves), found))
        found.read_exec()
        return found

    def _run(self, waves: Waves, pc: int, others: int) -> None:
        """Runs these waves until they diverge, stop, or catch up with other ready waves, whose rank is `others`."""
        machine, state, iterations, ranks = self.machine, _READY, 0, self._ranks
        watchers, steering, index = self._watchers, machine.steering, pc
        target: int | np.ndarray = pc
        try:
            while state == _READY and isinstance(target, int) and ranks[target] < others:
                block = machine.code.block(target)
                for watch in watchers:
                    watch(waves, block)
                for index, action in machine.runs_of(block):  # noqa: B007  (an error names the index)
                    action(waves)
                index = block.start + len(block.steps) - 1
                control, target = block.control, index + 1
                if control is None:
                    continue
                if control.run:
                    target = steering.branch(waves, control) if steering else control.run(waves)
                    if not isinstance(target, int) and target.min() == target.max():
                        target = int(target.flat[0])
                    if not steering and np.any(again := target <= index) and "branch" in control.name:
                        iterations += 1
                        if machine.polled != -1 or iterations == _ITERATIONS_A_TURN:
                            self._polls = self._polls + 1 if self._polled == machine.polled != -1 else 0
                            self._polled, machine.polled = machine.polled, -1
                            self.state[waves.where] = np.where(again, _YIELDED, _READY)
                            self.pc[waves.where] = target
                            return
                elif control.name == "s_endpgm":
                    state = _ENDED
                    waves.forget()
                elif control.decoded.effect == "barrier":
                    state = self._arrive(waves, index)
                else:
                    raise Trapped(index, waves.ordinal)
        except Unsupported as error:
            raise UnknownInstruction(index, str(error)) from error
        self.state[waves.where], self.pc[waves.where] = state, target

    def _arrive(self, waves: Waves, index: int) -> int:
        for observer in self.machine.observers:
            observer.arrive(waves, index)
        if len(waves.waves) < self.shape[1]:
            return _AT_BARRIER
        for observer in self.machine.observers:
            observer.release(self.batch, waves.groups)
        return _READY

    def _may_go_on(self) -> bool:
        """False once the whole state has been seen before, with no change in memory between."""
        if self._idle_since != self.machine.version:
            self._idle_since, self._idle_turns, self._polls = self.machine.version, 0, 0
            self._seen.clear()
        self._idle_turns += 1
        if self._idle_turns < 3:
            return True
        self._set_of(np.ones(self.shape[0], bool), np.ones(self.shape[1], bool))
        digest = hashlib.blake2b(self.pc.tobytes() + self.batch.lds.data.tobytes())
        for _, value in sorted(self.whole.registers.items()):
            digest.update(value.tobytes())
        is_new = digest.digest() not in self._seen
        self._seen.add(digest.digest())
        return is_new and (self._polls < _MOST_POLLS or not Dataflow.of(self.machine.code).polls(self.waiting_at()[1]))
