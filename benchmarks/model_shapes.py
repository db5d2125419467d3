"""The kernels beside PyTorch on the shapes of twelve current models: bf16, default configurations, one GPU.

    python benchmarks/model_shapes.py [--seed N] [--json FILE] [WORK ...]

Token counts are drawn from the seed, evenly in their logarithm. Every answer is compared with its baseline's.
"""

import argparse
import functools
import json
import math
import multiprocessing
import random
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import triton

from rooflab.hardware import usable_device
from rooflab.kernels import KERNELS, find_workload
from rooflab.kernels.workload import Inputs, Shape, size_label
from rooflab.measure.timing import time_contenders
from rooflab.measure.trace import trace_of
from rooflab.store.stamp import commit
from rooflab.store.tunings import ignoring_tunings


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


MODELS = {
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, 128256),
    "Llama-3.1-8B": Model(4096, 14336, 32, 8, 128, 128256),
    "Llama-3.3-70B": Model(8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4, 128, 152064),
    "Qwen3-4B": Model(2560, 9728, 32, 8, 128, 151936),
    "Qwen3-32B": Model(5120, 25600, 64, 8, 128, 151936),
    "Mistral-Small-24B": Model(5120, 32768, 32, 8, 128, 131072),
    "Gemma-3-12B": Model(3840, 15360, 16, 8, 256, 262208),
    "Phi-3.5-mini": Model(3072, 8192, 32, 32, 96, 32064),
    "Phi-4": Model(5120, 17920, 40, 10, 128, 100352),
    "gpt-oss-20b": Model(2880, 2880, 64, 8, 64, 201088),
    "SmolLM3-3B": Model(2048, 11008, 16, 4, 128, 128256),
}
WORKS = {
    "few": "`x @ w.T`, 1 to 64 tokens",
    "many": "`x @ w.T`, 65 to 8,192 tokens",
    "decode": "Decode attention",
    "prefill": "Causal prefill",
    "rows": "Softmax and the norms",
}


@dataclass(frozen=True)
class Case:
    work: str
    model: str
    kernel: str
    shape: Shape

    def inputs(self, seed: int = 0, device: str = "cuda") -> Inputs:
        """Prefill reads Q, K and V as the projections leave them, [B, S, H, D]."""
        inputs = find_workload(self.kernel).inputs(self.shape, "bf16", device, seed)
        if self.work == "prefill":
            return {name: each.transpose(1, 2).contiguous().transpose(1, 2) for name, each in inputs.items()}
        return inputs

    def baselines(self) -> dict[str, Callable[..., torch.Tensor]]:
        workload = find_workload(self.kernel)
        if self.kernel == "matmul":
            return {"F.linear": lambda A, B: F.linear(A, B.T)}
        if workload.compilable is None:
            return dict(workload.baselines)
        torch.compiler.reset()
        return {**workload.baselines, "torch.compile": torch.compile(workload.compilable, dynamic=False)}


def draw_cases(seed: int = 0) -> list[Case]:
    generator, cases = random.Random(seed), []

    def between(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    for name, (hidden, intermediate, heads, kv_heads, size, vocabulary) in MODELS.items():
        layers = [((heads + 2 * kv_heads) * size, hidden), (hidden, heads * size)]
        for N, K in [*layers, (intermediate, hidden), (hidden, intermediate)]:
            for work, tokens in ("few", between(1, 64)), ("many", between(65, 8192)):
                cases.append(Case(work, name, "matmul", {"M": tokens, "N": N, "K": K, "NT": 1}))
        for _ in range(2):
            keys, shape = between(500, 32000), {"H": heads, "D": size, "HKV": kv_heads}
            batch = between(1, min(64, 200_000 // keys))
            cases.append(Case("decode", name, "flash_attention", {"B": batch, "S": 1, "SK": keys, **shape}))
            cases.append(
                Case("prefill", name, "flash_attention", {"B": between(1, 4), "S": between(300, 8192), **shape})
            )
        cases.append(Case("rows", name, "softmax", {"R": between(1, 2000), "C": vocabulary}))
        cases.append(Case("rows", name, "softmax", {"R": between(heads, 100_000), "C": between(100, 8192)}))
        cases.append(Case("rows", name, "rmsnorm", {"M": between(1, 100_000), "N": hidden}))
        cases.append(Case("rows", name, "layernorm", {"B": between(1, 100_000), "D": hidden}))
    return cases


def answers(case: Case) -> dict[str, Callable[..., torch.Tensor]]:
    """Ours, and each baseline that takes the case."""
    launcher, inputs = find_workload(case.kernel).launcher, case.inputs()
    ours, contenders = launcher(**inputs), {"rooflab": launcher}
    for name, baseline in case.baselines().items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                theirs = baseline(**inputs)
        except RuntimeError:  # An SDPA backend has no kernel for it.
            continue
        if not (ours - theirs).norm(dtype=torch.float32) < 0.01 * theirs.norm(dtype=torch.float32):
            raise AssertionError(f"{case} differs from {name}")
        contenders[name] = baseline
    return contenders


def warm(case: Case) -> None:
    """Leave the compiled code in Triton's and inductor's caches."""
    with ignoring_tunings():
        answers(case)
    torch.cuda.empty_cache()


def measure(case: Case) -> dict[str, Any]:
    contenders = answers(case)
    timings = time_contenders(contenders, case.inputs, rounds=11, warm_ms=100)
    ours = timings.pop("rooflab").time_us
    baseline = min(timings, key=lambda name: timings[name].time_us)
    return {
        "work": case.work, "model": case.model, "kernel": case.kernel, "shape": size_label(case.shape),
        "time_us": ours, "baseline": baseline, "speedup": timings[baseline].time_us / ours,
        "code_hash": trace_of(contenders["rooflab"], case.inputs()).code_hash,
    }  # fmt: skip


def host_time(kernel: str) -> dict[str, Any]:
    """The host's time for a call, beside that of the same `kernel[grid](...)` launches with their arguments ready."""
    workload, launches, run = find_workload(kernel), [], triton.JITFunction.run
    inputs = workload.inputs("small", "bf16", "cuda")

    @functools.wraps(run)
    def record(self: Any, *arguments: Any, grid: tuple, warmup: bool, **constants: Any) -> None:
        launches.append((self, grid, arguments, constants))
        run(self, *arguments, grid=grid, warmup=warmup, **constants)

    def bare() -> None:
        for function, grid, arguments, constants in launches:
            function[grid](*arguments, **constants)

    def microseconds(call: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(100):
            call()
        return (time.perf_counter() - began) * 1e4

    with mock.patch.object(triton.JITFunction, "run", record):
        workload.launcher(**inputs)
    positional = tuple(inputs.values())
    pairs = [(microseconds(lambda: workload.launcher(*positional)), microseconds(bare)) for _ in range(41)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return {"work": "host", "kernel": kernel, "time_us": ours, "bare_us": theirs, "ratio": ours / theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)} and host; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write every case's times here")
    parser.add_argument("--processes", type=int, default=4, help="how many compile at once; each takes about 4 GiB")
    options = parser.parse_args()
    works = options.works or [*WORKS, "host"]
    if unknown := set(works) - {*WORKS, "host"}:
        parser.error(f"unknown work: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use")
    cases = [case for case in draw_cases(options.seed) if case.work in works]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        pool.map(warm, cases, chunksize=1)
        pool.close()
        pool.join()
    with ignoring_tunings():
        rows = [measure(case) for case in cases]
        hosts = [host_time(kernel) for kernel in KERNELS if "host" in works]
    device = usable_device(torch.cuda.current_device())
    gpu = device.label if device else torch.cuda.get_device_name()
    machine = {"gpu": gpu, "commit": commit(), "torch": torch.__version__, "triton": triton.__version__}
    if options.json:
        lines = ",\n".join(json.dumps(row) for row in rows + hosts)
        options.json.write_text(
            f'{json.dumps(machine | {"seed": options.seed})[:-1]}, "rows": [\n{lines}\n]}}\n', "utf-8"
        )
    print(*machine.values(), "\n| Work | Shapes | Geometric mean | Worst | At |\n|---|--:|--:|--:|---|")
    for work, title in WORKS.items():
        if own := [row for row in rows if row["work"] == work]:
            mean, worst = statistics.geometric_mean(row["speedup"] for row in own), min(own, key=lambda r: r["speedup"])
            print(f"| {title} | {len(own)} | {mean:.2f} | {worst['speedup']:.2f} | {worst['shape']} |")
    for row in hosts:
        print(f"{row['kernel']}: {row['time_us']:.1f} µs on the host, {row['ratio']:.2f} times a bare launch")


if __name__ == "__main__":
    main()
