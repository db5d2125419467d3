"""The tensors of a dry run, which hold no memory: placeholders for their values, and shapes that depend on values.

Small integer and boolean tensors are read as they are (see known.py). Any other number reads as 0.0 or 1, chosen so
that the usual checks pass: errors are small, and counts are not zero. Small tensors on the host stay real.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from rooflab.frontends.stand_in import KNOW_THE_VALUE, StandIn, Withdrawn
from rooflab.frontends.statements import Lines
from rooflab.frontends.torch.attention import attention
from rooflab.frontends.torch.branches import decided_launches
from rooflab.frontends.torch.known import MOST_INTEGERS, KnownValues, is_integer, is_small
from rooflab.frontends.torch.sides import Side, each_tensor, tensors_in, unseen
from rooflab.frontends.torch.tensors import CPU, FROM_DATA, SIZED, GpuTensors, size_of, to_meta
from rooflab.frontends.triton.call import Call
from rooflab.isa.places import Place, display_path
from rooflab.user_code import calling_line
from rooflab.verdict import Entry

aten = torch.ops.aten


def placeholder(tensor: torch.Tensor) -> Any:
    """What each element of `tensor` reads as."""
    if tensor.dtype == torch.bool:
        return getattr(tensor, "_reads_as", True)
    return 0.0 if tensor.is_floating_point() or tensor.is_complex() else 1


def _truth(func: Any, args: tuple, kwargs: dict) -> bool | None:
    """What a mask reads as: nothing is NaN or differs, and `error.max() > limit` agrees with `error.max().item()`."""
    if func.overloadpacket in (aten.any, aten.all):
        return bool(placeholder(args[0]))
    if torch.Tag.pointwise not in func.tags:
        return None

    def sample(tensor: torch.Tensor) -> torch.Tensor:
        return torch.tensor(placeholder(tensor), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)

    return bool(func(*each_tensor(sample, args), **each_tensor(sample, kwargs)))


def _everywhere(mask: torch.Tensor) -> torch.Tensor:
    return mask.new_empty((mask.numel(), mask.dim()), dtype=torch.int64)


def _index(
    tensor: torch.Tensor, indices: list, nonzero: Callable[[torch.Tensor], torch.Tensor] = _everywhere
) -> torch.Tensor:
    spread: list[torch.Tensor | None] = []
    for index in indices:
        spread += nonzero(index).unbind(1) if index is not None and index.dtype == torch.bool else [index]
    return aten.index.Tensor(tensor, spread)


def _unique(tensor: torch.Tensor, *args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
    places = tensor.new_empty(tensor.shape, dtype=torch.int64)
    return tensor.flatten(), places, places.flatten()


# Every element counts as selected and as distinct: that gives the largest shape that the values could give.
_ANSWERS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: placeholder,
    aten.equal.default: lambda left, right: True,
    aten.allclose.default: lambda *args, **kwargs: True,
    aten.nonzero.default: _everywhere,
    aten.masked_select.default: lambda tensor, mask: torch.broadcast_tensors(tensor, mask)[0].flatten(),
    aten._unique2.default: _unique,
    aten.unique_consecutive.default: _unique,
    aten.bincount.default: lambda keys, weights=None, minlength=0: keys.new_empty(
        max(minlength, 2), dtype=torch.int64 if weights is None else weights.dtype
    ),
    aten.repeat_interleave.Tensor: lambda repeats, output_size=None: repeats.new_empty(output_size or repeats.numel()),
}
_NEEDING_VALUES = (aten.unique_dim.default, aten.unique_dim_consecutive.default, aten._unique.default)


class HollowTensors(GpuTensors):
    """`report` is called whenever a placeholder is read, with whether it may decide a size or a count."""

    underneath = torch.device("meta")

    def __init__(
        self, stand_in: StandIn, address: Callable[[torch.Tensor], int], report: Callable[[bool], None]
    ) -> None:
        super().__init__(stand_in, address)
        self.known, self._report = KnownValues(), report
        self._last_check: Place | None = None
        self._branches: dict[Lines, Entry | None] = {}  # Each has an entry until it has launched a kernel.
        self._sites: set[Hashable] = set()  # The chains of calls that have read a placeholder.

    def refusal(self, call: Call) -> Exception | None:
        for lines, entry in list(self._branches.items()):
            if entry and lines.are_running():
                self._branches[lines] = None
                self.stand_in.tell(Withdrawn(entry.key))
        return super().refusal(call)

    def adopt(self, value: Any) -> Any:
        """`value` with a meta tensor for each tensor, which keeps its values if it is small."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            meta = to_meta(tensor)
            if meta is not tensor and is_small(tensor) and not self.known.is_stale(tensor):
                self.known.keep(meta.untyped_storage(), tensor.untyped_storage().cpu())
            return self.sides.mark(meta, self.sides.of(tensor), [tensor])

        with unseen():
            return each_tensor(convert, value)

    def lend(self, tensors: list[torch.Tensor]) -> bool:
        if all(not each.is_meta and not self.known.is_stale(each) for each in tensors):
            return True
        for tensor in tensors:
            self.known.forget(tensor)
        return False

    def loaded(self, storage: Any) -> Any:
        meta = torch.UntypedStorage(storage.nbytes(), device="meta")
        if storage.device == CPU and storage.nbytes() <= 8 * MOST_INTEGERS:
            with unseen():
                self.known.keep(meta, storage)
        return meta

    def _read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The values that the user's code gets, if they are real.

        Floats never are, and nor is the rest of a check that has read a placeholder: a kernel's output would
        otherwise be compared with the real values of its reference.
        """
        with unseen():
            values = self.known.values(tensor) if is_integer(tensor) else None
        return None if values is None or (self._last_check and self._last_check == calling_line()) else values

    def _guess(self, tensor: torch.Tensor | None) -> None:
        """A placeholder stands for an element of `tensor`, or with none for a number of elements."""
        statements = self.stand_in.statements
        if statements.only_check_a_value():
            self._last_check, decides = calling_line(), False
        elif tensor is None or (is_integer(tensor) and tensor.dtype != torch.bool):
            decides = True
        else:
            decides = not is_integer(tensor) and statements.round_a_value()
        file, line = calling_line()
        if statements.choose_a_launch():
            what = f"{display_path(file)}:{line} read a placeholder, which decided whether a kernel is launched"
            self.stand_in.tell(Entry("guess", "unchecked", what, KNOW_THE_VALUE))
        else:
            self._enter_branches(f"{display_path(file)}:{line} read a placeholder")
        self._report(decides)

    def _enter_branches(self, read: str) -> None:
        frames = self.stand_in.statements.frames()
        if (site := tuple((each.f_code, each.f_lasti) for each in frames)) in self._sites:
            return
        self._sites.add(site)
        with unseen():
            found = dict(decided_launches(frames))
        for lines in (each for each in found if each not in self._branches):
            where = f"{display_path(lines.file)}:{lines.first}"
            what = f"{read}, which chose the kernel at {where}"
            if found[lines]:
                what = f"{read}, and the branch at {where} that depends on it launched no kernel"
            self.stand_in.tell(entry := Entry("guess", "unchecked", what, KNOW_THE_VALUE))
            self._branches[lines] = entry if found[lines] else None

    def _filled(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor with the values, or one that repeats the placeholder in the memory of one element."""
        if not tensor.is_meta:
            return tensor
        values = self._read(tensor)
        if values is None:
            self._guess(tensor)
        with unseen():
            if values is not None:
                return values.clone()
            return torch.tensor(placeholder(tensor), dtype=tensor.dtype, device=CPU).expand(tensor.shape)

    def copy_to(self, tensor: torch.Tensor, side: Side, **changes: Any) -> torch.Tensor:
        moved = super().copy_to(tensor, side, **changes)
        if side == "host" and moved.is_meta and (values := self._read(moved)) is not None:
            with unseen():
                return self.sides.mark(values.clone(), "host", [])
        return moved

    def gradient_for(self, grad: torch.Tensor, side: Side, is_real: bool) -> torch.Tensor:
        if is_real and grad.is_meta:  # A small tensor on the host is a real one, and so must its gradient be.
            return self.sides.mark(torch.zeros(grad.shape, dtype=grad.dtype, device=CPU), side, [])
        return self.copy_to(grad, side)

    def compute(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        inputs = tensors_in((args, kwargs))
        with unseen():
            stale = [tensor for tensor in inputs if self.known.is_stale(tensor)]
        if stale:
            args, kwargs = each_tensor(lambda x: to_meta(x) if any(x is each for each in stale) else x, (args, kwargs))
        hollow = bool(stale) or any(tensor.is_meta for tensor in inputs)
        if hollow and name in ("__format__", "__repr__") and args[0].dim() and self._read(args[0]) is None:
            self._report(False)
            return f"tensor(<placeholder>, size={tuple(args[0].shape)}, dtype={args[0].dtype})"
        if hollow and name in ("numpy", "__array__", "tolist", "__format__", "__repr__"):
            return getattr(self._filled(args[0]), name)(*args[1:], **kwargs)
        if name in FROM_DATA or name == "new_tensor":
            return self._from_data(func, name, args, kwargs, on_gpu)
        if hollow and name in ("copy_", "__setitem__") and args[0].is_cpu:
            return func(*each_tensor(self._filled, args), **kwargs)
        if hollow and name != "tensor_split":  # It reads its indices on the host.
            # Operators take a CPU scalar beside any device, and its value may matter, as a size does.
            keeps = not name.startswith("masked_fill")
            args, kwargs = each_tensor(lambda x: x if keeps and not x.dim() else self.adopt(x), (args, kwargs))
            kwargs |= {"device": "meta"} if kwargs.get("device") else {}
            if name in ("__getitem__", "__setitem__"):
                args = (args[0], self._indices(args[1]), *args[2:])
        elif not on_gpu and name in SIZED and not is_small(sized := size_of(func, args, kwargs)):
            return sized
        if hollow and on_gpu and not self.registered.overrides:
            if name == "scaled_dot_product_attention" and not any(each.is_nested for each in inputs):
                return attention(*args, **kwargs)
            if name == "rms_norm":
                return self.as_one_operator(aten._fused_rms_norm.default, lambda: func(*args, **kwargs), *inputs)
        return func(*args, **kwargs)

    def _indices(self, index: Any) -> Any:
        """torch would make a meta tensor of a list of indices, and lose its values."""
        if isinstance(index, list) and index and all(isinstance(each, int) for each in index):
            return self.sides.mark(torch.tensor(index).to("meta"), "gpu", [])
        return tuple(map(self._indices, index)) if isinstance(index, tuple) else index

    def _from_data(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> torch.Tensor:
        """A meta tensor would drop the data, so it is made on the CPU first."""
        if name == "new_tensor":
            func, kwargs, args = torch.tensor, {"dtype": args[0].dtype} | kwargs, args[1:]
        if args and isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs)
        needs_grad = kwargs.pop("requires_grad", False)
        made = func(*each_tensor(lambda each: self._filled(each).tolist(), args), **kwargs | {"device": CPU})
        return (made.to("meta") if on_gpu else made).requires_grad_(needs_grad)

    def answer(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        if not (any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta"):
            return func(*args, **kwargs)
        masked = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        if masked or func in _ANSWERS or func in _NEEDING_VALUES:
            return self._from_values(func, args, kwargs, _index if masked else _ANSWERS.get(func, func))
        result = self.known.run(func, args, kwargs)
        if isinstance(result, torch.Tensor) and result.dtype == torch.bool:
            truth = _truth(func, args, kwargs)
            result._reads_as = getattr(args[0], "_reads_as", True) if truth is None else truth  # type: ignore[attr-defined]
        return result

    def _from_values(self, func: Any, args: tuple, kwargs: dict[str, Any], guess: Callable[..., Any]) -> Any:
        """For an operator that gives a number, or a tensor whose shape depends on values."""
        gives_number = func in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)
        is_readable = not gives_number or all(self._read(each) is not None for each in tensors_in(args))
        if is_readable and (on_cpu := self.known.on_cpu(func, args, kwargs)):
            return each_tensor(self.known.as_meta, func(*on_cpu[0], **on_cpu[1]))
        if func is aten.index.Tensor:  # Known masks give the true shape, even of a tensor that is not known.
            masks = {id(each): self.known.values(each) for each in tensors_in(args[1]) if each.dtype == torch.bool}
            if not any(each is None for each in masks.values()):
                return _index(args[0], args[1], lambda mask: torch.nonzero(masks[id(mask)]).to("meta"))  # type: ignore[arg-type]
        if func is aten._local_scalar_dense.default:
            self._guess(args[0])
        elif not kwargs.get("output_size"):
            self._guess(torch.tensor(True) if gives_number else None)
        return guess(*args, **kwargs)
