"""The observers that watch a run, and what they have found at its end. A new check is added here."""

from dataclasses import dataclass

import numpy as np

from rooflab.checks.access_patterns import Suspect, bank_conflicts, scattered_accesses
from rooflab.checks.barriers import Barriers, has_only_block_barriers
from rooflab.checks.bounds import Bounds
from rooflab.checks.counters import Tally
from rooflab.checks.findings import Findings
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.handoffs import Handoffs, acquires
from rooflab.checks.hazards import Hazards
from rooflab.checks.lane_masks import LaneMasks
from rooflab.checks.lds_races import LdsRaces
from rooflab.checks.lds_variables import LdsVariables
from rooflab.checks.races import Races
from rooflab.checks.reporter import Reporter
from rooflab.checks.stops import Stops
from rooflab.checks.trace import Counters, Trace
from rooflab.checks.variables import Variables
from rooflab.checks.views import Views
from rooflab.checks.waits import Waits
from rooflab.emulator.machine import Machine, Observer


@dataclass(frozen=True)
class Execution:
    """If the launch `stopped`, its counters are partial, and no workgroup counts as checked."""

    findings: Findings
    suspects: list[Suspect]
    counters: Counters
    trace: Trace
    stopped: bool
    workgroups_checked: int
    matrix_sums: str | None = None


class Sanitizer:
    """`weights` says how many workgroups each of a dry run's stands for."""

    def __init__(self, machine: Machine, front_end: FrontEnd, weights: np.ndarray | None = None) -> None:
        self.machine, self.findings = machine, Findings()
        self.reporter, self.tally = Reporter(machine, front_end, self.findings), Tally(machine, weights)

    def address_checks(self) -> list[Observer]:
        """Those that need only the addresses of global memory."""
        return [Stops(self.reporter), Bounds(self.reporter), Views(self.reporter), self.tally]

    def all_checks(self) -> list[Observer]:
        reporter, waits = self.reporter, Waits(self.reporter)
        code = self.machine.code
        handoffs = Handoffs(self.machine) if acquires(code) else None
        checks = [
            *self.address_checks(),
            *filter(None, [handoffs]),
            waits,
            Hazards(reporter),
            Races(reporter, handoffs),
            LdsRaces(reporter, waits, self.tally, handoffs),
        ]
        checks += [Barriers(reporter)] if has_only_block_barriers(code) and not self.machine.dry else []
        if (layout := reporter.front_end.lds_layout) and not self.machine.dry:
            checks.append(LdsVariables(reporter, layout))
        checks += [Variables(reporter)] if self.machine.dispatch.variables else []
        return [*checks, LaneMasks(reporter)] if self.machine.lanes == 64 else checks

    def execution(self, has_ended: bool) -> Execution:
        (counters, trace), front_end = self.tally.summary(), self.reporter.front_end
        suspects = [*bank_conflicts(self.tally, counters, front_end), *scattered_accesses(self.tally, front_end)]
        return Execution(self.findings, suspects, counters, trace, not has_ended, self.machine.count * has_ended)
