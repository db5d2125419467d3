import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from rooflab.cli.main import main

# What a machine may lack. A test that is skipped for any other reason, such as a failed import, fails.
EXPECTED_SKIPS = re.compile(
    r"needs .*(GPU|card|clang|LLVM|chromium|slurm|root|right to|links|liger)|ROOFLAB_S(AMPLES|ITE)|POSIX|Windows"
    r"|Linux's|Triton 3\.\d|there is a GPU"
)


def _fail_if_unexpected(report):
    if report.skipped and not hasattr(report, "wasxfail") and not EXPECTED_SKIPS.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"unexpected skip: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests that time a GPU must have it to themselves."""
    import torch

    return 0 if torch.cuda.is_available() else min(os.cpu_count(), 8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU that torch can use")


@pytest.fixture(autouse=True, scope="session")
def _own_user_folders(tmp_path_factory):
    """Tests never see the user's tunings or GPU file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROOFLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ROOFLAB_CONFIG", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def hip_compiler(_own_user_folders):
    from rooflab.errors import RooflabError
    from rooflab.frontends.hip.toolchain import find_toolchain
    from rooflab.isa import disassembler

    try:
        disassembler._llvm()
        return find_toolchain()
    except RooflabError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def samples():
    """The folder of real captures, which is kept outside the project."""
    folder = os.environ.get("ROOFLAB_SAMPLES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ROOFLAB_SAMPLES does not name a folder of real captures")
    return Path(folder).resolve()


@pytest.fixture
def cli(capsys):
    """Run `rooflab ARGS` in this process: gives `status`, `out`, `err`, and `data` when --json was asked for."""

    def run(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in args and out else None
        return SimpleNamespace(status=status, out=out, err=err, data=data)

    return run
