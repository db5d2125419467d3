"""Notices C++ kernels that a torch script compiles."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from rooflab.frontends.stand_in import StandIn
from rooflab.isa.places import display_path
from rooflab.user_code import calling_line


def _here() -> str:
    file, line = calling_line()
    return f"{display_path(file)}:{line}"


@contextlib.contextmanager
def running_extensions(stand_in: StandIn) -> Iterator[None]:
    from torch.utils import cpp_extension

    def refusing(what: str) -> Callable[..., Any]:
        remedy = "deselect that code, or call a Triton kernel in its place"
        return lambda *args, **kwargs: stand_in.refuse("operator", f"{_here()} {what}, which cannot run here", remedy)

    def building(build: Callable[..., Any]) -> Callable[..., Any]:
        def build_for_the_host(*args: Any, **kwargs: Any) -> Any:
            sources = map(str, args[1] if isinstance(args[1], list | tuple) else args[1:2])
            if kwargs.get("with_cuda") or any(each.endswith((".cu", ".hip")) for each in sources):
                refusing("builds a C++ extension for the GPU")()
            return build(*args, **kwargs)

        return build_for_the_host

    with contextlib.ExitStack() as undo:
        if hasattr(torch.cuda, "_compile_kernel"):
            undo.enter_context(mock.patch.object(torch.cuda, "_compile_kernel", refusing("compiles a C++ kernel")))
        undo.enter_context(mock.patch.object(cpp_extension, "_jit_compile", building(cpp_extension._jit_compile)))
        yield
