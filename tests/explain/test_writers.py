"""Who wrote an element, and where two GPUs part."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import rooflab
from rooflab.errors import RooflabError
from rooflab.explain import history
from rooflab.explain.history import ViewLayout


@triton.jit
def scale_rows(x_ptr, y_ptr, n, FACTOR: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    scaled = tl.load(x_ptr + at) * FACTOR
    tl.store(y_ptr + at, scaled, tl.arange(0, 256) < n)


def scaled(x, n=256, factor=2.0, y=None):
    y = torch.zeros_like(x) if y is None else y
    scale_rows[(len(x),)](x, y, n, factor)
    return y


def rows(count=4):
    return torch.arange(count * 256.0).reshape(count, 256)


STORE = scale_rows.fn.__code__.co_firstlineno + 4


def test_the_store_of_an_element_and_its_registers(emulate):
    writer = rooflab.who_wrote(emulate(scaled, rows()).result, (2, 70))
    assert (writer.launch, writer.kernel, writer.program, writer.line) == (1, "scale_rows", [2, 0, 0], STORE)
    assert (writer.wave, writer.lane) == (1, 6) and "`y_ptr[2, 70]`" in repr(writer)
    assert writer.registers(only="store", dtype="fp32").values(0)[6].tolist() == [2 * (2 * 256 + 70)]
    assert 2 * 256 + 70 in writer.registers(at="* FACTOR", only="add_f32").values(1)[6]


def test_it_sees_through_views_copies_and_later_launches(emulate):
    def twice(x):
        y = scaled(x)
        scaled(x, 100, 3.0, y)
        y[3, 200:] = 5
        return y.T.double().cpu()[1:]

    result = emulate(twice, rows()).result
    assert [rooflab.who_wrote(result, (column - 1, 3)).launch for column in (99, 100)] == [2, 1]
    assert rooflab.who_wrote(result, (-1, 3)).operator == "fill_"


def test_an_element_that_nothing_stored(emulate):
    writer = rooflab.who_wrote(emulate(scaled, rows(), 200).result, (1, 200))
    assert writer.launch is None and "stored by no kernel" in repr(writer)
    with pytest.raises(RooflabError, match="no registers"):
        writer.registers()


@pytest.mark.parametrize("index", [(4, 0), (0,), "a", (0.5, 1)])
def test_an_index_that_the_tensor_lacks(index):
    with pytest.raises(RooflabError, match=r"no element|whole number"):
        rooflab.who_wrote(rows(), index)


def test_a_launch_that_is_no_longer_kept_is_not_called_nothing(emulate, monkeypatch):
    monkeypatch.setattr(history, "KEPT_LAUNCHES", 1)
    first, _ = emulate(lambda x: (scaled(x), scaled(x)), rows()).result
    with pytest.raises(RooflabError, match="no longer kept"):
        rooflab.who_wrote(first, (0, 0))


def test_only_the_pages_of_a_large_tensor_that_a_launch_reaches_are_kept(emulate):
    pool = torch.zeros(2**14, 256)
    writer = rooflab.who_wrote(emulate(scaled, rows(), y=pool[9000:9004]).result, (1, 1))
    assert writer.program == [1, 0, 0] and writer.store.recording.nbytes < 2**18


@pytest.mark.parametrize(
    "check",
    [
        torch.testing.assert_close,
        lambda got, want: torch.testing.assert_close(want.double(), got.double()),
        lambda got, want: np.testing.assert_allclose(got.cpu().numpy(), want.cpu().numpy()),
        lambda got, want: torch.allclose(got, want) or pytest.fail("they differ"),
        lambda got, want: torch.testing.assert_close((want, got), (want, want)),
        lambda got, want: (got - want).abs().max() < 1e-3 or pytest.fail("they differ"),
    ],
)
def test_a_failed_comparison_is_traced_unasked(emulate, check):
    def script(x):
        want = 2 * x
        want[3, 9] += 7
        check(scaled(x), want)

    report = emulate(script, rows())
    wrote, source = report.explanations
    assert "[3, 9]` is 1554 and not 1561" in wrote and f":{STORE}, by program 3, wave 0, lane 9 of launch 1" in wrote
    assert source == "Launch 1 (scale_rows) computes what its source says."
    assert repr(report).startswith(wrote) or report.outcome == "incomplete"


def test_a_failed_report_leaves_out_advice_on_speed_and_a_passed_one_explains_nothing(emulate):
    @triton.jit
    def columns(x_ptr, y_ptr):
        at = tl.arange(0, 1024)
        tl.store(y_ptr + at, tl.load(x_ptr + at * 67))

    def script(is_right):
        x, y = torch.ones(1024 * 67, device="cuda"), torch.empty(1024, device="cuda")
        columns[(1,)](x, y)
        assert y.sum() == 1024 * is_right

    passed, failed = (emulate(script, each) for each in (True, False))
    assert "warning:" in repr(passed) and not passed.explanations
    assert "warning:" not in repr(failed) and failed.launches[0]["findings"]


def test_an_element_of_a_parameter_can_be_asked_for(emulate):
    report = emulate(scaled, rows(), who_wrote=["y_ptr[1, 64]", "z[0]"])
    assert report.passed and "`y_ptr[1, 64]` is 640. It was last stored" in report.explanations[0]
    assert "program 1, wave 1, lane 0" in report.explanations[0] and "No launch" in report.explanations[1]
    with pytest.raises(RooflabError, match=r"out\[3, 17\]"):
        emulate(scaled, rows(), who_wrote="y_ptr")


def test_where_two_gpus_first_part(emulate):
    def script(x):
        lanes = torch.cuda.get_device_properties(0).warp_size
        torch.testing.assert_close(scaled(scaled(scaled(x), 4 * lanes)), 8 * x)

    parting = emulate(script, rows(), gpu=["mi300x", "rx9070xt"]).explanations[-1]
    assert "rx9070xt and the mi300x first part in launch 2" in parting and "`y_ptr[0, 128]` is 0 and 512" in parting


def test_each_gpu_draws_the_same_inputs(emulate):
    def script():
        x = torch.randn(1, 256, device="cuda")
        torch.testing.assert_close(scaled(x), x)

    assert "agree, up to rounding" in emulate(script, gpu=["mi300x", "rx9070xt"]).explanations[-1]


def test_a_layout_finds_each_of_its_elements_and_no_other():
    layout = ViewLayout(8, 4, (3, 1, 2), (1, 0, 10))
    offsets = {layout.offset(index): index for index in np.ndindex(layout.shape)}
    assert all(layout.index(offset) == offsets.get(offset & ~3) for offset in range(80))


@triton.jit
def running_sum(x_ptr, y_ptr, steps):
    total = tl.zeros((64,), tl.float32)
    for step in tl.range(steps, loop_unroll_factor=2):
        total += tl.load(x_ptr + step * 64 + tl.arange(0, 64))
    tl.store(y_ptr + tl.arange(0, 64), total)


@pytest.mark.parametrize("trip", [0, 1, 3, 4])
def test_a_trip_is_the_sources_iteration_in_an_unrolled_loop(trip):
    x = torch.arange(5.0).repeat_interleave(64)
    report = rooflab.registers(
        lambda: running_sum[(1,)](x, torch.empty(64, device="cuda"), 5, num_warps=1),
        gpu="mi300x", at="total +=", only="load", trip=trip, lanes=5, dtype="fp32",
    )  # fmt: skip
    assert len(report.instructions) == 1 and report.values(0)[5].tolist() == [trip]
