"""Gives each test its verdict, its time limit and its entry in the account."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest
from _pytest.skipping import xfailed_key

from rooflab.backends.base import Backend
from rooflab.backends.events import Run
from rooflab.checks.rules import RULES
from rooflab.frontends.stand_in import Event, FoundIn, Progress, ending
from rooflab.launch import Launch
from rooflab.report.baseline import Baseline
from rooflab.suite.judging import Judgement, judge, without_advice
from rooflab.suite.time_limit import OutOfTime, TimeLimit
from rooflab.verdict import Entry

_PROPERTY = "rooflab"
_WORST_FIRST = ("failed", "unchecked", "checked", "named")
_MORE_TIME = "use smaller sizes, or a larger --rooflab-timeout"


class Verdicts:
    """A plugin. While it `listens`, it hears all that the backend tells, and passes that on."""

    def __init__(self, backend: Backend, timeout_s: float) -> None:
        self._backend, self._tell, self._limit = backend, backend.tell, TimeLimit(timeout_s)
        self._baseline = Baseline.read(backend.settings.baseline) if backend.settings.baseline else None
        self._run = Run(backend.gpu)  # What has happened since the last report.
        self._launches_before, self._has_launched = 0, False
        self._entered: Entry | None = None  # The running test's own.
        self._set_up_now: dict[object, Run] = {}  # What each fixture that is being set up has done so far.
        self._shared: dict[object, Run] = {}  # The same, for those that an earlier test has set up.
        self._set_up_by_test: dict[object, Run] = {}

    def hear(self, event: Event) -> None:
        if isinstance(event, Launch):
            event = without_advice(event, self._backend.settings)
        if not isinstance(event, Progress):  # pytest shows its own.
            self._tell(event)
            for run in (self._run, *self._set_up_now.values()):
                run.add(event)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        self._shared.pop(fixturedef, None)
        if fixturedef.scope == "function":
            return (yield)
        self._set_up_now[fixturedef] = Run(self._backend.gpu)
        try:
            return (yield)
        finally:
            self._set_up_by_test[fixturedef] = self._set_up_now.pop(fixturedef)

    def _add_shared_fixtures(self, item: pytest.Item) -> None:
        """A fixture's launches count for every test that uses it, although only the first one sets it up."""
        used = getattr(getattr(item, "_request", None), "_fixture_defs", {}).values()
        for launch in (launch for each in used if each in self._shared for launch in self._shared[each].launches):
            self._has_launched = True
            if launch.errors:
                self._run.add(launch)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._backend.news_of_children()  # What happened between tests counts only for the whole run.
        self._run, self._has_launched = Run(self._backend.gpu), False
        self._launches_before, self._entered = self._backend.launches, None
        self._shared, self._set_up_by_test = self._shared | self._set_up_by_test, {}
        with self._limit.applied():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._backend.expects_failure = bool(item.stash.get(xfailed_key, None))
        with self._limit.applied():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        with self._limit.applied():
            return (yield)

    def pytest_enter_pdb(self) -> None:
        self._limit.lift()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if self._limit.was_reached and not isinstance(error, OutOfTime):
            self.hear(Entry("script", "unchecked", f"{item.nodeid} caught the end of its time limit", _MORE_TIME))
        elif call.when == "setup" and report.passed:
            return report  # Its fixtures are judged with the test.
        self._backend.expects_failure |= hasattr(report, "wasxfail")
        if call.when == "call":
            self._add_shared_fixtures(item)
        run = self._settled(item, None if report.skipped else error)
        # A dry run examines launches in the background, so its findings count only for the whole run.
        settings = self._backend.settings
        judgement = judge(run if settings.emulate else Run(run.gpu), settings, self._baseline)
        if (xfailed := item.stash.get(xfailed_key, None)) and not error and _has_excused_error(run):
            report.outcome, report.wasxfail = "skipped", xfailed.reason
        self._backend.expects_failure = False
        if entry := self._entry(item, report, error, judgement):
            self._enter(item, entry)
            report.user_properties = list(item.user_properties)
            if entry.status == "unchecked":
                report.rooflab_incomplete = str(judgement.cause if judgement.outcome == "incomplete" else entry)
            if entry.status in ("failed", "unchecked"):
                self._fail(item, call, report, entry, judgement)
        report.rooflab_findings = judgement.findings
        if self._backend.fault:
            item.session.shouldfail = str(self._backend.fault)
        return report

    def _enter(self, item: pytest.Item, entry: Entry) -> None:
        """A test has one entry: the worst of those of its subtests, its call and its teardown."""
        if self._entered and _WORST_FIRST.index(self._entered.status) <= _WORST_FIRST.index(entry.status):
            return
        self._entered = replace(entry, key=self._entered.key) if self._entered else entry
        self._tell(self._entered)
        item.user_properties[:] = [each for each in item.user_properties if each[0] != _PROPERTY]
        item.user_properties.append((_PROPERTY, _verdict(entry)))

    def _settled(self, item: pytest.Item, error: BaseException | None) -> Run:
        """All that has happened since the last report, in child processes too."""
        self._backend.settle(error)
        if isinstance(error, OutOfTime):
            self._run.add(Entry("script", "unchecked", str(error), _MORE_TIME))
        for event in self._backend.news_of_children():
            self._run.add(without_advice(event, self._backend.settings) if isinstance(event, Launch) else event)
        run, self._run = self._run, Run(self._backend.gpu)
        if any(each.status != "checked" for each in run.entries) or any(map(_has_error, run.launches)):
            for forget in self._backend.forgetters:
                forget()
        self._backend.forgetters.clear()
        self._has_launched |= self._backend.launches > self._launches_before
        for launch in run.launches if self._backend.settings.emulate else ():
            self._has_launched |= launch.calls > 0  # Perhaps in a child.
            for finding in launch.findings:
                self._tell(FoundIn(item.nodeid, FoundIn.key_of(launch, finding)))
        return run

    def _entry(self, item: pytest.Item, report: Any, error: BaseException | None, judgement: Judgement) -> Entry | None:
        """None for a teardown that adds nothing to its test's entry."""
        if isinstance(error, OutOfTime) and judgement.outcome != "failed":
            return Entry("test", "unchecked", f"{item.nodeid}: {error}", _MORE_TIME, is_exit_status=True)
        if report.failed and not isinstance(error, OutOfTime):  # With no error, if it passed against a strict xfail.
            entry = ending("test", error or AssertionError(str(report.longrepr)), item.nodeid)
            if entry.status == "failed" or judgement.outcome != "failed":
                return entry
        if judgement.outcome != "passed":
            cause = judgement.cause
            return Entry("test", cause.status, f"{item.nodeid}: {cause.text}", cause.remedy, refusal=cause.text)
        if report.skipped:
            return Entry("expected failure" if hasattr(report, "wasxfail") else "skipped test", "named", item.nodeid)
        if report.when == "teardown":
            return None
        if self._has_launched:
            return Entry("test", "checked", item.nodeid)
        return Entry("test without a launch", "named", item.nodeid)

    def _fail(self, item: pytest.Item, call: Any, report: Any, entry: Entry, judgement: Judgement) -> None:
        """Fail the report if it has not failed by itself, and add what rooflab saw to it."""
        __tracebackhide__ = False  # pytest needs one frame that it may show.
        if not report.failed:
            verdict = f"{_verdict(entry).capitalize()} on the {self._backend.gpu.id}"
            cause = entry.text.removeprefix(f"{item.nodeid}: ")
            error = pytest.fail.Exception(f"{verdict}: {cause}", pytrace=False)
            try:
                raise error
            except pytest.fail.Exception:
                report.outcome, report.longrepr = "failed", item.repr_failure(pytest.ExceptionInfo.from_current())
            report.longrepr.reprcrash.message = str(error)
            vars(report).pop("wasxfail", None)
            call.excinfo = None  # Otherwise a debugger would open at a skip, or at a failure that was expected.
        if judgement.text and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("rooflab", judgement.text)
        elif judgement.text:
            report.sections.append(("rooflab", judgement.text))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.failed:
            self._tell(ending("test", report.call.excinfo.value, collector.nodeid))
        elif report.skipped:
            self._tell(Entry("skipped test", "named", collector.nodeid))
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self._tell(Entry("test", "unchecked", f"{crashitem}: its process crashed", is_exit_status=True))


def _has_error(launch: Launch) -> bool:
    """Also one that is excused."""
    return any(RULES[each.rule][0] == "error" for each in launch.findings)


def _has_excused_error(run: Run) -> bool:
    """In a test that is marked xfail, the backend lowers each error to a note."""
    findings = (each for launch in run.launches for each in launch.findings)
    return any(each.severity == "note" and RULES[each.rule][0] == "error" for each in findings)


def _verdict(entry: Entry) -> str:
    """A test's verdict in words, from its entry."""
    if entry.kind == "test":
        return {"checked": "passed", "failed": "failed", "unchecked": "incomplete"}[entry.status]
    return {"test without a launch": "passed without a launch", "skipped test": "skipped"}.get(entry.kind, entry.kind)
