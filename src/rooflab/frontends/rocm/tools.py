"""ROCm's command-line tools, as shell scripts that answer for one card.

They print the fields that identify the card, in the layout of ROCm 7. What the tables lack is left out.
"""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rooflab.hardware import Gpu
from rooflab.hardware.target import Target

_VENDOR = "Advanced Micro Devices, Inc. [AMD/ATI]"
BUS, UUID = "0000:03:00.0", "00000000-0000-0000-0000-000000000001"


def _script(name: str, answers: Mapping[str, str]) -> str:
    """The first shell pattern that matches the arguments chooses the answer. Other arguments are refused."""
    cases = [f"{pattern}) printf '%s\\n' {shlex.quote(answer)} ;;" for pattern, answer in answers.items()]
    refusal = f"*) printf '%s\\n' \"rooflab's stand-in for {name} has no answer for: $*\" >&2; exit 2 ;;"
    return "\n".join(["#!/bin/sh", 'case "$*" in', *cases, refusal, "esac", ""])


def _known(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _with_hex(number: float | None, unit: str = "") -> str | None:
    return None if number is None else f"{int(number)}({int(number):#x}){unit}"


def memory_bytes(gpu: Gpu) -> int | None:
    return int(gpu.memory_gib * 2**30 / gpu.dies) if gpu.memory_gib else None


def _pci_id(gpu: Gpu) -> tuple[str | None, str]:
    """The device's id and its revision."""
    device, _, revision = gpu.pci_ids[0].partition(":") if gpu.pci_ids else ("", "", "")
    return f"0x{device}" if device else None, f"0x{revision or '00'}"


def _rocminfo(gpu: Gpu) -> dict[str, str]:
    def lines(depth: int, fields: Mapping[str, Any]) -> list[str]:
        return [f"{'  ' * depth}{f'{name}:':<25}{value}".rstrip() for name, value in _known(fields).items()]

    def agent(number: int, fields: Mapping[str, Any]) -> list[str]:
        return ["*******", f"Agent {number}", "*******", *lines(1, fields)]

    target, memory, device = Target.of(gpu), memory_bytes(gpu), _pci_id(gpu)[0]
    host = {"Name": "CPU", "Uuid": "CPU-XX", "Marketing Name": "CPU", "Vendor Name": "CPU"}
    card = {
        "Name": gpu.arch,
        "Uuid": "GPU-0000000000000001",
        "Marketing Name": gpu.name,
        "Vendor Name": "AMD",
        "Feature": "KERNEL_DISPATCH",
        "Node": 1,
        "Device Type": "GPU",
        "Chip ID": device and _with_hex(int(device, 16)),
        "Max Clock Freq. (MHz)": gpu.boost_mhz and int(gpu.boost_mhz),
        "Compute Unit": target.compute_units,
        "SIMDs per CU": 4 // target.architecture.cus_per_multiprocessor,
        "Memory Properties": "AGENT_IS_APU" if gpu.integrated else "",
        "Wavefront Size": _with_hex(target.wave_size),
        "Workgroup Max Size": _with_hex(1024),
    }
    pools = {"GLOBAL; FLAGS: COARSE GRAINED": memory, "GROUP": target.architecture.lds_bytes}
    text = [
        "ROCk module is loaded",
        *("=" * 21, "HSA System Attributes", "=" * 21, *lines(0, {"Machine Model": "LARGE"}), ""),
        *("=" * 10, "HSA Agents", "=" * 10),
        *agent(1, host | {"Node": 0, "Device Type": "CPU"}),
        *agent(2, card),
        "  Pool Info:",
    ]
    for number, (segment, size) in enumerate(_known(pools).items(), 1):
        text += [f"    Pool {number}", *lines(3, {"Segment": segment, "Size": _with_hex(size // 1024, " KB")})]
    text += ["  ISA Info:", "    ISA 1", *lines(3, {"Name": f"amdgcn-amd-amdhsa--{gpu.arch}"}), "*** Done ***"]
    return {"*": "\n".join(text)}


def _indented(fields: Mapping[str, Any], depth: int = 0) -> list[str]:
    """amd-smi's text for what its JSON holds."""
    lines = []
    for name, value in fields.items():
        label = f"{'    ' * (depth + (name != 'gpu'))}{name.upper()}:"
        if isinstance(value, dict) and "unit" not in value:
            lines += [label, *_indented(value, depth + 1)]
        else:
            lines.append(f"{label} {value['value']} {value['unit']}" if isinstance(value, dict) else f"{label} {value}")
    return lines


def asic_of(gpu: Gpu) -> dict[str, Any]:
    """What amd-smi says of the chip."""
    device, revision = _pci_id(gpu)
    asic = {
        "market_name": gpu.name,
        "vendor_id": "0x1002",
        "vendor_name": _VENDOR,
        "device_id": device,
        "rev_id": revision,
        "num_compute_units": Target.of(gpu).compute_units,
        "target_graphics_version": gpu.arch,
    }
    return _known(asic)


def _amd_smi(gpu: Gpu, version: str) -> dict[str, str]:
    memory = memory_bytes(gpu)
    size, nothing = {"value": memory >> 20, "unit": "MB"} if memory else "N/A", {"value": 0, "unit": "MB"}
    records: dict[str, dict[str, Any]] = {
        "static": {"asic": asic_of(gpu), "bus": {"bdf": BUS}, "vram": {"size": size}},
        "list": {"bdf": BUS, "uuid": UUID, "node_id": 1, "partition_id": 0},
        "metric": {"mem_usage": {"total_vram": size, "used_vram": nothing, "free_vram": size}},
    }
    versions = {"tool": "AMDSMI Tool", "version": "N/A", "amdsmi_library_version": "N/A", "rocm_version": version}
    answers = {
        "version*--json*": json.dumps([versions], indent=4),
        "version | --version": f"AMDSMI Tool: N/A | AMDSMI Library version: N/A | ROCm version: {version}",
    }
    for command, fields in records.items():
        record = {"gpu": 0} | fields
        answers[f"{command}*--json*"] = json.dumps([record] if command == "list" else {"gpu_data": [record]}, indent=4)
        answers[f"{command}*"] = "\n".join(_indented(record))
    return answers | {"''": answers["static*"]}


def _rocm_smi(gpu: Gpu) -> dict[str, str]:
    device, revision = _pci_id(gpu)
    card = {
        "Device Name": gpu.name,
        "Device ID": device,
        "Device Rev": revision,
        "Card Series": gpu.name,
        "Card Model": device,
        "Card Vendor": _VENDOR,
        "GFX Version": gpu.arch,
        "PCI Bus": BUS,
        "VRAM Total Memory (B)": memory_bytes(gpu),
        "VRAM Total Used Memory (B)": 0,
    }
    fields = {name: str(value) for name, value in _known(card).items()}
    text = [
        " ROCm System Management Interface ".center(90, "="),
        *(f"GPU[0]\t\t: {name}: {value}" for name, value in fields.items()),
        " End of ROCm SMI Log ".center(90, "="),
    ]
    return {"*--json*": json.dumps({"card0": fields}), "*": "\n".join(text)}


def _hipconfig(version: str, root: Path) -> dict[str, str]:
    defines = f" -D__HIP_PLATFORM_HCC__= -D__HIP_PLATFORM_AMD__= -I{root / 'include'}"
    settings = {
        "HIP_PATH": ("--path | -p", str(root)),
        "ROCM_PATH": ("--rocmpath | -R", str(root)),
        "HIP_COMPILER": ("--compiler | -c", "clang"),
        "HIP_PLATFORM": ("--platform | -P", "amd"),
        "HIP_RUNTIME": ("--runtime | -r", "rocclr"),
        "CPP_CONFIG": ("--cpp_config | -C", defines),
    }
    full = [f"HIP version: {version}-0", "", "==hipconfig"]
    full += [f"{name:<19}:{value}" for name, (_, value) in settings.items()]
    return {"--version | -v": f"{version}-0", **dict(settings.values()), "'' | --full | -f": "\n".join(full)}


def scripts(gpu: Gpu, version: str, root: Path) -> dict[str, str]:
    """The text of each tool, by its name, for that version of ROCm in the folder `root`."""
    tools = {
        "rocminfo": _rocminfo(gpu),
        "amd-smi": _amd_smi(gpu, version),
        "rocm-smi": _rocm_smi(gpu),
        "hipconfig": _hipconfig(version, root),
        **{name: {"*": gpu.arch} for name in ("rocm_agent_enumerator", "offload-arch", "amdgpu-arch")},
    }
    return {name: _script(name, answers) for name, answers in tools.items()}
