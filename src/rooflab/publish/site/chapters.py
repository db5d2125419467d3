"""An executed notebook as a page of the book, and as plain Markdown for readers without a browser."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from rooflab.publish.site.markup import escape, page
from rooflab.report.guides import GUIDE
from rooflab.store.result import read_json
from rooflab.store.runs import MIME_TYPE, cell_source


def _outputs(cell: dict[str, Any]) -> str:
    """A cell's outputs as a terminal would show them."""
    texts = []
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        texts.append("".join(data.get("text/markdown") or data.get("text/plain") or output.get("text", "")))
    return "\n".join(texts).rstrip()


def _is_plumbing(cell: dict[str, Any]) -> bool:
    """Code that only arranges a table or a plot is folded away, so that a page reads as prose, kernels and evidence."""
    code = cell_source(cell)
    arranges = re.search(r"\b(Chapter|record|Table|bars|lines|grid|finish|plot_\w+|\w+_plot|\w+_table)\(", code)
    # What it shows tells also where the work is in a function of the chapter's own.
    shown = [output.get("data", {}) for output in cell.get("outputs", ())]
    plots = any("image/png" in data or "rooflab-table" in "".join(data.get("text/html", "")) for data in shown)
    teaches = re.search(r"\brooflab\.(?!Chapter)[a-z_]+\(", code)
    return (
        cell["cell_type"] == "code"
        and not re.search(r"@(triton|gluon).jit", code)
        and bool(arranges or (plots and not teaches))
    )


def _one_fold_each(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Folded code that shows nothing joins the folded code after it."""
    joined: list[dict[str, Any]] = []
    for cell in cells:
        pair = [*joined[-1:], cell]
        if joined and all(each["metadata"].get("tags") == ["hide-input"] for each in pair) and not pair[0]["outputs"]:
            cell["source"] = f"{cell_source(joined.pop())}\n\n\n{cell_source(cell)}"
        joined.append(cell)
    return joined


def take_images(notebook: dict[str, Any], stem: str) -> dict[str, bytes]:
    """Turn each plot into a file and a Markdown image: Jupyter Book drops the alt text of an output."""
    images: dict[str, bytes] = {}
    for output in (output for cell in notebook["cells"] for output in cell.get("outputs", ())):
        if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
            name = f"{stem}-{len(images) + 1}.png"
            images[name] = base64.b64decode("".join(output["data"]["image/png"]))
            output |= {"data": {"text/markdown": f"![{escape(alt)}]({name})"}, "metadata": {}}
    return images


def chapter_page(source: Path, executed: Path | None, why_not: str) -> dict[str, Any]:
    """The notebook to publish. Without an `executed` copy it has no outputs, and says `why_not`."""
    notebook = read_json(executed or source)
    cells = [cell for cell in notebook["cells"] if "injected-parameters" not in cell["metadata"].get("tags", ())]
    for cell in cells:
        # Without the times of the run, an unchanged chapter is an unchanged file.
        cell["metadata"] = {key: value for key, value in cell["metadata"].items() if key in ("tags", "mystnb")}
        if _is_plumbing(cell):
            cell["metadata"]["tags"] = cell["metadata"].get("tags") or ["hide-input"]
        for output in cell.get("outputs", ()):
            (data := output.get("data", {})).pop(MIME_TYPE, None)
            if "text/html" in data:
                data["text/html"] = GUIDE.sub(r'<a href="../\1.html\2">\g<0></a>', "".join(data["text/html"]))
    cells = _one_fold_each(cells)
    title, _, lead = cell_source(cells[0]).partition("\n")
    download = f'<p class="rooflab-download"><a href="{source.name}" download>Download {source.name}</a></p>'
    notice = "" if executed else f":::{{warning}}\nThis chapter has no outputs: {escape(why_not)}.\n:::"
    cells[0]["source"] = page(title, download, notice, lead.strip())
    metadata = {key: value for key, value in notebook["metadata"].items() if key == "kernelspec"}
    language = {"name": "python", "pygments_lexer": "chapter"}
    return {**notebook, "cells": cells, "metadata": {**metadata, "language_info": language}}


def for_download(notebook: dict[str, Any], repository: str | None) -> bytes:
    """The notebook without outputs, saying what it needs: it will be opened far from the book."""
    how = f"`pip install git+{repository}`" if repository else "`pip install .` in a clone"
    needs = f"*This notebook needs rooflab ({how}) and Triton. `rooflab lab` opens it beside the guides that it cites.*"
    title, _, lead = cell_source(notebook["cells"][0]).partition("\n")
    notebook["cells"][0]["source"] = page(title, needs, lead.strip())
    return json.dumps(notebook, indent=1).encode()


def as_markdown(notebook: dict[str, Any]) -> str:
    blocks = []
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            blocks.append(cell_source(cell).strip())
        elif cell["cell_type"] == "code":
            blocks.append(f"```python\n{cell_source(cell)}\n```")
            blocks.append(f"````text\n{shown}\n````" if (shown := _outputs(cell)) else "")
    return page(*blocks)
