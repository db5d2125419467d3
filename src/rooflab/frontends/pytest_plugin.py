"""The entry point that pytest loads in every run. It only adds options, so it must stay quick to import.

The plugin itself is rooflab.suite.plugin. It is loaded when an option asks for it, or when a GPU already stands in.
"""

from __future__ import annotations  # An old pytest, which lacks these types, must be able to load it.

import os

import pytest

DEFAULT_TIMEOUT_S = 300


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rooflab", "running GPU tests on an emulated AMD GPU")
    group.addoption("--rooflab-gpu", metavar="ID", help="emulate this product or target, such as mi300x or gfx1201")
    group.addoption(
        "--rooflab-timeout",
        type=float,
        default=DEFAULT_TIMEOUT_S,
        metavar="S",
        help=f"seconds for each test, or 0 for no limit (default: {DEFAULT_TIMEOUT_S})",
    )
    group.addoption(
        "--rooflab-ignore", action="append", default=[], metavar="RULE", help="leave a rule out; repeatable"
    )
    group.addoption("--rooflab-strict", action="store_true", help="also fail on warnings, advice on speed included")
    group.addoption(
        "--rooflab-no-all-configs",
        action="store_true",
        help="run only the first configuration of an autotuner that fits",
    )
    group.addoption("--rooflab-no-limit", action="store_true", help="let a launch run however long its loops are")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import libraries that look at the GPU as they load, so the GPU must be there first."""
    options = early_config.known_args_namespace
    if options.help or options.version:
        return
    # The variable is process.PARENT_VARIABLE, whose module is slow to import.
    if options.rooflab_gpu is not None or os.environ.get("ROOFLAB_PARENT"):
        early_config.pluginmanager.import_plugin("rooflab.suite.plugin")
        early_config.pluginmanager.getplugin("rooflab.suite.plugin").start(early_config)
