"""The backend of the GPU that is present: launches really run, and are only watched."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.examining import Examiner
from rooflab.hardware import usable_device
from rooflab.hardware.target import current_target, require_triton, standing_in
from rooflab.launch import DistinctLaunches, Launch


@contextlib.contextmanager
def watch_launches(listener: Callable[[Call], None]) -> Iterator[None]:
    """Tell `listener` of each launch, after it is made."""
    jitted = require_triton().JITFunction
    launch = jitted.run

    @functools.wraps(launch)
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        binary = launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if binary is not None and not warmup:
            try:
                listener(Call.of(kernel, args, kwargs, grid, lambda: binary))
            except Exception as error:  # Timing must work even where reading does not.
                warnings.warn(f"cannot read machine code with this Triton version: {error}", stacklevel=1)
        return binary

    with mock.patch.object(jitted, "run", run):
        yield


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """A list that gathers the distinct launches made within, which really run, on torch's current GPU."""
    import torch

    target = current_target()
    device = None if standing_in() or target.arch == "interpreter" else usable_device(torch.cuda.current_device())
    launches, examiner = DistinctLaunches(), Examiner(target, device.label if device else target.arch)

    def listen(call: Call) -> None:
        launches.add(examiner.read(call, call.compile()))

    with watch_launches(listen):
        yield launches
