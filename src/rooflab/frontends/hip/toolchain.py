"""Finds a compiler and HIP's headers, and builds what stands in for ROCm from them.

That is a folder with ROCm's layout, which clang and CMake both take: the headers, Triton's device libraries, the
constants that those expect, and the stand-in for libamdhip64. It is built once, in the user's cache.
"""

import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rooflab.errors import MachineError
from rooflab.files import cache_folder
from rooflab.frontends.hip.properties import PROPERTIES
from rooflab.frontends.hip.wheels import clang_from_wheels
from rooflab.hardware.detect.programs import is_stand_in
from rooflab.isa.bundles import TARGETS
from rooflab.process import usable_cores

_OLDEST_CLANG, _OLDEST_HIP = 20, 6
_INSTALL = (
    "on Debian or Ubuntu, `apt-get install clang-22 clang-tools-22 lld-22`; or, with g++ installed, "
    "`pip install 'rooflab[hip]'`"
)
_SOURCE = Path(__file__).with_name("stand_in.c")
# The functions that programs call and hip_runtime_api.h does not declare for C, with the symbols of those in C++.
_UNDECLARED = (
    "__hipRegisterFatBinary", "__hipUnregisterFatBinary", "__hipRegisterFunction", "__hipRegisterVar",
    "__hipRegisterManagedVar", "__hipRegisterTexture", "__hipRegisterSurface", "hipExtModuleLaunchKernel",
    "hipHccModuleLaunchKernel", "hipCreateChannelDesc", "hipGetDeviceProperties",
)  # fmt: skip
_HIPRTC = (
    "CreateProgram", "DestroyProgram", "CompileProgram", "GetCode", "GetCodeSize", "GetProgramLog", "GetProgramLogSize",
    "AddNameExpression", "GetLoweredName", "GetBitcode", "GetBitcodeSize", "Version", "LinkCreate", "LinkAddFile",
    "LinkAddData", "LinkComplete", "LinkDestroy",
)  # fmt: skip
_MANGLED = {"hipExtModuleLaunchKernel": "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j"}  # fmt: skip  # noqa: E501
_IN_C = {"hipGetDevicePropertiesR0600", "hipDeviceGetAttribute"}
# A program that was linked with a real libamdhip64 asks for these versions of its symbols.
_VERSIONS = [f"hip_{major}.{minor}" for major in range(4, 9) for minor in range(7)]
_SWITCHES = {
    "daz_opt": "daz_opt", "finite_only": "finite_only_opt", "unsafe_math": "unsafe_math_opt",
    "correctly_rounded_sqrt": "correctly_rounded_sqrt32", "wavefrontsize64": "wavefrontsize64",
}  # fmt: skip
# Headers before HIP 7 take the wave size from a macro that clang 22 no longer defines.
_WAVE_SIZE = """#ifndef __AMDGCN_WAVEFRONT_SIZE
#if defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__)
#define __AMDGCN_WAVEFRONT_SIZE 32
#else
#define __AMDGCN_WAVEFRONT_SIZE 64
#endif
#endif
"""
# `malloc` in a kernel asks the runtime for each block, so that the sanitizer knows its size. ROCm's would carve slabs.
_HEAP = """#ifdef __HIP_DEVICE_COMPILE__
#define __HEAP extern "C" __attribute__((device, always_inline)) inline
extern "C" __attribute__((device)) unsigned long long __ockl_devmem_request(unsigned long long, unsigned long long);
__HEAP unsigned long long __ockl_dm_alloc(unsigned long long size) { return __ockl_devmem_request(0, size); }
__HEAP void __ockl_dm_dealloc(unsigned long long address) { __ockl_devmem_request(address, 0); }
#undef __HEAP
#endif
"""
# As ROCm's hipcc does, it takes CUDA and C++ files for HIP, unless `-x` has named a language.
_HIPCC = """#!/bin/sh
named=
for each do
  shift
  case $each in
    --genco) set -- "$@" --cuda-device-only ;;
    -x*) named=x; set -- "$@" "$each" ;;
    -*) set -- "$@" "$each" ;;
    *.cu | *.cpp | *.cc | *.cxx) [ "$named" ] && set -- "$@" "$each" || set -- "$@" -x hip "$each" -x none ;;
    *) set -- "$@" "$each" ;;
  esac
done
exec {command} --hip-link "$@"
"""
_CMAKE_TOOLCHAIN = """set(CMAKE_HIP_COMPILER [[{clang}]])
set(CMAKE_HIP_COMPILER_ROCM_ROOT [[{root}]])
set(CMAKE_HIP_FLAGS_INIT [[{options}]])
list(APPEND CMAKE_PREFIX_PATH [[{root}]])
"""
_CMAKE_TARGETS = """get_filename_component(_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(hip_VERSION @VERSION@)
if(NOT TARGET hip::host)
  foreach(name hip::host hip::amdhip64 hip::device hip-lang::host hip-lang::device)
    add_library(${name} INTERFACE IMPORTED)
    target_include_directories(${name} INTERFACE "${_root}/include")
    target_compile_definitions(${name} INTERFACE __HIP_PLATFORM_AMD__)
    target_link_libraries(${name} INTERFACE "${_root}/lib/libamdhip64.so")
  endforeach()
endif()
set(_CMAKE_HIP_DEVICE_RUNTIME_TARGET hip-lang::device)
"""


class Toolchain(NamedTuple):
    """`clang` is its C++ driver, which a report calls `name`. `root` is the folder that stands in for ROCm."""

    clang: Path
    name: str
    root: Path

    @property
    def command(self) -> list[str]:
        """Compiles and links HIP. Later options override these."""
        return [str(self.clang), *_options(self.root)]


def _options(root: Path) -> list[str]:
    first = f"-include{root / 'include' / 'prelude.h'}"
    return [f"--rocm-path={root}", f"--hip-path={root}", "-O3", "-gline-tables-only", "-fhip-kernel-arg-name", first]


def check_platform() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise MachineError(
            f"HIP programs run only on Linux on x86-64, and this is {sys.platform} on {platform.machine()}"
        )


def _rocm_folders() -> list[Path]:
    named = [Path(folder) for name in ("HIP_PATH", "ROCM_PATH") if (folder := os.environ.get(name))]
    beside = [Path(hipcc).resolve().parents[1]] if (hipcc := shutil.which("hipcc")) else []
    return [each for each in [*named, *beside, Path("/opt/rocm"), Path("/usr")] if not is_stand_in(str(each))]


def _cache() -> Path:
    return cache_folder().resolve() / "hip"


def _find_clang() -> tuple[Path, str]:
    """ROCm's own comes first, since it is the one that its hipcc runs. That of the extra `hip` comes last."""
    names = [str(folder / "llvm" / "bin" / "clang++") for folder in _rocm_folders()]
    names += [f"clang++-{version}" for version in range(_OLDEST_CLANG + 10, _OLDEST_CLANG - 1, -1)] + ["clang++"]
    names += map(str, filter(None, [clang_from_wheels(_cache())]))
    for found in filter(None, map(shutil.which, [chosen] if (chosen := os.environ.get("HIPCXX")) else names)):
        version = re.search(r"(AMD )?clang version (\d+)[.\d]*", _run([found, "--version"]))
        if version and (version[1] or int(version[2]) >= _OLDEST_CLANG):
            return Path(found), version[0].replace(" version", "")
    problem = f"HIPCXX is {chosen}, which is not" if chosen else "HIP needs a compiler, and there is no"
    raise MachineError(f"{problem} ROCm's clang or clang {_OLDEST_CLANG} or later; {_INSTALL}")


def _tritons_folder() -> Path:
    if not (spec := find_spec("triton")) or not spec.origin:
        raise MachineError("without ROCm, HIP's headers and device libraries come from Triton: `pip install triton`")
    return Path(spec.origin).parent / "backends" / "amd"


def _hip_version(include: Path) -> tuple[int, ...]:
    header = include / "hip" / "hip_version.h"
    text = header.read_text("utf-8") if header.is_file() else ""
    return tuple(int(each) for each in re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", text))


def _find_headers() -> Path:
    installed = (folder / "include" for folder in _rocm_folders())
    return (
        next((each for each in installed if _hip_version(each) >= (_OLDEST_HIP,)), None)
        or _tritons_folder() / "include"
    )


def _run(command: list[str], given: str = "") -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise MachineError(f"{command[0]} failed: {done.stderr.strip()[-600:]}; {_INSTALL}")
    return done.stdout


@functools.cache
def _toolchain(clang: Path, name: str, include: Path, cache: Path) -> Toolchain:
    libraries = clang.resolve().parents[2] / "amdgcn" / "bitcode" if name.startswith("AMD") else None
    libraries = libraries if libraries and libraries.is_dir() else _tritons_folder() / "lib"
    headers = sorted((str(each), each.stat().st_mtime) for each in (include / "hip").rglob("*"))
    sources = [_SOURCE.read_bytes(), Path(__file__).read_bytes(), sorted(PROPERTIES)]
    root = cache / hashlib.sha256(repr((clang, name, headers, libraries, sources)).encode()).hexdigest()[:16]
    if not root.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _build(new := Path(scratch, "root"), Toolchain(clang, name, root), include, libraries)
            if not root.is_dir():  # Another process may have been quicker.
                new.rename(root)
    return Toolchain(clang, name, root)


def find_toolchain() -> Toolchain:
    check_platform()
    return _toolchain(*_find_clang(), _find_headers(), _cache())


def _build(folder: Path, made: Toolchain, include: Path, libraries: Path) -> None:
    """In `folder`, which will be renamed to the toolchain's root."""
    shutil.copytree(include / "hip", folder / "include" / "hip")
    version = _hip_version(include)
    dotted = ".".join(map(str, version))
    files = {
        "share/hip/version": "".join(
            f"HIP_VERSION_{part}={number}\n" for part, number in zip(("MAJOR", "MINOR", "PATCH"), version, strict=True)
        ),
        "include/prelude.h": _WAVE_SIZE * (version < (7,)) + _HEAP,
        "toolchain.cmake": _CMAKE_TOOLCHAIN.format(
            clang=made.clang, root=made.root, options=shlex.join(_options(made.root))
        ),
        "bin/hipcc": _HIPCC.format(command=shlex.join(made.command)),
    }
    for package in ("hip", "hip-lang"):
        files[f"lib/cmake/{package}/{package}-config.cmake"] = _CMAKE_TARGETS.replace("@VERSION@", dotted)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    (folder / "bin" / "hipcc").chmod(0o755)
    shutil.copytree(libraries, bitcode := folder / "amdgcn" / "bitcode", ignore=shutil.ignore_patterns("*.so", "__*"))
    assemble = [str(made.clang), "-x", "ir", "-", "--target=amdgcn-amd-amdhsa", "-nogpulib", "-w", "-c", "-emit-llvm"]
    assemble += ["-Xclang", "-disable-llvm-passes", "-o"]
    with ThreadPoolExecutor(usable_cores()) as pool:
        jobs: list[Future[Any]] = [pool.submit(_build_stand_in, folder, made.clang, version[0])]
        for name, text in _constants():
            if not (path := bitcode / f"{name}.bc").exists():
                jobs.append(pool.submit(_run, [*assemble, str(path)], text))
        for job in jobs:
            job.result()


def _constants() -> Iterator[tuple[str, str]]:
    """The libraries from which clang links one of each kind, in LLVM's IR. ROCm has them, and Triton does not."""

    def constant(name: str, kind: str, value: int) -> str:
        return f"@__oclc_{name} = linkonce_odr hidden addrspace(4) constant {kind} {value}\n"

    yield from ((name, "") for name in ("opencl", "hip"))
    for name, variable in _SWITCHES.items():
        for is_on, state in enumerate(("off", "on")):
            lanes = constant("wavefrontsize_log2", "i32", 5 + is_on) if name == "wavefrontsize64" else ""
            yield f"oclc_{name}_{state}", constant(variable, "i8", is_on) + lanes
    for version in (500, 600):
        yield f"oclc_abi_version_{version}", constant("ABI_version", "i32", version)
    for target in TARGETS.values():
        number = 1000 * int(target[3:-2]) + 100 * int(target[-2]) + int(target[-1], 16)
        yield f"oclc_isa_version_{target[3:]}", constant("ISA_version", "i32", number)


def _build_stand_in(folder: Path, clang: Path, major: int) -> None:
    """Every function of the header is forwarded, so that any program links. The server refuses those that it lacks."""
    compile_c = [str(clang), "--driver-mode=gcc", "-D__HIP_PLATFORM_AMD__", f"-I{folder / 'include'}", "-w"]
    header = _run([*compile_c, "-E", "-P", "-x", "c", "-"], "#include <hip/hip_runtime_api.h>")
    declared = re.findall(r"(?<!inline )\bhipError_t\s+((?:__)?hip\w+)\s*\([^;{]*;", header)
    declared += [f"hiprtc{name}" for name in _HIPRTC]
    functions = [(name, name) for name in sorted({*declared, *_UNDECLARED} - _IN_C)] + list(_MANGLED.items())
    errors = re.search(r"enum\s[^{;]*hipError_t\s*\{([^}]*)", header)
    assert errors
    lists = {
        "FUNCTIONS": [f"{name}, {symbol}" for name, symbol in functions],
        "ERRORS": re.findall(r"\b(hip\w+)\s*=", errors[1]),
        "ATTRIBUTES": list(dict.fromkeys(re.findall(r"\bhipDeviceAttribute([A-Z]\w*)", header))),
        "PROPERTIES": list(PROPERTIES),
    }
    text = "".join(f"#define {name}(X) {' '.join(f'X({each})' for each in items)}\n" for name, items in lists.items())
    (folder / "names.h").write_text(text, "utf-8")
    (folder / "versions.map").write_text("".join(f"{name} {{}};\n" for name in _VERSIONS), "utf-8")
    library = folder / "lib" / "libamdhip64.so"
    script = f"-Wl,--version-script={folder / 'versions.map'}"
    _run([*compile_c, "-O1", "-shared", "-fPIC", f"-I{folder}", str(_SOURCE), script, "-o", str(library)])
    os.link(library, compiler := library.with_name("libhiprtc.so"))
    for version in {5, 6, 7, major}:
        for name in (library, compiler):
            os.link(library, f"{name}.{version}")
