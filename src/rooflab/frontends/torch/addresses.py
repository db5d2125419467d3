"""Where torch's tensors lie in the emulator's memory."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rooflab.emulator.marks import Marks
from rooflab.emulator.memory import SLOT_BITS, Allocation, Memory


def bytes_of(storage: Any) -> np.ndarray:
    """A writable view of a CPU storage, which does not keep it alive."""
    return np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()), np.uint8)


class TensorMemory:
    """Gives each storage an address in `memory`, for as long as the storage lives. In a `dry` run it has no data."""

    def __init__(self, dry: bool) -> None:
        self.dry, self.memory = dry, Memory()
        self._places: weakref.WeakKeyDictionary[Any, tuple[Any, Allocation, weakref.finalize]]
        self._places = weakref.WeakKeyDictionary()
        self._owners: weakref.WeakKeyDictionary[Allocation, tuple[weakref.ref, torch.dtype]] = (
            weakref.WeakKeyDictionary()
        )
        self._marks: weakref.WeakKeyDictionary[Any, Marks] = weakref.WeakKeyDictionary()

    def marks(self, storage: Any) -> Marks:
        """What nothing has written in it. A storage that has been resized out of sight counts as written."""
        if (marks := self._marks.get(storage)) is None:
            marks = self._marks[storage] = Marks()
        if marks.bits is not None and len(marks.bits) != storage.nbytes():
            marks.clear()
        return marks

    def has_marks(self, storage: Any) -> bool:
        return storage is not None and storage in self._marks and self.marks(storage).bits is not None

    def allocation(self, storage: Any) -> Allocation:
        extent = storage.data_ptr(), storage.nbytes()
        known = self._places.get(storage)
        if known is None or known[0] != extent:
            if known:
                known[2]()  # It was resized.
            allocation = self.memory.allocate(storage.nbytes(), None if self.dry else bytes_of(storage))
            allocation.marks = self.marks(storage)
            known = self._places[storage] = extent, allocation, weakref.finalize(storage, self.memory.free, allocation)
        return known[1]

    def address(self, tensor: torch.Tensor) -> int:
        """What `data_ptr()` gives on the absent GPU, so that a table of pointers works."""
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return 0
        allocation = self.allocation(storage)
        self._owners[allocation] = weakref.ref(storage), tensor.dtype
        return allocation.address + int(tensor.storage_offset()) * tensor.element_size()

    def owner(self, allocation: Allocation) -> Any:
        """Its storage. One that a C++ extension made for itself has none, and stands for itself."""
        reference, _ = self._owners.get(allocation, (None, None))
        return allocation if reference is None or (storage := reference()) is None else storage

    def tensors_at(self, numbers: np.ndarray) -> Iterator[torch.Tensor]:
        """Each storage that one of these numbers is an address in, as a flat tensor."""
        for slot in np.unique(numbers >> SLOT_BITS).tolist():
            allocation = self.memory.slots.get(slot)
            owner, dtype = self._owners.get(allocation, (None, None)) if allocation else (None, None)
            if owner and (storage := owner()) is not None:
                yield torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
