"""How values flow through the iterations of a loop: which it carries, which grow evenly, and which it loads.

The functions take the `steps` that ran in one period, which `loops.py` defines. A register is *carried* if the period
reads it before it writes it. It is *bent* if it comes from a changing value by an instruction that is not linear, such
as a remainder, so that its future values cannot be extrapolated.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rooflab.emulator.code import Step
from rooflab.emulator.dataflow import Dataflow, is_conditional, writes_exec
from rooflab.emulator.registers import EXEC, SCRATCH, VGPR
from rooflab.isa.control_flow import Loop

# To follow values through memory, all of LDS is treated as one register, and all of scratch as another.
_LDS, _SCRATCH = -1, -2
# A loaded value that has not been replaced after this many periods is one that the loop accumulates.
_REFRESHING_PERIODS = 4
# The compiler writes a sum as `or` where the two have no bit in common.
_LINEAR = re.compile(
    r"[sv]_(dual_|pk_)?(add|sub|mov|mul|mad|lshl|or3?_|cndmask|cselect|accvgpr|read|writelane|min|max)(?!_hi)\w*"
    r"|(scratch|buffer)_\w+"
)


def steers(step: Step) -> bool:
    return step.unit in ("memory", "lds") or is_conditional(step)


def sources(
    steps: Sequence[Step], is_wanted: Callable[[Step], bool], past_comparisons: bool = True
) -> tuple[set[int], list[Step]]:
    """A backward slice from the steps that are wanted: the registers that it needs at the start, and its steps."""
    needed, found = set[int](), []
    for step in reversed(steps):
        written = {key for key, _ in step.writes}
        if is_wanted(step) or not needed.isdisjoint(written):
            # A vector register may be written in some lanes only.
            needed -= {key for key in written if key < VGPR}
            found.append(step)
            if past_comparisons or not step.compared:
                needed |= set(step.address or [key for key, _ in step.reads]) - {EXEC, EXEC + 1}
    return needed, found


def written_irregularly(dataflow: Dataflow, loop: Loop, ran: Collection[int]) -> set[int]:
    """The registers that a loop writes in an inner loop, or by an instruction that is not in `ran`."""
    flow = dataflow.flow
    irregular = (index for index in flow.instructions_of(loop) if index not in ran or flow.loop_at(index) is not loop)
    return {key for index in irregular for key, _ in dataflow.steps[index].writes}


def branches_irregularly(steps: Sequence[Step], changing: Collection[int]) -> bool:
    """Whether a branch tests a value that does not grow evenly, such as `i % 100`, so that it cannot be foreseen."""
    varying, bent = set(changing), set[int]()
    for step in steps:
        reads, written = {key for key, _ in step.reads} - {EXEC, EXEC + 1}, {key for key, _ in step.writes}
        is_linear = step.compared or _LINEAR.fullmatch(step.name) or EXEC in dict(step.reads)
        varies, is_bent = not varying.isdisjoint(reads), not bent.isdisjoint(reads)
        if is_conditional(step) and is_bent:
            return True
        varying = varying | written if varies else varying - written
        bent = bent | written if is_bent or (varies and not is_linear) else bent - written
    return False


class Loaded(NamedTuple):
    """What a period does with known values that it loads from changing addresses, such as a block table's entries.

    Such values do not grow evenly, so a jump cannot extrapolate them.
    """

    # The loads that step through a table, and whose values addresses depend on.
    walks: frozenset[int] = frozenset()
    # The comparisons that read such values.
    comparisons: frozenset[int] = frozenset()
    # The carried registers that hold such values: those that are replaced within a few iterations, and those that
    # depend on all earlier ones.
    prefetched: frozenset[int] = frozenset()
    accumulated: frozenset[int] = frozenset()
    # Whether a mask or a branch depends on such values, or an address does in a way other than through a walk.
    decide_work: bool = False
    # Whether such values wait in registers or LDS for a later iteration. They are then stale just after a jump.
    is_pipelined: bool = False


def _spread(
    steps: Sequence[Step], holding: set[int], periods: int, known: Collection[int] = (), origins: Collection[int] = ()
) -> set[int]:
    """Follows tainted values forward through some `periods`, and returns the indices of the steps that read one.

    The registers in `holding` are tainted at the start, and that set is updated in place. The results of the loads in
    `origins` are always tainted. Another load passes a taint from its address to its result only if it is in `known`.
    """
    reached = set()
    for step in list(steps) * periods:
        is_scratch = step.name.startswith("scratch")
        place = _SCRATCH if is_scratch else _LDS if step.writes_lds or step.unit == "lds" else None
        has_read = not step.crosses_lanes and place in holding and bool(step.writes)
        flows = [(has_read or any(key in holding for key, _ in reads), writes) for reads, writes in step.flows]
        for is_reached, writes in flows:
            if is_reached:
                reached.add(step.index)
            is_passed_on = is_reached and (step.index in known or not step.check or is_scratch)
            if is_passed_on or step.index in origins:
                holding.update(key for key, _ in writes)
                if place and not step.writes:
                    holding.add(place)
            elif step.name != "v_writelane_b32":
                holding.difference_update(key for key, _ in writes)
    return reached


def recurrent(steps: Sequence[Step], keys: Collection[int], known: Collection[int]) -> set[int]:
    """Those of these registers that still depend on one of them after a few periods, as a running sum does."""
    _spread(steps, lasting := set(keys), _REFRESHING_PERIODS, known)
    return lasting.intersection(keys)


@functools.lru_cache(maxsize=64)
def loaded_values(
    steps: tuple[Step, ...], changing: frozenset[int], reads: frozenset[int], loop: Loop, dataflow: Dataflow
) -> Loaded:
    """`reads` has the indices of the period's loads of known values, and `changing` the registers that it changes."""
    loads = reads and reads & _spread(steps, set(changing), 1, reads)
    if not loads:
        return Loaded()
    holding: set[int] = set()
    reached = _spread(steps, holding, _REFRESHING_PERIODS, reads, loads)
    carried = holding & _carried(steps) | {key for key in changing if key >= SCRATCH and _SCRATCH in holding}
    accumulated = recurrent(steps, carried, reads)

    addressing = [step for step in steps if step.index in dataflow.addressing]
    walks = frozenset(index for index in loads & dataflow.addressing - reached if dataflow.flow.loop_at(index) is loop)
    is_tested = any(_is_test(step) for step in addressing if step.index in reached)
    prefetched = frozenset(carried - accumulated)
    return Loaded(
        walks,
        frozenset(step.index for step in steps if step.compared and step.index in reached),
        prefetched,
        frozenset(accumulated),
        decide_work=is_tested or bool(loads & dataflow.addressing - walks),
        is_pipelined=bool(prefetched) or _LDS in holding,
    )


def _is_test(step: Step) -> bool:
    return "_cmp" in step.name or is_conditional(step) or writes_exec(step)


def _carried(steps: Sequence[Step]) -> set[int]:
    """The registers that a period reads before it writes them."""
    carried, written = set[int](), set[int]()
    for step in steps:
        carried |= {key for key, _ in step.reads} - written
        written.update(key for key, _ in step.writes)
    return carried


@functools.lru_cache(maxsize=64)
def follow(
    steps: tuple[Step, ...], changing: frozenset[int], is_steady: bool
) -> tuple[set[int], set[int], list[tuple[int, ...]]]:
    """The registers that a period carries, those that are bent, and the carried pairs that hold one 64-bit value.

    With `is_steady`, each comparison is taken to give the same result in every period.
    """
    carried, varying, bent = _carried(steps), set(changing), set[int]()
    # For a register that is part of a 64-bit value: the step that began the value, and the register's role in it. That
    # is 0 for the low word, 1 for the high word, and 2 for the carry between them.
    halves: dict[int, tuple[int, int]] = {}
    for n, step in enumerate(steps):
        linear, roles = bool(_LINEAR.fullmatch(step.name)) and (is_steady or not step.compared), {}
        flows = [({key for key, _ in reads}, [key for key, _ in writes]) for reads, writes in step.flows]
        states = [(not varying.isdisjoint(reads), not bent.isdisjoint(reads)) for reads, _ in flows]
        outputs = sorted(key for key, _ in step.writes)
        if re.search(r"64($|_[iu]32)", step.name) and linear:
            value = sorted(
                (key for _, writes in flows for key in writes), key=lambda key: (key < 256) != (step.unit == "scalar")
            )
            roles = {key: (n, half) for half, key in enumerate(sorted(value[:2]))}
        elif re.search(r"(add|sub)[cb]|_co_ci", step.name):
            began = [halves[key][0] for key, _ in step.reads if halves.get(key, (0, 0))[1] == 2]
            roles = {step.writes[0][0]: (began[0], 1)} if began else {}
        elif re.search(r"(add|sub)(_co)?_u32", step.name) and len(outputs) > 1:
            roles = {key: (n, 2 * bool(at)) for at, (key, _) in enumerate(step.writes)}
        elif "mov" in step.name or "accvgpr" in step.name:
            roles = {
                writes[0]: halves[min(reads)] for reads, writes in flows if reads and writes and min(reads) in halves
            }
        for (_, writes), (varies, is_bent) in zip(flows, states, strict=True):
            settled = is_steady and "cmp" in step.name
            for key in writes:
                (varying.add if varies and not settled else varying.discard)(key)
                (bent.add if not settled and (is_bent or (varies and not linear)) else bent.discard)(key)
                halves.pop(key, None)
        halves.update(roles)
    lows = {began: key for key, (began, half) in halves.items() if half == 0 and key in carried}
    pairs = [
        (lows[began], key) for key, (began, half) in halves.items() if half == 1 and began in lows and key in carried
    ]
    return carried | {key for key in changing if key >= SCRATCH}, bent, list(pairs)
