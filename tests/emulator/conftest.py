import pytest
import torch

from rooflab.backends import emulated
from rooflab.hardware import AMD_TARGETS
from rooflab.hardware.architectures import ARCHITECTURES
from rooflab.hardware.target import current_target

DIFFERENT_SETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")


class Card:
    """Runs `launch(*tensors)` on copies of the tensors, and gives them back."""

    def __init__(self, arch, is_present=False):
        self.arch, self.is_present, self.architecture = arch, is_present, ARCHITECTURES[arch]
        self.launches = []

    def run(self, launch, *tensors, exact=True):
        copies = [tensor.clone() for tensor in tensors]
        with emulated(self.arch, self.launches.append):
            launch(*copies)
        assert [each for one in self.launches for each in one.findings if each.severity == "error"] == []
        if self.is_present:
            real = [tensor.cuda() for tensor in tensors]
            launch(*real)
            for ours, theirs in zip(copies, real, strict=True):
                limits = {"rtol": 0, "atol": 0} if exact else {}
                message = "the emulator (actual) and the card (expected) differ. {}".format
                torch.testing.assert_close(ours, theirs.cpu(), equal_nan=True, msg=message, **limits)
        return copies

    def ran(self, name):
        return any(each.name.startswith(name) for one in self.launches for each in one.instructions)


def pytest_generate_tests(metafunc):
    """A test's `targets(...)` mark says where it applies. The card that is present is compared with the emulator."""
    if "card" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("targets")
        targets = mark.args if mark else AMD_TARGETS
        usual = [arch for arch in targets if arch in DIFFERENT_SETS] if mark else ["gfx942", "gfx1201"]
        cards = [
            pytest.param((arch, False), id=arch, marks=[pytest.mark.wide] * (arch not in usual)) for arch in targets
        ]
        if torch.version.hip and torch.cuda.is_available() and (present := current_target().arch) in targets:
            cards.append(pytest.param((present, True), id="card", marks=pytest.mark.gpu))
        metafunc.parametrize("card", cards, indirect=True)


@pytest.fixture
def card(request):
    return Card(*request.param)


@pytest.fixture
def card_of():
    """For tests of the emulator alone."""
    return Card
