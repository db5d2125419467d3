"""What a run is asked to explain, besides a failure."""

import re
from dataclasses import dataclass
from pathlib import Path

from rooflab.errors import RooflabError


@dataclass(frozen=True)
class Questions:
    """`who_wrote` has the name of a kernel's parameter and an index, for each element that the user has asked about.

    `samples` is the folder in which runs on several GPUs leave their results. A run that `spoils` changes all that its
    launches store, to learn whether the code's own check notices. It explains nothing.
    """

    who_wrote: tuple[tuple[str, tuple[int, ...]], ...] = ()
    samples: Path | None = None
    spoils: bool = False


def element_named(text: str) -> tuple[str, tuple[int, ...]]:
    if not (found := re.fullmatch(r"\s*([^\[\]]+?)\s*\[\s*(\d+(?:\s*,\s*\d+)*)\s*\]\s*", text)):
        raise RooflabError(f"--who-wrote takes a kernel's parameter and an index, such as `out[3, 17]`, not {text!r}")
    return found[1], tuple(int(each) for each in found[2].split(","))
