"""Run Jupyter Book on staged sources, and put the site where the user wants it."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from rooflab.errors import MachineError, RooflabError
from rooflab.files import bundled, cache_folder, decode, write_atomic
from rooflab.process import guarded, python_command
from rooflab.progress import progress
from rooflab.publish.links import read_folder
from rooflab.publish.runner.job import digest
from rooflab.publish.runner.kernel import RARE_GC

Files = Mapping[str, bytes]

MANIFEST = ".rooflab-site"


@contextlib.contextmanager
def work_folder(results: Path) -> Iterator[Path]:
    """The folder in the user's cache where this install builds with these results, held by one build at a time."""
    work = cache_folder().resolve() / "book" / digest(str(bundled("book")), str(results))[:12]
    lock = FileLock(work / "lock")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        progress("waiting for another build of the book")
        lock.acquire()
    except OSError as error:
        raise MachineError(f"cannot write to {work}: {error.strerror}; set ROOFLAB_CACHE to another folder") from None
    try:
        yield work
    finally:
        lock.release()


def _outline(files: Files) -> dict[str, object]:
    """All but the guides' prose. If only that changes, no other page's menu or links depend on it."""
    return {name: re.findall(rb"(?m)^#+ .*", text) if name.endswith(".md") else text for name, text in files.items()}


def build_html(sources: Files, work: Path) -> tuple[dict[str, bytes], list[str]]:
    """The site's files and Jupyter Book's complaints. `work` is kept, so that editing one page rebuilds one page."""
    stage, clean = work / "source", work / "_build" / "no-complaints"
    # Sphinx does not repeat a warning about a page that it has already read.
    if not clean.exists() or _outline(before := read_folder(stage)) != _outline(sources):
        before = {}
        for folder in (stage, clean.parent):
            shutil.rmtree(folder, ignore_errors=True)
    clean.unlink(missing_ok=True)
    for name, content in sources.items() - before.items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).write_bytes(content)
    flags = ["--quiet", "--nitpick", "--warningiserror", "--keep-going", "--path-output", str(work)]
    quicker = f"{RARE_GC}; sys.modules['rfc3987_syntax'] = None"  # An optional grammar, slow to import.
    command = [*python_command("jupyter_book.cli.main", "main", quicker), "build", str(stage), *flags]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with guarded(command, (), cwd=work, env={**os.environ, "PYTHONUTF8": "1"}, **pipes) as process:
        said = decode(process.communicate()[1]).replace(f"{stage}{os.sep}", "")
    site = read_folder(clean.parent / "html")
    if process.returncode == 0:
        clean.touch()
        return site, []
    if fault := re.search(r"\[Errno (28|30|122)\].*", said):
        raise MachineError(f"cannot build the site in {work}: {fault[0]}")
    complaints = re.findall(r"(?m)^.*\b(?:WARNING|ERROR|CRITICAL):.*", said)
    causes = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", said)
    return site, complaints or [f"Jupyter Book failed: {''.join(causes[:1] or said.splitlines()[-1:])}"]


def earlier_site(out: Path) -> set[str]:
    """The files that an earlier build put in `out`. A folder with other contents is refused, so nothing is lost."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if (out / MANIFEST).is_file():
            return set(decode((out / MANIFEST).read_bytes()).splitlines())
        if any(not path.name.startswith(".") for path in out.iterdir()):
            raise RooflabError(f"{out} holds files that are not a rooflab site; name a new or empty folder with --out")
    except OSError as error:
        raise RooflabError(f"cannot use {out} as a folder: {error.strerror}; name another with --out") from None
    return set()


def publish(site: Files, out: Path) -> None:
    """Make `out` hold `site`. Of its other files, only those of an earlier build are removed."""
    earlier, present = earlier_site(out), {path.relative_to(out).as_posix() for path in out.rglob("*")}
    write_atomic(out / MANIFEST, "\n".join(sorted(earlier | site.keys())))
    for name, content in site.items():
        if name not in present or (out / name).read_bytes() != content:
            write_atomic(out / name, content)
    for name in (earlier & present) - site.keys():
        (out / name).unlink()
    write_atomic(out / MANIFEST, "\n".join(sorted(site)))
