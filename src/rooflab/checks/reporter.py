"""How a check reports: it names an instruction, and this adds the line, the cost and the front end's advice."""

from typing import Any

import numpy as np

from rooflab.checks.findings import Doubt, Findings, UncheckedKind
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.rules import Fault
from rooflab.emulator.machine import Machine, Waves
from rooflab.emulator.registers import STALE
from rooflab.isa.places import Place

_COSTS = {
    "out-of-bounds": "the card touches whatever lies there, or faults",
    "offset-overflow": "the access lands before the {buffer}, where the card faults or touches other memory",
    "outside-view": "it reads other data in the {buffer} that the view was taken from",
    "race": "the result depends on which runs first",
    "missing-wait": "the old value is used whenever memory is slow",
    "lane-mask": "lanes 32 to 63 are left out of the result",
    "divergent-barrier": "it is undefined: the waves may pair the wrong barriers, or not wait at all",
    "deadlock": "the kernel never ends",
    "device-assert": "the card aborts the kernel",
    "unsupported-instruction": "the launch was not emulated to its end, which says nothing about the kernel",
}


class Reporter:
    """A dry run keeps `doubt` at that of the running waves. It sets `has_polled` once it has guessed at a lock."""

    def __init__(self, machine: Machine, front_end: FrontEnd, findings: Findings) -> None:
        self.machine, self.front_end, self.findings = machine, front_end, findings
        self.doubt, self.has_polled = Doubt.NONE, False

    def place(self, index: int) -> Place:
        return self.machine.code.instructions[index].place

    def workgroup(self, ordinal: Any) -> str:
        """The workgroup's name in the front end's words, such as `workgroup 3` or `workgroup (3, 1)`."""
        ids = [int(each) for each in self.machine.ids(ordinal)]
        while len(ids) > 1 and self.machine.dispatch.grid[len(ids) - 1] == 1:
            ids.pop()
        return f"{self.front_end.workgroup} {ids[0] if len(ids) == 1 else tuple(ids)}"

    def first_lane(self, waves: Waves, addresses: np.ndarray, wrong: np.ndarray) -> tuple[int, str] | None:
        """The first wrong lane's address and workgroup. Waves with stale values from a skipped loop are left out."""
        spread, wrong = np.broadcast_arrays(addresses, wrong & (waves.registers[STALE] == 0))
        if not wrong.any():
            return None
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        return int(spread[at]), self.workgroup(waves.batch.ordinals[waves.groups[at[0]]])

    def fault(
        self, rule: str, index: int, message: str, doubt: Doubt | None = None, cost: str = "", cause: str = ""
    ) -> None:
        """`cause` chooses the advice, for a rule that has several."""
        cost, fix = cost or _COSTS[rule].format(buffer=self.front_end.buffer), self.front_end.fixes[cause or rule]
        self.findings.add(Fault(rule, self.place(index), message, cost, fix), self.doubt if doubt is None else doubt)

    def leave_unchecked(self, index: int, kind: UncheckedKind, reason: str) -> None:
        place = self.place(index)
        self.findings.leave_unchecked(self.front_end.loop_statement(place) if kind == "limit" else place, kind, reason)
