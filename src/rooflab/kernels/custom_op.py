"""Makes a launcher a torch custom op, so that it works under autograd, autocast and `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch.autograd import forward_ad

from rooflab.kernels.launch import gpu_index, launches_on
from rooflab.kernels.workload import DTYPE_NAMES, Config

Arguments = ParamSpec("Arguments")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether anything in torch has to see the call. If not, the dispatcher would only double the host's time."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return True
    for each in arguments:
        if type(each) in _PLAIN_TENSORS:
            if each.requires_grad and torch.is_grad_enabled():
                return True
        elif isinstance(each, torch.Tensor):
            return True
    return False


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. A custom op would drop their tangents."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def config_text(config: Config | None) -> str:
    """An op's schema has no type for a dict."""
    return " ".join([f"{name}={int(value)}" for name, value in (config or {}).items()])


def config_of(text: str) -> Config:
    return {name: int(value) for name, value in (pair.split("=") for pair in text.split())}


def _autocast(value: Any) -> Any:
    castable = isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES
    return value.to(torch.get_autocast_dtype("cuda")) if castable else value


def _register_gradient(op: Any, formula: Callable[..., torch.Tensor]) -> None:
    """The backward pass runs `formula` again and differentiates that."""

    def save(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
        ctx.save_for_backward(*(each for each in inputs if isinstance(each, torch.Tensor)))
        ctx.options = [each for each in inputs[:-1] if not isinstance(each, torch.Tensor)]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple:
        again = torch.is_grad_enabled()  # The gradient will be differentiated in its turn.
        with torch.enable_grad(), torch.autocast("cuda", enabled=False):
            # Each argument is a node of its own, even if one tensor was given twice.
            tensors = [
                each.view_as(each) if again else each.detach().requires_grad_(needed)
                for each, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
            ]
            wanted = [each for each, needed in zip(tensors, ctx.needs_input_grad, strict=False) if needed]
            grads = iter(torch.autograd.grad(formula(*tensors, *ctx.options), wanted, grad, create_graph=again))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)

    op.register_autograd(backward, setup_context=save)


def custom_op(
    schema: str, output: Callable[..., torch.Tensor], formula: Callable[..., torch.Tensor], autocast: Sequence[str] = ()
) -> Callable[[Callable[Arguments, torch.Tensor]], Callable[Arguments, torch.Tensor]]:
    """Register the launcher as `torch.ops.rooflab.NAME`, with the arguments in `schema`, tensors first.

    `output` checks those arguments and gives the empty result. `formula` is the same function in plain torch.
    `autocast` names the arguments that autocast narrows.
    """
    names = [argument.split("=")[0].split()[-1] for argument in schema.split(",")]

    def decorate(launcher: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        defaults = launcher.__defaults__ or ()
        required = len(names) - len(defaults)

        def run(arguments: Sequence[Any], config: Config | None) -> torch.Tensor:
            first = arguments[0]
            if not isinstance(first, torch.Tensor) or not launches_on(first):
                return output(*arguments)  # Refuses all but meta tensors.
            if (index := gpu_index(first)) >= 0 and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):  # Triton launches on the current device.
                    return launcher(*arguments, config=config)
            return launcher(*arguments, config=config)

        def dispatched(*arguments: Any) -> torch.Tensor:
            return run(arguments[:-1], config_of(arguments[-1]))

        def fake(*arguments: Any) -> torch.Tensor:
            # Meta tensors come here too, and an absent GPU that stands in must see their launches.
            return dispatched(*arguments) if type(arguments[0]) in _PLAIN_TENSORS else output(*arguments[:-1])

        op = torch.library.custom_op(
            f"rooflab::{launcher.__name__}", dispatched, mutates_args=(), schema=f"({schema}, str config) -> Tensor"
        )
        op.register_fake(fake)
        _register_gradient(op, formula)

        @functools.wraps(launcher)
        def call(*arguments: Any, config: Config | None = None, **keywords: Any) -> torch.Tensor:
            if keywords or not required <= len(arguments) <= len(names):
                given = dict(zip(names[required:], defaults, strict=True)) | keywords
                rest = names[len(arguments) :]
                if len(arguments) > len(names) or set(keywords) - set(rest) or set(rest) - set(given):
                    return launcher(*arguments, **keywords)  # Python's own TypeError says what is wrong.
                arguments += tuple([given[name] for name in rest])
            arguments += defaults[len(arguments) - required :]
            if autocast and torch.is_autocast_enabled("cuda"):
                pairs = zip(names, arguments, strict=True)
                arguments = tuple([_autocast(value) if name in autocast else value for name, value in pairs])
            if is_transformed():
                output(*arguments)
                return formula(*arguments)
            if needs_dispatcher(arguments):
                output(*arguments)  # Our errors name the cause better than the schema's.
                return op(*arguments, config_text(config))
            return run(arguments, config)

        return call

    return decorate
