"""Allocating, copying and filling memory."""

import functools
from collections.abc import Sequence

import numpy as np

from rooflab.frontends.hip.api import ErrorCode, HipError, Int, Unsigned, require, serves
from rooflab.frontends.hip.buffers import Buffer, BufferKind, Span
from rooflab.frontends.hip.queues import Task
from rooflab.frontends.hip.runtime import Runtime
from rooflab.frontends.streams import MemoryUse

_DEFAULT_DIRECTION, _DEVICE_TO_DEVICE_BY_ENGINE = 4, 1024
_PITCH = 256
_MEMORY_TYPES = {"pinned": 1, "registered": 1, "device": 2, "image": 2, "managed": 3}


@serves("hipMalloc", "hipExtMallocWithFlags", "hipMallocAsync", kind="device")
@serves("hipHostMalloc", "hipHostAlloc", "hipMallocHost", "hipMemAllocHost", "hipExtHostAlloc", kind="pinned")
@serves("hipMallocManaged", kind="managed")
def allocate(runtime: Runtime, result: int, size: int, kind: BufferKind) -> None:
    require(result and (size or kind != "managed"))
    runtime.give(result, "Q", size and runtime.buffers.allocate(size, kind).address)


@serves("hipMallocPitch", "hipMemAllocPitch")
def allocate_rows(runtime: Runtime, result: int, pitch: int, width: int, height: int) -> None:
    runtime.give(pitch, "Q", padded := -(-width // _PITCH) * _PITCH)
    allocate(runtime, result, padded * height, "device")


def _starting_at(runtime: Runtime, address: int, kinds: Sequence[str]) -> Buffer:
    buffer = runtime.buffers.at(address)
    if buffer is None or buffer.address != address or buffer.kind not in kinds:
        raise HipError(ErrorCode.InvalidValue)
    return buffer


@serves("hipFree", "hipHostFree", "hipFreeHost")
def free(runtime: Runtime, address: int) -> None:
    if address:
        buffer = _starting_at(runtime, address, ("device", "pinned", "managed"))
        runtime.queues.wait_on_host()
        runtime.buffers.free(buffer)


@serves("hipFreeAsync")
def free_in_order(runtime: Runtime, address: int, stream: int) -> None:
    """It counts as a write, so that another stream's use of the buffer is a race. A graph keeps its buffers."""
    buffer, queue = _starting_at(runtime, address, ("device",)), runtime.stream(stream)
    is_captured = queue.captured_in is not None

    def task() -> None:
        _use(runtime, "hipFreeAsync", [], [Span(buffer, 0, buffer.allocation.nbytes)])
        if not is_captured:
            runtime.buffers.free(_starting_at(runtime, address, ("device",)))

    runtime.queues.add(queue, task)


@serves("hipHostRegister")
def register(runtime: Runtime, address: int, size: int) -> None:
    require(address and size)
    require(runtime.buffers.span(address, 1).buffer is None, ErrorCode.HostMemoryAlreadyRegistered)
    runtime.buffers.allocate(size, "registered", address)


@serves("hipHostUnregister")
def unregister(runtime: Runtime, address: int) -> None:
    require(address)
    found = [each for each in runtime.buffers.registered if each.origin == address]
    require(found, ErrorCode.HostMemoryNotRegistered)
    runtime.queues.wait_on_host()
    runtime.buffers.free(found[0])


@serves("hipHostGetDevicePointer")
def device_pointer(runtime: Runtime, result: int, address: int) -> None:
    require(runtime.buffers.span(address, 0).buffer)
    runtime.give(result, "Q", runtime.buffers.on_device(address))


@serves("hipPointerGetAttributes")
def pointer_attributes(runtime: Runtime, result: int, address: int) -> None:
    buffer = runtime.buffers.at(on_device := runtime.buffers.on_device(address))
    kind = _MEMORY_TYPES[buffer.kind] if buffer else 0
    runtime.give(
        result, "iiQQiI", kind, 0 if buffer else -2, on_device * bool(buffer), address * (kind % 2), kind == 3, 0
    )


@serves("hipMemGetAddressRange")
def address_range(runtime: Runtime, start: int, size: int, address: int) -> None:
    if not (buffer := runtime.buffers.at(address)):
        raise HipError(ErrorCode.NotFound)
    runtime.give(start, "Q", buffer.address)
    runtime.give(size, "Q", buffer.allocation.nbytes)


def _use(runtime: Runtime, name: str, read: Sequence[Span], written: Sequence[Span]) -> None:
    """The spans of either list are rows of one buffer."""
    uses = []
    for spans, writes in ((read, False), (written, True)):
        if spans and (buffer := spans[0].buffer):
            uses.append((buffer.allocation, MemoryUse(writes, functools.partial(_flags_of, spans), name)))
    runtime.streams.run(uses)


def _flags_of(spans: Sequence[Span]) -> np.ndarray:
    assert spans[0].buffer
    touched = np.zeros(spans[0].buffer.allocation.nbytes, bool)
    for each in spans:
        touched[each.within] = True
    return touched


def rows(runtime: Runtime, address: int, pitch: int, width: int, height: int) -> list[Span]:
    require(width <= pitch, ErrorCode.InvalidPitchValue)
    if not width or not height:
        return []
    whole = runtime.buffers.span(address, pitch * (height - 1) + width)
    return (
        [whole] if pitch == width else [Span(whole.buffer, whole.start + row * pitch, width) for row in range(height)]
    )


def _paired(targets: list[Span], sources: list[Span]) -> tuple[list[Span], list[Span]]:
    """Cuts the side that is one span into the other side's rows."""

    def cut(spans: list[Span], like: list[Span]) -> list[Span]:
        if len(spans) >= len(like):
            return spans
        return [Span(spans[0].buffer, spans[0].start + row * each.size, each.size) for row, each in enumerate(like)]

    return cut(targets, sources), cut(sources, targets)


def copying(
    runtime: Runtime, targets: list[Span], sources: list[Span], given: list[np.ndarray | None] | None = None
) -> Task:
    """`given` has what the sources held when the copy was asked for, if that is what counts."""

    def task() -> None:
        _use(runtime, "a copy", sources, targets)
        for row, (target, source) in enumerate(zip(targets, sources, strict=True)):
            runtime.copied(target, source)
            data = given[row] if given else runtime.buffers.read(source)
            runtime.has_guessed |= data is None and not (target.buffer and target.buffer.is_on_device)
            runtime.buffers.write(target, data)

    return task


def is_pageable(spans: list[Span]) -> bool:
    return bool(spans) and spans[0].buffer is None


def check_direction(direction: int) -> None:
    """HIP goes by the pointers, whichever direction is named."""
    require(
        direction <= _DEFAULT_DIRECTION or direction == _DEVICE_TO_DEVICE_BY_ENGINE, ErrorCode.InvalidMemcpyDirection
    )


@serves("hipMemcpy2D", stream=0, waits=True)
@serves("hipMemcpy2DAsync", waits=False)
def copy_rows(
    runtime: Runtime, target: int, target_pitch: int, source: int, source_pitch: int, width: int, height: int,
    direction: Unsigned, stream: int, waits: bool,
) -> None:  # fmt: skip
    """The host waits for any copy to pageable memory, and for none within the device."""
    check_direction(direction)
    queue = runtime.stream(stream)
    targets, sources = _paired(
        rows(runtime, target, target_pitch, width, height), rows(runtime, source, source_pitch, width, height)
    )
    if not targets:
        return
    if waits:
        runtime.queues.refuse_in_capture(runtime.queues.all if queue is runtime.queues.null else [queue])
    if queue.captured_in:
        runtime.queues.add(queue, copying(runtime, targets, sources), is_pageable(targets) or is_pageable(sources))
        return
    waits = is_pageable(targets) or (
        waits and not all(each.buffer and each.buffer.is_on_device for each in (targets[0], sources[0]))
    )
    given = [runtime.buffers.read(each) for each in sources] if is_pageable(sources) and not waits else None
    runtime.queues.add(queue, copying(runtime, targets, sources, given))
    if waits:
        runtime.queues.wait_on_host(queue)


@serves("hipMemcpy", stream=0, waits=True)
@serves("hipMemcpyWithStream", waits=True)
@serves("hipMemcpyAsync", waits=False)
@serves("hipMemcpyHtoD", "hipMemcpyDtoH", "hipMemcpyDtoD", direction=0, stream=0, waits=True)
@serves("hipMemcpyHtoDAsync", "hipMemcpyDtoHAsync", "hipMemcpyDtoDAsync", direction=0, waits=False)
def copy(runtime: Runtime, target: int, source: int, size: int, direction: Unsigned, stream: int, waits: bool) -> None:
    copy_rows(runtime, target, size, source, size, size, 1, direction, stream, waits)


@serves("hipMemcpyPeer", stream=0, waits=True)
@serves("hipMemcpyPeerAsync", waits=False)
def copy_to_peer(
    runtime: Runtime,
    target: int,
    target_device: Int,
    source: int,
    source_device: Int,
    size: int,
    stream: int,
    waits: bool,
) -> None:
    require(target_device == source_device == 0, ErrorCode.InvalidDevice)
    copy(runtime, target, source, size, Unsigned(0), stream, waits)


def filling(runtime: Runtime, targets: list[Span], value: int, itemsize: int) -> Task:
    require(not is_pageable(targets))
    pattern = np.array([value], np.uint32).view(np.uint8)[:itemsize]

    def task() -> None:
        _use(runtime, "a fill", [], targets)
        for each in targets:
            is_kept = runtime.buffers.keeps(each)
            runtime.buffers.write(each, np.tile(pattern, each.size // itemsize) if is_kept else None)
            runtime.copied(each, None)

    return task


@serves("hipMemset2D", stream=0, itemsize=1)
@serves("hipMemset2DAsync", itemsize=1)
def fill_rows(
    runtime: Runtime, target: int, pitch: int, value: Unsigned, width: int, height: int, stream: int, itemsize: int
) -> None:
    """The host waits for no fill of the device's memory, and for every other on the null stream."""
    targets, queue = rows(runtime, target, pitch, width, height), runtime.stream(stream)
    runtime.queues.add(queue, filling(runtime, targets, value, itemsize))
    if not stream and any(each.buffer and not each.buffer.is_on_device for each in targets):
        runtime.queues.wait_on_host(queue)


@serves("hipMemset", "hipMemsetD8", stream=0, itemsize=1)
@serves("hipMemsetD16", stream=0, itemsize=2)
@serves("hipMemsetD32", stream=0, itemsize=4)
@serves("hipMemsetAsync", "hipMemsetD8Async", itemsize=1)
@serves("hipMemsetD16Async", itemsize=2)
@serves("hipMemsetD32Async", itemsize=4)
def fill(runtime: Runtime, target: int, value: Unsigned, count: int, stream: int, itemsize: int) -> None:
    fill_rows(runtime, target, count * itemsize, value, count * itemsize, 1, stream, itemsize)
