"""A program's code objects, each with its variables in the card's memory."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rooflab.emulator.start import loaded_image
from rooflab.frontends.hip.api import ErrorCode, HipError, require
from rooflab.frontends.hip.buffers import Buffer, Buffers
from rooflab.isa.bundles import NoCodeForTarget, ReadBytes, unbundled
from rooflab.isa.code_object import CodeObject
from rooflab.isa.kernel import Kernel
from rooflab.profiles.labels import demangled


class Module:
    """It is read when it is first used, since a library registers hundreds. `on_no_code` learns why it cannot be.

    `managed` has the address of each `__managed__` variable, which the code reaches through a pointer of that name.
    """

    def __init__(self, read: ReadBytes, arch: str, buffers: Buffers, on_no_code: Callable[[str], None]) -> None:
        self._read, self._arch, self._buffers, self._on_no_code = read, arch, buffers, on_no_code
        self.managed: dict[str, int] = {}

    @functools.cached_property
    def code(self) -> CodeObject:
        try:
            return CodeObject(unbundled(self._read, self._arch), self._arch)
        except NoCodeForTarget as error:
            self._on_no_code(str(error))
            raise HipError(ErrorCode.NoBinaryForGpu) from None

    @functools.cached_property
    def image(self) -> Buffer:
        buffer = self._buffers.allocate(len(self.code.image), "image")
        buffer.allocation.data = data = loaded_image(self.code.image, self.code.relocations, buffer.address)
        for name, address in self.managed.items():
            if name in self.code.variables:
                data[self.code.variables[name].start :][:8] = np.array([address], np.uint64).view(np.uint8)
        return buffer

    @functools.cached_property
    def variables(self) -> dict[str, range]:
        """Their offsets in the image, by their names in the source."""
        return {demangled(name): offsets for name, offsets in self.code.variables.items()}

    def variable(self, name: str, missing: ErrorCode = ErrorCode.InvalidSymbol) -> range:
        """Its addresses."""
        name = f"{name}.managed" if name in self.managed else name
        require(name in self.code.variables, missing)
        offsets = self.code.variables[name]
        start = self.managed.get(name.removesuffix(".managed"), self.image.address + offsets.start)
        return range(start, start + len(offsets))


class Symbol(NamedTuple):
    """A kernel or a variable."""

    module: Module
    name: str

    @property
    def kernel(self) -> Kernel:
        require(self.name in self.module.code, ErrorCode.InvalidDeviceFunction)
        return self.module.code[self.name]
