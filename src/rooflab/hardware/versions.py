"""The versions of the GPU software here, read from files: importing torch to ask would take seconds."""

import contextlib
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path

from rooflab.errors import RooflabError
from rooflab.hardware.detect.programs import Program, is_stand_in
from rooflab.hardware.detect.sighting import find


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _assigned(package: str, file: str, variable: str) -> str | None:
    """A string that a package assigns in `file`. Distribution names vary (triton-windows, pytorch-triton-rocm)."""
    if package in sys.modules:
        home = getattr(sys.modules[package], "__file__", None)
    else:
        spec = importlib.util.find_spec(package)
        home = spec.origin if spec else None
    text = _read(Path(home).with_name(file)) if home else ""
    match = re.search(rf"^{variable}\b[^=\n]*=\s*['\"]([^'\"]+)", text, re.MULTILINE)
    return match[1] if match else None


def _driver() -> str | None:
    if version := _read("/sys/module/amdgpu/version").strip():
        return version
    if match := re.search(r"^NVRM.*?\s(\d+\.\d+(\.\d+)?)\s", _read("/proc/driver/nvidia/version")):
        return match[1]
    if _assigned("torch", "version.py", "cuda"):  # Windows and sandboxes have no such file.
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        with contextlib.suppress(RooflabError), Program(query, 5) as program:
            return find(r"^([\d.]+)$", program.text())
    return None


def torch_runtime() -> str | None:
    """hip or cuda, for the GPU build of torch that is installed; None for a CPU build or no torch."""
    return next((name for name in ("hip", "cuda") if _assigned("torch", "version.py", name)), None)


def software_versions() -> dict[str, str | None]:
    """python, torch, triton, rocm, cuda and driver; None for what is absent. rocm and cuda are torch's own, if any."""
    in_torch = _assigned("torch", "version.py", "rocm") or _assigned("torch", "version.py", "hip")
    root = os.environ.get("ROCM_PATH") or "/opt/rocm"
    installed = "" if is_stand_in(root) else _read(Path(root, ".info", "version")).strip()
    return {
        "python": platform.python_version(),
        "torch": _assigned("torch", "version.py", "__version__"),
        "triton": _assigned("triton", "__init__.py", "__version__"),
        "rocm": in_torch or installed or None,
        "cuda": _assigned("torch", "version.py", "cuda"),
        "driver": _driver(),
    }
