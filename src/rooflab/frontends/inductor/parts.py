"""All that changes in the compiler for a stand-in GPU. Importing this loads Inductor, which takes seconds."""

import contextlib
import gc
from collections.abc import Callable

from rooflab.frontends.inductor import device, frames, graph_trees, lowering, native, state, templates, wrapper
from rooflab.frontends.inductor.fallbacks import Fallbacks
from rooflab.frontends.inductor.kernels import InductorKernels
from rooflab.frontends.inductor.patches import Patches
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.tensors import GpuTensors

# The compiler makes millions of objects, and at Python's own thresholds the collector takes a sixth of its time.
_RARE_COLLECTIONS = 50_000, 20, 20
start_afresh = state.start_afresh


def prepare() -> None:
    """What needs torch as it really is."""
    frames.load_tables()
    native.check()


def install(
    patches: Patches,
    stand_in: StandIn,
    tensors: GpuTensors,
    fallbacks: Fallbacks,
    real_torch: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    patches.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(*_RARE_COLLECTIONS)
    state.keep_apart(patches, stand_in.gpu.id, real_torch)
    device.install(patches)
    lowering.install(patches, frames.FrameCompiler(patches, tensors, fallbacks), tensors, fallbacks)
    wrapper.install(patches, tensors)
    graph_trees.install(patches, stand_in, tensors.overwritten)
    templates.install(patches, InductorKernels(patches, stand_in), stand_in, tensors)
