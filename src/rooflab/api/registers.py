"""`registers`: what each lane of one wave holds at a line of a kernel."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rooflab.api.subject import function_job, gpus_named
from rooflab.backends import runs
from rooflab.backends.base import Settings
from rooflab.backends.probe import Probe, Snapshot
from rooflab.errors import RooflabError, unknown
from rooflab.hardware import Gpu
from rooflab.launch import Launch
from rooflab.report.registers import DTYPES, Registers, registers_report


def registers(
    function: Callable[..., object],
    /,
    *args: Any,
    at: int | str,
    gpu: str | Gpu | None = None,
    only: str = "",
    kernel: str | None = None,
    program: int | Sequence[int] = 0,
    wave: int = 0,
    trip: int = 0,
    lanes: int | Iterable[int] | None = None,
    dtype: str | None = None,
    **kwargs: Any,
) -> Registers:
    """Emulate `function(*args, **kwargs)`, and show by lane what the instructions of one source line read and wrote.

    `at` is some of the line's text, or its number. `only` keeps the instructions with that in their name. `program`,
    `wave` and `trip` (of a loop) count from 0. `dtype` says how to read vector registers, and `lanes` which to show.
    """
    if not callable(function) or hasattr(function, "arg_names"):
        raise RooflabError("give the function that launches the kernel, such as `lambda x: kernel[grid](x)`")
    _check_dtype(dtype)
    ids = tuple(program) if isinstance(program, Sequence) else (program,)
    if not 0 < len(ids) <= 3 or any(not isinstance(each, int) or each < 0 for each in (*ids, wave, trip)):
        raise RooflabError("program, wave and trip are whole numbers from 0, and program may be up to three of them")
    probe = Probe(at, only, kernel, ids, wave)
    settings = Settings(emulate=True, all_configs=False, probe=probe)
    card, *others = gpus_named(gpu, settings)
    if others:
        raise RooflabError("registers reads one GPU at a time")
    shown = lanes_shown(lanes, card.wave_size, f"a wave of the {card.name}")
    [run] = runs.run_here(lambda: function_job(function, (args, kwargs), settings, copied=False), [card], settings)
    if run.stops and not probe.in_trip(trip):
        raise RooflabError(f"it stopped early: {run.stops[0]}")
    notes = [f"It stopped early: {cause}" for cause in run.stops]
    if probe.trips is None and len({each.index for each in probe.executions}) < len(probe.executions):
        notes.append("`trip` counts each instruction's executions here, which are fewer where the loop was unrolled.")
    elif probe.trips and probe.trips > 1 and probe.is_restructured:
        notes.append(
            "The compiler has unrolled or pipelined this loop, so the instructions were matched to the trip by their "
            "order. It may have reordered or merged them: check by the values."
        )
    return probe_report(probe, run.launches, probe.in_trip(trip), trip, dtype, shown, notes)


def _check_dtype(dtype: str | None) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)


def lanes_shown(lanes: Any, count: int, wave: str = "this wave") -> list[int]:
    shown = list(range(count) if lanes is None else lanes if isinstance(lanes, Iterable) else [lanes])
    if not shown or any(isinstance(lane, float) or lane not in range(count) for lane in shown):
        raise RooflabError(f"{wave} has lanes 0 to {count - 1}")
    return shown


def probe_report(
    probe: Probe, launches: Sequence[Launch], executions: Sequence[Snapshot], trip: int | None, dtype: str | None,
    lanes: Sequence[int], notes: list[str],
) -> Registers:  # fmt: skip
    """With no `trip`, the executions are those that lead up to a store."""
    _check_dtype(dtype)
    if not (launch := probe.launch) or not executions:
        raise RooflabError(_why_not(probe, launches, trip))
    errors = (finding for each in launches for finding in each.errors)
    notes = [*notes, *dict.fromkeys(f"Line {each.line} has the error {each.rule}: {each.message}" for each in errors)]
    facts = {"kernel": launch.kernel, "gpu": launch.gpu, "program": list(probe.program), "wave": probe.wave}
    return registers_report(facts | {"trip": trip, "triton": launch.triton}, executions, dtype, lanes, notes)


def _why_not(probe: Probe, launches: Sequence[Launch], trip: int | None) -> str:
    if launch := probe.launch:
        what = "that line before the store" if trip is None else f"trip {trip} of that line"
        what += f", whose last is trip {probe.trips - 1}" if probe.trips else ", or the line only branches"
        return (
            f"wave {probe.wave} of program {probe.program} did not reach {what}; "
            f"{launch.kernel} has the grid {launch.grid} and num_warps={launch.config.get('num_warps')}"
        )
    kernels = sorted({launch.kernel for launch in launches})
    if not kernels:
        return "the function launched no Triton kernel"
    if probe.kernel not in (None, *kernels):
        return str(unknown("kernel", probe.kernel, kernels))
    if names := {launch.instructions[index].name for launch in launches for index in probe.on_the_line(launch)}:
        if not probe.only:
            return f"the instructions of that line use no register; it has {', '.join(sorted(names))}"
        return f"no instruction of that line has {probe.only!r} in its name; it has {', '.join(sorted(names))}"
    chosen = (launch for launch in launches if probe.kernel in (None, launch.kernel))
    lines = sorted({each.place.line for launch in chosen for each in launch.instructions})
    return f"no instruction belongs to a line {probe.at!r}; those that have some are {', '.join(map(str, lines))}"
