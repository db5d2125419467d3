"""Launching kernels, and asking about their resources."""

from rooflab.frontends.hip.api import Dim3, ErrorCode, Int, Lacking, Unsigned, require, serves
from rooflab.frontends.hip.calls.streams import record
from rooflab.frontends.hip.front_end import signature_of
from rooflab.frontends.hip.launching import Shape, blocks_on_a_unit, most_threads, prepared
from rooflab.frontends.hip.modules import Symbol
from rooflab.frontends.hip.queues import Task
from rooflab.frontends.hip.runtime import Runtime
from rooflab.hardware.target import Target

# `extra` is this, the arguments' address, the next, and the address of their size.
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2


def function_at(runtime: Runtime, function: int) -> Symbol:
    """A kernel, by its stub on the host or by a module's handle."""
    return runtime.symbols.get(function) or runtime.find(function, Symbol, ErrorCode.InvalidDeviceFunction)


def kernel_task(runtime: Runtime, function: int, shape: Shape, values: int, extra: int = 0) -> Task:
    """The arguments are read now: from an array of pointers to their `values`, or packed, by way of `extra`."""
    symbol, host = function_at(runtime, function), runtime.host
    parameters = [each.parameter for each in signature_of(symbol.kernel)[1]]
    require(not (values and extra) and (values or extra or not parameters))
    if extra:
        first, address, second, size = host.unpack("4Q", extra)
        require((first, second) == (_BUFFER_POINTER, _BUFFER_SIZE))
        declared = symbol.kernel.metadata.get("kernarg_segment_size", 0)
        return prepared(runtime, symbol, shape, host.read(address, min(declared, host.word(size) % 2**32)))
    packed = bytearray(max((each.offset + each.size for each in parameters), default=0))
    for each, address in zip(parameters, host.unpack(f"{len(parameters)}Q", values), strict=True):
        packed[each.offset : each.offset + each.size] = host.read(address, each.size)
    return prepared(runtime, symbol, shape, bytes(packed))


def _launch(
    runtime: Runtime,
    function: int,
    shape: Shape,
    stream: int,
    values: int,
    extra: int = 0,
    start: int = 0,
    stop: int = 0,
) -> None:
    queue, task = runtime.stream(stream), kernel_task(runtime, function, shape, values, extra)
    if start:
        record(runtime, start, stream)
    runtime.queues.add(queue, task)
    if stop:
        record(runtime, stop, stream)


@serves("__hipPushCallConfiguration")
def push_configuration(runtime: Runtime, grid: Dim3, block: Dim3, lds_bytes: int, stream: int) -> None:
    runtime.thread.configurations.append((grid, block, lds_bytes, stream))


@serves("__hipPopCallConfiguration")
def pop_configuration(runtime: Runtime, grid: int, block: int, lds_bytes: int, stream: int) -> None:
    require(runtime.thread.configurations, ErrorCode.InvalidConfiguration)
    pushed = runtime.thread.configurations.pop()
    runtime.give(grid, "3I", *pushed[0])
    runtime.give(block, "3I", *pushed[1])
    runtime.give(lds_bytes, "Q", pushed[2])
    runtime.give(stream, "Q", pushed[3])


@serves("hipLaunchKernel", start=0, stop=0, cooperative=False)
@serves("hipLaunchCooperativeKernel", start=0, stop=0, cooperative=True)
@serves("hipExtLaunchKernel", cooperative=False)
def launch(
    runtime: Runtime, function: int, grid: Dim3, block: Dim3, values: int, lds_bytes: Unsigned, stream: int, start: int,
    stop: int, cooperative: bool,
) -> None:  # fmt: skip
    _launch(runtime, function, Shape(grid, block, lds_bytes, cooperative), stream, values, 0, start, stop)


@serves("hipModuleLaunchKernel", cooperative=False)
@serves("hipModuleLaunchCooperativeKernel", extra=0, cooperative=True)
def launch_from_module(
    runtime: Runtime, function: int, x: Unsigned, y: Unsigned, z: Unsigned, width: Unsigned, height: Unsigned,
    depth: Unsigned, lds_bytes: Unsigned, stream: int, values: int, extra: int, cooperative: bool,
) -> None:  # fmt: skip
    _launch(
        runtime,
        function,
        Shape(Dim3(x, y, z), Dim3(width, height, depth), lds_bytes, cooperative),
        stream,
        values,
        extra,
    )


@serves("hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel")
def launch_threads(
    runtime: Runtime, function: int, x: Unsigned, y: Unsigned, z: Unsigned, width: Unsigned, height: Unsigned,
    depth: Unsigned, lds_bytes: Unsigned, stream: int, values: int, extra: int, start: int, stop: int,
) -> None:  # fmt: skip
    """Its grid counts threads, not blocks."""
    block = Dim3(width, height, depth)
    require(all(block), ErrorCode.InvalidConfiguration)
    counts, rests = zip(*(divmod(threads, size) for threads, size in zip((x, y, z), block, strict=True)), strict=True)
    if any(rests):
        raise Lacking("a grid whose last block is partial")
    _launch(runtime, function, Shape(Dim3(*counts), block, lds_bytes), stream, values, extra, start, stop)


@serves(
    "hipOccupancyMaxActiveBlocksPerMultiprocessor", "hipOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", "hipModuleOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
)  # fmt: skip
def active_blocks(runtime: Runtime, result: int, function: int, threads: Int, lds_bytes: int) -> None:
    require(threads > 0)
    runtime.give(result, "i", blocks_on_a_unit(function_at(runtime, function).kernel, threads, lds_bytes))


@serves(
    "hipOccupancyMaxPotentialBlockSize", "hipModuleOccupancyMaxPotentialBlockSize",
    "hipModuleOccupancyMaxPotentialBlockSizeWithFlags",
)  # fmt: skip
def best_block(runtime: Runtime, grid: int, block: int, function: int, lds_bytes: int, limit: Int) -> None:
    """The largest block that keeps the most threads on the card."""
    kernel = function_at(runtime, function).kernel
    most, lanes = min(most_threads(kernel), limit if limit > 0 else 2**31), kernel.architecture.wave_size
    blocks = {threads: blocks_on_a_unit(kernel, threads, lds_bytes) for threads in (*range(lanes, most, lanes), most)}
    best = max(blocks, key=lambda threads: (threads * blocks[threads], threads))
    runtime.give(grid, "i", blocks[best] * Target.of(runtime.gpu).multiprocessors)
    runtime.give(block, "i", best)


def _attributes(runtime: Runtime, function: int) -> list[int]:
    """In the order of hipFunction_attribute."""
    kernel = function_at(runtime, function).kernel
    lds, scratch = kernel.static_lds_bytes, kernel.metadata.get("private_segment_fixed_size", 0)
    registers, dynamic = kernel.metadata.get("vgpr_count", 0), kernel.architecture.lds_bytes - lds
    return [most_threads(kernel), lds, 0, scratch, registers, 0, 0, 0, dynamic, 0]


@serves("hipFuncGetAttribute")
def function_attribute(runtime: Runtime, result: int, which: Unsigned, function: int) -> None:
    require(which < len(attributes := _attributes(runtime, function)))
    runtime.give(result, "i", attributes[which])


@serves("hipFuncGetAttributes")
def function_attributes(runtime: Runtime, result: int, function: int) -> None:
    threads, lds, _, scratch, registers, *_, dynamic, _ = _attributes(runtime, function)
    runtime.give(result, "iiQQiiiiiQ", 0, 0, 0, scratch, dynamic, threads, registers, 0, 0, lds)
