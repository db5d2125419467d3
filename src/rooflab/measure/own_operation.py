"""An operation of the user's own as a Workload: `kernel_fn` and `make_inputs`, and perhaps a reference and counts."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
import torch

from rooflab.errors import RooflabError
from rooflab.files import as_record
from rooflab.kernels.workload import DTYPE_NAMES, FP32_UNIT, Draw, Exact, Inputs, Shape, Workload, sum_error
from rooflab.measure.check import Check, Wrong, compare
from rooflab.measure.reference_cost import ProductsInFp32

Outputs = dict[str, torch.Tensor]
_Amount = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]
_STRESS = 8.0  # Modest, since nothing is known of the operation's intermediates.
_NUDGE = 2.0**-7  # Large enough to outlast a reference that rounds to bf16.
# The estimate from six samples falls so far short that a right element fails about once in 10^10.
_SAMPLES, _MARGIN = 6, 8
_RARE = 0.05


class Tolerance(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """What the file allows on top of rounding."""

    rtol: _Amount = 0
    atol: _Amount = 0


def tensors_of(inputs: Inputs) -> Outputs:
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}


def _leaves(result: Any, name: str = "") -> Inputs:
    """What a function returned, however it is nested, by what a message calls each part."""
    if isinstance(result, Mapping):
        parts = {f"{name}[{key!r}]" if name else str(key): part for key, part in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{name}[{at}]" if name else f"output {at}": part for at, part in enumerate(result)}
    else:
        return {name or "the output": result}
    return {label: leaf for key, part in parts.items() for label, leaf in _leaves(part, key).items()}


def outputs_of(result: object) -> Outputs:
    return tensors_of(_leaves(result))


def _with_numbers(result: object, inputs: Inputs) -> Outputs:
    """`outputs_of`, and each number as a tensor. A float gets the coarsest dtype of the inputs that it came from."""
    tensors, leaves = [*tensors_of(inputs).values()], _leaves(result)
    dtypes = (x.dtype for x in tensors if x.dtype in DTYPE_NAMES)
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
    for name, leaf in leaves.items():
        if isinstance(leaf, int | float):
            number = torch.tensor(leaf, dtype=torch.float64, device=tensors[0].device)
            leaves[name] = number.to(coarsest if isinstance(leaf, float) else torch.int64)
    return tensors_of(leaves)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()


def _distance(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left.double() - right.double()).abs().nan_to_num(0.0, 0.0, 0.0)


@dataclass(frozen=True, kw_only=True)
class OwnOperation(Workload):
    """Outputs are compared with those of `answer`, which `oracle` describes. A count of 0 is an unknown one."""

    answer: Callable[..., Any]
    oracle: Literal["reference", "first version", "itself"]
    differentiated: Sequence[str]
    """The inputs that require grad."""
    tolerance: Tolerance

    def dtype(self, name: str) -> torch.dtype:
        try:
            return super().dtype(name)
        except RooflabError as error:
            raise RooflabError(f"{error}: its make_inputs() sets the dtypes; leave out --dtype") from None

    def shape(self, size: str | Shape) -> Shape:
        if self.sizes["large"]:
            return super().shape(size)
        if size and size != "large":
            raise RooflabError(f"{self.name} has the one size that its make_inputs() gives; give it SIZES for others")
        return {}

    def _run(self, inputs: Inputs, dtype: torch.dtype | None = None, change: Any = lambda x: x) -> Outputs:
        """The answer for copies of `inputs` whose floats have had `change`; in `dtype`, if it can take that."""

        def copy(x: torch.Tensor) -> torch.Tensor:
            return change(x.double()).to(dtype or x.dtype, copy=True) if x.is_floating_point() else x.clone()

        copies = inputs | {name: copy(x) for name, x in tensors_of(inputs).items()}
        if dtype is None:
            with ProductsInFp32() if self.oracle == "reference" else contextlib.nullcontext():
                return _with_numbers(self.answer(**copies), copies)
        if self.oracle == "reference":
            with contextlib.suppress(RuntimeError):  # It names a dtype of its own, and mixes that with the inputs'.
                return _with_numbers(self.answer(**copies), copies)
        return self._run(inputs, None, change)

    def answers(self, inputs: Inputs) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each output in float64, and as the answer gives it for the inputs as they are."""
        if not (native := self._run(inputs)):
            raise RooflabError(f"{self.name} and its reference must return a tensor, or a tuple or a dict of tensors")
        wide = self._run(inputs, torch.float64) if self.oracle == "reference" else native
        return {name: (wide[name].double(), value) for name, value in native.items()}

    def _losses(self, inputs: Inputs, name: str, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The size of the terms behind each element, and what cancellation costs in fp32: both found by experiment."""
        draw = Draw(torch.float64, value.device, 0)

        def moved(change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            return _distance(self._run(inputs, torch.float64, change)[name], value)

        moves = (moved(lambda x: x * (1 + _NUDGE * draw.normal(*x.shape))).square() for _ in range(_SAMPLES))
        terms = (functools.reduce(torch.add, moves) / _SAMPLES).sqrt() / _NUDGE
        # A kernel may add an input to a constant near 1, as in tanh(x) = 2·sigmoid(2x) − 1.
        shifts = (moved(lambda x: x + 4 * FP32_UNIT * draw.normal(*x.shape)).square() for _ in range(_SAMPLES))
        floor = (functools.reduce(torch.add, shifts) / _SAMPLES).sqrt()
        floor = torch.minimum(_MARGIN * floor, _rms(floor))
        lost = _distance(self._run(inputs, torch.float32)[name], value)
        cancelled = lost > 2.0**-8 * (value.abs() + terms)
        return terms, floor + 8 * torch.where(cancelled, lost, 0).max()

    def _check_one(self, inputs: Inputs, name: str, got: torch.Tensor, value: torch.Tensor, native: Any) -> Check:
        if got.dtype == native.dtype and not got.is_floating_point():
            return compare([Exact(value, floor=self.tolerance.atol)], got.double(), torch.float64)
        tensors = tensors_of(inputs).values()
        coarsest = max((torch.finfo(x.dtype).eps for x in tensors if x.dtype in DTYPE_NAMES), default=0.0)
        rounding = 2 * coarsest if got.is_floating_point() and coarsest > torch.finfo(got.dtype).eps else 0.0
        size, typical = value.abs().nan_to_num(0.0, 0.0), _rms(value)
        summing = sum_error(max(max(x.shape, default=1) for x in tensors))
        floor = self.tolerance.atol + self.tolerance.rtol * size

        def within(spread: torch.Tensor, more: torch.Tensor | float, tf32: bool) -> Check:
            allowed = floor + more + (summing + rounding) * spread
            return compare([Exact(value, spread, allowed)], got, native.dtype, tf32)

        if (found := within(size, 0.0, False)).passed or found.worst is None:
            return found
        terms, cancelled = self._losses(inputs, name, value)
        spread = size + torch.minimum(_MARGIN * terms, torch.maximum(typical, _rms(terms)))
        found = within(spread, more := cancelled + 2 * _distance(native, value), True)
        # Terms can cancel where the experiment does not show it. That spares a few elements, and never a whole tail.
        is_rare = 0 < found.wrong <= max(1, _RARE * value.numel())
        return within(spread, more + 4 * FP32_UNIT * typical, True) if is_rare else found

    def check(self, inputs: Inputs, output: object) -> Check:
        """The first output that is wrong, or else the worst."""
        answers, checks = self.answers(inputs), []
        # A number that the reference does not give, such as a block size, is no output.
        outputs = outputs_of(output) | {name: x for name, x in _with_numbers(output, inputs).items() if name in answers}
        if outputs.keys() != answers.keys():
            given = ", ".join(outputs) or type(output).__name__
            return Check(False, f"returned {given}, where the reference gives {', '.join(answers)}")
        for name, got in outputs.items():
            checks.append(found := self._check_one(inputs, name, got, *answers[name]))
            if not found.passed:
                return found if name == "the output" else replace(found, detail=f"{name}: {found.detail}")
        if self.oracle == "itself":
            return Check(True, "it agrees with itself on plain inputs")
        return max(checks, key=lambda found: (found.needs_tf32, found.worst))

    def backward(self, lay_out: Callable[[str, torch.Tensor], torch.Tensor]) -> "OwnOperation":
        """The operation whose outputs are this one's gradients. `lay_out` arranges those that the kernel is given."""

        def gradients(function: Callable[..., Any], lay_out: Any, /, **inputs: Any) -> Outputs:
            leaves = {name: inputs[name].detach().requires_grad_() for name in self.differentiated}
            with torch.enable_grad():
                # Copies, since a backward pass may reuse the memory of what it saved.
                copies = {name: x.clone() for name, x in tensors_of(inputs | leaves).items()}
                outputs = outputs_of(function(**inputs | copies))
            if not (ends := [x for x in outputs.values() if x.requires_grad]):
                raise Wrong(f"no output has a gradient; if none should, make_inputs() must detach {', '.join(leaves)}")
            # Multiples of 1/32 up to 4 are the same in every dtype.
            seeds = [
                (Draw(torch.float32, x.device, at).integers(-128, 128, x.numel()) / 32) for at, x in enumerate(ends)
            ]
            seeds = [lay_out("", seed.to(x.dtype).view(x.shape)) for seed, x in zip(seeds, ends, strict=True)]
            found = torch.autograd.grad(ends, [*leaves.values()], seeds, materialize_grads=True)
            return {f"the gradient of {name}": grad for name, grad in zip(leaves, found, strict=True)}

        launcher: Any = functools.partial(gradients, self.launcher, lay_out)
        answer = functools.partial(gradients, self.answer, lambda _, x: x)
        return replace(self, launcher=launcher, answer=answer, updates=None)


def _named(made: object, kernel_fn: Callable[..., Any]) -> Inputs:
    """What `make_inputs` returned, by the names of `kernel_fn`'s parameters."""
    if isinstance(made, Mapping):
        return dict(made)
    values = list(made) if isinstance(made, list | tuple) else [made]
    parameters = inspect.signature(kernel_fn).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {names[at] if at < len(names) else f"argument_{at}": value for at, value in enumerate(values)}


def _sizes(given: object, axes: Sequence[str]) -> dict[str, Shape]:
    """The file's SIZES, with axes in capitals as `--size` reads them. The last is `large`, unless one has that name."""
    if given is None or not axes:
        return {"large": {}}
    sizes = as_record(given, dict[str, dict[str, Annotated[int, msgspec.Meta(gt=0)]]], "SIZES")
    if not sizes or any(shape.keys() != set(axes) for shape in sizes.values()):
        raise RooflabError(f"each of SIZES must give the parameters of make_inputs(): {', '.join(axes)}")
    named: dict[str, Shape] = {name: {axis.upper(): shape[axis] for axis in axes} for name, shape in sizes.items()}
    return named | {"large": named.get("large", [*named.values()][-1])}


def own_operation(name: str, names: Mapping[str, Any]) -> OwnOperation:
    """The operation that a module with these global `names` defines."""
    kernel_fn, make_inputs = names["kernel_fn"], names["make_inputs"]
    parameters = dict(inspect.signature(make_inputs).parameters)
    any_dtype = "dtype" in parameters and parameters.pop("dtype").default is inspect.Parameter.empty
    sizes = _sizes(names.get("SIZES"), list(parameters))

    def make(shape: Shape, dtype: torch.dtype) -> Any:
        axes = {axis: shape[axis.upper()] for axis in parameters if shape}
        return make_inputs(**axes, **({"dtype": dtype} if any_dtype else {}))

    made = make(smallest := next(iter(sizes.values())), torch.bfloat16)
    by_keyword, tensors = isinstance(made, Mapping), tensors_of(_named(made, kernel_fn))
    if not tensors:
        raise RooflabError(f"make_inputs() of {name} must return kernel_fn's tensors, as a tuple or a dict")
    floats = {key: x.dtype for key, x in tensors.items() if x.dtype in DTYPE_NAMES}
    coarsest = max(floats.values(), key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    updates = names.get("UPDATES")
    if updates is not None and (not isinstance(updates, str) or updates not in tensors):
        raise RooflabError(f"UPDATES must name one of the inputs ({', '.join(tensors)}), not {updates!r}")

    def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
        return function if by_keyword else lambda **inputs: function(*inputs.values())

    def draw_inputs(shape: Shape, draw: Draw) -> Inputs:
        if draw.device.type != "meta":
            torch.manual_seed(int(draw.integers(0, 2**31, 1)))
        inputs = _named(make(shape, draw.dtype), kernel_fn)
        return inputs | {key: x.detach().to(draw.device) for key, x in tensors_of(inputs).items()}

    def count(what: str, shape: Shape, itemsize: int = 2) -> float:
        given = names.get(what, 0)
        if callable(given):
            given = by_name(given)(**_named(make(shape, torch.bfloat16 if itemsize == 2 else torch.float32), kernel_fn))
        elif given and shape:
            raise RooflabError(f"with SIZES, {what} must be a function of the inputs")
        return as_record(given, _Amount, f"{what} must be a count, or a function of the inputs that gives one")

    for what in ("FLOPS", "BYTES"):
        count(what, smallest)
    reference = by_name(names["reference"]) if callable(names.get("reference")) else None
    allowed, dtypes = names.get("TOLERANCE"), ("bf16", "fp16", "fp32") if any_dtype else (DTYPE_NAMES[coarsest],)
    return OwnOperation(
        name=name, launcher=by_name(kernel_fn), sizes=sizes, edge_sizes=(), check_sizes=(smallest,),
        draw_inputs=draw_inputs, reference=Exact, compilable=reference, search_space=lambda *_: [],
        baselines={"reference": reference} if reference else {}, updates=updates,
        flops=functools.partial(count, "FLOPS"), bytes=functools.partial(count, "BYTES"),
        stress=dict.fromkeys(floats, _STRESS), dtypes=dtypes,
        answer=reference or by_name(kernel_fn), oracle="reference" if reference else "itself",
        differentiated=[key for key, x in tensors.items() if x.requires_grad],
        tolerance=as_record(allowed, Tolerance, "TOLERANCE") if isinstance(allowed, Mapping) else Tolerance(),
    )  # fmt: skip


def is_unchecked(workload: Workload) -> bool:
    return isinstance(workload, OwnOperation) and workload.oracle == "itself"


def against_first(workload: Workload, load_first: Callable[[], Workload]) -> Workload:
    """`workload`; if it has no reference, with the answers of its first version in place of one."""
    if isinstance(workload, OwnOperation) and workload.oracle == "itself":
        return replace(workload, answer=load_first().launcher, oracle="first version")
    return workload
