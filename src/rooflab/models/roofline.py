"""The roofline: work takes at least as long as its FLOPs need, and at least as long as its bytes need."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from rooflab.errors import RooflabError, unknown
from rooflab.hardware import DTYPES, Ceiling, Device, Gpu, all_gpus, find_gpu
from rooflab.hardware.detect.identify import default_index, identify
from rooflab.hardware.detect.sighting import Sighting
from rooflab.hardware.gpu import UnknownPeak

_Answer = TypeVar("_Answer")
_DTYPE_NAMES = {"half": "fp16", "float": "fp32", "double": "fp64", "bfloat16": "bf16", "xf32": "tf32", "i8": "int8"}


@dataclass(frozen=True)
class Roof:
    """A matrix or vector rate and a memory bandwidth; None where unknown."""

    tflops: float | None
    gb_s: float | None

    @property
    def ridge(self) -> float | None:
        """The FLOPs per byte at which both take equally long."""
        return 1e3 * self.tflops / self.gb_s if self.tflops and self.gb_s else None

    def completed(self, peak: "Roof") -> "Roof":
        """With the peak where this roof has no figure: still a limit, though not one that anyone has reached."""
        return Roof(self.tflops or peak.tflops, self.gb_s or peak.gb_s)

    def knows(self, bound: str) -> bool:
        return bool(self.gb_s if bound == "memory" else self.tflops)

    def floor(self, flops: float, bytes: float) -> tuple[str, float] | None:
        """The bound, and max(FLOPs / rate, bytes / bandwidth) in µs. A tie is `memory`."""
        if (flops and not self.tflops) or (bytes and not self.gb_s):
            return None
        compute_us, memory_us = flops / (self.tflops or 1) / 1e6, bytes / (self.gb_s or 1) / 1e3
        return ("compute", compute_us) if compute_us > memory_us else ("memory", memory_us)


@dataclass(frozen=True)
class Roofs:
    """A device's two roofs for one dtype, scaled to its share. `ceilings` are the achievable one's sources."""

    device: Device
    dtype: str
    peak: Roof
    achievable: Roof
    ceilings: dict[str, Ceiling] = field(hash=False)

    @property
    def name(self) -> str:
        return self.device.title

    @property
    def unit(self) -> str:
        return "TOP/s" if self.dtype == "int8" else "TFLOP/s"

    def notes(self) -> list[str]:
        """Where the achievable roof comes from, and what else a reader of these roofs must know."""
        notes = list(self.device.notes)
        if gpu := self.device.gpu:
            if doubtful := [figure for figure in gpu.unconfirmed if figure in (self.dtype, "bandwidth_gb_s")]:
                notes.append(f"Not confirmed by a source: {', '.join(doubtful)}.")
            if gpu.xcds and self.device.share != 1:
                notes.append("A partition whose neighbours are idle can draw more than its share of the bandwidth.")
        for key in (self.dtype, "bandwidth"):
            if c := self.ceilings.get(key):
                notes.append(f"Achievable {key}, {c.evidence}: {c.method}. {c.source}")
            else:
                notes.append(f"No achievable {key} figure is known; 'rooflab run ceilings' measures it on that GPU.")
        return notes


@dataclass(frozen=True)
class Limit:
    """Some work under one roof. `pct_roof` is the floor as a percentage of the time taken. None is unknown."""

    tflops: float | None
    gb_s: float | None
    ridge: float | None
    bound: str | None
    floor_us: float | None
    pct_roof: float | None

    def row(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Placement:
    peak: Limit
    achievable: Limit


def dtype_key(dtype: object) -> str:
    """The spec table's name for `bfloat16`, `torch.float8_e4m3fn`, `F16` and the like."""
    name = re.sub(r"^torch\.|_e\dm\d\w*$", "", str(dtype).strip().lower())
    name = _DTYPE_NAMES.get(name) or re.sub(r"^(float|f|mxfp)(?=\d)", "fp", name)
    if name not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    return name


def _this_machine() -> Device:
    from rooflab.hardware.detect.live import detect_machine

    devices = detect_machine(ask_torch=False).devices
    if (default := default_index(devices)) is None:
        raise RooflabError("no GPU was found in this machine; name one with --gpu ('rooflab specs' lists them)")
    return devices[default]


def as_device(gpu: object) -> Device:
    """A product or its name as the whole card, `mi300x-cpx` or `mi250x-gcd` as that part, `auto` as the GPU present."""
    if isinstance(gpu, Device):
        return gpu
    if gpu == "auto":
        return _this_machine()
    if part := re.fullmatch(r"(.+)[- ](gcd|[cdtq]px)", str(gpu).strip().lower()):
        whole = find_gpu(part[1])
        device = identify(Sighting(whole.vendor, whole.name, whole.arch, partition=part[2]))
        if device.partition != part[2]:
            raise RooflabError(f"the {whole.name} has no {part[2].upper()} part; name the whole card, {whole.id}")
        return device
    whole = gpu if isinstance(gpu, Gpu) else find_gpu(gpu)
    # Of a product's notes, only one about the name that it was asked for by belongs to every answer.
    notes = whole.notes[: len(whole.notes) - len(find_gpu(whole.id).notes)] if isinstance(gpu, str) else ()
    return Device(whole, name=whole.name, arch=whole.arch, compute_units=whole.compute_units, notes=notes)


def one_die(device: Device) -> Device:
    """What a kernel runs on: of an MI250 or MI250X, half of the package."""
    return as_device(f"{device.gpu.id}-gcd") if device.gpu and device.gpu.dies > 1 and device.share == 1 else device


def _is_all(gpu: object) -> bool:
    return isinstance(gpu, str) and gpu.strip().lower() == "all"


def is_several(gpu: object) -> bool:
    return isinstance(gpu, list | tuple) or _is_all(gpu)


def answer_each(gpus: object, answer: Callable[[Device], _Answer]) -> tuple[list[_Answer], list[str], bool]:
    """`answer` for each GPU once, where `all` is the spec table; notes on those left out or in doubt; and whether one
    that was asked for by name is left out.
    """
    answers, left_out, doubtful, missing = {}, [], [], []
    for named in gpus if isinstance(gpus, list | tuple) else [gpus]:
        for gpu in all_gpus() if _is_all(named) else [named]:
            try:
                device = as_device(gpu)
                answers[device.label] = answer(device)
                doubtful += [device.label] * bool(device.gpu and {"bf16", "bandwidth_gb_s"} & {*device.gpu.unconfirmed})
            except UnknownPeak as error:
                if _is_all(named):
                    left_out.append(f"Left out: {error.fact}.")
                else:
                    missing.append(error)
    if not answers:
        raise missing[0] if missing else RooflabError("name at least one GPU ('rooflab specs' lists them)")
    left_out += [f"Incomplete: {error}." for error in missing]
    unconfirmed = [f"No source confirms the peaks of {', '.join(dict.fromkeys(doubtful))}."] * bool(doubtful)
    return list(answers.values()), left_out + unconfirmed, bool(missing)


def roofs(gpu: object, dtype: object) -> Roofs:
    """The roofs of a Gpu, Device or name. A dtype that it lacks is an error, and so is one with no figure at all."""
    device, key = one_die(as_device(gpu)), dtype_key(dtype)
    ceilings = {name: ceiling for name, ceiling in device.achievable.items() if name in (key, "bandwidth")}
    achievable = Roof(*(ceilings[name].value if name in ceilings else None for name in (key, "bandwidth")))
    if device.gpu is None:
        if not ceilings:
            fits = f"may be any of {', '.join(device.candidates)}" if device.candidates else "is not in the spec table"
            raise RooflabError(f"the {device.name or device.arch} {fits}; name a GPU (see 'rooflab specs --help')")
        return Roofs(device, key, Roof(None, None), achievable, ceilings)
    rate = device.gpu.peak_tflops.get(key) if achievable.tflops else device.gpu.peak(key)
    share, bandwidth = device.share or 1.0, device.gpu.bandwidth_gb_s
    # A partition's own measurement can exceed its share of the bandwidth, and no roof may lie above the peak.
    peak = Roof(rate and rate * share, bandwidth and max(bandwidth * share, achievable.gb_s or 0))
    return Roofs(device, key, peak, achievable, ceilings)


def _limit(roof: Roof, peak: Roof, flops: float, bytes: float, time_us: float | None) -> Limit:
    found = roof.completed(peak).floor(flops, bytes)
    bound, floor_us = found if found and roof.knows(found[0]) else (None, None)
    pct_roof = 100 * floor_us / time_us if floor_us is not None and time_us else None
    return Limit(roof.tflops, roof.gb_s, roof.ridge, bound, floor_us, pct_roof)


def place_under(both: Roofs, flops: float, bytes: float, time_us: float | None = None) -> Placement:
    """`place`, for roofs that are already at hand."""
    for name, value in (("flops", flops), ("bytes", bytes)):
        if not 0 <= value < 1e30:
            raise RooflabError(f"{name} must be a number from 0 to 1e30, not {value}")
    if not flops and not bytes:
        raise RooflabError("flops and bytes are both 0; give the work that the kernel does")
    if time_us is not None and not 0 < time_us < math.inf:
        raise RooflabError(f"the time must be a positive number of microseconds, not {time_us}")
    return Placement(*(_limit(roof, both.peak, flops, bytes, time_us) for roof in (both.peak, both.achievable)))


def place(gpu: object, dtype: object, flops: float, bytes: float, time_us: float | None = None) -> Placement:
    """Where work stands under the peak and the achievable roof of a Gpu, Device or name.

    If only the achievable bandwidth is known, it gives a floor only for work that is memory-bound at the peak rate;
    and likewise the other way round.
    """
    return place_under(roofs(gpu, dtype), flops, bytes, time_us)
