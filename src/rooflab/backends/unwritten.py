"""Follows what nothing wrote through torch's operators, and reports `uninitialized` when the script uses it.

An operator that reads marked bits also runs on copies with other values in them, as an instruction does. The bits of
its results that change are marked.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rooflab.backends.base import Backend
from rooflab.checks.register_marks import FILLS
from rooflab.checks.rules import Fault
from rooflab.checks.uninitialized import fault_of
from rooflab.emulator.marks import COMPUTED, UNREAD, Origin
from rooflab.frontends.hip.front_end import HipFrontEnd
from rooflab.frontends.torch.marked_views import MarkedView, element_bytes
from rooflab.frontends.torch.pools import HAS_POOLS, POOL_BYTES, repeated
from rooflab.frontends.torch.sides import each_tensor, storage_of, tensors_in, unseen, written_by
from rooflab.frontends.torch.values import TOUCHING_PART, Watcher
from rooflab.frontends.triton.front_end import FIXES
from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place, display_path
from rooflab.launch import Launch
from rooflab.user_code import is_users

# These read no value, and change none.
_SHAPING = re.compile(
    r"new_.*|.*_like|_new_zeros.*|set_|resize.*|is_(?!nonzero).*|sym_.*|_has_.*|_unsafe_view|_assert_t.*"
)
# These read nothing of the tensors that they write.
_OVERWRITING = re.compile(r"(_foreach_)?(zero|fill|copy)_")
_COPYING = re.compile(
    r"(_foreach_)?(copy_|clone|_to_copy|cat|stack|where|gather|embedding|constant_pad_nd|repeat|flip|roll|tri[lu]_?|fill_"
    r"|(_unsafe_)?index|index_(select|copy_?|fill_?)|_?index_put(_impl)?_?|masked_(fill|scatter|select)_?|scatter_?"
    r"|(slice|select)_(scatter|backward)|.*_copy)"
)
# rooflab's modules, but for those that stand between the script and torch.
_NO_WATCHER = re.compile(r"rooflab\.(?!frontends|explain|backends\.(unwritten|disputes))")


def _script_line() -> Place | None:
    """The line of the user's code that has called torch. None if rooflab has, as `verify` does to compare outputs."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if is_users(frame):
            return Place(frame.f_code.co_filename, line)
        if frame.f_code.co_name == "__torch_function__":
            continue
        if _NO_WATCHER.match(frame.f_globals.get("__name__", "")):
            break
    return None


def _only_copies(func: Any, args: tuple, kwargs: dict[str, Any], read: list[MarkedView]) -> bool:
    """Whether an operator at most moves the marked elements: it adds none up, and none is an index or a mask."""
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    choosing = tensors_in([given.get(name) for name in ("index", "indices", "mask", "condition")])
    if given.get("accumulate") or given.get("reduce") or any(each.tensor is x for each in read for x in choosing):
        return False
    return bool(_COPYING.fullmatch(func._opname))


class Unwritten(Watcher):
    """It passes all that it sees on to the `inner` watcher."""

    def __init__(self, backend: Backend, inner: Watcher) -> None:
        self._backend, self._inner, self._origins = backend, inner, backend.memory.memory.origins
        # The latest launch of each kernel. A finding on a line of the script goes with the latest of all.
        self._launches: dict[Kernel | None, Launch] = {}
        self._reported: set[tuple[Origin, bool]] = set()
        self._before_any_launch: list[Fault] = []

    def launched(self, launch: Launch) -> None:
        self._launches[launch.machine_code] = self._launches[None] = launch
        while self._before_any_launch:
            self._backend.keep(replace(launch, calls=0).with_fault(self._before_any_launch.pop()))

    def allocated(self, tensor: torch.Tensor, held: int) -> None:
        with unseen():
            if tensor.is_cpu and storage_of(tensor) is not None:
                storage = tensor.untyped_storage()
                marks, size = self._backend.memory.marks(storage), storage.nbytes()
                bits = repeated(b"\xff", size) if size >= POOL_BYTES and HAS_POOLS else np.full(size, 255, np.uint8)
                bits[:held] = 0
                marks.bits, marks.origins = bits, None

    def _view(self, tensor: torch.Tensor) -> MarkedView:
        return MarkedView(tensor, self._backend.memory.marks(tensor.untyped_storage()))

    def _marked(self, tensors: list[torch.Tensor]) -> list[MarkedView]:
        """Those whose storage has marks."""
        return [self._view(each) for each in tensors if self._backend.memory.has_marks(storage_of(each))]

    def read(self, tensor: torch.Tensor) -> None:
        self._inner.read(tensor)
        self.printed(tensor)
        with unseen():
            for view in self._marked([tensor]):
                if not self._backend.tensors.sides.on_gpu(tensor):  # numpy may write it from now on, out of sight.
                    view.clear()

    def printed(self, tensor: torch.Tensor) -> None:
        self._leave([tensor], "reaches the script")

    def settle(self, results: object, arguments: object) -> None:
        """A function's caller reads its results and its arguments."""
        self._leave(tensors_in((results, arguments)), "is returned")
        # The next test reports its own.
        self._reported.clear()
        self._before_any_launch.clear()

    def _leave(self, tensors: list[torch.Tensor], use: str) -> None:
        """Whole tensors go out of sight. Global memory that was at most copied may be padding, and still has poison."""
        with unseen(), self._backend.lock:
            for view in self._marked(tensors):
                for number in np.unique(view.origins).tolist():
                    if number > COMPUTED and (number & COMPUTED or not self._origins[number].is_global):
                        self._report(number, use)

    def _report(self, number: int, use: str) -> None:
        if number <= COMPUTED:
            return
        origin, line = self._origins[number], _script_line()
        if (key := (origin, self._backend.expects_failure)) in self._reported:
            return
        self._reported.add(key)
        use += f" at {display_path(line.file)}:{line.line}" if line and line != origin.place else ""
        launch = self._launches.get(origin.kernel) or self._launches.get(None)
        fault = fault_of(origin, use, HipFrontEnd.fixes | (FIXES if not launch or launch.triton else {}))
        if launch:
            self._backend.keep(replace(launch, calls=0).with_fault(fault))
        else:
            self._before_any_launch.append(fault)

    def _origin(self, views: list[MarkedView], is_copy: bool) -> int:
        """That of a result. The script's line is the first to read only if it does more than copy."""
        number = max(int(each.origins.max()) for each in views)
        if number <= COMPUTED and not is_copy and (line := _script_line()):
            number = self._origins.number(Origin(None, line, "elements of a tensor", True))
        return number if is_copy or number == UNREAD else number | COMPUTED

    def operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        run, name = functools.partial(self._inner.operator, func, args, kwargs), func._opname
        if func.is_view or not (touched := self._marked(tensors_in((args, kwargs)))):
            return run()
        if _SHAPING.fullmatch(name) or torch.Tag.inplace_view in func.tags:
            return run()
        with self._backend.lock:
            if func.namespace != "aten":  # Its kernel may write any of them, and its own operators are not seen.
                for view in touched:
                    view.clear()
                return run()
            if TOUCHING_PART.fullmatch(name) and args[0].untyped_storage().nbytes() >= POOL_BYTES:
                return self._in_pool(func, args, kwargs, run)
            outputs = {each.name for each in func._schema.arguments if each.is_out}
            given = {key: value for key, value in kwargs.items() if key not in outputs}
            inputs = tensors_in((args[1:] if _OVERWRITING.fullmatch(name) else args, given))
            read = [each for each in self._marked(inputs) if each.bits is not None]
            if read and torch.Tag.nondeterministic_seeded not in func.tags:
                return self._follow(func, args, kwargs, read, run)
            result = run()
            for view in self._marked(written_by(func, args, kwargs)):
                view.clear()
            return result

    def _in_pool(self, func: Any, args: tuple, kwargs: dict[str, Any], run: Callable[[], torch.Tensor]) -> Any:
        """Gathers from a pool or scatters to it. It is too large to copy, so the operator is run on its marks."""
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        choosing = self._marked(tensors_in([given.get("index"), given.get("indices")]))
        if marked := [each for each in choosing if each.bits is not None]:
            self._report(self._origin(marked, False), f"decides an index or a size in `{func._opname}`")
        result, pool = run(), next(iter(given))
        moved = [pool, *(name for name in ("values", "source", "src", "value") if name in given)]
        if not result.numel() or result.element_size() > 8:
            return result
        views = {name: self._view(given[name]).as_tensors() for name in moved if torch.is_tensor(given[name])}
        if func._opname == "index_add_" or given.get("accumulate") or given.get("reduce"):
            if len(moved) > 1 and moved[1] in views and (added := self._view(given[moved[1]])).bits is not None:
                self._report(self._origin([added], False), f"is added to a tensor in `{func._opname}`")
            return result  # What was unwritten in the pool stays so.
        given.pop("out", None)
        operator = func if "out" not in kwargs else func.overloadpacket
        bits, origins = (
            operator(**(given | {name: views[name][part] if name in views else 0 for name in moved})) for part in (0, 1)
        )
        if len(moved) == 1:
            self._view(result).set(element_bytes(bits), origins.numpy().view(np.uint16)[..., None])
            self._view(result).marks.drop_if_written()
        return result

    def _follow(
        self, func: Any, args: tuple, kwargs: dict[str, Any], read: list[MarkedView], run: Callable[[], Any]
    ) -> Any:
        """Runs an operator that reads marked bits, and marks its results."""
        name, written = func._opname, written_by(func, args, kwargs)
        is_copy = _only_copies(func, args, kwargs, read)
        if name in ("copy_", "clone", "_to_copy"):
            return self._copy(read[0], run)
        if not written and not any("Tensor" in str(each.type) for each in func._schema.returns):
            self._report(self._origin(read, False), "is used by the script")
            return run()
        others = self._with_fills(func, args, kwargs, written, FILLS[:2] if is_copy else FILLS)
        if others is None:
            self._report(self._origin(read, False), f"decides an index or a size in `{name}`")
            return run()
        sources = [each for each in read if not any(each.tensor is target for target in written)]
        origin, result = self._origin(read, is_copy), run()
        for ours, theirs in zip(written or tensors_in(result), zip(*others, strict=True), strict=False):
            if storage_of(ours) is None or ours.shape != theirs[0].shape:
                continue
            first, *rest = map(element_bytes, theirs)
            bits, view = functools.reduce(np.bitwise_or, (first ^ each for each in rest)), self._view(ours)
            if name in ("eq", "ne"):  # No fill need hit the one value that is equal.
                for marked in (each.bits for each in read):
                    bits = bits if marked is None else bits | marked.any(-1, keepdims=True)
            if bits.any():
                view.set(bits, view.origins if is_copy and not sources else origin)
            else:
                view.clear()
        return result

    def _copy(self, source: MarkedView, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Each element keeps its own origin."""
        bits, origins, result = source.bits, source.origins, run()
        assert bits is not None
        if storage_of(result) is not None and result.is_cpu and result.numel():
            if result.dtype != source.tensor.dtype:
                bits = np.where(bits.any(-1, keepdims=True), 1 if result.dtype == torch.bool else 255, 0).astype(
                    np.uint8
                )
                origins = origins.max(-1, keepdims=True) if origins.ndim else origins
            self._view(result).set(bits, origins)
        return result

    def _with_fills(
        self, func: Any, args: tuple, kwargs: dict[str, Any], written: list[torch.Tensor], fills: tuple[int, ...]
    ) -> list[list[torch.Tensor]] | None:
        """The operator's results with each fill. None if it refuses one, or if their shapes differ."""
        changed, results = {storage_of(each) for each in written}, list[list[torch.Tensor]]()

        def other(fill: int, tensor: torch.Tensor) -> torch.Tensor:
            is_needed = storage_of(tensor) in changed or self._marked([tensor])
            return self._view(tensor).filled(fill) if is_needed and storage_of(tensor) is not None else tensor

        for fill in fills:
            our_args, our_kwargs = each_tensor(functools.partial(other, fill), (args, kwargs))
            try:
                result = func(*our_args, **our_kwargs)
            except (RuntimeError, IndexError):
                if not results:  # It refuses even zeros, so the cause lies elsewhere, and the real call raises too.
                    return []
                return None
            results.append(written_by(func, our_args, our_kwargs) or tensors_in(result))
        return results if len({tuple(each.shape for each in result) for result in results}) == 1 else None
