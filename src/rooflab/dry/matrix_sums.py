"""Chooses how an emulated launch's matrix instructions add: exactly as the card does, or fast, with the CPU's BLAS.

The choice depends on counts of multiply-adds, never on time, and holds for the whole launch.
"""

from typing import Literal

from rooflab.checks.front_end import FrontEnd
from rooflab.dry.length import length_of
from rooflab.emulator.code import Code, Step
from rooflab.emulator.instructions.sums import is_modelled
from rooflab.emulator.machine import Machine

MatrixSums = Literal["auto", "exact", "fast"]

MOST_EXACT = 2**22
# Results that a script compares bit for bit come from the same inputs. So a launch follows the earlier ones that were
# given any of its buffers: always if they were fast, and up to this size if they were exact.
MOST_TO_MATCH = 2**29
# Unrolling and pipelining copy a loop's body, and a short loop does not execute every copy.
_COPIES = 6


def choose_sums(machine: Machine, front_end: FrontEnd, asked: MatrixSums) -> str | None:
    """Sets the machine's method, and returns its name. None if no matrix instruction of the kernel adds floats."""
    if not (steps := _float_products(machine.code)):
        return None
    buffers = [allocation for _, allocation in machine.pointers if allocation]
    earlier = {each.exact_sums for each in buffers}
    if not is_modelled(machine.code.architecture):
        machine.exact_sums = False
    elif asked != "auto":
        machine.exact_sums = asked == "exact"
    else:
        most = MOST_TO_MATCH if True in earlier else MOST_EXACT
        machine.exact_sums = False not in earlier and _is_within(machine, front_end, steps, most)
    for each in buffers:
        if each.exact_sums is None:  # The first choice stays, so that a launch that is repeated chooses as before.
            each.exact_sums = machine.exact_sums
    return "exact" if machine.exact_sums else "fast"


def _float_products(code: Code) -> list[Step]:
    if _float_products not in code.memo:
        steps = code.all_steps() if any(each.decoded.unit == "matrix" for each in code.instructions) else []
        code.memo[_float_products] = [each for each in steps if each.unit == "matrix" and "_i32_" not in each.name]
    return code.memo[_float_products]


def _is_within(machine: Machine, front_end: FrontEnd, steps: list[Step], most: int) -> bool:
    """A dry run counts the iterations, unless the launch would be far too large even with one."""
    once = sum(step.flops for step in steps) // 2 * machine.count * machine.setup.waves
    if once > _COPIES * most or not machine.code.flow.loops:
        return once <= most
    length = length_of(machine, front_end, with_values=True)
    return length is not None and length.matrix_flops <= 2 * most
