"""A call's Dispatch, with its arguments packed as Triton's launcher packs them."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rooflab.emulator.dispatch import Dispatch, Pointer
from rooflab.frontends.triton.call import Call, is_own_pointer, tensor_of
from rooflab.isa.kernel import Kernel


def _flatten(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    """The name, type and value of what Triton's launcher passes for one argument."""
    if isinstance(kind, tuple):
        for index, (part, item) in enumerate(zip(kind, value, strict=True)):
            yield from _flatten(f"{name}[{index}]", part, item)
    elif kind.startswith("tensordesc"):
        flags = [value.padding == "nan", *([value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else [])]
        yield name, "*", value.base
        for number in (*value.shape, *value.strides, *flags, *value.shape, *value.strides):
            yield name, "int", number
    elif kind != "constexpr":
        yield name, kind, value


def _packed(kind: str, value: Any, size: int) -> bytes:
    if kind == "bf16":
        return _packed("fp32", value, 4)[2:]  # Triton's launcher truncates.
    if kind.startswith("f"):
        with np.errstate(over="ignore"):
            return np.array(float(value), f"<f{size}").tobytes()
    return struct.pack("<Q", int(value or 0) % 2**64)[:size]


def shape_of(call: Call, binary: Any, kernel: Kernel) -> Dispatch:
    """The grid, the block and the LDS, without arguments. That is all that reading the code needs."""
    meta, (x, y, z, *_) = binary.metadata, (*(call.grid or (0,)), 1, 1)
    return Dispatch((x, y, z), (meta.num_warps * kernel.architecture.wave_size, 1, 1), meta.shared)


def dispatch_of(call: Call, binary: Any, kernel: Kernel, scratch: Any, address_of: Callable[[Any], int]) -> Dispatch:
    """`scratch` is the tensor for the kernel's global scratch. `address_of` gives a tensor's emulated address."""
    kinds = {str(name): kind for name, kind in binary.src.signature.items()}
    passed = [
        each for name, value in call.values.items() for each in _flatten(name, kinds.get(name, "constexpr"), value)
    ]
    passed += [("global scratch", "*", scratch), ("profile scratch", "*", None)]
    visible = [each for each in kernel.parameters if not each.kind.startswith("hidden")]
    arguments, pointers = bytearray(max((each.offset + each.size for each in visible), default=0)), []
    for (name, kind, value), (offset, size, *_) in zip(passed, visible, strict=False):
        if kind.startswith("*") and (tensor := tensor_of(value)) is not None and (address := address_of(tensor)):
            pointer = Pointer(name, address, tensor.element_size(), tuple(tensor.shape), tensor.stride(), offset)
            if is_own_pointer(value):
                # It gives the emulated address if it has kept one, and the host's if it asks its tensor now.
                shift = min(value.data_ptr() - address, value.data_ptr() - tensor.data_ptr(), key=abs)
                pointer = Pointer(name, address + shift, tensor.element_size(), None, (), offset)
            pointers.append(pointer)
            value = pointer.address
        packed = _packed(kind, value.data_ptr() if hasattr(value, "data_ptr") else value, size)
        arguments[offset : offset + size] = packed[:size].ljust(size, b"\0")
    return replace(shape_of(call, binary, kernel), arguments=bytes(arguments), pointers=pointers)
