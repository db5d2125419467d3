"""The mean over rows of logsumexp(logits) − logits[target], reading the logits once."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_shape,
    check_tensors,
    choose_config,
    launch,
    power_of_two,
    require,
)
from rooflab.kernels.row_choice import lanes_of, search_space, summing_config
from rooflab.kernels.rows import (
    join_exponentials,
    lane_exponentials,
    row_numbers,
)
from rooflab.kernels.workload import (
    FP32_UNIT,
    Config,
    Draw,
    Exact,
    Inputs,
    Shape,
    Workload,
    named,
    shapes,
    sum_error,
)

IGNORED = tl.constexpr(-100)  # torch's default ignore_index.
_MEAN_BLOCK = 8192


@triton.jit(do_not_specialize=["M"])
def cross_entropy_kernel(
    x_ptr, targets_ptr, losses_ptr, M, N: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr, PARTS: tl.constexpr = 1,
):  # fmt: skip
    """Each row's loss. Where programs share a row, its loss is the logsumexp of theirs."""
    rows = row_numbers(ROWS)
    # A model has one vocabulary, so N is compiled in. A row of a few blocks then has all its loads in flight at once.
    UNROLL: tl.constexpr = (N + BLOCK - 1) // BLOCK if PARTS == 1 and N <= 8 * BLOCK else 1
    target = tl.load(targets_ptr + rows, mask=rows < M, other=-1)
    peaks, totals = lane_exponentials(x_ptr, M, N, ROWS, BLOCK, PARTS, LANES, PEEL, UNROLL)
    # This load must wait for the target, so any earlier it would hold up the loads of the row.
    chosen = tl.load(x_ptr + rows * N + target, mask=(target >= 0) & (target < N), other=float("nan"))
    peak, total = join_exponentials(peaks, totals)
    # A part that holds only -inf adds nothing, whatever was chosen.
    loss = tl.where((total == 0) & (chosen > -float("inf")), -float("inf"), peak - chosen + tl.log(total))
    tl.store(losses_ptr + rows * PARTS + tl.program_id(1), loss, mask=rows < M)


@triton.jit
def mean_loss_kernel(losses_ptr, targets_ptr, out_ptr, M, ROWS: tl.constexpr, PARTS: tl.constexpr, WHOLE: tl.constexpr):
    """The mean, if one program has the WHOLE batch; else each program's sum and count of rows."""
    rows = row_numbers(ROWS)
    counted = tl.load(targets_ptr + rows, mask=rows < M, other=IGNORED) != IGNORED
    losses = tl.load(losses_ptr + rows * PARTS + tl.arange(0, PARTS)[None, :], mask=rows < M, other=0)
    if PARTS > 1:
        peak, total = join_exponentials(losses, 1.0)
        losses = tl.where(peak == float("inf"), peak, peak + tl.log(total))
    loss, count = tl.sum(tl.where(counted, losses, 0.0)), tl.sum(counted.to(tl.float32))
    if WHOLE:
        tl.store(out_ptr, loss / count)
    else:
        tl.store(out_ptr + 2 * tl.program_id(0), loss)
        tl.store(out_ptr + 2 * tl.program_id(0) + 1, count)


@triton.jit
def mean_of_sums_kernel(sums_ptr, out_ptr, count, BLOCK: tl.constexpr):
    """The mean, from the `count` pairs that `mean_loss_kernel` left."""
    pairs = tl.zeros((2 * BLOCK,), tl.float32)
    for first in range(0, 2 * count, 2 * BLOCK):
        offsets = first + tl.arange(0, 2 * BLOCK)
        pairs += tl.load(sums_ptr + offsets, mask=offsets < 2 * count, other=0)
    loss, rows = tl.sum(pairs.reshape(BLOCK, 2), 0).split()
    tl.store(out_ptr, loss / rows)


def _output(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    name = "cross_entropy"
    check_tensors(name, "logits targets", logits, targets, alike=1)
    require(logits.ndim == 2 and logits.numel() > 0, name, "logits must have the axes [B, V], neither of them empty")
    require(targets.dtype in (torch.int64, torch.int32), name, "targets must be int64 or int32")
    check_shape(name, "targets", targets, logits.shape[0])
    return logits.new_empty(())


def _formula(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float(), targets.long()).to(logits.dtype)


@custom_op("Tensor logits, Tensor targets", _output, _formula)
def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, *, config: Config | None = None) -> torch.Tensor:
    """The mean loss of logits[B, V] for targets[B]. A target of -100 is ignored; any other outside V gives NaN."""
    out = _output(logits, targets)
    (M, N), logits, targets = logits.shape, logits.contiguous(), targets.contiguous()
    config = config or choose_config("cross_entropy", {"B": M, "V": N}, logits, summing_config)
    parts = config.get("PARTS", 1)
    losses = logits.new_empty(M * parts, dtype=torch.float32)
    grid, lanes = (cdiv(M, config["ROWS"]), parts), lanes_of(logits, config)
    launch(cross_entropy_kernel, grid, logits, targets, losses, M, N, LANES=lanes, PEEL=N % 8 != 0, **config)
    whole = M * parts <= _MEAN_BLOCK
    rows = max(power_of_two(M) if whole else 1, cdiv(1024, parts))
    sums, programs = out if whole else losses.new_empty(cdiv(M, rows), 2), cdiv(M, rows)
    waves = 8 if rows * parts <= 2048 else 16
    launch(mean_loss_kernel, (programs,), losses, targets, sums, M, rows, parts, whole, num_warps=waves)
    if not whole:
        launch(mean_of_sums_kernel, (1,), sums, out, programs, 512)
    return out


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    """On plain noise the loss is log V + 0.5 whatever the targets, so a constant would pass for the answer."""
    logits, targets = draw.normal(s["B"], s["V"], scale=2), draw.integers(0, s["V"], s["B"])
    logits.scatter_add_(1, targets[:, None], draw.normal(s["B"], 1).abs() * 6)
    logits[::2, -1] += 16  # Half the rows peak in their last column, which a kernel must not drop.
    return {"logits": logits, "targets": targets}


def _reference(logits: torch.Tensor, targets: torch.Tensor) -> Exact:
    step = max(1, 2**25 // logits.shape[1])
    pairs = zip(logits.split(step), targets.long().split(step), strict=True)
    total = torch.stack([F.cross_entropy(part.double(), chosen, reduction="sum") for part, chosen in pairs]).sum()
    value = total / (targets != IGNORED.value).sum()
    peaks = logits.amax(1).double().abs().mean()
    return Exact(value, value / 4, sum_error(logits.shape[1]) + sum_error(len(logits)) * value + 8 * FP32_UNIT * peaks)


def _eager(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits, targets)


WORKLOAD = Workload(
    name="cross_entropy",
    launcher=cross_entropy,
    sizes=named(
        "B V", tiny=(32, 256), small=(256, 1024), medium=(1024, 4096), large=(4096, 32000), xlarge=(8192, 50257),
        llama=(4096, 32000), gpt2=(4096, 50257),
    ),
    edge_sizes=shapes("B V", (1023, 32000), (4096, 50257), (9, 262144), (9001, 131), (1, 3)),
    check_sizes=shapes("B V", (32, 256), (19, 131), (2, 16392), (9, 20001), (1, 3)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 4 * s["B"] * s["V"],
    bytes=lambda s, e: s["B"] * s["V"] * e + 8 * s["B"] + e,
    search_space=search_space,
    stress={"logits": 500},
)  # fmt: skip
