"""Serves the HIP calls of this very process: those of a torch script's own C++ kernels.

They share the script's memory and streams, and their work runs at once.
"""

import atexit
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.memory import SLOT_BITS, Allocation, Memory
from rooflab.frontends.hip.api import ErrorCode, Lacking
from rooflab.frontends.hip.buffers import Buffer, Buffers, SharedFile
from rooflab.frontends.hip.host import HipCall, Host, Order
from rooflab.frontends.hip.queues import HipStream, WorkQueues
from rooflab.frontends.hip.runtime import Ended, Runtime, Session
from rooflab.frontends.hip.server import finish, serve
from rooflab.frontends.streams import MemoryUse, Streams, StreamState

_WORD, _WORDS = ctypes.c_uint64, 16
Answer = Callable[[str, list[int]], int]
_MAP_NORESERVE, _MAP_FIXED_NOREPLACE = 0x4000, 0x100000


class _ThisProcess(Host):
    def __init__(self, file: SharedFile) -> None:
        self.pid, self._file, self._libc = os.getpid(), file, ctypes.CDLL(None)
        self._memory = os.open("/proc/self/mem", os.O_RDWR)
        weakref.finalize(self, os.close, self._memory)

    def carry_out(self, order: Order, *words: int) -> bool:
        address, size, *rest = map(_WORD, words)
        if order == Order.UNMAP:
            return not self._libc.munmap(address, size)
        if order != Order.MAP:
            raise Lacking("a host function on a stream, in a torch extension,")
        self._libc.mmap.restype = _WORD
        with open(self._file.path, "r+b") as file:
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED_NOREPLACE
            return self._libc.mmap(address, size, access, flags, file.fileno(), *rest) == address.value


def map_zeros(address: int, size: int) -> Callable[[], object] | None:
    """Gives this process memory at that address, and the function that takes it back. None if the address is in use."""
    libc, flags = ctypes.CDLL(None), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED_NOREPLACE
    libc.mmap.restype = _WORD
    mapped = libc.mmap(_WORD(address), _WORD(size), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, _WORD(0))
    return functools.partial(libc.munmap, _WORD(address), _WORD(size)) if mapped == address else None


class _HostCopy(NamedTuple):
    """The bytes of a pinned tensor, as C++ sees them: at their real addresses."""

    addresses: range
    on_device: int


class TensorBuffers(Buffers):
    """Every allocation of the script's `memory` is a buffer too. `views` has the tensors in each, by their address."""

    def __init__(self, buffers: Buffers, memory: Memory) -> None:
        vars(self).update(vars(buffers), memory=memory)
        self._seen: weakref.WeakKeyDictionary[Any, _HostCopy] = weakref.WeakKeyDictionary()
        self.views: weakref.WeakKeyDictionary[Allocation, dict[int, Pointer]] = weakref.WeakKeyDictionary()

    def with_view(self, pointer: Pointer) -> Pointer:
        view = self.views.get(self.memory.slots[pointer.address >> SLOT_BITS], {}).get(pointer.address)
        return view._replace(name=pointer.name, argument_offset=pointer.argument_offset) if view else pointer

    def expose(self, storage: Any, on_device: int) -> None:
        self._seen[storage] = _HostCopy(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()), on_device)

    def at(self, address: int) -> Buffer | None:
        allocation = self.memory.slots.get(address >> SLOT_BITS)
        is_inside = allocation and 0 <= address - allocation.address <= allocation.nbytes
        return super().at(address) or (Buffer(allocation, "device") if allocation and is_inside else None)

    def on_device(self, address: int) -> int:
        """A pointer just past a tensor's end is that tensor's, unless another starts there."""
        for at in (address, address - 1):
            if copy := next((each for each in self._seen.values() if at in each.addresses), None):
                return copy.on_device + address - copy.addresses.start
        return super().on_device(address)


class _ByStorage(Streams):
    """The script's streams, which know a tensor's memory by its storage."""

    def __init__(self, streams: Streams, owner: Callable[[Allocation], Any]) -> None:
        self._inner, self._owner = streams, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def run(self, uses: list[tuple[Any, MemoryUse]]) -> None:
        self._inner.run([(self._owner(allocation), use) for allocation, use in uses])


class LocalRuntime(Runtime):
    """One for each run. A library registers its kernels once, as it loads, so later runs get those calls again.

    `owner` gives the storage of a tensor's allocation.
    """

    _registrations: list[tuple[str, list[int]]] = []  # noqa: RUF012

    def __init__(self, session: Session, memory: Memory, streams: Streams, owner: Callable[[Allocation], Any]) -> None:
        super().__init__(session, _ThisProcess(file := SharedFile()), file)
        self.buffers: TensorBuffers = TensorBuffers(self.buffers, memory)
        self.streams, self.queues, self._torchs = _ByStorage(streams, owner), WorkQueues(streams), streams
        self.marks = type(self.marks)(memory.origins, self.tell)
        self._modules, self._streams = dict[int, int](), {streams.default: 0}
        for name, words in self._registrations:
            self._register(name, words)

    def stream_handle(self, state: StreamState) -> int:
        """For one of torch's streams."""
        if state not in self._streams:
            self.queues.all.append(stream := HipStream(state, is_blocking=False))
            self._streams[state] = self.handle_for(stream)
        return self._streams[state]

    def _register(self, name: str, words: list[int]) -> int:
        """A library's handle for its code is the code's own address, which is the same in every run."""
        if name == "__hipRegisterFatBinary":
            self._modules[words[0]] = serve(self, HipCall(name, 0, words))
            return words[0]
        return serve(self, HipCall(name, 0, [self._modules[words[0]], *words[1:]]))

    def answer(self, name: str, words: list[int]) -> int:
        if name.startswith("__hipRegister"):
            self._registrations.append((name, words))
            return self._register(name, words)
        current = self._torchs.current
        try:
            result = serve(self, HipCall(name, 0, words))
            finish(self)
        except Ended:  # The account already says why.
            result = self.thread.last_error = ErrorCode.LaunchFailure
        finally:
            self._torchs.current = current
        return result


class _Library:
    """The stand-in, loaded into this process. It calls `answer`."""

    def __init__(self, path: Path) -> None:
        self.answer: Answer | None = None
        self.handle = ctypes.CDLL(str(path))
        self._callback = ctypes.CFUNCTYPE(_WORD, ctypes.c_char_p, ctypes.POINTER(_WORD))(self._call)
        self.handle.rooflab_serve_here(self._callback)
        atexit.register(self.handle.rooflab_serve_here, None)  # A library unregisters its code after Python has ended.

    def _call(self, name: bytes, words: Any) -> int:
        return self.answer(name.decode(), words[:_WORDS]) % 2**64 if self.answer else ErrorCode.InvalidDevice


loaded_stand_in = functools.cache(_Library)
