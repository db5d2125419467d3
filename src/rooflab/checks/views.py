"""Finds accesses that stay in an allocation, but leave the view that their address was computed from.

A write then destroys a neighbour, or the gap between the view's rows, and is an error. A read is a warning.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rooflab.checks.reporter import Reporter
from rooflab.emulator.accesses import VERBS, Access
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.dispatch import Pointer
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import ARGUMENTS, Allocation
from rooflab.emulator.start import PACKET_BYTES, preloaded_arguments

_DESTROYS = "it overwrites other data in the {} that the view was taken from"


@functools.lru_cache(maxsize=256)
def _runs(itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[list[tuple[int, int]], int]:
    """A view as runs of consecutive bytes: the count and stride of each outer axis, largest first, and a run's bytes.

    Axes that overlap or interleave are taken as one run, gaps included.
    """
    axes, run = list[tuple[int, int]](), itemsize
    extent = run
    for stride, count in sorted((stride * itemsize, count) for stride, count in zip(strides, shape, strict=True)):
        if count > 1 and stride:
            is_apart = stride > extent or (stride == extent and bool(axes))
            extent += (count - 1) * stride
            axes, run = ([(count, stride), *axes], run) if is_apart else ([], extent)
    return axes, run


def _holds(pointer: Pointer, addresses: np.ndarray, size: int) -> np.ndarray:
    assert pointer.shape is not None
    axes, run = _runs(pointer.itemsize, pointer.shape, pointer.strides)
    rest = addresses - pointer.address
    inside = rest >= 0
    for count, stride in axes:
        rest = rest - np.minimum(rest // stride, count - 1) * stride
    return inside & (rest + size <= run)


def _covers(pointer: Pointer, allocation: Allocation) -> bool:
    return pointer.shape is None or _runs(pointer.itemsize, pointer.shape, pointer.strides) == ([], allocation.nbytes)


class Views(Observer):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._machine = reporter, reporter.machine
        pointers: dict[Allocation, list[Pointer]] = defaultdict(list)
        for pointer, allocation in self._machine.pointers:
            if allocation:
                pointers[allocation].append(pointer)
        self._pointers = {at: each for at, each in pointers.items() if not all(_covers(one, at) for one in each)}
        # By instruction: where a scalar load reads the arguments.
        self._argument_loads: dict[int, int] = self._machine.code.memo.setdefault("argument loads", {})

    def access(self, waves: Waves, access: Access) -> None:
        if not self._pointers or not (allocation := access.allocation) or access.offsets is None:
            return
        if allocation.address == ARGUMENTS and access.scalar:
            self._argument_loads[access.instruction] = access.offsets.item(0) - PACKET_BYTES
        if allocation not in self._pointers:
            return
        pointers = self._pointers[allocation]
        if len({(each.address, each.shape, each.strides) for each in pointers}) > 1:
            origins = self._origins(access.instruction)
            pointers = [each for each in pointers if each.argument_offset in origins] or pointers
        if not any(_covers(each, allocation) for each in pointers):
            self._check(waves, access, allocation, pointers)

    partly_known = access

    def _check(self, waves: Waves, access: Access, allocation: Allocation, pointers: Sequence[Pointer]) -> None:
        assert access.offsets is not None
        addresses, size = access.offsets + allocation.address, access.size - access.slack
        # A widened access needs only one of its bytes in the view. So does an atomic on the dword around an element.
        starts = range(access.slack + 1) if access.slack <= 3 else (0,)
        wrong = ~functools.reduce(
            np.logical_or, (_holds(each, addresses + n, size) for each in pointers for n in starts)
        )
        if not (
            first := self._reporter.first_lane(
                waves, addresses, wrong if access.active is None else wrong & access.active
            )
        ):
            return
        address, who = first
        pointer = min(pointers, key=lambda each: (each.address > address, abs(address - each.address)))
        # A wide access may start inside the view.
        elements = np.arange(address, address + max(size, pointer.itemsize), pointer.itemsize)
        element = int(elements[_holds(pointer, elements, 1).argmin()] - pointer.address) // pointer.itemsize
        assert pointer.span is not None
        count = pointer.span // pointer.itemsize
        extent = "which is in a gap of that view" if 0 <= element < count else f"a view that spans {count:,}"
        message = f"{who} {VERBS[access.kind]} element {element:,} of `{pointer.name}`, {extent}"
        if access.kind == "read":
            self._reporter.fault("outside-view", access.instruction, message)
        else:
            cost = _DESTROYS.format(self._reporter.front_end.buffer)
            self._reporter.fault("out-of-bounds", access.instruction, message, cost=cost, cause="outside-view")

    def _origins(self, index: int) -> frozenset[int]:
        """The offsets of the arguments that this instruction's address may be computed from."""
        code = self._machine.code
        known = code.memo.setdefault(("origins", len(self._argument_loads)), {})
        if index not in known:
            dataflow, preloaded, found = Dataflow.of(code), preloaded_arguments(code.kernel), set()
            work = dataflow.address_uses(index)
            seen = set(work)
            for use in work:
                if use[1] in preloaded and dataflow.may_be_initial(use):
                    found.add(preloaded[use[1]])
                for writer in dataflow.definitions(use):
                    step = dataflow.steps[writer]
                    if writer in self._argument_loads:
                        found.add(self._argument_loads[writer] + 4 * (use[1] - step.writes[0][0]))
                    elif step.decoded.is_scratch or (step.unit == "lds" and not step.crosses_lanes):
                        found.update(range(0, len(self._machine.dispatch.arguments), 4))  # It may be any of them.
                    elif step.unit != "memory":
                        work += (fresh := [each for each in dataflow.uses(writer) if each not in seen])
                        seen.update(fresh)
            known[index] = frozenset(found)
        return known[index]
