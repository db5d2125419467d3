"""This machine's GPUs, from the first source that identifies them."""

import contextlib
import os
import sys
from collections.abc import Callable

from rooflab.errors import RooflabError
from rooflab.hardware.detect import kfd
from rooflab.hardware.detect.hip import with_wgp_mode
from rooflab.hardware.detect.identify import identify
from rooflab.hardware.detect.merge import clarity
from rooflab.hardware.detect.pasted import Detection, read_capture
from rooflab.hardware.detect.prefixes import tidy
from rooflab.hardware.detect.programs import Program
from rooflab.hardware.detect.sighting import Reading, Sighting
from rooflab.hardware.detect.visible import visible
from rooflab.hardware.device import TargetWarning
from rooflab.hardware.versions import software_versions, torch_runtime

TIMEOUT_S = 5.0
_TORCH_TIMEOUT_S = 60.0

# Those that list devices in HIP's order and count CUs come first.
_AMD_TOOLS = {
    "rocminfo": ["rocminfo"],
    "hipInfo": ["hipInfo"],
    "amd-smi": ["amd-smi", "static", "--json"],
    "rocm-smi": ["rocm-smi", "--showid", "--showproductname", "--showbus", "--showdriverversion", "--json"],
    "hipconfig": ["hipconfig", "--full"],
}
# Only the table gives the CUDA version, and only the query gives UUIDs and names that are never cut short.
_NVIDIA_TOOLS = {
    "nvidia-smi --query-gpu": [
        "nvidia-smi",
        "--query-gpu=name,uuid,memory.total,pci.device_id,compute_cap,driver_version",
        "--format=csv",
    ],
    "nvidia-smi": ["nvidia-smi"],
}
# Until HIP has started, torch has amdsmi count the devices, which may find none or too many.
_TORCH_SCRIPT = (
    "from torch import cuda; cuda.init(); [print(cuda.get_device_properties(n)) for n in range(cuda.device_count())]"
)


def _topology() -> Reading:
    if (reading := kfd.read_topology()) is None:
        raise RooflabError("no topology under /sys/class/kfd")
    return reading


def _output_of(program: Program) -> Reading:
    text = program.text()
    readings = list(read_capture("\n".join(tidy(text))).values())
    if not readings:
        raise RooflabError(f"printed something else: {text.strip().splitlines()[-1][:120]}")
    return max(readings, key=lambda reading: len(reading.sightings))


def _ask_torch() -> Reading:
    """In a child process, and only where it may know more: importing torch takes seconds."""
    if torch_runtime() is None:
        raise RooflabError("no GPU build of torch is installed")
    if sys.platform == "linux" and not any((kfd.ROOT / "dev" / node).exists() for node in ("kfd", "dxg", "nvidiactl")):
        raise RooflabError("not asked, since /dev has no GPU driver")
    # The empty entry of sys.path would let a torch.py in the working folder answer.
    script = f"import sys; sys.path = [entry for entry in sys.path if entry]; {_TORCH_SCRIPT}"
    with Program([sys.executable, "-c", script], _TORCH_TIMEOUT_S) as program:
        return _output_of(program)


class _Survey:
    """The sources asked so far, and per vendor the one that identifies its devices best."""

    def __init__(self) -> None:
        self.best: dict[str, tuple[tuple[float, float], str, list[Sighting]]] = {}
        self.readings: dict[str, Reading] = {}
        self.reasons: dict[str, str] = {}

    def settled(self, vendor: str) -> bool:
        return vendor in self.best and self.best[vendor][0] == (1, 1)

    def ask(self, tool: str, source: Callable[[], Reading]) -> None:
        try:
            reading = self.readings[tool] = source()
        except RooflabError as error:
            self.reasons[tool] = str(error)
            return
        self.reasons[tool] = "another source says as much" if reading.sightings else " ".join(reading.notes) or "no GPU"
        for vendor in {seen.vendor for seen in reading.sightings}:
            sightings = [with_wgp_mode(seen) for seen in reading.sightings if seen.vendor == vendor]
            score = clarity([identify(seen) for seen in sightings])
            if vendor not in self.best or score > self.best[vendor][0]:
                self.best[vendor] = score, tool, sightings


def detect_machine(timeout_s: float = TIMEOUT_S, ask_torch: bool = True) -> Detection:
    """The GPUs that a program started here would see. All tools run side by side and share one `timeout_s`."""
    survey = _Survey()
    survey.ask("kfd", _topology)
    commands = _NVIDIA_TOOLS | ({} if survey.settled("amd") else _AMD_TOOLS)
    with contextlib.ExitStack() as stack:
        programs = {tool: stack.enter_context(Program(command, timeout_s)) for tool, command in commands.items()}
        for tool, program in programs.items():
            if tool in _NVIDIA_TOOLS or not survey.settled("amd"):
                survey.ask(tool, lambda program=program: _output_of(program))  # type: ignore[misc]
    if ask_torch and not any(score[0] for score, _, _ in survey.best.values()):
        survey.ask("torch", _ask_torch)

    devices, tools, notes = [], [], []
    for vendor, (_, tool, sightings) in sorted(survey.best.items()):
        left, hidden = visible(sightings, vendor)
        devices += [identify(seen, index) for index, seen in enumerate(left)]
        tools.append(tool)
        notes += hidden
        if tool.endswith("-smi") and vendor == "amd" and len(sightings) > 1:
            notes.append(f"{tool} may number the devices otherwise than HIP does.")
    # Why a tool saw nothing matters only if no other saw anything.
    telling = [reading for reading in survey.readings.values() if reading.sightings or not survey.best]
    notes += dict.fromkeys(note for reading in telling for note in reading.notes)
    if "amd" in survey.best and (override := os.environ.get("HSA_OVERRIDE_GFX_VERSION")):
        warning = f"HSA_OVERRIDE_GFX_VERSION={override} is set: programs see that target, whatever the card's own."
        notes.append(TargetWarning(warning))
    versions = software_versions()
    for reading in survey.readings.values():
        versions |= {name: version for name, version in reading.versions.items() if not versions.get(name)}
    every = ("kfd", *_AMD_TOOLS, *_NVIDIA_TOOLS, "torch")
    passed_over = {tool: survey.reasons.get(tool, "not needed") for tool in every if tool not in tools}
    return Detection(devices, tools, versions, notes, passed_over)
