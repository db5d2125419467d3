import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def tools(hip_compiler):
    return hip_compiler


@pytest.fixture(scope="session")
def hipcc(tools):
    return lambda *arguments: subprocess.run([tools.root / "bin" / "hipcc", "-w", *map(str, arguments)], check=True)


@pytest.fixture(scope="session")
def scenarios(hipcc, tmp_path_factory):
    """A built program, whose first argument chooses what it does."""
    program = tmp_path_factory.mktemp("hip") / "scenarios"
    targets = ["--offload-arch=gfx942", "--offload-arch=gfx1201", "--offload-compress"]
    hipcc(*targets, Path(__file__).with_name("scenarios.hip"), "-o", program)
    return program
