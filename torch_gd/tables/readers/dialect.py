"""Detect the separator, quote and escape characters of delimited text."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.tables.cells import fold_text, is_number
from torch_gd.tables.readers.opening import FORMATS_HINT
from torch_gd.tables.table import check_column_count

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "whitespace": " ", "space": " ", "comma": ",", "semicolon": ";"}


class Dialect(NamedTuple):
    """How rows are split into cells."""

    separator: str  # " " means any run of whitespace
    quote: str = '"'
    escape: str = ""  # a backslash, if that escapes a quote within a cell
    is_padded: bool = False  # whether there are spaces between a separator and a quote


def detect_dialect(head: bytes, separator: str | None, expected_names: Collection[str]) -> Dialect:
    """Return the dialect of the lines `head`. The separator is detected if `separator` is None."""
    text = head.decode(errors="ignore").replace("\r\n", "\n").replace("\r", "\n")
    if text.lstrip().startswith(('{"', "[{", "{\n", "[\n", "<?xml", "<!DOCTYPE", "<html")):
        raise DataError(f"The file contains JSON or markup. {FORMATS_HINT}")
    has_single_quotes = '"' not in text and re.search(r"(?<![^,;|\t\n])'[^'\n]*'(?![^,;|\t\n])", text)
    quote = "'" if has_single_quotes else '"'
    has_escaped_quote = re.search(rf"\\{quote}[^,;|\t\n{quote}]|\\{quote}{quote}[,;|\t\n]", text)
    has_quoted_json = re.search(rf"\\{quote}{quote}[^,;|\t\n]", text)
    escape = "\\" if has_escaped_quote and not has_quoted_json else ""
    if separator is None:
        escape_pattern = r"\\.|" if escape else ""
        quoted_cell = re.compile(rf"(?<![^,;|\s]){quote}((?:{escape_pattern}[^{quote}]|{quote}{quote})*+){quote}")
        masked = quoted_cell.sub(lambda match: _mask_separators(match[1]) or "_", text)
        separator = _detect_separator(
            masked.split("\n"), {_mask_separators(fold_text(name)) for name in expected_names}
        )
    separator = _SEPARATOR_ALIASES.get(separator.lower(), separator)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
        raise DataError(f"data.separator is {quote_text(separator)}; expected one character, tab or whitespace.")
    if separator != " ":
        check_column_count(max(line.count(separator) + 1 for line in text.split("\n", 5)[:5]))
    return Dialect(separator, quote, escape, separator != " " and f"{separator} {quote}" in text)


def _mask_separators(text: str) -> str:
    return re.sub(r"[,;|\s]", "_", text)


def _detect_separator(lines: list[str], expected_names: set[str]) -> str:
    """Among the separators that occur in most rows, prefer one that yields expected names, then equal cell counts."""
    lines = [line for line in lines if line.strip()]
    data_lines = [line for line in lines if re.search(r"\d", line) and not line.startswith(("# ", "```"))] or lines
    if len(data_lines) > 3:  # the first lines may be titles
        data_lines = data_lines[len(data_lines) // 2 :]

    def splits_most_lines(separator: str) -> bool:
        count = sum(separator in (line.strip() if separator == " " else line) for line in data_lines)
        return 2 * count >= len(data_lines)

    def count_expected_names(separator: str) -> int:
        rows = (line.split(separator) for line in lines[:50] if separator in line)
        cells = {fold_text(cell).replace(" ", "_") for row in rows for cell in row}
        return sum(not name.isdecimal() for name in expected_names & cells)

    def get_score(separator: str) -> tuple[int, int]:
        line_counts = Counter(line.count(separator) for line in lines if separator in line)
        return count_expected_names(separator), max(line_counts.values(), default=0)

    def has_decimal_commas(separator: str) -> bool:
        cells = (cell for line in data_lines for cell in line.split(separator) if "," in cell)
        return splits_most_lines(separator) and all(is_number(cell.strip()) for cell in cells)

    candidates = [separator for separator in "\t;|," if splits_most_lines(separator) or count_expected_names(separator)]
    # In 1,5;2,5 the commas split the lines as evenly as the semicolons do.
    if "," in candidates and not count_expected_names(",") and any(map(has_decimal_commas, "\t;| ")):
        candidates.remove(",")
    return max(candidates, key=get_score, default=" ")
