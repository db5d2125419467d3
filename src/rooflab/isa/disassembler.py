"""AMD's machine code as Instructions, by LLVM's own disassembler. Only code objects need it."""

import ctypes
import functools
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec

from rooflab.errors import RooflabError
from rooflab.isa.instructions import Instruction
from rooflab.isa.places import Place

# LLVM 20 is the first that has all the targets.
_LIBRARIES = [f"libLLVM-{version}.so" for version in range(30, 19, -1)]
_LONGEST_INSTRUCTION = 20
_BRANCH = re.compile(r"s_c?branch\w* (-?\d+)")


def _from_wheel() -> list[str]:
    """AMD's, which the extra `hip` installs. It comes last, since it cannot read one encoding that rocBLAS uses."""
    folders = spec.submodule_search_locations if (spec := find_spec("rocm")) else None
    return [os.path.join(folder, "llvm", "librocmllvm.so") for folder in folders or ()]


@functools.cache
def _llvm() -> ctypes.CDLL:
    for name in [chosen] if (chosen := os.environ.get("ROOFLAB_LLVM")) else [*_LIBRARIES, *_from_wheel()]:
        try:
            llvm = ctypes.CDLL(name)
            for part in ("TargetInfo", "TargetMC", "Disassembler"):
                getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
        except (OSError, AttributeError):
            continue
        pointer, size = ctypes.c_void_p, ctypes.c_uint64
        llvm.LLVMCreateDisasmCPUFeatures.restype = pointer
        llvm.LLVMDisasmInstruction.argtypes = [pointer, ctypes.c_char_p, size, size, ctypes.c_char_p, size]
        return llvm
    raise RooflabError(
        "reading a code object needs LLVM 20 or newer, with the AMDGPU target: install it "
        "(on Debian, `apt install libllvm22`; or `pip install 'rooflab[hip]'`), "
        "or set ROOFLAB_LLVM to the path of its libLLVM"
    )


@functools.cache
def _context(arch: str, lanes: int) -> int:
    # Without true16, LLVM drops which half of a register an operand names.
    features = "" if arch.startswith("gfx9") else f"+wavefrontsize{lanes},+real-true16"
    return _llvm().LLVMCreateDisasmCPUFeatures(
        b"amdgcn-amd-amdhsa", arch.encode(), features.encode(), None, 0, None, None
    )


def disassemble(code: bytes, address: int, arch: str, lanes: int) -> Iterator[Instruction]:
    """`code` lies at `address`. Four bytes that are no instruction become a `.long`, which no wave can execute."""
    llvm, context, printed, offset = _llvm(), _context(arch, lanes), ctypes.create_string_buffer(512), 0
    while offset < len(code):
        rest = code[offset : offset + _LONGEST_INSTRUCTION]
        size = llvm.LLVMDisasmInstruction(context, rest, len(rest), 0, printed, len(printed))
        text = " ".join(printed.value.decode().partition(";")[0].split()) if size else f".long 0x{rest[3::-1].hex()}"
        # LLVM marks a literal that could have been an inline constant. It has the same value.
        text = re.sub(r"lit\((\w+)\)", r"\1", text)
        branch = _BRANCH.fullmatch(text)
        # A branch counts dwords from the next instruction, in 16 bits.
        target = address + offset + 4 + 4 * ctypes.c_int16(int(branch[1])).value if branch else None
        yield Instruction(text.split()[0], text, Place("", 0), address=address + offset, target=target)
        offset += size or 4
