"""Links to the guides from a notebook. JupyterLab spells a heading's anchor otherwise than the site and GitHub do."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from rooflab.files import decode

GUIDE = re.compile(r"\b(knowledge/\w+)\.md(#[\w-]+|)")


def headings(markdown: str) -> list[str]:
    prose = re.sub(r"(?ms)^```.*?^```", "", markdown)
    return [re.sub(r"[`*\\]", "", heading) for heading in re.findall(r"(?m)^#+ +(.*\S)", prose)]


def lab_anchors(markdown: str) -> dict[str, str]:
    """JupyterLab's anchor for each of the repository's."""
    dashed = (heading.replace(" ", "-") for heading in headings(markdown))
    return {"#" + re.sub(r"[^\w-]", "", each.lower()): "#" + quote(each, safe="'") for each in dashed}


def lab_address(guide: str) -> str | None:
    """The way from this notebook to a guide such as `knowledge/cdna3.md#fp8`, if it lies in a clone or a lab copy."""
    if not os.environ.get("JPY_SESSION_NAME"):  # A notebook that is run in batch is saved elsewhere.
        return None
    name, mark, anchor = guide.partition("#")
    for depth, folder in enumerate((Path.cwd(), *Path.cwd().parents)):
        if os.path.isfile(folder / name):
            return "../" * depth + name + lab_anchors(decode((folder / name).read_bytes())).get(mark + anchor, "")
    return None
