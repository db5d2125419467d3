"""Takes a code object out of a clang offload bundle, which has one for each target and may be compressed."""

import re
import struct
import zlib

import zstandard

from rooflab.errors import RooflabError

LIMIT_BYTES = 2**30
_BUNDLE, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
# By the version of a compressed bundle: its header, whose last field before the hash is the size when decompressed.
_HEADERS = {1: struct.Struct("<4xHHI8x"), 2: struct.Struct("<4xHHII8x"), 3: struct.Struct("<4xHHQQ8x")}


def unbundled(data: bytes, arch: str | None) -> bytes:
    """The code object for `arch`, which is needed if there are several. Anything but a bundle comes back as is."""
    if data.startswith(_COMPRESSED):
        data = _decompressed(data)
    if not data.startswith(_BUNDLE):
        return data
    entries, at = dict[str, bytes](), len(_BUNDLE) + 8
    for _ in range(*struct.unpack_from("<Q", data, len(_BUNDLE))):
        offset, size, length = struct.unpack_from("<3Q", data, at)
        target = re.search(r"-(gfx\w+)(:.*)?$", data[at + 24 : at + 24 + length].decode())
        # Where a target is there twice, take the code for cards that run with XNACK off, as they do by default.
        if target and size and (target[1] not in entries or "xnack+" not in target[0]):
            entries[target[1]] = data[offset : offset + size]
        at += 24 + length
    if arch in entries or (arch is None and len(entries) == 1):
        return entries[arch or next(iter(entries))]
    has = ", ".join(entries) or "no AMD GPU"
    raise RooflabError(f"the bundle has code for {has}" + (f", and none for {arch}" if arch else "; choose a target"))


def _decompressed(data: bytes) -> bytes:
    header = _HEADERS[struct.unpack_from("<H", data, 4)[0]]
    _, method, *_, size = header.unpack_from(data)
    if size > LIMIT_BYTES:
        raise RooflabError(f"the bundle holds {size / 2**30:.1f} GiB, and the limit is {LIMIT_BYTES / 2**30:g} GiB")
    if method == 0:
        return zlib.decompressobj().decompress(data[header.size :], size)
    return zstandard.ZstdDecompressor().stream_reader(data[header.size :]).read(size)
