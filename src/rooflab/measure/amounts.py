"""How much work launches do, and which of their code runs: what shows that an edit has skipped some."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rooflab.dry.census import Census, Touched, joined, length
from rooflab.isa.instructions import matrix_cycles
from rooflab.launch import Launch
from rooflab.predict.work import ANY_ALLOCATION

Calls = Sequence[tuple[Launch, int]]
Amounts = Mapping[str, float]
# Two tilings differ a little in how much padding they read and multiply.
ALL_THE_WORK = 0.95
# Leaving out less than this share of the data gains no speed, and may change a sum by less than a check's tolerance.
_TOO_LITTLE_TO_CHECK = 0.01
_AGAIN = "a second iteration of"
# A narrow sum counts as checked up to the longest of these that it has reached, so to within a fifth of its length.
_STEPS = [factor << shift for shift in range(2, 40) for factor in (4, 5, 6, 7)]


def matrix_flops(launches: Calls) -> float:
    lines = ((line, calls) for launch, calls in launches for line in launch.observed.counters_by_line)
    return sum(line["flops"] * calls for line, calls in lines if line["instructions"]["matrix"])


def unknown_atomics(launches: Calls) -> float:
    """The bytes that atomics update at addresses which a dry run lacks, so that it cannot tell how long they queue."""
    total = 0.0
    for work, calls in ((launch.work, calls) for launch, calls in launches if launch.work):
        for index in work.asked.keys() & work.instructions.keys():
            stream, is_atomic = work.accesses[index].stream, work.instructions[index].decoded.effect == "atomic"
            if is_atomic and stream is not None and work.streams[stream].allocation == ANY_ALLOCATION:
                total += work.asked[index] * work.workgroups * calls
    return total


def amounts_of(calls: Sequence[Census]) -> dict[str, float]:
    """The bytes of inputs that are `read` and of outputs that are `written`, each once, and those of the same tensors
    that stay `unread` and `unwritten`. What one launch writes and another reads is neither: fusing them removes it.

    `all_read` and `all_written` add up every tensor over all the `launches`. `unused` counts the bytes that were
    written to a tensor which a later launch reads, and that no launch reads.
    """
    amounts = dict.fromkeys(("read", "written", "unread", "unwritten", "all_read", "all_written", "unused"), 0.0)
    uses: dict[int, list[tuple[int, Touched]]] = defaultdict(list)
    for call, census in enumerate(calls):
        for each in census.touched:
            uses[each.number].append((call, each))
            amounts["all_written" if each.writes else "all_read"] += length(each.runs)
    for of_tensor in uses.values():
        readers, writers = ([call for call, each in of_tensor if each.writes == writes] for writes in (False, True))
        # A tensor that is updated in place is still an input, or an output.
        is_input = bool(readers) and min(readers) <= min(writers, default=len(calls))
        is_output = bool(writers) and max(writers) >= max(readers, default=0)
        for use in ["read"] * is_input + ["written"] * is_output:
            covered = length(joined(each.runs for _, each in of_tensor if each.writes == (use == "written")))
            amounts[use] += covered
            amounts[f"un{use}"] += of_tensor[0][1].nbytes - covered
        if writers and not is_output:
            read = joined(each.runs for _, each in of_tensor if not each.writes)
            amounts["unused"] += length(joined(each.runs for _, each in of_tensor)) - length(read)
    return amounts | {"launches": len(calls)}


def skipped_data(new: Amounts, first: Amounts, spared: float = 0) -> str | None:
    """What large part `new` leaves out, if any. `spared` is the bytes that torch's operators no longer move."""
    slack = 1 - ALL_THE_WORK
    for use, verb, whole in (("read", "read", first["read"]), ("written", "write", first["read"] + first["written"])):
        if new[use] + spared < first[use] - slack * whole:
            return f"{verb} {new[use] / first[use]:.0%} as much data"
        left = new[f"un{use}"]
        if new[use] < ALL_THE_WORK * first[use] and left - first[f"un{use}"] > slack * (new[use] + left):
            return f"{verb} only {new[use] / (new[use] + left):.0%} of their tensors"
    return None


def savings(new: Amounts, first: Amounts) -> dict[str, str]:
    """Each way in which `new` uses less data, however slightly, and the words for it."""
    found = {}
    for use, verb in (("read", "read"), ("written", "write")):
        if (more := new[f"un{use}"] - first[f"un{use}"]) > 0 and new[use] < first[use]:
            found[use] = f"do not {verb} {more:,.0f} bytes of their tensors"
    if (fewer := first["read"] - new["read"]) > 0:
        found["input"] = f"read {fewer:,.0f} fewer bytes"
    if (more := new["unused"] - first.get("unused", 0)) > 0:
        found["unused"] = f"never read {more:,.0f} bytes that one of them wrote for the next"
    return found


def dropped_remainder(new: Amounts, first: Amounts) -> str | None:
    """What `new` no longer reads, if that is so little that a check of values may pass without it."""
    is_slight = new["unread"] - first["unread"] < _TOO_LITTLE_TO_CHECK * first["read"]
    return savings(new, first).get("read") if is_slight else None


def unproven_products(new: Amounts, first: Amounts) -> str | None:
    """Whether `new` skips a far larger share of the products at full size than where its values were checked.

    A causal mask never does: it leaves at least half of them at any size.
    """
    if not (first["matrix_flops"] and first["emulated_flops"] and new["matrix_flops"]):
        return None
    full, checked = (new[name] / first[name] for name in ("matrix_flops", "emulated_flops"))
    return (
        f"multiply {full:.0%} as much, but {checked:.0%} at the emulated size" if 2 * full < min(checked, 1) else None
    )


def unproven_saving(new: Amounts, first: Amounts, when_emulated: Callable[[], Sequence[Amounts]]) -> str | None:
    """What `new` saves at full size only, if anything. `when_emulated` gives the same pair at the emulated size.

    A saving that is also made there has had its values checked: padding that is no longer read, or fused launches.
    """
    small = functools.cache(when_emulated)
    for kind, what in savings(new, first).items():
        if kind not in savings(*small()):
            return what

    def shares(pair: Sequence[Amounts]) -> list[float]:
        return [min(1, pair[0][name] / (pair[1][name] or 1)) for name in ("launches", "all_read", "all_written")]

    # Joining chunks, or the levels of a reduction, saves launches too, but hardly any reads or hardly any writes.
    (launches, *moved), half_a_launch = shares([new, first]), 0.5 / first["launches"]
    if launches < 1 and max(moved) < 1 - half_a_launch:
        small_launches, *small_moved = shares(small())
        is_less = (full < checked - half_a_launch for full, checked in zip(moved, small_moved, strict=True))
        if launches < small_launches and all(is_less):
            return f"are launched {new['launches']:.0f} time{'s' * (new['launches'] != 1)}, not {first['launches']:.0f}"
    return None


def second_iterations(code: Iterable[str]) -> list[str]:
    """Those of these names from `code_run` that stand for a loop that repeated."""
    return [each for each in code if each.startswith(_AGAIN)]


def _parts(launch: Launch) -> Iterator[str]:
    yield launch.kernel
    for axis, count in enumerate(launch.request.grid or ()):
        if count > 1:
            yield f"a second workgroup on axis {axis} of {launch.kernel}'s grid"
    for line in launch.observed.counters_by_line:
        if line["line"] and (line["read_bytes"] or line["write_bytes"] or line["instructions"]["matrix"]):
            yield f"{Path(line['file']).name}:{line['line']}"
    # The compiler may give an atomic no line. It then counts to an earlier line, which may run without it.
    for file, number in sorted(launch.atomics):
        yield f"an atomic near {Path(file).name}:{number}" if number else f"an atomic in {launch.kernel}"
    for file, number in sorted(launch.repeated_loops):
        where = f"the loop at {Path(file).name}:{number}" if number else f"a loop in {launch.kernel}"
        yield f"{_AGAIN} {where}"
    for (file, number), steps in launch.narrow_sums.items():
        where = f"at {Path(file).name}:{number}" if number else f"in {launch.kernel}"
        reached = (each for each in reversed(_STEPS) if each <= steps)
        yield from (f"step {each:,} of a sum in 16 bits or fewer {where}" for each in reached)
    if launch.figures.matrix_instructions:
        dtypes = {matrix_cycles(each, launch.architecture)[1] for each in launch.instructions}
        yield from (f"a matrix product of {each} in {launch.kernel}" for each in sorted(dtypes - {""}))


def code_run(launches: Iterable[Launch]) -> dict[str, None]:
    """Names for the kernels that ran, their lines that load, store or multiply matrices, their atomics, their loops
    that repeated, the axes of their grids that are longer than 1, the lengths of their narrow sums, and the types of
    their matrix products.
    """
    return dict.fromkeys(part for launch in launches if launch.counters for part in _parts(launch))
