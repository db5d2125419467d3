"""Streams, events and callbacks."""

from rooflab.frontends.hip.api import ErrorCode, Int, Unsigned, require, serves
from rooflab.frontends.hip.queues import HipStream, Marker, Task
from rooflab.frontends.hip.runtime import Runtime

_NON_BLOCKING, _DISABLE_TIMING = 1, 2
# Every time reads as this many milliseconds, as under Triton: emulation says nothing about speed.
_ELAPSED_MS = 1000.0


@serves("hipStreamCreate", flags=0, priority=0)
@serves("hipStreamCreateWithFlags", priority=0)
@serves("hipStreamCreateWithPriority")
def create_stream(runtime: Runtime, result: int, flags: Unsigned, priority: Int) -> None:
    require(result and flags <= _NON_BLOCKING)
    stream = runtime.queues.create(flags != _NON_BLOCKING, max(-1, min(1, priority)))
    runtime.give(result, "Q", runtime.handle_for(stream))


@serves("hipStreamDestroy")
def destroy_stream(runtime: Runtime, handle: int) -> None:
    """HIP waits for its work."""
    require(handle, ErrorCode.InvalidHandle)
    stream = runtime.destroy(handle, HipStream, ErrorCode.ContextIsDestroyed)
    stream.captured_in = None
    runtime.queues.wait_on_host(stream)
    runtime.queues.all.remove(stream)


@serves("hipStreamGetFlags")
def stream_flags(runtime: Runtime, stream: int, result: int) -> None:
    runtime.give(result, "I", not runtime.stream(stream).is_blocking)


@serves("hipStreamGetPriority")
def stream_priority(runtime: Runtime, stream: int, result: int) -> None:
    runtime.give(result, "i", runtime.stream(stream).priority)


@serves("hipDeviceGetStreamPriorityRange")
def priority_range(runtime: Runtime, least: int, greatest: int) -> None:
    for result, value in ((least, 1), (greatest, -1)):
        if result:
            runtime.give(result, "i", value)


@serves("hipStreamSynchronize", "hipStreamQuery")
def synchronize_stream(runtime: Runtime, stream: int) -> None:
    runtime.queues.wait_on_host(runtime.stream(stream))


@serves("hipEventCreate", flags=0)
@serves("hipEventCreateWithFlags")
def create_event(runtime: Runtime, result: int, flags: Unsigned) -> None:
    runtime.give(result, "Q", runtime.handle_for(Marker(not flags & _DISABLE_TIMING)))


@serves("hipEventDestroy")
def destroy_event(runtime: Runtime, event: int) -> None:
    runtime.destroy(event, Marker)


@serves("hipEventRecord", "hipEventRecordWithFlags")
def record(runtime: Runtime, event: int, stream: int) -> None:
    runtime.queues.record(runtime.find(event, Marker), runtime.stream(stream))


@serves("hipStreamWaitEvent")
def wait_for_event(runtime: Runtime, stream: int, event: int) -> None:
    runtime.queues.wait_for(runtime.stream(stream), runtime.find(event, Marker))


@serves("hipEventSynchronize", "hipEventQuery")
def synchronize_event(runtime: Runtime, event: int) -> None:
    runtime.queues.wait_on_host_for([runtime.find(event, Marker).latest])


@serves("hipEventElapsedTime")
def elapsed_time(runtime: Runtime, result: int, start: int, stop: int) -> None:
    require(result)
    for event in (runtime.find(start, Marker), runtime.find(stop, Marker)):
        require(event.is_recorded and event.is_timed, ErrorCode.InvalidHandle)
        require(not runtime.queues.is_waiting(event), ErrorCode.NotReady)
    runtime.give(result, "f", _ELAPSED_MS * (start != stop))


def calling(runtime: Runtime, function: int, *arguments: int) -> Task:
    require(function)
    runtime.host.start_calling()
    return lambda: runtime.host.call(function, *arguments)


@serves("hipLaunchHostFunc")
def launch_host_function(runtime: Runtime, stream: int, function: int, data: int) -> None:
    runtime.queues.add(runtime.stream(stream), calling(runtime, function, data))


@serves("hipStreamAddCallback")
def add_callback(runtime: Runtime, stream: int, function: int, data: int, flags: Unsigned) -> None:
    require(not flags)
    runtime.queues.add(runtime.stream(stream), calling(runtime, function, stream, 0, data))
