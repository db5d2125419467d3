"""The rule `uninitialized`: what nothing wrote is followed through kernels and torch, and reported once it is used."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import rooflab


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def partly(count, size=256, dtype=torch.float32):
    """Only its first `count` elements are written."""
    tensor = empty(size, dtype=dtype)
    tensor[:count] = 1
    return tensor


@pytest.fixture(
    params=[
        "mi300x",
        "rx9070xt",
        *(pytest.param(each, marks=pytest.mark.wide) for each in ("gfx90a", "gfx950", "gfx1100")),
    ]
)
def found(request):
    """The comment on the line of each finding of a function, and the finding's message."""

    def run(function):
        report = rooflab.emulate(function, gpu=request.param)
        errors = [each for launch in report.launches for each in launch["findings"] if each["severity"] == "error"]
        assert {each["rule"] for each in errors} <= {"uninitialized"} and report.passed == (not errors), report
        return {each["source"].partition("  # ")[2]: each["message"] for each in errors}

    return run


@triton.jit
def apply(x, y, n, HOW: tl.constexpr):
    at = tl.arange(0, 256)
    v = tl.load(x + at)  # load
    if HOW == "copy":
        tl.store(y + at, v)
    elif HOW == "add":
        tl.store(y + at, v + 1)
    elif HOW == "masked":
        tl.store(y + at, v + 1, at < n)
    elif HOW == "selected":
        tl.store(y + at, tl.sum(tl.where(at < n, v, 0)))
    elif HOW == "maximum":
        tl.store(y + at, tl.max(v))
    elif HOW == "minimum":
        tl.store(y + at, tl.min(v))
    elif HOW == "equal":
        tl.store(y + at, v == 5)
    elif HOW == "erf":
        tl.store(y + at, libdevice.erf(v) + libdevice.tanh(v) + v % 3, at < n)
    elif HOW == "scan":
        tl.store(y + at, tl.cumsum(v, 0), at < n)
    elif HOW == "index":
        tl.store(y + at, tl.load(x + (v & 1), at < n, 0))
    elif HOW == "mask":
        tl.store(y + at, 1, (v > 0) & (at < n))
    elif HOW == "branch":
        if tl.load(x + n - 1) == 5:  # scalar
            tl.store(y + at, v)
    elif HOW == "atomic":
        tl.atomic_add(y + at % 4, v, at < n)


def applied(how, n, dtype=torch.float32):
    """The first 101 elements of the input are written."""
    y = torch.zeros(256, dtype=dtype, device="cuda")
    apply[(1,)](partly(101, dtype=dtype), y, n, how, num_warps=1)
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("how", ["masked", "selected", "scan"])
def test_what_is_dropped_is_no_fault_but_one_element_more_is(found, how, dtype):
    assert not found(lambda: applied(how, 101, dtype).sum().item())
    assert list(found(lambda: applied(how, 102, dtype).sum().item())) == ["load"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize("how", ["maximum", "minimum", "equal"])
def test_it_is_found_where_the_fill_changes_no_result(found, how, dtype):
    assert "elements of `x`" in found(lambda: applied(how, 0, dtype).tolist())["load"]


@pytest.mark.parametrize("how", ["erf", "atomic"])
def test_it_goes_through_a_librarys_branches_and_atomics(found, how):
    assert not found(lambda: applied(how, 101))
    assert "is returned" in found(lambda: applied(how, 102))["load"]


@pytest.mark.parametrize(("how", "line"), [("index", "load"), ("mask", "load"), ("branch", "scalar")])
def test_an_address_or_a_branch_is_a_fault_at_once(found, how, line):
    assert not found(lambda: applied(how, 101, torch.int32) is None)
    assert "decides a" in found(lambda: applied(how, 102, torch.int32) is None)[line]


def test_padding_may_be_copied_and_computed_on(found):
    assert not found(lambda: applied("copy", 0).cpu().numpy()[:101])
    assert not found(lambda: (applied("add", 0).half() * 2).cpu()[:101].tolist())
    assert list(found(lambda: (applied("add", 0).half() * 2).cpu()[:102].tolist())) == ["load"]
    assert list(found(lambda: applied("copy", 0)[101].item())) == ["load"]
    assert list(found(lambda: repr(applied("add", 0)))) == ["load"]


@triton.jit
def product(a, b, c):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    left = tl.load(a + at)  # left
    right = tl.load(b + at)  # right
    tl.store(c + at, tl.dot(left, right))


def test_a_row_of_a_product_depends_on_one_row_alone(found):
    def rows(count):
        c = empty(32, 32)
        product[(1,)](partly(20 * 32, 1024, torch.float16), torch.zeros_like(c).half(), c)
        return c[:count]

    assert not found(lambda: rows(20))
    assert list(found(lambda: rows(21))) == ["left"]


@pytest.mark.parametrize(("rows", "columns", "line"), [(21, 20, "left"), (20, 21, "right")])
def test_harmless_padding_in_the_other_operand_is_not_blamed(found, rows, columns, line):
    def corner():
        a, b, c = empty(32, 32, dtype=torch.float16), empty(32, 32, dtype=torch.float16), empty(32, 32)
        a[:20], b[:, :20] = 1, 1
        product[(1,)](a, b, c)
        return c[:rows, :columns]

    assert list(found(corner)) == [line]


@triton.jit
def pair_sum(x, y):
    first, second = tl.split(tl.load(x + tl.arange(0, 2)))  # pair
    tl.store(y, first + second)


@pytest.mark.parametrize("written", [1, 2])
def test_a_buffer_load_with_no_offset_is_not_taken_for_scratch(found, written):
    def summed():
        pair_sum[(1,)](partly(written, 2, torch.int64), y := empty(1, dtype=torch.int64))
        return y

    assert list(found(summed)) == ["pair"] * (written < 2)


def test_a_later_launch_keeps_the_first_line(found):
    def twice():
        c = empty(32, 32)
        product[(1,)](applied("add", 0).repeat(4).half(), torch.ones_like(c).half(), c)
        return c

    assert list(found(twice)) == ["load"]


INDICES = torch.arange(101, 256)
WRITERS = {
    "slice": lambda y: y[101:].zero_(),
    "index": lambda y: y.index_put_((INDICES,), y[0].clone()),
    "scatter": lambda y: y.scatter_(0, INDICES, 2.0),
    "mask": lambda y: y.masked_fill_(torch.arange(256, device="cuda") > 100, 0),
    "out": lambda y: torch.add(y[:1].clone().expand(256), 1, out=y),
    "random": lambda y: y.normal_(),
    "beta": lambda y: y.view(16, 16).addmm_(*torch.ones(2, 16, 16, device="cuda"), beta=0),
    "foreach": lambda y: torch._foreach_zero_([y]),
    "storage": lambda y: y.untyped_storage().copy_(torch.ones_like(y).untyped_storage()),
    "kernel": lambda y: apply[(1,)](torch.ones_like(y), y, 0, "copy"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_any_write_clears_the_marks(found, write):
    def overwritten():
        write(y := applied("add", 0))
        return y.sum().item()

    assert not found(overwritten)


def test_torch_may_drop_it_too(found):
    def kept(count):
        y, is_kept = applied("add", 0), torch.arange(256, device="cuda") < count
        return torch.where(is_kept, y, 0).sum(), y[is_kept], torch.cat([y, y]).view(2, -1).T[:count].sum(1)

    assert not found(lambda: kept(101))
    assert list(found(lambda: kept(102))) == ["load"]


def test_the_script_may_be_the_first_to_read(found):
    def compare():
        apply[(1,)](partly(256), y := empty(256), 200, "masked")
        return bool((y - 2).abs().max() > 0.01)  # script

    def early():
        empty(4).sum().item()  # early
        applied("masked", 101)

    assert list(found(compare)) == ["script"] and list(found(early)) == ["early"]


def test_an_atomic_may_update_padding(found):
    def added(count):
        apply[(1,)](partly(256, dtype=torch.bfloat16), y := partly(2, 4, torch.bfloat16), 256, "atomic")
        return y[:count]

    assert not found(lambda: added(2))
    assert found(lambda: added(3))


@pytest.mark.parametrize("resets", [[], ["y"]])
def test_an_autotuners_runs_start_from_the_same_marks(found, resets):
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [], reset_to_zero=resets)(apply)

    def add_up():
        tuned[(1,)](partly(256), y := empty(4), 256, "atomic")
        return y

    assert bool(found(add_up)) != bool(resets)


def test_verify_reports_it(tmp_path):
    (path := tmp_path / "candidate.py").write_text(
        "import torch, triton, triton.language as tl\n"
        "@triton.jit\n"
        "def row_max(x, m):\n"
        "    row = tl.program_id(0)\n"
        "    tl.store(m + row, tl.maximum(tl.load(m + row), tl.max(tl.load(x + row * 64 + tl.arange(0, 64)))))\n"
        "def make_inputs(): return {'x': torch.randn(8, 64, device='cuda')}\n"
        "def reference(x): return x.amax(1)\n"
        "def kernel_fn(x):\n"
        "    row_max[(8,)](x, m := x.new_empty(8))\n"
        "    return m\n"
    )
    smoke = rooflab.verify(path, gpu="mi300x").stages[0]
    assert smoke["status"] == "failed" and "uninitialized at" in smoke["detail"] and "candidate.py:5" in smoke["detail"]
