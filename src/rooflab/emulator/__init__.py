"""Executes AMD's machine code on the CPU, and watches it for faults. It knows no kernel, and needs only numpy."""

from rooflab.emulator.counters import Counters, Trace, Traffic
from rooflab.emulator.events import Access, Dispatch, Observer, Pointer
from rooflab.emulator.findings import Fault
from rooflab.emulator.machine import Outcome
from rooflab.emulator.memory import Allocation, Memory
from rooflab.emulator.running import run
from rooflab.emulator.waves import Waves

__all__ = [
    "Access",
    "Allocation",
    "Counters",
    "Dispatch",
    "Fault",
    "Memory",
    "Observer",
    "Outcome",
    "Pointer",
    "Trace",
    "Traffic",
    "Waves",
    "run",
]
