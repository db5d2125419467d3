"""A large tensor of which little is touched takes little memory, and is checked like any other."""

import psutil
import pytest
import torch

from rooflab.frontends.torch.pools import HAS_POOLS

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(not HAS_POOLS, reason="needs Linux's memory files")
PAGES, FAR = 2**26, 2**26 - 3  # 32 GiB of fp16 in pages of 256.


@triton.jit
def move_page(pool, source, target):
    i = tl.arange(0, 256)
    tl.store(pool + target.to(tl.int64) * 256 + i, tl.load(pool + source.to(tl.int64) * 256 + i) + 1)


def pool(make=torch.empty, *args):
    return make((PAGES, 256), *args, device="cuda", dtype=torch.float16)


@pytest.mark.parametrize(
    "make", [pool, lambda: pool(torch.zeros), lambda: pool(torch.randn), lambda: pool().new_ones(PAGES, 256)]
)
def test_only_what_is_written_takes_memory(emulate, make):
    def script():
        before, cache, pages = psutil.Process().memory_info().rss, make(), torch.tensor([5, FAR], device="cuda")
        cache[pages[:1]] = torch.full((1, 256), 2.0, device="cuda", dtype=torch.float16)
        cache[7] = 4
        move_page[(1,)](cache, 5, FAR)
        assert cache[pages].mean(1).tolist() == [2, 3] and cache[7].sum() == 1024 and cache.is_cuda
        return psutil.Process().memory_info().rss - before

    report = emulate(script)
    assert report.passed and report.result < 2**29, report


def test_a_pool_holds_what_it_was_made_with(emulate):
    def script():
        made = pool(torch.zeros), pool(torch.full, 3), torch.ones_like(pool()), pool()
        return [each[FAR, 9:10].tolist()[0] for each in made], pool(torch.randn)[FAR].float().std().item()

    (*values, poison), spread = emulate(script).result
    assert values == [0, 3, 1] and poison != poison and 0.8 < spread < 1.2


@pytest.mark.parametrize("take", [lambda cache: cache[FAR], lambda cache: cache[torch.tensor([FAR], device="cuda")]])
def test_an_unwritten_page_is_followed(emulate, rules, take):
    def script():
        move_page[(1,)](cache := pool(), 5, FAR)
        return take(cache).sum().item()

    assert rules(emulate(script)) == {"uninitialized"}


def test_work_on_all_of_it_is_refused(emulate, monkeypatch):
    monkeypatch.setattr("rooflab.frontends.torch.values.free_memory", lambda: 2**33)
    report = emulate(lambda: pool(torch.zeros).float())
    assert report.outcome == "incomplete" and "too large to emulate" in report.stopped
