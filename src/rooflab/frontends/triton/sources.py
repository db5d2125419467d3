"""From the file names in Triton's debug information to the user's source lines."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rooflab.isa.places import Place, unescape

_TRITON_LIBRARY = re.compile(r"[\\/]triton[\\/](language|experimental)[\\/]|[\\/]_inductor[\\/]runtime[\\/]")


class CopiedFunction(NamedTuple):
    """A function of the user's in a generated file: the line of its `def` there, its length, and its own place."""

    line: int
    lines: int
    original: Place


@dataclass(frozen=True)
class Generated:
    """For a kernel that torch.compile wrote to `file`: the model's lines and operators that it computes."""

    file: str
    lines: tuple[Place, ...]
    operators: tuple[str, ...]
    copies: tuple[CopiedFunction, ...] = ()

    def original(self, place: Place) -> Place:
        """The user's line that this one is a copy of, if it is one."""
        for copy in self.copies if place.file == self.file else ():
            if 0 <= place.line - copy.line < copy.lines:
                return Place(copy.original.file, copy.original.line + place.line - copy.line)
        return place


@dataclass(frozen=True)
class Sources:
    """Triton's cache ignores file names, so a kernel now in `file` may have been compiled from `compiled_from`."""

    file: str
    compiled_from: str
    generated: Generated | None = None

    @classmethod
    def of(cls, file: str, ttir: str, generated: Generated | None = None) -> "Sources":
        file = generated.file if generated else file
        function = re.search(r"^  \} loc\((#loc\d*)\)", ttir, re.MULTILINE)
        named = function and re.search(rf'^{function[1]} = loc\("(.*)":\d+:\d+\)', ttir, re.MULTILINE)
        return cls(file, unescape(named[1]) if named else file, generated)

    def innermost(self, frames: Iterable[Place]) -> Place | None:
        """The first of these inlined frames that is the user's, under the name that its file has now."""
        for file, line in frames:
            if file == os.path.basename(self.compiled_from):  # The assembly's comments leave the folder out.
                file = self.compiled_from
            if not line or _TRITON_LIBRARY.search(file) or (file != self.compiled_from and not os.path.dirname(file)):
                continue
            if os.path.normpath(file) == os.path.normpath(self.compiled_from):
                return self.generated.original(Place(self.file, line)) if self.generated else Place(self.file, line)
            if self.file != self.compiled_from and os.path.splitdrive(file)[0] == os.path.splitdrive(self.file)[0]:
                beside = os.path.relpath(file, os.path.dirname(self.compiled_from) or ".")
                moved = os.path.normpath(os.path.join(os.path.dirname(self.file), beside))
                file = moved if os.path.exists(moved) else file
            return Place(file, line)
        return None
