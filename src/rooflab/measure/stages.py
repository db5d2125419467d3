"""The five stages of verification."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rooflab.backends import NotEmulated
from rooflab.errors import machine_error
from rooflab.frontends.torch.values import TooLarge
from rooflab.hardware import Device
from rooflab.kernels.workload import Workload, size_label
from rooflab.measure.calls import call, differing, judge
from rooflab.measure.candidate import Broken, Subject
from rooflab.measure.cases import Case, NoFiniteAnswer, cut_down, draw, plan
from rooflab.measure.check import Check, Wrong
from rooflab.measure.own_operation import OwnOperation, is_unchecked, outputs_of, tensors_of
from rooflab.measure.reference_cost import matrix_flops_of
from rooflab.measure.runner import Card, Launching, Runner, is_out_of_memory
from rooflab.process import NO_GPU, Died, Job, in_child, step
from rooflab.progress import progress
from rooflab.user_code import explain
from rooflab.verdict import Entry

STAGES = ("smoke", "shape sweep", "numerical stability", "determinism", "edge cases")
_REFUSALS = (AssertionError, ValueError, TypeError, RuntimeError)
_MOST_MATRIX_FLOPS = 2**35  # About half a minute to emulate and to compare, in each dtype.
_TOO_LARGE = "cut down, as too large to emulate"


class _CannotJudge(Exception):
    pass


class TooSlow(Died):
    """The time ran out in the emulator. That may be this machine's doing, so it is no verdict on the kernel."""


@dataclass(frozen=True)
class Stage:
    """`status` is `passed`, `failed`, `not run` (in whole or in part), or `skipped` where there is nothing to judge."""

    name: str
    status: str
    detail: str
    cases: int = 0
    worst: float | None = None
    refused: bool = False  # The kernel declined some inputs, which `detail` lists.

    def entry(self) -> Entry:
        status: Any = {"passed": "checked", "not run": "unchecked", "skipped": "named"}.get(self.status, self.status)
        return Entry("stage", status, f"{self.name} {self.status}: {self.detail}")

    def row(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if name != "refused"}
        return {"name": self.name, "passed": {"passed": True, "failed": False}.get(self.status), **shown}


def first_fault(stages: Sequence[Stage], statuses: Sequence[str] = ("failed", "not run")) -> str | None:
    """Why the stages did not pass: the first that failed, or else the first that was not run in full."""
    faults = (stage for status in statuses for stage in stages if stage.status == status)
    return next((f"{stage.name} {stage.status}: {stage.detail}" for stage in faults), None)


def failure(stages: Sequence[Stage]) -> str | None:
    return first_fault(stages, ["failed"])


def _once(workload: Workload, case: Case, runner: Runner) -> Check:
    with runner.comparing() if case.stress else contextlib.nullcontext():
        inputs = draw(workload, case, runner.where)
    is_large = runner.limits_sizes and case.shape != workload.check_sizes[0]
    reference = workload.compilable if isinstance(workload, OwnOperation) else None
    if is_large and reference and matrix_flops_of(reference, inputs) > _MOST_MATRIX_FLOPS:
        raise TooLarge
    if case.gradients and isinstance(workload, OwnOperation):
        workload, case = workload.backward(case.lay_out), replace(case, layout=None)
    output, given = call(workload, inputs, runner.guards, case.lay_out)
    step(f"comparing {case}")
    with runner.comparing():
        found = judge(workload, inputs, output, case.dtype)
    if workload.updates and all(differing(each, given[workload.updates]) for each in outputs_of(output).values()):
        raise Wrong(f"must update {workload.updates} in place and return it")
    return found


def _changes(before: Sequence[torch.Tensor], output: Any) -> str:
    return next(filter(None, map(differing, before, outputs_of(output).values())), "")


def _copies(output: Any) -> list[torch.Tensor]:
    return [each.clone() for each in outputs_of(output).values()]


def _smoke(workload: Workload, case: Case, runner: Runner) -> Check:
    """Right at first, and again after each input in turn has new values at its old address."""
    found = _once(workload, case, runner)
    inputs, later = (draw(workload, replace(case, seed=seed), runner.where) for seed in (0, 2))
    output, _ = call(workload, inputs, runner.guards)
    for name, tensor in tensors_of(inputs).items():
        known = name in workload.stress or not isinstance(workload, OwnOperation)
        if later[name].shape != tensor.shape or 0 in tensor.stride() or not known:
            continue  # Nothing is known of how an own operation's integers depend on each other.
        # Through `data`, so that not even the version counter moves. A make_inputs() may draw the same every time.
        kept = _copies(output)
        tensor.data.copy_(later[name] if differing(tensor, later[name]) else tensor / 2)
        earlier, held = output, _copies(output)  # An output may be a view of that input.
        output, _ = call(workload, inputs, runner.guards)
        if _changes(held, earlier):
            raise Wrong("a second call overwrote the first call's output: it reuses one buffer")
        try:
            judge(workload, inputs, output, case.dtype)
        except Wrong as wrong:
            cause = "it went wrong" if _changes(kept, output) else "it gave its old result again, cached between calls"
            raise Wrong(f"after {name} got new values in place, {cause}: {wrong}") from None
    return found


def _repeated(workload: Workload, case: Case, runner: Runner) -> Check:
    inputs = draw(workload, case, runner.where)
    first, runs = _copies(call(workload, inputs, runner.guards)[0]), 3 if runner.emulated else 5
    for run in range(2, runs + 1):
        if change := _changes(first, call(workload, inputs, runner.guards)[0]):
            raise Wrong(f"run {run} differs from run 1 in {change}")
    if runner.backend and not runner.launches():
        raise _CannotJudge("torch's operators ran on the CPU, which says nothing of how they repeat on a card")
    if any("_atomic_" in name for launch in runner.launches() for name in launch.instruction_counts):
        raise _CannotJudge("its atomics run in a few orders here, and in any order on a card")
    return Check(True, f"{runs} runs gave the same bits")


def _attempt(attempt: Callable[..., Check], workload: Workload, case: Case, runner: Runner) -> Check | tuple[str, str]:
    """The check of a case that passed; else its status, and why."""
    step(str(case))
    result: Check | tuple[str, str]
    raised = None
    try:
        result = attempt(workload, case, runner)
    except NoFiniteAnswer:
        result = "left out, having no finite answer", ""
    except _CannotJudge as why:
        result = "could not judge", str(why)
    except TooLarge as error:
        result = (_TOO_LARGE, "") if case.shape != workload.check_sizes[0] else ("not run", str(error))
    except NotEmulated as error:
        result = "not run", str(error)
    except Wrong as wrong:
        result = "failed", str(wrong)
    except (Exception, SystemExit) as error:
        if (fault := machine_error(error)) and not is_out_of_memory(error):
            raise fault from None
        refused = (case.layout or case.derived) and isinstance(error, _REFUSALS) and runner.is_usable()
        result, raised = ("refused" if refused else "failed", explain(error)), error
        result = ("not run", "out of memory") if is_out_of_memory(error) else result
    entries = runner.account(raised)
    # What the sanitizer found is the cause of a wrong answer, and is a fault even where the answer is right.
    if fault_found := next((entry for entry in entries if entry.status == "failed"), None):
        return "failed", fault_found.text
    unchecked = next((entry for entry in entries if entry.status == "unchecked"), None)
    return ("not run", str(unchecked)) if unchecked and (isinstance(result, Check) or result[0] != "failed") else result


def _listed(items: Sequence[str]) -> str:
    return "; ".join(items[:4]) + f" and {len(items) - 4} more" * (len(items) > 4)


def _stage(
    name: str, cases: Sequence[Case], attempt: Callable[..., Check], workload: Workload, runner: Runner
) -> Stage:
    checks: list[Check] = []
    others: dict[tuple[str, str], list[str]] = {}
    waiting = deque(cases)
    while waiting:
        result = _attempt(attempt, workload, case := waiting.popleft(), runner)
        if isinstance(result, Check):
            checks.append(result)
            runner.sizes.add(size_label(case.shape))
        elif result[0] == "failed":
            return Stage(name, "failed", f"{case}: {result[1]}")
        elif result[0] == "refused" and case.layout and not (case.only or case.gradients):
            # It may check one input's strides, and ignore another's.
            waiting.extend(replace(case, only=only) for only in tensors_of(draw(workload, case, runner.where)))
        else:
            others.setdefault(result, []).append(case.extras if result[0] == "refused" and case.layout else str(case))
            if result[0] == _TOO_LARGE and isinstance(workload, OwnOperation):
                waiting.extend(each for each in cut_down(workload, case) if each not in waiting and each not in cases)
    worst = max((found.worst for found in checks if found.worst is not None), default=None)
    said = [found.detail for found in checks[:1]]
    if worst is not None:
        said = [f"{len(checks)} case{'s' * (len(checks) > 1)}, worst error {worst:.2f} of its tolerance"]
    said += [found.detail for found in checks if found.needs_tf32 or found.fp32_loss][:1]
    said += [
        f"{what.capitalize()}: {_listed(which)}" + f" ({why})" * bool(why) for (what, why), which in others.items()
    ]
    statuses = {status for status, _ in others}
    status = "not run" if "not run" in statuses else "passed" if checks or "refused" in statuses else "skipped"
    nothing = "there is one size; SIZES gives several" if name == STAGES[1] else "make_inputs() gives no such case"
    return Stage(name, status, ". ".join(said) or nothing, len(checks), worst, "refused" in statuses)


def check_once(name: str, workload: Workload, case: Case, runner: Runner) -> Stage:
    """A stage of one case."""
    return _stage(name, [case], _once, workload, runner)


def run_stages(workload: Workload, dtype: str | None, runner: Runner) -> Iterator[Stage]:
    """The five stages, in this process."""
    stopped, attempts = None, (_smoke, _once, _once, _repeated, _once)
    for name, cases, attempt in zip(STAGES, plan(workload, dtype, runner.emulated), attempts, strict=True):
        if stopped:
            yield Stage(name, "not run", stopped)
        elif is_unchecked(workload) and name in STAGES[1:3]:
            yield Stage(name, "not run", "the file has no reference() to check the values against")
        else:
            if runner.emulated:
                progress(f"{name}: {len(cases)} case{'s' * (len(cases) != 1)}")
            stage = _stage(name, cases, attempt, workload, runner)
            if (name == STAGES[0] and stage.status != "passed") or not runner.is_usable():
                stopped = f"{name} did not pass"
            yield stage


def results_of(job: Job, subject: Subject, card: Card, timeout_s: float) -> Iterator[Any]:
    """What `job` yields. A candidate gets a process of its own, and so does the emulator."""
    if isinstance(card, Device):
        yield from job() if subject.source is None else in_child(job, timeout_s)
        return
    launching = False
    try:
        for item in in_child(job, timeout_s, NO_GPU):
            if isinstance(item, Launching):
                launching = item.now
            else:
                yield item
    except Died as death:
        if death.hung and launching:
            reason = f"the emulation was stopped after {timeout_s:g} s; --timeout gives it longer"
            raise TooSlow(reason, death.during) from None
        raise


def gather(job: Job, subject: Subject, card: Card, timeout_s: float) -> tuple[list[Stage], list[Any]]:
    """Run a job that yields the stages and then other things. A death is a failed stage, or else the last thing."""
    items: list[Any] = []
    try:
        for item in results_of(job, subject, card, timeout_s):
            items.append(item)
    except (Died, Broken) as death:
        if len(items) < len(STAGES):
            ended, *rest = STAGES[len(items) :]
            items.append(Stage(ended, "not run" if isinstance(death, TooSlow) else "failed", str(death)))
            items += [Stage(name, "not run", f"{ended} did not pass") for name in rest]
        else:
            items.append(death)
    stages = {item.name: item for item in items if isinstance(item, Stage)}
    return list(stages.values()), [item for item in items if not isinstance(item, Stage)]
