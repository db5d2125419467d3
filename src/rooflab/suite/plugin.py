"""Starts the plugin, on the GPU that `--rooflab-gpu` names or on the one that already stands in."""

import contextlib
import os
import sys
from importlib import import_module
from typing import Any
from unittest import mock

import pytest
from _pytest.junitxml import xml_key

from rooflab.backends.base import Backend, Settings
from rooflab.backends.children import with_children
from rooflab.backends.emulation import Emulation, check_emulated
from rooflab.backends.events import Run, telling
from rooflab.backends.runs import hiding_real_gpus, seed_generators
from rooflab.checks.rules import RULES
from rooflab.errors import RooflabError, unknown
from rooflab.frontends.processes import with_variables
from rooflab.frontends.rocm.home import with_rocm
from rooflab.frontends.stand_in import ACTIVE, is_rooflabs_fault
from rooflab.hardware import example_gpu
from rooflab.hardware.target import require_triton
from rooflab.process import check_timeout, share_cores
from rooflab.report.inspection import inspection
from rooflab.report.launches import finding_blocks
from rooflab.suite.judging import without_advice
from rooflab.suite.junit import WHOLE_RUN, fail_junit
from rooflab.suite.summary import Summary
from rooflab.suite.verdicts import Verdicts
from rooflab.verdict import Entry


def _settings(options: Any) -> Settings:
    ignored = frozenset(rule.strip() for rules in options.rooflab_ignore for rule in rules.split(","))
    for rule in sorted(ignored - set(RULES)):
        raise unknown("rule", rule, RULES)
    return Settings(
        emulate=True,
        all_configs=not options.rooflab_no_all_configs,
        limited=not options.rooflab_no_limit,
        strict=options.rooflab_strict,
        ignored=ignored,
    )


class _WholeRun:
    """A plugin for the process that has installed the GPU. It judges all that its tests and children did."""

    def __init__(self, options: Any, summary: Summary) -> None:
        gpu, self._summary, self._undo = example_gpu(options.rooflab_gpu), summary, contextlib.ExitStack()
        check_emulated(gpu)
        settings, self._run = _settings(options), Run(gpu)
        with contextlib.ExitStack() as undo:
            undo.enter_context(with_variables(hiding_real_gpus()))
            require_triton()
            self.backend = Emulation(gpu, telling(self._run, lambda progress: None), settings)
            undo.enter_context(with_children(self.backend))
            undo.enter_context(with_rocm(gpu))
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """It comes last, once pytest-xdist's workers have ended."""
        try:
            self.close()
        except RooflabError as error:
            self._fail(session, f"rooflab: {error}")
            session.exitstatus = pytest.ExitCode.INTERRUPTED
            return
        option = session.config.option
        runs_no_tests = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test", "cacheshow")
        if any(getattr(option, name, None) for name in runs_no_tests) or not session.testscollected:
            return
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._run.add(Entry("result", "unchecked", "pytest stopped before its last test"))
        settings = self.backend.settings
        self._run.launches[:] = [without_advice(launch, settings) for launch in self._run.launches]
        report = inspection("the run", [self._run], settings, settings.strict, settings.ignored, None)
        verdict = report.tables[-1]
        # Each test that failed has said why in its own report.
        notes = [note for note in verdict.notes if not note.startswith(("It failed: ", "It stopped early: "))]
        self._summary.notes = [verdict.title, *(notes if session.testsfailed else verdict.notes)]
        if not report.passed and session.exitstatus == pytest.ExitCode.OK:
            records = report.data["launches"]
            blocks = repr(finding_blocks(records, [record["calls"] for record in records], every=False))
            self._fail(session, "\n".join(filter(None, [*self._summary.notes, blocks])))

    def _fail(self, session: pytest.Session, text: str) -> None:
        """For a fault that belongs to no test. It gets a failed test of its own, so that nothing shows green."""
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        report = pytest.TestReport(WHOLE_RUN, (WHOLE_RUN, None, "the whole run"), {}, "failed", text, "call")
        if reporter := session.config.pluginmanager.getplugin("terminalreporter"):
            reporter.stats.setdefault("failed", []).append(report)
        if junit := session.config.stash.get(xml_key, None):  # It has written its file already.
            fail_junit(junit.logfile, text)


def _backend(config: pytest.Config, summary: Summary) -> Backend | None:
    options = config.known_args_namespace
    check_timeout(options.rooflab_timeout or None)
    if os.environ.get("ROOFLAB_PARENT"):
        import_module("torch")  # A child process gets its parent's GPU with this import.
    if ACTIVE and isinstance(backend := ACTIVE[-1], Backend):
        if options.rooflab_gpu is not None and example_gpu(options.rooflab_gpu).id != backend.gpu.id:
            raise RooflabError(f"the {backend.gpu.id} already stands in; leave out --rooflab-gpu")
        if options.rooflab_gpu is None and _settings(options) != Settings(emulate=True):
            raise RooflabError("without --rooflab-gpu, give those options to the `rooflab` command, before the `--`")
        return backend
    if options.rooflab_gpu is None:
        return None
    config.pluginmanager.register(whole := _WholeRun(options, summary), "rooflab-whole-run")
    config.add_cleanup(whole.close)
    seed_generators()
    return whole.backend


def start(config: pytest.Config) -> None:
    summary = Summary()
    try:
        if (backend := _backend(config, summary)) is None:
            return
        verdicts = Verdicts(backend, config.known_args_namespace.rooflab_timeout)
    except RooflabError as error:
        raise pytest.UsageError(f"rooflab: {error}") from None
    for name, module in list(sys.modules.items()):  # A failure is shown in the user's code, and a debugger opens there.
        if name.startswith(("rooflab.frontends.", "rooflab.backends.", "rooflab.explain.", "rooflab.suite.")):
            vars(module)["__tracebackhide__"] = lambda raised: not (raised and is_rooflabs_fault(raised.value))
    (listening := mock.patch.object(backend, "tell", verdicts.hear)).start()
    config.add_cleanup(listening.stop)
    config.pluginmanager.register(verdicts, "rooflab-verdicts")
    config.pluginmanager.register(summary, "rooflab-summary")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: list[object]) -> None:
    """Each worker would otherwise start a thread, and a compiler, on every core."""
    if ACTIVE:
        (undo := contextlib.ExitStack()).enter_context(with_variables(share_cores(len(specs))))
        config.add_cleanup(undo.close)


def pytest_configure(config: pytest.Config) -> None:
    if ACTIVE and hasattr(config, "workerinput"):
        seed_generators()
