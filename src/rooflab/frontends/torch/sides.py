"""Which tensors are on the GPU and which on the host, and what a card refuses to mix."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_only

Side = Literal["gpu", "host"]
# These take tensors of both sides, and give one on the side of the first.
_CROSSING = {
    "copy_", "_foreach_copy_", "resize_as_", "is_same_size", "is_set_to", "_has_same_storage_numel", "set_",
    "_pack_padded_sequence", "_pad_packed_sequence", "_ctc_loss", "ctc_loss", "tensor_split", "expand_as", "view_as",
    "reshape_as", "_new_zeros_with_same_feature_meta", "lstm", "gru", "rnn_tanh", "rnn_relu",
}  # fmt: skip
# These take indices on the host for a tensor on the GPU.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"


def each_tensor(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return tree_map_only(torch.Tensor, change, value)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple | dict):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def storage_of(tensor: torch.Tensor) -> Any:
    """None for a sparse tensor, and for one that only wraps others."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def written_by(func: Any, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an operator changes."""
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For rooflab's own work on tensors: within, no mode of torch sees it, and no user's kernel does it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Sides:
    """A storage with no mark was made out of sight, as a caller's tensors were. It counts as on the GPU."""

    def __init__(self) -> None:
        self._marks: weakref.WeakKeyDictionary[Any, Side] = weakref.WeakKeyDictionary()
        self.pinned: weakref.WeakSet[Any] = weakref.WeakSet()
        self.first_user: int | None = None  # The first process to have a tensor on the GPU.

    def of(self, tensor: torch.Tensor) -> Side | None:
        return None if (storage := storage_of(tensor)) is None else self._marks.get(storage)

    def on_gpu(self, tensor: torch.Tensor) -> bool:
        return self.of(tensor) != "host"

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self.pinned

    def of_storage(self, storage: Any) -> Side | None:
        return self._marks.get(storage)

    def mark_storage(self, storage: Any, side: Side) -> None:
        self._marks[storage] = side

    def mark(self, result: Any, side: Side | None, inputs: list[torch.Tensor], pinned: bool = False) -> Any:
        """Put what is new in `result` on that side."""
        if side and (made := tensors_in(result)):
            if side == "gpu" and self.first_user is None:
                self.first_user = os.getpid()
            old = [None, *map(storage_of, inputs)]
            for storage in map(storage_of, made):
                if not any(storage is each for each in old):
                    self._marks[storage] = side
                    if pinned:
                        self.pinned.add(storage)
        return result

    def of_result(self, operator: str, inputs: list[torch.Tensor]) -> Side | None:
        """Where one of torch's own operators leaves its result. It raises for a mix that a card refuses."""
        sides = [self.of(each) for each in inputs]
        if len(set(sides)) < 2 or operator in _CROSSING or (operator in _INDEXING and sides[0] != "host"):
            return sides[0] if sides else None
        # A single number on the host may be an operand anywhere, but cannot be updated from the GPU.
        in_place = operator.endswith("_") and sides[0] == "host"
        on_host = in_place or any(side == "host" and each.dim() for side, each in zip(sides, inputs, strict=True))
        # A backward pass makes tensors out of sight for both sides, and its forward pass has been checked.
        in_backward = torch._C._current_graph_task_id() != -1
        if "gpu" in sides and on_host and not in_backward and operator not in ("fill_", "masked_fill_"):
            raise RuntimeError(MIXED)
        return "gpu" if "gpu" in sides else "host" if in_backward else None
