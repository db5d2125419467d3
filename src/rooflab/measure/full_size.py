"""What a dry run can tell of a size that is too large to emulate."""

import bisect
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from rooflab.backends import account, dry
from rooflab.errors import machine_error
from rooflab.frontends.torch.poison import EMPTY
from rooflab.frontends.torch.sides import storage_of
from rooflab.hardware import Gpu
from rooflab.kernels.workload import Shape, Workload, size_label
from rooflab.launch import Launch
from rooflab.measure.amounts import code_run
from rooflab.measure.cases import halved, plan
from rooflab.measure.own_operation import outputs_of, tensors_of
from rooflab.process import step
from rooflab.user_code import explain
from rooflab.verdict import Entry

_ALL_OF_IT = 0.95  # A dry run's counts are scaled up from a sample, and may be 3% off.
# Either takes about a minute to emulate and to compare with a reference.
_MOST_INSTRUCTIONS, _MOST_BYTES = 1e8, 2**30

Configurations = Mapping[tuple[str, str], Sequence[Mapping[str, Any]]]
"""Those that were emulated, by the kernel's name and file."""


class _EmptyTensors(TorchFunctionMode):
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


def takes_too_long(launches: Iterable[tuple[Launch, int]], nbytes: float) -> bool:
    """To emulate these launches, each with its calls, on tensors of that many bytes."""
    counts = (sum(launch.counters["instructions"].values()) * calls for launch, calls in launches if launch.counters)
    return sum(counts) > _MOST_INSTRUCTIONS or nbytes > _MOST_BYTES


def unseen_variant(launches: Sequence[Launch], emulated: Configurations, lengths: Collection[int]) -> str | None:
    """Names the first launch whose configuration no emulated one has. A constant that is one of the `lengths` or
    strides of the inputs is left out: it is a size, and no choice among variants.
    """
    for launch in (each for each in launches if each.counters):
        chosen = {name: each for name, each in launch.config.items() if type(each) is not int or each not in lengths}
        seen = emulated.get((launch.kernel, launch.file), ())
        new = [[f"{name}={value}" for name, value in chosen.items() if each.get(name) != value] for each in seen]
        if all(new):
            nearest: list[str] = min(new, key=len, default=[])
            return launch.kernel + " with " * bool(nearest) + " ".join(nearest)
    return None


def _faults(launches: Sequence[Launch], to_write: int) -> Iterator[Entry]:
    """Of one call's launches, failures first."""
    errors = (each for launch in launches for each in launch.errors if each.rule != "unsupported-instruction")
    yield from map(account.failure, errors)
    if (written := _bytes_written(launches)) is not None and written < _ALL_OF_IT * to_write:
        yield Entry("result", "failed", f"the kernels write only {written / to_write:.0%} of the output's bytes")
    yield from filter(None, map(account.unfinished, launches))


class DrySize(NamedTuple):
    """`entries` are what its dry run found. `lengths` has the inputs' lengths, strides and counts of elements."""

    label: str
    shape: Shape
    launches: list[Launch]
    entries: list[Entry]
    lengths: set[int]
    nbytes: int


def dry_sizes(load: Callable[[], Workload], dtype: str | None, gpu: Gpu, passed: set[str]) -> Iterator[DrySize]:
    """For each named size that has not `passed` in full."""
    launches: list[Launch] = []
    with dry(gpu, launches.append) as backend, torch.no_grad():
        workload = load()
        sizes = {size_label(shape): shape for shape in workload.sizes.values()}
        for label, shape in sizes.items():
            if label in passed:
                continue
            step(f"a dry run of {(label := label or 'make_inputs()')}")
            launches.clear()
            to_write, tensors, stops = 0, [], []
            try:
                inputs = workload.inputs(shape, plan(workload, dtype, True)[0][0].dtype, "meta")
                tensors = list(tensors_of(inputs).values())
                with _EmptyTensors() as made:
                    output = workload.launcher(**inputs)
                to_write = made.bytes_to_write(output)
            except Exception as error:  # It may refuse the size, or need real values.
                if fault := machine_error(error):
                    raise fault from None
                backend.settle(error)
                stops.append(Entry("script", "unchecked", f"the launcher raises at this size: {explain(error)}"))
            lengths = {length for each in tensors for length in (*each.shape, *each.stride(), each.numel())}
            entries = [*_faults(launches, to_write), *stops]
            yield DrySize(label, shape, list(launches), entries, lengths, 2 * sum(each.nbytes for each in tensors))


def dry_size(load: Callable[[], Workload], dtype: str, gpu: Gpu, shape: Shape) -> DrySize:
    [size] = dry_sizes(lambda: replace(load(), sizes={"large": shape}), dtype, gpu, set())
    return size


def smallest_that_runs(
    code: Collection[str], load: Callable[[], Workload], dtype: str, gpu: Gpu, small: Shape, full: Shape
) -> DrySize | None:
    """The dry run of a size between `small` and `full` at which all this `code` runs, if one is quick to emulate.

    Each axis in turn is halved as often as a dry run shows that it can be.
    """
    found: list[DrySize] = []

    def runs_it(shape: Shape) -> bool:
        size = dry_size(load, dtype, gpu, shape)
        if size.entries or not code_run(size.launches).keys() >= {*code}:
            return False
        found.append(size)
        return True

    for axis in small:
        shape, shorter = found[-1].shape if found else full, list[Shape]()
        while shape[axis] > small[axis]:
            shorter.insert(0, shape := {**shape, axis: max(small[axis], halved(shape[axis]))})
        bisect.bisect_left(shorter, True, key=runs_it)
    if not (found or runs_it(full)):
        return None
    size = found[-1]
    return None if takes_too_long(((each, each.calls) for each in size.launches), size.nbytes) else size
