"""A GPU as a machine shows it."""

import re
from dataclasses import dataclass, replace

from rooflab.files import PathLike
from rooflab.hardware.achievable import Ceiling, find_ceilings
from rooflab.hardware.gpu import DTYPES, Gpu


class TargetWarning(str):
    """A note that the target which programs see may not be the card's own."""


@dataclass(frozen=True)
class Device:
    """One logical device. What is unknown is None.

    `gpu` is its row of the spec table. Where the evidence cannot decide, that is None and `candidates` holds the ids
    that fit. `compute_units` and `memory_gib` are this device's own, and `share` is its part of the package's CUs:
    0.5 for one die of an MI250X, 0.125 for a CPX partition of an MI300X.
    """

    gpu: Gpu | None
    candidates: tuple[str, ...] = ()
    name: str | None = None
    arch: str | None = None
    compute_units: int | None = None
    wave_size: int | None = None
    share: float | None = 1.0
    notes: tuple[str, ...] = ()
    index: int = 0
    memory_gib: float | None = None
    partition: str | None = None
    integrated: bool = False
    product_id: str | None = None  # Also of a product that is recognised but has no peaks in the table.

    @property
    def label(self) -> str:
        """The id that results are filed under: `mi300x`, `mi300x-cpx`, `mi250x-gcd`, `h200-nvl`."""
        if self.gpu or self.product_id:
            parts = [self.gpu.id if self.gpu else self.product_id, self.partition]
        elif self.name and not self.candidates and re.search(r"\d", self.name):
            parts = [re.sub(r"^(amd|nvidia) |\((tm|r)\)", "", self.name.lower()), self.partition]
        else:
            parts = [self.arch or "unknown", f"{self.compute_units}cu" if self.compute_units else None]
        return re.sub(r"[^a-z0-9]+", "-", "-".join(filter(None, parts)).lower())[:60].strip("-")

    @property
    def title(self) -> str:
        return f"{self.name or self.label}{f' ({self.partition.upper()})' if self.partition else ''}"

    @property
    def achievable(self) -> dict[str, Ceiling]:
        return self.ceilings()

    def ceilings(self, results: PathLike | None = None) -> dict[str, Ceiling]:
        """This device's own measured ceilings, else the package's scaled to its share. Already scaled, both ways."""
        if self.gpu is None:
            return find_ceilings(self.label, dict.fromkeys(("bandwidth", *DTYPES)), results)
        whole = self.gpu.ceilings(results)
        share = self.share or 1.0
        if share == 1:
            return whole
        note = f"Scaled to this device's share of {share:.3g}."
        scaled = {key: replace(c, value=c.value * share, note=f"{note} {c.note}".strip()) for key, c in whole.items()}
        peaks = {key: peak and peak * share for key, peak in self.gpu.peaks.items()}
        if self.gpu.dies == 1:
            # A partition with idle neighbours draws more than its share of the bandwidth.
            peaks["bandwidth"] = self.gpu.bandwidth_gb_s
        return scaled | find_ceilings(self.label, peaks, results, rated=not self.gpu.from_user)
