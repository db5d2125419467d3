"""Flat instructions. Each lane's address reaches global memory, LDS or scratch, by its upper word."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.instructions import lds
from rooflab.emulator.instructions.addressing import Addresses
from rooflab.emulator.instructions.atomics import Atomic
from rooflab.emulator.instructions.operands import APERTURES
from rooflab.emulator.instructions.payload import Payload
from rooflab.emulator.instructions.scratch import scratch_access
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS
from rooflab.emulator.stops import Unsupported

_SHARED, _PRIVATE = APERTURES["src_shared_base"] >> 32, APERTURES["src_private_base"] >> 32


class GenericAccess(NamedTuple):
    """`payload` is what it loads or stores. For an atomic it is the result, and `operands` are the inputs."""

    instruction: int
    kind: str
    addresses: Addresses
    address_keys: list[int]
    payload: Payload
    atomic: Atomic | None = None
    operands: tuple[Payload, ...] = ()

    def around(self, in_memory: Callable[[Waves], None]) -> Callable[[Waves], None]:
        """The whole instruction, from what it does in the lanes that reach global memory."""

        def run(waves: Waves) -> None:
            active = waves.active
            if waves.machine.dry and waves.unknown(self.address_keys, active):
                if self.kind != "read":
                    waves.batch.lds.forget()
                in_memory(waves)
                return
            upper = self.addresses(waves)[0] >> 32
            shared, private = upper == _SHARED, upper == _PRIVATE
            for lanes, action in [(shared, self._in_lds), (private, self._in_scratch), (~shared & ~private, in_memory)]:
                waves.active = active if lanes.all() else waves.by_lane(lanes if active is None else lanes & active)
                if waves.active is None or waves.active.any():
                    action(waves)
            waves.active = active

        return run

    def _offsets(self, waves: Waves) -> tuple[np.ndarray, np.ndarray | None]:
        offsets = self.addresses(waves)[0] & ALL_BITS
        return offsets if waves.active is None else offsets * waves.active, waves.active

    def _in_lds(self, waves: Waves) -> None:
        offsets, active = self._offsets(waves)
        access = Access(self.instruction, self.kind, None, waves.by_lane(offsets), active, self.payload.size)
        if self.atomic:
            operands = [each.take(waves) for each in self.operands]
            found = lds.update(waves, access._replace(coherent=bool(self.payload.keys)), self.atomic, operands)
            if self.payload.keys:
                self.payload.give(waves, found)
        elif self.kind == "read":
            self.payload.give(waves, *waves.batch.lds.read(waves.groups, lds.announce(waves, access)))
        else:
            data = None if waves.machine.dry and self.payload.is_unknown(waves) else self.payload.take(waves)
            waves.batch.lds.write(waves.groups, lds.announce(waves, access._replace(data=data)))

    def _in_scratch(self, waves: Waves) -> None:
        if self.atomic:
            raise Unsupported("it is an atomic on scratch")
        scratch_access(self.instruction, self.kind, self._offsets, self.address_keys, self.payload)(waves)
