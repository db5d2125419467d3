"""Tells whether `emulate` or `inspect` was given HIP sources, a built program or a code object, and runs that."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rooflab.backends.base import Settings
from rooflab.backends.events import Run
from rooflab.errors import RooflabError
from rooflab.frontends.hip.sources import SUFFIXES, SourceFiles
from rooflab.hardware import Gpu, example_gpu
from rooflab.isa.bundles import LIMIT_BYTES, is_code_object, reader_of, targets_in
from rooflab.isa.places import TEXT_FOLDER

ProgramKind = Literal["text", "sources", "executable", "code object"]


def kind_of(subject: Any) -> ProgramKind | None:
    if isinstance(subject, list | tuple):
        return "sources"
    if isinstance(subject, str) and ("\n" in subject or "__global__" in subject):
        return "text"
    if not isinstance(subject, str | os.PathLike):
        return None
    if (path := Path(subject)).suffix in SUFFIXES:
        return "sources"
    if path.suffix in (".co", ".hsaco"):
        return "code object"
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(20)
        if start.startswith(b"\x7fELF"):
            return "code object" if is_code_object(reader_of(start)) else "executable"
    return None


def _existing(name: Any) -> Path:
    if not (path := Path(name)).is_file():
        raise RooflabError(f"there is no file {name}")
    return path


def _code_object(name: Any) -> bytes:
    if (size := _existing(name).stat().st_size) > LIMIT_BYTES:
        raise RooflabError(f"{name} has {size / 2**30:.1f} GiB, and the limit is {LIMIT_BYTES / 2**30:g} GiB")
    return Path(name).read_bytes()


def gpus_of(code_object: Any) -> list[Gpu]:
    """One for each target that it has code for."""
    return [example_gpu(each) for each in targets_in(reader_of(_code_object(code_object)))]


def run(
    subject: Any, kind: ProgramKind, arguments: Sequence[str], cflags: str | Sequence[str] | None, gpus: Sequence[Gpu],
    settings: Settings, timeout_s: float | None,
) -> tuple[str, list[Run]]:  # fmt: skip
    """The program's name, and what it did."""
    from rooflab.backends.programs import read_code_object, run_hip

    if cflags and kind in ("executable", "code object"):
        raise RooflabError(f"{subject} is already compiled, so it takes no --cflags")
    if kind == "code object":
        if settings.emulate or arguments:
            raise RooflabError(
                f"{subject} is a code object, which has no launch; inspect it, or emulate a program that loads it"
            )
        return os.fspath(subject), read_code_object(_code_object(subject), gpus, settings)
    if kind == "executable":
        if not shutil.which(path := Path(subject).absolute()):
            raise RooflabError(f"{subject} is not executable")
        return os.fspath(subject), run_hip(path, arguments, gpus, settings, timeout_s)
    try:
        flags = shlex.split(cflags) if isinstance(cflags, str) else list(cflags or ())
    except ValueError as error:
        raise RooflabError(f"--cflags: {error}") from None
    if kind == "text":
        with tempfile.TemporaryDirectory(prefix=TEXT_FOLDER) as folder:
            (path := Path(folder, "text.hip")).write_text(subject, "utf-8")
            return "the text", run_hip(SourceFiles([path], flags), arguments, gpus, settings, timeout_s)
    names = subject if isinstance(subject, list | tuple) else [subject]
    if not names or any(Path(each).suffix not in SUFFIXES for each in names):
        raise RooflabError(
            f"several files must all be C++ sources: {', '.join(SUFFIXES)}; a program's arguments go after `--`"
        )
    return os.fspath(names[0]), run_hip(
        SourceFiles([*map(_existing, names)], flags), arguments, gpus, settings, timeout_s
    )
