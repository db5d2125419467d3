"""The records of one launch: as the compiler left it, as it was read, and what is wrong with it."""

import linecache
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from rooflab.hardware.architectures import Architecture, architecture_or_guess
from rooflab.isa.places import Place, display_path
from rooflab.isa.program import Instruction, Program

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
    "deadlock": ("error", "{family}.md#execution-model"),
    "device-assert": ("error", "porting.md#the-numbers-are-wrong"),
    "configs-disagree": ("error", "porting.md#the-numbers-are-wrong"),
    "unsupported-instruction": ("error", "playbook.md#without-the-card"),
    "regression": ("warning", "playbook.md#without-the-card"),
    "tuning-side-effect": ("warning", "porting.md#the-numbers-are-wrong"),
    "outside-view": ("warning", "porting.md#the-numbers-are-wrong"),
    "fp8-range": ("warning", "{family}.md#fp8"),
    "fp32-dot": ("warning", "{family}.md#matrix-cores"),
    "no-matrix-core": ("warning", "{family}.md#matrix-cores"),
    "fp8-flavour": ("warning", "{family}.md#fp8"),
    "spills": ("warning", "{family}.md#registers-and-occupancy"),
    "atomic-loop": ("warning", "porting.md#it-is-slow"),
    "atomic-fences": ("warning", "porting.md#it-is-slow"),
    "narrow-loads": ("warning", "{family}.md#global-loads"),
    "uncoalesced": ("warning", "{family}.md#global-loads"),
    "bank-conflicts": ("warning", "{family}.md#lds-and-bank-conflicts"),
    "occupancy": ("note", "{family}.md#registers-and-occupancy"),
    "small-grid": ("note", "workloads.md#latency-bound"),
}
SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Compiled:
    """One launch as Triton's compiler left it. `key` is equal for equal compilations.

    `stages` holds the IR and code by file suffix; `unaligned` names the arguments that are no multiple of 16.
    `arguments` has each scalar's value, and each tensor's type and shape as text.
    """

    kernel: str
    file: str
    line: int
    config: dict[str, Any]
    key: str
    grid: tuple[int, ...] | None = None
    autotuned: bool = False
    stages: Mapping[str, Any] = field(default_factory=dict)
    lds_bytes: int | None = None
    warps: int | None = None
    unaligned: tuple[str, ...] = ()
    error: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """`severity` is error, warning or note. `source` is the text of the line, and `guide` a page of knowledge/.

    `cost_us` is the predicted time that the fix would save, where the time model can tell.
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


class Load(NamedTuple):
    """An instruction that loads part of a tile: its index, its line, its width, its bits a lane, and its cure."""

    at: int
    place: Place
    width: int
    bits: float
    fix: str


_BULKY = ("work", "program", "loads", "assembly", "source_lines")


@dataclass(frozen=True)
class Launch:
    """One launch as compiled for one GPU. If it did not compile, `error` says why and the figures are None.

    `vgprs` counts all vector registers of a lane, `agprs` among them. `load_widths` counts global loads by their
    bits a lane, and `load_bits` is the width at which the bulk of the bytes is loaded. `full_rate` says whether every
    matrix instruction is the fastest that the target has for its operands, which are of 16 bits or fewer.
    `counters` and the prediction are there once the launch was emulated or dry-run: see book/manual/predict.md.
    Each of `unchecked` has a `file`, a `line`, a `message` and a `kind`: see book/manual/dry-run.md.
    `work` is what `rooflab.predict.estimate` takes.
    """

    kernel: str
    gpu: str
    arch: str
    file: str
    line: int
    config: dict[str, Any]
    grid: tuple[int, ...] | None
    triton: str
    autotuned: bool = False
    error: str | None = None
    matrix_instructions: dict[str, int] = field(default_factory=dict)
    full_rate: bool | None = None
    vgprs: int | None = None
    agprs: int | None = None
    sgprs: int | None = None
    spills: int | None = None
    scratch_bytes: int | None = None
    lds_bytes: int | None = None
    waves_per_simd: int | None = None
    limiter: str | None = None
    load_bits: int | None = None
    load_widths: dict[int, int] = field(default_factory=dict)
    code_hash: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    calls: int = 1
    autotune: dict[str, Any] | None = None
    counters: dict[str, Any] | None = None
    counters_by_line: tuple[dict[str, Any], ...] = ()
    unchecked: tuple[dict[str, Any], ...] = ()
    programs_checked: int = 0
    floor_us: float | None = None
    predicted_us: float | None = None
    predicted_warm_us: float | None = None
    predicted_low_us: float | None = None
    predicted_high_us: float | None = None
    predicted_bound: str | None = None
    predicted_notes: tuple[str, ...] = ()
    costliest_lines: tuple[dict[str, Any], ...] = ()
    findings: tuple[Finding, ...] = ()
    instruction_counts: dict[str, int] = field(default_factory=dict, repr=False)
    program: Program = field(default=Program(()), repr=False, compare=False)
    work: Any = field(default=None, repr=False, compare=False)
    loads: tuple[Load, ...] = field(default=(), repr=False)
    source_lines: dict[Place, str] = field(default_factory=dict, repr=False)
    assembly: str = field(default="", repr=False)

    @property
    def architecture(self) -> Architecture:
        return architecture_or_guess(self.arch)

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        return self.program.instructions

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def finding(self, rule: str, place: Place | None, message: str, cost: str, fix: str) -> Finding:
        """A finding about this launch. Without a place it points at the kernel's `def`."""
        place = place or Place(self.file, self.line)
        severity, guide = RULES[rule]
        source = self.source_lines.get(place) or linecache.getline(*place).strip()
        guide = f"knowledge/{guide.format(family=self.architecture.guide)}"
        return Finding(rule, severity, *place, source, message, cost, fix, guide)

    def with_findings(self, findings: Iterable[Finding]) -> "Launch":
        """With these findings too: errors first, and within a severity the costliest."""

        def order(finding: Finding) -> tuple[int, float, int]:
            return SEVERITIES.index(finding.severity), -(finding.cost_us or 0), list(RULES).index(finding.rule)

        return replace(self, findings=tuple(sorted(dict.fromkeys([*self.findings, *findings]), key=order)))

    def without(self, rules: Collection[str]) -> "Launch":
        return replace(self, findings=tuple(finding for finding in self.findings if finding.rule not in rules))

    def entry(self) -> dict[str, Any]:
        """The launch as `inspect --json` gives it."""
        entry = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _BULKY}
        findings = [asdict(finding) | {"file": display_path(finding.file)} for finding in self.findings]
        for name in ("costliest_lines", "counters_by_line", "unchecked"):
            entry[name] = [line | {"file": display_path(line["file"])} for line in entry[name]]
        return entry | {"file": display_path(self.file), "findings": findings, "evidence": "compiled"}

    def count(self, *prefixes: str) -> int:
        """How many instructions have a name that starts with one of `prefixes`."""
        return sum(count for name, count in self.instruction_counts.items() if name.startswith(prefixes))

    def row(self) -> dict[str, Any]:
        """The figures as one flat row of results."""
        compiled = self.error is None
        return {
            "evidence": "compiled",
            "kernel": self.kernel,
            "gpu": self.gpu,
            "arch": self.arch,
            "triton": self.triton,
            "config": " ".join(f"{name}={value}" for name, value in self.config.items()),
            "matrix_instruction": ", ".join(self.matrix_instructions) or None,
            "matrix_count": sum(self.matrix_instructions.values()) if compiled else None,
            "full_rate": self.full_rate,
            "vgprs": self.vgprs,
            "spills": self.spills,
            "lds_bytes": self.lds_bytes,
            "waves_per_simd": self.waves_per_simd,
            "limiter": self.limiter,
            "load_bits": self.load_bits,
            "instructions": len(self.instructions) if compiled else None,
            "code_hash": self.code_hash,
            "error": self.error,
        }
