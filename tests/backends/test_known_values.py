"""A dry run keeps the values of small integer tensors, and never takes a guess for one."""

import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import dry
from rooflab.frontends.stand_in import Placeholder


def filled_in_parts(lens):
    starts = torch.empty(4, device=lens.device, dtype=torch.int64)
    starts[0] = 0
    torch.cumsum(lens, 0, out=starts[1:])
    return starts


KNOWN = {
    "operators": lambda lens: torch.nn.functional.pad(lens.cumsum(0), (1, 0)).flip(0) // 2,
    "through floats": lambda lens: (lens / 4).ceil().int(),
    "in place": lambda lens: lens.clone().mul_(2)[1:].sub_(lens[:2]),
    "in parts": filled_in_parts,
    "masks": lambda lens: torch.cat([lens[lens > 4], (lens == 3).nonzero()[0], lens.unique(), lens[[2, 0]]]),
    "counts": lambda lens: torch.arange(3, device=lens.device).repeat_interleave(lens).bincount(),
    "shape of a large tensor": lambda lens: lens.new_tensor(torch.empty(3, 2**19, device=lens.device)[lens > 4].shape),
    "sizes": lambda lens: torch.ones(lens[-1], device=lens.device, dtype=torch.bool)[: lens[0]].sum()[None],
    "there and back": lambda lens: torch.as_tensor(lens.cpu().numpy() + 1, device=lens.device),
    "block table": lambda lens: torch.arange(2**20, device=lens.device).view(256, -1)[lens, -1],
    "sorted": lambda lens: torch.zeros_like(lens).scatter_(0, lens.argsort(), lens),
}


@pytest.mark.parametrize("name", KNOWN)
def test_small_integers_keep_their_values(name):
    expected, events = KNOWN[name](torch.tensor([3, 9, 5])).tolist(), []
    with dry("mi300x", print, events.append):
        assert KNOWN[name](torch.tensor([3, 9, 5], device="cuda")).tolist() == expected
    assert not any(isinstance(each, Placeholder) for each in events)


@triton.jit
def count(lens, out):
    tl.store(out, tl.sum(tl.load(lens + tl.arange(0, 2))))


@triton.jit
def fill(x, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(x + at, 1.0, at < n)


@pytest.mark.parametrize("made_before", [False, True])
def test_a_kernel_makes_unknown_only_what_it_writes(inspect, made_before):
    lens, out = torch.tensor([300, 400]), torch.tensor([5])

    def launch(lens, out):
        count[(1,)](lens, out)
        return lens.tolist(), out.tolist(), (out + lens).tolist()

    report = inspect(lambda: launch(lens, out)) if made_before else inspect(launch, lens, out)
    assert report.result == ([300, 400], [1], [1, 1]) and out.item() == 5


def test_a_size_from_a_placeholder_is_incomplete_with_no_error_and_no_time(inspect, rules):
    def launch(by_kernel):
        lens, total = torch.tensor([300, 400], device="cuda"), torch.empty(1, device="cuda", dtype=torch.int64)
        count[(1,)](lens, total)
        fill[(3,)](torch.empty((total if by_kernel else lens.sum()).item(), device="cuda"), 700)

    report = inspect(launch, True)
    assert report.outcome == "incomplete" and not rules(report) and report.launches[1]["predicted_us"] is None
    assert inspect(launch, False).passed


def test_a_placeholder_that_is_only_checked_or_shown_decides_nothing(inspect):
    def launch():
        lens, total = torch.tensor([300, 400], device="cuda"), torch.empty(1, device="cuda", dtype=torch.int64)
        count[(1,)](lens, total)
        assert total.tolist() == lens.sum()[None].tolist()
        wrong = (total != 700).sum().item()
        print(wrong)
        fill[(1,)](torch.empty(256, device="cuda"), 256)

    assert inspect(launch).passed


def test_a_launch_behind_a_placeholder_is_incomplete(inspect):
    def launch():
        fill[(1,)](x := torch.empty(256, device="cuda"), 256)
        if x.max() > 0:
            fill[(2,)](x, 512)

    assert inspect(launch).outcome == "incomplete"


def refill(x):
    fill[(1,)](x, 256)


def through_variables(x):
    norm = x.norm().item()
    is_large = norm > 1
    if is_large:
        fill[(1,)](x, 256)


def through_a_launcher(x):
    if x.norm() > 1:
        refill(x)


def after_a_return(x):
    if x.norm().item() < 1:
        return
    refill(x)


def after_a_check(x):
    error = x.norm().item()
    if error > 1:
        return
    if torch.allclose(x, x):
        refill(x)


@pytest.mark.parametrize("branch", [through_variables, through_a_launcher, after_a_return, after_a_check])
def test_a_launch_that_a_placeholder_left_out_is_incomplete(inspect, branch):
    report = inspect(lambda x: (refill(x), branch(x)), torch.empty(256, device="meta"))
    assert report.outcome == ("passed" if branch is after_a_check else "incomplete"), report


@triton.jit
def fill_if(x, IS_WANTED: tl.constexpr):
    if IS_WANTED:
        tl.store(x, 1.0)


class Refill(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, grad):
        refill(grad.contiguous())
        return grad


class Layer(torch.nn.Module):
    def __init__(self, launches):
        super().__init__()
        self.inner = refill if launches else torch.relu

    def forward(self, x):
        return self.inner(x)

    def measure(self, x):
        self.largest = x.max().item()

    def act(self, x):
        if self.largest > 1:
            self(x)


def is_large(x):
    if x.norm() > 1:
        print("large")
        return True
    return False


def run_if(is_wanted, x, layer):
    if is_wanted:
        layer.forward(x)


def behind_a_method(x, layer):
    if x.norm() > 1:
        layer.forward(x)


def behind_a_returned_value(x, layer):
    if is_large(x):
        layer(x)


def behind_an_attribute(x, layer):
    layer.measure(x)
    layer.act(x)


def in_an_expression(x, layer):
    (layer if x.max().item() > 1 else torch.relu)(x)


def after_a_nested_return(x, layer):
    for part in x.chunk(2):
        if part.max() < 1:
            return
    layer(x)


def in_a_backward_pass(x, layer):
    x = x.clone().requires_grad_()
    loss = (Refill.apply(x) if layer.inner is refill else x).sum()
    if loss > 1:
        loss.backward()


def as_an_argument(x, layer):
    run_if(x.max().item() > 1, x, layer)


HIDDEN = [
    behind_a_method, behind_a_returned_value, behind_an_attribute, in_an_expression, after_a_nested_return,
    in_a_backward_pass, as_an_argument,
]  # fmt: skip


@pytest.mark.parametrize("launches", [True, False])
@pytest.mark.parametrize("branch", HIDDEN)
def test_a_placeholder_is_followed_to_a_launch(inspect, branch, launches):
    report = inspect(lambda x: (refill(x), branch(x, Layer(launches))), torch.empty(256, device="meta"))
    assert report.outcome == ("incomplete" if launches else "passed"), report


def scaled(x):
    return x / x.abs().max().item()


def as_a_constant(x):
    fill_if[(1,)](x, x.max().item() > 1)


def choosing_a_constant(x):
    count = 0
    if x.max() > 1:
        count = len(x) // 2
    fill_if[(1,)](x, IS_WANTED=count)


def as_data(x):
    y = scaled(x)
    if y is not None and y.dim() == 2:
        refill(y)
    if y.isnan().any():
        return
    is_wanted = True
    fill_if[(1,)](y, is_wanted and len(y) > 1)


@pytest.mark.parametrize("use", [as_a_constant, choosing_a_constant, as_data])
def test_a_placeholder_may_go_into_a_kernels_data_but_not_its_constants(inspect, use):
    report = inspect(use, torch.empty(256, device="meta"))
    assert report.outcome == ("passed" if use is as_data else "incomplete"), report


@triton.jit
def gather(table, x, out):
    tl.store(out + tl.program_id(0), tl.load(x + tl.load(table + tl.program_id(0))))


def test_the_dry_run_gets_the_values_that_the_tensor_has_at_each_launch(inspect, rules):
    def launch(last):
        table, x = torch.arange(4, device="cuda"), torch.empty(4, device="cuda")
        gather[(4,)](table, x, out := torch.empty_like(x))
        table[3] = last
        gather[(4,)](table, x, out)

    assert inspect(launch, 0).passed and rules(inspect(launch, 4)) == {"out-of-bounds"}
