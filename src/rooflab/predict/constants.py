"""The time model's constants. book/manual/predict.md gives the source of each, or says that it was fitted."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Constants:
    """Times are in cycles at the boost clock, and rates are for one CU, or on RDNA one pair of CUs."""

    launch_us: float
    fetch: float  # An instruction that runs for the first time, and so misses the instruction cache.
    dispatch: float  # Starting a wave.
    issue: float  # From one instruction of a wave to its next.
    barrier: float
    overlap: float  # The p of the p-norm that joins the units' times: 1 adds them, and infinity takes the longest.
    lds_bytes: float  # Bandwidth, in bytes a cycle.
    lds_latency: float
    l1_bytes: float  # Bandwidth, in bytes a cycle.
    l1_line: float  # Looking up one cache line.
    l1_latency: float
    in_flight_bytes: float  # The most bytes of loads that can be waiting after a miss in L1.
    store_line: float  # Writing to one cache line, which goes through to L2.
    l2_bytes: float  # Bandwidth, in bytes a cycle, when every CU is using L2.
    l2_latency: float
    l3_speedup: float  # The Infinity Cache's bandwidth over the memory's peak.
    l3_latency: float
    memory_share: float  # The share of the peak bandwidth that streaming accesses reach.
    memory_latency: float
    droop: float  # The share of the clock that is lost when every matrix core is always busy.
    # The names of those that benchmarks/time_model.py fits.
    fitted: tuple[str, ...] = ()
    # Whether any kernel with a published time used the matrix cores.
    timed_matrix: bool = True


# How far the range reaches to each side, as a factor: where published times validate the model, and elsewhere.
SPREAD, UNVALIDATED_SPREAD = 1.35, 2.0
# A smaller predicted ratio between two versions of a kernel is too close to call.
SMALLEST_GAIN = 1.1
# Raise this with any change to the terms or the constants. Stored predictions are compared only within one version.
MODEL_VERSION = 2

_CDNA3 = Constants(
    launch_us=1.5, fetch=2, dispatch=16, issue=4, barrier=16, overlap=3, lds_bytes=128, lds_latency=64,
    l1_bytes=64, l1_line=1, l1_latency=116, in_flight_bytes=32768, store_line=2, l2_bytes=42, l2_latency=213,
    l3_speedup=1.8, l3_latency=455, memory_share=0.75, memory_latency=888, droop=0.45,
)  # fmt: skip
_RDNA4 = Constants(
    launch_us=2, fetch=2, dispatch=16, issue=2, barrier=16, overlap=3, lds_bytes=256, lds_latency=64,
    l1_bytes=256, l1_line=0.5, l1_latency=100, in_flight_bytes=65536, store_line=1, l2_bytes=64, l2_latency=250,
    l3_speedup=2.2, l3_latency=500, memory_share=0.94, memory_latency=900, droop=0.1,
)  # fmt: skip
# Where each fit starts: published figures, and for the rest a guess.
UNFITTED = {
    "CDNA3": _CDNA3,
    "CDNA4": replace(_CDNA3, lds_bytes=256, in_flight_bytes=16384, memory_share=0.85, droop=0.34),
    "RDNA3.5": replace(_RDNA4, memory_share=0.83),
    "RDNA4": replace(_RDNA4, timed_matrix=False),
}
_FITS: dict[str, dict[str, Any]] = {
    "CDNA3": {
        "launch_us": 1.35, "fetch": 1.6, "overlap": 3.83, "lds_latency": 47.4, "store_line": 1.24,
        "memory_share": 0.678, "memory_latency": 487,
    },
    "CDNA4": {
        "launch_us": 2.46, "overlap": 5.81, "in_flight_bytes": 9270, "memory_share": 0.881, "memory_latency": 476,
    },
    "RDNA3.5": {"overlap": 1.5, "lds_bytes": 141},
    "RDNA4": {"launch_us": 6.83, "overlap": 2.51, "lds_bytes": 72, "l3_speedup": 2.24, "memory_share": 0.964},
}  # fmt: skip
CONSTANTS = {family: replace(UNFITTED[family], fitted=tuple(fit), **fit) for family, fit in _FITS.items()}
# No kernel was timed on these. They follow their neighbours, except where a figure of their own is published.
CONSTANTS["CDNA2"] = replace(
    CONSTANTS["CDNA3"], fitted=(), launch_us=2.1, l1_latency=125, l2_bytes=27, l2_latency=250, memory_share=0.8,
    memory_latency=590, droop=0.07,
)  # fmt: skip
CONSTANTS["RDNA3"] = replace(CONSTANTS["RDNA3.5"], fitted=())

# For deciding whether something is a finding, which a refit must not change.
NOMINAL = UNFITTED | {"CDNA2": UNFITTED["CDNA3"], "RDNA3": UNFITTED["RDNA3.5"]}

# What each timer of data/timings.csv adds to a kernel's own time.
TIMER_US = {"trace": 0, "graph": 0, "do_bench": 4.3, "events": 4.0}
