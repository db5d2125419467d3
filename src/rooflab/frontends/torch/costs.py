"""The roofline floor of one of torch's operators: its bytes at the peak bandwidth, or its FLOPs at the peak rate."""

import math
import re
import sys
import traceback
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from rooflab.frontends.torch.sides import storage_of, tensors_in, written_by
from rooflab.hardware import Gpu
from rooflab.isa.places import Place
from rooflab.launch import OperatorCall
from rooflab.user_code import calling_line

MODEL_LINES = "__model_lines__"
"""A global of the code that Inductor generates: the model's line for each of its own that calls an operator."""
# These launch nothing, or only give a tensor its first values.
_NO_WORK = re.compile(
    r"new_.*|.*_like|set_|resize.*|is_.*|sym_.*|_has_.*|_unsafe_view|_assert.*|_local_scalar_dense|_alloc_from_pool"
    r"|_reinterpret_tensor|(normal|uniform|random|bernoulli|exponential)_"
)
# These touch only as much of their first tensor as their indices choose.
_GATHERING = re.compile(r"embedding|(_unsafe_)?index|index_select|gather|take|nll_loss(2d)?_forward")
_SCATTERING = re.compile(r"_?index_(put|put_impl|copy|add|fill)_|scatter(_add|_reduce)?_|put_")
_OVERWRITING = re.compile(r"(_foreach_)?(copy|fill|zero)_")
# What runs below these methods of a module builds the model.
_SETTING_UP = {"__init__", "_apply", "load_state_dict"}
_DTYPES = {
    torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8",
}  # fmt: skip


def _line_in_the_step() -> Place | None:
    """The line that has called the operator. None if that builds a model or checks a result."""
    in_the_model = None
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name in _SETTING_UP and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return None
        if frame.f_globals.get("__name__", "").startswith(("torch.nn.init", "torch.testing")):
            return None
        in_the_model = in_the_model or frame.f_globals.get(MODEL_LINES, {}).get(line)
    return in_the_model or calling_line()


def _bytes(tensors: list[torch.Tensor]) -> int:
    """An element counts once, however often a view or the list repeats it."""
    views = {(id(storage_of(each)), each.storage_offset(), each.shape, each.stride()): each for each in tensors}
    return sum(
        each.element_size()
        * math.prod(size if stride else min(size, 1) for size, stride in zip(*view[2:], strict=True))
        for view, each in views.items()
    )


def _traffic(func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    name, outs = func._opname, {each.name for each in func._schema.arguments if each.is_out}
    read = tensors_in((args, {key: value for key, value in kwargs.items() if key not in outs}))
    written = written_by(func, args, kwargs) or tensors_in(result)
    if _GATHERING.fullmatch(name):
        return min(_bytes(read[:1]), _bytes(written)) + _bytes(read[1:]) + _bytes(written)
    if _SCATTERING.fullmatch(name):
        return _bytes(read[1:]) + min(_bytes(read[-1:]), _bytes(written))
    return _bytes(tensors_in(args[1:]) if _OVERWRITING.fullmatch(name) else read) + _bytes(written)


def _flops(func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> float:
    """Only those of matrix products count, by torch's own formulas. Causal attention needs half of them."""
    if (formula := flop_registry.get(func.overloadpacket)) is None:
        return 0
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    if "query" in given:  # Its formulas differ between versions, in whether they take grouped queries.
        query, key, value = given["query"], given["key"], given["value"]
        first, second = query.size(-1), value.size(-1)
        widths = 3 * first + 2 * second if "backward" in func._opname else first + second
        return 2 * math.prod(query.shape[:-1]) * key.size(-2) * widths / (2 if given.get("is_causal") else 1)
    operands = [each for each in args if not isinstance(each, torch.dtype)]
    return formula(*operands, out_val=result)


def floor_of(gpu: Gpu, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> OperatorCall | None:
    """None for an operator that is no work of a step's, or if the card's bandwidth is unknown."""
    name, inputs = func._opname, tensors_in((args, kwargs))
    if func.is_view or torch.Tag.inplace_view in func.tags or _NO_WORK.fullmatch(name) or not gpu.bandwidth_gb_s:
        return None
    if not inputs or any(storage_of(each) is None for each in inputs + tensors_in(result)):
        return None
    if (place := _line_in_the_step()) is None:
        return None
    flops, traffic = _flops(func, args, kwargs, result), _traffic(func, args, kwargs, result)
    operand = inputs[0] if name != "addmm" else inputs[1]
    peak = gpu.peak_tflops.get(_DTYPES.get(operand.dtype, "fp8"))
    times = {"memory": traffic / gpu.bandwidth_gb_s / 1e3, "matrix": flops / peak / 1e6 if peak else 0}
    bound = max(times, key=times.__getitem__)
    # A library has a kernel for each shape, so those calls are told apart.
    shapes = ", ".join("x".join(map(str, each.shape)) for each in tensors_in(args)[:3] if each.dim()) if flops else ""
    name = f"{func.namespace}.{name}"
    return OperatorCall(name, shapes, place, traffic, flops, times[bound] * gpu.dies, bound) if traffic else None
