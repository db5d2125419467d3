"""Starting a program so that nothing of it is left running, however this process ends."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# Set for the processes that users' code starts while a GPU stands in, and empty for rooflab's own.
PARENT_VARIABLE = "ROOFLAB_PARENT"


def python_command(module: str, function: str, before: str = "pass") -> list[str]:
    """The command that calls `module.function()`. The working folder, where a user's `queue.py` or `triton.py` may
    lie, is left off its path."""
    search = [folder for folder in sys.path if os.path.abspath(folder) != os.getcwd()] + [os.path.dirname(PACKAGE)]
    code = f"import sys; sys.path[:] = {search!a}; {before}; from {module} import {function}; {function}()"
    return [sys.executable, "-u", "-c", code]


def kill_tree(pid: int) -> None:
    """Kill a process and all that it started."""
    family = []
    with contextlib.suppress(psutil.Error):
        family = [*(root := psutil.Process(pid)).children(recursive=True), root]
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    if hasattr(os, "killpg"):  # Those whose own parent has ended are no longer in the tree.
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def _guard() -> None:
    kill_tree(int(sys.argv[1]))
    for folder in sys.argv[2:]:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def guarded(command: Sequence[str], scratch: Sequence[str] = (), **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    """Start a program, with `Popen`'s options. It and all that it starts end with the block, or with this process.

    A process that is killed cannot tidy up, and a child that is stuck in C code cannot notice. So a third process
    waits for its input to close. Neither is in our process group, so a closed terminal cannot end the guard first.
    The folders in `scratch` are removed too.
    """
    options["env"] = {**options.get("env", os.environ), PARENT_VARIABLE: ""}
    process = subprocess.Popen(command, start_new_session=True, **options)
    with contextlib.ExitStack() as undo:
        watch = [*python_command(__name__, "_guard", before="sys.stdin.read()"), str(process.pid), *scratch]
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            guard = subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True, env=options["env"], **silent)
            undo.enter_context(guard)
            undo.callback(guard.kill)
            yield process
        finally:
            kill_tree(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver outlives a kill.
                process.wait(2)
            for folder in scratch:  # While the guard lives, since this thread may end with its process at any moment.
                shutil.rmtree(folder, ignore_errors=True)
