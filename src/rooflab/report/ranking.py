"""Which kernels take the predicted time, and which of an autotuner's configurations to ship."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooflab.isa.places import display_path
from rooflab.launch import OperatorCall
from rooflab.report.table import Blocks, Table, format_value

LaunchRecord = Mapping[str, Any]
# Runners-up are kept while the model could be wrong about them.
SHORTLIST, WITHIN = 3, 1.5
_NAME_WIDTH = 48
OPERATOR_ROWS = 12  # The cheaper operators of torch's share one row.
_FLOORS = (
    "Rows marked (torch) are its own operators and library calls. rooflab sees none of their code, so each counts with "
    "its roofline floor, and takes longer on a card."
)
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_COLUMNS = {
    "kernel": "kernel", "calls": "calls", "predicted_us": "predicted µs", "range": "range", "share": "share",
    "floor_us": "floor µs", "predicted_bound": "bound by", "line": "costliest line",
}  # fmt: skip


@dataclass(frozen=True)
class Ranking:
    """`calls` has how often each launch would run: of an autotuner's configurations, only the fastest does.

    `kernels` has a record for each kernel on each GPU that has a prediction, slowest first. `unpredicted` has, by
    GPU, the kernels with a launch that has none, and the reasons that are known. `operators` has the floors of
    torch's own operators, largest first.
    """

    calls: list[int]
    kernels: list[dict[str, Any]]
    unpredicted: dict[str, dict[str, list[str]]]
    operators: list[dict[str, Any]]


def rounded(value: float | None, digits: int = 3) -> float | None:
    return value and float(f"{value:.{digits}g}")


def from_its_package(path: str) -> str:
    """An installed library's file, without the folders above it."""
    return re.split(r"-packages[\\/]", path)[-1]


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
    # The configurations of a generated kernel are not the user's to choose.
    configs = _shortlist([contest for contest in contests if len(contest) > 1 and not costliest["operators"]])
    record |= {name: costliest[name] for name in ("model_lines", "operators")}
    calls = sum(entry["calls"] for entry in chosen)
    return record | {"evidence": "modelled", "calls": calls, "predicted_notes": notes, "configs": configs}


def _operators(gpu: str, calls: Mapping[OperatorCall, int]) -> list[dict[str, Any]]:
    """A record for each operator, and for each shape of a library call. Its line is that of the costliest calls."""
    groups: dict[tuple[str, str], list[OperatorCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: -call.floor_us * calls[call]):
        groups[call.name, call.shapes].append(call)
    records: list[dict[str, Any]] = [
        {
            "gpu": gpu, "operator": name, "shapes": shapes, "evidence": "modelled", "bound": group[0].bound,
            "file": display_path(group[0].place.file), "line": group[0].place.line,
            "calls": sum(calls[each] for each in group),
            **{key: sum(getattr(each, key) * calls[each] for each in group) for key in ("bytes", "flops", "floor_us")},
        }
        for (name, shapes), group in groups.items()
    ]  # fmt: skip
    return sorted(records, key=lambda each: -each["floor_us"])


def is_trial(entry: LaunchRecord) -> bool:
    """Whether only Inductor's choice among templates made this launch. The graph launches the winner itself."""
    return bool(entry["autotune"] and entry["autotune"].get("is_trial"))


def rank(entries: Sequence[LaunchRecord], operators: Mapping[str, Mapping[OperatorCall, int]] | None = None) -> Ranking:
    """`operators` has, for each GPU, how often each call of torch's own operators was made."""
    calls, kernels = [0] * len(entries), defaultdict(list)
    unpredicted: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for numbers in _contests(entries):
        contest = [entries[number] for number in numbers]
        if is_trial(contest[0]):
            continue
        best, calls[numbers[0]] = contest[0], contest[0]["calls"]
        # A configuration whose work is a guess could be the fastest, so the others are not ranked either.
        reasons = [note for entry in contest if entry["predicted_us"] is None for note in entry["predicted_notes"]]
        if best["predicted_us"] is not None and not reasons:
            kernels[best["gpu"], best["kernel"], best["file"]].append(contest)
        else:
            unpredicted[best["gpu"]][best["kernel"]] += reasons[:1]
    gpus = list(dict.fromkeys(entry["gpu"] for entry in entries))
    records = sorted(map(_kernel, kernels.values()), key=lambda each: (gpus.index(each["gpu"]), -each["predicted_us"]))
    floors = [record for gpu, made in (operators or {}).items() for record in _operators(gpu, made)]
    return Ranking(calls, records, unpredicted, floors)


def _kernel_row(kernel: Mapping[str, Any]) -> dict[str, Any]:
    ends = (format_value(rounded(kernel[f"predicted_{end}_us"], 2)) for end in ("low", "high"))
    own = [f"{line['file']}:{line['line']}" for line in kernel["costliest_lines"]]
    lines = (kernel["operators"] and kernel["model_lines"]) or own
    name = kernel["kernel"]
    if kernel["operators"] and len(name) > _NAME_WIDTH:  # Inductor's names list every operator, and end in a number.
        name = f"{name[: _NAME_WIDTH - 15]}...{name[-12:]}"
    return {
        **kernel,
        "kernel": name,
        "us": kernel["predicted_us"],
        "range": " to ".join(ends),
        "line": next(iter(lines), None),
    }


def _operator_rows(operators: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    shown = operators if len(operators) <= OPERATOR_ROWS else operators[: OPERATOR_ROWS - 1]
    for each in shown:
        name = " ".join(filter(None, [each["operator"], each["shapes"], "(torch)"]))
        line = f"{each['file']}:{each['line']}"
        yield {**each, "kernel": name, "us": each["floor_us"], "predicted_bound": each["bound"], "line": line}
    if rest := operators[len(shown) :]:
        us, calls = (sum(each[key] for each in rest) for key in ("floor_us", "calls"))
        yield {"kernel": f"{len(rest)} other operators (torch)", "calls": calls, "us": us, "floor_us": us}


def ranking_tables(ranking: Ranking) -> Iterator[Table]:
    for gpu in dict.fromkeys([*(each["gpu"] for each in ranking.kernels + ranking.operators), *ranking.unpredicted]):
        kernels = [kernel for kernel in ranking.kernels if kernel["gpu"] == gpu]
        operators = [each for each in ranking.operators if each["gpu"] == gpu]
        missing = ranking.unpredicted.get(gpu, {})
        reasons = list(dict.fromkeys(reason for each in missing.values() for reason in each[:1]))
        if not (kernels or reasons or (operators and not missing)):
            continue
        rows = sorted([*map(_kernel_row, kernels), *_operator_rows(operators)], key=lambda row: -row["us"])
        total = sum(row["us"] for row in rows)
        for row in rows:
            row |= {name: rounded(row.get(name)) for name in ("predicted_us", "floor_us")}
            row["line"] = from_its_package(row.get("line") or "") or None
            row["share"] = f"{row['us'] / total:.0%}"
        notes = list(dict.fromkeys(note for kernel in kernels for note in kernel["predicted_notes"]))
        notes += [_FLOORS] if operators else []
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
