"""Checks the assertions that Inductor writes into a kernel, as on an index, and that it compiles out for ROCm."""

from collections.abc import Callable
from dataclasses import replace

from rooflab.backends.base import Backend
from rooflab.backends.contents import Contents, flat
from rooflab.frontends.torch.sides import unseen
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.outputs import Outputs
from rooflab.launch import Launch

_COST = "Inductor leaves this check out on ROCm, so the card goes on with a wrong value"
_FIX = "check the indices and the conditions that the model gives these operators"


def with_assertions(backend: Backend, call: Call, execute: Callable[[], Launch]) -> Launch:
    """Run a build that has them first, and undo what it wrote. An error of the launch itself says more than they do."""
    if call.compile_asserting is None or call.is_timing_run:
        return execute()
    binary = call.compile_asserting()
    with unseen():
        outputs = Outputs.of(binary, call.values)
        written = {name: flat(each) for name, each in call.tensors() if outputs.may_write(name)}
        before = Contents(written, backend.memory)
        trial = backend.execute(call, binary, backend.examiner.read(call, binary))
        before.restore()
    if (done := execute()).errors:
        return done
    failed = [replace(each, cost=_COST, fix=_FIX) for each in trial.errors if each.rule == "device-assert"]
    stopped = [each for each in trial.errors if each.rule == "unsupported-instruction"]
    if failed or stopped:  # Apart from `done`, whose errors would stop the script.
        backend.keep(replace(done, calls=0, findings=(*done.findings, *failed, *stopped)))
    return done
