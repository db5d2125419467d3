"""The emulator as a device: a call as its dispatch, and its outcome as findings."""

import linecache
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rooflab import emulator, predict
from rooflab.backends.probe import Probe
from rooflab.emulator import Dispatch, Pointer
from rooflab.emulator.findings import Unchecked
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.triton.call import Call, tensor_of
from rooflab.hardware import Gpu
from rooflab.hardware.target import Target
from rooflab.isa.findings import residency
from rooflab.isa.launch import Launch
from rooflab.isa.places import Place

_LOOP = re.compile(r"\s+(for|while)\b")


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


def _at_its_loop(entry: Unchecked) -> Unchecked:
    """A loop's branch may carry a line of its body, or one before it. This finds the loop's own statement."""
    if entry.kind != "limit":
        return entry
    file, indent = entry.place.file, math.inf
    lines = dict(enumerate(linecache.getlines(file), 1))
    for number in range(entry.place.line, 0, -1):
        text = lines.get(number, "")
        if text.strip() and (depth := len(text) - len(text.lstrip())) < indent:
            if _LOOP.match(text):
                return entry._replace(place=Place(file, number))
            indent = depth
    for number in range(entry.place.line + 1, len(lines) + 1):
        if _LOOP.match(lines[number]):
            return entry._replace(place=Place(file, number))
        if lines[number].strip() and len(lines[number]) - len(lines[number].lstrip()) <= indent:
            break
    return entry


class Device:
    """Runs calls on the emulator. With `limited` false, a launch may take any time."""

    def __init__(self, gpu: Gpu, tensors: TensorMemory, limited: bool = True) -> None:
        self._gpu, self._dry, self._limited = gpu, tensors.dry, limited
        self.memory, self.address = tensors.memory, tensors.address
        self.probe: Probe | None = None

    def _arguments(self, call: Call, binary: Any, launch: Launch, scratch: torch.Tensor) -> Iterator[Pointer | bytes]:
        kinds = {str(name): kind for name, kind in binary.src.signature.items()}
        passed = [
            each for name, value in call.values.items() for each in _flatten(name, kinds.get(name, "constexpr"), value)
        ]
        passed += [("global scratch", "*", scratch), ("profile scratch", "*", None)]
        visible = [each for each in launch.program.parameters if not each.kind.startswith("hidden")]
        for (name, kind, value), parameter in zip(passed, visible, strict=False):
            if kind.startswith("*") and (tensor := tensor_of(value)) is not None and (address := self.address(tensor)):
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                yield Pointer(name, address, tensor.element_size(), (last + 1) * tensor.element_size())
            else:
                yield _packed(kind, value.data_ptr() if hasattr(value, "data_ptr") else value, parameter.size)

    def run(
        self, call: Call, binary: Any, launch: Launch, progress: Callable[[int, int], None] | None = None
    ) -> Launch:
        """`launch` with what executing it shows. One that the card would refuse, or that is empty, is not executed."""
        meta, (x, y, z, *_) = binary.metadata, (*(call.grid or ()), 1, 1)
        if any(finding.severity == "error" for finding in launch.findings) or min(x, y, z) <= 0:
            return launch
        size = x * y * z * getattr(meta, "global_scratch_size", 0)
        with torch._C.DisableTorchFunction():
            scratch = torch.zeros(size, dtype=torch.uint8, device="meta" if self._dry else "cpu")
            arguments = list(self._arguments(call, binary, launch, scratch))
        held = residency(launch, meta.num_warps)
        resident = Target.of(self._gpu).multiprocessors * (held.workgroups if held else 1)
        dispatch = Dispatch((x, y, z), meta.num_warps, meta.shared, arguments, dry=self._dry, resident=resident)
        before, after = self.probe.hooks(launch) if self.probe else (None, None)
        outcome = emulator.run(
            launch.program, self.memory, dispatch, limited=self._limited, before=before, watch=after, progress=progress
        )
        launch = launch.with_findings(launch.finding(*fault) for fault in outcome.faults)
        unchecked = tuple(_at_its_loop(each).as_dict() for each in outcome.unchecked)
        launch = replace(launch, unchecked=unchecked, programs_checked=outcome.programs_checked)
        if outcome.stopped:
            return launch  # Its counts are partial.
        lines = tuple(at._asdict() | each.as_dict() for at, each in sorted(outcome.counters.by_line.items()))
        launch = replace(launch, counters=outcome.counters.as_dict(), counters_by_line=lines)
        return predict.observe(launch, outcome, self._gpu, self.memory, dispatch)
