"""The inputs on which an autotuner's configurations have been compared."""

import functools
import hashlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.triton.call import Call, named_tensors
from rooflab.frontends.triton.outputs import Outputs
from rooflab.verdict import Entry

_MOST_LENGTHS = 2**20
_Digests = dict[str, bytes]


def _reader(tensor: Any) -> Callable[[], bytes]:
    """Gives a digest of what the tensor holds then. It does not keep the tensor alive."""
    import torch

    from rooflab.frontends.torch.sides import unseen

    storage, dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def read() -> bytes:
        if (alive := storage()) is None:
            return b""
        with unseen():
            return hashlib.sha256(torch.empty(0, dtype=dtype).set_(alive, *layout).numpy().tobytes()).digest()

    return read


def _readers(arguments: dict[str, Any]) -> dict[str, Callable[[], bytes]]:
    """For each tensor that could hold lengths."""
    from rooflab.frontends.torch.known import is_integer
    from rooflab.frontends.torch.sides import unseen

    with unseen():
        tensors = named_tensors(arguments)
        return {name: _reader(x) for name, x in tensors if x.is_cpu and is_integer(x) and x.numel() <= _MOST_LENGTHS}


class Compared:
    """Two calls are alike if they have the same sizes, and the same values in each tensor that holds lengths."""

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in, self._kernel, self._lengths = stand_in, "", set[str]()
        self._seen: dict[Hashable, list[_Digests]] = defaultdict(list)

    def learn(self, call: Call, binary: Any) -> None:
        """Which tensors one of the configurations takes lengths from. A dry run searches at every call anyway."""
        if self._stand_in.remembers_winners:
            self._kernel = call.name
            self._lengths |= Outputs.of(binary, call.values).lengths

    def _has(self, sizes: Hashable, values: _Digests) -> bool:
        names = [name for name in values if name.partition("[")[0] in self._lengths]
        return any(all(each.get(name) == values[name] for name in names) for each in self._seen[sizes])

    def add(self, sizes: Hashable, arguments: dict[str, Any]) -> bool:
        """Whether the call is unlike every earlier one. While a graph is captured, the values are not there yet."""
        from rooflab.frontends.torch.graphs import capturing

        readers = _readers(arguments) if self._lengths or not self._seen[sizes] else {}
        if capture := capturing():
            capture.add(functools.partial(self._check_replay, sizes, readers))
            readers = {}
        values = {name: read() for name, read in readers.items()}
        if self._has(sizes, values):
            return False
        self._seen[sizes].append(values)
        self._stand_in.forgetters.append(self._seen[sizes].clear)
        return True

    def _check_replay(self, sizes: Hashable, readers: dict[str, Callable[[], bytes]]) -> None:
        if readers and not self._has(sizes, {name: read() for name, read in readers.items()}):
            what = f"a CUDA graph ran only one configuration of {self._kernel} on new values of {min(self._lengths)}"
            remedy = "call it once with those values before the replay, outside the graph"
            self._stand_in.tell_once(Entry("configuration", "unchecked", what, remedy))
