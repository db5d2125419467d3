"""Enters the failures that a pool or unittest holds back, so that they never end the script."""

import contextlib
import unittest
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.pool import ApplyResult, MapResult
from typing import Any
from unittest import mock

from rooflab.frontends.stand_in import StandIn, ending


def _noting(note: Callable[..., object], owner: type, name: str) -> contextlib.AbstractContextManager[Any]:
    """Within, `note` gets the arguments of each call of that method first."""
    method = getattr(owner, name)

    def noted(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return method(*args, **kwargs)

    return mock.patch.object(owner, name, noted)


@contextlib.contextmanager
def noticing_unread_tasks(stand_in: StandIn) -> Iterator[None]:
    """A pool's task that raised counts as a thread that did, unless the code asks how it ended or cancels it."""
    raised: dict[object, BaseException] = {}
    asked: weakref.WeakSet[object] = weakref.WeakSet()

    def ask(task: object, *args: object, **kwargs: object) -> None:
        asked.add(task)
        raised.pop(task, None)

    def fail(task: object, exception: BaseException | None) -> None:
        if exception and task not in asked:
            raised.setdefault(task, exception)

    def end(task: Any, index: int, outcome: tuple[bool, Any]) -> None:
        if not (outcome[0] or task._error_callback):
            fail(task, outcome[1])

    notes: list[tuple[Callable[..., object], type, str]] = [
        (fail, Future, "set_exception"),
        *((ask, Future, name) for name in ("result", "exception", "cancel")),
        *((end, owner, "_set") for owner in (ApplyResult, MapResult)),
        *((ask, ApplyResult, name) for name in ("get", "successful")),
    ]
    with contextlib.ExitStack() as undo:
        for note in notes:
            undo.enter_context(_noting(*note))
        yield
    for error in list(raised.values()):
        stand_in.tell(ending("thread", error, "in a pool's task whose result was never read"))


@contextlib.contextmanager
def noticing_unittest(stand_in: StandIn) -> Iterator[None]:
    """`unittest.main(exit=False)` and a runner's `run` only print their failures."""

    def fail(result: object, test: unittest.TestCase, err: Any) -> None:
        if err:
            stand_in.tell(ending("test", err[1], test.id()))

    with (
        _noting(fail, unittest.TestResult, "addFailure"),
        _noting(fail, unittest.TestResult, "addError"),
        _noting(lambda result, test, subtest, err: fail(result, test, err), unittest.TestResult, "addSubTest"),
    ):
        yield
