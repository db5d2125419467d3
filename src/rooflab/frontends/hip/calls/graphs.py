"""Graphs, captured from streams or built node by node."""

from rooflab.frontends.hip.api import Dim3, ErrorCode, Unsigned, require, serves
from rooflab.frontends.hip.calls.kernels import kernel_task
from rooflab.frontends.hip.calls.memory import check_direction, copying, filling, is_pageable, rows
from rooflab.frontends.hip.calls.streams import calling
from rooflab.frontends.hip.launching import Shape
from rooflab.frontends.hip.queues import Node, Task, TaskGraph
from rooflab.frontends.hip.runtime import Runtime


class Executable:
    """A graph as it was when it was instantiated."""

    def __init__(self, graph: TaskGraph) -> None:
        self.graph = graph.in_order()


def _graph(runtime: Runtime, handle: int) -> TaskGraph:
    return runtime.find(handle, TaskGraph, ErrorCode.InvalidValue)


def _nodes(runtime: Runtime, address: int, count: int) -> list[Node]:
    require(address or not count)
    return [runtime.find(each, Node, ErrorCode.InvalidValue) for each in runtime.host.unpack(f"{count}Q", address)]


@serves("hipStreamBeginCapture")
def begin_capture(runtime: Runtime, handle: int) -> None:
    stream = runtime.stream(handle)
    require(stream is not runtime.queues.null, ErrorCode.StreamCaptureUnsupported)
    require(not stream.captured_in, ErrorCode.IllegalState)
    stream.captured_in = TaskGraph()


@serves("hipStreamEndCapture")
def end_capture(runtime: Runtime, stream: int, result: int) -> None:
    runtime.give(result, "Q", 0)
    runtime.give(result, "Q", runtime.handle_for(runtime.queues.end_capture(runtime.stream(stream))))


@serves("hipStreamIsCapturing", "hipStreamGetCaptureInfo")
def capture_status(runtime: Runtime, stream: int, result: int) -> None:
    graph = runtime.stream(stream).captured_in
    runtime.give(result, "i", 1 + graph.is_invalidated if graph else 0)


@serves("hipGraphCreate")
def create(runtime: Runtime, result: int, flags: Unsigned) -> None:
    require(not flags)
    runtime.give(result, "Q", runtime.handle_for(TaskGraph()))


@serves("hipGraphDestroy", kind=TaskGraph)
@serves("hipGraphExecDestroy", kind=Executable)
def destroy(runtime: Runtime, handle: int, kind: type) -> None:
    runtime.destroy(handle, kind, ErrorCode.InvalidValue)


@serves("hipGraphInstantiate", "hipGraphInstantiateWithFlags")
def instantiate(runtime: Runtime, result: int, graph: int) -> None:
    runtime.give(result, "Q", runtime.handle_for(Executable(_graph(runtime, graph))))


@serves("hipGraphExecUpdate")
def update(runtime: Runtime, executable: int, graph: int, _: int, result: int) -> None:
    runtime.find(executable, Executable, ErrorCode.InvalidValue).graph = _graph(runtime, graph).in_order()
    runtime.give(result, "i", 0)


@serves("hipGraphLaunch")
def launch(runtime: Runtime, executable: int, stream: int) -> None:
    runtime.queues.launch(runtime.find(executable, Executable, ErrorCode.InvalidValue).graph, runtime.stream(stream))


@serves("hipGraphGetNodes")
def get_nodes(runtime: Runtime, graph: int, result: int, count: int) -> None:
    require(count)
    nodes = _graph(runtime, graph).nodes[: runtime.host.word(count) if result else None]
    if result:
        runtime.give(result, f"{len(nodes)}Q", *map(runtime.handle_for, nodes))
    runtime.give(count, "Q", len(nodes))


@serves("hipGraphAddDependencies")
def add_dependencies(runtime: Runtime, graph: int, earlier: int, later: int, count: int) -> None:
    nodes = _graph(runtime, graph).nodes
    for first, second in zip(_nodes(runtime, earlier, count), _nodes(runtime, later, count), strict=True):
        require(first in nodes and second in nodes and first is not second and first not in second.after)
        second.after = [*second.after, first]


@serves("hipGraphAddEmptyNode", task=lambda: None, needs_host=False)
def add_node(runtime: Runtime, result: int, graph: int, after: int, count: int, task: Task, needs_host: bool) -> None:
    node, nodes = Node(task, _nodes(runtime, after, count), needs_host), _graph(runtime, graph).nodes
    require(all(each in nodes for each in node.after))
    runtime.give(result, "Q", runtime.handle_for(node))
    nodes.append(node)


@serves("hipGraphAddKernelNode")
def add_kernel(runtime: Runtime, result: int, graph: int, after: int, count: int, parameters: int) -> None:
    require(parameters)
    *block, extra, function, x, y, z, values, lds_bytes = runtime.host.unpack("3IQQ3IQI", parameters)
    task = kernel_task(runtime, function, Shape(Dim3(x, y, z), Dim3(*block), lds_bytes), values, extra)
    add_node(runtime, result, graph, after, count, task, False)


@serves("hipGraphAddMemcpyNode1D")
def add_copy(
    runtime: Runtime, result: int, graph: int, after: int, count: int, target: int, source: int, size: int,
    direction: Unsigned,
) -> None:  # fmt: skip
    check_direction(direction)
    targets, sources = (rows(runtime, each, size, size, 1) for each in (target, source))
    needs_host = is_pageable(targets) or is_pageable(sources)
    add_node(runtime, result, graph, after, count, copying(runtime, targets, sources), needs_host)


@serves("hipGraphAddMemsetNode")
def add_fill(runtime: Runtime, result: int, graph: int, after: int, count: int, parameters: int) -> None:
    require(parameters)
    target, itemsize, height, pitch, value, width = runtime.host.unpack("QIQQIQ", parameters)
    require(itemsize in (1, 2, 4) and height)
    targets = rows(runtime, target, pitch if height > 1 else width * itemsize, width * itemsize, height)
    add_node(runtime, result, graph, after, count, filling(runtime, targets, value, itemsize), False)


@serves("hipGraphAddHostNode")
def add_host_function(runtime: Runtime, result: int, graph: int, after: int, count: int, parameters: int) -> None:
    require(parameters)
    add_node(runtime, result, graph, after, count, calling(runtime, *runtime.host.unpack("QQ", parameters)), False)
