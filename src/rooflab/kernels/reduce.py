"""The sum along one axis, accumulated in fp32."""

import torch
import triton
import triton.language as tl

from rooflab.errors import RooflabError
from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_tensors,
    choose_config,
    launch,
)
from rooflab.kernels.row_choice import lanes_of, search_space, summing_config
from rooflab.kernels.rows import (
    block_columns,
    load_remainder,
    locate,
    own_blocks,
    row_numbers,
    row_sum,
)
from rooflab.kernels.workload import (
    Config,
    Exact,
    Workload,
    named,
    shapes,
    sum_error,
)


@triton.jit(do_not_specialize=["M", "N"])
def reduce_kernel(
    x_ptr, out_ptr, M, N,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr, PARTS: tl.constexpr = 1,
):  # fmt: skip
    base, body, length, remainder, in_remainder = locate(M, N, ROWS, LANES, PEEL)
    ends = load_remainder(x_ptr + base, remainder, in_remainder, 0)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(own_blocks(N, BLOCK, PARTS)):
        cols = block_columns(step, BLOCK, PARTS)
        sums += tl.load(x_ptr + base + (body + cols), mask=cols < length, other=0, eviction_policy="evict_first")
    rows = row_numbers(ROWS)
    tl.store(out_ptr + rows * PARTS + tl.program_id(1), row_sum(sums, ends, PEEL), mask=rows < M)


def _sum_rows(x: torch.Tensor, out: torch.Tensor, M: int, N: int, config: Config) -> None:
    parts = config.get("PARTS", 1)
    sums = out if parts == 1 else out.new_empty(M * parts, dtype=torch.float32)
    grid = (cdiv(M, config["ROWS"]), parts)
    launch(reduce_kernel, grid, x, sums, M, N, LANES=lanes_of(x, config), PEEL=N % 8 != 0, **config)
    if parts > 1:
        _sum_rows(sums, out, M, parts, {"ROWS": 1, "BLOCK": 512, "num_warps": 1})


def _output(x: torch.Tensor, dim: int) -> torch.Tensor:
    check_tensors("reduce", "x", x)
    if not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
        raise RooflabError(f"reduce: dim={dim!r} is not one of {x.ndim} axes")
    shape = list(x.shape)
    del shape[dim]
    return x.new_empty(shape)


def _eager(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return x.sum(dim)


@custom_op("Tensor x, int dim", _output, _eager)
def reduce(x: torch.Tensor, dim: int = -1, *, config: Config | None = None) -> torch.Tensor:
    """The sum of `x` along `dim`. Any axis but the last is first moved there, at the cost of a copy."""
    out = _output(x, dim)
    M, N = out.numel(), x.shape[dim]
    if M * N == 0:
        return out.zero_()
    x = (x if dim == -1 else x.movedim(dim, -1)).contiguous()
    _sum_rows(x, out, M, N, config or choose_config("reduce", {"M": M, "N": N}, x, summing_config))
    return out


def _reference(x: torch.Tensor, dim: int = -1) -> Exact:
    wide = x.double()
    value = wide.sum(dim)
    return Exact(value, floor=sum_error(x.shape[dim]) * (wide.norm(dim=dim) + value.abs()))


WORKLOAD = Workload(
    name="reduce",
    launcher=reduce,
    sizes=named("M N", small=(1024, 1024), medium=(4096, 4096), large=(8192, 8192), wide=(1024, 32768)),
    edge_sizes=shapes("M N", (1023, 1024), (4096, 4097), (65, 50257), (9, 262144), (3, 1)),
    check_sizes=shapes("M N", (32, 128), (19, 131), (4, 16392), (9, 20001), (3, 1)),
    draw_inputs=lambda s, draw: {"x": draw.normal(s["M"], s["N"])},
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: s["M"] * s["N"],
    bytes=lambda s, e: (s["M"] * s["N"] + s["M"]) * e,
    search_space=search_space,
    stress={"x": 50},
    options=({"dim": 0},),
    sliced=("x",),
)  # fmt: skip
