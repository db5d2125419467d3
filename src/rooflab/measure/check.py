"""Comparing an output with the float64 answer, element by element."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from rooflab.kernels.workload import Exact, Inputs, Workload, smallest

TF32_UNIT = 2.0**-10  # Ten mantissa bits, and matrix cores truncate rather than round.
_SLICE_ELEMENTS = 2**25  # 256 MiB in float64, so that a reference and its temporaries fit beside a Radeon's inputs.


class Wrong(Exception):
    """The kernel ran, and did something that it must not."""


@dataclass(frozen=True)
class Check:
    """`worst` is the largest error as a multiple of its tolerance; `relative_error` is ‖out − exact‖ / ‖exact‖.

    `wrong` counts the elements beyond their dtype's tolerance, even if TF32's covers them.
    """

    passed: bool
    detail: str
    worst: float | None = None
    relative_error: float | None = None
    needs_tf32: bool = False
    wrong: int = 0
    fp32_loss: bool = False


def tolerance(exact: Exact, dtype: torch.dtype, unit: float | None = None) -> torch.Tensor:
    """2u·|value| + 4u·spread + floor + underflow, where u is half the spacing of `dtype` at 1."""
    unit = unit or torch.finfo(dtype).eps / 2
    return 2 * unit * exact.value.abs() + 4 * unit * exact.spread + exact.floor + smallest(dtype)


def _excess(got: torch.Tensor, exact: Exact, dtype: torch.dtype, unit: float | None = None) -> torch.Tensor:
    """Each error over its tolerance. Infinity or NaN is right only where the rounded answer is the same."""
    rounded = exact.value.to(dtype).double()
    agrees = ((got == rounded) & rounded.isinf()) | (got.isnan() & rounded.isnan())
    excess = ((got - exact.value).abs() / tolerance(exact, dtype, unit)).nan_to_num(nan=math.inf, posinf=math.inf)
    return excess.masked_fill(agrees, 0.0)


def _references(workload: Workload, inputs: Inputs) -> Iterator[Exact]:
    """The reference in slices along the output's first axis."""
    if not workload.sliced or inputs[workload.sliced[0]].ndim < 2 or inputs.get("dim", -1) != -1:
        yield workload.reference(**inputs)
        return
    first = inputs[workload.sliced[0]]
    step = max(1, _SLICE_ELEMENTS * len(first) // max(1, first.numel()))
    for start in range(0, max(1, len(first)), step):
        yield workload.reference(**inputs | {name: inputs[name][start : start + step] for name in workload.sliced})


def check(workload: Workload, inputs: Inputs, output: object, dtype: torch.dtype) -> Check:
    """Whether `output` is the answer for `inputs` as they were before the call, in `dtype`.

    An fp32 matrix product that is right only to TF32's precision passes, and says so: it is Triton's default.
    """
    return compare(_references(workload, inputs), output, dtype, workload.uses_matrix_cores)


def compare(references: Iterable[Exact], output: object, dtype: torch.dtype, tf32: bool = False) -> Check:
    """`check`, of an answer that is given in slices along its first axis."""
    if not isinstance(output, torch.Tensor):
        return Check(False, f"returned {type(output).__name__}, not a tensor")
    if output.dtype != dtype:
        return Check(False, f"output dtype is {output.dtype}, expected {dtype}")
    tf32_allowed = tf32 and dtype == torch.float32
    flat, done, wrong, where = output.detach().reshape(-1), 0, 0, ""
    worst = worst_as_tf32 = error_squared = exact_squared = 0.0
    shape: tuple[int, ...] = ()
    for exact in references:
        shape = (shape[0] + len(exact.value), *shape[1:]) if shape else tuple(exact.value.shape)
        start, done = done, done + exact.value.numel()
        if done > len(flat) or done == start:
            continue
        if output.device != exact.value.device:
            return Check(False, f"output is on {output.device}, expected {exact.value.device}")
        got = flat[start:done].double().reshape(exact.value.shape)
        excess = _excess(got, exact, dtype).reshape(-1)
        wrong += int((excess > 1).sum())
        finite = exact.value.isfinite()
        error_squared += float(torch.where(finite, got - exact.value, 0).square().sum())
        exact_squared += float(torch.where(finite, exact.value, 0).square().sum())
        if tf32_allowed:
            worst_as_tf32 = max(worst_as_tf32, float(_excess(got, exact, dtype, TF32_UNIT).max()))
        at = int(excess.argmax())
        if float(excess[at]) > worst:
            worst = float(excess[at])
            index = [int(i) for i in torch.unravel_index(torch.tensor(start + at), output.shape or (1,))]
            found, expected, allowed = (float(x.reshape(-1)[at]) for x in (got, exact.value, tolerance(exact, dtype)))
            where = f"at {index}: got {found:.6g}, expected {expected:.6g}" + f" ± {allowed:.2g}" * (allowed > 1e-300)
    if tuple(output.shape) != shape:
        return Check(False, f"output shape is {tuple(output.shape)}, expected {shape}")
    relative_error = math.sqrt(error_squared / exact_squared) if exact_squared else None
    if worst <= 1:
        return Check(True, f"worst error is {worst:.2f} of its tolerance", worst, relative_error)
    if tf32_allowed and worst_as_tf32 <= 1:
        detail = 'right to TF32 precision only; input_precision="ieee" in tl.dot gives full fp32'
        return Check(True, detail, worst_as_tf32, relative_error, needs_tf32=True, wrong=wrong)
    return Check(
        False, f"{wrong:,} of {len(flat):,} elements are wrong; worst {where}", worst, relative_error, wrong=wrong
    )
