"""The marks of a tensor's own elements, among those of its storage."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from rooflab.emulator.marks import UNREAD, Marks
from rooflab.frontends.torch.addresses import bytes_of


def _view(whole: np.ndarray, tensor: torch.Tensor) -> np.ndarray:
    """Of an array with an item for each byte of the storage: the tensor's shape, and then the bytes of an element."""
    size = tensor.element_size()
    strides = [whole.itemsize * each for each in (*(size * stride for stride in tensor.stride()), 1)]
    return as_strided(whole[int(tensor.storage_offset()) * size :], (*tensor.shape, size), strides)


def element_bytes(tensor: torch.Tensor) -> np.ndarray:
    if not tensor.numel():
        return np.zeros((*tensor.shape, tensor.element_size()), np.uint8)
    return _view(bytes_of(tensor.untyped_storage()), tensor)


class MarkedView(NamedTuple):
    """`marks` are those of the whole storage, and must have its size."""

    tensor: torch.Tensor
    marks: Marks

    @property
    def bits(self) -> np.ndarray | None:
        """None unless some are marked."""
        if self.marks.bits is None or not self.tensor.numel():
            return None
        bits = _view(self.marks.bits, self.tensor)
        return bits if bits.max() else None

    @property
    def origins(self) -> np.ndarray:
        """For each byte, or one for all. Those without marks are UNREAD."""
        if self.marks.origins is None or self.marks.bits is None:
            return np.array(UNREAD, np.uint16)
        return _view(self.marks.origins, self.tensor) * (_view(self.marks.bits, self.tensor) != 0)

    def set(self, bits: np.ndarray, origins: np.ndarray | int) -> None:
        nbytes = self.tensor.untyped_storage().nbytes()
        if self.marks.bits is None:
            self.marks.bits = np.zeros(nbytes, np.uint8)
        _view(self.marks.bits, self.tensor)[...] = bits
        if self.marks.origins is not None or np.any(origins):
            _view(self.marks.arrays(nbytes)[1], self.tensor)[...] = origins

    def clear(self) -> None:
        if self.marks.bits is not None and self.tensor.numel():
            (bits := _view(self.marks.bits, self.tensor))[...] = 0
            if 16 * bits.size >= len(self.marks.bits):  # Filling it row by row must not search all of it each time.
                self.marks.drop_if_written()

    def filled(self, fill: int) -> torch.Tensor:
        """A copy of the storage with this byte in its marked bits, viewed as the tensor is."""
        tensor, bits = self.tensor, self.marks.bits
        data = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8)
        if len(data):
            old, fill = bytes_of(tensor.untyped_storage()), fill & 1 if tensor.dtype == torch.bool else fill
            data.numpy()[:] = old if bits is None else old & ~bits | bits & fill
        copy = torch.empty(0, dtype=tensor.dtype)
        return copy.set_(data.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
