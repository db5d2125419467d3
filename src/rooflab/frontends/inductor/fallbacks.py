"""The account's entries for code under `torch.compile` that ran without its generated kernels."""

import functools
from types import CodeType
from typing import NoReturn

import torch

from rooflab.errors import causes
from rooflab.frontends.stand_in import NotEmulated, StandIn
from rooflab.isa.places import display_path
from rooflab.user_code import calling_place
from rooflab.verdict import Entry

SUPPORTED_TORCH = ("2.11", "2.12", "2.13")
_USE_SUPPORTED = f"use torch {SUPPORTED_TORCH[0]} to {SUPPORTED_TORCH[-1]}"
_WITHOUT = "to check the rest, set TORCH_COMPILE_DISABLE=1"


def _named(code: CodeType) -> str:
    return f"{code.co_name} ({display_path(code.co_filename)}:{code.co_firstlineno})"


def _reason(error: BaseException) -> str:
    *_, cause = causes(error)
    return f"{type(cause).__name__}: {next(iter(str(cause).strip().splitlines()), '')[:300]}"


class Fallbacks:
    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in, self._tell = stand_in, stand_in.tell_once

    def cannot_start(self, error: Exception) -> NoReturn:
        what = f"torch.compile cannot be set up for an absent GPU with torch {torch.__version__} ({_reason(error)})"
        self._stand_in.refuse("compiled region", what, f"{_USE_SUPPORTED}; or, {_WITHOUT}")

    def turned_off(self, stance: str | None) -> None:
        if stance in (None, "force_eager"):
            self._tell(Entry("compiled region", "named", "torch.compile was turned off"))
        elif stance != "fail_on_recompile":
            self._tell(Entry("compiled region", "named", f"the stance {stance} lets compiled functions run eagerly"))

    def failed(self, what: str, error: BaseException) -> None:
        """The entry stands even if Dynamo or the user's code goes on without the kernels."""
        if any(isinstance(each, NotEmulated) for each in causes(error)) or hasattr(error, "_is_entered"):
            return
        error._is_entered = True  # type: ignore[attr-defined]
        text = f"torch.compile failed on {what}: {_reason(error)}"
        if self._stand_in.expects_failure or self._stand_in.statements.expect_an_exception():
            self._tell(Entry("compiled region", "named", f"{text}, where the code expects a failure"))
        elif torch.__version__.startswith(tuple(f"{each}." for each in SUPPORTED_TORCH)):
            self._tell(Entry("compiled region", "unchecked", text, f"fix the cause; or, {_WITHOUT}"))
        else:
            self._tell(Entry("compiled region", "unchecked", text, f"{_USE_SUPPORTED}, not {torch.__version__}"))

    def backend_failed(self, code: CodeType, error: Exception) -> None:
        self.failed(_named(code), error)

    def frame_failed(self, code: CodeType, error: Exception) -> None:
        from torch._C._dynamo.eval_frame import set_code_exec_strategy
        from torch._dynamo import exc
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        # Dynamo does not try such code again, so later tests would run it eagerly with no sign of that.
        as_at_first = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
        self._stand_in.forgetters.append(functools.partial(set_code_exec_strategy, code, as_at_first))
        if "recompile limit" in str(error).lower() or type(error).__name__ == "RecompileLimitExceeded":
            what = f"{_named(code)} reached Dynamo's recompile limit, and then ran without generated kernels"
            remedy = "raise torch._dynamo.config.recompile_limit, or call torch.compiler.reset() between cases"
            self._tell(Entry("compiled region", "unchecked", what, remedy))
        elif not isinstance(error, exc.Unsupported | exc.UserError):
            self.failed(_named(code), error)
        elif not hasattr(error, "_is_entered"):  # Dynamo cannot trace this code on a card either.
            self.left_to_eager(code)

    def left_to_eager(self, code: CodeType) -> None:
        self._tell(Entry("compiled region", "named", f"Dynamo leaves {_named(code)} to run eagerly"))

    def graph_break(self) -> None:
        """At one of rooflab's stand-ins. A card's Dynamo may go on there, and so generate other kernels."""
        lines = (
            f"{display_path(each.filename)}:{each.lineno}" for each in torch._guards.TracingContext.extract_stack()
        )
        where = [calling_place(), *lines][-1]
        what = f"{where} uses a stream, an event or another part of the GPU that cannot be traced here"
        self._tell(Entry("compiled region", "unchecked", what, "move that call out of the compiled function"))
