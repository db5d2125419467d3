import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import rooflab
from rooflab.publish import lab as module
from rooflab.publish.links import move_links
from rooflab.report.table import Blocks


def chapter(source, outputs=(), **metadata):
    cell = {"cell_type": "code", "source": source, "outputs": outputs}
    return json.dumps({"cells": [cell], "metadata": metadata}).encode()


def test_an_upgrade_renews_what_the_user_has_not_edited_and_nothing_else(tmp_path, monkeypatch):
    saved = {
        "edited.ipynb": chapter("mine"),
        "ran.ipynb": chapter("first", outputs=[{"text": "a measurement"}]),
        "opened.ipynb": chapter(["first"], language_info={"name": "python"}),
    }
    names = [*saved, "deleted.ipynb", "untouched.md", "their-own.md"]
    (tmp_path / "their-own.md").write_bytes(b"mine")
    monkeypatch.setattr(module, "originals", lambda: dict.fromkeys(names, chapter("first")))
    rooflab.lab(tmp_path, launch=False)
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "deleted.ipynb").unlink()
    assert "opened.ipynb" in rooflab.lab(tmp_path, launch=False).current
    monkeypatch.setattr(module, "originals", lambda: dict.fromkeys(names, chapter("second")))
    assert rooflab.lab(tmp_path, launch=False).edited == ["edited.ipynb", "ran.ipynb", "their-own.md"]
    renewed = [name for name in names if (tmp_path / name).read_bytes() == chapter("second")]
    assert renewed == ["opened.ipynb", "deleted.ipynb", "untouched.md"]


def test_an_upgrade_removes_the_manuals_dropped_pages_unless_they_were_edited(tmp_path, monkeypatch):
    names = ["book/manual/dropped.md", "book/manual/edited.md", "examples/imported.py"]
    monkeypatch.setattr(module, "originals", lambda: dict.fromkeys(names, b"first"))
    rooflab.lab(tmp_path, launch=False)
    (tmp_path / "book/manual/edited.md").write_bytes(b"mine")
    (tmp_path / "book/manual/their-own.md").write_bytes(b"first")
    monkeypatch.setattr(module, "originals", dict)
    assert rooflab.lab(tmp_path, launch=False).removed == ["book/manual/dropped.md"]
    assert sorted(path.name for path in tmp_path.rglob("[!.]*.*")) == ["edited.md", "imported.py", "their-own.md"]


def test_the_copy_has_what_its_pages_name_and_is_not_nested(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rooflab.lab(launch=False)
    monkeypatch.chdir("rooflab-lab")
    targets = []
    for page in Path().rglob("*.md"):
        move_links(page.read_text(encoding="utf-8"), page.as_posix(), lambda *link: targets.append(link))
    assert [path for path, _ in targets if not Path(path).is_file()] == []
    assert ("knowledge/porting.md", "#Symptoms-and-fixes") in targets
    assert "(notebooks/dtype_casts.ipynb)" in Path("START.md").read_text(encoding="utf-8")
    assert list(Path("examples").rglob("*.py"))
    monkeypatch.chdir("notebooks")
    assert (rooflab.lab(launch=False).copied, Path("rooflab-lab").exists()) == ([], False)


def test_a_findings_guide_is_a_link_where_jupyterlab_can_open_it(tmp_path, monkeypatch):
    finding = Blocks([{"heading": "fp32-dot", "lines": ["see: knowledge/cdna3.md#matrix-cores"]}])
    rooflab.lab(tmp_path / "copy", launch=False)
    monkeypatch.setenv("JPY_SESSION_NAME", "mine.ipynb")
    monkeypatch.chdir(tmp_path)
    assert "<a " not in finding._repr_html_()
    monkeypatch.chdir("copy/notebooks")
    assert '<a href="../knowledge/cdna3.md#Matrix-cores">' in finding._repr_html_()
    monkeypatch.delenv("JPY_SESSION_NAME")
    assert "<a " not in finding._repr_html_()


@pytest.mark.skipif(os.name != "posix", reason="stops the server with a POSIX signal")
def test_jupyterlab_serves_the_copy_with_this_python(tmp_path):
    pytest.importorskip("jupyterlab_pygments")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--no-browser", "--ip=127.0.0.1", f"--port={port}", "--port-retries=0", "--IdentityProvider.token=test"]
    variables = os.environ | {"JUPYTER_RUNTIME_DIR": str(tmp_path), "JUPYTER_CONFIG_DIR": str(tmp_path)}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def get(path):
        return json.load(opener.open(f"http://127.0.0.1:{port}/api/{path}?token=test"))

    command = [sys.executable, "-m", "rooflab", "lab", str(tmp_path / "copy"), "--", *options]
    with subprocess.Popen(command, env=variables) as lab:
        try:
            while not is_listening() and lab.poll() is None:
                time.sleep(0.2)
            assert get("kernelspecs")["kernelspecs"]["python3"]["spec"]["argv"][0] == sys.executable
            assert "dtype_casts.ipynb" in [item["name"] for item in get("contents/notebooks")["content"]]
        finally:
            lab.terminate()
    assert lab.returncode == 0
