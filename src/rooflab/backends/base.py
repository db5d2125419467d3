"""What the dry and the emulated backend share: running a launch, its entries in the account, the front ends."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

from rooflab.backends.failures import Failures, excused
from rooflab.backends.probe import Probe
from rooflab.checks.rules import Fault
from rooflab.dry.matrix_sums import MatrixSums
from rooflab.emulator.machine import Observer
from rooflab.errors import RooflabError, machine_error
from rooflab.examine import Mode
from rooflab.explain.questions import Questions
from rooflab.frontends.stand_in import ACTIVE, Placeholder, StandIn, Tell, Tuning
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.driver import launching_on, too_large
from rooflab.frontends.triton.examining import Examiner
from rooflab.hardware import AMD_TARGETS, Gpu, find_architecture
from rooflab.hardware.target import require_triton
from rooflab.isa.places import display_path
from rooflab.launch import Launch
from rooflab.user_code import calling_line
from rooflab.verdict import Entry

if TYPE_CHECKING:
    from rooflab.frontends.hip.runtime import Witness
    from rooflab.frontends.torch.tensors import GpuTensors


@dataclass(frozen=True)
class Settings:
    """Which backend runs the code, and how. A dry run passes over all but `kernels`, if there are any.

    Unless it is `limited`, an emulated launch may take any time. `strict`, `ignored` and `baseline` are the options
    that change a verdict. They are here because pytest's tests get their verdicts in the process that runs them.
    A dry run that `advises` says how to speed up a slow launch. One that `takes_census` tells each call's Census.
    """

    emulate: bool = False
    all_configs: bool = True
    limited: bool = True
    kernels: frozenset[str] = frozenset()
    probe: Probe | None = None
    advises: bool = False
    takes_census: bool = False
    questions: Questions = field(default_factory=Questions)
    matrix_sums: MatrixSums = "auto"
    strict: bool = False
    ignored: frozenset[str] = frozenset()
    baseline: str | None = None

    @property
    def mode(self) -> Mode:
        return Mode(not self.emulate, self.limited, matrix_sums=self.matrix_sums, takes_census=self.takes_census)


class MissingTarget(RooflabError):
    """This Triton cannot compile for the target at all."""


def is_emulated(gpu: Gpu) -> bool:
    """Whether the emulator knows this GPU's instruction set: that of one of the AMD targets, or of a sibling."""
    return gpu.architecture.family in {find_architecture(target).family for target in AMD_TARGETS}


class Backend(StandIn):
    """What becomes of the launches for a GPU that is not here. `tell` gets the record of each, and the entries."""

    tensors: "GpuTensors"
    timing: Tuning | None = None  # the search whose timing run is under way

    def __init__(self, gpu: Gpu, tell: Tell, settings: Settings) -> None:
        from rooflab.frontends.torch.addresses import TensorMemory

        super().__init__(gpu, tell)
        self.settings, self.memory = settings, TensorMemory(dry=not settings.emulate)
        self.examiner = Examiner(gpu, gpu.id)
        self.failures = Failures(self, self.keep, lambda: self.tensors.computed, settings.emulate)
        self._placeholders: set[Placeholder] = set()

    def keep(self, launch: Launch) -> None:
        if self.expects_failure and (rules := sorted({each.rule for each in launch.errors})):
            self.tell(
                Entry("launch", "named", f"{launch.kernel} has {', '.join(rules)} in a test that is marked xfail")
            )
            launch = excused(launch, "note")
        self.tell(launch)

    def starting(self, call: Call) -> Entry:
        """The entry that stands for a launch until it has a record."""
        self.tensors.check_not_forked()
        what = f"{call.name} ({display_path(call.place.file)}:{call.place.line}) was still running"
        self.tell(entry := Entry("launch", "unchecked", what))
        return entry

    def refusal(self, call: Call, binary: Any, launch: Launch, of_arguments: Exception | None) -> Any:
        """What a card raises for this launch, if anything, and `launch` with a finding that says so."""
        if error := too_large(binary.metadata, self.target):
            return error, launch
        if finding := next((each for each in launch.findings if each.rule == "grid-too-large"), None):
            return RuntimeError(f"{call.name}: {finding.rule}: {finding.message}"), launch
        if error := call.refusal or of_arguments:
            fix = (
                "give the grid whole numbers from 0" if call.refusal else "make that tensor with `device=`, or move it"
            )
            message = f"{type(error).__name__}: {error}"
            return error, launch.with_fault(
                Fault("launch-refused", calling_line(), message, "the kernel does not run", fix)
            )
        return None, launch

    def execute(
        self,
        call: Call,
        binary: Any,
        launch: Launch,
        progress: Callable[[int, int], None] | None = None,
        observers: Sequence[Observer] = (),
    ) -> Launch:
        """The record of running a `launch` that has only been read. If the emulator itself fails, it is unchecked."""
        from rooflab.frontends.torch.sides import unseen

        probe = self.settings.probe
        before, after = probe.hooks(launch) if probe else ({}, {})
        watching: dict[str, Any] = {"before": before, "after": after, "progress": progress, "observers": observers}
        mode = replace(self.settings.mode, seed=self.launches, **watching)
        try:
            with unseen():
                return replace(self.examiner.run(call, binary, self.memory, mode), calls=launch.calls)
        except Exception as error:
            if fault := machine_error(error):
                self.give_up(fault)
            message, fix = f"rooflab failed on this kernel: {type(error).__name__}: {error}", "report it to rooflab"
            return launch.with_fault(Fault("unsupported-instruction", None, message, "the launch is not checked", fix))

    def not_compiled(self, call: Call, error: Exception, log: IO[bytes]) -> Launch | RooflabError:
        """`call` as a `compile-error`, unless the cause is not the kernel's. `log` has what the compiler printed."""
        log.seek(0)
        printed = log.read().decode(errors="replace")
        triton = require_triton()
        if re.search(r"unsupported target|is not a recognized processor", f"{error} {printed}", re.IGNORECASE):
            return MissingTarget(
                f"Triton {triton.__version__} cannot compile for {self.gpu.arch}; use one that has this target"
            )
        fault = machine_error(error, folder=f"{triton.knobs.cache.dir} (Triton's cache)")
        return fault or self.examiner.not_compiled(call, error, printed)

    def witness(self) -> "Witness":
        """What sees the launches of the script's C++ kernels."""
        raise NotImplementedError

    def read_placeholder(self) -> None:
        if (event := Placeholder(calling_line())) not in self._placeholders:
            self._placeholders.add(event)
            self.tell(event)

    def settle(self, error: BaseException | None = None, results: object = None, arguments: object = None) -> None:
        self.failures.settle(error)
        self.tensors.overwritten.returned(results)

    def _start_runtime(self) -> None:
        if not self.tensors.has_gpu():
            what = "a thread that was started before the call asked for the GPU"
            self.refuse("thread", what, "start the thread, or its pool, inside the function")

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Within, torch and Triton see the GPU, in this thread and in those that it starts."""
        from rooflab.frontends.inductor.install import compiling_for
        from rooflab.frontends.threads import in_every_thread
        from rooflab.frontends.torch.cuda import absent_cuda
        from rooflab.frontends.torch.extensions import Hosting, running_extensions
        from rooflab.frontends.unraised import noticing_unittest

        hosting = Hosting(self.memory, self.tensors, self.settings.mode, self.keep, self.witness)
        ACTIVE.append(self)
        try:
            with (
                launching_on(self),
                compiling_for(self, self.tensors),
                absent_cuda(
                    self.gpu, self.streams, self.tensors.overwritten, self.read_placeholder, self._start_runtime
                ),
                running_extensions(self, hosting),
                self.tensors.installed(),
                in_every_thread(self, self.tensors.modes),
                noticing_unittest(self),
            ):
                yield
        except Exception as error:
            self.settle(error)
            raise
        else:
            self.settle()
        finally:
            ACTIVE.remove(self)
        if self.fault:
            raise self.fault
