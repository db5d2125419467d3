"""What Triton emits for its operations, against torch. An AMD card that is present runs them too."""

import functools
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from rooflab.backends import NotEmulated, emulated
from rooflab.hardware import AMD_TARGETS

FP8 = {"fnuz": (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), "ocp": (torch.float8_e4m3fn, torch.float8_e5m2)}


def seeded():
    return torch.Generator().manual_seed(0)


def any_bits(dtype, count):
    return torch.randint(256, (count * dtype.itemsize,), generator=seeded(), dtype=torch.uint8).view(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def product(a_ptr, b_ptr, out_ptr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr = None):
    n, k = tl.arange(0, N), tl.arange(0, K)
    a, b = tl.load(a_ptr + n[:, None] * K + k), tl.load(b_ptr + k[:, None] * N + n)
    out_type: tl.constexpr = out_ptr.dtype.element_ty
    tl.store(out_ptr + n[:, None] * N + n, tl.dot(a, b, input_precision=PRECISION, out_dtype=out_type))


@pytest.mark.targets(*AMD_TARGETS)
@pytest.mark.parametrize("side", [16, 32])
def test_matrix_products_of_small_integers_are_exact_except_on_rdna3(card, side):
    dtypes = [torch.float16, torch.bfloat16, torch.int8, *FP8.get(card.architecture.fp8, ())]
    for dtype in dtypes + [torch.float32] * card.architecture.is_cdna:
        a, b = torch.randint(-4, 5, (2, side, 128), generator=seeded()).float().unbind()
        out = torch.zeros(side, side, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
        card.launches.clear()
        operands = a.to(dtype), b.T.contiguous().to(dtype)
        out = card.run(lambda *x: product[(1,)](*x, side, 128, "ieee", num_warps=1), *operands, out)[2]
        assert card.ran("v_" + card.architecture.matrix), dtype
        if card.architecture.generation == 11 and dtype != torch.int8:
            assert 0 < (out - a @ b.T).abs().max() < 1e-3
        else:
            assert_same(out.float(), a @ b.T)


@pytest.mark.targets(*(arch for arch in AMD_TARGETS if arch != "gfx950"))
def test_matrix_products_of_any_numbers_have_the_bits_of_the_published_model(card):
    """The test is the comparison with a card that is present. Without one, this only bounds the error."""
    dtypes = [torch.float16, torch.bfloat16, *FP8.get(card.architecture.fp8, ())]
    for dtype in dtypes + [torch.float32] * card.architecture.is_cdna:
        a, b = torch.randn(2, 32, 32, generator=seeded()).to(dtype).unbind()
        out = card.run(lambda *x: product[(1,)](*x, 32, 32, "ieee", num_warps=1), a, b, torch.zeros(32, 32))[2]
        assert card.launches[-1].matrix_sums == "exact"
        torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=2e-5)


@pytest.mark.targets("gfx942")
def test_xf32_drops_thirteen_bits(card):
    a = torch.randn(32, 32, generator=seeded())
    out = card.run(lambda *x: product[(1,)](*x, 32, 32, "tf32"), a, torch.eye(32), torch.zeros(32, 32))[2]
    assert_same(out, (a.view(torch.int32) & ~0x1FFF).view(torch.float32))


@triton.jit
def scaled_product(a_ptr, a_scale_ptr, b_ptr, b_scale_ptr, out_ptr, N: tl.constexpr):
    n, k, groups = tl.arange(0, N), tl.arange(0, 128), tl.arange(0, 4)
    a, b = tl.load(a_ptr + n[:, None] * 128 + k), tl.load(b_ptr + tl.arange(0, 64)[:, None] + n * 64)
    scales = n[:, None] * 4 + groups
    out = tl.dot_scaled(a, tl.load(a_scale_ptr + scales), "e4m3", b, tl.load(b_scale_ptr + scales), "e2m1")
    tl.store(out_ptr + n[:, None] * N + n, out)


@pytest.mark.targets("gfx950")
@pytest.mark.parametrize("side", [16, 32])
def test_a_scaled_product_of_fp8_and_fp4(card, side):
    a = torch.randint(-4, 5, (side, 128), generator=seeded()).float()
    b = any_bits(torch.uint8, side * 64).view(side, 64)
    a_scale, b_scale = torch.randint(125, 130, (2, side, 4), generator=seeded(), dtype=torch.uint8).unbind()
    operands = a.to(torch.float8_e4m3fn), a_scale, b, b_scale, torch.zeros(side, side)
    out = card.run(lambda *x: scaled_product[(1,)](*x, side, num_warps=2, matrix_instr_nonkdim=side), *operands)[4]
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    b = torch.cat([sizes, -sizes])[torch.stack([b & 15, b >> 4], -1).flatten(1).long()]
    a, b = (x * 2 ** (scale - 127.0).repeat_interleave(32, 1) for x, scale in [(a, a_scale), (b, b_scale)])
    assert card.ran("v_mfma_scale")
    assert_same(out, a @ b.T)


@triton.jit
def convert(x_ptr, out_ptr):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets).to(out_ptr.dtype.element_ty))


@pytest.mark.targets(*AMD_TARGETS)
def test_conversions_are_exact(card):
    """Every bf16 and every fp16, and the floats halfway between neighbours of each."""
    codes = torch.arange(2**16).to(torch.int16)
    values = torch.cat([codes.view(torch.bfloat16).float(), codes.view(torch.float16).float()])
    values = torch.cat([values, (values + values.roll(1)) / 2])
    for dtype in (torch.float16, torch.bfloat16, *FP8.get(card.architecture.fp8, ())):
        # Triton saturates fp8, and torch does not.
        x = (
            values.nan_to_num().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
            if dtype.itemsize == 1
            else values
        )

        def there_and_back(x, narrow):
            convert[(len(x) // 1024,)](x, narrow.view(dtype))  # noqa: B023
            convert[(len(x) // 1024,)](narrow.view(dtype), x)  # noqa: B023

        storage = torch.zeros(len(x), dtype=torch.uint8 if dtype.itemsize == 1 else dtype)
        assert_same(card.run(there_and_back, x, storage)[0], x.to(dtype).float())


@pytest.mark.targets("gfx950")
def test_cdna4_saturates_infinity_to_fp8(card):
    x, storage = torch.tensor([math.inf, -1e9]).repeat(512), torch.zeros(1024, dtype=torch.uint8)
    out = card.run(lambda x, out: convert[(1,)](x, out.view(torch.float8_e4m3fn)), x, storage)[1]
    assert out.view(torch.float8_e4m3fn)[:2].tolist() == [448, -448]


@triton.jit
def divide(a_ptr, b_ptr, quotient_ptr, root_ptr):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    a, b = tl.load(a_ptr + offsets), tl.load(b_ptr + offsets)
    tl.store(quotient_ptr + offsets, tl.div_rn(a, b) if a.dtype == tl.float32 else a / b)
    tl.store(root_ptr + offsets, tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_and_roots_are_correctly_rounded_over_the_whole_range(card, dtype):
    a, b = any_bits(dtype, 2**15).view(2, -1)
    a[:4], b[:4] = torch.tensor([0, 1, math.inf, 0]), torch.tensor([0, -0.0, 2, 3])
    _, _, quotient, root = card.run(divide[(len(a) // 256,)], a, b, torch.zeros_like(a), torch.zeros_like(a))
    assert_same(quotient, a / b)
    expected = torch.from_numpy(a.abs().nan_to_num(posinf=math.inf).numpy() ** 0.5).where(a >= 0, math.nan)
    # Triton 3.6's own sequence is not exact for the smallest numbers.
    defined = (a.abs() >= 2.0**-96) | (not triton.__version__.startswith("3.6"))
    assert_same(root[defined], expected[defined])


@triton.jit
def functions(x_ptr, out_ptr):
    offsets = tl.arange(0, 256)
    x = tl.load(x_ptr + offsets)
    tl.store(out_ptr + offsets, libdevice.sin(x * 2.0**50))
    tl.store(out_ptr + 256 + offsets, libdevice.tanh(x))
    tl.store(out_ptr + 512 + offsets, libdevice.erf(x))
    tl.store(out_ptr + 768 + offsets, libdevice.log1p(x * x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(card, dtype):
    x = torch.randn(256, generator=seeded(), dtype=dtype)
    # Fusing multiplies with adds would spoil libdevice's own extended-precision sums, on a card too.
    launch = functools.partial(functions[(1,)], enable_fp_fusion=False)
    out = card.run(launch, x, torch.zeros(4, 256, dtype=dtype), exact=False)[1]
    large = x * torch.tensor(2.0**50, dtype=dtype)
    expected = torch.stack([large.double().sin().to(dtype), x.tanh(), x.erf(), (x * x).log1p()])
    torch.testing.assert_close(out, expected, rtol=8 * torch.finfo(dtype).eps, atol=0)


@triton.jit
def count(keys_ptr, counts_ptr, tickets_ptr, largest_ptr):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    keys = tl.load(keys_ptr + offsets)
    tl.store(tickets_ptr + offsets, tl.atomic_add(counts_ptr + keys, 1))
    tl.atomic_max(largest_ptr + keys, offsets.to(tl.float32))


def test_atomics_take_effect_one_at_a_time():
    keys = torch.randint(7, (1024,), generator=seeded(), dtype=torch.int32)
    counts, tickets, largest = torch.zeros(7, dtype=torch.int32), torch.zeros_like(keys), torch.zeros(7)
    with emulated("gfx942", lambda launch: None):
        count[(4,)](keys, counts, tickets, largest)
    for key in range(7):
        assert sorted(tickets[keys == key].tolist()) == list(range(counts[key]))
        assert largest[key] == (keys == key).nonzero().max()


@triton.jit(noinline=True)
def collatz_steps(n):
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


@triton.jit
def collatz(out_ptr):
    tl.store(out_ptr + tl.program_id(0), collatz_steps(tl.program_id(0) + 1))


def test_programs_that_branch_apart_inside_a_call(card):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    (out,) = card.run(collatz[(40,)], torch.zeros(40, dtype=torch.int32))
    assert card.ran("s_swappc")
    assert out.tolist() == [steps(n + 1) for n in range(40)]


@triton.jit
def spilling(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, N))
    tl.store(out_ptr + tl.arange(0, N), x - tl.max(x))


@pytest.mark.targets("gfx90a", "gfx1201")
def test_spilled_registers_come_back(card):
    size = (64 if card.architecture.is_cdna else 256) * card.architecture.wave_size
    x = torch.randn(size, generator=seeded())
    out = card.run(lambda *x: spilling[(1,)](*x, size, num_warps=1, waves_per_eu=8), x, torch.zeros(size))[1]
    assert card.launches[0].spills
    assert_same(out, x - x.max())


@triton.jit(debug=True)
def speak(x_ptr):
    x = tl.load(x_ptr + tl.program_id(0))
    tl.device_print("x", x)
    tl.device_assert(x > 0, "x is positive")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_kernel_prints_and_asserts(arch, capsys):
    launches = []
    with emulated(arch, launches.append):
        speak[(1,)](torch.tensor([2.5]).cuda(), num_warps=1)
        assert "x: 2.500000" in capsys.readouterr().out
        with pytest.raises(RuntimeError, match="program 1: x is positive"):
            speak[(2,)](torch.tensor([1.0, -1.0]).cuda(), num_warps=1)
    assert "device_assert" in launches[1].findings[0].source


@triton.jit
def with_assembly(x_ptr, TEXT: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 64))
    tl.store(x_ptr + tl.arange(0, 64), tl.inline_asm_elementwise(TEXT, "=v,v", [x], tl.int32, is_pure=True, pack=1))


@pytest.mark.parametrize(
    "text",
    [
        "v_lerp_u8 $0, $1, $1, $1",
        "v_mul_u32_u24_e64 $0, $1, $1 clamp",
        ".long 0xbf800000",
    ],
)
def test_an_unknown_instruction_or_modifier_is_never_guessed(text):
    with emulated("gfx942", lambda launch: None), pytest.raises(NotEmulated, match=text.split()[0]):
        with_assembly[(1,)](torch.zeros(64, dtype=torch.int32).cuda(), text, num_warps=1)
