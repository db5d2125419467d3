"""Verifies a subject: its five stages, and without the card what only its larger sizes can show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from rooflab.backends import NotEmulated
from rooflab.frontends.torch.values import TooLarge
from rooflab.kernels.workload import Shape, Workload, size_label
from rooflab.measure.amounts import code_run, second_iterations
from rooflab.measure.candidate import Subject
from rooflab.measure.cases import BETWEEN_BLOCKS, STRESSES, Case, plan
from rooflab.measure.full_size import dry_size, dry_sizes, smallest_that_runs, takes_too_long, unseen_variant
from rooflab.measure.own_operation import OwnOperation
from rooflab.measure.runner import Card, Runner, running_on
from rooflab.measure.stages import Stage, check_once, first_fault, run_stages
from rooflab.progress import progress

_QUICK_BYTES = 2**22  # Of the tensors. A larger size gets only the stresses that are meant for loops.


def load_small(subject: Subject) -> tuple[Workload, list[str]]:
    """The Workload, and a note if that took the smaller size that the file chooses where there is no GPU."""
    try:
        return subject.load(), []
    except TooLarge as error:
        why = str(error)
    torch.cuda.is_available = lambda: False  # Until the emulator's stand-in puts the real one back.
    try:
        return subject.load(), [f"Also left out: the size that the file chooses where there is a GPU ({why})."]
    except TooLarge:
        raise NotEmulated(
            f"{why}; give {subject.name} SIZES with a small one first, or use `rooflab inspect`"
        ) from None


def stages_of(
    subject: Subject, dtype: str | None, card: Card, adapt: Callable[[Workload], Workload] = lambda each: each,
    code: set[str] | None = None, full: Callable[[Workload], Shape] = lambda each: each.sizes["large"],
) -> Iterator[Stage | str]:  # fmt: skip
    """Load `subject` here and run its stages; then any note on what they mean, and any stage that has changed.

    `code` gets the names of what was emulated. `full` gives the size whose code must all be emulated.
    """
    stages = []
    with running_on(card) as runner:
        loaded, notes = load_small(subject)
        workload = adapt(loaded)
        for stage in run_stages(workload, dtype, runner):
            stages.append(stage)
            yield stage
    yield from notes
    if isinstance(workload, OwnOperation) and (allowed := workload.tolerance) != type(allowed)():
        yield f"The file's TOLERANCE adds rtol={allowed.rtol:g} and atol={allowed.atol:g}."
    if runner.backend is None or first_fault(stages):
        return
    if runner.backend.launches:
        yield "Emulated: Triton's machine code for the card ran on the CPU under the sanitizer."
        if subject.source:
            load = subject.load if notes else lambda: loaded
            yield from (found := list(_at_full_size(load, adapt, dtype, stages[1], runner)))
            if not any(isinstance(each, Stage) for each in found):
                first = plan(workload, dtype, True)[0][0]
                yield from _code_of_full_size(load, adapt, first, full(loaded), stages, runner)
    elif "triton.jit" in (subject.source or ""):
        yield replace(stages[0], status="not run", detail="the file has a Triton kernel, and no case launched one")
    else:
        yield "No Triton kernel was launched: torch's operators ran on the CPU, and no machine code for the card did."
    if code is not None:
        code.update(runner.code)


def _at_full_size(
    load: Callable[[], Workload], adapt: Callable[[Workload], Workload], dtype: str | None, sweep: Stage, runner: Runner
) -> Iterator[Stage | str]:
    """The named sizes may take other branches of the launcher, and their offsets may wrap. A dry run finds that.

    The smallest size that reaches a variant of a kernel which no case has reached is then emulated in full.
    """
    assert runner.backend
    gpu, unchecked = runner.backend.gpu, None
    sizes = sorted(dry_sizes(load, dtype, gpu, runner.sizes), key=lambda each: each.nbytes)
    for label, entry in ((each.label, entry) for each in sizes for entry in each.entries):
        status = "failed" if entry.status == "failed" else "not run"
        stage = replace(sweep, status=status, detail=f"{label}, in a dry run: {entry}")
        if status == "failed":
            yield stage
            return
        unchecked = unchecked or stage
    for size in sizes:
        if size.entries or not (variant := unseen_variant(size.launches, runner.kernels, size.lengths)):
            continue
        if takes_too_long(((each, each.calls) for each in size.launches), size.nbytes):
            what = f"{size.label} launches {variant}, which no emulated case does, and is too large to emulate"
            remedy = "let a smaller size reach that variant, or verify on the card"
            unchecked = unchecked or replace(sweep, status="not run", detail=f"{what}; {remedy}")
            continue
        progress(f"emulating {size.label} in full, since no smaller case launches {variant}")
        with running_on(gpu, any_size=True) as whole:
            workload = adapt(load())
            case = Case(size.shape, plan(workload, dtype, True)[0][0].dtype)
            stage = check_once(sweep.name, workload, case, replace(whole, kernels=runner.kernels, code=runner.code))
        if stage.status == "failed":
            yield stage
            return
        if stage.status != "passed":
            unchecked = unchecked or replace(stage, status="not run")
        yield f"{size.label} was emulated in full, since no smaller case launches {variant}."
    if unchecked or sizes:
        yield unchecked or "The sizes that were cut down had a dry run in full, which checks no values."


def _code_of_full_size(
    load: Callable[[], Workload], adapt: Callable[[Workload], Workload], first: Case, full: Shape,
    stages: Sequence[Stage], runner: Runner,
) -> Iterator[Stage | str]:  # fmt: skip
    """If the `full` size runs code that no case ran, this emulates a smaller size that runs it.

    Its loops also repeat on the stability stage's inputs. That stage has them at the `first` case's size, where one
    block may hold a whole row, so that no maximum or tie is carried over to the next block.
    """
    assert runner.backend
    gpu, (sweep, stability) = runner.backend.gpu, stages[1:3]
    if full == first.shape:
        return
    at_first, at_full = (code_run(dry_size(load, first.dtype, gpu, each).launches) for each in (first.shape, full))
    later = [each for each in at_full if each not in at_first]
    loops, unseen = second_iterations(later), [each for each in later if each not in runner.code]
    if not (wanted := [*unseen, *loops]):
        return
    stresses: list[str] = []
    if size := smallest_that_runs(wanted, load, first.dtype, gpu, first.shape, full):
        is_quick = size.nbytes <= _QUICK_BYTES
        with running_on(gpu, any_size=True) as whole:
            workload, whole = adapt(load()), replace(whole, kernels=runner.kernels, code=runner.code)
            stresses += (STRESSES if is_quick else BETWEEN_BLOCKS) if loops and workload.stress else ()
            for stress in [*([None] if unseen else []), *stresses]:
                case = Case(size.shape, first.dtype, stress=stress, derived=True)
                progress(f"emulating {case}")
                if first_fault([stage := check_once((stability if stress else sweep).name, workload, case, whole)]):
                    yield stage
                    return
    if missing := next((each for each in unseen if each not in runner.code), None):
        what = f"{size_label(full)} runs {missing}, and no size that could be emulated does"
        yield replace(sweep, status="not run", detail=f"{what}; let a smaller size reach it, or verify on the card")
    elif size:
        also = f", also in {len(stresses)} more stability cases" * bool(stresses)
        yield f"{size.label} was emulated too{also}: there the machine code runs {wanted[0]}."
    elif loops and stability.cases:
        what = f"its inputs did not reach {loops[0]}, since no size that does could be emulated with them"
        yield replace(stability, status="not run", detail=f"{what}; let the first size reach it, or verify on the card")
