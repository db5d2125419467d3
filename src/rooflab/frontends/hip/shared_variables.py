"""Where a kernel's `__shared__` variables lie, and which instructions use the same one. A code object does not say.

So the source is compiled once more, as far as LLVM's last machine IR. That has the struct into which the variables
were packed, and every LDS instruction in its final order, with an alias scope for its variable.
"""

import functools
import itertools
import re
import subprocess
from collections.abc import Sequence

from rooflab.checks.front_end import LdsLayout
from rooflab.isa.kernel import Kernel

_STOP = ("--cuda-device-only", "--no-gpu-bundle-output", "-S", "-mllvm", "-stop-after=branch-relaxation", "-o", "-")
_TYPE_WORD = re.compile(r'%"[^"]*"|ptr addrspace\(\d+\)|[%\w.$-]+|<\{|\}>|[][<>{}]')
_SCALAR_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr addrspace(3)": 32, "ptr addrspace(5)": 32}
_OPERAND = re.compile(r"\((?:[a-z-]+ )*(?:load|store)\b.*?addrspace 3\)")


class SharedVariables:
    """Each of the `commands` compiles one source. None is run until a kernel that has such variables is launched."""

    def __init__(self, commands: Sequence[Sequence[str]] = ()) -> None:
        self._commands, self._texts = commands, dict[int, str]()
        self.layout_of = functools.cache(self._layout_of)

    def _layout_of(self, kernel: Kernel) -> LdsLayout | None:
        for number, command in enumerate(self._commands if kernel.static_lds_bytes else ()):
            if number not in self._texts:
                done = subprocess.run([*command, *_STOP], capture_output=True, text=True, errors="replace")
                self._texts[number] = done.stdout
            if layout := _read(self._texts[number], kernel):
                return layout
        return None


def _read(text: str, kernel: Kernel) -> LdsLayout | None:
    """None unless the machine IR agrees with the kernel in its bytes of LDS and its number of LDS instructions."""
    name, types = re.escape(kernel.name), dict(re.findall(r"^  (%\S+|%\".*\") = type (.*)$", text, re.MULTILINE))
    packed = types.get(f"%llvm.amdgcn.kernel.{kernel.name}.lds.t")
    body = re.search(rf"^name: +{name}\n.*?^\.\.\.$", text, re.MULTILINE | re.DOTALL)
    function = re.search(rf"^  define [^\n]*@{name}\(.*?^  }}$", text, re.MULTILINE | re.DOTALL)
    if not (packed and body and function):
        return None
    offsets, size, _ = _fields(_TYPE_WORD.findall(packed)[::-1], types)
    lines = re.findall(r"^ +(?:[^\n=]* = )?(?:[a-z-]+ )*DS_.*$", body[0], re.MULTILINE)
    own = sorted(kernel.flow.reachable([kernel.entry], None))
    indices = [index for index in own if kernel.instructions[index].name.startswith("ds_")]
    if size != kernel.static_lds_bytes or len(lines) != len(indices):
        return None
    # The scopes that the compiler makes for the variables have no names.
    unnamed = set(re.findall(r"^  (!\d+) = distinct !\{!\d+, !\d+\}$", text, re.MULTILINE))
    scopes = {each for each, only in re.findall(r"^  (!\d+) = !\{(!\d+)\}$", text, re.MULTILINE) if only in unnamed}
    bases = dict(re.findall(r"^ +%(\S+) = getelementptr [^\n]*?, ptr addrspace\(3\) (.*)$", function[0], re.MULTILINE))
    variables = {}
    for index, line in zip(indices, lines, strict=True):
        found = [_variable(each, scopes, bases) for each in _OPERAND.findall(line.partition(" :: ")[2])]
        if all(found) and len(found) == kernel.instructions[index].decoded.addresses:
            variables[index] = found
    return LdsLayout(offsets, variables)


def _variable(operand: str, scopes: set[str], bases: dict[str, str]) -> str:
    """What stands for the one variable that a memory operand reaches, or nothing if it may reach several.

    An atomic has no scope. Its pointer will do, if that comes from the struct by indexing alone.
    """
    if (scope := re.search(r"!alias\.scope (!\d+)", operand)) and scope[1] in scopes:
        return scope[1]
    if not (pointer := re.search(r"%ir\.([\w.]+)", operand)):
        return ""
    base = bases.get(pointer[1], "")
    while earlier := re.match(r"%([\w.]+)", base):
        base = bases.get(earlier[1], "")
    return pointer[1] if "@llvm.amdgcn.kernel." in base else ""


def _fields(words: list[str], types: dict[str, str]) -> tuple[list[int], int, int]:
    """Takes a struct from the end of `words`. Gives its fields' offsets and their end, its size and alignment."""
    is_packed, offsets, end, alignment = words.pop() == "<{", [], 0, 1
    while words[-1] not in ("}", "}>"):
        size, aligned = _measure(words, types)
        aligned = 1 if is_packed else aligned
        offsets.append(end + -end % aligned)
        end, alignment = offsets[-1] + size, max(alignment, aligned)
    words.pop()
    return [*offsets, end], end + -end % alignment, alignment


def _measure(words: list[str], types: dict[str, str]) -> tuple[int, int]:
    """Takes a type from the end of `words`, and gives its size and alignment."""
    if words[-1] in ("{", "<{"):
        return _fields(words, types)[1:]
    if (word := words.pop()) in types:
        return _measure(_TYPE_WORD.findall(types[word])[::-1], types)
    if word in ("[", "<"):
        count, _ = int(words.pop()), words.pop()
        (size, alignment), _ = _measure(words, types), words.pop()
        return (count * size, alignment) if word == "[" else (_power_of_two(count * size),) * 2
    bits = int(word[1:]) if word[1:].isdigit() else _SCALAR_BITS.get(word, 64)
    return (size := _power_of_two(-(-bits // 8))), min(size, 8)


def _power_of_two(least: int) -> int:
    return next(1 << n for n in itertools.count() if 1 << n >= least)
