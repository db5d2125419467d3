"""Sets the compiler up for the stand-in GPU at the first use of `torch.compile`. Other runs never load Inductor."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from rooflab.frontends.inductor.fallbacks import Fallbacks
from rooflab.frontends.inductor.patches import Patches
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.cuda import COMPILER, REPLACED
from rooflab.frontends.torch.tensors import GpuTensors
from rooflab.user_code import calling_place

_AHEAD_OF_TIME = ("aot_compile", "aoti_compile_and_package", "aoti_load_package")


class _Compiler:
    """It is made while torch is still unchanged, and remembers that state."""

    def __init__(self, stand_in: StandIn, tensors: GpuTensors, patches: Patches) -> None:
        self._stand_in, self._tensors, self._patches = stand_in, tensors, patches
        self._fallbacks, self._is_ready = Fallbacks(stand_in), False
        self._unchanged: dict[ModuleType, dict[str, Any]] = {
            each: dict(vars(each)) for each in (*REPLACED, torch.version)
        } | {torch: {"Generator": torch.Generator}}

    @contextlib.contextmanager
    def _real_torch(self) -> Iterator[None]:
        """What torch loads or looks up once must be its own functions, since it keeps them after the run."""
        with Patches() as patches, self._tensors.hidden():
            for module, values in self._unchanged.items():
                for name in (name for name, value in values.items() if vars(module).get(name) is not value):
                    patches.set(module, name, values[name], create=True)
            yield

    def _load(self) -> ModuleType:
        with self._real_torch():
            return import_module("rooflab.frontends.inductor.parts")

    def start(self) -> None:
        with self._stand_in.lock:
            if self._is_ready:
                return
            try:
                parts = self._load()
                with self._real_torch():
                    parts.prepare()
                self._patches.callback(parts.start_afresh)
                with Patches() as patches:
                    parts.install(patches, self._stand_in, self._tensors, self._fallbacks, self._real_torch)
                    self._patches.enter_context(patches.pop_all())
            except (ImportError, AttributeError, TypeError, KeyError, OSError, ValueError) as error:
                self._fallbacks.cannot_start(error)
            self._is_ready = True

    def compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It loads Inductor, which must not see the stand-ins. A failure matters only once the function is called."""
        if not (self._is_ready or kwargs.get("disable") or torch._dynamo.config.disable):
            with contextlib.suppress(ImportError, AttributeError):
                self._load()
        return original(*args, **kwargs)

    def callback(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """Every call of a compiled function passes here, also of one that was wrapped before the run."""
        if not callback:
            return original(callback)
        stance = torch._dynamo.eval_frame._stance.stance
        if torch._dynamo.config.disable or stance != "default":
            self._fallbacks.turned_off(None if torch._dynamo.config.disable else stance)
        if torch._dynamo.config.disable or stance == "force_eager":
            return None
        self.start()
        return original(callback)

    def refuse_direct_call(self, *args: object, **kwargs: object) -> None:
        what = f"{calling_place()} uses Inductor without torch.compile, which cannot run here"
        self._stand_in.refuse("compiled region", what, "call it through torch.compile")

    def aot_autograd(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Outside torch.compile it would take the GPU's tensors for the CPU's, and generate no GPU kernel."""
        if not COMPILER.is_running:
            self.refuse_direct_call()
        return original(*args, **kwargs)


@contextlib.contextmanager
def compiling_for(stand_in: StandIn, tensors: GpuTensors) -> Iterator[None]:
    """Within, `torch.compile` generates what it would for the stand-in's GPU, and its kernels are launched there.

    It must be entered before anything replaces `torch.cuda`.
    """
    from torch._dynamo import eval_frame
    from torch._dynamo.backends.common import AotAutograd

    with Patches() as hooks, Patches() as patches:
        compiler = _Compiler(stand_in, tensors, patches)
        hooks.wrap(torch, "compile", compiler.compile)
        hooks.wrap(eval_frame, "_callback_from_stance", compiler.callback)
        hooks.wrap(AotAutograd, "__call__", compiler.aot_autograd)
        for name in filter(functools.partial(hasattr, torch._inductor), _AHEAD_OF_TIME):
            hooks.set(torch._inductor, name, compiler.refuse_direct_call)
        yield
