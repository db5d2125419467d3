import pytest

from rooflab.backends import compile_launches, emulated


@pytest.fixture(params=["emulated", "dry"])
def findings(request):
    """The errors and the emulator's warnings of `launch(*tensors)`, by rule, from each backend in turn."""

    def find(launch, *tensors, arch="gfx942"):
        launches = []
        if request.param == "dry":
            launches = compile_launches(launch, *tensors, gpu=arch)
        else:
            with emulated(arch, launches.append):
                launch(*(tensor.clone() for tensor in tensors))
        return {
            each.rule: each
            for one in launches
            for each in one.findings
            if each.severity == "error" or each.rule in ("bank-conflicts", "uncoalesced")
        }

    find.is_dry = request.param == "dry"
    return find


@pytest.fixture
def emulated_errors():
    """The errors of `launch(*arguments)` by rule, for what only emulation can tell."""

    def find(launch, *arguments, arch="gfx942"):
        launches = []
        with emulated(arch, launches.append):
            launch(*arguments)
        return {each.rule: each for one in launches for each in one.errors}

    return find
