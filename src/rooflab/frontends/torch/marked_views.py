"""The marks of a tensor's own elements, among those of its storage."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from rooflab.emulator.marks import UNREAD, Marks
from rooflab.emulator.sparse import zeros
from rooflab.frontends.torch.addresses import bytes_of
from rooflab.frontends.torch.pools import POOL_BYTES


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
            self.marks.bits = zeros(nbytes, np.uint8)
        _view(self.marks.bits, self.tensor)[...] = bits
        if self.marks.origins is not None or np.any(origins):
            _view(self.marks.arrays(nbytes)[1], self.tensor)[...] = origins

    def clear(self) -> None:
        if self.marks.bits is not None and self.tensor.numel():
            (bits := _view(self.marks.bits, self.tensor))[...] = 0
            if 16 * bits.size >= len(self.marks.bits):  # Filling it row by row must not search all of it each time.
                self.marks.drop_if_written()

    def filled(self, fill: int) -> torch.Tensor:
        """A copy with this byte in its marked bits. It has the tensor's strides, unless that is a part of a pool."""
        tensor, storage = self.tensor, self.tensor.untyped_storage()
        fill = fill & 1 if tensor.dtype == torch.bool else fill
        if storage.nbytes() >= POOL_BYTES and tensor.numel():
            copy, old, bits = torch.empty(tensor.shape, dtype=tensor.dtype), element_bytes(tensor), self.bits
            element_bytes(copy)[...] = old if bits is None else old & ~bits | bits & fill
            return copy
        data, bits = torch.empty(storage.nbytes(), dtype=torch.uint8), self.marks.bits
        if len(data):
            old = bytes_of(storage)
            data.numpy()[:] = old if bits is None else old & ~bits | bits & fill
        copy = torch.empty(0, dtype=tensor.dtype)
        return copy.set_(data.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def as_tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Writable views, shaped as the tensor: each element's marked bits, and the origin of its first byte."""
        tensor, size = self.tensor, self.tensor.element_size()
        bits, origins = self.marks.arrays(tensor.untyped_storage().nbytes())
        offset, strides = int(tensor.storage_offset()), tensor.stride()
        whole = torch.from_numpy(bits[: len(bits) // size * size].view(f"i{size}"))
        first = torch.from_numpy(origins.view(np.int16))
        in_bytes = [size * each for each in strides]
        return whole.as_strided(tensor.shape, strides, offset), first.as_strided(tensor.shape, in_bytes, size * offset)
