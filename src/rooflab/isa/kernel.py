"""A Kernel is what a card is given: instructions, a descriptor, parameters and constants. Both readers build one."""

import functools
import linecache
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rooflab.hardware.architectures import Architecture, architecture_or_guess
from rooflab.isa.control_flow import ControlFlow
from rooflab.isa.instructions import Instruction
from rooflab.isa.places import Place

# How the names of the instructions that branch or return begin: AMD's, then PTX's.
_TRANSFERS = ("s_branch", "s_cbranch", "s_setpc", "s_set_pc", "s_endpgm", "bra", "ret", "exit")
# A long branch reads the program counter at most this many instructions before it jumps.
_LONG_BRANCH = 8


class Parameter(NamedTuple):
    """Where a kernel finds one argument. `kind` is `global_buffer`, `by_value`, or a name that starts `hidden_`."""

    offset: int
    size: int
    kind: str
    name: str = ""


@dataclass(frozen=True, eq=False)
class Kernel:
    """`instructions` has the kernel's own and those of the functions that it may call. It starts at the index `entry`.

    `descriptor` holds the `.amdhsa_*` settings and `metadata` the counts of the notes, such as `vgpr_count`, each
    without its prefix. `image` is the memory that the code addresses relative to the program counter, with its
    constants. The loader adds the image's own address to the 64-bit word at each of the offsets in `relocations`.

    `place` is the kernel's definition. Unless it `has_lines`, each instruction's place is its number, counted from 1,
    in a file that is named after the kernel.
    """

    instructions: tuple[Instruction, ...] = ()
    name: str = ""
    arch: str = ""
    place: Place = Place("", 0)  # noqa: RUF009  (a tuple)
    entry: int = 0
    descriptor: Mapping[str, int] = field(default_factory=dict)
    metadata: Mapping[str, int] = field(default_factory=dict)
    parameters: tuple[Parameter, ...] = ()
    image: bytes = b""
    relocations: tuple[int, ...] = ()
    has_lines: bool = True
    flow: ControlFlow = field(default_factory=lambda: ControlFlow(()))

    @classmethod
    def of(
        cls, instructions: Sequence[Instruction], entry_address: int, notes: Mapping[str, Any], **fields: Any
    ) -> "Kernel":
        """With its control flow worked out. `notes` is the kernel's item of `amdhsa.kernels`."""
        found, indices = list(instructions), {each.address: index for index, each in enumerate(instructions)}
        settings = fields.get("descriptor", {})
        # gfx90a reaches scratch with buffer instructions that take no offset for each lane.
        spills_to_buffer = settings.get("user_sgpr_private_segment_buffer") and settings.get(
            "private_segment_fixed_size"
        )
        for index, each in enumerate(found):
            if each.name.startswith(("s_setpc", "s_set_pc")):
                found[index] = each._replace(
                    target=_long_branch_target(found[max(0, index - _LONG_BRANCH) : index + 1])
                )
            elif each.name == "s_setvskip" and each.operands[0] != "0":
                found[index] = each._replace(target=_end_of_skip(found, index))
            elif each.name.startswith("buffer") and "off" in each.operands and spills_to_buffer:
                found[index] = each._replace(is_spill=True)
        if not fields.get("has_lines", True):
            found = [each._replace(place=Place(fields["name"], number)) for number, each in enumerate(found, 1)]
        flow = ControlFlow([_successors(found, indices, index) for index in range(len(found))])
        for block in flow.blocks.values():
            if depth := flow.depth(block.start):
                found[block.start : block.stop] = [found[index]._replace(loop_depth=depth) for index in block]
        return cls(
            tuple(found),
            entry=indices.get(entry_address, 0),
            metadata={key[1:]: value for key, value in notes.items() if isinstance(value, int)},
            parameters=tuple(
                Parameter(each[".offset"], each[".size"], each[".value_kind"], each.get(".name", ""))
                for each in notes.get(".args", ())
            ),
            flow=flow,
            **fields,
        )

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The target, with the wave size that the kernel was compiled for: RDNA runs waves of 32 or of 64 lanes."""
        arch = architecture_or_guess(self.arch)
        return replace(arch, wave_size=64) if arch.is_rdna and self.descriptor.get("wavefront_size32") == 0 else arch

    @property
    def static_lds_bytes(self) -> int:
        return self.descriptor.get("group_segment_fixed_size", 0)

    @functools.cached_property
    def index_at(self) -> dict[int, int]:
        """Each instruction's index, by its address."""
        return {each.address: index for index, each in enumerate(self.instructions)}

    def successors(self, index: int) -> tuple[int, ...]:
        """The instructions that may run right after this one. A call is stepped over."""
        block = self.flow.block_at(index)
        return self.flow.after[block.start] if index == block[-1] else (index + 1,)

    def statement(self, index: int) -> Hashable:
        """Equal for the instructions that one load or store of the source may have become.

        That is their line. Without lines, it is their innermost loop.
        """
        return self.instructions[index].place if self.has_lines else self.flow.loop_at(index)

    def source(self, place: Place) -> str:
        """The text of a source line, or without lines the instruction's."""
        if not self.has_lines and place.file == self.name and 0 < place.line <= len(self.instructions):
            return self.instructions[place.line - 1].text
        return linecache.getline(*place).strip()

    @functools.cached_property
    def retry_loops(self) -> dict[int, int | None]:
        """Each compare-and-swap in a loop, by index, with the load before the loop that fetches its first guess."""
        loops: dict[int, int | None] = {}
        load = None
        for index, each in enumerate(self.instructions):
            if "_atomic_cmpswap" in each.name and each.loop_depth:
                loops[index] = load if load is not None and self.belong_together(load, index) else None
                load = None
            elif each.name.startswith(("global_load", "flat_load")):
                load = index
        return loops

    def belong_together(self, load: int, atomic: int) -> bool:
        """Whether a load may be part of an atomic: it has the atomic's line, or without lines its address registers."""
        first, second = self.instructions[load], self.instructions[atomic]
        return first.place == second.place if self.has_lines else has_address_of(first, second)


def has_address_of(load: Instruction, atomic: Instruction) -> bool:
    return {operand for operand in load.operands[1:] if operand[0] in "sv"} <= set(atomic.operands)


def _long_branch_target(instructions: Sequence[Instruction]) -> int | None:
    """A branch too long for 16 bits adds its distance to the program counter. Any other `s_setpc` returns."""
    pair, start = instructions[-1].operands[:1], None
    for each in instructions:
        if each.name.startswith(("s_getpc", "s_get_pc")) and each.operands == pair:
            start = each.address + 4
        elif start is not None and each.name in ("s_add_u32", "s_add_co_u32"):
            text = each.operands[-1]
            distance = int(text, 0) if text.lstrip("-")[:1].isdigit() else each.literal
            return None if distance is None else start + (distance + 2**31) % 2**32 - 2**31
    return None


def _end_of_skip(instructions: Sequence[Instruction], index: int) -> int | None:
    """The address of the next `s_setvskip`, if there are only vector instructions and no-ops before it."""
    rest = (instructions[at] for at in range(index + 1, len(instructions)))
    end = next((each for each in rest if each.name.startswith("s_") and each.name != "s_nop"), None)
    return end.address if end and end.name == "s_setvskip" else None


def _successors(instructions: Sequence[Instruction], indices: Mapping[int, int], index: int) -> tuple[int, ...]:
    instruction = instructions[index]
    name, following = instruction.name, (index + 1,) if index + 1 < len(instructions) else ()
    if name == "s_setvskip" and instruction.target is not None:
        return tuple(dict.fromkeys([indices[instruction.target], *following]))
    if not name.startswith(_TRANSFERS):
        return following
    target = None if instruction.target is None else indices.get(instruction.target)
    is_conditional = name.startswith("s_cbranch") or "@" in instruction.text
    if target is not None:
        return (target, *following) if is_conditional else (target,)
    return following if is_conditional or name.startswith(("s_branch", "bra")) else ()
