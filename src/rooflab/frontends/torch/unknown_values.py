"""In a dry run, a C++ kernel may write any tensor that it is given."""

import numpy as np

from rooflab.emulator.code import Block
from rooflab.emulator.machine import Observer, Waves
from rooflab.frontends.hip.buffers import Buffer
from rooflab.frontends.hip.runtime import Witness
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.known import KnownValues
from rooflab.launch import Launch


class Forgetting(Witness, Observer):
    """After each launch, the values of its tensors are no longer known."""

    def __init__(self, memory: TensorMemory, known: KnownValues) -> None:
        self._memory, self._known, self._addresses = memory, known, list[int]()

    def observers(self, number: int) -> list[Observer]:
        return [self]

    def block(self, waves: Waves, block: Block) -> None:
        self._addresses = self._addresses or [each.address for each in waves.machine.dispatch.pointers]

    def launched(self, launch: Launch, on_host: list[Buffer]) -> None:
        for tensor in self._memory.tensors_at(np.array(self._addresses, np.int64)):
            self._known.forget(tensor)
        self._addresses = []
