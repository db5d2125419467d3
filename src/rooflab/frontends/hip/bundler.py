"""A script that stands for clang-offload-bundler, as far as clang needs it to put code objects into a program."""

import struct
import sys
from pathlib import Path

_MAGIC, _ALIGNMENT = b"__CLANG_OFFLOAD_BUNDLE__", 4096


def bundle(parts: dict[str, bytes]) -> bytes:
    """`parts` has the code of each target. After the magic come their number, a table of them, and their bytes."""
    table, body = _MAGIC + struct.pack("<Q", len(parts)), b""
    start = len(table) + sum(24 + len(target) for target in parts)
    for target, code in parts.items():
        body += bytes(-(start + len(body)) % _ALIGNMENT)
        table += struct.pack("<3Q", start + len(body), len(code), len(target)) + target.encode()
        body += code
    return table + body


def main(arguments: list[str]) -> None:
    options = [each.lstrip("-").partition("=")[::2] for each in arguments]
    given, inputs = dict(options), [Path(value).read_bytes() for name, value in options if name == "input"]
    if "unbundle" in given or given.get("type") != "o":
        sys.exit("error: -fgpu-rdc needs LLVM's own clang-offload-bundler; install clang 20 or later, with its tools")
    Path(given["output"]).write_bytes(bundle(dict(zip(given["targets"].split(","), inputs, strict=True))))


if __name__ == "__main__":
    main(sys.argv[1:])
