"""What one call asks of the GPU: its Triton launches, and the torch operators around them."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rooflab.backends import record_launches
from rooflab.kernels.workload import Inputs, Prepared
from rooflab.launch import Launch

_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|i(add|sub|mul|truediv|pow|and|or|xor))__")
_MULTIPLIES = re.compile(r"r?matmul|\w*mm|linear|einsum|conv\w*d|scaled_dot_product_attention")
# Inductor's own choice among block sizes is not kept, since a process that shared the GPU may have made it.
_INDUCTOR_OPTIONS: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}


class TorchCompiled:
    """`torch.compile` of a function, for one static size. Watching its torch calls would compile it again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        def whole(**inputs: Any) -> Any:
            return function(**inputs)

        whole.__code__ = whole.__code__.replace()  # Dynamo counts recompiles for each code object.
        self._whole = whole

    @functools.cached_property
    def _built(self) -> Callable[..., Any]:
        """At the first call, so that a machine where torch.compile cannot start only lacks this baseline."""
        return torch.compile(self._whole, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)

    def __call__(self, **inputs: Any) -> Any:
        return self._built(**inputs)


@dataclass(frozen=True)
class Trace:
    """`operators` has the name, and the arguments and settings, of each torch call that computes or copies."""

    launches: Sequence[Launch] = ()
    operators: Sequence[tuple[str, Any]] = ()
    opaque: bool = False
    """Whether some of its work was torch.compile's, which is not seen."""

    @property
    def _torch_multiplies(self) -> bool:
        return any(_MULTIPLIES.fullmatch(name) for name, _ in self.operators)

    @property
    def multiplies(self) -> bool:
        return self._torch_multiplies or any(launch.matrix_instructions for launch in self.launches)

    @property
    def uses_tf32(self) -> bool:
        names = [name for launch in self.launches for name in launch.matrix_instructions]
        return any(re.search("[tx]f32", name) for name in names) or (
            self._torch_multiplies and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )

    @property
    def code_hash(self) -> str | None:
        return "+".join(str(launch.code_hash) for launch in self.launches) or None

    def _work(self) -> list[Any]:
        launches = [(each.code_hash, each.grid, [*each.arguments.values()], each.calls) for each in self.launches]
        return [*launches, *self.operators]

    def same_as(self, other: "Trace") -> bool:
        """Whether a difference in time can only be noise. Code that cannot be seen into is never the same."""
        return not (self.opaque or other.opaque) and bool(self._work()) and self._work() == other._work()


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.stride(), value.dtype
    return [_described(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def _settings() -> tuple[Any, ...]:
    """What chooses torch's kernel for a call, besides its arguments."""
    cuda = torch.backends.cuda
    return (
        cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled(),
        torch._C._get_sdp_priority_order(), cuda.preferred_blas_library(), cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip


class _Operators(TorchFunctionMode):
    """Lists the torch calls that write in place, or give a tensor with new contents."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Any]] = []
        self.compiled = False

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self.compiled = True
            return result
        name, given = getattr(func, "__name__", ""), [*args, *kwargs.values()]
        old = {each.untyped_storage() for each in given if isinstance(each, torch.Tensor)}
        made = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, torch.Tensor)]
        writes = _IN_PLACE.fullmatch(name) or "out" in kwargs
        if "empty" not in name and (writes or any(each.untyped_storage() not in old for each in made)):
            self.seen.append((name.strip("_"), (_described(given), _settings())))
        return result


def trace_of(function: Callable[..., Any], inputs: Inputs) -> Trace:
    """Call `function`, which must have run before, so that an autotuner has chosen."""
    if isinstance(function, TorchCompiled):
        return Trace(opaque=True)
    if isinstance(function, Prepared):
        return trace_of(function.function, function.prepare(**inputs))
    with record_launches() as launches, _Operators() as operators:
        function(**inputs)
    return Trace(launches, operators.seen, operators.compiled)
