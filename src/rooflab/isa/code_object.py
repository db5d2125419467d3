"""Reads Kernels from an AMD code object: the ELF file that a card is given, alone or in an offload bundle.

The layouts are those of LLVM's AMDGPUUsage, for code object versions 3 and later.
"""

import bisect
import contextlib
import functools
import io
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from elftools.common.exceptions import DWARFError, ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from rooflab.errors import RooflabError
from rooflab.isa.bundles import LIMIT_BYTES, TARGETS, reader_of, unbundled
from rooflab.isa.disassembler import disassemble
from rooflab.isa.dwarf_lines import SourceLines
from rooflab.isa.instructions import Instruction
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Locate, Place, innermost

_METADATA_NOTE = 32
_ABSOLUTE_64, _RELATIVE_64 = 3, 13
_USER_SGPRS = (
    "private_segment_buffer", "dispatch_ptr", "queue_ptr", "kernarg_segment_ptr", "dispatch_id", "flat_scratch_init",
    "private_segment_size",
)  # fmt: skip
_PADDING, _LOOP_ALIGNMENT = ("s_nop 0", "s_code_end"), 64
_DAMAGE = (
    ELFError, DWARFError, ConstructError, msgspec.DecodeError, struct.error,
    ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError,
)  # fmt: skip


@contextlib.contextmanager
def _as_one_error() -> Iterator[None]:
    try:
        yield
    except RooflabError:
        raise
    except _DAMAGE as error:
        raise RooflabError(f"the code object is damaged or cut short ({type(error).__name__}: {error})") from error


class CodeObject(Mapping[str, Kernel]):
    """Its kernels by name. Each is disassembled when it is first asked for, since a library may have thousands.

    `arch` chooses from a bundle. `start` is the place of instructions before the first line.
    """

    def __init__(
        self, data: bytes, arch: str | None = None, locate: Locate = innermost, start: Place | None = None
    ) -> None:
        self._locate, self._start, self._kernels = locate, start, dict[str, Kernel]()
        with _as_one_error():
            self._elf = _open(unbundled(reader_of(data), arch))
            self.arch = TARGETS[self._elf["e_flags"] & 0xFF]
            self.image, self.relocations = _loaded(self._elf)
            table = self._elf.get_section_by_name(".symtab") or self._elf.get_section_by_name(".dynsym")
            self._symbols = {each.name: each.entry for each in table.iter_symbols() if each["st_shndx"] != "SHN_UNDEF"}
            self._notes = {each[".symbol"].removesuffix(".kd"): each for each in _kernel_notes(self._elf)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._notes)

    def __len__(self) -> int:
        return len(self._notes)

    def __getitem__(self, name: str) -> Kernel:
        notes = self._notes[name]
        if name not in self._kernels:
            with _as_one_error():
                self._kernels[name] = self._read(name, notes)
        return self._kernels[name]

    def __contains__(self, name: object) -> bool:
        return name in self._notes

    @functools.cached_property
    def variables(self) -> dict[str, range]:
        """Each one's offsets in the image."""
        objects = {name: each for name, each in self._symbols.items() if each.st_info.type == "STT_OBJECT"}
        return {name: range(each.st_value, each.st_value + each.st_size) for name, each in objects.items()}

    def has_function(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._symbols)

    def _read(self, name: str, notes: Mapping[str, Any]) -> Kernel:
        descriptor, entry = _descriptor(self.image, self._symbols[f"{name}.kd"].st_value, self.arch), self._entry(name)
        lanes = 32 if descriptor.get("wavefront_size32") else 64
        functions = {entry: self._function(entry, lanes)}
        if any(each.name == "s_swappc_b64" for each in functions[entry]):
            helpers = self._sizes.keys() - {self._entry(each) for each in self}
            functions |= {address: self._function(address, lanes) for address in helpers}
        placed = {at: self._lines.placed(each, self._locate, self._start) for at, each in sorted(functions.items())}
        own = placed[entry]
        return Kernel.of(
            [instruction for address, each in placed.items() for instruction in each or functions[address]],
            entry,
            notes,
            name=name,
            arch=self.arch,
            place=self._start or next((each.place for each in own or () if each.place.line), Place(name, 0)),
            descriptor=descriptor,
            image=self.image,
            relocations=self.relocations,
            has_lines=own is not None,
        )

    def _entry(self, name: str) -> int:
        address = self._symbols[f"{name}.kd"].st_value
        return address + struct.unpack_from("<q", self.image, address + 16)[0]

    @functools.cached_property
    def _sizes(self) -> dict[int, int]:
        """Of each function, by its address. Hand-written assembly may give none: it then runs to the next function."""
        sizes = dict.fromkeys(map(self._entry, self), 0)
        sizes |= {each.st_value: each.st_size for each in self._symbols.values() if each.st_info.type == "STT_FUNC"}
        text = self._elf.get_section_by_name(".text")
        starts = sorted([*sizes, text["sh_addr"] + text["sh_size"]])
        return {at: size or starts[bisect.bisect(starts, at)] - at for at, size in sizes.items()}

    @functools.cached_property
    def _lines(self) -> SourceLines:
        return SourceLines(self._elf)

    def _function(self, address: int, lanes: int) -> list[Instruction]:
        code = self.image[address : address + self._sizes[address]]
        return _without_padding(list(disassemble(code, address, self.arch, lanes)), self.arch)


def _open(data: bytes) -> ELFFile:
    if (elf := ELFFile(io.BytesIO(data)))["e_type"] != "ET_DYN":
        raise RooflabError("the code object is not linked; link it with `ld.lld -shared`")
    return elf


def _kernel_notes(elf: ELFFile) -> Iterator[dict[str, Any]]:
    for segment in elf.iter_segments("PT_NOTE"):
        for note in segment.iter_notes():
            if note["n_type"] == _METADATA_NOTE:
                yield from msgspec.msgpack.decode(note["n_descdata"])["amdhsa.kernels"]


def _loaded(elf: ELFFile) -> tuple[bytes, tuple[int, ...]]:
    """The image as it would lie at address 0, and the offsets of the pointers in it."""
    segments = list(elf.iter_segments("PT_LOAD"))
    # A scalar load may read a little past the last constant.
    if (size := max(each["p_vaddr"] + each["p_memsz"] for each in segments) + 64) > LIMIT_BYTES:
        raise RooflabError(
            f"the code object loads {size / 2**30:.1f} GiB, and the limit is {LIMIT_BYTES / 2**30:g} GiB"
        )
    image, pointers = bytearray(size), []
    for segment in segments:
        memoryview(image)[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
    for section in elf.iter_sections("SHT_RELA"):
        symbols = elf.get_section(section["sh_link"])
        for each in section.iter_relocations():
            symbol, kind = symbols.get_symbol(each["r_info_sym"]), each["r_info_type"]
            if kind not in (_ABSOLUTE_64, _RELATIVE_64) or (symbol.name and symbol["st_shndx"] == "SHN_UNDEF"):
                raise RooflabError(f"the code object needs {symbol.name or f'relocation {kind}'} from its loader")
            struct.pack_into("<Q", image, each["r_offset"], symbol["st_value"] + each["r_addend"])
            pointers.append(each["r_offset"])
    return bytes(image), tuple(pointers)


def _descriptor(image: bytes, address: int, arch: str) -> dict[str, int]:
    """The settings under the names that assembly gives them. `next_free_vgpr` is rounded up to whole blocks."""
    lds, scratch, resources, more, properties, preload = struct.unpack_from("<II40xIIHH", image, address)
    is_cdna, is_wave32 = arch.startswith("gfx9"), properties >> 10 & 1
    settings = {
        "group_segment_fixed_size": lds,
        "private_segment_fixed_size": scratch,
        "next_free_vgpr": ((resources & 63) + 1) * (8 if is_cdna or is_wave32 else 4),
        "float_denorm_mode_32": resources >> 16 & 3,
        "ieee_mode": resources >> 23 & 1,
        "fp16_overflow": resources >> 26 & 1,
        "user_sgpr_count": more >> 1 & 31,
        "system_vgpr_workitem_id": more >> 11 & 3,
        "user_sgpr_kernarg_preload_length": preload & 127,
        "user_sgpr_kernarg_preload_offset": preload >> 7,
    }
    settings |= {f"user_sgpr_{name}": properties >> bit & 1 for bit, name in enumerate(_USER_SGPRS)}
    settings |= {f"system_sgpr_workgroup_id_{axis}": more >> bit & 1 for bit, axis in enumerate("xyz", 7)}
    return (
        settings
        if is_cdna
        else settings | {"wavefront_size32": is_wave32, "workgroup_processor_mode": resources >> 29 & 1}
    )


def _without_padding(function: Sequence[Instruction], arch: str) -> list[Instruction]:
    """Without the no-ops that the assembler adds to align code: after a branch, and on RDNA before a loop.

    RDNA's compiler has no other use for them there. On CDNA, a no-op before a loop may cover a hazard.
    """
    loops = {each.target for each in function if each.target is not None and each.target <= each.address}
    aligned = {at for at in loops if at % _LOOP_ALIGNMENT == 0 and not arch.startswith("gfx9")}
    targets, kept, is_dead = {each.target for each in function}, list[Instruction](), False
    for each in function:
        while each.address in aligned and kept and kept[-1].text in _PADDING and kept[-1].address not in targets:
            kept.pop()
        is_dead = is_dead and each.text in _PADDING and each.address not in targets
        if not is_dead:
            kept.append(each)
            is_dead = each.name in ("s_branch", "s_endpgm", "s_setpc_b64")
    return kept
