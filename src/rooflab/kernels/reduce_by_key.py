"""target[key] += value, by a segmented scan if the keys are sorted, and by integer atomics if they are not.

A run of equal keys that lies inside one block is added to the target there. A block's first and last runs may go on
in its neighbours, so their sums become the keys and values of a next, far shorter round. No step knows the wave size.

Only the last round learns whether all keys were sorted, and the host never does. So the rounds keep each value that
they overwrite, and four more kernels follow, which return at once if the keys were sorted. Otherwise they put those
values back and sum again, in 64-bit fixed point with a scale for each slot. Integer sums do not depend on the order of
the atomics, so every run gives the same bits. Float atomics would also be a compare-and-swap loop on several targets.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from rooflab.hardware.target import Target
from rooflab.kernels.custom_op import config_of, config_text, custom_op, is_transformed, needs_dispatcher
from rooflab.kernels.launch import (
    cdiv,
    check_shape,
    check_tensors,
    choose_config,
    family,
    gpu_index,
    launch,
    launches_on,
    require,
    target_of,
)
from rooflab.kernels.workload import (
    Config,
    Draw,
    Exact,
    Inputs,
    Shape,
    Workload,
    combinations,
    named,
    shapes,
    sum_error,
)

_TILE, _PROGRAMS_PER_CU = 512, 8  # Of the kernels for unsorted keys.
_SHORT_BLOCK = 256  # Of a last round with few keys, whose lanes would otherwise be mostly padding.
_NOT_FINITE = tl.constexpr(255)  # fp32's biased exponent of the infinities and NaN


@triton.jit
def _continue_run(left_key, left_sum, key, value):
    return key, tl.where(left_key == key, left_sum + value, value)


@triton.jit
def _clamp(keys, slots):
    """Keys outside the target move to just outside it. They stay sorted, and fit 32 bits if its length does."""
    return tl.minimum(tl.maximum(keys, -1), slots)


@triton.jit
def _keys_at_cuts(keys_ptr, block, count, slots, BLOCK: tl.constexpr):
    """Halve the blocks again and again, as a binary search does: the key at each cut, and whether `block` is after it.

    Any two blocks are on opposite sides of one cut. So blocks whose keys all lie on their side of the keys at the cuts
    share none but their first and last, whatever the other blocks hold. Sorted keys always lie so.
    """
    level = tl.arange(0, 32).to(tl.int64)
    cut = ((block >> level | 1) << level) * BLOCK
    return tl.where(cut < count, tl.load(keys_ptr + cut, mask=cut < count), slots), (block >> level) & 1 == 1


@triton.jit
def reduce_by_key_kernel(
    target_ptr, saved_ptr, keys_ptr, values_ptr, next_keys_ptr, next_values_ptr, count, slots,
    BLOCK: tl.constexpr, LAST_ROUND: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    cut_keys, is_after = _keys_at_cuts(keys_ptr, block, count, slots, BLOCK)  # First, so that the loads overlap.
    keys_ptr, values_ptr = keys_ptr + block * BLOCK, values_ptr + block * BLOCK
    lanes, length = tl.arange(0, BLOCK), tl.minimum(count - block * BLOCK, BLOCK).to(tl.int32)
    if length == BLOCK:  # A mask that may end anywhere would narrow the loads.
        keys, values = tl.load(keys_ptr + lanes), tl.load(values_ptr + lanes)
    else:
        keys = tl.load(keys_ptr + lanes, mask=lanes < length, other=tl.load(keys_ptr + length - 1))
        values = tl.load(values_ptr + lanes, mask=lanes < length, other=0)
    keys = _clamp(keys, slots).to(next_keys_ptr.dtype.element_ty)
    following = tl.gather(keys, tl.minimum(lanes + 1, BLOCK - 1), 0)
    ends, unsorted = (keys != following) | (lanes == BLOCK - 1), tl.max((keys > following).to(tl.int32)) > 0
    _, sums = tl.associative_scan((keys, values.to(tl.float32)), 0, _continue_run)
    first_key, last_key, pair = tl.min(keys), tl.max(keys), tl.arange(0, 2)
    if not LAST_ROUND:
        cut_keys = _clamp(cut_keys, slots)
        unsorted |= tl.max(tl.where(is_after, first_key < cut_keys, last_key > cut_keys).to(tl.int32)) > 0
        first_sum = tl.sum(tl.where((keys != following) & (keys == first_key), sums, 0.0))
        last_sum = tl.sum(tl.where(lanes == BLOCK - 1, sums, 0.0))
        tl.store(next_values_ptr + 2 * block + pair, tl.where(pair == 0, first_sum, last_sum))
    # A block that is out of order touches no slot, and passes on a descending pair, which the next round notices.
    next_keys = tl.where(unsorted, tl.where(pair == 0, slots, -1), tl.where(pair == 0, first_key, last_key))
    tl.store(next_keys_ptr + 2 * block + pair, next_keys)

    slot = tl.where(ends & ~unsorted & (keys < slots), keys, -1)
    # As columns, these two change layout once. Otherwise each store moves its addresses, mask and values through LDS.
    slot, sums = slot[:, None], sums[:, None]
    inside = slot >= 0
    old = tl.load(target_ptr + slot, mask=inside)
    tl.store(saved_ptr + slot, old, mask=inside)
    if not LAST_ROUND:  # The first and last slots are saved here, and written by a later round.
        inside = (slot > first_key) & (slot < last_key)
    tl.store(target_ptr + slot, old.to(tl.float32) + sums, mask=inside)


@triton.jit
def _is_descending(pair_ptr):
    return tl.load(pair_ptr) > tl.load(pair_ptr + 1)


@triton.jit
def _share(length, TILE: tl.constexpr):
    """The start, end and step of this program's loop over `length` elements."""
    return tl.program_id(0).to(tl.int64) * TILE, length, tl.num_programs(0).to(tl.int64) * TILE


@triton.jit
def _load_pairs(keys_ptr, values_ptr, at, count, slots):
    """The keys, their values in fp32, and which of the keys name a slot."""
    keys = tl.load(keys_ptr + at, mask=at < count, other=-1)
    values = tl.load(values_ptr + at, mask=at < count, other=0).to(tl.float32)
    return keys, values, (keys >= 0) & (keys < slots)


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def undo_rounds_kernel(
    last_pair_ptr, target_ptr, saved_ptr, keys_ptr, pairs_ptr, exponents_ptr, totals_ptr, count, slots,
    BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Restore the slots of each block that the first round found in order, and clear the fixed-point sums."""
    if _is_descending(last_pair_ptr):
        first, end, step = _share(count, TILE)
        for start in range(first, end, step):
            at = start + tl.arange(0, TILE)
            keys = tl.load(keys_ptr + at, mask=at < count, other=-1)
            in_order = ~_is_descending(pairs_ptr + tl.minimum(at, count - 1) // BLOCK * 2)
            was_saved = in_order & (keys >= 0) & (keys < slots)
            tl.store(target_ptr + keys, tl.load(saved_ptr + keys, mask=was_saved), mask=was_saved)
        first, end, step = _share(slots, TILE)
        for start in range(first, end, step):
            slot = start + tl.arange(0, TILE)
            tl.store(exponents_ptr + slot, 0, mask=slot < slots)
            tl.store(totals_ptr + slot, 0, mask=slot < slots)


@triton.jit
def find_scales_kernel(last_pair_ptr, keys_ptr, values_ptr, exponents_ptr, count, slots, TILE: tl.constexpr):
    """The largest biased exponent among each slot's values.

    An atomic maximum is a compare-and-swap loop on gfx90a and gfx11, and an exchange is one instruction everywhere.
    So each lane puts its exponent in, and if it took a larger one out, it puts that back in the same way.
    """
    if _is_descending(last_pair_ptr):
        first, end, step = _share(count, TILE)
        for start in range(first, end, step):
            keys, values, inside = _load_pairs(keys_ptr, values_ptr, start + tl.arange(0, TILE), count, slots)
            held = tl.where(inside, values.to(tl.int32, bitcast=True) >> 23 & 255, 0)
            # By way of integers, since before 3.9 Triton cannot compile the buffer instruction that it would choose.
            pointers = (exponents_ptr.to(tl.int64) + 4 * keys.to(tl.int64)).to(exponents_ptr.dtype)
            while tl.max(held) > 0:
                taken = tl.atomic_xchg(pointers, held, mask=held > 0, sem="relaxed")
                held = tl.where((held > 0) & (taken > held), taken, 0)


@triton.jit
def add_fixed_point_kernel(
    last_pair_ptr, keys_ptr, values_ptr, exponents_ptr, totals_ptr, count, slots, bits, TILE: tl.constexpr
):
    """Scale each slot's values to integers under 2^bits, and add them.

    A slot that has a value that is not finite counts instead: +inf in its low 32 bits, -inf in the high, NaN in both.
    """
    if _is_descending(last_pair_ptr):
        first, end, step = _share(count, TILE)
        for start in range(first, end, step):
            keys, values, inside = _load_pairs(keys_ptr, values_ptr, start + tl.arange(0, TILE), count, slots)
            exponents = tl.load(exponents_ptr + keys, mask=inside, other=0)
            terms = (values.to(tl.float64) * _power_of_two(bits + 126 - exponents)).to(tl.int64)
            counts = tl.where(values < float("inf"), 0, 1) + tl.where(values > -float("inf"), 0, 2**32)
            terms = tl.where(exponents == _NOT_FINITE, counts, terms)
            tl.atomic_add(totals_ptr + keys, terms, mask=inside, sem="relaxed")


@triton.jit
def add_totals_kernel(last_pair_ptr, target_ptr, exponents_ptr, totals_ptr, slots, bits, TILE: tl.constexpr):
    """Scale the fixed-point sums back, and add them to the target."""
    if _is_descending(last_pair_ptr):
        first, end, step = _share(slots, TILE)
        for start in range(first, end, step):
            slot = start + tl.arange(0, TILE)
            inside = slot < slots
            exponents, totals = tl.load(exponents_ptr + slot, mask=inside), tl.load(totals_ptr + slot, mask=inside)
            sums = (totals.to(tl.float64) * _power_of_two(exponents - 126 - bits)).to(tl.float32)
            positive = tl.where(totals.to(tl.int32) != 0, float("inf"), 0.0)
            negative = tl.where(totals >> 32 != 0, -float("inf"), 0.0)
            sums = tl.where(exponents == _NOT_FINITE, positive + negative, sums)
            old = tl.load(target_ptr + slot, mask=inside)
            tl.store(target_ptr + slot, tl.where(totals == 0, old, (old + sums).to(old.dtype)), mask=inside)


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """One wave a program: its scan then needs no barrier. On Hopper, 168 registers let twelve programs share an SM."""
    return {"BLOCK": 1024, "num_warps": 1} | ({"maxnreg": 168} if family(target) == "hopper" else {})


def _check(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
    name = "reduce_by_key"
    check_tensors(name, "target values keys", target, values, keys, alike=2)
    require(keys.dtype in (torch.int64, torch.int32), name, "keys must be int64 or int32")
    require(target.ndim == keys.ndim == 1, name, "target, keys and values must each have one axis")
    require(target.is_contiguous(), name, "target is updated in place, so it must be contiguous")
    check_shape(name, "values", values, keys.shape[0])


def _add_sorted(
    target: torch.Tensor, saved: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, config: Config
) -> list[torch.Tensor]:
    """Launch the rounds. Of each, return the pairs of keys that its blocks passed on."""
    count, slots, pairs = keys.shape[0], target.shape[0], []
    is_amd = target_of(target).is_amd
    while True:
        blocks = cdiv(count, config["BLOCK"])
        next_keys = keys.new_empty(2 * blocks, dtype=torch.int32 if slots < 2**31 else torch.int64)
        next_values = values.new_empty(2 * blocks, dtype=torch.float32)
        arguments = (target, saved, keys, values, next_keys, next_values, count, slots)
        launch(reduce_by_key_kernel, (blocks,), *arguments, LAST_ROUND=blocks == 1, **config)
        pairs.append(next_keys)
        if blocks == 1:
            return pairs
        keys, values, count = next_keys, next_values, 2 * blocks
        config = config | {"num_warps": 4}  # Later rounds have few blocks, so one block's latency counts.
        if is_amd and count <= _SHORT_BLOCK < config["BLOCK"]:  # Modelled there, and not timed on NVIDIA.
            config = config | {"BLOCK": _SHORT_BLOCK}


def _redo_if_unsorted(
    target: torch.Tensor, saved: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, pairs: list[torch.Tensor],
    block: int,
) -> None:  # fmt: skip
    """Launch the four kernels that replace the rounds' sums, if the last round passed on a descending pair."""
    count, slots, last_pair = keys.shape[0], target.shape[0], pairs[-1]
    exponents, totals = target.new_empty(slots, dtype=torch.int32), target.new_empty(slots, dtype=torch.int64)
    bits = 63 - count.bit_length()  # The sum of all values fits an int64.
    # The programs loop, since a grid that grew with the keys would take long even to return.
    grid = (min(cdiv(max(count, slots), _TILE), _PROGRAMS_PER_CU * target_of(target).multiprocessors),)
    undone = (last_pair, target, saved, keys, pairs[0], exponents, totals, count, slots)
    launch(undo_rounds_kernel, grid, *undone, BLOCK=block, TILE=_TILE)
    launch(find_scales_kernel, grid, last_pair, keys, values, exponents, count, slots, TILE=_TILE)
    launch(add_fixed_point_kernel, grid, last_pair, keys, values, exponents, totals, count, slots, bits, TILE=_TILE)
    launch(add_totals_kernel, grid, last_pair, target, exponents, totals, slots, bits, TILE=_TILE)


def _add(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, config: Config | None) -> None:
    count, slots = keys.shape[0], target.shape[0]
    if count == 0 or slots == 0 or not launches_on(target):
        return
    keys, values = keys.contiguous(), values.contiguous()
    with torch.cuda.device(gpu_index(target)):
        config = config or choose_config("reduce_by_key", {"N": count, "R": cdiv(count, slots)}, target, default_config)
        saved = torch.empty_like(target)
        pairs = _add_sorted(target, saved, keys, values, config)
        _redo_if_unsorted(target, saved, keys, values, pairs, config["BLOCK"])


@torch.library.custom_op("rooflab::reduce_by_key", mutates_args=("target",))
def _in_place(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, config: str) -> None:
    _add(target, keys, values, config_of(config))


@_in_place.register_fake
def _(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, config: str) -> None:
    if type(target) is torch.Tensor:  # Meta tensors, whose launches an absent GPU must see.
        _add(target, keys, values, config_of(config))


def _formula(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Keys outside the target go to a spare slot at either end."""
    slots = keys.long().clamp(-1, target.shape[0]) + 1
    return F.pad(target.float(), (1, 1)).index_add(0, slots, values.float())[1:-1].to(target.dtype)


@custom_op("Tensor target, Tensor keys, Tensor values", lambda target, *_: torch.empty_like(target), _formula)
def sum_by_key(
    target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *, config: Config | None = None
) -> torch.Tensor:
    """The same on a copy of `target`: torch takes no gradient for an op that writes in place."""
    out = target.clone()
    _add(out, keys, values, config)
    return out


def reduce_by_key(
    target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, validate: bool = False,
    *, config: Config | None = None,
) -> torch.Tensor:  # fmt: skip
    """Add values[N] to target[keys[N]] in place, in fp32 with one rounding, and return `target`.

    Keys outside the target are skipped. Keys may come in any order, but sorted ones are several times as fast.
    `validate` refuses unsorted keys and those outside the target before anything is written, but waits for
    the device.
    """
    _check(target, keys, values)
    if validate and len(keys):
        name = "reduce_by_key"
        require(bool((keys[1:] >= keys[:-1]).all()), name, "keys are not sorted; sort them, and the values with them")
        require(int(keys[0]) >= 0 and int(keys[-1]) < len(target), name, f"keys must lie in 0..{len(target) - 1}")
    if is_transformed() or (torch.is_grad_enabled() and (target.requires_grad or values.requires_grad)):
        return target.copy_(sum_by_key(target.clone(), keys, values, config=config))
    if needs_dispatcher((target, keys, values)):
        _in_place(target, keys, values, config_text(config))
    else:
        _add(target, keys, values, config)
        torch.autograd.graph.increment_version(target)
    return target


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    """Runs of irregular length that average R, with gaps between some keys. With SHUFFLED, the same in no order."""
    slots = cdiv(s["N"], s["R"])
    keys = draw.integers(0, slots, s["N"])
    keys = keys if "SHUFFLED" in s else keys.sort().values
    return {"target": draw.normal(slots), "keys": keys, "values": draw.normal(s["N"])}


def _reference(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> Exact:
    """On the CPU: Radeon has no fp64 atomic add, and millions of retries on one address can hang it."""
    before, keys, wide = target.cpu().double(), keys.cpu(), values.cpu().double()
    value = before.index_add(0, keys, wide)
    size = before.square().index_add(0, keys, wide.square()).sqrt() + value.abs()
    floor = sum_error(int(keys.unique(return_counts=True)[1].max())) * size
    return Exact(value.to(target.device), floor=floor.to(target.device))


WORKLOAD = Workload(
    name="reduce_by_key",
    launcher=reduce_by_key,
    sizes=named(
        "N R", tiny=(2**10, 32), small=(2**16, 32), medium=(2**22, 32), large=(2**26, 32), long_runs=(2**24, 4096),
        short_runs=(2**24, 2),
    ),
    edge_sizes=shapes("N R SHUFFLED", (1, 1), (33, 33), (65, 7), (100_003, 47), (3_000_001, 3_000_001), (9001, 7, 1)),
    check_sizes=shapes("N R SHUFFLED", (200, 32), (2100, 47), (65, 65), (1, 1), (2500, 1300), (2100, 47, 1)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={"index_add_": lambda target, keys, values: target.index_add_(0, keys, values)},
    flops=lambda s: s["N"],
    bytes=lambda s, e: s["N"] * (8 + e) + 2 * cdiv(s["N"], s["R"]) * e,
    search_space=lambda *_: combinations(BLOCK=(256, 512, 1024, 2048, 4096), num_warps=(1, 2, 4, 8)),
    stress={"values": 100, "target": 100},
    optional_axes=("SHUFFLED",),
    updates="target",
    idle_kernels=("undo_rounds_kernel", "find_scales_kernel", "add_fixed_point_kernel", "add_totals_kernel"),
)  # fmt: skip
