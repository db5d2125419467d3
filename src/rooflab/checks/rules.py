"""The rules, and the records of what breaks one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rooflab.isa.kernel import Kernel
from rooflab.isa.places import Place

# Each rule's severity, and the guide that explains it, worst first. {family} is the guide nearest to the target.
RULES = {
    "compile-error": ("error", "porting.md#symptoms-and-fixes"),
    "lds-overflow": ("error", "{family}.md#lds-and-bank-conflicts"),
    "too-many-threads": ("error", "{family}.md#execution-model"),
    "grid-too-large": ("error", "porting.md#it-does-not-compile-or-launch"),
    "launch-refused": ("error", "porting.md#it-does-not-compile-or-launch"),
    "out-of-bounds": ("error", "porting.md#the-numbers-are-wrong"),
    "offset-overflow": ("error", "porting.md#the-numbers-are-wrong"),
    "race": ("error", "porting.md#the-numbers-are-wrong"),
    "missing-wait": ("error", "porting.md#the-numbers-are-wrong"),
    "uninitialized": ("error", "porting.md#the-numbers-are-wrong"),
    "lane-mask": ("error", "{family}.md#execution-model"),
    "divergent-barrier": ("error", "{family}.md#execution-model"),
    "fp8-range": ("error", "{family}.md#fp8"),
    "deadlock": ("error", "{family}.md#execution-model"),
    "device-assert": ("error", "porting.md#the-numbers-are-wrong"),
    "configs-disagree": ("error", "porting.md#the-numbers-are-wrong"),
    "miscompile": ("error", "porting.md#the-numbers-are-wrong"),
    "unsupported-instruction": ("error", "playbook.md#without-the-card"),
    "nan-source": ("warning", "porting.md#the-numbers-are-wrong"),
    "regression": ("warning", "playbook.md#without-the-card"),
    "tuning-side-effect": ("warning", "porting.md#the-numbers-are-wrong"),
    "outside-view": ("warning", "porting.md#the-numbers-are-wrong"),
    "missing-other": ("warning", "porting.md#the-numbers-are-wrong"),
    "fp32-dot": ("warning", "{family}.md#matrix-cores"),
    "no-matrix-core": ("warning", "{family}.md#matrix-cores"),
    "fp8-flavour": ("warning", "{family}.md#fp8"),
    "spills": ("warning", "{family}.md#registers-and-occupancy"),
    "atomic-loop": ("warning", "porting.md#it-is-slow"),
    "atomic-fences": ("warning", "porting.md#it-is-slow"),
    "narrow-loads": ("warning", "{family}.md#global-loads"),
    "uncoalesced": ("warning", "{family}.md#global-loads"),
    "bank-conflicts": ("warning", "{family}.md#lds-and-bank-conflicts"),
    "slow-launch": ("note", "workloads.md#tell-them-apart"),
    "occupancy": ("note", "{family}.md#registers-and-occupancy"),
    "small-grid": ("note", "workloads.md#latency-bound"),
}
# These say nothing of whether a kernel is right.
ABOUT_SPEED = (
    "fp32-dot", "no-matrix-core", "fp8-flavour", "spills", "atomic-loop", "atomic-fences", "narrow-loads",
    "uncoalesced", "bank-conflicts", "slow-launch", "occupancy", "small-grid",
)  # fmt: skip
# A card does not start a launch that breaks one of these.
REFUSALS = ("compile-error", "lds-overflow", "too-many-threads", "grid-too-large", "launch-refused")
# Nor can a comment accept these, since the launch does not reach its end.
_NOT_ACCEPTABLE = (*REFUSALS, "deadlock", "device-assert", "unsupported-instruction")
_ACCEPTING = re.compile(r"(?:#|//|/\*|;).*\brooflab:\s*ignore\[([^\]]*)\]")
SEVERITIES = ("error", "warning", "note")


class Fault(NamedTuple):
    """What a check reports. Without a `place` it is about the kernel as a whole.

    `within` says whose line that is, if it is not the launch's own kernel's.
    """

    rule: str
    place: Place | None
    message: str
    cost: str
    fix: str
    within: str | None = None


@dataclass(frozen=True)
class Finding:
    """`severity` is error, warning or note. `source` is the text of the line, and `guide` a page of knowledge/.

    `cost_us` is the predicted time that the fix would save, where the time model can tell. `within` names the
    kernel or the script that has the line, if that is not the launch's own kernel.
    """

    rule: str
    severity: str
    file: str
    line: int
    source: str
    message: str
    cost: str
    fix: str
    guide: str
    cost_us: float | None = None
    within: str | None = None

    @classmethod
    def of(cls, fault: Fault, kernel: Kernel) -> "Finding":
        place, (severity, guide) = fault.place or kernel.place, RULES[fault.rule]
        guide = f"knowledge/{guide.format(family=kernel.architecture.guide)}"
        texts = kernel.source(place), fault.message, fault.cost, fault.fix, guide
        return cls(fault.rule, severity, *place, *texts, within=fault.within)


def is_accepted(rule: str | None, source: str) -> bool:
    """Whether a source line has the comment `rooflab: ignore[RULE]`, which may list several rules."""
    comment = _ACCEPTING.search(source)
    return comment is not None and rule in re.findall(r"[\w-]+", comment[1]) and rule not in _NOT_ACCEPTABLE


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Each finding once: errors first, and within a severity the costliest."""

    def order(finding: Finding) -> tuple[int, float, int]:
        return SEVERITIES.index(finding.severity), -(finding.cost_us or 0), list(RULES).index(finding.rule)

    return tuple(sorted(dict.fromkeys(findings), key=order))
