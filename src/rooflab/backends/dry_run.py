"""The dry backend: compile each launch, and run a few of its workgroups with no data, to count, check and predict."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from typing import IO, Any

from rooflab.backends.driver import Backend, Keep, MissingTarget, Progress, Tell, ignore, is_emulated, launching_on
from rooflab.frontends.triton.call import Call, compiler_output
from rooflab.hardware import Gpu, example_gpu
from rooflab.isa.launch import Launch
from rooflab.process import Copies, Died
from rooflab.user_code import calling_line


class _Binary:
    """A launch's CompiledKernel, which this process compiles only if the caller looks at it."""

    def __init__(self, call: Call) -> None:
        self._compile = call.compile

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compile(), name)

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        return self._compile()[grid]


class DryRun(Backend):
    """With `copies`, launches are examined on every core while the caller goes on, and are kept in order later.

    If there are `kernels`, launches of others are passed over.
    """

    def __init__(
        self, gpu: Gpu, keep: Keep, tell: Tell = ignore, copies: Copies | None = None, kernels: Collection[str] = ()
    ) -> None:
        super().__init__(gpu, keep, tell, dry=True)
        self._copies, self._kernels = copies, kernels
        self._examined: dict[Hashable, Launch | None] = {}
        self._running: dict[Hashable, Call] = {}

    def launch(self, call: Call) -> Any:
        key = call.key, call.autotune is None
        if self._kernels and call.name not in self._kernels:
            self.tell(("passed over", call.name))
            return _Binary(call)
        if key in self._examined:
            self._submit(None, lambda _: self._hand_on(key))
        else:
            self._examined[key], self._running[key] = None, call
            self._show_progress()
            log = tempfile.TemporaryFile()  # noqa: SIM115
            self._submit(functools.partial(self._examine, call, log), functools.partial(self._done, key, log))
        known = self._examined[key]
        return None if known and known.error and call.grid else _Binary(call)

    def _submit(self, work: Callable[[], Any] | None, then: Callable[[Any], None]) -> None:
        if self._copies:
            self._copies.submit(work, then)
        else:
            then(work and work())

    def _examine(self, call: Call, log: IO[bytes]) -> Launch | Exception | None:
        try:
            with compiler_output(log):
                binary = call.compile()
        except Exception as error:
            return self.failed(call, error, log)
        if call.grid is None:
            return None
        launch = call.read(binary, self.gpu.id, self.target)
        return self.execute(call, binary, launch) if is_emulated(self.gpu) else launch

    def _done(self, key: Hashable, log: IO[bytes], result: Launch | Exception | None) -> None:
        call = self._running.pop(key)
        with log:
            if isinstance(result, Died):
                result = self.failed(call, result, log)
        if isinstance(result, MissingTarget) and self._copies:
            self.tell(("stopped", str(result)))  # The other GPUs are still reported.
            result = None
        if isinstance(result, Exception):
            self.give_up(result)
        self._examined[key] = result and replace(result, autotune=call.autotune)
        self._hand_on(key)
        self._show_progress()

    def _hand_on(self, key: Hashable) -> None:
        if launch := self._examined[key]:
            self.keep(launch)

    def _show_progress(self) -> None:
        done = f"{self.gpu.id}: {len(self._examined) - len(self._running)} done, {len(self._running)} under way"
        for call in list(self._running.values())[:1]:
            done += f"; compiling {call.name}" + (f" ({call.autotune['configs']} configs)" if call.autotune else "")
        self.tell(("progress", done))


@contextlib.contextmanager
def dry(
    gpu: str | Gpu, keep: Keep, tell: Tell = ignore, copies: Copies | None = None, kernels: Collection[str] = ()
) -> Iterator[None]:
    """Within, torch and Triton see `gpu`, whose tensors hold no memory, and `keep` gets each launch."""
    from rooflab.frontends.torch.cuda import absent_cuda
    from rooflab.frontends.torch.placeholders import HollowTensors

    backend = DryRun(example_gpu(gpu), keep, tell, copies, kernels)
    tell_once = functools.cache(lambda place: tell(("placeholder", place)))

    def report() -> None:
        tell_once(calling_line())
        if copies:
            copies.collect()  # A script that waits for a value that never comes still has its launches reported.

    with (
        launching_on(backend),
        absent_cuda(backend.gpu, report),
        HollowTensors(backend.device.address, report).installed(),
    ):
        yield


def compile_launches(fn: Callable[..., object], /, *args: Any, gpu: str | Gpu, **kwargs: Any) -> list[Launch]:
    """Call `fn` with meta tensors, and give its distinct Triton launches on `gpu`, which need not be here.

    A launch that does not compile comes back with its `error` set. What `fn` itself raises is passed on.
    """
    from rooflab.frontends.torch.tensors import to_meta

    kept: list[Launch] = []
    with launching_on(DryRun(example_gpu(gpu), kept.append)):
        fn(*to_meta(args), **to_meta(kwargs))
    distinct = {id(launch): launch for launch in kept}.values()
    return [replace(launch, calls=sum(each is launch for each in kept)) for launch in distinct]


class _CompileOnly(DryRun):
    def execute(self, call: Call, binary: Any, launch: Launch, progress: Progress | None = None) -> Launch:
        return launch


def compile_only(fn: Callable[[], object], gpu: Gpu) -> list[Launch]:
    """The launches of `fn` with no dry run, which takes as long as compiling: no counters, sanitizer or prediction."""
    kept: list[Launch] = []
    with launching_on(_CompileOnly(gpu, kept.append)):
        fn()
    return kept
