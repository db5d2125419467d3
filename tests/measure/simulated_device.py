"""A GPU simulated at the level of `torch.cuda`, so that the real timer can run in a real child process.

Tensors are on the CPU. Each operator advances the device's clock by OPERATOR_US, or is recorded if a graph is being
captured.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rooflab.hardware.target import Target, launching_for
from rooflab.measure.runner import Runner

OPERATOR_US = 5.0


class Device(TorchDispatchMode):
    clock_us, capturing, sync_mode = 0.0, None, "default"

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        (self.capturing or self).clock_us += OPERATOR_US
        return func(*args, **(kwargs or {}))


DEVICE = Device()


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.at_us = DEVICE.clock_us

    def elapsed_time(self, end):
        return (end.at_us - self.at_us) / 1e3


class Graph:
    clock_us = 0.0

    def capture_begin(self):
        DEVICE.capturing = self

    def capture_end(self):
        DEVICE.capturing = None

    def replay(self):
        DEVICE.clock_us += self.clock_us


def run(job, device):
    """A child's job: what `job` yields with `device` simulated."""
    zeros, runner = torch.zeros, Runner(torch.device("cpu"), emulated=True)
    with (
        mock.patch.multiple(
            torch.cuda, Event=Event, CUDAGraph=Graph, Stream=lambda _: None, stream=lambda _: DEVICE,
            is_available=lambda: True, current_device=lambda: 0, synchronize=lambda: None,
            utilization=lambda _: 0, mem_get_info=lambda: (2**36, 2**36), get_device_properties=lambda _: None,
            get_sync_debug_mode=lambda: DEVICE.sync_mode,
            set_sync_debug_mode=lambda mode: setattr(DEVICE, "sync_mode", mode),
        ),
        mock.patch("torch.zeros", lambda *size, device=None, **options: zeros(*size, **options)),
        mock.patch("rooflab.measure.timing.usable_device", lambda _: device),
        mock.patch("rooflab.measure.runner._real", lambda _: contextlib.nullcontext(runner)),
        mock.patch("rooflab.measure.benchmark.TorchCompiled", lambda function: function),
        launching_for(Target.of(device.gpu)),
    ):  # fmt: skip
        yield from job()
