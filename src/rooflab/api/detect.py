"""`rooflab detect`: the GPUs of this machine, or of one whose tool output was pasted."""

import os
from typing import Any

from rooflab.errors import RooflabError
from rooflab.files import PathLike, read_text
from rooflab.hardware import Device
from rooflab.hardware.detect.identify import default_index
from rooflab.hardware.detect.live import TIMEOUT_S, detect_machine
from rooflab.hardware.detect.pasted import Detection, detect_text
from rooflab.hardware.detect.sighting import LIMIT_MIB
from rooflab.hardware.device import TargetWarning
from rooflab.report.table import Report, Table

_COLUMNS = {
    "index": "device", "product": "GPU", "name": "name", "arch": "target", "compute_units": "CUs",
    "wave_size": "wave", "memory_gib": "GiB", "share": "share", "default": "default",
}  # fmt: skip


def _fields(device: Device) -> dict[str, Any]:
    lists = {"candidates": list(device.candidates), "notes": list(device.notes)}
    return vars(device) | lists | {"gpu": device.gpu.id if device.gpu else None, "label": device.label}


def _notes(devices: list[Device]) -> list[str]:
    """Each note once, with the devices that it is about."""
    about: dict[str, list[str]] = {}
    for device in devices:
        for note in device.notes:
            about.setdefault(note, []).append(str(device.index))
    return [note if len(on) == len(devices) else f"Device {', '.join(on)}: {note}" for note, on in about.items()]


def _target(found: Detection, default: int | None) -> Report:
    if default is None:
        why = " ".join(found.notes) or "'rooflab detect --verbose' says what was tried."
        raise RooflabError(f"no GPU was found, so there is no target. {why}")
    device = found.devices[default]
    if device.arch is None:
        raise RooflabError("the GPU's target is not stated and cannot be inferred; use rocminfo or hipInfo")
    warnings = [note for note in (*device.notes, *found.notes) if isinstance(note, TargetWarning)]
    return Report({"arch": device.arch, "notes": warnings}, [Table([], title=device.arch)])


def detect(
    file: PathLike | None = None,
    *,
    text: str | None = None,
    arch: bool = False,
    verbose: bool = False,
    timeout_s: float = TIMEOUT_S,
) -> Report:
    """Identify this machine's GPUs, or those in a tool's output: in `file` (`-` is standard input) or in `text`.

    `arch` gives only the default device's target, and fails if there is none. `verbose` also shows why each other
    source was passed over. A tool that has not answered after `timeout_s` is stopped.
    """
    if file is not None and text is not None:
        raise RooflabError("give a file or text, not both")
    if not 0 < timeout_s <= 600:
        raise RooflabError(f"the timeout must be above 0 and at most 600 seconds, not {timeout_s:g}")
    if file is not None:
        found = detect_text(read_text(file, LIMIT_MIB), "standard input" if file == "-" else os.fspath(file))
    else:
        found = detect_machine(timeout_s) if text is None else detect_text(text)
    default = default_index(found.devices)
    if arch:
        return _target(found, default)

    devices = [_fields(device) for device in found.devices]
    rows = [
        {
            **device,
            "product": device["product_id"] or ("?" if device["candidates"] else None),
            "default": "*" * (n == default),
        }
        for n, device in enumerate(devices)
    ]
    title = f"GPUs, from {' and '.join(found.tools)}" if rows else "No GPU found."
    versions = ", ".join(f"{name} {version}" for name, version in found.versions.items() if version)
    notes = [*_notes(found.devices), *found.notes, *([f"Versions: {versions}"] if versions else [])]
    if found.passed_over and not rows and not verbose:
        notes.append("'rooflab detect --verbose' says what was tried.")
    tables = [Table(rows, _COLUMNS, title, notes)]
    if verbose and found.passed_over:
        tables.append(
            Table([{"source": tool, "why": why} for tool, why in found.passed_over.items()], title="Passed over")
        )
    return Report({**vars(found), "devices": devices, "default": default}, tables)
