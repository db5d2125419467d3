"""FLOPs and bytes from AMD's hardware counters.

The formulas are rocprof-compute's (src/utils/roofline_calc.py in https://github.com/ROCm/rocm-systems).
book/manual/profile.md says where they, and FETCH_SIZE, have been wrong.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rooflab.hardware.architectures import architecture_or_guess
from rooflab.profiles.totals import Totals

# Counter: the peak that its work counts against, and the operations in one count. A vector count is a wave of 64.
# No table gives a 16-bit vector peak, so the matrix one stands as the bound.
_VECTOR = {
    f"SQ_INSTS_VALU_{op}_{kind}": (dtype, 128 if op == "FMA" else 64)
    for kind, dtype in (("F16", "fp16"), ("F32", "fp32_vector"), ("F64", "fp64_vector"))
    for op in ("ADD", "MUL", "TRANS", "FMA")
}
_MATRIX_KINDS = {"F16": "fp16", "BF16": "bf16", "F32": "fp32", "F64": "fp64"}
_NEWER_KINDS = {"XF32": "tf32", "F8": "fp8", "F6F4": "fp4", "I8": "int8"}
_MOPS = "SQ_INSTS_VALU_MFMA_MOPS_"
_OPERATIONS = _VECTOR | {_MOPS + kind: (dtype, 512) for kind, dtype in (_MATRIX_KINDS | _NEWER_KINDS).items()}
_COMPLETE = {*_VECTOR, *(_MOPS + kind for kind in _MATRIX_KINDS)}
_TRAFFIC = re.compile(r"(TCC_EA0?|GL2C_EA|GL2C_MC)_(RD|WR)REQ(_\d+B)?|TCC_BUBBLE|FETCH_SIZE|WRITE_SIZE")

_GFX950_READS = (
    "Bytes read are unknown: on gfx950 TCC_BUBBLE stays 0, so the gfx942 formula gives half. Collect "
    "TCC_EA0_RDREQ_128B_sum, _64B_sum and _32B_sum."
)
_NO_BUBBLE = (
    "Bytes read are unknown: TCC_EA0_RDREQ_sum does not give the size of a request. Collect TCC_BUBBLE_sum and "
    "TCC_EA0_RDREQ_32B_sum with it on gfx942, or TCC_EA0_RDREQ_128B_sum, _64B_sum and _32B_sum on gfx950."
)
_NO_256 = (
    "Bytes read are unknown: on RDNA4 nearly all requests are of 256 bytes, which these counters leave out. Collect "
    "GL2C_EA_RDREQ_256B_sum; or, if this is an earlier Radeon, name it with --gpu."
)
_ZERO_READS = "Bytes read are unknown where the counters are 0: on Radeon they need 'amd-smi set -l STABLE_STD'."
_SOME_SIZES = "Only some sizes of read request were counted, so bytes read are a lower bound."
_RDNA4_WRITES = "Bytes written are unknown: on RDNA4, GL2C_EA_WRREQ does not give the size of a request."
_PARTIAL = "Only some FLOP counters were collected: FLOPs are a lower bound, and unknown where those are 0."
# A profile does not say which release of ROCm wrote it.
_FETCH_SIZE_DOUBTS = {
    "gfx950": "on gfx950, older releases report half (rocprofiler-sdk 1.1.0 does, 1.3.2 does not)",
    "gfx1151": "on gfx1151, releases from before February 2026 report half",
    "RDNA4": "on RDNA4, older releases leave out requests of 256 bytes, which GL2C_EA_RDREQ_256B_sum counts",
    None: "on gfx950, gfx1151 and RDNA4, older releases report half or less; name the GPU",
}
# FETCH_SIZE without the 256-byte requests stays far below this rate, in GB/s, on every kernel.
_LEAST_BELIEVED_GB_S = 5


@dataclass(frozen=True)
class Work:
    """`operations` is by the peak that they count against. `notes` say why something is unknown or doubtful.

    A `partial` count is a lower bound, since only some of its counters were collected.
    """

    operations: Mapping[str, float] | None
    read_bytes: float | None
    write_bytes: float | None
    notes: tuple[str, ...]
    partial_reads: bool
    partial_operations: bool

    @property
    def bytes(self) -> float | None:
        """Those that were recorded."""
        known = [count for count in (self.read_bytes, self.write_bytes) if count is not None]
        return sum(known) if known else None

    @property
    def all_bytes(self) -> bool:
        return None not in (self.read_bytes, self.write_bytes) and not self.partial_reads

    @property
    def complete(self) -> bool:
        return self.all_bytes and self.operations is not None and not self.partial_operations

    @property
    def flops(self) -> float | None:
        return None if self.operations is None else sum(n for dtype, n in self.operations.items() if dtype != "int8")


def counter_name(column: str) -> str | None:
    """The name that the formulas know a counter by, or None for one that they do not use."""
    text = column.strip('" ').upper().replace("FETCHSIZE", "FETCH_SIZE").replace("WRITESIZE", "WRITE_SIZE")
    name = text.removesuffix("_SUM")
    if name not in _OPERATIONS and not _TRAFFIC.fullmatch(name):
        return None
    # The suffix stays, so that a counter that is collected both raw and summed is not added to itself.
    return f"{name}_sum" if name != text else name


def _plain(counters: Mapping[str, float]) -> dict[str, float]:
    return {name.removesuffix("_sum"): value for name, value in sorted(counters.items())}


def counters_arch(kernels: Iterable[Mapping[str, float]]) -> str | None:
    """The target that these counters can only have come from, if there is one."""
    for counters in map(_plain, kernels):
        if f"{_MOPS}F6F4" in counters or "TCC_EA0_RDREQ_128B" in counters:
            return "gfx950"
        if counters.get("TCC_BUBBLE") and "TCC_EA0_RDREQ" in counters:
            return "gfx942"
        if "TCC_EA_RDREQ" in counters and f"{_MOPS}F64" in counters:
            return "gfx90a"
    return None


def _is_rdna4(arch: str | None) -> bool:
    return arch is not None and architecture_or_guess(arch).family == "RDNA4"


def believes_fetch_size(kernels: Iterable[Totals], arch: str | None) -> bool:
    """False where FETCH_SIZE shows the signs of a release that misses nearly all of RDNA4's reads."""
    fetched = ((1024 * totals.counters().get("FETCH_SIZE", 0), totals.time_ns) for totals in kernels)
    return not _is_rdna4(arch) or any(0 < _LEAST_BELIEVED_GB_S * time_ns <= size for size, time_ns in fetched)


class _Reads(NamedTuple):
    bytes: float | None
    note: str = ""
    partial: bool = False


def _requested_bytes(c: Mapping[str, float], arch: str | None) -> _Reads:
    """From the counters of read requests."""
    block = "GL2C_EA" if any(name.startswith("GL2C_EA_RDREQ") for name in c) else "TCC_EA0"
    sizes = {size: c[name] for size in (32, 64, 96, 128, 256) if (name := f"{block}_RDREQ_{size}B") in c}
    if block == "GL2C_EA" and 256 not in sizes and (_is_rdna4(arch) or not (arch or 96 in sizes)):
        return _Reads(None, _NO_256)
    if sizes.keys() & {128, 256}:
        total = sum(size * count for size, count in sizes.items())
        if not total and block == "GL2C_EA":
            return _Reads(None, _ZERO_READS)
        return _Reads(total) if sizes.keys() >= {32, 64, 128} else _Reads(total, _SOME_SIZES, partial=True)
    if {"TCC_EA_RDREQ", "TCC_EA_RDREQ_32B"} <= c.keys():
        return _Reads(64 * c["TCC_EA_RDREQ"] - 32 * c["TCC_EA_RDREQ_32B"])
    if {"TCC_EA0_RDREQ", "TCC_EA0_RDREQ_32B", "TCC_BUBBLE"} <= c.keys():
        if arch in (None, "gfx950"):  # With no target, TCC_BUBBLE is 0 throughout, which is how gfx950 looks.
            return _Reads(None, _GFX950_READS)
        return _Reads(64 * (c["TCC_EA0_RDREQ"] + c["TCC_BUBBLE"]) - 32 * c["TCC_EA0_RDREQ_32B"])
    return _Reads(None, _NO_BUBBLE if "TCC_EA0_RDREQ" in c else "")


def _read_bytes(c: Mapping[str, float], arch: str | None, believed: bool) -> _Reads:
    requested = _requested_bytes(c, arch)
    if "FETCH_SIZE" not in c or (requested.bytes is not None and not requested.partial):
        return requested
    if not c["FETCH_SIZE"] and (arch is None or architecture_or_guess(arch).is_rdna):
        return _Reads(None, _ZERO_READS)
    if not believed:
        return requested._replace(note=requested.note or _NO_256)
    doubt = _FETCH_SIZE_DOUBTS.get("RDNA4" if _is_rdna4(arch) else arch)
    note = f"FETCH_SIZE is taken as it stands, and may be a lower bound: {doubt}." if doubt else ""
    return _Reads(1024 * c["FETCH_SIZE"], note)


def _write_bytes(c: Mapping[str, float], arch: str | None) -> tuple[float | None, str]:
    for block, wide in (("TCC_EA0", "TCC_EA0"), ("TCC_EA", "TCC_EA"), ("GL2C_MC", "GL2C_EA"), ("GL2C_EA", "GL2C_EA")):
        if {f"{block}_WRREQ", f"{wide}_WRREQ_64B"} <= c.keys():
            if block == "GL2C_EA" and (_is_rdna4(arch) or not (arch or "GL2C_EA_RDREQ_96B" in c)):
                return None, _RDNA4_WRITES
            return 32 * (c[f"{block}_WRREQ"] + c[f"{wide}_WRREQ_64B"]), ""  # 32 bytes each, and 32 more if wide.
    return 1024 * c["WRITE_SIZE"] if "WRITE_SIZE" in c else None, ""


def work_done(counters: Mapping[str, float], arch: str | None, fetch_size_believed: bool) -> Work:
    """The work of one kernel. Bytes are those between L2 and the fabric, so Infinity Cache hits are among them."""
    plain = _plain(counters)
    operations: dict[str, float] = {}
    for name in plain.keys() & _OPERATIONS.keys():
        dtype, each = _OPERATIONS[name]
        operations[dtype] = operations.get(dtype, 0) + each * plain[name]
    complete = plain.keys() >= _COMPLETE
    reads, (written, on_writes) = _read_bytes(plain, arch, fetch_size_believed), _write_bytes(plain, arch)
    partial = bool(operations) and not complete
    notes = tuple(filter(None, (reads.note, on_writes, _PARTIAL if partial else "")))
    counted = operations if complete or any(operations.values()) else None
    return Work(counted, reads.bytes, written, notes, reads.partial, partial)
