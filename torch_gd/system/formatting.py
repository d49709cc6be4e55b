"""Format values and tables for a terminal or a notebook."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, Self

MAX_QUOTED_LENGTH = 60


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot inject terminal escape sequences."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def quote_text(text: str) -> str:
    """Return `text` in quotes, truncated, and with control characters escaped, so that it is safe to print."""
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[: MAX_QUOTED_LENGTH - 1] + "…")


def format_names(texts: Sequence[str], max_count: int = 8) -> str:
    """Return the first `max_count` of `texts` in quotes, and the number of the others."""
    remainder = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(map(quote_text, texts[:max_count])) + remainder


def format_count(count: int, noun: str) -> str:
    """Return, for example, `1 row` or `1,200 rows`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_vector(values: Iterable[float], max_count: int = 6) -> str:
    """Return `values` in brackets, truncated to `max_count` entries."""
    items = [f"{value:z.6g}" if isinstance(value, float) else str(value) for value in values]
    if len(items) > max_count:
        items[max_count - 1 :] = ["…"]
    return "[" + ", ".join(items) + "]"


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a text table. Numeric columns are right-aligned."""
    columns = []
    for title, *values in zip(header, *rows, strict=True):
        cells = [_format_cell(title), *map(_format_cell, values)]
        column_width = max(map(len, cells))
        align = str.rjust if any(isinstance(value, int | float) for value in values) else str.ljust
        columns.append([align(text, column_width) for text in [cells[0], "-" * column_width, *cells[1:]]])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def format_html_table(header: Sequence[str], rows: Sequence[Sequence[Any]], footer_lines: Sequence[str] = ()) -> str:
    """Return an HTML table followed by `footer_lines`. All text is escaped."""

    def format_row(tag: str, values: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(_format_cell(value))}</{tag}>" for value in values) + "</tr>"

    body = "".join(format_row("td", row) for row in rows)
    footer = ""
    if footer_lines:
        footer = "<p>" + "<br>".join(html.escape(_format_cell(line)) for line in footer_lines) + "</p>"
    # The classes stop MathJax from typesetting the text between two dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead>{format_row('th', header)}</thead><tbody>{body}</tbody></table>{footer}</div>"
    )


class TextTable(str):
    """The string of `format_table` followed by `footer_lines`, which a notebook displays as an HTML table."""

    _arguments: tuple[Any, ...]

    def __new__(cls, header: Sequence[str], rows: Sequence[Sequence[Any]], footer_lines: Sequence[str] = ()) -> Self:
        text = format_table(header, rows)
        if footer_lines:
            text += "\n\n" + "\n".join(map(_format_cell, footer_lines))
        table = super().__new__(cls, text)
        table._arguments = header, rows, footer_lines
        return table

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._arguments

    def _repr_html_(self) -> str:
        return format_html_table(*self._arguments)


def _format_cell(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else escape_unprintable(str(value)).replace("\n", " ")
