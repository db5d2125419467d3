"""Reading and executing users' Python files, and saying in one line where they failed."""

import ast
import io
import linecache
import os
import re
import sys
import sysconfig
import traceback
from importlib.util import decode_source
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from rooflab.errors import RooflabError
from rooflab.files import PathLike, read_text
from rooflab.isa.places import Place, display_path

LIMIT_MIB = 16
_LIBRARIES = ("torch", "triton", "numpy", "rooflab", "_pytest", "pluggy")
_FOLDER_OF_PACKAGE = re.compile(r"-packages[\\/](\w+)")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen", "<string>")


class InvalidPython(RooflabError):
    """The file is there, and Python would refuse it."""


def read_source(path: PathLike) -> str:
    """As Python reads it, with any encoding that it declares; or else as an editor or PowerShell saved it."""
    if Path(path).suffix == ".ipynb":
        raise RooflabError(f"{path} is a notebook; call rooflab's functions in a cell, or export it as a script")
    saved = read_text(path, LIMIT_MIB)
    try:
        declared = decode_source(Path(path).read_bytes())
    except (OSError, SyntaxError, UnicodeError):
        return saved
    return declared if declared and "\0" not in declared else saved


def parse(source: str, path: PathLike) -> ast.Module:
    """The syntax tree of `source`, which was read from `path`."""
    try:
        tree = ast.parse(source)
        compile(tree, "", "exec")  # A `return` outside a function parses.
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, why = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise InvalidPython(f"{path}:{line}: this is not valid Python: {why}") from None
    return tree


def execute(source: str, file: PathLike, name: str, home: PathLike | None = None) -> dict[str, Any]:
    """Run `source` as the module `name`, and give its globals. `home`, if given, is its `__file__`.

    It is the text that runs, and that Triton finds under `file`: no stale bytecode, and no edit made meanwhile.
    """
    where = os.path.abspath(file)
    code = compile(parse(source, home or file), where, "exec")
    linecache.cache[where] = (len(source), None, io.StringIO(source).readlines(), where)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = os.path.abspath(home or file)
    exec(code, vars(module))
    return vars(module)


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename, frame.f_globals)


def is_users_file(file: str, its_globals: dict[str, Any]) -> bool:
    package = its_globals.get("__name__", "").partition(".")[0]
    if not package and (folder := _FOLDER_OF_PACKAGE.search(file)):  # Code that a library has generated.
        package = folder[1]
    return package not in _LIBRARIES and ("-packages" in file or not file.startswith(_STANDARD))


def calling_line(start: FrameType | None = None) -> Place:
    """The line of the user's code that is running now, or that has called the frame `start`."""
    frames = [frame for frame, _ in traceback.walk_stack(start or sys._getframe(1))]
    frame = next(filter(is_users, frames), frames[-1])
    return Place(frame.f_code.co_filename, frame.f_lineno)


def calling_place(start: FrameType | None = None) -> str:
    """That line, as a report names it."""
    file, line = calling_line(start)
    return f"{display_path(file)}:{line}"


def explain(error: BaseException) -> str:
    """An exception's first cause in one line, after the last line of the user's code that led to it."""
    places: list[Place] = []
    chain = [error]
    for cause in chain:
        frames = traceback.walk_tb(cause.__traceback__)
        places += [Place(frame.f_code.co_filename, line) for frame, line in frames if is_users(frame)]
        if cause.__cause__ is not None and cause.__cause__ not in chain and not isinstance(cause, RooflabError):
            chain.append(cause.__cause__)
    where = "".join(f"{display_path(file)}:{line}: " for file, line in places[-1:])
    if isinstance(cause, SystemExit):
        return where + (
            f"it exited with status {int(cause.code)}" if isinstance(cause.code, int) else f"it exited: {cause.code}"
        )
    if isinstance(cause, RooflabError):
        return f"{where}{cause}"
    text = " ".join(str(getattr(cause, "error_message", None) or cause).split())[:400]
    text = text or "".join(linecache.getline(*place).strip() for place in places[-1:])
    return where + ": ".join(filter(None, [type(cause).__name__, text]))
