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
from rooflab.kernels.rows import (
    exponential_sum,
    join_exponentials,
    row_numbers,
    search_space,
    summing_config,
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


@triton.jit(do_not_specialize=["M", "N"])
def cross_entropy_kernel(
    x_ptr, targets_ptr, losses_ptr, M, N,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PEEL: tl.constexpr, PARTS: tl.constexpr = 1,
):  # fmt: skip
    """Each row's loss. Where programs share a row, its loss is the logsumexp of theirs."""
    rows = row_numbers(ROWS)
    target = tl.load(targets_ptr + rows, mask=rows < M, other=-1)
    chosen = tl.load(x_ptr + rows * N + target, mask=(target >= 0) & (target < N), other=float("nan"))
    peak, total = exponential_sum(x_ptr, M, N, ROWS, BLOCK, PARTS, PEEL)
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
    grid = (cdiv(M, config["ROWS"]), parts)
    launch(cross_entropy_kernel, grid, logits, targets, losses, M, N, PEEL=N % 8 != 0, **config)
    rows = min(max(power_of_two(M), cdiv(1024, parts)), cdiv(_MEAN_BLOCK, parts))
    sums = out if rows >= M else losses.new_empty(cdiv(M, rows), 2)
    launch(mean_loss_kernel, (cdiv(M, rows),), losses, targets, sums, M, rows, parts, rows >= M, num_warps=8)
    return out if rows >= M else torch.div(*sums.sum(0), out=out)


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
