"""Records torch's operators and Triton's launches in a CUDA graph, as work on fixed memory that is done later."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

from rooflab.frontends.torch.graphs import Capture, refuse_in_capture
from rooflab.frontends.torch.poison import EMPTY, poison
from rooflab.frontends.torch.sides import each_tensor, storage_of, tensors_in, unseen, written_by
from rooflab.frontends.torch.tensors import GpuTensors, to_meta
from rooflab.frontends.triton.call import Call, tensor_of
from rooflab.verdict import Entry

_COPIES = ("copy_", "_to_copy")
# These only describe or allocate memory, which the host does.
_ON_THE_HOST = {*EMPTY, "_unsafe_view", "set_", "resize_", "resize_as_"}


class Recordings:
    """`allocated` is told of each result's memory, which nothing writes until the graph is replayed."""

    def __init__(self, tensors: GpuTensors, allocated: Callable[[torch.Tensor, int], None]) -> None:
        self._tensors, self._allocated = tensors, allocated
        self._in_pools: weakref.WeakSet[Any] = weakref.WeakSet()  # The storages that were made during a capture.
        self._holders: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[int, torch.Tensor]]
        self._holders = weakref.WeakKeyDictionary()

    def _fixed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the memory that the tensor has now, whatever becomes of the tensor. A host's number is copied."""
        sides = self._tensors.sides
        if not sides.on_gpu(tensor) and not tensor.dim() and not sides.is_pinned(tensor):
            return sides.mark(tensor.detach().clone(), "host", [])
        view = tensor.data
        if sides.of(tensor) == "gpu" or storage_of(tensor) in self._in_pools:
            self._holders.setdefault(storage_of(tensor), weakref.WeakValueDictionary())[id(view)] = view
        return view

    def _is_freed(self, storage: Any) -> bool:
        """Whether only graphs hold it, which they do not on a card. One more holder is its Python object."""
        holders = self._holders.get(storage)
        return bool(holders and torch._C._storage_Use_Count(storage._cdata) <= len(holders) + 1)

    def _add_to_pool(self, capture: Capture, tensor: torch.Tensor) -> None:
        self._in_pools.add(storage := tensor.untyped_storage())
        capture.memory.allocated(storage, self._is_freed)

    def _check_alive(self, what: str, views: list[torch.Tensor]) -> None:
        """A graph's pool keeps what was made during the capture, but nothing keeps its other inputs."""
        with unseen():
            for storage in map(storage_of, views):
                if storage is not None and storage not in self._in_pools and self._is_freed(storage):
                    text = f"a CUDA graph's {what} uses a tensor that was freed after the capture"
                    remedy = "a card may have reused its memory, so keep the tensor for as long as the graph"
                    self._tensors.stand_in.tell(Entry("launch", "unchecked", text, remedy))

    def launch(self, capture: Capture, call: Call, binary: Any) -> None:
        def fixed(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return self._fixed(value)
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(fixed, value))
            if tensor_of(value) is not None:  # A descriptor, or a tensor that is read as another type.
                value = copy.copy(value)
                vars(value).update({name: fixed(each) for name, each in vars(value).items()})
            return value

        with unseen():
            values = {name: fixed(value) for name, value in call.values.items()}
        recorded = call.holding_only(values, binary)

        def replay() -> None:
            self._check_alive(recorded.name, [tensor for _, tensor in recorded.tensors()])
            with self._tensors.stand_in.lock:
                self._tensors.stand_in.launch(recorded)

        capture.add(replay)

    def is_gpu_work(self, func: Any, arguments: object, makes_on_host: bool) -> bool:
        """Whether a card would queue this operator on a stream."""
        sides, inputs = self._tensors.sides, tensors_in(arguments)
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return False
        if func._opname in _COPIES and any(map(sides.is_pinned, inputs[-1:])):
            return not (func._opname == "copy_" and not sides.on_gpu(inputs[0]))
        return any(map(sides.on_gpu, inputs)) if inputs else not makes_on_host

    def operator(self, capture: Capture, func: Any, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Gives results of the right shapes, which each replay fills. `run` does the operator now."""
        name, returns = func._opname, func._schema.returns
        if torch.Tag.data_dependent_output in func.tags:
            refuse_in_capture(name)
        written = written_by(func, args, kwargs)
        if name in _ON_THE_HOST or not (written or any("Tensor" in str(each.type) for each in returns)):
            result = run()
            for each in tensors_in(result) if name in EMPTY else ():
                self._add_to_pool(capture, each)
            return result
        with unseen():
            result, made = self._results(capture, func, args, kwargs)
            our_args, our_kwargs = each_tensor(self._fixed, (args, kwargs))
            outputs = [
                self._fixed(each) if is_new else None for each, is_new in zip(tensors_in(result), made, strict=True)
            ]

        def replay() -> None:
            inputs, tensors = tensors_in((our_args, our_kwargs)), self._tensors
            self._check_alive(name, inputs)
            with torch.inference_mode(), unseen():  # A replay is no concern of autograd's.
                fresh = tensors_in(tensors.dispatch(func, our_args, our_kwargs))
                for output, value in zip(outputs, fresh, strict=True):
                    if output is not None and output.shape == value.shape:
                        tensors.dispatch(torch.ops.aten.copy_.default, (output, value), {})

        capture.add(replay)
        return result

    def _results(self, capture: Capture, func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, list[bool]]:
        """What the operator returns, and for each tensor in that whether it is new."""
        meta_args, meta_kwargs = to_meta(each_tensor(torch.Tensor.detach, (args, kwargs)))
        meta_kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
        meta_kwargs |= {"generator": None} if "generator" in kwargs else {}
        given = dict(zip(map(id, tensors_in((meta_args, meta_kwargs))), tensors_in((args, kwargs)), strict=True))
        try:
            shapes = func(*meta_args, **meta_kwargs)
        except NotImplementedError:
            if torch.Tag.dynamic_output_shape in func.tags:
                refuse_in_capture(func._opname)
            what = f"'{func.name()}' cannot be captured in a graph here, since torch cannot tell its result's shape"
            self._tensors.stand_in.refuse("operator", what, "call it outside the graph")

        def real(meta: torch.Tensor) -> torch.Tensor:
            if (tensor := given.get(id(meta))) is not None:
                return tensor if tensor.shape == meta.shape else tensor.resize_(meta.shape)  # As `out=` does.
            tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
            poison(tensor, 0)
            self._allocated(tensor, 0)
            self._add_to_pool(capture, tensor)
            return tensor

        return each_tensor(real, shapes), [id(each) not in given for each in tensors_in(shapes)]
