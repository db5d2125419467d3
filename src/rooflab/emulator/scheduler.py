"""Runs a batch of workgroups. The waves at the lowest address run together, so those that parted meet again.

A dry run goes by the order of the control flow instead, in which all the waves in a loop begin each iteration together.
"""

import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np

from rooflab.emulator.events import Stopped
from rooflab.emulator.findings import Doubt
from rooflab.emulator.lds import Lds
from rooflab.emulator.operands import Unsupported
from rooflab.emulator.waves import Waves, bitset

if TYPE_CHECKING:
    from rooflab.emulator.machine import Machine

_READY, _YIELDED, _AT_BARRIER, _ENDED = range(4)
_NEVER = 2**31
# A loop lets other waves run each time that it polls memory, and after this many iterations in any case.
_ITERATIONS_A_TURN = 256
# A wait that counts its tries never repeats a state. This many with no change in memory are taken as endless.
_MOST_POLLS = 2**14
_DEEPEST_SPLIT = 8


class Batch:
    """`ordinals` numbers the workgroups within the launch."""

    def __init__(self, machine: "Machine", ordinals: np.ndarray) -> None:
        self.machine, self.ordinals = machine, ordinals
        self.shape = (len(ordinals), machine.dispatch.warps)
        self.lds = Lds(len(ordinals), machine.dispatch.lds_bytes, machine.dry)
        self.pc, self.state = np.full(self.shape, machine.code.entry), np.full(self.shape, _READY)
        self.whole = Waves(self, np.arange(self.shape[0]), np.arange(self.shape[1]))
        # Each set comes after the one that it split from.
        self._sets = [self.whole]
        self._ranks = machine.code.flow_ranks if machine.dry else np.arange(len(machine.code.instructions) + 1)
        self.notes: dict[object, Any] = {}  # by observer
        self._seen: set[bytes] = set()
        self._idle_since, self._idle_turns, self._polls, self._polled = -1, 0, 0, -1

    @property
    def unfinished(self) -> int:
        return int((self.state != _ENDED).any(1).sum())

    def take_turn(self) -> bool:
        """Runs until every wave has ended, yielded, or waits for one that has. False if no turn can change anything."""
        self.state[self.state == _YIELDED] = _READY
        while True:
            arrived = self.state == _AT_BARRIER
            if len(groups := np.flatnonzero(arrived.any(1) & (self.state >= _AT_BARRIER).all(1))):
                self.state[groups] = np.where(arrived[groups], _READY, _ENDED)
                for observer in self.machine.observers:
                    observer.release(self, groups)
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
        return int(self.ordinals[group]), int(self.pc[group, wave])

    def _set_of(self, groups: np.ndarray, waves: np.ndarray) -> Waves:
        """Sets that these waves have left, or that they cut across, hand their registers back first."""
        members = bitset(groups[:, None] & waves)
        closing: set[Waves] = set()
        depths = {self.whole: 0}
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
            self._sets.append(found := Waves(self, np.flatnonzero(groups), np.flatnonzero(waves), found))
        found.read_exec()
        return found

    def _run(self, waves: Waves, pc: int, others: int) -> None:
        """Until these waves part, stop, or pass the rank at which `others` are ready."""
        machine, state, iterations, ranks = self.machine, _READY, 0, self._ranks
        observers, dry, index = machine.observers, machine.dry_run, pc
        target: int | np.ndarray = pc
        try:
            while state == _READY and isinstance(target, int) and ranks[target] < others:
                block = machine.code.block(target)
                for observer in observers:
                    observer.block(waves, block)
                for index, run in machine.runs_of(block):  # noqa: B007  (an error names the index)
                    run(waves)
                index = block.start + len(block.steps) - 1
                control, target = block.control, index + 1
                if control is None:
                    continue
                if control.run:
                    target = dry.guesses.branch(waves, control) if dry else control.run(waves)
                    if not isinstance(target, int) and target.min() == target.max():
                        target = int(target.flat[0])
                    if not dry and np.any(again := target <= index) and "branch" in control.name:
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
                elif "barrier" in control.name:
                    state = self._arrive(waves, index)
                else:
                    machine.trap(waves, index)
        except Unsupported as error:
            text = machine.code.instructions[index].text
            machine.fault("unsupported-instruction", index, f"`{text}` cannot be emulated: {error}", Doubt.NONE)
            raise Stopped from error
        self.state[waves.where], self.pc[waves.where] = state, target

    def _arrive(self, waves: Waves, index: int) -> int:
        for observer in self.machine.observers:
            observer.arrive(waves, index)
        if len(waves.waves) < self.shape[1]:
            return _AT_BARRIER
        for observer in self.machine.observers:
            observer.release(self, waves.groups)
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
        digest = hashlib.blake2b(self.pc.tobytes() + self.lds.data.tobytes())
        for _, value in sorted(self.whole.registers.items()):
            digest.update(value.tobytes())
        is_new = digest.digest() not in self._seen
        self._seen.add(digest.digest())
        return is_new and (self._polls < _MOST_POLLS or not self.machine.waits_for_memory(self.waiting_at()[1]))
