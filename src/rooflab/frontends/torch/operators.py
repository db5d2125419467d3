"""Runs the kernels that users' code has registered with torch for the GPU.

torch's dispatcher sees CPU or meta tensors, so by itself it would never choose a kernel on the CUDA key.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey, DispatchKeySet

from rooflab.frontends.torch.cuda import DEVICE

_TORCHS_OWN = ("aten", "prims", "profiler")
# For these functions a card goes through other operators than the CPU does: those with this in their name.
_ONLY_ON_A_CARD = {
    "scaled_dot_product_attention": ("flash_attention", "efficient_attention", "cudnn_attention"),
    "rms_norm": ("_fused_rms_norm",),
    "dropout": ("native_dropout",),
    "batch_norm": ("cudnn_batch_norm", "miopen_batch_norm"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), ("cudnn_convolution", "miopen_convolution")),
}


def _has_kernel(name: str, key: str) -> bool:
    try:
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    except RuntimeError:  # No such operator is defined.
        return False


class Registered:
    """The kernels that Python code has put on the keys CUDA and AutogradCUDA, as FlagGems does for aten's operators.

    `run` calls one of them. `is_for_gpu` says whether a call with these arguments is the GPU's.
    """

    def __init__(
        self, keys: tuple[str, ...], run: Callable[[Callable[[], Any]], Any], is_for_gpu: Callable[[Any], bool]
    ) -> None:
        self._autograd_keys, self._run, self._is_for_gpu = keys, run, is_for_gpu
        self._count, self._keys = -1, dict[str, set[str]]()
        self._routes: dict[str, torch.library.Library] = {}
        self.overrides: set[str] = set()  # The names of aten's operators among them, without overloads.

    def refresh(self) -> None:
        if self._count == len(torch.library._impls):
            return
        self._keys = {}
        # torch itself puts a few kernels there, which are no more the user's than its others are.
        torchs = getattr(sys.modules.get("torch._native.registry"), "_aten_override_libs", {}).values()
        users = torch.library._impls.difference(*(library._op_impls for library in torchs))
        for namespace, name, key in (each.split("/") for each in users if each.endswith("CUDA")):
            if key in ("CUDA", "AutogradCUDA"):
                self._keys.setdefault(f"{namespace}::{name.removesuffix('.default')}", set()).add(key)
        self.overrides = {name[6:].partition(".")[0] for name in self._keys if name.startswith("aten::")}
        for name, keys in self._keys.items():
            if name not in self._routes and ("AutogradCUDA" in keys or _has_kernel(name, "CompositeImplicitAutograd")):
                self._route(name)
        for name in self._routes.keys() - self._keys.keys():
            self._routes.pop(name)._destroy()
        self._count = len(torch.library._impls)

    def _route(self, name: str) -> None:
        """Autograd comes before any dispatch mode, and takes composite operators apart. So this acts at its key."""
        namespace, _, short = name.partition("::")
        packet, _, overload = short.partition(".")
        if (
            operator := getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
        ) is None:
            return
        library = self._routes[name] = torch.library.Library(namespace, "IMPL")
        for key in self._autograd_keys:
            original = torch.library.get_kernel(operator, key)

            def route(keyset: Any, *args: Any, original: Any = original, **kwargs: Any) -> Any:
                if name not in self._keys or not self._is_for_gpu((args, kwargs)):
                    return original.call_boxed(keyset, *args, **kwargs)
                gpu_key = DispatchKey.AutogradCUDA if "AutogradCUDA" in self._keys[name] else DispatchKey.CUDA
                return self._run(lambda: operator.redispatch(DispatchKeySet(gpu_key), *args, **kwargs))

            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That a kernel is replaced.
                library.impl(short, route, key, with_keyset=True, allow_override=True)

    def has_gpu_kernel(self, func: Any) -> bool:
        if func.namespace in _TORCHS_OWN:
            return bool(self.overrides) and "CUDA" in self._keys.get(func.name(), ())
        return _has_kernel(func.name(), "CUDA") or _has_kernel(func.name(), "CompositeExplicitAutograd")

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        kwargs = kwargs | ({"device": DEVICE} if func.namespace == "aten" and kwargs.get("device") else {})
        return self._run(lambda: func.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs))

    def must_decompose(self, func: Any) -> bool:
        """In inference mode a composite operator arrives whole. Its parts may have kernels of their own, and an
        extension's must be seen to keep their sides."""
        name = func.name()
        return (
            (bool(self.overrides or self._routes) or func.namespace not in _TORCHS_OWN)
            and _has_kernel(name, "CompositeImplicitAutograd")
            and not _has_kernel(name, "CPU")
        )

    def out_of_reach(self, function: str) -> list[str]:
        """The overridden operators that a card would call for this function of torch, and the CPU does not."""
        parts = () if function in self.overrides else _ONLY_ON_A_CARD.get(function, ())
        return sorted(name for name in self.overrides if any(part in name for part in parts))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        register = torch.library.Library.impl

        def register_and_notice(library: Any, *args: Any, **kwargs: Any) -> None:
            register(library, *args, **kwargs)
            self._count = -1

        try:
            with mock.patch.object(torch.library.Library, "impl", register_and_notice):
                yield
        finally:
            while self._routes:
                self._routes.popitem()[1]._destroy()
