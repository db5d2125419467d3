"""Which writes a loaded value can reach. A wave that loads a value and never writes anything from it has no race."""

from collections.abc import Mapping

from rooflab.emulator.code import Step
from rooflab.emulator.registers import EXEC
from rooflab.isa.kernel import Kernel


def writes_reached(kernel: Kernel, steps: Mapping[int, Step], load: int) -> set[int] | None:
    """The stores and atomics that depend on this load. None if its value cannot be followed, into a call or memory."""
    reached: set[int] = set()
    seen: dict[int, frozenset[int]] = {}
    work = [(load + 1, frozenset(key for key, _ in steps[load].writes))]
    if steps[load].writes_lds:
        return None
    while work:
        index, holding = work.pop()
        if index not in steps or holding <= seen.get(index, frozenset()):
            continue
        step = steps[index]
        seen[index] = holding = holding | seen.get(index, frozenset())
        uses = any(key in holding for key, _ in step.reads)
        if step.name in ("s_swappc_b64", "s_setpc_b64") or (uses and step.name.startswith("scratch")):
            return None
        if (uses or EXEC in holding) and (step.writes_lds or step.decoded.effect in ("store", "atomic")):
            reached.add(index)
        written = {key for key, _ in step.writes} | ({EXEC} if "cbranch" in step.name and uses else set())
        holding = holding | written if uses else holding - (written - {EXEC})
        work += [(following, holding) for following in kernel.successors(index)]
    return reached
