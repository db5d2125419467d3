"""The rules about one operation: a dot, a conversion to fp8, an atomic or a load.

The IR says what was asked for and why, and the machine code whether it went wrong.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence

from rooflab.checks.front_end import Load
from rooflab.checks.rules import Fault
from rooflab.frontends.triton import ir
from rooflab.frontends.triton.compiled import Compiled
from rooflab.frontends.triton.ir import Operation
from rooflab.frontends.triton.matrix_tiles import KEEP_FP32, Tile, cause_and_fix, operand_type
from rooflab.hardware import Architecture
from rooflab.isa.places import Place

_FP8_TYPES = {"ocp": "torch.float8_e4m3fn (tl.float8e4nv)", "fnuz": "torch.float8_e4m3fnuz (tl.float8e4b8)"}
_FP8_LARGEST = {"f8E4M3FNUZ": 240, "f8E4M3FN": 448, "f8E5M2": 57344, "f8E5M2FNUZ": 57344}
_LOADS = ("tt.load", "tt.descriptor_load")
_MINIMA, _MAXIMA = ("arith.minnumf", "arith.minimumf"), ("arith.maxnumf", "arith.maximumf")
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "arith.negf", "arith.select", *_MINIMA, *_MAXIMA)


def _spelt(kind: str) -> str:
    return re.sub(r"^f(?=\d)", "fp", kind)


def _slowdown(arch: Architecture, slow: str, fast: str) -> str:
    rates = arch.rates
    if not rates.get(slow) or not rates.get(fast):
        return f"it cannot reach the {fast} matrix rate"
    return (
        f"{rates[slow]:g} operations a clock a CU against {rates[fast]:g} in {fast}: "
        f"{rates[fast] / rates[slow]:.3g}x the time at peak rates (modelled)"
    )


def _widenings(operand: Operation) -> list[Operation]:
    """The casts that made an fp32 tile of narrower ones. None if it also holds real fp32 data; a scale is no data."""
    casts, spreads = ("arith.extf", "tt.fp_to_fp"), ("tt.splat", "tt.broadcast", "arith.constant")

    def through(operation: Operation) -> bool:
        return operation.name in (*ir.MOVES, *_ARITHMETIC) and operation.name not in casts + spreads

    ends = [each for each in operand.upstream(through) if not through(each)]
    data = [each for each in ends if each.name not in (*spreads, "arith.cmpf", "arith.cmpi", "arith.andi", "arith.ori")]
    return data if all(each.name in casts and each.types[-1] == "f32" for each in data) else []


def _fp32_dot(compiled: Compiled, dot: Operation, on_core: bool, matrix: Collection[str]) -> Iterator[Fault]:
    arch, sides = compiled.kernel.architecture, [_widenings(operand) for operand in dot.inputs[:2]]
    if on_core and (split := re.search(r"inputPrecision = bf16x(\d)", dot.text)):
        if not all(sides):
            return  # Real fp32 values, split into 16-bit parts on purpose.
        gets, cost = "splits it again", f"{split[1]} 16-bit products where one would do"
    else:
        slow = [name for name in matrix if re.search(r"[\d_]x?f32$|tf32", name)]
        here = [each.name for each in compiled.kernel.instructions if each.place == dot.place and each.name in slow]
        name = next(iter(here + slow), "") if on_core else ""
        unit = "fp32_vector" if not name else "tf32" if re.search("[xt]f32", name) else "fp32"
        gets, cost = f"gets {name or 'vector FMAs'}", _slowdown(arch, unit, "fp16")
    fix = "give tl.dot 16-bit operands: drop the cast, or undo it with `.to(x.dtype)` after any scaling"
    if not all(sides):
        fix = "drop the cast, and narrow the other operand with `.to(x.dtype)`"
    fix += "; it accumulates in fp32 all the same" if all(sides) else f"; or, {KEEP_FP32}"
    for cast in sorted(sides[0] + sides[1], key=lambda cast: cast.place or ()):
        message = f"{_spelt(cast.types[0])} data is widened to fp32 before tl.dot, which then {gets}"
        yield Fault("fp32-dot", cast.place, message, cost, fix)


def _fp8_flavour(compiled: Compiled, place: Place | None, kinds: Sequence[str]) -> Iterator[Fault]:
    arch = compiled.kernel.architecture
    for flavour in sorted(
        {"fnuz" if "FNUZ" in kind else "ocp" for kind in kinds if kind.startswith("f8")} - {arch.fp8}
    ):
        if arch.fp8:
            has, cost = f"multiplies {arch.fp8.upper()}", _slowdown(arch, "fp16", "fp8")
            fix = f"quantise to {_FP8_TYPES[arch.fp8]} on this GPU; convert the values, as the bytes differ"
        else:
            has, cost = "has no fp8 matrix instruction", "the 16-bit rate at best, plus a conversion an element"
            fix = "use 16-bit or int8 operands on this GPU, unless fp8 is there only to save memory"
        message = f"the operands are {flavour.upper()} fp8 and {arch} {has}, so they are converted in software"
        yield Fault("fp8-flavour", place, message, cost, fix)


def _no_matrix_core(compiled: Compiled, dot: Operation, kinds: Sequence[str]) -> Fault:
    arch, precision = compiled.kernel.architecture, re.search(r"inputPrecision = (\w+)", dot.text)
    # A scaled dot that no instruction takes is widened to 16 bits.
    operand = operand_type(arch, kinds, precision[1] if precision else "ieee") if dot.name == "tt.dot" else "bf16"
    # From the dot's own line, since its operand may be what a branch or a loop yields, which has no shape here.
    depth = int(re.findall(r"(\d+)x[a-z]", dot.text.partition(" : ")[2])[0])
    tile = Tile(dot.shape[-2], dot.shape[-1], depth * (2 if "lhs = e2m1" in dot.text else 1))
    cause, fix = cause_and_fix(arch, operand, tile, compiled.config.get("matrix_instr_nonkdim") or 0, compiled.triton)
    message = f"this tl.dot of {' and '.join(kinds)} becomes vector FMAs on {arch}: {cause}"
    cost = _slowdown(arch, "fp64_vector" if "f64" in kinds else "fp32_vector", "fp16")
    return Fault("no-matrix-core", dot.place, message, cost, fix)


def dots(compiled: Compiled, matrix: Collection[str]) -> Iterator[Fault]:
    """`matrix` names the kernel's matrix instructions. In the TTGIR, a dot that gets none keeps a blocked layout."""
    arch = compiled.kernel.architecture
    blocked = {
        each.site for each in ir.named(compiled.lowered, "tt.dot") if re.search(r"-> tensor<\w+, #blocked", each.text)
    }
    for dot in ir.named(compiled.operations, "tt.dot", "tt.dot_scaled") if arch.matrix else ():
        on_core = bool(matrix) and dot.site not in blocked
        # tt.dot_scaled lists each operand's scale after it, and its accumulator last.
        kinds = dot.types[:-1] if dot.name == "tt.dot_scaled" else dot.types[:2]
        if kinds == ("f32", "f32"):
            yield from _fp32_dot(compiled, dot, on_core, matrix)
        yield from _fp8_flavour(compiled, dot.place, kinds)
        if not on_core:
            yield _no_matrix_core(compiled, dot, kinds)


def _bound(compiled: Compiled, value: Operation) -> tuple[float, Operation]:
    """The tightest constant that `value` was just clamped to, or else infinity; and what was clamped."""
    bounds = [math.inf]
    while value.name in (*ir.MOVES[:-1], "tt.clampf", *_MINIMA, *_MAXIMA) and value.inputs:
        numbers = [ir.number(each, compiled.arguments) for each in value.inputs]
        if value.name in ("tt.clampf", *_MINIMA):
            bounds += [each for each in numbers if each and each > 0]
        value = next((each for each, known in zip(value.inputs, numbers, strict=True) if known is None), Operation(""))
    return min(bounds), value


def _factors(compiled: Compiled, value: Operation, power: int = 1, depth: int = 16) -> Iterator[tuple[Operation, int]]:
    """`value` as a product: each factor with its power, 1 or -1. An epsilon that guards a division is passed over."""
    varying = [each for each in value.inputs if ir.number(each, compiled.arguments) is None]
    if depth and value.name in ("arith.mulf", "arith.divf", "tt.precise_divf") and len(value.inputs) == 2:
        yield from _factors(compiled, value.inputs[0], power, depth - 1)
        yield from _factors(compiled, value.inputs[1], power if value.name == "arith.mulf" else -power, depth - 1)
    elif depth and len(varying) == 1 and value.name in (*ir.MOVES, *_MAXIMA, "arith.addf"):
        yield from _factors(compiled, varying[0], power, depth - 1)
    else:
        yield value, power


def _scaled_to(compiled: Compiled, value: Operation) -> float:
    """L, if `value` is `x * L / max(abs(x))` in any arrangement; else 0."""
    factors = list(_factors(compiled, value))
    divisors = [each for each, power in factors if power < 0 and each.name in ("tt.reduce", "merge")]
    if not any(ir.named(each.upstream(), "math.absf") for each in divisors):
        return 0
    return math.prod(abs(ir.number(each, compiled.arguments) or 1) ** power for each, power in factors)


def fp8_ranges(compiled: Compiled) -> Iterator[Fault]:
    for cast in ir.named(compiled.operations, "tt.fp_to_fp"):
        kind = cast.types[-1]
        if kind not in _FP8_LARGEST or not cast.inputs:
            continue
        largest, (bound, clamped) = _FP8_LARGEST[kind], _bound(compiled, cast.inputs[0])
        scaled = _scaled_to(compiled, clamped)
        # A greater bound only guards against infinity, and another scale says nothing of the type that was meant.
        faults = [f"clamped to {bound:g}"] if largest < bound <= max(_FP8_LARGEST.values()) else []
        if any(other > largest and math.isclose(scaled, other, rel_tol=0.01) for other in _FP8_LARGEST.values()):
            faults.insert(0, f"scaled to reach {scaled:.0f}")
        if faults:
            yield Fault(
                "fp8-range",
                cast.place,
                f"values are {' and '.join(faults)}, and then converted to {kind[2:].lower()}, which ends at {largest}",
                f"wrong numbers: those past {largest} do not survive the conversion",
                f"scale and clamp to {largest}: pass `torch.finfo(dtype).max` of the tensor that is written",
            )


def _synchronises(atomic: Operation, operations: Sequence[Operation]) -> bool:
    """Whether other accesses may rely on this atomic's ordering: as a lock, a ticket or a signal of work done."""
    if re.match(r"tt\.atomic_rmw exch", atomic.text):
        return True
    for each in ir.named(operations, "arith.cmpi", "arith.cmpf", "scf.if", "scf.for", *_LOADS):
        if atomic in each.upstream():
            return True
    address, value = (ir.named(each.upstream(), *_LOADS) for each in atomic.inputs[:2])
    if value or (address and atomic.elements > 1):
        return False  # It accumulates data, or counts into bins.
    before = operations if atomic.in_loop else operations[: operations.index(atomic)]
    accesses = ir.named(before, *_LOADS, "tt.store", "tt.descriptor_store", "tt.atomic_rmw", "tt.atomic_cas")
    return bool(set(accesses) - set(atomic.upstream()))


def _atomic_loop(compiled: Compiled, atomic: Operation) -> Iterator[Fault]:
    arch, kind = compiled.kernel.architecture, atomic.types[-1]
    is_paired = any(
        "atomic_pk_add" in each.name and each.place == atomic.place for each in compiled.kernel.instructions
    )
    if is_paired and 1 in (ir.strides(atomic.inputs[0]) or ()):
        return  # Neighbours pair up at run time, and only an odd end takes the loop.
    fixes = ["store each program's part, and sum the parts in a second kernel"]
    # Before 3.9, Triton loops for fp32 too on RDNA3.
    loops_anyway = arch.generation == 11 and compiled.triton.startswith(("3.6", "3.7", "3.8"))
    if kind != "f32" and "f32" in arch.atomic_floats and not loops_anyway:
        fixes.insert(0, "accumulate into an fp32 tensor, and convert it afterwards")
    if kind in arch.atomic_floats and atomic.bits == 16:
        fixes.insert(0, "add to consecutive elements, at least two a lane from an even offset")
    yield Fault(
        "atomic-loop",
        atomic.place,
        f"this {_spelt(kind)} atomic becomes a compare-and-swap loop on {arch}",
        "a load and a swap for each try, and all but one of the lanes that share an address must try again",
        "; or ".join(fixes),
    )


def atomics(compiled: Compiled) -> Iterator[Fault]:
    operations = compiled.operations
    looping = {compiled.kernel.instructions[index].place for index in compiled.kernel.retry_loops}
    looping -= {each.place for each in ir.named(operations, "tt.atomic_cas")}
    for atomic in ir.named(operations, "tt.atomic_rmw"):
        if atomic.place in looping:
            yield from _atomic_loop(compiled, atomic)
        here = (each for each in compiled.kernel.instructions if each.place == atomic.place)
        fences = {each.name for each in here if each.decoded.effect == "fence"}
        # Only the default is judged: whoever wrote "acquire" or "release" meant it.
        if fences and "acq_rel" in atomic.text and not _synchronises(atomic, operations):
            does = "writes the L2 cache back, " if fences & {"buffer_wbl2", "global_wb"} else ""
            yield Fault(
                "atomic-fences",
                atomic.place,
                f"this atomic has the default ordering, and gets {' and '.join(sorted(fences))}",
                f"each time, the wave {does}waits for all its memory accesses, and invalidates its caches",
                'pass `sem="relaxed"`: nothing in this kernel relies on the order, and the result is the same',
            )


def _load_fix(load: Operation, threads: int, warps: int, unaligned: Sequence[str]) -> str:
    """Why a load may be narrow, and so what would widen it. Of several causes, the one to remove first."""
    steps = ir.strides(load.inputs[0]) if load.name == "tt.load" and load.inputs else None
    if steps and len(steps) == len(load.shape):
        run = max((side for step, side in zip(steps, load.shape, strict=True) if step == 1), default=1)
        if run == 1:
            step = min(
                (abs(step) for step, side in zip(steps, load.shape, strict=True) if step and side > 1), default=0
            )
            return (
                f"its elements lie {f'{step:g}' if 0 < step < math.inf else 'a stride'} apart, not consecutive: "
                "give the tile the axis that is contiguous in memory, or transpose the tensor"
            )
        if run * load.bits <= 32:
            return f"only {run} consecutive elements are loaded: make that side of the tile {128 // load.bits} or more"
    if load.elements * load.bits <= 32 * threads:
        fewer = f", or lower num_warps from {warps}" if warps > 1 else ""
        return (
            f"the tile is too small for {threads} threads: enlarge it to {128 * threads // load.bits} elements{fewer}"
        )
    used = {each.text for each in ir.named(load.upstream(), "argument")}
    if causes := [each for each in unaligned if each.rpartition(" ")[2].partition("=")[0] in used]:
        return (
            f"Triton widens loads only on multiples of 16, unlike {', '.join(causes[:4])}: make the "
            "last axis contiguous and pad it, or peel each row's ends and mark the body with tl.multiple_of"
        )
    return (
        "Triton cannot prove that the offsets are aligned and consecutive, and the mask constant, over 128 bits: "
        "if they are, say so with tl.multiple_of and tl.max_contiguous; a true gather cannot be widened"
    )


def tile_loads(compiled: Compiled) -> Iterator[Load]:
    """The instructions that load tiles. A scalar cannot be loaded any wider, nor can an atomic loop's first guess."""
    operations, warps, unaligned = compiled.operations, compiled.warps, compiled.unaligned
    threads, loads = warps * compiled.kernel.architecture.wave_size, ir.named(operations, *_LOADS)
    by_size = sorted((each for each in loads if each.elements > 1), key=lambda each: each.elements * each.bits)
    tiles = {load.place: load for load in by_size}
    scalars = {load.place for load in loads} - set(tiles)
    guesses = set(compiled.kernel.retry_loops.values())
    fixes: dict[Operation, str] = {}
    for index, instruction in enumerate(compiled.kernel.instructions if tiles else ()):
        width = instruction.decoded.bits
        if instruction.decoded.is_global_load and index not in guesses and instruction.place not in scalars:
            # LLVM may give a load the line of what follows it.
            line = instruction.place.line
            before = [tiles[place] for place in sorted(filter(None, tiles)) if place.line <= line]
            tile = tiles.get(instruction.place) or (before or by_size)[-1]
            if width <= 32 and tile not in fixes:
                fixes[tile] = _load_fix(tile, threads, warps, unaligned)
            # One TMA instruction moves a whole tile.
            bits = tile.elements * tile.bits / threads if ".bulk." in instruction.name else width
            yield Load(index, tile.place or instruction.place, width, bits, fixes.get(tile, ""))
