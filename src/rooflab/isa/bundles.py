"""Takes a code object out of a clang offload bundle, which has one for each target and may be compressed."""

import re
import struct
import zlib
from collections.abc import Callable

import zstandard

from rooflab.errors import RooflabError

LIMIT_BYTES = 2**30
# By the low byte of the ELF header's flags.
TARGETS = {
    0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950", 0x41: "gfx1100", 0x46: "gfx1101", 0x47: "gfx1102", 0x44: "gfx1103",
    0x43: "gfx1150", 0x4A: "gfx1151", 0x48: "gfx1200", 0x4E: "gfx1201",
}  # fmt: skip
_BUNDLE, _COMPRESSED, _ELF = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB", b"\x7fELF"
# By the version of a compressed bundle: its header, whose last field before the hash is the size when decompressed.
_HEADERS = {1: struct.Struct("<4xHHI8x"), 2: struct.Struct("<4xHHII8x"), 3: struct.Struct("<4xHHQQ8x")}

ReadBytes = Callable[[int, int], bytes]
"""Gives at most this many bytes from an offset. A program tells HIP where its code starts, and not how long it is."""


class NoCodeForTarget(RooflabError):
    """The code is for other GPUs than the one that was asked for."""


def reader_of(data: bytes) -> ReadBytes:
    return lambda offset, size: data[offset : offset + size]


def is_code_object(read: ReadBytes) -> bool:
    """Whether it is an ELF file for an AMD GPU."""
    return read(0, 4) == _ELF and read(18, 2) == struct.pack("<H", 224)


def targets_in(read: ReadBytes) -> list[str]:
    return list(_entries(read)[1])


def unbundled(read: ReadBytes, arch: str | None) -> bytes:
    """The code object for `arch`, which is needed if there are several."""
    read, entries = _entries(read)
    if arch in entries or (arch is None and len(entries) == 1):
        return read(*entries[arch or next(iter(entries))])
    has = f"the {'code object' if read(0, 4) == _ELF else 'bundle'} has code for {', '.join(entries) or 'no AMD GPU'}"
    raise NoCodeForTarget(has + (f", and none for {arch}" if arch else "; choose a target"))


def _entries(read: ReadBytes) -> tuple[ReadBytes, dict[str, tuple[int, int]]]:
    """The offset and size of each target's code object, and what those are within."""
    try:
        read = reader_of(_decompressed(read)) if read(0, 4) == _COMPRESSED else read
        return read, _in_bundle(read) if read(0, len(_BUNDLE)) == _BUNDLE else _alone(read)
    except (struct.error, zlib.error, zstandard.ZstdError, LookupError, OverflowError, UnicodeError) as error:
        raise RooflabError(f"the code object is damaged or cut short ({type(error).__name__}: {error})") from error


def _alone(read: ReadBytes) -> dict[str, tuple[int, int]]:
    """The table of its sections is the last part of an ELF file."""
    if not is_code_object(read):
        raise RooflabError("this is neither an AMD code object nor an offload bundle")
    table, flags, size, count = struct.unpack("<QI6xHH", read(40, 22))
    if flags & 0xFF not in TARGETS:
        raise RooflabError(f"the code object is for none of {', '.join(TARGETS.values())}")
    return {TARGETS[flags & 0xFF]: (0, min(LIMIT_BYTES, table + size * count))}


def _in_bundle(read: ReadBytes) -> dict[str, tuple[int, int]]:
    entries, at = dict[str, tuple[int, int]](), len(_BUNDLE) + 8
    for _ in range(*struct.unpack("<Q", read(len(_BUNDLE), 8))):
        offset, size, length = struct.unpack("<3Q", read(at, 24))
        target = re.search(r"-(gfx\w+)(:.*)?$", read(at + 24, min(length, 256)).decode())
        # Where a target is there twice, take the code for cards that run with XNACK off, as they do by default.
        if target and size and (target[1] not in entries or "xnack+" not in target[0]):
            entries[target[1]] = offset, min(LIMIT_BYTES, size)
        at += 24 + length
    return entries


def _decompressed(read: ReadBytes) -> bytes:
    header = _HEADERS[struct.unpack("<H", read(4, 2))[0]]
    _, method, *_, size = header.unpack(read(0, header.size))
    if size > LIMIT_BYTES:
        raise RooflabError(f"the bundle holds {size / 2**30:.1f} GiB, and the limit is {LIMIT_BYTES / 2**30:g} GiB")
    packed = read(header.size, size + size // 64 + 1024)  # Compressing never adds more than that.
    if method == 0:
        return zlib.decompressobj().decompress(packed, size)
    return zstandard.ZstdDecompressor().stream_reader(packed).read(size)
