"""The verdict of one test, by the same rule as that of a whole run, and what its report says."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rooflab.backends.base import Settings
from rooflab.backends.events import Run
from rooflab.checks.rules import RULES
from rooflab.launch import Launch
from rooflab.report.baseline import Baseline
from rooflab.report.inspection import inspection
from rooflab.report.launches import ROWS, finding_blocks
from rooflab.verdict import Entry, Outcome, decide

_LABELS = {"failed": "It failed: ", "unchecked": "Not checked: ", "named": "Note: "}


def _is_advice(rule: str) -> bool:
    """Whether the rule is only about speed."""
    severity, guide = RULES[rule]
    return severity != "error" and not guide.endswith("#the-numbers-are-wrong")


def without_advice(launch: Launch, settings: Settings) -> Launch:
    """A test's sizes are too small for advice on speed. `inspect` and a strict run are asked for it, and keep it."""
    if settings.strict or not settings.emulate:
        return launch
    return launch.without({each.rule for each in launch.findings if _is_advice(each.rule)})


@dataclass(frozen=True)
class Judgement:
    """What rooflab saw during a test, whatever the test's own assertions say.

    `account` has the entries that were not simply checked. `findings` are as the JSON has them, each with its `kernel`.
    """

    account: list[Entry]
    findings: list[dict[str, Any]]
    text: str

    @property
    def outcome(self) -> Outcome:
        """A test need not launch anything. A whole run must."""
        return decide([*self.account, Entry("test", "checked")])

    @property
    def cause(self) -> Entry:
        """The first reason why it did not pass."""
        status = "failed" if self.outcome == "failed" else "unchecked"
        return next(each for each in self.account if each.status == status)


def _launch_lines(records: list[Mapping[str, Any]]) -> Iterator[str]:
    """The findings name their launches by number."""
    for number, record in [each for each in enumerate(records) if each[1]["findings"]][:ROWS]:
        given = " ".join(f"{name}={value}" for name, value in (record["arguments"] | record["config"]).items())
        yield f"Launch #{number}: {record['kernel']}, grid {record['grid']}, {given}"


def _whose(finding: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """A generated kernel's file is in no repository, so its finding is listed on the model's first line."""
    folder, path = os.environ.get("TORCHINDUCTOR_CACHE_DIR"), Path(finding["file"]).resolve()
    if not (record["model_lines"] and folder and path.is_relative_to(Path(folder).resolve())):
        return {"kernel": record["kernel"]}
    file, _, line = record["model_lines"][0].rpartition(":")
    return {"kernel": record["kernel"], "file": file, "line": int(line)}


def judge(run: Run, settings: Settings, baseline: Baseline | None) -> Judgement:
    if not run.launches and not run.entries:
        return Judgement([], [], "")
    report = inspection(
        "the test", [run], replace(settings, kernels=frozenset()), settings.strict, settings.ignored, baseline
    )
    # That no code ran, or that a baseline's kernel is missing, can only be said of the whole run.
    account = [Entry(**each) for each in report.data["account"] if each["kind"] not in ("result", "baseline")]
    account += [each for each in run.entries if each.kind == "result"]
    records = [
        record
        | {"findings": [each for each in record["findings"] if each.get("new", True) and _is_shown(each, settings)]}
        for record in report.data["launches"]
    ]
    findings = [each | _whose(each, record) for record in records for each in record["findings"]]
    lines = [*_launch_lines(records)]
    lines += [f"{_LABELS[each.status]}{each}" for each in account if each.kind != "finding"]
    blocks = repr(finding_blocks(records, [record["calls"] for record in records], every=False))
    return Judgement(account, findings, "\n\n".join(filter(None, [blocks, "\n".join(lines)])))


def _is_shown(finding: Mapping[str, Any], settings: Settings) -> bool:
    return not _is_advice(finding["rule"]) or (settings.strict and finding["severity"] == "warning")
