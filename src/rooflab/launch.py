"""The record of one launch that reports show: what was asked for, and the Result of examining it."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from rooflab.checks.rules import Fault, Finding, is_accepted
from rooflab.examine import Result
from rooflab.hardware.architectures import Architecture
from rooflab.isa.instructions import Instruction
from rooflab.isa.places import Place, display_path

_PARTS = ("request", "figures", "observed", "prediction")


@dataclass(frozen=True)
class Request:
    """A launch as the user's code made it. If the kernel did not compile, `error` says why.

    `arguments` has each scalar's value, and each tensor's type and shape as text. It `has_work` if it was given
    tensors, none of them empty, and no scalar that is 0. `autotune` has the configuration that an autotuner is trying.
    A kernel of torch.compile has the `model_lines` that it comes from, and the `operators` that it computes.
    """

    kernel: str
    file: str
    line: int
    config: dict[str, Any]
    grid: tuple[int, ...] | None
    triton: str | None
    arguments: dict[str, Any] = field(default_factory=dict)
    autotune: dict[str, Any] | None = None
    error: str | None = None
    has_work: bool = False
    compiler: str = "Triton"
    model_lines: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()

    @property
    def made_by(self) -> str:
        return f"{self.compiler} {self.triton}" if self.triton else self.compiler


class OperatorCall(NamedTuple):
    """A call of one of torch's own operators in a dry run. rooflab sees none of its code, so it has only a floor."""

    name: str
    shapes: str
    place: Place
    bytes: int
    flops: float
    floor_us: float
    bound: str


@dataclass(frozen=True, kw_only=True)
class Launch(Result):
    """It was made `calls` times. `source_lines` has the text of each line at that time, since a notebook's may change.

    The fields of its request, figures, observed and prediction can be read from it directly, as `launch.vgprs`.
    """

    request: Request
    calls: int = 1
    assembly: str = field(default="", repr=False)
    source_lines: Mapping[Place, str] = field(default_factory=dict, repr=False)

    def __getattr__(self, name: str) -> Any:
        for part in _PARTS:
            if name in (values := vars(self.__dict__[part]) if part in self.__dict__ else {}):
                return values[name]
        raise AttributeError(f"a launch has no {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for part in _PARTS for name in vars(getattr(self, part)))]

    @property
    def arch(self) -> str:
        return self.machine_code.arch

    @property
    def architecture(self) -> Architecture:
        return self.machine_code.architecture

    @property
    def autotuned(self) -> bool:
        return self.request.autotune is not None

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        return self.machine_code.instructions

    def with_fault(self, fault: Fault) -> "Launch":
        finding = Finding.of(fault, self.machine_code)
        if is_accepted(finding.rule, finding.source):
            return replace(self, accepted=(*self.accepted, (finding.rule, Place(finding.file, finding.line))))
        return self.with_findings([finding])

    def count(self, *prefixes: str) -> int:
        """How many instructions have a name that starts with one of `prefixes`."""
        return sum(count for name, count in self.figures.instruction_counts.items() if name.startswith(prefixes))

    def entry(self) -> dict[str, Any]:
        """The launch as `inspect --json` gives it."""
        entry = {"kernel": self.request.kernel, "gpu": self.gpu, "arch": self.arch, "autotuned": self.autotuned}
        for part in (getattr(self, name) for name in _PARTS):
            entry |= {
                each.name: getattr(part, each.name) for each in fields(part) if each.name not in ("work", "has_work")
            }
        lines = {
            "costliest_lines": self.prediction.costliest_lines,
            "counters_by_line": self.observed.counters_by_line,
            "unchecked": [each.as_dict() for each in self.observed.unchecked],
            "ignored": [place._asdict() | {"rule": rule} for rule, place in self.accepted],
            "findings": [asdict(finding) for finding in self.findings],
        }
        shown = {name: [line | {"file": display_path(line["file"])} for line in each] for name, each in lines.items()}
        own = {"file": display_path(self.request.file), "load_bits": self.load_bits, "calls": self.calls}
        return entry | own | shown | {"evidence": "compiled"}

    def row(self) -> dict[str, Any]:
        """The figures as one flat row of results."""
        request, figures, compiled = self.request, self.figures, self.request.error is None
        return {
            "evidence": "compiled",
            "kernel": request.kernel,
            "gpu": self.gpu,
            "arch": self.arch,
            "triton": request.triton,
            "config": " ".join(f"{name}={value}" for name, value in request.config.items()),
            "matrix_instruction": ", ".join(figures.matrix_instructions) or None,
            "matrix_count": sum(figures.matrix_instructions.values()) if compiled else None,
            "full_rate": figures.full_rate,
            "vgprs": figures.vgprs,
            "spills": figures.spills,
            "lds_bytes": figures.lds_bytes,
            "waves_per_simd": figures.waves_per_simd,
            "limiter": figures.limiter,
            "load_bits": self.load_bits,
            "instructions": len(self.instructions) if compiled else None,
            "code_hash": figures.code_hash,
            "error": request.error,
        }


class DistinctLaunches(list[Launch]):
    """Launches in the order of their first calls. Those that would have the same row in a report are merged."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}

    def add(self, launch: Launch) -> bool:
        """Whether it brought anything new, other than its calls."""
        number = self.number_of(launch)
        if number == len(self):
            self.append(launch)
            return True
        old = self[number]
        had = {(each.rule, each.severity, each.file, each.line) for each in old.findings}
        findings = [each for each in launch.findings if (each.rule, each.severity, each.file, each.line) not in had]
        unchecked = tuple(each for each in launch.observed.unchecked if each not in old.observed.unchecked)
        accepted = tuple(each for each in launch.accepted if each not in old.accepted)
        observed = replace(old.observed, unchecked=old.observed.unchecked + unchecked)
        merged = replace(old, calls=old.calls + launch.calls, observed=observed, accepted=old.accepted + accepted)
        sums = dict(sorted([*old.narrow_sums.items(), *launch.narrow_sums.items()]))  # The longer of each stays.
        loops, atomics = old.repeated_loops | launch.repeated_loops, old.atomics | launch.atomics
        merged = replace(merged, repeated_loops=loops, narrow_sums=sums, atomics=atomics)
        self[number] = merged.with_findings(findings) if findings else merged
        return bool(findings or unchecked or accepted)

    def number_of(self, launch: Launch) -> int:
        """The time is part of a launch's identity, since known values can change what the same arguments do."""
        request = launch.request
        given = repr((request.config, request.arguments, launch.prediction.predicted_us, request.error))
        key = (
            request.kernel,
            request.file,
            launch.figures.code_hash,
            request.grid,
            given,
            launch.observed.counters is None,
            launch.observed.matrix_sums,
        )
        return self._numbers.setdefault(key, len(self))
