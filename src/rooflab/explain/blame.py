"""Whose fault a wrong value is: it compares a Triton launch's machine code with the meaning of its source."""

from typing import NamedTuple

from rooflab.checks.rules import Fault
from rooflab.emulator.memory import SLOT_BITS, Memory
from rooflab.explain.expectation import Expectation, Mismatch
from rooflab.explain.formats import in_words
from rooflab.explain.history import LaunchChange, Store, element_name, last_store
from rooflab.explain.meaning.ranges import OrderDependent, Undecided
from rooflab.explain.recording import Recording, replay
from rooflab.explain.reproducer import write_reproducer
from rooflab.explain.workarounds import workarounds
from rooflab.isa.places import display_path


class Judgement(NamedTuple):
    """Either a `miscompile`, or a `text` that completes a sentence about the launch. It took so many `steps`."""

    text: str = ""
    fault: Fault | None = None
    steps: int = 0
    is_undecided: bool = False


def _no_blame(why: object, steps: int = 0) -> Judgement:
    return Judgement(f"could not be compared with its source, so nothing is blamed: {why}", None, steps, True)


def judge(recording: Recording, suspect: Store | None, steps: int) -> Judgement:
    """`suspect` is its store of an element that was found wrong, if one is known. That program goes first."""
    launch, first = recording.launch, suspect.program if suspect else (0, 0, 0)
    if rules := sorted({each.rule for each in launch.errors} | {rule for rule, _ in launch.accepted if rule == "race"}):
        return _no_blame(f"it has the error {', '.join(rules)}")
    try:
        expectation = Expectation(recording, first, steps)
        replay(machine := recording.machine())
        if (mismatch := expectation.mismatch(machine.setup.memory)) is None:
            return _agreement(expectation, suspect)._replace(steps=expectation.steps)
        if expectation.evaluator.may_reorder and not _holds_in_any_order(expectation, first, steps, mismatch):
            return _no_blame("its result depends on an order of elements that the source leaves open", 2 * steps)
    except OrderDependent as why:
        return Judgement(f"has no one right result, since {why}: the order that the compiler chooses decides")
    except Undecided as why:
        return _no_blame(why)
    for place, call in expectation.evaluator.broken_hints.items():
        where = f" at {display_path(place.file)}:{place.line}" if place else ""
        what = f"breaks the promise that `{call}`{where} makes to the compiler, which may then compute anything"
        return Judgement(what, steps=expectation.steps)
    return Judgement(fault=_miscompile(expectation, mismatch, machine.setup.memory), steps=expectation.steps)


def _holds_in_any_order(expectation: Expectation, first: tuple[int, ...], steps: int, mismatch: Mismatch) -> bool:
    """Whether the source gives that element the same value when it reorders all that it may."""
    shuffled = Expectation(expectation.recording, first, steps, shuffled=True)
    ends = (shuffled.allows(mismatch._replace(found=each)) for each in (mismatch.low, mismatch.high))
    return any(ends) and not shuffled.allows(mismatch) and shuffled.mismatch(expectation.evaluator.memory.low) is None


def _agreement(expectation: Expectation, suspect: Store | None) -> Judgement:
    (settled, total), workgroups = expectation.settled(), expectation.recording.dispatch.workgroups
    is_open = suspect and expectation.settled(suspect.allocation + suspect.offset) == (0, 1)
    if is_open or 2 * settled < total:
        what = "that element" if is_open else f"{total - settled:,} of the {total:,} elements that it stores"
        return _no_blame(f"the source leaves {what} to rounding, to the order of atomics, or undefined")
    if not total and not expectation.is_whole:
        return _no_blame("it has too many programs to evaluate")
    limits = [f"{expectation.programs:,} of its {workgroups:,} programs were compared"] * (not expectation.is_whole)
    limits += [f"the source settles {settled:,} of {total:,} stored elements"] * (settled < total)
    return Judgement("computes what its source says" + f" ({'; '.join(limits)})" * bool(limits))


def _miscompile(expectation: Expectation, mismatch: Mismatch, final: Memory) -> Fault:
    recording = expectation.recording
    allocation = final.slots[mismatch.address >> SLOT_BITS].address
    offset = mismatch.address - allocation
    named, store = element_name(recording, allocation, offset), last_store(LaunchChange(recording, allocation), offset)
    element = f"`{named[1]}`" if named else "an element"
    program = mismatch.store.program if mismatch.store else store.program if store else (0, 0, 0)
    did = f"stores {in_words(mismatch.found)} to {element}" if store else f"never stores to {element}"
    says = f"gives {mismatch.expected}" if mismatch.store else "leaves it alone"
    message = f"in launch {recording.number}, {recording.program_name(program)} {did}, where the source {says}"
    version = recording.launch.request.made_by
    cost = f"{version} compiles this kernel wrongly for {recording.launch.arch}, as far as emulation can tell"
    fixes = [*workarounds(expectation), "try another version of Triton"]
    fixes += [
        f"to report it, send {path}, which has the kernel and its inputs"
        for path in write_reproducer(recording, mismatch)
    ]
    place = (mismatch.store and mismatch.store.place) or (store and store.place)
    return Fault("miscompile", place, message, cost, "; ".join(fixes))
