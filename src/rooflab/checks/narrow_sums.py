"""Finds the sums that a kernel keeps in 16 bits or fewer, and how long they are.

Such a sum may be right at a small size and wrong at a large one: an fp16 total stops growing at 2,048 times its steps,
and an 8-bit counter wraps at 256.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from rooflab.checks.trace import Trace
from rooflab.emulator.code import Code
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Setup
from rooflab.isa.control_flow import components
from rooflab.isa.places import Place

_ADDS_FLOATS = re.compile(r"v_(dual_|pk_)?(add|sub|subrev|fma\w*|mad\w*|mac)_b?f(16|32)|v_(dot|wmma|mfma|fma_mix)")
# Without an instruction for it, the compiler rounds to bf16 by adding to a float's bits with v_add3.
_ROUNDS = re.compile(r"v_(pk_)?(add|sub|subrev|fma\w*|mad\w*|mac)_b?f16|v_(cvt\w*?|dot2|wmma)_b?f16_|v_add3_")
_ADDS_SHORTS = re.compile(r"v_(pk_)?(add|sub|mad)_(nc_)?[ui]16")
_IS_NARROW = re.compile(r"[fiub](16|8)|add3")  # Only such a loop is worth analysing.


def _in_registers(dataflow: Dataflow, inside: frozenset[int]) -> Iterator[list[int]]:
    """For each value that a loop rounds and carries to its next iteration, the instructions that round it."""
    names = {index: dataflow.steps[index].name for index in inside}
    narrow = {index for index, name in names.items() if _ROUNDS.match(name) or _ADDS_SHORTS.match(name)}
    inputs: dict[int, list[int]] = {}
    work = list(narrow)
    while work:
        if (index := work.pop()) not in inputs:
            uses = dataflow.uses(index) if dataflow.steps[index].unit in ("vector", "matrix") else []
            inputs[index] = sorted(inside.intersection(each for use in uses for each in dataflow.definitions(use)))
            work += inputs[index]
    for cycle in components(sorted(inputs), inputs.__getitem__):
        is_carried = len(cycle) > 1 or min(cycle) in inputs[min(cycle)]
        adds = any(_ADDS_FLOATS.match(names[each]) or _ADDS_SHORTS.match(names[each]) for each in cycle)
        if is_carried and adds and (rounding := sorted(cycle & narrow)):
            yield rounding


def _in_lds(dataflow: Dataflow, inside: frozenset[int]) -> Iterator[int]:
    """A loop's 16-bit float atomics on LDS, and its narrow stores of what a narrow load took from the same address."""

    def address(index: int) -> frozenset[int]:
        return dataflow.definitions(dataflow.uses(index)[0])

    yield from (each for each in inside if dataflow.steps[each].name.startswith("ds_pk_add"))
    narrow = [dataflow.steps[each] for each in inside if 0 < dataflow.steps[each].decoded.bits <= 16]
    loads = {step.index for step in narrow if step.unit == "lds" and step.decoded.effect == "load"}
    for store in (step.index for step in narrow if loads and step.writes_lds):
        nearby = dataflow.sources(dataflow.uses(store), most=16)
        if any(address(load) == address(store) for load in loads & nearby):
            yield store


def _carried(code: Code) -> Iterator[list[int]]:
    """The instructions of each sum. One in LDS has those of a whole line, since its loop may be unrolled."""
    for loop in (each for each in code.flow.loops.values() if not each.parent):
        inside, by_line = frozenset(code.flow.instructions_of(loop)), defaultdict(list)
        if any(_IS_NARROW.search(code.instructions[each].name) for each in inside):
            yield from _in_registers(Dataflow.of(code), inside)
            for index in _in_lds(Dataflow.of(code), inside):
                by_line[code.instructions[index].place].append(index)
            yield from by_line.values()


def _is_narrow_atomic(code: Code, index: int) -> bool:
    """Where there is no instruction for it, the compiler rounds in a loop around a compare-and-swap."""
    if index in code.kernel.retry_loops and (loop := code.flow.loop_at(index)):
        return any(_ROUNDS.match(code.instructions[each].name) for each in code.flow.instructions_of(loop))
    return "_atomic_pk_add" in code.instructions[index].name


def narrow_sums(setup: Setup, trace: Trace) -> dict[Place, float]:
    """By line: the steps that the mean wave takes in such a sum, or the atomics that the mean element gets.

    A step is an instruction that rounds, so a term may take a few.
    """
    code, steps = setup.code, dict[Place, float]()
    if "narrow sums" not in code.memo:
        code.memo["narrow sums"] = list(_carried(code))
    for rounding in code.memo["narrow sums"]:
        place, waves = code.instructions[rounding[0]].place, setup.dispatch.workgroups * setup.waves
        steps[place] = max(steps.get(place, 0), trace.executions(rounding) / waves)
    for index, usage in trace.usage.items():
        if _is_narrow_atomic(code, index):
            place = code.instructions[index].place
            nbytes = usage.allocation.nbytes if usage.allocation else trace.unreached_bytes(setup)
            steps[place] = steps.get(place, 0) + usage.write_bytes / max(1, nbytes)
    return steps
