"""Finds accesses that leave a variable of the kernel's image. All its variables lie side by side in one allocation."""

from rooflab.checks.reporter import Reporter
from rooflab.emulator.accesses import VERBS, Access
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import picked
from rooflab.emulator.registers import TRUE


class Variables(Observer):
    """An instruction whose address comes from one symbol may reach only one variable: the lowest that it touches."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._machine = reporter, reporter.machine
        self._reached: dict[int, tuple[int, int]] = {}  # by instruction: its lowest and its highest offset
        self._is_direct: dict[int, bool] = self._machine.code.memo.setdefault("from one symbol", {})

    def access(self, waves: Waves, access: Access) -> None:
        index, allocation = access.instruction, access.allocation
        if not allocation or allocation.address != self._machine.image or access.offsets is None:
            return
        if not len(offsets := picked(access.active, access.offsets)[0]) or not self._comes_from_one_symbol(index):
            return
        # A scalar load may be widened past the end. A wide store may not.
        last = int(offsets.max()) + (access.size - access.slack - 1 if access.kind != "read" else 0)
        low, high = self._reached.get(index, (last, 0))
        self._reached[index] = low, high = min(low, int(offsets.min())), max(high, last)
        variables = self._machine.dispatch.variables
        name = next((name for name, each in variables.items() if low in each), None)
        if name is None and access.kind != "read":
            name = max(
                (name for name in variables if variables[name].start <= low),
                key=lambda n: variables[n].start,
                default=None,
            )
        if name is not None and high not in variables[name]:
            first = self._reporter.first_lane(waves, access.offsets, TRUE if access.active is None else access.active)
            where = f"byte {high - variables[name].start:,} of `{name}`, which has {len(variables[name]):,}"
            if first:
                self._reporter.fault("out-of-bounds", index, f"{first[1]} {VERBS[access.kind]} {where}")

    def _comes_from_one_symbol(self, index: int) -> bool:
        """A symbol's address is the program counter plus a constant, or is loaded from a table that is found so."""
        if index not in self._is_direct:
            dataflow, symbols = Dataflow.of(self._machine.code), set[int]()
            work = dataflow.address_uses(index)
            for use in work:
                for writer in dataflow.definitions(use):
                    step = dataflow.steps[writer]
                    if step.name.startswith(("s_getpc", "s_get_pc")):
                        symbols.add(writer)
                    elif step.decoded.effect != "load" or (step.unit == "scalar" and step.decoded.bits == 64):
                        work += [each for each in dataflow.uses(writer) if each not in work]
            self._is_direct[index] = len(symbols) == 1
        return self._is_direct[index]
