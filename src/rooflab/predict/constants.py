"""The time model's constants. book/manual/predict.md gives the source of each, or says that it was fitted."""

from collections.abc import Mapping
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
    vector_share: float  # The share of the vector ALU's peak rate that compiled code reaches.
    lds_bytes: float  # Bandwidth, in bytes a cycle.
    lds_latency: float
    l1_bytes: float  # Bandwidth, in bytes a cycle.
    l1_line: float  # Looking up one cache line, where a load's lines are spread over all of L1's channels.
    l1_latency: float
    in_flight_bytes: float  # The most bytes of loads that can be waiting after a miss in L1.
    store_line: float  # Writing to one cache line, which goes through to L2.
    l2_bytes: float  # Bandwidth, in bytes a cycle, when every CU is using L2.
    l2_latency: float
    l3_speedup: float  # The Infinity Cache's bandwidth over the memory's peak.
    l3_latency: float
    memory_share: float  # The share of the peak bandwidth that streaming accesses reach.
    memory_latency: float
    atomic: float  # From one wave's atomic on an address to the next wave's.
    droop: float  # The share of the clock that is lost when every matrix core is always busy.
    # The names of those that benchmarks/time_model.py fits.
    fitted: tuple[str, ...] = ()
    # Whether the usual range holds the published times of kernels that the fit did not see.
    is_validated: bool = True
    # Whether any kernel with a published time used the matrix cores, and whether one queued for its atomics.
    timed_matrix: bool = True
    timed_atomics: bool = False


# How far the range reaches to each side, as a factor: where published times validate the model, and elsewhere.
SPREAD, UNVALIDATED_SPREAD = 1.35, 2.0
# A smaller predicted ratio between two versions of a kernel is too close to call.
SMALLEST_GAIN = 1.15
# Raise this with any change to the terms or the constants. Stored predictions are compared only within one version.
MODEL_VERSION = 2

_CDNA3 = Constants(
    launch_us=1.5, fetch=2, dispatch=16, issue=4, barrier=16, overlap=3, vector_share=1, lds_bytes=128, lds_latency=64,
    l1_bytes=64, l1_line=1, l1_latency=116, in_flight_bytes=32768, store_line=2, l2_bytes=42, l2_latency=213,
    l3_speedup=1.8, l3_latency=455, memory_share=0.75, memory_latency=888, atomic=200, droop=0.45,
)  # fmt: skip
_RDNA4 = Constants(
    launch_us=2, fetch=2, dispatch=16, issue=2, barrier=16, overlap=3, vector_share=1, lds_bytes=256, lds_latency=64,
    l1_bytes=256, l1_line=0.5, l1_latency=100, in_flight_bytes=65536, store_line=1, l2_bytes=64, l2_latency=250,
    l3_speedup=2.2, l3_latency=500, memory_share=0.94, memory_latency=900, atomic=200, droop=0.1,
)  # fmt: skip
# Where each fit starts: published figures, and for the rest a guess.
UNFITTED = {
    "CDNA3": _CDNA3,
    "CDNA4": replace(_CDNA3, lds_bytes=256, memory_share=0.85, droop=0.34),
    "RDNA3": replace(_RDNA4, memory_share=0.84),
    "RDNA4": replace(_RDNA4, timed_matrix=False, timed_atomics=True),
}
# One family of kernels was timed on each of these. They start from a neighbour's fit, with some figures of their own.
FOLLOWERS: dict[str, tuple[str, dict[str, Any]]] = {
    "CDNA2": ("CDNA3", {
        "launch_us": 2.1, "l1_latency": 125, "l2_bytes": 27, "l2_latency": 250, "memory_share": 0.8,
        "memory_latency": 590, "droop": 0.07, "timed_matrix": False,
    }),
    "RDNA3.5": ("RDNA3", {"launch_us": 2, "memory_share": 0.83, "is_validated": False}),
}  # fmt: skip
_FITS: dict[str, dict[str, Any]] = {
    "CDNA3": {
        "launch_us": 1.15, "fetch": 1.99, "overlap": 2.57, "lds_latency": 45.8, "l1_line": 0.738, "store_line": 1.21,
        "l2_bytes": 28, "l3_speedup": 1.73, "memory_share": 0.673, "memory_latency": 1030, "droop": 0.517,
    },
    "CDNA4": {
        "launch_us": 2.39, "fetch": 2.69, "overlap": 2.82, "lds_latency": 43.9, "l1_line": 1, "in_flight_bytes": 26400,
        "store_line": 3.81, "l2_bytes": 23.8, "l3_speedup": 1.22, "memory_latency": 1180, "droop": 0.253,
    },
    "RDNA3": {
        "launch_us": 4.66, "issue": 1.54, "overlap": 3.62, "lds_bytes": 158, "lds_latency": 56.8, "l1_line": 0.602,
        "l2_latency": 365, "l3_speedup": 1.48, "l3_latency": 375, "droop": 0.113,
    },
    "RDNA4": {
        "launch_us": 6.71, "overlap": 2.36, "vector_share": 0.484, "lds_bytes": 74, "lds_latency": 177, "l1_line": 0.68,
        "l2_latency": 267, "l3_speedup": 2.45, "atomic": 197,
    },
    "CDNA2": {},
    "RDNA3.5": {"overlap": 1.59, "vector_share": 0.404},
}  # fmt: skip


def start_of(family: str, fits: Mapping[str, Constants]) -> Constants:
    """The constants of an architecture before its own fit."""
    if family in UNFITTED:
        return UNFITTED[family]
    neighbour, own = FOLLOWERS[family]
    return replace(fits[neighbour], **own)


CONSTANTS: dict[str, Constants] = {}
for _family, _fit in _FITS.items():
    CONSTANTS[_family] = replace(start_of(_family, CONSTANTS), fitted=tuple(_fit), **_fit)

# For deciding whether something is a finding, which a refit must not change.
NOMINAL = UNFITTED | {"CDNA2": UNFITTED["CDNA3"], "RDNA3.5": UNFITTED["RDNA3"]}

# What each timer of data/timings.csv adds to a kernel's own time.
TIMER_US = {"trace": 0, "graph": 0, "do_bench": 4.3, "events": 4.0}
