"""The rule `missing-other`."""

import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import compile_launches


@triton.jit
def combine(x, y, n, HOW: tl.constexpr):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    at = rows * 32 + columns
    tile = tl.load(x + at, columns < n, 0.0) if HOW == "other" else tl.load(x + at, columns < n)
    if HOW == "selected":
        tile = tl.where(columns < n, tile, 0.0)
    if HOW == "left":
        result = tl.dot(tile, tl.load(y + at))
    elif HOW == "right":
        result = tl.dot(tl.load(y + at), tile)
    elif HOW == "transposed":
        result = tl.dot(tl.load(y + at), tl.trans(tile))
    elif HOW == "all":
        result = tl.sum(tile)
    else:
        result = tl.sum(tile * tile, 0 if HOW == "down" else 1, keep_dims=True)
    tl.store(y + 1024 + at, result, columns < n)


@pytest.mark.parametrize("how", ["across", "all", "left", "transposed", "other", "selected", "down", "right"])
def test_only_masked_lanes_that_mix_with_the_others_count(how):
    x, y = torch.zeros(1024, dtype=torch.float16), torch.zeros(2048, dtype=torch.float16)
    (launch,) = compile_launches(lambda x, y: combine[(1,)](x, y, 20, how), x, y, gpu="gfx942")
    found = [each.source[:6] for each in launch.findings if each.rule == "missing-other"]
    assert found == ["tile ="] * (how in ("across", "all", "left", "transposed"))
