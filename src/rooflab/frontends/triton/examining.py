"""From a Triton call to its record: the way into `examine`."""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rooflab.checks.rules import Fault, Finding
from rooflab.emulator.dispatch import Dispatch
from rooflab.emulator.memory import Memory
from rooflab.examine import Mode, examine
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.compile_errors import explain
from rooflab.frontends.triton.compile_fixes import compile_fix
from rooflab.frontends.triton.compiled import Compiled
from rooflab.frontends.triton.dispatching import dispatch_of, shape_of
from rooflab.frontends.triton.front_end import TritonFrontEnd
from rooflab.hardware import Gpu
from rooflab.hardware.target import Target
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import display_path
from rooflab.launch import Launch, Request

if TYPE_CHECKING:
    from rooflab.frontends.torch.addresses import TensorMemory


_OF_INDICES = ("out-of-bounds", "offset-overflow", "outside-view", "race")
_INDUCTORS_FAULT = "if they are right, Inductor is at fault: put `torch.compiler.disable` around that line"


def _in_the_model(call: Call) -> dict[str, Any]:
    if call.generated is None:
        return {}
    lines = tuple(f"{display_path(file)}:{line}" for file, line in call.generated.lines)
    return {"model_lines": lines, "operators": call.generated.operators}


def _of_generated_code(findings: Iterable[Finding]) -> Iterator[Finding]:
    """The user cannot edit this kernel. Notes are left out, since they are about tiles and grids."""
    for finding in findings:
        if finding.rule in _OF_INDICES:
            yield replace(finding, fix=f"check the indices that the model gives these operators; {_INDUCTORS_FAULT}")
        elif finding.severity != "note":
            yield finding


class Examiner:
    """Examines the calls for one GPU, which reports call `name`. `binary` is a call's CompiledKernel."""

    def __init__(self, gpu: Gpu | Target, name: str) -> None:
        self._gpu, self._name = gpu, name
        self._front_ends: dict[Hashable, TritonFrontEnd] = {}

    def read(self, call: Call, binary: Any) -> Launch:
        """The figures and findings of its machine code."""
        front_end = self._front_end(call, binary)
        return self._examine(call, front_end, shape_of(call, binary, front_end.compiled.kernel))

    def run(self, call: Call, binary: Any, tensors: "TensorMemory", mode: Mode) -> Launch:
        """Those, and what executing it shows."""
        import torch

        front_end = self._front_end(call, binary)
        size = max(0, math.prod(call.grid or ())) * getattr(binary.metadata, "global_scratch_size", 0)
        with torch._C.DisableTorchFunction():
            scratch = torch.zeros(size, dtype=torch.uint8, device="meta" if mode.dry else "cpu")
            dispatch = dispatch_of(call, binary, front_end.compiled.kernel, scratch, tensors.address)
        return self._examine(call, front_end, dispatch, tensors.memory, mode)

    def not_compiled(self, call: Call, error: Exception, printed: str) -> Launch:
        """The call as a `compile-error`. `printed` is the compiler's standard error."""
        place, cause = explain(call.kernel, call.values.values(), error, printed)
        triton = sys.modules["triton"].__version__
        place = call.generated.original(place) if call.generated else place
        request = Request(
            call.name, *place, call.config, None, triton, call.arguments, call.autotune, cause, **_in_the_model(call)
        )
        launch = Launch(Kernel(name=call.name, arch=self._gpu.arch, place=place), self._name, request=request)
        fix = compile_fix(cause, call.config.get("num_stages"), triton)
        return launch.with_fault(Fault("compile-error", None, cause, f"the kernel cannot run on {launch.arch}", fix))

    def _front_end(self, call: Call, binary: Any) -> TritonFrontEnd:
        if (key := (binary.hash, call.key, call.autotune is None)) not in self._front_ends:
            self._front_ends[key] = TritonFrontEnd(Compiled.of(call, binary, self._gpu.arch))
        return self._front_ends[key]

    def _examine(
        self, call: Call, front_end: TritonFrontEnd, dispatch: Dispatch, memory: Memory | None = None,
        mode: Mode | None = None,
    ) -> Launch:  # fmt: skip
        compiled = front_end.compiled
        result = examine(compiled.kernel, dispatch, self._gpu, memory, front_end, mode)
        request = Request(
            call.name, *call.place, compiled.config, call.grid, compiled.triton, compiled.arguments, call.autotune,
            has_work=call.has_work, **_in_the_model(call),
        )  # fmt: skip
        parts: dict[str, Any] = vars(result) | {"gpu": self._name}
        if call.generated and not call.generated.copies:
            parts["findings"] = tuple(_of_generated_code(result.findings))
        return Launch(**parts, request=request, assembly=compiled.assembly, source_lines=compiled.source_lines)
