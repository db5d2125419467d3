"""The emulated backend: compile each launch, and execute all of its machine code on the CPU."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rooflab.backends.driver import Backend, Keep, Tell, check_limits, ignore, is_emulated, launching_on
from rooflab.backends.dry_run import DryRun
from rooflab.backends.probe import Probe
from rooflab.errors import RooflabError
from rooflab.frontends.triton.call import Call, compiler_output
from rooflab.hardware import AMD_TARGETS, Gpu, example_gpu
from rooflab.isa.launch import Launch
from rooflab.user_code import calling_line

MAX_INSTRUCTIONS = 2e9  # Of all the waves of one launch: some tens of minutes.
# After these the card would not have finished the launch either.
_FATAL = ("grid-too-large", "deadlock", "device-assert")


class NotEmulated(RooflabError):
    """Work that the emulator cannot do. It says nothing about the kernel, and makes a verdict incomplete."""


def check_emulated(gpu: Gpu) -> None:
    if not is_emulated(gpu):
        targets = ", ".join(AMD_TARGETS)
        raise NotEmulated(f"{gpu.arch} is not emulated: choose one of {targets}, or use `rooflab inspect`")


class Emulation(Backend):
    """A launch raises what it would on the card, after `keep` has got it."""

    def __init__(self, gpu: Gpu, keep: Keep, tell: Tell, all_configs: bool) -> None:
        check_emulated(gpu)
        super().__init__(gpu, keep, tell, dry=False)
        self._all_configs, self._count = all_configs, 0
        self._read: dict[Hashable, Launch] = {}
        self.check_arguments: Callable[[Call], None] = lambda call: None
        self._before_running: Callable[[Call], None] = lambda call: None

    def refuse(self, why: str) -> None:
        self.tell(("not emulated", why))
        raise NotEmulated(why)

    def launch(self, call: Call) -> Any:
        done = f"{self.gpu.id}: launch {self._count + 1}"
        self.tell(("progress", f"{done}; compiling {call.name}"))

        def show(programs: int, total: int) -> None:
            self.tell(("progress", f"{done}; emulating {call.name}, {programs:,} of {total:,} programs done"))

        with tempfile.TemporaryFile() as log:
            try:
                with compiler_output(log):
                    binary = call.compile()
            except Exception as error:
                if isinstance(failure := self.failed(call, error, log), Exception):
                    self.give_up(failure)
                self.keep(replace(failure, autotune=call.autotune))
                raise
        if call.grid is None:
            return binary
        if (key := (binary.hash, call.key)) not in self._read:
            self._read[key] = call.read(binary, self.gpu.id, self.target)
        launch = replace(self._read[key], autotune=call.autotune)
        try:
            check_limits(binary.metadata, self.target)
            self.check_arguments(call)
            self._before_running(call)
            self._check_length(call, binary, launch)
            show(0, math.prod(call.grid))
            launch = self.execute(call, binary, launch, show)
        finally:
            self._count += 1
            self.keep(launch)
        for finding in launch.findings:
            if finding.rule == "unsupported-instruction":
                self.refuse(f"{call.name}: {finding.message}")
            if finding.rule in _FATAL:
                raise RuntimeError(f"{call.name}: {finding.rule}: {finding.message}")
        return binary

    def _check_length(self, call: Call, binary: Any, launch: Launch) -> None:
        """A dry run counts what the launch would take, where that is a small part of the time to run it."""
        if math.prod(call.grid or ()) * binary.metadata.num_warps * len(launch.instructions) > MAX_INSTRUCTIONS / 100:
            counters = DryRun(self.gpu, self.keep).device.run(call, binary, launch).counters
            if counters and (count := sum(counters["instructions"].values())) > MAX_INSTRUCTIONS:
                self.refuse(
                    f"{call.name} would execute {count:.2g} instructions, too many to emulate (the limit is "
                    f"{MAX_INSTRUCTIONS:.0e}); use smaller sizes, or `rooflab inspect`, which samples the launch"
                )

    def autotune(self, attempts: Sequence[Callable[[], Any]]) -> tuple[int, Any]:
        """The first configuration that fits is chosen. With `all_configs` the others are compared with it."""
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources

        from rooflab.frontends.torch.values import Contents

        keep, kept, before = self.keep, list[Launch](), Contents()
        chosen: tuple[int, Any, Launch, Contents] | None = None
        self.keep = kept.append
        if self._all_configs:
            self._before_running = before.add
        try:
            for number, attempt in enumerate(attempts):
                before.restore()
                try:
                    binary = attempt()
                except (OutOfResources, CompileTimeAssertionFailure):
                    if chosen is None and number == len(attempts) - 1:
                        raise
                    del kept[-1:]  # Triton's autotuner skips these too.
                    continue
                if not self._all_configs:
                    return number, binary
                if chosen is None:
                    chosen = number, binary, kept[-1], before.now()
                elif difference := chosen[3].difference():
                    kept[-1] = _disagreeing(kept[-1], chosen[2], difference)
            assert chosen is not None
            chosen[3].restore()
            return chosen[:2]
        finally:
            self.keep, self._before_running = keep, lambda call: None
            for launch in kept:
                keep(launch)


def _disagreeing(launch: Launch, first: Launch, difference: str) -> Launch:
    ours, theirs = (launch.autotune or {})["config"], (first.autotune or {})["config"]
    settings = " ".join(f"{name}={value}" for name, value in theirs.items() if ours.get(name) != value)
    message = f"from the same inputs, this configuration and the one with {settings} disagree: {difference}"
    fix = "make the masks and the grid follow the block sizes, or prune the configurations that the kernel cannot take"
    cost = "the result depends on which configuration the autotuner picks"
    return launch.with_findings([launch.finding("configs-disagree", None, message, cost, fix)])


@contextlib.contextmanager
def emulated(
    gpu: str | Gpu, keep: Keep, all_configs: bool = False, tell: Tell = ignore, probe: Probe | None = None
) -> Iterator[None]:
    """Within, torch and Triton see `gpu`, and `keep` gets each launch once it has run.

    Tensors on that GPU are CPU tensors underneath. Those that were made beforehand count as on it.
    """
    from rooflab.frontends.torch.cuda import absent_cuda
    from rooflab.frontends.torch.values import RealTensors

    backend = Emulation(example_gpu(gpu), keep, tell, all_configs)
    tensors = RealTensors(backend.device.address, backend.refuse)
    backend.check_arguments, backend.device.probe = tensors.check_arguments, probe
    tell_once = functools.cache(lambda place: tell(("placeholder", place)))
    replay = functools.partial(backend.refuse, "a CUDA graph's replay is not emulated; call the function itself")
    with (
        launching_on(backend),
        absent_cuda(backend.gpu, lambda: tell_once(calling_line()), replay),
        tensors.installed(),
    ):
        yield
