"""Follows a torch script's launches and tensors, and explains the check of its own that failed."""

from typing import Any

from rooflab.explain.expectation import TritonSource
from rooflab.explain.failures import Told, WrongValue
from rooflab.explain.history import subscripted
from rooflab.explain.inquiry import Inquiry
from rooflab.explain.questions import Questions
from rooflab.explain.recording import Recorder, Recording
from rooflab.explain.reproducer import KINDS, without_tensors
from rooflab.explain.tensors import TensorHistories
from rooflab.frontends.stand_in import NotEmulated
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.torch.sides import unseen
from rooflab.frontends.torch.values import Watcher
from rooflab.frontends.triton.call import Call
from rooflab.launch import Launch


class ScriptInquiry(Inquiry):
    """`tensors` must see the script's operators. It passes them on to the `inner` watcher."""

    def __init__(self, questions: Questions, gpu: str, memory: TensorMemory, inner: Watcher) -> None:
        super().__init__(questions, gpu, memory.owner)
        self._memory, self.tensors = memory, TensorHistories(self.journal, inner)

    def called(self, call: Call, binary: Any, recorder: Recorder, launch: Launch) -> Recording | None:
        with unseen():
            kinds = {name: KINDS[str(each.dtype)] for name, each in call.tensors() if str(each.dtype) in KINDS}
            if recording := self.launched(recorder, launch, kinds):
                recording.source = TritonSource(binary, without_tensors(call, self._memory.address))
        return recording

    def ended(self, error: BaseException | None) -> Told:
        """The script or a test has. An exception that is no assertion counts if it follows a comparison that failed."""

        def wrong() -> WrongValue | None:
            if error and (found := self.tensors.disagreement(error)):
                is_named = found.side in ("actual", "expected", "desired")  # Other functions' names tell nothing.
                name = f"`{subscripted(found.side, found.at)}`" if is_named else None
                lead = "where the script's last difference of two tensors is greatest, " * (found.side == "term")
                return WrongValue(found.element, name, found.value, found.other, lead)
            return WrongValue(element) if error and (element := self.tensors.non_finite(error)) else None

        is_own_check = isinstance(error, AssertionError | SystemExit) or type(error).__name__ == "Failed"  # pytest's
        is_evident = bool(error and (found := wrong()) and not found.lead)
        has_failed = error is not None and not isinstance(error, NotEmulated) and (is_own_check or is_evident)
        with unseen():
            told = list(self.settle(has_failed, wrong))
        self.tensors.forget()
        return iter(told)
