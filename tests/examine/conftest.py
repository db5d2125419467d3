import pytest

from rooflab.errors import RooflabError
from rooflab.isa import disassembler


@pytest.fixture(scope="session")
def llvm():
    try:
        disassembler._llvm()
    except RooflabError:
        pytest.skip("needs LLVM 20 or newer")
