import pytest
import torch
import triton
import triton.language as tl

import rooflab


@triton.jit
def double(x, y, first):
    at = first + tl.arange(0, 256)
    tl.store(y + at, 2 * tl.load(x + at))


def races(function):
    report = rooflab.emulate(function, gpu="mi300x")
    found = [each["message"] for launch in report.launches for each in launch["findings"] if each["rule"] == "race"]
    assert report.passed != bool(found), report
    return found


WAITS = {
    "stream": lambda a, b: b.wait_stream(a),
    "event": lambda a, b: b.wait_event(a.record_event()),
    "host": lambda a, b: a.synchronize(),
    "device": lambda a, b: torch.cuda.synchronize(),
    "a third stream": lambda a, b: ((c := torch.cuda.Stream()).wait_stream(a), b.wait_stream(c)),
    "none": lambda a, b: None,
    "the wrong way": lambda a, b: a.wait_stream(b),
    "another stream's": lambda a, b: torch.cuda.default_stream().synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_stream_must_wait_for_what_it_reads(wait):
    def pipeline():
        (x, y, z), a, b = torch.ones(3, 256, device="cuda").unbind(), torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(a):
            double[(1,)](x, y, 0)
        WAITS[wait](a, b)
        with torch.cuda.stream(b):
            double[(1,)](y, z, 0)

    expected = ["it reads `x`, which double writes on another stream, with no event or wait between them"]
    assert races(pipeline) == expected * (wait in ("none", "the wrong way", "another stream's"))


@pytest.mark.parametrize(("second", "count"), [(256, 0), (255, 1)])
def test_streams_may_share_a_tensor_but_no_element(second, count):
    def halves():
        x, y = torch.ones(512, device="cuda"), torch.ones(512, device="cuda")
        for first in (0, second):
            (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with stream:
                double[(1,)](x, y, first)

    assert len(races(halves)) == count


@pytest.mark.parametrize(
    ("before", "after", "said"), [(True, True, None), (False, True, "ones"), (True, False, "_to_copy")]
)
def test_torchs_operators_are_on_streams_too(before, after, said):
    def aside():
        x, y, stream = torch.ones(256, device="cuda"), torch.empty(256, device="cuda"), torch.cuda.Stream()
        if before:
            x.sum().item()
        with torch.cuda.stream(stream):
            double[(1,)](x, y, 0)
        if after:
            torch.cuda.current_stream().wait_stream(stream)
        assert y.cpu()[0] == 2

    assert [f"torch's {said}" in each for each in races(aside)] == [True] * bool(said)


@pytest.mark.parametrize(("first", "count"), [(0, 1), (512, 0)])
def test_a_use_is_remembered_however_many_follow_it(first, count):
    def long_queue():
        x, y, z = (torch.ones(768, device="cuda") for _ in range(3))
        torch.cuda.synchronize()
        with torch.cuda.Stream():
            double[(1,)](x, y, 0)
            for _ in range(40):
                double[(1,)](x, y, 256)
        double[(1,)](y, z, first)

    assert len(races(long_queue)) == count


def copied_back(x, pinned, wait):
    host = x.to("cpu", non_blocking=True)
    wait()
    return host.tolist()


def copied_into(x, pinned, wait):
    pinned[0].copy_(x, non_blocking=True)
    pinned[1].add_(1)  # The copy leaves this row alone.
    x.copy_(pinned[0].cuda(non_blocking=True))  # The stream orders these.
    wait()
    return pinned[0].sum()


def refilled(x, pinned, wait):
    x.copy_(pinned[0], non_blocking=True)
    pinned.sum()
    wait()
    pinned.zero_()


def written_by_a_kernel(x, pinned, wait):
    double[(1,)](x, pinned, 0)
    wait()
    return pinned.numpy()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("use", [copied_back, copied_into, refilled, written_by_a_kernel])
def test_the_host_must_wait_before_it_uses_pinned_memory(emulate, use, waits):
    def script():
        double[(1,)](x := torch.ones(256, device="cuda"), x, 0)
        use(x, torch.ones(2, 256).pin_memory(), torch.cuda.current_stream().synchronize if waits else lambda: None)

    report = emulate(script)
    assert (report.outcome, "pinned memory" in repr(report)) == ("passed" if waits else "failed", not waits), report


@pytest.mark.parametrize("care", ["none", "record_stream", "wait"])
def test_a_tensor_must_outlive_another_streams_use_of_it(emulate, care):
    def script():
        x, y, side = torch.ones(256, device="cuda"), torch.ones(256, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with side:
            double[(1,)](x, y, 0)
        if care == "record_stream":
            x.record_stream(side)
        del x
        if care == "wait":
            torch.cuda.current_stream().wait_stream(side)
        torch.zeros(256, device="cuda")

    assert (report := emulate(script)).outcome == ("incomplete" if care == "none" else "passed"), report
