"""`examine` takes a Kernel and a Dispatch, from any front end, through the checks, a run and the time model."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rooflab.checks.figures import Figures, figures_of, residency
from rooflab.checks.findings import Unchecked
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.narrow_loads import weigh_loads
from rooflab.checks.narrow_sums import narrow_sums
from rooflab.checks.rules import REFUSALS, Finding, is_accepted, worst_first
from rooflab.checks.sanitizer import Execution, Sanitizer
from rooflab.checks.static import static_faults
from rooflab.checks.uninitialized import Uninitialized
from rooflab.dry.census import Census, take_census
from rooflab.dry.length import length_of
from rooflab.dry.limit import Limit
from rooflab.dry.matrix_sums import MatrixSums, choose_sums
from rooflab.dry.passes import dry_run
from rooflab.emulator import scheduler
from rooflab.emulator.dispatch import Dispatch
from rooflab.emulator.instructions.decoder import code_of
from rooflab.emulator.machine import Hooks, Machine, Observer, Setup
from rooflab.emulator.memory import Memory
from rooflab.hardware import Gpu
from rooflab.hardware.target import Target
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place
from rooflab.predict.prediction import Prediction, predict
from rooflab.predict.throughput import costly_faults
from rooflab.predict.tracing import work_of

Self = TypeVar("Self", bound="Result")


@dataclass(frozen=True)
class Mode:
    """How a launch is run: `dry`, or with every value. A dry run heeds only `observers` and `takes_census`.

    Unless it is `limited`, it may take any time. `before` and `after` are called around single instructions.
    `seed` chooses the order of workgroups and of an atomic's lanes. `observers` watch it beside the checks.
    """

    dry: bool = False
    limited: bool = True
    before: Hooks = field(default_factory=dict)
    after: Hooks = field(default_factory=dict)
    progress: scheduler.ShowProgress | None = None
    seed: int = 0
    observers: Sequence[Observer] = ()
    matrix_sums: MatrixSums = "auto"
    takes_census: bool = False


@dataclass(frozen=True)
class Observed:
    """What a run counted, and what it could not check. A launch that was stopped or not run has no `counters`.

    `matrix_sums` says how an emulated launch's matrix instructions added floats, if it has any: `exact` or `fast`.
    """

    counters: dict[str, Any] | None = None
    counters_by_line: tuple[dict[str, Any], ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    programs_checked: int = 0
    matrix_sums: str | None = None


@dataclass(frozen=True)
class Result:
    """A part for each stage: reading the code, running it, and predicting its time.

    `load_bits` is the width at which most bytes are loaded. `rules_not_run` are those that its front end cannot run.
    `accepted` has the rule and the line of each finding that a comment `rooflab: ignore[RULE]` leaves out.
    A dry run with no error has a `census` if its Mode asks for one.
    `repeated_loops` has the lines of the loops that ran for more than one iteration, and `narrow_sums` the number of
    steps of each line's sum that is kept in 16 bits or fewer. `atomics` has the lines of the atomics that ran.
    """

    machine_code: Kernel = field(repr=False, compare=False)
    gpu: str
    figures: Figures = field(default_factory=Figures)
    observed: Observed = field(default_factory=Observed)
    prediction: Prediction = field(default_factory=Prediction)
    findings: tuple[Finding, ...] = ()
    load_bits: int | None = None
    rules_not_run: tuple[str, ...] = ()
    accepted: tuple[tuple[str, Place], ...] = ()
    census: Census | None = field(default=None, repr=False, compare=False)
    repeated_loops: frozenset[Place] = field(default=frozenset(), repr=False, compare=False)
    narrow_sums: Mapping[Place, float] = field(default_factory=dict, repr=False, compare=False)
    atomics: frozenset[Place] = field(default=frozenset(), repr=False, compare=False)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def with_findings(self: Self, findings: Iterable[Finding]) -> Self:
        return replace(self, findings=worst_first([*self.findings, *findings]))

    def without(self: Self, rules: Collection[str]) -> Self:
        return replace(self, findings=tuple(finding for finding in self.findings if finding.rule not in rules))


def examine(
    kernel: Kernel,
    dispatch: Dispatch,
    gpu: Gpu | Target,
    memory: Memory | None = None,
    front_end: FrontEnd | None = None,
    mode: Mode | None = None,
) -> Result:
    """Without `memory` the code is only read, and a Target will do. So is a launch that a card would refuse."""
    front_end, mode, arch = front_end or FrontEnd(), mode or Mode(), kernel.architecture
    target, name = (gpu, gpu.arch) if isinstance(gpu, Target) else (Target.of(gpu), gpu.id)
    waves = dispatch.waves(arch.wave_size)
    figures = figures_of(kernel, waves, dispatch.lds_bytes, front_end.triton)
    if arch.family == "unknown":  # A real GPU that the tables lack: its code can be read, but not judged.
        return Result(kernel, name, figures)
    faults = [*static_faults(kernel, dispatch, figures, target, front_end), *front_end.faults(figures)]
    findings = [Finding.of(fault, kernel) for fault in faults]

    observed, loaded, work, sums = Observed(), None, None, {}
    loops = atomics = frozenset[Place]()
    if memory is not None and min(dispatch.grid) > 0 and all(each.rule not in REFUSALS for each in findings):
        assert isinstance(gpu, Gpu)
        held = residency(kernel, figures, waves, front_end.triton)
        resident = held.workgroups if held else 1
        setup = Setup.of(code_of(kernel), memory, dispatch, target.multiprocessors * resident)
        execution = dry_run(setup, front_end, mode.observers) if mode.dry else _emulate(setup, front_end, mode)
        observed, faults = _observed(execution), execution.findings.faults
        if not execution.stopped:
            loaded = {index: each.read_bytes for index, each in execution.trace.usage.items()}
            loops, sums = execution.trace.repeated_loops(setup.code), narrow_sums(setup, execution.trace)
            atomics = execution.trace.atomics(setup.code)
            faults += costly_faults(setup, execution, gpu)
            if execution.trace.path and held and resident:
                work = work_of(setup, front_end, execution.trace, resident, target.xcds)
        findings += [Finding.of(fault, kernel) for fault in faults]

    load_bits, narrow = weigh_loads(kernel, list(front_end.loads(kernel)), loaded)
    findings += [Finding.of(fault, kernel) for fault in narrow]
    broken = [(each.rule, Place(each.file, each.line)) for each in findings]
    broken += [(each.rule, each.place) for each in observed.unchecked if each.rule]
    accepted = tuple(dict.fromkeys((rule, place) for rule, place in broken if is_accepted(rule, kernel.source(place))))
    if accepted:
        findings = [each for each in findings if (each.rule, (each.file, each.line)) not in accepted]
        unchecked = tuple(each for each in observed.unchecked if (each.rule, each.place) not in accepted)
        observed = replace(observed, unchecked=unchecked)
    prediction = Prediction()
    if work and isinstance(gpu, Gpu):
        prediction, findings = predict(work, gpu, findings)
    result = Result(
        kernel, name, figures, observed, prediction, worst_first(findings), load_bits, front_end.rules_not_run,
        accepted, repeated_loops=loops, narrow_sums=sums, atomics=atomics,
    )  # fmt: skip
    if mode.dry and mode.takes_census and observed.counters and not result.errors:
        return replace(result, census=take_census(setup, front_end))
    return result


def _emulate(setup: Setup, front_end: FrontEnd, mode: Mode) -> Execution:
    machine = Machine(setup, seed=mode.seed)
    machine.before, machine.after = dict(mode.before), dict(mode.after)
    sums = choose_sums(machine, front_end, mode.matrix_sums)
    sanitizer = Sanitizer(machine, front_end)
    observers = [*sanitizer.all_checks(), Uninitialized(sanitizer.reporter), *mode.observers]
    if mode.limited:
        observers.append(Limit(sanitizer.reporter, functools.partial(length_of, machine, front_end)))
    return replace(sanitizer.execution(scheduler.run(machine, observers, mode.progress)), matrix_sums=sums)


def _observed(execution: Execution) -> Observed:
    unchecked, counters = tuple(execution.findings.unchecked), execution.counters
    if execution.stopped:
        return Observed(unchecked=unchecked)
    lines = tuple(place._asdict() | each.as_dict() for place, each in sorted(counters.by_line.items()))
    return Observed(counters.as_dict(), lines, unchecked, execution.workgroups_checked, execution.matrix_sums)
