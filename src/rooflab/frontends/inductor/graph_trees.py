"""Inductor's CUDA graphs, as in `mode="reduce-overhead"`, with no allocator to keep their memory.

torch's own manager decides when a step ends, and with it the life of that step's outputs. Only the nodes of its tree
are replaced: each calls the generated code, which launches what a replay would.
"""

import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_utils import CheckInvariantStatus

from rooflab.frontends.inductor.patches import Patches, nothing
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.graphs import refusing_waits
from rooflab.frontends.torch.overwritten import Overwritten
from rooflab.frontends.torch.sides import storage_of, tensors_in, unseen
from rooflab.frontends.triton.call import Call
from rooflab.user_code import calling_place
from rooflab.verdict import Entry

_IN_A_TENSOR = "pass what changes in a tensor, or give its operator the tag `cudagraph_unsafe`"


def _compiled_call() -> FrameType | None:
    """The outermost frame of Dynamo's. Within it, the user's frames have only the line of their `def`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((each for each in reversed(frames) if each.f_globals is vars(torch._dynamo.eval_frame)), None)


def _storages(value: object) -> set[Any]:
    with unseen():
        return {each for each in map(storage_of, tensors_in(value)) if each is not None and each.nbytes()}


class _TreeNode:
    """One function at one place in a step. `outputs` are the storages that it made in its latest run.

    `released` has the outputs of a replayed step that has ended. They last until the next graph has copied its inputs.
    """

    stand_in: StandIn
    overwritten: Overwritten
    released: weakref.WeakSet[Any]

    def __init__(self, function: Any, number: Any, parent: "_TreeNode | None") -> None:
        self.wrapped_function, self.id, self.parent = function, number, parent
        self.children: dict[Any, list[_TreeNode]] = defaultdict(list)
        self.outputs: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def _path_from_root(self) -> Iterator["_TreeNode"]:
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return reversed(path)

    def live_outputs(self) -> list[Any]:
        return [storage for node in self._path_from_root for storage in node.outputs]

    def all_outputs_are_dead(self) -> bool:
        return not self.live_outputs()

    def _is_cuda_graph_recorded_tensor(self, tensor: torch.Tensor) -> bool:
        return not _storages(tensor).isdisjoint(self.live_outputs())

    def run(self, inputs: list[Any]) -> Any:
        given = weakref.WeakSet(_storages((inputs, self.wrapped_function.constants)))
        result = self.wrapped_function.model(inputs)
        self.outputs = weakref.WeakSet(_storages(result).difference(given))
        self.overwritten.add(self.released, True, _compiled_call())
        self.released.clear()
        return result


class _WarmUp(_TreeNode):
    def __init__(self, function: Any, parent: _TreeNode | None, *rest: Any) -> None:
        super().__init__(function, rest[-1], parent)


class _Graph(_TreeNode):
    def __init__(self, function: Any, number: Any, parent: _TreeNode | None, *rest: Any) -> None:
        super().__init__(function, number, parent)
        self._captured: list[tuple[str, str]] | None = None

    def run(self, inputs: list[Any]) -> Any:
        """A custom operator's Python runs at each call here. A replay repeats the launches of the capture."""
        launch, launches = self.stand_in.launch, list[tuple[str, str]]()

        def noted(call: Call) -> Any:
            if call.grid and not call.is_timing_run:
                launches.append((call.name, repr((call.grid, call.config, call.arguments))))
            return launch(call)

        with mock.patch.object(self.stand_in, "launch", noted):
            result = super().run(inputs)
        if self._captured is None:
            self._captured = launches
        elif changed := {name for name, _ in {*launches} ^ {*self._captured}}:
            what = f"{calling_place(_compiled_call())} launches {min(changed)} otherwise than its CUDA graph's capture"
            status: Any = "named" if self.stand_in.expects_failure else "failed"
            self.stand_in.tell_once(Entry("graph", status, f"{what} did, and a card repeats that", _IN_A_TENSOR))
        return result

    def add_child(self, function: Any, node: _TreeNode) -> None:
        self.children[function].append(node)

    def check_invariants(self, inputs: list[Any]) -> tuple[CheckInvariantStatus, Any]:
        return CheckInvariantStatus.SUCCESS, str

    def run_first_inputs(self, inputs: list[Any]) -> Any:
        """A card captures the function here."""
        with refusing_waits():
            return self.run(inputs)

    def clear_path_state(self) -> None:
        self.released.update(self.live_outputs())

    remove_node_cached_tensors = nothing


def install(patches: Patches, stand_in: StandIn, overwritten: Overwritten) -> None:
    def end_step(manager: Any) -> None:
        overwritten.add(manager.current_node.live_outputs(), True, _compiled_call())

    patches.set(_TreeNode, "stand_in", stand_in, create=True)
    patches.set(_TreeNode, "overwritten", overwritten, create=True)
    patches.set(_TreeNode, "released", weakref.WeakSet(), create=True)
    patches.set(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True, create=True)
    patches.set(cudagraph_trees, "CUDAWarmupNode", _WarmUp)
    patches.set(cudagraph_trees, "CUDAGraphNode", _Graph)
    patches.set(cudagraph_trees.CUDAGraphTreeManager, "dealloc_current_path_weakrefs", end_step)
    patches.set(cudagraph_trees.CUDAGraphTreeManager, "apply_checkpoint_execution_state_in_allocator", nothing)
