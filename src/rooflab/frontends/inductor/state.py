"""Keeps what the compiler remembers for one GPU from serving another, or a real card.

Generated files go to a folder for that GPU. No graph and no tuning result is read from a cache or saved to one. What
is held in memory is forgotten at the start and at the end.
"""

import ast
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
from torch._functorch import config as functorch_config
from torch._inductor import config, template_heuristics, utils
from torch._inductor.runtime import autotune_cache, hints
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from rooflab.frontends.inductor.patches import Patches, nothing

_HEURISTICS = f"{template_heuristics.__name__}."
# A cached function that uses one of these names has asked about the device.
_OF_THE_DEVICE = {
    "cuda", "hip", "driver", "DeviceProperties", "get_interface_for_device", "has_triton", "triton_backend",
    "get_gpu_type", "GPU_TYPES", "get_backend_options",
}  # fmt: skip


def _cached_answers() -> Iterator[Any]:
    """Those named `_init` register patterns, which must happen only once."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch._inductor", "torch.utils._triton")):
            values = list(vars(module).values())
            classes = [each for each in values if inspect.isclass(each) and each.__module__ == name]
            for value in [*values, *(each for owner in classes for each in vars(owner).values())]:
                value = value.__func__ if type(value) in (classmethod, staticmethod) else value
                if type(value) is functools._lru_cache_wrapper and hasattr(value.__wrapped__, "__code__"):
                    code = value.__wrapped__.__code__
                    if _OF_THE_DEVICE.intersection(code.co_names) and not code.co_name.endswith("_init"):
                        yield value


def _loaded_again(module: ModuleType) -> ModuleType:
    copy = ModuleType(f"{module.__name__}_again")
    copy.__package__, copy.__file__ = module.__package__, module.__file__
    assert module.__loader__
    with mock.patch.dict(sys.modules, {copy.__name__: copy}):
        exec(module.__loader__.get_code(module.__name__), vars(copy))  # type: ignore[attr-defined]
    return copy


def _register_heuristics() -> None:
    """Each vendor's classes are registered by decorators, which have looked at `torch.version` as they loaded."""
    registry = template_heuristics.registry._TEMPLATE_HEURISTIC_REGISTRY
    for key in [key for key, kind in registry.items() if key[1] == "cuda" and kind.__module__.startswith(_HEURISTICS)]:
        del registry[key]
    for module in [module for name, module in sys.modules.items() if name.startswith(_HEURISTICS)]:
        if hasattr(module, "IS_ROCM"):
            module.IS_ROCM = torch.version.hip is not None  # type: ignore[attr-defined]
        for name, decorator in _registrations(module):
            eval(decorator, vars(module))(getattr(module, name))


@functools.cache
def _registrations(module: ModuleType) -> list[tuple[str, str]]:
    classes = [each for each in ast.parse(inspect.getsource(module)).body if isinstance(each, ast.ClassDef)]
    decorators = ((each.name, ast.unparse(decorator)) for each in classes for decorator in each.decorator_list)
    return [(name, text) for name, text in decorators if text.startswith("register_template_heuristic")]


def start_afresh() -> None:
    """Forgets all that has been compiled, and repeats what Inductor decided from `torch.version` as it loaded."""
    torch._dynamo.reset()
    utils.clear_caches()
    for cached in _cached_answers():
        cached.cache_clear()
    template_heuristics.registry._HEURISTIC_CACHE.clear()
    template_heuristics.triton.BaseHeuristicSingleton._instances.clear()
    _register_heuristics()
    hints.TRITON_MAX_BLOCK.update(_loaded_again(hints).TRITON_MAX_BLOCK)


def _take_vendors_defaults(patches: Patches, real_torch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Only defaults change, so a setting that the user's code has made stays."""
    with real_torch():
        real = _loaded_again(config)._config
    for name, entry in _loaded_again(config)._config.items():
        if isinstance(entry.default, bool | int | str) and entry.default != real[name].default:
            patches.set(vars(config)["_config"][name], "default", entry.default)


def keep_apart(patches: Patches, gpu: str, real_torch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """`real_torch` undoes the stand-ins for a while. `start_afresh` must be called again once they are gone."""
    folder = os.path.join(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(), "rooflab", gpu)
    # Inductor would move Triton's cache, whose keys include the target, into its own folder.
    for name, value in {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": triton.knobs.cache.dir}.items():
        patches.callback(os.environ.update, {name: os.environ[name]} if name in os.environ else {})
        patches.callback(os.environ.pop, name, None)
        os.environ[name] = value
    _take_vendors_defaults(patches, real_torch)
    # Nothing that the user's code sets later may turn these on, since a cached graph would skip the checks in lowering.
    forced = [(config, "fx_graph_cache"), (config, "fx_graph_remote_cache")]
    forced += [(functorch_config, "enable_autograd_cache"), (functorch_config, "enable_remote_autograd_cache")]
    for owner, name in forced:
        force(patches, owner, name, False)
    patches.set(autotune_cache.AutotuneCache, "create", staticmethod(nothing))
    start_afresh()


def force(patches: Patches, owner: Any, name: str, value: object) -> None:
    """Gives a setting of torch's a value that no other way of setting it overrides."""
    patches.set(owner._config[name], "env_value_force", value)
