"""Launches the rows of data/timings.csv whose kernels are code objects, as their own libraries launch them.

A row's `config` names a `file` in the folder of binaries, which book/manual/predict.md describes.
"""

import functools
import json
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from rooflab.emulator.dispatch import Dispatch, Pointer
from rooflab.emulator.memory import Memory
from rooflab.examine import Mode, examine
from rooflab.frontends.hip.toolchain import find_toolchain
from rooflab.hardware import find_gpu
from rooflab.isa.code_object import CodeObject


class Buffer(NamedTuple):
    nbytes: int


class Launch(NamedTuple):
    """`kernel` is a part of its name. `arguments` follow its parameters, or are `spaced` that many bytes apart."""

    grid: tuple
    block: tuple
    arguments: list
    kernel: str = ""
    spaced: int = 0
    lds_bytes: int = 0


def cdiv(a, b):
    return -(-a // b)


def aiter_bf16(M, N, K, tile, split, out_bytes, bias):
    row, locks = N * out_bytes, Buffer(4096) if split > 1 else 0
    tensors = [Buffer(M * row), 0, Buffer(2 * M * K), Buffer(2 * N * K), 1.0, 0.0]
    sizes = [row, 0, row, 0, 2 * K, 0, 2 * K, 0, M, N, K, split, int(out_bytes == 2)]
    arguments = [*tensors, *sizes, Buffer(2 * N) if bias else 0, int(bias), locks]
    yield Launch((cdiv(N, tile[1]), cdiv(M, tile[0]), split), (256,), arguments, spaced=16)


def aiter_fp4(M, N, K, tile):
    groups = cdiv(K, 256) * 8
    tensors = [Buffer(cdiv(M, 32) * 64 * N), 0, Buffer(M * K // 2), Buffer(N * K // 2), 1.0, 0.0]
    scales = [Buffer(cdiv(rows, 256) * 256 * groups) for rows in (M, N)]
    arguments = [*tensors, 0, 0, N, 0, K, 0, K, 0, M, N, K, *scales, groups, 0, groups, 0, 0]
    yield Launch((cdiv(N, tile[1]), cdiv(M, tile[0])), (256,), arguments, spaced=16)


def aiter_8_bits(M, N, K, tile, group=None):
    """With a `group`, each block of that size has a scale. Without, each row has one."""
    counts = [M, N // group, K // group] if group else [M, N, 1]
    scales = [Buffer(4 * rows * counts[2]) for rows in counts[:2]]
    tensors = [Buffer(2 * M * N), Buffer(M * K), Buffer(N * K), *scales, Buffer(4 * N)]
    arguments = [*tensors, M, N, K, K, K, 2 * N, 1, *(counts if group else [])]
    yield Launch((N // tile[1], cdiv(M, tile[0])), (256,), arguments, spaced=16)


def aiter_attention(batch, heads, kv_heads, tokens, causal):
    """The axes are batch, token, head and 128 values. A causal workgroup takes a short and a long block of queries."""
    q, kv = ([256 * count, 256, 256 * count * tokens] for count in (heads, kv_heads))
    tensors = [Buffer(batch * strides[2]) for strides in (q, q, kv, kv)]
    queries = [128**-0.5, tokens, q[0], 256 * q[0], *q[1:], heads // kv_heads]
    arguments = [*tensors, 0, *queries, *kv, 5, 0, tokens, 128, 128, heads, *kv, *q, *[0] * 14]
    yield Launch((cdiv(tokens, 512 if causal else 256), heads, batch), (512,), arguments, spaced=16)


def tensile(M, N, K, kernel, layout, tile, threads, stagger, mapping):
    """Matrices are column-major, with 32 elements after each column. `stagger` has the most steps, and their size."""
    shapes = [(M, N), (M, N), (K, M) if layout[0] == "T" else (M, K), (N, K) if layout[1] == "T" else (K, N)]
    strides = [(rows + 32, (rows + 32) * cols) for rows, cols in shapes]
    grid, steps = (cdiv(M, tile[0]), cdiv(N, tile[1])), stagger[0]
    while steps > 1 and K // tile[2] < steps * stagger[1]:
        steps //= 2
    rest = grid[1] % mapping or mapping
    values = {"Alpha": 1.0, "Beta": 0.0, "SizesFree": (M, N, 1), "SizesSum": K, "OrigStaggerUIter": max(0, steps - 1)}
    values |= {"NumWorkGroups0": grid[0], "NumWorkGroups1": grid[1], "NumFullBlocks": grid[1] // mapping}
    values |= {"WgmRemainder1": rest, "MagicNumberWgmRemainder1": 2**31 // rest + 1}
    for name, each in zip("DCAB", strides, strict=True):
        values |= {f"Address{name}": Buffer(2 * each[1]), f"Strides{name}": each, f"Tensor2dSize{name}": each[1]}
    yield Launch(grid, (threads,), values, kernel)


def sgemm(N, block, tile, sizes=1):
    arguments = [Buffer(4 * N * N) for _ in "abc"] + [N] * sizes + [1.0, 0.0]
    yield Launch((N // tile, N // tile), block, arguments)


def laplacian(n, block, rows, x_last=False, parts=1):
    x, y, z = (cdiv(size, threads) for size, threads in zip((n, n // rows // parts, n), block, strict=True))
    for part in range(parts):
        arguments = [Buffer(8 * n**3), Buffer(8 * n**3), n, n, n, 1.0, 1.0, 1.0, -6.0, part * n // parts]
        yield Launch((y, z, x) if x_last else (x, y, z), block, arguments, "laplacian")


def hip_sum(n, version, blocks):
    is_atomic = version.startswith("atomic")
    arguments = [Buffer(4 * n), Buffer(4 if is_atomic else 4 * blocks), n]
    yield Launch((blocks,), (256,), arguments, version, lds_bytes=1024)
    if not is_atomic:
        yield Launch((1,), (256,), [Buffer(4 * blocks), Buffer(4), blocks], version, lds_bytes=1024)


def hip_softmax(rows, cols, version):
    whole, column = Buffer(4 * rows * cols), Buffer(4 * rows)
    tensors = [whole, column], [whole, column, whole, column], [whole, column, whole]
    if version == "fused":
        tensors = ([whole, whole],)
    stages = {  # The blocks of each kernel
        "thread a row": {"thread_max": rows // 256, "thread_powers": rows // 256, "divide_each": rows * cols // 256},
        "block a row": {"row_max": rows, "row_powers": rows, "divide_row": rows},
        "fused": {"row_softmax": rows},
    }
    for (kernel, blocks), given in zip(stages[version].items(), tensors, strict=True):
        yield Launch((blocks,), (256,), [*given, cols], kernel, lds_bytes=1024)


def hip_matmul(M, N, K, version, side):
    arguments = [Buffer(4 * M * K), Buffer(4 * K * N), Buffer(4 * M * N), M, N, K]
    yield Launch((N // side, M // side), (side, side), arguments, version)


_LAUNCHERS = aiter_bf16, aiter_fp4, aiter_8_bits, aiter_attention, tensile, sgemm, laplacian
LAUNCHERS = {each.__name__: each for each in (*_LAUNCHERS, hip_sum, hip_softmax, hip_matmul)}


@functools.lru_cache(maxsize=2)
def code_object(path, arch):
    """Without a `path`, that of timed_kernels.hip."""
    if path:
        return CodeObject(path.read_bytes(), arch)
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("timed_kernels.hip"), Path(folder, "kernels.co")
        options = ["-std=c++17", "--cuda-device-only", f"--offload-arch={arch}"]
        subprocess.run([*find_toolchain().command, *options, source, "-o", built], check=True)
        return CodeObject(built.read_bytes(), arch)


def packed(value, size):
    if isinstance(value, tuple):
        return struct.pack(f"<{len(value)}I", *value)
    if isinstance(value, float):
        return struct.pack("<d" if size == 8 else "<f", value).ljust(size, b"\0")
    return value.to_bytes(size, "little")


def dry_run(launch, kernels, gpu):
    kernel = kernels[launch.kernel if launch.kernel in kernels else next(n for n in kernels if launch.kernel in n)]
    given = [each for each in kernel.parameters if not each.kind.startswith("hidden")]
    places, values = [(each.offset, each.size) for each in given], launch.arguments
    if isinstance(values, dict):
        values = [values.get(each.name, 0) for each in given]
    if launch.spaced:
        places = [(number * launch.spaced, launch.spaced) for number in range(len(values))]
    memory, pointers, arguments = Memory(), [], bytearray(sum(places[-1]))
    for (offset, size), value in zip(places, values, strict=False):
        if isinstance(value, Buffer):
            pointers.append(Pointer(f"argument at {offset}", value := memory.allocate(value.nbytes).address))
        arguments[offset : offset + size] = packed(value, size)
    grid, block = ((*each, 1, 1)[:3] for each in (launch.grid, launch.block))
    dispatch = Dispatch(grid, block, launch.lds_bytes, bytes(arguments), pointers)
    return examine(kernel, dispatch, gpu, memory, mode=Mode(dry=True))


def results(row, folder):
    """One for each of the row's launches."""
    gpu, options = find_gpu(row["gpu"]), json.loads(row["shape"]) | json.loads(row["config"])
    file = options.pop("file", None)
    kernels = code_object(file and folder / file, gpu.arch)
    return [dry_run(launch, kernels, gpu) for launch in LAUNCHERS[row["kernel"]](**options)]
