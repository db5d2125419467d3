"""Puts each emulated launch on its stream, and reports its races with other streams' work."""

from collections.abc import Callable
from typing import Any

from rooflab.checks.footprint import Footprint
from rooflab.frontends.streams import KernelUse, Streams, reporting_races, uses_of
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.sides import unseen
from rooflab.frontends.torch.streams import view_use
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.outputs import Outputs
from rooflab.launch import Launch


class StreamRaces:
    """`keep` takes the record of a launch that is found to race, perhaps long after it ran."""

    def __init__(self, memory: TensorMemory, keep: Callable[[Launch], None]) -> None:
        self.streams, self._memory = Streams(reporting_races(keep, "`wait_stream` or an event")), memory

    def queue(self, call: Call, binary: Any, launch: Launch, footprint: Footprint | None) -> None:
        """A launch from before there were several streams has no footprint. It is taken to fill all its outputs."""
        with unseen():
            tensors = [(name, tensor) for name, tensor in call.tensors() if tensor.numel()]
            if footprint is None:
                outputs, place = Outputs.of(binary, call.values), launch.machine_code.place
                written = [(name, tensor) for name, tensor in tensors if outputs.may_write(name)]
                self.streams.run(
                    [view_use(each, True, KernelUse(launch, name, "write", place)) for name, each in written]
                )
                return
            storages = {self._memory.allocation(each.untyped_storage()): each.untyped_storage() for _, each in tensors}
        self.streams.run([(storages[each], use) for each, use in uses_of(launch, footprint) if each in storages])
