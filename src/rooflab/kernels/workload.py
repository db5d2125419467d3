"""The record from which a kernel is verified, timed, tuned and inspected."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rooflab.errors import RooflabError, unknown
from rooflab.launch import Launch

Shape = Mapping[str, int]
Inputs = dict[str, Any]
Config = dict[str, Any]
"""A launch configuration: a kernel's compile-time constants and Triton's launch options, as keywords."""

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FP32_UNIT = 2.0**-24
_DTYPE_SPELLINGS = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}


@dataclass(frozen=True)
class Exact:
    """The float64 answer, with what an honest kernel may lose on the way to it, element by element.

    `spread` is the size of the intermediates that may be rounded to the working dtype (their root sum of squares,
    where many are added). `floor` is an absolute error, from fp32 accumulation and underflow.
    """

    value: torch.Tensor
    spread: torch.Tensor | float = 0.0
    floor: torch.Tensor | float = 0.0


def sum_error(length: int) -> float:
    """Relative error of adding `length` terms in fp32, in any order: roundings add up as a random walk."""
    return 4 * FP32_UNIT * (math.sqrt(length) + 1)


def smallest(dtype: torch.dtype) -> float:
    """What underflow may lose. GPUs keep fp16's subnormals, but may flush those of bf16 and fp32."""
    return 2.0**-24 if dtype == torch.float16 else torch.finfo(dtype).tiny


def exact_product(left: torch.Tensor, right: torch.Tensor) -> Exact:
    """`left @ right` for float64 matrices. Libraries may round partial sums to the working dtype."""
    value = left @ right
    spread = (left.square() @ right.square()).sqrt()
    return Exact(value, spread, sum_error(left.shape[-1]) * (spread + value.abs()))


class Draw:
    """Seeded random tensors of one dtype on one device. On the meta device they hold no values."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int) -> None:
        self.dtype, self.device = dtype, torch.device(device)
        self._generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, scale, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=dtype, device=self.device, generator=self._generator)


@dataclass(frozen=True)
class Prepared:
    """A callable that wants its inputs in another form. `prepare` runs once per set of inputs and is never timed."""

    function: Callable[..., Any]
    prepare: Callable[..., Inputs]

    def __call__(self, **inputs: Any) -> Any:
        return self.function(**self.prepare(**inputs))


@dataclass(frozen=True)
class Workload:
    """Everything that rooflab knows about one operation. Every callable takes the inputs as keywords."""

    name: str
    launcher: Callable[..., torch.Tensor]
    """Also takes `config=`, to launch with another configuration than the saved or default one."""
    sizes: Mapping[str, Shape]
    edge_sizes: Sequence[Shape]
    check_sizes: Sequence[Shape]
    """Awkward sizes that reach every branch of the kernel and are small enough to emulate."""
    draw_inputs: Callable[[Shape, Draw], Inputs]
    reference: Callable[..., Exact]
    baselines: Mapping[str, Callable[..., torch.Tensor]]
    flops: Callable[[Shape], float]
    bytes: Callable[[Shape, int], float]
    """The least traffic, given the bytes per element: each input read once and each output written once."""
    search_space: Callable[[Any, Shape, torch.dtype], list[Config]]
    """The configurations worth trying on a Target."""
    stress: Mapping[str, float]
    """The inputs that stability checks vary, and the factor up to which each can grow within fp16's range."""
    dtypes: Sequence[str] = ("bf16", "fp16", "fp32")
    options: Sequence[Inputs] = ()
    """Other values of the launcher's optional arguments, which the reference takes too."""
    optional_axes: Sequence[str] = ()
    compilable: Callable[..., torch.Tensor] | None = None
    """The plain torch form that `torch.compile` is given, as one more baseline."""
    sliced: Sequence[str] = ()
    """Inputs whose first axis is the output's, so that the reference can be taken a slice at a time."""
    updates: str | None = None
    """The input that the kernel updates in place and returns."""
    uses_matrix_cores: bool = False
    idle_kernels: Sequence[str] = ()
    """Triton kernels that read a flag and, at the named sizes, return at once."""

    def working(self, launches: Iterable[Launch]) -> list[Launch]:
        """The launches to predict a time from. A dry run cannot read the flag, and times an idle kernel in full."""
        return [launch for launch in launches if launch.kernel not in self.idle_kernels]

    def shape(self, size: str | Shape) -> Shape:
        """The axes for a named size, for text such as `M=512,N=512,K=64`, or for a mapping."""
        if isinstance(size, str) and "=" not in size:
            if size not in self.sizes:
                raise unknown(f"{self.name} size", size, self.sizes)
            return self.sizes[size]
        pairs = [part.partition("=")[::2] for part in size.split(",")] if isinstance(size, str) else size.items()
        known, axes = (*self.sizes["large"], *self.optional_axes), {}
        for axis, length in pairs:
            axis = axis.strip().upper()
            if axis not in known:
                raise unknown(f"{self.name} axis", axis, known)
            if axis in axes:
                raise RooflabError(f"axis {axis} is given twice")
            if not re.fullmatch(r"[0-9]{1,12}", str(length).strip()) or int(length) < 1:
                raise RooflabError(f"axis {axis} must be a whole number from 1 to 10^12, not {length!r}")
            axes[axis] = int(length)
        if missing := [axis for axis in self.sizes["large"] if axis not in axes]:
            example = size_label(self.sizes["large"])
            raise RooflabError(f"the size of {self.name} lacks {', '.join(missing)}; write it as {example}")
        return {axis: axes[axis] for axis in known if axis in axes}

    def dtype(self, name: str) -> torch.dtype:
        """The torch dtype for a name such as bf16 or bfloat16, if this kernel takes it."""
        spelling = name.lower().removeprefix("torch.")
        short = _DTYPE_SPELLINGS.get(spelling, spelling)
        if short not in self.dtypes:
            raise RooflabError(f"{self.name} takes {', '.join(self.dtypes)}, not {name!r}")
        return DTYPES[short]

    def inputs(self, size: str | Shape, dtype: str, device: torch.device | str, seed: int = 0) -> Inputs:
        """Random inputs. The `meta` device allocates nothing, and is enough to compile."""
        return self.draw_inputs(self.shape(size), Draw(self.dtype(dtype), device, seed))


def size_label(shape: Shape) -> str:
    return ",".join(f"{axis}={length}" for axis, length in shape.items())


def named(axes: str, **sizes: tuple[int, ...]) -> dict[str, Shape]:
    """Named sizes from tuples, for axes written as `M N K`."""
    return dict(zip(sizes, shapes(axes, *sizes.values()), strict=True))


def shapes(axes: str, *sizes: tuple[int, ...]) -> list[Shape]:
    """Shapes from tuples. Optional axes come last, and a short tuple leaves them out."""
    return [dict(zip(axes.split(), size, strict=False)) for size in sizes]


def combinations(**choices: Iterable[Any]) -> list[Config]:
    """Every configuration that takes one value from each of `choices`."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def distinct(configs: list[Config]) -> list[Config]:
    """`configs` in their order, each once."""
    return [config for at, config in enumerate(configs) if config not in configs[:at]]
