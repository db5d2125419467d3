"""Why a kernel did not compile, in the compiler's own words, and on which of the user's lines."""

import os
import re
from collections.abc import Collection
from types import ModuleType
from typing import Any

from rooflab.frontends.triton.ir import ForeignAssembly
from rooflab.isa.places import Place
from rooflab.process import Died

_DIAGNOSTIC = re.compile(r"^(?:(.+?):(\d+):\d+: |\S*: )?(?:error|LLVM ERROR): (.+)|^.*?(Assertion .+ failed)", re.M)
_PASS = re.compile(r"Pipeline failed while executing \[`(\w+)`")


def place_of(function: Any, offset: int = 0) -> Place:
    """The line that lies `offset` lines below a jitted function's `def`."""
    decorators = next(i for i, text in enumerate(function.raw_src) if re.match(r"\s*def\s", text))
    return Place(function.fn.__code__.co_filename, function.starting_line_number + decorators + offset)


def family_of(kernel: Any, arguments: Collection[object] = ()) -> list[Any]:
    """A kernel and the user's jitted functions that it may call, by name or as its `arguments`."""
    from triton.runtime.jit import JITFunction

    family = [kernel]
    for member in family:
        names = member.fn.__code__.co_names
        values = [*(member.fn.__globals__.get(name) for name in names), *arguments]
        values += [vars(module).get(name) for module in values if isinstance(module, ModuleType) for name in names]
        for value in values:
            is_users = isinstance(value, JITFunction) and not value.__module__.startswith("triton.")
            if is_users and not any(value is each for each in family):
                family.append(value)
    return family


def explain(kernel: Any, arguments: Collection[object], error: BaseException, printed: str) -> tuple[Place, str]:
    """The user's innermost line in a failed compilation, and the cause. `printed` is the compiler's standard error."""
    from triton.compiler.errors import CompileTimeAssertionFailure

    family, place = family_of(kernel, arguments), place_of(kernel)
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    for member in reversed(family):
        # A missing name is met while Triton hashes the source: it gives no line, and leaves the hash half made.
        if str(member.hash).startswith("recursion:"):
            member.hash = None
        if isinstance(error, AttributeError) and error.name:
            uses = re.search(rf"^[^#\n]*\.{re.escape(error.name)}\b", member.src, re.MULTILINE)
            place = place_of(member, member.src.count("\n", 0, uses.start())) if uses else place
    for link in chain:
        for member in family:
            if getattr(link, "src", None) == member.src and (line := getattr(vars(link).get("node"), "lineno", 0)):
                place = place_of(member, line - 1)
    cause = getattr(chain[-1], "error_message", None) or f"{type(chain[-1]).__name__}: {chain[-1]}"
    if isinstance(error, ForeignAssembly):
        place = error.place or place
    elif isinstance(error, CompileTimeAssertionFailure):
        cause = f"tl.static_assert failed: {error.error_message}"
    elif isinstance(error, Died):
        cause = f"the compiler crashed ({error})"
    if said := _DIAGNOSTIC.search(printed):
        files = {os.path.basename(file): file for file, _ in map(place_of, family)}
        if file := files.get(os.path.basename(said[1] or "")):
            place = Place(file, int(said[2]))
        failing = _PASS.search(printed)
        cause = f"{said[3] or said[4]}; {f'in the pass {failing[1]}' if failing else cause}"
    return place, " ".join(cause.split())[:600]
