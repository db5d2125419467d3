"""`toolchain`: the folder that stands in for ROCm when a HIP project is built."""

from rooflab.frontends.hip.toolchain import find_toolchain
from rooflab.report.table import Report, Table


def toolchain() -> Report:
    """Its `root` has bin/hipcc, the headers, the libraries and CMake's packages. It is built on first use."""
    tools = find_toolchain()
    return Report({"root": str(tools.root), "clang": str(tools.clang)}, [Table([], title=str(tools.root))])
