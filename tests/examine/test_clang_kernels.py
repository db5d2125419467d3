"""Kernels from clang, through both readers, with nothing of Triton's."""

import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from rooflab.emulator.dispatch import Dispatch, Pointer
from rooflab.emulator.memory import Memory
from rooflab.errors import RooflabError
from rooflab.examine import Mode, examine
from rooflab.hardware import AMD_TARGETS, example_gpu
from rooflab.isa.assembly import read_assembly
from rooflab.isa.code_object import CodeObject

SOURCE = Path(__file__).with_name("kernels.hip")
CLANG = shutil.which("clang-22")
USUAL = [("gfx942", 64), ("gfx1100", 64), ("gfx1201", 32)]
ALL = [(arch, lanes) for arch in AMD_TARGETS for lanes in (32, 64) if lanes == 64 or not arch.startswith("gfx9")]

pytestmark = [
    pytest.mark.skipif(not (CLANG and shutil.which("ld.lld-22")), reason="needs clang-22, clang-tools-22 and lld-22"),
    pytest.mark.usefixtures("llvm"),
]


@functools.cache
def compiled(*flags):
    with tempfile.TemporaryDirectory() as folder:
        common = ["-x", "hip", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-O2", "-w"]
        subprocess.run([CLANG, *common, *flags, str(SOURCE), "-o", f"{folder}/out"], check=True)
        return Path(folder, "out").read_bytes()


class Card:
    def __init__(self, arch, lanes, reader):
        self.arch, self.lanes, self.reader = arch, lanes, reader

    def kernel(self, name, lines=True):
        flags = [f"--offload-arch={self.arch}", "-gline-tables-only" if lines else "-g0"]
        flags += ["-mwavefrontsize64"] * (self.lanes == 64)
        if self.reader == "assembly":
            return read_assembly(compiled(*flags, "-S").decode())[name]
        return CodeObject(compiled(*flags))[name]

    def run(self, name, grid, block, *arguments, lds_bytes=0, lines=True, dry=False):
        """Arrays are passed as pointers, and changed in place. Numbers are passed as `int`."""
        memory, packed, pointers = Memory(), b"", []
        self.memory = memory
        for number, each in enumerate(arguments):
            if isinstance(each, np.ndarray):
                address = memory.allocate(each.nbytes, None if dry else each.reshape(-1).view(np.uint8)).address
                pointers.append(Pointer(f"argument {number}", address, each.itemsize))
            packed += struct.pack("<Q", address) if isinstance(each, np.ndarray) else struct.pack("<i", each)
        dispatch = Dispatch((*grid, 1, 1)[:3], (*block, 1, 1)[:3], lds_bytes, packed, pointers)
        return examine(self.kernel(name, lines), dispatch, example_gpu(self.arch), memory, mode=Mode(dry=dry))


@pytest.fixture(
    params=[pytest.param(each, marks=[pytest.mark.wide] * (each not in USUAL), id=str(each)) for each in ALL]
)
def target(request):
    return request.param


@pytest.fixture(params=["assembly", "code object"])
def card(target, request):
    return Card(*target, request.param)


def errors(result):
    return {each.rule: each for each in result.errors}


@pytest.mark.parametrize("block", [(5, 3, 2), (16, 4, 3), (7, 11, 1), (1, 1, 1)])
def test_blocks_of_three_axes_and_partial_waves(card, block):
    out = np.full((2 * block[2], block[1], block[0]), -1, np.int32)
    result = card.run("positions", (1, 1, 2), block, out)
    z, y, x = np.indices(out.shape)
    assert not result.errors and (out == 10000 * z + 100 * y + x).all()
    assert result.observed.counters["write_bytes"] == out.nbytes


def test_static_and_dynamic_lds_add_up(card):
    data = np.arange(128, dtype=np.int32)
    result = card.run("reverse", (1,), (128,), data, 1, lds_bytes=512)
    assert not result.errors and result.figures.lds_bytes == 1024 and (data == 1001 * np.arange(128)[::-1]).all()
    short = errors(card.run("reverse", (1,), (128,), data, 1, lds_bytes=256))
    assert "768 bytes of LDS" in short["out-of-bounds"].message
    assert "lds-overflow" in errors(card.run("reverse", (1,), (128,), data, 1, lds_bytes=card_lds(card) - 256))


def stored_from_unwritten(card):
    """What the last launch first read, and on which line, for all that it stored from unwritten bits."""
    marks = [each.marks for each in card.memory.slots.values() if each.marks.bits is not None]
    origins = {card.memory.origins[number] for each in marks for number in each.origins[each.bits != 0].tolist()}
    return {(each.what, each.kernel.source(each.place).partition("// ")[2]) for each in origins}


@pytest.mark.parametrize(("zeroes", "expected"), [(0, {("LDS", "tree")}), (1, set())])
def test_a_sum_of_unwritten_lds_stays_marked(card, zeroes, expected):
    result = card.run("block_sum", (1,), (128,), np.arange(100, dtype=np.int32), np.zeros(1, np.int32), 100, zeroes)
    assert not result.errors and stored_from_unwritten(card) == expected


@pytest.mark.parametrize("written", [40, 64])
def test_the_unwritten_part_of_a_stack_array(card, written):
    x, out, is_wrong = np.arange(64, dtype=np.int32), np.zeros(64, np.int32), written < 64
    assert not card.run("stack_array", (1,), (64,), x, out, written, 0).errors
    assert stored_from_unwritten(card) == ({("scratch memory", "stack read")} if is_wrong else set())
    found = card.run("stack_array", (1,), (64,), x, out, written, 1).errors
    assert ["stack read" in each.source and "decides an address" in each.message for each in found] == [True] * is_wrong
    assert not card.run("stack_array", (1,), (40,), x, out, written, 1).errors


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("writers", [63, 64])
def test_unwritten_lds_decides_a_branch(card, writers, dry):
    found = card.run("flagged", (1,), (64,), np.zeros(64, np.int32), writers, dry=dry).errors
    expected = [("uninitialized", True)] * (writers < 64 and not dry)
    assert [(each.rule, "flag read" in each.source) for each in found] == expected


@pytest.mark.parametrize(("in_lds", "what"), [(0, "LDS"), (1, "scratch memory")])
@pytest.mark.parametrize("writes", [0, 1])
def test_unwritten_memory_behind_a_generic_pointer(card, in_lds, what, writes):
    assert not card.run("through_pointer", (1,), (64,), np.zeros(64, np.int32), in_lds, writes).errors
    assert stored_from_unwritten(card) == (set() if writes else {(what, "")})


def test_a_structs_padding_may_be_copied(card):
    result = card.run("padded", (1,), (64,), np.arange(64, dtype=np.int32), np.zeros(64, np.int32))
    assert not result.errors and not stored_from_unwritten(card)


def card_lds(card):
    return example_gpu(card.arch).architecture.lds_bytes


def test_a_missing_barrier_is_a_race_in_no_front_ends_words(card):
    race = errors(card.run("reverse", (1,), (128,), np.arange(128, dtype=np.int32), 0, lds_bytes=512))["race"]
    assert Path(race.file) == SOURCE
    assert not any(word in f"{race.message} {race.fix}" for word in ("tl.", "Triton", "Gluon", "program", "tensor"))


@pytest.mark.parametrize(("scale", "rules"), [(0, []), (1, ["race"])])
def test_waves_may_store_only_one_value_to_an_lds_address(card, scale, rules):
    found = errors(card.run("one_variable", (1,), (128,), np.zeros(128, np.int32), scale))
    assert list(found) == rules and all("every wave stores" in each.source for each in found.values())


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("skipped", [0, 1, 2, 3])
def test_waves_race_on_an_lds_variable_that_each_of_them_also_writes(card, skipped, dry):
    out = np.zeros(128, np.int32)
    result = card.run("count", (1,), (128,), out, skipped, dry=dry)
    assert list(errors(result)) == (["race"] if skipped else [])
    assert skipped or dry or (out == 129).all()


@pytest.mark.parametrize("lines", [True, False])
def test_the_load_before_a_compare_and_swap_in_lds_is_no_race(card, lines):
    out = np.zeros(152, np.int32)
    assert not card.run("count_in_bytes", (1,), (152,), out, 1, lines=lines).errors and (out == 38).all()
    assert "race" in errors(card.run("count_in_bytes", (1,), (152,), out, 0, lines=lines))


def test_a_ballot_has_the_waves_lanes(card):
    out, data = np.zeros(100, np.uint64), np.random.default_rng(0).integers(-1, 2, 100, np.int32)
    assert not card.run("votes", (1,), (100,), out, data).errors
    waves = [data[first : first + card.lanes] for first in range(0, 100, card.lanes)]
    assert out.tolist() == [sum(1 << n for n, x in enumerate(wave) if x > 0) for wave in waves for _ in wave]


def test_a_permute_crosses_the_halves_of_a_wave_except_on_rdna3(card):
    out = np.zeros(64, np.int32)
    card.run("across", (1,), (64,), out)
    assert (out == np.arange(64) ^ (33 if card.lanes == 64 and not card.arch.startswith("gfx11") else 1)).all()


def test_calls_and_constants(card):
    out = np.zeros(40, np.int32)
    assert not card.run("calls", (1,), (40,), out).errors
    assert out.tolist() == [2 * prime + 1 for prime in (2, 3, 5, 7, 11, 13, 17, 19)] * 5


def test_a_table_of_functions_is_relocated(card):
    out = np.zeros((2, 40), np.int32)
    assert not card.run("pointers", (2,), (40,), out).errors
    assert (out == [np.arange(40) ** 2, -np.arange(40)]).all()


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize(("atomically", "rules"), [(1, []), (0, ["race"])])
def test_workgroups_race_on_a_device_variable(card, atomically, rules, dry):
    assert list(errors(card.run("take_ticket", (3,), (1,), np.zeros(3, np.int32), atomically, dry=dry))) == rules


def test_a_dry_run_does_not_pass_a_call_whose_target_it_lacks(card):
    data = np.arange(40, dtype=np.int32) % 2
    result = card.run("chosen_by_data", (1,), (40,), data, dry=True)
    assert not result.errors and "limit" in [each.kind for each in result.observed.unchecked]
    assert not card.run("chosen_by_data", (1,), (40,), data).errors and data[:4].tolist() == [0, -1, 4, -3]


@pytest.mark.parametrize(("indices", "rules"), [((0, 0), []), ((4, 0), ["out-of-bounds"]), ((0, 4), ["out-of-bounds"])])
def test_a_dry_run_checks_the_calls_on_both_sides_of_an_unknown_branch(card, indices, rules):
    result = card.run("either_call", (1,), (1,), np.zeros(4, np.int32), np.zeros(1, np.int32), *indices, dry=True)
    assert not result.errors and [each.rule for each in result.observed.unchecked if each.kind == "possible"] == rules


def test_a_kernel_has_only_its_own_code_and_parameters(card):
    votes, copy = card.kernel("votes"), card.kernel("copy")
    assert [each.size for each in copy.parameters if not each.kind.startswith("hidden")] == [16, 4]
    assert [each.name for each in votes.instructions].count("s_endpgm") == 1
    assert (votes.static_lds_bytes, card.kernel("reverse").static_lds_bytes) == (0, 512)


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("lines", [True, False])
def test_each_fault_is_kept_with_or_without_lines(card, lines, dry):
    result = card.run("copy", (2,), (64,), np.zeros(100, "f4"), np.zeros(120, "f4"), 1, lines=lines, dry=dry)
    read, write = sorted(result.errors, key=lambda each: each.line)
    assert read.message == "workgroup 1 reads element 100 of `argument 0`, which has 100"
    assert write.message == "workgroup 1 writes element 120 of `argument 1`, which has 120"
    assert ("copy load" if lines else "_load_") in read.source and (
        "copy store" if lines else "_store_"
    ) in write.source


@pytest.mark.parametrize("dry", [False, True])
def test_the_rules_on_machine_code_run_and_the_others_are_named(card, dry):
    result = card.run("copy", (64,), (256,), np.zeros(2**19, "f4"), np.zeros(2**14, "f4"), 32, dry=dry)
    assert {"narrow-loads", "uncoalesced"} <= {each.rule for each in result.findings}
    assert "fp32-dot" in result.rules_not_run and "narrow-loads" not in result.rules_not_run


def test_a_guess_that_leaves_no_time_is_explained_in_no_front_ends_words(card):
    result = card.run("sum_to_length", (1,), (1,), np.zeros(999, "f4"), np.zeros(1, "i4"), np.zeros(1, "f4"), dry=True)
    (note,) = result.prediction.predicted_notes
    assert note.endswith("no time is predicted; give them in a small buffer that no kernel writes")


def test_a_prediction_does_not_depend_on_lines(card):
    rows, out = np.broadcast_to(np.float32(0), (2048, 2**17)), np.broadcast_to(np.float32(0), 2**19)
    results = [
        card.run("row_sums", (2048,), (256,), rows, out, 2**17, lines=lines, dry=True) for lines in (True, False)
    ]
    assert [each.observed.counters["read_bytes"] for each in results] == [2**30] * 2
    assert results[0].prediction.predicted_us == pytest.approx(results[1].prediction.predicted_us, rel=0.02)
    assert 1 <= results[0].prediction.predicted_us / results[0].prediction.floor_us < 3


@pytest.mark.parametrize("flags", [(), ("--offload-compress",)])
def test_a_bundle_has_a_code_object_for_each_target(flags):
    targets = [*AMD_TARGETS[::3], "gfx1101"]
    bundle = compiled(*(f"--offload-arch={arch}" for arch in targets), *flags)
    assert bundle.startswith(b"CCOB" if flags else b"__CLANG_OFFLOAD_BUNDLE__")
    assert [CodeObject(bundle, arch)["votes"].arch for arch in targets] == targets
    with pytest.raises(RooflabError, match="choose a target"):
        CodeObject(bundle)
    with pytest.raises(RooflabError, match="none for gfx950"):
        CodeObject(bundle, "gfx950")


@pytest.mark.parametrize("flags", [("--no-gpu-bundle-output",), (), ("--offload-compress",)])
def test_a_damaged_file_gets_one_error(flags):
    data, random = compiled("--offload-arch=gfx942", "-gline-tables-only", *flags), np.random.default_rng(0)
    for cut in (b"", b"hello", data[:20], data[:100], data[: len(data) // 2]):
        with pytest.raises(RooflabError):
            CodeObject(cut)["calls"]
    for _ in range(40):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=20)] = random.integers(256, size=20)
        try:
            assert all(kernel.arch == "gfx942" for kernel in CodeObject(changed.tobytes()).values())
        except RooflabError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("name", "last", "is_lost"), [("rank_narrow", 64, True), ("rank_narrow", 32, False), ("rank_wide", 64, False)]
)
def test_a_ballot_that_loses_its_upper_lanes(card, name, last, is_lost):
    found = errors(card.run(name, (1,), (64,), np.zeros(64, np.int32), (np.arange(64) < last).astype(np.int32)))
    assert list(found) == ["lane-mask"] * (is_lost and card.lanes == 64)


@pytest.mark.parametrize(("bins", "rules"), [(32, []), (4, ["race"])])
def test_lanes_that_count_into_one_bin_lose_updates(card, bins, rules):
    found = errors(card.run("count_in_lds", (1,), (32,), np.zeros(32, np.int32), np.arange(32, dtype=np.int32) % bins))
    assert list(found) == rules


def test_wave_synchronous_code_is_right(card):
    out = np.zeros(32, np.int32)
    assert not card.run("in_one_wave", (1,), (32,), out).errors and (out == 496).all()


def test_a_read_past_lds_is_out_of_bounds(card):
    found = errors(card.run("reverse", (1,), (64,), np.arange(128, dtype=np.int32), 1, lds_bytes=256))
    assert "reads past the 768 bytes" in found["out-of-bounds"].message


@pytest.mark.parametrize("dry", [False, True])
def test_a_generic_pointer_reaches_the_stack_lds_or_memory(card, dry):
    out, lane = np.full(128, 3, np.int32), np.arange(64)
    assert not card.run("anywhere", (1,), (64,), out, dry=dry).errors
    own, shared = np.where(lane % 3 == 0, 100, 1), np.where(lane % 3 == 1, 100, 2) + lane % 2 * 1000
    assert dry or (out[64:] == lane % 3 + 1 + own + shared).all()


@pytest.mark.parametrize(("mark", "is_outside"), [(79, False), (99, True), (-20, True)])
def test_an_index_outside_a_stack_array(card, mark, is_outside):
    marks = np.full(8 * 32, 40, np.int32)
    marks[100] = mark
    found = card.run("marks", (1,), (32,), np.zeros(32, np.int32), marks).errors
    assert [(each.rule, "marked" in each.source) for each in found] == [("out-of-bounds", True)] * is_outside
