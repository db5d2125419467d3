"""Launches that raised. What each means for the verdict depends on what the user's code does next."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from rooflab.errors import causes
from rooflab.frontends.stand_in import StandIn, Withdrawn
from rooflab.frontends.triton.autotuner import is_skipped_by_tuner
from rooflab.frontends.triton.call import Call
from rooflab.isa.places import display_path
from rooflab.launch import Launch
from rooflab.verdict import Entry

_TOO_LARGE = ("lds-overflow", "too-many-threads")


def excused(launch: Launch, severity: str) -> Launch:
    """`launch` with its errors at a lower severity."""
    findings = (replace(each, severity=severity) if each in launch.errors else each for each in launch.findings)
    return replace(launch, findings=tuple(findings))


def _cause(launch: Launch) -> str:
    error = launch.errors[0]
    return f"{error.rule} at {display_path(error.file)}:{error.line}"


def skipped_configuration(launch: Launch) -> Entry:
    settings = " ".join(f"{name}={value}" for name, value in (launch.autotune or {})["config"].items())
    return Entry(
        "configuration", "named", f"the autotuner of {launch.kernel} skips {settings} ({launch.errors[0].rule})"
    )


def _problem(call: Call) -> Hashable:
    """Equal for launches of one kernel on the same sizes, whatever their tiles and options."""
    return call.place, repr(call.arguments)


def _storages(call: Call) -> list[Any]:
    return [tensor.untyped_storage() for _, tensor in call.tensors()]


@dataclass
class _Failure:
    """`computed` is how many of torch's operators had computed something by then."""

    call: Call
    launch: Launch
    error: BaseException
    entry: Entry
    computed: int


class Failures:
    """A failure is unchecked until the kernel is launched after all, or its exception ends the script or the test.

    `keep` takes a launch's record. `computed` says how many of torch's operators have computed something so far.
    """

    def __init__(
        self, backend: StandIn, keep: Callable[[Launch], None], computed: Callable[[], int], emulates: bool
    ) -> None:
        self._keep, self._computed, self._emulates = keep, computed, emulates
        self._backend, self._open, self._launched = backend, list[_Failure](), set[Hashable]()

    def add(self, call: Call, launch: Launch, error: BaseException) -> None:
        backend = self._backend
        if call.is_timing_run and is_skipped_by_tuner(error):
            backend.tell(skipped_configuration(launch))
        elif backend.expects_failure or backend.statements.expect_an_exception():
            backend.tell(Entry("launch", "named", f"{call.name} failed as the code expects ({_cause(launch)})"))
            backend.tell(excused(launch, "note"))
        else:
            what = f"{call.name} did not run ({_cause(launch)}), and the code went on without it"
            remedy = "fix the kernel, or do not launch it on this GPU"
            entry = Entry("launch", "unchecked", what, remedy, launch.errors[0].rule)
            self._open.append(_Failure(call, launch, error, entry, self._computed()))
            backend.tell(entry)

    def launched(self, call: Call) -> None:
        """A launch is a retry if torch has computed nothing since the failure, as a fallback would have."""
        self._launched.add(_problem(call))
        for failure in list(self._open):
            if failure.call.place == call.place and failure.computed == self._computed():
                shared = any(ours is theirs for ours in _storages(call) for theirs in _storages(failure.call))
                if shared or _problem(failure.call) == _problem(call):
                    self._retried(failure)

    def _retried(self, failure: _Failure) -> None:
        what = f"{failure.call.name} failed ({_cause(failure.launch)}), and was launched in another way"
        self._open.remove(failure)
        self._backend.tell(replace(failure.entry, status="named", text=what, remedy=""))
        self._keep(excused(failure.launch, "warning"))

    def settle(self, error: BaseException | None) -> None:
        uncaught = list(causes(error))
        for failure in list(self._open):
            is_uncaught = any(failure.error is each for each in uncaught)
            # A search of the user's own may try the tiles that are too large last.
            if (
                not is_uncaught
                and failure.launch.errors[0].rule in _TOO_LARGE
                and _problem(failure.call) in self._launched
            ):
                self._retried(failure)
            elif is_uncaught or not self._emulates:
                self._backend.tell(Withdrawn(failure.entry.key))
                self._keep(failure.launch)
            else:
                self._keep(excused(failure.launch, "warning"))
        self._open.clear()
