"""The program's process, as the server reaches it: its memory, and the orders that `stand_in.c` carries out."""

import enum
import os
import socket
import struct
from typing import Any, NamedTuple

from rooflab.frontends.hip.api import Lacking

_REQUEST, _REPLY = struct.Struct("96s17Q"), struct.Struct("5Q")
_PAGE, _MOST_AT_ONCE = 4096, 2**30


class Order(enum.IntEnum):
    RETURN, MAP, UNMAP, START_CALLING = range(4)


class HipCall(NamedTuple):
    name: str
    thread: int
    words: list[int]


class BadAddress(Exception):
    """A call was given memory that the process does not have. HIP itself would crash."""


class Host:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self._memory = os.open(f"/proc/{self.pid}/mem", os.O_RDWR)
        self._caller: list[int] = []  # the pipes to and from the thread that runs host functions

    def close(self) -> None:
        self.connection.close()
        for each in (self._memory, *self._caller):
            os.close(each)

    def next_call(self) -> HipCall | None:
        """None once the process has ended."""
        try:
            name, thread, *words = _REQUEST.unpack(self.connection.recv(_REQUEST.size))
        except (ConnectionError, struct.error):
            return None
        return HipCall(name.rstrip(b"\0").decode(), thread, words)

    def reply(self, order: Order, *words: int) -> None:
        self.connection.send(_REPLY.pack(order, *(each % 2**64 for each in (*words, 0, 0, 0, 0)[:4])))

    def carry_out(self, order: Order, *words: int) -> bool:
        """Whether it succeeded. The process must be waiting for a call to return."""
        return not self._answer_to(order, *words)[0]

    def _answer_to(self, order: Order, *words: int) -> list[int]:
        self.reply(order, *words)
        if (answer := self.next_call()) is None:
            raise BrokenPipeError
        return answer.words

    def start_calling(self) -> None:
        """Starts the thread for `call`. The process must be waiting for a call to return."""
        if not self._caller:
            failed, *pipes = self._answer_to(Order.START_CALLING)[:3]
            if failed:
                raise Lacking("a host function in a program that cannot start a thread")
            modes = os.O_WRONLY, os.O_RDONLY
            self._caller = [os.open(f"/proc/{self.pid}/fd/{n}", mode) for n, mode in zip(pipes, modes, strict=True)]

    def call(self, function: int, *arguments: int) -> None:
        """Runs a host function, and waits until it returns."""
        os.write(self._caller[0], struct.pack("4Q", function, *(*arguments, 0, 0)[:3]))
        refused = None
        while (name := os.read(self._caller[1], _REQUEST.size).partition(b"\0")[0].decode()) != "done":
            if not name:
                raise BrokenPipeError
            refused = name
        if refused:
            raise Lacking(f"{refused} inside a stream's callback")

    def read_some(self, address: int, size: int) -> bytes:
        """Fewer bytes than `size`, if the process's memory ends before."""
        try:
            parts = range(0, size, _MOST_AT_ONCE)
            return b"".join(os.pread(self._memory, min(size - at, _MOST_AT_ONCE), address + at) for at in parts)
        except (OSError, OverflowError):
            return b""

    def read(self, address: int, size: int) -> bytes:
        if len(data := self.read_some(address, size)) < size:
            raise BadAddress(f"read {size:,} bytes at {address:#x}")
        return data

    def write(self, address: int, data: Any) -> None:
        view = memoryview(data).cast("B")
        try:
            parts = range(0, len(view), _MOST_AT_ONCE)
            written = sum(os.pwrite(self._memory, view[at : at + _MOST_AT_ONCE], address + at) for at in parts)
        except (OSError, OverflowError):
            written = 0
        if written < len(view):
            raise BadAddress(f"write {len(view):,} bytes at {address:#x}")

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def word(self, address: int) -> int:
        return self.unpack("Q", address)[0]

    def text(self, address: int) -> str:
        found = b""
        while b"\0" not in found:
            found += self.read(at := address + len(found), _PAGE - at % _PAGE)
        return os.fsdecode(found.partition(b"\0")[0])
