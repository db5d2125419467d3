"""Memory that a card would still be using. Work runs at once here, so these faults give no wrong value.

The host may use pinned memory before it has waited for a copy or a kernel. And torch's allocator gives a freed tensor's
memory to its own stream at once, whatever another stream is still doing with it.
"""

import weakref
from typing import Any, NamedTuple

import torch

from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.streams import Clock, KernelUse, MemoryUse, StreamState
from rooflab.frontends.torch.graphs import capturing
from rooflab.frontends.torch.sides import Sides, storage_of
from rooflab.frontends.torch.streams import view_use
from rooflab.user_code import calling_place
from rooflab.verdict import Entry


class _Lent(NamedTuple):
    """A storage of the stream `home`, and the `ticks` of other streams' latest uses of it."""

    home: StreamState
    nbytes: int
    ticks: Clock


class Unfinished:
    def __init__(self, stand_in: StandIn, sides: Sides) -> None:
        self._stand_in, self._sides, self._streams = stand_in, sides, stand_in.streams
        self._homes: weakref.WeakKeyDictionary[Any, StreamState] = weakref.WeakKeyDictionary()
        self._lent: weakref.WeakKeyDictionary[Any, _Lent] = weakref.WeakKeyDictionary()
        self._recorded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._freed: list[_Lent] = []
        self._reusing: weakref.WeakKeyDictionary[Any, list[_Lent]] = weakref.WeakKeyDictionary()
        self._streams.on_run = self._used

    def copied(self, tensor: torch.Tensor, writes: bool) -> None:
        """A copy to or from this tensor has been queued."""
        if self._is_pinned(tensor) and not capturing():
            self._streams.run([view_use(tensor, writes, "non-blocking copy")])

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) is not None and tensor.is_cpu and self._sides.is_pinned(tensor) and tensor.numel() > 0

    def used_on_host(self, tensors: list[torch.Tensor], writes: bool) -> None:
        for tensor in filter(self._is_pinned, tensors) if self._sides.pinned else ():
            if (
                other := self._streams.unfinished(*view_use(tensor, writes, ""))
            ) and not self._stand_in.expects_failure:
                user = other.user.launch.kernel if isinstance(other.user, KernelUse) else other.user
                what = f"{calling_place()} {'writes' if writes else 'reads'} pinned memory that {user} may still be"
                what += " writing" if other.writes else " reading"
                self._stand_in.tell_once(Entry("operator", "failed", what, "synchronize its stream or an event first"))

    def recorded(self, tensor: torch.Tensor) -> None:
        """After `record_stream`, the allocator waits for the other streams."""
        self._recorded.add(storage := tensor.untyped_storage())
        if lent := self._lent.get(storage):
            lent.ticks.clear()

    def allocated(self, storages: set[Any]) -> None:
        self._freed[:] = [each for each in self._freed if not self._streams.comes_after(each.home, each.ticks)]
        for storage in storages if not capturing() else ():
            self._homes[storage] = stream = self._streams.current
            if blocks := [each for each in self._freed if each.home is stream and each.nbytes >= storage.nbytes()]:
                self._reusing[storage] = blocks

    def _used(self, storage: Any, use: MemoryUse) -> None:
        """A backward pass runs on the streams of its forward pass, which is not followed here."""
        if self._sides.of_storage(storage) != "gpu" or capturing() or torch._C._current_graph_task_id() != -1:
            return
        stream, home = self._streams.current, self._homes.get(storage, self._streams.default)
        if not all(self._streams.comes_after(stream, each.ticks) for each in self._reusing.pop(storage, ())):
            what = f"{calling_place()} may get the memory of a tensor that was freed while another stream was using it"
            remedy = "call that tensor's `record_stream`, or keep it until its own stream has waited for the other"
            self._stand_in.tell_once(Entry("operator", "unchecked", what, remedy))
        if home is not stream and storage not in self._recorded:
            if storage not in self._lent:
                self._lent[storage] = _Lent(home, storage.nbytes(), {})
                weakref.finalize(storage, self._freed.append, self._lent[storage])
            self._lent[storage].ticks[stream.number] = stream.clock[stream.number]
