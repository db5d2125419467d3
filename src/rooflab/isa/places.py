"""From the file names in Triton's debug information to the user's source lines."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
_TRITON_LIBRARY = re.compile(r"[\\/]triton[\\/](language|experimental)[\\/]")


class Place(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True)
class Sources:
    """Triton's cache ignores file names, so a kernel now in `file` may have been compiled from `compiled_from`."""

    file: str
    compiled_from: str

    @classmethod
    def of(cls, file: str, ttir: str) -> "Sources":
        function = re.search(r"^  \} loc\((#loc\d*)\)", ttir, re.MULTILINE)
        named = function and re.search(rf'^{function[1]} = loc\("(.*)":\d+:\d+\)', ttir, re.MULTILINE)
        return cls(file, unescape(named[1]) if named else file)

    def innermost(self, frames: Iterable[Place]) -> Place | None:
        """The first of these inlined frames that is the user's, under the name that its file has now."""
        for file, line in frames:
            if not line or _TRITON_LIBRARY.search(file):
                continue
            if os.path.normpath(file) == os.path.normpath(self.compiled_from):
                return Place(self.file, line)
            if self.file != self.compiled_from and os.path.splitdrive(file)[0] == os.path.splitdrive(self.file)[0]:
                beside = os.path.relpath(file, os.path.dirname(self.compiled_from) or ".")
                moved = os.path.normpath(os.path.join(os.path.dirname(self.file), beside))
                file = moved if os.path.exists(moved) else file
            return Place(file, line)
        return None


def unescape(name: str, octal: bool = False) -> str:
    """A file name from a quoted string: MLIR escapes bytes in hex, assemblers in octal."""

    def byte(match: re.Match[bytes]) -> bytes:
        return match[2] or bytes([int(match[1], 8 if octal else 16)])

    pattern = rb"\\(?:([0-7]{3})|(.))" if octal else rb"\\(?:([0-9A-F]{2})|(.))"
    return re.sub(pattern, byte, name.encode()).decode(errors="replace")


def is_cell(file: str) -> bool:
    return Path(file).parent.name.startswith("ipykernel_")


def display_path(file: str) -> str:
    """A path as reports show it: from rooflab's or the working folder if it lies there, and a notebook's as `cell`."""
    path = Path(file)
    if is_cell(file):
        return "cell"
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE.parent).as_posix()
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else file
