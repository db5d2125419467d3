"""Writes a script that shows a miscompilation with nothing but torch and Triton."""

import ast
import base64
import hashlib
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rooflab.emulator.memory import SLOT_BITS
from rooflab.explain.expectation import Mismatch
from rooflab.explain.formats import in_words, size_in_bytes
from rooflab.explain.recording import Recording
from rooflab.files import cache_folder
from rooflab.frontends.triton.call import Call, tensor_of

LIMIT_BYTES = 2**26
_DTYPES = {
    "f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2", "f8E4M3FNUZ": "float8_e4m3fnuz", "f8E5M2FNUZ": "float8_e5m2fnuz",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}, **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
KINDS = {f"torch.{dtype}": kind for kind, dtype in _DTYPES.items()} | {"torch.bool": "u8"}
"""The type of an element, by torch's name."""

_SCRIPT = '''"""{made_by} compiles this kernel wrongly for {arch}.

An element is {found}, where the source gives {expected}.
Found by running the machine code on rooflab's emulator. It has not been run on a card.
"""

import base64
import zlib

import torch
import triton
import triton.language as tl
{definitions}


def buffer(text):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=torch.uint8).cuda()


def view(of, dtype, offset, shape, strides):
    whole = of[: len(of) // dtype.itemsize * dtype.itemsize].view(dtype)
    return whole.as_strided(shape, strides, offset // dtype.itemsize)


{buffers}

{kernel}[{grid}](
{arguments}
)
found = {element}.item()
assert {holds}, f"it is {{found}}, and should be {expected}"
'''


class TensorAt(NamedTuple):
    """Stands for a tensor without keeping it alive. `wrapper` makes the argument from it, which is `{}` there."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    wrapper: str = "{}"


def without_tensors(call: Call, address_of: Any) -> Call:
    def described(value: Any) -> Any:
        if type(value) is tuple or hasattr(value, "_fields"):
            items = [described(each) for each in value]
            return tuple(items) if type(value) is tuple else type(value)(*items)
        if (tensor := tensor_of(value)) is None:
            return value
        at = TensorAt(address_of(tensor), str(tensor.dtype), tuple(tensor.shape), tensor.stride())
        if hasattr(value, "block_shape"):
            sizes = ", ".join(str(list(each)) for each in (value.shape, value.strides, value.block_shape))
            return at._replace(
                wrapper=f"triton.tools.tensor_descriptor.TensorDescriptor({{}}, {sizes}, {value.padding!r})"
            )
        return (
            at if tensor is value else at._replace(wrapper=f"triton.reinterpret({{}}, tl.dtype({str(value.dtype)!r}))")
        )

    return call.holding_only({name: described(each) for name, each in call.values.items()}, None)


class _NotSelfContained(Exception):
    pass


class _Definitions:
    """The kernel, and all that its text refers to."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self.lines, self._values = recording, list[str](), dict[str, Any]()

    def define(self, name: str, value: Any) -> None:
        if name in self._values or name in ("tl", "triton"):
            if self._values.get(name, value) is not value:
                raise _NotSelfContained
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in ("triton", "torch", "math"):
                raise _NotSelfContained
            self.lines.append(f"import {value.__name__} as {name}")
        elif getattr(value, "__module__", "").startswith("triton.") and hasattr(value, "__name__"):
            self.lines.append(f"from {value.__module__} import {value.__name__} as {name}")
        elif hasattr(value, "arg_names") and value.__name__ == name:
            self._function(value)
        else:
            self.lines.append(f"{name} = {self.text(value)}")

    def _function(self, kernel: Any) -> None:
        scope = kernel.get_capture_scope()
        for name in dict.fromkeys(each.id for each in ast.walk(ast.parse(kernel.src)) if isinstance(each, ast.Name)):
            if name in scope and name not in kernel.fn.__code__.co_varnames:
                self.define(name, scope[name])
        if "gluon" in type(kernel).__module__:
            self.lines.append("from triton.experimental import gluon")
        settings = {
            name: getattr(kernel, name, None)
            for name in ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")
        }
        given = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)
        decorator = "gluon" if "gluon" in type(kernel).__module__ else "triton"
        self.lines.append(f"\n\n@{decorator}.jit{f'({given})' * bool(given)}\n{kernel.src.rstrip()}\n")

    def text(self, value: Any) -> str:
        if isinstance(value, TensorAt):
            return value.wrapper.format(self.view(value))
        if type(value) in (tuple, list):
            return f"({''.join(f'{self.text(each)}, ' for each in value)})"
        if hasattr(value, "arg_names"):
            self.define(value.__name__, value)
            return value.__name__
        if type(value).__name__ == "constexpr":
            return f"tl.constexpr({self.text(value.value)})"
        if type(value).__name__ == "dtype" and type(value).__module__.startswith("triton"):
            return f"tl.dtype({str(value)!r})"
        if type(value) in (bool, int, str, type(None)):
            return repr(value)
        if type(value) is float:
            return f"float({str(value)!r})"
        raise _NotSelfContained

    def view(self, tensor: TensorAt) -> str:
        for number, (address, saved) in enumerate(self._recording.saved.items()):
            if address <= tensor.address < address + saved.nbytes:
                layout = f"{tensor.address - address}, {tensor.shape}, {tensor.strides}"
                return f"view(buffer_{number}, {tensor.dtype}, {layout})"
        return f"torch.empty({tensor.shape}, dtype={tensor.dtype}, device='cuda')"


def _script(recording: Recording, mismatch: Mismatch) -> str:
    call, definitions, memory = recording.source.call, _Definitions(recording), recording.memory()
    is_through_pointers = any(not recording.pointers_into(each) for each in recording.saved)
    if not call.kernel or is_through_pointers or sum(each.nbytes for each in recording.saved.values()) > LIMIT_BYTES:
        raise _NotSelfContained
    buffers = []
    for number, address in enumerate(recording.saved):
        packed = base64.b64encode(zlib.compress(memory.slots[address >> SLOT_BITS].data))  # type: ignore[arg-type]
        buffers.append(f'buffer_{number} = buffer("""\n{textwrap.fill(packed.decode(), 116)}\n""")')
    options = {name: value for name, value in call.options.items() if type(value) in (bool, int, str)}
    arguments = [f"    {name}={definitions.text(value)}," for name, value in (call.values | options).items()]
    dtype = _DTYPES.get(mismatch.kind, f"int{8 * size_in_bytes(mismatch.kind)}")
    low, high = (definitions.text(each.item()) for each in (mismatch.low, mismatch.high))
    return _SCRIPT.format(
        made_by=recording.launch.request.made_by, arch=recording.launch.arch, found=in_words(mismatch.found),
        expected=mismatch.expected, kernel=definitions.text(call.kernel), grid=call.grid, buffers="\n".join(buffers),
        element=definitions.view(TensorAt(mismatch.address, f"torch.{dtype}", (), ())), arguments="\n".join(arguments),
        holds="found != found" if mismatch.low != mismatch.low else f"{low} <= found <= {high}",
        definitions="\n".join(definitions.lines).rstrip(),
    )  # fmt: skip


def write_reproducer(recording: Recording, mismatch: Mismatch) -> Iterator[Path]:
    """Its path in the user's cache, unless the kernel or its inputs cannot be put in one file."""
    try:
        text = _script(recording, mismatch)
        folder, digest = cache_folder() / "reproducers", hashlib.sha256(text.encode()).hexdigest()[:8]
        folder.mkdir(parents=True, exist_ok=True)
        (path := folder / f"{recording.launch.kernel}_{digest}.py").write_text(text, "utf-8")
    except (_NotSelfContained, OSError):
        return
    yield path
