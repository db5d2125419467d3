"""The folder that stands in for a ROCm installation with one card, and the variables that lead to it.

It has the card's tools and a version file. Where there is a clang, it also has all of the HIP toolchain's folder.
"""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from rooflab.errors import MachineError
from rooflab.files import cache_folder
from rooflab.frontends.hip.toolchain import find_toolchain
from rooflab.frontends.processes import with_variables
from rooflab.frontends.rocm.smi_module import amdsmi_module
from rooflab.frontends.rocm.tools import scripts
from rooflab.hardware import Gpu
from rooflab.hardware.detect.programs import STAND_IN_MARK, is_stand_in

_ROOT_VARIABLES = ("ROCM_HOME", "ROCM_PATH")


def _is_installed() -> bool:
    """Whether this machine has a real ROCm, whose compiler and libraries must stay within reach."""
    roots = [*filter(None, map(os.environ.get, _ROOT_VARIABLES)), "/opt/rocm"]
    return any(os.path.isdir(os.path.join(root, "bin")) and not is_stand_in(root) for root in roots)


def rocm_folder(gpu: Gpu, version: str, toolchain: Path | None, within: Path | None = None) -> Path:
    """It is made once, by default in the user's cache."""
    cache = (within or cache_folder()).resolve() / "rocm"
    root = cache / hashlib.sha256(repr((scripts(gpu, version, cache), toolchain)).encode()).hexdigest()[:16]
    if root.is_dir():
        return root
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        new = Path(scratch, "root")
        if toolchain:
            shutil.copytree(toolchain, new, copy_function=os.link)
        files = {f"bin/{name}": text for name, text in scripts(gpu, version, root).items()}
        files |= {
            ".info/version": f"{version}\n",
            STAND_IN_MARK: f"This folder stands in for ROCm with a {gpu.name}.\n",
        }
        for name, text in files.items():
            (path := new / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # Writing through a link would change the toolchain's own file.
            path.write_text(text, "utf-8")
            path.chmod(0o755 if name.startswith("bin/") else 0o644)
        try:
            new.rename(root)
        except OSError:
            if not root.is_dir():  # Otherwise another process was quicker.
                raise
    return root


def _toolchain() -> Path | None:
    try:
        return find_toolchain().root
    except MachineError:
        return None


@contextlib.contextmanager
def with_rocm(gpu: Gpu) -> Iterator[None]:
    """Within, this process and its children find ROCm with this card, if it is AMD's. The GPU must be installed."""
    import torch
    from torch.utils import cpp_extension

    if gpu.vendor != "amd" or os.name != "posix":
        yield
        return
    is_installed = _is_installed()
    version = str(torch.version.hip).partition("-")[0]
    with contextlib.ExitStack() as undo:
        try:
            root = rocm_folder(gpu, version, None if is_installed else _toolchain())
        except OSError:  # The cache is read-only, or takes no links. A run that needs no compiler should not mind.
            root = rocm_folder(gpu, version, None, Path(undo.enter_context(tempfile.TemporaryDirectory())))
        variables = {"PATH": os.pathsep.join(dict.fromkeys([str(root / "bin"), *os.get_exec_path()]))}
        variables |= {} if is_installed else dict.fromkeys(_ROOT_VARIABLES, str(root))
        undo.enter_context(with_variables(variables))
        # torch looks for it as it loads, and only if it was built for a GPU.
        undo.enter_context(mock.patch.object(cpp_extension, "ROCM_HOME", cpp_extension._find_rocm_home()))
        # Builders of extensions ask this which targets to compile for.
        undo.enter_context(mock.patch.object(torch._C, "_cuda_getArchFlags", lambda: gpu.arch, create=True))
        if "amdsmi" in sys.modules:
            undo.callback(sys.modules.__setitem__, "amdsmi", sys.modules["amdsmi"])
        sys.modules["amdsmi"] = amdsmi_module(gpu)
        undo.callback(sys.modules.pop, "amdsmi", None)
        yield
