"""Under torch.compile the kernels that Inductor generates for the card are checked, and no fallback passes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rooflab

THIS = Path(__file__).read_text(encoding="utf-8").splitlines()
# Without it, each elementwise kernel has five configurations to compile.
ONE_CONFIGURATION = {"triton.autotune_pointwise": False}


def line_of(text):
    return next(number for number, line in enumerate(THIS, 1) if text in line and "line_of" not in line)


def said(report, status):
    return " ".join(each["text"] for each in report.account if each["status"] == status)


def random(*shape, dtype=torch.float32, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to("cuda", dtype).requires_grad_(grad)


def compiled(function, **options):
    return torch.compile(function, options=ONE_CONFIGURATION | options.pop("options", {}), **options)


def agree(function, *args, reference=None, tolerance=1e-4, **options):
    """The compiled function's result, and its gradients, are those of eager torch."""
    results = [compiled(function, **options)(*args), (reference or function)(*args)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    if leaves := [each for each in args if each.requires_grad]:
        grads = [torch.autograd.grad(each, leaves, random(*each.shape, dtype=each.dtype)) for each in results]
        torch.testing.assert_close(*grads, atol=tolerance, rtol=tolerance)


@triton.jit
def _scaled(value):
    return 2 * value


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr, MASKED: tl.constexpr, PTX: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    if PTX:
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [value], tl.float32, True, 1)
    tl.store(y + at, _scaled(value), (at < n) | (not MASKED))


def doubled(x, programs=None, masked=True, ptx=False):
    y = torch.empty_like(x)
    with torch.cuda.device(x.device):
        double[lambda meta: (programs or triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x), MASKED=masked, PTX=ptx)
    return y


def test_forward_and_backward_with_dynamic_shapes_and_a_graph_break(command):
    def model(x, w):
        assert x.is_cuda and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 4)
        scaled = x[:, 1:] * w * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8, 9], device=x.device)
        scaled = torch.where(scaled > 0, scaled * torch.tensor(0.5, device="cuda"), torch.tensor(2.0).cuda())
        torch._dynamo.graph_break()
        return scaled.softmax(-1)

    def step():
        for rows in (5, 7):
            agree(model, random(rows, 10, grad=True), random(9, grad=True), dynamic=True)

    report = command(step)
    assert report.passed and not said(report, "named")
    operators = {name for launch in report.launches for name in launch["operators"]}
    assert {"aten._softmax", "aten._softmax_backward_data", "aten.slice_backward"} <= operators
    forward = [each for each in report.launches if "aten._softmax_backward_data" not in each["operators"]]
    softmax = [each for each in forward if "aten._softmax" in each["operators"]]
    assert len({each["file"] for each in softmax}) == 1 and {each["arguments"]["xnumel"] for each in softmax} == {5, 7}


def test_a_finding_names_the_generated_line_and_the_models(command):
    def model(table, rows):
        return table[rows].relu()

    report = command(lambda: torch.compile(model)(random(8, 64), torch.tensor([1, 8], device="cuda")))
    wrong = [each for each in report.launches if any(found["rule"] == "out-of-bounds" for found in each["findings"])]
    assert report.outcome == "failed" and len(wrong) == len(report.launches) == wrong[0]["autotune"]["configs"] > 1
    assert "tl.load" in wrong[0]["findings"][0]["source"] and wrong[0]["operators"] == ("aten.index", "aten.relu")
    finding = repr(report).partition("error: out-of-bounds")[2]
    assert f"test_torch_compile.py:{line_of('table[rows].relu()')}" in finding and "aten.index" in finding


def test_a_wrong_index_within_the_tensor_is_found_although_rocm_drops_the_assertion(emulate, rules):
    def script(*columns):
        add, table = compiled(lambda table, at: table.scatter_add_(1, at, at * 0 + 1.0)), torch.ones(2, 8).cuda()
        for column in columns:
            add(table, torch.tensor([[0, column]], device="cuda"))
        assert table.sum() == 16 + 2 * len(columns)

    assert emulate(script, 7, 3).passed
    report = emulate(script, 7, 15)
    assert rules(report) == {"device-assert"} and not report.stopped
    assert "leaves this check out on ROCm" in repr(report)


def test_a_users_kernel_in_a_graph_is_checked_at_its_own_lines(command):
    def run(**options):
        report = command(lambda: compiled(lambda x: doubled(x, **options), fullgraph=True)(random(200)))
        errors = [each for launch in report.launches for each in launch["findings"] if each["severity"] == "error"]
        return report.outcome, {(each["rule"], Path(each["file"]).name, each["line"]) for each in errors}

    name = Path(__file__).name
    assert run() == ("passed", set())
    assert run(masked=False) == ("failed", {("out-of-bounds", name, line_of("(not MASKED)"))})
    with torch._dynamo.config.patch(suppress_errors=True):
        assert run(ptx=True) == ("failed", {("compile-error", name, line_of("tanh.approx"))})


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_another_backend_still_launches_the_users_kernels(command, backend):
    def overrun(y: torch.Tensor) -> None:
        double.fn[(2,)](y, y, len(y), 128, MASKED=False, PTX=False)

    operator = torch.library.custom_op("rooflab_test::overrun", overrun, mutates_args=["y"], device_types="cuda")
    for function in (lambda x: doubled(x, masked=False), lambda x: operator(x + 1) or operator(x)):
        assert command(lambda: torch.compile(function, backend=backend)(random(200))).outcome == "failed"  # noqa: B023


def test_a_configuration_that_the_first_one_hides_is_found(emulate, rules):
    report = emulate(lambda: compiled(lambda x: doubled(x, programs=2))(random(200)).tolist())
    assert rules(report) == {"configs-disagree"}


def test_a_buffer_that_inductor_would_reuse_does_not_hide_an_unwritten_result(emulate, rules):
    def model(x):
        first = doubled(x + 1)
        double.fn[(1,)](first, second := torch.empty_like(x), len(x), 128, MASKED=True, PTX=False)
        return second

    assert rules(emulate(lambda: compiled(model)(random(200)).sum().item())) == {"uninitialized"}


def test_a_fallback_to_eager_is_incomplete_and_named(emulate):
    def broken(graph, inputs):
        raise ValueError("no backend today")

    def suppressed():
        with torch._dynamo.config.patch(suppress_errors=True):
            return doubled(torch.compile(lambda x: x + 1, backend=broken)(random(200)))

    def too_often():
        add = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        with torch._dynamo.config.patch(recompile_limit=1):
            return doubled(add(random(200))), add(random(100))

    def waiting():
        return doubled(torch.compile(lambda x: torch.cuda.synchronize() or x + 1, backend="eager")(random(200)))

    def without_dynamo():
        graph = torch.fx.symbolic_trace(lambda x: (x + 1,))
        with pytest.raises(rooflab.RooflabError):
            torch._dynamo.lookup_backend("aot_eager")(graph, [doubled(random(200))])

    for script, words in (
        (suppressed, "no backend today"),
        (too_often, "recompile limit"),
        (waiting, f":{line_of('synchronize() or')} uses"),
        (without_dynamo, "without"),
    ):
        report = emulate(script)
        assert report.outcome == "incomplete" and words in said(report, "unchecked") and not report.stopped
    with torch._dynamo.config.patch(disable=True):
        report = emulate(lambda: torch.compile(doubled)(random(200)))
    assert report.passed and "turned off" in said(report, "named")


def test_a_torch_that_cannot_be_set_up_is_incomplete_with_the_reason(emulate, monkeypatch):
    from torch._inductor.fx_passes import pad_mm

    monkeypatch.delattr(pad_mm, "_should_pad")
    report = emulate(lambda: (doubled(random(200)), torch.compile(torch.sin)(random(200))))
    assert report.outcome == "incomplete" and "_should_pad" in said(report, "unchecked")
    assert torch.__version__ in said(report, "unchecked")


def test_each_card_gets_its_own_code_and_torch_is_left_as_found(tmp_path, monkeypatch):
    from torch._inductor import config, template_heuristics
    from torch._inductor.runtime.hints import TRITON_MAX_BLOCK

    def state():
        heuristics = dict(template_heuristics.registry._TEMPLATE_HEURISTIC_REGISTRY)
        settings = config.layout_optimization, config.fx_graph_cache, dict(TRITON_MAX_BLOCK)
        return dict(os.environ), heuristics, settings, torch.accelerator.current_accelerator()

    def run():
        sine(random(300))
        return config.layout_optimization

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    sine, before = compiled(lambda x: x.sin()), state()
    report = rooflab.inspect(run, gpu=["mi300x", "rx9070xt", "h100-sxm"])
    assert report.passed and report.results == {"mi300x": False, "rx9070xt": False, "h100-sxm": True}
    for launch, target in zip(report.launches, ("'gfx942'", "'gfx1201'", "90"), strict=True):
        assert f"cc={target}" in Path(launch["file"]).read_text(encoding="utf-8")
        assert Path(launch["file"]).is_relative_to(tmp_path / "rooflab" / launch["gpu"])
    assert state() == before and [each.name for each in tmp_path.iterdir()] == ["rooflab"]
    assert not list(tmp_path.rglob("*.best_config")) and not list(tmp_path.rglob("fxgraph"))


def test_code_for_the_host_does_not_serve_the_gpu(emulate):
    devices = []

    def backend(graph, inputs):
        devices.append(next(iter(graph.graph.nodes)).meta["example_value"].device.type)
        return graph

    function = torch.compile(lambda x: x + 1, backend=backend)
    function(torch.ones(4))
    emulate(lambda: [function(torch.ones(4, device=device)) for device in ("cpu", "cuda", "cpu", "cuda")])
    assert devices == ["cpu", "cpu", "cuda"]


def test_a_constant_stays_on_the_gpu_and_a_fused_operator_stays_whole(emulate):
    def model(x):
        return F.rms_norm(x, (16,)), torch.tensor(0.5, device="cuda").exp(), x * 0

    def step():
        x = random(4, 16)
        torch.testing.assert_close(compiled(model)(x), model(x))  # It compares their devices too.

    report = emulate(step)
    assert report.passed and any("aten._fused_rms_norm" in each["operators"] for each in report.launches)


def test_the_pattern_matcher_and_attention_choose_the_gpus_operators(command):
    def by_hand(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v

    def step():
        agree(by_hand, *random(3, 2, 2, 8, 16, dtype=torch.float16), tolerance=5e-3)
        inputs = [random(1, heads, 8, 16, dtype=torch.float16, grad=True) for heads in (4, 2, 2)]
        agree(
            lambda *qkv: 2 * F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
            *inputs,
            tolerance=1e-2,
        )
        inputs = [*(random(1, 2, 8, 16, grad=True) for _ in "qkv"), random(8, 8)]
        agree(F.scaled_dot_product_attention, *inputs)

    report = command(step)
    assert report.passed
    if report.launches[0]["evidence"] == "compiled":
        calls = {
            (each["operator"].removeprefix("aten._scaled_dot_product_"), each["shapes"][:8])
            for each in report.operators
        }
        assert {("flash_attention", "2x2x8x16"), ("flash_attention", "1x4x8x16")} <= calls
        assert "efficient_attention_backward" in dict(calls)


def test_every_matmul_template_is_checked_and_one_is_in_the_graph(command):
    def step():
        a, b = random(32, 32, dtype=torch.float16), random(32, 16, dtype=torch.float16)
        agree(lambda a, b: (a @ b).relu(), a, b, tolerance=1e-2, options={"max_autotune_gemm": True})

    report = command(step)
    *tried, fused = report.launches
    assert report.passed and len(tried) == tried[0]["autotune"]["configs"] > 1
    assert fused["operators"] == ("aten.mm", "aten.relu") and fused["matrix_instructions"]
    if fused["evidence"] == "compiled":
        assert fused["config"] == min(tried, key=lambda each: each["predicted_us"])["config"]
        assert [each["kernel"] for each in report.kernels] == [fused["kernel"]]


def test_a_steps_shares_include_torchs_operators_at_their_floors(inspect):
    def step():
        layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda").half()
        x = torch.randn(2048, 4096, device="cuda", dtype=torch.float16)
        with torch.no_grad():
            hidden = layer(x)
            return doubled(hidden.view(-1)).view_as(x) + x

    report, card = inspect(step), rooflab.find_gpu("mi300x")
    product, addition = report.operators
    assert (product["operator"], product["line"], product["bound"]) == ("aten.mm", line_of("= layer(x)"), "matrix")
    assert product["floor_us"] == pytest.approx(2 * 2048 * 4096**2 / card.peak("fp16") / 1e6)
    assert addition["floor_us"] == pytest.approx(3 * 2 * 2048 * 4096 / card.bandwidth_gb_s / 1e3)
    total = product["floor_us"] + addition["floor_us"] + report.kernels[0]["predicted_us"]
    [row] = [line for line in repr(report).splitlines() if line.startswith("aten.mm")]
    assert "(torch)" in row and f" {product['floor_us'] / total:.0%} " in row


def test_a_run_without_torch_compile_does_not_load_inductor():
    script = "import rooflab, sys; rooflab.inspect(lambda: None, gpu='mi300x'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "rooflab.frontends.inductor.install" in loaded and "torch._inductor.lowering" not in loaded


@pytest.mark.wide
@pytest.mark.parametrize("gpu", ["mi300x", "rx9070xt"])
def test_flex_attention_forward_and_backward(gpu):
    def step(**kernel_options):
        mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 2, 128, 128, device="cuda")
        agree(
            lambda *qkv: flex_attention(*qkv, block_mask=mask, kernel_options=kernel_options),
            *(random(1, 2, 128, 32, dtype=torch.float16, grad=True) for _ in "qkv"),
            reference=lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
            tolerance=2e-2,
        )

    report = rooflab.emulate(step, gpu=gpu)
    assert report.passed and {"flex_attention", "flex_attention_backward"} <= {
        name for launch in report.launches for name in launch["operators"]
    }
    report = rooflab.emulate(step, num_warps=64, gpu=gpu)
    assert report.outcome == "failed" and "too-many-threads" in repr(report)


IN_GRAPHS = {"triton.cudagraphs": True}


@pytest.mark.parametrize("use", ["operator", "tolist", "next call", "clone in time"])
def test_a_later_call_overwrites_the_output_of_a_cuda_graph(emulate, use):
    def steps():
        function, x = compiled(torch.sin, options=IN_GRAPHS), random(8)
        for _ in range(3 * (use != "next call")):  # A replay copies its inputs first, and a warm-up does not.
            function(x)
        first = function(function(x))
        first = first.clone() if use == "clone in time" else first
        second = function(x)
        return first.tolist() if use == "tolist" else first + second

    report = emulate(steps)
    assert report.outcome == ("passed" if use == "clone in time" else "failed"), report
    assert report.passed or "an output of torch.compile's CUDA graphs, which the call at" in said(report, "failed")


@pytest.mark.wide
@pytest.mark.parametrize(("habit", "outcome"), [("none", "passed"), ("counts", "failed"), ("waits", "incomplete")])
def test_a_cuda_graph_repeats_what_a_custom_operator_did_in_its_capture(emulate, habit, outcome):
    lengths = iter(range(64, 0, -1))

    @torch.library.custom_op(f"in_graphs::{habit}", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        n = next(lengths) if habit == "counts" else int(x.isfinite().sum()) if habit == "waits" else 64
        double[(1,)](x, y := torch.zeros_like(x), n, MASKED=True, PTX=False)
        return y

    def steps():
        function = compiled(lambda x: doubled(x) + 1, options=IN_GRAPHS)
        for _ in range(3):
            function(random(64))

    doubled.register_fake(torch.empty_like)
    assert (report := emulate(steps)).outcome == outcome, report
    assert ("a card repeats that" in repr(report), "capturing" in repr(report)) == (habit == "counts", habit == "waits")


@pytest.mark.wide
@pytest.mark.parametrize(("batches", "has_gradients"), [(1, False), (2, True), (2, False)])
def test_training_in_cuda_graphs_adds_up_gradients_only_in_their_own_memory(command, batches, has_gradients):
    def train():
        model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU()).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        forward, loss = (compiled(each, options=IN_GRAPHS) for each in (model, lambda y: y.square().mean()))
        for each in model.parameters():
            each.grad = torch.zeros_like(each) if has_gradients else None
        for _ in range(3):
            for _ in range(batches):
                loss(forward(random(8, 16))).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=not has_gradients)

    assert command(train).outcome == ("passed" if batches == 1 or has_gradients else "failed")


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_the_modes_give_eagers_results_at_every_call(command, mode):
    def step():
        function = torch.compile(lambda x: x.sum(1).cos(), mode=mode)
        for number in range(3):
            x = random(8, 3000) / 50 + number / 1000
            torch.testing.assert_close(function(x), x.sum(1).cos(), atol=1e-4, rtol=0)

    report = command(step)
    assert report.passed and ("coordinate descent" in said(report, "named")) == (mode == "max-autotune")


@pytest.mark.wide
def test_a_training_step_under_autocast_with_a_part_on_the_host(command):
    def step():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.Dropout(0.5)).cuda()
        optimizer, before = torch.optim.AdamW(model.parameters(), lr=0.1), model[0].weight.detach().clone()
        with torch.autocast("cuda", torch.bfloat16):
            output = compiled(lambda x: model(x.sin().cuda()))(random(64, 16).cpu())
        output.square().mean().backward()
        compiled(optimizer.step)()
        assert output.dtype == torch.float32
        return (output == 0).float().mean(), (model[0].weight.detach() - before).abs().median()

    report = command(step)
    assert report.passed and any("bfloat16" in str(each["arguments"]) for each in report.launches)
    if report.launches[0]["evidence"] == "emulated":
        assert [float(each) for each in report.result] == pytest.approx([0.5, 0.1], rel=0.1)
