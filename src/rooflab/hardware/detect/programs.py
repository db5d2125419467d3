"""Running the vendors' tools, which may be missing, print nothing, or hang on a GPU in a bad state."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from rooflab.errors import RooflabError
from rooflab.files import MIB, decode
from rooflab.hardware.detect.sighting import LIMIT_MIB

WSL_FOLDER = "/usr/lib/wsl/lib"
# The file that tells rooflab's own stand-in for a ROCm folder from a real one.
STAND_IN_MARK = ".info/rooflab"


def is_stand_in(root: str) -> bool:
    return os.path.exists(os.path.join(root, STAND_IN_MARK))


def locate(name: str) -> str | None:
    """A program on PATH, or where ROCm, the HIP SDK and WSL install theirs without putting them on it."""
    roots = [os.environ.get("ROCM_PATH", "/opt/rocm"), os.environ.get("HIP_PATH")]
    folders = [*os.get_exec_path(), *(os.path.join(root, "bin") for root in roots if root), WSL_FOLDER]
    path = os.pathsep.join(each for each in folders if not is_stand_in(os.path.join(each, os.pardir)))
    return shutil.which(name, path=path) or shutil.which(name.lower(), path=path)


class Program(contextlib.ExitStack):
    """A tool that starts at once, so that several run side by side, and is stopped on leaving the block.

    It sees every device: each tool obeys other *_VISIBLE_DEVICES variables, so rooflab applies them itself.
    """

    def __init__(self, command: Sequence[str], timeout_s: float) -> None:
        super().__init__()
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        # A file, since a pipe stays open for as long as any child of a hung tool lives.
        self._output = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process, self._fault = None, "not installed"
        if program := locate(command[0]):
            from rooflab.process import guarded  # It loads psutil.

            environment = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": subprocess.STDOUT}
            try:
                self._process = self.enter_context(guarded([program, *command[1:]], env=environment, **streams))
            except OSError as error:
                self._fault = f"cannot be started: {error.strerror}"

    def text(self) -> str:
        """What it printed, whatever its exit status. The error says in a few words why there is nothing to read."""
        if self._process is None:
            raise RooflabError(self._fault)
        while True:
            ended = self._process.poll() is not None
            if os.fstat(self._output.fileno()).st_size > LIMIT_MIB * MIB:
                raise RooflabError(f"printed more than {LIMIT_MIB} MiB")
            if ended:
                break
            if time.monotonic() > self._deadline:
                raise RooflabError(f"gave no answer in {self._timeout_s:g} s")
            time.sleep(0.005)
        self._output.seek(0)
        text = decode(self._output.read(LIMIT_MIB * MIB))
        if not text.strip():
            raise RooflabError(f"printed nothing (exit status {self._process.returncode})")
        return text
