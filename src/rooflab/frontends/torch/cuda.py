"""The stand-in for `torch.cuda`: what it, `torch.accelerator` and Triton's timers say of a GPU that is not here."""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from rooflab.errors import RooflabError
from rooflab.frontends.streams import Streams
from rooflab.frontends.torch.generators import generator_api, generator_class
from rooflab.frontends.torch.graphs import abandon_capture, graph_api, refuse_in_capture
from rooflab.frontends.torch.overwritten import Overwritten
from rooflab.frontends.torch.streams import stream_api
from rooflab.hardware import Gpu
from rooflab.hardware.target import Target

DEVICE = torch.device("cuda", 0)
# Timers repeat their work until some milliseconds have passed, so a long time keeps them short.
PLACEHOLDER_MS = 1000.0
REPLACED = (torch.cuda, torch.cuda.memory, torch.cuda.nvtx, torch.cuda.profiler, torch.accelerator)
_INIT_PROFILE = torch.profiler.profile.__init__

_NO_EFFECT = (
    "init", "set_device", "set_device_index", "empty_cache", "ipc_collect",
    "reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached", "empty_host_cache",
    "reset_accumulated_memory_stats", "reset_accumulated_host_memory_stats", "reset_peak_host_memory_stats",
    "set_per_process_memory_fraction", "_sleep", "range_push", "range_pop", "mark", "start", "stop",
)  # fmt: skip
_ZERO = (
    "current_device", "current_device_index", "memory_allocated", "max_memory_allocated", "memory_reserved",
    "max_memory_reserved", "current_device_idx", "_exchange_device", "_maybe_exchange_device",
)  # fmt: skip


class _CompilerThread(threading.local):
    is_running = False

    def running(self, is_running: bool) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "is_running", is_running)


COMPILER = _CompilerThread()
"""Whether this thread is inside the compiler of `torch.compile`, for which the GPU is there."""


def _traceable(function: Callable[..., Any]) -> Any:
    """Marks a stand-in that has no effect, so that Dynamo may trace through it."""
    function.is_traceable = True  # type: ignore[attr-defined]
    return function


@_traceable
def _nothing(*args: object, **kwargs: object) -> None:
    return None


class _Inert:
    """A context manager that chooses a device: with one device, there is nothing for it to do."""

    __init__ = __exit__ = _nothing

    @_traceable
    def __enter__(self) -> "_Inert":
        return self


def _properties(gpu: Gpu, target: Target) -> SimpleNamespace:
    """As HIP reports them: gfx942 is capability 9.4, and gfx1201 is 12.0. What the tables lack is left out."""
    arch = gpu.architecture
    number = target.arch[3:-1] if target.is_amd else target.arch[3:]
    known = {
        "name": gpu.name if gpu.name.startswith(("AMD", "NVIDIA")) else f"{gpu.vendor.upper()} {gpu.name}",
        "major": int(number[:-1]),
        "minor": int(number[-1]),
        "gcnArchName": target.arch if target.is_amd else gpu.name,
        "multi_processor_count": target.multiprocessors,
        "warp_size": target.wave_size,
        "total_memory": gpu.memory_gib and int(gpu.memory_gib * 2**30 / gpu.dies),
        "L2_cache_size": gpu.l2_mib and int(gpu.l2_mib * 2**20 / (gpu.xcds or gpu.dies)),
        "max_threads_per_multi_processor": arch.resources and arch.resources.wave_slots * 4 * target.wave_size,
        "max_threads_per_block": 1024,
        "regs_per_multiprocessor": arch.resources and arch.resources.registers * 4 * target.wave_size,
        "shared_memory_per_block": arch.lds_bytes if target.is_amd else 48 * 1024,
        "shared_memory_per_block_optin": arch.lds_bytes,
        "shared_memory_per_multiprocessor": arch.resources and arch.resources.lds_bytes,
        "is_integrated": int(gpu.integrated),
    }
    return SimpleNamespace(**{name: value for name, value in known.items() if value is not None})


def _for_users(real: Callable[..., Any], answer: object, in_compiler: object) -> Callable[..., Any]:
    """torch itself must get the true answer: it would call a runtime that is not there, and remember what it heard."""

    def ask(*args: object, **kwargs: object) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if COMPILER.is_running:  # That module calls it for the user's code that is being traced.
            return answer if caller == "torch._dynamo.variables.functions" else in_compiler
        # Autocast asks on the user's behalf, and the meta kernels in order to give the GPU's shapes.
        inside = caller.startswith("torch.") and ".amp" not in caller and caller != "torch._meta_registrations"
        return real(*args, **kwargs) if inside else answer

    ask._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return ask


@contextlib.contextmanager
def absent_cuda(
    gpu: Gpu,
    streams: Streams,
    overwritten: Overwritten,
    report: Callable[[], None],
    start_runtime: Callable[[], None],
) -> Iterator[None]:
    """Within, torch has one GPU, `gpu`. `report` is called whenever a time is made up.

    `start_runtime` is called where torch would start the real GPU's runtime.
    """
    # torch imports this on demand, and it takes stock of torch.cuda's functions then: it must see the real ones.
    import_module("torch._dynamo")
    target = Target.of(gpu)
    properties, graphs = _properties(gpu, target), graph_api(streams, overwritten)

    def do_bench(fn: Callable[[], object], *args: object, **options: Any) -> Any:
        streams.wait_on_host()
        fn()
        streams.wait_on_host()
        report()
        if quantiles := options.get("quantiles"):
            return [PLACEHOLDER_MS] * len(quantiles) if len(quantiles) > 1 else PLACEHOLDER_MS
        return [PLACEHOLDER_MS] if options.get("return_mode") == "all" else PLACEHOLDER_MS

    def do_bench_cudagraph(fn: Callable[[], object], *args: object, **options: Any) -> Any:
        fn()  # The warm-up, in which it may tune and fill its caches.
        with graphs["graph"](graph := graphs["CUDAGraph"]()):
            fn()
        return do_bench(graph.replay, *args, **options)

    def elapsed_ms() -> float:
        report()
        return PLACEHOLDER_MS

    def synchronize(*args: object, **kwargs: object) -> None:
        refuse_in_capture("synchronize()")
        streams.wait_on_host()

    def memory(*_: object) -> tuple[int, int]:
        if not hasattr(properties, "total_memory"):
            raise RooflabError(f"the memory size of the {gpu.name} is unknown; name another product")
        return properties.total_memory, properties.total_memory

    def always(answer: object) -> Callable[..., object]:
        return _traceable(lambda *args, **kwargs: answer)

    answers: dict[str, Any] = {
        **{name: always(None) for name in _NO_EFFECT},
        **{name: always(0) for name in _ZERO},
        **dict.fromkeys(("device", "device_of", "device_index", "_DeviceGuard"), _Inert),
        **stream_api(streams, DEVICE, elapsed_ms),
        "_lazy_init": start_runtime,
        "synchronize": synchronize,
        **graphs,
        "get_device_properties": always(properties),
        "get_device_name": always(properties.name),
        "get_device_capability": always((properties.major, properties.minor)),
        "get_arch_list": always([target.arch]),
        **generator_api(),
        "is_bf16_supported": always(True),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), memory),
        "memory_summary": always(""),
        "memory_stats": always(defaultdict(int)),
    }
    present = {"is_available": True, "is_initialized": True, "device_count": 1, "current_accelerator": DEVICE}
    with contextlib.ExitStack() as undo:
        for module in REPLACED:
            # Dynamo would follow an accelerator's streams, which only the runtime can give it.
            in_compiler = present | ({"is_available": False} if module is torch.accelerator else {})
            own: dict[str, Any] = {
                name: _for_users(getattr(module, name), present[name], in_compiler[name])
                for name in present
                if hasattr(module, name)
            }
            own |= {name: answer for name, answer in answers.items() if hasattr(module, name)}
            undo.enter_context(mock.patch.multiple(module, **own))
        hip, cuda = (torch.version.hip or "7.0.0", None) if target.is_amd else (None, torch.version.cuda or "12.8")
        undo.enter_context(mock.patch.multiple(torch.version, hip=hip, cuda=cuda))
        undo.enter_context(mock.patch.object(torch, "Generator", generator_class()))
        undo.enter_context(mock.patch.object(torch.profiler.profile, "__init__", _host_profile))
        timers: dict[str, Any] = {"do_bench": do_bench, "do_bench_cudagraph": do_bench_cudagraph}
        undo.enter_context(mock.patch.multiple("triton.testing", **timers))
        undo.callback(abandon_capture)
        yield


def _host_profile(profiler: Any, *, activities: object = None, **options: Any) -> None:
    """torch's profiler refuses to start when none of its activities is there, so it gets the CPU's."""
    _INIT_PROFILE(profiler, activities=[torch.profiler.ProfilerActivity.CPU], **options)
