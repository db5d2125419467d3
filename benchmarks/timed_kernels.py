"""The kernels whose times data/timings.csv holds, written from their sources' descriptions.

`launch(row)` makes a row's launch. No branch depends on a value, so only indices are filled.
"""

import json

import torch
import triton
import triton.language as tl

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@triton.jit
def tile_of(tiles_m, tiles_n, GROUP_M: tl.constexpr, XCDS: tl.constexpr):
    tile = tl.program_id(0)
    if XCDS > 1:
        tiles, xcd = tiles_m * tiles_n, tile % XCDS
        tile = xcd * (tiles // XCDS) + tl.minimum(xcd, tiles % XCDS) + tile // XCDS
    if GROUP_M == 1:
        m, n = tile // tiles_n, tile % tiles_n
    else:
        first, rest = tile // (GROUP_M * tiles_n) * GROUP_M, tile % (GROUP_M * tiles_n)
        rows = tl.minimum(tiles_m - first, GROUP_M)
        m, n = first + rest % rows, rest // rows
    return m, n


@triton.jit
def matmul(
    a_ptr, b_ptr, c_ptr, M, N, K, stride_bk, stride_bn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EDGES: tl.constexpr,
    GROUP_M: tl.constexpr = 1, XCDS: tl.constexpr = 1, cache_modifier: tl.constexpr = "",
):  # fmt: skip
    """`EDGES` is "mask" for masks on every axis, "wrap" for offsets modulo M and N, or "even" if K has no mask."""
    m, n = tile_of(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), GROUP_M, XCDS)
    tl.assume(m >= 0)
    tl.assume(n >= 0)
    rm, rn, rk = m * BLOCK_M + tl.arange(0, BLOCK_M), n * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + ((rm if EDGES == "mask" else rm % M)[:, None] * K + rk[None, :])
    b_ptrs = b_ptr + (rk[:, None] * stride_bk + (rn if EDGES == "mask" else rn % N)[None, :] * stride_bn)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(tl.cdiv(K, BLOCK_K)):
        in_k = rk < K - k * BLOCK_K
        if EDGES == "mask":
            a = tl.load(a_ptrs, (rm < M)[:, None] & in_k[None, :], 0.0)
            b = tl.load(b_ptrs, in_k[:, None] & (rn < N)[None, :], 0.0)
        elif EDGES == "wrap":
            a = tl.load(a_ptrs, in_k[None, :], 0.0)
            b = tl.load(b_ptrs, in_k[:, None], 0.0, cache_modifier=cache_modifier)
        else:
            a = tl.load(a_ptrs)
            b = tl.load(b_ptrs, cache_modifier=cache_modifier)
        acc = tl.dot(a, b, acc, input_precision="ieee")
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * stride_bk
    tl.store(c_ptr + rm[:, None] * N + rn[None, :], acc, (rm < M)[:, None] & (rn < N)[None, :])


@triton.jit
def w4a16(
    x_ptr, w_ptr, scale_ptr, y_ptr, M, N, K, words, groups, group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each int32 holds eight weights along K: the even ones in its low half, the odd ones in its high half."""
    rm, rn = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    shifts = tl.arange(0, BLOCK_K) % 8 // 2 * 4 + tl.arange(0, BLOCK_K) % 2 * 16
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(tl.cdiv(K, BLOCK_K)):
        rk, rw = k * BLOCK_K + tl.arange(0, BLOCK_K), k * (BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8)
        x = tl.load(x_ptr + rm[:, None] * K + rk[None, :], (rm < M)[:, None] & (rk < K)[None, :], 0.0)
        w = tl.load(w_ptr + rn[:, None] * words + rw[None, :], (rn < N)[:, None] & (rw < words)[None, :], 0)
        for _ in tl.static_range(3):
            w = tl.interleave(w, w)
        scale = tl.load(scale_ptr + rn * groups + k * BLOCK_K // group, rn < N, 1.0)
        acc += tl.dot(x, tl.trans((((w >> shifts[None, :]) & 15) - 8).to(scale.dtype) * scale[:, None]))
    tl.store(y_ptr + rm[:, None] * N + rn[None, :], acc, (rm < M)[:, None] & (rn < N)[None, :])


@triton.jit
def attention(
    q_ptr, k_ptr, v_ptr, out_ptr, sum_ptr, max_ptr, tokens, total, scale, D: tl.constexpr, BLOCK: tl.constexpr
):
    """The first FlashAttention: causal, masked in every block, and normalised at every step."""
    block, head = tl.program_id(0), tl.program_id(1) * tokens
    rows, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)
    tile = (head + rows)[:, None].to(tl.int64) * D + dims[None, :]
    q = tl.load(q_ptr + tile)
    top, weight = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, (block + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at, inside = (head + keys)[:, None].to(tl.int64) * D + dims[None, :], (head + keys < total)[:, None]
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + at, inside))) * scale
        scores = tl.where(rows[:, None] >= keys[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        kept, p = weight * tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, weight = new_top, kept + tl.sum(p, 1)
        inverse = 1.0 / weight
        acc *= (kept * inverse)[:, None]
        acc += tl.dot((p * inverse[:, None]).to(q.dtype), tl.load(v_ptr + at, inside))
    tl.store(sum_ptr + head + rows, weight)
    tl.store(max_ptr + head + rows, top)
    tl.store(out_ptr + tile, acc, (head + rows < total)[:, None])


@triton.jit
def add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, mask) + tl.load(y_ptr + offsets, mask), mask)


@triton.jit
def rmsnorm(x_ptr, weight_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    offsets, row = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * cols
    mask = offsets < cols
    x = tl.load(x_ptr + row + offsets, mask, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / cols + 1e-6)
    tl.store(out_ptr + row + offsets, normed * tl.load(weight_ptr + offsets, mask), mask)


@triton.jit
def softmax(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    offsets, row = tl.arange(0, BLOCK), tl.program_id(0) * cols
    x = tl.load(x_ptr + row + offsets, offsets < cols, float("-inf"))
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(out_ptr + row + offsets, powers / tl.sum(powers, 0), offsets < cols)


@triton.jit
def rope(x_ptr, angle_ptr, pos_ptr, tokens, token_stride, head_stride, ROWS: tl.constexpr, D: tl.constexpr):
    """Turns back each pair of neighbours, in place. Each token's row of `angle_ptr` has a cosine and a sine a pair."""
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, D)
    live = rows < tokens
    at = x_ptr + rows[:, None] * token_stride + tl.program_id(1) * head_stride + dims[None, :]
    x = tl.load(at, live[:, None], 0.0).to(tl.float32)
    pair = angle_ptr + tl.load(pos_ptr + rows, live, 0)[:, None] * D + (dims // 2 * 2)[None, :]
    cos = tl.load(pair, live[:, None], 0.0)
    sin = tl.load(pair + 1, live[:, None], 0.0)
    cross = tl.where(dims[None, :] % 2 == 0, -x * sin, x * sin)
    cross = tl.reshape(tl.flip(tl.reshape(cross, (ROWS, D // 2, 2)), 2), (ROWS, D))
    tl.store(at, x * cos + cross, live[:, None])


def launch(row, device="meta"):
    kernel, shape, config = row["kernel"], json.loads(row["shape"]), json.loads(row["config"])

    def empty(*size, dtype=DTYPES[row["dtype"]]):
        return torch.empty(size, dtype=dtype, device=device)

    if kernel == "add":
        n = shape["n"]
        add[(triton.cdiv(n, config["BLOCK"]),)](empty(n), empty(n), empty(n), n, **config)
    elif kernel == "rmsnorm":
        rows, cols = shape["rows"], shape["cols"]
        rmsnorm[(rows,)](empty(rows, cols), empty(cols), empty(rows, cols), cols, **config)
    elif kernel == "softmax":
        rows, cols = shape["rows"], shape["cols"]
        softmax[(rows,)](empty(rows, cols), empty(rows, cols), cols, **config)
    elif kernel == "rope":
        tokens, heads = shape["tokens"], shape["heads"]
        x, angles = empty(tokens, heads, 192)[..., -64:], empty(tokens, 64, dtype=torch.float32)
        grid, positions = (tokens // config["ROWS"], heads), torch.arange(tokens)
        rope[grid](x, angles, positions, tokens, x.stride(0), x.stride(1), D=64, **config)
    elif kernel == "attention":
        heads, tokens, D = shape["heads"], shape["tokens"], shape["D"]
        tensors = [empty(heads, tokens, D) for _ in "qkvo"] + [empty(heads, tokens, dtype=torch.float32) for _ in "lm"]
        attention[tokens // config["BLOCK"], heads](*tensors, tokens, heads * tokens, 0.2, D, **config)
    else:
        M, N, K = shape["M"], shape["N"], shape["K"]
        down, across = triton.cdiv(M, config["BLOCK_M"]), triton.cdiv(N, config["BLOCK_N"])
        x, y = empty(M, K), empty(M, N, dtype=torch.float16) if kernel == "matmul" else empty(M, N)
        if kernel == "w4a16":
            w, groups = empty(N, K // 8, dtype=torch.int32), K // shape["group"]
            w4a16[down, across](x, w, empty(N, groups), y, M, N, K, K // 8, groups, shape["group"], **config)
        elif kernel == "linear":
            edges = "wrap" if K % config["BLOCK_K"] else "even"
            matmul[(down * across,)](x, empty(N, K), y, M, N, K, 1, K, EDGES=edges, XCDS=8, **config)
        else:
            edges = "mask" if kernel == "masked_matmul" else "wrap"
            matmul[(down * across,)](x, empty(K, N), y, M, N, K, N, 1, EDGES=edges, **config)
