"""Finds the first launch whose results differ between two GPUs.

Each GPU has a run of its own. They leave samples of what their launches wrote in one folder, to compare afterwards.
"""

import os
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rooflab.emulator.memory import Allocation, elements
from rooflab.explain.formats import FLOATS, decoded, in_words, size_in_bytes
from rooflab.explain.history import layout_in
from rooflab.explain.recording import Recording
from rooflab.isa.places import Place, display_path

# Of a larger output, evenly spaced elements are kept. After so many bytes, a process keeps no more.
_MOST_ELEMENTS, _MOST_BYTES = 2**16, 2**27
# Results part where they differ by this share of their size. fp32 must allow for the cards that multiply in TF32.
_SHARES = {"f64": 1e-9, "f32": 1e-2, "f16": 1e-2, "bf16": 5e-2}
_SHARE_OF_FP8 = 0.25


class OutputSample(NamedTuple):
    """Every `step`th element of one argument. `key` is the same for the same launch on another GPU."""

    key: tuple[str, str, int, str]
    launch: str
    place: Place
    kind: str
    shape: tuple[int, ...]
    step: int
    codes: np.ndarray
    share: float


class SampleWriter:
    def __init__(self, folder: Path, gpu: str) -> None:
        self._folder, self._gpu, self._nbytes, self._calls = folder, gpu, 0, Counter[tuple[str, str]]()

    def add(self, recording: Recording, written: Sequence[Allocation]) -> None:
        self._calls[where := (os.environ.get("PYTEST_CURRENT_TEST", ""), recording.launch.kernel)] += 1
        share = max(
            (_SHARES.get(each, _SHARE_OF_FP8) for each in recording.kinds.values() if each in FLOATS), default=0
        )
        for allocation in written if self._nbytes < _MOST_BYTES else ():
            place = recording.code.instructions[recording.stores[allocation.address]].place
            for pointer in recording.pointers_into(allocation.address):
                layout, kind = (
                    layout_in(allocation.address, pointer, allocation.nbytes),
                    recording.kinds.get(pointer.name),
                )
                if kind and allocation.data is not None and (count := int(np.prod(layout.shape))):
                    step = -(-count // _MOST_ELEMENTS) | 1  # An odd step visits every column of a tile.
                    index = np.unravel_index(np.arange(0, count, step), layout.shape or (1,))
                    offsets = layout.start + layout.itemsize * np.dot(layout.strides or (1,), index)
                    codes = elements(allocation.data, size_in_bytes(kind))[offsets]
                    key, self._nbytes = (*where, self._calls[where], pointer.name), self._nbytes + codes.nbytes
                    with (self._folder / f"{self._gpu} {os.getpid()}").open("ab") as file:
                        pickle.dump(
                            OutputSample(key, recording.title, place, kind, layout.shape, step, codes, share), file
                        )


def _samples(folder: Path, gpu: str) -> Iterator[OutputSample]:
    for path in sorted(each for each in folder.iterdir() if each.name.rpartition(" ")[0] == gpu):
        with path.open("rb") as file:
            try:
                while True:
                    yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):  # A process that crashed may have written only a part.
                continue


def _parting(ours: OutputSample, theirs: OutputSample) -> tuple[str, str, str] | None:
    """The first element that differs by more than rounding, and its two values."""
    first, second = decoded(ours.codes, ours.kind), decoded(theirs.codes, theirs.kind)
    size = np.nan_to_num(np.abs(first.astype(float)), nan=0, posinf=0)
    allowed = ours.share * (size + size.mean()) if ours.kind in FLOATS else 0
    with np.errstate(invalid="ignore"):
        agree = (first == second) | (np.isnan(first) & np.isnan(second)) | (np.abs(first - second) <= allowed)
    if agree.all():
        return None
    at = int(agree.argmin())
    index = ", ".join(str(each) for each in np.unravel_index(at * ours.step, ours.shape or (1,)))
    return f"{ours.key[3]}[{index}]", in_words(first[at]), in_words(second[at])


def first_parting(folder: Path, gpu: str, other: str) -> str | None:
    """None if they have no launch in common."""
    others, compared = {each.key: each for each in _samples(folder, other)}, set[object]()
    for ours in _samples(folder, gpu):
        if (theirs := others.get(ours.key)) and theirs.shape == ours.shape:
            compared.add(ours.key[:3])
            if found := _parting(ours, theirs):
                test = f" of {ours.key[0].rpartition(' ')[0]}" * bool(ours.key[0])
                return (
                    f"The results on the {gpu} and the {other} first part in {ours.launch}{test}, which stores at "
                    f"{display_path(ours.place.file)}:{ours.place.line}: `{found[0]}` is {found[1]} and {found[2]}."
                )
    what = f"the {len(compared):,} launches" if len(compared) > 1 else "the launch"
    return f"The {gpu} and the {other} agree, up to rounding, in {what} that both made." if compared else None
