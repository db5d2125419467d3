"""Advice for a launch that is predicted to be slow. Options and larger tiles that may help are compiled and tried."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from rooflab.checks.rules import Fault, Finding, worst_first
from rooflab.frontends.triton.call import Call
from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.isa.places import Place
from rooflab.launch import Launch
from rooflab.predict.constants import SMALLEST_GAIN


class Variants(NamedTuple):
    """`examine` takes the `call` once it has been changed. It gives None if that does not compile."""

    call: Call
    examine: Callable[[Call], Launch | None]


# A launch is slow at this many times its floor, and some microseconds more. Tuned kernels stay below that.
_SLOW, _SLOW_WITH_MATRICES, _SLOW_US = 2.0, 2.5, 10
# A warning that costs this share of the time is advice enough.
_EXPLAINED = 0.2
# Their fix changes the code so much that no option is worth trying before it.
_FIX_FIRST = ("fp32-dot", "no-matrix-core", "fp8-flavour")
_FIXES = {
    "launch": "give each {group} more of the work, so that there are fewer to start",
    "latency": "keep more loads in flight: let each {group} load more elements at once, or make more {group}s",
    "matrix": "skip the tiles that a mask hides, or multiply in a narrower type",
    "vector": "do less arithmetic for each element: move work out of the loop, and avoid padding and integer division",
    "lds": "move less through LDS: take larger tiles, keep values in registers, or reduce within a wave first",
    "cache": "load the same bytes less often: take larger tiles, or order the {group}s so that neighbours share them",
    "memory": "read and write each byte once: keep what is used again in registers or LDS, or use a narrower type",
    "atomics": "make fewer atomics on each address: let each {group} add up more of the data, then make one atomic",
    "spills": "keep fewer values live, as with smaller tiles",
}


def three_digits(value: float) -> str:
    """Such as 1,290, where the format `g` would write 1.29e+03."""
    return f"{float(f'{value:.3g}'):,.12g}"


def _is_slow(launch: Launch) -> bool:
    time_us, floor_us = launch.prediction.predicted_us, launch.prediction.floor_us
    factor = _SLOW_WITH_MATRICES if launch.figures.matrix_instructions else _SLOW
    return bool(time_us and floor_us is not None and time_us > factor * floor_us + _SLOW_US and not launch.errors)


def _options(launch: Launch) -> Iterator[dict[str, Any]]:
    """Fewer warps have fewer registers between them, so they are not tried where those are short."""
    config, figures = launch.request.config, launch.figures
    factors = [2] if figures.spills else [2, 1 / 2] if figures.matrix_instructions else [2, 1 / 2, 1 / 4]
    for warps in (int(config["num_warps"] * each) for each in factors):
        if 1 <= warps <= MAX_THREADS // launch.architecture.wave_size:
            yield {"num_warps": warps}
    if figures.matrix_instructions:
        yield {"num_stages": 1 if config["num_stages"] > 1 else 2}


def _tiles(call: Call) -> dict[str, int]:
    """The constants that size a program's tile: those for which twice the value gives a smaller grid."""
    assert call.changed and call.grid
    tiles = dict[str, int]()
    for name in call.constexprs:
        with contextlib.suppress(Exception):  # The grid's function is the user's, and may refuse the value.
            if type(size := call.values[name]) is int and call.changed({}).grid == call.grid:
                is_tile = math.prod(call.changed({name: 2 * size}).grid or ()) < math.prod(call.grid)
                tiles |= {name: size} if is_tile else {}
    return tiles


def _larger_tiles(call: Call, launch: Launch) -> Iterator[dict[str, Any]]:
    if (tiles := _tiles(call)) and not launch.figures.spills:
        for factor in (2, 4) if launch.figures.matrix_instructions else (4, 16):
            yield {name: factor * size for name, size in tiles.items()}


def _best_option(launch: Launch, variants: Variants) -> tuple[str, Launch] | None:
    call, tried = variants.call, []
    assert call.changed
    for changes in (*_options(launch), *_larger_tiles(call, launch)):
        with contextlib.suppress(Exception):
            other = variants.examine(call.changed(changes))
            tried.append((" ".join(f"{name}={value}" for name, value in changes.items()), other))
    sound = [(name, other) for name, other in tried if other and other.predicted_us and not other.errors]
    best = min(sound, key=lambda each: each[1].predicted_us, default=None)
    return best if best and launch.predicted_us >= SMALLEST_GAIN * best[1].predicted_us else None


def _note(launch: Launch, cost: str, fix: str) -> Finding:
    prediction, lines = launch.prediction, launch.prediction.costliest_lines
    times = f"{three_digits(launch.predicted_us)} µs, against a floor of {three_digits(launch.floor_us)}"
    place = Place(lines[0]["file"], lines[0]["line"]) if lines else None
    message = f"it is predicted to take {times}, and is bound by {prediction.predicted_bound}"
    return Finding.of(Fault("slow-launch", place, message, cost, fix), launch.machine_code)


def _with_better(launch: Launch, option: str, better: Launch) -> Launch:
    """An option that ends the spills becomes their finding's fix."""
    findings, saved = list(launch.findings), launch.predicted_us - better.predicted_us
    fix = f"launch it with {option}, which is predicted to take {three_digits(better.predicted_us)} µs"
    if spills := [each for each in findings if each.rule == "spills" and not better.figures.spills]:
        findings[findings.index(spills[0])] = replace(spills[0], fix=fix, cost_us=saved)
    else:
        cost = f"it is {launch.predicted_us / better.predicted_us:.1f}x slower than with that change"
        findings.append(replace(_note(launch, cost, fix), cost_us=saved))
    return replace(launch, findings=worst_first(findings))


def advised(launch: Launch, variants: Variants | None = None) -> Launch:
    if not _is_slow(launch) or any(each.rule in _FIX_FIRST for each in launch.findings):
        return launch
    if variants and (best := _best_option(launch, variants)):
        return _with_better(launch, *best)
    if any((each.cost_us or 0) >= _EXPLAINED * launch.predicted_us for each in launch.findings):
        return launch
    fix = _FIXES.get(launch.predicted_bound, _FIXES["latency"]).format(group="program" if launch.triton else "block")
    cost = f"at most {three_digits(launch.predicted_us - launch.floor_us)} µs a call can be gained"
    cost += "; other launch options were compiled, and none is clearly faster" * bool(variants)
    return launch.with_findings([_note(launch, cost, fix)])
