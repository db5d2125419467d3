"""The seam: Triton's launches go to a Backend in place of a GPU. Whatever is replaced for that is put back.

Triton asks its active driver which GPU to compile for. With a stand-in there, an ordinary launcher compiles just what
it would on the real card, alignment and buffer-load specialisation included.
"""

import contextlib
import functools
import inspect
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import IO, Any, NoReturn
from unittest import mock

from rooflab.errors import RooflabError, machine_error
from rooflab.frontends.triton.call import Call, plain
from rooflab.frontends.triton.compile_errors import place_of
from rooflab.hardware import AMD_TARGETS, Gpu, find_architecture
from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import TESTED_TRITON, Target, interpreting, launching_for, require_triton
from rooflab.isa.ir import refuse_foreign_assembly
from rooflab.isa.launch import Launch
from rooflab.isa.places import Place

Keep = Callable[[Launch], None]
Progress = Callable[[int, int], None]
Event = tuple[str, Any]
"""Anything else that a backend has to say, as its kind and a value. `runs.Run.add` lists the kinds."""
Tell = Callable[[Event], None]


class MissingTarget(RooflabError):
    """This Triton cannot compile for the target at all."""


def ignore(event: Event) -> None:
    pass


def is_emulated(gpu: Gpu) -> bool:
    """Whether the emulator knows this GPU's instruction set: that of one of the AMD targets, or of a sibling."""
    return gpu.architecture.family in {find_architecture(target).family for target in AMD_TARGETS}


class Backend:
    """What becomes of the launches for a GPU that is not here. `keep` gets the record of each."""

    def __init__(self, gpu: Gpu, keep: Keep, tell: Tell, dry: bool) -> None:
        from rooflab.backends.device import Device
        from rooflab.frontends.torch.addresses import TensorMemory

        self.gpu, self.target, self.keep, self.tell = gpu, Target.of(gpu), keep, tell
        self.device = Device(gpu, TensorMemory(dry))
        self.fault: Exception | None = None

    def launch(self, call: Call) -> Any:
        """Make the launch, and give its CompiledKernel."""
        raise NotImplementedError

    def autotune(self, attempts: Sequence[Callable[[], Any]]) -> tuple[int, Any]:
        """Each of `attempts` launches one configuration. Give the number of the chosen one, and its result."""
        results = [attempt() for attempt in attempts]
        return 0, results[0]

    def execute(self, call: Call, binary: Any, launch: Launch, progress: Progress | None = None) -> Launch:
        """`launch` with what the emulator finds. If the emulator itself fails, the launch is unchecked."""
        try:
            return self.device.run(call, binary, launch, progress)
        except Exception as error:
            if fault := machine_error(error):
                self.give_up(fault)
            message, fix = f"rooflab failed on this kernel: {type(error).__name__}: {error}", "report it to rooflab"
            finding = launch.finding("unsupported-instruction", None, message, "the launch is not checked", fix)
            return launch.with_findings([finding])

    def failed(self, call: Call, error: Exception, log: IO[bytes]) -> Launch | RooflabError:
        """`call` as a `compile-error`, unless the cause is not the kernel's. `log` has what the compiler printed."""
        log.seek(0)
        printed = log.read().decode(errors="replace")
        if re.search(r"unsupported target|is not a recognized processor", f"{error} {printed}", re.IGNORECASE):
            version = require_triton().__version__
            return MissingTarget(f"Triton {version} cannot compile for {self.gpu.arch}; use one that has this target")
        return machine_error(error) or call.failed(error, printed, self.gpu.id, self.target)

    def give_up(self, fault: Exception) -> NoReturn:
        """Raise what is no fault of the user's code. It is raised again at the end, in case that code catches it."""
        self.fault = self.fault or fault
        raise fault


class _Driver:
    """Answers as the driver of the absent GPU would."""

    def __init__(self, target: Target) -> None:
        import torch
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
        # `triton.testing.do_bench` flushes the cache with these two.
        self.get_empty_cache_for_benchmark = self.clear_cache = lambda cache=None: None


class _Seam:
    """The methods of Triton that launch, as they are while a Backend stands in."""

    def __init__(self, backend: Backend) -> None:
        from triton.runtime import JITFunction, driver

        self.backend, self.driver = backend, _Driver(backend.target)
        self._drivers, self._run = driver, inspect.unwrap(JITFunction.run)
        self._caches: dict[int, tuple[Any, dict]] = {}
        self._tuned: set[tuple[int, str]] = set()
        self._autotune: dict[str, Any] | None = None
        self._numbers = itertools.count()

    def run(self, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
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

        call = Call.of(kernel, args, kwargs, None if warmup else grid, compile_)
        return self.backend.launch(replace(call, autotune=self._autotune))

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
            values = dict.fromkeys(names) | constants | dict(zip(names, others[6:], strict=False))
            self.backend.launch(replace(call, values=values, grid=(int(x), int(y), int(z))))

        check_limits(meta, self.backend.target)
        code = call.read(binary, self.backend.gpu.id, self.backend.target)
        binary.n_regs, binary.n_spills, binary.n_max_threads, binary._run = code.vgprs, code.spills, MAX_THREADS, launch

    def autotune(self, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """The backend chooses among the configurations, and the tuner's cache of winners is left alone."""
        tuner.nargs = named = dict(zip(tuner.arg_names, args, strict=False))
        number = next(self._numbers)

        def attempt(config: Any) -> Any:
            self._autotune = None
            if config.pre_hook is not None:
                config.pre_hook({**named, **kwargs, **config.all_kwargs()})
            if len(tuner.configs) > 1:
                settings = {name: plain(value) for name, value in config.all_kwargs().items()}
                self._autotune = {"call": number, "configs": len(configs), "config": settings}
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

        try:
            configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
            key = id(tuner), repr([plain({**named, **kwargs}.get(name)) for name in tuner.keys])
            if len(configs) > 1 and key not in self._tuned:
                self._tuned.add(key)  # Triton applies `reset_to_zero` only when it tunes.
                tuner.pre_hook({**named, **kwargs, **configs[0].all_kwargs()}, reset_only=True)
            chosen, binary = self.backend.autotune([functools.partial(attempt, config) for config in configs])
            tuner.best_config = configs[chosen]
            return binary
        finally:
            tuner.nargs = self._autotune = None


def check_limits(meta: Any, target: Target) -> None:
    """Raise what Triton raises when it loads a kernel that is too large for the GPU."""
    from triton.runtime.errors import OutOfResources

    if meta.shared > target.architecture.lds_bytes:
        raise OutOfResources(meta.shared, target.architecture.lds_bytes, "shared memory")
    if meta.num_warps * target.wave_size > MAX_THREADS:
        raise OutOfResources(meta.num_warps * target.wave_size, MAX_THREADS, "threads")


@contextlib.contextmanager
def launching_on(backend: Backend) -> Iterator[None]:
    """Within, Triton compiles for the backend's GPU, and hands it each launch."""
    triton = require_triton()
    if interpreting():
        raise RooflabError("TRITON_INTERPRET is set, and the interpreter makes no machine code; unset it")
    with contextlib.ExitStack() as undo:
        try:
            from triton.compiler.compiler import ASTSource, CompiledKernel, make_backend
            from triton.runtime import Autotuner, JITFunction, driver
            from triton.runtime.cache import triton_key

            seam, make_ir = _Seam(backend), inspect.unwrap(ASTSource.make_ir)

            def checked_ir(source: Any, *args: Any, **kwargs: Any) -> Any:
                module = make_ir(source, *args, **kwargs)
                refuse_foreign_assembly(str(module), place_of(source.fn).file, backend.target.is_amd)
                return module

            def replace_method(owner: type, name: str, method: Callable[..., Any]) -> None:
                function = functools.wraps(getattr(owner, name))(lambda *args, **kwargs: method(*args, **kwargs))
                undo.enter_context(mock.patch.object(owner, name, function))

            replace_method(ASTSource, "make_ir", checked_ir)
            replace_method(JITFunction, "run", seam.run)
            replace_method(Autotuner, "run", seam.autotune)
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
        undo.enter_context(launching_for(backend.target))
        yield
    if backend.fault:
        raise backend.fault
