import pytest
import torch

from rooflab.backends import emulated
from rooflab.backends.base import is_emulated
from rooflab.emulator.dispatch import Dispatch
from rooflab.emulator.memory import Memory
from rooflab.examine import Mode, examine
from rooflab.hardware import AMD_TARGETS, example_gpu
from rooflab.hardware.architectures import ARCHITECTURES
from rooflab.hardware.target import current_target
from rooflab.isa.assembly import read_assembly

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


def present_card(arch, targets):
    """It is tested wherever a target of its family is. One that is not emulated is skipped, with that reason."""
    marks = [pytest.mark.gpu]
    if arch not in ARCHITECTURES or not is_emulated(example_gpu(arch)):
        marks.append(pytest.mark.skip(reason=f"rooflab does not emulate {arch}"))
    elif ARCHITECTURES[arch].family not in {ARCHITECTURES[each].family for each in targets}:
        return []
    return [pytest.param((arch, True), id="card", marks=marks)]


def pytest_generate_tests(metafunc):
    """A test's `targets(...)` mark says where it applies. The card that is present is compared with the emulator."""
    if "card" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("targets")
        targets = mark.args if mark else AMD_TARGETS
        usual = [arch for arch in targets if arch in DIFFERENT_SETS] if mark else ["gfx942", "gfx1201"]
        cards = [
            pytest.param((arch, False), id=arch, marks=[pytest.mark.wide] * (arch not in usual)) for arch in targets
        ]
        if torch.version.hip and torch.cuda.is_available():
            cards += present_card(current_target().arch, targets)
        metafunc.parametrize("card", cards, indirect=True)


@pytest.fixture
def card(request):
    return Card(*request.param)


@pytest.fixture
def card_of():
    """For tests of the emulator alone."""
    return Card


@pytest.fixture
def selection():
    return present_card


def _one_wave(arch, text, registers):
    """The 16 registers from v0 on, by lane, after some instructions on `registers`: [lane, dword]s by their first."""
    settings = {"float_denorm_mode_32": 3, **{f"system_sgpr_workgroup_id_{axis}": 0 for axis in "xyz"}}
    settings["wavefront_size32"] = int(len(registers[32]) == 32)
    # The sanitizer sees only what instructions write, so each register is cleared before it is filled.
    clearing = [f"v_mov_b32 v{first + n}, 0" for first, dwords in registers.items() for n in range(dwords.shape[1])]
    body = "\n\t".join(lines := [*clearing, "s_nop 1", *text.splitlines()])
    assembly = f'\t.amdgcn_target "{arch}"\nk:\n\t{body}\n\ts_endpgm\n\t.amdhsa_kernel k\n'
    assembly += "".join(f"\t.amdhsa_{name} {value}\n" for name, value in settings.items())
    result = []

    def fill(waves):
        for first, dwords in registers.items():
            waves.set_dwords(range(256 + first, 256 + first + dwords.shape[1]), dwords[None, None], None)

    watch = {len(clearing): fill, len(lines) - 1: lambda waves: result.append(waves.dwords(range(256, 272))[0, 0])}
    kernel = read_assembly(assembly)["k"]
    dispatch = Dispatch((1, 1, 1), (kernel.architecture.wave_size, 1, 1), 1024)
    assert examine(kernel, dispatch, example_gpu(arch), Memory(), mode=Mode(after=watch)).errors == []
    return result[0]


@pytest.fixture
def one_wave():
    return _one_wave
