"""What the book adds to Sphinx: MathML, search by passage, plots that open, tables that fit, and kernels in strings."""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from pygments.lexers.c_cpp import CppLexer
from pygments.lexers.python import PythonLexer
from pygments.token import String
from sphinx.util import logging

_PASSAGES = (nodes.row, nodes.paragraph, nodes.literal_block, nodes.raw)
# In raw HTML: the link that downloads a chapter, folded rows, and tags.
_NO_TEXT = re.compile(r'<p class="rooflab-download">.*?</p>|<details>.*?</details>|<[^>]*>', re.DOTALL)
_ADDRESS = re.compile(r"(https?://)?[\w.-]+\.[a-z]+/")
_TABLE = re.compile(r"<table\b.*?</table>", re.DOTALL)
_PLAIN_CELL = re.compile(r"(<td\b[^>]*>(?:<p>)?)([^<]+)")
_SHORT_CELL, _LONG_WORD, _MANY_COLUMNS = 10, 16, 5
_SOURCE_STRING = re.compile(r'^[A-Z_]+ = ("""\n)(.*?)^(""")', re.DOTALL | re.MULTILINE)


class ChapterLexer(PythonLexer):
    """Python, where a constant that holds a HIP kernel or a script is highlighted as the code that it is."""

    def get_tokens_unprocessed(self, text: str, stack: Any = ("root",)) -> Iterator[tuple[int, Any, str]]:
        def tokens(lexer: Any, start: int, end: int) -> Iterator[tuple[int, Any, str]]:
            return ((start + at, kind, word) for at, kind, word in lexer.get_tokens_unprocessed(text[start:end]))

        done = 0
        for string in _SOURCE_STRING.finditer(text):
            is_hip = re.search(r"__(global|device)__", string[2])
            yield from tokens(PythonLexer(), done, string.start(1))
            yield string.start(1), String, string[1]
            yield from tokens(CppLexer() if is_hip else PythonLexer(), *string.span(2))
            yield string.start(3), String, string[3]
            done = string.end()
        yield from tokens(PythonLexer(), done, len(text))


def _formula(translator: Any, node: nodes.Element) -> None:
    block = isinstance(node, nodes.math_block)
    # latex2mathml would pass the contents of \text{} on as markup.
    source = re.sub(r"\\text\w*\{[^}]*", lambda text: html.escape(text[0], quote=False), node.astext())
    try:
        mathml = convert(source, display="block" if block else "inline")
        if unknown := re.search(r">(\\[A-Za-z]+)<", mathml):
            raise ValueError(f"unknown command {unknown[1]}")
    except Exception as error:  # Its errors have no common base.
        logging.getLogger(__name__).warning(f"cannot typeset {source!r}: {error!r}", location=node)
        mathml = html.escape(node.astext())
    tag = "div" if block else "span"
    translator.body.append(f"{translator.starttag(node, tag, '', CLASS='math')}{mathml}</{tag}>")
    raise nodes.SkipNode


def _is_folded(node: nodes.Element) -> bool:
    """Code that only arranges a table or a plot, and a GPU's raw measurements, answer no question."""
    if "cell_input" in node["classes"]:
        return any("tag_hide-input" in each["classes"] for each in (node.parent, node.parent.parent))
    return "sd-dropdown" in node["classes"]


def _is_plot(node: nodes.Element) -> bool:
    """Its alt text lists every series, and so would match more words than the table that has the answer."""
    return isinstance(node, nodes.paragraph) and node.next_node(nodes.image) is not None


def _passages(parent: nodes.Element) -> Iterator[nodes.Element]:
    """The rows, paragraphs, listings and outputs of a section, without those of its subsections."""
    for child in parent.children:
        if isinstance(child, nodes.Element) and (_is_folded(child) or _is_plot(child)):
            continue
        if isinstance(child, _PASSAGES):
            yield child
        elif isinstance(child, nodes.Element) and not isinstance(child, nodes.section):
            yield from _passages(child)


def _index_page(app: Any, doctree: nodes.document, name: str) -> None:
    """Give each passage an id, so that a hit opens right there. One file a page: a rebuild writes only some pages."""
    entries: list[list[str]] = []
    title = app.env.titles[name].astext()
    for section in doctree.findall(nodes.section):
        for node in _passages(section):
            text = node.astext()
            if isinstance(node, nodes.raw):
                node, text = node.parent, html.unescape(_NO_TEXT.sub(" ", text))
            if not all(_ADDRESS.match(word) for word in text.split()):
                node["ids"] = node["ids"] or [f"passage-{len(entries)}"]
                entries.append([f"{name}.html#{node['ids'][0]}", title, section[0].astext(), " ".join(text.split())])
    place = Path(app.doctreedir, f"{name}.passages")
    place.write_text(json.dumps(entries), encoding="utf-8")


def _write_index(app: Any, failure: Exception | None) -> None:
    files = sorted(Path(app.doctreedir).rglob("*.passages"))
    entries = [entry for file in files for entry in json.loads(file.read_bytes())]
    if not failure:
        Path(app.outdir, "searchindex.js").write_text(f"const PASSAGES = {json.dumps(entries)};", encoding="utf-8")


def _link_images(app: Any, doctree: nodes.document, name: str) -> None:
    for image in list(doctree.findall(nodes.image)):
        if not isinstance(image.parent, nodes.reference) and image["uri"] in app.env.images:
            address = "../" * name.count("/") + f"_images/{app.env.images[image['uri']][1]}"
            image.replace_self(nodes.reference("", "", image.deepcopy(), refuri=address, internal=True))


def _escape_title(app: Any, name: str, template: str, context: dict[str, Any], doctree: object) -> None:
    """The theme puts this into its heading for print as it is, and a GPU's name may come from anyone."""
    context["pagetitle"] = html.escape(context.get("pagetitle", ""))


def _fit_tables(app: Any, name: str, template: str, context: dict[str, Any], doctree: object) -> None:
    """Keep a short cell on one line. Among many columns, let a long name or size break between its parts."""

    def word(match: re.Match[str]) -> str:
        return re.sub(r"_|[,.](?=[A-Za-z])", r"\g<0><wbr>", match[0])

    def table(match: re.Match[str]) -> str:
        is_wide = len(re.findall(r"<th\b", match[0])) >= _MANY_COLUMNS

        def cell(parts: re.Match[str]) -> str:
            opening, text = parts.groups()
            if len(text) <= _SHORT_CELL and re.search(r"\S[ -]\S", text):
                return f'{opening}<span class="rooflab-short">{text}</span>'
            return opening + (re.sub(rf"\S{{{_LONG_WORD},}}", word, text) if is_wide else text)

        return _PLAIN_CELL.sub(cell, match[0])

    context["body"] = _TABLE.sub(table, context.get("body", ""))


def setup(app: Any) -> dict[str, bool]:
    app.add_html_math_renderer("mathml", (_formula, None), (_formula, None))
    app.add_lexer("chapter", ChapterLexer)
    app.connect("builder-inited", lambda app: setattr(app.builder, "search", False))
    app.connect("doctree-resolved", _index_page)
    app.connect("doctree-resolved", _link_images)
    app.connect("html-page-context", _escape_title, priority=900)
    app.connect("html-page-context", _fit_tables)
    app.connect("build-finished", _write_index)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
