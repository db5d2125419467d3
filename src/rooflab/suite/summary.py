"""What is printed once the tests are over. It reads their reports, which pytest-xdist brings from its workers."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

_MOST_TESTS = 5


def _escaped(text: str, also: str = "") -> str:
    """As GitHub's workflow commands need it."""
    return "".join(f"%{ord(each):02X}" if each in f"%\r\n{also}" else each for each in text)


def annotation(level: str, title: str, file: str, line: int, message: str) -> str:
    """A workflow command. `file` is absolute or relative to the working folder, and GitHub wants the repository's."""
    path = os.path.relpath(file, os.environ.get("GITHUB_WORKSPACE", os.curdir)).replace(os.sep, "/")
    return f"::{level} file={_escaped(path, ':,')},line={line},title={_escaped(title, ':,')}::{_escaped(message)}"


class Summary:
    """A plugin. `notes` are the lines of the whole run's verdict, if this process gives that."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._findings: dict[tuple[str, str, int, str], tuple[Mapping[str, Any], dict[str, None]]] = {}
        self._incomplete: dict[str, tuple[str, int, str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for finding in getattr(report, "rooflab_findings", ()):
            key = finding["severity"], finding["file"], finding["line"], finding["rule"]
            self._findings.setdefault(key, (finding, {}))[1][report.nodeid] = None
        if reason := getattr(report, "rooflab_incomplete", None):
            self._incomplete[report.nodeid] = report.location[0], (report.location[1] or 0) + 1, reason

    def _each_finding(self) -> Iterator[tuple[Mapping[str, Any], str]]:
        """Errors first, each with the names of its tests."""
        for _, (finding, tests) in sorted(self._findings.items()):
            more = f" and {len(tests) - _MOST_TESTS:,} more" if len(tests) > _MOST_TESTS else ""
            if finding["severity"] != "note":
                yield finding, ", ".join(list(tests)[:_MOST_TESTS]) + more

    def _annotations(self, config: pytest.Config) -> Iterator[str]:
        for each, tests in self._each_finding():
            message = f"{each['message']}\nfix: {each['fix']}\nin {tests}"
            yield annotation(
                each["severity"], f"{each['rule']} in {each['kernel']}", each["file"], each["line"], message
            )
        for test, (file, line, reason) in self._incomplete.items():
            yield annotation("error", f"Incomplete: {test}", str(config.rootpath / file), line, reason)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        lines = [
            f"{each['file']}:{each['line']}: {each['severity']}: {each['rule']} in {each['kernel']} ({tests})"
            for each, tests in self._each_finding()
        ]
        lines += self.notes
        if os.environ.get("GITHUB_ACTIONS") == "true":
            lines += self._annotations(config)
        if lines:
            terminalreporter.section("rooflab")
        for line in lines:
            terminalreporter.write_line(line)
