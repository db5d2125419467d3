"""Compiles a torch script's C++ kernels for an absent GPU, against a build of torch that has no GPU.

In C++ a tensor is what it is underneath: the CPU's, or in a dry run a meta tensor. So torch's headers are changed:
they translate the device, and rooflab learns of each new tensor and each pointer to one.
"""

import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from rooflab.files import cache_folder, write_atomic
from rooflab.frontends.hip.sources import SourceFiles, compile_failure, hipified, with_headers
from rooflab.frontends.hip.toolchain import Toolchain
from rooflab.frontends.torch import headers
from rooflab.frontends.torch.headers import INCLUDE, asking_tensors, changed_headers
from rooflab.isa.places import TEXT_FOLDER
from rooflab.process import usable_cores

_TORCH = Path(torch.__file__).parent
_GPU_HEADER = Path(__file__).with_name("torch_cuda.h")
_GPU_HEADERS = (
    *(f"ATen/{kind.lower()}/{name}.h" for kind in ("CUDA", "HIP") for name in (f"{kind}Context", "Exceptions")),
    *(f"c10/{kind.lower()}/{kind}{name}.h" for kind in ("CUDA", "HIP") for name in ("Guard", "Stream", "Exception")),
    "ATen/hip/impl/HIPGuardImplMasqueradingAsCUDA.h", "ATen/hip/impl/HIPStreamMasqueradingAsCUDA.h",
)  # fmt: skip
# torch's headers include these two for HIP, and Triton brings neither. The real ones are used where they are installed.
_FALLBACKS = {
    "thrust/complex.h": """#pragma once
#include <complex>
namespace thrust {
using namespace std;
template <typename T> struct complex : std::complex<T> {
  using std::complex<T>::complex;
  constexpr complex(const std::complex<T> &other) : std::complex<T>(other) {}
};
}
""",
    "hip/hip_fp16.h": """#pragma once
#include <hip/hip_runtime.h>
struct __half { _Float16 data; };
__host__ __device__ inline float __half2float(__half x) { return x.data; }
__host__ __device__ inline __half __float2half(float x) { return {(_Float16)x}; }
__host__ __device__ inline short __half_as_short(__half x) { return __builtin_bit_cast(short, x.data); }
__host__ __device__ inline __half __hneg(__half x) { return {-x.data}; }
""",
}
# As torch's own build of an extension for ROCm has them.
_HIP_FLAGS = ("-DUSE_ROCM=1", "-D__HIP_PLATFORM_AMD__=1", "-DHIPBLAS_V2", "-DHIP_ENABLE_WARP_SYNC_BUILTINS=1")


class Extension(NamedTuple):
    """`gpu_flags` are for the `.cu` and `.hip` sources, and `flags` for all of them."""

    name: str
    sources: Sequence[Path]
    flags: Sequence[str]
    gpu_flags: Sequence[str]
    link_flags: Sequence[str]


def _compile(command: Sequence[str], first: Path) -> None:
    done = subprocess.run([*command, "-fno-color-diagnostics"], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise compile_failure(done.stderr, first)


def _folder_for(*identity: object, prefix: str = "") -> Path:
    folder = cache_folder() / "extensions" / (prefix + hashlib.sha256(repr(identity).encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Built(NamedTuple):
    """`commands` has the compiler's command for each of its sources that has kernels, with no output named."""

    path: Path
    commands: list[list[str]]


def build_kernel(source: str, name: str, flags: Sequence[str], arch: str, tools: Toolchain) -> Built:
    """A code object, as hipRTC would make it. `name` may be a template's instance."""
    text = f"{source}\n__device__ auto *rooflab_kernel = &{name};\n"
    folder = _folder_for(text, flags, arch, tools, prefix=TEXT_FOLDER)
    path, made = folder / f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:64]}.hip", folder / "kernel.co"
    options = [f"--offload-arch={arch}", "--cuda-device-only", "-std=c++17"]
    options += ["-includehip/hip_runtime.h", "-includeassert.h"]  # hipRTC has them built in.
    command = [*tools.command, *options, *_HIP_FLAGS, *flags, str(path)]
    with FileLock(folder / ".lock"):
        write_atomic(path, text)
        if made.exists() and "include" not in source + "".join(flags):  # A header may have changed since.
            return Built(made, [command])
        _compile([*command, "-c", "-o", f"{made}.new"], path)
        Path(f"{made}.new").rename(made)
    return Built(made, [command])


def _options(extension: Extension, sources: SourceFiles, underneath: str, tools: Toolchain, folder: Path) -> list[str]:
    """For every source. The headers that they name are written to `folder`."""
    changed = changed_headers(underneath)
    for name, text in {**_FALLBACKS, **{f"changed/{name}": text for name, text in changed.items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(folder / name, text)
    replaced = {INCLUDE / name: _GPU_HEADER for name in _GPU_HEADERS}
    replaced |= {INCLUDE / name: folder / "changed" / name for name in changed}
    kept = re.findall(r"\bCUDA\w+(?:\.h)?", f"{_GPU_HEADERS} {_GPU_HEADER.read_text('utf-8')}")
    words = {each: each for each in kept} | {"CUDA": "CUDA", "AutogradCUDA": f"Autograd{underneath}"}
    searched = [INCLUDE, INCLUDE / "torch/csrc/api/include", sysconfig.get_path("include"), tools.root / "include"]
    return [
        *hipified(sources, folder, words, replaced, asking_tensors), "-std=c++20", "-fPIC", "-w", *_HIP_FLAGS,
        f"-DTORCH_EXTENSION_NAME={extension.name}", *(f"-isystem{each}" for each in searched), f"-idirafter{folder}",
        *extension.flags,
    ]  # fmt: skip


def build_extension(extension: Extension, underneath: str, arch: str, tools: Toolchain) -> Built:
    """The library, from the cache if it is there. `underneath` is `CPU` or `Meta`."""
    sources = SourceFiles(extension.sources, [*extension.flags, *extension.gpu_flags])
    texts = [
        each.read_bytes() for each in (*with_headers(*sources), _GPU_HEADER, Path(__file__), Path(headers.__file__))
    ]
    folder = _folder_for(extension, texts, underneath, arch, tools, torch.__version__, sys.version)
    library = folder / f"{extension.name}.so"
    with FileLock(folder / ".lock"):
        options = _options(extension, sources, underneath, tools, folder)
        for_gpu = [*tools.command, f"--offload-arch={arch}", *options, *extension.gpu_flags, "-x", "hip"]
        commands = {
            path: [*(for_gpu if is_gpu_source(path) else [str(tools.clang), *options]), str(path)]
            for path in extension.sources
        }
        if not library.exists():
            _compile_and_link(commands, extension.link_flags, tools, library)
    return Built(library, [command for path, command in commands.items() if is_gpu_source(path)])


def _compile_and_link(commands: dict[Path, list[str]], flags: Sequence[str], tools: Toolchain, library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch, ThreadPoolExecutor(usable_cores()) as pool:
        objects = {path: f"{scratch}/{number}.o" for number, path in enumerate(commands)}
        list(pool.map(lambda path: _compile([*commands[path], "-c", "-o", objects[path]], path), commands))
        torchs = [f"-L{_TORCH / 'lib'}", f"-Wl,-rpath,{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        link = [str(tools.clang), "-shared", *objects.values(), str(tools.root / "lib" / "libamdhip64.so"), *torchs]
        _compile([*link, *flags, "-o", f"{scratch}/library"], next(iter(commands)))
        Path(scratch, "library").rename(library)


def is_gpu_source(path: Path) -> bool:
    return path.suffix in (".cu", ".hip")
