"""The search for a launch configuration: by the compiler, the time model, and the card if it is here."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rooflab.backends import NotEmulated, dry
from rooflab.errors import MachineError, RooflabError
from rooflab.hardware import Device, Gpu
from rooflab.hardware.target import current_target
from rooflab.kernels.workload import Config, Shape, Workload
from rooflab.launch import Launch
from rooflab.measure.benchmark import prediction, resolve_sizes
from rooflab.measure.candidate import Subject
from rooflab.measure.cases import dtype_name, shrunk
from rooflab.measure.contest import OUT_OF_MEMORY, Contest, fastest
from rooflab.measure.own_operation import OwnOperation, against_first, outputs_of, tensors_of
from rooflab.measure.runner import Card, Runner, running_on
from rooflab.measure.stages import STAGES, Stage, first_fault, run_stages
from rooflab.measure.verification import load_small
from rooflab.process import NO_GPU, TIMEOUT_S, Died, in_children, step, usable_cores
from rooflab.progress import progress, status_line
from rooflab.store.row import Row
from rooflab.store.tunings import ignoring_tunings

DEFAULT = "the default"
_GROUP = 8  # Contenders timed at once: each holds a graph and its outputs.
_MOST_TIMED = 2 * _GROUP  # Where the time model has ranked them.
_FINALISTS = 3
_WORK = {"write_bytes": "writes", "read_bytes": "reads", "flops": "computes"}
_ALL_THE_WORK = 0.99  # A dry run's counts are scaled up from a sample.


@dataclass(frozen=True)
class Search:
    """`rows` has the fate of each configuration. `winner` is the row of the best that was verified."""

    label: str
    shape: Shape
    dtype: str
    default: Row
    rows: list[Row]
    reason: str
    winner: Row | None = None
    complete: bool = True


def _compile(subject: Subject, shape: Shape, dtype: str, gpu: Gpu, config: Config | None) -> Iterator[Row]:
    """A dry run's word on `config`. Its work stays in Triton's cache for the launch."""
    launches: list[Launch] = []
    with dry(gpu, launches.append), torch.no_grad():
        workload = subject.load()
        step("compiling")
        inputs = workload.inputs(shape, dtype, "meta")
        output = workload.launcher(**inputs, config=config)
    # Of each call of an autotuner, the configuration that it would take.
    slowest_first = sorted(launches, key=lambda each: -(each.predicted_us or math.inf))
    chosen = {each.autotune["call"]: each for each in slowest_first if each.autotune}
    launches = [*(each for each in launches if not each.autotune), *chosen.values()]
    faults = [finding.rule for launch in launches for finding in launch.findings if finding.severity == "error"]
    faults = [rule for rule in faults if rule != "unsupported-instruction"] + ["spills" for e in launches if e.spills]
    launches = workload.working(launches)
    needed = {
        "read_bytes": sum(each.nbytes for each in tensors_of(inputs).values()),
        "write_bytes": sum(each.nbytes for each in outputs_of(output).values()),
        "flops": workload.flops(shape) if workload.uses_matrix_cores else 0,
    }
    done = {name: sum(each.counters[name] * each.calls for each in launches if each.counters) for name in needed}
    # Beyond what the operation needs, tiles differ in how often they read or write the same data.
    work = {name: min(done[name], needed[name]) for name in needed} if prediction(launches) else {}
    yield {"dropped": next(iter(faults), None), **prediction(launches), "work": work}


def screen(
    subject: Subject, shape: Shape, dtype: str, gpu: Gpu | None, configs: Sequence[Config | None],
    timeout_s: float = TIMEOUT_S,
) -> list[Row]:  # fmt: skip
    """A row for each configuration, with its predicted time, and under `dropped` the rule that it breaks."""
    rows: list[Row] = [{"config": config, "time_us": None, "speedup": None, "dropped": None} for config in configs]
    if gpu is None:  # Not in the spec table, so only a launch can tell.
        return rows
    processes = min(usable_cores(), -(-len(configs) // 3))
    progress(f"compiling {len(configs)} configurations in {processes} process{'es' * (processes > 1)}")
    jobs = [functools.partial(_compile, subject, shape, dtype, gpu, config) for config in configs]
    with status_line() as show:
        outcomes = in_children(jobs, processes, timeout_s, NO_GPU, lambda done: show(f"{done} of {len(jobs)} compiled"))
    for row, outcome in zip(rows, outcomes, strict=True):
        if isinstance(outcome, MachineError):
            raise outcome
        if isinstance(outcome, list):
            row |= outcome[0]
        elif isinstance(outcome, Died) and outcome.fatal:  # A launcher may raise only because the run is dry.
            row["dropped"] = "compile-error"
        else:
            row["unpredicted"] = str(outcome)
    works = [row.pop("work", {}) for row in rows]
    default = works[configs.index(None)] if None in configs else {}
    for row, work in zip(rows, works, strict=True):
        for name in (name for name in work if work[name] < _ALL_THE_WORK * default.get(name, 0)):
            share = f"it {_WORK[name]} {work[name] / default[name]:.0%} of what the default does"
            row["dropped"] = row["dropped"] or f"skips work: {share}"
    return rows


def _launching(workload: Workload, row: Row) -> Callable[..., Any]:
    return functools.partial(workload.launcher, config=row["config"])


def _neighbour(workload: Workload, shape: Shape, dtype: str, runner: Runner) -> Shape:
    """`shape` one shorter on each axis where the default takes that: a tuning serves its whole power of two."""
    for axis, length in dict(shape).items() if not isinstance(workload, OwnOperation) else ():
        if length > 2 and (length - 1).bit_length() == (length - 2).bit_length():
            try:
                workload.launcher(**workload.inputs({**shape, axis: length - 1}, dtype, runner.where))
            except (RooflabError, AssertionError):  # No such inputs exist, or it refuses them.
                continue
            shape = {**shape, axis: length - 1}
    return shape


def _verify(workload: Workload, row: Row, shape: Shape, dtype: str, runner: Runner) -> Stage | None:
    """The first stage that a configuration does not pass, on the sizes that it would serve."""
    progress(f"verifying {row['config']}")
    tuned = replace(workload, launcher=_launching(workload, row))
    if runner.emulated and isinstance(workload, OwnOperation):
        tuned = replace(tuned, sizes={**workload.sizes, "tuned": shape})
    else:
        small = shrunk(workload, shape) if runner.emulated else shape
        edges = [_neighbour(workload, small, dtype, runner)]
        tuned = replace(tuned, sizes={"large": shape}, edge_sizes=edges, check_sizes=[small, *edges])
    runner.account()
    return next((stage for stage in run_stages(tuned, dtype, runner) if first_fault([stage])), None)


def _verified(found: Search, ranked: Sequence[Row], wanted: int, workload: Workload, runner: Runner) -> Search:
    """`found`, with the first of `ranked` that passes the five stages as its winner. It stops once `wanted` have."""
    passed, tries = list[Row](), _FINALISTS
    for row in ranked:
        if (stage := _verify(workload, row, found.shape, found.dtype, runner)) is None:
            row["verified"] = True
            passed.append(row)
        else:
            row["dropped"] = "failed verification" if stage.status == "failed" else "could not be verified"
            reason = f"the best configuration {row['dropped']} ({first_fault([stage])})"
            found = replace(found, reason=reason, complete=found.complete and stage.status == "failed")
            # One that skips work is predicted to be fast, and is quickly found out.
            tries -= (stage.name, stage.status) != (STAGES[0], "failed")
        if len(passed) == wanted or not tries:
            break
    return replace(found, winner=passed[0], complete=True) if passed else found


def _measured(found: Search, contest: Contest) -> Search:
    rows = sorted((row for row in found.rows if not row["dropped"]), key=lambda row: row.get("predicted_us") or 0)
    for row in [row for row in rows if row.get("predicted_us")][_MOST_TIMED:]:
        row["dropped"] = "predicted to be slower"
    if (default := contest.enter(DEFAULT, contest.workload.launcher)).problem == OUT_OF_MEMORY:
        raise RooflabError(f"{found.label} does not fit this GPU's free memory; choose a smaller --size")
    if default.problem:
        raise RooflabError(f"the default fails at {found.label} ({default.problem}); `rooflab verify` says more")
    by_name = {str(row["config"]): row for row in rows if not row["dropped"]}
    progress(f"timing the {len(by_name)} that are left")
    entered = [contest.enter(name, _launching(contest.workload, row)) for name, row in by_name.items()]

    def timed(group: Sequence[Any], **timer: Any) -> list[Any]:
        first, *others = contest.time([default, *group], **timer)
        found.default.update(time_us=first.row()["time_us"], busy=found.default.get("busy") or first.row()["busy"])
        for each in others:
            by_name[each.name] |= {"time_us": each.row()["time_us"], "dropped": each.problem, **each.against(first)}
        return fastest(others)

    right = [
        e for at in range(0, len(entered), _GROUP) for e in timed(entered[at : at + _GROUP], rounds=7, warm_ms=100)
    ]
    # The best of many noisy times is lucky, so only a fresh timing counts.
    final = timed(sorted(right, key=lambda each: -by_name[each.name]["speedup"])[:_FINALISTS])
    if found.default["busy"]:
        return replace(found, reason="the GPU was busy with other work, so the times decide nothing", complete=False)
    finalists = [by_name[each.name] for each in final if by_name[each.name]["verdict"] == "faster"]
    found = found if right else replace(found, reason="every configuration was dropped")
    if not (found := _verified(found, finalists, 1, contest.workload, contest.runner)).winner:
        return found
    return replace(found, reason=f"the winner is {found.winner['speedup']:.2f}x as fast as the default, and verified")


def _predicted(found: Search, subject: Subject, gpu: Gpu) -> Search:
    if not (default_us := found.default.get("predicted_us")):
        why = found.default.get("unpredicted") or found.default["dropped"] or "`rooflab inspect` says why"
        return replace(found, reason=f"the default has no predicted time ({why})", complete=False)
    for row in found.rows:
        if row.get("predicted_us"):
            row["speedup"] = default_us / row["predicted_us"]
        else:
            row["dropped"] = row["dropped"] or row.get("unpredicted") or "no prediction"
    ranked = sorted((row for row in found.rows if not row["dropped"]), key=lambda row: -row["speedup"])
    found = replace(found, reason="every configuration was dropped")
    with running_on(gpu) as runner:
        try:
            workload = against_first(load_small(subject)[0], subject.load)
        except NotEmulated as error:
            return replace(found, reason=f"nothing was verified: {error}", complete=False)
        if not (found := _verified(found, ranked, _FINALISTS, workload, runner)).winner:
            return replace(found, complete=False)
    if found.winner["speedup"] < 1:
        return replace(found, winner=None, reason="the default is predicted to be the fastest")
    gain = f"predicted to be {found.winner['speedup']:.2f}x as fast as the default"
    return replace(found, reason=f"the winner is {gain}, and is verified by emulation")


def search(
    subject: Subject, sizes: Sequence[str | Shape], dtype: str | None, card: Card, timeout_s: float
) -> Iterator[Search]:
    """A Search for each size."""
    gpu = card.gpu if isinstance(card, Device) else card
    with running_on(card) if isinstance(card, Device) else dry(card, lambda _: None):
        workload = against_first(subject.load(), subject.load)
        dtype, shapes = dtype_name(workload, dtype), resolve_sizes(workload, sizes)
        spaces = [workload.search_space(current_target(), shape, workload.dtype(dtype)) for shape in shapes.values()]
    for (label, shape), configs in zip(shapes.items(), spaces, strict=True):
        default, *rows = screen(subject, shape, dtype, gpu, [None, *configs], timeout_s)
        found = Search(label, shape, dtype, default, rows, "no configuration beats the default by more than noise")
        if isinstance(card, Device):
            with running_on(card) as runner, ignoring_tunings():
                found = _measured(found, Contest(workload, shape, dtype, card, runner))
        else:
            found = _predicted(found, subject, card)
        yield found
