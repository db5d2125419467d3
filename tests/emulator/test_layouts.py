"""The order of K cancels out of a product, so each element is placed as AMD's calculator says, and looked for."""

import csv
import re

import numpy as np
import pytest

from rooflab.hardware.architectures import ARCHITECTURES

TARGETS = {"cdna3": "gfx942", "rdna3": "gfx1100", "rdna4": "gfx1201"}
FIRST = np.array([0, 8, 4, 12])  # On RDNA4 in a wave of 64: the first row of each sixteen lanes.


def check(one_wave, family, name, places):
    """`places` has the row and the column in each [lane, slot] of A, B and D."""
    integers = "iu8" in name
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 9, places[operand].max((1, 2)) + 1) for operand in "AB")
    loaded = [
        x[tuple(places[operand])].astype("u1" if integers else "f2").view("u4") for x, operand in [(a, "A"), (b, "B")]
    ]
    count, slots = loaded[0].shape[1], places["D"].shape[2]
    text = f"{name} v[0:{slots - 1}], v[32:{31 + count}], v[48:{47 + count}], 0"
    found = one_wave(TARGETS[family], text, {32: loaded[0], 48: loaded[1]})[:, :slots]
    assert (found.view("i4" if integers else "f4") == (a @ b)[tuple(places["D"])]).all()


@pytest.mark.parametrize(
    ("family", "name", "k", "row"),
    [
        ("cdna3", "v_mfma_f32_16x16x16_f16", lambda group, slot: 4 * group + slot, lambda group, r: 4 * group + r),
        (
            "cdna3",
            "v_mfma_f32_32x32x8_f16",
            lambda group, slot: 4 * group + slot,
            lambda group, r: r // 4 * 8 + 4 * group + r % 4,
        ),
        ("rdna3", "v_wmma_f32_16x16x16_f16", lambda group, slot: slot, lambda group, r: 2 * r + group),
        (
            "rdna4",
            "v_wmma_f32_16x16x16_f16",
            lambda group, slot: slot // 4 * 8 + 4 * group + slot % 4,
            lambda group, r: 8 * group + r,
        ),
    ],
)
def test_the_formulas_of_the_isa_guides(one_wave, family, name, k, row):
    lanes, (side, depth) = ARCHITECTURES[TARGETS[family]].wave_size, map(int, re.search(r"x(\d+)x(\d+)", name).groups())
    lane, slot = np.indices((lanes, depth if family == "rdna3" else side * depth // lanes))
    d_lane, register = np.indices((lanes, side * side // lanes))
    a = np.array([lane % side, k(lane // side, slot)])
    check(one_wave, family, name, {"A": a, "B": a[::-1], "D": np.array([row(d_lane // side, register), d_lane % side])})


@pytest.mark.parametrize(
    ("family", "name", "k", "row"),
    [
        ("rdna3", "v_wmma_f32_16x16x16_f16", lambda group, slot: slot, lambda group, r: 4 * r + group),
        ("rdna4", "v_wmma_f32_16x16x16_f16", lambda group, slot: 4 * group + slot, lambda group, r: FIRST[group] + r),
        (
            "rdna4",
            "v_wmma_i32_16x16x16_iu8",
            lambda group, slot: FIRST[group] + slot,
            lambda group, r: FIRST[group] + r,
        ),
    ],
)
def test_waves_of_64_on_rdna(one_wave, family, name, k, row):
    """As AMD's matrix instruction calculator prints them."""
    (lane, slot), (d_lane, register) = np.indices((64, 16 if family == "rdna3" else 4)), np.indices((64, 4))
    a = np.array([lane % 16, k(lane // 16, slot)])
    check(one_wave, family, name, {"A": a, "B": a[::-1], "D": np.array([row(d_lane // 16, register), d_lane % 16])})


def test_the_calculators_own_tables(one_wave, samples):
    tables = sorted((samples / "layouts").glob("*-A.csv"))
    assert tables
    for table in tables:
        family, name, _ = table.name.split("-")
        places = {}
        for operand in "ABD":
            with table.with_name(f"{family}-{name}-{operand}.csv").open(encoding="utf-8") as file:
                rows = list(csv.reader(file))[1:]
            places[operand] = np.array([[re.findall(r"\d+", cell) for cell in row[1:]] for row in rows], int).transpose(
                2, 0, 1
            )
        check(one_wave, family, name, places)
