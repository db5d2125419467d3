"""The runtime's end of ROCm's hostcall, through which a kernel prints, fails an assertion, and asks for memory."""

import re
import struct
from collections.abc import Callable

import numpy as np

from rooflab.emulator.memory import HOSTCALL

# The buffer starts with these words. Each packet has a header of three, and eight more for each of 64 lanes.
_FREE, _READY, _DOORBELL = 3, 4, 8
_PACKETS, _HEADERS = 1024, 16
_PAYLOADS = _HEADERS + 3 * _PACKETS
_BEGIN, _END = 1, 2
_MEMORY_SERVICE = 3
_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(ll|l|h*)([a-zA-Z%])")


class Hostcall:
    def __init__(self) -> None:
        self._words = words = np.zeros(_PAYLOADS + 512 * _PACKETS, np.uint64)
        self.data = words.view(np.uint8)
        # A link is a packet's index plus a multiple of their number, and 0 ends a list.
        places = [HOSTCALL + 8 * word for word in (_HEADERS, _PAYLOADS, _DOORBELL)]
        words[:6] = [*places, _PACKETS, 0, _PACKETS - 1]
        words[_HEADERS : _PAYLOADS - 3 : 3] = _PACKETS + np.arange(1, _PACKETS)
        self._messages: list[bytes] = []

    def serve(self, heap: Callable[[int, int], int]) -> list[tuple[bool, str]]:
        """Answers the packets that are ready. For each message that ends: whether it is an error, and its text.

        `heap` gets an address to free, or else a size to allocate.
        """
        words, ended = self._words, []
        link, words[_READY] = int(words[_READY]), 0
        while link:
            header, payload = _HEADERS + 3 * (link % _PACKETS), _PAYLOADS + 512 * (link % _PACKETS)
            link, lanes = int(words[header]), int(words[header + 1])
            for at in (payload + 8 * lane for lane in range(64) if lanes >> lane & 1):
                descriptor = int(words[at])
                if int(words[header + 2]) % 2**32 == _MEMORY_SERVICE:
                    words[at] = heap(descriptor, int(words[at + 1]))
                    continue
                if descriptor & _BEGIN:
                    words[at] = descriptor = descriptor & 0xFE | len(self._messages) << 8
                    self._messages.append(b"")
                self._messages[descriptor >> 8] += words[at + 1 : at + 1 + (descriptor >> 5 & 7)].tobytes()
                if descriptor & _END:
                    ended.append(_formatted(self._messages[descriptor >> 8]))
            words[header + 2] = 0
        return ended


def _formatted(message: bytes) -> tuple[bool, str]:
    """A message is its stream, printf's format and its arguments, each padded to eight bytes."""
    position = 8

    def string() -> str:
        nonlocal position
        text = message[position:].partition(b"\0")[0]
        position += len(text) // 8 * 8 + 8
        return text.decode(errors="replace")

    def convert(match: re.Match) -> str:
        nonlocal position
        flags, length, kind = match.groups()
        if kind in "%s":
            return "%" if kind == "%" else string()
        code = "d" if kind in "feEgGa" else "iq"["l" in length] if kind in "di" else "IQ"["l" in length or kind == "p"]
        (value,), position = struct.unpack_from(code, message.ljust(position + 8, b"\0"), position), position + 8
        return hex(value) if kind == "p" else value.hex() if kind == "a" else f"%{flags}{kind}" % value

    return bool(message[0] & 1), _CONVERSION.sub(convert, string())
