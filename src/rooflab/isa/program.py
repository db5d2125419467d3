"""A kernel's assembly, parsed once. Findings, the emulator and the time model all read this."""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rooflab.isa.control_flow import ControlFlow
from rooflab.isa.places import Place, Sources, unescape

_WORD = re.compile(r",|(?:[^\s,(\[]|\((?:[^()]|\([^()]*\))*\)|\[[^\]]*\])+")
_MODIFIER = re.compile(r"(\w+):(.*)")
_NAME = re.compile(r"(?:\{\s*)?(?:@!?%?\w+\s+)?([a-zA-Z][\w.:]*)(?<!:)(?=[\s;]|$)")
_LABEL = re.compile(r"([\w.$]+):(?!:)\s*")
# How the names of the instructions that branch or return begin: AMD's, then PTX's.
_TRANSFERS = ("s_branch", "s_cbranch", "s_setpc", "s_set_pc", "s_endpgm", "bra", "ret", "exit")
_DATA_BYTES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


@functools.lru_cache(maxsize=2**16)
def split_operands(text: str) -> tuple[tuple[str, ...], Mapping[str, str]]:
    """The operands and modifiers of one AMD instruction. A modifier that is only a flag has the value ""."""
    operands, modifiers = [], {}
    words = _WORD.findall(text)[1:]
    for before, word in itertools.pairwise([",", *words]):
        if named := _MODIFIER.fullmatch(word):
            modifiers[named[1]] = named[2]
        elif before == ",":
            operands.append(word)
        elif word != ",":
            modifiers[word] = ""
    return tuple(operands), modifiers


class Instruction(NamedTuple):
    name: str
    text: str
    place: Place
    loop_depth: int = 0
    column: int = 0  # Tells the calls on one line apart.

    @property
    def operands(self) -> tuple[str, ...]:
        return split_operands(self.text)[0]

    @property
    def modifiers(self) -> Mapping[str, str]:
        return split_operands(self.text)[1]


class Parameter(NamedTuple):
    """Where a kernel finds one argument. `kind` is `global_buffer`, `by_value`, or a name that starts `hidden_`."""

    offset: int
    size: int
    kind: str


@dataclass(frozen=True, eq=False)
class Program:
    """`labels` gives the index of the instruction after each label, and `data` the bytes after each constant's.

    The rest is AMD's alone. `descriptor` holds the `.amdhsa_*` settings and `metadata` the kernel's counts, such as
    `vgpr_count`, each without its prefix. Of PTX, `metadata` has only `local_bytes`: the arrays that it declares.
    """

    instructions: tuple[Instruction, ...]
    labels: Mapping[str, int] = field(default_factory=dict)
    data: Mapping[str, bytes] = field(default_factory=dict)
    name: str = ""
    arch: str = ""
    descriptor: Mapping[str, int] = field(default_factory=dict)
    metadata: Mapping[str, int] = field(default_factory=dict)
    parameters: tuple[Parameter, ...] = ()
    flow: ControlFlow = field(default_factory=lambda: ControlFlow(()))

    @classmethod
    def parse(cls, assembly: str, sources: Sources, start: Place) -> "Program":
        """From AMD's assembly or NVIDIA's PTX. An instruction with no source line counts to the last one that had."""
        code, _, notes = assembly.partition(".amdgpu_metadata")
        code = re.split(r"^\s*\.section\s+\.debug_", code, maxsplit=1, flags=re.MULTILINE)[0]
        instructions: list[Instruction] = []
        labels = {}
        for item in _read_code(code, sources, start):
            if isinstance(item, str):
                labels[item] = len(instructions)
            else:
                instructions.append(item)
        flow = ControlFlow([_successors(instructions, labels, index) for index in range(len(instructions))])
        for block in flow.blocks.values():
            if depth := flow.depth(block.start):
                instructions[block.start : block.stop] = [
                    instructions[index]._replace(loop_depth=depth) for index in block
                ]
        name = re.search(r"\.amdhsa_kernel\s+(\S+)", code)
        arch = re.search(r'\.amdgcn_target\s+".*?(gfx\w+)', code)
        parameters = re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", notes)
        metadata = {key: int(value) for key, value in re.findall(r"^  [- ] \.(\w+):\s+(\d+)$", notes, re.MULTILINE)}
        return cls(
            tuple(instructions),
            labels,
            _read_data(code) if arch else {},
            name[1] if name else "",
            arch[1] if arch else "",
            {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", code, re.MULTILINE)},
            metadata or {"local_bytes": sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", code)))},
            tuple(Parameter(int(offset), int(size), kind) for offset, size, kind in parameters),
            flow,
        )

    def successors(self, index: int) -> tuple[int, ...]:
        """The instructions that may run right after this one. A call is stepped over."""
        return _successors(self.instructions, self.labels, index)


def _successors(instructions: Sequence[Instruction], labels: Mapping[str, int], index: int) -> tuple[int, ...]:
    name, text, *_ = instructions[index]
    following = (index + 1,) if index + 1 < len(instructions) else ()
    if not name.startswith(_TRANSFERS):
        return following
    if name.startswith(("s_setpc", "s_set_pc")):
        # A branch too long for 16 bits adds its distance to the program counter; any other of these returns.
        before = " ".join(each.text for each in instructions[max(0, index - 4) : index])
        far = re.search(r"\((\.LBB\w+)-\.Lpost_getpc", before)
        return (labels[far[1]],) if far else ()
    is_conditional = name.startswith("s_cbranch") or "@" in text
    if name.startswith(("s_endpgm", "ret", "exit")):
        return following if is_conditional else ()
    # PTX's inline assembly repeats its labels, so only the compiler's own are followed there.
    label = text.split()[-1].rstrip(";")
    if labels.get(label, len(instructions)) == len(instructions) or (name.startswith("bra") and label[0] != "$"):
        return following
    return (labels[label], *following) if is_conditional else (labels[label],)


def _read_code(code: str, sources: Sources, place: Place) -> Iterator[Instruction | str]:
    """The instructions and the names of the labels, in order."""
    files = {
        number: os.path.join(*(unescape(part, octal=True) for part in re.findall(r'"((?:[^"\\]|\\.)*)"', names)))
        for number, names in re.findall(r'^\s*\.file\s+(\d+)\s+(".*")', code, re.MULTILINE)
    }
    by_name = {os.path.basename(file): file for file in [*files.values(), sources.compiled_from]}
    is_ptx = ".target sm_" in code
    places: dict[str, Place | None] = {}
    column, inline = 0, False
    for line in code.splitlines():
        text, _, comment = line.partition("//" if is_ptx else ";")
        text = text.strip()
        inline = comment == ";#ASMSTART" or (inline and comment != ";#ASMEND")
        if label := _LABEL.match(text):
            yield label[1]
            text = text[label.end() :]
        if text.startswith(".loc") and (at := re.match(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)", text)):
            if line not in places:
                callers = [(by_name.get(name, ""), row) for name, row in re.findall(r"@\[ (.+?):(\d+)", comment)]
                callers += [(files.get(n, ""), row) for n, row in re.findall(r"inlined_at (\d+) (\d+)", text)]
                frames = [(files.get(at[1], ""), at[2]), *callers]
                places[line] = sources.innermost(Place(file, int(row)) for file, row in frames if file)
            if known := places[line]:
                place, column = known, int(at[3])
        elif inline and (words := text.partition("//")[0].split()):
            # Even a directive: it may stand for instructions, so the emulator must not pass over it.
            yield Instruction(words[0].lower(), " ".join(words), place, column=column)
        elif (name := _NAME.match(text)) and line[0] in " \t":
            yield Instruction(name[1], " ".join(text.split()), place, column=column)


def _read_data(code: str) -> dict[str, bytes]:
    """The constants that the code refers to by name, such as libdevice's tables."""
    data = {}
    for name, body in re.findall(r"^([\w.$]+):.*\n((?:\t\.(?:byte|short|long|quad|zero|asci[iz])\s.*\n)+)", code, re.M):
        parts = []
        for kind, value in re.findall(r'\t(\.\w+)\s+("(?:[^"\\]|\\.)*"|[^\s;]+)', body):
            if kind in (".ascii", ".asciz"):
                text = value[1:-1].encode().decode("unicode_escape")
                parts.append(text.encode("latin-1") + b"\0" * (kind == ".asciz"))
            elif not re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)", value):
                break
            elif kind == ".zero":
                parts.append(bytes(int(value)))
            else:
                parts.append((int(value, 0) % 256 ** _DATA_BYTES[kind]).to_bytes(_DATA_BYTES[kind], "little"))
        else:
            data[name] = b"".join(parts)
    return data
