"""GPU kernel performance for AMD Instinct and Radeon.

PYTEST_DONT_REWRITE: `rooflab emulate -m pytest` imports this package first, which pytest would otherwise warn about.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_COMMANDS = (
    "bench", "detect", "emulate", "inspect",
    "llm", "profile", "roofline", "specs", "toolchain", "trial", "tune", "verify",
)  # fmt: skip

# Exports load on first use, so that `import rooflab` never waits for torch.
_HOMES = {
    **{name: f"api.{name}" for name in _COMMANDS},
    **dict.fromkeys(("book", "lab", "run"), "api.notebooks"),
    **dict.fromkeys(("collect", "compare", "results"), "api.results"),
    "registers": "api.registers",
    "who_wrote": "api.who_wrote",
    "Architecture": "hardware",
    "Chapter": "api.chapter",
    "Device": "hardware",
    "Gpu": "hardware",
    "Report": "report.table",
    "RooflabError": "errors",
    "find_gpu": "hardware",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("rooflab.ops")
    if name in _HOMES:
        return getattr(import_module(f"rooflab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rooflab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "ops"]
