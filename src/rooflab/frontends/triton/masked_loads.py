"""Finds a masked load with no `other` whose masked lanes go into a reduction, a scan or a product.

Triton leaves those lanes undefined. Its code for AMD gives them zeros, so only the IR shows the fault.
"""

import re
from collections.abc import Iterator, Sequence

from rooflab.checks.rules import Fault
from rooflab.frontends.triton import ir
from rooflab.frontends.triton.ir import Operation

_ELEMENTWISE = re.compile(r"arith\.(?!select)|math\.|merge|tt\.(fp_to_fp|bitcast|extern_elementwise|precise_|clampf)")
_COST = "this Triton gives them zeros on AMD, but the language does not promise that, and zero suits only a sum"


def _axis(operation: Operation) -> int:
    return int(re.findall(r"axis = (\d+)", operation.text)[0])


def _along(start: Operation, axis: int | None) -> Iterator[tuple[Operation, int | None]]:
    """What a tile's elements along an axis come from one by one, and the axis that it is there. None is any axis."""
    found = [(start, axis)]
    seen = set(found)
    for operation, axis in found:
        yield operation, axis
        name, text = operation.name, operation.text
        if name == "tt.reshape" and len(operation.shape) == 1:
            axis = None
        elif name == "tt.trans" and axis is not None:
            axis = int(re.findall(r"\d+", text.partition("array<i32:")[2])[axis])
        elif name == "tt.expand_dims" and axis is not None:
            if axis == _axis(operation):
                continue
            axis -= axis > _axis(operation)
        elif name == "tt.broadcast" and axis is not None:
            if re.findall(r"tensor<((?:\d+x)+)", text)[0].split("x")[axis] == "1":
                continue
        elif name not in ("tt.trans", "tt.expand_dims", "tt.broadcast") and not _ELEMENTWISE.match(name):
            continue
        fresh = [pair for each in operation.inputs if (pair := (each, axis)) not in seen]
        found += fresh
        seen.update(fresh)


def _combined(operation: Operation) -> list[tuple[Operation, int]]:
    """Each operand, with the axis whose elements are combined."""
    if operation.name != "tt.dot":
        return [(each, _axis(operation)) for each in operation.inputs]
    last = len(operation.shape) - 1
    return list(zip(operation.inputs, (last, last - 1), strict=False))


def missing_others(operations: Sequence[Operation]) -> Iterator[Fault]:
    """A mask that is the same all along the combined axis leaves whole results undefined, which a store may drop."""
    if all(len(each.inputs) != 2 for each in ir.named(operations, "tt.load")):
        return
    for operation in ir.named(operations, "tt.reduce", "tt.scan", "tt.dot"):
        for load, axis in (each for operand in _combined(operation) for each in _along(*operand)):
            masks = load.inputs[1:] if load.name == "tt.load" else []
            if len(masks) == 1 and any(each.name in ("tt.make_range", "tt.load") for each, _ in _along(masks[0], axis)):
                into = {"tt.reduce": "a reduction", "tt.scan": "a scan", "tt.dot": "tl.dot"}[operation.name]
                message = f"this load has no `other`, so its masked lanes are undefined, and they go into {into}"
                fix = "pass `other=0` for a sum or a product of matrices, and `other=-float('inf')` for a maximum"
                yield Fault("missing-other", load.place, message, _COST, fix)
