"""What Triton's compiler made of one call: its Kernel, and the IR that says why the code is as it is."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rooflab.errors import RooflabError
from rooflab.frontends.triton import ir
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.sources import Sources
from rooflab.isa.assembly import read_assembly, read_ptx
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place

# One compilation is often launched on many sizes.
_parse_ir = functools.lru_cache(maxsize=64)(ir.parse)


@dataclass(frozen=True, eq=False)
class Compiled:
    """`operations` is the TTIR, and `lowered` the TTGIR if the kernel has a dot.

    `unaligned` names the arguments that are no multiple of 16. `arguments` is as in a Request.
    """

    kernel: Kernel
    assembly: str
    source_lines: dict[Place, str]
    operations: list[ir.Operation]
    lowered: list[ir.Operation]
    triton: str
    config: dict[str, Any]
    autotuned: bool
    warps: int
    arguments: dict[str, Any]
    unaligned: tuple[str, ...]

    @classmethod
    def of(cls, call: Call, binary: Any, arch: str) -> "Compiled":
        """`binary` is Triton's CompiledKernel."""
        stages, meta = binary.asm, binary.metadata
        if not (assembly := stages.get("amdgcn") or stages.get("ptx")):
            raise RooflabError("Triton kept no assembly to read; unset TRITON_STORE_BINARY_ONLY and clear its cache")
        ttgir = stages.get("ttgir", "")
        ttir = stages.get("ttir", ttgir)  # Gluon starts at TTGIR.
        sources = Sources.of(call.place.file, ttir, call.generated)
        kernel = _read(assembly, stages.get("cubin"), arch, sources, call.place)
        operations = _parse_ir(ttir, sources)
        return cls(
            kernel,
            assembly,
            {place: kernel.source(place) for place in {each.place for each in kernel.instructions}},
            operations,
            _parse_ir(ttgir, sources) if ir.named(operations, "tt.dot", "tt.dot_scaled") else [],
            sys.modules["triton"].__version__,
            call.config | {"num_warps": call.config.get("num_warps", meta.num_warps), "num_stages": meta.num_stages},
            call.autotune is not None,
            meta.num_warps,
            call.arguments,
            tuple(
                f"{name}={value}" if isinstance(value, int) else f"the address of {name}"
                for name, value in call.values.items()
                if name not in call.constexprs and _is_unaligned(value)
            ),
        )


@functools.lru_cache(maxsize=32)
def _read(assembly: str, cubin: bytes | None, arch: str, sources: Sources, definition: Place) -> Kernel:
    if cubin is not None:
        return read_ptx(assembly, arch, _cubin_resources(cubin), sources.innermost, definition)
    [kernel] = read_assembly(assembly, sources.innermost, definition).values()
    return kernel


def _is_unaligned(argument: Any) -> bool:
    """All that Triton learns of an integer or an address is whether it is 1, or a multiple of 16."""
    number = argument.data_ptr() if hasattr(argument, "data_ptr") else argument
    return isinstance(number, int) and number != 1 and number % 16 != 0


def _cubin_resources(cubin: bytes) -> str:
    """What the cuobjdump that Triton ships says of a cubin's registers and stack; empty if it cannot run."""
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError, RuntimeError):
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", str(path)]
        return subprocess.run(command, capture_output=True, encoding="utf-8").stdout
    return ""
