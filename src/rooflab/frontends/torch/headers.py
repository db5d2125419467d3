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
template <typename D, typename T> T rooflab_placed(const D &device, const char *otherwise, T tensor) {
  return rooflab_told(!device ? otherwise : device->is_cuda() ? "on_gpu" : "on_host", tensor);
}
"""
# It stands before the methods of `Tensor` that call it.
_MOVED = """inline at::Tensor rooflab_moved(const at::Tensor &tensor, std::optional<at::Device> device) {
  if (!device || device->is_cuda() == tensor.is_cuda()) return tensor;
  auto copy = at::_ops::to_device::call(tensor, *device, tensor.scalar_type(), false, true, std::nullopt);
  return rooflab_placed(device, nullptr, copy);
}
"""
_INLINE = "__attribute__((always_inline))"
_POINTER_METHODS = r"^  ((?:const )?(T|void)\*) ((?:const_|mutable_)?data_ptr)\(\) const(?:;| \{[^}]*\})"
_CHECK_TYPE = (
    "auto wanted = caffe2::TypeMeta::Make<std::remove_cv_t<T>>(); "
    'TORCH_CHECK(dtype() == wanted, "expected scalar type ", wanted, " but found ", dtype()); '
)
_EMPTY = r"return (.*at::_ops::(?:new_)?empty(?:_memory_format|_like|_strided)?::call\(.*\));"
_WITH_OPTIONS = r"return (at::_ops::(?!to_).*options\.device_opt\(\).*);"
# With no device in their options, these make a tensor on the host.
_FACTORIES = (
    "empty", "empty_strided", "zeros", "ones", "full", "arange", "linspace", "logspace", "eye", "rand", "randn",
    "randint", "randperm", "scalar_tensor", "tril_indices", "triu_indices",
)  # fmt: skip
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_OF_VALUES = (
    "{ return at::from_blob((void *)values.data(), {(int64_t)values.size()}, at::dtype(k##S))"
    ".to(options.dtype(options.dtype()), false, true); }"
)
_THIS = r"::call\(const_cast<Tensor&>\(\*this\), "


def asking_tensors(source: str) -> str:
    """Only a tensor knows its side, so a question to its deprecated `type()` is put to the tensor itself."""
    return re.sub(r"\.type\(\)\.(is_cpu|is_cuda)\(\)", r".\1()", source)


def _asking_for_pointer(method: re.Match[str]) -> str:
    body = f'{_CHECK_TYPE * (method[2] == "T")}return ({method[1]})rooflab_ask("tensor_address", this);'
    return f"  {_INLINE} {method[1]} {method[3]}() const {{ {body} }}"


def _body(signature: str, statement: str) -> tuple[str, str]:
    return rf"^  ({re.escape(signature)}) \{{[^}}]*\}}", rf"  {_INLINE} \1 {{ {statement} }}"


def _device_changes(underneath: str) -> Iterator[tuple[str, str, Any]]:
    """To torch's compiled code the GPU is `cpu:0`, or in a dry run `meta`. To an extension that device is CUDA."""
    device, kind, index = "c10/core/Device.h", f"DeviceType::{underneath}", 0 if underneath == "CPU" else -1
    stored = f"type_(type == DeviceType::CUDA ? {kind} : type), index_(type == DeviceType::CUDA ? {index} : -1)"
    yield device, r"type_\(type\), index_\(index\)", stored
    named = 'Device(name.rfind("cuda", 0) ? DeviceType::CPU : DeviceType::CUDA) {}'
    yield device, r"(Device\(const std::string&) device_string\);", rf"{_INLINE} \1 name) : {named}"
    is_gpu = f"type_ == DeviceType::CUDA || (type_ == {kind} && index_ == {index})"
    yield device, *_body("bool is_cuda() const noexcept", f"return {is_gpu};")
    yield device, *_body("bool is_cpu() const noexcept", "return type() == DeviceType::CPU;")
    yield device, *_body("DeviceType type() const noexcept", "return is_cuda() ? DeviceType::CUDA : type_;")
    guard = r"getDeviceGuardImpl\(DeviceType type\) \{"
    yield "c10/core/impl/DeviceGuardImplInterface.h", guard, rf"\g<0> if (type == DeviceType::CUDA) type = {kind};"


def _making_changes(underneath: str) -> Iterator[tuple[str, str, Any]]:
    """Each function that makes or moves a tensor tells rooflab its side."""
    body, placed = "ATen/core/TensorBody.h", r"return rooflab_placed(options.device_opt(), {}, \1);"
    yield body, r"^inline at::Tensor Tensor::to\(at::TensorOptions", rf"{_MOVED}\g<0>"
    moved = r"to_dtype_layout::call(rooflab_moved(*this, \2), \1std::nullopt"
    yield body, rf"to_dtype_layout{_THIS}(.*, )(options\.device_opt\(\)|device(?=,))", moved
    yield body, rf"to_device{_THIS}device", "to_dtype::call(rooflab_moved(*this, device)"
    yield body, rf"to_other{_THIS}other", "to_dtype::call(rooflab_moved(*this, other.device()), other.scalar_type()"
    yield body, rf"at::_ops::type_as{_THIS}other\)", "to(other)"
    for name in _FACTORIES:
        yield f"ATen/ops/{name}.h", _WITH_OPTIONS, placed.format('"on_host"')
    for name in (body, *(f"ATen/ops/{each}.h" for each in _LIKE)):
        yield name, _WITH_OPTIONS, placed.format("nullptr")
    for name in (body, *(f"ATen/ops/{each}.h" for each in ("empty", "empty_like", "empty_strided"))):
        yield name, _EMPTY, r'return rooflab_told("unwritten", \1);'
    yield "ATen/ops/from_blob.h", r"return (for_blob[^;]*);", r'return rooflab_told("from_blob", \1);'
    if underneath == "CPU":  # torch would refuse `cpu:0` for a pointer that it takes to be on `cpu`.
        yield "ATen/ops/from_blob.h", r"\.options\(options\)", ".options(options.device(c10::kCPU))"
    yield "ATen/ops/tensor.h", "^#pragma once\n", "#pragma once\n#include <ATen/ops/from_blob.h>\n"
    declared = r"TORCH_API (Tensor tensor\(ArrayRef<T> values, .*\));"
    yield "ATen/ops/tensor.h", declared, rf"{_INLINE} inline \1 {_OF_VALUES}"
    from_values = r"tensor_data_container\.convert_to_tensor\(.*\)(?=,$)"
    factories = "torch/csrc/autograd/generated/variable_factories.h"
    yield factories, from_values, r'rooflab_placed(options.device_opt(), "on_host", \g<0>)'


def _changes(underneath: str) -> Iterator[tuple[str, str, Any]]:
    """A header, a pattern and its replacement."""
    base = "ATen/core/TensorBase.h"
    yield base, "^#pragma once\n", f"#pragma once\n{_DECLARATIONS}"
    yield base, _POINTER_METHODS, _asking_for_pointer
    yield base, *_body("bool is_cuda() const", 'return defined() && rooflab_ask("is_on_gpu", this);')
    yield base, *_body("bool is_cpu() const", "return defined() && !is_cuda();")
    yield base, *_body("DeviceIndex get_device() const", "return is_cuda() ? 0 : -1;")
    yield base, *_body("inline Device device() const", "return is_cuda() ? c10::kCUDA : c10::kCPU;")
    yield from _device_changes(underneath)
    yield from _making_changes(underneath)


def changed_headers(underneath: str) -> dict[str, str]:
    """The new text of each, by its path under INCLUDE."""
    texts: dict[str, str] = {}
    for name, pattern, new in _changes(underneath):
        text = texts.get(name) or (INCLUDE / name).read_text("utf-8")
        texts[name], count = re.subn(pattern, new, text, flags=re.MULTILINE)
        if not count or (pattern == _POINTER_METHODS and count != 6):
            raise RooflabError(f"rooflab cannot build extensions with the header {name} of torch {torch.__version__}")
    return texts
