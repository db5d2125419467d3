"""Showing compiled launches: their figures, their findings, and their assembly beside the source."""

import heapq
import html
import itertools
import math
import operator
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooflab.checks.rules import RULES, SEVERITIES
from rooflab.isa.places import Place, display_path
from rooflab.launch import Launch
from rooflab.report.ranking import LaunchRecord, Ranking, from_its_package, is_trial, rounded
from rooflab.report.table import Blocks, Table, _printable, format_value

WIDTH = 118
# Unless kernels are named, the text shows this many of a kernel's launches for each GPU, and of a finding's variants.
ROWS, VARIANTS = 12, 6
_COMPILED = {
    "number": "#", "gpu": "GPU", "matrix": "matrix instruction", "vgprs": "VGPRs", "spills": "spills",
    "lds_bytes": "LDS bytes", "waves_per_simd": "waves/SIMD", "load_bits": "load bits", "grid": "grid",
}  # fmt: skip
_COUNTED = {
    "number": "#", "calls": "calls", "waves": "waves", "matrix": "matrix", "vector": "vector", "scalar": "scalar",
    "memory": "memory", "lds": "LDS", "lds_conflict_cycles": "conflicts", "mflop": "MFLOP", "read": "MB read",
    "written": "MB written", "floor_us": "floor µs",
}  # fmt: skip


def _settings(config: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def _filled(rows: Sequence[LaunchRecord], columns: Mapping[str, str]) -> dict[str, str]:
    return {key: heading for key, heading in columns.items() if any(row.get(key) not in (None, "") for row in rows)}


def _in_the_model(launches: Sequence[LaunchRecord]) -> list[str]:
    """Where a kernel that torch.compile generated comes from."""
    files: dict[str, set[int]] = defaultdict(set)
    for file, _, line in (each.rpartition(":") for launch in launches for each in launch["model_lines"]):
        files[from_its_package(file)].add(int(line))
    places = ", ".join(f"{file}:{','.join(map(str, sorted(lines)))}" for file, lines in files.items())
    operators = ", ".join(dict.fromkeys(each for launch in launches for each in launch["operators"]))
    texts = [f"{label}: {text}" for label, text in (("compiled from", places), ("operators", operators)) if text]
    options: dict[str, Any] = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    return [line for text in texts for line in textwrap.wrap(text, WIDTH - 4, **options)]


def _compiled_table(members: Mapping[int, LaunchRecord], others: int) -> Table:
    """What all the launches share goes under the table, and the rest in a column."""
    settings = {number: {**launch["config"], **launch["arguments"]} for number, launch in members.items()}
    first, *_ = members.values()
    shared = {
        k: v for k, v in next(iter(settings.values())).items() if all(m.get(k, ()) == v for m in settings.values())
    }
    rows = [
        {
            **launch,
            "number": number,
            "matrix": "(does not compile)" if launch["error"] else list(launch["matrix_instructions"]),
            "grid": "x".join(map(str, launch["grid"] or ())) or None,
            "predicted_us": rounded(launch["predicted_us"]),
            "differs": _settings({k: v for k, v in settings[number].items() if k not in shared}),
        }
        for number, launch in members.items()
    ]
    columns = _COMPILED | _filled(rows, {"predicted_us": "predicted µs", "differs": "with"})
    config = _settings({name: value for name, value in shared.items() if name in first["config"]})
    notes = textwrap.wrap(f"With {config}", WIDTH, subsequent_indent="  ") if config else []
    notes += _in_the_model(list(members.values()))
    notes += [f"And {others} more launches: --kernel {first['kernel']} lists them all."] if others else []
    return Table(rows, columns, f"{first['kernel']} ({first['file']}), compiled", notes)


def _counted_table(members: Mapping[int, LaunchRecord]) -> Table:
    rows = [
        {
            **counters,
            **counters["instructions"],
            "calls": launch["calls"],
            "floor_us": rounded(launch["floor_us"]),
            "number": number,
            "mflop": counters["flops"] / 1e6,
            "read": counters["read_bytes"] / 1e6,
            "written": counters["write_bytes"] / 1e6,
        }
        for number, launch in members.items()
        if (counters := launch["counters"])
    ]
    unchecked = (each for launch in members.values() for each in launch["unchecked"])
    notes = list(dict.fromkeys(f"Unchecked at {each['file']}:{each['line']}: {each['message']}" for each in unchecked))
    how = "emulated" if all(each["evidence"] == "emulated" for each in members.values()) else "scaled from a dry run"
    return Table(rows, _filled(rows, _COUNTED), f"Instructions and work in one call, {how}", notes)


def _most_telling(members: Mapping[int, LaunchRecord], ranking: Ranking) -> dict[int, LaunchRecord]:
    """For each GPU the launches with errors, and then those that take the most time."""

    def weight(number: int) -> tuple[bool, float]:
        is_wrong = any(each["severity"] == "error" for each in members[number]["findings"])
        return ranking.calls[number] > 0 and is_wrong, ranking.calls[number] * (members[number]["predicted_us"] or 1)

    chosen: set[int] = set()
    for gpu in {launch["gpu"] for launch in members.values()}:
        chosen.update(heapq.nlargest(ROWS, (n for n, launch in members.items() if launch["gpu"] == gpu), key=weight))
    return {number: launch for number, launch in members.items() if number in chosen}


def launch_tables(launches: Sequence[LaunchRecord], ranking: Ranking, every: bool) -> Iterator[Table]:
    """Each kernel's code and counters, the slowest kernel first. An autotuner's configurations are fastest first."""
    kernels: dict[tuple[str, str], dict[int, LaunchRecord]] = {
        (each["kernel"], each["file"]): {} for each in ranking.kernels
    }
    starts: dict[object, int] = {}

    def order(number: int) -> tuple[int, float]:
        launch = launches[number]
        call = (launch["gpu"], launch["autotune"]["call"]) if launch["autotune"] else number
        return starts.setdefault(call, number), launch["predicted_us"] or math.inf

    for number in sorted(range(len(launches)), key=order):
        launch = launches[number]  # Each template that Inductor tries has a file of its own.
        kernels.setdefault((launch["kernel"], "" if is_trial(launch) else launch["file"]), {})[number] = launch
    for members in kernels.values():
        shown = dict(members if every else _most_telling(members, ranking))
        yield _compiled_table(shown, len(members) - len(shown))
        counted = _counted_table({number: launch for number, launch in shown.items() if ranking.calls[number]})
        if counted.rows or counted.notes:
            yield counted


def _numbers(numbers: Sequence[int], every: bool) -> str:
    shown = numbers if every else numbers[:ROWS]
    return ",".join(map(str, sorted(shown))) + (f" and {len(numbers) - ROWS} more" if shown != numbers else "")


def finding_blocks(launches: Sequence[LaunchRecord], calls: Sequence[int], every: bool) -> Blocks:
    """The findings that no baseline has: errors first, then by what they cost in the launches that would run.

    Those of one rule on one line share a block.
    """
    costs: dict[tuple, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    groups: dict[tuple, dict[tuple[str, str, str], dict[str, list[int]]]] = {}
    guides: dict[tuple, dict[str, None]] = {}
    for number, launch in sorted(enumerate(launches), key=lambda pair: not calls[pair[0]]):
        for finding in launch["findings"]:
            if finding.get("new", True):
                within = finding.get("within") or launch["kernel"]
                key = (*(finding[name] for name in ("rule", "file", "line", "severity", "source")), within)
                detail = finding["message"], finding["cost"], finding["fix"]
                groups.setdefault(key, {}).setdefault(detail, {}).setdefault(launch["gpu"], []).append(number)
                guides.setdefault(key, {})[finding["guide"]] = None
                costs[key][launch["gpu"]] += (finding["cost_us"] or 0) * calls[number]

    def order(key: tuple) -> tuple:
        return SEVERITIES.index(key[3]), -max(costs[key].values()), list(RULES).index(key[0]), key[1:3]

    rows = []
    for key in sorted(groups, key=order):
        rule, file, line, severity, source, kernel = key
        # These rules are about the whole kernel, so its `def` line would say nothing.
        lines = [f"| {source}"] if source and RULES[rule][0] != "note" else []
        details = list(groups[key])
        numbers = [number for gpus in groups[key].values() for each in gpus.values() for number in each]
        lines += _in_the_model([launches[number] for number in numbers])
        alike = [len({detail[part] for detail in details}) == 1 for part in (1, 2)]
        for detail, gpus in list(groups[key].items())[: None if every else VARIANTS]:
            who = ", ".join(f"{gpu} #{_numbers(numbers, every)}" for gpu, numbers in gpus.items())
            lines.append(f"{who}: {detail[0]}")
            own = zip(("cost", "fix"), detail[1:], alike, strict=True)
            lines += [f"  {label}: {text}" for label, text, same in own if not same]
        lines += [f"and {len(details) - VARIANTS} more of this kind"] * (len(details) > VARIANTS and not every)
        common = zip(("cost", "fix"), details[0][1:], alike, strict=True)
        lines += [f"{label}: {text}" for label, text, same in common if same]
        lost = {gpu: cost for gpu, cost in costs[key].items() if round(cost, 6)}  # Less is rounding noise.
        if losses := [f"{format_value(rounded(cost))} µs on the {gpu}" for gpu, cost in lost.items()]:
            lines.append(f"time lost over all calls: {', '.join(losses)} (modelled)")
        lines.append(f"see: {', '.join(guides[key])}")
        rows.append({"heading": f"{file}:{line}: {severity}: {rule} in {kernel}", "lines": lines})
    return Blocks(rows)


@dataclass(frozen=True, repr=False)
class Listing(Table):
    """Each source line of a kernel, with the instructions that it became."""

    def __repr__(self) -> str:
        lines = [self.title]
        for row in self.rows:
            lines += [f"{row['place']}  {row['source']}", *(f"    {text}" for text in [row["counted"]] if text)]
            lines += [f"        {text}" for text in row["instructions"]]
        return _printable("\n".join(lines))

    def _repr_html_(self) -> str:
        def cell(text: str, style: str = "") -> str:
            block = f'<pre style="margin:0;padding:0;border:0;background:none;{style}">{html.escape(text)}</pre>'
            return f'<td style="text-align:left;vertical-align:top">{block}</td>'

        wrap = "white-space:pre-wrap;word-break:normal;overflow-wrap:break-word"
        body = "".join(
            "<tr>"
            + cell(f"{row['place']} ({len(row['instructions'])})\n{row['source']}\n{row['counted']}", wrap)
            + cell("\n".join(row["instructions"]), "max-height:14em;overflow:auto;white-space:pre")
            + "</tr>"
            for row in self.rows
        )
        widths = {"source (instructions)": 30, "assembly": 70}
        head = "".join(f'<th style="text-align:left;width:{width}%">{name}</th>' for name, width in widths.items())
        table = (
            f'<table style="table-layout:fixed;width:100%"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
        )
        title = f'<p class="rooflab-title"><strong>{html.escape(self.title)}</strong></p>'
        return f'<div class="rooflab-table tex2jax_ignore mathjax_ignore">{title}{table}</div>'


def _line_counts(counters: Mapping[str, Any]) -> str:
    counts = {
        "instructions executed": sum(counters["instructions"].values()),
        "FLOPs": counters["flops"],
        "bytes read": counters["read_bytes"],
        "bytes written": counters["write_bytes"],
        "LDS conflict cycles": counters["lds_conflict_cycles"],
    }
    return "# " + ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def listing(launch: Launch, only: str = "") -> Listing:
    """The assembly of `launch` by source line; with `only`, just the instructions whose name contains that."""
    counted = {Place(line["file"], line["line"]): _line_counts(line) for line in launch.counters_by_line}
    place_of = operator.attrgetter("place")
    chosen = sorted((each for each in launch.instructions if only in each.name), key=place_of)
    rows = [
        {
            "place": f"{display_path(place.file)}:{place.line}",
            "source": launch.source_lines[place],
            "counted": counted.get(place, ""),
            "instructions": [each.text for each in instructions],
        }
        for place, instructions in itertools.groupby(chosen, place_of)
    ]
    what = "does not compile" if launch.error else f"compiled by {launch.request.made_by}"
    if only and not rows and not launch.error:
        matrix = ", ".join(launch.matrix_instructions) or "none"
        what += f". No instruction has {only!r} in its name; its matrix instructions are: {matrix}"
    return Listing(rows, title=f"{launch.kernel} for {launch.gpu} ({launch.arch}), {what}")
