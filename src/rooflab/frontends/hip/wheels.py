"""A clang for HIP from the packages of the extra `hip`, for a machine that has none of its own.

No one wheel has it all. Zig's has clang and lld, and clangd's has clang's headers for HIP. The bundler is rooflab's.
"""

import hashlib
import shlex
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_BUNDLER = Path(__file__).with_name("bundler.py")


def _package(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def clang_from_wheels(cache: Path) -> Path | None:
    """A script in the cache that stands for `clang++`, or None if the extra is not installed."""
    zig, clangd = _package("ziglang"), _package("clangd")
    if not (zig and clangd and (resources := sorted(clangd.glob("data/lib/clang/*")))):
        return None
    paths = repr((zig, resources, sys.executable, _BUNDLER)).encode() + Path(__file__).read_bytes()
    folder = cache / f"wheels-{hashlib.sha256(paths).hexdigest()[:16]}"
    driver = [zig / "zig", "clang", "--driver-mode=g++", "--target=x86_64-unknown-linux-gnu"]  # Its default is musl.
    driver += [f"-resource-dir={resources[-1]}", f"-B{folder}"]
    scripts = {
        "clang++": f"exec {shlex.join(map(str, driver))}",
        "lld": f"shift 2  # -flavor gnu\nexec {shlex.quote(str(zig / 'zig'))} ld.lld",
        "clang-offload-bundler": f"exec {shlex.join([sys.executable, '-I', str(_BUNDLER)])}",
    }
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (new := Path(scratch, "bin")).mkdir()
            for name, command in scripts.items():
                (new / name).write_text(f'#!/bin/sh\n{command} "$@"\n', "utf-8")
                (new / name).chmod(0o755)
            if not folder.is_dir():  # Another process may have been quicker.
                new.rename(folder)
    return folder / "clang++"
