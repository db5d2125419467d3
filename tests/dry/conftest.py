import pytest
import torch

from rooflab.backends import compile_launches
from rooflab.emulator.memory import SLOT_BITS
from rooflab.frontends.triton.examining import Examiner


@pytest.fixture(params=["gfx942", "gfx1201", pytest.param("gfx950", marks=pytest.mark.wide)])
def arch(request):
    return request.param


@pytest.fixture
def dry(arch, monkeypatch):
    """The dry run of `launch(*arguments)`. It knows the values of CPU tensors, and not those of meta tensors."""
    run = Examiner.run

    def dry_run(launch, *arguments, **options):
        known = {n: each for n, each in enumerate(arguments) if isinstance(each, torch.Tensor) and not each.is_meta}
        contents = {n: each.numpy().view("u1").ravel().copy() for n, each in known.items()}
        passed = [each.to("meta") if n in known else each for n, each in enumerate(arguments)]

        def run_with_values(examiner, call, binary, tensors, mode):
            for n, data in contents.items():
                data.flags.writeable = False
                tensors.memory.slots[tensors.address(passed[n]) >> SLOT_BITS].data = data
            return run(examiner, call, binary, tensors, mode)

        monkeypatch.setattr(Examiner, "run", run_with_values)
        (found,) = compile_launches(launch, *passed, gpu=arch, **options)
        return Found(found)

    return dry_run


class Found:
    """A launch, with its errors by rule and its unchecked lines by kind."""

    def __init__(self, launch):
        self.launch = launch
        self.errors = {each.rule: each for each in launch.findings if each.severity == "error"}
        self.kinds = {each.kind for each in launch.unchecked}
        self.possible = {each.rule for each in launch.unchecked if each.kind == "possible"}

    def __getattr__(self, name):
        return getattr(self.launch, name)

    def __repr__(self):
        return repr(([each.message for each in self.errors.values()], self.unchecked, self.predicted_notes))
