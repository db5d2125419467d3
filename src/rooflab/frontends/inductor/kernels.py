"""Launches Inductor's kernels on the stand-in, in every configuration that its autotuner could choose."""

import contextlib
import copy
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr, StaticTritonCompileResult

from rooflab.frontends.inductor.origins import Provenances
from rooflab.frontends.inductor.patches import Patches, nothing
from rooflab.frontends.stand_in import Progress, StandIn, Tuning
from rooflab.frontends.torch.cuda import COMPILER
from rooflab.frontends.torch.sides import unseen
from rooflab.frontends.triton.autotuner import is_skipped_by_tuner
from rooflab.frontends.triton.call import Call, compiler_output, plain
from rooflab.frontends.triton.compared import Compared
from rooflab.frontends.triton.compile_errors import place_of
from rooflab.frontends.triton.driver import too_large
from rooflab.verdict import Entry

_NOT_DESCENDED = (HeuristicType.TEMPLATE, HeuristicType.USER_AUTOTUNE, HeuristicType.FIXED)
_DESCENT = "of Inductor's coordinate descent, which follows a card's timings, only the first step is checked"
_numbers = itertools.count()


def _with_assertions(tuner: Any, config: Any) -> Any:
    create = tuner._create_compile_meta
    with mock.patch.object(tuner, "_create_compile_meta", lambda config: create(config) | {"debug": True}):
        return tuner._precompile_config(config).kernel


class _Configuration:
    """One configuration of a kernel, compiled when it is first needed."""

    def __init__(self, tuner: Any, config: Any) -> None:
        meta = tuner._create_compile_meta(config)
        self.config, self.constants = config, meta["constants"]
        drops_assertions = "tl.device_assert(" in tuner.fn.src and not meta["debug"]
        self.asserting = functools.cache(lambda: _with_assertions(tuner, config)) if drops_assertions else None
        self.grid = GridExpr.from_meta(tuner.inductor_meta, config)
        self.result = functools.cache(functools.partial(tuner._precompile_config, config))

    def binary(self) -> Any:
        return self.result().kernel

    def try_binary(self) -> Any:
        """None if it does not compile, which its launch will report."""
        with contextlib.suppress(Exception), tempfile.TemporaryFile() as log, compiler_output(log):
            return self.binary()
        return None


@dataclass
class _Prepared:
    """`winner` is the number of the configuration in use, once all have been compared."""

    configurations: list[_Configuration]
    compared: Compared
    winner: int | None = None


def in_search(calls: Sequence[Call], **marks: object) -> list[Call]:
    """These calls as the timing runs of one search. The numbers of a child process differ from its parent's."""
    search = {"call": -(os.getpid() * 10**9 + next(_numbers)), "configs": len(calls), **marks}
    return [replace(each, autotune=search | {"config": each.config}, is_timing_run=True) for each in calls]


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


class InductorKernels:
    def __init__(self, patches: Patches, stand_in: StandIn) -> None:
        self._stand_in, self._descent = stand_in, Entry("configuration", "named", _DESCENT)
        self.provenances = Provenances(patches)
        self._prepared: weakref.WeakKeyDictionary[Any, _Prepared] = weakref.WeakKeyDictionary()
        patches.set(CachingAutotuner, "precompile", nothing)
        patches.set(CachingAutotuner, "_make_launchers", nothing)
        patches.set(StaticTritonCompileResult, "can_statically_launch", staticmethod(nothing))
        patches.wrap(CachingAutotuner, "run", self._run)

    def _is_too_large(self, configuration: _Configuration) -> bool:
        binary = configuration.try_binary()
        return binary is not None and too_large(binary.metadata, self._stand_in.target) is not None

    def _with_smaller_blocks(self, tuner: Any, configurations: list[_Configuration]) -> list[Any]:
        """Inductor adds a reduction with half the block for one whose registers limit its occupancy."""
        fitting = [each for each in configurations if each.try_binary() and not self._is_too_large(each)]
        for each in fitting:
            each.binary()._init_handles()
        tuner.compile_results = [each.result() for each in fitting]
        tuner._dynamic_scale_rblock()
        return [each.config for each in tuner.compile_results[len(fitting) :]]

    def _neighbours(self, tuner: Any, start: Any) -> list[Any]:
        """What coordinate descent tries if no step improves on the start."""
        tried: list[Any] = []
        self._stand_in.tell(self._descent)
        tuner.coordesc_tuner.autotune(lambda config: tried.append(config) or 1.0, start, 1.0)  # type: ignore[func-returns-value]
        return tried

    def _without_pipelining(self, tuner: Any, configurations: list[_Configuration]) -> list[Any]:
        """Inductor's last resort when no configuration fits, in the versions of torch that have it."""
        last = copy.deepcopy(configurations[-1].config)
        if not (
            hasattr(tuner, "compile_by_disabling_pipelining")
            and tuner.inductor_meta.get("dynamic_disable_pipelining", True)
            and max(last.num_stages, last.kwargs.get("NUM_STAGES", 1)) > 1
            and all(map(self._is_too_large, configurations))
        ):
            return []
        last.num_stages = 1
        last.kwargs.update({"NUM_STAGES": 1} if "NUM_STAGES" in last.kwargs else {})
        return [last]

    def _prepare(self, tuner: Any) -> _Prepared:
        if tuner not in self._prepared:
            self._stand_in.tell(Progress(f"{self._stand_in.gpu.id}: compiling {tuner.fn.__name__}"))
            own = [_Configuration(tuner, each) for each in tuner.configs]
            added = self._without_pipelining(tuner, own)
            if tuner.heuristic_type == HeuristicType.REDUCTION:
                added += self._with_smaller_blocks(tuner, own)
            if tuner.inductor_meta.get("coordinate_descent_tuning") and tuner.heuristic_type not in _NOT_DESCENDED:
                added += self._neighbours(tuner, own[0].config)
            new = {str(each): each for each in added if str(each) not in map(str, tuner.configs)}
            own += [_Configuration(tuner, each) for each in new.values()]
            self._prepared[tuner] = _Prepared(own, Compared(self._stand_in))
        return self._prepared[tuner]

    def calls(self, tuner: Any, args: Sequence[Any]) -> list[Call]:
        """The launch with these arguments in each configuration."""
        kernel, meta = tuner.fn, tuner.inductor_meta
        generated = self.provenances[tuner].of(kernel)
        # A template has its tile sizes in its source. They are shown as the constants that they are.
        tiles = {name: plain(value) for name, value in meta.get("config_args", {}).items() if name.startswith("BLOCK_")}
        constexprs = [each.name for each in kernel.params if each.is_constexpr]
        calls = []
        for each in self._prepare(tuner).configurations:
            fixed = [name for name in (*constexprs, "num_warps", "num_stages") if name in each.constants]
            passed = [*(name for name in kernel.arg_names if name not in fixed), *meta.get("extra_launcher_args", ())]
            if len(passed) != len(args):  # As for a constexpr that is left at its default, which Inductor loses.
                raise TypeError(f"Inductor's launcher of {kernel.__name__} takes {passed}, and got {len(args)} values")
            given = dict(zip(passed, args, strict=True))
            values = {name: (each.constants | given)[name] for name in kernel.arg_names} | tiles
            options = {name: value for name, value in each.config.kwargs.items() if name not in values}
            options |= {"num_warps": each.config.num_warps, "num_stages": each.config.num_stages}
            place = generated.original(place_of(kernel))
            call = Call(kernel.__name__, place, values, (*constexprs, *tiles), options, None, each.binary, kernel)
            call = replace(call, generated=generated, compile_asserting=None if generated.copies else each.asserting)
            calls.append(call.over(each.grid.eval_slow(dict(given))))
        return calls

    def _timing_run(self, call: Call, changed: Sequence[str], zeroed: Sequence[str]) -> None:
        """Inductor times a kernel on copies of the tensors that it changes in place."""
        with unseen():
            tensors = {name: each for name, each in call.tensors() if not each.is_meta}
            kept = [_whole(tensor) for name, tensor in tensors.items() if name in changed]
        copies = [each.clone() for each in kept]
        self._stand_in.launch(call)
        for tensor, held in zip(kept, copies, strict=True):
            tensor.copy_(held)
        for name in zeroed:
            call.values[name].zero_()

    def time_all(
        self, calls: Sequence[Call], changed: Sequence[str], zeroed: Sequence[str] = (), again: bool = False
    ) -> tuple[Tuning, list[int]]:
        """The search, still to be finished, and the numbers of the calls that could run."""
        compilations = [functools.partial(self._stand_in.launch, replace(each, grid=None)) for each in calls]
        tuning, ran = self._stand_in.tuning(dict(calls[0].tensors()), compilations, again), []
        for number, call in enumerate(calls):
            try:
                ran += [number] * tuning.time(functools.partial(self._timing_run, call, changed, zeroed))
            except Exception as error:
                if not is_skipped_by_tuner(error):
                    tuning.finish(None)
                    raise
        return tuning, ran

    def _run(self, original: Callable[..., Any], tuner: Any, *args: Any, stream: int, **options: Any) -> None:
        if COMPILER.is_running:
            what = f"Inductor times {tuner.fn.__name__} while it compiles, for an option that needs a card"
            self._stand_in.refuse("compiled region", what, "turn that option off")
        # Nothing below asks which side a tensor is on, and a model reads many thousands of shapes here.
        with self._stand_in.lock, torch._C.DisableTorchFunction():
            prepared, calls = self._prepare(tuner), self.calls(tuner, args)
            if len(calls) == 1:
                self._stand_in.launch(calls[0])
            else:
                self._search(tuner, prepared, in_search(calls))

    def _search(self, tuner: Any, prepared: _Prepared, calls: list[Call]) -> None:
        """On a card any configuration may win, and then serves every size. So each new size compares all again."""
        is_users = tuner.heuristic_type == HeuristicType.USER_AUTOTUNE  # Inductor's own kernels load no lengths.
        is_first = prepared.winner is None or not self._stand_in.remembers_winners
        if prepared.compared.add(repr(calls[0].arguments), calls[0].values if is_users else {}) or is_first:
            zeroed = tuner.reset_to_zero_arg_names if is_first else ()
            tuning, ran = self.time_all(calls, tuner.mutated_arg_names, zeroed, again=not is_first)
            for number in ran if is_users and self._stand_in.remembers_winners else ():
                prepared.compared.learn(calls[number], calls[number].compile())
            if is_first:
                prepared.winner = ran[0] if ran else 0
                tuning.finish(replace(calls[prepared.winner], is_timing_run=False))
                return
            tuning.finish(None)
        self._stand_in.launch(replace(calls[prepared.winner or 0], is_timing_run=False))
