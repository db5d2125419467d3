"""The one way to run a child process: stream its results, time it out, and leave nothing of it running."""

from rooflab.process.child import (
    NO_GPU,
    TIMEOUT_S,
    Child,
    Died,
    Job,
    check_timeout,
    in_child,
    in_children,
    share_cores,
    usable_cores,
)
from rooflab.process.copies import Copies
from rooflab.process.guard import PARENT_VARIABLE, guarded, python_command
from rooflab.process.serving import send, step

__all__ = [
    "NO_GPU", "PARENT_VARIABLE", "TIMEOUT_S", "Child", "Copies", "Died", "Job", "check_timeout", "guarded", "in_child",
    "in_children", "python_command", "send", "share_cores", "step", "usable_cores",
]  # fmt: skip
