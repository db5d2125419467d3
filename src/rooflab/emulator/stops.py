"""Why a launch may end before all its waves have."""

from dataclasses import dataclass


class Stopped(Exception):
    """The launch cannot go on. An observer that raises this has recorded its own reason."""


class Unsupported(Exception):
    """The emulator does not know what this instruction does."""


@dataclass
class UnknownInstruction(Stopped):
    index: int
    reason: str


@dataclass
class Trapped(Stopped):
    """A wave of the workgroup `ordinal` has trapped, or has sent the host the `text` of a failed assertion."""

    index: int
    ordinal: int
    text: str = ""


@dataclass
class Stuck(Stopped):
    """No running wave can change anything any more. One of the workgroup `ordinal` spins at `index`."""

    index: int
    ordinal: int
    not_started: int
