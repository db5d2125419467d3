"""Compiles HIP and CUDA sources into a program for one target."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rooflab.checks.rules import Fault
from rooflab.errors import MachineError, RooflabError
from rooflab.frontends.hip.shared_variables import SharedVariables
from rooflab.frontends.hip.toolchain import Toolchain
from rooflab.hardware import Gpu
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place, innermost
from rooflab.launch import Launch, Request

SUFFIXES = (".hip", ".cpp", ".cc", ".cxx", ".cu")
_ERROR = re.compile(r"^.*?\b(?:error: |(?=undefined reference))(.*)", re.MULTILINE)
_PLACE = re.compile(r"^(.+?):(\d+):\d+: ", re.MULTILINE)
_MISSING_HEADER = re.compile(r"'((?:hip|roc)\w*/[\w./]+)' file not found")
_LOCAL_INCLUDE = re.compile(rb'#\s*include\s*["<]([^">\n]+)')


class CompileError(Exception):
    def __init__(self, place: Place, message: str, output: str) -> None:
        super().__init__(message)
        self.place, self.output = place, output


class SourceFiles(NamedTuple):
    files: Sequence[Path]
    flags: Sequence[str] = ()


def with_headers(files: Sequence[Path], flags: Sequence[str]) -> Iterator[Path]:
    """The files, and those of the project's own that they include."""
    folders = [Path(each) for each in re.findall(r"(?:^|\0)-I\0?([^\0]+)", "\0".join(flags))]
    found = [each.resolve() for each in files]
    for file in found:
        yield file
        for name in _LOCAL_INCLUDE.findall(file.read_bytes()):
            paths = ((folder / name.decode(errors="replace")).resolve() for folder in (file.parent, *folders))
            if (path := next((each for each in paths if each.is_file()), None)) and path not in found:
                found.append(path)


def hipified(
    sources: SourceFiles, scratch: Path, words: Mapping[str, str], files: Mapping[Path, Path],
    edit: Callable[[str], str] = str,
) -> Iterator[str]:  # fmt: skip
    """Options that give clang each CUDA file with HIP's names in it. Its path and its lines stay as they are.

    `words` are further replacements, made after `edit`, and `files` has others to show in the place of some headers.
    """
    from torch.utils.hipify.cuda_to_hip_mappings import CUDA_TO_HIP_MAPPINGS

    names = {
        cuda: hip if isinstance(hip, str) else hip[0]
        for mapping in CUDA_TO_HIP_MAPPINGS
        for cuda, hip in mapping.items()
        if cuda.lower().startswith(("cu", "nv", "__nv", "cooperative"))
    }
    names |= {**dict.fromkeys(("cuda.h", "device_launch_parameters.h"), "hip/hip_runtime.h"), **words}
    entries = [{"type": "file", "name": str(name), "external-contents": str(shown)} for name, shown in files.items()]
    for number, file in enumerate(with_headers(*sources)):
        text = edit(file.read_text("latin-1"))
        text = re.sub(r"\w+(?:\.h|\.cuh)?\b", lambda word: names.get(word[0], word[0]), text)
        (copy := scratch / f"hipified-{number}").write_text(text, "latin-1")
        entries.append({"type": "file", "name": str(file), "external-contents": str(copy)})
    settings = {"version": 0, "use-external-names": False, "roots": entries}
    (overlay := scratch / "overlay.json").write_text(json.dumps(settings, ensure_ascii=False), "utf-8")
    yield from ("-ivfsoverlay", str(overlay))


def _command(sources: SourceFiles, arch: str, tools: Toolchain, scratch: Path) -> list[str]:
    command = [*tools.command, f"--offload-arch={arch}", "-std=c++17", "-Wno-unused-value", "-Wno-unused-result"]
    if any(each.suffix == ".cu" for each in sources.files):
        command += [*hipified(sources, scratch, {}, {}), "-include", "hip/hip_runtime.h"]  # As nvcc includes its own.
    return command


def shared_variables_of(program: SourceFiles | Path, arch: str, tools: Toolchain, scratch: Path) -> SharedVariables:
    """Those of a program that is already built are not known."""
    if isinstance(program, Path):
        return SharedVariables()
    flags = [each for each in program.flags if not each.endswith((*SUFFIXES, ".c", ".o", ".a", ".so"))]
    command = [*_command(program, arch, tools, scratch), *flags, "-x", "hip"]
    return SharedVariables([[*command, str(each.resolve())] for each in program.files])


def compile_program(sources: SourceFiles, arch: str, tools: Toolchain, scratch: Path, options: Sequence[str]) -> Path:
    program, files = scratch / f"{sources.files[0].stem}-{arch}", [str(each.resolve()) for each in sources.files]
    command = [*_command(sources, arch, tools, scratch), *options]
    after = ["-x", "none", *sources.flags] if any(Path(each).is_file() for each in sources.flags) else sources.flags
    command += [
        *(part for file in files for part in ("-x", "hip", file)),
        *after,
        "--hip-link",
        "-fno-color-diagnostics",
        "-o",
    ]
    done = subprocess.run([*command, str(program)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise compile_failure(done.stderr, sources.files[0])
    return program


def compile_failure(output: str, source: Path) -> Exception:
    """For what the compiler printed about this file."""
    if missing := _MISSING_HEADER.search(output):
        return MachineError(
            f"{missing[1]} is not installed. Triton has only HIP's core headers: install ROCm's or Debian's "
            "libamdhip64-dev, version 6 or later, or set HIP_PATH to a folder that has include/hip"
        )
    if "undefined reference to `main'" in output:
        return RooflabError(
            f"{source} has no `main`, so nothing launches its kernels; give the file that has it too, or "
            "inspect a code object made by `$(rooflab toolchain)/bin/hipcc --offload-arch=TARGET --genco`"
        )
    # An error in one of HIP's templates is followed by notes on how the program's own code got there.
    first = _ERROR.search(output)
    places = (Place(file, int(line)) for file, line in _PLACE.findall(output, first.start() if first else 0))
    place = innermost(places) or Place(str(source.resolve()), 1)
    return CompileError(place, first[1] if first else output.strip()[-300:], output)


def not_compiled(error: CompileError, gpu: Gpu, compiler: str) -> Launch:
    name = Path(error.place.file).name
    request = Request(name, *error.place, {}, None, None, error=str(error), compiler=compiler)
    launch = Launch(Kernel(name=name, arch=gpu.arch, place=error.place), gpu.id, request=request)
    fix = "change that line, or the options in --cflags; the compiler's whole output is above"
    return launch.with_fault(Fault("compile-error", None, str(error), f"the program cannot run on {gpu.arch}", fix))
