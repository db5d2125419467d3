"""Follows a HIP program's launches and copies. Its own check is out of sight, so its results are searched for NaNs."""

import re
from collections.abc import Callable

import numpy as np

from rooflab.emulator.machine import Observer
from rooflab.explain.failures import Told, WrongValue
from rooflab.explain.formats import FLOATS, elements_of, size_in_bytes
from rooflab.explain.history import Element, LaunchChange, OperatorChange, ViewLayout
from rooflab.explain.inquiry import Inquiry
from rooflab.explain.recording import Recorder
from rooflab.frontends.hip.buffers import Buffer, Span
from rooflab.frontends.hip.front_end import Declared, signature_of
from rooflab.frontends.hip.runtime import Witness
from rooflab.launch import Launch

_FLOAT_TYPES = {"float": "f32", "double": "f64", r"_Float16|half|__half2?": "f16", r"\w*bfloat162?|__bf16": "bf16"}
_MOST_SEARCHED = 2**26


def _kind(declared: Declared) -> str:
    pointee = re.sub(r" const| volatile|\*$", "", declared.type)
    floats = (kind for names, kind in _FLOAT_TYPES.items() if re.fullmatch(names, pointee))
    return next(floats, f"{'u' if 'unsigned' in pointee or declared.itemsize == 1 else 'i'}{8 * declared.itemsize}")


def _bytes_of(span: Span) -> ViewLayout:
    return ViewLayout(span.start, 1, (span.size,), (1,))


class ProgramHistories(Witness):
    """`on_launch` gets each launch's record."""

    def __init__(self, inquiry: Inquiry, on_launch: Callable[[Launch], None] = lambda _: None) -> None:
        self._inquiry, self._on_launch, self._recorder = inquiry, on_launch, Recorder(0)
        self._suspect: WrongValue | None = None

    def observers(self, number: int) -> list[Observer]:
        self._recorder = Recorder(number)
        return [self._recorder]

    def launched(self, launch: Launch, on_host: list[Buffer]) -> None:
        kinds = {each.name: _kind(each) for each in signature_of(launch.machine_code)[1]}
        self._inquiry.launched(self._recorder, launch, kinds)
        self._on_launch(launch)
        for buffer in on_host:
            if buffer.allocation in self._recorder.stores:
                self._reaches_host(Span(buffer, 0, buffer.allocation.nbytes))
        self._recorder = Recorder(0)

    def copied(self, target: Span, source: Span | None) -> None:
        if source and not (target.buffer and target.buffer.is_on_device):
            self._reaches_host(source)
        history = self._inquiry.history(source.buffer.allocation) if source and source.buffer else None
        if target.buffer and (history or self._inquiry.history(target.buffer.allocation)):
            copied = (history, _bytes_of(source)) if history and source else None
            change = OperatorChange("a copy" if source else "a fill", None, _bytes_of(target), copied)
            owner = self._inquiry.owner(target.buffer.allocation)
            self._inquiry.journal.changed(owner, change, target.size == target.buffer.allocation.nbytes)

    def _reaches_host(self, span: Span) -> None:
        """Keeps its first element that is not finite, or that nothing wrote."""
        if not span.buffer or (allocation := span.buffer.allocation).data is None or span.size > _MOST_SEARCHED:
            return
        history = self._inquiry.history(allocation)
        launches = [each.recording for each in history if isinstance(each, LaunchChange) and each.recording.saved]
        if not launches or not (pointers := launches[-1].pointers_into(allocation.address)):
            return
        kind = launches[-1].kinds.get(pointers[0].name, "u8")
        tests: list[Callable[[np.ndarray], np.ndarray]] = [np.isnan, np.isinf] if kind in FLOATS else []
        values = elements_of(allocation.data[span.within], kind) if tests else np.zeros(0)
        found = [
            (int(flags.argmax()), values[flags.argmax()].item()) for test in tests if (flags := test(values)).any()
        ]
        if allocation.marks.bits is not None and (bits := allocation.marks.bits[span.within]).any():
            found.append((int((bits != 0).argmax()) // size_in_bytes(kind), 0))
        for at, value in found[:1]:
            self._suspect = WrongValue(Element(history, span.start + at * size_in_bytes(kind)), value=value)

    def settle(self, has_failed: bool) -> Told:
        return self._inquiry.settle(has_failed, lambda: self._suspect)
