"""The gate: what is new, worse or missing since an earlier `rooflab inspect --json`."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from rooflab.checks.rules import RULES, Finding
from rooflab.errors import RooflabError
from rooflab.files import PathLike, as_record, find_json, read_text
from rooflab.predict.constants import MODEL_VERSION
from rooflab.store.regression import REASONS, pair_launches, reasons, reweighed_rules
from rooflab.verdict import Entry

BASELINE_LIMIT_MIB = 64
# Retuning a kernel moves these about without making them news. Whether they got worse is told by the figures.
_OF_THE_TUNING = ("spills", "slow-launch", "occupancy", "small-grid")
_OF_THE_CONFIG = ("lds-overflow", "too-many-threads", "grid-too-large")
_MAY_BE_KNOWN = ("launch", "compiled region", "operator", "guess")
_FIGURES = {"more spills": "spills", "narrower loads": "load_bits"}


class _KnownFinding(msgspec.Struct):
    rule: str
    source: str


class _KnownLaunch(msgspec.Struct):
    kernel: str
    arch: str
    config: dict[str, Any]
    findings: list[_KnownFinding]
    spills: int | None = None


class _KnownEntry(msgspec.Struct):
    kind: str
    text: str


class _KnownReport(msgspec.Struct):
    launches: list[_KnownLaunch]
    stopped: str | None
    account: list[_KnownEntry] = []


def _identity(launch: Mapping[str, Any], finding: Mapping[str, Any]) -> str:
    """Without paths, line numbers and figures, so that moving code is nothing new."""
    what = launch["config"] if finding["rule"] in _OF_THE_CONFIG else "".join(finding["source"].split())
    return json.dumps([launch["arch"], launch["kernel"], finding["rule"], what], sort_keys=True)


def _causes(stopped: str | None) -> set[str]:
    return set(re.sub(r"\S+:\d+(: )?", "", stopped or "").split("; "))


def _mark_worse(old: Mapping[str, Any], new: dict[str, Any], reason: str) -> None:
    """Make the finding that tells of `reason` new, or add one if no rule does."""
    figure = _FIGURES.get(reason)
    change = f"{reason} than in the baseline: {old[figure]} then, {new[figure]} now" if figure else reason
    told = [finding for finding in new["findings"] if finding["rule"] == REASONS[reason]]
    for finding in told:
        finding |= {"new": True, "message": f"{finding['message']}; {change}" if figure else finding["message"]}
    if not told:
        severity, guide = RULES["regression"]
        cost, fix = "the code is worse than the baseline's", "undo the change, or record a new baseline if it is meant"
        added = Finding("regression", severity, new["file"], new["line"], "", change, cost, fix, f"knowledge/{guide}")
        new["findings"].append(asdict(added) | {"new": True})


@dataclass(frozen=True)
class Baseline:
    launches: Sequence[Mapping[str, Any]]
    stopped: str | None
    account: Sequence[Mapping[str, str]] = ()
    time_model: object = None

    @classmethod
    def read(cls, path: PathLike) -> "Baseline":
        text = read_text(path, BASELINE_LIMIT_MIB)
        try:
            old = find_json(text, str(path))
            as_record(old, _KnownReport, "its fields differ")
        except RooflabError as error:
            fix = "make one with `rooflab inspect ... --json > FILE`"
            raise RooflabError(f"{path} is not a baseline ({error}); {fix}") from None
        return cls(old["launches"], old["stopped"], old.get("account", ()), old.get("time_model"))

    def judge(
        self,
        entries: Sequence[dict[str, Any]],
        ignored: Collection[str] = (),
        archs: Collection[str] | None = None,
        kernels: Collection[str] | None = None,
    ) -> list[str]:
        """Mark each finding of `entries` as `new` or not, and return the kernels that are no longer launched.

        `archs` and `kernels` are what this run asked for; the baseline's others are not missed.
        """
        known = {_identity(launch, finding) for launch in self.launches for finding in launch["findings"]}
        pairs = list(pair_launches(self.launches, entries))
        for (old, _), new in zip(pairs, entries, strict=False):
            had = {finding["rule"] for finding in old["findings"]} if old else set()
            reweighed = reweighed_rules(old, new) if old and self.time_model != MODEL_VERSION else set()
            for finding in new["findings"]:
                is_tuning = finding["rule"] in _OF_THE_TUNING
                finding["new"] = finding["rule"] not in had if is_tuning else _identity(new, finding) not in known
                finding["new"] &= finding["rule"] not in reweighed
            for reason in reasons(old or new, new):
                if REASONS[reason] not in ignored:
                    _mark_worse(old or new, new, reason)
            new["findings"] = [finding for finding in new["findings"] if finding["rule"] not in ignored]
        gone = [(old["kernel"], old["arch"]) for old, new in pairs if old and not new]
        return [f"{name} on {arch}" for name, arch in gone if arch in (archs or [arch]) and name in (kernels or [name])]

    def has(self, entry: Entry) -> bool:
        """Whether the baseline stopped for the same cause or left the same work unchecked, wherever its line now is.

        An exit status or a crash does not say what went wrong, so it never matches.
        """
        if entry.status not in ("failed", "unchecked") or entry.is_exit_status:
            return False
        known = [self.stopped, *(each["text"] for each in self.account if each["kind"] in _MAY_BE_KNOWN)]
        return _causes(entry.text) <= set().union(*map(_causes, filter(None, known)))
