"""JupyterLab on the user's own copy of the book."""

import contextlib
import hashlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from rooflab.errors import RooflabError
from rooflab.files import bundled, decode, write_atomic
from rooflab.process import guarded
from rooflab.publish.links import move_links, move_notebook_links, read_folder, relative, shipped
from rooflab.publish.runner.kernel import kernel_variables
from rooflab.report.guides import headings, lab_anchors
from rooflab.store.runs import cell_source
from rooflab.store.stamp import PACKAGE

_MANUAL = "book/manual"
_COPIED = ("notebooks", "knowledge", _MANUAL, "examples")
_RECORD = ".rooflab-copies.json"
_START = "START.md"
_WELCOME = """# rooflab

This is your own copy of the book, and it needs no GPU. Open a chapter, and choose **Run > Run All Cells**. Then edit
its Triton or HIP code, or `gpu` in its first code cell, and run all the cells again.

- A chapter's first run compiles its kernels, which may take a minute or two.
- If the last cells have no output, scroll up: the run stopped at an error.
- In a finding, `cell:6` means line 6 of the cell that has the quoted code, and `text:6` line 6 of a HIP source string.
- To get a file's original back, delete it and run `rooflab lab` again.
- `examples/` holds the kernels that the manual's commands name. `src/` holds copies to read: edits there do nothing.
"""
_SETTINGS = {
    "@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}},
    "@jupyterlab/notebook-extension:tracker": {"codeCellConfig": {"lineNumbers": True, "lineWrap": True}},
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false"},
}


def default_folder() -> Path:
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / _RECORD).is_file()), Path("rooflab-lab"))


def _markdown(name: str, content: bytes) -> str:
    if name.endswith(".ipynb"):
        return "\n".join(cell_source(cell) for cell in json.loads(content)["cells"] if cell["cell_type"] == "markdown")
    return decode(content)


def _start_page(files: Mapping[str, bytes]) -> bytes:
    """The book's table of contents, as far as the copy has it."""
    lines = [_WELCOME]
    for part in yaml.safe_load((bundled("book") / "_toc.yml").read_bytes())["parts"]:
        pages = [
            name
            for chapter in part["chapters"]
            for name in (f"{chapter['file']}.ipynb", f"{chapter['file']}.md", f"book/{chapter['file']}.md")
            if name in files and part["caption"] != "GPUs"
        ]
        listed = [f"1. [{headings(_markdown(name, files[name]))[0]}]({name})" for name in pages]
        lines += [f"## {part['caption']}", "", *listed, ""] if pages else []
    return "\n".join(lines).encode()


def originals() -> dict[str, bytes]:
    """The files of a fresh copy. Whatever a page links to comes along, and its anchors are spelt as JupyterLab's."""
    files = {
        f"{folder}/{name}": content for folder in _COPIED for name, content in read_folder(bundled(folder)).items()
    }
    pages = {name: content for name, content in files.items() if name.endswith((".md", ".ipynb"))}
    anchors = {name: lab_anchors(_markdown(name, content)) for name, content in pages.items()}
    for page, content in pages.items():

        def move(name: str, anchor: str, page: str = page) -> str | None:
            if name not in files:
                # The site's other pages are mostly generated, and so are empty here.
                if not ((path := shipped(name)) and path.is_file()) or path.suffix == ".md":
                    return None
                files[name] = path.read_bytes()
            return relative(name, page) + anchors.get(name, {}).get(anchor, anchor)

        if page.endswith(".md"):
            files[page] = move_links(decode(content), page, move).encode()
        else:
            files[page] = json.dumps(move_notebook_links(json.loads(content), page, move), indent=1).encode()
    return files | {_START: _start_page(files)}


def _marks(name: str, content: bytes) -> list[str]:
    """Hashes that a file may be known by, the best last. A notebook that was only opened keeps its cells'."""
    forms = [content]
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        cells = json.loads(content)["cells"] if name.endswith(".ipynb") else None
        if cells and not any(cell.get("outputs") or cell.get("attachments") for cell in cells):
            forms.append(json.dumps([(cell["cell_type"], cell_source(cell)) for cell in cells]).encode())
    return [hashlib.sha256(form).hexdigest() for form in forms]


def copy_to(folder: Path) -> dict[str, list[str]]:
    """Copy what is missing, and renew what is still as it was copied. Gives the files, by what became of them.

    An unedited page that the manual no longer has is removed, since it would describe an earlier version.
    """
    if PACKAGE in (folder, *folder.parents) or folder == bundled("book").parent:
        raise RooflabError("that folder holds rooflab's originals; choose a folder of your own")
    try:
        copied = dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        copied = {}
    states: dict[str, list[str]] = {"copied": [], "updated": [], "edited": [], "current": [], "removed": []}
    fresh = originals()
    for name, content in read_folder(folder / _MANUAL).items():
        page = f"{_MANUAL}/{name}"
        if page not in fresh and copied.pop(page, None) in _marks(page, content):
            (folder / page).unlink()
            states["removed"].append(page)
    for name, ours in fresh.items():
        target, mark = folder / name, _marks(name, ours)[-1]
        theirs = _marks(name, target.read_bytes()) if target.exists() else []
        renewable = "updated" if copied.get(name) in theirs else "edited"
        states[state := "copied" if not theirs else "current" if mark in theirs else renewable].append(name)
        if state in ("copied", "updated"):
            write_atomic(target, ours)
        if state != "edited":
            copied[name] = mark
    write_atomic(folder / _RECORD, json.dumps(copied, indent=1))
    return states


def serve(folder: Path, variables: Mapping[str, str], arguments: Sequence[str]) -> int:
    """Run JupyterLab in `folder` until it is stopped, and give its exit status."""
    with tempfile.TemporaryDirectory(prefix="rooflab-") as scratch:
        write_atomic(Path(scratch, "overrides.json"), json.dumps(_SETTINGS))
        # ROCm's containers run as root, which Jupyter refuses unless told. Its token and address stay as they are.
        options = ["--allow-root", f"--LabApp.default_url=/lab/tree/{_START}", f"--LabApp.app_settings_dir={scratch}"]
        command = [sys.executable, "-m", "jupyterlab", *options, *arguments]
        environment = {**os.environ, **kernel_variables(Path(scratch)), **variables}
        with guarded(command, [scratch], cwd=folder, env=environment, stdout=2) as server:
            # Jupyter asks before it shuts down on Ctrl-C, since notebooks may be unsaved.
            stops = (signal.SIGINT, signal.SIGTERM)
            before = [signal.signal(stop, lambda number, _: server.send_signal(number)) for stop in stops]
            try:
                return server.wait()
            finally:
                for stop, handler in zip(stops, before, strict=True):
                    signal.signal(stop, handler)
