"""The emulated backend: compile each launch, and execute all of its machine code on the CPU."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rooflab.backends.account import unfinished
from rooflab.backends.base import Backend, Settings, is_emulated
from rooflab.backends.children import with_children
from rooflab.backends.events import launches_to
from rooflab.checks.footprint import Footprint
from rooflab.emulator.machine import Observer
from rooflab.explain.recording import Recorder
from rooflab.frontends.stand_in import NotEmulated, Progress, Tell, Tuning, Withdrawn
from rooflab.frontends.triton.call import Call, compiler_output
from rooflab.frontends.triton.compiling import is_cached
from rooflab.frontends.triton.driver import too_large
from rooflab.hardware import AMD_TARGETS, Gpu, example_gpu
from rooflab.launch import Launch
from rooflab.process import Copies

if TYPE_CHECKING:
    from rooflab.backends.configurations import ComparedTuning
    from rooflab.frontends.hip.runtime import Witness
    from rooflab.frontends.torch.values import RealTensors


def check_emulated(gpu: Gpu) -> None:
    if not is_emulated(gpu):
        targets = ", ".join(AMD_TARGETS)
        raise NotEmulated(f"{gpu.arch} is not emulated: choose one of {targets}, or use `rooflab inspect`")


class Emulation(Backend):
    """A launch raises what it would on the card."""

    tensors: "RealTensors"

    def __init__(self, gpu: Gpu, tell: Tell, settings: Settings) -> None:
        from rooflab.backends.disputes import Disputes
        from rooflab.backends.stream_races import StreamRaces
        from rooflab.backends.unwritten import Unwritten
        from rooflab.explain.scripts import ScriptInquiry
        from rooflab.frontends.torch.values import RealTensors

        check_emulated(gpu)
        super().__init__(gpu, tell, settings)
        self.disputes, self._stream_races = Disputes(self), StreamRaces(self.memory, self.keep)
        self.streams = self._stream_races.streams
        self.unwritten = Unwritten(self, self.disputes)
        self.inquiry = ScriptInquiry(settings.questions, gpu.id, self.memory, self.unwritten)
        self.tensors = RealTensors(self, self.memory.address, self.inquiry.tensors)
        self.timing: ComparedTuning | None = None
        self._compiles_ahead = False

    def witness(self) -> "Witness":
        from rooflab.explain.programs import ProgramHistories

        return ProgramHistories(self.inquiry, self.unwritten.launched)

    def tuning(self, arguments: dict[str, Any], compilations: Sequence[Callable[[], object]], again: bool) -> Tuning:
        from rooflab.backends.configurations import ComparedTuning
        from rooflab.frontends.torch.graphs import capturing, refuse_in_capture

        if capturing() and again:  # A card would just launch the winner, but here the others are compared with it.
            what = "an autotuned kernel first met these sizes in a CUDA graph's capture, where nothing runs"
            self.refuse("configuration", what, "call it once with those sizes before the capture")
        if not again:
            refuse_in_capture("an autotuner")
        tuning = ComparedTuning(self, self.disputes, self.run, arguments, again)
        if self.settings.all_configs:
            with self.disputes.suspended():
                self._compile_all(compilations)
        return tuning

    def _compile_all(self, compilations: Sequence[Callable[[], object]]) -> None:
        """Fill Triton's cache on every core. One that fails does so again at its launch, where it is reported."""
        self._compiles_ahead = True
        try:
            if len(missing := [each for each in compilations if not is_cached(each)]) > 1:
                self.tell(Progress(f"{self.gpu.id}: compiling {len(missing)} configurations"))
                with Copies() as copies:
                    for each in missing:
                        copies.submit(each, lambda _: None)
        finally:
            self._compiles_ahead = False

    def _compile(self, call: Call) -> Any:
        with tempfile.TemporaryFile() as log:
            try:
                with compiler_output(log):
                    return call.compile()
            except Exception as error:
                if isinstance(failure := self.not_compiled(call, error, log), Exception):
                    self.give_up(failure)
                self.failures.add(call, failure, error)
                raise

    def launch(self, call: Call) -> Any:
        from rooflab.frontends.torch.graphs import capturing

        if self._compiles_ahead:
            with contextlib.suppress(Exception), tempfile.TemporaryFile() as log, compiler_output(log):
                return call.compile()
            return None
        if call.grid is None:
            return self._compile(call)
        if capture := capturing():
            binary = self._compile(call)
            if not (too_large(binary.metadata, self.target) or call.refusal or self.tensors.refusal(call)):
                self.tensors.recordings.launch(capture, call, binary)
                return binary
        return self.run(call)[0]

    def run(self, call: Call, calls: int = 1) -> tuple[Any, Launch]:
        """The launch's CompiledKernel and its record, which counts for this many `calls`."""
        from rooflab.backends.assertions import with_assertions

        self.launches += 1
        done, entry = f"{self.gpu.id}: launch {self.launches}", self.starting(call)

        def show(programs: int, total: int) -> None:
            self.tell(Progress(f"{done}; emulating {call.name}, {programs:,} of {total:,} programs done"))

        try:
            self.tell(Progress(f"{done}; compiling {call.name}"))
            binary = self._compile(call)
            launch = replace(self.examiner.read(call, binary), calls=calls)
            error, launch = self.refusal(call, binary, launch, self.tensors.refusal(call))
            if error:
                self.failures.add(call, launch, error)
                raise error
            self.failures.launched(call)
            show(0, math.prod(call.grid or ()))
            footprint = Footprint() if self.streams.are_several and not call.is_timing_run else None
            is_compared = self.timing and call.is_timing_run
            recorder = None if is_compared else Recorder(self.launches)
            observers: list[Observer] = [each for each in (footprint, recorder) if each]
            execute = functools.partial(self.execute, call, binary, launch, show, observers)
            if self.timing and is_compared:
                record = self.timing.run(call, binary, launch, execute)
            else:
                asserted = functools.partial(with_assertions, self, call, execute)
                record = self.disputes.launch(call, binary, launch, asserted)
            if record and recorder:
                recording = self.inquiry.called(call, binary, recorder, record)
                if self.settings.probe and recording:
                    self.settings.probe.count_trips(recording)
            if record:
                self._end(call, record)
                self._stream_races.queue(call, binary, record, footprint)
        except Exception:
            self.tell(Withdrawn(entry.key))
            raise
        self.tell(Withdrawn(entry.key))
        return binary, record or launch

    def _end(self, call: Call, launch: Launch) -> None:
        """Keep the record, and raise if the launch did not reach its end."""
        self.unwritten.launched(launch)
        fatal = next((each for each in launch.errors if each.rule in ("deadlock", "device-assert")), None)
        error = fatal and RuntimeError(f"{call.name}: {fatal.rule}: {fatal.message}")
        only_asserts = all(each.rule == "device-assert" for each in launch.errors)
        if error and only_asserts and self.statements.expect_an_exception():
            self.failures.add(call, launch, error)
        else:
            self.keep(launch)
        if error:
            raise error
        if entry := unfinished(launch):
            raise NotEmulated.of(entry)

    def settle(self, error: BaseException | None = None, results: object = None, arguments: object = None) -> None:
        with self.lock:
            super().settle(error, results)
            self.disputes.settle(results, arguments)
            self.unwritten.settle(results, arguments)
            for event in self.inquiry.ended(None if self.expects_failure else error):
                self.tell(event)


@contextlib.contextmanager
def emulated(
    gpu: str | Gpu, keep: Callable[[Launch], None], all_configs: bool = True, tell: Tell | None = None
) -> Iterator[Emulation]:
    """Within, torch and Triton see `gpu`. `keep` gets each launch once it has run, and `tell` every other event.

    Tensors on that GPU are CPU tensors underneath. Those that were made beforehand count as on it.
    """
    backend = Emulation(example_gpu(gpu), launches_to(keep, tell), Settings(emulate=True, all_configs=all_configs))
    with with_children(backend):
        yield backend
