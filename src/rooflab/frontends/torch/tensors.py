"""Tensors that say they are on the absent GPU. Underneath each is a CPU tensor, or in a dry run a meta tensor.

Two of torch's modes do this. The function mode sees the user's calls, answers where a tensor is, and moves it. The
dispatch mode sees every operator, also in a backward pass: it carries the sides along, and finds the GPU's kernels.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.testing._comparison import TensorLikePair
from torch.utils import _device as default_device
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.autocast import autocast
from rooflab.frontends.torch.costs import floor_of
from rooflab.frontends.torch.cuda import COMPILER, DEVICE
from rooflab.frontends.torch.generators import check_generator
from rooflab.frontends.torch.graphs import capturing, refuse_in_capture
from rooflab.frontends.torch.operators import Registered
from rooflab.frontends.torch.overwritten import Overwritten
from rooflab.frontends.torch.sides import Side, Sides, each_tensor, storage_of, tensors_in, unseen, written_by
from rooflab.frontends.torch.streams import view_use
from rooflab.frontends.torch.unfinished import Unfinished
from rooflab.frontends.triton.call import Call
from rooflab.verdict import Entry

CPU = torch.device("cpu")
# These make a tensor of a size that their arguments give, however small their inputs are.
SIZED = {
    "empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "normal", "arange",
    "linspace", "eye", "repeat", "outer", "new_empty", "new_zeros", "new_ones", "new_full",
}  # fmt: skip
FROM_DATA = {"tensor", "as_tensor", "asarray", "scalar_tensor"}
# The operators that start so only make or move tensors, and compute nothing from what they hold.
_MOVING = ("empty", "new_", "zero", "ones", "full", "fill_", "clone", "_to_copy", "copy_", "constant_pad", "_local")
# These bring values, or a shape that depends on them, to the host.
_WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING = {
    "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "cpu", "equal", "allclose", "nonzero",
    "argwhere", "masked_select", "unique", "unique_consecutive", "bincount",
}  # fmt: skip
# These take a tensor's values with no operator.
TAKING_VALUES = ("numpy", "__array__", "tolist", "__reduce_ex__", "__dlpack__")
_NO_NUMPY = (
    "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
)


def to_meta(value: Any) -> Any:
    """`value` with each tensor as one without memory. Strides, offset and storage size stay: all shape the code."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        storage = torch.empty(elements, dtype=tensor.dtype, device="meta")
        meta = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return meta.requires_grad_(tensor.requires_grad)

    return each_tensor(convert, value)


def size_of(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """What one of SIZED would make, without its memory. If that takes a tensor's value to tell, it counts as empty."""
    changes: dict[str, Any] = {"device": "meta"} if "device" in kwargs or not tensors_in((args, kwargs)) else {}
    changes |= {"generator": None} if "generator" in kwargs else {}
    with torch._C._DisableTorchDispatch():
        with contextlib.suppress(Exception):  # The real call raises its own errors.
            return func(*to_meta(args), **(to_meta(kwargs) | changes))
        return torch.empty(0, device="meta")


def _side_of(device: Any) -> Side:
    return "gpu" if isinstance(device, int) or torch.device(device).type == "cuda" else "host"


class _Thread(threading.local):
    """`side` is where the function that is being called puts its result, if it names a device."""

    side: Side | None = None
    has_gpu = is_crossing = False
    is_in_the_step = True


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is told once to leave rooflab's frames alone, so no operator need turn it off.

    def __init__(self, tensors: "GpuTensors") -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_dispatch__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not self._tensors.is_installed:
            return func(*args, **(kwargs or {}))
        if not isinstance(func, torch._ops.OpOverload):
            return self._tensors.higher_order(func, args, kwargs or {})
        with torch._C.DisableTorchFunction():
            return self._tensors.dispatch(func, args, kwargs or {})


class _Crossing(torch.autograd.Function):
    """A copy to the other side, whose gradient is copied back."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, tensors: "GpuTensors", side: Side) -> torch.Tensor:
        ctx.tensors, ctx.back, ctx.is_real = tensors, "host" if side == "gpu" else "gpu", tensor.is_cpu
        return tensors.copy_to(tensor, side)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return ctx.tensors.gradient_for(grad, ctx.back, ctx.is_real), None, None


class GpuTensors(TorchFunctionMode):
    """Keeps track of which tensors are on the GPU. A subclass says what they hold.

    `computed` counts the operators that have computed something, as a fallback from a kernel does.
    """

    underneath: torch.device

    def __init__(self, stand_in: StandIn, address: Callable[[torch.Tensor], int]) -> None:
        super().__init__()
        self.stand_in, self.sides, self.computed, self.is_installed = stand_in, Sides(), 0, False
        self._thread, self._operators, on_gpu = _Thread(), _Operators(self), self.sides.on_gpu
        self.overwritten, self.unfinished = Overwritten(stand_in), Unfinished(stand_in, self.sides)
        autograd_keys = ("AutogradCPU",) if self.underneath == CPU else ("AutogradMeta", "AutogradCPU")
        self.registered = Registered(autograd_keys, self._run_users, self._is_for_gpu)
        self._placement: dict[str, Callable[..., Any]] = {
            "device": lambda tensor: DEVICE if on_gpu(tensor) else CPU,
            "is_cuda": on_gpu,
            "is_cpu": lambda tensor: not on_gpu(tensor),
            "is_meta": lambda tensor: False,
            "get_device": lambda tensor: 0 if on_gpu(tensor) else -1,
            "data_ptr": lambda tensor: address(tensor) if self._is_reachable(tensor) else self._host_address(tensor),
            "to": self._to,
            "type_as": self._to,
            "cuda": lambda tensor, *args, **kwargs: self._move(tensor, "gpu", kwargs.get("non_blocking", False)),
            "cpu": lambda tensor, *args, **kwargs: self._move(tensor, "host"),
            "pin_memory": lambda tensor, *args: self.sides.mark(self.copy_to(tensor, "host"), "host", [], True),
            "is_pinned": self.sides.is_pinned,
        }

    def compute(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        """The result of any function of torch that is not about where a tensor is."""
        raise NotImplementedError

    def answer(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an operator for which the user has no kernel."""
        raise NotImplementedError

    def adopt(self, value: Any) -> Any:
        """`value` with each of the caller's CPU tensors as this backend holds the GPU's."""
        return value

    def exported(self, storage: Any) -> None:
        """Its bytes are read past torch's operators, as when they are saved."""

    def leave_unwritten(self, tensor: torch.Tensor) -> None:
        """C++ has made it on the GPU, with no values."""

    def lend(self, tensors: list[torch.Tensor]) -> bool:
        """Whether compiled code on the host can work on these tensors. It may read and write any of them."""
        for tensor in tensors:
            self.exported(storage_of(tensor))
        return True

    def _host_address(self, tensor: torch.Tensor) -> int:
        self.exported(storage_of(tensor))
        return tensor.data_ptr()

    def _is_reachable(self, tensor: torch.Tensor) -> bool:
        return self.sides.on_gpu(tensor) or self.sides.is_pinned(tensor)

    def refusal(self, call: Call) -> Exception | None:
        """What Triton's launcher raises for a tensor that the GPU cannot reach."""
        with torch._C.DisableTorchFunction():
            if self.overwritten.storages and not capturing():
                self.overwritten.use(tensor for _, tensor in call.tensors())
            for name, tensor in call.tensors():
                if (tensor.is_meta and self.underneath == CPU) or not self._is_reachable(tensor):
                    return ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
        return None

    def check_not_forked(self) -> None:
        if self.sides.first_user not in (None, os.getpid()):
            what = "a forked process used the GPU after its parent had, which a card refuses"
            if not (self.stand_in.expects_failure or self.stand_in.statements.expect_an_exception()):
                self.stand_in.tell_once(Entry("process", "failed", what, "start it with spawn"))

    def has_gpu(self) -> bool:
        """Whether this thread runs under the modes."""
        return self._thread.has_gpu

    @contextlib.contextmanager
    def _making(self, side: Side | None) -> Iterator[None]:
        before, self._thread.side = self._thread.side, side
        try:
            yield
        finally:
            self._thread.side = before

    def copy_to(self, tensor: torch.Tensor, side: Side, **changes: Any) -> torch.Tensor:
        # A copy between the sides is no kernel's work, and not the host's either.
        with self._making("host"), mock.patch.object(self._thread, "is_crossing", True):
            moved = tensor.to(
                self.underneath if side == "gpu" and tensor.is_cpu else tensor.device, copy=True, **changes
            )
        return self.sides.mark(moved, side, [])

    def gradient_for(self, grad: torch.Tensor, side: Side, is_real: bool) -> torch.Tensor:
        """For a tensor that was copied from that side. It `is_real` unless it is a meta tensor underneath."""
        return self.copy_to(grad, side)

    def _move(self, tensor: torch.Tensor, side: Side, non_blocking: bool = False, **changes: Any) -> torch.Tensor:
        if (side == "gpu") == self.sides.on_gpu(tensor):
            return tensor.to(**changes) if changes else tensor
        changes.pop("copy", None)
        if not non_blocking:
            refuse_in_capture("a copy between the host and the GPU")
        if tensor.requires_grad and torch.is_grad_enabled():
            crossed = _Crossing.apply(tensor, self, side)
            moved = crossed.to(**changes) if changes else crossed
        else:
            moved = self.copy_to(tensor, side, **changes)
        if not non_blocking:
            self._wait_for_stream()
        elif side == "host":
            self.unfinished.copied(self.sides.mark(moved, "host", [], pinned=True), True)
        else:
            self.unfinished.copied(tensor, False)
        return moved

    def _to(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        side: Side = self.sides.of(tensor) or "gpu"
        changes: dict[str, Any] = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        for value in (*args, *(kwargs.get(key) for key in ("device", "dtype", "other"))):
            if isinstance(value, torch.Tensor):
                side, changes["dtype"] = self.sides.of(value) or "gpu", value.dtype
            elif isinstance(value, torch.dtype | type):
                changes["dtype"] = value
            elif str(value) == "meta":
                return self.sides.mark(tensor.to(*args, **kwargs), "gpu", [tensor])
            elif value is not None and not isinstance(value, bool):
                side = _side_of(value)
        return self._move(tensor, side, kwargs.get("non_blocking", False), **changes)

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if not self.is_installed:  # A thread has outlived the run.
            return func(*args, **kwargs)
        self.registered.refresh()
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in ("__repr__", "__format__") and self.sides.of(args[0]) == "gpu":
            refuse_in_capture("printing a tensor")
            self._wait_for_stream()
        if name in _WAITING and any(self.sides.of(each) == "gpu" for each in tensors_in(args[:1])):
            refuse_in_capture(f"{name}()")
            self._wait_for_stream()
        if name in self._placement and args and isinstance(args[0], torch.Tensor):
            is_truly_meta = args[0].is_meta and self.underneath == CPU
            return func(*args, **kwargs) if is_truly_meta else self._placement[name](*args, **kwargs)
        if name in ("device", "_parse_to"):
            # A build of torch without a GPU cannot tell what kind of device a bare index means.
            return func(*(DEVICE if args and type(args[0]) is int else arg for arg in args[:1]), *args[1:], **kwargs)
        if name in ("__set__", "_has_compatible_shallow_copy_type"):
            return func(*args)
        if name in ("numpy", "__array__") and self.sides.of(args[0]) == "gpu" and not kwargs.get("force"):
            raise TypeError(_NO_NUMPY)
        if name in (*TAKING_VALUES, "__repr__"):
            self.overwritten.use(args[:1])
            self.unfinished.used_on_host(tensors_in(args[:1]), False)
        return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs, device, pinned = tensors_in((args, kwargs)), kwargs.get("device"), kwargs.pop("pin_memory", False)
        from_lists = name in FROM_DATA and bool(args) and isinstance(args[0], list | tuple)
        if device is None and (from_lists or not inputs) and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE or CPU
        if str(device) == "meta":
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        side = None if device is None else _side_of(device)
        on_gpu = any(map(self.sides.on_gpu, inputs)) if side is None else side == "gpu"
        if side and name in ("as_tensor", "asarray") and not from_lists:
            tensor = args[0] if inputs else self.sides.mark(func(*args), "host", [])
            return self._move(tensor, side, dtype=kwargs.get("dtype") or tensor.dtype)
        if side and (side == "gpu" or "device" in kwargs):
            kwargs["device"] = self.underneath if on_gpu else CPU
        if side == "gpu":
            self.check_not_forked()
        if on_gpu:
            args, kwargs = autocast(name, (args, kwargs))
            for operator in self.registered.out_of_reach(name):
                what = f"the kernel registered for aten::{operator} did not run, since only a card's {name} calls it"
                self.stand_in.tell(Entry("operator", "unchecked", what, "call that kernel directly"))
        # A tensor that the call makes on its way, or from a list, belongs where the call's inputs are.
        is_backward = name in ("backward", "grad")
        making = side or (None if is_backward or not inputs else "gpu" if on_gpu else "host")
        if making == "gpu" and not side and not any(self.sides.of(each) == "gpu" for each in inputs):
            making = None
        if making:
            check_generator(kwargs.get("generator"), on_gpu)
        if is_backward:  # Autograd goes back to the streams of the forward pass, with waits of its own.
            self.stand_in.streams.wait_on_host()
        with self._making(making):
            result = self.compute(func, name, args, kwargs, on_gpu)
        if on_gpu and name in FROM_DATA:
            if name != "scalar_tensor" and not (inputs and not from_lists):
                refuse_in_capture(f"torch.{name}() of values on the host")
            self._wait_for_stream()
        if side or name in ("__deepcopy__", "new", "new_tensor") or (not on_gpu and not is_backward):
            self.sides.mark(result, making or (None if on_gpu else "host"), inputs, pinned)
        return result

    def _is_for_gpu(self, arguments: Any) -> bool:
        with torch._C.DisableTorchFunction():
            inputs = tensors_in(arguments)
            return self._thread.side != "host" and (any(map(self.sides.on_gpu, inputs)) or self._thread.side == "gpu")

    def _run_users(self, kernel: Callable[[], Any]) -> Any:
        with self._making(None), self.modes():
            return kernel()

    def higher_order(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """An operator that calls graphs, a Triton kernel or another operator. Those need the modes."""
        plain = func.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        if plain and func.name().startswith(("triton_kernel_wrapper", "auto_functionalized", "with_effects")):
            return self._with_gpu(plain)(*args, **kwargs)  # For meta tensors torch would call nothing.
        return func(*tree_map_only(torch.fx.GraphModule, self._with_gpu, args), **kwargs)

    def _with_gpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._run_users(lambda: function(*args, **kwargs))

    def dispatch(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name, inputs = func._opname, tensors_in((args, kwargs))
        if name == "lift_fresh":  # A tensor from a list. Those of the GPU are marked when their call returns.
            return self.sides.mark(func(*args), "host" if self._thread.side != "gpu" else None, [])
        if self.overwritten.storages and not capturing():
            self.overwritten.operator(func, args, kwargs)
        side = self.sides.of_result(name, inputs) if inputs and func.namespace == "aten" else self._thread.side
        if self.registered.has_gpu_kernel(func) and self._is_for_gpu(inputs):
            return self.registered.call(func, args, kwargs)
        if self.registered.must_decompose(func):
            _push_mode(self._operators)
            try:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                _pop_mode()
        self.computed += not (func.is_view or name.startswith(_MOVING))
        result = self.sides.mark(self.answer(func, args, kwargs), side, inputs)
        if self.underneath == CPU and not func.is_view:
            self._queue(func, args, kwargs, inputs, result)
        elif self.underneath != CPU:
            self._count(func, args, kwargs, result)
        return result

    def _count(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """Gives an operator on the GPU its share of the time. A copy between the sides has none."""
        tensors = [each for each in tensors_in((args, kwargs, result)) if each.dim()]
        if (
            self._thread.is_in_the_step
            and self._thread.side != "host"
            and tensors
            and all(map(self.sides.on_gpu, tensors))
        ):
            with unseen():
                call = floor_of(self.stand_in.gpu, func, args, kwargs, result)
            if call:
                self.stand_in.tell(call)

    def _queue(self, func: Any, args: tuple, kwargs: dict[str, Any], inputs: list[torch.Tensor], result: Any) -> None:
        """Puts an operator on the current stream."""
        streams, name, written = self.stand_in.streams, func._opname, written_by(func, args, kwargs)
        if streams.are_several and not written:
            with unseen():
                self.unfinished.allocated({*map(storage_of, tensors_in(result))} - {None, *map(storage_of, inputs)})
        if "empty" in name or name in ("set_", "resize_", "resize_as_"):
            return
        reads_values = not name.startswith(("new_", "is_")) and not name.endswith("_like")
        with unseen():
            used = [(each, True) for each in written or tensors_in(result)] + [
                (each, False) for each in inputs if reads_values and streams.are_several
            ]
            used = [(each, writes) for each, writes in used if storage_of(each) is not None and self.sides.on_gpu(each)]
            streams.run([view_use(each, writes, name) for each, writes in used if each.numel()])
            crosses = name == "copy_" and len({self.sides.on_gpu(each) for each in inputs}) > 1
            if crosses:
                self.unfinished.copied(args[0], True)
                self.unfinished.copied(args[1], False)
            elif self.sides.pinned and not self._thread.is_crossing:
                self.unfinished.used_on_host(written, True)
                self.unfinished.used_on_host(inputs * reads_values, False)
        if (crosses and not any(args[2:]) and not kwargs.get("non_blocking")) or not _WAITS_FOR_VALUES.isdisjoint(
            func.tags
        ):
            self._wait_for_stream()

    def _wait_for_stream(self) -> None:
        self.stand_in.streams.wait_on_host(self.stand_in.streams.current.clock)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """A mode is off while it handles a call, such as `backward()`, but the user's code below that needs it."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch._C._EnableTorchFunction())
            undo.enter_context(self)
            if not any(each is self._operators for each in _get_current_dispatch_mode_stack()):
                _push_mode(self._operators)  # `with` would also tell every other thread that a mode is on.
                undo.callback(_pop_mode)
            undo.callback(setattr, self._thread, "has_gpu", self._thread.has_gpu)
            self._thread.has_gpu = True
            yield

    @contextlib.contextmanager
    def hidden(self, every_mode: bool = False) -> Iterator[None]:
        """Within, rooflab's modes are off torch's two stacks. The other modes stay, unless it hides `every_mode`."""
        with contextlib.ExitStack() as undo:
            for modes, pop, push in (
                (_get_current_function_mode_stack(), torch.overrides._pop_mode, torch.overrides._push_mode),
                (_get_current_dispatch_mode_stack(), _pop_mode, _push_mode),
            ):
                kept = [] if every_mode else [each for each in modes if not isinstance(each, GpuTensors | _Operators)]
                if len(kept) < len(modes):
                    for _ in modes:
                        undo.callback(push, pop())
                    for mode in kept:
                        push(mode)
                        undo.callback(pop)
            yield

    def as_one_operator(self, operator: Any, call: Callable[[], Any], *inputs: Any) -> Any:
        """For a function that is one kernel on a GPU, and that torch takes apart on any other device."""
        with self.outside_the_step():
            result = call()
        self._count(operator, inputs, {}, result)
        return result

    def outside_the_step(self) -> contextlib.AbstractContextManager[object]:
        """For operators that are no part of the user's work, and so have no share of its time."""
        return mock.patch.object(self._thread, "is_in_the_step", False)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        backward, sides = torch.autograd._engine_run_backward, self.sides
        restore, tag = torch.serialization.default_restore_location, torch.serialization.location_tag
        compare = TensorLikePair._compare_attributes

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if COMPILER.is_running:  # It traces a backward graph.
                return backward(*args, **kwargs)
            return self._run_users(lambda: backward(*args, **kwargs))

        def tagged(storage: Any) -> str:
            self.exported(untyped := getattr(storage, "_untyped_storage", storage))
            self.overwritten.use_storages([untyped])
            return str(DEVICE) if tag(storage) == "cpu" and sides.of_storage(storage) != "host" else tag(storage)

        def restored(storage: Any, location: str) -> Any:
            on_gpu = location.startswith("cuda") or location == self.underneath.type == "meta"
            storage = self.loaded(storage) if on_gpu else restore(storage, location)
            sides.mark_storage(getattr(storage, "_untyped_storage", storage), "gpu" if on_gpu else "host")
            return storage

        def compare_attributes(pair: Any, *tensors: torch.Tensor) -> None:
            """`assert_close` takes a tensor from before the run on either side, as torch's operators do."""
            with unseen():
                pair.check_device &= all(map(sides.of, tensors))
            compare(pair, *tensors)

        def on_host(make: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: sides.mark(make(*args, **kwargs), "host", [])

        with (
            mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
            mock.patch.multiple(torch.serialization, default_restore_location=restored, location_tag=tagged),
            mock.patch.multiple(torch, from_numpy=on_host(torch.from_numpy), frombuffer=on_host(torch.frombuffer)),
            mock.patch.object(TensorLikePair, "_compare_attributes", compare_attributes),
            # torch would refuse the stand-in's stream before any mode saw the call.
            mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: self.unfinished.recorded(tensor)),
            mock.patch.object(self, "is_installed", True),
            self.registered.installed(),
            self.modes(),
        ):
            yield

    def loaded(self, storage: Any) -> Any:
        """The GPU's storage for one that `torch.load` has read."""
        return storage
