"""Lets Inductor lower a graph without a card to time its alternatives on."""

from collections.abc import Callable
from typing import Any

from torch._inductor import compile_fx, config, cpu_vec_isa
from torch._inductor.codegen.wrapper import AllocateLine
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.virtualized import V

from rooflab.frontends.inductor.constants import RealConstants
from rooflab.frontends.inductor.fallbacks import Fallbacks
from rooflab.frontends.inductor.frames import FrameCompiler
from rooflab.frontends.inductor.patches import Patches
from rooflab.frontends.inductor.state import force
from rooflab.frontends.processes import with_variables
from rooflab.frontends.torch.cuda import COMPILER
from rooflab.frontends.torch.tensors import GpuTensors
from rooflab.process import PARENT_VARIABLE
from rooflab.user_code import calling_place

_SETTINGS = {
    "compile_threads": 1,  # Its worker processes would look for the card.
    "triton.autotune_at_compile_time": False,
    "autotune_in_subproc": False,
    # Without a timer, each of these makes the choice that it makes when it is not asked to measure.
    "benchmark_epilogue_fusion": False,
    "benchmark_fusion": False,
    "benchmark_combo_kernel": False,
    "triton.multi_kernel": 0,
    "cpp_wrapper": False,  # It launches the same kernels, through the GPU's runtime.
}


def _plan_allocation(original: Callable[..., Any], line: Any, *args: Any) -> Any:
    """The model's own `empty` gets new memory. In a reused buffer, what no kernel wrote would look written."""
    operators = (getattr(node.target, "_opname", "") for node in getattr(line.node, "origins", ()))
    is_empty = any(name.removeprefix("new_").startswith("empty") for name in operators) and line.node.is_no_op()
    return line if is_empty and line.node.get_name() not in V.graph.removed_buffers else original(line, *args)


def install(patches: Patches, frames: FrameCompiler, tensors: GpuTensors, fallbacks: Fallbacks) -> None:
    def with_constants(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with RealConstants(tensors.sides):
            return original(*args, **kwargs)

    def lower(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A backward graph is lowered when it first runs, long after Dynamo has returned."""
        is_late = not COMPILER.is_running
        try:
            with frames.compiling():
                return with_constants(original, *args, **kwargs)
        except Exception as error:
            if is_late:
                fallbacks.failed(f"the backward graph at {calling_place()}", error)
            raise

    def probe_the_cpu(original: Callable[..., Any], *args: Any) -> Any:
        """Inductor tries its CPU's instructions in a child process, which needs no GPU."""
        with with_variables({PARENT_VARIABLE: ""}):
            return original(*args)

    patches.wrap(cpu_vec_isa.VecISA, "check_build", probe_the_cpu)
    for name, value in _SETTINGS.items():
        force(patches, config, name, value)
    patches.wrap(AllocateLine, "plan", _plan_allocation)
    patches.wrap(compile_fx, "_compile_fx_inner", lower)
    for method in ("__init__", "run"):  # The first folds `x * 0`.
        patches.wrap(joint_graph.UniformValueConstantFolder, method, with_constants)
    patches.set(pad_mm, "_should_pad", lambda *args, **kwargs: config.force_shape_pad)
