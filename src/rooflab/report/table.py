"""What a command returns: data for programs, an outcome, and tables for a terminal, a notebook or a page."""

import html
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from rooflab.report.guides import GUIDE, lab_address
from rooflab.verdict import Outcome

if TYPE_CHECKING:
    import pandas as pd

_ACTIVE_IN_MARKDOWN = re.compile(r"[\\`*\[\]<>|$&{}~#]|(?<![^\W_])_|_(?![^\W_])|^[-+%:=(]")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)]( |$))")
_QUOTED_CODE = re.compile(r"`([^`]+)`")
MISSING = "-"


def format_value(value: object) -> str:
    """A cell's text: floats to about four digits, and a dash for what is unknown."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}" if abs(value) >= 10_000 else str(value)
    if isinstance(value, float):
        if 1e4 <= abs(value) < 1e12:
            return f"{value:,.0f}"
        return f"{value:.4g}" if abs(value) >= 10 else f"{value:.3g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) or MISSING
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value)) or MISSING
    return str(value)


def _printable(text: str) -> str:
    """Control characters in a user's file must not reach the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def _note_html(note: str) -> str:
    text = _QUOTED_CODE.sub(r"<code>\1</code>", html.escape(note))
    return f'<p class="rooflab-note">{text}</p>'


class Markdown(str):
    """Text that is already Markdown. Any other text may come from anyone, and is shown as it is."""


def escape(value: object) -> str:
    """A value on one line, with nothing in it that Markdown, MyST or HTML would act on."""
    if isinstance(value, Markdown):
        return value
    line = " ".join(_printable(format_value(value)).split())
    return _LIST_NUMBER.sub(r"\1\\", _ACTIVE_IN_MARKDOWN.sub(r"\\\g<0>", line))


def _frame(rows: Sequence[Mapping[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.json_normalize([dict(row) for row in rows])


@dataclass(frozen=True, repr=False)
class Table:
    """Rows under a title and over notes; with no rows, a paragraph.

    `columns` maps the keys to show to their headings, or lists keys that are their own headings. By default, every key.
    """

    rows: Sequence[Mapping[str, Any]]
    columns: Mapping[str, str] | Sequence[str] | None = None
    title: str = ""
    notes: Sequence[str] = ()

    def _layout(self, text: Callable[[object], str]) -> tuple[list[str], list[bool], list[list[str]]]:
        """Headings, whether each column holds numbers, and the cells."""
        keys = list(self.columns) if self.columns else list({key: None for row in self.rows for key in row})
        headings = self.columns.values() if self.columns and isinstance(self.columns, Mapping) else keys
        numeric = [any(type(row.get(key)) in (int, float) for row in self.rows) for key in keys]
        return list(map(text, headings)), numeric, [[text(row.get(key)) for key in keys] for row in self.rows]

    def __repr__(self) -> str:
        headings, numeric, cells = self._layout(lambda value: _printable(format_value(value)).replace("\n", " "))
        lines = [self.title] if self.title else []
        if cells and headings:
            sides = ["right" if number else "left" for number in numeric]
            lines.append(tabulate([headings, *cells], tablefmt="plain", colalign=sides, disable_numparse=True))
        return _printable("\n".join([*lines, *self.notes]))

    def _repr_html_(self) -> str:
        headings, numeric, cells = self._layout(format_value)

        def line(tag: str, texts: Sequence[str]) -> str:
            sides = ("right" if number else "left" for number in numeric)
            pairs = zip(sides, map(html.escape, texts), strict=True)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in pairs) + "</tr>"
            )

        parts = [f'<p class="rooflab-title"><strong>{html.escape(self.title)}</strong></p>'] if self.title else []
        if cells:
            body = "".join(line("td", row) for row in cells)
            table = f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"
            parts.append(f'<div class="rooflab-scroll" style="overflow-x:auto">{table}</div>')
        parts += map(_note_html, self.notes)
        # The last two classes keep Jupyter's MathJax away from dollar signs in users' text.
        return f'<div class="rooflab-table tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def to_markdown(self) -> str:
        headings, numeric, cells = self._layout(escape)
        blocks = [f"**{escape(self.title)}**"] if self.title else []
        if cells:
            grid = [headings, ["--:" if number else ":--" for number in numeric], *cells]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in grid))
        return "\n\n".join([*blocks, *map(escape, self.notes)])

    def to_frame(self) -> "pd.DataFrame":
        """The rows as a pandas frame, with every key, shown or not. A nested mapping becomes columns such as `a.b`."""
        return _frame(self.rows)


@dataclass(frozen=True, repr=False)
class Blocks(Table):
    """Rows of a `heading` and indented `lines`: for text that is too long for columns, as a compiler's messages are."""

    def __repr__(self) -> str:
        blocks = ["\n".join([row["heading"], *(f"    {line}" for line in row["lines"])]) for row in self.rows]
        return _printable("\n\n".join(blocks))

    def _repr_html_(self) -> str:
        def linked(guide: re.Match[str]) -> str:
            return f'<a href="{address}">{guide[0]}</a>' if (address := lab_address(guide[0])) else guide[0]

        def line(text: str) -> str:
            hanging = "display:block;padding-left:4ch;text-indent:-2ch"
            return f'<span style="{hanging}">{GUIDE.sub(linked, html.escape(text))}\n</span>'

        blocks = (
            f"<strong>{html.escape(row['heading'])}</strong>\n" + "".join(map(line, row["lines"])) for row in self.rows
        )
        text, style = "\n".join(blocks), "white-space:pre-wrap;word-break:normal;overflow-wrap:break-word"
        return f'<pre class="tex2jax_ignore mathjax_ignore" style="{style}">{text}</pre>'


@dataclass(frozen=True, repr=False)
class Report:
    """A command's answer. `data` is what `--json` prints, and its fields also read as attributes or items.

    A command that checks something gives an `outcome`, which joins `data`. `records` are the rows of `to_frame`.
    """

    data: Any
    tables: Sequence[Any]  # Tables, or whatever else has a `repr` and a `_repr_html_`.
    outcome: Outcome | None = None
    records: Sequence[Mapping[str, Any]] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.outcome is not None:
            object.__setattr__(self, "data", {**self.data, "outcome": self.outcome})

    @property
    def ok(self) -> bool:
        """False where the command exits with 1: failed or incomplete."""
        return self.outcome in (None, "passed")

    def to_frame(self) -> "pd.DataFrame":
        """The report's figures as a pandas frame."""
        if self.records is not None:
            return _frame(self.records)
        return _frame(next((table.rows for table in self.tables if type(table) is Table and table.rows), []))

    def __getitem__(self, key: str | int) -> Any:
        return self.data[key]

    def __contains__(self, item: object) -> bool:
        return item in self.data

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.data, Mapping):  # pandas would make a frame of the fields' names.
            raise TypeError("this report is no list: use its `to_frame()`, or its `data`")
        return iter(self.data)

    def __getattr__(self, name: str) -> Any:
        data = self.__dict__.get("data")
        if isinstance(data, Mapping) and name in data:
            return data[name]
        raise AttributeError(f"this report has no field {name!r}")

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.tables))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self.tables)
