"""Code objects: those that a program registers as it starts, those that it loads, and their variables."""

from pathlib import Path

from rooflab.errors import RooflabError
from rooflab.frontends.hip.api import ErrorCode, HipError, Unsigned, require, serves
from rooflab.frontends.hip.buffers import Span
from rooflab.frontends.hip.calls.memory import copy
from rooflab.frontends.hip.modules import Module, Symbol
from rooflab.frontends.hip.runtime import Runtime
from rooflab.isa.bundles import ReadBytes, reader_of
from rooflab.verdict import Entry


def _module(runtime: Runtime, read: ReadBytes) -> Module:
    def lacks_code(why: str) -> None:
        runtime.tell_once(Entry("launch", "unchecked", why, f"build it with --offload-arch={runtime.gpu.arch}"))

    return Module(read, runtime.gpu.arch, runtime.buffers, lacks_code)


def _in_host(runtime: Runtime, start: int) -> ReadBytes:
    return lambda offset, size: runtime.host.read_some(start + offset, size)


@serves("__hipRegisterFatBinary")
def register_binary(runtime: Runtime, wrapper: int) -> int:
    """The wrapper has a magic number, a version, and the address of an offload bundle."""
    return runtime.handle_for(_module(runtime, _in_host(runtime, runtime.host.word(wrapper + 8))))


@serves("__hipRegisterFunction", "__hipRegisterVar")
def register_symbol(runtime: Runtime, module: int, on_host: int, _: int, name: int) -> None:
    runtime.symbols[on_host] = Symbol(runtime.find(module, Module), runtime.host.text(name))


@serves("__hipRegisterManagedVar")
def register_managed(runtime: Runtime, module: int, pointer: int, first_value: int, name: int, size: int) -> None:
    """The host reaches the variable through `pointer`."""
    buffer, symbol = (
        runtime.buffers.allocate(size, "managed"),
        Symbol(runtime.find(module, Module), runtime.host.text(name)),
    )
    runtime.buffers.write(Span(buffer, 0, size), runtime.buffers.read(Span(None, first_value, size)))
    runtime.give(pointer, "Q", buffer.address)
    symbol.module.managed[symbol.name], runtime.symbols[buffer.address] = buffer.address, symbol


@serves("__hipUnregisterFatBinary")
def unregister_binary(runtime: Runtime) -> None:
    """The program is ending, and its kernels may still print."""
    runtime.queues.run()


def _load(runtime: Runtime, result: int, read: ReadBytes) -> None:
    module = _module(runtime, read)
    try:
        len(module.code)
    except RooflabError:
        raise HipError(ErrorCode.InvalidImage) from None
    runtime.give(result, "Q", runtime.handle_for(module))


@serves("hipModuleLoadData", "hipModuleLoadDataEx")
def load_from_memory(runtime: Runtime, result: int, image: int) -> None:
    require(image)
    _load(runtime, result, _in_host(runtime, image))


@serves("hipModuleLoad")
def load_file(runtime: Runtime, result: int, name: int) -> None:
    require(name and (text := runtime.host.text(name)))
    require((path := Path(f"/proc/{runtime.host.pid}/cwd", text)).is_file(), ErrorCode.FileNotFound)
    _load(runtime, result, reader_of(path.read_bytes()))


@serves("hipModuleUnload")
def unload(runtime: Runtime, module: int) -> None:
    runtime.destroy(module, Module, ErrorCode.NotFound)


@serves("hipModuleGetFunction")
def module_function(runtime: Runtime, result: int, module: int, name: int) -> None:
    require(name)
    symbol = Symbol(runtime.find(module, Module), runtime.host.text(name))
    require(symbol.name in symbol.module.code, ErrorCode.NotFound)
    runtime.give(result, "Q", runtime.handle_for(symbol))


@serves("hipGetFuncBySymbol")
def registered_function(runtime: Runtime, result: int, function: int) -> None:
    require(function in runtime.symbols, ErrorCode.InvalidDeviceFunction)
    runtime.give(result, "Q", runtime.handle_for(runtime.symbols[function]))


@serves("hipModuleGetGlobal")
def module_variable(runtime: Runtime, address: int, size: int, module: int, name: int) -> None:
    require(name)
    found = runtime.find(module, Module).variable(runtime.host.text(name), ErrorCode.NotFound)
    for result, value in ((address, found.start), (size, len(found))):
        if result:
            runtime.give(result, "Q", value)


def _variable(runtime: Runtime, on_host: int) -> range:
    require(on_host in runtime.symbols, ErrorCode.InvalidSymbol)
    module, name = runtime.symbols[on_host]
    return module.variable(name)


@serves("hipGetSymbolAddress")
def symbol_address(runtime: Runtime, result: int, symbol: int) -> None:
    runtime.give(result, "Q", _variable(runtime, symbol).start)


@serves("hipGetSymbolSize")
def symbol_size(runtime: Runtime, result: int, symbol: int) -> None:
    runtime.give(result, "Q", len(_variable(runtime, symbol)))


def _within(runtime: Runtime, symbol: int, offset: int, size: int) -> int:
    require(offset + size <= len(variable := _variable(runtime, symbol)))
    return variable.start + offset


@serves("hipMemcpyToSymbol", stream=0, waits=True)
@serves("hipMemcpyToSymbolAsync", waits=False)
def copy_to_symbol(
    runtime: Runtime, symbol: int, source: int, size: int, offset: int, direction: Unsigned, stream: int, waits: bool
) -> None:
    copy(runtime, _within(runtime, symbol, offset, size), source, size, direction, stream, waits)


@serves("hipMemcpyFromSymbol", stream=0, waits=True)
@serves("hipMemcpyFromSymbolAsync", waits=False)
def copy_from_symbol(
    runtime: Runtime, target: int, symbol: int, size: int, offset: int, direction: Unsigned, stream: int, waits: bool
) -> None:
    copy(runtime, target, _within(runtime, symbol, offset, size), size, direction, stream, waits)
