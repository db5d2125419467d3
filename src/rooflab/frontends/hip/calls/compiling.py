"""hipRTC: source text that a program compiles while it runs. These calls return hipRTC's own codes."""

import linecache
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rooflab.frontends.hip.api import Int, serves
from rooflab.frontends.hip.runtime import Runtime
from rooflab.frontends.hip.toolchain import find_toolchain
from rooflab.isa.places import TEXT_FOLDER

_INVALID_INPUT, _COMPILATION = 3, 6
# hipRTC has these built in.
_HEADERS = ("hip/hip_runtime.h", "hip/hip_fp16.h")


@dataclass
class _Text:
    """`files` has the source, and then its headers, by name."""

    files: dict[str, str]
    log: bytes = b""
    code: bytes = b""


def _strings(runtime: Runtime, array: int, count: int) -> list[str]:
    return [runtime.host.text(each) for each in runtime.host.unpack(f"{count}Q", array)] if count > 0 else []


@serves("hiprtcCreateProgram")
def create(runtime: Runtime, result: int, source: int, name: int, count: Int, headers: int, names: int) -> int | None:
    if not (result and source) or count < 0 or (count and not (headers and names)):
        return _INVALID_INPUT
    files = {Path(runtime.host.text(name) if name else "").name or "source": runtime.host.text(source)}
    files |= zip(_strings(runtime, names, count), _strings(runtime, headers, count), strict=True)
    runtime.give(result, "Q", runtime.handle_for(_Text(files)))
    return None


@serves("hiprtcDestroyProgram")
def destroy(runtime: Runtime, program: int) -> int | None:
    if not program:
        return _INVALID_INPUT
    runtime.destroy(runtime.host.word(program), _Text)
    return None


@serves("hiprtcCompileProgram")
def compile_text(runtime: Runtime, program: int, count: Int, options: int) -> int | None:
    """It is compiled for the emulated GPU, unless an option names a target."""
    text, tools = runtime.find(program, _Text), find_toolchain()
    given = [each.replace("--gpu-architecture", "--offload-arch") for each in _strings(runtime, options, count)]
    if not any(each.startswith("--offload-arch") for each in given):
        given.append(f"--offload-arch={runtime.gpu.arch}")
    with tempfile.TemporaryDirectory(prefix=TEXT_FOLDER) as folder:
        paths = [Path(folder, name).resolve() for name in text.files]
        if not all(each.is_relative_to(Path(folder).resolve()) for each in paths):
            return _INVALID_INPUT
        for path, source in zip(paths, text.files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, "utf-8", "surrogateescape")
            # Findings quote their lines after the files have gone.
            linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)
        built_in = [f"-include{each}" for each in _HEADERS if (tools.root / "include" / each).exists()]
        command = [*tools.command, "--cuda-device-only", "--no-gpu-bundle-output", "-std=c++17", f"-I{folder}"]
        command += [
            *built_in,
            "-includeassert.h",
            *given,
            "-x",
            "hip",
            str(paths[0]),
            "-o",
            str(output := Path(folder, ".code")),
        ]
        done = subprocess.run(command, capture_output=True, cwd=f"/proc/{runtime.host.pid}/cwd")
        text.log, text.code = done.stderr and done.stderr + b"\0", output.read_bytes() if output.exists() else b""
    return _COMPILATION if done.returncode else None


@serves("hiprtcGetCodeSize", part="code")
@serves("hiprtcGetProgramLogSize", part="log")
def size_of(runtime: Runtime, program: int, result: int, part: str) -> int | None:
    if not result:
        return _INVALID_INPUT
    runtime.give(result, "Q", len(getattr(runtime.find(program, _Text), part)))
    return None


@serves("hiprtcGetCode", part="code")
@serves("hiprtcGetProgramLog", part="log")
def copy_out(runtime: Runtime, program: int, result: int, part: str) -> int | None:
    if not result:
        return _INVALID_INPUT
    runtime.host.write(result, getattr(runtime.find(program, _Text), part))
    return None
