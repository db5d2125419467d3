"""What can be read from a kernel's machine code and its dispatch, without running it."""

import functools
import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace

from rooflab.hardware.occupancy import Occupancy, occupancy
from rooflab.isa.instructions import is_full_rate
from rooflab.isa.kernel import Kernel

_NEWEST_LLVM = "3.9"


@dataclass(frozen=True)
class Figures:
    """A figure that is not known is None. `vgprs` counts all vector registers of a lane, `agprs` among them.

    `load_widths` counts global loads by their bits a lane. `full_rate` says whether every matrix instruction is the
    fastest that the target has for its operands, which are of 16 bits or fewer. `lds_bytes` is static and dynamic.
    """

    matrix_instructions: dict[str, int] = field(default_factory=dict)
    full_rate: bool | None = None
    vgprs: int | None = None
    agprs: int | None = None
    sgprs: int | None = None
    spills: int | None = None
    scratch_bytes: int | None = None
    lds_bytes: int | None = None
    waves_per_simd: int | None = None
    limiter: str | None = None
    load_widths: dict[int, int] = field(default_factory=dict)
    code_hash: str | None = None
    instruction_counts: dict[str, int] = field(default_factory=dict, repr=False)


@functools.lru_cache(maxsize=64)
def figures_of(kernel: Kernel, waves: int, dynamic_lds_bytes: int, triton: str | None) -> Figures:
    """For workgroups of this many `waves`. `triton` is the version whose LLVM's occupancy rules apply."""
    instructions, counts, arch = kernel.instructions, kernel.metadata, kernel.architecture
    names = dict(Counter(each.name for each in instructions).most_common())
    is_matrix = {each.name for each in instructions if each.decoded.unit == "matrix"}
    matrix = {name: count for name, count in names.items() if name in is_matrix}
    scratch = counts.get("private_segment_fixed_size")
    figures = Figures(
        matrix_instructions=matrix,
        full_rate=all(is_full_rate(name, arch) for name in matrix) if matrix else None,
        vgprs=counts.get("vgpr_count"),
        agprs=counts.get("agpr_count", 0 if arch.is_amd else None),
        sgprs=counts.get("sgpr_count"),
        # Without scratch memory, what LLVM counts as spills went to spare AGPRs, at the cost of a move.
        spills=counts.get("vgpr_spill_count") if scratch != 0 else 0,
        scratch_bytes=scratch,
        lds_bytes=kernel.static_lds_bytes + dynamic_lds_bytes,
        load_widths=dict(
            sorted(Counter(each.decoded.bits for each in instructions if each.decoded.is_global_load).items())
        ),
        instruction_counts=names,
    )
    held = residency(kernel, figures, waves, triton)
    return replace(
        figures,
        code_hash=_code_hash(kernel, figures, waves),
        waves_per_simd=held.waves_per_simd if held else None,
        limiter=held.limiter if held else None,
    )


def _code_hash(kernel: Kernel, figures: Figures, waves: int) -> str:
    """It leaves out names and lines, so a kernel that was only moved or renamed keeps it. Stored results hold it."""
    code = "\n".join(each.text for each in kernel.instructions).replace(f"{kernel.name}_param", "param")
    counts = ", ".join(
        f"{name}={getattr(figures, name)}" for name in ("vgprs", "spills", "scratch_bytes", "agprs", "sgprs")
    )
    code += f"({kernel.arch!r}, {waves}, {figures.lds_bytes}, Registers({counts}))"
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def residency(
    kernel: Kernel, figures: Figures, waves: int, triton: str | None, padded: bool = True
) -> Occupancy | None:
    """The launch's occupancy. If `padded`, it counts the registers that the compiler reserved to cap the waves."""
    if not kernel.architecture.resources or figures.vgprs is None:
        return None
    # A code object gives the reserved registers only in blocks of eight.
    used, reserved = (-(-count // 8) * 8 for count in (figures.vgprs, kernel.descriptor.get("next_free_vgpr", 0)))
    vgprs = reserved if padded and reserved > used else figures.vgprs
    use = {"vgprs": vgprs, "sgprs": figures.sgprs or 0, "lds_bytes": figures.lds_bytes or 0}
    return occupancy(kernel.architecture, **use, num_warps=waves, triton=triton or _NEWEST_LLVM)
