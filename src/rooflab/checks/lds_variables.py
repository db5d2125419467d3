"""Finds an access that leaves its variable in LDS for the one beside it. Only the compiler knows which is meant."""

from collections import Counter, defaultdict

import numpy as np

from rooflab.checks.front_end import LdsLayout
from rooflab.checks.reporter import Reporter
from rooflab.emulator.accesses import VERBS, Access
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import picked
from rooflab.emulator.stops import Stopped

# The compiler may widen a read of more bytes than this.
_EXACT_BYTES = 8


class LdsVariables(Observer):
    """The compiler says which accesses share a variable. That variable is the part of LDS in which most of them lie."""

    def __init__(self, reporter: Reporter, layout: LdsLayout) -> None:
        self._reporter, self._layout, self._executions = reporter, layout, Counter[int]()
        self._starts = np.array(layout.starts)
        # By instruction, and which of its addresses: the lanes that began in each part, and the bytes that they span.
        self._lanes: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(len(layout.starts), int))
        self._spans: dict[tuple[int, int], tuple[int, int, str]] = {}

    def lds(self, waves: Waves, access: Access) -> None:
        if not (variables := self._layout.variables.get(index := access.instruction)) or access.offsets is None:
            return
        key, self._executions[index] = (index, self._executions[index] % len(variables)), self._executions[index] + 1
        if not len(offsets := picked(access.active, access.offsets)[0]):
            return
        low = int(offsets.min())
        high = int(offsets.max()) + (0 if access.kind == "read" and access.size > _EXACT_BYTES else access.size - 1)
        earlier = self._spans.get(key, (low, high, ""))
        if key not in self._spans or low < earlier[0] or high > earlier[1]:
            self._spans[key] = min(low, earlier[0]), max(high, earlier[1]), access.kind
            parts = np.searchsorted(self._starts, offsets, "right") - 1
            self._lanes[key] += np.bincount(parts, minlength=len(self._starts))

    def finish(self, stop: Stopped | None) -> None:
        starts, named = self._layout.starts, self._layout.variables
        by_variable: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(starts), int))
        for (index, _), lanes in self._lanes.items():
            if len(set(named[index])) == 1:
                by_variable[named[index][0]] += lanes
        for (index, address), (low, high, kind) in self._spans.items():
            lanes = by_variable[named[index][0]] if len(set(named[index])) == 1 else self._lanes[index, address]
            part = int(lanes[:-1].argmax())
            if low < starts[part] or high >= starts[part + 1]:
                byte, size = (low if low < starts[part] else high) - starts[part], starts[part + 1] - starts[part]
                message = f"a thread {VERBS[kind]} byte {byte:,} of a `__shared__` variable that has {size:,}"
                cost = "the card touches the variable that lies beside it"
                self._reporter.fault("out-of-bounds", index, message, cost=cost)
