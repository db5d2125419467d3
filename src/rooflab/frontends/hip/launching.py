"""From a HIP launch to its record: the way into `examine`."""

import contextlib
import functools
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rooflab.checks.figures import figures_of, residency
from rooflab.checks.footprint import Footprint
from rooflab.checks.rules import Fault
from rooflab.emulator.accesses import Access
from rooflab.emulator.dispatch import GRID_SYNC, Dispatch, Pointer
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import Allocation
from rooflab.examine import Result, examine
from rooflab.frontends.hip.api import Dim3, ErrorCode, HipError, Lacking
from rooflab.frontends.hip.front_end import Declared, HipFrontEnd, signature_of
from rooflab.frontends.hip.modules import Symbol
from rooflab.frontends.hip.queues import Task
from rooflab.frontends.hip.runtime import Ended, Runtime
from rooflab.frontends.stand_in import Progress, Withdrawn
from rooflab.frontends.streams import uses_of
from rooflab.hardware import Gpu
from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import Target
from rooflab.isa.kernel import Kernel
from rooflab.launch import Launch, Request
from rooflab.verdict import Entry

_ERRORS = {"lds-overflow": ErrorCode.InvalidValue}
_SCALARS = {"float": "f", "double": "d"}
# ROCm's `mg_info`, through which the blocks of a cooperative launch wait for each other: the number of grids, the
# threads of all of them, two counters, and the number of blocks.
_GRID_INFO = struct.Struct("12xI8xQ8xI4x")


class Shape(NamedTuple):
    """Of a launch. All the blocks of a `cooperative` one are on the card at once."""

    grid: Dim3
    block: Dim3
    lds_bytes: int
    cooperative: bool = False


class _Stores(Observer):
    """The allocations that a dry run writes."""

    def __init__(self) -> None:
        self.allocations: set[Allocation] = set()

    def access(self, waves: Waves, access: Access) -> None:
        if access.kind != "read" and access.allocation:
            self.allocations.add(access.allocation)


def blocks_on_a_unit(kernel: Kernel, threads: int, lds_bytes: int) -> int:
    waves = -(-threads // kernel.architecture.wave_size)
    if threads > most_threads(kernel):
        return 0
    held = residency(kernel, figures_of(kernel, waves, lds_bytes, None), waves, None)
    return held.workgroups if held else 0


def most_threads(kernel: Kernel) -> int:
    return kernel.metadata.get("max_flat_workgroup_size", MAX_THREADS)


@functools.lru_cache(maxsize=256)
def _text_of(kernel: Kernel) -> dict[str, Any]:
    lines = {place: kernel.source(place) for place in {each.place for each in kernel.instructions}}
    return {"assembly": "\n".join(each.text for each in kernel.instructions), "source_lines": lines}


def _shown(axes: tuple[int, ...]) -> tuple[int, ...]:
    return _shown(axes[:-1]) if len(axes) > 1 and axes[-1] == 1 else tuple(axes)


def record_of(result: Result, compiler: str, dispatch: Dispatch, arguments: dict[str, Any]) -> Launch:
    kernel, config = result.machine_code, {"block": "x".join(map(str, _shown(dispatch.block)))}
    request = Request(
        signature_of(kernel)[0], *kernel.place, config, _shown(dispatch.grid), None, arguments, compiler=compiler
    )
    return Launch(**vars(result), request=request, **_text_of(kernel))


def read_only(kernel: Kernel, dispatch: Dispatch, gpu: Gpu) -> Result:
    return examine(kernel, dispatch, gpu, front_end=HipFrontEnd(kernel.architecture.wave_size))


def _pointers(runtime: Runtime, declared: list[Declared], packed: bytearray) -> Iterator[tuple[Pointer, bool]]:
    """Each pointer to a buffer among the arguments, in a struct too, and whether it is `const`.

    One to registered memory is changed to the address that kernels use.
    """
    for each in declared:
        offset, size = each.parameter.offset, each.parameter.size
        for at in range(offset + -offset % 8, min(offset + size, len(packed)) - 7, 8):
            address = runtime.buffers.on_device(struct.unpack_from("Q", packed, at)[0])
            if runtime.buffers.at(address):
                struct.pack_into("Q", packed, at, address)
                name = each.name if size == 8 else f"{each.name}, its pointer at byte {at - offset}"
                yield (
                    runtime.buffers.with_view(Pointer(name, address, each.itemsize, argument_offset=at)),
                    each.is_const,
                )


def _described(runtime: Runtime, each: Declared, packed: bytearray) -> Any:
    value = bytes(packed[each.parameter.offset :][: each.parameter.size])
    if each.type in _SCALARS:
        return float(f"{struct.unpack(_SCALARS[each.type], value)[0]:.7g}")
    number = int.from_bytes(value, "little", signed="unsigned" not in each.type)
    if each.parameter.kind == "global_buffer":
        buffer = runtime.buffers.at(number)
        return f"{buffer.allocation.nbytes:,} B" if buffer else "null" if not number else "not on the device"
    return number if len(value) <= 8 else f"({len(value)} bytes)"


def _refusal(kernel: Kernel, shape: Shape, gpu: Gpu) -> tuple[ErrorCode, str, str] | None:
    """HIP's own objections, with what is wrong and its fix. `examine` has those that every runtime shares."""
    blocks, threads = math.prod(shape.grid), math.prod(shape.block)
    if not blocks or not threads:
        what = f"the grid {tuple(shape.grid)} or the block {tuple(shape.block)} is empty"
        return ErrorCode.InvalidConfiguration, what, "round the grid up, and skip the launch where there is no work"
    if most_threads(kernel) < threads <= MAX_THREADS:
        what = f"the block has {threads} threads, and the kernel was compiled for at most {most_threads(kernel)}"
        return ErrorCode.LaunchFailure, what, "raise its `__launch_bounds__`, or use a smaller block"
    if shape.cooperative and threads <= MAX_THREADS:
        room = Target.of(gpu).multiprocessors * blocks_on_a_unit(kernel, threads, shape.lds_bytes)
        if blocks > room:
            what = f"a cooperative launch has {blocks:,} blocks, and the card holds {room:,}"
            return (
                ErrorCode.CooperativeLaunchTooLarge,
                what,
                "size the grid by `hipOccupancyMaxActiveBlocksPerMultiprocessor`",
            )
    return None


def prepared(runtime: Runtime, symbol: Symbol, shape: Shape, arguments: bytes) -> Task:
    """The launch as work for a stream. One that HIP refuses is reported, and raises HIP's error."""
    kernel, packed, session = symbol.kernel, bytearray(arguments), runtime.session
    name, declared = signature_of(kernel)
    pointers = dict(_pointers(runtime, declared, packed))
    described = {each.name: _described(runtime, each, packed) for each in declared}
    dispatch = Dispatch(shape.grid, shape.block, shape.lds_bytes, bytes(packed), list(pointers))
    runtime.launched.add(symbol)
    if runtime.has_guessed:
        runtime.launched_after_a_guess.add(symbol)
    if refusal := _refusal(kernel, shape, runtime.gpu):
        code, what, fix = refusal
        fault = Fault("launch-refused", None, f"hipError{code.name}: {what}", "the kernel does not run", fix)
        runtime.tell(record_of(Result(kernel, runtime.gpu.id), session.compiler, dispatch, described).with_fault(fault))
        raise HipError(code)
    if (read := read_only(kernel, dispatch, runtime.gpu)).errors:
        runtime.tell(record_of(read, session.compiler, dispatch, described))
        raise HipError(_ERRORS.get(read.errors[0].rule, ErrorCode.InvalidConfiguration))
    if any(each.kind == "hidden_heap_v1" for each in kernel.parameters) and symbol.module.code.has_function(
        "__ockl_dm_"
    ):
        raise Lacking(f"ROCm's own `malloc`, in the kernel {name} that rooflab's hipcc did not build,")
    dispatch = replace(dispatch, image=symbol.module.image.address, variables=symbol.module.variables)

    def run() -> None:
        with _hidden_arguments(runtime, shape) as hidden:
            launch = _run(runtime, kernel, replace(dispatch, hidden=hidden), described, pointers)
        if any(each.rule in ("deadlock", "device-assert") for each in launch.errors):
            raise Ended
        if not launch.observed.counters and not session.mode.dry:
            runtime.has_served_all = False
            raise HipError(ErrorCode.LaunchFailure)

    return run


@contextlib.contextmanager
def _hidden_arguments(runtime: Runtime, shape: Shape) -> Iterator[dict[str, int]]:
    if not shape.cooperative:
        yield {}
        return
    blocks, memory = math.prod(shape.grid), runtime.buffers.memory
    data = bytearray(_GRID_INFO.pack(1, blocks * math.prod(shape.block), blocks))
    allocation = memory.allocate(len(data), np.frombuffer(data, np.uint8))
    yield {GRID_SYNC: allocation.address}
    memory.free(allocation)


def _run(
    runtime: Runtime, kernel: Kernel, dispatch: Dispatch, described: dict[str, Any], is_const: dict[Pointer, bool]
) -> Launch:
    runtime.launches += 1
    session, name, buffers = runtime.session, signature_of(kernel)[0], runtime.buffers
    runtime.tell(running := Entry("launch", "unchecked", f"{name} was still running"))

    def show(blocks: int, total: int) -> None:
        runtime.tell(
            Progress(f"{runtime.gpu.id}: launch {runtime.launches}; {name}, {blocks:,} of {total:,} blocks done")
        )

    stores, footprint = _Stores(), Footprint()
    observers: list[Observer] = [stores] if session.mode.dry else [footprint] * runtime.streams.are_several
    observers += session.witness.observers(runtime.launches)
    mode = replace(session.mode, progress=show, seed=runtime.launches, observers=observers)
    layout = None if mode.dry else session.shared_variables.layout_of(kernel)
    front_end = HipFrontEnd(kernel.architecture.wave_size, layout)
    with buffers.registered_on_device():
        result = examine(kernel, dispatch, runtime.gpu, buffers.memory, front_end, mode)
    # Nearly every plain kernel loads 32 bits in a thread, and only a dry run can tell whether that costs time.
    result = result if session.mode.dry else result.without(["narrow-loads"])
    runtime.tell(launch := record_of(result, session.compiler, dispatch, described))
    runtime.tell(Withdrawn(running.key))
    if launch.census:
        runtime.tell(launch.census)
    session.witness.launched(launch, buffers.on_host)
    runtime.marks.launched(launch, buffers.on_host)
    if session.mode.dry:
        writable = [buffers.at(each.address) for each in dispatch.pointers if not is_const[each]]
        runtime.shares_results |= any(each and not each.is_on_device for each in writable)
        runtime.has_guessed |= runtime.shares_results
        for allocation in stores.allocations | {each.allocation for each in writable if each}:
            allocation.data = None
    runtime.streams.run(list(uses_of(launch, footprint)))
    return launch
