"""CUDA graphs: a capture runs nothing, and a replay does the recorded work on what the tensors hold then."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def add(x, y, n, amount):
    i = tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i, i < n) + amount, i < n)


def added(x, amount=1.0, out=None, n=None):
    out = torch.empty_like(x) if out is None else out
    add[(1,)](x, out, n or x.numel(), amount)
    return out


def ones():
    return torch.ones(32, device="cuda")


def test_a_capture_runs_nothing_and_each_replay_sees_the_present_values(emulate):
    def script():
        x, calls, host, graph = ones(), ones() - 1, torch.tensor(2.0), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            added(calls, out=calls)
            y = added(x * host).relu_()[torch.arange(4, device="cuda")] + torch.zeros(4, device="cuda")
            noise, half = torch.rand(4, device="cuda"), torch.nn.functional.layer_norm(x.half(), (32,))
            x[0] = 5.0
            host += 1  # The host's work is done now, and the product above keeps its number.
        assert calls[0] == 0 and x[0] == 1 and host == 3
        graph.replay()
        first = noise.clone()
        assert y.tolist() == [3] * 4 and y.is_cuda and x[0] == 5 and not half.any()
        x[1:] = -7
        graph.replay()
        assert y.tolist() == [11, 0, 0, 0] and calls[0] == 2 and host == 3 and not torch.equal(first, noise)

    report = emulate(script)
    assert report.passed and sum(each["calls"] for each in report.launches) == 4, report


def test_a_result_is_unwritten_until_the_first_replay(emulate, rules):
    def script():
        x = added(ones())
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            y = x + 1
        return y.sum().item()

    assert rules(emulate(script)) == {"uninitialized"}


def test_a_fault_shows_in_the_replay(emulate, rules):
    def script(replays):
        x, graph = added(ones()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            added(x, n=40)
        for _ in range(replays):
            graph.replay()

    assert rules(emulate(script, 1)) == {"out-of-bounds"}
    assert emulate(script, 0).passed


def test_an_input_that_was_freed_is_noticed(emulate):
    def script(is_kept):
        kept, graph = [ones()], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            added(kept[0][:8])
        if not is_kept:
            kept.clear()
        graph.replay()

    assert emulate(script, True).passed and "freed after the capture" in repr(emulate(script, False))


def two_graphs(shares, has_temporaries=True):
    x, first, second = ones(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        y = added(x * 2 if has_temporaries else x)
    with torch.cuda.graph(second, pool=first.pool() if shares else None):
        z = added(x, 5.0)
    return x, (first, second), (y, z)


@pytest.mark.parametrize(
    ("order", "shares", "has_temporaries", "outcome"),
    [
        ((1, 0), True, True, "incomplete"), ((1, 0, 1), True, True, "passed"), ((0, 1), True, True, "passed"),
        ((1, 0), False, True, "passed"), ((1, 0), True, False, "passed"),
    ],
)  # fmt: skip
def test_a_replay_may_overwrite_the_output_of_a_later_graph_in_its_pool(
    emulate, order, shares, has_temporaries, outcome
):
    def script():
        _, graphs, outputs = two_graphs(shares, has_temporaries)
        for number in order:
            graphs[number].replay()
        assert sum(outputs).tolist() == [8 + has_temporaries] * 32

    report = emulate(script)
    assert report.outcome == outcome and ("may overwrite it" in repr(report)) == (outcome != "passed"), report


@pytest.mark.parametrize("waits", [True, False])
def test_graphs_of_one_pool_must_not_run_at_once(emulate, waits):
    def script():
        (_, graphs, _), side = (kept := two_graphs(True)), torch.cuda.Stream()
        graphs[0].replay()
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            graphs[1].replay()
        del kept

    assert emulate(script).outcome == ("passed" if waits else "incomplete")


@pytest.mark.parametrize("waits", [True, False])
def test_branches_race_unless_one_waits_for_the_other(emulate, rules, waits):
    def script():
        x, y, z, side, graph = ones(), ones(), ones(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            side.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                added(x, out=y)
            if waits:
                main.wait_stream(side)
            added(y, out=z)
            main.wait_stream(side)
        graph.replay()
        graph.replay()
        assert z[0] == 3

    report = emulate(script)
    assert (rules(report), report.stopped) == (set() if waits else {"race"}, None)


def test_misuse_raises_as_on_a_card(emulate):
    def script():
        x, side = added(ones()), torch.cuda.Stream()
        with pytest.raises(RuntimeError, match="without a preceding"):
            torch.cuda.CUDAGraph().replay()
        with pytest.raises(RuntimeError, match="non-default stream"):
            torch.cuda.CUDAGraph().capture_begin()
        with pytest.raises(RuntimeError, match="unjoined"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                added(x)
        for waits in (lambda: x[x > 0], lambda: torch.ones(4).cuda(), lambda: torch.tensor([1], device="cuda")):
            with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
                waits()

    assert (report := emulate(script)).passed, report


def test_a_pinned_tensor_is_copied_at_each_replay(emulate):
    def script():
        given, taken, graph = torch.ones(32).pin_memory(), torch.zeros(32).pin_memory(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            taken.copy_(added(given.to("cuda", non_blocking=True)), non_blocking=True)
        given.fill_(4)
        graph.replay()
        torch.cuda.synchronize()
        assert taken.tolist() == [5] * 32

    assert (report := emulate(script)).passed, report


def test_graphed_callables_train_and_the_timer_replays(emulate):
    class Shifted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: added(x))
        backward = staticmethod(lambda ctx, grad: added(grad.contiguous(), 0.0))

    class Model(torch.nn.Linear):
        def forward(self, x):
            return Shifted.apply(super().forward(x)).square()

    def script():
        plain, graphed = Model(4, 4).cuda(), Model(4, 4).cuda()
        graphed.load_state_dict(plain.state_dict())
        torch.cuda.make_graphed_callables(graphed, (torch.zeros(2, 4, device="cuda"),))
        for _ in range(2):
            x = torch.randn(2, 4, device="cuda")
            for model in (plain, graphed):
                model.zero_grad()
                model(x).sum().backward()
            torch.testing.assert_close(graphed.weight.grad, plain.weight.grad)
        calls = ones() - 1
        triton.testing.do_bench_cudagraph(lambda: added(calls, out=calls))
        assert calls[0] == 2

    assert (report := emulate(script)).passed, report


def test_the_gpus_generator_has_a_seed_and_an_offset(emulate):
    def script():
        added(ones())
        torch.manual_seed(7)
        generator = torch.cuda.default_generators[0]
        assert generator.get_state().view(torch.int64).tolist() == [7, 0]
        first, state = torch.rand(4, device="cuda"), torch.cuda.get_rng_state()
        generator.set_offset((offset := generator.get_offset()) + 8)
        assert generator.get_offset() == offset + 8 > 8
        assert not torch.equal(second := torch.rand(4, device="cuda"), first)
        other = torch.Generator("cuda").set_state(state)
        assert torch.equal(torch.rand(4, device="cuda", generator=other), second)

    assert (report := emulate(script)).passed, report
