"""Compares what Inductor generates for a real card with what it generates for that card under rooflab.

    python benchmarks/inductor_source.py h100-sxm FOLDER

Each case is compiled in two processes: one has the card, and the other has it hidden. Their generated modules, and the
configurations of each kernel, go to FOLDER. Paths, addresses and the numbers of graphs are left out, and nothing else.
"""

import contextlib
import difflib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def random(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=grad)


def train(model, *args, **options):
    result = torch.compile(model, **options)(*args)
    result.backward(torch.ones_like(result))


@case
def norm_and_softmax():
    inputs = random(512, 4096, grad=True), random(4096, grad=True)
    train(lambda x, w: F.silu(F.rms_norm(x, w.shape, w, 1e-6)).softmax(-1), *inputs)


@case
def dynamic_shapes():
    train(lambda x: x.exp().sum(0) + x.shape[0], random(300, 77, grad=True), dynamic=True)


@case
def split_reduction_and_scan():
    torch.compile(lambda x: (x.var(), x.cumsum(1), x.t().contiguous()))(random(64, 65536, dtype=torch.float32))


@case
def graph_break():
    def model(x):
        x = x.cos() * torch.ones(8, device="cuda")
        torch._dynamo.graph_break()
        return F.dropout(x, 0.1) + torch.arange(8, device=x.device)

    train(model, random(100, 8, grad=True))


@case
def constants():
    torch.compile(lambda x: x + torch.tensor(list(range(16)), device="cuda") * torch.tensor(0.5, device="cuda"))(
        random(16)
    )


@case
def embedding_and_loss():
    ids = torch.randint(1000, (256,), device="cuda")
    train(lambda w: F.cross_entropy(F.embedding(ids, w), ids), random(1000, 1000, grad=True))


@case
def autocast_mlp():
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        train(model, random(128, 256, dtype=torch.float32))


@case
def convolution():
    model = nn.Sequential(nn.Conv2d(64, 128, 3), nn.BatchNorm2d(128), nn.ReLU(), nn.MaxPool2d(2)).cuda()
    train(model, random(8, 64, 32, 32, dtype=torch.float32))


@case
def optimizer():
    model = nn.Linear(64, 64).cuda()
    model(random(4, 64, dtype=torch.float32)).sum().backward()
    torch.compile(torch.optim.AdamW(model.parameters()).step)()


@case
def attention():
    inputs = (random(2, 4, 128, 64, grad=True) for _ in "qkv")
    train(lambda *qkv: 2 * F.scaled_dot_product_attention(*qkv, is_causal=True), *inputs)


@case
def attention_pattern():
    torch.compile(lambda q, k, v: (q @ k.transpose(-2, -1) / 8.0).softmax(-1) @ v)(*random(3, 2, 4, 128, 64))


@case
def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 4, 512, 512, device="cuda")
    train(lambda *qkv: flex_attention(*qkv, block_mask=mask), *(random(1, 4, 512, 64, grad=True) for _ in "qkv"))


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256)], key=[])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


@case
def users_kernel():
    def model(x):
        y = torch.empty_like(x)
        double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.sin(), y, len(x))
        return y + 1

    torch.compile(model)(random(1000))


@case
def matmul_templates():
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    torch.compile(lambda a, b: (a @ b).relu(), options=options)(random(64, 64), random(64, 32))


@case
def decoder():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2))
    with torch.no_grad():
        torch.compile(model.to("cuda", torch.bfloat16).eval())(torch.randint(1024, (1, 128), device="cuda"))


def _standing_in(gpu):
    """A dry run that leaves every kernel out, since only their source is wanted."""
    from rooflab.backends.base import Settings
    from rooflab.backends.dry_run import DryRun
    from rooflab.hardware import find_gpu

    return DryRun(find_gpu(gpu), lambda event: None, Settings(kernels=frozenset({""}))).installed()


def generate(name, gpu):
    """The text of one case. With a `gpu`, rooflab stands in for it."""
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    modules, kernels, create = [], set(), CachingAutotuner.__init__

    def created(tuner, *args, **kwargs):
        create(tuner, *args, **kwargs)
        kernels.add("\n".join([tuner.fn.src, *map(str, tuner.configs)]))

    with (
        _standing_in(gpu) if gpu else contextlib.nullcontext(),
        mock.patch.object(GraphLowering, "save_output_code", modules.append),
        mock.patch.object(CachingAutotuner, "__init__", created),
    ):
        torch.backends.cuda.enable_cudnn_sdp(False)  # An NVIDIA card may prefer it for attention, and ROCm lacks it.
        CASES[name]()
    text = "\n".join([*modules, *sorted(kernels)])
    return re.sub(r"(?<=# kernel path:).*|(?<=# AOT ID:).*| [0-9a-f]{12}$", "", text, flags=re.MULTILINE)


def _in_a_process(name, gpu, folder):
    path = folder / f"{name}.{'absent' if gpu else 'real'}.txt"
    with tempfile.TemporaryDirectory() as cache:
        variables = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""} if gpu else {}
        command = [sys.executable, __file__, "--case", name, gpu]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, encoding="utf-8")
    path.write_text(done.stderr if done.returncode else done.stdout, encoding="utf-8")
    return None if done.returncode else done.stdout.splitlines()


def compare(gpu, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        texts = {name: [pool.submit(_in_a_process, name, each, folder) for each in ("", gpu)] for name in CASES}
        for name, futures in texts.items():
            real, absent = (each.result() for each in futures)
            if not (real and absent):
                print(f"{name}: failed; see {folder}", flush=True)
                continue
            changed = sum(line[0] in "+-" for line in list(difflib.unified_diff(real, absent, n=0))[2:])
            print(f"{name}: {len(real)} lines, {f'{changed} differ' if changed else 'the same'}", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        print(generate(*sys.argv[2:]))
    else:
        compare(sys.argv[1], Path(sys.argv[2]))
