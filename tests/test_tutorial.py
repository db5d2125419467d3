"""The tutorial's commands and edits give the output that it shows, and so does the README's report."""

import re
import shlex
import shutil

import pytest

from rooflab.files import bundled

triton = pytest.importorskip("triton")
ROOT = bundled("book").parent


@pytest.mark.skipif(not triton.__version__.startswith("3.9"), reason="its times are those of Triton 3.9")
@pytest.mark.parametrize("page", ["README.md", pytest.param("book/manual/tutorial.md", marks=pytest.mark.wide)])
def test_what_a_page_shows_is_what_happens(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / shutil.copy(ROOT / "examples" / "rms_norm.py", ".")
    steps = re.findall(r"```(console|diff)\n(.*?)\n```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert steps
    for kind, block in steps:
        first, *rest = block.splitlines()
        if kind == "diff":
            source = script.read_text("utf-8")
            assert first[1:] in source
            script.write_text(source.replace(first[1:], rest[0][1:]), "utf-8")
        else:
            printed = cli(*shlex.split(first)[2:]).out
            assert [line for line in rest if line != "..." and line not in printed.splitlines()] == [], printed
