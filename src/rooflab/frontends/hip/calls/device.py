"""The device, its properties, and the last error."""

from rooflab.frontends.hip.api import ErrorCode, Int, require, serves
from rooflab.frontends.hip.properties import value_of
from rooflab.frontends.hip.runtime import Runtime

_HIP_VERSION = 7_01_00000


@serves(
    "hipInit", "hipSetDeviceFlags", "hipDeviceSetCacheConfig", "hipDeviceSetSharedMemConfig", "hipFuncSetAttribute",
    "hipFuncSetCacheConfig", "hipFuncSetSharedMemConfig", "hipMemAdvise", "hipMemPrefetchAsync", "hipProfilerStop",
    "hipProfilerStart", "hipStreamAttachMemAsync", "hipGraphUpload",
    "hipThreadExchangeStreamCaptureMode",
)  # fmt: skip
def take_hint(runtime: Runtime) -> None:
    """These change only how fast a card is."""


@serves("hipDeviceGetLimit")
def get_limit(runtime: Runtime, result: int, limit: Int) -> None:
    require(limit in runtime.limits, ErrorCode.UnsupportedLimit)
    runtime.give(result, "Q", runtime.limits[limit])


@serves("hipDeviceSetLimit")
def set_limit(runtime: Runtime, limit: Int, value: int) -> None:
    require(limit in runtime.limits, ErrorCode.UnsupportedLimit)
    runtime.limits[limit] = value


@serves("hipSetDevice")
def check_device(runtime: Runtime, device: Int) -> None:
    require(device == 0, ErrorCode.InvalidDevice)


@serves("check_query")
def check_query(runtime: Runtime, result: int, device: Int) -> None:
    require(result)
    check_device(runtime, device)


@serves("hipGetDeviceCount", value=1)
@serves("hipGetDevice", "hipGetDeviceFlags", "hipDeviceGetCacheConfig", value=0)
@serves("hipRuntimeGetVersion", "hipDriverGetVersion", value=_HIP_VERSION)
def give_number(runtime: Runtime, result: int, value: int) -> None:
    runtime.give(result, "i", value)


@serves("hipDeviceGet", "hipDeviceCanAccessPeer")
def give_zero(runtime: Runtime, result: int, device: Int) -> None:
    check_device(runtime, device)
    runtime.give(result, "i", 0)


@serves("property")
def device_property(runtime: Runtime, name: int) -> int:
    return value_of(runtime.host.text(name), runtime.gpu)


@serves("attribute")
def attribute(runtime: Runtime, result: int, name: int, device: Int) -> None:
    check_query(runtime, result, device)
    require(text := runtime.host.text(name))
    runtime.give(result, "i", min(value_of(text, runtime.gpu), 2**31 - 1))


def _give_text(runtime: Runtime, result: int, size: int, text: str) -> None:
    require(size > 0)
    runtime.give(result, f"{min(size - 1, len(text.encode()))}sx", text.encode())


@serves("hipDeviceGetName")
def device_name(runtime: Runtime, result: int, size: Int, device: Int) -> None:
    check_device(runtime, device)
    _give_text(runtime, result, size, runtime.gpu.name)


@serves("hipDeviceGetPCIBusId")
def bus_id(runtime: Runtime, result: int, size: Int, device: Int) -> None:
    check_device(runtime, device)
    _give_text(runtime, result, size, "0000:00:00.0")


@serves("target_name")
def target_name(runtime: Runtime, result: int) -> None:
    _give_text(runtime, result, 256, runtime.gpu.arch + ":sramecc+:xnack-" * runtime.gpu.architecture.is_cdna)


@serves("hipDeviceTotalMem")
def total_memory(runtime: Runtime, result: int, device: Int) -> None:
    check_device(runtime, device)
    runtime.give(result, "Q", runtime.buffers.capacity)


@serves("hipMemGetInfo")
def memory_info(runtime: Runtime, free: int, total: int) -> None:
    for result, value in ((free, runtime.buffers.capacity - runtime.buffers.used), (total, runtime.buffers.capacity)):
        if result:
            runtime.give(result, "Q", value)


@serves("hipDeviceSynchronize", "hipDeviceReset", "hipCtxSynchronize")
def synchronize(runtime: Runtime) -> None:
    runtime.queues.wait_on_host()


@serves("hipGetLastError", "hipExtGetLastError", clears=True)
@serves("hipPeekAtLastError", clears=False)
def last_error(runtime: Runtime, clears: bool) -> int:
    """As from HIP 7 on, a call that succeeds does not clear it."""
    error = runtime.thread.last_error
    runtime.thread.last_error *= not clears
    return error
