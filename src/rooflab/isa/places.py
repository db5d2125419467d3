"""Source lines: which one an instruction counts to, and how reports show its path."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
# The headers of HIP, of clang and of the C++ library.
_HEADERS = re.compile(r"[\\/](include[\\/](hip|c\+\+)|lib[\\/]clang)[\\/]")
# How the name of the temporary folder begins in which HIP source that was given as text is compiled.
TEXT_FOLDER = "rooflab-text-"


class Place(NamedTuple):
    file: str
    line: int


Locate = Callable[[Iterable[Place]], Place | None]
"""Chooses an instruction's place from its inlined frames, the innermost first. With None it keeps the place before."""


def innermost(frames: Iterable[Place]) -> Place | None:
    """The first frame that has a line, and is not in a compiler's own headers."""
    return next((frame for frame in frames if frame.line and not _HEADERS.search(frame.file)), None)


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
    if path.parent.name.startswith(TEXT_FOLDER):
        return "text"
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE.parent).as_posix()
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else file
