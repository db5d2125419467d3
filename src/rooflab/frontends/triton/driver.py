"""The seam: Triton's launches go to a stand-in in place of a GPU. Whatever is replaced for that is put back.

Triton asks its active driver which GPU to compile for. With a stand-in there, an ordinary launcher compiles just what
it would on the real card, alignment and buffer-load specialisation included.
"""

import contextlib
import functools
import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

from rooflab.errors import RooflabError
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.triton.autotuner import Autotuners
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.compile_errors import place_of
from rooflab.frontends.triton.compiling import compiling_current_code
from rooflab.frontends.triton.examining import Examiner
from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import TESTED_TRITON, Target, interpreting, launching_for, require_triton
from rooflab.isa.places import Place


class _Driver:
    """Answers as the driver of the absent GPU would."""

    def __init__(self, target: Target) -> None:
        import torch
        import triton.testing
        from triton.backends.compiler import GPUTarget

        arch = target.arch if target.is_amd else int(re.sub(r"\D", "", target.arch))
        properties = {
            "arch": target.arch,
            "max_shared_mem": target.architecture.lds_bytes,
            "max_num_regs": 131072 if target.is_amd else 65536,
            "max_threads_per_sm": 2048,
            "multiprocessor_count": target.multiprocessors,
            "warpSize": target.wave_size,
        }
        self.utils = SimpleNamespace(get_device_properties=lambda _: properties)
        self.get_current_target = lambda: GPUTarget("hip" if target.is_amd else "cuda", arch, target.wave_size)
        self.get_current_device = self.get_current_stream = lambda device=None: 0
        self.get_active_torch_device = lambda: torch.device("cuda", 0)
        self.get_device_interface = lambda: torch.cuda
        self.get_benchmarker = lambda: triton.testing.do_bench
        # `triton.testing.do_bench` flushes the cache with these two.
        self.get_empty_cache_for_benchmark = self.clear_cache = lambda cache=None: None


class _Seam:
    """The methods of Triton that launch, as they are while a GPU stands in."""

    def __init__(self, stand_in: StandIn) -> None:
        from triton.runtime import JITFunction, driver

        self.stand_in, self.driver, self.autotuners = stand_in, _Driver(stand_in.target), Autotuners(stand_in)
        self._drivers, self._run = driver, inspect.unwrap(JITFunction.run)
        self._caches: dict[int, tuple[Any, dict]] = {}

    def _call(self, kernel: Any, args: tuple, kwargs: dict[str, Any], grid: Any) -> Call:
        # The kernel's own cache is keyed by device index, so it must never see a binary for another GPU.
        _, caches = self._caches.setdefault(id(kernel), (kernel, defaultdict(kernel.create_binder)))

        @functools.cache
        def compile_() -> Any:
            own = kernel.device_caches, self._drivers._active
            kernel.device_caches, self._drivers._active = caches, self.driver
            try:
                return self._run(kernel, *args, grid=grid, warmup=True, **kwargs)
            finally:
                kernel.device_caches, self._drivers._active = own

        def changed(changes: dict[str, Any]) -> Call:
            return self._call(kernel, (), dict(zip(kernel.arg_names, args, strict=False)) | kwargs | changes, grid)

        return replace(Call.of(kernel, args, kwargs, grid, compile_), changed=changed)

    def run(self, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        with self.stand_in.lock:
            call = self._call(kernel, args, kwargs, None if warmup else grid)
            if grid is None and not warmup:
                call = replace(call, refusal=TypeError("the grid is None"))
            return self.autotuners.launch(call)

    def load(self, binary: Any) -> None:
        """For code that launches a CompiledKernel itself, as Triton's softmax tutorial does."""
        if binary._run is not None:
            return
        kernel, meta = getattr(binary.src, "fn", None), binary.metadata
        names = kernel.arg_names if kernel else list(map(str, binary.src.signature))
        constants = {names[path[0]]: value for path, value in getattr(binary.src, "constants", {}).items()}
        constexprs = tuple(each.name for each in kernel.params if each.is_constexpr) if kernel else ()
        place = place_of(kernel) if kernel else Place(str(binary.src.path), 1)
        call = Call(binary.name, place, constants, constexprs, {}, None, lambda: binary)

        def launch(x: int, y: int, z: int, *others: Any) -> None:
            # Triton 3.6 counts the arguments. Later ones read past the last, unless only constants are left out.
            count, is_counted = len(others[6:]), require_triton().__version__.startswith("3.6.")
            if (count != len(names)) if is_counted else any(name not in constants for name in names[count:]):
                raise TypeError(f"{binary.name} takes {len(names)} arguments, constants included ({count} given)")
            values = dict.fromkeys(names) | constants | dict(zip(names, others[6:], strict=False))
            with self.stand_in.lock:
                self.stand_in.launch(replace(call, values=values).over((x, y, z)))

        if too_large(meta, self.stand_in.target):
            with self.stand_in.lock:
                self.stand_in.launch(replace(call, grid=(1,)))  # It is refused, and so gets its entry.
        code = Examiner(self.stand_in.target, self.stand_in.gpu.id).read(call, binary).figures
        binary.n_regs, binary.n_spills, binary.n_max_threads, binary._run = code.vgprs, code.spills, MAX_THREADS, launch

    def interpret(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        what = f"{kernel.fn.__name__} is run by Triton's interpreter, which makes no machine code"
        self.stand_in.refuse("launch", what, "do not set TRITON_INTERPRET")


def too_large(meta: Any, target: Target) -> Exception | None:
    """What Triton raises when it loads a kernel that is too large for the GPU."""
    from triton.runtime.errors import OutOfResources

    if meta.shared > target.architecture.lds_bytes:
        return OutOfResources(meta.shared, target.architecture.lds_bytes, "shared memory")
    if meta.num_warps * target.wave_size > MAX_THREADS:
        return OutOfResources(meta.num_warps * target.wave_size, MAX_THREADS, "threads")
    return None


@contextlib.contextmanager
def launching_on(stand_in: StandIn) -> Iterator[None]:
    """Within, Triton compiles for the stand-in's GPU, and hands it each launch."""
    triton = require_triton()
    if interpreting():
        raise RooflabError("TRITON_INTERPRET is set, and the interpreter makes no machine code; unset it")
    with contextlib.ExitStack() as undo:
        try:
            from triton.compiler.compiler import CompiledKernel, make_backend
            from triton.runtime import Autotuner, JITFunction, driver
            from triton.runtime.cache import triton_key
            from triton.runtime.interpreter import InterpretedFunction

            seam = _Seam(stand_in)

            def replace_method(owner: type, name: str, method: Callable[..., Any]) -> None:
                function = functools.wraps(getattr(owner, name))(lambda *args, **kwargs: method(*args, **kwargs))
                undo.enter_context(mock.patch.object(owner, name, function))

            undo.enter_context(compiling_current_code(stand_in.target))
            undo.callback(seam.autotuners.put_back)
            replace_method(JITFunction, "run", seam.run)
            replace_method(InterpretedFunction, "run", seam.interpret)
            replace_method(Autotuner, "run", seam.autotuners.run)
            replace_method(Autotuner, "_bench", seam.autotuners.bench)
            replace_method(CompiledKernel, "_init_handles", seam.load)
            undo.enter_context(mock.patch.object(driver, "_active", seam.driver))
        except (ImportError, AttributeError) as error:
            raise RooflabError(
                f"cannot compile for an absent GPU with Triton {triton.__version__} ({error}); "
                f"use Triton {' or '.join(TESTED_TRITON)}"
            ) from None
        # Both are slow the first time. Done here, they are done for every copy of this process that compiles.
        triton_key()
        make_backend(seam.driver.get_current_target()).hash()
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        undo.enter_context(launching_for(stand_in.target))
        yield
