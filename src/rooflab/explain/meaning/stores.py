"""Global memory as the source's loads, stores and atomics change it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.memory import SLOT_BITS, Memory, elements
from rooflab.explain.formats import FLOATS, size_in_bytes
from rooflab.explain.meaning.ranges import Ranges, Undecided, as_codes, from_codes, in_type, integers, widened
from rooflab.isa.places import Place

_ATOMICS: dict[str, np.ufunc] = {
    "add": np.add, "fadd": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "max": np.maximum,
    "min": np.minimum, "umax": np.maximum, "umin": np.minimum,
}  # fmt: skip


class SourceStore(NamedTuple):
    """One execution of a store or an atomic, with the addresses of its active elements."""

    place: Place | None
    program: tuple[int, ...]
    addresses: np.ndarray
    kind: str
    is_atomic: bool


def _parts(memory: Memory, addresses: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each allocation: its elements of this size, which of the addresses lie in it, and their offsets."""
    for slot in np.unique(addresses >> SLOT_BITS).tolist():
        if (allocation := memory.slots.get(slot)) and allocation.data is not None:
            offsets = addresses - allocation.address
            inside = (addresses >> SLOT_BITS == slot) & (offsets >= 0) & (offsets <= allocation.nbytes - size)
            yield elements(allocation.data, size), inside, offsets[inside]


def codes_at(memory: Memory, addresses: np.ndarray, kind: str, outside: int = 0) -> np.ndarray:
    """The bits of the element at each address. Where there is none, each of its bytes is `outside`."""
    size = size_in_bytes(kind)
    codes = np.full(addresses.size * size, outside, np.uint8).view(f"u{size}").reshape(addresses.shape)
    for cells, inside, offsets in _parts(memory, addresses, size):
        codes[inside] = cells[offsets]
    return codes


class RangeMemory:
    """Two copies of a launch's memory, which hold the two ends of each element's range."""

    def __init__(self, low: Memory, high: Memory) -> None:
        self.low, self._high, self.stores = low, high, list[SourceStore]()
        # By slot: how the launch has used it, which is `plain` or the name of an atomic.
        self._uses: dict[int, str] = {}
        self._float_terms: list[tuple[np.ndarray, Ranges]] = []

    def read(self, addresses: np.ndarray, kind: str) -> Ranges:
        return from_codes(codes_at(self.low, addresses, kind), codes_at(self._high, addresses, kind, 255), kind)

    def _write(self, addresses: np.ndarray, values: Ranges) -> None:
        for memory, codes in zip((self.low, self._high), as_codes(values), strict=True):
            written = 0
            for cells, inside, offsets in _parts(memory, addresses, size_in_bytes(values.kind)):
                cells[offsets] = codes[inside]
                written += len(offsets)
                if (cells[offsets] != codes[inside]).any():
                    raise Undecided("one store gives different values to one address")
            if written < len(addresses):
                raise Undecided("the source stores outside its tensors")

    def _use(self, addresses: np.ndarray, how: str) -> None:
        for slot in np.unique(addresses >> SLOT_BITS).tolist():
            if self._uses.setdefault(slot, how) != how:
                raise Undecided("the result depends on the order of atomics and other accesses to one tensor")

    def load(self, addresses: np.ndarray, active: Any, kind: str) -> Ranges:
        self._use(addresses[np.broadcast_to(active, addresses.shape)], "plain")
        return self.read(addresses, kind)

    def store(self, store: SourceStore, values: Ranges) -> None:
        self._use(store.addresses, "plain")
        self._write(store.addresses, values)
        self.stores.append(store)

    def update(self, store: SourceStore, name: str, values: Ranges) -> None:
        """An atomic whose order does not matter. Those that add floats take effect in `finish`."""
        if name not in _ATOMICS:
            raise Undecided("programs take turns through atomics, in an order that the source leaves open")
        self._use(store.addresses, name)
        self.stores.append(store)
        if values.is_float and name == "fadd":
            self._float_terms.append((store.addresses, values))
            return
        if values.is_float:
            raise Undecided(f"rooflab cannot evaluate an atomic `{name}` of floats")
        distinct, which = np.unique(store.addresses, return_inverse=True)
        old = self.read(distinct, values.kind)
        result, unknown = (old.unsigned if name[0] == "u" else old.low.copy()), old.unknown
        _ATOMICS[name].at(result, which, values.unsigned if name[0] == "u" else values.low)
        np.logical_or.at(unknown, which, values.unknown)
        self._write(distinct, integers(result, values.kind, unknown))

    def finish(self) -> None:
        for kind in {values.kind for _, values in self._float_terms}:
            terms = [(addresses, values) for addresses, values in self._float_terms if values.kind == kind]
            distinct, which = np.unique(np.concatenate([each for each, _ in terms]), return_inverse=True)
            low, high, size = (
                np.bincount(which, np.concatenate([getattr(values, part) for _, values in terms]), len(distinct))
                for part in ("low", "high", "size")
            )
            old, form = self.read(distinct, kind), FLOATS[kind]
            total = Ranges(old.low + low, old.high + high, kind)
            reach = np.bincount(which, minlength=len(distinct)) * (form.eps * (size + old.size) + form.tiny)
            self._write(distinct, in_type(*widened(total, reach)[:2], kind))
