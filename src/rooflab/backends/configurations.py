"""An emulated autotuner's search: every configuration runs from the same inputs, and is compared with the first."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rooflab.backends.account import is_empty
from rooflab.backends.agreement import Difference, bits, difference
from rooflab.backends.base import Backend
from rooflab.backends.contents import Contents, reachable
from rooflab.backends.disputes import Alternative, Dispute, Disputes
from rooflab.checks.rules import Fault
from rooflab.frontends.stand_in import Progress, Tuning
from rooflab.frontends.torch.sides import unseen
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.outputs import Outputs
from rooflab.launch import Launch
from rooflab.verdict import Entry

_NUDGE = 2.0**-7  # Large enough to change a bf16.
_NUDGES = 2  # Each is tried with both signs, so that a near tie goes the other way in one of them.
_FOLLOW_BLOCKS = "make the masks and the grid follow the block sizes, or prune the configurations that cannot work"
_RESET = "name that tensor in the autotuner's `reset_to_zero` if the kernel adds to it, or else in `restore_value`"


class _Reference:
    """The launch of the first configuration that fits, with the tensors before it and after it."""

    def __init__(self, backend: Backend, tensors: dict[str, torch.Tensor], call: Call, binary: Any, launch: Launch):
        self.backend, self.tensors, self.call, self.binary, self.launch = backend, tensors, call, binary, launch
        self.before = self.after = Contents(tensors, backend.memory)

    @functools.cached_property
    def sensitivity(self) -> dict[str, torch.Tensor]:
        """How far each element moves per unit of relative noise on the inputs: the size of the terms behind it."""
        now, generator = Contents(self.tensors, self.backend.memory), torch.Generator().manual_seed(0)
        moves = {name: torch.zeros(len(tensor), dtype=torch.float64) for name, tensor in self.tensors.items()}
        floats = [name for name, each in self.tensors.items() if each.is_floating_point() and each.element_size() > 1]
        for _ in range(_NUDGES):
            noise = {name: _NUDGE * torch.randn(len(self.tensors[name]), generator=generator) for name in floats}
            for sign in (1, -1):
                self.before.restore()
                for name in floats:
                    self.tensors[name].mul_(1 + sign * noise[name])
                self.backend.execute(self.call, self.binary, self.launch)
                for name, tensor in self.tensors.items():
                    if "_x2" not in str(tensor.dtype):
                        moved = (tensor.double() - self.after.held[name].double()).abs().nan_to_num(0, 0, 0)
                        moves[name] = torch.maximum(moves[name], moved / _NUDGE)
        now.restore()
        return moves

    def differences(self, call: Call, binary: Any) -> dict[str, Difference | None]:
        """For each tensor that either launch has changed: how what it holds now differs from the reference's."""
        found = {}
        kernels = [Outputs.of(binary, call.values), Outputs.of(self.binary, call.values)]
        for name, tensor in self.tensors.items():
            before, after = self.before.held[name], self.after.held[name]
            written = (bits(before) != bits(after)).any(1)
            if written.any() or not torch.equal(bits(before), bits(tensor)):
                output = max(
                    (each.output(*_aliases(call, name, tensor)) for each in kernels), key=lambda each: each.slack
                )
                found[name] = difference(name, after, tensor, output, written, lambda name=name: self.sensitivity[name])  # type: ignore[misc]
        return found


def _aliases(call: Call, name: str, tensor: torch.Tensor) -> list[str]:
    """The parameters that are views of this tensor."""
    return [name, *(each for each, view in call.tensors() if view.untyped_storage() is tensor.untyped_storage())]


class ComparedTuning(Tuning):
    """On a card each timing run changes the tensors, unless the tuner's hooks undo that. Here the first one does."""

    def __init__(
        self,
        backend: Backend,
        open_disputes: Disputes,
        run: Callable[[Call, int], tuple[Any, Launch]],
        arguments: dict[str, Any],
        again: bool,
    ) -> None:
        """`run` makes a launch that counts for that many calls."""
        self._open_disputes, self._run = open_disputes, run
        self._backend, self._again = backend, again
        with unseen():
            self._tensors = reachable(arguments, backend.memory)
            self._untouched = Contents(self._tensors, self._backend.memory)
        self._reference: _Reference | None = None
        self._left: Contents | None = None  # By the first timing run and its hooks.
        self._disputes, self._side_effects = list[Dispute](), list[Dispute]()
        self._is_rerun = self._needs_rerun = False

    def time(self, timing_run: Callable[[], object]) -> bool:
        if self._reference and not self._backend.settings.all_configs:
            what = f"--no-all-configs left out the other configurations of {self._reference.call.name}"
            self._backend.tell(Entry("option", "named", what))
            return False
        with unseen():
            self._untouched.restore()
        self._backend.timing, self._is_rerun, self._needs_rerun = self, False, False
        try:
            with self._open_disputes.suspended():
                timing_run()
                if self._needs_rerun:  # As the winner, it would be launched on what its timing run has left.
                    self._is_rerun = True
                    timing_run()
        finally:
            self._backend.timing = None
            with unseen():
                if self._left:
                    self._left.restore()
                elif self._reference:
                    self._left = Contents(self._tensors, self._backend.memory)
        return True

    def run(self, call: Call, binary: Any, launch: Launch, execute: Callable[[], Launch]) -> Launch | None:
        """Make a timing run's launch, and give its record if that is to be kept."""
        with unseen():
            if self._reference is None:
                reference = _Reference(self._backend, self._tensors, call, binary, launch)
                done = execute()
                reference.after, self._reference = Contents(self._tensors, self._backend.memory), reference
            elif (done := execute()).counters or is_empty(done):
                dispute = self._compare(self._reference, call, binary, launch, done)
                if dispute:
                    (self._side_effects if self._is_rerun else self._disputes).append(dispute)
                self._needs_rerun = not (dispute or self._again) and Outputs.of(binary, call.values).reads_an_output
        return None if (self._again or self._is_rerun) and done.counters and not done.errors else done

    def _compare(self, reference: _Reference, call: Call, binary: Any, launch: Launch, done: Launch) -> Dispute | None:
        self._backend.tell(Progress(f"{self._backend.gpu.id}: comparing the configurations of {call.name}"))
        found, outputs = reference.differences(call, binary), Outputs.of(binary, call.values)
        alternatives = {}
        for name, tensor in self._tensors.items():
            if differs := found.get(name):
                output = outputs.output(*_aliases(call, name, tensor))
                alternatives[tensor.untyped_storage()] = Alternative(tensor.clone(), differs, output)
        if not alternatives:
            return None
        ours, theirs = (call.autotune or {})["config"], (reference.call.autotune or {})["config"]
        rival = " ".join(f"{name}={value}" for name, value in theirs.items() if ours.get(name) != value)
        when, fix = ("after the timing runs", _RESET) if self._is_rerun else ("from the same inputs", _FOLLOW_BLOCKS)
        message = f"{when}, this configuration and the one with {rival} disagree"
        return Dispute(call, binary, launch, done, message, fix, alternatives, None in found.values())

    def finish(self, winner: Call | None) -> Any:
        self._open_disputes.expect(self._disputes)
        if winner is None or self._reference is None:
            with unseen():
                (self._untouched if self._again else self._left or self._untouched).restore()
            return winner and self._backend.launch(winner)
        reference = self._reference
        # Its timing run already stands for this call.
        binary, launch = self._run(winner, 0)
        with unseen():
            changed = [each for each in reference.differences(winner, binary).values() if each]
        if changed and winner.config == reference.call.config:
            message = f"the autotuner's timing runs change the result of the call that tunes: {changed[0].text}"
            cost = "the first call for each key is wrong, on a card too"
            self._backend.keep(launch.with_fault(Fault("tuning-side-effect", None, message, cost, _RESET)))
        else:
            self._open_disputes.expect(self._side_effects, at_once=True)
        return binary
