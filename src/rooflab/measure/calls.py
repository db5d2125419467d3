"""One call of a kernel under suspicion: what it may not do to memory, and whether its answer is right."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rooflab.frontends.torch.poison import EMPTY, call_and_poison, count_poisoned
from rooflab.kernels.workload import Inputs, Workload
from rooflab.measure.check import Check, Wrong, check
from rooflab.measure.own_operation import OwnOperation, outputs_of, tensors_of
from rooflab.measure.trace import TorchCompiled, trace_of

_FP32_LOSS = "the loss comes in fp32, and is checked in the inputs' dtype"
_GUARDED = {*EMPTY, "zeros", "zeros_like", "new_zeros"}
_GUARD_BYTES = 4096
_GUARD = 0xFE  # Not the NaN that a kernel may read past one tensor and store past another.


def fresh(workload: Workload, inputs: Inputs) -> Inputs:
    """`inputs`, with a copy of the one that the kernel updates in place."""
    return inputs | {workload.updates: inputs[workload.updates].clone()} if workload.updates else inputs


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().flatten().as_strided((tensor.numel(), 1), (1, 1)).view(torch.uint8)


def differing(left: torch.Tensor, right: torch.Tensor) -> str:
    """How many elements differ in their bits, and the first of them; empty if none does."""
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return f"{tuple(left.shape)} in {left.dtype} became {tuple(right.shape)} in {right.dtype}"
    if torch.equal(_bytes(left), _bytes(right)):
        return ""
    differs = (_bytes(left) != _bytes(right)).any(1)
    at = differs.byte().argmax().cpu()
    index = [int(i) for i in torch.unravel_index(at, left.shape or (1,))]
    before, after = (tensor.reshape(-1)[int(at)].item() for tensor in (left, right))
    return f"{int(differs.sum()):,} of {len(differs):,} elements, first at {index}: {before:.9g} became {after:.9g}"


class _Allocations(TorchFunctionMode):
    """Poisons new tensors, since the allocator may hand back memory that holds an earlier answer.

    With `guarded`, each is followed by bytes that nothing may write.
    """

    def __init__(self, guarded: bool) -> None:
        super().__init__()
        self._guarded = guarded
        self._guards: list[tuple[torch.Size, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        result = call_and_poison(func, name, args, kwargs)
        if self._guarded and name in _GUARDED and result.numel() and not result.is_pinned() and "out" not in kwargs:
            storage = result.untyped_storage()
            storage.resize_((end := storage.nbytes()) + _GUARD_BYTES)
            guard = result.new_empty(0, dtype=torch.uint8).set_(storage, end, (_GUARD_BYTES,))
            self._guards.append((result.shape, guard.fill_(_GUARD)))
        return result

    def overrun(self) -> torch.Size | None:
        return next((shape for shape, guard in self._guards if (guard != _GUARD).any()), None)


def call(
    workload: Workload, inputs: Inputs, guarded: bool, lay_out: Callable[[str, torch.Tensor], Any] = lambda _, x: x
) -> tuple[Any, Inputs]:
    """The kernel's output, and what it was given. If it writes where it must not, it is `Wrong`."""
    given = fresh(workload, inputs)
    given = given | {name: lay_out(name, value) for name, value in tensors_of(given).items()}
    if isinstance(workload.launcher, TorchCompiled):
        return workload.launcher(**given), given
    before = {name: value.clone() for name, value in tensors_of(inputs).items() if name != workload.updates}
    with _Allocations(guarded) as allocations:
        output = workload.launcher(**given)
    if (shape := allocations.overrun()) is not None:
        raise Wrong(f"wrote past the end of a tensor of shape {tuple(shape)}")
    for name, value in before.items():
        if change := differing(value, given[name]):
            raise Wrong(f"changed its input {name}: {change}")
    return output, given


def judge(workload: Workload, inputs: Inputs, output: Any, dtype: str) -> Check:
    """The check of a right `output`; a wrong one raises `Wrong`."""
    expected = workload.dtype(dtype)
    if isinstance(workload, OwnOperation):
        found = workload.check(inputs, output)
    elif isinstance(output, torch.Tensor) and output.ndim == 0 and output.dtype == torch.float32 != expected:
        # As AutoKernel's cross-entropy gives it, and torch's own under autocast.
        found = check(workload, inputs, output.to(expected), expected)
        found = replace(found, detail=_FP32_LOSS, fp32_loss=True) if found.passed else found
    else:
        found = check(workload, inputs, output, expected)
    # Another run of the kernel may leave the same elements unwritten.
    trusted = found.passed and not (isinstance(workload, OwnOperation) and workload.oracle != "reference")
    if not trusted and (unwritten := sum(map(count_poisoned, outputs_of(output).values()))):
        detail = "" if found.passed else f"; {found.detail}"
        raise Wrong(f"{unwritten:,} output elements were never written, or come from memory that never was{detail}")
    if not found.passed:
        raise Wrong(found.detail)
    if found.needs_tf32 and not trace_of(workload.launcher, fresh(workload, inputs)).uses_tf32:
        raise Wrong(f"the fp32 output is right to about ten bits only (relative error {found.relative_error:.1e})")
    return found
