"""Which kernels take the predicted time, and which of an autotuner's configurations to ship."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooflab.report.table import Blocks, Table, format_value

LaunchRecord = Mapping[str, Any]
# Runners-up are kept while the model could be wrong about them.
SHORTLIST, WITHIN = 3, 1.5
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_COLUMNS = {
    "kernel": "kernel", "calls": "calls", "predicted_us": "predicted µs", "range": "range", "share": "share",
    "floor_us": "floor µs", "predicted_bound": "bound by", "line": "costliest line",
}  # fmt: skip


@dataclass(frozen=True)
class Ranking:
    """`calls` has how often each launch would run: of an autotuner's configurations, only the fastest does.

    `kernels` has a record for each kernel on each GPU that has a prediction, slowest first. `unpredicted` has, by
    GPU, the kernels with a launch that has none, and the reasons that are known.
    """

    calls: list[int]
    kernels: list[dict[str, Any]]
    unpredicted: dict[str, dict[str, list[str]]]


def rounded(value: float | None, digits: int = 3) -> float | None:
    return value and float(f"{value:.{digits}g}")


def _can_run(entry: LaunchRecord) -> bool:
    return entry["predicted_us"] is not None and all(each["severity"] != "error" for each in entry["findings"])


def _contests(entries: Sequence[LaunchRecord]) -> list[list[int]]:
    """The numbers of the launches that stand for one call, fastest first. Only an autotuner's call has several."""
    contests: dict[object, list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        contests[(entry["gpu"], entry["autotune"]["call"]) if entry["autotune"] else number].append(number)
    return [
        sorted(numbers, key=lambda number: (not _can_run(entries[number]), entries[number]["predicted_us"] or 0))
        for numbers in contests.values()
    ]


def _config_text(config: Mapping[str, Any]) -> str:
    constants = ", ".join(f'"{name}": {value!r}' for name, value in config.items() if name not in _CONFIG_OPTIONS)
    options = [f"{name}={config[name]}" for name in _CONFIG_OPTIONS if config.get(name) is not None]
    return f"triton.Config({', '.join([f'{{{constants}}}', *(each for each in options if each != 'num_ctas=1')])})"


def _shortlist(contests: Sequence[Sequence[LaunchRecord]]) -> list[dict[str, Any]]:
    """The fastest configuration for each call, and then the runners-up. `relative` is a time over the fastest's."""
    slowdowns: dict[str, list[float]] = defaultdict(list)
    for contest in contests:
        for entry in filter(_can_run, contest):
            text = _config_text(entry["autotune"]["config"])
            slowdowns[text].append(entry["predicted_us"] / contest[0]["predicted_us"])
    winners = {_config_text(contest[0]["autotune"]["config"]) for contest in contests if _can_run(contest[0])}
    means = {text: sum(values) / len(values) for text, values in slowdowns.items()}
    close = (text for text, mean in means.items() if text in winners or mean <= WITHIN)
    order = sorted(close, key=lambda text: (text not in winners, means[text]))
    return [{"config": text, "relative": means[text]} for text in order[: max(SHORTLIST, len(winners))]]


def _kernel(contests: Sequence[Sequence[LaunchRecord]]) -> dict[str, Any]:
    chosen = [contest[0] for contest in contests]
    costliest = max(chosen, key=lambda entry: entry["predicted_us"] * entry["calls"])
    record = {name: costliest[name] for name in ("gpu", "kernel", "file", "predicted_bound", "costliest_lines")}
    for name in ("predicted_us", "predicted_low_us", "predicted_high_us", "floor_us"):
        record[name] = sum((entry[name] or 0) * entry["calls"] for entry in chosen)
    notes = list(dict.fromkeys(note for entry in chosen for note in entry["predicted_notes"]))
    configs = _shortlist([contest for contest in contests if len(contest) > 1])
    calls = sum(entry["calls"] for entry in chosen)
    return record | {"evidence": "modelled", "calls": calls, "predicted_notes": notes, "configs": configs}


def rank(entries: Sequence[LaunchRecord]) -> Ranking:
    calls, kernels = [0] * len(entries), defaultdict(list)
    unpredicted: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for numbers in _contests(entries):
        contest = [entries[number] for number in numbers]
        best, calls[numbers[0]] = contest[0], contest[0]["calls"]
        # A configuration whose work is a guess could be the fastest, so the others are not ranked either.
        reasons = [note for entry in contest if entry["predicted_us"] is None for note in entry["predicted_notes"]]
        if best["predicted_us"] is not None and not reasons:
            kernels[best["gpu"], best["kernel"], best["file"]].append(contest)
        else:
            unpredicted[best["gpu"]][best["kernel"]] += reasons[:1]
    gpus = list(dict.fromkeys(entry["gpu"] for entry in entries))
    records = sorted(map(_kernel, kernels.values()), key=lambda each: (gpus.index(each["gpu"]), -each["predicted_us"]))
    return Ranking(calls, records, unpredicted)


def ranking_tables(ranking: Ranking) -> Iterator[Table]:
    for gpu in dict.fromkeys([*(kernel["gpu"] for kernel in ranking.kernels), *ranking.unpredicted]):
        kernels = [kernel for kernel in ranking.kernels if kernel["gpu"] == gpu]
        missing = ranking.unpredicted.get(gpu, {})
        reasons = list(dict.fromkeys(reason for each in missing.values() for reason in each[:1]))
        if not kernels and not reasons:
            continue
        total = sum(kernel["predicted_us"] for kernel in kernels)
        rows = [
            kernel
            | {
                "range": " to ".join(
                    format_value(rounded(kernel[f"predicted_{end}_us"], 2)) for end in ("low", "high")
                ),
                **{name: rounded(kernel[name]) for name in ("predicted_us", "floor_us")},
                "share": f"{kernel['predicted_us'] / total:.0%}",
                "line": next((f"{line['file']}:{line['line']}" for line in kernel["costliest_lines"]), None),
            }
            for kernel in kernels
        ]
        notes = list(dict.fromkeys(note for kernel in kernels for note in kernel["predicted_notes"]))
        if missing:
            notes.append(f"Launches of {', '.join(sorted(missing))} have no prediction, and are left out.")
        yield Table(rows, _COLUMNS, f"Time on the {gpu} over all calls, modelled", [*notes, *reasons])


def config_blocks(ranking: Ranking) -> Iterator[Blocks]:
    yield Blocks(
        [
            {
                "heading": f"Configurations to keep for {kernel['kernel']} on the {kernel['gpu']}, modelled",
                "lines": [
                    f"{each['config']},  # {each['relative']:.2f}x the fastest's time" for each in kernel["configs"]
                ],
            }
            for kernel in ranking.kernels
            if kernel["configs"]
        ]
    )
