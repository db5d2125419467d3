"""One call of a Triton kernel, as every backend gets it."""

import contextlib
import inspect
import math
import operator
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from rooflab.frontends.triton.compile_errors import place_of
from rooflab.frontends.triton.sources import Generated
from rooflab.isa.places import Place

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")


@dataclass(frozen=True)
class Call:
    """`values` has the argument of each parameter, in order. A warm-up has no `grid`.

    `compile` gives Triton's CompiledKernel. `kernel` is None for code that was compiled from IR. `autotune` has the
    `config` that an autotuner is trying, and the number of the autotuner's `call`. `refusal` is what Triton's launcher
    raises for this grid. A kernel that torch.compile wrote is `generated`. If `compile` leaves its assertions
    out, `compile_asserting` gives a build that has them. `changed` gives the call with other values for some
    arguments or launch options, and with the grid that follows from those.
    """

    name: str
    place: Place
    values: dict[str, Any]
    constexprs: tuple[str, ...]
    options: dict[str, Any]
    grid: tuple[int, ...] | None
    compile: Callable[[], Any]
    kernel: Any = None
    autotune: dict[str, Any] | None = None
    is_timing_run: bool = False
    refusal: Exception | None = None
    generated: Generated | None = None
    compile_asserting: Callable[[], Any] | None = None
    changed: Callable[[dict[str, Any]], "Call"] | None = None

    @classmethod
    def of(cls, kernel: Any, args: tuple, kwargs: dict[str, Any], grid: Any, compile: Callable[[], Any]) -> "Call":
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        values = {each.name: given.get(each.name, each.default) for each in kernel.params}
        values = {name: value for name, value in values.items() if value is not inspect.Parameter.empty}
        constexprs = tuple(each.name for each in kernel.params if each.is_constexpr and each.name in values)
        options = {name: value for name, value in kwargs.items() if name not in values or name in _OPTIONS}
        call = cls(kernel.__name__, place_of(kernel), values, constexprs, options, None, compile, kernel)
        return call if grid is None else call.over(grid(values) if callable(grid) else grid)

    def over(self, grid: Any) -> "Call":
        """This call with a grid, read as Triton's launcher reads it: up to three C integers."""
        try:
            sides = tuple(operator.index(grid[axis]) for axis in range(max(1, min(3, len(grid)))))
        except (TypeError, IndexError) as error:
            return replace(self, grid=(0,), refusal=type(error)(f"{error}: the grid is {grid!r}"))
        if max(sides) >= 2**31:
            return replace(self, grid=sides, refusal=OverflowError(f"signed integer is greater than maximum: {sides}"))
        if min(sides) < 0 and all(sides):
            return replace(self, grid=sides, refusal=RuntimeError(f"invalid argument: the grid is {sides}"))
        return replace(self, grid=sides)

    @property
    def config(self) -> dict[str, Any]:
        config = {name: plain(self.values[name]) for name in self.constexprs}
        config |= {name: plain(self.options[name]) for name in _OPTIONS if self.options.get(name) is not None}
        return {name: value for name, value in config.items() if (name, value) != ("num_ctas", 1)}

    @property
    def key(self) -> Hashable:
        """Equal for calls that differ at most in what their tensors hold."""
        return id(self.kernel or self.compile), self.grid, _key([*self.values.items(), *self.options.items()])

    def holding_only(self, values: dict[str, Any], binary: Any) -> "Call":
        """A copy to keep after the launch. The functions of the original would keep its tensors alive."""
        return replace(self, values=values, compile=lambda: binary, changed=None)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Each tensor among the arguments, with its parameter's name."""
        return named_tensors(self.values)

    @property
    def has_work(self) -> bool:
        """Whether it was given tensors, none of them empty, and no scalar that is 0."""
        sizes = [math.prod(tensor.shape) for _, tensor in self.tensors()]
        return bool(sizes) and all(sizes) and 0 not in self.arguments.values()

    @property
    def arguments(self) -> dict[str, Any]:
        """Each scalar's value, and each tensor's dtype and shape."""
        return {name: shown(value) for name, value in self.values.items() if name not in self.constexprs}


@contextlib.contextmanager
def compiler_output(log: IO[bytes]) -> Iterator[None]:
    """Within, standard error goes to `log`: a failing pass gives its reason there, and then its whole IR."""
    saved = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
        log.seek(0)
        os.write(saved, log.read())
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def named_tensors(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    waiting = list(arguments.items())
    for name, value in waiting:
        if isinstance(value, tuple):
            waiting += [(f"{name}[{index}]", item) for index, item in enumerate(value)]
        elif (tensor := tensor_of(value)) is not None:
            yield name, tensor


def tensor_of(value: Any) -> Any:
    """The tensor that an argument is, or that it wraps as `triton.reinterpret` and descriptors do; else None.

    Triton also takes any object with a `data_ptr()` for a pointer. That gives the first tensor which it holds.
    """
    if is_own_pointer(value):
        return next(filter(_is_tensor, getattr(value, "__dict__", {}).values()), None)
    while value is not None and not _is_tensor(value):
        value = getattr(value, "base", None)
    return value


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "untyped_storage") and hasattr(value, "storage_offset")


def is_own_pointer(value: Any) -> bool:
    """Whether it is a pointer of a class of the user's, whose address and layout need not be those of its tensor."""
    return hasattr(value, "data_ptr") and not _is_tensor(value) and not type(value).__module__.startswith("triton.")


def plain(value: Any) -> Any:
    value = getattr(value, "value", value) if type(value).__name__ == "constexpr" else value
    return value if isinstance(value, bool | int | float | str | None) else getattr(value, "__name__", str(value))


def shown(value: Any) -> Any:
    if isinstance(value, tuple):
        return f"({', '.join(str(shown(item)) for item in value)})"
    if (tensor := tensor_of(value)) is not None:
        return f"{str(tensor.dtype).removeprefix('torch.')}[{','.join(map(str, tensor.shape))}]"
    return plain(value)


def _key(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if (tensor := tensor_of(value)) is None:
        return repr(value), getattr(value, "src", None)
    if tensor is not value:
        return _key(list(vars(value).values()))
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
