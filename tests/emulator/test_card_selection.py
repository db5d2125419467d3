"""Which of these tests `make test-card` runs on the card that is present."""

import pytest

from rooflab.hardware import AMD_TARGETS


@pytest.mark.parametrize("arch", ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1152"])
def test_a_sibling_runs_the_tests_of_its_family(selection, arch):
    (card,) = selection(arch, AMD_TARGETS)
    assert (card.values, [mark.name for mark in card.marks]) == (((arch, True),), ["gpu"])
    assert selection(arch, ["gfx942", "gfx1201"]) == []


@pytest.mark.parametrize("arch", ["gfx908", "gfx1030", "gfx1300"])
def test_a_card_that_is_not_emulated_is_told_so(selection, arch):
    (card,) = selection(arch, AMD_TARGETS)
    assert card.marks[-1].kwargs == {"reason": f"rooflab does not emulate {arch}"}
