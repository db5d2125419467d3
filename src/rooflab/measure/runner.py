"""Where a kernel runs: on a Device that is here, or on the emulator of a Gpu that is not."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from rooflab.backends import emulated
from rooflab.backends.account import failure, launch_entries
from rooflab.backends.emulation import Emulation, check_emulated
from rooflab.backends.events import Run
from rooflab.errors import RooflabError
from rooflab.frontends.stand_in import Event, Progress, Withdrawn
from rooflab.frontends.torch.values import RealTensors
from rooflab.hardware import Device, Gpu, example_gpu, usable_device
from rooflab.launch import Launch
from rooflab.measure.amounts import code_run
from rooflab.process import send
from rooflab.verdict import Entry

Card = Device | Gpu
DEFAULT_GPU = "mi300x"
MOST_EMULATED_ELEMENTS = 2**24
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")


class Launching(NamedTuple):
    """Tells the parent process whether a launch or its reference is running, which may be slow and yet not hang."""

    now: bool


def require_device(command: str, index: int | None) -> Device:
    if (device := usable_device(index)) is None:
        raise RooflabError(f"{command} needs a GPU, and torch sees none; `verify`, `tune` and `trial` take --gpu ID")
    return device


def choose_card(gpu: str | Gpu | None, index: int | None) -> Card:
    """The device here if it is `gpu`, or if none is named; else the Gpu to emulate."""
    if gpu is None:
        return usable_device(index) or example_gpu(DEFAULT_GPU)
    wanted = example_gpu(gpu)
    try:
        device = usable_device(index)
    except RooflabError:  # A card that torch cannot use is as good as absent.
        if index is not None:
            raise
        device = None
    if device and (wanted.id in (device.gpu and device.gpu.id, *device.candidates) or gpu == device.arch):
        return device
    if index is not None:
        raise RooflabError(f"device {index} is not a {wanted.name}; leave out --device or --gpu")
    check_emulated(wanted)
    return wanted


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
    )


@dataclass(frozen=True)
class Runner:
    """`where` is the device for tensors. `backend` is the emulator's, and `events` what it has lately said.

    `kernels` has, by name and file, the configurations of each kernel that were emulated before the last account.
    `code` names what ran of them, and `sizes` has the labels of the sizes that passed.
    """

    where: torch.device
    emulated: bool = False
    backend: Emulation | None = None
    events: list[Event] = field(default_factory=list)
    kernels: dict[tuple[str, str], list[dict[str, Any]]] = field(default_factory=dict)
    code: set[str] = field(default_factory=set)
    sizes: set[str] = field(default_factory=set)

    def account(self, error: BaseException | None = None) -> list[Entry]:
        """The emulator's entries since this was last called. `error` is what ended that work, if anything did."""
        if self.backend is None:
            return []
        self.backend.settle(error)
        run = Run(self.backend.gpu)
        for event in self.events:
            run.add(event)
        self.events.clear()
        for launch in (each for each in run.launches if each.counters):
            self.kernels.setdefault((launch.kernel, launch.file), []).append(launch.config)
        self.code.update(code_run(run.launches))
        entries = [entry for launch in run.launches for entry in launch_entries(launch)]
        errors = (each for launch in run.launches for each in launch.errors if each.rule != "unsupported-instruction")
        return [*map(failure, errors), *entries, *run.entries]

    def launches(self) -> list[Launch]:
        """Those that were emulated since the last account."""
        return [event for event in self.events if isinstance(event, Launch)]

    @property
    def limits_sizes(self) -> bool:
        return bool(self.backend and cast(RealTensors, self.backend.tensors).most_elements)

    @contextlib.contextmanager
    def comparing(self) -> Iterator[None]:
        """Within, a reference runs. On a CPU it may be slow, and like a slow emulation that is no hang."""
        if self.backend:
            send(Launching(True))
        try:
            yield
        finally:
            if self.backend:
                send(Launching(False))

    @property
    def guards(self) -> bool:
        """Whether new tensors get guard bytes. They would hide an overrun from the emulator's sanitizer."""
        return not self.emulated

    def is_usable(self) -> bool:
        """An illegal access ends the process's use of a real GPU."""
        try:
            if self.where.type == "cuda" and not self.emulated:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True


@contextlib.contextmanager
def _real(device: Device) -> Iterator[Runner]:
    with torch.cuda.device(device.index):
        yield Runner(torch.device("cuda", device.index))


@contextlib.contextmanager
def _emulating(gpu: Gpu, any_size: bool = False) -> Iterator[Runner]:
    events: list[Event] = []

    def tell(event: Event) -> None:
        if isinstance(event, Progress | Withdrawn):
            send(Launching(isinstance(event, Progress)))
        events.append(event)

    with emulated(gpu, tell, tell=tell) as backend:
        cast(RealTensors, backend.tensors).most_elements = None if any_size else MOST_EMULATED_ELEMENTS
        yield Runner(torch.device("cuda", 0), True, backend, events)


@contextlib.contextmanager
def running_on(card: Card, any_size: bool = False) -> Iterator[Runner]:
    """Within, launches go to `card`, and no gradients are kept. `any_size` lifts the limit on emulated tensors."""
    with _real(card) if isinstance(card, Device) else _emulating(card, any_size) as runner, torch.no_grad():
        yield runner
