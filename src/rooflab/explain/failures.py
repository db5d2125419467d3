"""Puts the explanations of one failure together, as findings and as entries of the account."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rooflab.checks.rules import Fault
from rooflab.explain import expectation
from rooflab.explain.blame import judge
from rooflab.explain.formats import in_words
from rooflab.explain.history import Element, Forgotten, LaunchChange, OperatorChange, Store, element_name, writer_of
from rooflab.explain.nans import nan_source, trail_of
from rooflab.explain.recording import Recording
from rooflab.launch import Launch
from rooflab.verdict import Entry

Told = Iterator[Launch | Entry]
_MOST_JUDGED = 32


class WrongValue(NamedTuple):
    """`name` is what the user's code calls it. The check wanted `expected`, if that is known.

    `lead` starts the sentence about it, where it is only a guess that the check failed there.
    """

    element: Element
    name: str | None = None
    value: float = math.nan
    expected: float | None = None
    lead: str = ""


def explanation(text: str) -> Entry:
    return Entry("explanation", "named", text)


def _finding(recording: Recording, fault: Fault) -> Launch:
    return replace(recording.launch, calls=0).with_fault(fault)


def authorship(writer: Store | OperatorChange | None, with_kernels_name: bool = True) -> str:
    """Completes a sentence about an element."""
    if isinstance(writer, OperatorChange):
        return f"was last written by {writer}"
    if writer is None:
        return "was stored by no kernel"
    return f"was {writer}" + (f", as `{writer.pointer[1]}`" if writer.pointer and with_kernels_name else "")


def _kernels_name(element: Element, writer: Store | OperatorChange | None) -> str | None:
    """What the last kernel to write its buffer calls it."""
    launches = [each for each in element.history if isinstance(each, LaunchChange) and each.recording.saved]
    named = writer.pointer if isinstance(writer, Store) else launches and element_name(*launches[-1], element.offset)
    return f"`{named[1]}`" if named else None


def about_value(wrong: WrongValue, writer: Store | OperatorChange | None) -> Told:
    """Who wrote it, and what made it if it is not finite."""
    name = wrong.name or _kernels_name(wrong.element, writer) or "a result"
    if wrong.expected is not None:
        values = f"{in_words(wrong.value)} and not {in_words(wrong.expected)}"
        subject = wrong.lead + name
        yield explanation(f"{subject[0].upper()}{subject[1:]} is {values}. It {authorship(writer, bool(wrong.name))}.")
    elif writer is None:
        yield explanation(f"{name[0].upper()}{name[1:]}, which reached the host, {authorship(writer)}.")
    if isinstance(writer, Store) and (lines := writer.recording.launch.request.model_lines):
        yield explanation(f"torch.compile made that launch from {', '.join(lines)}.")
    if isinstance(wrong.value, float) and not math.isfinite(wrong.value) and writer:
        births, before = trail_of(writer)
        if births:
            yield _finding(births[-1].recording, nan_source(births, name))
        elif before:
            yield explanation(f"No kernel made the NaN or the infinity in {name}: it was already in {before}.")


def _feeding(element: Element) -> list[Recording]:
    """The launches that wrote its buffer, and then those that wrote what they read."""
    found, histories = list[Recording](), [element.history]
    for history in histories:
        for change in reversed(history):
            if isinstance(change, LaunchChange) and change.recording not in found:
                found.append(change.recording)
                histories += change.recording.inputs.values()
            elif isinstance(change, OperatorChange) and change.source:
                histories.append(change.source[0])
        if len(found) > _MOST_JUDGED:
            break
    return found


def about_compiler(recordings: Sequence[Recording], suspect: Store | None, is_explained: bool = False) -> Told:
    """Each kernel's first launch among these goes before any second one. They share one budget of steps.

    Once the failure `is_explained`, a launch that cannot be judged is not mentioned.
    """
    kept, turns = [each for each in recordings if each.source and each.saved], dict[object, int]()

    def turn(recording: Recording) -> int:
        turns[recording.code] = turns.get(recording.code, -1) + 1
        return turns[recording.code]

    steps, texts, wrong, waiting = (
        expectation.STEPS,
        dict[str, list[Recording]](),
        set[object](),
        sorted(kept, key=turn),
    )
    while waiting and steps > 0 and len(kept) - len(waiting) < _MOST_JUDGED:
        share, recording = steps // min(len(waiting), 3), waiting.pop(0)
        if recording.code not in wrong:
            judgement = judge(recording, suspect if suspect and suspect.recording is recording else None, share)
            steps -= judgement.steps
            if judgement.fault:
                wrong.add(recording.code)
                yield _finding(recording, judgement.fault)
            elif not (judgement.is_undecided and is_explained):
                texts.setdefault(judgement.text, []).append(recording)
    has_cause = bool(wrong) or any(each.launch.errors for each in recordings)
    for text, alike in texts.items():
        if not has_cause or alike[0].launch.errors:
            kernels = ", ".join(dict.fromkeys(each.launch.kernel for each in alike))
            who = f"Launch {alike[0].number}" if len(alike) == 1 else f"Each of {len(alike)} launches"
            yield explanation(f"{who} ({kernels}) {text}.")
    others = len(waiting) + sum(bool(each.source) and not each.saved for each in recordings)
    if others and not has_cause:
        yield explanation(f"{others:,} more of the launches were not compared with their source.")


def explain_failure(wrong: WrongValue | None, recordings: Sequence[Recording]) -> Told:
    """`recordings` are the launches of the script or the test that failed."""
    writer, feeding = None, _feeding(wrong.element) if wrong else []
    told = list[Launch | Entry]()
    try:
        if wrong:
            yield from (told := list(about_value(wrong, writer := writer_of(wrong.element))))
    except Forgotten:
        yield explanation("The launch that wrote the wrong value is no longer kept, so it cannot be traced.")
    suspect = writer if isinstance(writer, Store) else None
    ordered = dict.fromkeys([*([suspect.recording] if suspect else []), *feeding, *reversed(recordings)])
    yield from about_compiler(list(ordered), suspect, any(isinstance(each, Launch) for each in told))


def guarded(told: Told) -> Told:
    """An explanation that goes wrong must not change the verdict, or hide the failure."""
    try:
        yield from told
    except Exception as error:
        yield explanation(f"rooflab failed to explain this: {type(error).__name__}: {error}")
