"""Which memory the CUDA graphs of one pool may share.

A capture may be given whatever the pool's earlier captures have freed by then. Replaying either graph then
overwrites the other's tensor. A card's allocator decides which block an allocation gets, so every one counts.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rooflab.frontends.streams import Clock, Streams
from rooflab.frontends.torch.overwritten import Overwritten

_SMALL_BYTES = 2**20  # The allocator never mixes blocks of up to this size with larger ones.


class _Blocks:
    """The storages of one size class that a capture has made."""

    def __init__(self) -> None:
        self.held, self.freed = list[weakref.ref](), list[weakref.ref]()


class GraphMemory:
    """What one capture has allocated. `earlier` are the graphs that were captured into its pool before."""

    def __init__(self, earlier: Iterable["GraphMemory"]) -> None:
        self._earlier, self._sharing = weakref.WeakSet(earlier), weakref.WeakSet[GraphMemory]()
        self._blocks = {is_small: _Blocks() for is_small in (True, False)}
        self._of_later: weakref.WeakSet[Any] = weakref.WeakSet()  # Later graphs' storages that may lie in its own.
        self._of_earlier: dict[_Blocks, int] = {}  # How many of those had been freed when it last allocated.
        self._replayed = Clock()  # At the end of its latest replay.

    def allocated(self, storage: Any, is_freed: Callable[[Any], bool]) -> None:
        is_small = storage.nbytes() <= _SMALL_BYTES
        self._blocks[is_small].held.append(weakref.ref(storage))
        for graph in self._earlier:
            blocks = graph._blocks[is_small]
            before, blocks.held = blocks.held, []
            for each in before:
                (blocks.freed if each() is None or is_freed(each()) else blocks.held).append(each)
            if blocks.freed:
                self._of_earlier[blocks] = len(blocks.freed)
                self._sharing.add(graph)
                graph._sharing.add(self)
                graph._of_later.add(storage)

    @contextlib.contextmanager
    def replaying(self, streams: Streams, overwritten: Overwritten) -> Iterator[None]:
        if not all(streams.comes_after(streams.current, each._replayed) for each in self._sharing):
            overwritten.concurrent_replay()
        for blocks in self._blocks.values() if self._sharing else ():
            for storage in _alive([*blocks.held, *blocks.freed]):
                overwritten.storages.pop(storage, None)
        yield
        self._replayed = dict(streams.current.clock)
        taken = _alive(each for blocks, count in self._of_earlier.items() for each in blocks.freed[:count])
        overwritten.add([*self._of_later, *taken], is_certain=False)


def _alive(references: Iterable[weakref.ref]) -> list[Any]:
    return [storage for each in references if (storage := each()) is not None]
