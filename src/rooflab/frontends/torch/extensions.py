"""Runs the C++ kernels that a torch script compiles: with `torch.cuda._compile_kernel`, `load_inline` or `load`."""

import contextlib
import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import torch

from rooflab.errors import MachineError, RooflabError
from rooflab.examine import Mode
from rooflab.files import cache_folder
from rooflab.frontends.stand_in import Event, Progress, StandIn
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.sides import tensors_in, unseen
from rooflab.frontends.torch.tensors import GpuTensors
from rooflab.launch import Launch
from rooflab.profiles.labels import short_name

_DRIVER_CALLS = ("ModuleLoadData", "ModuleGetFunction", "FuncSetAttribute")

if TYPE_CHECKING:
    from rooflab.frontends.hip.in_process import LocalRuntime
    from rooflab.frontends.hip.runtime import Witness
    from rooflab.frontends.hip.toolchain import Toolchain
    from rooflab.frontends.torch.cpp_tensors import CppTensors


class Hosting(NamedTuple):
    """What the C++ kernels need of the backend. `keep` takes a launch's record, and `witness` sees it run."""

    memory: TensorMemory
    tensors: GpuTensors
    mode: Mode
    keep: Callable[[Launch], None]
    witness: Callable[[], "Witness"]


class _Kernels:
    """It does nothing until a script compiles one."""

    def __init__(self, stand_in: StandIn, hosting: Hosting, undo: contextlib.ExitStack) -> None:
        self._stand_in, self._hosting, self._undo = stand_in, hosting, undo
        self._commands: list[list[str]] = []

    @functools.cached_property
    def _tools(self) -> "Toolchain":
        if not self._stand_in.target.is_amd:
            self._stand_in.refuse("operator", "C++ kernels are compiled only for AMD GPUs", "name one with --gpu")
        with self._machines_faults():
            return extension_tools()

    @functools.cached_property
    def runtime(self) -> "LocalRuntime":
        from rooflab.frontends.hip.in_process import LocalRuntime
        from rooflab.frontends.hip.runtime import Session
        from rooflab.frontends.hip.shared_variables import SharedVariables

        stand_in, hosting = self._stand_in, self._hosting

        def tell(event: Event) -> None:
            return hosting.keep(event) if isinstance(event, Launch) else stand_in.tell(event)

        session = Session(
            stand_in.gpu, tell, self._tools.name, hosting.mode, hosting.witness(), SharedVariables(self._commands)
        )
        return LocalRuntime(session, hosting.memory.memory, stand_in.streams, hosting.memory.owner)

    @functools.cached_property
    def tensors(self) -> "CppTensors":
        from rooflab.frontends.torch.cpp_tensors import CppTensors

        tensors = CppTensors(self._stand_in, self._hosting.tensors, self._hosting.memory, self.runtime.buffers)
        self._undo.enter_context(tensors.mappings)
        return tensors

    @functools.cached_property
    def library(self) -> Any:
        from rooflab.frontends.hip.in_process import loaded_stand_in

        library = loaded_stand_in(self._tools.root / "lib" / "libamdhip64.so")
        self._undo.enter_context(mock.patch.object(library, "answer", self._answer))
        library.handle.rooflab_catch_faults(True)
        self._undo.callback(library.handle.rooflab_catch_faults, False)
        handle = property(lambda stream: ctypes.c_void_p(self.runtime.stream_handle(stream.queue)))
        self._undo.enter_context(
            mock.patch.object(type(torch.cuda.current_stream()), "_as_parameter_", handle, create=True)
        )
        return library.handle

    @contextlib.contextmanager
    def _machines_faults(self) -> Iterator[None]:
        try:
            yield
        except MachineError as error:
            self._stand_in.give_up(error)

    def _answer(self, name: str, words: list[int]) -> int:
        """No exception can pass through C, so one is raised again when the run ends."""
        stand_in, runtime = self._stand_in, self.runtime
        try:
            with stand_in.lock:
                if name == "current_stream":
                    return runtime.stream_handle(stand_in.streams.current)
                is_capturing = torch.cuda.is_current_stream_capturing()
                with unseen():
                    if name in self.tensors.QUESTIONS:
                        return self.tensors.answer(name, words[0])
                    runtime.launches = stand_in.launches
                    name = "a C++ kernel in a CUDA graph" if is_capturing and "Launch" in name else name
                    result = runtime.answer(name, words)
                    stand_in.launches = runtime.launches
                    return result
        except BaseException as error:
            stand_in.fault = stand_in.fault or (error if isinstance(error, Exception) else RooflabError(repr(error)))
            return 0

    def _built(self, name: str, build: Callable[[], Any]) -> Path:
        from rooflab.frontends.hip.sources import CompileError, not_compiled

        self._stand_in.tell(Progress(f"{self._stand_in.gpu.id}: compiling {name}"))
        try:
            with self._machines_faults():
                path, commands = build()
        except CompileError as error:
            print(error.output, end="", file=sys.stderr)
            self._stand_in.tell(not_compiled(error, self._stand_in.gpu, self._tools.name))
            raise RuntimeError(f"Error building '{name}': {error}") from None
        self._commands += commands
        return path

    def compile_kernel(
        self, source: str, name: str, _: object = None, folders: Any = None, flags: Any = None, *rest: object
    ) -> tuple[bytes, str]:
        """In place of hipRTC: the code, and the kernel's symbol."""
        from rooflab.frontends.torch.building import build_kernel
        from rooflab.isa.code_object import CodeObject

        options, arch = [*(f"-I{each}" for each in folders or ()), *(flags or ())], self._stand_in.gpu.arch
        data = self._built(name, lambda: build_kernel(source, name, options, arch, self._tools)).read_bytes()
        return data, _symbol_of(name, list(CodeObject(data, arch)))

    def compile_extension(self, given: dict[str, Any]) -> Any:
        """`given` has the arguments of torch's `_jit_compile`."""
        from torch.utils import cpp_extension

        from rooflab.frontends.torch.building import Extension, build_extension

        sources = [Path(each).resolve() for each in given["sources"]]
        flags = [
            *(f"-I{Path(each).resolve()}" for each in given["extra_include_paths"] or ()),
            *(given["extra_cflags"] or ()),
        ]
        extension = Extension(
            given["name"], sources, flags, given["extra_cuda_cflags"] or (), given["extra_ldflags"] or ()
        )
        build = functools.partial(
            build_extension,
            extension,
            "Meta" if self._hosting.mode.dry else "CPU",
            self._stand_in.gpu.arch,
            self._tools,
        )
        path = self._built(extension.name, build)
        assert self.library  # It must be served before the extension registers its kernels.
        return cpp_extension._import_module_from_library(extension.name, path.parent, given["is_python_module"])


def _symbol_of(name: str, symbols: list[str]) -> str:
    """The name may leave out a template's default arguments, or spell them in another way."""
    names = {symbol: short_name(symbol).replace(" ", "") for symbol in symbols}
    same = [symbol for symbol, each in names.items() if each == name.replace(" ", "")]
    alike = [symbol for symbol, each in names.items() if each.partition("<")[0].endswith(name.partition("<")[0])]
    return next(iter(same or alike[:1] * (len(alike) == 1)), name)


def extension_tools() -> "Toolchain":
    """The compiler for a torch script's C++ kernels. A MachineError says why this process cannot run any."""
    from rooflab.frontends.hip.toolchain import find_toolchain

    tools = find_toolchain()
    loaded = Path("/proc/self/maps").read_text("utf-8", "replace").splitlines()
    if any("libamdhip64.so" in each and str(cache_folder().resolve()) not in each for each in loaded):
        raise MachineError(
            "this torch has loaded ROCm's own runtime, so its C++ kernels cannot reach the emulator; "
            "use torch's build for the CPU"
        )
    return tools


@contextlib.contextmanager
def running_extensions(stand_in: StandIn, hosting: Hosting) -> Iterator[None]:
    from torch.cuda import _utils
    from torch.utils import cpp_extension

    for_host, launch = cpp_extension._jit_compile, _utils._CudaKernel.__call__

    def launch_kernel(kernel: Any, *args: Any, **kwargs: Any) -> None:
        with stand_in.lock, unseen():
            for tensor in filter(hosting.tensors.sides.on_gpu, tensors_in((args, kwargs))):
                kernels.tensors.note_view(tensor)
        launch(kernel, *args, **kwargs)

    def jit_compile(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(for_host).bind(*args, **kwargs).arguments
        if given["with_cuda"] or any(str(each).endswith((".cu", ".hip")) for each in given["sources"]):
            return kernels.compile_extension(given)
        return for_host(*args, **kwargs)

    def runtime_library() -> Any:
        library = kernels.library
        for name in _DRIVER_CALLS:
            setattr(library, f"cu{name}", getattr(library, f"hip{name}"))
        library.cuLaunchKernel = library.hipModuleLaunchKernel
        library.hipGetErrorString.restype = ctypes.c_char_p
        library.cuGetErrorString = lambda code, text: setattr(text._obj, "value", library.hipGetErrorString(code))
        return library

    with contextlib.ExitStack() as undo:
        kernels = _Kernels(stand_in, hosting, undo)
        undo.enter_context(mock.patch.object(cpp_extension, "_jit_compile", jit_compile))
        undo.enter_context(mock.patch.object(_utils._CudaKernel, "__call__", launch_kernel))
        undo.enter_context(mock.patch.object(_utils, "_nvrtc_compile", kernels.compile_kernel, create=True))
        undo.enter_context(mock.patch.object(_utils, "_get_gpu_runtime_library", runtime_library, create=True))
        yield
