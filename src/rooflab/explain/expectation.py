"""What a Triton launch's source says that it leaves in memory, and where some machine code differs from that."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.memory import SLOT_BITS, Memory
from rooflab.explain.formats import decoded, in_words, size_in_bytes
from rooflab.explain.meaning.functions import BasicBlock, functions_of
from rooflab.explain.meaning.programs import Evaluator, OutOfSteps
from rooflab.explain.meaning.ranges import Ranges, Undecided
from rooflab.explain.meaning.stores import RangeMemory, SourceStore, codes_at
from rooflab.explain.recording import PAGE_BITS, Recording
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.sources import Sources
from rooflab.isa.places import Place

# A step is about 50 µs. One program may take more, since a part of a program tells nothing.
STEPS, _STEPS_OF_ONE_PROGRAM = 100_000, 1_000_000
# A range that is wider than this share of its tensor's values says too little to count as agreement.
_WIDEST = 1 / 4


class TritonSource(NamedTuple):
    """A launch's CompiledKernel, and its call with a `TensorAt` in place of each tensor."""

    binary: Any
    call: Call


class Mismatch(NamedTuple):
    """An element that holds `found`. With no `store`, the source leaves it alone."""

    address: int
    kind: str
    found: Any
    low: Any
    high: Any
    store: SourceStore | None

    @property
    def expected(self) -> str:
        low, high = in_words(self.low), in_words(self.high)
        return low if low == high else f"{low} to {high}"


def _functions(source: TritonSource) -> dict[str, list[BasicBlock]]:
    """Descriptors and block pointers are evaluated as the plain pointers that Triton's first passes make of them."""
    stages = source.binary.asm
    text = stages.get("source", "")
    if not text or "tensordesc" in text or "tt.make_tensor_ptr" in text:
        text = stages["ttir"] if "ttir" in stages else stages["ttgir"]
    return functions_of(text, Sources.of(source.call.place.file, text))


def _evaluator(recording: Recording, shuffled: bool = False) -> Evaluator:
    given = [each for each in recording.code.kernel.parameters if not each.kind.startswith("hidden")]
    arguments = [recording.dispatch.arguments[each.offset :][: each.size] for each in given]
    memory, grid = RangeMemory(recording.memory(), recording.memory()), recording.dispatch.grid
    return Evaluator(_functions(recording.source), arguments, grid, memory, _STEPS_OF_ONE_PROGRAM, shuffled)


def executions_of(recording: Recording, program: tuple[int, ...], places: set[Place]) -> int | None:
    """How often the source executes these lines in one program, if that can be told."""
    try:
        (evaluator := _evaluator(recording)).run(program)
    except (Undecided, OutOfSteps):
        return None
    return max((count for each, count in evaluator.executions.items() if each.place in places), default=None)


def _is_within(found: np.ndarray, expected: Ranges) -> np.ndarray:
    is_nan = np.isnan(expected.low) & np.isnan(found)
    return expected.unknown | is_nan | ((expected.low <= found) & (found <= expected.high))


class Expectation:
    """Of as many `programs` as so many `steps` allow, starting with `first`. It raises Undecided."""

    def __init__(self, recording: Recording, first: tuple[int, ...], steps: int, shuffled: bool = False) -> None:
        self.recording, self.evaluator, self.programs = recording, _evaluator(recording, shuffled), 0
        everyone = (each[::-1] for each in itertools.product(*map(range, recording.dispatch.grid[::-1])))
        try:
            for program in itertools.chain([first], (each for each in everyone if each != first)):
                self.evaluator.run(program)
                self.programs += 1
                if self.steps > steps:
                    break
        except OutOfSteps:
            raise Undecided("its programs are too long to evaluate") from None
        self._memory = self.evaluator.memory
        with np.errstate(all="ignore"):
            self._memory.finish()
        self.is_whole = self.programs == recording.dispatch.workgroups
        stores = (each for each in self._memory.stores if self.is_whole or not each.is_atomic)
        self._stores = sorted(stores, key=lambda each: each.program[::-1])

    @property
    def steps(self) -> int:
        return _STEPS_OF_ONE_PROGRAM - self.evaluator.steps

    @functools.cached_property
    def _stored(self) -> list[tuple[np.ndarray, np.ndarray, Ranges]]:
        """For each allocation and type: the addresses, the number of the last store to each, and their values."""
        found = []
        for kind in dict.fromkeys(each.kind for each in self._stores):
            stores = [(number, each) for number, each in enumerate(self._stores) if each.kind == kind][::-1]
            addresses, latest = np.unique(np.concatenate([each.addresses for _, each in stores]), return_index=True)
            numbers = np.repeat([number for number, _ in stores], [len(each.addresses) for _, each in stores])[latest]
            for part in (addresses >> SLOT_BITS == slot for slot in np.unique(addresses >> SLOT_BITS)):
                found.append((addresses[part], numbers[part], self._memory.read(addresses[part], kind)))
        return found

    def settled(self, address: int | None = None) -> tuple[int, int]:
        """How many of the stored elements it settles closely enough, and how many there are. Or of just one."""
        settled = total = 0
        for addresses, _, values in self._stored:
            is_settled = ~values.unknown
            if values.is_float:
                with np.errstate(all="ignore"):
                    is_settled &= ~(values.high - values.low > _WIDEST * (values.size + np.mean(values.size)))
            counted = np.ones(len(addresses), bool) if address is None else addresses == address
            settled, total = settled + int((is_settled & counted).sum()), total + int(counted.sum())
        return settled, total

    def allows(self, mismatch: Mismatch) -> bool:
        return bool(_is_within(mismatch.found, self._memory.read(np.array([mismatch.address]), mismatch.kind)).all())

    def mismatch(self, final: Memory) -> Mismatch | None:
        """That of the source's earliest store, in the memory that some machine code has left."""
        found = []
        for addresses, numbers, expected in self._stored:
            values = decoded(codes_at(final, addresses, expected.kind), expected.kind)
            if len(wrong := np.flatnonzero(~_is_within(values, expected))):
                at = wrong[numbers[wrong].argmin()]
                ends = values[at], expected.low[at], expected.high[at]
                found.append(
                    (numbers[at], Mismatch(int(addresses[at]), expected.kind, *ends, self._stores[numbers[at]]))
                )
        return min(found, key=lambda each: each[0])[1] if found else next(self._stray_stores(final), None)

    def _stray_stores(self, final: Memory) -> Iterator[Mismatch]:
        if not self.is_whole:
            return
        nothing = np.zeros(0, np.int64)
        covered = [
            addresses + byte for addresses, _, values in self._stored for byte in range(size_in_bytes(values.kind))
        ]
        for address, saved in self.recording.saved.items():
            data = final.slots[address >> SLOT_BITS].data
            assert data is not None
            changed = [
                address + (number << PAGE_BITS) + np.flatnonzero(data[number << PAGE_BITS :][: len(page)] != page)
                for number, page in saved.pages.items()
            ]
            if len(stray := np.setdiff1d(np.concatenate([nothing, *changed]), np.concatenate([nothing, *covered]))):
                names = [each.name for each in self.recording.pointers_into(address)]
                kind = self.recording.kinds.get(names[0], "u8") if names else "u8"
                at = stray[:1] - (stray[:1] - address) % size_in_bytes(kind)
                now, before = (decoded(codes_at(each, at, kind), kind)[0] for each in (final, self._memory.low))
                yield Mismatch(int(at[0]), kind, now, before, before, None)
