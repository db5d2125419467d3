"""Reads Kernels from a compiler's text: AMD's assembly, or NVIDIA's PTX.

Text has no addresses, so each instruction is given four bytes and the constants follow the code. Symbols are then
resolved as a linker would, and nothing after this reader sees one.
"""

import bisect
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import yaml

from rooflab.isa.instructions import Instruction
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Locate, Place, innermost, unescape

_NAME = re.compile(r"(?:\{\s*)?(?:@!?%?\w+\s+)?([a-zA-Z][\w.:]*)(?<!:)(?=[\s;]|$)")
_LABEL = re.compile(r"([\w.$]+):(?!:)\s*")
_RELATIVE = re.compile(r"([\w.$]+(?:@gotpc|@))rel32@(lo|hi)\+(\d+)")
_DISTANCE = re.compile(r"\(([\w.$]+)-(\.Lpost_getpc\d+)\)(&4294967295|>>32)")
_DATA_BYTES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
_NOWHERE = 2**32  # An address past the end of any image.
_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_assembly(assembly: str, locate: Locate = innermost, start: Place | None = None) -> dict[str, Kernel]:
    """The kernels of an AMD assembly file, by name. `start` is the place of instructions before the first line."""
    code, _, notes = assembly.partition(".amdgpu_metadata")
    code = _without_debug_sections(code)
    instructions, labels, has_lines = _read_code(code, locate, start)
    image, symbols, relocations = _image(code, 4 * len(instructions), labels)
    instructions = [_linked(instructions, index, symbols) for index in range(len(instructions))]

    arch = re.search(r'\.amdgcn_target\s+".*?(gfx\w+)', code)
    descriptors = dict(re.findall(r"\.amdhsa_kernel\s+(\S+)\n((?:\s*\.amdhsa_(?!kernel\b).*\n)*)", code))
    listed = (yaml.load(notes.partition(".end_amdgpu_metadata")[0].replace("\t", ""), _YAML) or {}) if notes else {}
    notes_of = {each[".symbol"].removesuffix(".kd"): each for each in listed.get("amdhsa.kernels", ())}
    names = {*descriptors, *re.findall(r"\.type\s+([\w.$]+),\s*@function", code)}
    functions = _functions(instructions, {name: labels[name] for name in names if name in labels})
    kernels = {}
    for name, settings in descriptors.items():
        calls = any(each.name == "s_swappc_b64" for each in functions[name])
        chosen = [each for each in functions if each == name or (calls and each not in descriptors)]
        kernels[name] = Kernel.of(
            [instruction for each in chosen for instruction in functions[each]],
            labels[name],
            notes_of.get(name, {}),
            name=name,
            arch=arch[1] if arch else "",
            place=start or (functions[name][0].place if has_lines else Place(name, 0)),
            descriptor={key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", settings, re.MULTILINE)},
            image=image,
            relocations=relocations,
            has_lines=has_lines,
        )
    return kernels


def read_ptx(ptx: str, arch: str, resources: str, locate: Locate, start: Place) -> Kernel:
    """The one kernel of a PTX file. PTX names no registers, so `resources` is what cuobjdump says of its cubin."""
    instructions, labels, _ = _read_code(_without_debug_sections(ptx), locate, start)
    # Inline assembly repeats its labels, so only the compiler's own are followed.
    own = {name: address for name, address in labels.items() if name.startswith("$")}
    instructions = [_linked(instructions, index, own) for index in range(len(instructions))]
    said = {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", resources)}
    notes = {".vgpr_count": said.get("REG"), ".private_segment_fixed_size": said.get("STACK")}
    if "STACK" in said:
        # Arrays that the PTX declares (libdevice's sine has one) are on the stack, but are not spills.
        arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
        notes[".vgpr_spill_count"] = max(0, said["STACK"] - -(-arrays // 8) * 8) // 4
    name = re.search(r"\.entry\s+([\w$]+)", ptx)
    return Kernel.of(instructions, 0, notes, name=name[1] if name else "", arch=arch, place=start)


def _without_debug_sections(code: str) -> str:
    return re.split(r"^\s*\.section\s+\.debug_", code, maxsplit=1, flags=re.MULTILINE)[0]


def _functions(instructions: Sequence[Instruction], starts: Mapping[str, int]) -> dict[str, Sequence[Instruction]]:
    """Each function's instructions, in the file's order. A function ends where the next one starts."""
    ends = sorted([*starts.values(), 4 * len(instructions) + 4])
    return {
        name: instructions[address // 4 : ends[bisect.bisect(ends, address)] // 4]
        for name, address in sorted(starts.items(), key=lambda item: item[1])
    }


def _linked(instructions: Sequence[Instruction], index: int, symbols: Mapping[str, int]) -> Instruction:
    """The instruction with the value of the label or symbol that it names, if it names one that is defined."""
    instruction = instructions[index]
    if instruction.name.startswith(("s_branch", "s_cbranch", "bra")):
        return instruction._replace(target=symbols.get(instruction.text.split()[-1].rstrip(";")))
    if not instruction.name.startswith("s_add"):
        return instruction
    if (found := _DISTANCE.search(instruction.text)) and found[1] in symbols:
        distance = symbols[found[1]] - symbols[found[2]]
        return instruction._replace(literal=(distance >> 32 if found[3] == ">>32" else distance) % 2**32)
    before = [each.name for each in reversed(instructions[max(0, index - 8) : index])]
    if (found := _RELATIVE.search(instruction.text)) and found[1].rstrip("@") in symbols and "s_getpc_b64" in before:
        between = before.index("s_getpc_b64")
        distance = symbols[found[1].rstrip("@")] - (instruction.address - 4 * between)
        # The addend includes the bytes from the end of `s_getpc_b64` to this constant.
        literal = distance >> 32 if found[2] == "hi" else distance + int(found[3]) - 4 * (1 + between)
        return instruction._replace(literal=literal % 2**32)
    return instruction


def _read_code(code: str, locate: Locate, start: Place | None) -> tuple[list[Instruction], dict[str, int], bool]:
    """The instructions, each label's address, and whether any instruction has a source line."""
    instructions: list[Instruction] = []
    labels, place, column, has_lines = {}, start or Place("", 0), 0, False
    for item in _items(code, locate):
        if isinstance(item, str):
            labels[item] = 4 * len(instructions)
        elif isinstance(item, Instruction):
            instructions.append(Instruction(item.name, item.text, place, 0, column, 4 * len(instructions)))
        else:
            (place, column), has_lines = item, True
    return instructions, labels, has_lines


def _items(code: str, locate: Locate) -> Iterator[Instruction | str | tuple[Place, int]]:
    """In order: instructions, the names of labels, and the place and column of the instructions that follow."""
    parts = {
        number: [unescape(part, octal=True) for part in re.findall(r'"((?:[^"\\]|\\.)*)"', names)]
        for number, names in re.findall(r'^\s*\.file\s+(\d+)\s+(".*")', code, re.MULTILINE)
    }
    # From DWARF 5 on, other folders are relative to that of file 0.
    files = {number: os.path.normpath(os.path.join(*parts.get("0", [])[:-1], *each)) for number, each in parts.items()}
    by_name = {os.path.basename(file): file for file in files.values()}
    is_ptx, nowhere = ".target sm_" in code, Place("", 0)
    places: dict[str, Place | None] = {}
    inline = False
    for line in code.splitlines():
        text, _, comment = line.partition("//" if is_ptx else ";")
        text = text.strip()
        inline = comment == ";#ASMSTART" or (inline and comment != ";#ASMEND")
        if label := _LABEL.match(text):
            yield label[1]
            text = text[label.end() :]
        if text.startswith(".loc") and (at := re.match(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)", text)):
            if line not in places:
                # A comment names the callers of inlined code, often without their folders.
                callers = [(by_name.get(name, name), row) for name, row in re.findall(r"@\[ (.+?):(\d+)", comment)]
                callers += [(files.get(n, ""), row) for n, row in re.findall(r"inlined_at (\d+) (\d+)", text)]
                frames = [(files.get(at[1], ""), at[2]), *callers]
                places[line] = locate(Place(file, int(row)) for file, row in frames if file)
            if known := places[line]:
                yield known, int(at[3])
        elif inline and (words := text.partition("//")[0].split()):
            # Even a directive: it may stand for instructions, so the emulator must not pass over it.
            yield Instruction(words[0].lower(), " ".join(words), nowhere)
        elif (name := _NAME.match(text)) and line[0] in " \t":
            yield Instruction(name[1], " ".join(text.split()), nowhere)


def _image(code: str, code_bytes: int, labels: Mapping[str, int]) -> tuple[bytes, dict[str, int], tuple[int, ...]]:
    """The constants and variables, such as libdevice's tables; each symbol's address; and where the pointers are."""
    objects = dict(re.findall(r"^([\w.$]+):.*\n((?:\t\.(?:byte|short|long|quad|zero|asci[iz])\s.*\n)+)", code, re.M))
    # Code that finds a symbol through the global offset table reads a pointer to it.
    objects |= {f"{name}@gotpc": f"\t.quad {name}" for name in re.findall(r"([\w.$]+)@gotpcrel32", code)}
    symbols, image, pointers = dict(labels), bytearray(code_bytes), {}
    for name, body in objects.items():
        image += bytes(-len(image) % 64 + 64)
        symbols[name] = len(image)
        for kind, value in re.findall(r'\t(\.\w+)\s+("(?:[^"\\]|\\.)*"|[^\s;]+)', body):
            pointer = re.fullmatch(r"([A-Za-z_.$][\w.$]*)([+-]\d+)?", value)
            if kind == ".quad" and pointer and pointer[1] in labels:
                pointers[len(image)] = pointer[1], int(pointer[2] or 0)
                image += bytes(8)
            elif (data := _data(kind, value)) is not None:
                image += data
            else:  # The instruction that names this object then cannot be executed.
                del symbols[name]
                break
    for offset, (name, addend) in pointers.items():
        image[offset : offset + 8] = (symbols.get(name, _NOWHERE) + addend).to_bytes(8, "little")
    return bytes(image) + bytes(64), symbols, tuple(pointers)


def _data(kind: str, value: str) -> bytes | None:
    if kind in (".ascii", ".asciz"):
        return value[1:-1].encode().decode("unicode_escape").encode("latin-1") + b"\0" * (kind == ".asciz")
    if not re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)", value):
        return None
    if kind == ".zero":
        return bytes(int(value))
    return (int(value, 0) % 256 ** _DATA_BYTES[kind]).to_bytes(_DATA_BYTES[kind], "little")
