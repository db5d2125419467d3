"""The memory that a program has allocated: on the device, pinned, or its own that it has registered."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.marks import Marks
from rooflab.emulator.memory import SLOT_BITS, Allocation, Memory
from rooflab.errors import RooflabError
from rooflab.frontends.hip.api import ErrorCode, HipError, Lacking, require
from rooflab.frontends.hip.host import Host, Order
from rooflab.process.memory import free_memory

BufferKind = Literal["device", "pinned", "managed", "registered", "image"]
# Linux puts a program's own memory above this, so that no pointer can be mistaken for the other kind.
_HOST_ADDRESSES = 0x5000_0000_0000
# A dry run knows the values of a buffer up to this size, from when the host fills it until a kernel writes it.
_KNOWN_BYTES = 2**20
# New memory has these bytes: NaN in every float type, and -1.
_POISON = 0xFF


class SharedFile:
    """The file whose parts are the programs' pinned and managed memory. It is sparse, and no part is used twice."""

    _BYTES = 2**40

    def __init__(self) -> None:
        self._file, self._used = os.memfd_create("pinned"), 0
        os.ftruncate(self._file, self._BYTES)
        self.path, self._mapped = f"/proc/{os.getpid()}/fd/{self._file}", list[mmap.mmap]()

    def take(self, size: int) -> tuple[int, np.ndarray]:
        """A part's offset, and its bytes."""
        self._mapped = self._mapped or [mmap.mmap(self._file, self._BYTES)]
        offset, self._used = self._used, self._used + _pages(size)
        return offset, np.frombuffer(self._mapped[0], np.uint8, size, offset)

    def give_back(self, offset: int, size: int) -> None:
        self._mapped[0].madvise(mmap.MADV_REMOVE, offset, _pages(size))


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


@dataclass(eq=False)
class Buffer:
    """`origin` is a shared buffer's offset in its file, or the host's address of a registered one.

    `shared` has the bytes that the program sees of a shared one, even where a dry run does not know them.
    """

    allocation: Allocation
    kind: BufferKind
    origin: int = 0
    shared: np.ndarray | None = None

    @property
    def address(self) -> int:
        return self.allocation.address

    @property
    def is_on_device(self) -> bool:
        return self.kind in ("device", "image")


class Span(NamedTuple):
    """Bytes that a call names. Without a `buffer` they are the host's pageable memory, and `start` is their address."""

    buffer: Buffer | None
    start: int
    size: int

    @property
    def within(self) -> slice:
        return slice(self.start, self.start + self.size)


class Buffers:
    """`capacity` is the card's memory. A `dry` run keeps the values of small buffers only."""

    def __init__(self, host: Host, file: SharedFile, capacity: int, dry: bool) -> None:
        self._host, self._file, self.capacity, self._dry = host, file, capacity, dry
        self.memory, self.used = Memory(_HOST_ADDRESSES), 0
        self._buffers: dict[Allocation, Buffer] = {}
        self.on_host: list[Buffer] = []

    @property
    def registered(self) -> list[Buffer]:
        return [each for each in self.on_host if each.kind == "registered"]

    def allocate(self, size: int, kind: BufferKind, origin: int = 0) -> Buffer:
        require(size <= self.capacity - self.used * (kind == "device"), ErrorCode.OutOfMemory)
        if size > _KNOWN_BYTES and not (self._dry and kind == "device") and size > free_memory() // 4:
            raise Lacking(f"an allocation of {size / 2**30:.1f} GiB, over a quarter of this machine's free memory,")
        try:
            buffer = Buffer(allocation := self.memory.allocate(size), kind, origin)
        except RooflabError as error:
            raise Lacking(f"another allocation ({error})") from None
        if kind in ("pinned", "managed"):
            buffer.origin, buffer.shared = self._file.take(size)
            if not self._host.carry_out(Order.MAP, buffer.address, _pages(size), buffer.origin):
                raise Lacking("pinned memory at an address that the program already uses")
            if not self._dry:
                buffer.shared[:] = _POISON
            allocation.data = None if self._dry and size > _KNOWN_BYTES else buffer.shared
        elif not self._dry:
            allocation.data = np.full(size, _POISON, np.uint8)
            allocation.marks = Marks.unwritten(size) if kind == "device" else Marks()
        self.used += size * (kind == "device")
        self.on_host += [buffer] * (not buffer.is_on_device)
        self._buffers[allocation] = buffer
        return buffer

    def free(self, buffer: Buffer) -> None:
        size = buffer.allocation.nbytes
        if buffer.shared is not None:
            self._host.carry_out(Order.UNMAP, buffer.address, _pages(size))
            self._file.give_back(buffer.origin, size)
        self.used -= size * (buffer.kind == "device")
        self.on_host = [each for each in self.on_host if each is not buffer]
        self.memory.free(buffer.allocation)
        del self._buffers[buffer.allocation]

    def at(self, address: int) -> Buffer | None:
        """The buffer that has this address, or ends at it."""
        allocation = self.memory.slots.get(address >> SLOT_BITS)
        return (
            self._buffers.get(allocation)
            if allocation and 0 <= address - allocation.address <= allocation.nbytes
            else None
        )

    def on_device(self, address: int) -> int:
        """The address at which kernels reach registered memory. Any other stays as it is."""
        holds = (each for each in self.registered if 0 <= address - each.origin < each.allocation.nbytes)
        return buffer.address + address - buffer.origin if (buffer := next(holds, None)) else address

    def with_view(self, pointer: Pointer) -> Pointer:
        """A program's pointer may reach all of its buffer. Only a tensor's has a shape."""
        return pointer

    def span(self, address: int, size: int) -> Span:
        require(address and not self.memory.was_freed(address))
        if buffer := self.at(address := self.on_device(address)):
            require(address + size <= buffer.address + buffer.allocation.nbytes)
            return Span(buffer, address - buffer.address, size)
        if address >> SLOT_BITS in self.memory.slots:
            raise HipError(ErrorCode.InvalidValue)
        return Span(None, address, size)

    def keeps(self, span: Span) -> bool:
        return not self._dry or span.size <= _KNOWN_BYTES

    def read(self, span: Span) -> np.ndarray | None:
        """None where a dry run does not know the values."""
        if span.buffer is None or span.buffer.kind == "registered":
            address = span.start + (span.buffer.origin if span.buffer else 0)
            return np.frombuffer(self._host.read(address, span.size), np.uint8) if self.keeps(span) else None
        data = span.buffer.allocation.data
        return None if data is None else data[span.within]

    def write(self, span: Span, data: np.ndarray | None) -> None:
        if span.buffer is None or span.buffer.kind == "registered":
            if data is not None:
                self._host.write(span.start + (span.buffer.origin if span.buffer else 0), np.ascontiguousarray(data))
            return
        allocation = span.buffer.allocation
        if data is None:
            allocation.data = None
        elif span.buffer.shared is not None:
            span.buffer.shared[span.within] = data
        elif allocation.data is not None:
            allocation.data[span.within] = data
        elif span.size == allocation.nbytes <= _KNOWN_BYTES:
            allocation.data = data.copy()

    @contextlib.contextmanager
    def registered_on_device(self) -> Iterator[None]:
        """A kernel works on a copy of the program's registered memory. The bytes that it changes are copied back."""

        def on_host(buffer: Buffer) -> np.ndarray:
            return np.frombuffer(self._host.read(buffer.origin, buffer.allocation.nbytes), np.uint8)

        before = {each: on_host(each) for each in self.registered if not self._dry}
        for each, data in before.items():
            each.allocation.data = data.copy()
        yield
        for each, data in before.items():
            assert each.allocation.data is not None
            if (changed := each.allocation.data != data).any():
                self._host.write(each.origin, np.where(changed, each.allocation.data, on_host(each)))
