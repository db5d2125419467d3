"""target[key] += value for sorted keys, by a segmented scan. No atomics, so every run gives the same bits.

A run of equal keys that lies inside one block is added to the target there. A block's first and last runs may go on
in its neighbours, so their sums become the keys and values of a next, far shorter round. No step knows the wave size.
Keys that are out of order make the next round's keys so too, and the last round then fills the target with NaN.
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
    gpu_index,
    launch,
    launches_on,
    require,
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


@triton.jit
def _continue_run(left_key, left_sum, key, value):
    return key, tl.where(left_key == key, left_sum + value, value)


@triton.jit
def reduce_by_key_kernel(
    target_ptr, keys_ptr, values_ptr, next_keys_ptr, next_values_ptr, count, slots,
    BLOCK: tl.constexpr, LAST_ROUND: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    keys_ptr, values_ptr = keys_ptr + block * BLOCK, values_ptr + block * BLOCK
    lanes, length = tl.arange(0, BLOCK), tl.minimum(count - block * BLOCK, BLOCK).to(tl.int32)
    if length == BLOCK:  # A mask that may end anywhere would narrow the loads.
        keys, values = tl.load(keys_ptr + lanes), tl.load(values_ptr + lanes)
    else:
        keys = tl.load(keys_ptr + lanes, mask=lanes < length, other=tl.load(keys_ptr + length - 1))
        values = tl.load(values_ptr + lanes, mask=lanes < length, other=0)
    # Keys outside the target move to just outside it. They stay sorted, and fit 32 bits if the target's length does.
    keys = tl.minimum(tl.maximum(keys, -1), slots).to(next_keys_ptr.dtype.element_ty)
    following = tl.gather(keys, tl.minimum(lanes + 1, BLOCK - 1), 0)
    ends, unsorted = keys != following, tl.max((keys > following).to(tl.int32)) > 0
    _, sums = tl.associative_scan((keys, values.to(tl.float32)), 0, _continue_run)
    if LAST_ROUND:
        ends |= lanes == BLOCK - 1
        for first in range(0, tl.where(unsorted, slots, 0).to(tl.int64), BLOCK):
            tl.store(target_ptr + first + lanes, float("nan"), mask=first + lanes < slots)
    else:
        first_key, last_key, pair = tl.min(keys), tl.max(keys), tl.arange(0, 2)
        first_sum = tl.sum(tl.where(ends & (keys == first_key), sums, 0.0))
        last_sum = tl.sum(tl.where(lanes == BLOCK - 1, sums, 0.0))
        tl.store(next_keys_ptr + 2 * block + pair, tl.where((pair == 0) != unsorted, first_key, last_key))
        tl.store(next_values_ptr + 2 * block + pair, tl.where(pair == 0, first_sum, last_sum))
        ends &= keys != first_key
    slot = tl.where(ends & ~unsorted, keys, -1)
    inside = (slot >= 0) & (slot < slots)
    tl.store(target_ptr + slot, tl.load(target_ptr + slot, mask=inside).to(tl.float32) + sums, mask=inside)


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """One wave a program: its scan then needs no barrier."""
    return {"BLOCK": 1024, "num_warps": 1}


def _check(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
    name = "reduce_by_key"
    check_tensors(name, "target values keys", target, values, keys, alike=2)
    require(keys.dtype in (torch.int64, torch.int32), name, "keys must be int64 or int32")
    require(target.ndim == keys.ndim == 1, name, "target, keys and values must each have one axis")
    require(target.is_contiguous(), name, "target is updated in place, so it must be contiguous")
    check_shape(name, "values", values, keys.shape[0])


def _add(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, config: Config | None) -> None:
    count, slots = keys.shape[0], target.shape[0]
    if count == 0 or slots == 0 or not launches_on(target):
        return
    keys, values = keys.contiguous(), values.contiguous()
    with torch.cuda.device(gpu_index(target)):
        config = config or choose_config("reduce_by_key", {"N": count, "R": cdiv(count, slots)}, target, default_config)
        while True:
            blocks = cdiv(count, config["BLOCK"])
            next_keys = keys.new_empty(2 * blocks, dtype=torch.int32 if slots < 2**31 else torch.int64)
            next_values = values.new_empty(2 * blocks, dtype=torch.float32)
            arguments = (target, keys, values, next_keys, next_values, count, slots)
            launch(reduce_by_key_kernel, (blocks,), *arguments, LAST_ROUND=blocks == 1, **config)
            if blocks == 1:
                return
            keys, values, count = next_keys, next_values, 2 * blocks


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

    Keys outside the target are skipped. Unsorted keys fill the target with NaN.
    `validate` refuses both before anything is written, but waits for the device.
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
    """Runs of irregular length that average R, with gaps between some keys."""
    slots = cdiv(s["N"], s["R"])
    keys = draw.integers(0, slots, s["N"]).sort().values
    return {"target": draw.normal(slots), "keys": keys, "values": draw.normal(s["N"])}


def _reference(target: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> Exact:
    """On the CPU: Radeon has no fp64 atomic add, and millions of retries on one address can hang it."""
    before, keys, wide = target.cpu().double(), keys.cpu(), values.cpu().double()
    value = before.index_add(0, keys, wide)
    size = before.square().index_add(0, keys, wide.square()).sqrt() + value.abs()
    floor = sum_error(int(keys.unique_consecutive(return_counts=True)[1].max())) * size
    return Exact(value.to(target.device), floor=floor.to(target.device))


WORKLOAD = Workload(
    name="reduce_by_key",
    launcher=reduce_by_key,
    sizes=named(
        "N R", tiny=(2**10, 32), small=(2**16, 32), medium=(2**22, 32), large=(2**26, 32), long_runs=(2**24, 4096),
        short_runs=(2**24, 2),
    ),
    edge_sizes=shapes("N R", (1, 1), (33, 33), (65, 7), (100_003, 47), (3_000_001, 3_000_001)),
    check_sizes=shapes("N R", (200, 32), (2100, 47), (65, 65), (1, 1), (2500, 1300)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={"index_add_": lambda target, keys, values: target.index_add_(0, keys, values)},
    flops=lambda s: s["N"],
    bytes=lambda s, e: s["N"] * (8 + e) + 2 * cdiv(s["N"], s["R"]) * e,
    search_space=lambda *_: combinations(BLOCK=(256, 512, 1024, 2048, 4096), num_warps=(1, 2, 4, 8)),
    stress={"values": 100, "target": 100},
    updates="target",
)  # fmt: skip
