"""The errors that users are meant to see. Both are exit status 2."""

import difflib
from collections.abc import Iterable, Iterator


class RooflabError(ValueError):
    """Bad input, or work that cannot run here. The message names the cause and the way out, in one line."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class MachineError(RooflabError):
    """A fault of the machine, such as a full disk or a missing tool. It is never a finding, and is never stored."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, what caused it, and so on. Triton wraps what its cache raises, and torch.compile has its own field."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        context = None if error.__suppress_context__ else error.__context__
        error = getattr(error, "inner_exception", None) or error.__cause__ or context


def is_out_of_host_memory(error: BaseException) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


def machine_error(error: BaseException, unless: Iterable[int] = (), folder: str = "") -> MachineError | None:
    """`error` as a fault of the machine, if it or one of its causes is one, with no errno among `unless`.

    A write that fails names no file, so the message then names the `folder` that was being written to.
    """
    for cause in causes(error):
        if isinstance(cause, MachineError):
            return cause
        if is_out_of_host_memory(cause):
            return MachineError("this machine ran out of memory")
        if isinstance(cause, OSError) and cause.errno not in (None, *unless):
            return MachineError(": ".join(map(str, filter(None, [cause.strerror, cause.filename or folder]))))
    return None


def unknown(kind: str, name: object, known: Iterable[str]) -> RooflabError:
    """The error for a name that is not one of `known`: it offers the nearest, or else all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=3)
    hint = f"did you mean {' or '.join(nearest)}?" if nearest else f"choose from {', '.join(names)}"
    return RooflabError(f"unknown {kind} {name!r}; {hint}")
