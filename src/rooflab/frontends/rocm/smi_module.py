"""The stand-in for `amdsmi`, AMD's Python package, by which vLLM and others tell that a machine has ROCm."""

import enum
from importlib.machinery import ModuleSpec
from types import ModuleType

from rooflab.frontends.rocm.tools import BUS, UUID, asic_of, memory_bytes
from rooflab.hardware import Gpu


class AmdSmiException(Exception):
    pass


def amdsmi_module(gpu: Gpu) -> ModuleType:
    """It describes one card. Any other function exists, and raises as for a query that a card does not support."""
    module = ModuleType("amdsmi", __doc__)
    answers = {
        "init": None,
        "shut_down": None,
        "get_processor_handles": [0],
        "get_gpu_asic_info": asic_of(gpu),
        "get_gpu_device_uuid": UUID,
        "get_gpu_device_bdf": BUS,
        "get_gpu_memory_usage": 0,
        "topo_get_numa_node_number": 0,
    }
    if total := memory_bytes(gpu):
        answers["get_gpu_memory_total"] = total

    def function(name: str) -> object:
        if not name.startswith("amdsmi_"):
            raise AttributeError(f"rooflab's stand-in for amdsmi has no {name}")

        def call(*args: object, **kwargs: object) -> object:
            if (query := name.removeprefix("amdsmi_")) not in answers:
                raise AmdSmiException(f"rooflab's stand-in for amdsmi has no answer for {name}")
            return answers[query]

        return call

    vars(module).update(
        __spec__=ModuleSpec("amdsmi", None),
        __getattr__=function,
        AmdSmiException=AmdSmiException,
        AmdSmiLibraryException=AmdSmiException,
        AmdSmiMemoryType=enum.IntEnum("AmdSmiMemoryType", ["VRAM", "VIS_VRAM", "GTT"], start=0),
    )
    return module
