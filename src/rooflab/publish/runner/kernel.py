"""Executing a notebook in a Jupyter kernel that is this very Python, whatever kernels the machine has."""

import contextlib
import functools
import json
import logging
import math
import os
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rooflab.files import write_atomic
from rooflab.store.result import read_json
from rooflab.store.runs import failure
from rooflab.store.stamp import path_remover

_ADDRESS = "rooflab-job:notebook.ipynb"
_LONGEST_SOCKET_FOLDER = 80  # A Unix socket's whole path has about 104 bytes.
# Python's collector takes a third of the time of importing torch. Not for work on a GPU, whose memory garbage holds.
RARE_GC = "import gc; gc.set_threshold(50_000, 20, 100)"


def kernel_variables(folder: Path, before: str = "pass") -> dict[str, str]:
    """Write a kernelspec under `folder`, and give the environment variables that put it first."""
    launcher = f"import sys; sys.path = [*filter(None, sys.path)]; {before}; from ipykernel import kernelapp as k"
    spec = {
        "argv": [sys.executable, "-c", f"{launcher}; k.launch_new_instance()", "-f", "{connection_file}"],
        "display_name": "Python 3",
        "language": "python",
    }
    write_atomic(folder / "kernels" / "python3" / "kernel.json", json.dumps(spec))
    variables = {
        "JUPYTER_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("JUPYTER_PATH")])),
        # Servers often set Agg, which would leave the notebook without its plots.
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        # So that `!rooflab` works in a cell, also where this environment was not activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "JPY_SESSION_NAME": "",  # Jupyter's server sets it for each notebook; ours may have been started from one.
    }
    if search := os.environ.get("PYTHONPATH"):  # The kernel may start in another folder.
        variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(part) for part in search.split(os.pathsep))
    return variables


class _Files:
    """papermill's reads and writes. Its own would cut the output short on a full disk, and keep local paths."""

    def __init__(self, source: Path, output: Path) -> None:
        self.source, self.output = source, output
        self.remove_paths = functools.cache(path_remover())  # Every save holds the earlier cells again.

    def pretty_path(self, address: str) -> str:
        return self.source.name

    def read(self, address: str) -> str:
        notebook = read_json(self.source)
        notebook["metadata"]["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook["metadata"].pop("rooflab", None)
        return json.dumps(notebook)

    def write(self, text: str, address: str) -> None:
        notebook = json.loads(text)
        for name in ("input_path", "output_path"):
            notebook["metadata"]["papermill"][name] = self.source.name
        for output in (output for cell in notebook["cells"] for output in cell.get("outputs", ())):
            self._clean(output, ("text", "traceback", "evalue"))
            self._clean(output.get("data", {}), ("text/plain", "text/html", "text/markdown"))
        write_atomic(self.output, json.dumps(notebook))

    def _clean(self, holder: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in holder.keys() & names:
            text = holder[name]
            holder[name] = self.remove_paths(text) if isinstance(text, str) else list(map(self.remove_paths, text))


def execute_notebook(
    source: Path,
    output: Path,
    parameters: Mapping[str, Any],
    folder: Path | None,
    scratch: str,
    timeout_s: float | None,
    is_chapter: bool,
) -> Iterator[str | None]:
    """A child's job: run `source` in `folder`, saving to `output` as it goes, and yield why it failed or None."""
    # jsonschema spends a second or more importing this optional grammar, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    import papermill
    from nbclient.exceptions import DeadKernelError
    from papermill.iorw import papermill_io
    from traitlets.config import Config

    def seconds_left(_cell: object) -> int | None:
        if timeout_s and time.monotonic() > start + timeout_s:
            raise TimeoutError
        return math.ceil(start + timeout_s - time.monotonic()) or 1 if timeout_s else None

    papermill_io.register(_ADDRESS, _Files(source, output))
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    config, start = Config(), time.monotonic()
    if os.name == "posix" and len(os.fsencode(scratch)) < _LONGEST_SOCKET_FOLDER:
        # Kernels that start together can pick the same TCP port; private sockets cannot clash.
        config.KernelManager.transport = "ipc"
        config.KernelManager.ip = os.path.join(scratch, "kernel")
    config.KernelManager.connection_file = os.path.join(scratch, "kernel.json")
    # An orderly exit takes torch seconds. Only a user's own notebook may have files to flush, or handlers to run.
    config.NotebookClient.shutdown_kernel = "immediate" if is_chapter else "graceful"
    options = {"progress_bar": False, "start_timeout": 300, "timeout_func": seconds_left, "config": config}
    try:
        with contextlib.suppress(papermill.PapermillExecutionError):  # The notebook itself says which cell failed.
            papermill.execute_notebook(
                _ADDRESS, _ADDRESS, dict(parameters), kernel_name="python3", cwd=folder, **options
            )
        yield failure(read_json(output))
    except TimeoutError:
        yield f"timed out after {timeout_s:g} s; --timeout allows more"
    except DeadKernelError:
        yield "the kernel died: it crashed, was killed or ran out of memory"
