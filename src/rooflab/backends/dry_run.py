"""The dry backend: compile each launch, and run its workgroups without their large tensors, to check and predict."""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

from rooflab.backends.advice import Variants, advised
from rooflab.backends.base import Backend, MissingTarget, Settings, is_emulated
from rooflab.backends.children import with_children
from rooflab.backends.events import launches_to
from rooflab.backends.failures import excused, skipped_configuration
from rooflab.checks.findings import Unchecked
from rooflab.frontends.stand_in import KNOW_THE_VALUE, Progress, Tell, Tuning, Withdrawn
from rooflab.frontends.triton.autotuner import is_skipped_by_tuner
from rooflab.frontends.triton.call import Call, compiler_output
from rooflab.frontends.triton.driver import launching_on
from rooflab.frontends.triton.outputs import Outputs
from rooflab.hardware import Gpu, example_gpu
from rooflab.isa.places import Place, display_path
from rooflab.launch import DistinctLaunches, Launch
from rooflab.predict.prediction import Prediction
from rooflab.process import Copies, Died
from rooflab.user_code import calling_line
from rooflab.verdict import Entry

# The errors that a wrong size or count can cause.
_OF_SIZES = ("out-of-bounds", "offset-overflow", "race", "deadlock", "device-assert")
_UNKNOWN_US = 1e8  # Longer than any predicted time.


class _Binary:
    """A launch's CompiledKernel, which this process compiles only if the caller looks at it."""

    def __init__(self, call: Call) -> None:
        self._compile = call.compile

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compile(), name)

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        return self._compile()[grid]


class _Examined(NamedTuple):
    """`written` names the tensors that the kernel may write.

    `raises` is whether a card would refuse the launch, and `is_skipped` whether an autotuner would then pass over it.
    """

    launch: Launch | None
    written: frozenset[str] = frozenset()
    raises: bool = False
    is_skipped: bool = False
    has_crashed: bool = False


@dataclass
class _Examination:
    """One distinct launch. It has a `result` once that has come back. `allocations` are those of its first call."""

    name: str
    allocations: Sequence[int]
    result: _Examined | None = None


def _storages(call: Call) -> list[Any]:
    from rooflab.frontends.torch.sides import storage_of, unseen

    with unseen():
        return [storage for _, tensor in call.tensors() if (storage := storage_of(tensor)) is not None]


class _DryTuning(Tuning):
    """The configurations are examined side by side, and their records wait until all are known."""

    def __init__(self, backend: "DryRun") -> None:
        self._backend, self.timed = backend, list[tuple[Call, _Examination]]()

    def time(self, timing_run: Callable[[], object]) -> bool:
        self._backend.timing = self
        try:
            with self._backend.tensors.outside_the_step():  # An autotuner's hooks use torch's operators.
                timing_run()
        finally:
            self._backend.timing = None
        return True

    def times(self) -> list[float]:
        results = [self._backend.wait_for(examination) for _, examination in self.timed]
        return [
            math.inf if each.raises else (each.launch and each.launch.predicted_us) or _UNKNOWN_US for each in results
        ]

    def _keep(self) -> None:
        results = [each.result for _, each in self.timed if each.result and each.result.launch]
        any_fits = not all(each.is_skipped for each in results)
        for result in results:
            launch = result.launch
            assert launch
            if result.is_skipped and any_fits:
                self._backend.tell(skipped_configuration(launch))
                launch = excused(launch, "note")
            self._backend.keep(launch)

    def finish(self, winner: Call | None) -> Any:
        self._backend.when_done(self._keep)
        if winner and self.timed:
            self._backend.tell_census(winner)
        for call, examination in self.timed:
            self._backend.forget_written(call, examination)
        if winner and not self.timed:  # None fits, which the winner's launch now says.
            return self._backend.launch(winner)
        return winner and _Binary(winner)


class DryRun(Backend):
    """With `copies`, launches are examined on every core while the caller goes on, and are kept in order later."""

    remembers_winners = False

    def __init__(self, gpu: Gpu, tell: Tell, settings: Settings, copies: Copies | None = None) -> None:
        from rooflab.frontends.torch.placeholders import HollowTensors

        super().__init__(gpu, tell, settings)
        self.tensors = hollow = HollowTensors(self, self.memory.address, self._guess)
        self.known = hollow.known
        self.timing: _DryTuning | None = None
        self._copies, self._process = copies, os.getpid()
        self._examinations: dict[Hashable, _Examination] = {}
        self._under_way: list[_Examination] = []
        self._guessed: Place | None = None  # The first line whose placeholder may have decided a size.

    def _guess(self, decides: bool) -> None:
        self._guessed = self._guessed or (calling_line() if decides else None)
        self.read_placeholder()

    def read_placeholder(self) -> None:
        super().read_placeholder()
        with self.lock:
            if copies := self._own_copies():
                copies.collect()  # A script that waits for a value that never comes still has its launches reported.

    def _own_copies(self) -> Copies | None:
        if self._process != os.getpid():  # The user's code has forked, and what was under way is the parent's.
            self._copies, self._process, self._examinations, self._under_way = None, os.getpid(), {}, []
        return self._copies

    def _submit(self, work: Callable[[], Any] | None, then: Callable[[Any], None]) -> None:
        if copies := self._own_copies():
            copies.submit(work, then)
        else:
            then(work and work())

    def when_done(self, then: Callable[[], None]) -> None:
        """Call `then` after all the launches so far have been examined."""
        self._submit(None, lambda _: then())

    def wait_for(self, examination: _Examination) -> _Examined:
        with self.lock:
            while examination.result is None and (copies := self._own_copies()):
                copies.collect(None)
        return examination.result or _Examined(None)

    def tuning(self, arguments: dict[str, Any], compilations: Sequence[Callable[[], object]], again: bool) -> Tuning:
        return _DryTuning(self)

    def launch(self, call: Call) -> Any:
        self.launches += call.grid is not None
        examination = self._examination(call)
        # Code that handles an exception must get it, so it waits for the compiler.
        must_raise = self.statements.expect_an_exception if call.is_timing_run else self.statements.handle_an_exception
        if (call.refusal or self.tensors.refusal(call) or must_raise()) and self.wait_for(examination).raises:
            self._raise(call, examination)
        self.failures.launched(call)
        if self.timing and call.is_timing_run:
            self.timing.timed.append((call, examination))
        else:
            is_expected = self.expects_failure
            self.when_done(lambda: self._keep(examination, is_expected))
            self.tell_census(call)
            self.forget_written(call, examination)
        return None if examination.result and examination.result.raises and call.grid else _Binary(call)

    def _keep(self, examination: _Examination, is_expected: bool) -> None:
        if examination.result and (launch := examination.result.launch):
            now, self.expects_failure = self.expects_failure, is_expected
            self.keep(launch)
            self.expects_failure = now

    def tell_census(self, call: Call) -> None:
        """Calls that differ only in their allocations share an examination, so each gets its own numbers."""
        if not self.settings.takes_census:
            return
        examination = self._examination(call)
        numbers = dict(zip(examination.allocations, self._allocations(call), strict=True))

        def tell() -> None:
            if examination.result and (launch := examination.result.launch) and launch.census:
                self.tell(launch.census.renumbered(numbers))

        self.when_done(tell)

    def _allocations(self, call: Call) -> list[int]:
        return [self.memory.allocation(each).number for each in _storages(call) if self.settings.takes_census]

    def _raise(self, call: Call, examination: _Examination) -> None:
        """What the card would, which did not come back from the copy that examined the launch."""
        assert examination.result and examination.result.launch
        launch = examination.result.launch
        error: Any = RuntimeError(launch.error)
        if not examination.result.has_crashed:
            try:
                with tempfile.TemporaryFile() as log, compiler_output(log):
                    error = self.refusal(call, call.compile(), launch, self.tensors.refusal(call))[0]
            except Exception as raised:
                error = raised
        self.failures.add(call, launch, error)
        raise error

    def witness(self) -> Any:
        from rooflab.frontends.torch.unknown_values import Forgetting

        return Forgetting(self.memory, self.known)

    def forget_written(self, call: Call, examination: _Examination) -> None:
        from rooflab.frontends.torch.known import is_integer
        from rooflab.frontends.torch.sides import unseen

        with unseen():
            for name, tensor in call.tensors() if call.grid else ():
                if is_integer(tensor):
                    self.known.forget_if(tensor, lambda name=name: name in self.wait_for(examination).written)  # type: ignore[misc]
                elif tensor.is_meta:
                    self.known.forget(tensor)

    def _examination(self, call: Call) -> _Examination:
        from rooflab.frontends.torch.sides import unseen

        with unseen():
            known = {name: found for name, tensor in call.tensors() if (found := self.known.for_kernel(tensor))}
        refused, guessed = self.tensors.refusal(call), self._guessed if call.grid else None
        digests = tuple((name, digest) for name, (_, digest) in known.items())
        storages = _storages(call)
        shared = tuple(map(storages.index, storages))  # A kernel that is right may race when it works in place.
        key = call.key, call.autotune is None, shared, digests, str(refused or call.refusal), guessed
        self._own_copies()
        if key in self._examinations:
            return self._examinations[key]
        examination = self._examinations[key] = _Examination(call.name, self._allocations(call))
        if self.settings.kernels and call.name not in self.settings.kernels:
            self.tell(Entry("kernel left out", "named", call.name))
            if not known:  # Otherwise it is compiled, to learn which of them it writes.
                examination.result = _Examined(None)
                return examination
        self._under_way.append(examination)
        self._show_progress()
        log, data = tempfile.TemporaryFile(), {name: values for name, (values, _) in known.items()}  # noqa: SIM115
        done = functools.partial(self._done, call, examination, log, self.starting(call), guessed)
        self._submit(functools.partial(self._examine, call, log, data, refused), done)
        return examination

    def _examine(self, call: Call, log: IO[bytes], data: dict[str, Any], refused: Exception | None) -> Any:
        is_wanted = not self.settings.kernels or call.name in self.settings.kernels
        try:
            with compiler_output(log):
                binary = call.compile()
        except Exception as error:
            failure = self.not_compiled(call, error, log)
            if isinstance(failure, Exception):
                return failure
            return _Examined(failure, frozenset(), True, is_skipped_by_tuner(error)) if is_wanted else _Examined(None)
        if call.grid is None:
            return _Examined(None)
        outputs = Outputs.of(binary, call.values)
        written = frozenset(name for name, _ in call.tensors() if outputs.may_write(name))
        if not is_wanted:
            return _Examined(None, written)
        launch = self.examiner.read(call, binary)
        refusal, launch = self.refusal(call, binary, launch, refused)
        if refusal:
            return _Examined(launch, frozenset(), True, is_skipped_by_tuner(refusal))
        if is_emulated(self.gpu):
            with self._holding(call, data, written):
                launch = self.execute(call, binary, launch)
                if self.settings.advises and not call.generated:
                    can_vary = call.changed is not None and call.autotune is None
                    launch = advised(launch, Variants(call, self._variant) if can_vary else None)
        return _Examined(launch, written)

    def _variant(self, call: Call) -> Launch | None:
        try:
            with tempfile.TemporaryFile() as log, compiler_output(log):
                binary = call.compile()
        except Exception:
            return None
        return self.execute(call, binary, self.examiner.read(call, binary))

    @contextlib.contextmanager
    def _holding(self, call: Call, data: dict[str, Any], written: frozenset[str]) -> Iterator[None]:
        """Within, the emulator has the values of the known tensors that the kernel only reads."""
        from rooflab.frontends.torch.sides import unseen

        with unseen():
            places = {name: self.memory.allocation(tensor.untyped_storage()) for name, tensor in call.tensors()}
        changed = {places[name] for name in written}
        holding = {places[name]: values for name, values in data.items() if places[name] not in changed}
        try:
            for allocation, values in holding.items():
                allocation.data = values
            yield
        finally:
            for allocation in holding:
                allocation.data = None

    def _done(
        self, call: Call, examination: _Examination, log: IO[bytes], entry: Entry, guessed: Place | None, result: Any
    ) -> None:
        self._under_way.remove(examination)
        examination.result = _Examined(None)
        self.tell(Withdrawn(entry.key))
        with log:
            if isinstance(result, Died):
                result = self.not_compiled(call, result, log)
                result = result if isinstance(result, Exception) else _Examined(result, raises=True, has_crashed=True)
        if isinstance(result, MissingTarget) and self._copies:
            self.tell(Entry("script", "unchecked", str(result)))  # The other GPUs are still reported.
        elif isinstance(result, Exception):
            self.give_up(result)
        elif guessed and result.launch and not result.raises:
            where = f"{display_path(guessed.file)}:{guessed.line}"
            what = f"{where} read a placeholder, which may have decided the sizes of {call.name}"
            self.tell(Entry("guess", "unchecked", what, KNOW_THE_VALUE))
            examination.result = result._replace(launch=_after_a_guess(result.launch, where))
        else:
            examination.result = result
        self._show_progress()

    def _show_progress(self) -> None:
        done = len(self._examinations) - len(self._under_way)
        waiting = "".join(f"; compiling and checking {each.name}" for each in self._under_way[:1])
        self.tell(Progress(f"{self.gpu.id}: {done} done, {len(self._under_way)} under way{waiting}"))

    def settle(self, error: BaseException | None = None, results: object = None, arguments: object = None) -> None:
        with self.lock:
            self._guessed = None
            super().settle(error, results)


def _after_a_guess(launch: Launch, where: str) -> Launch:
    """Without a time, and with the errors that a wrong size can cause only as possible."""
    doubtful = [each for each in launch.errors if each.rule in _OF_SIZES]
    condition = f"is possible, if the placeholder at {where} is right"
    possible = tuple(
        Unchecked(Place(each.file, each.line), "possible", f"{each.rule} {condition}: {each.message}", each.rule)
        for each in doubtful
    )
    return replace(
        launch,
        findings=tuple(replace(each, cost_us=None) for each in launch.findings if each not in doubtful),
        observed=replace(launch.observed, unchecked=launch.observed.unchecked + possible),
        prediction=Prediction(predicted_notes=(f"no time is predicted after the placeholder at {where}",)),
    )


@contextlib.contextmanager
def dry(gpu: str | Gpu, keep: Callable[[Launch], None], tell: Tell | None = None) -> Iterator[DryRun]:
    """Within, torch and Triton see `gpu`, whose tensors hold no memory. `keep` gets launches, `tell` the rest."""
    backend = DryRun(example_gpu(gpu), launches_to(keep, tell), Settings())
    with with_children(backend):
        yield backend


def _launches(kind: type[DryRun], fn: Callable[[], object], gpu: Gpu) -> list[Launch]:
    """Only Triton sees the GPU here, which is all that a launcher with meta tensors needs."""
    kept = DistinctLaunches()
    backend = kind(gpu, launches_to(kept.add), Settings())
    try:
        with launching_on(backend):
            fn()
    finally:
        backend.settle()
    if backend.fault:
        raise backend.fault
    return list(kept)


def compile_launches(fn: Callable[..., object], /, *args: Any, gpu: str | Gpu, **kwargs: Any) -> list[Launch]:
    """Call `fn` with meta tensors, and give its distinct Triton launches on `gpu`, which need not be here.

    A launch that does not compile comes back with its `error` set. What `fn` itself raises is passed on.
    """
    from rooflab.frontends.torch.tensors import to_meta

    return _launches(DryRun, functools.partial(fn, *to_meta(args), **to_meta(kwargs)), example_gpu(gpu))


class _CompileOnly(DryRun):
    def execute(
        self, call: Call, binary: Any, launch: Launch, progress: object = None, observers: object = ()
    ) -> Launch:
        return launch


def compile_only(fn: Callable[[], object], gpu: Gpu) -> list[Launch]:
    """The launches of `fn` with no dry run, which takes as long as compiling: no counters, sanitizer or prediction."""
    return _launches(_CompileOnly, fn, gpu)
