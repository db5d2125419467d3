"""The source lines of a code object's instructions, from its DWARF."""

import bisect
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from rooflab.isa.instructions import Instruction
from rooflab.isa.places import Locate, Place


class _LineRow(NamedTuple):
    """The code from `address` on is at this `column` of the first of `frames`. The others are its inlined callers.

    `builtins` are those of the inlined functions whose names are reserved for the compiler and its headers.
    """

    address: int
    frames: list[Place]
    column: int
    builtins: tuple[str, ...]


class SourceLines:
    def __init__(self, elf: ELFFile) -> None:
        self._rows: list[_LineRow] = []
        if elf.get_section_by_name(".debug_line") and elf.get_section_by_name(".debug_info"):
            dwarf = elf.get_dwarf_info(relocate_dwarf_sections=False)
            self._rows = sorted(
                (row for unit in dwarf.iter_CUs() for row in _rows(dwarf, unit)), key=lambda row: row.address
            )
        self._addresses = [row.address for row in self._rows]

    def placed(self, function: Sequence[Instruction], locate: Locate, start: Place | None) -> list[Instruction] | None:
        """The instructions with their places, or None if none has one. One without keeps the place before it."""
        place, column, has_lines, found = start or Place("", 0), 0, False, []
        at = bisect.bisect_left(self._addresses, function[0].address) if function else 0
        builtins, merged = tuple[str, ...](), False
        for instruction in function:
            while at < len(self._rows) and (row := self._rows[at]).address <= instruction.address:
                if known := locate(row.frames):
                    place, column, has_lines = known, row.column, True
                builtins, merged = row.builtins, not (row.column and all(each.line for each in row.frames))
                at += 1
            found.append(instruction._replace(place=place, column=column, builtins=builtins, merged=merged))
        return found if has_lines else None


def _rows(dwarf: Any, unit: Any) -> Iterator[_LineRow]:
    program = dwarf.line_program_for_CU(unit)
    if program is None:
        return
    states = [each.state for each in program.get_entries() if each.state and not each.state.end_sequence]
    states.sort(key=lambda state: state.address)
    files, addresses = _files(program, unit), [state.address for state in states]
    callers: list[list[Place]] = [[] for _ in states]
    builtins: list[tuple[str, ...]] = [()] * len(states)
    for entry in unit.iter_DIEs():  # A call comes before those that are inlined into it.
        if entry.tag == "DW_TAG_inlined_subroutine" and "DW_AT_call_file" in entry.attributes:
            line = entry.attributes.get("DW_AT_call_line")
            caller = Place(files[entry.attributes["DW_AT_call_file"].value], line.value if line else 0)
            name = entry.get_DIE_from_attribute("DW_AT_abstract_origin").attributes.get("DW_AT_name")
            builtin = (os.fsdecode(name.value),) if name and name.value.startswith(b"__") else ()
            for low, high in _ranges(dwarf, unit, entry):
                for row in range(bisect.bisect_left(addresses, low), bisect.bisect_left(addresses, high)):
                    callers[row].insert(0, caller)
                    builtins[row] += builtin
    for state, outer, names in zip(states, callers, builtins, strict=True):
        # For code that has no location at all, LLVM gives line 0 and keeps the column. Merged code has neither.
        if state.line or not state.column:
            yield _LineRow(state.address, [Place(files[state.file], state.line), *outer], state.column, names)


def _files(program: Any, unit: Any) -> dict[int, str]:
    """Before DWARF 5, files count from 1, and folder 0 is the one that was compiled in."""
    folders, first = list(program["include_directory"]), int(program["version"] < 5)
    if first:
        compiled_in = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
        folders.insert(0, compiled_in.value if compiled_in else b"")
    return {
        number: os.fsdecode(
            os.path.normpath(os.path.join(folders[0], folders[each.dir_index] if each.dir_index else b"", each.name))
        )
        for number, each in enumerate(program["file_entry"], first)
    }


def _ranges(dwarf: Any, unit: Any, entry: Any) -> Iterator[tuple[int, int]]:
    attributes = entry.attributes
    if "DW_AT_low_pc" in attributes:
        low, high = attributes["DW_AT_low_pc"].value, attributes["DW_AT_high_pc"]
        yield low, high.value + (0 if high.form.startswith("DW_FORM_addr") else low)
    elif "DW_AT_ranges" in attributes:
        unit_start = unit.get_top_DIE().attributes.get("DW_AT_low_pc")
        base = unit_start.value if unit_start else 0
        for each in dwarf.range_lists().get_range_list_at_offset(attributes["DW_AT_ranges"].value, unit):
            if hasattr(each, "base_address"):
                base = each.base_address
            else:
                origin = 0 if each.is_absolute else base
                yield origin + each.begin_offset, origin + each.end_offset
