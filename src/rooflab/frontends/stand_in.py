"""What the front ends ask of the GPU that stands in for a real one, and what they tell it."""

import re
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from rooflab.checks.rules import Finding
from rooflab.dry.census import Census
from rooflab.errors import RooflabError, causes
from rooflab.frontends.statements import Statements
from rooflab.frontends.streams import Streams
from rooflab.frontends.triton.call import Call
from rooflab.hardware import Gpu
from rooflab.hardware.target import Target
from rooflab.isa.places import Place
from rooflab.launch import Launch, OperatorCall
from rooflab.user_code import explain
from rooflab.verdict import Entry, Kind

KNOW_THE_VALUE = "take that value from a small integer tensor that no kernel has written, or use `rooflab emulate`"
# What torch says when a call needs the GPU's real runtime, and clang when a build needs a library of ROCm's.
_NEEDS_THE_CARD = re.compile(
    r"Torch not compiled with CUDA|Cannot access accelerator device|not linked with support for cuda"
    r"|Found no NVIDIA driver|No (CUDA|HIP) GPUs are available|instantiate dummy base class|cpu backend doesn't support"
    r"|'torch\._C' has no attribute '_(cuda|host|accelerator)_|rooflab's stand-in for|fatal error: '\S+' file not found"
)


class NotEmulated(RooflabError):
    """Work that the emulator cannot do. It says nothing about the kernel, and makes a verdict incomplete."""

    refusal: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> "NotEmulated":
        error = cls(str(entry))
        error.refusal = entry.text
        return error


class Withdrawn(NamedTuple):
    """The entry with this key is no longer needed: its launch has ended, and has a record of its own."""

    key: tuple[int, int]


class Placeholder(NamedTuple):
    """This line read a value or a time that was made up."""

    place: Place


class Progress(NamedTuple):
    text: str


class FoundIn(NamedTuple):
    """The test with this name has the finding with this key."""

    test: str
    key: Hashable

    @staticmethod
    def key_of(launch: Launch, finding: Finding) -> Hashable:
        given = repr((launch.request.grid, launch.request.config, launch.request.arguments))
        return launch.request.kernel, given, finding.rule, finding.severity, finding.file, finding.line


class JUnitFile(NamedTuple):
    """pytest writes its JUnit report to this path."""

    path: str


Event = Launch | OperatorCall | Entry | Withdrawn | Placeholder | Progress | FoundIn | JUnitFile | Census
Tell = Callable[[Event], None]


class Tuning:
    """One search of an autotuner: a timing run of each configuration, and then the launch of the winner."""

    def time(self, timing_run: Callable[[], object]) -> bool:
        """Make the next configuration's timing run, which includes the tuner's hooks. False if it is left out."""
        timing_run()
        return True

    def times(self) -> list[float] | None:
        """The predicted time of each timing run, or infinity if a card would refuse it. None if there is no model."""
        return None

    def finish(self, winner: Call | None) -> Any:
        """Launch the winner, and give its CompiledKernel. With none, the search leaves the tensors as they were."""
        raise NotImplementedError


class StandIn:
    """Threads take turns under `lock`. While `expects_failure`, a test that is marked as failing is running.

    If it `remembers_winners`, an autotuner searches once for each key, and otherwise at every call.
    """

    remembers_winners = True

    def __init__(self, gpu: Gpu, tell: Tell) -> None:
        self.gpu, self.target, self.tell = gpu, Target.of(gpu), tell
        self.lock, self.statements = threading.RLock(), Statements()
        self.launches, self.expects_failure = 0, False
        self.fault: Exception | None = None
        self.streams = Streams()
        # Gives what child processes have told since it was last called. They tell the whole run by another way.
        self.news_of_children: Callable[[], list[Event]] = list
        # Each undoes a record that spares later calls a check. A test that has met a fault runs those that it added,
        # so that the next test meets the fault too.
        self.forgetters: list[Callable[[], object]] = []
        self._told: dict[Entry, Entry] = {}

    def tell_once(self, entry: Entry) -> None:
        """Each test that meets it hears of it. The account has it once, since it keeps its first key."""
        self.tell(self._told.setdefault(entry, entry))

    def launch(self, call: Call) -> Any:
        """Make the launch, and give its CompiledKernel."""
        raise NotImplementedError

    def tuning(self, arguments: dict[str, Any], compilations: Sequence[Callable[[], object]], again: bool) -> Tuning:
        """A search over configurations that `compilations` compile. It is made `again` for a key that has a winner."""
        raise NotImplementedError

    def settle(self, error: BaseException | None = None, results: object = None, arguments: object = None) -> None:
        """A script, test or function has ended, with `error` if it raised. Close the entries that waited for that."""

    def refuse(self, kind: Kind, what: str, remedy: str) -> NoReturn:
        """Stop work that cannot be checked. The entry stands even if the code catches the exception."""
        self.tell(entry := Entry(kind, "unchecked", what, remedy))
        raise NotEmulated.of(entry)

    def give_up(self, fault: Exception) -> NoReturn:
        """Raise what is no fault of the user's code. It is raised again at the end, in case that code catches it."""
        self.fault = self.fault or fault
        raise fault


ACTIVE: list[StandIn] = []
"""The last is the one in use, if there is any."""


def is_rooflabs_fault(error: BaseException | None) -> bool:
    """Whether the stand-in itself tripped: in examining a kernel, or with a kind that it never raises on purpose."""
    if not isinstance(error, Exception) or isinstance(error, RooflabError):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_slip = isinstance(error, AttributeError | KeyError | NameError)
    return "rooflab.examine" in modules or (is_slip and any(name.startswith("rooflab.") for name in modules[-1:]))


def ending(kind: Kind, error: BaseException, name: str = "") -> Entry:
    """The entry of a script, thread or test that raised. It has failed only if a check of its own did."""
    is_own_check = isinstance(error, AssertionError | SystemExit) or kind == "test"
    # A baseline compares causes, so they hold none of the addresses and values that pytest adds to an assertion.
    cause = re.sub(r" \+ where .*| at 0x[0-9a-f]+", "", explain(error)).replace("; ", ", ")
    is_a_gap = isinstance(error, NotEmulated) or any(_NEEDS_THE_CARD.search(str(each)) for each in causes(error))
    is_a_gap |= is_rooflabs_fault(error)
    status: Any = "failed" if is_own_check and not is_a_gap else "unchecked"
    refusal = next((each.refusal for each in causes(error) if isinstance(each, NotEmulated)), None)
    is_exit_status = isinstance(error, SystemExit) and isinstance(error.code, int)
    return Entry(kind, status, f"{name}: {cause}" if name else cause, is_exit_status=is_exit_status, refusal=refusal)
