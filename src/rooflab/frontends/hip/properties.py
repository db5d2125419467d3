"""What a program learns about the GPU from `hipGetDeviceProperties` and `hipDeviceGetAttribute`."""

from collections.abc import Callable

from rooflab.hardware import Gpu
from rooflab.hardware.architectures import Resources
from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import Target

_UNKNOWN_MEMORY_GIB = 16


def _resources(gpu: Gpu) -> Resources:
    assert gpu.architecture.resources
    return gpu.architecture.resources


def _always(value: int) -> Callable[[Gpu], float]:
    return lambda gpu: value


def memory_bytes(gpu: Gpu) -> int:
    return int((gpu.memory_gib or _UNKNOWN_MEMORY_GIB) * 2**30 / gpu.dies)


# By field of hipDeviceProp_t. The others are 0.
PROPERTIES: dict[str, Callable[[Gpu], float]] = {
    "totalGlobalMem": memory_bytes,
    "warpSize": lambda gpu: gpu.wave_size,
    "multiProcessorCount": lambda gpu: Target.of(gpu).multiprocessors,
    "major": lambda gpu: int(gpu.arch[3:-2]),
    "minor": lambda gpu: int(gpu.arch[-2]),
    "clockRate": lambda gpu: 1000 * (gpu.boost_mhz or 0),
    "l2CacheSize": lambda gpu: 2**20 * (gpu.l2_mib or 0) / gpu.dies / Target.of(gpu).xcds,
    "integrated": lambda gpu: gpu.integrated,
    "maxThreadsPerMultiProcessor": lambda gpu: 4 * _resources(gpu).wave_slots * gpu.wave_size,
    "regsPerMultiprocessor": lambda gpu: 4 * _resources(gpu).registers * gpu.wave_size,
    "regsPerBlock": _always(2**16),
    "maxGridSize[0]": _always(2**31 - 1),
    **dict.fromkeys(("maxGridSize[1]", "maxGridSize[2]"), _always(2**16)),
    **dict.fromkeys(("totalConstMem", "memPitch"), _always(2**31 - 1)),
    **dict.fromkeys(("textureAlignment", "texturePitchAlignment"), _always(256)),
    **dict.fromkeys(("maxThreadsPerBlock", *(f"maxThreadsDim[{axis}]" for axis in range(3))), _always(MAX_THREADS)),
    **dict.fromkeys(
        (
            "sharedMemPerBlock", "sharedMemPerBlockOptin", "sharedMemPerMultiprocessor",
            "maxSharedMemoryPerMultiProcessor",
        ),
        lambda gpu: gpu.architecture.lds_bytes,
    ),
    **dict.fromkeys(
        (
            "managedMemory", "concurrentManagedAccess", "canMapHostMemory", "concurrentKernels", "cooperativeLaunch",
            "unifiedAddressing", "hostRegisterSupported", "deviceOverlap", "asyncEngineCount",
            "hostNativeAtomicSupported",
        ),
        _always(1),
    ),
}  # fmt: skip
_BY_LOWER_NAME = {name.lower(): value for name, value in PROPERTIES.items()}
# The attributes whose names differ from their properties' by more than case.
_PROPERTY_OF = {
    "MaxSharedMemoryPerBlock": "sharedMemPerBlock", "TotalConstantMemory": "totalConstMem", "MaxPitch": "memPitch",
    "MaxRegistersPerBlock": "regsPerBlock", "MaxRegistersPerMultiprocessor": "regsPerMultiprocessor",
    "ComputeCapabilityMajor": "major", "ComputeCapabilityMinor": "minor", "WallClockRate": "clockRate",
    "PhysicalMultiProcessorCount": "multiProcessorCount",
    **{f"MaxBlockDim{name}": f"maxThreadsDim[{axis}]" for axis, name in enumerate("XYZ")},
    **{f"MaxGridDim{name}": f"maxGridSize[{axis}]" for axis, name in enumerate("XYZ")},
}  # fmt: skip


def value_of(name: str, gpu: Gpu) -> int:
    """Of a property, or of an attribute by its name after `hipDeviceAttribute`. What the stand-in lacks is 0."""
    return int(_BY_LOWER_NAME.get(_PROPERTY_OF.get(name, name).lower(), _always(0))(gpu))
