"""Gives each of pytest's tests an entry in the account. It does nothing unless a GPU stands in."""

from collections.abc import Generator
from typing import Any

import pytest
from _pytest.skipping import xfailed_key

from rooflab.frontends.stand_in import ACTIVE, ending
from rooflab.verdict import Entry

_LAUNCHES_BEFORE = pytest.StashKey[int]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    for stand_in in ACTIVE[-1:]:
        item.stash[_LAUNCHES_BEFORE] = stand_in.launches
    return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    for stand_in in ACTIVE[-1:]:
        stand_in.expects_failure = bool(item.stash.get(xfailed_key, None))
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report, error = (yield), call.excinfo and call.excinfo.value
    for stand_in in ACTIVE[-1:]:
        stand_in.expects_failure |= hasattr(report, "wasxfail")
        if call.when != "setup" or error:
            stand_in.settle(None if report.skipped else error)
        stand_in.expects_failure = False
        if report.failed:  # With no exception, if it passed although it is marked to fail.
            stand_in.tell(ending("test", error or AssertionError(str(report.longrepr)), item.nodeid))
        elif report.skipped:
            kind: Any = "expected failure" if hasattr(report, "wasxfail") else "skipped test"
            stand_in.tell(Entry(kind, "named", item.nodeid))
        elif call.when == "call" and stand_in.launches > item.stash.get(_LAUNCHES_BEFORE, 0):
            stand_in.tell(Entry("test", "checked", item.nodeid))
        elif call.when == "call":
            stand_in.tell(Entry("test without a launch", "named", item.nodeid))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    for stand_in in ACTIVE[-1:]:
        if report.failed:
            stand_in.tell(ending("test", report.call.excinfo.value, collector.nodeid))
        elif report.skipped:
            stand_in.tell(Entry("skipped test", "named", collector.nodeid))
    return report
