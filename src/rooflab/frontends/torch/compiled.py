"""Notices `torch.compile`, whose kernels do not pass through Triton's launcher."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.sides import tensors_in
from rooflab.isa.places import display_path
from rooflab.user_code import calling_line
from rooflab.verdict import Entry


def _backend_name(callback: Any) -> str:
    while inner := getattr(callback, "_torchdynamo_orig_backend", None):
        callback = inner
    return getattr(callback, "compiler_name", None) or getattr(callback, "__name__", "")


def _here() -> str:
    file, line = calling_line()
    return f"{display_path(file)}:{line}"


@contextlib.contextmanager
def noticing_compiled_code(stand_in: StandIn, on_gpu: Callable[[torch.Tensor], bool]) -> Iterator[None]:
    """Within, a compiled function runs as it was written, and gets an entry: its generated kernels are not checked."""
    from torch._dynamo import eval_frame

    compile_, tell_once = torch.compile, functools.cache(stand_in.tell)

    def compile_nothing(model: Any = None, *, backend: Any = None, mode: Any = None, **options: Any) -> Any:
        """torch's own, without loading Inductor, which would look for the device."""
        name = backend if isinstance(backend, str) else getattr(backend, "__name__", "inductor")
        if isinstance(backend, str):
            torch._dynamo.lookup_backend(backend)
        if mode and name == "inductor":
            torch._inductor.list_mode_options(mode)

        def never_called(graph: Any, inputs: object, **_: object) -> Any:
            return graph

        never_called.__name__ = name
        return compile_(model, backend=never_called, disable=options.get("disable", False))

    def run_as_written(callback: Any) -> None:
        caller = sys._getframe(1)
        if not callback or caller.f_code.co_name == "__exit__" or "eager" in _backend_name(callback):
            return
        given = tensors_in([caller.f_locals.get("args"), caller.f_locals.get("kwargs")])
        if given and not any(map(on_gpu, given)):
            return
        if torch._dynamo.config.disable or eval_frame._stance.stance == "force_eager":
            tell_once(Entry("compiled region", "named", "torch.compile was turned off"))
        else:
            what = f"{_here()} calls a function under torch.compile, whose generated kernels are not checked"
            tell_once(Entry("compiled region", "unchecked", what, "to check the rest, set TORCH_COMPILE_DISABLE=1"))

    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch, "compile", compile_nothing))
        undo.enter_context(mock.patch.object(eval_frame, "_callback_from_stance", run_as_written))
        yield
