"""The rules that need no run: the card's limits, spills, occupancy and the size of the grid."""

import math
from collections import Counter
from collections.abc import Iterator

from rooflab.checks.figures import Figures, residency
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.rules import Fault
from rooflab.emulator.dispatch import Dispatch
from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import Target
from rooflab.isa.kernel import Kernel

# An instruction can name no more vector registers than this, on any GPU.
_ADDRESSABLE_VGPRS = 256
_LIMITERS = {"vgprs": "vector registers", "sgprs": "scalar registers", "lds": "LDS"}


def static_faults(
    kernel: Kernel, dispatch: Dispatch, figures: Figures, target: Target, front_end: FrontEnd
) -> Iterator[Fault]:
    waves = dispatch.waves(kernel.architecture.wave_size)
    yield from _occupancy(kernel, figures, waves, front_end)
    yield from _limits(kernel, dispatch, figures, front_end)
    yield from _spills(kernel, figures, waves, front_end)
    yield from _small_grid(dispatch, target, front_end)


def _limits(kernel: Kernel, dispatch: Dispatch, figures: Figures, front_end: FrontEnd) -> Iterator[Fault]:
    arch, threads, group = kernel.architecture, dispatch.threads, front_end.workgroup
    if (used := figures.lds_bytes or 0) > arch.lds_bytes:
        message = f"needs {used:,} bytes of LDS (shared memory), and {arch} gives a workgroup {arch.lds_bytes:,}"
        yield Fault("lds-overflow", None, message, front_end.when_too_large, front_end.fixes["lds-overflow"])
    if threads > MAX_THREADS:
        asked = front_end.waves(dispatch.waves(arch.wave_size))
        message = f"{asked} of {arch.wave_size} lanes is {threads} threads, past {MAX_THREADS}"
        fix = f"use {front_end.waves(MAX_THREADS // arch.wave_size)} or fewer"
        yield Fault("too-many-threads", None, message, front_end.when_too_large, fix)
    for axis, (count, size) in enumerate(zip(dispatch.grid, dispatch.block, strict=True)):
        most = arch.max_grid(size)[axis]
        if arch.is_amd:  # HIP counts the threads along each axis in 32 bits.
            most = min(most, (2**32 - 1) // size)
        if count > most:
            of = f" of {size} threads" if arch.is_amd and not axis else ""
            message = f"axis {axis} of the grid has {count:,} {group}s{of}, and {arch} takes {most:,}"
            fix = f"give each {group} {math.ceil(count / most)} times the work or more, or "
            fix += "put this axis first" if axis else f"spread the {group}s over a second axis"
            yield Fault("grid-too-large", None, message, "it compiles, but the launch is refused", fix)


def _spills(kernel: Kernel, figures: Figures, waves: int, front_end: FrontEnd) -> Iterator[Fault]:
    if not figures.spills:
        return
    arch, moves = kernel.architecture, [each for each in kernel.instructions if each.decoded.is_scratch]
    hot = Counter(each.place for each in moves if each.loop_depth)
    busiest = (hot or Counter(each.place for each in moves)).most_common(1)
    where = f", moved by {len(moves)} instructions, {hot.total()} of them in loops" if moves else ""
    # A workgroup's waves share the registers of four SIMDs.
    has_room = not arch.resources or waves * _ADDRESSABLE_VGPRS < 4 * arch.resources.registers
    yield Fault(
        "spills",
        busiest[0][0] if busiest else None,
        f"{figures.spills} registers spill to memory, beyond the {figures.vgprs} in use",
        f"{figures.scratch_bytes:,} bytes a lane in scratch memory{where}",
        front_end.fewer_registers(2 * waves if 2 * waves * arch.wave_size <= MAX_THREADS else None, has_room),
    )


def _occupancy(kernel: Kernel, figures: Figures, waves: int, front_end: FrontEnd) -> Iterator[Fault]:
    held, unpadded = (residency(kernel, figures, waves, front_end.triton, padded) for padded in (True, False))
    if held is None or unpadded is None or not 0 < held.waves_per_simd < held.max_waves_per_simd:
        return
    limiter, fix = (
        _LIMITERS.get(held.limiter, front_end.block_size),
        held.next_step.replace("num_warps", front_end.block_size),
    )
    if held.limiter == "vgprs" and held.waves_per_simd < unpadded.waves_per_simd:
        limiter, fix = front_end.occupancy_cap()
    message = f"{held.waves_per_simd} of {held.max_waves_per_simd} waves a SIMD, limited by {limiter}"
    cost = "fewer waves hide less memory latency; large matrix tiles are often worth that"
    yield Fault("occupancy", None, message, cost, fix)


def _small_grid(dispatch: Dispatch, target: Target, front_end: FrontEnd) -> Iterator[Fault]:
    grid, units = dispatch.workgroups, target.multiprocessors
    if 0 < grid < units:
        unit = "SMs" if not target.is_amd else "CUs" if units == target.compute_units else "pairs of CUs"
        cost = f"at least {100 * (units - grid) // units}% of the GPU is idle during this launch"
        yield Fault("small-grid", None, f"a grid of {grid} for {units} {unit}", cost, front_end.fixes["small-grid"])
