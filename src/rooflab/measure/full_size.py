"""What a dry run can tell of a size that is too large to emulate."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from rooflab.backends import account
from rooflab.frontends.torch.poison import EMPTY
from rooflab.frontends.torch.sides import storage_of
from rooflab.launch import Launch
from rooflab.measure.own_operation import outputs_of
from rooflab.verdict import Entry

_ALL_OF_IT = 0.95  # A dry run's counts are scaled up from a sample, and may be 3% off.


class EmptyTensors(TorchFunctionMode):
    """Remembers the tensors that were made with no values."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in EMPTY and (storage := storage_of(result)) is not None:
            self._storages.add(storage)
        return result

    def bytes_to_write(self, output: object) -> int:
        """Of the outputs that only a kernel can have filled: none of torch's operators has changed them."""
        tensors = (each for each in outputs_of(output).values() if storage_of(each) in self._storages)
        left = {storage_of(each): each for each in tensors if not (each.is_inference() or each._version)}
        return sum(min(each.nbytes, storage.nbytes()) for storage, each in left.items())


def _bytes_written(launches: Sequence[Launch]) -> int | None:
    """With the configuration of each autotuner that writes least. None if some of the work is a guess."""
    calls: dict[object, list[int]] = {}
    for at, launch in enumerate(launches):
        if launch.counters and launch.predicted_us:
            call = ("tuned", launch.autotune["call"]) if launch.autotune else at
            calls.setdefault(call, []).append(launch.counters["write_bytes"])
        elif not account.is_empty(launch) and (launch.counters or not launch.autotune):
            return None
    return sum(map(min, calls.values())) if calls else None


def faults(launches: Sequence[Launch], to_write: int, emulated: Collection[tuple[str, str]]) -> Iterator[Entry]:
    """Of one call's launches, failures first. `emulated` has the name and file of each kernel that was checked."""
    errors = (each for launch in launches for each in launch.errors if each.rule != "unsupported-instruction")
    yield from map(account.failure, errors)
    if (written := _bytes_written(launches)) is not None and written < _ALL_OF_IT * to_write:
        yield Entry("result", "failed", f"the kernels write only {written / to_write:.0%} of the output's bytes")
    for launch in launches:
        if entry := account.unfinished(launch):
            yield entry
        if (launch.kernel, launch.file) not in emulated and not account.is_empty(launch):
            what = f"{launch.kernel} is launched, but by no case that was emulated, so its values were not checked"
            yield Entry("launch", "unchecked", what, "let a smaller size reach that kernel, or verify on the card")
