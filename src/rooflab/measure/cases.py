"""The cases of each stage of verification, and their inputs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from rooflab.kernels.workload import DTYPE_NAMES, Inputs, Shape, Workload, size_label
from rooflab.measure.own_operation import OwnOperation

_EMULATED_BYTES = 2**20
_MOST_FLOPS = 2**31
# More rows than a grid that is capped at 65,536 programs covers, each short enough to keep the case cheap.
_MANY_ROWS, _SHORT_ROW = 66_001, 16


def _ramp(x: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """Along a row, from `start` to `end` but no lower than -1. So it is flat in one half, and slopes in the other."""
    return torch.linspace(start, end, x.shape[-1], device=x.device).clamp(min=-1) if x.ndim else torch.ones_like(x)


# Each takes an input in fp32 and the factor up to which it may grow.
STRESSES: Mapping[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "large values": lambda x, limit: x * limit,
    "a large offset": lambda x, limit: x + limit,
    "a large negative offset": lambda x, limit: x - limit,
    "mixed scales": lambda x, limit: x * torch.where((x * 1e3).frac().abs() < 0.5, limit, 1e-3),
    "tiny values": lambda x, _: x * 1e-3,
    "zeros": lambda x, _: torch.zeros_like(x),
    "a constant": lambda x, _: torch.full_like(x, 0.5),
    "rising rows": lambda x, limit: x + limit * _ramp(x, -3, 1),
    "falling rows": lambda x, limit: x + limit * _ramp(x, 1, -3),
}
_RAMPS = ("rising rows", "falling rows")
# These find what is carried wrongly from one block of a row to the next: a tie, a maximum or a mean.
BETWEEN_BLOCKS = ("a constant", *_RAMPS)
# A ramp is at least this high, so that it falls by more than the 88 at which fp32's exp() overflows.
_LOWEST_RAMP = 64.0


def _blank(x: torch.Tensor, *shape: int) -> torch.Tensor:
    """What lies between the elements is NaN; in integers it is 0, since they may be indices."""
    return x.new_full(shape, torch.nan if x.is_floating_point() else 0)


def _transposed(x: torch.Tensor) -> torch.Tensor:
    return _blank(x, *reversed(x.shape)).permute(*reversed(range(x.ndim)))


def _sliced(x: torch.Tensor) -> torch.Tensor:
    return _blank(x, *(length + 1 for length in x.shape[:-1]), x.shape[-1] + 16)[tuple(map(slice, x.shape))]


# Each gives a view with the shape of its argument.
LAYOUTS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": _transposed,
    "sliced": _sliced,
    "strided": lambda x: _blank(x, *x.shape[:-1], 2 * x.shape[-1])[..., ::2],
    "misaligned": lambda x: _blank(x, x.numel() + 1)[1:].view(x.shape),
}


class NoFiniteAnswer(Exception):
    """The inputs are outside the operation's domain, so they would test nothing."""


@dataclass(frozen=True)
class Case:
    """`layout` applies to the input `only`, or else to all; with `gradients`, to those of the outputs.

    A `derived` size was made from an own operation's, which may refuse it.
    """

    shape: Shape
    dtype: str
    options: Inputs = field(default_factory=dict)
    stress: str | None = None
    layout: str | None = None
    only: str | None = None
    gradients: bool = False
    seed: int = 0
    derived: bool = field(default=False, compare=False)

    @property
    def extras(self) -> str:
        what = self.only or ("output gradients" if self.gradients else "inputs")
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return " and ".join(filter(None, [*options, self.stress, self.layout and f"{self.layout} {what}"]))

    def __str__(self) -> str:
        plain = f"{'gradients of ' * self.gradients}{size_label(self.shape) or 'make_inputs()'} in {self.dtype}"
        return f"{plain} with {self.extras}" if self.extras else plain

    def lay_out(self, name: str, x: torch.Tensor) -> torch.Tensor:
        if self.layout is None or self.only not in (None, name) or x.ndim == 0:
            return x
        return LAYOUTS[self.layout](x).copy_(x)


def dtype_name(workload: Workload, dtype: str | None) -> str:
    """The short name of the dtype that was asked for; by default, the workload's first."""
    return DTYPE_NAMES[workload.dtype(dtype or workload.dtypes[0])]


def shrunk(workload: Workload, shape: Shape) -> Shape:
    """`shape` cut down for the emulator. Rows keep their width, and the sides of a matrix their remainders."""
    axes = dict(shape)
    while workload.bytes(axes, 2) > _EMULATED_BYTES:
        if workload.uses_matrix_cores and (sides := [axis for axis in axes if axes[axis] > 256]):
            axes[sides[0]] = axes[sides[0]] // 128 * 64 + axes[sides[0]] % 64
        elif counts := [axis for axis in axes if axes[axis] > 1]:
            if "HKV" in axes and counts[0] == "H":  # The query heads stay a multiple of the KV heads.
                axes["H"], axes["HKV"] = (axes["H"] // axes["HKV"], 1) if axes["HKV"] > 1 else (1, 1)
            else:
                axes[counts[0]] //= 2
    return axes


def halved(length: int) -> int:
    """About half of a long axis, with the same remainder for every block of up to an eighth of it."""
    block = 1 << max(0, length.bit_length() - 4)
    return length // block // 2 * block + length % block


def cut_down(workload: Workload, case: Case) -> list[Case]:
    """For a size that is too large: each of its axes in full, with the others as in the smallest size."""
    small = workload.check_sizes[0]
    longer = [axis for axis in small if case.shape[axis] > small[axis]]
    if len(longer) == 1:
        shapes = [{**case.shape, longer[0]: halved(case.shape[longer[0]])}]
    else:
        shapes = [{**small, axis: case.shape[axis]} for axis in longer]
    return [replace(case, shape=shape, derived=True) for shape in shapes]


def _long_axes(workload: Workload, tried: list[Shape]) -> Iterator[Shape]:
    """A size for each axis that is longer in a named size than in any that is `tried`."""
    small = workload.check_sizes[0]
    for axis in (axis for axis in small if axis not in workload.optional_axes):
        shape = {**small, axis: max(size[axis] for size in workload.sizes.values())}
        while shape[axis] > small[axis] and (
            workload.bytes(shape, 2) > 4 * _EMULATED_BYTES or workload.flops(shape) > _MOST_FLOPS
        ):
            shape[axis] = halved(shape[axis])
        if shape[axis] > max(size[axis] for size in tried):
            yield shape


def _many_rows(workload: Workload) -> Shape:
    *outer, rows, width = (axis for axis in workload.check_sizes[0] if axis not in workload.optional_axes)
    return {**dict.fromkeys(outer, 1), rows: _MANY_ROWS, width: _SHORT_ROW}


def plan(workload: Workload, dtype: str | None, emulated: bool) -> list[list[Case]]:
    """The cases of each stage. One dtype goes through everything, and the others through a few sizes.

    That one is fp16 unless `dtype` names the only one to check: its tolerance is eight times tighter than bf16's.
    """
    dtypes = [dtype_name(workload, dtype)] if dtype else sorted(workload.dtypes, key=lambda name: name != "fp16")
    (main, *others), own = dtypes, isinstance(workload, OwnOperation)
    sizes, edges, checks = list(workload.sizes.values()), list(workload.edge_sizes), list(workload.check_sizes)
    small, large = workload.sizes.get("small", sizes[0]), workload.sizes["large"]
    if emulated:
        small, large, edges = checks[0], checks[0], checks[1:]
        sizes = [small, *(sizes if own else (shrunk(workload, s) for s in sizes))]
        sizes += () if own else _long_axes(workload, sizes)
    # Sums go wrong where they are long, and options where the size is awkward.
    longest = max(edges or [small], key=lambda shape: max(shape.values(), default=0))
    awkward = next(iter(edges), small)

    sweep = [Case(shape, main, seed=1) for shape in sizes]
    sweep += [Case(shape, name, seed=1) for name in others for shape in (sizes if own else (small, large))]
    stability = [Case(small, name, stress=stress) for name in dtypes for stress in STRESSES]
    stability += [Case(longest, main, stress=stress) for stress in (*list(STRESSES)[:4], "falling rows")]
    stability += [Case(large, main, stress=stress) for stress in BETWEEN_BLOCKS if own]
    edge = [Case(shape, main) for shape in edges] + [Case(shape, name) for name in others for shape in edges[:1]]
    edge += [] if own or workload.uses_matrix_cores else [Case(_many_rows(workload), main)]
    edge += [Case(awkward, main, options) for options in workload.options]
    edge += [Case(small, main, layout=layout) for layout in LAYOUTS]
    if isinstance(workload, OwnOperation) and workload.differentiated:
        sweep += [Case(case.shape, case.dtype, gradients=True) for case in sweep]
        edge += [Case(small, main, layout="strided", gradients=True)]
    if own and all(shape == sizes[0] for shape in sizes):  # One size, which the smoke stage has tried.
        sweep = [case for case in sweep if case.gradients or case.dtype != main]
    stages = [Case(sizes[0], main)], sweep, stability if workload.stress else [], [Case(large, main)], edge
    return [[case for at, case in enumerate(cases) if case not in cases[:at]] for cases in stages]


def _is_finite(workload: Workload, inputs: Inputs, dtype: torch.dtype) -> bool:
    """Whether the exact answer fits its dtype, with room for honest rounding."""
    if isinstance(workload, OwnOperation):
        answers = [(exact, native.dtype) for exact, native in workload.answers(inputs).values()]
    else:
        answers = [(workload.reference(**inputs).value, dtype)]
    return all((value.abs() < torch.finfo(kind).max / 2).all() for value, kind in answers if kind.is_floating_point)


def draw(workload: Workload, case: Case, where: torch.device) -> Inputs:
    """The inputs of `case`. A stress is eased until inputs and answer are finite: NaN for NaN would prove nothing."""
    plain = workload.inputs(case.shape, case.dtype, where, case.seed) | case.options
    if case.stress is None:
        return plain
    limits = workload.stress
    if case.stress in _RAMPS:  # On the first input alone: two ramps would multiply.
        limits = {name: max(limit, _LOWEST_RAMP) for name, limit in list(limits.items())[:1]}
    for ease in (1, 4, 16, 256, 4096):
        varied = {}
        for name, limit in limits.items():
            x = STRESSES[case.stress](plain[name].float(), limit / ease)
            # No subnormal inputs: the matrix cores of MI200 flush them.
            varied[name] = torch.where(x.abs() < torch.finfo(plain[name].dtype).tiny, 0, x).to(plain[name].dtype)
        overflows = any((x.isinf() & plain[name].isfinite()).any() for name, x in varied.items())
        if not overflows and _is_finite(workload, plain | varied, workload.dtype(case.dtype)):
            return plain | varied
    raise NoFiniteAnswer
