"""Did the compiled code get worse? The one rule, for `inspect --baseline` and for `compare`.

A launch here is an entry of `inspect --json`, or a compiled row of a result.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]

# A kernel that already spills gains or loses a few with any change of compiler. With the same compiler, each counts.
SPILL_GROWTH = 1.1
# The rule that reports each way of getting worse. Ignoring the rule ignores that too.
REASONS = {
    "no longer compiles": "compile-error",
    "no matrix instruction": "no-matrix-core",
    "slower matrix instruction": "fp32-dot",
    "more spills": "spills",
    "narrower loads": "narrow-loads",
}
# Where a launch was made and what was said of it are no figures of its code.
_NOT_CODE = (
    "triton", "file", "line", "findings", "instruction_counts", "costliest_lines", "predicted_notes",
    "counters_by_line", "unchecked",
)  # fmt: skip


def _both(old: Figures, new: Figures, name: str) -> tuple[float, float]:
    before, after = old.get(name), new.get(name)
    return (before, after) if isinstance(before, int | float) and isinstance(after, int | float) else (0, 0)


def reasons(old: Figures, new: Figures) -> Iterator[str]:
    """Each of REASONS that holds. More registers or fewer waves may be a good trade, so they do not count."""
    if old.get("error") or new.get("error"):
        yield from () if old.get("error") else ("no longer compiles",)
        return
    if any(old.get(name) and not new.get(name, True) for name in ("matrix_instruction", "matrix_instructions")):
        yield "no matrix instruction"
    if old.get("full_rate") and new.get("full_rate") is False:
        yield "slower matrix instruction"
    spilled, spills = _both(old, new, "spills")
    if spills > spilled * (1 if old.get("triton") == new.get("triton") else SPILL_GROWTH):
        yield "more spills"
    loaded, loads = _both(old, new, "load_bits")
    # Spreading a tile over more warps to end its spills leaves each lane less to load.
    is_cure = spills < spilled and old.get("config") != new.get("config")
    # The same code may have another bulk width on other sizes.
    is_same_code = old.get("code_hash") and old.get("code_hash") == new.get("code_hash")
    if loads < loaded and not is_cure and not is_same_code:
        yield "narrower loads"


def reweighed_rules(old: Figures, new: Figures) -> set[str]:
    """For launches from two versions of the time model: the rules that may come or go although nothing has changed."""
    before, after = ([each.get("code_hash"), *(each.get("grid") or ()), each.get("arguments")] for each in (old, new))
    return {"narrow-loads", "uncoalesced", "bank-conflicts"} if before == after else set()


def code_change(old: Figures, new: Figures) -> dict[str, Any]:
    """The figures that differ, as name: [old, new], and a verdict: same, changed, worse or better."""
    names = (name for name in old if name in new and name not in _NOT_CODE)
    changes = {name: [old[name], new[name]] for name in names if old[name] != new[name]}
    worse, better = next(reasons(old, new), None), next(reasons(new, old), None)
    verdict = "worse" if worse else "better" if better else "changed" if changes else "same"
    return {"verdict": verdict, "reason": worse, "changes": changes}


def _distance(old: Figures, new: Figures) -> int:
    """In how many settings two launches' configurations differ."""
    before, after = old["config"], new["config"]
    return sum(before.get(name) != after.get(name) for name in before | after)


def _spills(launch: Figures) -> int:
    return launch.get("spills") or 0


def _counterpart(launch: Figures, old: Sequence[Figures], new: Sequence[Figures]) -> Figures | None:
    """The old launch that `launch` stands in place of. `old` and `new` hold the launches of its kernel and target."""

    def code(each: Figures) -> object:
        return each.get("code_hash") or (each["config"], each.get("error"))

    if same := [each for each in old if code(each) == code(launch)]:
        return min(
            same, key=lambda each: (each.get("gpu") != launch.get("gpu"), each.get("grid") != launch.get("grid"))
        )
    old_codes, new_codes = list(map(code, old)), list(map(code, new))
    gone = [each for each in old if code(each) not in new_codes]
    if alike := [each for each in gone if not _distance(each, launch)]:
        # One configuration at several dtypes or alignments: the worst with the worst, and so on down.
        peers = [each for each in new if code(each) not in old_codes and not _distance(each, launch)]
        rank = [each is launch for each in sorted(peers, key=_spills, reverse=True)].index(True)
        return sorted(alike, key=_spills, reverse=True)[rank if len(peers) == len(alike) else 0]
    retuned = [each for each in gone if all(_distance(each, other) for other in new)]
    candidates = [each for each in old if not _distance(each, launch)] or retuned
    return min(candidates, key=lambda each: (_distance(each, launch), -_spills(each)), default=None)


def _by_kernel(launches: Sequence[Figures]) -> dict[tuple[str, str], list[Figures]]:
    kernels: dict[tuple[str, str], list[Figures]] = {}
    for launch in launches:
        kernels.setdefault((launch["arch"], launch["kernel"]), []).append(launch)
    return kernels


def pair_launches(old: Sequence[Figures], new: Sequence[Figures]) -> Iterator[tuple[Figures | None, Figures | None]]:
    """Each new launch in order, after the old one that it replaces, or None if it was added; then what vanished.

    A launch replaces one of its kernel and target: with the same code, else the same configuration, else the nearest
    configuration that is no longer launched. A kernel that is not launched at all gives one (old, None).
    """
    before, after = _by_kernel(old), _by_kernel(new)
    for launch in new:
        key = launch["arch"], launch["kernel"]
        yield _counterpart(launch, before.get(key, []), after[key]), launch
    yield from ((launches[0], None) for key, launches in before.items() if key not in after)


def _best_times(launches: Sequence[Figures]) -> list[tuple[Figures, list[float]]]:
    """For each kernel, GPU and set of arguments: a launch, and the time of each call's fastest configuration."""
    problems: dict[str, tuple[Figures, dict[object, float]]] = {}
    for launch in launches:
        findings = launch.get("findings", ())
        if isinstance(time := launch.get("predicted_us"), int | float) and time > 0:
            if any(each.get("severity") == "error" for each in findings):
                continue
            key = repr([launch.get(name) for name in ("kernel", "gpu", "arguments")])
            calls = problems.setdefault(key, (launch, {}))[1]
            call = "tuned" if launch.get("autotune") else repr((launch["config"], launch.get("grid")))
            calls[call] = min(time, calls.get(call, time))
    return [(launch, sorted(calls.values())) for launch, calls in problems.values()]


def _is_same_problem(old: Figures, new: Figures) -> bool:
    """An edit may add or drop arguments. Those that both have must be equal."""
    before, after = (each.get("arguments") or {} for each in (old, new))
    is_same_kernel = (old["kernel"], old.get("gpu")) == (new["kernel"], new.get("gpu"))
    shared = before.keys() & after.keys()
    return is_same_kernel and bool(shared or before == after) and all(before[name] == after[name] for name in shared)


def best_against_best(old: Sequence[Figures], new: Sequence[Figures], smallest_gain: float) -> list[dict[str, Any]]:
    """The predicted times of each kernel on the same arguments, the worst change first."""
    rows, earlier = [], _best_times(old)
    for launch, times in _best_times(new):
        for before in [each for other, each in earlier if _is_same_problem(other, launch)][:1]:
            # Without an autotuner, the variants that a script launches are paired in order of their times.
            for old_us, new_us in (
                zip(before, times, strict=False) if len(before) == len(times) else [(before[0], times[0])]
            ):
                speedup = old_us / new_us
                verdict = "faster" if speedup >= smallest_gain else "slower" if 1 / speedup >= smallest_gain else "same"
                rows.append({
                    "kernel": launch["kernel"], "gpu": launch.get("gpu"), "arguments": launch.get("arguments"),
                    "old_us": old_us, "new_us": new_us, "speedup": speedup, "verdict": verdict, "evidence": "modelled",
                })  # fmt: skip
    return sorted(rows, key=lambda row: row["speedup"])
