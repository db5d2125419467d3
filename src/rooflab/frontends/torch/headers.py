"""Changes torch's C++ headers, so that an extension asks rooflab where a tensor is, and tells it of new ones.

In C++ a tensor is what it is `underneath`: `CPU`, or in a dry run `Meta`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rooflab.errors import RooflabError

INCLUDE = Path(torch.__file__).parent / "include"
_DECLARATIONS = """extern "C" unsigned long rooflab_ask(const char *, const void *);
template <typename T> T rooflab_told(const char *what, T tensor) {
  if (what) rooflab_ask(what, &tensor);
  return tensor;
}
template <typename T> T rooflab_moving(const T &tensor, bool names_a_device) {
  return names_a_device && tensor.is_cpu() ? rooflab_told("on_gpu", tensor.clone()) : tensor;
}
"""
_INLINE = "__attribute__((always_inline))"
_POINTER_METHODS = r"^  ((?:const )?(T|void)\*) ((?:const_|mutable_)?data_ptr)\(\) const(?:;| \{[^}]*\})"
_CHECK_TYPE = (
    "auto wanted = caffe2::TypeMeta::Make<std::remove_cv_t<T>>(); "
    'TORCH_CHECK(dtype() == wanted, "expected scalar type ", wanted, " but found ", dtype()); '
)
_EMPTY = r"return (at::_ops::(?:new_)?empty(?:_memory_format|_like|_strided)?::call\(.*\));"
# With no device in their options, these make a tensor on the host.
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "arange", "rand", "randn")
_DEVICE = r"\.(?:device\(\)|options\(\)\.device\(\))"
_ON_THE_HOST = r"(?:\w+::)*(?:kCPU|DeviceType::CPU)\b"


def asking_tensors(source: str) -> str:
    """Only a tensor knows its side, so a source's questions about its device are put to the tensor itself."""
    source = re.sub(rf"(?:{_DEVICE}|\.type\(\))\.(is_cpu|is_cuda)\(\)", r".\1()", source)
    sides = {"==": ".is_cpu()", "!=": ".is_cuda()"}
    return re.sub(rf"{_DEVICE}(?:\.type\(\))? *([=!]=) *{_ON_THE_HOST}", lambda found: sides[found[1]], source)


def _asking_for_pointer(method: re.Match[str]) -> str:
    body = f'{_CHECK_TYPE * (method[2] == "T")}return ({method[1]})rooflab_ask("tensor_address", this);'
    return f"  {_INLINE} {method[1]} {method[3]}() const {{ {body} }}"


def _body(signature: str, statement: str) -> tuple[str, str]:
    return rf"^  ({re.escape(signature)}) \{{[^}}]*\}}", rf"  {_INLINE} \1 {{ {statement} }}"


def _changes(underneath: str) -> Iterator[tuple[str, str, Any]]:
    """A header, a pattern and its replacement."""
    base, body, unwritten = "ATen/core/TensorBase.h", "ATen/core/TensorBody.h", r'return rooflab_told("unwritten", \1);'
    yield base, "^#pragma once\n", f"#pragma once\n{_DECLARATIONS}"
    yield base, _POINTER_METHODS, _asking_for_pointer
    yield base, *_body("bool is_cuda() const", 'return defined() && rooflab_ask("is_on_gpu", this);')
    yield base, *_body("bool is_cpu() const", "return defined() && !is_cuda();")
    yield base, *_body("DeviceIndex get_device() const", "return is_cuda() ? 0 : -1;")
    yield "c10/core/Device.h", *_body("bool is_cuda() const noexcept", f"return type_ == DeviceType::{underneath};")
    yield body, *_body("Tensor cuda() const", f"return to(options().device(c10::DeviceType::{underneath}));")
    if underneath == "CPU":
        yield body, *_body("Tensor cpu() const", 'return is_cuda() ? rooflab_told("on_host", clone()) : *this;')
    this = r"::call\()const_cast<Tensor&>\(\*this\)"
    yield body, rf"(at::_ops::to_(?:device|other){this}", r"\1rooflab_moving(*this, true)"
    yield body, rf"(at::_ops::to_dtype_layout{this}(?=.*options)", r"\1rooflab_moving(*this, options.has_device())"
    for name in (body, *(f"ATen/ops/{each}.h" for each in ("empty", "empty_like", "empty_strided"))):
        yield name, _EMPTY, unwritten
    for name in _FACTORIES:
        on_host = r'return rooflab_told(options.has_device() ? nullptr : "on_host", \1);'
        yield f"ATen/ops/{name}.h", r"return (.*options\.device_opt\(\).*);", on_host


def changed_headers(underneath: str) -> dict[str, str]:
    """The new text of each, by its path under INCLUDE."""
    texts: dict[str, str] = {}
    for name, pattern, new in _changes(underneath):
        text = texts.get(name) or (INCLUDE / name).read_text("utf-8")
        texts[name], count = re.subn(pattern, new, text, flags=re.MULTILINE)
        if not count or (pattern == _POINTER_METHODS and count != 6):
            raise RooflabError(f"rooflab cannot build extensions with the header {name} of torch {torch.__version__}")
    return texts
