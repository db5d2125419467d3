"""Instructions that move values between the lanes of a wave."""

import re
from collections.abc import Callable

import numpy as np

from rooflab.emulator.instructions import numbers
from rooflab.emulator.instructions.operands import Decoder, Reader
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS, EXEC, KNOWN, TRUE, UNKNOWN, collapse, select
from rooflab.emulator.stops import Unsupported

Move = Callable[[Waves, np.ndarray], np.ndarray]


def from_lanes(value: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Each lane takes the value of the lane that `sources` names."""
    if value.shape[2] == 1:
        return value
    if sources.size == sources.shape[-1]:
        return value.take(sources.ravel(), 2)
    return np.take_along_axis(value, sources.astype(np.intp), 2)


def _active_or_zero(waves: Waves, value: np.ndarray) -> np.ndarray:
    return value if waves.active is None else value * waves.active


def _dpp_sources(d: Decoder) -> np.ndarray | None:
    """The lane that each lane reads, or -1 for none."""
    lane = np.arange(d.lanes)
    row, column = lane & ~15, lane & 15
    for name, text in d.modifiers.items():
        values = np.array([int(each, 0) for each in re.findall(r"\w+", text) if each[0].isdigit()] or [0])
        n = values[0]
        patterns = {
            "quad_perm": lane & ~3 | values[lane % len(values)],
            "dpp8": lane & ~7 | values[lane % len(values)],
            "row_shl": np.where(column + n < 16, lane + n, -1),
            "row_shr": np.where(column >= n, lane - n, -1),
            "row_ror": row | (column - n) & 15,
            "wave_shl": np.where(lane + 1 < d.lanes, lane + 1, -1),
            "wave_shr": lane - 1,
            "wave_rol": (lane + 1) % d.lanes,
            "wave_ror": (lane - 1) % d.lanes,
            "row_mirror": lane ^ 15,
            "row_half_mirror": lane ^ 7,
            "row_bcast": row - 1 if n == 15 else np.where(lane >= 32, 31, -1),
            "row_share": row | n,
            "row_newbcast": row | n,
            "row_xmask": lane ^ n,
        }
        if name in patterns:
            del d.modifiers[name]
            return patterns[name]
    return None


def dpp(d: Decoder) -> tuple[Move | None, Reader | None]:
    """How the first input moves, and which lanes are written.

    A lane whose source is missing or inactive reads 0 with `bound_ctrl`, and is left alone without it.
    """
    eight = "dpp8" in d.modifiers
    if (sources := _dpp_sources(d)) is None:
        return None, None
    lane, exists = np.arange(d.lanes), (sources >= 0)[None, None]
    chosen = (d.number("row_mask", 15) >> lane // 16 & d.number("bank_mask", 15) >> lane // 4 % 4 & 1 == 1)[None, None]
    zero_fills, reads_inactive = d.flag("bound_ctrl") or eight, d.number("fi")
    complete, always = exists.all(), chosen & (exists | zero_fills)
    d.step.crosses_lanes = True
    if not always.all():
        d.reading(d.operands[0])

    def valid(waves: Waves) -> np.ndarray:
        return exists if waves.active is None or reads_inactive else exists & from_lanes(waves.active, sources)

    def move(waves: Waves, value: np.ndarray) -> np.ndarray:
        moved = from_lanes(value, sources)
        return moved if complete and waves.active is None else moved * valid(waves)

    def enabled(waves: Waves) -> np.ndarray:
        if waves.active is None:
            return TRUE if always.all() else always
        return waves.active & chosen & (valid(waves) | zero_fills)

    return move, enabled


def _one_lane(d: Decoder) -> None:
    """`v_readlane` and `v_writelane`, which ignore EXEC.

    Spilled SGPRs share a VGPR, so in a dry run each lane is known or unknown on its own.
    """
    reads = "read" in d.name
    source, chosen = d.source(d.operands[1], "u32"), d.source(d.operands[2], "u32") if d.operands[2:] else None
    key, inputs = d.writing(d.operands[0])[0], d.keys_read()
    lane = np.arange(d.lanes)
    d.step.tracks_unknowns = True

    def moved(waves: Waves, value: np.ndarray, old: np.ndarray) -> np.ndarray:
        which = chosen(waves) & (d.lanes - 1) if chosen else waves.mask(EXEC).argmax(2)[..., None]
        return collapse(from_lanes(value, which)) if reads else select(lane == which, value, old)

    def run(waves: Waves) -> None:
        registers = waves.registers
        if waves.machine.dry:
            unknown = KNOWN if d.operands[1][0] in "-0123456789" else registers[~inputs[0]]
            registers[~key] = UNKNOWN if waves.unknown(inputs[1:]) else moved(waves, unknown, registers[~key])
        registers[key] = moved(waves, source(waves), registers[key])
        if key in (EXEC, EXEC + 1):
            waves.read_exec()

    d.step.run = run


def _count_below(d: Decoder) -> None:
    mask, base = (d.source(text, "u32") for text in d.operands[1:])
    shift, write = 32 * ("_hi_" in d.name), d.target(d.operands[0], "u32")
    below = np.array([[[((1 << lane) - 1) >> shift & ALL_BITS for lane in range(d.lanes)]]], np.uint32)
    d.step.run = lambda waves: write(waves, numbers.count_ones(mask(waves) & below) + base(waves), waves.active)


def _permute_rows(d: Decoder) -> None:
    """Selectors of four bits, within a lane's own row or the other one: sixteen in two scalars, or each lane's own."""
    value, *selectors = (d.source(text, "u32") for text in d.operands[1:])
    reads_inactive, zero_fills = d.numbers("op_sel")[:2]
    lane, write = np.arange(d.lanes, dtype=np.uint32), d.target(d.operands[0], "u32")
    row = lane & 48 ^ 16 * ("x16" in d.name)

    def run(waves: Waves) -> None:
        chosen, *upper = (read(waves) for read in selectors)
        sources = row | (np.where(lane & 8, upper[0], chosen) >> 4 * (lane & 7) if upper else chosen) & 15
        moved, active = from_lanes(value(waves), sources), waves.active
        if active is not None and not reads_inactive:
            valid = from_lanes(active, sources)
            moved, active = moved * valid, active & (valid | bool(zero_fills))
        write(waves, moved, active)

    d.step.run = run


def _swap_rows(d: Decoder) -> None:
    """The first register's odd rows of 16 or 32 lanes change places with the second's even rows."""
    size, lane = 16 if "16" in d.name[:12] else 32, np.arange(d.lanes)
    first, second = (d.source(text, "u32") for text in d.operands)
    write_first, write_second = (d.target(text, "u32") for text in d.operands)
    odd = (lane & size != 0)[None, None]

    def run(waves: Waves) -> None:
        a, b = first(waves), second(waves)
        write_first(waves, select(odd, from_lanes(b, lane ^ size), a), waves.active)
        write_second(waves, select(odd, b, from_lanes(a, lane ^ size)), waves.active)

    d.step.run = run


def _swap_halves(d: Decoder) -> None:
    """It does nothing in a wave of 32."""
    value, write, lane = d.source(d.operands[1], "u32"), d.target(d.operands[0], "u32"), np.arange(d.lanes)
    if d.lanes == 64:
        d.step.run = lambda waves: write(waves, from_lanes(value(waves), lane ^ 32), waves.active)


def _swizzle_sources(text: str, lane: np.ndarray) -> np.ndarray:
    mode, *words = re.findall(r"\w+", text.removeprefix("swizzle"))
    if mode == "BITMASK_PERM":
        keep, ones, flip = (sum(1 << n for n, c in enumerate(words[0][::-1]) if c in s) for s in ("pi", "1", "i"))
        return (lane & (keep | 32) | ones) ^ flip
    if mode[0].isdigit() and (bits := int(mode, 0)) < 0xC000:  # As it is encoded, which inline assembly may give.
        masked = (lane & (bits & 31 | 32) | bits >> 5 & 31) ^ bits >> 10 & 31
        return lane & ~3 | bits >> 2 * (lane & 3) & 3 if bits >> 15 else masked
    values = np.array([int(word, 0) for word in words] or [0])
    size = values[0]
    patterns = {
        "QUAD_PERM": lane & ~3 | values[lane % len(values)], "SWAP": lane ^ size, "REVERSE": lane ^ (size - 1),
        "BROADCAST": lane & -size | values[-1],
    }  # fmt: skip
    if mode not in patterns:
        raise Unsupported(f"its pattern {text} is not known")
    return patterns[mode]


def _through_lds(d: Decoder) -> None:
    """Swizzles and permutes, which use LDS's crossbar and wait counter, but none of its memory."""
    value, write = d.source(d.operands[-1], "u32"), d.target(d.operands[0], "u32")
    if "swizzle" in d.name:
        fixed = _swizzle_sources(d.modifiers.pop("offset", "0"), np.arange(d.lanes))
        d.step.run = lambda waves: write(waves, from_lanes(_active_or_zero(waves, value(waves)), fixed), waves.active)
        return
    address, offset = d.source(d.operands[1], "u32"), d.number("offset")
    # On RDNA3, each half of a wave of 64 reaches only its own lanes.
    reach = 32 if d.generation == 11 else d.lanes
    first = np.arange(d.lanes, dtype=np.uint32) & (d.lanes - reach)

    def partners(waves: Waves) -> np.ndarray:
        others = (address(waves) + offset) >> 2 & (reach - 1)
        return others if reach == d.lanes else others | first

    if "bpermute" in d.name:
        d.step.from_inactive = lambda waves: waves.active & ~from_lanes(waves.active, partners(waves))

    def run(waves: Waves) -> None:
        others = partners(waves)
        if "bpermute" in d.name:
            result = from_lanes(_active_or_zero(waves, value(waves)), others)
        else:
            spare = np.zeros((*waves.shape[:2], d.lanes + 1), np.uint32)
            others = np.broadcast_to(
                others if waves.active is None else np.where(waves.active, others, -1), waves.shape
            )
            np.put_along_axis(spare, others.astype(np.int32), value(waves), 2)
            result = spare[..., :-1]
        write(waves, result, waves.active)

    d.step.run = run


def decode(d: Decoder) -> bool:
    """Builds the step if this instruction moves values between lanes, and says whether it does."""
    for pattern, build in [
        ("v_(read|readfirst|write)lane_b32", _one_lane),
        ("v_mbcnt_(lo|hi)_u32_b32", _count_below),
        ("v_permlanex?16(_var)?_b32", _permute_rows),
        ("v_permlane(16|32)_swap_b32", _swap_rows),
        ("v_permlane64_b32", _swap_halves),
        ("ds_(swizzle|b?permute)_b32", _through_lds),
    ]:
        if re.fullmatch(pattern, d.name):
            d.step.crosses_lanes = True
            build(d)
            return True
    return False
