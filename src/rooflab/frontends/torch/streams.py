"""`torch.cuda`'s streams and events, and the memory that torch's operators use on them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rooflab.frontends.streams import Clock, KernelUse, MemoryUse, Streams, StreamState
from rooflab.frontends.torch.graphs import refuse_in_capture


def view_use(tensor: torch.Tensor, writes: bool, user: KernelUse | str) -> tuple[Any, MemoryUse]:
    """A use of all the tensor's elements. It does not keep the tensor alive."""
    user = f"torch's {user}" if isinstance(user, str) else user
    size, storage = tensor.element_size(), tensor.untyped_storage()
    shape, strides = (*tensor.shape, size), (*(size * each for each in tensor.stride()), 1)
    layout = storage.nbytes(), size * int(tensor.storage_offset()), shape, strides
    return storage, MemoryUse(writes, functools.partial(_view, *layout), user, layout)


def _view(nbytes: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    touched = np.zeros(nbytes, bool)
    np.lib.stride_tricks.as_strided(touched[offset:], shape, strides)[...] = True
    return touched


def stream_api(streams: Streams, device: torch.device, elapsed_ms: Callable[[], float]) -> dict[str, Any]:
    """The names of `torch.cuda` and `torch.accelerator` that deal with streams."""

    class Event:
        def __init__(self, *args: object, **kwargs: object) -> None:
            self.clock = Clock()

        def record(self, stream: "Stream | None" = None) -> None:
            self.clock = dict((stream.queue if stream else streams.current).clock)

        def wait(self, stream: "Stream | None" = None) -> None:
            (stream.queue if stream else streams.current).wait_for(self.clock)

        def synchronize(self) -> None:
            refuse_in_capture("an event's synchronize() or query()")
            streams.wait_on_host(self.clock)

        def query(self) -> bool:
            self.synchronize()
            return True

        def elapsed_time(self, end: object) -> float:
            return elapsed_ms()

    class Stream:
        def __init__(self, *args: object, queue: StreamState | None = None, **kwargs: object) -> None:
            self.queue, self.device, self._outer = queue or streams.create(), device, list[StreamState]()
            self.cuda_stream = self.stream_id = 0 if self.queue is streams.default else self.queue.number
            self.device_index, self.priority = 0, kwargs.get("priority", 0)

        def __eq__(self, other: object) -> bool:
            return isinstance(other, Stream) and other.queue is self.queue

        def __hash__(self) -> int:
            return self.queue.number

        def __enter__(self) -> "Stream":
            self._outer.append(streams.current)
            streams.current = self.queue
            return self

        def __exit__(self, *error: object) -> None:
            streams.current = self._outer.pop()

        def wait_stream(self, other: "Stream") -> None:
            self.queue.wait_for(other.queue.clock)

        def wait_event(self, event: Event) -> None:
            event.wait(self)

        def record_event(self, event: Event | None = None) -> Event:
            (event := event or Event()).record(self)
            return event

        def synchronize(self) -> None:
            refuse_in_capture("a stream's synchronize() or query()")
            streams.wait_on_host(self.queue.clock)

        def query(self) -> bool:
            self.synchronize()
            return True

    def current_stream(*args: object, **kwargs: object) -> Stream:
        return Stream(queue=streams.current)

    return {
        "Event": Event,
        "Stream": Stream,
        # A stream that was made elsewhere may be any of ours.
        "ExternalStream": current_stream,
        "current_stream": current_stream,
        "default_stream": lambda *args, **kwargs: Stream(queue=streams.default),
        "stream": lambda stream: stream or current_stream(),
        "set_stream": lambda stream: setattr(streams, "current", stream.queue),
    }
