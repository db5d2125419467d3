"""What a front end declares to the checks: its compiler's habits, its own rules, and the words of its advice.

The defaults suit code of unknown origin: they excuse nothing, and use the words of AMD's ISA guides.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from rooflab.checks.figures import Figures
from rooflab.checks.rules import Fault
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place

# By rule, or for a rule that has several causes, by cause.
_FIXES = {
    "out-of-bounds": "guard the access with a bounds check, or correct its index",
    "offset-overflow": "compute the offset in 64 bits",
    "outside-view": "guard the access with a bounds check; if it is meant, pass the whole buffer",
    "freed memory": "keep what a stored pointer points to alive until the kernel has run",
    "race between waves": "put a barrier between the two, or keep the value in a register",
    "race between workgroups": "give each workgroup its own elements, or use an atomic or a second kernel",
    "race past a barrier": "use a barrier with fences for global memory, as `__syncthreads` is",
    "race without a release": "make the atomic that signals a release, at the scope of the device",
    "race without an acquire": "make the atomic that waits an acquire, at the scope of the device",
    "race between lanes": "let only one lane store to each address",
    "lost update": "use an atomic",
    "hazard": "in assembly, add `s_nop` between the two; otherwise the compiler is at fault, so try another version",
    "lane-mask": "keep masks and ballots in 64 bits, and build lane bits from a 64-bit 1",
    "divergent-barrier": "move the barrier out of the condition, so that every thread reaches it",
    "inactive lane": "keep every lane running up to the shuffle, and give those without work a neutral value",
    "race in LDS": "put a barrier between the two, or let only one wave write",
    "missing-wait": "in assembly, add the wait; otherwise the compiler is at fault, so try another version",
    "deadlock": "release every lock that is taken, and wait only for workgroups with lower ids, which have started",
    "uninitialized": "write it before it is read, or keep the read to the part that was written",
    "device-assert": "correct the inputs or the assertion",
    "unsupported-instruction": "report the instruction to rooflab's maintainers",
    "bank-conflicts": "pad or swizzle the layout in LDS",
    "uncoalesced": "let neighbouring lanes access neighbouring addresses",
    "narrow-loads": "let each lane load 16 consecutive, aligned bytes at once",
    "lds-overflow": "use less LDS in each workgroup",
    "small-grid": "give each workgroup less work, or batch more work into the launch",
}


class Load(NamedTuple):
    """A load that could be wider. It loads `width` bits at a time, and `bits` in all, for each lane."""

    instruction: int
    place: Place
    width: int
    bits: float
    fix: str


class LdsLayout(NamedTuple):
    """`starts` has the offset of each variable or gap in LDS, and then their end.

    `variables` names the variable at each address of an instruction, in any order. Equal names mean one variable.
    """

    starts: Sequence[int]
    variables: Mapping[int, Sequence[str]]


class FrontEnd:
    """One launch's front end. A subclass overrides what is particular to it."""

    # What findings call a workgroup, an allocation, and the number of waves in a workgroup.
    workgroup, buffer, block_size = "workgroup", "buffer", "workgroup size"
    fixes: Mapping[str, str] = MappingProxyType(_FIXES)
    # What happens to a launch that needs more LDS or threads than the card has.
    when_too_large = "it compiles, but the launch is refused"
    # How to make values known to a dry run, when it has had to guess at them.
    how_to_give_values = "give them in a small buffer that no kernel writes"

    # The offset by which the compiler masks a lane of a buffer instruction. If it has one, any other offset past the
    # end of a descriptor that has no real size is out of bounds. Otherwise every such offset is taken as a mask.
    masked_offset: int | None = None
    # Whether waves that store to one LDS address with one instruction are known to store the same value. A wave
    # then cannot race with the others on the bytes that it stores itself.
    repeats_lds_stores = False
    # Whether waves may load what only another wave uses. Such a load is then no race.
    repeats_loads = False
    # The LDS address to which the compiler sends the waves that have nothing to copy, if it does that.
    parking_address: int | None = None
    # The kernel's variables in LDS, if its compiler has told.
    lds_layout: LdsLayout | None = None

    # These rules need the compiler's IR, so a front end runs them in `faults` or not at all.
    rules_not_run: tuple[str, ...] = (
        "fp32-dot", "no-matrix-core", "fp8-flavour", "fp8-range", "atomic-loop", "atomic-fences", "missing-other",
    )  # fmt: skip
    # LLVM's occupancy rules changed after the release that Triton 3.8 has. None stands for the newer ones.
    triton: str | None = None

    def faults(self, figures: Figures) -> Iterator[Fault]:
        """What the front end's own rules find."""
        yield from ()

    def loads(self, kernel: Kernel) -> Iterator[Load]:
        """The loads that `narrow-loads` weighs. The first guess of a compare-and-swap loop cannot be any wider."""
        guesses = set(kernel.retry_loops.values())
        for index, each in enumerate(kernel.instructions):
            if each.decoded.is_global_load and index not in guesses:
                yield Load(index, each.place, each.decoded.bits, each.decoded.bits, self.fixes["narrow-loads"])

    def waves(self, count: int) -> str:
        """A workgroup of this many waves, as the user would ask for it."""
        return f"{count} waves"

    def fewer_registers(self, more_waves: int | None, more_waves_have_more: bool) -> str:
        """The fix for spills. A workgroup could have `more_waves`, which may have more registers between them."""
        return "keep fewer values live in each lane, or allow it more registers with a smaller workgroup"

    def occupancy_cap(self) -> tuple[str, str]:
        """What made the compiler reserve registers that the kernel does not use, and how to undo that."""
        return "the waves that the kernel asks for", "ask for more waves a SIMD, or for no limit"

    def loop_statement(self, place: Place) -> Place:
        """The line of the loop whose branch has this place."""
        return place

    def assertion(self, text: str) -> tuple[str, int | None]:
        """From what a failed assertion sent to the host: its message, and its line if the text names one."""
        return text, None
