"""What a backend keeps during a run, so that it can explain a failure."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rooflab.emulator.memory import Allocation
from rooflab.explain.failures import Told, WrongValue, about_value, authorship, explain_failure, explanation, guarded
from rooflab.explain.formats import elements_of, in_words
from rooflab.explain.history import Changes, Element, Forgotten, Journal, Store, layout_in, subscripted, writer_of
from rooflab.explain.parting import SampleWriter
from rooflab.explain.questions import Questions
from rooflab.explain.recording import PAGE_BITS, Recorder, Recording, SavedPages
from rooflab.launch import Launch
from rooflab.verdict import Entry


class Inquiry:
    """`owner` gives the object under which an allocation's history is kept."""

    def __init__(self, questions: Questions, gpu: str, owner: Callable[[Allocation], Any] = lambda each: each) -> None:
        self.journal, self._questions, self.owner = Journal(owner), questions, owner
        self._samples = SampleWriter(questions.samples, gpu) if questions.samples else None
        self._settled = 0  # The number of the last launch before the present test.
        self._asked: dict[tuple[str, tuple[int, ...]], tuple[Element, str]] = {}

    def history(self, allocation: Allocation) -> Changes:
        return Journal.histories.get(self.owner(allocation), ())

    def launched(self, recorder: Recorder, launch: Launch, kinds: dict[str, str]) -> Recording | None:
        if (recording := self.journal.add(recorder, launch, kinds)) is None:
            return None
        for allocation in recorder.stores if self._questions.spoils else ():
            _spoil(allocation, recorder.saved[allocation])
        if self._samples:
            self._samples.add(recording, list(recorder.stores))
        for name, index in self._questions.who_wrote:
            for allocation in recorder.saved:
                for pointer in recording.pointers_into(allocation.address):
                    layout = layout_in(allocation.address, pointer, allocation.nbytes)
                    fits = len(index) == len(layout.shape) and all(map(int.__lt__, index, layout.shape))
                    if pointer.name == name and fits:
                        element = Element(self.history(allocation), layout.offset(index))
                        self._asked[name, index] = element, kinds.get(name, "u8")
        return recording

    def settle(self, has_failed: bool, wrong: Callable[[], WrongValue | None]) -> Told:
        """A script or a test has ended."""
        recordings = [each for each in self.journal.recordings if each.number > self._settled]
        self._settled = max([self._settled, *(each.number for each in recordings)])

        def told() -> Told:
            if has_failed and self.journal.recordings and not self._questions.spoils:
                yield from explain_failure(wrong(), recordings)
            while self._asked:
                (name, index), (element, kind) = self._asked.popitem()
                asked = subscripted(name, index)
                for event in _answer(f"`{asked}`", element, kind):
                    yield replace(event, rule=asked) if isinstance(event, Entry) else event

        return guarded(told())


def _spoil(allocation: Allocation, before: SavedPages) -> None:
    """Adds to each byte that has changed: in a float's highest byte, to its exponent.

    Flipping bits would not do, since a second launch that copies the values would flip them back.
    """
    assert allocation.data is not None
    for number, page in before.pages.items():
        now = allocation.data[number << PAGE_BITS :][: len(page)]
        now[now != page] += 0b10101


def _answer(name: str, element: Element, kind: str) -> Told:
    try:
        writer = writer_of(element)
    except Forgotten:
        yield explanation(f"{name} was written by a launch that is no longer kept.")
        return
    if not isinstance(writer, Store):
        yield explanation(f"{name} {authorship(writer)}.")
        return
    value = elements_of(np.frombuffer(writer.final, np.uint8), kind)[0].item()
    yield explanation(f"{name} is {in_words(value)}. It was {writer}.")
    yield from about_value(WrongValue(element, name, value), writer)
