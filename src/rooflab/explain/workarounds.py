"""Finds an option, and a pass, without which a miscompiled kernel is right."""

import contextlib
import functools
import inspect
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

from rooflab.emulator.code import Block
from rooflab.emulator.instructions.decoder import code_of
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.stops import Stopped
from rooflab.explain.expectation import Expectation
from rooflab.explain.recording import replay
from rooflab.frontends.triton.compiled import Compiled
from rooflab.frontends.triton.dispatching import shape_of
from rooflab.frontends.triton.variants import compiled_with
from rooflab.process import Copies

# No further trial of a kind is started after this long.
_SEARCH_S = 10
_KNOBS = {
    "use_buffer_ops": "AMDGCN_USE_BUFFER_OPS", "use_block_pingpong": "TRITON_HIP_USE_BLOCK_PINGPONG",
    "use_async_copy": "TRITON_HIP_USE_ASYNC_COPY", "use_in_thread_transpose": "TRITON_HIP_USE_IN_THREAD_TRANSPOSE",
}  # fmt: skip
_NEEDED_PASSES = ("inliner", "convert_to_ttgpuir", "symbol_dce", "rewrite_tensor")
Variation = Callable[[contextlib.ExitStack], dict[str, Any]]
"""Changes the compiler for as long as the stack is open, and gives the options to change."""


class _AtMost(Observer):
    """Stops code that has become endless."""

    def __init__(self, blocks: int) -> None:
        self._left = blocks

    def block(self, waves: Waves, block: Block) -> None:
        self._left -= 1
        if self._left < 0:
            raise Stopped


def _is_right(expectation: Expectation, variation: Variation) -> bool:
    """It runs in a copy of the process, since the compiler may crash without one of its passes."""
    import triton

    recording = expectation.recording
    binary, call = recording.source
    with contextlib.ExitStack() as undo:
        os.dup2(undo.enter_context(tempfile.TemporaryFile()).fileno(), 2)
        # What a changed compiler makes must never be found in the user's cache.
        undo.enter_context(triton.knobs.cache.scope())
        triton.knobs.cache.dir = undo.enter_context(tempfile.TemporaryDirectory(prefix="rooflab-"))
        other = compiled_with(binary, variation(undo))
    if (
        other.asm["amdgcn"] == binary.asm["amdgcn"]
        or other.metadata.global_scratch_size > binary.metadata.global_scratch_size
    ):
        return False
    kernel = Compiled.of(call, other, recording.launch.arch).kernel
    shape = shape_of(call, other, kernel)
    machine = recording.machine(
        code_of(kernel), replace(recording.dispatch, block=shape.block, lds_bytes=shape.lds_bytes)
    )
    fits = shape.lds_bytes <= kernel.architecture.lds_bytes
    return fits and replay(machine, [_AtMost(64 * recording.blocks)]) and not expectation.mismatch(machine.setup.memory)


def _options(metadata: Any) -> Iterator[tuple[str, Variation]]:
    import triton

    def without_knob(name: str, undo: contextlib.ExitStack) -> dict[str, Any]:
        undo.enter_context(triton.knobs.amd.scope())
        setattr(triton.knobs.amd, name, False)
        return {}

    for name, variable in _KNOBS.items():
        if hasattr(triton.knobs.amd, name):
            yield f"{variable}=0", functools.partial(without_knob, name)
    for name, value in (("num_stages", 1), ("num_warps", 1), ("num_warps", 4), ("enable_fp_fusion", False)):
        if getattr(metadata, name) != value:
            yield f"{name}={value}", functools.partial(lambda changed, _: changed, {name: value})


def _passes(metadata: Any) -> Iterator[tuple[str, Variation]]:
    """Those that Triton's backend adds before it lowers to LLVM, the last first."""
    import triton

    def without_pass(owner: Any, name: str, undo: contextlib.ExitStack) -> dict[str, Any]:
        undo.enter_context(mock.patch.object(owner, name, lambda *_: None))
        return {}

    backend = type(triton.compiler.make_backend(metadata.target))
    text = inspect.getsource(backend.make_ttir) + inspect.getsource(backend.make_ttgir)
    for path, name in reversed(dict.fromkeys(re.findall(r"([\w.]+)\.add_(\w+)\(pm", text))):
        if not name.startswith(_NEEDED_PASSES):
            owner = functools.reduce(getattr, path.split("."), sys.modules[backend.__module__])
            yield name, functools.partial(without_pass, owner, f"add_{name}")


def _first_right(expectation: Expectation, variations: Iterator[tuple[str, Variation]]) -> str | None:
    found, end = list[str](), time.monotonic() + _SEARCH_S
    with Copies() as copies:
        for name, variation in variations:
            if found or time.monotonic() > end:
                break
            keep = functools.partial(lambda name, is_right: found.extend([name] * (is_right is True)), name)
            copies.submit(functools.partial(_is_right, expectation, variation), keep)
    return found[0] if found else None


def workarounds(expectation: Expectation) -> Iterator[str]:
    metadata = expectation.recording.source.binary.metadata
    if option := _first_right(expectation, _options(metadata)):
        yield f"with {option} this launch is right"
    if name := _first_right(expectation, _passes(metadata)):
        yield f"it is right without Triton's pass `{name}`"
