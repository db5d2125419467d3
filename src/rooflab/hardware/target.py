"""The GPU that a launch is for: the one in use, or the one that is being compiled for in its absence."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

from rooflab.errors import RooflabError
from rooflab.hardware.architectures import Architecture, architecture_or_guess
from rooflab.hardware.gpu import Gpu

TESTED_TRITON = ("3.6", "3.7", "3.8", "3.9")


@dataclass(frozen=True)
class Target:
    """What a launcher needs to know of a GPU. `compute_units` counts CUs or SMs, never RDNA's pairs of CUs."""

    arch: str
    compute_units: int
    wave_size: int

    @classmethod
    def of(cls, gpu: Gpu) -> "Target":
        """What a program sees of `gpu`: of an MI250X, one die."""
        if gpu.compute_units is None:
            raise RooflabError(
                f"the number of CUs of the {gpu.name} is unknown, and launchers ask for it; "
                "name another product, or add this one as `rooflab specs --help` says"
            )
        return cls(gpu.arch, gpu.compute_units // gpu.dies, gpu.wave_size)

    @functools.cached_property
    def architecture(self) -> Architecture:
        return architecture_or_guess(self.arch)

    @property
    def is_amd(self) -> bool:
        return self.architecture.is_amd

    @functools.cached_property
    def multiprocessors(self) -> int:
        """The count that HIP and CUDA report: on RDNA, workgroup processors of two CUs each."""
        return self.compute_units // self.architecture.cus_per_multiprocessor

    @functools.cached_property
    def xcds(self) -> int:
        """How many XCDs, each with its own L2, the workgroups are dealt to in turn."""
        return self.architecture.xcds(self.compute_units)


_stand_ins: list[Target] = []


def require_triton() -> ModuleType:
    """Triton, or an error that says what to install."""
    try:
        import triton
    except ImportError as error:
        raise RooflabError(
            f"this needs Triton ({error}); GPU builds of torch bring their own, and beside a CPU build "
            "run `pip install triton` (on Windows, `pip install triton-windows`)"
        ) from None
    if ".".join(triton.__version__.split(".")[:2]) not in TESTED_TRITON:
        tested = ", ".join(TESTED_TRITON)
        warnings.warn(f"rooflab is tested with Triton {tested}; trying {triton.__version__}", stacklevel=1)
    return triton


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def standing_in() -> bool:
    """Whether launches now go to a GPU that is absent."""
    return bool(_stand_ins)


@functools.cache
def real_target(index: int) -> Target:
    import torch

    device = torch.cuda.get_device_properties(index)
    if not torch.version.hip:
        return Target(f"sm_{device.major}{device.minor}", device.multi_processor_count, 32)
    arch = architecture_or_guess(device.gcnArchName.split(":")[0])
    return Target(arch.name, device.multi_processor_count * arch.cus_per_multiprocessor, arch.wave_size)


def current_target() -> Target:
    """The GPU that a launch made now is for. It asks torch, not Triton, so it works with any Triton version."""
    if _stand_ins:
        return _stand_ins[-1]
    if interpreting():
        return Target("interpreter", 4, 32)
    import torch

    if not (torch.cuda.is_initialized() or torch.cuda.is_available()):
        raise RooflabError("torch sees no GPU to launch on; `rooflab emulate` runs a kernel without one")
    return real_target(torch.cuda.current_device())


@contextlib.contextmanager
def launching_for(target: Target) -> Iterator[None]:
    """Within, `current_target` answers `target`."""
    _stand_ins.append(target)
    try:
        yield
    finally:
        _stand_ins.pop()
