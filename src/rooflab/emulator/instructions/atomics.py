"""Atomic operations, on global memory and on LDS. Lanes take effect one after another."""

import re
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.instructions import numbers
from rooflab.emulator.instructions.operands import DTYPES
from rooflab.emulator.memory import as_elements, elements, picked
from rooflab.emulator.stops import Unsupported


def _add_halves(old: np.ndarray, value: np.ndarray) -> np.ndarray:
    return (old.view(np.float16) + value.view(np.float16)).view(np.uint32)


def _add_bfloats(old: np.ndarray, value: np.ndarray) -> np.ndarray:
    low, high = (numbers.to_bfloat(numbers.from_bfloat(old >> n) + numbers.from_bfloat(value >> n)) for n in (0, 16))
    return low | high << 16


_OPERATIONS: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "swap": lambda old, value: value,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cmpswap": lambda old, value, expected: np.where(old == expected, value, old),
    "pk_add_f16": _add_halves, "pk_add_bf16": _add_bfloats,
}  # fmt: skip
_SPELLINGS = {"wrxchg": "swap", "storexchg": "swap", "cmpst": "cmpswap", "cmpstore": "cmpswap"}


class Atomic(NamedTuple):
    name: str
    dtype: np.dtype

    @classmethod
    def named(cls, text: str) -> "Atomic":
        """From the end of a mnemonic: `smax_x2` on gfx9, `max_i64` later."""
        if text in ("pk_add_f16", "pk_add_bf16"):
            return cls(text, DTYPES["u32"])
        match = re.fullmatch(r"(?:([su])(?=min|max))?([a-z]+)(?:_num)?(?:_([buif](?:32|64))|(_x2))?", text)
        if not match or (name := _SPELLINGS.get(match[2], match[2])) not in _OPERATIONS:
            raise Unsupported("it is not among the instructions that rooflab knows")
        kind = match[3] or ("i" if match[1] == "s" else "u") + ("64" if match[4] else "32")
        return cls(name, DTYPES[kind.replace("b", "u")])

    def apply(
        self,
        data: np.ndarray,
        offsets: np.ndarray,
        active: np.ndarray | None,
        operands: list[np.ndarray],
        returns: bool,
        lane_order: np.ndarray,
    ) -> tuple[np.ndarray, bool]:
        """What each lane found, as dwords, and whether memory changed. `offsets` has every lane of every wave.

        Workgroups take effect in the order in which they started, and the waves of each from the last to the first.
        """
        offsets, operands = _reordered(offsets, lane_order), [_reordered(each, lane_order) for each in operands]
        active = None if active is None else _reordered(active, lane_order)
        size, function = self.dtype.itemsize, _OPERATIONS[self.name]
        where, *values = picked(active, offsets, *(as_elements(each, size).view(self.dtype) for each in operands))
        cells = elements(data, size).view(self.dtype)
        found = before = cells[where]
        if isinstance(function, np.ufunc) and not returns:
            function.at(cells, where, values[0])
        else:
            found = (_settle if self.name == "cmpswap" else _in_turn)(cells, where, values, function)
        result = np.zeros(offsets.shape, self.dtype)
        result[np.broadcast_to(True if active is None else active, offsets.shape)] = found
        result = np.ascontiguousarray(_reordered(result, lane_order.argsort()))
        return result[..., None].view(np.uint32), cells[where].tobytes() != before.tobytes()


def _reordered(array: np.ndarray, lane_order: np.ndarray) -> np.ndarray:
    return array[:, ::-1] if array.shape[2] == 1 else array[:, ::-1].take(lane_order, 2)


def _in_turn(cells: np.ndarray, where: np.ndarray, values: list[np.ndarray], function: Any) -> np.ndarray:
    """Applies the first lane at each address, then the second at each, and so on. Returns what each lane found."""
    order = np.argsort(where, kind="stable")
    rank = np.arange(len(order)) - np.searchsorted(where[order], where[order])
    found = np.empty(len(where), cells.dtype)
    for turn in np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1]):
        found[turn] = old = cells[where[turn]]
        cells[where[turn]] = function(old, values[0][turn])
    return found


def _settle(cells: np.ndarray, where: np.ndarray, values: list[np.ndarray], function: Any) -> np.ndarray:
    """Applies the lanes in rounds: all that would change nothing, then one more at each address, until none is left."""
    found, waiting = np.empty(len(where), cells.dtype), np.arange(len(where))
    while len(waiting):
        found[waiting] = old = cells[where[waiting]]
        new = function(old, *(each[waiting] for each in values))
        waiting, new = waiting[new != old], new[new != old]
        winners = np.unique(where[waiting], return_index=True)[1]
        cells[where[waiting[winners]]] = new[winners]
        waiting = np.delete(waiting, winners)
    return found
