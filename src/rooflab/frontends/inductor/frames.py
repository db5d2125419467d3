"""Lets Dynamo trace the user's frames as it would on a card.

It sees none of rooflab's modes or frames, and the fake tensor that it makes for a tensor of the GPU is on `cuda:0`.
From there on AOTAutograd and Inductor work with fake tensors only, and take every branch that they take for a GPU.
"""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo.guards import RootGuardManager
from torch._dynamo import convert_frame, guards, output_graph, trace_rules, utils
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import any_torch_dispatch_mode_on_stack

from rooflab.frontends.inductor.constants import is_plain, making_constants
from rooflab.frontends.inductor.fallbacks import Fallbacks
from rooflab.frontends.inductor.native import fake_gpu_tensors
from rooflab.frontends.inductor.patches import Patches
from rooflab.frontends.torch.cuda import COMPILER, DEVICE
from rooflab.frontends.torch.sides import storage_of
from rooflab.frontends.torch.tensors import CPU, GpuTensors
from rooflab.user_code import is_users

_OUR_MODULES = ("rooflab.frontends.", "rooflab.backends.")
_LEAVE_ALONE = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)


def load_tables() -> None:
    """Dynamo looks torch's functions up once, and keeps them."""
    trace_rules.get_torch_obj_rule_map()
    TorchInGraphFunctionVariable._get_handlers()


def _users_modes() -> list[Any]:
    return [each for each in _get_current_function_mode_stack() if not isinstance(each, GpuTensors)]


def _guard_users_modes(original: Callable[..., Any], root: Any, modes: list[Any], *description: Any) -> None:
    kinds = list(map(type, modes))
    root.add_lambda_guard(lambda _: list(map(type, _users_modes())) == kinds, *description)


def _set_users_modes(set_modes: Callable[[list[Any]], None], modes: list[Any]) -> None:
    """Compiled code does this at a graph break inside a mode. torch keeps the default device's mode lowest."""
    ours = [each for each in _get_current_function_mode_stack() if isinstance(each, GpuTensors)]
    lowest = int(bool(modes) and isinstance(modes[0], DeviceContext))
    set_modes([*modes[:lowest], *ours, *modes[lowest:]])


class FrameCompiler:
    def __init__(self, patches: Patches, tensors: GpuTensors, fallbacks: Fallbacks) -> None:
        self._tensors, self._fallbacks = tensors, fallbacks
        self._inputs: weakref.WeakSet[Any] = weakref.WeakSet()  # The storages that traced code has been given.
        patches.wrap(convert_frame.CatchErrorsWrapper, "__call__", self._convert)
        patches.wrap(convert_frame, "_compile", self._compile)
        patches.wrap(output_graph.OutputGraph, "_call_user_compiler", self._call_backend)
        patches.wrap(VariableBuilder, "wrap_tensor", self._wrap_tensor)
        VariableBuilder._type_dispatch_impl.cache_clear()  # It holds that method.
        patches.callback(VariableBuilder._type_dispatch_impl.cache_clear)
        patches.wrap(MetaTensorDescriber, "describe_tensor", self._describe)
        patches.wrap(RootGuardManager, "add_torch_function_mode_stack_guard", _guard_users_modes)
        patches.wrap(utils, "set_torch_function_mode_stack", _set_users_modes)
        for module in (utils, guards):
            patches.set(module, "get_torch_function_mode_stack_at", lambda index: _users_modes()[index])
        patches.wrap(trace_rules, "check_verbose", self._may_inline)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Within, the compiler runs: rooflab's modes are off, and tensors of the GPU can be faked."""
        with Patches() as patches:
            if not COMPILER.is_running:
                patches.enter_context(self._tensors.stand_in.lock)
                patches.enter_context(self._tensors.hidden())
                patches.enter_context(fake_gpu_tensors())
                making_constants(patches, self._tensors.sides)
                patches.enter_context(COMPILER.running(True))
            yield

    def _convert(self, original: Callable[..., Any], wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_globals.get("__name__", "").startswith(_OUR_MODULES):
            return ConvertFrameReturn(frame_exec_strategy=_LEAVE_ALONE)
        with self.compiling():
            if any_torch_dispatch_mode_on_stack() and is_users(frame):  # Dynamo compiles nothing under such a mode.
                self._fallbacks.left_to_eager(frame.f_code)
            return original(wrapper, frame, *args, **kwargs)

    def _compile(self, original: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(code, *args, **kwargs)
        except Exception as error:
            self._fallbacks.frame_failed(code, error)
            raise

    def _call_backend(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        """Dynamo turns some failures of its backend into graph breaks."""
        try:
            return original(output, *args, **kwargs)
        except (RestartAnalysis, SkipFrame):
            raise
        except Exception as error:
            self._fallbacks.backend_failed(output.root_tx.f_code, error)
            raise

    def _may_inline(self, original: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
        """A stand-in that changes rooflab's state, as those of streams do, must really run."""
        function = getattr(target, "fn", target)
        module = getattr(function, "__module__", None) or ""
        if inspect.isfunction(function) and module.startswith(_OUR_MODULES) and not hasattr(function, "is_traceable"):
            self._fallbacks.graph_break()
            return trace_rules.SkipResult(True, "it stands in for a function of the GPU")
        return original(target, *args, **kwargs)

    def _wrap_tensor(self, original: Callable[..., Any], builder: Any, tensor: torch.Tensor) -> Any:
        """Underneath, the host's tensors and the GPU's are alike, so Dynamo's own guard cannot tell them apart."""
        with torch._C.DisableTorchFunction():
            if is_plain(tensor):
                self._inputs.add(storage_of(tensor))
                if builder.source and not torch._dynamo.source.is_constant_source(builder.source):
                    guards.install_guard(builder.source.make_guard(self._side_guard(tensor)))
        return original(builder, tensor)

    def _side_guard(self, tensor: torch.Tensor) -> Callable[[Any, Any], None]:
        on_gpu = self._tensors.sides.on_gpu
        was_on_gpu = on_gpu(tensor)

        def holds(value: object) -> bool:
            return isinstance(value, torch.Tensor) and on_gpu(value) == was_on_gpu

        def SAME_DEVICE(builder: Any, guard: Any) -> None:
            text = f"{guard.name}.is_cuda == {was_on_gpu}"
            builder.get_guard_manager(guard).add_lambda_guard(holds, [text], guard.user_stack)

        return SAME_DEVICE

    def _describe(self, original: Callable[..., Any], describer: Any, tensor: Any, **options: Any) -> Any:
        """A tensor that is on neither side and that no traced code was given is one of the compiler's constants."""
        description = original(describer, tensor, **options)
        with torch._C.DisableTorchFunction():
            if not (COMPILER.is_running and is_plain(tensor)):
                return description
            side = self._tensors.sides.of(tensor) or ("gpu" if storage_of(tensor) in self._inputs else None)
            if side is None or (tensor.is_meta and self._tensors.underneath == CPU):
                return description
        return dataclasses.replace(description, device=DEVICE if side == "gpu" else CPU)
