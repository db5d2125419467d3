"""The account behind every verdict: an entry for each thing that was asked for, and the one rule that judges them."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["passed", "failed", "incomplete"]
Status = Literal["checked", "failed", "unchecked", "named"]
"""`named` was not checked, for a reason that hides no fault: the user left it out, or the code expects its failure."""

Kind = Literal[
    "launch", "finding", "configuration", "compiled region", "operator", "thread", "process", "script", "guess",
    "test", "skipped test", "test without a launch", "expected failure", "kernel left out", "option", "baseline",
    "stage", "timing", "result", "explanation", "graph",
]  # fmt: skip

_numbers = itertools.count()


@dataclass(frozen=True)
class Entry:
    """`text` says what happened, and `remedy` what would clear an unchecked entry. `--ignore` of its `rule` does too.

    Work is entered as unchecked before it starts, and a later entry with the same `key` takes that one's place. So
    work that never ends, or whose process dies, stays unchecked.
    """

    kind: Kind
    status: Status
    text: str = ""
    remedy: str = ""
    rule: str | None = None
    is_exit_status: bool = False  # It knows only that something exited, and not why.
    refusal: str | None = None  # For a script or a test that a refusal ended: the text of that refusal's own entry.
    key: tuple[int, int] = field(default_factory=lambda: (os.getpid(), next(_numbers)), compare=False)

    @classmethod
    def of(cls, kind: Kind, failed: object = False, unchecked: object = False) -> "Entry":
        """For work that is over, and that its report describes elsewhere."""
        return cls(kind, "failed" if failed else "unchecked" if unchecked else "checked")

    def as_dict(self) -> dict[str, str]:
        return {"kind": self.kind, "status": self.status, "text": self.text, "remedy": self.remedy}

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text


def decide(entries: Iterable[Entry]) -> Outcome:
    """Passed only if something was checked, and nothing failed or went unchecked."""
    statuses = {entry.status for entry in entries}
    if "failed" in statuses:
        return "failed"
    return "passed" if "checked" in statuses and "unchecked" not in statuses else "incomplete"
