"""Which launches may follow a program's first look at the GPU's results, read from the LLVM IR of its host code.

A dry run gives the program no real values, so any of those launches may have been left out.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_FIRST_CLANG = 19
_NAME = r'@("[^"]*"|[\w.$]+)'
_FUNCTION = re.compile(rf"^define [^@]*{_NAME}[^\n]*\n(.*?)^}}", re.MULTILINE | re.DOTALL)
_VARIABLE = re.compile(rf"^{_NAME} = (.*)", re.MULTILINE)
_CALLED = re.compile(rf"\b(?:call|invoke) [^@]*?(?:{_NAME}|%\d+)\(")
_LAUNCHING = re.compile(r"__hipPushCallConfiguration|hip\w*Launch(?!HostFunc)\w*")
# A copy, unless its name or its constant direction (1 or 3) says that it goes to the device.
_COPY = re.compile(r"@hipMemcpy(?!\w*(?:toD|ToSymbol))\w*\((?!.*i32 (?:noundef )?[13]\b)")
_WAIT = re.compile(r"@hip\w+(?:Synchronize|Query)\(|@hipMemcpy")
_THROUGH_A_POINTER = "*"


class LaterCode(NamedTuple):
    """The `names` that it uses, those of kernels among them, and whether it `launches` anything.

    `all_names` are those of the whole program, apart from its libraries.
    """

    names: set[str]
    launches: bool
    all_names: set[str]


def saving_ir(folder: Path, compiler: str) -> list[str]:
    """The options with which clang also writes each source's host code there, before it optimises that."""
    if not (version := re.search(r"\d+", compiler)) or int(version[0]) < _FIRST_CLANG:
        return []
    options = ("-print-before-pass-number=1", "-print-module-scope", f"-ir-dump-directory={folder}")
    return [part for each in options for part in ("-Xarch_host", f"-mllvm={each}")]


def _callee(line: str) -> str | None:
    found = _CALLED.search(line)
    return found and (found[1] or _THROUGH_A_POINTER)


def _after(lines: list[str], start: int) -> Iterator[str]:
    """The lines of a function that can run after this one, unless an exception is thrown."""
    labels = {found[1]: at for at, line in enumerate(lines) if (found := re.match(r"([\w.]+):", line))}
    waiting, seen = [start + 1], set[int]()
    for at in waiting:
        while at < len(lines) and at not in seen and lines[at]:  # An empty line ends a block.
            seen.add(at)
            yield lines[at]
            waiting += [labels[each] for each in re.findall(r"(?<!unwind )label %([\w.]+)", lines[at])]
            at += 1


def _closure(names: Iterable[str], edges: dict[str, set[str]]) -> set[str]:
    found = list(seen := set(names))
    for name in found:
        found += (fresh := edges[name] - seen)
        seen |= fresh
    return seen


def _names(lines: Iterable[str]) -> set[str]:
    return {name for line in lines for name in (*re.findall(_NAME, line), _callee(line)) if name}


def after_results(folder: Path, shares_memory: bool) -> LaterCode | None:
    """None if the folder has no IR. If it `shares_memory` with kernels, the host sees results after any wait."""
    if not (text := "\n".join(each.read_text("utf-8", "replace") for each in folder.glob("*.ll"))):
        return None
    looks = _WAIT if shares_memory else _COPY
    bodies = [(name, body.splitlines()) for name, body in _FUNCTION.findall(text) if not name.startswith("__hip_")]
    tables = [(name, [value]) for name, value in _VARIABLE.findall(text) if not name.startswith("llvm.")]
    uses: dict[str, set[str]] = defaultdict(set)
    callers: dict[str, set[str]] = defaultdict(set)
    for name, lines in bodies + tables:
        uses[name] |= _names(lines)
        for line in lines:
            callers[callee := _callee(line) or ""].add(name)
            pointers = {each for each in re.findall(_NAME, line) if each != callee and "__device_stub__" not in each}
            uses[_THROUGH_A_POINTER] |= pointers
    # A launch through a pointer is known by the call that gives its grid.
    uses[_THROUGH_A_POINTER] &= {name for name, _ in bodies}
    for name in uses[_THROUGH_A_POINTER]:
        callers[name].add(_THROUGH_A_POINTER)
    looking = _closure((name for name, lines in bodies if any(map(looks.search, lines))), callers)
    later = (
        _names(_after(lines, at))
        for _, lines in bodies
        for at, line in enumerate(lines)
        if looks.search(line) or _callee(line) in looking
    )
    names = _closure(set[str]().union(*later), uses)
    return LaterCode(names, any(map(_LAUNCHING.fullmatch, names)), set(uses))
