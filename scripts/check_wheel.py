"""Install rooflab as a package and use it in an empty folder: `.venv/bin/python scripts/check_wheel.py [GIT_URL]`.

Without a URL it builds a wheel of this checkout. The other packages are borrowed from the Python that runs this.
The HIP example needs clang. The book is built with two chapters executed, or with all under `--every-chapter`.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHAPTER, HIP_CHAPTER = "llm_ceilings", "hip_waves"


def snapshot(folder: Path) -> dict[Path, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def check(scratch: Path, source: str, every_chapter: bool) -> None:
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", str(scratch), source], check=True)
    venv.create(scratch / "venv")
    paths = sysconfig.get_paths(vars={"base": scratch / "venv", "platbase": scratch / "venv"})
    python, package = Path(paths["scripts"], Path(sys.executable).name), Path(paths["purelib"], "rooflab")
    subprocess.run([*pip, "--python", str(python), "install", "--no-deps", *scratch.glob("*.whl")], check=True)
    # Plain paths: the .pth files in those folders, one of which leads to the checkout, are then not read.
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")
    installed, empty = snapshot(package), scratch / "empty"
    empty.mkdir()
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "ROOFLAB_RESULTS")}
    env["ROOFLAB_CACHE"] = str(scratch / "cache")

    def rooflab(*arguments: str) -> dict:
        print("rooflab", *arguments, flush=True)
        command = [str(Path(paths["scripts"], "rooflab")), *arguments, "--json"]
        done = subprocess.run(command, cwd=empty, env=env, stdout=subprocess.PIPE, encoding="utf-8")
        assert done.returncode == 0, done.stdout
        return json.loads(done.stdout)

    for folder in ("book", "data", "examples", "knowledge", "notebooks"):
        visible = {path for path in snapshot(ROOT / folder) if not any(part[0] == "." for part in path.parts)}
        missing = visible - snapshot(package / "_bundled" / folder).keys()
        assert not missing, f"the package lacks {sorted(map(str, missing))} of {folder}/"
    assert [job["status"] for job in rooflab("run", CHAPTER, "-p", "quick", "true")["jobs"]] == ["ok"]
    rooflab("lab", "copy", "--copy-only")
    assert list((empty / "copy").rglob(f"{CHAPTER}.ipynb")), "lab copied no notebooks"
    [launch] = rooflab("emulate", "copy/examples/reduce/2_wide.hip", "--gpu", "rx9070xt")["launches"]
    assert launch["counters"], "the HIP example ran no kernel"
    jobs = rooflab("book", *([] if every_chapter else ["--only", CHAPTER, "--only", HIP_CHAPTER, "--quick"]))["jobs"]
    assert {job["status"] for job in jobs} == {"ok"}, jobs
    for chapter in (CHAPTER, HIP_CHAPTER):
        page = (empty / "_build" / "html" / "notebooks" / f"{chapter}.html").read_text(encoding="utf-8")
        assert "rooflab-table" in page, f"{chapter} has no outputs"
        assert "edits do nothing" not in page, f"{chapter} found no HIP compiler, and shows stored results"
    assert snapshot(package) == installed, "something was written into the package"
    print("The installed package works outside the checkout.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=str(ROOT), help="such as git+file:///path/to/rooflab@main")
    parser.add_argument("--every-chapter", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary), options.source, options.every_chapter)
