"""Lends this process's terminal to the process that runs the user's code, so that `input()` and debuggers work."""

import cmd
import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def lent_terminal() -> Iterator[tuple[int, ...]]:
    """Copies of the descriptors of standard input and standard error. None if Python has replaced either stream.

    A notebook does that. What the child prints must then be passed on line by line.
    """
    with contextlib.ExitStack() as undo:
        lent: list[int] = []
        if os.name == "posix" and sys.stdin and (sys.stdin, sys.stderr) == (sys.__stdin__, sys.__stderr__):
            with contextlib.suppress(OSError):  # One is closed.
                for number in (0, 2):
                    lent.append(os.dup(number))
                    undo.callback(os.close, lent[-1])
        yield tuple(lent) if len(lent) == 2 else ()


def take_terminal(lent: tuple[int, ...], on_prompt: Callable[[], None]) -> None:
    """For the rest of this process's life. `on_prompt` is called before a debugger waits for commands."""
    if not lent:
        return
    faulthandler.enable(os.dup(2), all_threads=False)  # The parent reads the line of a crash from there.
    for number, descriptor in enumerate((lent[0], lent[1], lent[1])):
        os.dup2(descriptor, number)
    loop = cmd.Cmd.cmdloop

    def prompt(*args: Any, **kwargs: Any) -> None:
        on_prompt()
        loop(*args, **kwargs)

    cmd.Cmd.cmdloop = prompt  # type: ignore[method-assign]
