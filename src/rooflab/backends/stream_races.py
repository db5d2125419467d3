"""Puts each emulated launch on its stream, and reports its races with other streams' work."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from rooflab.checks.footprint import Footprint
from rooflab.checks.rules import Fault
from rooflab.emulator.accesses import VERBS
from rooflab.frontends.streams import MemoryUse, Streams
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.sides import unseen
from rooflab.frontends.torch.streams import view_use
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.outputs import Outputs
from rooflab.isa.places import Place
from rooflab.launch import Launch

_COST = "the result depends on which stream gets there first"
_FIX = "make the later stream wait, with `wait_stream` or an event"


class _Argument(NamedTuple):
    """What a launch did to one of its tensors."""

    launch: Launch
    name: str
    kind: str
    place: Place


class StreamRaces:
    """`keep` takes the record of a launch that is found to race, perhaps long after it ran."""

    def __init__(self, memory: TensorMemory, keep: Callable[[Launch], None]) -> None:
        self.streams, self._memory, self._keep = Streams(self._report), memory, keep

    def queue(self, call: Call, binary: Any, launch: Launch, footprint: Footprint | None) -> None:
        """A launch from before there were several streams has no footprint. It is taken to fill all its outputs."""
        with unseen():
            tensors = [(name, tensor) for name, tensor in call.tensors() if tensor.numel()]
            if footprint is None:
                outputs, place = Outputs.of(binary, call.values), launch.machine_code.place
                written = [(name, tensor) for name, tensor in tensors if outputs.may_write(name)]
                self.streams.run(
                    [view_use(each, True, _Argument(launch, name, "write", place)) for name, each in written]
                )
                return
            storages = {self._memory.allocation(each.untyped_storage()): each.untyped_storage() for _, each in tensors}
        uses = []
        for (allocation, kind), (place, pointer, touched) in footprint.touched.items():
            if pointer and allocation in storages:
                name, storage = pointer.name, storages[allocation]
                uses.append((storage, MemoryUse(kind != "read", touched.view, _Argument(launch, name, kind, place))))
        self.streams.run(uses)

    def _report(self, later: MemoryUse, earlier: MemoryUse) -> None:
        """A race between two of torch's own operators is not about a kernel, and is left alone."""
        ours, other = (later, earlier) if isinstance(later.user, _Argument) else (earlier, later)
        if not isinstance(ours.user, _Argument):
            return
        launch, name, kind, place = ours.user
        if isinstance(other.user, _Argument):
            if kind == other.user.kind == "atomic":
                return
            who = f"{other.user.launch.kernel} {VERBS[other.user.kind]}"
        else:
            who = f"torch's {other.user} {'writes' if other.writes else 'reads'}"
        message = f"it {VERBS[kind]} `{name}`, which {who} on another stream, with no event or wait between them"
        self._keep(replace(launch, calls=0).with_fault(Fault("race", place, message, _COST, _FIX)))
