"""Reports why the emulator stopped a launch: a failed assertion, a deadlock, or an instruction that it lacks."""

from rooflab.checks.findings import Doubt
from rooflab.checks.reporter import Reporter
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Observer
from rooflab.emulator.stops import Stopped, Stuck, Trapped, UnknownInstruction

NEVER_ENDS = "this loop never ends: nothing in it changes its condition"


class Stops(Observer):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._code = reporter, reporter.machine.code

    def finish(self, stop: Stopped | None) -> None:
        if isinstance(stop, UnknownInstruction):
            message = f"`{self._code.instructions[stop.index].text}` cannot be emulated: {stop.reason}"
            self._reporter.fault("unsupported-instruction", stop.index, message, Doubt.NONE)
        elif isinstance(stop, Trapped):
            self._assertion(stop)
        elif isinstance(stop, Stuck) and Dataflow.of(self._code).polls(stop.index):
            self._deadlock(stop)
        elif isinstance(stop, Stuck):
            flow = self._code.flow
            self._reporter.leave_unchecked(flow.last_branch(flow.loops_around(stop.index)[-1]), "limit", NEVER_ENDS)

    def _assertion(self, stop: Trapped) -> None:
        """Several assertions may share the code that reports them, so the line comes from the text if it has one."""
        text, line = self._reporter.front_end.assertion(stop.text)
        index = next((n for n, each in enumerate(self._code.instructions) if each.place.line == line), stop.index)
        message = f"an assertion fails in {self._reporter.workgroup(stop.ordinal)}: {text.strip()}"
        self._reporter.fault("device-assert", index, message.rstrip(": "))

    def _deadlock(self, stop: Stuck) -> None:
        """It is reported at the load that polls."""
        reporter, steps = self._reporter, self._code.steps
        later = (steps[n] for n in range(stop.index, len(self._code.instructions)) if n in steps)
        index = next((step.index for step in later if step.unit == "memory" and step.writes), stop.index)
        message = f"{reporter.workgroup(stop.ordinal)} loops for ever: nothing that runs changes what it waits for"
        if stop.not_started:
            held = f"{reporter.machine.setup.resident:,} {reporter.front_end.workgroup}s"
            message += f"; the card holds {held} at once, so {stop.not_started:,} never start"
        reporter.fault("deadlock", index, message)
