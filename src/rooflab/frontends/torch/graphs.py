"""The stand-in for torch's CUDA graphs."""

import threading
from collections.abc import Callable
from typing import Any

from rooflab.frontends.streams import Streams


class _Capture(threading.local):
    is_under_way = False


_capture = _Capture()


def refuse_in_capture(what: str) -> None:
    """For a call that waits for the GPU. While a graph is captured, its work has not run."""
    if _capture.is_under_way:
        raise RuntimeError(f"operation not permitted when stream is capturing: {what} waits for the GPU")


def abandon_capture() -> None:
    _capture.is_under_way = False


def graph_api(streams: Streams, replay: Callable[[], None]) -> dict[str, Any]:
    """The names in `torch.cuda` that deal with graphs."""

    class Graph:
        """A graph, or the context manager that captures one. What it captures runs at once, and races with nothing."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            pass

        reset = pool = __init__

        def capture_begin(self, *args: object, **kwargs: object) -> None:
            streams.wait_on_host()
            _capture.is_under_way = True

        def capture_end(self, *args: object, **kwargs: object) -> None:
            streams.wait_on_host()
            _capture.is_under_way = False

        def __enter__(self) -> "Graph":
            self.capture_begin()
            return self

        def __exit__(self, *error: object) -> None:
            self.capture_end()

    return {
        "graph": Graph,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"replay": staticmethod(replay)}),
        "is_current_stream_capturing": lambda: _capture.is_under_way,
    }
