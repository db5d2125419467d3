"""How far each wave's stores have got, and what its loads can see, by LLVM's memory model for the target.

That follows from the waits, write-backs, invalidations and barriers that the wave has executed:

- On CDNA a workgroup shares one L1, so a barrier is enough between its waves. On RDNA it may span two CUs with an L0
  each. The writer must then wait for its stores before the barrier, and the reader invalidate its L0 after it.
- Other workgroups see a store once its wave has waited for it. On CDNA3 and CDNA4, where each XCD has its own L2, it
  must write that back first. The reader must invalidate its caches after it has acquired.

Every figure here is a time: the number of accesses to global memory so far.
"""

from typing import NamedTuple

import numpy as np

from rooflab.emulator.code import Block, Code, Step
from rooflab.emulator.machine import Batch, Waves

_NEVER = 2**31


def spans_cus(code: Code) -> bool:
    """Whether a workgroup's waves may lie on two CUs."""
    return code.architecture.generation != 9 and code.kernel.descriptor.get("workgroup_processor_mode", 1) == 1


class Horizons(NamedTuple):
    """Each field has a time for every [workgroup, wave] of a batch. Arrays are replaced, and never changed.

    For the accesses of the workgroup's other waves, those before these times:
    `ordered` were made before a barrier; `complete` have also been carried out; `visible` can also be loaded.

    For the whole device: the wave's own stores before `published` have reached it, and so have the other waves' before
    `published_for_others`. Its loads see all that its workgroup acquired before `fresh`.
    """

    ordered: np.ndarray
    complete: np.ndarray
    visible: np.ndarray
    published: np.ndarray
    published_for_others: np.ndarray
    fresh: np.ndarray


class Visibility:
    """Of one batch. Waits and cache instructions are taken from each block as its accesses pass them."""

    def __init__(self, batch: Batch) -> None:
        code, self._at_grid_barrier = batch.machine.code, np.zeros(batch.shape[0], bool)
        self._is_cdna, self._has_l2s = code.architecture.generation == 9, code.architecture.family in ("CDNA3", "CDNA4")
        self._spans_cus = spans_cus(code)
        self._by_block: dict[Block, list[Step]] = code.memo.setdefault("synchronising steps", {})
        zeros = np.zeros(batch.shape, np.int64)
        self.horizons = Horizons(*[zeros] * len(Horizons._fields))
        # The oldest store that no wait has covered; what the last write-back covers; the last invalidation of any wave
        # before the last barrier.
        self._pending = np.full(batch.shape, _NEVER)
        self._written_back = self._written_back_for_others = self._fresh_at_barrier = zeros
        self._is_needed, self._waves, self._ahead = False, batch.whole, list[Step]()

    def enter(self, waves: Waves, block: Block, now: int) -> None:
        if self._ahead:
            self.reach(_NEVER, now)
        if (steps := self._by_block.get(block)) is None:
            steps = self._by_block[block] = [step for step in reversed(block.steps) if self._matters(step)]
        self._waves, self._ahead = waves, steps.copy()

    def reach(self, index: int, now: int) -> None:
        """The waves of the current block have executed everything before this instruction."""
        while self._ahead and self._ahead[-1].index < index:
            step = self._ahead.pop()
            if self._is_needed:
                self._execute(step, now)

    def accessed(self, waves: Waves, stores: bool, now: int) -> None:
        """They store, or they read what another workgroup may have written. Until then nothing needs following."""
        self._is_needed = True
        if stores and self._spans_cus:
            self._pending[waves.where] = np.minimum(self._pending[waves.where], now)

    def meet_the_grid(self, waves: Waves) -> None:
        """They have arrived at ROCm's barrier for the whole grid, which ends at their workgroup's next barrier.

        Every wave invalidates its caches before that, and loads nothing until it ends. So it counts as an invalidation.
        """
        self._at_grid_barrier[waves.groups] = True

    def barrier(self, groups: np.ndarray, now: int) -> None:
        self.reach(_NEVER, now)
        old, where = self.horizons, (groups,)
        ordered, fresh = _with(old.ordered, where, now), self._fresh_at_barrier if self._spans_cus else old.fresh
        if self._is_needed:
            fresh = _with(fresh, where, old.fresh[groups].max(1, keepdims=True))
        if self._spans_cus:
            complete = _with(old.complete, where, np.minimum(self._pending[groups].min(1, keepdims=True), now))
            # A store that is complete has reached L2, which the whole of an RDNA card shares.
            self.horizons = old._replace(ordered=ordered, complete=complete, published_for_others=complete)
            self._fresh_at_barrier = fresh
        else:
            # What every wave has published for itself, any of them may signal.
            by_all = np.maximum(old.published_for_others[groups], old.published[groups].min(1, keepdims=True))
            others = _with(old.published_for_others, where, by_all) if self._is_needed else old.published_for_others
            self.horizons = old._replace(
                ordered=ordered, complete=ordered, visible=ordered, published_for_others=others, fresh=fresh
            )
        if len(met := groups[self._at_grid_barrier[groups]]):
            self._at_grid_barrier[met], new = False, self.horizons
            visible = _with(new.visible, (met,), new.complete[met])
            self.horizons = new._replace(visible=visible, fresh=_with(new.fresh, (met,), now))

    def _matters(self, step: Step) -> bool:
        # On CDNA, loads and stores share one counter.
        return (
            step.decoded.effect in ("cache", "fence") or ("load" if self._is_cdna else "store", 0) in step.decoded.waits
        )

    def _execute(self, step: Step, now: int) -> None:
        old, where, decoded = self.horizons, self._waves.where, step.decoded
        if decoded.effect == "wait":
            self._pending[where] = _NEVER
            own, others = (
                (self._written_back[where], self._written_back_for_others[where])
                if self._has_l2s
                else (now, old.complete[where])
            )
            others = np.maximum(others, old.published_for_others[where])
            self.horizons = old._replace(
                published=_with(old.published, where, own),
                published_for_others=_with(old.published_for_others, where, others),
            )
        if decoded.writes_back and decoded.effect == "fence":
            self._written_back = _with(self._written_back, where, now)
            self._written_back_for_others = _with(self._written_back_for_others, where, old.complete[where])
        if decoded.invalidates:
            fresh = now if decoded.effect == "fence" else np.maximum(old.fresh, self._fresh_at_barrier)[where]
            visible = _with(old.visible, where, old.complete[where])
            self.horizons = old._replace(visible=visible, fresh=_with(old.fresh, where, fresh))


def _with(array: np.ndarray, where: tuple[np.ndarray, ...], value: np.ndarray | int) -> np.ndarray:
    changed = array.copy()
    changed[where] = value
    return changed
