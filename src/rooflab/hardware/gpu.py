"""A product and its peaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rooflab.errors import RooflabError, unknown
from rooflab.files import PathLike
from rooflab.hardware.achievable import Ceiling, find_ceilings
from rooflab.hardware.architectures import Architecture, architecture_of_target, architecture_or_guess, wave_size_of

DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp6", "fp4", "fp32_vector", "fp64_vector")


class UnknownPeak(RooflabError):
    """A GPU lacks a dtype, or nobody knows its rate. `fact` is the message without its advice."""

    def __init__(self, fact: str, advice: str = "") -> None:
        super().__init__(f"{fact}; {advice}" if advice else fact)
        self.fact = fact


@dataclass(frozen=True)
class Source:
    """Where a figure comes from. `basis` is vendor, secondary, derived, unconfirmed or user."""

    basis: str
    references: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gpu:
    """One product. Figures are for the whole package, and None where they are unknown.

    `peak_tflops` holds dense peaks on the best unit (TOP/s for int8), and has no key for a dtype that the hardware
    lacks. `l3_mib` is the Infinity Cache, 0 where there is none. `dies` is how many GPUs software sees in a package
    that is not partitioned. `runner` names the product whose job scripts this one uses; no figure depends on it.
    """

    id: str
    name: str
    arch: str
    compute_units: int | None = None
    boost_mhz: float | None = None
    memory_gib: float | None = None
    bandwidth_gb_s: float | None = None
    l2_mib: float | None = None
    l3_mib: float | None = None
    peak_tflops: Mapping[str, float | None] = field(default_factory=dict, hash=False)
    dies: int = 1
    xcds: int | None = None
    integrated: bool = False
    pci_ids: tuple[str, ...] = ()
    runner: str = ""
    aliases: tuple[str, ...] = ()
    sources: Mapping[str, Source] = field(default_factory=dict, hash=False, repr=False)
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return self.id

    @property
    def architecture(self) -> Architecture:
        return architecture_of_target(self.arch)

    @property
    def vendor(self) -> str:
        return architecture_or_guess(self.arch).vendor

    @property
    def wave_size(self) -> int:
        return wave_size_of(self.arch)

    @property
    def unconfirmed(self) -> list[str]:
        return [figure for figure, source in self.sources.items() if source.basis == "unconfirmed"]

    @property
    def peaks(self) -> dict[str, float | None]:
        """The peaks, keyed like `achievable`."""
        return {"bandwidth": self.bandwidth_gb_s, **self.peak_tflops}

    @property
    def achievable(self) -> dict[str, Ceiling]:
        """The best known rates, under "bandwidth" and the dtypes; a key is absent where nobody has measured."""
        return self.ceilings()

    @property
    def from_user(self) -> bool:
        return any(source.basis == "user" for source in self.sources.values())

    def ceilings(self, results: PathLike | None = None) -> dict[str, Ceiling]:
        """`achievable`, with the user's stored results taken from the folder `results`."""
        return find_ceilings(self.id, self.peaks, results, rated=not self.from_user)

    def peak(self, dtype: str) -> float:
        """The dense peak in TFLOP/s, or an error that says whether the hardware or only the figure is missing."""
        if dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
        if dtype not in self.peak_tflops:
            raise UnknownPeak(f"the {self.name} has no {dtype} hardware", f"it has {', '.join(self.peak_tflops)}")
        if (value := self.peak_tflops[dtype]) is None:
            raise UnknownPeak(
                f"the {dtype} peak of the {self.name} is unknown",
                "measure it with 'rooflab run ceilings', or give it in your own GPU file (see 'rooflab specs --help')",
            )
        return value
