"""What every launcher does: check its tensors, pick a configuration, and launch."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from rooflab.errors import RooflabError
from rooflab.hardware import usable_device
from rooflab.hardware.target import Target, current_target, real_target, standing_in
from rooflab.kernels.workload import DTYPE_NAMES, Config, Shape, distinct
from rooflab.store.tunings import Tunings

_INTERPRETED = triton.knobs.runtime.interpret
_MOST_KEPT = 4096
_NO_TENSORS = {int, float, bool, str, type(None), tl.dtype}
_compiled: dict[tuple, tuple[Callable[..., None], list[Any]]] = {}


def require(holds: bool, kernel: str, problem: str) -> None:
    if not holds:
        raise RooflabError(f"{kernel}: {problem}")


def check_tensors(kernel: str, names: str, *tensors: torch.Tensor, alike: int = 4) -> None:
    """All are on one GPU, and the first `alike` of them have the same floating dtype."""
    for at, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            problem = f"must be a tensor, not {type(tensor).__name__}"
        elif at == 0:
            dtype, device = tensor.dtype, tensor.device
            if dtype not in DTYPE_NAMES:
                problem = f"must be float16, bfloat16 or float32, not {dtype}"
            elif _INTERPRETED and dtype == torch.bfloat16:
                problem = "is bfloat16, which Triton's interpreter gets wrong; unset TRITON_INTERPRET"
            elif not (tensor.is_cuda or tensor.is_meta or _INTERPRETED or standing_in()):
                problem = f"is on {device}; move it to a GPU with .to('cuda')"
            else:
                continue
        elif tensor.device != device:
            problem = f"is on {tensor.device}, but {names.split()[0]} is on {device}"
        elif at < alike and tensor.dtype != dtype:
            problem = f"is {tensor.dtype}, but {names.split()[0]} is {dtype}"
        else:
            continue
        raise RooflabError(f"{kernel}: {names.split()[at]} {problem}")


def gpu_index(tensor: torch.Tensor) -> int:
    """Which of this machine's GPUs holds `tensor`, or -1 if its launches go elsewhere."""
    return -1 if _INTERPRETED or standing_in() else tensor.get_device()


def launches_on(tensor: torch.Tensor) -> bool:
    """False for a meta tensor, unless an absent GPU is being compiled for."""
    return not tensor.is_meta if _INTERPRETED else tensor.is_cuda or standing_in()


def target_of(tensor: torch.Tensor) -> Target:
    index = gpu_index(tensor)
    return current_target() if index < 0 else real_target(index)


def check_shape(kernel: str, name: str, tensor: torch.Tensor, *expected: int) -> None:
    if tensor.shape != expected:
        raise RooflabError(f"{kernel}: {name} must have shape {expected}, not {tuple(tensor.shape)}")


def check_weight(kernel: str, name: str, tensor: torch.Tensor, *expected: int) -> None:
    """A weight may have another floating dtype than the activations."""
    if tensor.dtype not in DTYPE_NAMES:
        raise RooflabError(f"{kernel}: {name} must be float16, bfloat16 or float32, not {tensor.dtype}")
    check_shape(kernel, name, tensor, *expected)


@functools.cache
def source_hash(kernel: str) -> str:
    """Of a built-in kernel's file and the files of this folder that it imports, directly or not."""
    folder, names, texts = Path(__file__).parent, [kernel], []
    for name in names:
        texts.append((folder / f"{name}.py").read_text(encoding="utf-8"))
        imported = re.findall(r"^from rooflab\.kernels\.(\w+) import", texts[-1], re.MULTILINE)
        names += [each for each in dict.fromkeys(imported) if each not in names]
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def tunings_of(kernel: str, gpu: str) -> Tunings:
    return Tunings(gpu, triton.__version__, kernel, source_hash(kernel))


@functools.cache
def _tunings_here(kernel: str, index: int) -> Tunings | None:
    device = usable_device(index)
    return tunings_of(kernel, device.label) if device else None


@functools.lru_cache(maxsize=_MOST_KEPT)
def _default(rule: Callable[..., Config], index: int, dtype: torch.dtype, *axes: tuple[str, int]) -> Config:
    return rule(real_target(index), dict(axes), dtype)


def choose_config(
    kernel: str, shape: Shape, like: torch.Tensor, default: Callable[[Target, Shape, torch.dtype], Config],
    tunable: bool = True,
) -> Config:  # fmt: skip
    """The configuration that `rooflab tune` saved for this GPU and size, or else the architecture's default.

    A launch is not `tunable` if its layout or options give other code than the Workload's inputs of `shape` do.
    """
    index, dtype = gpu_index(like), like.dtype
    if index < 0:
        return default(current_target(), shape, dtype)
    tunings = _tunings_here(kernel, index) if tunable else None
    return (tunings and tunings.find(DTYPE_NAMES[dtype], shape)) or _default(default, index, dtype, *shape.items())


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """`kernel[grid](...)`, with multiplies and adds fused whatever Triton's default is. A tensor comes first.

    Triton spends half of a launch on finding the compiled kernel, so a launch that repeats an earlier one goes straight
    to it. The key holds all that Triton specialises on: numbers, dtypes, alignment and, on AMD, the storage's size.
    """
    if _INTERPRETED or hasattr(kernel.run, "__wrapped__"):  # A backend is to see the launch.
        kernel.run(*arguments, grid=grid, warmup=False, enable_fp_fusion=True, **constants)
        return
    values, traits, index = list(arguments), list(arguments), arguments[0].get_device()
    for at, each in enumerate(arguments):
        if type(each) not in _NO_TENSORS and isinstance(each, torch.Tensor):  # The first test is the quicker.
            values[at] = each.data_ptr()
            traits[at] = each.dtype, values[at] % 256, torch.version.hip and each.untyped_storage().nbytes()
    key = (kernel.fn, index, grid, *traits, *constants, *constants.values())
    if found := _compiled.get(key):
        found[0](*values, *found[1], stream=torch._C._cuda_getCurrentRawStream(index))
    elif compiled := kernel.run(*arguments, grid=grid, warmup=False, enable_fp_fusion=True, **constants):
        if len(_compiled) >= _MOST_KEPT:
            _compiled.clear()
        rest = [constants.get(each.name, each.default) for each in kernel.params[len(arguments) :]]
        _compiled[key] = compiled[(*grid, 1, 1)[:3]], rest


def has_triton(version: str) -> bool:
    """Whether this one, such as "3.9", or a later one is installed."""
    return [int(each) for each in triton.__version__.split(".")[:2]] >= [int(each) for each in version.split(".")]


def family(target: Target) -> str:
    """Which default tiles suit `target`. Hopper and CDNA4 have much LDS, and gfx11's WMMA holds every operand twice."""
    architecture = target.architecture
    if architecture.is_cdna:
        return "cdna4" if architecture.lds_bytes > 2**16 else "cdna"
    if architecture.matrix in ("wgmma", "tcgen05"):
        return "hopper"
    return "gfx11" if architecture.wmma_version == 1 else "other"


def with_matrix_options(target: Target, configs: list[Config]) -> list[Config]:
    """`configs`, and each with one more of the options that only MFMA's compiler takes."""
    if target.architecture.matrix != "mfma":
        return distinct(configs)
    options = [{}, {"matrix_instr_nonkdim": 16}, {"matrix_instr_nonkdim": 32}, {"waves_per_eu": 2}]
    options += [{"kpack": 2}] if target.architecture.kpack else []
    return distinct([config | option for config in configs for option in options])


def cdiv(length: int, block: int) -> int:
    return -(-length // block)


def power_of_two(length: int) -> int:
    """The smallest power of two that holds `length`."""
    return 1 << max(0, length - 1).bit_length()
