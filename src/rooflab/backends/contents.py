"""The tensors that a launch can reach, and what they held at one moment."""

from typing import Any

import numpy as np
import torch

from rooflab.emulator.marks import Marks
from rooflab.frontends.stand_in import ACTIVE
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.pools import POOL_BYTES
from rooflab.frontends.torch.values import SHARE_OF_MEMORY
from rooflab.frontends.triton.call import named_tensors
from rooflab.process.memory import free_memory


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Every element of the tensor's storage. Autograd does not take a change of it for a change of the tensor."""
    storage = tensor.untyped_storage()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, 0, (storage.nbytes() // tensor.element_size(),), (1,))


def reachable(arguments: dict[str, Any], memory: TensorMemory) -> dict[str, torch.Tensor]:
    """Each storage among the arguments, flat, and each one whose address they hold, as a table of pointers does."""
    found = [(name, flat(tensor)) for name, tensor in named_tensors(arguments) if tensor.is_cpu]
    for name, value in arguments.items():
        if isinstance(value, int) and 0 < value < 2**63:
            found += [(f"*{name}", each) for each in memory.tensors_at(np.array([value]))]
    distinct: dict[Any, tuple[str, torch.Tensor]] = {}
    for name, tensor in found:
        if len(tensor) and tensor.untyped_storage() not in distinct:
            distinct[tensor.untyped_storage()] = name, tensor
            if tensor.dtype in (torch.int64, torch.uint64):
                pointed = memory.tensors_at(tensor.view(torch.int64).numpy())
                found += [(f"tensor {number} of *{name}", each) for number, each in enumerate(pointed)]
    return dict(distinct.values())


class Contents:
    def __init__(self, tensors: dict[str, torch.Tensor], memory: TensorMemory) -> None:
        self._tensors, self._memory = tensors, memory
        for name, tensor in tensors.items():
            if tensor.nbytes >= POOL_BYTES and tensor.nbytes > SHARE_OF_MEMORY * free_memory():
                what = f"`{name}` has {tensor.nbytes / 2**30:.3g} GiB, too much to copy for an autotuner's timing runs"
                ACTIVE[-1].refuse("launch", what, "use smaller sizes, or give the autotuner one configuration")
        self.marks = {name: Marks().assign(memory.marks(each.untyped_storage())) for name, each in tensors.items()}
        self.held = {name: tensor.clone() for name, tensor in tensors.items()}

    def restore(self) -> None:
        for name, tensor in self._tensors.items():
            tensor.view(torch.uint8).copy_(self.held[name].view(torch.uint8))
            self._memory.marks(tensor.untyped_storage()).assign(self.marks[name])
