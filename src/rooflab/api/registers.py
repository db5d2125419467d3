"""`registers`: what each lane of one wave holds at a line of a kernel."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rooflab.api.subject import function_job, gpus_named
from rooflab.backends import runs
from rooflab.backends.base import Settings
from rooflab.backends.probe import Probe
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
    lanes: Iterable[int] | None = None,
    dtype: str | None = None,
    **kwargs: Any,
) -> Registers:
    """Emulate `function(*args, **kwargs)`, and show by lane what the instructions of one source line read and wrote.

    `at` is some of the line's text, or its number. `only` keeps the instructions with that in their name. `program`,
    `wave` and `trip` (of a loop) count from 0. `dtype` says how to read vector registers, and `lanes` which to show.
    """
    if not callable(function) or hasattr(function, "arg_names"):
        raise RooflabError("give the function that launches the kernel, such as `lambda x: kernel[grid](x)`")
    if dtype is not None and dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    ids = tuple(program) if isinstance(program, Sequence) else (program,)
    if not 0 < len(ids) <= 3 or any(not isinstance(each, int) or each < 0 for each in (*ids, wave, trip)):
        raise RooflabError("program, wave and trip are whole numbers from 0, and program may be up to three of them")
    probe = Probe(at, only, kernel, ids, wave, trip)
    settings = Settings(emulate=True, all_configs=False, probe=probe)
    card, *others = gpus_named(gpu, settings)
    if others:
        raise RooflabError("registers reads one GPU at a time")
    shown = list(range(card.wave_size) if lanes is None else lanes)
    if any(lane not in range(card.wave_size) for lane in shown):
        raise RooflabError(f"a wave of the {card.name} has lanes 0 to {card.wave_size - 1}")
    [run] = runs.run_here(lambda: function_job(function, (args, kwargs), settings, copied=False), [card], settings)
    if not probe.launch or not probe.executions:
        raise RooflabError(f"it stopped early: {run.stops[0]}" if run.stops else _why_not(probe, run.launches))
    errors = [each for launch in run.launches for each in launch.findings if each.severity == "error"]
    notes = [f"It stopped early: {cause}" for cause in run.stops]
    notes += dict.fromkeys(f"Line {each.line} has the error {each.rule}: {each.message}" for each in errors)
    facts = {"kernel": probe.launch.kernel, "gpu": card.id, "program": list(ids), "wave": wave, "trip": trip}
    return registers_report(facts | {"triton": probe.launch.triton}, probe.executions, dtype, shown, notes)


def _why_not(probe: Probe, launches: Sequence[Launch]) -> str:
    if launch := probe.launch:
        return (
            f"wave {probe.wave} of program {probe.program} did not reach trip {probe.trip} of that line, or the line "
            f"only branches; {launch.kernel} has the grid {launch.grid} and num_warps={launch.config.get('num_warps')}"
        )
    kernels = sorted({launch.kernel for launch in launches})
    if not kernels:
        return "the function launched no Triton kernel"
    if probe.kernel not in (None, *kernels):
        return str(unknown("kernel", probe.kernel, kernels))
    if names := {launch.instructions[index].name for launch in launches for index in probe.on_the_line(launch)}:
        return f"no instruction of that line has {probe.only!r} in its name; it has {', '.join(sorted(names))}"
    chosen = (launch for launch in launches if probe.kernel in (None, launch.kernel))
    lines = sorted({each.place.line for launch in chosen for each in launch.instructions})
    return f"no instruction belongs to a line {probe.at!r}; those that have some are {', '.join(map(str, lines))}"
