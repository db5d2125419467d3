"""Inductor's choice among templates, as for a matmul under max-autotune: each is run and checked in place of timed.

A Triton template always wins over a library call, so that the graph has it with its fused epilogue. The winner is the
fastest by the time model in a dry run, and in emulation the first that fits.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._inductor.select_algorithm import AlgorithmSelectorCache, TritonTemplateCaller
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

from rooflab.frontends.inductor.kernels import InductorKernels, in_search
from rooflab.frontends.inductor.patches import Patches, nothing
from rooflab.frontends.stand_in import StandIn
from rooflab.frontends.torch.cuda import COMPILER
from rooflab.frontends.torch.tensors import GpuTensors

# In place of milliseconds, for a choice that is no Triton template.
_LAST = 1e9


def install(patches: Patches, kernels: InductorKernels, stand_in: StandIn, tensors: GpuTensors) -> None:
    searched: dict[Hashable, list[float]] = {}

    def search(choices: Sequence[Any], make_inputs: Callable[[], Any]) -> list[float]:
        """A time for each template, or infinity if it cannot run."""
        inputs, output = make_inputs().get_benchmark_tensors(False).unpack()
        output.zero_()
        calls, owners, changed = [], [], set()
        for number, choice in enumerate(choices):
            run = choice.bmreq.make_run_fn(*inputs, out=output)
            tuner = run.func.__self__
            kernels.provenances[tuner].add([V.graph.current_node])
            calls += (own := kernels.calls(tuner, run.args))
            owners += [number] * len(own)
            changed.update(tuner.mutated_arg_names)
        tuning, ran = kernels.time_all(in_search(calls, is_trial=True), list(changed))
        tuning.finish(None)
        times = [math.inf] * len(choices)
        for number, time in zip(ran, tuning.times() or [1.0] * len(ran), strict=True):
            times[owners[number]] = min(times[owners[number]], time)
        return times

    def do_autotuning(
        original: Callable[..., Any], cache: Any, name: str, nodes: list[Any], layout: Any, generators: Any,
        inputs_key: str, choices: list[Any], *args: Any, **kwargs: Any,
    ) -> dict[Any, float]:  # fmt: skip
        if layout.device.type != "cuda":
            return original(cache, name, nodes, layout, generators, inputs_key, choices, *args, **kwargs)
        templates = [each for each in choices if isinstance(each, TritonTemplateCaller)]
        key = name, inputs_key, tuple(each.hash_key() for each in templates)
        if templates and key not in searched:
            with (
                unset_fake_temporarily(),
                tensors.hidden(every_mode=True),
                tensors.modes(),
                tensors.outside_the_step(),
                COMPILER.running(False),
                torch.random.fork_rng(devices=[]),
            ):
                searched[key] = search(templates, lambda: cache.get_inputs(templates, nodes, layout, generators))
            stand_in.forgetters.append(lambda: searched.pop(key, None))
        return dict.fromkeys(choices, _LAST) | dict(zip(templates, searched.get(key, ()), strict=True))

    patches.wrap(AlgorithmSelectorCache, "do_autotuning", do_autotuning)
    patches.set(AlgorithmSelectorCache, "make_precompile_fn", lambda *args, **kwargs: nothing)
