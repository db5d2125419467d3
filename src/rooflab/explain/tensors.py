"""Keeps the histories of tensors through torch's operators, and what the script has learned by comparing them."""

import linecache
import sys
import traceback
import weakref
from typing import Any, Generic, TypeVar

import torch

from rooflab.explain.comparisons import (
    Disagreement,
    asserted,
    disagreement,
    element_at,
    first_non_finite,
    greatest_difference,
    history_of,
    is_testing,
    layout_of,
)
from rooflab.explain.history import Element, Journal, OperatorChange
from rooflab.frontends.torch.sides import storage_of, tensors_in, unseen, written_by
from rooflab.frontends.torch.values import Watcher
from rooflab.isa.places import Place
from rooflab.user_code import calling_line

_COPIES = ("_to_copy", "clone", "copy_")
_READING_NOTHING = ("zero_", "fill_")
# With these, a check such as `(a - b).abs().max() < 1e-3` goes from the difference to its verdict.
_MEASURING = (
    "abs", "max", "amax", "mean", "sum", "linalg_vector_norm", "pow", "sqrt", "div", "lt", "le", "gt", "ge", "all",
    "any", "_to_copy",
)  # fmt: skip
T = TypeVar("T")


class _Seen(Generic[T]):
    """The latest thing of some kind that the script has read, and its line."""

    def __init__(self) -> None:
        self._latest: tuple[T, Place | None] | None = None

    def note(self, found: T) -> None:
        """What torch's or numpy's assertion reads is found from its arguments, if it fails."""
        if not any(is_testing(frame) for frame, _ in traceback.walk_stack(sys._getframe())):
            self._latest = found, calling_line()

    def behind(self, error: BaseException) -> T | None:
        """An earlier `assert` has held, so what it read explains nothing."""
        if self._latest is None:
            return None
        found, place = self._latest
        failing = {Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)}
        has_held = place and place not in failing and linecache.getline(*place).lstrip().startswith("assert ")
        return None if has_held else found


class TensorHistories(Watcher):
    """It passes all that it sees on to the `inner` watcher."""

    def __init__(self, journal: Journal, inner: Watcher) -> None:
        self._journal, self._inner = journal, inner
        self.forget()
        self._differences: weakref.WeakKeyDictionary[Any, Disagreement] = weakref.WeakKeyDictionary()
        self._verdicts: weakref.WeakKeyDictionary[Any, Element] = weakref.WeakKeyDictionary()

    def printed(self, tensor: torch.Tensor) -> None:
        self._inner.printed(tensor)

    def allocated(self, *given: Any) -> None:
        self._inner.allocated(*given)

    def read(self, tensor: torch.Tensor) -> None:
        self._inner.read(tensor)
        with unseen():
            if found := self._non_finite_in([tensor] * bool(history_of(tensor))):
                self._non_finite.note(found)

    def disagreement(self, error: BaseException) -> Disagreement | None:
        """That of the assertion which raised this, or else of the last comparison of tensors, if it failed."""
        with unseen():
            return next(filter(None, asserted(error)), None) or self._compared.behind(error)

    def non_finite(self, error: BaseException) -> Element | None:
        """The last NaN or infinity from a kernel that the script has read, or has read a verdict on."""
        return self._non_finite.behind(error)

    def forget(self) -> None:
        self._non_finite, self._compared = _Seen[Element](), _Seen[Disagreement | None]()

    def _non_finite_in(self, tensors: list[torch.Tensor]) -> Element | None:
        for tensor in tensors:
            if (index := first_non_finite(tensor)) is not None:
                return element_at(tensor, index)
        return next(filter(None, (self._verdicts.get(storage_of(each)) for each in tensors)), None)

    def operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func._opname
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if is_view or name.startswith("new_") or name.endswith("_like"):
            return self._inner.operator(func, args, kwargs)
        if not (known := [each for each in tensors_in((args, kwargs)) if history_of(each)]):
            return self._inner.operator(func, args, kwargs)
        written = written_by(func, args, kwargs)
        read = [] if name in _READING_NOTHING else known if name != "copy_" else [x for x in known if x is args[1]]
        with unseen():
            non_finite = self._non_finite_in(read)
        result = self._inner.operator(func, args, kwargs)
        with unseen():
            measured = next(filter(None, (self._differences.get(storage_of(each)) for each in read)), None)
            if name == "sub" and not non_finite:
                measured = greatest_difference(args[0], args[1], result)
            elif name not in (*_MEASURING, "_local_scalar_dense"):
                measured = None
            if isinstance(result, bool | int | float):
                if non_finite:
                    self._non_finite.note(non_finite)
                has_failed = result is False and name in ("allclose", "equal")
                self._compared.note(self._failed(name, args, kwargs) if has_failed else measured)
            for tensor in written or tensors_in(result):
                if storage_of(tensor) is not None:
                    self._changed(tensor, name, read, non_finite)
                    self._differences.pop(tensor.untyped_storage(), None)
                    if measured:
                        self._differences[tensor.untyped_storage()] = measured
        return result

    def _failed(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Disagreement | None:
        given = {"rtol": 1e-5, "atol": 1e-8} if name == "allclose" else {"rtol": 0, "atol": 0}
        given = {"equal_nan": False} | given | dict(zip(("rtol", "atol", "equal_nan"), args[2:], strict=False)) | kwargs
        return disagreement({"input": args[0], "other": args[1]}, **given)

    def _changed(self, tensor: torch.Tensor, name: str, read: list[torch.Tensor], non_finite: Element | None) -> None:
        storage, source = tensor.untyped_storage(), None
        if name in _COPIES and read and read[0].shape == tensor.shape:
            source = history_of(read[0]), layout_of(read[0])
        change = OperatorChange(name, calling_line(), layout_of(tensor), source, non_finite)
        self._journal.changed(storage, change, is_whole=tensor.nbytes == storage.nbytes())
        self._verdicts.pop(storage, None)
        if non_finite and not tensor.is_floating_point():
            self._verdicts[storage] = non_finite
