"""The width at which most of a launch's bytes are loaded, and the finding if that is narrow."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rooflab.checks.front_end import Load
from rooflab.checks.rules import Fault
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place

_NARROW_BITS = 32


def weigh_loads(
    kernel: Kernel, loads: Sequence[Load], loaded: Mapping[int, float] | None
) -> tuple[int | None, list[Fault]]:
    """The width in bits at which most bytes are loaded, and the faults if that is narrow.

    `loaded` has the bytes that a run counted for each instruction. Without them, the innermost loops' loads are used.
    """
    weights = {load: loaded.get(load.instruction, 0) for load in loads} if loaded else {}
    if not any(weights.values()):
        depths = {load: kernel.instructions[load.instruction].loop_depth for load in loads}
        deepest = max(depths.values(), default=0)
        weights = {load: load.bits for load, depth in depths.items() if depth == deepest}
    if not (total := sum(weights.values())):
        return None, []
    widths = {load.width for load in weights}
    bulk = max(width for width in widths if 2 * sum(w for load, w in weights.items() if load.width >= width) > total)
    if bulk > _NARROW_BITS:
        return bulk, []
    narrow: dict[tuple[Place, int, str], float] = defaultdict(float)
    for load, weight in weights.items():
        narrow[load.place, load.width, load.fix] += weight * (load.width <= bulk)
    place, width, fix = max(narrow, key=narrow.__getitem__)
    message = f"about {sum(narrow.values()) / total:.0%} of the bytes are loaded {bulk} bits a lane or fewer"
    return bulk, [Fault("narrow-loads", place, message, f"{128 // width}x the load instructions of 128-bit loads", fix)]
