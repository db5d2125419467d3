"""Answers what an extension's C++ code asks about tensors, through torch's changed headers.

A tensor on the GPU has its emulated address there. The host has no memory at that address, so it faults if it uses it.
"""

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.memory import SLOT_BITS
from rooflab.frontends.hip.in_process import TensorBuffers, map_zeros
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.sides import storage_of
from rooflab.frontends.torch.tensors import GpuTensors
from rooflab.isa.places import Place
from rooflab.user_code import calling_line, calling_place
from rooflab.verdict import Entry


class _View(NamedTuple):
    """A tensor whose pointer was taken by the call at `place`, after that many `launches`."""

    pointer: Pointer
    tensor: weakref.ref
    place: Place
    launches: int


@functools.cache
def _python_tensor() -> Callable[[int], torch.Tensor]:
    """torch's function that gives the Python object for a C++ tensor."""
    wrap = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_python.so"))[
        "_Z16THPVariable_WrapRKN2at10TensorBaseE"
    ]
    wrap.restype, wrap.argtypes = ctypes.py_object, [ctypes.c_void_p]
    return wrap


class CppTensors:
    """Closing `mappings` takes back the memory that lets the host go on after a fault."""

    QUESTIONS = ("tensor_address", "is_on_gpu", "on_gpu", "on_host", "unwritten", "from_blob", "host_access")

    def __init__(self, stand_in: StandIn, tensors: GpuTensors, memory: TensorMemory, buffers: TensorBuffers) -> None:
        self._stand_in, self._tensors, self._memory, self._buffers = stand_in, tensors, memory, buffers
        self._views: weakref.WeakKeyDictionary[object, list[_View]] = weakref.WeakKeyDictionary()
        self.mappings = contextlib.ExitStack()

    def answer(self, question: str, about: int) -> int:
        """`about` is the address of a C++ tensor, or for `host_access` the one that faulted."""
        if question == "host_access":
            return self._host_access(about)
        tensor, sides = _python_tensor()(about), self._tensors.sides
        if question == "is_on_gpu":
            return sides.on_gpu(tensor)
        if question == "tensor_address":
            return self._pointer(tensor)
        if (storage := storage_of(tensor)) is None:
            return 0
        if question == "from_blob":
            self._from_blob(tensor)
        elif question != "unwritten":
            sides.mark_storage(storage, "gpu" if question == "on_gpu" else "host")
        elif sides.on_gpu(tensor):
            self._tensors.leave_unwritten(tensor)
        return 0

    def _pointer(self, tensor: torch.Tensor) -> int:
        """What `data_ptr()` gives. Both sides may use pinned memory, so a launch translates that address."""
        sides, storage = self._tensors.sides, tensor.untyped_storage()
        if sides.on_gpu(tensor):
            with contextlib.suppress(RuntimeError):  # No exception can pass through C, and the entry stands.
                self._tensors.overwritten.use([tensor])
            return self.note_view(tensor)
        self._tensors.exported(storage)
        if sides.is_pinned(tensor) and (address := self._memory.address(tensor)):
            self._buffers.expose(storage, address - int(tensor.storage_offset()) * tensor.itemsize)
        return tensor.data_ptr()

    def note_view(self, tensor: torch.Tensor) -> int:
        """Gives the tensor's address. A kernel that is given that address should keep to the tensor's elements.

        One call may use a pointer for several launches. Of its views that start at one address, the largest counts.
        """
        address, place, launches = self._memory.address(tensor), calling_line(), self._stand_in.launches
        if address and tensor.numel():
            allocation = self._memory.allocation(tensor.untyped_storage())
            pointer = Pointer("", address, tensor.itemsize, tuple(tensor.shape), tensor.stride())
            views = self._views[allocation] = [
                each
                for each in self._views.get(allocation, ())
                if each.place == place and (each.launches == launches or each.tensor() is not None)
                if each.pointer != pointer
            ]
            views.append(_View(pointer, weakref.ref(tensor), place, launches))
            by_size = sorted((each.pointer for each in views), key=lambda each: each.span or 0)
            self._buffers.views[allocation] = {each.address: each for each in by_size}
        return address

    def _from_blob(self, tensor: torch.Tensor) -> None:
        """One that is made from a GPU tensor's pointer becomes a view of that tensor."""
        if not (allocation := self._memory.memory.slots.get(tensor.data_ptr() >> SLOT_BITS)):
            if not tensor.is_meta:
                self._tensors.sides.mark_storage(tensor.untyped_storage(), "host")
        elif (storage := self._memory.owner(allocation)) is not allocation:
            offset = (tensor.data_ptr() - allocation.address) // tensor.itemsize
            tensor.set_(storage, offset, tensor.shape, tensor.stride())
        else:
            what = "`from_blob` of memory that an extension allocated with HIP is not emulated"
            self._stand_in.tell(Entry("operator", "unchecked", what, "allocate it with `torch::empty`"))
            zeros = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device=tensor.device)
            tensor.set_(zeros.untyped_storage(), 0, tensor.shape, tensor.stride())

    def _host_access(self, address: int) -> bool:
        """Whether the address is the GPU's. The host then gets a copy of that memory, so that the run goes on."""
        if not (buffer := self._buffers.at(address)):
            return False
        allocation = buffer.allocation
        if not (mapping := map_zeros(allocation.address, allocation.nbytes + mmap.PAGESIZE)):
            return False
        self.mappings.callback(mapping)
        self._stand_in.forgetters.append(self.mappings.close)
        if allocation.data is not None:
            ctypes.memmove(allocation.address, allocation.data.ctypes.data, allocation.nbytes)
        what = (
            f"the host code that {calling_place()} calls uses byte {address - allocation.address:,} "
            f"of {allocation.nbytes:,} bytes of the GPU's memory, which crashes on a card"
        )
        remedy = "copy the tensor with `.cpu()` first, or use that pointer only in a kernel"
        self._stand_in.tell(Entry("operator", "named" if self._stand_in.expects_failure else "failed", what, remedy))
        return True
