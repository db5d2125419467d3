"""Outputs of CUDA graphs whose memory a card would have given to another graph, and what becomes of using one.

Here every tensor keeps memory of its own, so its values stay right. Its storage is only noted.
"""

import re
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.sides import storage_of, tensors_in, unseen
from rooflab.user_code import calling_place
from rooflab.verdict import Entry

# The message of torch's own error.
_REFUSAL = "Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run."
_CLONE = "clone it before that call, outside the compiled function; for a gradient, allocate `.grad` beforehand"
_SEPARATE = "clone it before that replay, replay the graphs in the order of their captures, or give each its own pool"
_READING_NOTHING = re.compile(r"new_.*|.*_like|set_|is_(?!nonzero).*|sym_.*|_has_.*|_unsafe_view")
_REFILLING = ("copy_", "fill_", "zero_")


class _Cause(NamedTuple):
    """The line that ran the other graph. Unless it `is_certain`, the allocator decides whether memory was shared."""

    place: str
    is_certain: bool


class Overwritten:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in, self._tell = stand_in, stand_in.tell_once
        self.storages: weakref.WeakKeyDictionary[Any, _Cause] = weakref.WeakKeyDictionary()

    def add(self, storages: Iterable[Any], is_certain: bool, frame: FrameType | None = None) -> None:
        """The line that has called `frame` is blamed."""
        if fresh := [each for each in storages if each not in self.storages]:
            self.storages.update(dict.fromkeys(fresh, _Cause(calling_place(frame), is_certain)))

    def concurrent_replay(self) -> None:
        what = f"{calling_place()} replays a CUDA graph while another of its pool may be running on another stream"
        self._tell(Entry("graph", "unchecked", what, "make one wait for the other, or give each its own pool"))

    def operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if func.is_view or _READING_NOTHING.fullmatch(func._opname):
            return
        storage = storage_of(args[0]) if func._opname in _REFILLING else None
        if storage is not None and (cause := self.storages.get(storage)) and not cause.is_certain:
            if args[0].nbytes == storage.nbytes():
                del self.storages[storage]
            args = args[1:]
        self.use(tensors_in((args, kwargs)))

    def use(self, tensors: Iterable[torch.Tensor]) -> None:
        self.use_storages(map(storage_of, tensors))

    def use_storages(self, storages: Iterable[Any]) -> None:
        """Raises as torch does for the output of a compiled function. The entry stands even if that is caught."""
        if self.storages and self._report(storages, f"{calling_place()} uses"):
            raise RuntimeError(_REFUSAL)

    def returned(self, results: object) -> None:
        with unseen():
            self._report(map(storage_of, tensors_in(results)), "the function returns")

    def _report(self, storages: Iterable[Any], use: str) -> bool:
        """Whether one of them is certainly overwritten."""
        causes = {self.storages[each] for each in storages if each is not None and each in self.storages}
        for place, is_certain in causes:
            if not is_certain:
                what = f"{use} a CUDA graph's output after the replay at {place} of another graph in its pool"
                self._tell(Entry("graph", "unchecked", f"{what}, which may overwrite it on a card", _SEPARATE))
            elif not (self._stand_in.expects_failure or self._stand_in.statements.expect_an_exception()):
                what = f"{use} an output of torch.compile's CUDA graphs, which the call at {place} overwrote"
                self._tell(Entry("graph", "failed", what, _CLONE))
        return any(each.is_certain for each in causes)
