"""Follows the tensors in which an autotuner's configurations differ, to tell an output from scratch space.

The script goes on with the first configuration's values. The other's are carried along beside them, through torch's
operators and later launches. Partial sums that are laid out differently come to agree once they are added up. A
difference that reaches the script is the error `configs-disagree`.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from rooflab.backends.agreement import Difference, difference
from rooflab.backends.base import Backend
from rooflab.backends.contents import Contents, flat, reachable
from rooflab.checks.rules import Fault
from rooflab.frontends.torch.sides import each_tensor, storage_of, tensors_in, unseen, written_by
from rooflab.frontends.torch.values import Watcher
from rooflab.frontends.triton.call import Call
from rooflab.frontends.triton.outputs import Output, Outputs
from rooflab.launch import Launch
from rooflab.verdict import Entry

_OVERWRITING = ("zero_", "fill_", "copy_")
_REDUCING = ("sum", "nansum", "mean", "amax", "amin", "max", "min", "logsumexp", "prod")
_MOST_REPEATS = 8  # Of later launches with another configuration's values.


class Alternative(NamedTuple):
    """What a storage would hold with the other configuration. `difference` names the kernel's own tensor."""

    values: torch.Tensor
    difference: Difference
    output: Output


@dataclass(eq=False)
class Dispute:
    """A configuration's launch, before it ran and `done`, and the `message` and `fix` of its finding.

    It `is_scratch` once there is a sign of that: another tensor that agrees, or a later step after which all do.
    """

    call: Call
    binary: Any
    launch: Launch
    done: Launch
    message: str
    fix: str
    alternatives: dict[Any, Alternative]
    is_scratch: bool
    repeats: int = 0
    first: Difference = field(init=False)
    entry: Entry = field(init=False)

    def __post_init__(self) -> None:
        self.first = next(iter(self.alternatives.values())).difference
        self.entry = Entry(
            "configuration", "unchecked", f"the configurations of {self.call.name} differ: {self.first.text}"
        )

    def touching(self, tensors: list[torch.Tensor]) -> list[Alternative]:
        """Those that differ within these views."""
        found = ((tensor, self.alternatives.get(storage_of(tensor))) for tensor in tensors)
        return [each for tensor, each in found if each and _flags_of(tensor, each).any()]


def _view(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return whole.as_strided(like.shape, like.stride(), like.storage_offset())


def _flags_of(tensor: torch.Tensor, alternative: Alternative) -> torch.Tensor:
    wrong = alternative.difference.wrong
    return _view(wrong, tensor) if tensor.element_size() == alternative.values.element_size() else wrong


class Disputes(Watcher):
    def __init__(self, backend: Backend) -> None:
        self._backend, self._open, self._expected = backend, list[Dispute](), list[Dispute]()
        self._is_suspended = False

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For timing runs, whose changes are undone."""
        before, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = before

    def expect(self, disputes: list[Dispute], at_once: bool = False) -> None:
        """Unless they begin `at_once`, they do after the next launch, which is the winner's."""
        (self._open if at_once else self._expected).extend(disputes)
        for dispute in disputes:
            self._backend.tell(dispute.entry)

    def _confirm(self, dispute: Dispute, found: Difference) -> None:
        cost = "the result depends on which configuration the autotuner picks"
        fault = Fault("configs-disagree", None, f"{dispute.message}: {found.text}", cost, dispute.fix)
        self._open.remove(dispute)
        self._backend.tell(replace(dispute.entry, status="checked"))
        self._backend.keep(replace(dispute.done, calls=0).with_fault(fault))

    def _dismiss(self, dispute: Dispute) -> None:
        what = f"the configurations of {dispute.call.name} differ only in scratch space, which changes no result"
        self._open.remove(dispute)
        self._backend.tell(replace(dispute.entry, status="named", text=what))

    def read(self, tensor: torch.Tensor) -> None:
        with unseen(), self._backend.lock:
            for dispute in list(self._open):
                for alternative in dispute.touching([tensor]):
                    self._confirm(dispute, alternative.difference)

    def operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func._opname
        if not self._open or func.is_view or name == "set_" or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        if self._is_suspended and name != "zero_":
            return func(*args, **kwargs)
        with self._backend.lock:
            written = written_by(func, args, kwargs)
            inputs = tensors_in((args[1:] if name in _OVERWRITING else args, {**kwargs, "out": None}))
            others = {each: self._with_other_values(each, func, args, kwargs, inputs) for each in list(self._open)}
            result = func(*args, **kwargs)
            for dispute, other in others.items():
                if other:
                    self._follow(dispute, name, tensors_in(result) or written, *other)
                elif dispute in self._open:
                    self._overwrite(dispute, written)
            return result

    def _with_other_values(
        self, dispute: Dispute, func: Any, args: tuple, kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> tuple[Alternative, list[torch.Tensor]] | None:
        """The operator's results with the other configuration, if it reads a difference that can be followed."""
        if not (read := dispute.touching(inputs)):
            return None
        is_part = any(each.numel() < len(read[0].values) for each in inputs if dispute.touching([each]))
        if is_part and self._backend.statements.mention("best_config"):
            self._dismiss(dispute)  # The script takes as much of the tensor as the winner has filled.
            return None
        changed = {storage_of(each) for each in written_by(func, args, kwargs)}

        def other(tensor: torch.Tensor) -> torch.Tensor:
            alternative = dispute.alternatives.get(storage_of(tensor))
            if not alternative and storage_of(tensor) not in changed:
                return tensor
            return _view((alternative.values.view(tensor.dtype) if alternative else flat(tensor)).clone(), tensor)

        results: list[torch.Tensor] = []
        if torch.Tag.nondeterministic_seeded not in func.tags and torch.Tag.dynamic_output_shape not in func.tags:
            with contextlib.suppress(RuntimeError, IndexError):  # As for an index that the other left unwritten.
                results = tensors_in(func(*each_tensor(other, args), **each_tensor(other, kwargs)))
        # A comparison or a number is the script's own look at the values.
        if not results or any(each.dtype == torch.bool or storage_of(each) is None for each in results):
            self._confirm(dispute, read[0].difference)
            return None
        return read[0], results

    def _follow(
        self, dispute: Dispute, name: str, ours: list[torch.Tensor], read: Alternative, theirs: list[torch.Tensor]
    ) -> None:
        output = replace(read.output, is_rounded=False, follows_atomics=False, is_read_back=False)
        agree = [self._record(dispute, flat(a), flat(b), read, output) for a, b in zip(ours, theirs, strict=False)]
        dispute.is_scratch |= name in _REDUCING and agree[0]

    def _record(
        self, dispute: Dispute, ours: torch.Tensor, theirs: torch.Tensor, read: Alternative, output: Output
    ) -> bool:
        """Whether they agree. If not, `theirs` is carried on."""
        dispute.alternatives.pop(ours.untyped_storage(), None)
        if found := difference("", ours, theirs, output):
            traced = Difference(found.wrong, read.difference.text)
            dispute.alternatives[ours.untyped_storage()] = Alternative(theirs.clone(), traced, output)
        return not found

    def _overwrite(self, dispute: Dispute, written: list[torch.Tensor]) -> None:
        for tensor in written:
            if alternative := dispute.alternatives.get(storage_of(tensor)):
                _view(alternative.values.view(tensor.dtype), tensor).copy_(tensor)
                _flags_of(tensor, alternative).fill_(False)

    def launch(self, call: Call, binary: Any, launch: Launch, execute: Callable[[], Launch]) -> Launch:
        """Make a launch, and repeat it with the values of each other configuration that it could meet."""
        if not self._open:
            done = execute()
        else:
            with unseen():
                tensors = reachable(call.values, self._backend.memory)
                before, done = Contents(tensors, self._backend.memory), execute()
                after = Contents(tensors, self._backend.memory)
                for dispute in list(self._open):
                    self._repeat(dispute, call, binary, launch, tensors, before, after)
                after.restore()
        self._open, self._expected = self._open + self._expected, []
        return done

    def _repeat(
        self, dispute: Dispute, call: Call, binary: Any, launch: Launch, tensors: dict[str, torch.Tensor],
        before: Contents, after: Contents,
    ) -> None:  # fmt: skip
        read = dispute.touching(list(tensors.values()))
        is_own = call.kernel is dispute.call.kernel and call.arguments == dispute.call.arguments
        if not (read or is_own):
            return
        if dispute.repeats == _MOST_REPEATS:
            self._close(dispute)
            return
        dispute.repeats += 1
        before.restore()
        for tensor in tensors.values():
            if alternative := dispute.alternatives.get(tensor.untyped_storage()):
                tensor.copy_(alternative.values.view(tensor.dtype))
                self._backend.memory.marks(tensor.untyped_storage()).clear()  # It may have written other parts.
        if is_own:  # On a card the other configuration would make this call too.
            constants = {name: dispute.call.values[name] for name in dispute.call.constexprs}
            call, binary, launch = replace(dispute.call, values=call.values | constants), dispute.binary, dispute.launch
        cause = read[0] if read else Alternative(torch.empty(0), dispute.first, Output())
        if self._backend.execute(call, binary, launch).errors and read:
            self._confirm(dispute, cause.difference)
            return
        outputs, agree = Outputs.of(binary, call.values), []
        for name, tensor in tensors.items():
            aliases = [each for each, view in call.tensors() if view.untyped_storage() is tensor.untyped_storage()]
            if any(map(outputs.may_write, aliases or [name])):
                theirs, output = tensor.clone(), outputs.output(name, *aliases)
                was_disputed = tensor.untyped_storage() in dispute.alternatives
                tensor.copy_(after.held[name])
                output = replace(output, slack=max(output.slack, cause.output.slack))
                agree += [self._record(dispute, tensor, theirs, cause, output)][was_disputed:]
        dispute.is_scratch |= not is_own and bool(agree) and all(agree)

    def _close(self, dispute: Dispute) -> None:
        if dispute.is_scratch:
            self._dismiss(dispute)
        else:
            self._confirm(dispute, dispute.first)

    def settle(self, results: object, arguments: object) -> None:
        """A function's caller reads its results, and the arguments that were no scratch space of the kernel's."""
        self._open, self._expected = self._open + self._expected, []
        for dispute in list(self._open):
            with unseen():
                outputs = [each for each in dispute.touching(tensors_in(arguments)) if not each.output.is_read_back]
                seen = dispute.touching(tensors_in(results)) + outputs
            if seen:
                self._confirm(dispute, seen[0].difference)
            else:
                self._close(dispute)
