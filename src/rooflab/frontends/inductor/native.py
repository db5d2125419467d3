"""What torch's C++ code needs to handle fake tensors of a GPU that is not there.

Indexing switches to a tensor's device, and the autograd engine asks that device for its streams. torch has a device
guard that only pretends to do both, for export. The engine also asks whether CUDA is built in and has a context, and
Python has no way to answer that. So the two C++ objects are changed through ctypes while the compiler runs.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

_CUDA = 1  # In c10::DeviceType.
_GUARDS, _GET_HOOKS = "_ZN3c104impl26device_guard_impl_registryE", "_ZN2at6detail12getCUDAHooksEv"
# The virtual functions of at::AcceleratorHooksInterface start with two destructors.
_IS_BUILT, _HAS_PRIMARY_CONTEXT = 2, 4
# Two words precede a table of virtual functions, and neither class has as many functions as this.
_HEADER, _FUNCTIONS = 2, 128
_WORD = ctypes.sizeof(ctypes.c_void_p)
_YES, _ZERO = (ctypes.CFUNCTYPE(ctypes.c_int)(lambda answer=answer: answer) for answer in (1, 0))


class _Objects:
    """They are never freed, since another thread may be reading them."""

    def __init__(self) -> None:
        library = ctypes.CDLL(str(Path(torch._C.__file__)))  # It is linked to the libraries that have the symbols.
        get_hooks = library[_GET_HOOKS]
        get_hooks.restype = ctypes.c_void_p
        self.guards = (ctypes.c_void_p * (_CUDA + 1)).in_dll(library, _GUARDS)
        self.hooks = ctypes.c_void_p.from_address(get_hooks())

        table = ctypes.c_void_p * (_HEADER + _FUNCTIONS)
        self.answers = table.from_buffer_copy(table.from_address((self.hooks.value or 0) - _HEADER * _WORD))
        for function in (_IS_BUILT, _HAS_PRIMARY_CONTEXT):
            self.answers[_HEADER + function] = ctypes.cast(_YES, ctypes.c_void_p)
        # torch installs its pretending guard only in place of one that counts no devices.
        self._zeros = table(*[ctypes.cast(_ZERO, ctypes.c_void_p)] * (_HEADER + _FUNCTIONS))
        self.without_devices = ctypes.c_void_p(ctypes.addressof(self._zeros))


@functools.cache
def _objects() -> _Objects | None:
    """None if there is a real GPU, which needs no help."""
    if torch.cuda._is_compiled() and torch._C._cuda_getDeviceCount() > 0:
        return None
    # The engine's first run starts a thread for each device that it finds, and forbids forking from then on.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    return _Objects()


@contextlib.contextmanager
def fake_gpu_tensors() -> Iterator[None]:
    if (objects := _objects()) is None:
        yield
        return
    before = objects.guards[_CUDA], objects.hooks.value
    try:
        objects.guards[_CUDA] = ctypes.addressof(objects.without_devices)
        torch._C._ensureCUDADeviceGuardSet()
        objects.hooks.value = ctypes.addressof(objects.answers) + _HEADER * _WORD
        if objects.guards[_CUDA] == ctypes.addressof(objects.without_devices):
            raise AttributeError("torch has no device guard for fake tensors")
        with torch.autograd.set_multithreading_enabled(False):  # The engine has no thread for that device.
            yield
    finally:
        objects.guards[_CUDA], objects.hooks.value = before


def check() -> None:
    """Raises AttributeError if this build of torch is not laid out as expected."""
    with fake_gpu_tensors():
        if str(torch._C._accelerator_getAccelerator()) != "cuda":
            raise AttributeError("torch does not take CUDA for its accelerator")
