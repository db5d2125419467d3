"""The tensors of an emulated run, which hold real values."""

import functools
import re
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rooflab.errors import MachineError
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.graphs import capturing
from rooflab.frontends.torch.poison import call_and_poison, poison
from rooflab.frontends.torch.pools import HAS_POOLS, PERIOD_BYTES, POOL_BYTES, pool_like
from rooflab.frontends.torch.recording import Recordings
from rooflab.frontends.torch.sides import each_tensor, tensors_in, unseen
from rooflab.frontends.torch.streams import view_use
from rooflab.frontends.torch.tensors import CPU, SIZED, TAKING_VALUES, GpuTensors, size_of
from rooflab.process.memory import free_memory, room_under_ulimit
from rooflab.verdict import Entry

# Beside the tensors there must be room for the sanitizer's records, and for the script's reference.
SHARE_OF_MEMORY = 0.25
# Only on a GPU do these take an `out_dtype`.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
# A GPU sums these, or the gradients of their weights, in fp32, and the CPU in 16 bits.
_SUMS = (
    "layer_norm", "group_norm", "batch_norm", "instance_norm", "embedding", "embedding_bag", "cross_entropy", "nll_loss"
)  # fmt: skip
# These make a tensor with one value throughout, or none; or with random ones. A large one can be a pool.
_FILLING = re.compile(r"(?:new_)?(empty|zeros|ones|full)(?:_like|_strided)?|(rand|randn)(?:_like)?")
# These touch only as much of their first tensor as their other arguments say.
TOUCHING_PART = re.compile(r"index|index_select|gather|embedding|_?index_(put|put_impl|copy|add|fill)_|scatter_")
_TOUCHING_NOTHING = re.compile(r"new_.*|set_|is_.*|sym_.*|_has_.*|_unsafe_view")
_HALVES = (torch.float16, torch.bfloat16)


class TooLarge(MemoryError):
    """A tensor has more elements than `RealTensors.most_elements` allows."""


def _in_fp32(func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """The first float decides the result's dtype. What `func` updates, such as running statistics, is copied back."""
    floats = [each for each in tensors_in((args, kwargs)) if each.is_floating_point()]
    if not floats or floats[0].dtype not in _HALVES:
        return func(*args, **kwargs)
    wide = {id(each): each.float() for each in floats}
    args, kwargs = each_tensor(lambda each: wide.get(id(each), each), (args, kwargs))
    result = func(*args, **kwargs)
    for each in floats:
        if capturing():  # There are no values to compare yet.
            is_updated = name in ("batch_norm", "instance_norm") and each.dim() == 1 and not each.requires_grad
        else:
            is_updated = not torch.allclose(each.float(), wide[id(each)], rtol=0, atol=0, equal_nan=True)
        if is_updated:
            each.data.copy_(wide[id(each)].data)
    return result.to(floats[0].dtype)


class Watcher:
    """Sees how the user's code uses its tensors."""

    def operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run an operator, and give its result."""
        return func(*args, **kwargs)

    def read(self, tensor: torch.Tensor) -> None:
        """Its values go to Python or numpy."""

    def printed(self, tensor: torch.Tensor) -> None:
        """Its values are turned into text."""

    def allocated(self, tensor: torch.Tensor, held: int) -> None:
        """Nothing has written its storage, but for the first `held` bytes."""


class RealTensors(GpuTensors):
    underneath = CPU
    most_elements: int | None = None  # `verify` emulates a kernel some fifty times, so it sets a lower limit.

    def __init__(self, stand_in: StandIn, address: Callable[[torch.Tensor], int], watcher: Watcher) -> None:
        super().__init__(stand_in, address)
        self._watcher, self._has_pools = watcher, False
        self.recordings = Recordings(self, watcher.allocated)

    def answer(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._has_pools:
            self._check_use_of_pools(func, tensors_in((args, kwargs)))
        if (capture := capturing()) and self.recordings.is_gpu_work(func, (args, kwargs), self._thread.side == "host"):
            run = functools.partial(self._run_now, func, args, kwargs)
            return self.recordings.operator(capture, func, args, kwargs, run)
        return self._run_now(func, args, kwargs)

    def _run_now(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            return self._watcher.operator(func, args, kwargs)
        except NotImplementedError as error:
            # The second is what an operator says of a dtype that only its GPU kernel takes.
            lacks = r"Could not run '.+?' with arguments from the 'CPU'|.* not implemented for '(Half|BFloat16|Float8)"
            if re.match(lacks, str(error)):
                what = f"torch has no CPU version of '{func.name()}' for these tensors"
                self.stand_in.refuse("operator", what, "compute that with other operators, or in fp32")
            raise

    def exported(self, storage: Any) -> None:
        if storage is not None and storage.device == CPU:
            with unseen():
                self._watcher.read(torch.empty(0, dtype=torch.uint8).set_(storage))

    def _check_size(self, tensor: torch.Tensor) -> None:
        """Refuse a tensor like this meta tensor before its memory is taken, if it is too large."""
        if self.most_elements and (count := tensor.numel()) > self.most_elements:
            raise TooLarge(f"a tensor has {count:,} elements, and verify emulates at most {self.most_elements:,}")
        if (size := tensor.nbytes) <= 2**26:
            return
        what, limit = f"a tensor of {size / 2**30:.3g} GiB", SHARE_OF_MEMORY * free_memory()
        if (room := room_under_ulimit()) < size <= SHARE_OF_MEMORY * psutil.virtual_memory().available:
            self.stand_in.give_up(MachineError(f"{what} does not fit the {room / 2**30:.3g} GiB that ulimit leaves"))
        if size > limit:
            what += f" is too large to emulate in the free memory (the limit is {limit / 2**30:.3g} GiB)"
            self.stand_in.refuse("operator", what, "use smaller sizes, or `rooflab inspect`, which needs no memory")

    def _check_use_of_pools(self, func: Any, tensors: list[torch.Tensor]) -> None:
        """Refuse an operator that would copy or fill more of a pool than the free memory holds."""
        if not (func.is_view or torch.Tag.inplace_view in func.tags or _TOUCHING_NOTHING.fullmatch(func._opname)):
            for tensor in tensors[bool(TOUCHING_PART.fullmatch(func._opname)) :]:
                if tensor.layout == torch.strided and tensor.untyped_storage().nbytes() >= POOL_BYTES:
                    self._check_size(tensor)

    def _pool(self, name: str, args: tuple, kwargs: dict[str, Any], meta: torch.Tensor) -> torch.Tensor | None:
        """The result of a function that makes a large tensor on the GPU, if that can be a pool."""
        size, filling = meta.nbytes, _FILLING.fullmatch(name)
        if size < POOL_BYTES or not (filling and HAS_POOLS) or "out" in kwargs or name in self.registered.overrides:
            return None
        fits = size <= (self.stand_in.gpu.memory_gib or 0) * 2**30 and 4 * size <= room_under_ulimit()
        if not fits or capturing() or self.most_elements or (filling[2] and size <= SHARE_OF_MEMORY * free_memory()):
            return None
        with unseen():
            if filling[2]:
                count, generator = PERIOD_BYTES // meta.element_size(), kwargs.get("generator")
                pattern = getattr(torch, filling[2])(count, dtype=meta.dtype, generator=generator)
                what = f"the random values of a tensor of {size / 2**30:.3g} GiB repeat every {count:,} elements"
                self.stand_in.tell(Entry("operator", "named", what))
            else:
                pattern = torch.zeros(meta.element_size(), dtype=torch.uint8).view(meta.dtype)
                if filling[1] == "empty":
                    poison(pattern, 0)
                elif filling[1] == "ones":
                    pattern.fill_(1)
                elif filling[1] == "full":
                    pattern.fill_(kwargs["fill_value"] if "fill_value" in kwargs else args[-1])
            pool, self._has_pools = self.sides.mark(pool_like(meta, pattern), "gpu", []), True
            if filling[1] == "empty":
                self._watcher.allocated(pool, 0)
            else:
                self.stand_in.streams.run([view_use(pool, True, name)])
        return pool

    def leave_unwritten(self, tensor: torch.Tensor) -> None:
        poison(tensor, 0)
        self._watcher.allocated(tensor, 0)

    def compute(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        is_like_a_pool = self._has_pools and name.endswith("_like")
        if name in SIZED or is_like_a_pool:
            meta = size_of(func, args, kwargs)
            if on_gpu and (pool := self._pool(name, args, kwargs, meta)) is not None:
                return pool
            self._check_size(meta)
        if name in TAKING_VALUES:
            self._watcher.read(args[0])
        elif name == "__repr__":
            self._watcher.printed(args[0])
        # The user's own kernel for an operator must get the tensors as they are.
        parts = ("nll_loss", "log_softmax") if name == "cross_entropy" else (name,) * (name in (*_SUMS, "histc"))
        if any(part in operator for operator in self.registered.overrides for part in parts):
            return func(*args, **kwargs)
        if name in _PRODUCTS and ("out_dtype" in kwargs or (args and isinstance(args[-1], torch.dtype))):
            dtype = kwargs.pop("out_dtype", None) if "out_dtype" in kwargs else args[-1]
            args = tuple(each.to(dtype or each.dtype) for each in tensors_in(args))
        if name in _SUMS and on_gpu:
            return _in_fp32(func, name, args, kwargs)
        if name == "histc" and on_gpu and args and not args[0].is_floating_point():  # Only a GPU counts integers.
            out = kwargs.pop("out", None)
            counts = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
            return counts if out is None else out.resize_(counts.shape).copy_(counts)
        if name == "scaled_dot_product_attention" and on_gpu:  # The script may have chosen a backend of the GPU's.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                return func(*args, **kwargs)
        return call_and_poison(func, name, args, kwargs, self._watcher.allocated if on_gpu else None)
