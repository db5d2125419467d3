"""From what a tool states to a Device.

The evidence ranks: PCI id, then product name, then target, CU count and memory size together. Names come from a
database on the user's machine and are often empty or generic, and the target can be overridden; the id cannot.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rooflab.hardware.architectures import architecture_or_guess, target_name, wave_size_of
from rooflab.hardware.catalog import all_gpus, other_gpus
from rooflab.hardware.detect.sighting import Sighting, find
from rooflab.hardware.device import Device, TargetWarning
from rooflab.hardware.gpu import Gpu
from rooflab.hardware.names import named, starting_with

T = TypeVar("T")

_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4}  # and cpx, which is one per XCD
_EARLY_SILICON = {"gfx940": "gfx942", "gfx941": "gfx942"}
_USUAL_OVERRIDES = ("gfx1030", "gfx1100")
_MODEL_NUMBER = re.compile(r"\b(RX ?|[WRV]|MI(?!200\b|300\b))\d{2,4}|\b\d{3,4}[MS]\b", re.IGNORECASE)
_MIG = re.compile(r"\s*\bMIG\s+(\S+)")


def _prefer(gpus: list[Gpu], test: Callable[[Gpu], bool]) -> list[Gpu]:
    """For weak evidence, which may narrow the choice but never empties it."""
    return [gpu for gpu in gpus if test(gpu)] or gpus


def _agreed(values: Sequence[T]) -> T | None:
    return values[0] if len(set(values)) == 1 else None


def _target(stated: str | None) -> str | None:
    """Some rocm-smi versions print the stepping as two decimal digits: gfx11002 is gfx1102, gfx9010 is gfx90a."""
    target = target_name(stated or "")
    if match := re.fullmatch(r"gfx(9|1\d)(\d)(\d\d)", target or ""):
        return f"gfx{match[1]}{match[2]}{int(match[3]):x}"
    return None if target == "gfx000" else target


def _is_list(name: str) -> bool:
    """Whether `name` is a chip's entry in pci.ids, such as `Navi 31 [Radeon RX 7900 XT/7900 XTX]`."""
    return "/" in name or "[" in name


def _known(vendor: str) -> list[Gpu]:
    return [gpu for gpu in {gpu.id: gpu for gpu in (*other_gpus(), *all_gpus())}.values() if gpu.vendor == vendor]


def _by_name(name: str, gpus: list[Gpu]) -> list[Gpu]:
    if found := named(name, gpus):
        return found
    inner = re.sub(r".*\[(.*)\].*", r"\1", name)
    if inner != name or "/" in name:
        parts = [named(re.sub(r".*\b(Instinct|Radeon)\b", "", part), gpus) for part in inner.split("/")]
        return list(dict.fromkeys(gpu for part in parts for gpu in part)) if all(parts) else []
    if re.search(r"\bMI200\b", name):  # The series, on modules of the two products that are sold as OAM.
        return [gpu for gpu in gpus if gpu.arch == "gfx90a" and (gpu.dies == 2 or "OAM" not in name)]
    if name.endswith("..."):
        return starting_with(name, gpus)
    if name.startswith("...") and (found := named(re.sub(r"^\.\.\.\S*", "", name), gpus)):  # amd-smi cuts the brand.
        return found
    # Board makers add words of their own around an Instinct's model.
    return named(match[0], gpus) if (match := re.search(r"\bMI\d{2,3}[A-Z]?\b", name)) else []


def _by_id(seen: Sighting, gpus: list[Gpu]) -> list[Gpu]:
    """The products with this PCI device id, whatever their revision."""
    return [gpu for gpu in gpus if seen.pci_id and any(one.startswith(f"{seen.pci_id:04x}") for one in gpu.pci_ids)]


def _by_revision(seen: Sighting, chip: list[Gpu]) -> list[Gpu]:
    """A revision that the table lacks is a product that it lacks, unless one is listed without a revision."""
    if seen.pci_revision is None:
        return chip
    exact = [gpu for gpu in chip if f"{seen.pci_id:04x}:{seen.pci_revision:02x}" in gpu.pci_ids]
    return exact or (chip if any(f"{seen.pci_id:04x}" in gpu.pci_ids for gpu in chip) else [])


def _layouts(gpu: Gpu) -> dict[str | None, int]:
    """The CUs of one logical device, in each way that `gpu` can appear."""
    if gpu.compute_units is None:
        return {}
    if gpu.xcds is None:
        return {"gcd" if gpu.dies > 1 else None: gpu.compute_units // gpu.dies}
    modes = {mode: count for mode, count in _PARTITIONS.items() if 1 < count < gpu.xcds and gpu.xcds % count == 0}
    return {None: gpu.compute_units} | {m: gpu.compute_units // n for m, n in (modes | {"cpx": gpu.xcds}).items()}


def _compute_units(seen: Sighting, target: str | None, gpus: list[Gpu]) -> int | None:
    """HIP counts pairs of CUs on RDNA, unless GPU_ENABLE_WGP_MODE=0, which shows as a match with the named product."""
    count = seen.multiprocessors
    if seen.compute_units or not count:
        return seen.compute_units or None
    target = target or _agreed([gpu.arch for gpu in gpus])
    pairs = target and architecture_or_guess(target).cus_per_multiprocessor == 2
    sizes = {gpu.compute_units for gpu in gpus}
    return count * 2 if pairs and (count * 2 in sizes or count not in sizes) else count


def _fits_memory(gpu: Gpu, seen: Sighting, units: int | None) -> bool:
    """Tools report a little under the nominal size, and for a partition either its share or the whole."""
    if not (seen.memory_gib and gpu.memory_gib):
        return gpu.memory_gib is None
    shares = {1 / gpu.dies, units / gpu.compute_units if units and gpu.compute_units and gpu.xcds else 1 / gpu.dies}
    return any(0.87 < seen.memory_gib / (gpu.memory_gib * share) < 1.03 for share in shares)


def _products(seen: Sighting, name: str, target: str | None, notes: list[str]) -> tuple[list[Gpu], int | None]:
    """The products that fit, and the device's CU count if the tool gave one."""
    gpus = _known(seen.vendor)
    by_id, by_name = _by_id(seen, gpus), _by_name(name, gpus)
    names_a_model = bool(_MODEL_NUMBER.search(name)) and not _is_list(name)
    in_cpu = named(find(r"(?:w/|with) (Radeon \w+)", seen.cpu_name or "") or "", gpus)
    if called := [gpu for gpu in by_id if gpu in (by_name if by_name and not _is_list(name) else in_cpu)]:
        found = called
    elif by_id:
        found = _by_revision(seen, by_id)
        if names_a_model and not by_name and len(found) > 1:
            found = []
        elif by_name and not set(by_name) & set(by_id):
            notes.append(f"The name says {name}, but the PCI id {seen.pci_id:#06x} is more reliable.")
    elif by_name or names_a_model or seen.vendor == "nvidia":
        found = by_name
    elif seen.pci_id is None:
        found = [gpu for gpu in gpus if gpu.arch == _EARLY_SILICON.get(target or "", target)]
        found = _prefer(_prefer(found, in_cpu.__contains__), lambda gpu: gpu.compute_units is not None)
    else:
        found = []
    units = _compute_units(seen, target, found if by_id or by_name else [])
    if units:
        fitting = [gpu for gpu in found if units in _layouts(gpu).values() or gpu.compute_units is None]
        # A named product with fewer CUs is a slice of it (MIG, a CU mask); with more, it is another product.
        sliced = len(found) == 1 and (by_id or by_name) and units < (found[0].compute_units or 0)
        found = fitting or (found if sliced else [])
    if seen.memory_gib:
        found = _prefer(found, lambda gpu: _fits_memory(gpu, seen, units))
    if seen.integrated is not None:
        found = _prefer(found, lambda gpu: gpu.integrated == seen.integrated or gpu.xcds is not None)
    if units and target in _USUAL_OVERRIDES and not (found or by_id or names_a_model):
        doubt = f"No {target} product has {units} CUs: HSA_OVERRIDE_GFX_VERSION may be hiding the real target."
        notes.append(TargetWarning(doubt))
    return found, units


def _layout(gpu: Gpu, units: int | None, mode: str | None) -> tuple[str | None, int | None, float]:
    """The partition, CUs and share of a device that is a `gpu`."""
    layouts = _layouts(gpu)
    if not layouts or gpu.compute_units is None:
        return None, units, 1.0
    if units is None:
        parts = _PARTITIONS.get(mode or "", 1) if gpu.xcds else gpu.dies
        units = layouts.get(mode) or gpu.compute_units // parts
    partition = next((name for name, count in layouts.items() if count == units), mode or f"{units}cu")
    return partition, units, units / gpu.compute_units


def _own_memory(seen: Sighting, gpu: Gpu | None, share: float | None) -> float | None:
    """The SMI tools give each partition the whole package's memory."""
    if not seen.memory_gib:
        return None
    is_whole = gpu is not None and gpu.memory_gib and gpu.xcds and seen.memory_gib > 0.87 * gpu.memory_gib
    return round(seen.memory_gib * (share if is_whole and share else 1), 1)


def _true_target(reported: str | None, actual: str | None, notes: list[str]) -> str | None:
    if reported is None or actual is None or reported == actual:
        return reported or actual
    if _EARLY_SILICON.get(reported) == actual:
        notes.append(f"{reported} is early silicon; production parts are {actual}.")
        return reported
    notes.append(
        TargetWarning(
            f"It reports {reported} but is {actual}: HSA_OVERRIDE_GFX_VERSION is overriding the target, "
            f"and code is being compiled for {reported}."
        )
    )
    return actual


def identify(seen: Sighting, index: int = 0) -> Device:
    """The Device that `seen` describes. What the tool stated is kept, also for a card that is not in the table."""
    notes: list[str] = []
    name = " ".join((seen.name or "").split())[:200]
    name = "" if re.fullmatch(r"N/A|0x[0-9a-fA-F]+", name) else name
    mode = seen.partition.lower() if seen.partition else None
    if mig := _MIG.search(name):
        name, mode = _MIG.sub("", name), f"mig-{mig[1]}"
    reported = _target(seen.arch)
    found, units = _products(seen, name, reported, notes)
    chip = found or _by_id(seen, _known(seen.vendor))
    arch = _true_target(reported, _agreed([gpu.arch for gpu in chip]), notes)
    layouts = [_layout(gpu, units, mode) for gpu in found] or [(None if mode == "spx" else mode, units, 1.0)]
    partition, counted, share = (_agreed(column) for column in zip(*layouts, strict=True))
    known = found[0] if len(found) == 1 else None
    device = Device(
        gpu=known if known and known.peak_tflops else None,
        candidates=tuple(gpu.id for gpu in found) if known is None else (),
        name=known.name if known else name or None,
        arch=arch,
        compute_units=counted,
        wave_size=seen.wave_size or (wave_size_of(arch) if arch else 32 if seen.vendor == "nvidia" else None),
        share=share if found else None,
        index=index,
        memory_gib=_own_memory(seen, known, share),
        partition=partition,
        product_id=known.id if known else None,
        integrated=bool(_agreed([gpu.integrated for gpu in chip]) or seen.integrated),
    )
    return replace(device, notes=(*notes, *_remarks(seen, device, found)))


def _remarks(seen: Sighting, device: Device, found: list[Gpu]) -> list[str]:
    notes = []
    if len(found) > 1:
        notes.append(f"It may be any of: {', '.join(gpu.name for gpu in found)}.")
    elif not (device.arch or seen.pci_id or re.search(r"\d", device.name or "")):
        notes.append("The text does not say what this device is; rocminfo and 'amd-smi static' do.")
    elif device.gpu is None:
        revision = "" if seen.pci_revision is None else f":{seen.pci_revision:02x}"
        pci_id = f" (PCI id {seen.pci_id:04x}{revision})" if seen.pci_id else ""
        notes.append(f"It is not in the spec table{pci_id}; 'rooflab specs --help' says how to add it.")
        if found and found[0].unconfirmed and not (seen.compute_units or seen.multiprocessors):
            notes.append("Figures that the text does not state are unconfirmed: AMD's spec table lacks this product.")
    if seen.multiprocessors and device.compute_units == 2 * seen.multiprocessors:
        notes.append(f"HIP's multiprocessor count is {seen.multiprocessors}: it counts WGPs, of two CUs each.")
    if device.partition == "gcd":
        notes.append("One die of two: it has half of the package's CUs, memory and bandwidth.")
    elif device.partition and device.share:
        notes.append(f"A partition ({device.partition.upper()}) with {device.share:.3g} of the package's CUs.")
    elif any(gpu.xcds for gpu in found) and not (seen.compute_units or seen.multiprocessors or seen.partition):
        notes.append("The text shows no CU count or partition mode, so the whole package is assumed.")
    if re.search(r"\bVF\b", seen.name or ""):
        notes.append("A virtual function of the card.")
    return notes


def default_index(devices: Sequence[Device]) -> int | None:
    """The position of the device to work on: the first discrete one, else the first."""
    return min(range(len(devices)), key=lambda position: devices[position].integrated, default=None)
