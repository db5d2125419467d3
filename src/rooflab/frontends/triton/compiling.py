"""Makes Triton compile the code as it is now, and tells which compilations its cache lacks."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from rooflab.frontends.triton.compile_errors import place_of
from rooflab.frontends.triton.ir import refuse_foreign_assembly
from rooflab.hardware.target import Target
from rooflab.isa.places import is_cell


class _NotCached(BaseException):
    """Not an Exception, so that it passes the handlers of compile errors."""


def is_cached(compile_: Callable[[], object]) -> bool:
    """Whether `compile_()` would find its kernel in Triton's cache. Nothing is compiled."""
    from triton.compiler.compiler import ASTSource

    with mock.patch.object(ASTSource, "make_ir", side_effect=_NotCached):
        try:
            compile_()
        except _NotCached:
            return False
    return True


@contextlib.contextmanager
def compiling_current_code(target: Target) -> Iterator[None]:
    """Within, a kernel is hashed anew for each compilation, together with the functions that it calls.

    Triton hashes a kernel once. After a notebook's cell redefines a function that it calls, Triton would fetch the old
    code from its cache, or store the new code under the old hash.
    """
    from triton.compiler.compiler import ASTSource
    from triton.runtime.jit import JITCallable

    make_ir, hash_source, cache_key = inspect.unwrap(ASTSource.make_ir), ASTSource.hash, JITCallable.cache_key.fget
    originals: dict[int, tuple[Any, Any, Any]] = {}
    current: dict[int, Any] = {}

    def current_key(function: Any) -> str:
        if id(function) not in current and not function.fn.__module__.startswith("triton."):
            originals.setdefault(id(function), (function, function.hash, function.used_global_vals))
            current[id(function)], function.hash, function.used_global_vals = function, None, {}
        return cache_key(function)

    def current_hash(source: Any) -> str:
        current.clear()
        key = hash_source(source)
        # The cached code names its source files, and a cell's file has a new name after each restart.
        files = {function.fn.__code__.co_filename for function in current.values()}
        cells = sorted(filter(is_cell, files - {source.fn.fn.__code__.co_filename}))
        return hashlib.sha256(repr((key, cells)).encode()).hexdigest() if cells else key

    @functools.wraps(make_ir)
    def checked_ir(source: Any, *args: Any, **kwargs: Any) -> Any:
        module = make_ir(source, *args, **kwargs)
        refuse_foreign_assembly(str(module), place_of(source.fn).file, target.is_amd)
        return module

    try:
        with (
            mock.patch.multiple(ASTSource, make_ir=checked_ir, hash=current_hash),
            mock.patch.object(JITCallable, "cache_key", property(current_key)),
        ):
            yield
    finally:
        for function, old_hash, used_globals in originals.values():
            function.hash, function.used_global_vals = old_hash, used_globals
